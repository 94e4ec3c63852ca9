//! Users' SQL: planning it before any data is read, and explaining its mistakes.

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, SchemaError};
use datafusion::error::DataFusionError;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;

use crate::{Error, Problem, Result};

/// Parses one expression over `schema`. Mistakes are [`Error::Config`], placed under `key`.
pub fn expression(state: &SessionState, text: &str, schema: &DFSchema, key: &[&str]) -> Result<Expr> {
    let plan = || {
        let mut parser = Parser::new(&GenericDialect).try_with_sql(text)?;
        let parsed = parser.parse_expr_with_alias()?;
        parser.expect_token(&Token::EOF)?;
        state.create_logical_expr_from_sql_expr(parsed, schema)
    };
    plan().map_err(|error| explain(error, key))
}

/// Finds the type errors that DataFusion would otherwise report only when `plan` runs.
pub fn verify(state: &SessionState, plan: &LogicalPlan, key: &[&str]) -> Result<()> {
    state.optimize(plan).map_err(|error| explain(error, key))?;
    let mut problems = Vec::new();
    plan.apply_with_subqueries(|node| {
        problems.extend(fails_on_rows(node));
        Ok(TreeNodeRecursion::Continue)
    })?;
    let placed: Vec<Problem> =
        problems.into_iter().map(|problem| key.iter().rev().fold(problem, Problem::under)).collect();
    if placed.is_empty() { Ok(()) } else { Err(Error::Config(placed)) }
}

/// Settles the types of the plan's columns. Until then a `UNION` has those of its first branch.
pub fn analyse(state: &SessionState, plan: LogicalPlan) -> Result<LogicalPlan, DataFusionError> {
    state.analyzer().execute_and_check(plan, state.config_options(), |_, _| {})
}

/// Mistakes that DataFusion accepts until it meets a row.
fn fails_on_rows(node: &LogicalPlan) -> Option<Problem> {
    let type_of = |value: &Expr| node.inputs().iter().find_map(|input| value.get_type(input.schema()).ok());
    if let LogicalPlan::Aggregate(aggregate) = node
        && aggregate.group_expr.iter().any(|key| matches!(type_of(key), Some(DataType::Map(..))))
    {
        return Some(
            Problem::new("a map cannot be grouped by")
                .help("use one of its values, as in tags['team'], or to_text(tags)"),
        );
    }
    let mut found = None;
    let mut inspect = |part: &Expr| {
        if let Expr::BinaryExpr(BinaryExpr { left, op, right }) = part
            && op.swap().is_some()
            && let (Expr::Column(column), other) | (other, Expr::Column(column)) =
                (left.as_ref(), right.as_ref())
            && type_of(&Expr::Column(column.clone())).is_some_and(|kind| kind.is_string())
            && type_of(other).is_some_and(|kind| kind.is_numeric())
        {
            let within =
                column.spans().first().map(|span| (span.start.line as usize, span.start.column as usize));
            let problem = Problem::new(format!("`{}` is text, and is compared with a number", column.name));
            found = Some(Problem { within, ..problem.help("quote the number, or use TRY_CAST") });
        }
        Ok(TreeNodeRecursion::Continue)
    };
    node.apply_expressions(|expression| expression.apply(&mut inspect)).ok()?;
    found
}

/// An error from running a query, without the value that it failed on, which may be a prompt.
pub(crate) fn without_values(error: &Error) -> String {
    let message = error.to_string();
    match (error, message.find('\''), message.rfind('\'')) {
        (Error::Query(_), Some(first), Some(last)) if first < last => {
            format!(
                "{}…{}\nTRY_CAST gives null for a value that does not convert.",
                &message[..=first],
                &message[last..]
            )
        }
        _ => message,
    }
}

/// Turns a planning error into problems under `key`, with positions inside the SQL text.
pub fn explain(error: DataFusionError, key: &[&str]) -> Error {
    let place = |problem: Problem| key.iter().rev().fold(problem, Problem::under);
    Error::Config(error.iter().map(|error| place(problem(error))).collect())
}

fn problem(error: &DataFusionError) -> Problem {
    let mut problem = match error.find_root() {
        DataFusionError::SchemaError(error, _) => match error.as_ref() {
            SchemaError::FieldNotFound { field, valid_fields } => {
                Problem::new(format!("unknown column `{}`", field.name))
                    .help("put text in single quotes")
                    .suggest(&field.name, valid_fields.iter().map(|known| &known.name))
            }
            other => Problem::new(other.to_string()),
        },
        DataFusionError::SQL(error, _) => syntax(&error.to_string()),
        DataFusionError::External(own) => Problem::new(own.to_string()),
        DataFusionError::NotImplemented(what) if what.starts_with("SHOW") => Problem::new(what)
            .help("SHOW TABLES lists stored tables, and SELECT * FROM contents('NAME') a connection's"),
        other => {
            let message = other.message();
            let (message, rest) = message.split_once('\n').unwrap_or((&message, ""));
            let help =
                Some(rest.trim()).filter(|rest| !rest.is_empty() && !rest.contains("bug in DataFusion"));
            Problem::new(message.replace("Internal error: ", ""))
                .help(help.unwrap_or("check the columns' types; CAST(value AS type) converts one"))
        }
    };
    if let Some(span) = error.diagnostic().and_then(|diagnostic| diagnostic.span) {
        problem.within = Some((span.start.line as usize, span.start.column as usize));
    }
    problem
}

/// The parser gives its position only as text: `… at Line: 1, Column: 8`.
fn syntax(message: &str) -> Problem {
    let message = message.trim_start_matches("sql parser error: ");
    let (message, place) = message.rsplit_once(" at Line: ").unwrap_or((message, ""));
    let within =
        place.split_once(", Column: ").and_then(|(line, column)| line.parse().ok().zip(column.parse().ok()));
    let problem = Problem::new(format!("invalid SQL: {message}"));
    Problem { within, ..problem.help("text takes single quotes, and names double quotes") }
}
