//! Reading from and pushing to `cli/tests/services/loki.py`.

use serde_json::{Value, json};

use super::series::{self, FROM_SECONDS, check_cases, check_password, now_seconds, post, query};
use super::{Relay, Service, drill};
use crate::support::{METERING, Sandbox, call};

const SECOND: i64 = 1_000_000_000;
const HOUR: i64 = 3600 * SECOND;
const FROM: i64 = FROM_SECONDS * SECOND;

pub struct Loki(Service);

/// One stream for [`Loki::load`]. Times are nanoseconds.
pub fn stream<T: ToString>(labels: Value, entries: impl IntoIterator<Item = (i64, T)>) -> Value {
    let values = Vec::from_iter(entries.into_iter().map(|(time, line)| [time.to_string(), line.to_string()]));
    json!({"stream": labels, "values": values})
}

impl Loki {
    pub fn start(arguments: &[&str]) -> Self {
        Self(Service::script("loki.py", arguments))
    }

    pub fn url(&self) -> String {
        self.0.url()
    }

    pub fn control(&self, what: &str, request: &Value) {
        post(self.0.port, &format!("/fake/{what}"), &request.to_string());
    }

    pub fn load(&self, streams: impl IntoIterator<Item = Value>) {
        self.control("load", &json!({"streams": Vec::from_iter(streams)}));
    }

    fn sandbox(&self, pipeline: &str) -> Sandbox {
        series::sandbox("loki", &self.url(), pipeline)
    }

    /// Pages hold a hundred entries, so that few are many.
    fn filled() -> Self {
        let loki = Self::start(&[]);
        loki.control("limits", &json!({"entries_per_query": 100, "query_series": 300, "query_hours": 300}));
        let (at, now) = (|offset: i64| (FROM + offset).to_string(), now_seconds() * SECOND);
        let crowd = (0..700).map(|n| (FROM + 5, format!("n={n} \"é\\")));
        loki.load([
            json!({"stream": {"app": "api", "zone": "a"}, "values": [
                [at(1), "level=info app=inner", {"trace_id": "t1"}], [at(60 * SECOND), "level=error"],
            ]}),
            json!({"stream": {"app": "web"}, "values": [[at(61 * SECOND), "say \"é😀\" \\ <ok>", {"trace_id": "t2", "zone": "b"}]]}),
            stream(json!({"app": "crowd"}), crowd.chain([(FROM + 4, "before".into()), (FROM + 6, "after".into())])),
            stream(json!({"app": "echo"}), (4..134).map(|length| (FROM, "a".repeat(length)))),
            stream(json!({"app": "sparse"}), (0..=100).map(|day| (5 + day * 24 * HOUR, day))),
            stream(json!({"app": "recent"}), [(now - 2 * HOUR, "outside"), (now - 60 * SECOND, "inside")]),
        ]);
        loki.load((0..3).map(|part| {
            stream(json!({"app": "paged", "part": part.to_string()}), (0..400).map(|n| (FROM + n / 7, n)))
        }));
        loki.load(
            (0..350)
                .map(|pod| stream(json!({"app": "pods", "pod": format!("p.{pod}*")}), [(FROM + 1, "ready")])),
        );
        loki
    }
}

#[test]
fn queries_give_the_right_rows() {
    let loki = Loki::filled();
    let sandbox = loki.sandbox("");
    check_cases("logql.txt", "", |statement| query(&sandbox, statement));
}

#[test]
fn the_default_limits_are_kept_to_and_a_higher_one_is_used() {
    let loki = Loki::start(&[]);
    let relay = Relay::to(&loki.url());
    loki.load([stream(json!({"app": "crowd"}), (0..5001).map(|n| (FROM, n)))]);
    let sandbox = series::sandbox("loki", &relay.url(), "");
    let table = |stage: &str| format!("loki('m', '{{app=\"crowd\"}} {stage}', '2026-09-01', '2026-09-02')");
    assert_eq!(sandbox.sql(&format!("SELECT line FROM {} LIMIT 3", table(""))).len(), 3);
    assert!(matches!(&relay.requests()[..], [only] if only.contains("&limit=3&")), "{:?}", relay.requests());
    assert_eq!(
        sandbox.sql(&format!("SELECT count(*), count(DISTINCT line) FROM {}", table(""))),
        ["5001,5001"]
    );
    loki.control("limits", &json!({"entries_per_query": 6000}));
    assert_eq!(sandbox.sql(&format!("SELECT count(*) FROM {}", table("| line_format \"same\""))), ["5001"]);
}

