//! Reading from Debian's Prometheus and VictoriaMetrics.

use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::loki::Loki;
use super::series::{self, FROM_SECONDS, check_cases, check_password, post, query};
use super::{Relay, Service, drill};
use crate::support::{Sandbox, eventually, finish, python, repository};

/// A real server with no samples.
pub struct Metrics {
    pub service: Service,
    name: &'static str,
    _folder: TempDir,
}

impl Metrics {
    pub fn prometheus(flags: &[&str]) -> Self {
        Self::start("prometheus", "", flags)
    }

    pub fn victoria_metrics(flags: &[&str]) -> Self {
        Self::start("victoria-metrics", "", flags)
    }

    fn start(name: &'static str, settings: &str, flags: &[&str]) -> Self {
        let script = || Command::new(repository().join("scripts/metrics-server"));
        finish(script().arg("install"), "").exits(0);
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("prometheus.yml"), settings).unwrap();
        let command = |port: u16| {
            let mut command = script();
            command.arg(name).arg(folder.path()).arg(port.to_string()).args(flags);
            command
        };
        let service =
            Service::on_free_port(command, if name == "prometheus" { "/-/ready" } else { "/health" });
        Self { service, name, _folder: folder }
    }

    pub fn url(&self) -> String {
        self.service.url()
    }

    /// See `cli/tests/services/remote_write.py`. Prometheus takes nothing an hour behind its newest sample.
    pub fn write(&self, series: &Value) {
        let script = repository().join("cli/tests/services/remote_write.py");
        finish(python().arg(script).arg(self.url()), &series.to_string()).exits(0);
    }

    /// VictoriaMetrics shows samples a moment after it took them.
    #[track_caller]
    pub fn await_rows(&self, statement: &str, rows: &[&str]) {
        let sandbox = self.sandbox("");
        eventually(&format!("{rows:?} from {statement}"), || {
            if self.name != "prometheus" {
                post(self.service.port, "/internal/force_flush", "");
            }
            query(&sandbox, statement).rows() == rows
        });
    }

    pub fn sandbox(&self, pipeline: &str) -> Sandbox {
        series::sandbox("prometheus", &self.url(), pipeline)
    }

    /// `lag` grows by one, or two, every ten seconds for twenty minutes.
    fn filled(self) -> Self {
        let at = |seconds: i64| (FROM_SECONDS + seconds) * 1000;
        let ramp = |slope: i64| Vec::from_iter((0..=120).map(|step| [at(10 * step), slope * step]));
        let odd = ["NaN", "inf", "-inf", "0.30000000000000004", "1e300"];
        self.write(&json!([
            {"labels": {"__name__": "lag", "topic": "calls", "zone": "a"}, "samples": ramp(1)},
            {"labels": {"__name__": "lag", "topic": "say \"é\"\\"}, "samples": ramp(2)},
            {"labels": {"__name__": "latecomer", "late": "yes", "value": "shadowed"}, "samples": [[at(900), 7]]},
            {"labels": {"__name__": "odd"}, "samples": Vec::from_iter((0..).map(at).zip(odd))},
            {"labels": {"__name__": "latency"}, "samples": [[at(0), {"sum": 7.5, "zero": 1, "positive": [3, 2]}]]},
        ]));
        self.await_rows(
            "SELECT count(*) FROM prometheus('m', 'lag or latecomer', NULL, '2026-09-01 12:15:00')",
            &["3"],
        );
        self
    }
}

#[test]
fn queries_give_the_right_rows() {
    for server in [Metrics::prometheus(&[]).filled(), Metrics::victoria_metrics(&[]).filled()] {
        let sandbox = server.sandbox("");
        check_cases("promql.txt", server.name, |statement| query(&sandbox, statement));
    }
}

#[test]
fn chunks_shrink_to_what_a_server_allows() {
    // VictoriaMetrics quotes the query before the cause.
    let statement = "SELECT count(*), sum(value) FROM prometheus('m', 'lag # ' || repeat('é', 500), '2026-09-01 12:00:00', '2026-09-01 12:19:59', 1)";
    let prometheus = Metrics::prometheus(&["--query.max-samples=150"]);
    for server in [prometheus, Metrics::victoria_metrics(&["-search.maxPointsPerTimeseries=90"])] {
        assert_eq!(server.filled().sandbox("").sql(statement), ["2400,214200.0"]);
    }
}

