//! A pipeline test's records, in place of an outside system's rows.

use std::io::BufReader;
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::prelude::SessionContext;
use futures::stream::{self, BoxStream, StreamExt};
use weir_engine::config::{ConfigPath, OneOrMany};
use weir_engine::{Error, Problem, Result, Source, SourceConfig};

use super::{Feed, Piece};
use crate::file::FileSource;

/// Without a schema, the columns are those of the records.
pub async fn records(
    name: &str,
    session: &SessionContext,
    path: &Path,
    schema: Option<SchemaRef>,
) -> Result<Arc<dyn Source>> {
    let Some(schema) = schema else {
        let path = OneOrMany(vec![ConfigPath::new(path.to_string_lossy())]);
        return FileSource { path, ..FileSource::default() }.build(name, session).await;
    };
    let file = BufReader::new(std::fs::File::open(path).map_err(Error::at(path))?);
    let nullable = schema.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
    let schema = Arc::new(arrow::datatypes::Schema::new(Vec::from_iter(nullable)));
    let reader = arrow::json::ReaderBuilder::new(Arc::clone(&schema))
        .with_strict_mode(true)
        .with_coerce_primitive(true);
    let batches = reader.build(file).and_then(Iterator::collect);
    let batches =
        batches.map_err(|error| Problem::new(format!("a test's record does not fit `{name}`: {error}")))?;
    Ok(super::source(name, Given { schema, batches }, None))
}

struct Given {
    schema: SchemaRef,
    batches: Vec<RecordBatch>,
}

impl Feed for Given {
    type Cursor = bool;

    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn fingerprint(&self) -> String {
        String::new()
    }

    fn after(self: Arc<Self>, is_done: Option<bool>) -> BoxStream<'static, Result<Piece<bool>>> {
        let batches = if is_done.is_some() { Vec::new() } else { self.batches.clone() };
        stream::iter(batches).map(Piece::Rows).chain(stream::iter([Piece::Cursor(true)])).map(Ok).boxed()
    }
}
