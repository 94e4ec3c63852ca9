//! A user's own SQL.

use std::path::Path;

use datafusion::error::DataFusionError;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::{DataFrame, SessionContext};
use datafusion::sql::parser::{DFParser, Statement};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use weir_engine::config::Document;
use weir_engine::sql::explain;
use weir_engine::{Error, Result, outside};
use weir_operators::sql::json_as_text;

pub fn statements(text: &str) -> Result<Vec<Statement>> {
    Ok(DFParser::parse_sql(text).map_err(|error| mistake(text, error))?.into())
}

/// The text of each statement, as it was written.
pub fn split(text: &str) -> Result<Vec<String>> {
    let tokens = Tokenizer::new(&GenericDialect, text).with_unescape(false).tokenize();
    let tokens = tokens.map_err(|error| mistake(text, ParserError::from(error).into()))?;
    let statements = tokens.split(|token| *token == Token::SemiColon);
    let filled =
        statements.filter(|tokens| !tokens.iter().all(|token| matches!(token, Token::Whitespace(_))));
    Ok(filled.map(|tokens| tokens.iter().map(Token::to_string).collect()).collect())
}

/// Places an error from parsing or planning `text`.
pub fn mistake(text: &str, error: DataFusionError) -> Error {
    in_query(text, explain(error, &[]))
}

/// Plans one of `text`'s statements. One that defines or sets something takes effect at once.
pub async fn plan(session: &SessionContext, text: &str, statement: Statement) -> Result<DataFrame> {
    Ok(session.execute_logical_plan(logical_plan(&session.state(), text, statement).await?).await?)
}

/// This has no effects, whatever the statement.
pub async fn logical_plan(state: &SessionState, text: &str, statement: Statement) -> Result<LogicalPlan> {
    let mut tables = state.resolve_table_references(&statement)?;
    tables.retain(|table| {
        state.schema_for_ref(table.clone()).is_ok_and(|schema| !schema.table_exist(table.table()))
    });
    let plan = outside::plan(state, statement, &[]).await.map_err(|mut error| {
        let missing = tables.iter().find(|table| error.to_string().contains(&format!(".{table}' not found")));
        if let (Some(table), Error::Config(problems)) = (missing, &mut error) {
            let known =
                state.schema_for_ref(table.clone()).map(|schema| schema.table_names()).unwrap_or_default();
            for problem in problems {
                problem.message = format!("unknown table `{table}`");
                *problem = match &known[..] {
                    [] => problem.clone().help("this token is granted no table that exists"),
                    [only] if only == "rejects" => problem.clone().help(
                        "no pipeline has stored a table in this data folder; see `weir run` and --data",
                    ),
                    _ => problem.clone().suggest(table.table(), &known),
                };
            }
        }
        in_query(text, error)
    })?;
    Ok(json_as_text(plan, state)?)
}

fn in_query(text: &str, error: Error) -> Error {
    let query = Document::of_text(Path::new("query"), text);
    query.locate(&query.root, error)
}
