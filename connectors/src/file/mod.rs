//! The `file` source, and the SQL functions that read a path.
//!
//! `listing` finds files, `frames` finds their records, and `reader` hands those to the dialects or to
//! `flat` tables. Between runs, `reconcile` matches files to the streams of the last `position`,
//! and `progress` cuts them into epochs. While the source is followed, `watch` takes the place of `listing`.
//! `objects` does the work of both for paths in a bucket.

mod attribution;
mod book;
mod changes;
mod config;
mod copies;
pub(crate) mod decoding;
mod earlier;
mod figures;
mod flat;
mod format;
mod formula;
mod frames;
mod functions;
mod input;
mod listing;
mod medium;
mod objects;
mod pipe;
mod position;
mod progress;
mod reader;
mod reconcile;
mod replay;
mod rotation;
pub(crate) mod rows;
mod scan;
mod source;
mod stamp;
mod survey;
#[cfg(test)]
pub(crate) mod tests;
mod trail;
mod watch;
mod window;

pub use config::FileSource;
pub use flat::cells::ColumnType;
pub(crate) use flat::sheet::Layout;
pub use format::Format;
pub(crate) use frames::json::lone_record;
pub use functions::table_functions;
pub(crate) use listing::Paths;
pub(crate) use scan::Shape;
pub(crate) use source::Files;

pub fn register_operators(codec: &mut weir_engine::operator::Codec) {
    codec.register::<scan::Scan>();
}
