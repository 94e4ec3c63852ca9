//! A user's own SQL.

use std::path::Path;

use datafusion::prelude::{DataFrame, SessionContext};
use datafusion::sql::parser::{DFParser, Statement};
use weir_engine::config::Document;
use weir_engine::sql::explain;
use weir_engine::{Error, Result};
use weir_operators::sql::json_as_text;

pub fn statements(text: &str) -> Result<Vec<Statement>> {
    Ok(DFParser::parse_sql(text).map_err(|error| in_query(text, explain(error, &[])))?.into())
}

/// Plans one of `text`'s statements. One that defines or sets something takes effect at once.
pub async fn plan(session: &SessionContext, text: &str, statement: Statement) -> Result<DataFrame> {
    let state = session.state();
    let mut tables = state.resolve_table_references(&statement)?;
    tables.retain(|table| !session.table_exist(table.clone()).unwrap_or(true));
    let plan = state.statement_to_plan(statement).await.map_err(|error| {
        let missing = tables.iter().find(|table| error.to_string().contains(&format!(".{table}' not found")));
        let mut error = explain(error, &[]);
        if let (Some(table), Error::Config(problems)) = (missing, &mut error) {
            let known =
                state.schema_for_ref(table.clone()).map(|schema| schema.table_names()).unwrap_or_default();
            for problem in problems {
                problem.message = format!("unknown table `{table}`");
                *problem = match known.len() {
                    0 | 1 => problem.clone().help(
                        "no pipeline has stored a table in this data folder; see `weir run` and --data",
                    ),
                    _ => problem.clone().suggest(table.table(), &known),
                };
            }
        }
        in_query(text, error)
    })?;
    Ok(session.execute_logical_plan(json_as_text(plan, &state)?).await?)
}

fn in_query(text: &str, error: Error) -> Error {
    let query = Document::of_text(Path::new("query"), text);
    query.locate(&query.root, error)
}
