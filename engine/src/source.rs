//! The source extension point.

use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::prelude::SessionContext;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// What a source has consumed, in its own terms. It is committed with each epoch.
///
/// Its key `builds_on` may list immutable files in [`Opening::folder`]. Only those follow it to another machine.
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

    /// Called once in a run, before [`Self::next`]. A push source starts to listen here, if followed.
    async fn open(&self, _opening: Opening<'_>) -> Result<()> {
        Ok(())
    }

    /// Every source of the run is open, so those that share an address can start to answer.
    fn ready(&self) {}

    /// The next epoch's input, or `None` when nothing is new. It does not wait for input, and is
    /// called several times a second while followed, so finding nothing must cost almost nothing.
    /// After an [`crate::Error::Unavailable`] it is called again with the same position.
    async fn next(&self, request: Request<'_>) -> Result<Option<Portion>>;

    /// Everything up to `position` is committed, and will not be asked for again.
    async fn committed(&self, _position: &Position) -> Result<()> {
        Ok(())
    }

    /// Stops taking input from outside. What was acknowledged can still be had from [`Self::next`].
    async fn close(&self) {}

    /// Whether [`Self::peek`] works.
    fn can_peek(&self) -> bool {
        false
    }

    /// The rows after `position`, for a process that has not opened the source. Changes nothing.
    async fn peek(
        &self,
        _position: Option<&Position>,
        _folder: &Path,
    ) -> Result<Option<Arc<dyn TableProvider>>> {
        Ok(None)
    }

    /// Whether it has [`Self::ingest`].
    fn takes_rows(&self) -> bool {
        false
    }

    /// Stores rows from a client of `weir serve`, durably. With `account` they can only be that account's.
    async fn ingest(&self, _rows: RecordBatch, _account: Option<String>) -> Result<()> {
        Err(Error::Internal("this source takes no rows".into()))
    }

    /// How much input was waiting after the latest [`Self::next`].
    fn lag(&self) -> Option<Lag> {
        None
    }

    /// What will be left to read once the latest [`Self::next`] is committed.
    fn backlog(&self) -> Backlog {
        Backlog::default()
    }

    /// Why part of the input was passed over by the latest [`Self::next`], while the rest goes on.
    fn trouble(&self) -> Option<String> {
        None
    }

    /// Reads rejected records again. Each is a reject's `stream` and `position`, in that order.
    async fn replay(&self, _position: &Position, _records: &[(i64, u64)]) -> Result<Option<Replay>> {
        Ok(None)
    }

    /// Names the consumed input that can no longer be read again. `folder` is [`Opening::folder`].
    async fn vanished(&self, position: &Position, folder: &Path) -> Result<Vec<String>>;
}

pub struct Opening<'a> {
    /// `PIPELINE.SOURCE`.
    pub owner: &'a str,
    /// The source's own private folder. It exists, and outlives runs and `--fresh`.
    pub folder: &'a Path,
    pub position: Option<&'a Position>,
    /// Whether the run goes on until it is stopped. Otherwise it takes what is there now.
    pub following: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lag {
    Bytes(u64),
    Records(u64),
}

/// Input that is known to wait. Its rows must not be made late by others that were read ahead of them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Backlog {
    #[default]
    None,
    /// It all follows what has been read, in the source's only file, partition or log.
    InOrder,
    /// The `origin` of each file or partition that has some.
    Among(Vec<String>),
    /// It may be anywhere.
    Unknown,
}

impl Backlog {
    /// `behind` names those with unread input, of `sequences` files or partitions.
    pub fn of(sequences: usize, behind: impl Iterator<Item = String>) -> Self {
        const MOST_NAMED: usize = 1024;
        let origins: Vec<String> = behind.take(MOST_NAMED + 1).collect();
        match origins.len() {
            0 => Self::None,
            _ if sequences == 1 => Self::InOrder,
            1..=MOST_NAMED => Self::Among(origins),
            _ => Self::Unknown,
        }
    }
}

pub struct Replay {
    /// Its scan reports and rejects as any other does.
    pub rows: Arc<dyn TableProvider>,
    /// The records that could be found again. Their earlier rejects are withdrawn.
    pub records: Vec<(i64, u64)>,
}

pub struct Request<'a> {
    /// `None` on the first run.
    pub position: Option<&'a Position>,
    /// A portion stops at the first record boundary past this size.
    pub max_bytes: u64,
    /// Whether to look for new input, as a followed run always does. Otherwise only finish what
    /// the last look found.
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
