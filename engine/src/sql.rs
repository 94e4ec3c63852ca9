//! Users' SQL: planning it before any data is read, and explaining its mistakes.

use datafusion::common::{DFSchema, SchemaError};
use datafusion::error::DataFusionError;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan};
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
    state.optimize(plan).map(drop).map_err(|error| explain(error, key))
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
        other => {
            let message = other.message();
            let (message, rest) = message.split_once('\n').unwrap_or((&message, ""));
            let help =
                Some(rest.trim()).filter(|rest| !rest.is_empty() && !rest.contains("bug in DataFusion"));
            Problem::new(message)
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
