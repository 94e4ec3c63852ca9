//! Row-wise SQL over a ledger. It can take entries as they come only if it turns a reversal into
//! the reversal of its own output.

use arrow::datatypes::DataType;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::{
    BinaryExpr, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Operator, Volatility, ident,
};
use weir_engine::ledger::{CALLS, ENTRY};

/// A ledger's numbers are quantities, which a reversal negates. Only this one is a place.
const LINE: &str = "line";

/// The same query over the ledger's raw `entries`, if that is exact: it keeps `calls`, filters by no
/// quantity, and gives only dimensions and multiples or sums of quantities.
pub fn over_entries(query: &LogicalPlan, entries: LogicalPlanBuilder) -> Result<Option<LogicalPlan>> {
    let LogicalPlan::Projection(select) = query else { return Ok(None) };
    let (filter, mut from) = match select.input.as_ref() {
        LogicalPlan::Filter(filter) => (Some(&filter.predicate), filter.input.as_ref()),
        other => (None, other),
    };
    if let LogicalPlan::SubqueryAlias(alias) = from {
        from = &alias.input;
    }
    if !matches!(from, LogicalPlan::TableScan(_)) {
        return Ok(None);
    }
    let input = Input(from.schema());
    let filter = filter.cloned().map(unnormalize_col);
    let names = select.schema.fields().iter().map(|field| field.name().as_str());
    let columns: Vec<(&str, Expr)> =
        names.zip(select.expr.iter().map(|column| unnormalize_col(column.clone().unalias()))).collect();
    let is_exact = |(name, column): &(&str, Expr)| match *name {
        ENTRY => false,
        CALLS | LINE => *column == ident(*name),
        _ if column.get_type(input.0).is_ok_and(|kind| kind.is_numeric()) => input.is_linear(column),
        _ => input.ignores_sign(column),
    };
    let keeps_calls = columns.iter().any(|(name, _)| *name == CALLS);
    if !(keeps_calls
        && columns.iter().all(is_exact)
        && filter.iter().all(|filter| input.ignores_sign(filter)))
    {
        return Ok(None);
    }
    let entries = filter.into_iter().try_fold(entries, LogicalPlanBuilder::filter)?;
    let columns = columns.into_iter().map(|(name, column)| column.alias(name));
    entries.project([ident(ENTRY)].into_iter().chain(columns))?.build().map(Some)
}

struct Input<'a>(&'a DFSchema);

impl Input<'_> {
    fn is_quantity(&self, name: &str) -> bool {
        name != LINE
            && self.0.field_with_unqualified_name(name).is_ok_and(|field| field.data_type().is_numeric())
    }

    /// Whether it has the same value for an entry and, later, for its reversal.
    fn ignores_sign(&self, expression: &Expr) -> bool {
        let differs = |part: &Expr| {
            Ok(match part {
                Expr::Column(column) => self.is_quantity(&column.name),
                Expr::ScalarFunction(call) => call.func.signature().volatility != Volatility::Immutable,
                _ => false,
            })
        };
        expression.exists(differs).is_ok_and(|differs| !differs)
    }

    fn is_linear(&self, expression: &Expr) -> bool {
        match expression {
            Expr::Column(column) => self.is_quantity(&column.name),
            Expr::Negative(inner) => self.is_linear(inner),
            Expr::Cast(cast) => {
                let keeps_sign =
                    |kind: DataType| kind.is_signed_integer() || kind.is_decimal() || kind.is_floating();
                expression.get_type(self.0).is_ok_and(keeps_sign) && self.is_linear(&cast.expr)
            }
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
                Operator::Plus | Operator::Minus => self.is_linear(left) && self.is_linear(right),
                Operator::Multiply if self.ignores_sign(left) => self.is_linear(right),
                Operator::Multiply | Operator::Divide => self.is_linear(left) && self.ignores_sign(right),
                _ => false,
            },
            _ => false,
        }
    }
}