#[test]
fn a_page_that_is_too_large_is_asked_for_in_parts() {
    let loki = Loki::start(&[]);
    loki.control("limits", &json!({"entries_per_query": 150}));
    loki.load([stream(json!({"app": "wide"}), (0..140).map(|n| (FROM + n, "x".repeat(250_000))))]);
    let table = "loki('m', '{app=\"wide\"}', '2026-09-01', '2026-09-02')";
    let totals = format!("SELECT count(DISTINCT time_ns), sum(octet_length(line)) FROM {table}");
    assert_eq!(loki.sandbox("").sql(&totals), ["140,35000000"]);
}

#[test]
fn tenants_are_kept_apart() {
    let loki = Loki::start(&["--tenants"]);
    for tenant in ["a", "b"] {
        loki.control(
            "load",
            &json!({"tenant": tenant, "streams": [stream(json!({"app": "x"}), [(FROM, tenant)])]}),
        );
    }
    let sandbox = loki.sandbox("");
    let connection =
        |(name, tenant)| format!("  {name}: {{type: loki, url: '{}', tenant: {tenant}}}\n", loki.url());
    sandbox.append("weir.yaml", &[("one", "b"), ("both", "a|b")].map(connection).concat());
    let lines = |name| {
        format!("SELECT line FROM loki('{name}', '{{app=\"x\"}}', '2026-09-01', '2026-09-02') ORDER BY 1")
    };
    assert_eq!(sandbox.sql(&lines("one")), ["b"]);
    assert_eq!(sandbox.sql(&lines("both")), ["a", "b"]);
    query(&sandbox, &lines("m")).exits(1).says("`tenant`");
}

#[test]
fn a_wrong_password_is_one_line() {
    let loki = Loki::start(&["--user", "weir:sesame"]);
    check_password("loki", &loki.url(), "SELECT count(*) + 1 FROM loki('m', '{app=\"x\"}')");
}

fn source(keys: &str) -> String {
    format!(
        "sources:\n  logs: {{type: loki, connection: m, {keys}}}\nsinks:\n  logs: {{type: table, input: logs}}\n"
    )
}

#[test]
fn the_source_conforms() {
    let loki = Loki::filled();
    let relay = Relay::to(&loki.url());
    let keys =
        "query: '{app=~\"echo|api|sparse\"}', start: 2026-09-01, end: 2026-09-02, labels: [app, trace_id]";
    let prepare =
        |_: &str| series::sandbox("loki", &relay.url(), &format!("epoch_size: 1KiB\n{}", source(keys)));
    let verify = |sandbox: &Sandbox, _: &str| {
        assert_eq!(
            sandbox.sql("SELECT count(*), count(DISTINCT line), count(app), max(trace_id) FROM logs"),
            ["132,132,132,t1"]
        );
    };
    drill::crashes(prepare, verify);
    drill::troubles(&relay, prepare, verify);

    let sandbox = prepare("");
    sandbox.run().exits(0);
    sandbox.weir(&["run", "p.yaml", "--fresh"]).exits(0);
    loki.control("limits", &json!({"retained_since": FROM + SECOND}));
    sandbox.weir(&["run", "p.yaml", "--fresh"]).exits(1).says("what `m` had at 2026-09-01T12:00:00Z");
    verify(&sandbox, "");
}

#[test]
fn a_followed_source_takes_entries_that_arrive_within_its_lag() {
    let (loki, now) = (Loki::start(&[]), now_seconds() * SECOND);
    let add = |time, line| loki.load([stream(json!({"app": "x"}), [(time, line)])]);
    add(now - 600 * SECOND, "old");
    add(now + HOUR, "not yet");
    let sandbox = loki.sandbox(&source("query: '{app=\"x\"}', lag: 5m, every: 100ms"));
    let following = sandbox.following();
    sandbox.await_rows("SELECT line FROM logs", &["old"]);
    add((now_seconds() - 297) * SECOND, "late");
    sandbox.await_rows("SELECT line FROM logs ORDER BY time_ns", &["old", "late"]);
    drop(following);
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql("SELECT count(*) FROM logs"), ["2"]);
}

fn sink(keys: &str) -> String {
    let source = "{type: file, path: in, schema: {event_time: time, app: text, text: text, id: integer}}";
    format!(
        "sources:\n  rows: {source}\nsinks:\n  out: {{type: loki, connection: m, input: rows, line: text, labels: app, {keys}}}\n"
    )
}

fn row(seconds: i64, app: &str, text: &str) -> String {
    format!("{}\n", json!({"event_time": seconds, "app": app, "text": text, "id": seconds % 10}))
}

fn pushed(selector: &str) -> String {
    format!("loki('m', '{{{selector}}}', now() - interval '1 day', now())")
}

