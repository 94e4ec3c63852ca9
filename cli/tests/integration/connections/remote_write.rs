//! The `prometheus` sink, against real servers.

use serde_json::json;

use super::prometheus::Metrics;
use super::series::{self, FROM_SECONDS};
use super::{Relay, drill};
use crate::support::{Sandbox, call};

fn samples(keys: &str) -> String {
    let source = "{type: file, path: in, schema: {event_time: time, host: text, load: float}}";
    format!(
        "sources:\n  rows: {source}\nsinks:\n  out: {{type: prometheus, connection: m, input: rows, labels: host, {keys}}}\n"
    )
}

/// At that many seconds after 12:00.
fn row(seconds: usize, host: &str, load: impl std::fmt::Display) -> String {
    format!(
        "{{\"event_time\":\"2026-09-01T12:{:02}:{:02}Z\",\"host\":\"{host}\",\"load\":{load}}}\n",
        seconds / 60,
        seconds % 60
    )
}

/// The count and the sum of a metric's stored samples.
fn stored(metric: &str) -> String {
    let total = |function| {
        format!(
            "(SELECT value FROM prometheus('m', 'sum({function}({metric}[2h]))', NULL, '2026-09-01 13:00:00'))"
        )
    };
    format!("SELECT {} a, {} b", total("count_over_time"), total("sum_over_time"))
}

/// Two epochs. The first has two requests' worth, newest first.
fn load(sandbox: Sandbox) -> Sandbox {
    let rows = |second: usize| ["a", "b", "c"].map(|host| row(second, host, second)).concat();
    let first = String::from_iter((0..700).rev().map(rows));
    sandbox.write("in/1.jsonl", &first);
    sandbox.write("in/2.jsonl", String::from_iter((700..800).map(rows)));
    sandbox.write("p.yaml", format!("epoch_size: {}\n{}", first.len(), sandbox.read("p.yaml")));
    sandbox
}

#[test]
fn samples_are_stored_once_through_crashes_and_troubles() {
    let server = Metrics::prometheus(&[]);
    let relay = Relay::to(&server.url());
    let prepare = |word: &str| {
        load(series::sandbox("prometheus", &relay.url(), &samples(&format!("metrics: {{{word}: load}}"))))
    };
    let verify = |sandbox: &Sandbox, word: &str| assert_eq!(sandbox.sql(&stored(word)), ["2400.0,958800.0"]);
    drill::crashes(prepare, verify);
    drill::troubles(&relay, prepare, verify);
}

#[test]
fn a_repeat_that_prometheus_refuses_is_recognised() {
    let server = Metrics::prometheus(&[]);
    let relay = Relay::to(&server.url());
    let sandbox = load(series::sandbox("prometheus", &relay.url(), &samples("metrics: {load: load}")));
    relay.plan(&[super::Trouble::Cut]);
    sandbox.run().exits(0);
    assert!(relay.requests().iter().any(|line| line.starts_with("GET /api/v1/query?")));
    assert_eq!(sandbox.sql(&stored("load")), ["2400.0,958800.0"]);
}

#[test]
fn victoria_metrics_gets_no_repeat_after_a_crash() {
    let server = Metrics::victoria_metrics(&[]);
    let sandbox = load(server.sandbox(&samples("metrics: {load: load}")));
    let mut crashing = sandbox.command(&["run", "p.yaml"]);
    crate::support::finish(crashing.env("FAILPOINTS", "after-publish=return"), "").exits(1);
    sandbox.run().exits(0);
    server.await_rows(&stored("load"), &["2400.0,958800.0"]);
}

#[test]
fn a_refused_sample_stops_the_sink_until_it_may_be_skipped() {
    let server = Metrics::prometheus(&[]);
    let no_time = "{\"host\":\"a\",\"load\":5}\n".to_owned();
    let cases = [
        ("behind", row(5, "a", 5), "out of order sample"),
        ("conflicting", row(10, "a", 5), "duplicate sample"),
        ("twice", row(20, "a", 5), "different values"),
        ("timeless", no_time, "has no time"),
        ("long", row(20, &"h".repeat(5000), 5), "longer than 4096 bytes"),
    ];
    for (metric, bad, words) in cases {
        let keys = format!("metrics: {{{metric}: load}}");
        let sandbox = server.sandbox(&samples(&keys));
        sandbox.write("in/1.jsonl", row(10, "a", 1));
        sandbox.run().exits(0);
        // An exact repeat and a null are no samples, and no faults.
        sandbox.write(
            "in/2.jsonl",
            [row(20, "a", 1), bad, row(20, "a", 1), row(1, "b", 1), row(2, "b", "null")].concat(),
        );
        sandbox.run().exits(1).says(words).says("skip_refused");
        sandbox.write("p.yaml", format!("name: p\n{}", samples(&format!("{keys}, skip_refused: true"))));
        sandbox.run().exits(0).says("left out refused samples, at most 1.").says(words);
        assert_eq!(sandbox.sql(&stored(metric)), ["3.0,3.0"], "{metric}");
    }
}

