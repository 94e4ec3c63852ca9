//! What the tests of Prometheus and Loki share.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::support::{Outcome, Sandbox, repository};

/// 2026-09-01T12:00:00Z.
pub const FROM_SECONDS: i64 = 1_788_264_000;

pub fn now_seconds() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() as i64
}

/// Its connection is `m`.
pub fn sandbox(kind: &str, url: &str, pipeline: &str) -> Sandbox {
    let sandbox = Sandbox::with(&format!("name: p\n{pipeline}"));
    sandbox.write("weir.yaml", format!("connections:\n  m: {{type: {kind}, url: '{url}'}}\n"));
    sandbox
}

/// Gives the body of a successful reply.
pub fn post(port: u16, path: &str, body: &str) -> String {
    let (mut stream, mut reply) = (TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
    write!(stream, "POST {path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    assert!(reply[9..].starts_with("20"), "{reply}");
    reply.split_once("\r\n\r\n").unwrap().1.to_owned()
}

/// Each paragraph of the file is a line for `run`, and then its rows or `! WORDS` of its failure.
pub fn check_cases(file: &str, server: &str, run: impl Fn(&str) -> Outcome) {
    let text = std::fs::read_to_string(repository().join("cli/tests/series").join(file)).unwrap();
    let (mut count, mut failures) = (0, Vec::new());
    for case in text.split("\n\n") {
        let mut lines = case.lines().filter(|line| !line.starts_with('#')).peekable();
        let only = lines.next_if(|line| line.starts_with("only "));
        let Some(given) = lines.next().filter(|_| only.is_none_or(|only| only.ends_with(server))) else {
            continue;
        };
        let outcome = run(&given.replace("{from}", "timestamp '2026-09-01T12:00:00Z'"));
        let expected: Vec<&str> = lines.collect();
        let holds = match expected[0].strip_prefix("! ") {
            Some(words) => outcome.code != Some(0) && outcome.err.contains(words),
            None => outcome.code == Some(0) && outcome.rows() == expected,
        };
        count += 1;
        failures.extend((!holds).then(|| format!("{case}\n-- gave --\n{}{}", outcome.out, outcome.err)));
    }
    assert!(count > 0 && failures.is_empty(), "{}", failures.join("\n\n"));
}

pub fn query(sandbox: &Sandbox, statement: &str) -> Outcome {
    sandbox.weir(&["sql", statement, "--format", "csv"])
}

/// The server takes `weir:sesame`. `statement` reads from `m`, and gives `1`.
pub fn check_password(kind: &str, url: &str, statement: &str) {
    let sandbox = Sandbox::new();
    let keys = format!("type: {kind}, url: '{url}', username: weir, password: {{file: password}}");
    sandbox.write("weir.yaml", format!("connections:\n  m: {{{keys}}}\n"));
    sandbox.write("password", "sesame");
    assert_eq!(sandbox.sql(statement), ["1"]);
    sandbox.weir(&["check", "--connect"]).exits(0);
    sandbox.write("password", "not-the-word");
    let refused = query(&sandbox, statement).exits(1).says("check its `username` and `password`");
    assert_eq!(refused.err.trim().lines().count(), 1, "{}", refused.err);
    assert!(!refused.err.contains("not-the-word"));
    sandbox.weir(&["check", "--connect"]).exits(1).says("401");
}

#[test]
fn a_sink_that_cannot_be_right_is_refused() {
    let sandbox = Sandbox::new();
    let url = "url: 'http://127.0.0.1:9'";
    let connections = format!(
        "connections:\n  m: {{type: prometheus, {url}}}\n  l: {{type: loki, {url}}}\n  both: {{type: loki, {url}, tenant: a|b}}\n"
    );
    sandbox.write("weir.yaml", connections);
    sandbox.write("logs/a.jsonl", "");
    let steps = "
sources:
  rows: {type: file, path: logs, events: model_calls}
steps:
  usage: {type: meter, input: rows}
  totals: {type: window, input: usage, size: 1d, by: account, select: {cost: sum(cost)}}";
    check_cases("sink_mistakes.txt", "", |keys| {
        sandbox.write("p.yaml", format!("{steps}\nsinks:\n  out: {{{keys}}}\n"));
        sandbox.weir(&["check", "p.yaml"])
    });
}
