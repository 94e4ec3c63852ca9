//! What every system that is asked for rows shares: a lazy table, and a source with a durable cursor.

mod records;
mod source;
mod spool;
mod table;

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use futures::stream::BoxStream;
use serde::Serialize;
use serde::de::DeserializeOwned;
use weir_engine::Result;

pub use self::records::records;
pub use self::source::source;
pub use self::table::{Scan, table, table_with_note};
use crate::messages::{Chunk, Format};

pub type Batches = BoxStream<'static, Result<RecordBatch>>;

/// Rows that can be asked for from a point onwards.
#[async_trait]
pub trait Feed: Send + Sync + 'static {
    /// It is stored in each manifest, so it must stay small.
    type Cursor: Serialize + DeserializeOwned + Send + Sync + 'static;

    fn schema(&self) -> SchemaRef;

    /// See [`weir_engine::Source::fingerprint`].
    fn fingerprint(&self) -> String;

    /// What decodes its [`Piece::Messages`].
    fn format(&self) -> Option<&Format> {
        None
    }

    /// Whether each look gives all rows anew, and so has caught up at its first cursor.
    fn is_snapshot(&self) -> bool {
        false
    }

    /// Ends, after a cursor, once it has caught up. It may be dropped at any cursor, and called again.
    fn after(
        self: Arc<Self>,
        cursor: Option<Self::Cursor>,
    ) -> BoxStream<'static, Result<Piece<Self::Cursor>>>;

    /// See [`weir_engine::Source::vanished`].
    async fn vanished(&self, _cursor: &Self::Cursor) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

pub enum Piece<C> {
    Rows(RecordBatch),
    /// JSON records, for a feed with a [`Feed::format`].
    Messages(Chunk),
    /// Everything before it has been given, and nothing after it.
    Cursor(C),
    /// Comes first, if what follows replaces all that was given before.
    Restart,
}
