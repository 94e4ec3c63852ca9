//! A table that asks for its rows when it is scanned.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::StreamExt;
use weir_engine::operator::Plan;
use weir_engine::outside::as_query_error;
use weir_engine::{Counts, Result, Tally};

use super::Batches;

/// What a query needs. Giving more is never wrong.
#[derive(Debug, Clone, Default)]
pub struct Scan {
    pub projection: Option<Vec<usize>>,
    pub limit: Option<usize>,
}

/// `read` gives either all of `schema`'s columns, or exactly the projected ones.
pub fn table(
    description: impl Into<String>,
    schema: SchemaRef,
    read: impl Fn(Scan) -> Batches + Send + Sync + 'static,
) -> Arc<dyn TableProvider> {
    Arc::new(Lazy { description: description.into(), schema, read: Arc::new(read), role: Role::Plain })
}

/// The same, with a note for whoever scans it.
pub fn table_with_note(
    note: String,
    schema: SchemaRef,
    read: impl Fn(Scan) -> Batches + Send + Sync + 'static,
) -> Arc<dyn TableProvider> {
    Arc::new(Lazy { description: note, schema, read: Arc::new(read), role: Role::Noted })
}

/// The same, with its rows counted as the input of the source `name`.
pub(super) fn counted(
    name: &str,
    schema: SchemaRef,
    read: impl Fn(Scan) -> Batches + Send + Sync + 'static,
) -> Arc<dyn TableProvider> {
    Arc::new(Lazy { description: name.to_owned(), schema, read: Arc::new(read), role: Role::Source })
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Plain,
    Noted,
    Source,
}

#[derive(Clone)]
struct Lazy {
    description: String,
    schema: SchemaRef,
    read: Arc<dyn Fn(Scan) -> Batches + Send + Sync>,
    role: Role,
}

impl fmt::Debug for Lazy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

#[async_trait]
impl TableProvider for Lazy {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> datafusion::common::Result<Plan> {
        let schema = match projection {
            Some(columns) => Arc::new(self.schema.project(columns)?),
            None => self.schema(),
        };
        let scan = Scan { projection: projection.cloned(), limit };
        let reading = Reading { table: self.clone(), schema: Arc::clone(&schema), scan };
        Ok(Arc::new(StreamingTableExec::try_new(schema, vec![Arc::new(reading)], None, [], false, limit)?))
    }
}

#[derive(Debug)]
struct Reading {
    table: Lazy,
    schema: SchemaRef,
    scan: Scan,
}

impl PartitionStream for Reading {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (table, projection, tally) =
            (self.table.clone(), self.scan.projection.clone(), Tally::of(&context));
        if table.role == Role::Noted {
            tally.warn(table.description.clone());
        }
        let batches = (self.table.read)(self.scan.clone()).map(move |batch| -> Result<_> {
            let batch = batch?;
            if table.role == Role::Source {
                let (rows, bytes) = (batch.num_rows() as u64, super::spool::size(&batch));
                tally.report(
                    &table.description,
                    &Counts { bytes, records: rows, rows, ..Counts::default() },
                    Vec::new(),
                )?;
            }
            let names =
                |schema: &SchemaRef| Vec::from_iter(schema.fields().iter().map(|field| field.name().clone()));
            match &projection {
                Some(columns) if names(batch.schema_ref()) == names(&table.schema) => {
                    Ok(batch.project(columns)?)
                }
                _ => Ok(batch),
            }
        });
        let batches = batches.map(|batch| batch.map_err(as_query_error));
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), batches))
    }
}
