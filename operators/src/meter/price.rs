//! Turns merged calls into ledger entries.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, RecordBatch, new_null_array};
use arrow::datatypes::{DataType, Int64Type, SchemaRef};
use datafusion::common::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::StreamExt;
use serde::{Deserialize, Serialize};
use weir_engine::events::SUBSETS;
use weir_engine::ledger::ENTRY;
use weir_engine::operator::{Operator, Plan, Task, assemble};

use super::columns::{PARTS, TOTAL, get};
use super::merge::totals;
use crate::prices::{PriceBook, Pricer, PricesConfig};

#[derive(Serialize, Deserialize)]
pub struct Price {
    pub prices: PricesConfig,
    /// The moment whose rates apply to calls without a time, in microseconds.
    pub now: i64,
    /// Spares building the book again in the process that planned the node.
    #[serde(skip)]
    pub book: Option<Arc<PriceBook>>,
}

impl Operator for Price {
    const NAME: &'static str = "PriceExec";

    fn partitions(&self, inputs: &[Plan]) -> usize {
        inputs[0].output_partitioning().partition_count()
    }

    fn execute(self: Arc<Self>, task: Task<'_>) -> Result<SendableRecordBatchStream> {
        let book = match &self.book {
            Some(book) => Arc::clone(book),
            None => Arc::new(PriceBook::new(&self.prices)?),
        };
        let (mut pricer, schema) = (Pricer::new(book, self.now), Arc::clone(&task.schema));
        let calls = task.inputs[0].execute(task.partition, task.context)?;
        let entries = calls.map(move |calls| price(&calls?, &mut pricer, &schema));
        Ok(Box::pin(RecordBatchStreamAdapter::new(task.schema, entries)))
    }
}

fn price(calls: &RecordBatch, pricer: &mut Pricer, schema: &SchemaRef) -> Result<RecordBatch> {
    let (rows, totals) = (calls.num_rows(), totals(calls)?);
    // A table made by SQL may leave out the counts that it has no use for.
    let calls = assemble(calls.schema_ref(), rows, |name| {
        let column = get(calls, name)?;
        let is_count = || PARTS.contains(&name) || SUBSETS.iter().any(|subset| subset.name == name);
        Ok(if column.null_count() > 0 && is_count() {
            zero_filled(column, &totals, PARTS.contains(&name))
        } else {
            Arc::clone(column)
        })
    })?;
    let priced = pricer.price(&calls)?;
    assemble(schema, rows, |name| {
        Ok(match name {
            ENTRY => new_null_array(&DataType::Int64, rows),
            TOTAL => Arc::new(totals.clone()),
            "cost" => Arc::clone(&priced.cost),
            "list_cost" => Arc::clone(&priced.list_cost),
            "price_status" => Arc::clone(&priced.price_status),
            "price_source" => Arc::clone(&priced.price_source),
            _ => Arc::clone(get(&calls, name)?),
        })
    })
}

/// Buckets stay null where no usage was reported at all.
fn zero_filled(counts: &ArrayRef, totals: &Int64Array, is_bucket: bool) -> ArrayRef {
    let values = counts.as_primitive::<Int64Type>().iter().map(|count| count.unwrap_or(0));
    Arc::new(Int64Array::new(values.collect(), totals.nulls().filter(|_| is_bucket).cloned()))
}
