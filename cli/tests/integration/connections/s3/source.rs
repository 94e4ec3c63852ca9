//! Objects as input.

use std::fs;
use std::io::Write;
use std::time::Instant;

use weir_engine::store::Snapshot;
use weir_engine::{Engine, Principal};

use super::{S3Server, keeping, numbers, once, totals};
use crate::connections::{Relay, Trouble, drill};
use crate::plans::round_trip;
use crate::support::{METERING, Sandbox, call, eventually};

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn fetches(relay: &Relay) -> usize {
    relay.requests().iter().filter(|line| line.starts_with("GET /weir/")).count()
}

fn listings(relay: &Relay) -> usize {
    relay.requests().iter().filter(|line| line.contains("list-type=2")).count()
}

fn newest_manifest(sandbox: &Sandbox) -> String {
    let manifests = fs::read_dir(sandbox.path(".weir/pipelines/p/manifests")).unwrap();
    fs::read_to_string(manifests.map(|entry| entry.unwrap().path()).max().unwrap()).unwrap()
}

#[test]
fn objects_are_read_as_the_same_files_are() {
    let server = S3Server::start();
    let formats = ["csv", "json", "parquet", "jsonl.zst"];
    let sink =
        |(index, format)| format!("  s{index}: {{type: file, input: input, path: 'made/all.{format}'}}\n");
    let sandbox = server.sandbox(&(keeping("seed.jsonl") + &String::from_iter((0..).zip(formats).map(sink))));
    sandbox.write("seed.jsonl", numbers(0..50));
    sandbox.run().exits(0);
    // One that takes several blocks, and is split among threads.
    let padded = |number| format!("{{\"n\":{number},\"part\":\"{}\"}}\n", "x".repeat(30_000));
    let mut files = vec![
        ("2026/a b+%20é#?.jsonl".to_owned(), numbers(100..110).into_bytes()),
        ("2026/b.jsonl.gz".into(), gzip(&numbers(110..120))),
        ("2026/copy.jsonl".into(), numbers(110..115).into_bytes()),
        ("2026/large.jsonl".into(), String::from_iter((1000..1330).map(padded)).into_bytes()),
        ("2026/.hidden/c.jsonl".into(), numbers(120..130).into_bytes()),
        ("2026/notes.txt".into(), numbers(130..140).into_bytes()),
        ("2026-other/d.jsonl".into(), numbers(140..150).into_bytes()),
        ("odd[1].jsonl".into(), numbers(150..160).into_bytes()),
        ("odd1.jsonl".into(), numbers(160..170).into_bytes()),
    ];
    files.extend(formats.map(|format| format!("made/all.{format}")).map(|name| {
        let bytes = fs::read(sandbox.path(&name)).unwrap();
        (name, bytes)
    }));
    files.iter().for_each(|(name, bytes)| sandbox.write(&format!("in/{name}"), bytes));
    server.put_all(files.into_iter().map(|(name, bytes)| (format!("in/{name}"), bytes)));

    let made = formats.map(|format| format!("made/all.{format}"));
    let paths =
        ["2026", "2026*/", "**/*.gz", "2026/*.txt", "2026/a b+%20é#?.jsonl", "odd[1].jsonl", "odd[0-9].*"];
    for path in paths.into_iter().chain(made.iter().map(String::as_str)) {
        let local = sandbox.sql(&totals(&format!("file('in/{path}')")));
        assert!(!local[0].starts_with('0'), "{path}");
        assert_eq!(sandbox.sql(&totals(&format!("file('s3://weir/in/{path}')"))), local, "{path}");
    }
    assert_eq!(sandbox.sql(&totals("file('in/2026/b.jsonl.gz', 's3://weir/in/2026/c*')")), [once(110..120)]);

    let settings = sandbox.path("weir.yaml");
    let engine = Engine::new(weir_server::registry(), Some(&settings), None).unwrap();
    let session = engine.session(&Principal::local(), Snapshot::default()).unwrap();
    let query = totals("file('s3://weir/in/2026/*.gz')");
    tokio::runtime::Runtime::new().unwrap().block_on(round_trip(&session, Some(&settings), &query));
}

#[test]
fn a_failed_request_does_not_pass_for_a_damaged_file() {
    let server = S3Server::start();
    let relay = Relay::to(&server.url());
    let sandbox = S3Server::sandbox_at(&relay.url(), "");
    // Its footer is past the first block, so it is Parquet's reader that asks for it.
    let rows = "SELECT value AS n, random() a, random() b, random() c FROM generate_series(0, 159999)";
    sandbox.weir(&["sql", rows, "--output", "large.parquet"]).exits(0);
    server.put("in/large.parquet", fs::read(sandbox.path("large.parquet")).unwrap());
    let query = totals("file('s3://weir/in')");
    relay.plan(&[[Trouble::Pass; 2].as_slice(), &[Trouble::Outage; 4]].concat());
    assert_ne!(sandbox.weir(&["sql", &query]).says("cannot be reached").code, Some(0));
    assert_eq!(sandbox.sql(&query), [once(0..160_000)]);
}

