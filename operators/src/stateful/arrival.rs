//! Numbers an epoch's rows in the order in which their source gave them.

use std::sync::Arc;

use arrow::array::{Int64Array, RecordBatch};
use arrow::datatypes::{DataType, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::Expr;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use futures::{StreamExt, TryStreamExt, stream};
use weir_engine::operator::{Plan, keeping_order};
use weir_engine::pipeline::{Planner, Slot, frame};
use weir_engine::{Edge, Output, View};

use super::{Epoch, KEY, Recipe, Rows, output, scan, schema_with, with_columns};

/// Unique within an epoch, and less for an earlier row.
pub const ARRIVAL: &str = "weir_arrival";

/// Adds a private table of the new rows of `input`, with [`ARRIVAL`], and `key` as [`KEY`].
pub fn in_arrival_order(
    planner: &mut Planner<'_>,
    input: Arc<Slot>,
    key: Expr,
) -> weir_engine::Result<Arc<Slot>> {
    let schema = schema_with(&input.schema(), [(ARRIVAL, DataType::Int64), (KEY, DataType::Utf8View)]);
    let table = output(Edge::Append, schema, vec![scan(&input)?], Arrivals { input, key })?;
    let name = planner.add(Output { suffix: ".arrivals", private: true, needs_order: true, ..table })?;
    planner.read(&name, View::New)
}

/// The rows of `plan`, which no later optimisation reaches into.
pub fn from_plan(plan: Plan) -> Result<Rows> {
    partitions(plan.schema(), &plan, None)
}

fn partitions(schema: SchemaRef, plan: &Plan, numbering: Option<Arc<TaskContext>>) -> Result<Rows> {
    let partitions = (0..plan.output_partitioning().partition_count()).map(|partition| {
        Arc::new(Partition {
            plan: Arc::clone(plan),
            partition,
            numbering: numbering.clone(),
            schema: Arc::clone(&schema),
        }) as _
    });
    frame("rows", Arc::new(StreamingTable::try_new(Arc::clone(&schema), partitions.collect())?))
}

struct Arrivals {
    input: Arc<Slot>,
    key: Expr,
}

#[async_trait]
impl Recipe for Arrivals {
    async fn rows(&self, epoch: Epoch<'_>) -> Result<Option<Rows>> {
        if self.input.is_empty() {
            return Ok(None);
        }
        let state = epoch.0.as_any().downcast_ref::<SessionState>();
        let state = keeping_order(state.ok_or_else(|| internal_datafusion_err!("a foreign session"))?);
        let plan = state.create_physical_plan(&scan(&self.input)?.build()?).await?;
        let schema = schema_with(&self.input.schema(), [(ARRIVAL, DataType::Int64)]);
        with_columns(partitions(schema, &plan, Some(state.task_ctx()))?, [self.key.clone().alias(KEY)])
            .map(Some)
    }
}

#[derive(Debug)]
struct Partition {
    plan: Plan,
    partition: usize,
    /// The context that keeps the rows in order, if they are to be numbered.
    numbering: Option<Arc<TaskContext>>,
    schema: SchemaRef,
}

impl PartitionStream for Partition {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (numbered, context) = (self.numbering.is_some(), self.numbering.clone().unwrap_or(context));
        let (schema, mut next) = (Arc::clone(&self.schema), (self.partition as i64) << 40);
        let batches = stream::iter([self.plan.execute(self.partition, context)]).try_flatten();
        let batches = batches.map(move |batch| {
            let (_, mut columns, rows) = batch?.into_parts();
            if numbered {
                columns.push(Arc::new(Int64Array::from_iter_values(next..next + rows as i64)));
            }
            next += rows as i64;
            Ok(RecordBatch::try_new(Arc::clone(&schema), columns)?)
        });
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), batches))
    }
}
