//! The data folder, in a bucket. Each sandbox is a machine of its own.

use std::fs;
use std::process::Command;

use super::{S3Server, keeping, numbers, once, totals};
use crate::conformance::FAIL_POINTS;
use crate::connections::{Relay, Service, Trouble};
use crate::support::{Following, METERING, Outcome, Sandbox, call, eventually, finish};

struct Machine {
    sandbox: Sandbox,
    data: String,
}

impl Machine {
    fn new(url: &str, folder: &str, pipeline: &str) -> Self {
        Self { sandbox: S3Server::sandbox_at(url, pipeline), data: format!("s3://weir/{folder}") }
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.sandbox.command(arguments);
        command.env("WEIR_DATA", &self.data);
        command
    }

    fn weir(&self, arguments: &[&str]) -> Outcome {
        finish(&mut self.command(arguments), "")
    }

    fn run(&self) -> Outcome {
        self.weir(&["run", "p.yaml"])
    }

    #[track_caller]
    fn sql(&self, query: &str) -> Vec<String> {
        self.weir(&["sql", query, "--format", "csv"]).exits(0).rows()
    }

    fn start(&self, arguments: &[&str], lease: &str) -> Following {
        let log = fs::File::create(self.sandbox.path("log")).unwrap();
        Following(self.command(arguments).env("WEIR_LEASE", lease).stderr(log).spawn().unwrap())
    }

    #[track_caller]
    fn await_rows(&self, count: usize) {
        let query = ["sql", &totals("rows"), "--format", "csv"];
        eventually(&format!("{count} rows"), || self.weir(&query).rows() == [once(0..count)]);
    }
}

/// Its sink appends, so a delivery that was forgotten or cut anew would show.
fn exporting(word: &str) -> String {
    let sink = format!("  parts: {{type: file, input: input, path: s3://weir/{word}-out, format: jsonl}}\n");
    format!("epoch_size: 1KiB\n{}{sink}", keeping("s3://weir/in"))
}

#[track_caller]
fn verify(server: &S3Server, word: &str, count: usize) {
    assert_eq!(Machine::new(&server.url(), word, "").sql(&totals("rows")), [once(0..count)], "{word}");
    let parts = server.keys(&format!("{word}-out")).into_iter().flat_map(|key| server.get(&key));
    let (found, expected) = (String::from_utf8(parts.collect()).unwrap(), numbers(0..count));
    let is_each_once = found.len() == expected.len() && expected.lines().all(|line| found.contains(line));
    assert!(is_each_once, "{word}: {} rows were delivered", found.lines().count());
}

fn signal(run: &Following, name: &str) {
    Command::new("kill").args([format!("-{name}"), run.0.id().to_string()]).status().unwrap();
}

#[test]
fn a_run_on_an_empty_disk_continues_after_a_crash_at_any_step() {
    let server = S3Server::start();
    server.put("in/a.jsonl", numbers(0..120));
    std::thread::scope(|scope| {
        for point in FAIL_POINTS {
            let url = server.url();
            scope.spawn(move || {
                let machine = || Machine::new(&url, point, &exporting(point));
                let crash = |passes: &str| {
                    let machine = machine();
                    let mut command = machine.command(&["run", "p.yaml"]);
                    command.env("WEIR_LEASE", "1s").env("FAILPOINTS", format!("{point}={passes}return"));
                    finish(&mut command, "")
                };
                crash("").exits(1).says(point);
                crash("1*off->");
                machine().run().exits(0);
            });
        }
    });
    FAIL_POINTS.iter().for_each(|point| verify(&server, point, 120));
}

#[test]
fn the_data_folder_survives_troubles() {
    let server = S3Server::start();
    server.put("in/a.jsonl", numbers(0..60));
    let relay = Relay::to(&server.url());
    // A cut reply to a write is one that has counted, and is then refused when it is repeated.
    for (trouble, every) in [(Trouble::Outage, 4), (Trouble::TooMany, 20), (Trouble::Cut, 3)] {
        let word = format!("{trouble:?}");
        relay.plan(&Vec::from_iter(
            (0..150).map(|turn| if turn % every == 1 { trouble } else { Trouble::Pass }),
        ));
        Machine::new(&relay.url(), &word, &exporting(&word)).run().exits(0);
        relay.plan(&[]);
        verify(&server, &word, 60);
    }

    let machine = Machine::new(&relay.url(), "down", &exporting("down"));
    relay.plan(&[[Trouble::Pass; 16].as_slice(), &[Trouble::Outage; 500]].concat());
    machine.run().exits(1).says("cannot be reached");
    relay.plan(&[]);
    machine.run().exits(0);
    verify(&server, "down", 60);

    // While followed, a commit that may or may not have counted is settled when the server is back.
    let writer = Machine::new(&relay.url(), "followed", &keeping("in.jsonl"));
    let reader = Machine::new(&server.url(), "followed", "");
    writer.sandbox.write("in.jsonl", numbers(0..1));
    let following = writer.start(&["run", "p.yaml", "--follow"], "1h");
    reader.await_rows(1);
    eventually("the end of the first commit", || {
        let requests = relay.requests();
        requests.iter().any(|line| line.contains("followed") && line.contains("sources"))
            && requests.last().is_some_and(|line| line.contains("names.lease"))
    });
    relay.plan(&[Trouble::Pass, Trouble::Cut, Trouble::Outage, Trouble::Outage, Trouble::Outage]);
    writer.sandbox.append("in.jsonl", &numbers(1..2));
    eventually("the failed commit", || writer.sandbox.read("log").contains("02.json"));
    writer.sandbox.append("in.jsonl", &numbers(2..3));
    reader.await_rows(3);
    assert_eq!(following.signal("TERM"), Some(0));
}

