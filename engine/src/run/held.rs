//! An epoch's new rows, kept in memory so that its later plans need not wait for their files.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Result, project_schema};
use datafusion::datasource::TableType;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::Expr;

use crate::operator::{Plan, assemble};

#[derive(Debug)]
pub(super) struct Held {
    /// The table's. The batches have only the columns that some plan reads.
    pub schema: SchemaRef,
    pub batches: Vec<RecordBatch>,
    pub memory: MemoryReservation,
}

#[async_trait]
impl TableProvider for Held {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let schema = project_schema(&self.schema, projection)?;
        let project = |batch: &RecordBatch| {
            let column = |name: &str| Ok(Arc::clone(batch.column(batch.schema_ref().index_of(name)?)));
            assemble(&schema, batch.num_rows(), column)
        };
        let batches = self.batches.iter().map(project).collect::<Result<_>>()?;
        Ok(MemorySourceConfig::try_new_exec(&[batches], schema, None)?)
    }
}
