//! Each command, as the manual describes it.

use std::fs;

use crate::support::{METERING, Sandbox, call, finish};

fn usage(sandbox: &Sandbox, arguments: &[&str]) -> Vec<String> {
    let outcome = sandbox.weir(&[&["usage", "--format", "csv"], arguments].concat()).exits(0);
    outcome.rows().iter().map(|row| row.split(',').take(2).collect::<Vec<_>>().join(",")).collect()
}

#[test]
fn a_new_user_goes_from_init_to_a_query() {
    let sandbox = Sandbox::new();
    sandbox.weir(&["init"]).exits(0).says("metering");
    sandbox.weir(&["init", "metering"]).exits(0);
    sandbox
        .weir(&["check", "metering.yaml", "--mermaid"])
        .exits(0)
        .says("table_usage -->|ledger| table_daily");
    sandbox.weir(&["run", "metering.yaml"]).exits(0).says("0 rejected");
    sandbox.weir(&["status"]).exits(0).says("table usage: 44 rows");
    let cost = sandbox.sql("SELECT sum(cost) FROM daily").remove(0);
    sandbox.weir(&["usage", "samples/usage"]).exits(0).says("Total").says(&cost);
    sandbox.append("metering.yaml", "# mine\n");
    sandbox.weir(&["init", "metering"]).exits(1).says("already exists");
}

#[test]
fn usage_groups_and_filters_by_local_time_and_leaves_nothing_behind() {
    let sandbox = Sandbox::new();
    let at = |id: usize, time: &str| call(id * 28, "acme", 1).replace("2026-09-01T12:00:00Z", time);
    sandbox.write(
        "a.jsonl",
        [at(1, "2026-08-31T21:59:59Z"), at(2, "2026-08-31T22:00:00Z"), at(3, "2026-09-07T00:00:00Z")]
            .concat(),
    );
    let paris = |arguments: &[&str]| {
        usage(&sandbox, &[&["a.jsonl", "--time-zone", "Europe/Paris"], arguments].concat())
    };
    assert_eq!(usage(&sandbox, &["a.jsonl", "--by", "day"]), ["2026-08-31,2", "2026-09-07,1"]);
    assert_eq!(paris(&["--by", "month"]), ["2026-08,1", "2026-09,2"]);
    assert_eq!(paris(&["--by", "week"]), ["2026-08-31,2", "2026-09-07,1"]);
    assert_eq!(paris(&["--by", "day", "--since", "2026-09", "--until", "20260901"]), ["2026-09-01,1"]);
    assert_eq!(paris(&["--by", "substr(account, 1, 2)", "--where", "month = '2026-09'"]), ["ac,2"]);
    assert_eq!(fs::read_dir(sandbox.path("")).unwrap().count(), 1);

    sandbox.append("a.jsonl", &call(9, "acme", 1).replace("\"2026-09-10T12:00:00Z\"", "null"));
    sandbox
        .weir(&["usage", "a.jsonl", "--since", "2026-09"])
        .exits(0)
        .says("1 call without a time, so left out");
    sandbox.weir(&["usage", "a.jsonl", "--by", "acount"]).exits(2).says("did you mean `account`?");
    sandbox.weir(&["usage", "a.jsonl", "--since", "03/04/2026"]).exits(2).says("not a date");
    sandbox.weir(&["usage", "nothing/*.jsonl"]).exits(2).says("nothing/*.jsonl");
}

#[test]
fn usage_counts_what_it_cannot_price_or_read() {
    let sandbox = Sandbox::new();
    let input = call(1, "acme", 1000) + &call(2, "acme", 1).replace("gpt-4o-mini", "in-house") + "{torn\n";
    let outcome = finish(&mut sandbox.command(&["usage", "-", "--by", "account", "--format", "csv"]), &input);
    let outcome = outcome.exits(3).says("1 call without a price").says(":3: ");
    assert_eq!(outcome.rows(), ["acme,2,2000,0,0,1001,3001,0.00075,1"]);
}

