//! What holds from one run to the next.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::{METERING, Sandbox, call};

const EXPORTS: &str = "  parts: {type: file, input: usage, path: out/parts, format: csv}
  whole: {type: file, input: usage, path: out/usage.csv}
";

#[test]
fn a_better_report_an_account_or_a_price_reverses_the_entry() {
    let sandbox = Sandbox::with(&format!("{METERING}{EXPORTS}"));
    let own = |line: String| line.replace("gpt-4o-mini", "in-house");
    for (account, output) in [("", 10), ("", 20), ("", 20), ("acme", 5)] {
        sandbox.append("logs/a.jsonl", &own(call(1, account, output)));
        sandbox.run().exits(3).says("1 call without a price");
    }
    sandbox.write("weir.yaml", "prices: {models: [{model: in-house, input: 1, output: 2}]}");
    sandbox.run().exits(0);
    sandbox.run().exits(0).says("nothing new");
    let ledger = sandbox.sql(
        "SELECT entry, calls, account, output_tokens, cost FROM usage_ledger ORDER BY entry, calls DESC",
    );
    let expected = [
        "0,1,,10,",
        "0,-1,,-10,",
        "1,1,,20,",
        "1,-1,,-20,",
        "2,1,acme,20,",
        "2,-1,acme,-20,",
        "3,1,acme,20,0.00104",
    ];
    assert_eq!(ledger, expected);
    assert_eq!(
        sandbox.sql("SELECT count(*), max(output_tokens), sum(cost) FROM usage WHERE account = 'acme'"),
        ["1,20,0.00104"]
    );
    assert_eq!(
        sandbox.sql("SELECT count(*), sum(calls), sum(output_tokens) FROM file('out/parts')"),
        ["7,1,20"]
    );
    assert_eq!(sandbox.sql("SELECT count(*), sum(output_tokens) FROM file('out/usage.csv')"), ["1,20"]);
}

#[test]
fn a_half_written_line_is_read_once_it_is_whole() {
    let sandbox = Sandbox::with(METERING);
    let second = call(2, "acme", 2);
    sandbox.write("logs/a.jsonl", format!("{{bad\n{}{}", call(1, "acme", 1), &second[..40]));
    sandbox.run().exits(3);
    sandbox.append("logs/a.jsonl", &second[40..60]);
    sandbox.run().exits(3);
    assert_eq!(sandbox.sql("SELECT line FROM rejects ORDER BY 1"), ["1", "3"]);
    sandbox.append("logs/a.jsonl", &second[60..]);
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql("SELECT sum(output_tokens) FROM usage"), ["3"]);
    assert_eq!(sandbox.sql("SELECT line FROM rejects"), ["1"]);
}

#[test]
fn a_mended_file_is_read_again_and_its_reject_withdrawn() {
    let sandbox = Sandbox::with(&format!("{METERING}  raw: {{type: table, input: calls}}"));
    sandbox.write("logs/a.jsonl", format!("{}{{bad\n{}", call(1, "acme", 1), call(3, "acme", 4)));
    sandbox.run().exits(3).says("a.jsonl:2");
    sandbox.write("logs/a.jsonl", [call(1, "acme", 1), call(2, "acme", 2), call(3, "acme", 4)].concat());
    sandbox.run().exits(0);
    for table in ["usage", "usage_ledger", "raw"] {
        assert_eq!(
            sandbox.sql(&format!("SELECT count(*), sum(output_tokens) FROM {table}")),
            ["3,7"],
            "{table}"
        );
    }
    assert_eq!(sandbox.sql("SELECT count(*) FROM rejects"), ["0"]);
}

#[test]
fn a_forks_replay_is_taken_back_when_its_parent_arrives() {
    let meta = |id: &str, parent: &str| {
        format!(
            "{{\"type\":\"session_meta\",\"timestamp\":\"2026-02-01T10:00:00Z\",\"payload\":{{\"id\":\"{id}\"{parent}}}}}\n{{\"type\":\"turn_context\",\"timestamp\":\"2026-02-01T10:00:00Z\",\"payload\":{{\"model\":\"gpt-5\"}}}}\n"
        )
    };
    let snapshot = |day: u8, total: u64, last: u64| {
        let usage =
            |tokens| format!("{{\"input_tokens\":{tokens},\"output_tokens\":0,\"total_tokens\":{tokens}}}");
        let info = format!("{{\"total_token_usage\":{},\"last_token_usage\":{}}}", usage(total), usage(last));
        format!(
            "{{\"type\":\"event_msg\",\"timestamp\":\"2026-02-0{day}T10:00:00Z\",\"payload\":{{\"type\":\"token_count\",\"info\":{info}}}}}\n"
        )
    };
    let history = |day| [snapshot(day, 100, 100), snapshot(day, 100, 100), snapshot(day, 300, 200)].concat();
    let sandbox = Sandbox::with(METERING);
    sandbox.write(
        "logs/fork.jsonl",
        meta("b", ",\"forked_from_id\":\"a\"") + &history(2) + &snapshot(2, 307, 7),
    );
    sandbox.run().exits(0);
    sandbox.write("logs/parent.jsonl", meta("a", "") + &history(1));
    // Another session that happens to start with the same counts is not a copy.
    sandbox.write("logs/stranger.jsonl", meta("c", "") + &snapshot(3, 100, 100));
    sandbox.run().exits(0);
    for table in ["usage", "usage('logs')"] {
        let query = format!("SELECT session_id, sum(total_tokens) FROM {table} GROUP BY 1 ORDER BY 1");
        assert_eq!(sandbox.sql(&query), ["a,300", "b,7", "c,100"], "{table}");
    }
}

