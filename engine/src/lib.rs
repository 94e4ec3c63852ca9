//! Weir's engine: pipelines, epochs, tables and SQL sessions. It knows no provider.

pub mod config;
mod error;
pub mod events;
pub mod money;
pub mod operator;
pub mod output;
mod sink;
mod source;
pub mod sql;
mod tally;

pub use error::{Diagnostic, Error, Problem, Result};
pub use sink::{Delivery, Sink, SinkConfig};
pub use source::{Consumers, Portion, Position, Request, Source, SourceConfig};
pub use tally::{Counts, Reject, Tally, Totals, lock};
