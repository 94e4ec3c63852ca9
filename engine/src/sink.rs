//! The sink extension point: outside systems, published to after an epoch commits.

use std::path::PathBuf;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::prelude::DataFrame;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use crate::{Edge, Engine, Result};

/// A sink's YAML, less `type` and `input`. Its doc comments are its reference page.
pub trait SinkConfig: DeserializeOwned + JsonSchema + Send + 'static {
    const TYPE: &'static str;

    /// Reports every mistake as [`crate::Error::Config`], and writes nothing.
    fn build(self, input: Outflow<'_>) -> Result<Arc<dyn Sink>>;
}

/// What a sink will be given.
pub struct Outflow<'a> {
    /// A ledger's deliveries have `entry` before these columns, unless they are whole tables.
    pub schema: SchemaRef,
    pub edge: Edge,
    pub engine: &'a Engine,
}

/// What a destination can do with rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Takes {
    /// Every delivery is the whole table.
    WholeTable,
    /// It appends, and can also replace all that it was given.
    Parts,
    /// What it was given cannot be taken back.
    Appends,
    /// The same, but its readers know that a row supersedes earlier ones with its key.
    Updates,
}

#[async_trait]
pub trait Sink: Send + Sync {
    /// Names the destination and its format. When this changes, the sink is filled anew.
    fn fingerprint(&self) -> String;

    fn takes(&self) -> Takes;

    /// Whether appended rows must come in the order of their source's records.
    fn needs_order(&self) -> bool {
        false
    }

    /// For a sink of whole tables that wants few deliveries: how long to wait before each while
    /// followed. A bounded run then makes one, at its end.
    fn pause(&self) -> Option<std::time::Duration> {
        None
    }

    /// For such a sink whose destination forgets: it gets the table after every pause and in every run,
    /// changed or not. Those deliveries can share an epoch.
    fn repeats(&self) -> bool {
        false
    }

    /// After a failure or a crash the same delivery comes again, with the same rows in the same order,
    /// and must not add them twice. While followed, an [`crate::Error::Unavailable`] is retried for ever.
    async fn publish(&self, delivery: Delivery) -> Result<()>;
}

pub struct Delivery {
    /// `PIPELINE.SINK`, safe in a file name.
    pub owner: String,
    /// Random for each data folder's copy of the pipeline, since another copy's epochs start again.
    pub instance: String,
    /// Grows with each delivery, across `--fresh` too.
    pub epoch: u64,
    /// Whether these rows replace all that this owner published before.
    pub replaces: bool,
    pub rows: DataFrame,
    /// A private file, absent at first, for what the sink must know when a delivery comes again.
    /// Write it with [`crate::push_log::write_durably`], which also reaches a data folder's bucket.
    pub notes: PathBuf,
    /// The data folder, for a sink that keeps a [`crate::store::Journal`].
    pub store: crate::store::Store,
    /// Set when `rows` are the latest versions of keyed rows.
    pub updates: Option<Updates>,
}

pub struct Updates {
    /// The columns that identify a row.
    pub key: Vec<String>,
    /// Those columns, for the rows that no longer exist.
    pub deleted: DataFrame,
}
