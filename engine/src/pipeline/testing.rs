//! `weir test`: runs a pipeline on given records in a temporary folder, and compares its tables.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use arrow::array::{Array, StringArray};
use arrow::compute::{CastOptions, cast_with_options, concat_batches};
use arrow::datatypes::DataType;
use arrow::record_batch::RecordBatch;
use datafusion::sql::TableReference;

use super::graph::Outlet;
use super::{Destination, Pipeline};
use crate::config::{Node, Value};
use crate::output::cell_texts;
use crate::run::Run;
use crate::store::{REJECTS, Snapshot, Store};
use crate::{Engine, Error, Principal, Problem, Result};

pub struct TestResult {
    pub name: String,
    /// Empty when the test passed.
    pub differences: Vec<String>,
}

pub async fn run_tests(engine: &Engine, pipeline: &Pipeline) -> Result<Vec<TestResult>> {
    if !pipeline.mistakes.is_empty() {
        return Err(Error::Located(pipeline.mistakes.clone()));
    }
    let mut results = Vec::new();
    for (index, test) in pipeline.spec.tests.iter().enumerate() {
        let Some(node) = pipeline
            .document
            .root
            .get("tests")
            .and_then(|tests| tests.get(&index.to_string()).or(Some(tests)))
        else {
            continue;
        };
        if test.expect.is_empty() || test.given.is_empty() {
            let problem = Problem::new("a test needs records under `given` and tables under `expect`");
            return Err(pipeline.document.locate(node, problem.help("expect: {usage: [{calls: 1}]}").into()));
        }
        let differences =
            run_test(engine, pipeline, node).await.map_err(|e| pipeline.document.locate(node, e))?;
        results.push(TestResult { name: test.name.clone(), differences });
    }
    Ok(results)
}

fn named<'a>(test: &'a Node, key: &str) -> impl Iterator<Item = (&'a str, &'a [Node])> {
    test.get(key).map_or(&[][..], Node::entries).iter().map(|(name, rows)| {
        let rows = match &rows.value {
            Value::List(rows) => rows,
            _ if rows.is_null() => &[][..],
            _ => std::slice::from_ref(rows),
        };
        (name.text().unwrap_or_default(), rows)
    })
}

async fn run_test(engine: &Engine, pipeline: &Pipeline, test: &Node) -> Result<Vec<String>> {
    let folder = tempfile::tempdir().map_err(Error::at(std::env::temp_dir()))?;
    let records = write_records(pipeline, test, folder.path())?;
    let given: Vec<String> = records.keys().cloned().collect();
    let session = engine.session(&Principal::local(), Snapshot::default())?;
    let mut graph = pipeline.plan_for(engine, session, &BTreeMap::new(), records).await?;
    // The real sinks stay untouched: each expected table is stored under its own name instead.
    let real = std::mem::take(&mut graph.sinks);
    let store_as = |name: &str, input: &str| Outlet {
        disclosed: Default::default(),
        name: name.to_owned(),
        kind: "table".to_owned(),
        input: input.to_owned(),
        destination: Destination::Table(None),
    };
    for (name, _) in named(test, "expect") {
        let sink_input = real.iter().find(|sink| sink.name == name).map(|sink| sink.input.as_str());
        match graph.tables.get(name).filter(|table| !table.is_private()).map(|_| name).or(sink_input) {
            Some(input) => graph.sinks.push(store_as(name, input)),
            None if name == REJECTS => {
                graph.sinks.extend(given.iter().map(|name| store_as(&format!("{name} (given)"), name)))
            }
            None => {
                let problem = Problem::new(format!("unknown table `{name}`")).under(name).under("expect");
                return Err(problem
                    .suggest(
                        name,
                        graph.tables.iter().filter(|(_, table)| !table.is_private()).map(|(name, _)| name),
                    )
                    .into());
            }
        }
    }
    let store = Store::new(folder.path().join("data"));
    let summary = Run::for_test(&store, graph, given)?.finish().await?;
    let session = engine.session(&Principal::local(), store.snapshot()?)?;
    let mut differences = Vec::new();
    for (name, expected) in named(test, "expect") {
        let table = session.table(TableReference::bare(name)).await?;
        let schema = std::sync::Arc::clone(table.schema().inner());
        let actual = concat_batches(&schema, &table.collect().await?)?;
        differences.extend(compare(name, expected, &actual)?);
    }
    if !named(test, "expect").any(|(name, _)| name == REJECTS) {
        let rejects = summary.totals.examples.iter();
        differences
            .extend(rejects.map(|r| format!("{}: record {} was rejected: {}", r.source, r.line, r.cause)));
    }
    Ok(differences)
}

