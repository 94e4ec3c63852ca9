//! `--follow`, and what keeps a long-lived pipeline in order.

use std::fs;
use std::time::SystemTime;

use crate::support::{METERING, Sandbox, call, eventually};

const CALLS: &str = "SELECT sum(calls), sum(output_tokens) FROM usage";

fn last_write(sandbox: &Sandbox) -> Option<SystemTime> {
    let entries = walkdir::WalkDir::new(sandbox.path(".weir")).into_iter();
    entries.filter_map(|entry| entry.ok()?.metadata().ok()?.modified().ok()).max()
}

#[test]
fn a_followed_pipeline_commits_what_arrives_and_stops_cleanly() {
    let sandbox = Sandbox::with(METERING);
    for (id, signal, expected) in [(1, "INT", "1,9"), (2, "TERM", "2,18")] {
        sandbox.append("logs/a.jsonl", &call(id, "acme", 1));
        let run = sandbox.following();
        sandbox.await_rows("SELECT count(*) FROM usage", &[&id.to_string()]);
        sandbox.append("logs/a.jsonl", &call(id, "acme", 9));
        sandbox.await_rows(CALLS, &[expected]);
        sandbox.run().exits(1).says("already running");
        eventually("a lag", || {
            sandbox.weir(&["status"]).exits(0).says("running").out.contains("a second, lag")
        });
        assert_eq!(run.signal(signal), Some(0), "{}", sandbox.read("follow.log"));
        sandbox.weir(&["status"]).exits(0).says("stopped");
    }
}

#[test]
fn an_idle_pipeline_writes_nothing() {
    let sandbox = Sandbox::with(&format!(
        "epoch_interval: 20ms\n{METERING}  out: {{type: file, input: usage, path: out}}"
    ));
    sandbox.write("logs/a.jsonl", call(1, "acme", 1));
    let _run = sandbox.following();
    sandbox.await_rows("SELECT count(*) FROM file('out')", &["1"]);
    eventually("two seconds without a write", || {
        last_write(&sandbox).unwrap().elapsed().is_ok_and(|quiet| quiet.as_secs() >= 2)
    });
}

#[test]
fn a_sink_that_is_down_delays_only_itself_until_its_backlog_is_full() {
    let sinks =
        "  down: {type: file, input: usage, path: blocked/out}\n  up: {type: file, input: usage, path: out}";
    let sandbox = Sandbox::with(&format!("backlog_limit: 100KiB\n{METERING}{sinks}"));
    sandbox.write("blocked", "a file where the sink needs a folder");
    sandbox.write("logs/a.jsonl", call(0, "acme", 1));
    let run = sandbox.following();
    sandbox.await_rows("SELECT count(*) FROM file('out')", &["1"]);
    let status = || sandbox.weir(&["status"]).out;
    eventually("the sink's error", || status().contains("last error") && status().contains("failing"));

    let mut sent = 1;
    eventually("paused sources", || {
        sandbox.append("logs/a.jsonl", &(sent..sent + 200).map(|id| call(id, "acme", 1)).collect::<String>());
        sent += 200;
        status().contains("has paused the sources")
    });
    sandbox.append("logs/a.jsonl", &call(sent, "acme", 1));
    let all = format!("{0},{0}", sent + 1);
    assert_ne!(sandbox.sql(CALLS), [all.as_str()]);
    fs::remove_file(sandbox.path("blocked")).unwrap();
    sandbox.await_rows("SELECT sum(calls), sum(output_tokens) FROM file('blocked/out')", &[&all]);
    assert_eq!(run.signal("TERM"), Some(0));
    assert!(status().contains("sink down: 0 B waiting"), "{}", status());
}

#[test]
fn follow_refuses_a_step_that_needs_its_whole_input() {
    let with = |query: &str| {
        let step = format!(
            "  derived: {{type: sql, query: \"{query}\"}}\nsinks:\n  derived: {{type: table, input: derived}}"
        );
        Sandbox::with(&METERING.replace("sinks:", &step))
    };
    for query in [
        "SELECT count(*) AS n FROM calls",
        "SELECT calls, cost FROM usage WHERE cost > 1",
        "SELECT calls, cost + 1 AS more FROM usage",
        "SELECT cost FROM usage",
    ] {
        with(query)
            .weir(&["run", "p.yaml", "--follow"])
            .exits(2)
            .says("p.yaml:7:")
            .says("`derived` needs all of");
    }
    with("SELECT * FROM usage u WHERE u.account = 'acme'").weir(&["check", "p.yaml", "--follow"]).exits(0);
}

