//! Weir's engine: pipelines, epochs, tables and SQL sessions. It knows no provider.

pub mod config;
mod connection;
mod error;
pub mod events;
pub mod grants;
pub mod groups;
pub mod money;
pub mod operator;
mod ordered_lists;
pub mod output;
pub mod outside;
pub mod pipeline;
pub mod push_log;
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

pub use connection::{Connection, Connector, Content, Secret};
pub use error::{Diagnostic, Error, Problem, Result};
pub use grants::Principal;
pub use outside::{Call, ConnectionFunction};
pub use registry::Registry;
pub use session::Engine;
pub use sink::{Delivery, Outflow, Sink, SinkConfig, Takes, Updates};
pub use source::{
    Backlog, Consumers, Lag, Opening, Portion, Position, Replay, Request, Source, SourceConfig,
};
pub use step::{Edge, Finding, Output, Reference, Step, View, clock, hidden, ledger};
pub use tally::{Counts, Items, Reject, Remainders, Tally, Totals, lock};