#[test]
fn a_rewritten_or_copied_object_doubles_nothing() {
    let server = S3Server::start();
    let relay = Relay::to(&server.url());
    let sandbox = S3Server::sandbox_at(&relay.url(), &keeping("s3://weir/in"));
    let gives = |range, fetched| {
        let before = fetches(&relay);
        sandbox.run().exits(0);
        assert_eq!((sandbox.sql(&totals("rows")), fetches(&relay) - before), (vec![once(range)], fetched));
    };
    server.put("in/m.jsonl", numbers(10..20));
    gives(10..20, 1);
    gives(10..20, 0);
    server.put("in/a-late.jsonl", numbers(0..10));
    gives(0..20, 1);
    server.put("in/m.jsonl", numbers(10..30));
    gives(0..30, 1);
    server.put("in/copy.jsonl.gz", gzip(&numbers(10..30)));
    server.put("in/shorter.jsonl", numbers(0..5));
    gives(0..30, 2);
    gives(0..30, 0);
    server.put("in/z-longer.jsonl", numbers(10..40));
    gives(0..40, 1);
    gives(0..40, 0);
    // A move. The three copies are looked at again, in case one is all that is left of it.
    server.put("in/moved.jsonl", numbers(0..10));
    server.delete("in/a-late.jsonl");
    gives(0..40, 4);
    // An edit that drops a record: the table is filled again from both streams.
    server.put("in/moved.jsonl", numbers(1..10));
    server.delete("in/shorter.jsonl");
    gives(1..40, 4);
    sandbox.weir(&["run", "p.yaml", "--fresh"]).exits(0);
    gives(1..40, 0);

    server.keys("in").iter().for_each(|key| server.delete(key));
    gives(1..40, 0);
    sandbox.weir(&["run", "p.yaml", "--fresh"]).exits(1).says("s3://weir/in/moved.jsonl");
}

#[test]
fn rejects_name_their_object_and_are_replayed() {
    let server = S3Server::start();
    let pipeline = keeping("s3://weir/in");
    let sandbox = server.sandbox(&pipeline.replace("part: text", "part: text, day: date"));
    server.put("in/a.csv", "n,part,day\n1,x,2026-04-03\n2,x,03/04/2026\n");
    sandbox.run().exits(3);
    assert_eq!(sandbox.sql("SELECT origin, line FROM rejects"), ["s3://weir/in/a.csv,3"]);
    sandbox
        .write("p.yaml", sandbox.read("p.yaml").replace("type: file", "type: file, time_format: '%d/%m/%Y'"));
    sandbox.weir(&["replay", "p.yaml"]).exits(0);
    assert_eq!(sandbox.sql("SELECT n, day FROM rows ORDER BY n"), ["1,2026-04-03", "2,2026-04-03"]);
    assert_eq!(sandbox.sql("SELECT count(*) FROM rejects"), ["0"]);

    let metering = server.sandbox(&METERING.replace("path: logs", "path: s3://weir/calls"));
    server.put("calls/a.jsonl", [call(1, "acme", 5), call(2, "acme", 5), call(3, "acme", 5)].concat());
    metering.run().exits(0);
    server.put("calls/a.jsonl", [call(1, "acme", 9), call(2, "acme", 5), call(3, "acme", 5)].concat());
    metering.run().exits(0).says("s3://weir/calls/a.jsonl was edited");
    assert_eq!(metering.sql("SELECT sum(calls), sum(output_tokens) FROM usage"), ["3,19"]);
}

#[test]
fn many_objects_are_not_listed_each_epoch_and_a_late_one_is_found() {
    const OBJECTS: usize = 2100;
    let server = S3Server::start();
    let object = |number: usize| (format!("in/m{number:05}.jsonl"), numbers(number..number + 1).into_bytes());
    server.put_all((0..OBJECTS).map(object));
    let relay = Relay::to(&server.url());
    let settings = "epoch_size: 8KiB\nepoch_interval: 20ms\n";
    let sandbox = S3Server::sandbox_at(&relay.url(), &(settings.to_owned() + &keeping("s3://weir/in")));
    let epochs = sandbox.run().exits(0).says("7 epochs");
    assert_eq!((listings(&relay), fetches(&relay)), (3, OBJECTS), "{epochs:?}");

    let (started, following) = (Instant::now(), sandbox.following());
    let arrives = |key: &str, number: usize| {
        server.put(key, numbers(number..number + 1));
        sandbox.await_rows(&totals("rows"), &[&once(0..number + 1)]);
    };
    arrives("in/z.jsonl", OBJECTS);
    arrives("in/a.jsonl", OBJECTS + 1);
    relay.set_down(true);
    eventually("the outage", || sandbox.read("follow.log").contains("cannot be reached"));
    let before_recovery = (listings(&relay) - 3, started.elapsed());
    relay.set_down(false);
    arrives("in/m01000-between.jsonl", OBJECTS + 2);
    assert_eq!(following.signal("TERM"), Some(0));
    // The first listing, the tries during the outage, and two requests a second.
    assert!(before_recovery.0 <= 3 + 8 + 2 * before_recovery.1.as_secs() as usize, "{before_recovery:?}");
    assert_eq!(fetches(&relay), OBJECTS + 3);
    assert!(newest_manifest(&sandbox).matches("s3://weir/in/").count() <= 128);
    sandbox.run().exits(0).says("nothing new");
}

#[test]
fn the_source_survives_crashes_and_troubles() {
    let server = S3Server::start();
    server
        .put_all((0..4).map(|part| (format!("in/{part}.jsonl"), numbers(part * 30..part * 30 + 30).into())));
    let (relay, pipeline) =
        (Relay::to(&server.url()), format!("epoch_size: 1KiB\n{}", keeping("s3://weir/in")));
    let verify =
        |sandbox: &Sandbox, word: &str| assert_eq!(sandbox.sql(&totals("rows")), [once(0..120)], "{word}");
    drill::crashes(|_| server.sandbox(&pipeline), verify);
    drill::troubles(&relay, |_| S3Server::sandbox_at(&relay.url(), &pipeline), verify);
}
