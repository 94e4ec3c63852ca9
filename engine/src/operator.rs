//! Weir's own plan nodes. Each is serialisable configuration, so a plan can leave the process.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::physical_expr::{Distribution, EquivalenceProperties, Partitioning};
use datafusion::physical_plan::execute_stream;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use datafusion_proto::physical_plan::PhysicalExtensionCodec;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::store::{decode_schema, encode_schema};

pub type Plan = Arc<dyn ExecutionPlan>;

pub trait Operator: Serialize + DeserializeOwned + Send + Sync + 'static {
    const NAME: &'static str;

    fn partitions(&self, inputs: &[Plan]) -> usize;

    /// Whether each input must arrive as one partition.
    fn gathers_inputs(&self) -> bool {
        false
    }

    fn execute(self: Arc<Self>, task: Task<'_>) -> Result<SendableRecordBatchStream>;
}

/// One partition of an operator's work.
pub struct Task<'a> {
    pub partition: usize,
    /// The schema that the operator promised.
    pub schema: SchemaRef,
    pub inputs: &'a [Plan],
    pub context: Arc<TaskContext>,
}

impl Task<'_> {
    /// The whole of an input, for an operator that gathers its inputs. `None` if there is no such input.
    pub fn gathered(&self, input: usize) -> Result<Option<SendableRecordBatchStream>> {
        let run = |plan: &Plan| execute_stream(Arc::clone(plan), Arc::clone(&self.context));
        self.inputs.get(input).map(run).transpose()
    }

    /// Runs `produce` as a task of its own, which ends when the returned stream is dropped.
    pub fn spawn<F>(&self, produce: impl FnOnce(Emitter) -> F) -> SendableRecordBatchStream
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let mut stream = RecordBatchReceiverStream::builder(Arc::clone(&self.schema), 2);
        stream.spawn(produce(Emitter { sender: stream.tx(), schema: Arc::clone(&self.schema) }));
        stream.build()
    }
}

/// Where a spawned operator sends its rows.
pub struct Emitter {
    sender: tokio::sync::mpsc::Sender<Result<RecordBatch>>,
    pub schema: SchemaRef,
}

impl Emitter {
    pub async fn emit(&self, batch: RecordBatch) {
        if batch.num_rows() > 0 {
            // Sending fails only when the reader has gone, and this task is then being cancelled.
            self.sender.send(Ok(batch)).await.ok();
        }
    }
}

/// The columns of `schema`, each found by name.
pub fn assemble(
    schema: &SchemaRef,
    rows: usize,
    column: impl FnMut(&str) -> Result<ArrayRef>,
) -> Result<RecordBatch> {
    let columns =
        schema.fields().iter().map(|field| field.name().as_str()).map(column).collect::<Result<_>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(Arc::clone(schema), columns, &options)?)
}

/// A source's partitions are consecutive runs of its records. Plans made with this do not deal them out.
pub fn keeping_order(state: &SessionState) -> SessionState {
    let mut state = state.clone();
    let options = state.config_mut().options_mut();
    options.optimizer.enable_round_robin_repartition = false;
    options.optimizer.repartition_file_scans = false;
    options.execution.enable_file_stream_work_stealing = false;
    state
}

/// Makes an operator a node of a DataFusion plan.
pub fn plan(operator: impl Operator, schema: SchemaRef, inputs: Vec<Plan>) -> Plan {
    OperatorExec::plan(Arc::new(operator), schema, inputs)
}

trait AnyOperator: Send + Sync {
    fn name(&self) -> &'static str;
    fn partitions(&self, inputs: &[Plan]) -> usize;
    fn gathers_inputs(&self) -> bool;
    fn execute(self: Arc<Self>, task: Task<'_>) -> Result<SendableRecordBatchStream>;
    fn config(&self) -> serde_json::Result<String>;
}

impl<T: Operator> AnyOperator for T {
    fn name(&self) -> &'static str {
        T::NAME
    }
    fn partitions(&self, inputs: &[Plan]) -> usize {
        Operator::partitions(self, inputs)
    }
    fn gathers_inputs(&self) -> bool {
        Operator::gathers_inputs(self)
    }
    fn execute(self: Arc<Self>, task: Task<'_>) -> Result<SendableRecordBatchStream> {
        Operator::execute(self, task)
    }
    fn config(&self) -> serde_json::Result<String> {
        serde_json::to_string(self)
    }
}