fn write_records(
    pipeline: &Pipeline,
    test: &Node,
    folder: &Path,
) -> Result<HashMap<String, std::path::PathBuf>> {
    let mut files = HashMap::new();
    for (index, (source, records)) in named(test, "given").enumerate() {
        if !pipeline.spec.sources.contains_key(source) {
            let problem = Problem::new(format!("unknown source `{source}`")).under(source).under("given");
            return Err(problem.suggest(source, pipeline.spec.sources.keys()).into());
        }
        let line = |record: &Node| {
            record.text().map_or_else(|| json(record), |text| text.trim_end().to_owned()) + "\n"
        };
        let path = folder.join(format!("{index}.jsonl"));
        std::fs::write(&path, records.iter().map(line).collect::<String>()).map_err(Error::at(&path))?;
        files.insert(source.to_owned(), path);
    }
    Ok(files)
}

/// Numbers keep the digits that they were written with.
fn json(node: &Node) -> String {
    let quote = |text: &str| serde_json::Value::from(text).to_string();
    match &node.value {
        _ if node.is_null() => "null".to_owned(),
        Value::Scalar(scalar) => match serde_json::from_str(&scalar.text) {
            Ok(serde_json::Value::Bool(_) | serde_json::Value::Number(_)) if scalar.plain => {
                scalar.text.clone()
            }
            _ => quote(&scalar.text),
        },
        Value::List(items) => format!("[{}]", items.iter().map(json).collect::<Vec<_>>().join(",")),
        Value::Map(entries) => {
            let entry = |(key, value): &(Node, Node)| {
                format!("{}:{}", quote(key.text().unwrap_or_default()), json(value))
            };
            format!("{{{}}}", entries.iter().map(entry).collect::<Vec<_>>().join(","))
        }
    }
}

type Row<'a> = Vec<(&'a str, Option<String>)>;

fn compare(table: &str, expected: &[Node], actual: &RecordBatch) -> Result<Vec<String>> {
    let mut columns: indexmap::IndexMap<&str, Vec<Option<String>>> = indexmap::IndexMap::new();
    let mut wanted: Vec<Row> = Vec::new();
    for (index, row) in expected.iter().enumerate() {
        let mut cells = Row::new();
        for (key, value) in row.entries() {
            let name = key.text().unwrap_or_default();
            let Some(column) = actual.column_by_name(name) else {
                let known = actual.schema_ref().fields().iter().map(|field| field.name());
                let problem = Problem::new(format!("`{table}` has no column `{name}`")).suggest(name, known);
                return Err(problem.under(name).under(index).under(table).under("expect").into());
            };
            if !columns.contains_key(name) {
                let texts = cell_texts(column)?.into_iter();
                columns.insert(name, texts.map(|text| Some(sort_keys(text?, column.data_type()))).collect());
            }
            cells.push((name, as_cell(value, column.data_type())?));
        }
        wanted.push(cells);
    }
    // Rows that name more columns choose first, so a vaguer one cannot take their match.
    wanted.sort_by_key(|row| std::cmp::Reverse(row.len()));
    let mut unmatched: Vec<usize> = (0..actual.num_rows()).collect();
    let mut differences = Vec::new();
    for row in &wanted {
        match unmatched.iter().position(|at| row.iter().all(|(name, cell)| columns[name][*at] == *cell)) {
            Some(found) => drop(unmatched.remove(found)),
            None => differences.push(format!("{table}: missing    {}", show(row))),
        }
    }
    let row_at = |at: usize| columns.iter().map(|(name, cells)| (*name, cells[at].clone())).collect();
    differences.extend(unmatched.into_iter().map(|at| format!("{table}: unexpected {}", show(&row_at(at)))));
    Ok(differences)
}

/// Spells an expected value as the column would, so `0.50` equals `0.5` and a date its midnight.
fn as_cell(value: &Node, kind: &DataType) -> Result<Option<String>> {
    let Some(text) = value.text() else {
        return Ok(Some(sort_keys(json(value), kind)));
    };
    if value.is_null() {
        return Ok(None);
    }
    // A cast would round to the column's scale, and so accept a wrong value.
    if let (DataType::Decimal128(..), Some(units)) = (kind, crate::money::parse(text)) {
        return Ok(Some(crate::money::format(units, crate::money::SCALE)));
    }
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    match cast_with_options(&StringArray::from(vec![text]), kind, &strict) {
        Ok(typed) => Ok(cell_texts(&typed)?.pop().flatten()),
        Err(_) => Ok(Some(text.to_owned())),
    }
}

fn sort_keys(text: String, kind: &DataType) -> String {
    match serde_json::from_str::<serde_json::Value>(&text) {
        Ok(mut value) if kind.is_nested() => {
            value.sort_all_objects();
            value.to_string()
        }
        _ => text,
    }
}

fn show(row: &Row) -> String {
    let cell =
        |(name, cell): &(&str, Option<String>)| format!("{name}: {}", cell.as_deref().unwrap_or("null"));
    format!("{{{}}}", row.iter().map(cell).collect::<Vec<_>>().join(", "))
}
