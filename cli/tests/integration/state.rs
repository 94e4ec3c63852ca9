//! Stored state: its damage, and the tables that are kept up by key.

use std::fs;
use std::path::PathBuf;

use crate::properties::span;
use crate::support::{METERING, Sandbox, call};

fn stored(sandbox: &Sandbox, folder: &str, prefix: &str, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(sandbox.path(".weir/pipelines/metering").join(folder)).unwrap();
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| name(path).starts_with(prefix) && name(path).ends_with(extension));
    paths.sort();
    assert!(!paths.is_empty(), "no {prefix}*{extension}");
    paths
}

fn name(path: &std::path::Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

#[test]
fn a_damaged_file_is_named_and_a_damaged_index_is_built_again() {
    let sandbox = Sandbox::with(METERING);
    sandbox.write("logs/a.jsonl", (0..20).map(|id| call(id, "acme", 1)).collect::<String>());
    sandbox.run().exits(0);
    sandbox.append("logs/a.jsonl", &call(3, "acme", 5));
    for table in ["usage-", "usage.reports-"] {
        let path = &stored(&sandbox, "files", table, ".parquet")[0];
        let sound = fs::read(path).unwrap();
        let mut flipped = sound.clone();
        flipped[100] ^= 1;
        for damaged in [Some(&flipped[..]), Some(&sound[..sound.len() - 1]), None] {
            damaged.map_or_else(|| fs::remove_file(path), |bytes| fs::write(path, bytes)).unwrap();
            sandbox.run().exits(1).says(&format!("{} is damaged", name(path)));
            if table == "usage-" {
                sandbox.weir(&["sql", "SELECT * FROM usage"]).exits(1).says(name(path));
            }
        }
        fs::write(path, sound).unwrap();
    }

    let manifest = &stored(&sandbox, "manifests", "", ".json").pop().unwrap();
    let sound = fs::read_to_string(manifest).unwrap();
    fs::write(manifest, sound.replacen("\"next_entry\":20", "\"next_entry\":10", 1)).unwrap();
    sandbox.run().exits(1).says(&format!("{} is damaged", name(manifest)));
    fs::write(manifest, sound).unwrap();

    for index in stored(&sandbox, "files", "", ".index") {
        fs::write(&index, vec![0; fs::read(&index).unwrap().len()]).unwrap();
    }
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql("SELECT count(*), sum(output_tokens) FROM usage"), ["20,24"]);
}

#[test]
fn unmatched_reports_are_the_same_in_one_run_or_many() {
    let pipeline = "
name: metering
sources:
  calls: {type: file, path: logs, events: model_calls}
  spans: {type: file, path: spans, events: model_calls}
steps:
  usage: {type: meter, input: [calls, spans]}
sinks:
  usage: {type: table, input: usage}
  unmatched: {type: table, input: usage_unmatched}
";
    let mut random = fastrand::Rng::with_seed(4);
    let mut lines: Vec<_> =
        (0..36).map(|number| span(number / 3, number % 3, Some(1 + number as u64 % 3))).collect();
    // An ancestor that is reported again after it was superseded stays off the list.
    lines.extend((0..12).map(|trace| span(trace, 0, Some(1))));
    random.shuffle(&mut lines);
    for runs in [1, 6] {
        let sandbox = Sandbox::with(pipeline);
        sandbox.write("logs/a.jsonl", call(1, "acme", 1));
        for run in lines.chunks(lines.len() / runs) {
            sandbox.append("spans/a.jsonl", &run.concat());
            sandbox.run().exits(0);
        }
        sandbox.run().exits(0).says("12 calls reported only by a lower rank");
        let listed = sandbox.sql("SELECT count(*), min(output_tokens) FROM unmatched");
        assert_eq!(listed, ["12,3"], "{runs} runs");
    }
}

#[test]
fn many_small_epochs_leave_few_files_and_the_same_rows() {
    let sandbox = Sandbox::with(&format!("epoch_size: 200\n{METERING}"));
    let lines = (0..24).map(|line| format!("{{bad\n{}", call(line % 16, "acme", line as u64)));
    sandbox.write("logs/a.jsonl", lines.collect::<String>());
    sandbox.run().exits(3);
    for table in ["usage-", "usage.reports-", "rejects-"] {
        assert!(stored(&sandbox, "files", table, ".parquet").len() < 8, "{table}");
    }
    assert_eq!(sandbox.sql("SELECT count(*), sum(output_tokens) FROM usage"), ["16,248"]);
    assert_eq!(sandbox.sql("SELECT count(*), sum(output_tokens) FROM usage_ledger"), ["32,248"]);
    assert_eq!(sandbox.sql("SELECT count(*), count(DISTINCT line) FROM rejects"), ["24,24"]);
}

#[test]
fn a_backfill_takes_files_in_the_order_of_their_names() {
    let sandbox = Sandbox::with(
        "name: p\nepoch_size: 1B\nsources: {rows: {type: file, path: logs, schema: {n: integer}}}\n\
         steps: {first: {type: dedupe, input: keyed, by: part}, keyed: {type: sql, query: 'SELECT n, n % 4 AS part FROM rows'}}\n\
         sinks: {first: {type: table, input: first}}",
    );
    (0..16).rev().for_each(|n| sandbox.write(&format!("logs/{n:02}.jsonl"), format!("{{\"n\":{n}}}\n")));
    sandbox.run().exits(0).says("16 epochs");
    assert_eq!(sandbox.sql("SELECT n FROM first ORDER BY n"), ["0", "1", "2", "3"]);
}
