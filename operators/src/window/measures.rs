//! A window's output columns, and the parts that it keeps of each group to revise them.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchemaRef, Result};
use datafusion::execution::context::ExecutionProps;
use datafusion::functions_aggregate::sum::sum_udaf;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::utils::find_aggregate_exprs;
use datafusion::logical_expr::{AggregateUDF, Expr, ExprSchemable, cast, ident, lit, when};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::aggregate::LoweredAggregateBuilder;
use weir_engine::hidden::SIGN;

use super::states::States;

/// How many rows a group has.
pub const ROWS: &str = "weir_rows";

/// What a group needs when its input changes. Each asks more than the one before.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Upkeep {
    /// Exact sums and counts, from which a row can be subtracted.
    Add,
    /// States that merge, and are computed again when a row is taken back.
    Merge,
    /// The state would be the rows themselves, so a touched group is computed again from them.
    Recompute,
}

#[derive(Clone)]
pub struct Measures {
    pub upkeep: Upkeep,
    pub parts: Vec<Part>,
    /// The named output columns, from the parts.
    pub columns: Vec<Expr>,
}

#[derive(Clone)]
pub struct Part {
    pub name: String,
    pub of_rows: Expr,
    of_parts: Arc<AggregateUDF>,
}

impl Part {
    pub fn merged(&self) -> Expr {
        self.of_parts.call(vec![ident(&self.name)]).alias(&self.name)
    }
}

impl Measures {
    /// With DataFusion's own aggregates, whose parts are their results.
    pub fn recomputed(measures: &[Expr]) -> Result<Self> {
        let mut plain = Self::empty(Upkeep::Recompute);
        let part = |aggregate: Expr| (aggregate.clone(), plain.part(aggregate, sum_udaf()));
        let values = find_aggregate_exprs(measures).into_iter().map(part).collect();
        plain.with_columns(measures, &values)
    }

    /// `schema` is that of the rows, which have a sign.
    pub fn incremental(measures: &[Expr], schema: &DFSchemaRef) -> Result<Self> {
        let simplifier =
            ExprSimplifier::new(SimplifyContext::builder().with_schema(Arc::clone(schema)).build());
        let (mut kept, mut values) = (Self::empty(Upkeep::Add), HashMap::new());
        for aggregate in find_aggregate_exprs(measures) {
            let typed = simplifier.simplify(simplifier.coerce(aggregate.clone(), schema)?)?;
            let value = match &typed {
                Expr::AggregateFunction(call) => match kept.add_up(call, typed.get_type(schema)?)? {
                    Some(value) => Some(value),
                    None => kept.merge(call, schema)?,
                },
                _ => None,
            };
            let Some(value) = value else { return Self::recomputed(measures) };
            values.insert(aggregate, value);
        }
        kept.with_columns(measures, &values)
    }

    /// The parts that are stored with a group.
    pub fn kept(&self) -> &[Part] {
        if self.upkeep == Upkeep::Recompute { &self.parts[..1] } else { &self.parts }
    }

    fn empty(upkeep: Upkeep) -> Self {
        let rows = Part { name: ROWS.to_owned(), of_rows: sum(ident(SIGN), None), of_parts: sum_udaf() };
        Self { upkeep, parts: vec![rows], columns: Vec::new() }
    }

    fn part(&mut self, of_rows: Expr, of_parts: Arc<AggregateUDF>) -> Expr {
        if let Some(same) = self.parts.iter().find(|part| part.of_rows == of_rows) {
            return ident(&same.name);
        }
        let name = format!("weir_part_{}", self.parts.len());
        self.parts.push(Part { name: name.clone(), of_rows, of_parts });
        ident(name)
    }

    /// The value of a count, or of a sum in which nothing is rounded.
    fn add_up(&mut self, call: &AggregateFunction, kind: DataType) -> Result<Option<Expr>> {
        let (name, params) = (call.func.name(), &call.params);
        let is_exact = matches!(kind, DataType::Int64 | DataType::Decimal128(..));
        if params.distinct || !is_exact || !["sum", "count"].contains(&name) {
            return Ok(None);
        }
        let may_be_null = |value: &&Expr| value.as_literal().is_none_or(|value| value.is_null());
        let known = params.args.iter().filter(may_be_null).map(|value| value.clone().is_not_null());
        let counted = known.chain(params.filter.as_deref().cloned()).reduce(Expr::and);
        let count = self.part(sum(ident(SIGN), counted), sum_udaf());
        let count = when(count.clone().is_null(), lit(0i64)).otherwise(count)?;
        let (Some(value), "sum") = (params.args.first(), name) else { return Ok(Some(count)) };
        let value = when(ident(SIGN).lt(lit(0i64)), -value.clone()).otherwise(value.clone())?;
        let total = self.part(sum(value, params.filter.as_deref().cloned()), sum_udaf());
        // A sum of no values is unknown, not zero, also when its values were taken back.
        when(count.gt(lit(0i64)), cast(total, kind)).end().map(Some)
    }

    /// The value of an aggregate whose state is worth keeping.
    fn merge(&mut self, call: &AggregateFunction, schema: &DFSchemaRef) -> Result<Option<Expr>> {
        let (whole, properties) = (Expr::AggregateFunction(call.clone()), ExecutionProps::new());
        let lowered = LoweredAggregateBuilder::new(&whole, schema, schema.as_arrow(), &properties);
        let aggregate =
            lowered.with_name(format!("{}_{}", call.func.name(), self.parts.len())).build()?.aggregate;
        let needs_order = aggregate.order_sensitivity().hard_requires();
        let states = States::new(aggregate)?;
        let params = &call.params;
        let is_sketch = call.func.name().starts_with("approx_");
        if !is_sketch && (needs_order || (states.has_list() && !params.distinct)) {
            return Ok(None);
        }
        self.upkeep = Upkeep::Merge;
        let ordered_by = params.order_by.iter().map(|sort| sort.expr.clone());
        let arguments = params.args.iter().cloned().chain(ordered_by).collect();
        let of_rows = filtered(Arc::new(states.of_rows()), arguments, params.filter.as_deref().cloned());
        Ok(Some(states.result(self.part(of_rows, Arc::new(states.of_states())))))
    }

    fn with_columns(mut self, measures: &[Expr], values: &HashMap<Expr, Expr>) -> Result<Self> {
        let substitute = |expr: Expr| {
            Ok(match values.get(&expr) {
                Some(value) => Transformed::new(value.clone(), true, TreeNodeRecursion::Jump),
                None => Transformed::no(expr),
            })
        };
        for measure in measures {
            self.columns.push(measure.clone().transform_down(substitute)?.data);
        }
        Ok(self)
    }
}

fn sum(value: Expr, filter: Option<Expr>) -> Expr {
    filtered(sum_udaf(), vec![value], filter)
}

fn filtered(function: Arc<AggregateUDF>, arguments: Vec<Expr>, filter: Option<Expr>) -> Expr {
    let call = AggregateFunction::new_udf(function, arguments, false, filter.map(Box::new), Vec::new(), None);
    Expr::AggregateFunction(call)
}