#[test]
fn a_reply_that_grows_too_large_is_asked_for_in_parts() {
    let server = Metrics::prometheus(&[]);
    let relay = Relay::to(&server.url());
    // Nothing for ten minutes, and then forty series with a label of a megabyte each, one at a time.
    let series = |index: i64| {
        let labels = json!({"__name__": "wide", "text": format!("{index}{}", "x".repeat(1 << 20))});
        json!({"labels": labels, "samples": [[(FROM_SECONDS + 600 + 10 * index) * 1000, 1]]})
    };
    server.write(&Value::from_iter((0..40).map(series)));
    let table =
        "prometheus('m', 'last_over_time(wide[1ms])', '2026-09-01 12:00:00', '2026-09-01 12:30:00', 1)";
    assert_eq!(
        series::sandbox("prometheus", &relay.url(), "").sql(&format!("SELECT count(*) FROM {table}")),
        ["40"]
    );
    let second_chunks =
        relay.requests().into_iter().filter(|line| line.contains("start=2026-09-01T12%3A04%3A16"));
    assert_eq!(second_chunks.count(), 2);
}

#[test]
fn a_partial_answer_is_an_error() {
    let fake = Loki::start(&[]);
    let remote = Relay::to(&fake.url());
    remote.set_down(true);
    let settings = format!("remote_read: [{{url: '{}', read_recent: true}}]", remote.url());
    let server = Metrics::start("prometheus", &settings, &[]);
    let statement = "SELECT count(*) FROM prometheus('m', 'up')";
    query(&server.sandbox(""), statement).exits(1).says("may be partial");

    let sandbox = series::sandbox("prometheus", &fake.url(), "");
    let answer = |reply: &str| {
        fake.control("replies", &json!([reply]));
        query(&sandbox, statement)
    };
    let with = |member: &str, point: &str| {
        let result = format!(r#"[{{"values": [{point}], "metric": {{}}}}]"#);
        format!(
            r#"{{"status": "success", "data": {{"result": {result}, "resultType": "matrix"}}, {member}}}"#
        )
    };
    let whole =
        with(r#""warnings": ["PromQL info: not a counter"], "isPartial": false"#, r#"[ 1.5e9 , "Inf" ]"#);
    assert_eq!(answer(&whole).exits(0).rows(), ["1"]);
    answer(&whole[..whole.len() / 2]).exits(1).says("cut short");
    answer(&with(r#""isPartial": true"#, r#"[1, "1"]"#)).exits(1).says("may be partial");
    answer(&with(r#""infos": []"#, r#"[1, "one"]"#)).exits(1).says("check its `url`");
    answer("<html>Sign in</html>").exits(1).says("check its `url`");
    answer(r#"{"status": "error", "error": "out of luck"}"#).exits(1).says("out of luck");
}

#[test]
fn a_wrong_password_is_one_line() {
    let server = Metrics::victoria_metrics(&["-httpAuth.username=weir", "-httpAuth.password=sesame"]);
    check_password("prometheus", &server.url(), "SELECT count(*) FROM prometheus('m', 'vector(1)')");
}

fn source(keys: &str) -> String {
    format!(
        "sources:\n  points: {{type: prometheus, connection: m, {keys}}}\nsinks:\n  points: {{type: table, input: points}}\n"
    )
}

#[test]
fn the_source_conforms() {
    let server = Metrics::prometheus(&[]).filled();
    let relay = Relay::to(&server.url());
    let keys = "query: 'lag or latency', start: 2026-09-01T12:00:00Z, end: 2026-09-01T12:19:59Z, step: 1s, labels: zone";
    let prepare =
        |_: &str| series::sandbox("prometheus", &relay.url(), &format!("epoch_size: 1KiB\n{}", source(keys)));
    let verify = |sandbox: &Sandbox, _: &str| {
        let totals =
            "count(value), sum(value), count(DISTINCT event_time), count(zone), max(histogram['sum'])";
        assert_eq!(sandbox.sql(&format!("SELECT {totals} FROM points")), ["2400,214200.0,1200,1200,7.5"]);
    };
    drill::crashes(prepare, verify);
    drill::troubles(&relay, prepare, verify);
}

#[test]
fn a_followed_source_keeps_its_steps_and_its_lag() {
    let server = Metrics::prometheus(&[]);
    let sandbox = server.sandbox(&source(
        "query: time(), start: now() - interval '40 seconds', step: 100ms, lag: 30s, every: 200ms",
    ));
    sandbox.run().exits(0);
    let count = || query(&sandbox, "SELECT count(*) FROM points").rows()[0].parse::<u32>().unwrap();
    let (before, following) = (count(), sandbox.following());
    eventually("more points", || count() > before + 10);
    drop(following);
    sandbox.run().exits(0);
    let checks = "count(*) = count(DISTINCT event_time), count(*) = round((max(value) - min(value)) * 10) + 1, \
                  max(event_time) < now() - interval '30 seconds'";
    assert_eq!(sandbox.sql(&format!("SELECT {checks} FROM points")), ["true,true,true"]);

    for (keys, words) in
        [("query: up @ end()", "depends on the whole range"), ("query: up, labels: value", "labels['value']")]
    {
        server.sandbox(&source(keys)).weir(&["check", "p.yaml"]).exits(2).says(words);
    }
}