#[test]
fn usage_finds_the_coding_agents_logs() {
    let sandbox = Sandbox::new();
    sandbox.weir(&["usage"]).exits(2).says(".claude/projects");
    let line = r#"{"type":"assistant","cwd":"/src/shop","sessionId":"s","timestamp":"2026-01-05T10:00:00Z","message":{"id":"msg_01Aa0000000000000000000008","model":"claude-haiku-4-5","usage":{"input_tokens":4,"output_tokens":9}}}"#;
    sandbox.write(".claude/projects/-src-shop/s.jsonl", line);
    sandbox.write(".claude/projects/-src-shop/s/tool-results/saved.json", "not a log");
    sandbox.write(".codex/sessions/2026/01/05/rollout.jsonl", r#"
{"type":"session_meta","timestamp":"2026-01-05T10:00:00Z","payload":{"id":"a","cwd":"/src/blog"}}
{"type":"turn_context","timestamp":"2026-01-05T10:00:00Z","payload":{"model":"gpt-5"}}
{"type":"event_msg","timestamp":"2026-01-05T10:00:00Z","payload":{"type":"token_count","info":{"total_token_usage":{"input_tokens":5,"output_tokens":1,"total_tokens":6},"last_token_usage":{"input_tokens":5,"output_tokens":1,"total_tokens":6}}}}
"#);
    assert_eq!(usage(&sandbox, &["--by", "project"]), ["/src/blog,1", "/src/shop,1"]);
}

#[test]
fn a_streams_repeated_counts_are_not_added() {
    let sandbox = Sandbox::new();
    sandbox.write("a.sse", r#"event: message_start
data: {"type":"message_start","message":{"id":"msg_01Aa0000000000000000000006","model":"claude-haiku-4-5","usage":{"input_tokens":9,"cache_read_input_tokens":1,"output_tokens":0}}}

event: message_delta
data: {"type":"message_delta","usage":{"input_tokens":9,"cache_read_input_tokens":1,"output_tokens":16}}

event: message_stop
data: {"type":"message_stop"}

"#);
    assert_eq!(
        sandbox.sql(
            "SELECT input_tokens + cache_read_tokens, cache_read_tokens, output_tokens FROM usage('a.sse')"
        ),
        ["10,1,16"]
    );
}

#[test]
fn sql_is_exact_and_places_its_mistakes() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.sql("CREATE VIEW v AS SELECT 0.1 AS a; SELECT a + 0.2 FROM v"), ["0.3"]);
    assert_eq!(
        finish(&mut sandbox.command(&["sql", "--format", "jsonl"]), "SELECT 1.50 AS a").exits(0).out,
        "{\"a\":1.5}\n"
    );
    sandbox.weir(&["sql", "SELECT *\nFROM usage"]).exits(2).says("query:2:6: unknown table `usage`");
    sandbox.weir(&["sql", "SELECT 1 AS a", "-o", "a.parquet"]).exits(0);
    sandbox.weir(&["sql", "SELECT a / 0 FROM file('a.parquet')", "-o", "a.parquet"]).exits(1);
    assert_eq!(sandbox.sql("SELECT a FROM file('a.parquet')"), ["1"]);
}

#[test]
fn a_failing_pipeline_test_shows_the_difference() {
    let test = format!(
        "tests:\n  - name: wrong\n    given: {{calls: ['{}']}}\n    expect: {{usage: [{{cost: 0.00076}}]}}",
        call(1, "acme", 1000).trim()
    );
    let outcome = Sandbox::with(&format!("{METERING}{test}")).weir(&["test", "p.yaml"]);
    outcome.exits(1).says("missing    {cost: 0.00076}").says("unexpected {cost: 0.00075}");
}

#[test]
fn paths_start_from_the_file_or_the_command_line_that_gives_them() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "conf/p.yaml",
        format!("params: {{input: logs}}{}", METERING.replace("path: logs", "path: \"${input}\"")),
    );
    sandbox.write("conf/logs/a.jsonl", call(1, "beside", 1));
    sandbox.write("logs/a.jsonl", call(2, "here", 1));
    sandbox.weir(&["run", "conf/p.yaml"]).exits(0);
    assert_eq!(sandbox.sql("SELECT account FROM usage"), ["beside"]);
    sandbox.weir(&["run", "conf/p.yaml", "--set", "input=logs"]).exits(0);
    assert_eq!(sandbox.sql("SELECT account FROM usage ORDER BY 1"), ["beside", "here"]);
    sandbox.weir(&["run", "conf/p.yaml", "--set", "inpt=logs"]).exits(2).says("did you mean `input`?");
}

#[test]
fn mistakes_in_the_settings_have_places_too() {
    let sandbox = Sandbox::new();
    sandbox.weir(&["prices", "show", "gpt-4o-mini"]).exits(0).says("0.15");
    sandbox.write("weir.yaml", "price: {}\nmemory: lots\n");
    sandbox
        .weir(&["prices", "show"])
        .exits(2)
        .says("weir.yaml:1:1")
        .says("did you mean `prices`?")
        .says("weir.yaml:2:9");
}

#[test]
fn usage_groups_by_every_column() {
    let sandbox = Sandbox::new();
    sandbox.write("a.jsonl", call(1, "acme", 1).replacen('{', "{\"tags\":{\"team\":\"ads\"},", 1));
    let columns: Vec<&str> =
        weir_operators::meter::usage_columns().iter().map(|column| column.name).collect();
    let report =
        sandbox.weir(&["usage", "a.jsonl", "--by", &columns.join(","), "--format", "jsonl"]).exits(0);
    report
        .says(r#""price_status":"priced""#)
        .says(r#""input_tokens_each":1000"#)
        .says("ads")
        .says(r#""calls":1,"#);
}

#[test]
fn output_never_replaces_a_log_or_misnames_a_format() {
    let sandbox = Sandbox::new();
    sandbox.write("logs/a.jsonl", call(1, "acme", 1));
    for path in ["logs", "logs/a.jsonl", "*/*.jsonl"] {
        sandbox.weir(&["usage", path, "-o", "./logs/a.jsonl"]).exits(2).says("would be overwritten");
    }
    for name in ["r.csv.gz", "r.xlsx"] {
        sandbox.weir(&["usage", "logs", "-o", name]).exits(2).says("cannot write");
    }
}

#[test]
fn a_failing_step_does_not_quote_the_value() {
    let step = "  usage: {type: sql, query: SELECT CAST(account AS INT) AS n FROM calls}";
    let sandbox = Sandbox::with(&METERING.replace("  usage: {type: meter, input: calls}", step));
    sandbox.write("logs/a.jsonl", call(1, "it's a secret", 1));
    assert!(!sandbox.run().exits(1).says("`usage` failed").says("TRY_CAST").err.contains("secret"));
}
