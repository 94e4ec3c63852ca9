//! `weir run --follow` over files and standard input.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::process::{Command, Stdio};

use crate::support::{Following, Sandbox, call};

/// No meter, which would hide a record that was read twice.
fn sandbox(path: &str) -> Sandbox {
    Sandbox::with(&format!(
        "name: copy\nsources:\n  calls: {{type: file, path: '{path}', events: model_calls}}\n\
         sinks:\n  kept: {{type: table, input: calls}}\n"
    ))
}

const COUNTS: &str = "SELECT count(*), count(DISTINCT call_id) FROM kept";

fn calls(ids: Range<usize>) -> String {
    ids.map(|id| call(id, "acme", 1)).collect()
}

fn writer(sandbox: &Sandbox, name: &str) -> File {
    File::options().append(true).create(true).open(sandbox.path(name)).unwrap()
}

#[test]
fn complaints_1_and_2_rotation_truncation_and_compression_lose_and_double_nothing() {
    let (sandbox, banner) =
        (sandbox("app.log"), "{\"type\":\"summary\",\"summary\":\"started\"}\n".to_owned());
    let run = sandbox.following();
    let mut old = writer(&sandbox, "app.log");
    old.write_all((banner.clone() + &calls(0..5)).as_bytes()).unwrap();
    sandbox.await_rows(COUNTS, &["5,5"]);

    fs::rename(sandbox.path("app.log"), sandbox.path("app.log.1")).unwrap();
    sandbox.write("app.log", banner.clone() + &calls(5..10));
    old.write_all(calls(10..12).as_bytes()).unwrap();
    sandbox.await_rows(COUNTS, &["12,12"]);

    // While Weir is down: the same inode, first line and length, and a rotation compressed.
    drop(run);
    old.write_all(calls(12..13).as_bytes()).unwrap();
    assert!(Command::new("gzip").arg(sandbox.path("app.log.1")).status().unwrap().success());
    sandbox.write("app.log", banner + &calls(13..18));
    let run = sandbox.following();
    sandbox.await_rows(COUNTS, &["18,18"]);
    assert_eq!(run.signal("TERM"), Some(0));
    assert_eq!(sandbox.sql(COUNTS), ["18,18"]);
    assert_eq!(sandbox.sql("SELECT count(*) FROM rejects"), ["0"]);
}

#[test]
fn complaints_7_and_8_a_bad_byte_or_torn_line_is_a_reject_with_its_offset() {
    let (sandbox, first) = (sandbox("a.jsonl"), calls(0..1));
    let _run = sandbox.following();
    let mut log = writer(&sandbox, "a.jsonl");
    log.write_all(&[first.as_bytes(), b"{\"a\":\"\xff\"}\n{\"a\":\"torn\n"].concat()).unwrap();
    let rejects = [format!("2,{}", first.len()), format!("3,{}", first.len() + 10)];
    sandbox.await_rows("SELECT line, position FROM rejects ORDER BY line", &[&rejects[0], &rejects[1]]);
    log.write_all(calls(1..3).as_bytes()).unwrap();
    sandbox.await_rows(COUNTS, &["3,3"]);
}

#[test]
fn standard_input_is_followed_as_it_arrives() {
    let (sandbox, text) = (sandbox("-"), calls(0..3));
    let mut command = sandbox.command(&["run", "p.yaml", "--follow"]);
    let mut run = Following(command.stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    let (mut input, (first, rest)) = (run.0.stdin.take().unwrap(), text.split_at(text.len() / 2));
    input.write_all(first.as_bytes()).unwrap();
    sandbox.await_rows(COUNTS, &["1,1"]);
    input.write_all(rest.as_bytes()).unwrap();
    sandbox.await_rows(COUNTS, &["3,3"]);
    assert_eq!(run.signal("INT"), Some(0));
}

#[test]
fn lasting_troubles_of_two_sources_are_each_logged_once_and_hold_up_no_file() {
    let source = |name: &str| format!("  {name}: {{type: file, path: '{name}/*', events: model_calls}}\n");
    let sinks = "sinks:\n  kept: {type: table, input: a}\n  other: {type: table, input: b}\n";
    let sandbox = Sandbox::with(&format!("sources:\n{}{}{sinks}", source("a"), source("b")));
    ["a/old.zip", "b/old.zip"].iter().for_each(|name| sandbox.write(name, b"PK\x03\x04"));
    let _run = sandbox.following();
    for count in 1..=3 {
        sandbox.append("a/a.jsonl", &calls(count - 1..count));
        sandbox.await_rows(COUNTS, &[&format!("{count},{count}")]);
    }
    let log = sandbox.read("follow.log");
    assert_eq!(log.matches("cannot read this").count(), 2, "{log}");
}
