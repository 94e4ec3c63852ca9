//! Against ClickHouse's own engine. Most cases are Python, in `cli/tests/tables`.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use super::{Relay, Service, drill};
use crate::support::{Sandbox, call, python_cases};

#[test]
fn queries_keep_their_types_and_meaning_and_only_read() {
    python_cases(".", "tables.test_clickhouse_sql");
}

#[test]
fn a_cursor_loses_and_doubles_nothing() {
    python_cases(".", "tables.test_clickhouse_source");
}

#[test]
fn the_sink_is_exact_or_refuses() {
    python_cases(".", "tables.test_clickhouse_sink");
}

pub struct Database {
    pub server: Service,
    _folder: Sandbox,
}

impl Database {
    pub fn start() -> Self {
        let folder = Sandbox::new();
        Self {
            server: Service::script("clickhouse.py", &[folder.path("data").to_str().unwrap()]),
            _folder: folder,
        }
    }

    pub fn execute(&self, sql: &str) {
        let mut stream = TcpStream::connect(("127.0.0.1", self.server.port)).unwrap();
        write!(stream, "POST / HTTP/1.0\r\nContent-Length: {}\r\n\r\n{sql}", sql.len()).unwrap();
        let status = BufReader::new(stream).lines().next().unwrap().unwrap();
        assert!(status.contains("200"), "{status}");
    }

    /// Reads the table `WORD_in` by its cursor, and meters calls into `WORD_out`.
    fn prepare(&self, url: &str, word: &str) -> Sandbox {
        self.execute(&format!(
            "CREATE TABLE {word}_in ENGINE = MergeTree ORDER BY block \
             AS SELECT intDiv(number, 100) AS block, number AS n FROM numbers(1000)"
        ));
        let sandbox = Sandbox::with(&format!(
            "name: p
sources:
  calls: {{type: file, path: logs, events: model_calls}}
  blocks: {{type: clickhouse, connection: ch, table: {word}_in, cursor: block}}
steps:
  usage: {{type: meter, input: calls}}
sinks:
  blocks: {{type: table, input: blocks}}
  usage: {{type: clickhouse, connection: ch, input: usage, table: {word}_out}}
"
        ));
        sandbox.write("weir.yaml", format!("connections:\n  ch: {{type: clickhouse, url: \"{url}\"}}\n"));
        sandbox.write("logs/a.jsonl", String::from_iter((0..50).map(|id| call(id, "acme", 1000))));
        sandbox
    }
}

fn verify(sandbox: &Sandbox, word: &str) {
    assert_eq!(sandbox.sql("SELECT count(*), sum(n) FROM blocks"), ["1000,499500"], "{word}");
    assert_eq!(
        sandbox.sql(&format!("SELECT count(*), sum(cost) FROM ch.{word}_out")),
        ["50,0.0375"],
        "{word}"
    );
}

#[test]
fn the_source_and_sink_survive_crashes() {
    let database = Database::start();
    let url = database.server.url();
    drill::crashes(|word| database.prepare(&url, word), verify);
}

#[test]
fn the_source_and_sink_survive_outages_limits_and_cut_replies() {
    let database = Database::start();
    let relay = Relay::to(&database.server.url());
    let prepare = |word: &str| database.prepare(&relay.url(), word);
    drill::troubles(&relay, prepare, verify);
}
