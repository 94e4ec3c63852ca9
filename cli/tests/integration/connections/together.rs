//! The shipped pipelines, and one statement over every kind of connection.

use serde_json::json;

use super::Service;
use super::api::Api;
use super::clickhouse::Database;
use super::loki::{Loki, stream};
use super::prometheus::Metrics;
use super::series::now_seconds;
use crate::support::Sandbox;

fn shipped(name: &str, servers: &[(&str, String)]) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.weir(&["init", name]).exits(0);
    for (port, url) in servers {
        sandbox
            .write("weir.yaml", sandbox.read("weir.yaml").replace(&format!("http://127.0.0.1:{port}"), url));
    }
    sandbox.weir(&["check", "--connect", &format!("{name}.yaml")]).exits(0).says("is valid");
    sandbox
}

#[test]
fn usage_reaches_clickhouse_and_spend_reaches_prometheus() {
    let (database, metrics) = (Database::start(), Metrics::prometheus(&[]));
    let ledger = shipped("usage_to_clickhouse", &[("8123", database.server.url())]);
    let spend = shipped("spend_metrics", &[("9090", metrics.url())]);
    let totals =
        |from: &str| ledger.sql(&format!("SELECT sum(calls), round(sum(cost)::double, 8) FROM {from}"));
    let expected = totals("usage('samples/usage')");
    for _ in 0..2 {
        ledger.weir(&["run", "usage_to_clickhouse.yaml"]).exits(0);
        assert_eq!(totals("warehouse.usage"), expected);
        spend.weir(&["run", "spend_metrics.yaml"]).exits(0);
        let latest = |metric| {
            format!("(SELECT value FROM prometheus('metrics', 'sum({metric})', now(), now(), '1s'))")
        };
        let query = format!(
            "SELECT {}::bigint AS calls, round({}, 8) AS cost",
            latest("llm_calls"),
            latest("llm_spend_dollars")
        );
        assert_eq!(spend.sql(&query), expected);
    }
    ledger.weir(&["run", "usage_to_clickhouse.yaml", "--data", "other"]).exits(1).says("`shared: true`");
    assert_eq!(totals("warehouse.usage"), expected);
    // `account` is a column outside the subquery, and a label inside it.
    let acmes = "prometheus('metrics', 'llm_calls{account=\"acme\"}', now(), now(), '1s')";
    for test in [
        format!("EXISTS (SELECT 1 FROM {acmes} WHERE account = u.account)"),
        format!("account IN (SELECT account FROM {acmes})"),
    ] {
        assert_eq!(
            spend.sql(&format!("SELECT account FROM (VALUES ('acme'), ('other')) u(account) WHERE {test}")),
            ["acme"]
        );
    }
    ledger.write(
        "p.yaml",
        ledger
            .read("usage_to_clickhouse.yaml")
            .replace("type: clickhouse", "type: lance")
            .replace("connection: warehouse, table", "path"),
    );
    ledger.weir(&["run", "p.yaml", "--data", "first"]).exits(0);
    ledger.weir(&["run", "p.yaml", "--data", "second"]).exits(1).says("`shared: true`");
    assert_eq!(totals("lance('usage')"), expected);
    ledger.weir(&["init", "spend_metrics"]).exits(0).says("copy what it lacks from weir.spend_metrics.yaml");
    assert!(ledger.read("weir.yaml").contains(&database.server.url()));
}

