//! Types the columns that a mapping computes with by their use, so that a stray cell spoils only its row.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};

use super::cells::Kind;
use super::sheet::Wanted;

/// Functions that give one of their arguments.
const CHOOSERS: &[&str] = &["coalesce", "nvl", "ifnull", "nullif", "greatest", "least", "abs"];
const OF_NUMBERS: &[&str] = &["round", "floor", "ceil", "trunc", "power", "from_unixtime"];

/// What an expression needs of a value.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    /// Text will do.
    Nothing,
    /// Whatever the column holds besides text.
    Typed,
    /// A number, unless the column holds times.
    Operand,
    /// A term of a count.
    Whole,
}

/// Sets the kind of each inferred column that `expression`, whose result is a `target`, computes with.
pub fn settle(expression: &Expr, target: Kind, inputs: &mut [Wanted]) {
    let need = match target {
        Kind::Count => Need::Whole,
        Kind::Money => Need::Operand,
        _ => Need::Nothing,
    };
    visit(expression, need, &mut |name, need| {
        let Some(input) = inputs.iter_mut().find(|input| input.name == name) else { return };
        let Some(sample) = input.sample else { return };
        let is_time = matches!(sample.besides_text, Some(Kind::Time | Kind::Date));
        input.kind = match (need, sample.besides_text) {
            (Need::Nothing, _) | (Need::Typed, None) => input.kind,
            (Need::Whole, _) if !is_time => Kind::Integer,
            (_, Some(kind)) => kind,
            (_, None) if target == Kind::Money => Kind::Decimal,
            (_, None) => Kind::Integer,
        };
    });
}

fn is_text(expression: &Expr) -> bool {
    expression.as_literal().is_some_and(|value| value.try_as_str().is_some())
}

fn visit(expression: &Expr, need: Need, found: &mut dyn FnMut(&str, Need)) {
    let mut children = Vec::new();
    // Collecting cannot fail.
    let _ = expression.apply_children(|child| {
        children.push(child);
        Ok(TreeNodeRecursion::Continue)
    });
    let beside_text = children.iter().copied().any(is_text);
    let needed = match expression {
        Expr::Column(column) => return found(&column.name, need),
        Expr::Case(case) => {
            let is_of_text = case.when_then_expr.iter().any(|(when, _)| is_text(when));
            let tested = if is_of_text { Need::Nothing } else { Need::Typed };
            case.expr.iter().for_each(|value| visit(value, tested, found));
            for (when, then) in &case.when_then_expr {
                visit(when, Need::Typed, found);
                visit(then, need, found);
            }
            return case.else_expr.iter().for_each(|value| visit(value, need, found));
        }
        Expr::BinaryExpr(BinaryExpr { op, .. }) => match op {
            Operator::Plus | Operator::Minus if need == Need::Whole => need,
            op if op.is_numerical_operators() => Need::Operand,
            op if beside_text || *op == Operator::StringConcat => Need::Nothing,
            _ => Need::Typed,
        },
        Expr::ScalarFunction(call) => match call.name() {
            name if name.starts_with("date_") => Need::Typed,
            name if OF_NUMBERS.contains(&name) => Need::Operand,
            _ if beside_text => Need::Nothing,
            name if name.starts_with("to_timestamp") => Need::Typed,
            name if CHOOSERS.contains(&name) => need,
            _ => Need::Nothing,
        },
        Expr::Alias(_) | Expr::Negative(_) => need,
        Expr::Not(_) | Expr::IsTrue(_) | Expr::IsFalse(_) => Need::Typed,
        Expr::Between(_) | Expr::InList(_) if !beside_text => Need::Typed,
        _ => Need::Nothing,
    };
    children.into_iter().for_each(|child| visit(child, needed, found));
}