#[test]
fn a_step_that_is_added_or_edited_is_filled_from_the_ledger() {
    let sandbox = Sandbox::with(METERING);
    for output in [5, 7] {
        sandbox.append("logs/a.jsonl", &call(1, "acme", output));
        sandbox.run().exits(0);
    }
    fs::remove_file(sandbox.path("logs/a.jsonl")).unwrap();
    for (id, aggregate, expected) in [(29, "sum", "8"), (57, "max", "7")] {
        let step = format!(
            "  daily: {{type: window, input: usage, size: 1d, select: {{n: {aggregate}(output_tokens)}}}}\nsinks:\n  daily: {{type: table, input: daily}}"
        );
        sandbox.write("p.yaml", METERING.replace("sinks:", &step));
        sandbox.append("logs/b.jsonl", &call(id, "acme", 1));
        sandbox.run().exits(0);
        assert_eq!(sandbox.sql("SELECT n FROM daily"), [expected]);
    }
    sandbox.write("p.yaml", format!("{METERING}  raw: {{type: table, input: calls}}"));
    sandbox.run().exits(1).says("needs earlier rows of `calls`");
}

#[test]
fn rejects_are_replayed_after_a_fix() {
    let sandbox = Sandbox::with(METERING);
    let ambiguous = call(2, "acme", 2).replace("2026-09-03T12:00:00Z", "03/04/2026");
    sandbox.write("logs/a.jsonl", [call(1, "acme", 1), ambiguous, "not JSON\n".into()].concat());
    sandbox.run().exits(3);
    sandbox.write(
        "p.yaml",
        METERING.replace("events: model_calls", "events: model_calls, time_format: '%d/%m/%Y'"),
    );
    sandbox.run().exits(1).says("`calls` changed its `time_format`").says("weir replay");
    for _ in 0..2 {
        sandbox.weir(&["replay", "p.yaml"]).exits(3);
        assert_eq!(
            sandbox.sql("SELECT sum(output_tokens), min(event_time) FROM usage"),
            ["3,2026-04-03T00:00:00Z"]
        );
        assert_eq!(sandbox.sql("SELECT line FROM rejects"), ["3"]);
    }
    sandbox.run().exits(0);
}

#[test]
fn retention_drops_old_rows_but_never_a_ledgers() {
    let sandbox = Sandbox::with(&format!("{METERING}  raw: {{type: table, input: calls, retain: 30d}}"));
    let recent = call(2, "acme", 2).replace("2026-09-03T12:00:00Z", &chrono::Utc::now().to_rfc3339());
    sandbox.write("logs/a.jsonl", call(1, "acme", 1).replace("2026", "2024") + &recent);
    sandbox.run().exits(0);
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql("SELECT output_tokens FROM raw"), ["2"]);
    assert_eq!(sandbox.sql("SELECT count(*) FROM usage"), ["2"]);
    sandbox.write("p.yaml", METERING.replace("input: usage}", "input: usage, retain: 30d}"));
    sandbox.weir(&["check", "p.yaml"]).exits(2).says("still needed");
}

/// Arroyo 802: clean-up must remove only what nothing refers to.
#[test]
fn complaint_10_clean_up_removes_orphans_and_nothing_else() {
    let sandbox = Sandbox::with(&format!("epoch_size: 1\n{METERING}"));
    sandbox.write("logs/a.jsonl", (0..30).map(|id| call(id % 20, "acme", id as u64)).collect::<String>());
    sandbox.write(".weir/pipelines/metering/files/orphan.parquet", "left by a crash");
    sandbox.run().exits(0);
    let files = fs::read_dir(sandbox.path(".weir/pipelines/metering/files")).unwrap();
    let names: Vec<String> = files
        .map(|file| file.unwrap().file_name().into_string().unwrap())
        .filter(|name| name.ends_with(".parquet"))
        .collect();
    assert!(names.len() < 30 && !names.contains(&"orphan.parquet".to_owned()), "{names:?}");
    sandbox.append("logs/a.jsonl", &call(0, "acme", 1020));
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql(CALLS), ["20,1390"]);
}

#[test]
fn an_edit_that_reshapes_no_row_adds_no_epoch() {
    let sandbox = Sandbox::with(METERING);
    sandbox.write("logs/a.jsonl", call(1, "acme", 1));
    sandbox.run().exits(0);
    sandbox.write("p.yaml", METERING.replace("path: logs", "path: 'logs/*'"));
    sandbox.run().exits(0).says("nothing new");
}