#[test]
fn a_server_that_ignores_conditions_is_refused() {
    let server = Service::script("s3_stand_ins.py", &["careless"]);
    let machine = Machine::new(&server.url(), "data", &keeping("in.jsonl"));
    machine.sandbox.write("in.jsonl", numbers(0..1));
    machine.run().exits(1).says("its server ignores conditional writes");
}

#[test]
fn two_machines_never_both_commit() {
    let server = S3Server::start();
    // The first still trusts its lease when it wakes, so only the commit itself can stop it.
    for (word, epochs) in [("next", 2), ("cleaned-up", 20)] {
        let machine =
            || Machine::new(&server.url(), word, &format!("epoch_size: 1\n{}", keeping("in.jsonl")));
        let (first, second) = (machine(), machine());
        first.sandbox.write("in.jsonl", numbers(0..1));
        let mut paused = first.start(&["run", "p.yaml", "--follow"], "1h");
        second.await_rows(1);
        signal(&paused, "STOP");
        server.delete(&format!("{word}/pipelines/p/lease"));
        second.sandbox.write("in.jsonl", numbers(0..epochs));
        second.run().exits(0);
        let second_manifest = format!("{word}/pipelines/p/manifests/{:020}.json", 2);
        assert_eq!(server.keys(word).contains(&second_manifest), word == "next");
        first.sandbox.append("in.jsonl", &numbers(500..501));
        signal(&paused, "CONT");
        assert_eq!(paused.0.wait().unwrap().code(), Some(1));
        assert!(first.sandbox.read("log").contains("another run has taken over"));
        assert_eq!(second.sql(&totals("rows")), [once(0..epochs)]);
    }

    server.put("in/a.jsonl", numbers(0..3));
    let machine = || Machine::new(&server.url(), "held", &exporting("held"));
    let (first, second) = (machine(), machine());
    let following = first.start(&["run", "p.yaml", "--follow"], "12s");
    second.await_rows(3);
    second.run().exits(1).says("the pipeline `p` is already running");
    second.weir(&["status"]).exits(0).says("p: running");
    assert_eq!(following.signal("TERM"), Some(0));
    second.weir(&["status"]).exits(0).says("p: stopped");
    second.sandbox.write("q.yaml", keeping("s3://weir/in").replace("name: p", "name: q"));
    second.weir(&["run", "q.yaml"]).exits(1).says("the table `rows` belongs to the pipeline `p`");
}

#[test]
fn a_position_of_many_objects_and_a_sinks_notes_move_with_the_pipeline() {
    let server = S3Server::start();
    let object =
        |number: usize| (format!("in/{number:03}.jsonl"), numbers(number * 3..number * 3 + 3).into_bytes());
    let machine = || Machine::new(&server.url(), "data", &exporting("data").replace("1KiB", "1MiB"));
    for objects in [0..300, 300..440, 440..441] {
        server.put_all(objects.map(object));
        machine().run().exits(0);
    }
    // Its original's trail stayed on the first machine.
    server.put("in/shorter.jsonl", numbers(0..2));
    machine().run().exits(0).says("repeats another");
    verify(&server, "data", 441 * 3);
    assert_eq!(server.keys("data/pipelines/p/sources").len(), 2, "a base and a layer");

    // The receiver is S3 itself, which refuses the request. Its cuts were noted before it was sent.
    let posting = Machine::new(
        &server.url(),
        "posting",
        &(keeping("in.jsonl") + "  hook: {type: http, input: input, connection: hook}\n"),
    );
    posting
        .sandbox
        .append("weir.yaml", &format!("  hook: {{type: http, url: '{}/weir/hook'}}\n", server.url()));
    posting.sandbox.write("in.jsonl", numbers(0..1));
    posting.run().exits(1).says("the sink `hook` failed");
    let published = server.keys("posting/pipelines/p/published");
    assert!(published.len() == 2 && published[1].ends_with(".notes"), "{published:?}");
}

