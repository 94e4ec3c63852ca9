//! Decodes JSON messages held in memory exactly as the file source decodes records.

mod scan;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::prelude::SessionContext;
use serde::{Deserialize, Serialize};
use weir_engine::config::ConfigPath;
use weir_engine::operator::{self, Codec, Plan};
use weir_engine::{Error, Problem, Result, Source};

use self::scan::MessageScan;
pub use crate::file::decoding::Decoding;
use crate::file::decoding::gather;
#[allow(unused_imports, reason = "for the sources of messages")]
pub(crate) use crate::file::decoding::with_decoding;
use crate::file::{self, Files, Layout, Paths, Shape};

pub fn register_operators(codec: &mut Codec) {
    codec.register::<MessageScan>();
}

/// Messages of one stream, end to end in one buffer. Each is one JSON record.
///
/// A record sees the context of earlier ones in its chunk only, and is rejected if it needs more.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Chunk {
    /// The `origin` and `path` columns.
    pub origin: String,
    pub stream: i64,
    /// Whose token sent them, if it was an account's.
    pub account: Option<String>,
    #[serde(with = "as_base64")]
    pub bytes: Vec<u8>,
    /// Each one's position, which is also its `line`, and its end in `bytes`.
    pub messages: Vec<(u64, usize)>,
}

impl fmt::Debug for Chunk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} messages from {}", self.messages.len(), self.origin)
    }
}

mod as_base64 {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

impl Decoding {
    /// Needs `events` or `schema`, since there are no messages yet to infer columns from.
    pub fn build(&self, source: &str, session: &SessionContext) -> Result<Format> {
        let mut problems = Vec::new();
        let mut shape = self.shape(source, &mut problems);
        if self.events.is_none() && self.schema.is_none() && problems.is_empty() {
            let help = "add `events: model_calls`, or a `schema` such as {order: text, amount: decimal}";
            problems.push(Problem::new("this source needs `events` or `schema`").help(help));
        }
        let undeclared = |_: &Shape| {
            let problem = Problem::new("`columns` needs a `schema` here, to say what the messages hold");
            Err(problem
                .help("an example is `schema: {engine: text, tokens: integer}`")
                .under("columns")
                .into())
        };
        self.plan(&mut shape, session, undeclared, &mut problems)?;
        if problems.is_empty() {
            let layout = Layout::of_json(&shape).map_err(|cause| Problem::new(cause).under("columns").into());
            gather(layout, &mut problems)?;
        }
        if !problems.is_empty() {
            return Err(Error::Config(problems));
        }
        Ok(Format { schema: shape.schema(), fingerprint: self.fingerprint(&shape), shape: Arc::new(shape) })
    }
}

/// How one source's messages become rows.
#[derive(Debug, Clone)]
pub struct Format {
    shape: Arc<Shape>,
    schema: SchemaRef,
    fingerprint: String,
}

impl Format {
    pub fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    pub fn fingerprint(&self) -> String {
        self.fingerprint.clone()
    }

    /// What an object of `columns` lacks to be known as a row of the event table, if it is meant as one.
    pub fn implied_members(&self, columns: &Schema) -> String {
        let is_own = |name: &str| name != "response" && self.schema.column_with_name(name).is_some();
        let table = self.shape.events.filter(|_| columns.fields().iter().all(|field| is_own(field.name())));
        let is_given = |name: &str| columns.column_with_name(name).is_some();
        table.map(|table| crate::dialects::implied_members(table, is_given)).unwrap_or_default()
    }

    /// Its scan reports counts and rejects. The unit of progress is a byte of a chunk.
    pub fn table(&self, chunks: Vec<Chunk>) -> Arc<dyn TableProvider> {
        Arc::new(Table { format: self.clone(), chunks: Arc::new(chunks) })
    }

    /// A file source over the JSON Lines in `records`, with the same decoding.
    pub fn test_source(&self, records: &Path) -> Arc<dyn Source> {
        let paths = vec![ConfigPath::new(records.to_string_lossy())];
        let paths =
            Paths { paths, places: Vec::new(), format: Some(file::Format::Jsonl), saved_streams: false };
        Arc::new(Files::new(paths, Arc::clone(&self.shape), self.schema(), self.fingerprint()))
    }
}

#[derive(Debug)]
struct Table {
    format: Format,
    chunks: Arc<Vec<Chunk>>,
}

#[async_trait]
impl TableProvider for Table {
    fn schema(&self) -> SchemaRef {
        self.format.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> datafusion::common::Result<Plan> {
        let Format { shape, schema, .. } = &self.format;
        let columns = projection.cloned().unwrap_or_else(|| (0..schema.fields().len()).collect());
        let (schema, partitions) = (schema.project(&columns)?, session.config().target_partitions());
        let scan = MessageScan::new(Arc::clone(shape), columns, Arc::clone(&self.chunks), partitions);
        Ok(operator::plan(scan, Arc::new(schema), Vec::new()))
    }
}
