//! Users' SQL expressions: planned once, carried in the plan, and evaluated so that a bad row fails alone.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, new_null_array};
use arrow::compute::{cast, concat};
use arrow::datatypes::{DataType, Schema};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, Result as Planned};
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{Expr, ExprSchemable};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};
use datafusion_proto::bytes::Serializeable;
use serde::{Deserialize, Serialize};
use weir_engine::{Problem, Result, sql};

use super::flat::cells::{Kind, Spelling};
use super::rows::Faults;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Formula {
    /// The column or tag that it sets.
    pub target: String,
    /// The columns that it reads.
    pub inputs: Vec<String>,
    kind: Kind,
    encoded: Vec<u8>,
}

impl Formula {
    /// `key` is its place in the configuration, and ends with its target.
    pub fn plan(state: &SessionState, text: &str, schema: &Schema, kind: Kind, key: &[&str]) -> Result<Self> {
        let schema = Arc::new(DFSchema::try_from(schema.clone())?);
        let parsed = sql::expression(state, text, &schema, key)?;
        let (expression, gives) = ready(state, parsed, &schema).map_err(|error| sql::explain(error, key))?;
        if !kind.accepts(&gives) {
            let problem = Problem::new(format!("this gives {gives}, where {} is needed", kind.describe()))
                .help("`record->>'key'` gives text, and CAST(value AS type) converts a value");
            return Err(key.iter().rev().fold(problem, Problem::under).into());
        }
        let mut inputs: Vec<String> = expression.column_refs().iter().map(|c| c.name.clone()).collect();
        inputs.sort();
        let target = key.last().copied().unwrap_or_default().to_owned();
        Ok(Self { target, inputs, kind, encoded: expression.to_bytes()?.to_vec() })
    }

    pub fn compile(&self, schema: &Schema, context: &TaskContext) -> Result<Compiled> {
        let expression = Expr::from_bytes_with_ctx(&self.encoded, context)?;
        let props = ExecutionProps::new();
        let expression = create_physical_expr(&expression, &DFSchema::try_from(schema.clone())?, &props)?;
        let gives = expression.data_type(schema)?;
        Ok(Compiled { target: self.target.clone(), kind: self.kind, expression, gives })
    }
}

/// Does for one expression what the analyser and the optimiser do for a plan.
fn ready(state: &SessionState, parsed: Expr, schema: &Arc<DFSchema>) -> Planned<(Expr, DataType)> {
    let context = SimplifyContext::builder()
        .with_schema(Arc::clone(schema))
        .with_config_options(Arc::clone(state.config_options()))
        .with_query_execution_start_time(Some(chrono::Utc::now()));
    let simplifier = ExprSimplifier::new(context.build());
    let mut expression = parsed.unalias();
    for rewrite in state.analyzer().function_rewrites() {
        expression =
            expression.transform_up(|part| rewrite.rewrite(part, schema, state.config_options()))?.data;
    }
    let expression = simplifier.simplify(simplifier.coerce(expression, schema)?)?;
    // Refuses aggregates and whatever else cannot be worked out from one row.
    create_physical_expr(&expression, schema, state.execution_props())?;
    let gives = expression.get_type(schema.as_ref())?;
    Ok((expression, gives))
}

pub struct Compiled {
    pub target: String,
    kind: Kind,
    expression: Arc<dyn PhysicalExpr>,
    gives: DataType,
}

impl Compiled {
    pub fn evaluate(
        &self,
        batch: &RecordBatch,
        spelling: &Spelling,
        faults: &mut Faults,
    ) -> Result<ArrayRef> {
        let values = self.bisect(batch, 0, faults)?;
        spelling.convert(&values, self.kind, &self.target, faults)
    }

    fn bisect(&self, batch: &RecordBatch, first_row: usize, faults: &mut Faults) -> Result<ArrayRef> {
        let rows = batch.num_rows();
        match self.expression.evaluate(batch).and_then(|values| values.into_array(rows)) {
            Ok(values) => Ok(cast(&values, &self.gives)?),
            Err(_) if rows <= 1 => {
                // DataFusion's own message quotes the value.
                faults.add(first_row, format!("the expression for `{}` fails on this record", self.target));
                Ok(new_null_array(&self.gives, rows))
            }
            Err(_) => {
                let half = rows / 2;
                let front = self.bisect(&batch.slice(0, half), first_row, faults)?;
                let back = self.bisect(&batch.slice(half, rows - half), first_row + half, faults)?;
                Ok(concat(&[&front, &back])?)
            }
        }
    }
}
