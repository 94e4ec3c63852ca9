//! Lists that come from `weir.yaml`, from a table, or from both.

use datafusion::prelude::{SQLOptions, SessionContext};
use futures::TryStreamExt;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use weir_engine::output::cell_texts;
use weir_engine::{Engine, Error, Problem, Result, Tally, sql};

/// Gives `add` each item of the section `key`, and then each row of `query`.
pub async fn add_each<S: DeserializeOwned + Default, T: DeserializeOwned>(
    engine: &Engine,
    session: &SessionContext,
    key: &str,
    query: &Option<String>,
    items: impl FnOnce(S) -> Vec<T>,
    mut add: impl FnMut(T) -> Result<(), Problem>,
) -> Result<()> {
    engine.section(key, |section: S| {
        let added = items(section).into_iter().enumerate();
        let problems: Vec<Problem> =
            added.filter_map(|(at, item)| Some(add(item).err()?.under(at))).collect();
        if problems.is_empty() { Ok(()) } else { Err(Error::Config(problems)) }
    })?;
    let Some(query) = query else { return Ok(()) };
    let place = ["billing", "import", key];
    let mistake = |problem: Problem| place.iter().rev().fold(problem, Problem::under);
    for (index, row) in rows(session, query, &place).await?.into_iter().enumerate() {
        let whose = row.get("account").and_then(Value::as_str).map(|name| format!(", of `{name}`"));
        let item = serde_json::from_value(Value::Object(row)).map_err(|error| {
            match error.to_string().split_once(" field ") {
                Some((fault @ ("unknown" | "missing"), rest)) => {
                    Problem::new(format!("{fault} column {rest}"))
                        .help("choose or rename columns with SELECT")
                }
                _ => Problem::new(error.to_string()),
            }
        });
        item.and_then(&mut add).map_err(|problem| {
            let message = format!("row {}{}: {}", index + 1, whose.unwrap_or_default(), problem.message);
            mistake(Problem { message, key: Vec::new(), ..problem })
        })?;
    }
    Ok(())
}

/// Every cell as text, less the empty ones, under its column's name as a key would spell it.
async fn rows(session: &SessionContext, query: &str, place: &[&str]) -> Result<Vec<Map<String, Value>>> {
    let query = match query.trim() {
        table if !table.contains(char::is_whitespace) => format!("SELECT * FROM {table}"),
        query => query.to_owned(),
    };
    let read_only =
        SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false);
    let planned =
        session.sql_with_options(&query, read_only).await.map_err(|error| sql::explain(error, place))?;
    // These rows are no part of what the session's own tally counts.
    let (mut state, plan) = planned.into_parts();
    let tally = std::sync::Arc::<Tally>::default();
    state.config_mut().set_extension(std::sync::Arc::clone(&tally));
    let mut batches = datafusion::prelude::DataFrame::new(state, plan).execute_stream().await?;
    let mut rows = Vec::new();
    while let Some(batch) = batches.try_next().await? {
        let first = rows.len();
        rows.resize(first + batch.num_rows(), Map::new());
        for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            let key = field.name().trim().to_lowercase().replace([' ', '-'], "_");
            for (row, cell) in rows[first..].iter_mut().zip(cell_texts(column)?) {
                row.extend(
                    cell.filter(|cell| !cell.trim().is_empty()).map(|cell| (key.clone(), cell.trim().into())),
                );
            }
        }
    }
    rows.retain(|row| !row.is_empty());
    match tally.totals().examples.first() {
        Some(reject) => Err(Error::Refused(format!(
            "{} cannot be read whole: {}:{}: {}",
            place.join("."),
            reject.origin,
            reject.line,
            reject.cause
        ))),
        None => Ok(rows),
    }
}
