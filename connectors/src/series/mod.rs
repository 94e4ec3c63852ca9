//! What Prometheus and Loki share: ranges of time read in pages, labels as columns, and rows sent in
//! order of time.

mod columns;
mod histogram;
mod matrix;
mod metrics;
pub mod outgoing;
mod pages;
mod reading;
pub mod reply;
pub mod syntax;

pub use self::columns::{Column, Rows, Selection};
pub use self::matrix::Matrix;
pub use self::metrics::{Api, Metrics};
pub use self::pages::{Pager, Piece, Pieces, pages};
pub use self::reading::{Query, Settings, Span, table};

/// The label that holds a metric's name.
pub const NAME_LABEL: &str = "__name__";

/// Times are nanoseconds since 1970.
pub const MILLISECOND: i64 = 1_000_000;
pub const MINUTE: i64 = 60_000 * MILLISECOND;
pub const HOUR: i64 = 60 * MINUTE;

pub fn now() -> i64 {
    chrono::Utc::now().timestamp_nanos_opt().unwrap_or(i64::MAX)
}

/// Both services take this form exactly. Loki would read a number of up to ten digits as seconds.
pub fn rfc3339(time: i64) -> String {
    chrono::DateTime::from_timestamp_nanos(time).to_rfc3339_opts(chrono::SecondsFormat::AutoSi, true)
}