#[test]
fn series_are_copied_with_their_names_labels_and_odd_values() {
    let server = Metrics::prometheus(&[]);
    let points = Vec::from_iter(
        (0..).map(|second| (FROM_SECONDS + second) * 1000).zip(["NaN", "-inf", "-0.0", "0.1"]),
    );
    server.write(&json!([{"labels": {"__name__": "odd", "zone": "\"é\""}, "samples": points}]));
    let range = "start: 2026-09-01T12:00:00Z, end: 2026-09-01T12:00:03Z, step: 1s";
    let sandbox = server.sandbox(&format!(
        "sources:\n  odd: {{type: prometheus, connection: m, query: odd, {range}}}
steps:\n  named: {{type: sql, query: \"SELECT event_time, name || '.copy' AS name, value, labels FROM odd\"}}
sinks:\n  out: {{type: prometheus, connection: m, input: named, constant_labels: {{made.by: weir, empty: ''}}}}\n"
    ));
    sandbox.run().exits(0);
    let copy = "prometheus('m', 'odd_copy', '2026-09-01 12:00:00', '2026-09-01 12:00:03', 1)";
    let rows = ["NaN", "-inf", "-0.0", "0.1"].map(|value| format!("{value},\"\"\"é\"\"\",weir,2"));
    assert_eq!(sandbox.sql(&format!("SELECT value, zone, made_by, cardinality(labels) FROM {copy}")), rows);
}

fn spend(step: &str, keys: &str) -> String {
    format!(
        "sources:\n  calls: {{type: file, path: logs, events: model_calls}}
steps:\n  usage: {{type: meter, input: calls}}\n  totals: {step}
sinks:\n  out: {{type: prometheus, connection: m, input: totals, {keys}}}\n"
    )
}

const MONTHLY: &str = "{type: window, input: usage, size: 1mo, by: account, select: {cost: sum(cost)}}";

fn current(metric: &str) -> String {
    format!("SELECT labels['account'], value FROM prometheus('m', '{metric}') ORDER BY 1")
}

#[test]
fn totals_follow_revisions_and_a_removed_one_ends() {
    let server = Metrics::prometheus(&[]);
    let summed = "{type: sql, query: 'SELECT account, sum(cost) AS cost FROM usage GROUP BY 1'}";
    for (metric, step) in [("updated", MONTHLY), ("replaced", summed)] {
        let sandbox = server.sandbox(&spend(step, &format!("metrics: {{{metric}: cost}}, labels: account")));
        sandbox.write("logs/1.jsonl", [call(1, "", 0), call(2, "acme", 0)].concat());
        sandbox.run().exits(0);
        assert_eq!(sandbox.sql(&current(metric)), ["acme,0.00015", ",0.00015"]);
        // The first call gets its account, and the second its output.
        sandbox.write("logs/2.jsonl", [call(1, "globex", 0), call(2, "acme", 1000)].concat());
        sandbox.run().exits(0);
        assert_eq!(sandbox.sql(&current(metric)), ["acme,0.00075", "globex,0.00015"]);
    }
    let sandbox = server.sandbox(&spend(MONTHLY, "metrics: {merged: cost}"));
    sandbox.write("logs/1.jsonl", [call(1, "acme", 0), call(2, "globex", 0)].concat());
    sandbox.run().exits(1).says("two rows give `merged` the same labels");
}

#[test]
fn unchanged_totals_are_sent_again() {
    let server = Metrics::prometheus(&[]);
    let sandbox = server
        .sandbox(&spend(MONTHLY, "metrics: {spend: cost}, labels: [account, window_start], every: 200ms"));
    sandbox.write("logs/1.jsonl", call(1, "acme", 0));
    sandbox.run().exits(0);
    sandbox.run().exits(0);
    let samples = "FROM prometheus('m', 'count_over_time(spend[1h])')";
    assert_eq!(sandbox.sql(&format!("SELECT window_start, value {samples}")), ["2026-09-01T00:00:00Z,2.0"]);
    let _following = sandbox.following();
    server.await_rows(&format!("SELECT value > 5 {samples}"), &["true"]);
}

#[test]
fn totals_conform() {
    let server = Metrics::prometheus(&[]);
    let relay = Relay::to(&server.url());
    let prepare = |word: &str| {
        let pipeline = spend(MONTHLY, &format!("metrics: {{{word}: cost}}, labels: account"));
        let sandbox = series::sandbox("prometheus", &relay.url(), &format!("epoch_size: 100\n{pipeline}"));
        sandbox.write("logs/1.jsonl", [call(1, "", 0), call(1, "acme", 1000)].concat());
        sandbox
    };
    let verify = |sandbox: &Sandbox, word: &str| assert_eq!(sandbox.sql(&current(word)), ["acme,0.00075"]);
    drill::crashes(prepare, verify);
    drill::troubles(&relay, prepare, verify);
}