#[test]
fn lag_errors_and_rows_line_up_by_minute_directly_and_through_the_proxy() {
    let (database, metrics, loki) = (Database::start(), Metrics::prometheus(&[]), Loki::start(&[]));
    // The consumer writes 100 rows a minute, but nothing in the third, when it logs errors.
    let at = |minute: i64, first: i64| first + 60 * minute;
    let first = now_seconds() / 60 * 60 - 600;
    let samples =
        Vec::from_iter((0..5).map(|minute| [at(minute, first) * 1000, if minute > 2 { 105 } else { 5 }]));
    metrics.write(
        &json!([{"labels": {"__name__": "kafka_consumergroup_lag", "topic": "calls"}, "samples": samples}]),
    );
    let lines = [(1, "ERROR too many parts"), (2, "info: retrying"), (3, "error: giving up")];
    let entries = lines.map(|(second, line)| ((at(2, first) + second) * 1_000_000_000, line));
    loki.load([stream(json!({"app": "ingest"}), entries)]);
    database.execute(&format!(
        "CREATE TABLE usage ENGINE = MergeTree ORDER BY event_time AS SELECT toDateTime({first} + 60 * \
         intDiv(number, 100) + 7) AS event_time FROM numbers(400) WHERE intDiv(number, 100) != 2"
    ));
    let servers = [("8123", database.server.url()), ("9090", metrics.url()), ("3100", loki.url())];
    let sandbox = shipped("consumer_lag", &servers);
    let check = |pipeline: &str| {
        sandbox.weir(&["run", pipeline]).exits(0);
        let rows = sandbox.sql("SELECT lag_change::int, rows_written, errors, first_error FROM consumer_lag ORDER BY minute LIMIT 4");
        assert_eq!(rows, ["0,100,0,", "0,100,0,", "100,0,2,ERROR too many parts", "0,100,0,"]);
    };
    check("consumer_lag.yaml");

    let named =
        [("clickhouse", "xatu"), ("prometheus", "infra"), ("loki", "infra")].into_iter().zip(&servers);
    let datasources = Vec::from_iter(
        named.map(|((kind, name), (_, url))| format!("{kind}={name}={}", url.rsplit(':').next().unwrap())),
    );
    let (proxy, api) = (
        Service::script("panda_proxy.py", &Vec::from_iter(datasources.iter().map(String::as_str))),
        Api::start(),
    );
    let connection =
        |name, kind, url| format!("  {name}: {{type: {kind}, url: '{url}', token: {{file: token}}}}\n");
    let connections = connection("panda", "panda_proxy", proxy.url())
        + &connection("dora", "http", api.server.url() + "/v1");
    sandbox.write("weir.yaml", format!("connections:\n{connections}"));
    sandbox.write("token", "sesame");
    let renames =
        [("'metrics'", "'panda/infra'"), ("'logs'", "'panda/infra'"), ("'warehouse'", "'panda/xatu'")];
    sandbox.write(
        "p.yaml",
        renames.iter().fold(sandbox.read("consumer_lag.yaml"), |text, (from, to)| text.replace(from, to)),
    );
    std::fs::remove_dir_all(sandbox.path(".weir")).unwrap();
    check("p.yaml");
    let listed = sandbox.sql("SELECT kind, name FROM contents('panda')");
    assert_eq!(listed, ["clickhouse,panda/xatu", "prometheus,panda/infra", "loki,panda/infra"]);
    let found = sandbox.sql("SELECT name FROM contents('panda/infra')");
    assert!(
        ["app", "kafka_consumergroup_lag"].iter().all(|name| found.contains(&name.to_string())),
        "{found:?}"
    );
    let joined = "SELECT count(*), max(app), max(topic) FROM \"panda/xatu\".usage u
        JOIN http('dora', '/all') s ON s.slot = date_part('second', u.event_time)
        CROSS JOIN (SELECT DISTINCT app FROM loki('panda/infra', '{app=\"ingest\"}', now() - interval '1 hour', now()))
        CROSS JOIN (SELECT DISTINCT topic FROM prometheus('panda/infra', 'kafka_consumergroup_lag', now() - interval '1 hour', now(), '1m'))";
    assert_eq!(sandbox.sql(joined), ["300,ingest,calls"]);
    sandbox
        .weir(&["sql", "SELECT * FROM contents('panda/xatoo')"])
        .exits(2)
        .says("did you mean `panda/xatu`?");
    sandbox
        .weir(&["sql", "SELECT * FROM clickhouse('panda/infra', 'SELECT 1')"])
        .exits(1)
        .says("unknown datasource");
    sandbox.write("token", "hunter2");
    let refused = sandbox
        .weir(&["check", "--connect"])
        .exits(1)
        .says("`panda` answered 401 Unauthorized; check its `token`");
    assert!(!refused.out.contains("hunter2"));
}