#[test]
fn deleting_a_file_retracts_nothing_and_fresh_will_not_drop_its_rows() {
    let sandbox = Sandbox::with(METERING);
    sandbox.write("logs/a.jsonl", call(1, "acme", 1));
    sandbox.write("logs/b.jsonl", call(2, "acme", 1));
    sandbox.run().exits(0);
    fs::remove_file(sandbox.path("logs/a.jsonl")).unwrap();
    sandbox.run().exits(0);
    sandbox.weir(&["run", "p.yaml", "--fresh"]).exits(1).says("a.jsonl");
    assert_eq!(sandbox.sql("SELECT count(*) FROM usage"), ["2"]);
}

#[test]
fn an_edited_pipeline_goes_on_where_it_can_and_says_where_it_cannot() {
    let sandbox = Sandbox::with(METERING);
    sandbox.write("logs/a.jsonl", call(1, "acme", 1));
    sandbox.run().exits(0);
    let extended = METERING.replace("sinks:", "  top: {type: sql, query: SELECT max(account) AS best FROM usage}\nsinks:\n  top: {type: table, input: top}") + EXPORTS;
    sandbox.write("p.yaml", &extended);
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql("SELECT best FROM top"), ["acme"]);

    sandbox.write(
        "p.yaml",
        extended.replace("events: model_calls", "events: model_calls, account: \"'globex'\""),
    );
    sandbox.run().exits(1).says("`calls` changed its `account`").says("--fresh");
    sandbox.weir(&["run", "p.yaml", "--fresh"]).exits(0);
    assert_eq!(sandbox.sql("SELECT best FROM top"), ["globex"]);
    assert_eq!(sandbox.sql("SELECT account, calls FROM file('out/parts')"), ["globex,1"]);
}

#[test]
fn a_meter_behind_a_join_follows_the_joined_file() {
    let joined = "  owned:
    type: sql
    query: SELECT calls.* EXCLUDE (account), o.owner AS account FROM calls LEFT JOIN file('owners.csv') o ON calls.account = o.name
  usage: {type: meter, input: owned}";
    let sandbox = Sandbox::with(&METERING.replace("  usage: {type: meter, input: calls}", joined));
    sandbox.write("logs/a.jsonl", call(1, "key1", 1));
    for owner in ["acme", "globex"] {
        sandbox.write("owners.csv", format!("name,owner\nkey1,{owner}\n"));
        sandbox.run().exits(0);
    }
    assert_eq!(
        sandbox.sql("SELECT account, calls FROM usage_ledger ORDER BY entry, calls DESC"),
        ["acme,1", "acme,-1", "globex,1"]
    );
}

#[test]
fn fan_out_reads_once_and_metering_stores_no_prompt() {
    let counted = "  models: {type: sql, query: 'SELECT model, count(*) AS n FROM calls GROUP BY 1'}\nsinks:\n  models: {type: table, input: models}";
    let sandbox = Sandbox::with(&METERING.replace("sinks:", counted));
    let request = "{\"request\":{\"messages\":[{\"role\":\"user\",\"content\":\"a secret\"}]},";
    sandbox.write("logs/a.jsonl", call(1, "acme", 1).replacen('{', request, 1));
    sandbox.run().exits(0).says("1 record in");
    assert_eq!(sandbox.sql("SELECT n, calls FROM models, usage"), ["1,1"]);
    for file in fs::read_dir(sandbox.path(".weir/pipelines/metering/files")).unwrap() {
        let bytes = fs::read(file.unwrap().path()).unwrap();
        assert!(!bytes.windows(8).any(|window| window == b"messages" || window == b"a secret"));
    }
    assert_eq!(fs::metadata(sandbox.path(".weir")).unwrap().permissions().mode() & 0o077, 0);
}

#[test]
fn a_table_has_one_owner_and_other_pipelines_can_read_it() {
    let sandbox = Sandbox::with(METERING);
    sandbox.write("logs/a.jsonl", call(1, "acme", 1));
    sandbox.run().exits(0);
    sandbox.write("rival.yaml", METERING.replace("name: metering", "name: rival"));
    sandbox.weir(&["run", "rival.yaml"]).exits(1).says("belongs to the pipeline `metering`");
    sandbox.write("reader.yaml", "steps: {n: {type: sql, query: SELECT count(*) AS n FROM usage}}\nsinks: {n: {type: table, input: n}}");
    sandbox.weir(&["run", "reader.yaml"]).exits(0);
    assert_eq!(sandbox.sql("SELECT n FROM n"), ["1"]);
}

#[test]
fn a_second_run_at_once_and_a_newer_format_are_refused() {
    let sandbox = Sandbox::with(METERING);
    sandbox.write("logs/a.jsonl", call(1, "acme", 1));
    sandbox.run().exits(0);
    let lock = fs::File::open(sandbox.path(".weir/pipelines/metering/run.lock")).unwrap();
    lock.lock().unwrap();
    sandbox.run().exits(1).says("already running");
    lock.unlock().unwrap();
    let manifest = ".weir/pipelines/metering/manifests/00000000000000000001.json";
    sandbox.write(manifest, sandbox.read(manifest).replacen("\"format\":1", "\"format\":2", 1));
    sandbox.run().exits(1).says("has format 2");
}