#[test]
fn the_sink_conforms() {
    let (loki, start) = (Loki::start(&[]), now_seconds() - 4 * 3600);
    let relay = Relay::to(&loki.url());
    let prepare = |word: &str| {
        // Over three hours, newest first; then twins, split between two epochs; and one without a time.
        let spread =
            String::from_iter((0..30).rev().map(|n| row(start + 360 * n, word, &format!("\"é\" {n}"))));
        let twins = row(start + 11_000, word, "twin").repeat(2);
        let settings = format!("epoch_size: {}\n", spread.len() + twins.len());
        let sandbox = series::sandbox("loki", &relay.url(), &(settings + &sink("metadata: id")));
        sandbox.write("in/1.jsonl", spread + &twins);
        sandbox.write("in/2.jsonl", format!("{twins}{}\n", json!({"app": word, "text": "timeless"})));
        sandbox
    };
    let verify = |sandbox: &Sandbox, word: &str| {
        let table = pushed(&format!("app=\"{word}\""));
        assert_eq!(
            sandbox.sql(&format!("SELECT count(*), count(DISTINCT line), count(id) FROM {table}")),
            ["35,32,34"]
        );
    };
    drill::crashes(prepare, verify);
    drill::troubles(&relay, prepare, verify);
}

#[test]
fn a_push_waits_while_blocked_and_fits_the_limits() {
    let (loki, start) = (Loki::start(&[]), now_seconds() - 600);
    let sandbox = loki.sandbox(&sink("max_body: 8KiB"));
    sandbox.write(
        "in/1.jsonl",
        String::from_iter((0..300).map(|n| row(start + n, ["a", "b"][n as usize % 2], &"x".repeat(50)))),
    );
    loki.control("limits", &json!({"blocked": true}));
    sandbox.run().exits(1).says("ingestion is blocked");
    loki.control("limits", &json!({"blocked": false, "request_bytes": 2000, "rate": 20_000, "burst": 4000}));
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql(&format!("SELECT count(*) FROM {}", pushed("app=~\".+\""))), ["300"]);
}

#[test]
fn refused_entries_stop_the_sink_until_they_may_be_skipped() {
    let (loki, now) = (Loki::start(&[]), now_seconds() - 60);
    loki.load([stream(json!({"app": "ahead"}), [(now * SECOND, "newest")])]);
    let cases = [
        ("long", row(now, "long", &"x".repeat(300_000)), "Max entry size"),
        ("old", row(now - 8 * 86_400, "old", "x"), "timestamp too old"),
        ("early", row(now + 3600, "early", "x"), "timestamp too new"),
        ("behind", row(now - 7200, "ahead", "x"), "too far behind"),
        ("bare", row(now, "", "x"), "has no labels"),
    ];
    for (app, bad, words) in cases {
        let sandbox = loki.sandbox(&sink(""));
        sandbox.write("in/1.jsonl", [row(now - 1, app, "one"), bad, row(now + 1, app, "two")].concat());
        sandbox.run().exits(1).says(words).says("skip_refused");
        sandbox.write("p.yaml", format!("name: p\n{}", sink("skip_refused: true")));
        sandbox.run().exits(0).says("left out refused entries").says(words);
        assert_eq!(
            sandbox.sql(&format!("SELECT line FROM {}", pushed(&format!("app=\"{app}\"")))),
            ["one", "two"]
        );
    }
}

#[test]
fn a_refusal_does_not_hide_another_streams_429() {
    let (loki, now) = (Loki::start(&[]), now_seconds());
    loki.load([stream(json!({"app": "ahead"}), [(now * SECOND, "newest")])]);
    loki.control("limits", &json!({"streams": 1}));
    let sandbox = loki.sandbox(&sink("skip_refused: true"));
    sandbox
        .write("in/1.jsonl", [row(now - 7200, "new", "kept"), row(now - 7199, "ahead", "refused")].concat());
    sandbox.run().exits(1).says("Maximum active stream limit");
    loki.control("limits", &json!({"streams": 2}));
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql(&format!("SELECT line FROM {}", pushed("app=\"new\""))), ["kept"]);
}

#[test]
fn a_ledger_goes_out_as_json_with_its_reversals() {
    let loki = Loki::start(&[]);
    let sandbox = loki.sandbox("");
    sandbox.write(
        "p.yaml",
        format!(
            "{METERING}  out: {{type: loki, connection: m, input: usage, time: now, constant_labels: {{job: weir}}}}\n"
        ),
    );
    for output in [0, 1000] {
        sandbox.append("logs/1.jsonl", &call(1, "acme", output));
        sandbox.run().exits(0);
    }
    let table = "loki('m', '{job=\"weir\"} | json')";
    assert_eq!(
        sandbox.sql(&format!("SELECT calls, cost FROM {table} ORDER BY entry, calls DESC")),
        ["1,0.00015", "-1,-0.00015", "1,0.00075"]
    );
}
