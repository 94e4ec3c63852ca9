//! A ledger's standing entries: those whose number no reversal repeats.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch, RecordBatchOptions};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Fields, Int64Type, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Result, project_schema};
use datafusion::datasource::TableType;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, ident, lit};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlanProperties, execute_stream};
use futures::{TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::table::ParquetTable;
use crate::operator::{self, Operator, Plan, Task};
use crate::pipeline::frame;
use crate::{Edge, hidden, ledger};

/// The columns that a table shows of the rows that stand.
pub(crate) fn standing_schema(stored: &SchemaRef, edge: Edge) -> SchemaRef {
    let is_shown = |name: &str| match edge {
        Edge::Ledger => name != ledger::ENTRY,
        Edge::Update => !name.starts_with(hidden::PREFIX),
        Edge::Append | Edge::Replace => true,
    };
    Arc::new(Schema::new(
        stored.fields().iter().filter(|field| is_shown(field.name())).cloned().collect::<Fields>(),
    ))
}

#[derive(Debug)]
pub(super) struct StandingTable {
    ledger: ParquetTable,
    schema: SchemaRef,
    /// The columns of a row's number and sign.
    numbering: (&'static str, &'static str),
}

impl StandingTable {
    pub fn new(ledger: ParquetTable, schema: SchemaRef, numbering: (&'static str, &'static str)) -> Self {
        Self { ledger, schema, numbering }
    }
}

#[async_trait]
impl TableProvider for StandingTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        let reversed = self.ledger.files.iter().any(|(_, file)| file.reversals > 0);
        let support = if reversed {
            TableProviderFilterPushDown::Exact
        } else {
            TableProviderFilterPushDown::Unsupported
        };
        Ok(vec![support; filters.len()])
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Plan> {
        let schema = project_schema(&self.schema, projection)?;
        let names = || schema.fields().iter().map(|field| field.name());
        let mut reversals = self.ledger.clone();
        reversals.files.retain(|(_, file)| file.reversals > 0);
        if reversals.files.is_empty() {
            let columns = names().map(|name| self.ledger.schema.index_of(name)).collect::<Result<_, _>>()?;
            return self.ledger.scan(state, Some(&columns), &[], limit).await;
        }
        let (number, sign) = self.numbering;
        let wanted = filters.iter().cloned().map(unnormalize_col).fold(ident(sign).gt(lit(0i64)), Expr::and);
        let entries = frame("ledger", Arc::new(self.ledger.clone()))?
            .filter(wanted)?
            .project(names().map(ident).chain([ident(number).alias("weir_number")]))?;
        let reversals = frame("ledger", Arc::new(reversals))?
            .filter(ident(sign).lt(lit(0i64)))?
            .project([ident(number)])?;
        let inputs = vec![
            state.create_physical_plan(&entries.build()?).await?,
            state.create_physical_plan(&reversals.build()?).await?,
        ];
        Ok(operator::plan(Standing::default(), Arc::clone(&schema), inputs))
    }
}

/// Takes entries, with their numbers last, and the numbers of reversals. Numbers are dense, so
/// this needs a bit for each entry where a join would need a hash table.
#[derive(Default, Serialize, Deserialize)]
pub struct Standing {
    #[serde(skip)]
    reversed: OnceCell<Arc<Vec<u64>>>,
}

impl Operator for Standing {
    const NAME: &'static str = "StandingExec";

    fn partitions(&self, inputs: &[Plan]) -> usize {
        inputs[0].output_partitioning().partition_count()
    }

    fn execute(self: Arc<Self>, task: Task<'_>) -> Result<SendableRecordBatchStream> {
        let entries = task.inputs[0].execute(task.partition, Arc::clone(&task.context))?;
        let (reversals, context, schema) =
            (Arc::clone(&task.inputs[1]), task.context, Arc::clone(&task.schema));
        let standing = async move {
            let reversed =
                Arc::clone(self.reversed.get_or_try_init(|| read_numbers(reversals, context)).await?);
            Result::<_>::Ok(
                entries.and_then(move |batch| std::future::ready(drop_reversed(&batch, &reversed, &schema))),
            )
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(task.schema, stream::once(standing).try_flatten())))
    }
}

async fn read_numbers(reversals: Plan, context: Arc<TaskContext>) -> Result<Arc<Vec<u64>>> {
    let mut bits: Vec<u64> = Vec::new();
    let mut batches = execute_stream(reversals, context)?;
    while let Some(batch) = batches.try_next().await? {
        for number in batch.column(0).as_primitive::<Int64Type>().values() {
            let word = *number as usize / 64;
            bits.resize(bits.len().max(word + 1), 0);
            bits[word] |= 1 << (number % 64);
        }
    }
    Ok(Arc::new(bits))
}

fn drop_reversed(batch: &RecordBatch, reversed: &[u64], schema: &SchemaRef) -> Result<RecordBatch> {
    let (columns, numbers) = batch.columns().split_at(schema.fields().len());
    let stands =
        |number: i64| reversed.get(number as usize / 64).is_none_or(|word| word >> (number % 64) & 1 == 0);
    let keep = BooleanArray::from_unary(numbers[0].as_primitive::<Int64Type>(), stands);
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    let batch = RecordBatch::try_new_with_options(Arc::clone(schema), columns.to_vec(), &options)?;
    Ok(filter_record_batch(&batch, &keep)?)
}