struct OperatorExec {
    operator: Arc<dyn AnyOperator>,
    inputs: Vec<Plan>,
    properties: Arc<PlanProperties>,
}

impl OperatorExec {
    fn plan(operator: Arc<dyn AnyOperator>, schema: SchemaRef, inputs: Vec<Plan>) -> Plan {
        let properties = Arc::new(PlanProperties::new(
            EquivalenceProperties::new(schema),
            Partitioning::UnknownPartitioning(operator.partitions(&inputs).max(1)),
            EmissionType::Both,
            Boundedness::Bounded,
        ));
        Arc::new(Self { operator, inputs, properties })
    }
}

impl fmt::Debug for OperatorExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl DisplayAs for OperatorExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let schema = self.schema();
        let columns: Vec<&str> = schema.fields().iter().map(|c| c.name().as_str()).collect();
        write!(f, "{}: columns=[{}]", self.name(), columns.join(", "))
    }
}

impl ExecutionPlan for OperatorExec {
    fn name(&self) -> &str {
        self.operator.name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        self.inputs.iter().collect()
    }

    fn required_input_distribution(&self) -> Vec<Distribution> {
        let wanted = match self.operator.gathers_inputs() {
            true => Distribution::SinglePartition,
            false => Distribution::UnspecifiedDistribution,
        };
        vec![wanted; self.inputs.len()]
    }

    fn with_new_children(self: Arc<Self>, inputs: Vec<Plan>) -> Result<Plan> {
        Ok(Self::plan(Arc::clone(&self.operator), self.schema(), inputs))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let task = Task { partition, schema: self.schema(), inputs: &self.inputs, context };
        Arc::clone(&self.operator).execute(task)
    }
}

type Parser = fn(&str) -> serde_json::Result<Arc<dyn AnyOperator>>;

/// Carries registered operators through `datafusion-proto`.
#[derive(Debug, Clone, Default)]
pub struct Codec {
    parsers: HashMap<&'static str, Parser>,
}

#[derive(Serialize, Deserialize)]
struct Encoded {
    name: String,
    config: String,
    schema: String,
}

impl Codec {
    pub fn register<T: Operator>(&mut self) {
        self.parsers.insert(T::NAME, |text| Ok(Arc::new(serde_json::from_str::<T>(text)?)));
    }
}

impl PhysicalExtensionCodec for Codec {
    fn try_decode(&self, bytes: &[u8], inputs: &[Plan], _: &TaskContext) -> Result<Plan> {
        let damaged = |error: &dyn fmt::Display| internal_datafusion_err!("damaged plan: {error}");
        let node: Encoded = serde_json::from_slice(bytes).map_err(|e| damaged(&e))?;
        let parse = self.parsers.get(node.name.as_str());
        let parse = parse.ok_or_else(|| internal_datafusion_err!("unknown node {}", node.name))?;
        let operator = parse(&node.config).map_err(|e| damaged(&e))?;
        Ok(OperatorExec::plan(operator, decode_schema(&node.schema)?, inputs.to_vec()))
    }

    fn try_encode(&self, node: Plan, bytes: &mut Vec<u8>) -> Result<()> {
        let failed = || internal_datafusion_err!("cannot encode {}", node.name());
        let own = node.downcast_ref::<OperatorExec>().ok_or_else(failed)?;
        let encoded = Encoded {
            name: own.name().to_owned(),
            config: own.operator.config().map_err(|_| failed())?,
            schema: encode_schema(&own.schema()),
        };
        serde_json::to_writer(bytes, &encoded).map_err(|_| failed())
    }
}
