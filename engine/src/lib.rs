//! Weir's engine: pipelines, epochs, tables and SQL sessions. It knows no provider.

pub mod config;
mod error;
pub mod events;
pub mod groups;
pub mod money;
pub mod operator;
pub mod output;
pub mod pipeline;
pub mod reference;
mod registry;
pub mod run;
mod session;
mod sink;
mod source;
pub mod sql;
mod step;
pub mod store;
mod tally;

pub use error::{Diagnostic, Error, Problem, Result};
pub use registry::Registry;
pub use session::{Engine, Principal};
pub use sink::{Delivery, Sink, SinkConfig};
pub use source::{Consumers, Portion, Position, Request, Source, SourceConfig};
pub use step::{Edge, Finding, Output, Reference, Step, View, ledger};
pub use tally::{Counts, Reject, Tally, Totals, lock};
