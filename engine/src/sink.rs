//! The sink extension point: outside systems, published to after an epoch commits.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::prelude::DataFrame;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use crate::Result;

/// A sink's YAML, less `type` and `input`. Its doc comments are its reference page.
pub trait SinkConfig: DeserializeOwned + JsonSchema + Send + 'static {
    const TYPE: &'static str;

    /// Reports every mistake as [`crate::Error::Config`], and writes nothing.
    fn build(self, schema: SchemaRef) -> Result<Arc<dyn Sink>>;
}

#[async_trait]
pub trait Sink: Send + Sync {
    /// Names the destination and its format. When this changes, the sink is filled anew.
    fn fingerprint(&self) -> String;

    /// Whether every delivery must be the whole table, because the destination cannot append.
    fn wants_whole_table(&self) -> bool;

    /// After a crash the same delivery comes again, and must then change nothing.
    async fn publish(&self, delivery: Delivery) -> Result<()>;
}

pub struct Delivery {
    /// `PIPELINE.SINK`, safe in a file name.
    pub owner: String,
    /// Grows with each delivery, across `--fresh` too.
    pub epoch: u64,
    /// Whether these rows replace all that this owner published before.
    pub replaces: bool,
    pub rows: DataFrame,
}