#[test]
fn clean_up_waits_for_readers_and_a_lost_file_is_named() {
    let server = S3Server::start();
    let machine = Machine::new(&server.url(), "data", &keeping("in.jsonl"));
    let (record, files) = ("data/pipelines/p/unneeded.json", || server.keys("data/pipelines/p/files"));
    let run = |arguments: &[&str], count| {
        machine.sandbox.write("in.jsonl", numbers(0..count));
        machine.weir(arguments).exits(0);
    };
    run(&["run", "p.yaml"], 1);
    let old = files().remove(0);
    run(&["run", "p.yaml", "--fresh"], 2);
    run(&["run", "p.yaml"], 3);
    assert!(files().contains(&old) && files().len() == 3);
    let waiting = String::from_utf8(server.get(record)).unwrap();
    server.put(record, waiting.replace(":\"20", ":\"19"));
    run(&["run", "p.yaml"], 4);
    assert!(!files().contains(&old) && files().len() == 3);

    let (reader, lost) = (Machine::new(&server.url(), "data", ""), files().remove(0));
    assert_eq!(reader.sql(&totals("rows")), [once(0..4)]);
    let mut bytes = server.get(&lost);
    bytes[10] ^= 1;
    server.put(&lost, bytes);
    reader.weir(&["sql", &totals("rows")]).exits(1).says(&format!("s3://weir/{lost} is damaged"));
    server.delete(&lost);
    reader.weir(&["sql", &totals("rows")]).exits(1).says(&format!("s3://weir/{lost} is gone"));
    machine.run().exits(1).says(&format!("s3://weir/{lost} is damaged"));

    machine.sandbox.write("p.yaml", "name: pushed\nsources: {calls: {type: flight, events: model_calls}}\nsinks: {calls: {type: table, input: calls}}\n");
    machine.run().exits(2).says("`calls` is a push source");
}

#[test]
fn billing_and_serving_work_from_any_machine() {
    let server = S3Server::start();
    let machine = || {
        let machine =
            Machine::new(&server.url(), "data", &METERING.replace("path: logs", "path: s3://weir/logs"));
        machine.sandbox.append(
            "weir.yaml",
            "plans: {pro: {currency: USD, fee: 20}}\nsubscriptions: [{account: acme, plan: pro, start: 2026-09-01}]\n",
        );
        machine
    };
    let close = ["bill", "close", "2026-09"];
    machine().weir(&close).exits(1).says("no pipeline has run in s3://weir/data");
    server.put("logs/a.jsonl", call(1, "acme", 5) + &call(2, "acme", 5));
    machine().run().exits(0);
    // Another machine's meter merges this with the first report.
    server.put("logs/b.jsonl", call(1, "acme", 900));
    let runner = machine();
    runner.run().exits(0);
    assert_eq!(machine().sql("SELECT sum(calls), sum(output_tokens) FROM usage"), ["2,905"]);
    server.put("logs/c.jsonl", call(3, "acme", 5));
    assert_ne!(machine().weir(&close).says("calls").code, Some(0), "an unread call blocks the invoice");
    runner.run().exits(0);
    machine().weir(&close).exits(0);
    machine().weir(&close).exits(0);
    assert_eq!(machine().sql("SELECT account, total FROM invoices"), ["acme,20"]);
    machine().weir(&["run", "p.yaml", "--fresh"]).exits(1).says("delete s3://weir/data/pipelines/metering");

    let token = machine().weir(&["token", "create", "app", "--allow", "usage"]).exits(0).out;
    for served in ["1", "2"] {
        let host = machine();
        let serving = host.start(&["serve", "--flight", "0", "--http", "0"], "30s");
        let address = |scheme: &str| {
            eventually("the server", || host.sandbox.read("log").contains("http://"));
            host.sandbox.read("log").split_once(scheme).unwrap().1.lines().next().unwrap().to_owned()
        };
        let flight = format!("grpc://{}", address("grpc://"));
        let query = [
            "sql",
            "SELECT sum(calls) FROM usage",
            "--server",
            &flight,
            "--token",
            token.trim(),
            "--format",
            "csv",
        ];
        assert_eq!(host.weir(&query).exits(0).rows(), ["3"]);
        if served == "2" {
            machine().weir(&["token", "revoke", "app"]).exits(0);
            host.weir(&query).says("revoked");
        }
        assert_eq!(serving.signal("TERM"), Some(0));
        assert_eq!(machine().sql("SELECT count(*) FROM audit WHERE rows = 1"), [served]);
    }
}
