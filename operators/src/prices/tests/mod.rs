mod batch;
mod configuration;
mod importing;
mod oracle;

use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{Decimal128Type, Schema};
use serde::Deserialize;
use serde_json::{Map, Value};
use weir_engine::config::from_yaml;
use weir_engine::events::EventTable;
use weir_engine::money;

use super::card::parse_time;
use super::{INPUTS, PriceBook, Pricer, PricesConfig};

/// The moment that stands for the present in these tests.
const NOW: &str = "2026-12-15";

type Row = Map<String, Value>;

#[derive(Debug, Clone, PartialEq)]
struct Outcome {
    cost: Option<i128>,
    list_cost: Option<i128>,
    status: String,
    source: String,
}

fn crate_folder() -> PathBuf {
    std::env::var_os("CARGO_MANIFEST_DIR").unwrap().into()
}

fn book(yaml: &str) -> Arc<PriceBook> {
    Arc::new(PriceBook::new(&from_yaml("weir.yaml", yaml).unwrap()).unwrap())
}

fn pricer(book: &Arc<PriceBook>) -> Pricer {
    Pricer::new(Arc::clone(book), parse_time(NOW).unwrap())
}

fn batch(rows: &[Row]) -> RecordBatch {
    let all = EventTable::ModelCalls.schema();
    let fields: Vec<_> = INPUTS.iter().map(|name| all.field_with_name(name).unwrap().clone()).collect();
    let reader = arrow::json::ReaderBuilder::new(Arc::new(Schema::new(fields)));
    let mut decoder = reader.with_strict_mode(true).with_batch_size(rows.len()).build_decoder().unwrap();
    decoder.serialize(rows).unwrap();
    decoder.flush().unwrap().unwrap()
}

fn price(pricer: &mut Pricer, rows: &[Row]) -> Vec<Outcome> {
    let priced = pricer.price(&batch(rows)).unwrap();
    let amount = |amounts: &dyn Array, row| {
        amounts.is_valid(row).then(|| amounts.as_primitive::<Decimal128Type>().value(row))
    };
    let outcome = |row| Outcome {
        cost: amount(&priced.cost, row),
        list_cost: amount(&priced.list_cost, row),
        status: priced.price_status.as_string_view().value(row).to_owned(),
        source: priced.price_source.as_string_view().value(row).to_owned(),
    };
    (0..rows.len()).map(outcome).collect()
}

fn row(json: Value) -> Row {
    json.as_object().unwrap().clone()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Group {
    about: String,
    #[serde(default)]
    prices: PricesConfig,
    /// Columns that the group's cases share.
    #[serde(default)]
    call: Row,
    cases: Vec<Row>,
}

/// A case is columns of a call, with `cost` (null for none) and maybe `list`, `status` and `source`.
fn check_cases(file: &str) {
    let text = std::fs::read_to_string(crate_folder().join("src/prices/tests").join(file)).unwrap();
    let mut failures = Vec::new();
    for group in from_yaml::<Vec<Group>>(file, &text).unwrap() {
        // Plans carry the configuration as JSON.
        let config = serde_json::from_str(&serde_json::to_string(&group.prices).unwrap()).unwrap();
        assert_eq!(group.prices, config);
        let mut pricer = pricer(&Arc::new(PriceBook::new(&config).unwrap()));
        for case in group.cases {
            let mut call = row(serde_json::json!({"event_time": "2026-06-01T12:00:00Z"}));
            call.extend(group.call.clone());
            call.extend(case.clone());
            let [cost, list, status, source] =
                ["cost", "list", "status", "source"].map(|key| call.remove(key));
            let found = price(&mut pricer, &[call]).remove(0);
            let amount = |value: Value| money::parse(value.to_string().trim_matches('"'));
            let cost = amount(cost.unwrap());
            let usual = if cost.is_some() { "priced" } else { "unpriced" };
            let is_right = found.cost == cost
                && status.unwrap_or(usual.into()) == *found.status
                && list.is_none_or(|list| amount(list) == found.list_cost)
                && source.is_none_or(|source| found.source.contains(source.as_str().unwrap()));
            if !is_right {
                failures.push(format!("{}: {}\n  {found:?}", group.about, Value::Object(case)));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn list_prices() {
    check_cases("list_prices.yaml");
}

#[test]
fn model_and_provider_names() {
    check_cases("names.yaml");
}

#[test]
fn own_rates() {
    check_cases("own_rates.yaml");
}
