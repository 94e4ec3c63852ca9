//! The source extension point.

use std::path::Path;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::prelude::SessionContext;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use crate::Result;

/// What a source has consumed, in its own terms. It is committed with each epoch.
pub type Position = serde_json::Value;

/// A source's YAML. Its doc comments are its reference page.
#[async_trait]
pub trait SourceConfig: DeserializeOwned + JsonSchema + Send + 'static {
    const TYPE: &'static str;

    /// Reports every mistake as [`crate::Error::Config`]. Reads no more than a schema needs.
    async fn build(self, name: &str, session: &SessionContext) -> Result<Arc<dyn Source>>;

    /// The same source, reading a pipeline test's records from a JSON Lines file instead.
    fn for_test(self, records: &Path) -> Self;
}

/// Scans of a source's tables report to the session's [`crate::Tally`] under the source's name.
#[async_trait]
pub trait Source: Send + Sync {
    fn schema(&self) -> SchemaRef;

    /// Covers whatever shapes the rows, and not where they are read from.
    fn fingerprint(&self) -> String;

    /// All there is, for a query that keeps no position. Looks at the input only when scanned.
    fn everything(&self) -> Result<Arc<dyn TableProvider>>;

    /// The next epoch's input, or `None` when nothing is new.
    async fn next(&self, request: Request<'_>) -> Result<Option<Portion>>;

    /// Names the consumed input that can no longer be read again.
    async fn vanished(&self, position: &Position) -> Result<Vec<String>>;
}

pub struct Request<'a> {
    /// `None` on the first run.
    pub position: Option<&'a Position>,
    /// A portion stops at the first record boundary past this size.
    pub max_bytes: u64,
    /// Whether this is the first request of a run. Later ones only finish what it found.
    pub starts_run: bool,
    pub consumers: Consumers,
    /// A private folder that lasts until the run ends.
    pub scratch: &'a Path,
}

/// What a source feeds, which decides how edited input can be read again.
#[derive(Debug, Clone, Copy, Default)]
pub struct Consumers {
    /// A ledger. It merges rows that have ids, and would double those without.
    pub ledger: bool,
    /// An output that keeps each row it is given. Only a restart avoids doubling there.
    pub rows: bool,
}

pub struct Portion {
    pub rows: Arc<dyn TableProvider>,
    /// Where the source stands once these rows are committed.
    pub position: Position,
    pub bytes: u64,
    /// The source went back to its beginning: outputs other than ledgers drop what it gave before.
    pub restarted: bool,
    /// Streams that are read again from their start, so their earlier rejects no longer stand.
    pub reread: Vec<i64>,
}
