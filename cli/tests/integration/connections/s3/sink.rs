//! The `file` sink, to a bucket.

use super::{S3Server, keeping, numbers, once, totals};
use crate::connections::{Relay, drill};
use crate::support::Sandbox;

#[test]
fn the_sink_survives_crashes_and_troubles() {
    let server = S3Server::start();
    let relay = Relay::to(&server.url());
    let prepare = |url: &str, word: &str| {
        let sinks = format!(
            "  parts: {{type: file, input: input, path: s3://weir/{word}/parts, partition_by: part}}\n"
        );
        let sandbox = S3Server::sandbox_at(url, &format!("epoch_size: 1KiB\n{}{sinks}", keeping("in.jsonl")));
        sandbox.write("in.jsonl", numbers(0..120));
        sandbox
    };
    let reader = server.sandbox("");
    let verify = |sandbox: &Sandbox, word: &str| {
        sandbox.append("in.jsonl", &numbers(120..130));
        sandbox.run().exits(0);
        // The reader would skip a part that repeats another, so that must not be said either.
        let read =
            reader.weir(&["sql", &totals(&format!("file('s3://weir/{word}/parts')")), "--format", "csv"]);
        assert_eq!((read.rows(), read.err.contains("repeats")), (vec![once(0..130)], false), "{word}");
    };
    drill::crashes(|word| prepare(&server.url(), word), verify);
    drill::troubles(&relay, |word| prepare(&relay.url(), word), verify);
}

#[test]
fn a_replaced_table_leaves_none_of_its_old_parts_and_all_of_others() {
    let server = S3Server::start();
    let sandbox = server.sandbox(
        "
name: p
sources:
  input: {type: file, path: in.jsonl}
steps:
  latest: {type: sql, query: 'SELECT part, max(n) AS n FROM input GROUP BY part ORDER BY n DESC LIMIT 2'}
sinks:
  parts: {type: file, input: latest, path: s3://weir/out, format: csv, partition_by: part}
  whole: {type: file, input: input, path: s3://weir/out/all.jsonl}
",
    );
    let others = ["out/backup/part-p.parts-0000000001-0.csv", "out/part=p%200/part-p.other-0000000001-0.csv"];
    others.iter().for_each(|key| server.put(key, "kept"));
    let part = |name: &str| format!("out/part=p%20{name}/part-p.parts-0000000000-0.csv");
    let holds = |parts: [&str; 2]| {
        let mut expected = Vec::from(others.map(str::to_owned));
        expected.extend(parts.map(part).into_iter().chain(["out/all.jsonl".to_owned()]));
        expected.sort();
        assert_eq!(server.keys("out"), expected);
    };
    sandbox.write("in.jsonl", numbers(0..2));
    sandbox.run().exits(0);
    holds(["0", "1"]);
    sandbox.append("in.jsonl", &numbers(2..6));
    sandbox.run().exits(0);
    holds(["1", "2"]);
    assert_eq!(server.get(&part("1")), b"part,n\np 1,4\n");
    assert_eq!(server.get("out/all.jsonl"), numbers(0..6).as_bytes());

    // Large enough to go in parts.
    let large = format!("{{\"n\":6,\"part\":\"{}\"}}\n", "x".repeat(17 << 20));
    let uploading = server.sandbox(
        &(keeping("in.jsonl") + "  whole: {type: file, input: input, path: s3://weir/large.jsonl}\n"),
    );
    uploading.write("in.jsonl", &large);
    uploading.run().exits(0);
    assert!(server.get("large.jsonl") == large.as_bytes());

    sandbox
        .write("p.yaml", sandbox.read("p.yaml").replace("path: in.jsonl", "path: s3://weir/out/all.jsonl"));
    sandbox.weir(&["check", "p.yaml"]).exits(2).says("would read what this sink writes");
}
