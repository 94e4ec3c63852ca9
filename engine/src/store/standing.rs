//! A ledger's standing entries: those whose number no reversal repeats.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch, RecordBatchOptions};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Fields, Int64Type, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{DFSchema, DataFusionError, Result, project_schema};
use datafusion::datasource::TableType;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, ident, lit};
use datafusion::physical_expr::expressions::col;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlanProperties, execute_stream};
use futures::{TryFutureExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::table::ParquetTable;
use crate::operator::{self, Operator, Plan, Task};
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
    pub ledger: ParquetTable,
    schema: SchemaRef,
    /// The columns of a row's number and sign.
    numbering: (&'static str, &'static str),
}

impl StandingTable {
    pub fn new(ledger: ParquetTable, schema: SchemaRef, numbering: (&'static str, &'static str)) -> Self {
        Self { ledger, schema, numbering }
    }

    pub fn numbering_columns(&self) -> Result<Vec<usize>> {
        let (number, sign) = self.numbering;
        Ok(vec![self.ledger.schema.index_of(number)?, self.ledger.schema.index_of(sign)?])
    }

    /// Whether `filter` says the same of a reversal as of its row. A ledger negates quantities.
    fn holds_for_reversals(&self, filter: &Expr) -> bool {
        let is_repeated = |name: &str| match self.numbering.1 {
            hidden::SIGN => name != hidden::SIGN,
            _ => self.ledger.schema.field_with_name(name).is_ok_and(|field| !field.data_type().is_numeric()),
        };
        !filter.is_volatile() && filter.column_refs().iter().all(|column| is_repeated(&column.name))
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
        let reversed = self.ledger.files.iter().any(|file| file.listing.reversals > 0);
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
        reversals.files.retain(|file| file.listing.reversals > 0);
        if reversals.files.is_empty() {
            let columns = names().map(|name| self.ledger.schema.index_of(name)).collect::<Result<_, _>>()?;
            return self.ledger.scan(state, Some(&columns), &[], limit).await;
        }
        let (number, sign) = self.numbering;
        let filters = || filters.iter().cloned().map(unnormalize_col);
        let wanted = filters().fold(ident(sign).gt(lit(0i64)), Expr::and);
        let shown: Vec<&str> = names().map(String::as_str).chain([number]).collect();
        let repeated = filters().filter(|filter| self.holds_for_reversals(filter));
        let inputs = vec![
            select(&self.ledger, state, &shown, wanted).await?,
            select(&reversals, state, &[number], repeated.fold(ident(sign).lt(lit(0i64)), Expr::and)).await?,
        ];
        Ok(operator::plan(Standing::default(), Arc::clone(&schema), inputs))
    }
}

/// The columns `names` of the rows that pass `filter`, by which the optimiser then skips files.
async fn select(table: &ParquetTable, state: &dyn Session, names: &[&str], filter: Expr) -> Result<Plan> {
    let tested = filter.column_refs();
    let read = names.iter().copied().chain(tested.iter().map(|column| column.name.as_str()));
    let read = read.map(|name| table.schema.index_of(name)).collect::<Result<BTreeSet<_>, _>>()?;
    let scan = table.scan(state, Some(&read.into_iter().collect()), &[], None).await?;
    let schema = scan.schema();
    let predicate = state.create_physical_expr(filter, &DFSchema::try_from(Arc::clone(&schema))?)?;
    let column = |name: &&str| Ok((col(name, &schema)?, (*name).to_owned()));
    let mut columns = names.iter().map(column).collect::<Result<Vec<_>>>()?;
    // The number comes last, and may be among the shown columns as well.
    columns.last_mut().into_iter().for_each(|(_, name)| "weir_number".clone_into(name));
    Ok(Arc::new(ProjectionExec::try_new(columns, Arc::new(FilterExec::try_new(predicate, scan)?))?))
}

/// A set of row numbers. They come in dense runs, so most cost one bit.
#[derive(Default)]
pub(super) struct Numbers(foldhash::HashMap<i64, u64>);

impl Numbers {
    pub fn insert(&mut self, number: i64) {
        *self.0.entry(number >> 6).or_default() |= 1 << (number & 63);
    }

    pub fn contains(&self, number: i64) -> bool {
        self.0.get(&(number >> 6)).is_some_and(|word| word >> (number & 63) & 1 == 1)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Takes entries, with their numbers last, and the numbers of reversals. Numbers are dense, so
/// this needs a bit for each entry where a join would need a hash table.
#[derive(Default, Serialize, Deserialize)]
pub struct Standing {
    #[serde(skip)]
    reversed: OnceCell<Result<Arc<Numbers>, Arc<DataFusionError>>>,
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
            // A failure is kept too, since a plan cannot be run a second time.
            let reading = || read_numbers(reversals, context).map_err(Arc::new);
            let reversed =
                self.reversed.get_or_init(reading).await.clone().map_err(DataFusionError::Shared)?;
            Result::<_>::Ok(
                entries.and_then(move |batch| std::future::ready(drop_reversed(&batch, &reversed, &schema))),
            )
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(task.schema, stream::once(standing).try_flatten())))
    }
}

async fn read_numbers(reversals: Plan, context: Arc<TaskContext>) -> Result<Arc<Numbers>> {
    let mut numbers = Numbers::default();
    let mut batches = execute_stream(reversals, context)?;
    while let Some(batch) = batches.try_next().await? {
        batch
            .column(0)
            .as_primitive::<Int64Type>()
            .values()
            .iter()
            .for_each(|number| numbers.insert(*number));
    }
    Ok(Arc::new(numbers))
}

fn drop_reversed(batch: &RecordBatch, reversed: &Numbers, schema: &SchemaRef) -> Result<RecordBatch> {
    let (columns, numbers) = batch.columns().split_at(schema.fields().len());
    let stands = |number: i64| !reversed.contains(number);
    let keep = BooleanArray::from_unary(numbers[0].as_primitive::<Int64Type>(), stands);
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    let batch = RecordBatch::try_new_with_options(Arc::clone(schema), columns.to_vec(), &options)?;
    Ok(filter_record_batch(&batch, &keep)?)
}
