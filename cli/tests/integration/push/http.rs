use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::Mutex;

use super::{Listener, STALL, TOKEN, exchange, gzip, post, sandbox, source_files, source_path};
use crate::support::{Sandbox, eventually};

fn pipeline(keys: &str) -> String {
    format!(
        "name: p\nepoch_interval: 50ms\n\
         sources:\n  input: {{type: http, listen: 0, token: {{file: token}}, {keys}}}\n\
         sinks:\n  kept: {{type: table, input: input}}\n"
    )
}

fn numbers(more_keys: &str) -> Sandbox {
    sandbox(&pipeline(&format!("schema: {{n: integer}}, {more_keys}")))
}

fn padded(n: usize, bytes: usize) -> String {
    format!("{{\"n\":{n},\"pad\":\"{}\"}}\n", "x".repeat(bytes))
}

const ALL: &str = "SELECT n FROM kept ORDER BY n";

#[test]
fn every_layout_of_json_gives_its_records_and_a_bad_one_costs_only_itself() {
    let sandbox = numbers("");
    let weir = Listener::start(&sandbox);
    let bodies: [(&[u8], u8); 9] = [
        (b"\xef\xbb\xbf{\"n\":1}\r\n\r\n{\"n\":2}", 2),
        (b"{\n  \"n\": 3,\n  \"inner\": [\n    {\"n\": 99}\n  ]\n}\n", 1),
        (b"[{\"n\":4,\"s\":\"],\\\"\"},\n {\"n\":5}]", 2),
        (b"{\"n\":6}{\"n\":7}", 2),
        (b"{\"n\":8}\n{\"torn\":\"x\n{\"n\":9}\nnonsense\n", 4),
        (b"[{\"n\":10},{\"n\":NaN},{\"n\":\"\xff\"},{\"n\":11}]", 4),
        (b"{\"torn\":\n{\"n\":12}\n{\"n\":13}\n}", 4),
        (b"[]", 0),
        (b"", 0),
    ];
    for (body, records) in bodies {
        weir.post("/", &[TOKEN], body).is(200).says(&format!("\"accepted\":{records},"));
    }
    weir.post("/", &[TOKEN, "Content-Encoding: gzip"], gzip(b"{\"n\":14}")).is(200);
    weir.post("/", &[TOKEN], "[{\"n\":98},\n{\"n\":97}").is(400).says("do not match");
    weir.post("/", &[TOKEN], "{\n  \"inner\":\n    {\"n\":96}\n").is(400);
    weir.post("/", &[TOKEN], gzip(b"{\"n\":95}")).is(400).says("Content-Encoding");
    weir.post("/", &[TOKEN, "Content-Encoding: gzip"], &gzip(b"{\"n\":94}")[..20]).is(400);
    weir.post("/", &[TOKEN, "Content-Encoding: br"], "{\"n\":93}").is(415);
    sandbox.await_rows("SELECT count(*), count(DISTINCT n), max(n) FROM kept", &["14,14,14"]);
    assert_eq!(sandbox.sql("SELECT line FROM rejects ORDER BY line"), ["9", "11", "13", "14", "16", "19"]);
    assert_eq!(weir.run.signal("TERM"), Some(0));
}

#[test]
fn cloud_events_come_structured_batched_or_binary() {
    let sandbox = sandbox(&pipeline("events: usage_events, path: /events"));
    let weir = Listener::start(&sandbox);
    let event = |id: u8| {
        format!(r#"{{"specversion":"1.0","id":"{id}","source":"s","type":"gb","subject":"a","data":{id}}}"#)
    };
    weir.post("/events", &[TOKEN, "Content-Type: application/cloudevents+json; charset=utf-8"], event(1))
        .is(200);
    let batch = format!("[{},{}]", event(2), event(3));
    weir.post("/events", &[TOKEN, "Content-Type: application/cloudevents-batch+json"], batch).is(200);
    let binary = [
        TOKEN,
        "CE-SpecVersion: 1.0",
        "ce-id: 4",
        "ce-source: s",
        "ce-type: \"g\\b\"",
        "ce-subject: caf%C3%A9%2520",
    ];
    weir.post("/events", &binary, "{\"quantity\": 0.100000000000000001}").is(200);
    weir.post("/events", &binary, "1,\"subject\":\"other\"").is(200);
    weir.post("/events", &[TOKEN, "Content-Type: application/cloudevents+protobuf"], "x").is(415);
    sandbox.await_rows("SELECT line FROM rejects", &["5"]);
    assert_eq!(
        sandbox.sql("SELECT event_id, account, meter, quantity FROM kept ORDER BY 1"),
        ["1,a,gb,1", "2,a,gb,2", "3,a,gb,3", "4,café%20,gb,0.100000000000000001"]
    );
}

#[test]
fn nothing_is_kept_without_the_token_or_past_a_limit() {
    let sandbox = numbers("max_body: 2KiB");
    let weir = Listener::start(&sandbox);
    for wrong in
        ["X: y", "Authorization: Bearer open-sesam", "Authorization: Bearer ", "Authorization: open-sesame"]
    {
        weir.post("/", &[wrong], padded(1, 0)).is(401).says("www-authenticate: Bearer");
    }
    weir.post("/elsewhere", &[TOKEN], padded(2, 0)).is(404);
    weir.post("/", &[TOKEN], padded(3, 8 << 20)).is(413).says("max_body");
    let squeezed = gzip(padded(4, 100_000).as_bytes());
    assert!(squeezed.len() < 2048);
    weir.post("/", &[TOKEN, "Content-Encoding: gzip"], squeezed).is(413);
    let head = format!(
        "POST / HTTP/1.1\r\nHost: weir\r\nConnection: close\r\n{TOKEN}\r\nTransfer-Encoding: chunked\r\n\r\n"
    );
    let chunked = format!("{head}1000\r\n{}\r\n0\r\n\r\n", " ".repeat(0x1000));
    exchange(&weir.address, chunked.as_bytes()).unwrap().is(413);
    weir.post("/", &["authorization: bearer open-sesame"], padded(5, 2000)).is(200);
    sandbox.await_rows(ALL, &["5"]);
    assert!(weir.address.starts_with("127.0.0.1:"));
    let log = sandbox.read("follow.log");
    assert!(log.contains(&weir.address) && !log.contains("sesam"), "{log}");
}

#[test]
fn slow_clients_are_cut_off() {
    let sandbox = numbers("timeout: 2s");
    let weir = Listener::start(&sandbox);
    weir.send(padded(1, 0));
    assert_eq!(exchange(&weir.address, b"POST / HTTP/1.1\r\nHos").unwrap().0, "");
    let short =
        format!("POST / HTTP/1.1\r\nHost: weir\r\n{TOKEN}\r\nContent-Length: 99\r\n\r\n{{\"n\":2}}\n");
    exchange(&weir.address, short.as_bytes()).unwrap().is(408);
    weir.send(padded(3, 0));
    sandbox.await_rows(ALL, &["1", "3"]);
}

/// Clients send again, with the same key, whatever a kill left unanswered.
#[test]
fn kills_under_load_lose_and_double_nothing() {
    let sandbox = numbers("");
    let mut random = fastrand::Rng::with_seed(3);
    let acknowledged = [0; 4].map(Mutex::new);
    let send_next = |address: &str, client: usize| {
        let n = *acknowledged[client].lock().unwrap() * 4 + client;
        let answer =
            post(address, "/", &[TOKEN, &format!("Idempotency-Key: {n}")], padded(n, 100).as_bytes());
        let is_stored = answer.is_ok_and(|answer| answer.status() == 200);
        *acknowledged[client].lock().unwrap() += usize::from(is_stored);
        is_stored
    };
    let total = || acknowledged.iter().map(|count| *count.lock().unwrap()).sum::<usize>();
    for _ in 0..6 {
        let (Listener { run, address }, target) = (Listener::start(&sandbox), total() + random.usize(1..400));
        std::thread::scope(|scope| {
            for client in 0..4 {
                let (send_next, address) = (&send_next, &address);
                scope.spawn(move || while send_next(address, client) {});
            }
            eventually("enough requests", || total() >= target);
            drop(run);
        });
    }
    let weir = Listener::start(&sandbox);
    assert!((0..4).all(|client| send_next(&weir.address, client)));
    drop(weir);
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql("SELECT count(*), count(DISTINCT n) FROM kept"), [format!("{0},{0}", total())]);
    assert!(source_files(&sandbox, "log").is_empty());
    assert!(!source_path(&sandbox, "address").exists());
}

#[test]
fn an_idempotency_key_outlives_its_commit_and_a_restart() {
    let sandbox = numbers("");
    let keyed = [TOKEN, "Idempotency-Key: one"];
    let weir = Listener::start(&sandbox);
    weir.post("/", &keyed, padded(1, 0)).is(200).says("\"repeated\":false");
    sandbox.await_rows(ALL, &["1"]);
    eventually("an empty log", || source_files(&sandbox, "log").is_empty());
    drop(weir);
    let weir = Listener::start(&sandbox);
    weir.post("/", &keyed, padded(1, 0)).is(200).says("\"repeated\":true");
    weir.post("/", &keyed, padded(2, 0)).is(200).says("\"repeated\":false");
    weir.send(padded(2, 0));
    sandbox.await_rows(ALL, &["1", "2", "2"]);
}

#[test]
fn complaint_6_a_full_log_answers_429_until_it_is_drained() {
    let sandbox = numbers("log_size: 10KiB");
    let weir = Listener::stalled(&sandbox);
    (1..=3).for_each(|n| weir.send(padded(n, 3000)));
    weir.post("/", &[TOKEN], padded(4, 3000)).is(429).says("retry-after: 1");
    let held: u64 = source_files(&sandbox, "log").iter().map(|file| file.metadata().unwrap().len()).sum();
    assert!(held <= 10 << 10);
    drop(weir);
    let weir = Listener::start(&sandbox);
    eventually("room", || weir.post("/", &[TOKEN], padded(5, 3000)).status() == 200);
    sandbox.await_rows(ALL, &["1", "2", "3", "5"]);
}

#[test]
fn complaint_4_a_write_that_fails_is_not_acknowledged_and_the_log_goes_on() {
    let sandbox = numbers("");
    let mut limited = Command::new("sh");
    limited.current_dir(sandbox.path("")).args(["-c", "trap '' XFSZ; ulimit -f 128; exec \"$@\"", "sh"]);
    limited.arg(sandbox.command(&[]).get_program()).args(["run", "p.yaml", "--follow"]).envs([STALL]);
    let weir = Listener::of(&sandbox, limited);
    weir.send(padded(1, 0));
    weir.post("/", &[TOKEN], padded(2, 0) + &padded(3, 200_000)).is(503).says("retry-after");
    weir.send(padded(4, 0));
    drop(weir);
    assert!(sandbox.read("follow.log").contains("push log"));
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql(ALL), ["1", "4"]);
}

#[test]
fn complaint_3_a_damaged_log_is_named_and_the_rest_of_it_is_delivered() {
    let sandbox = numbers("");
    let weir = Listener::stalled(&sandbox);
    (1..=4).for_each(|n| weir.send(padded(n, 1000)));
    drop(weir);
    let segment = source_files(&sandbox, "log").remove(0);
    let mut bytes = fs::read(&segment).unwrap();
    bytes[1500] ^= 1;
    fs::write(&segment, &bytes[..bytes.len() - 10]).unwrap();
    sandbox.run().exits(3).says(segment.file_name().unwrap().to_str().unwrap()).says("damaged");
    assert_eq!(sandbox.sql(ALL), ["1", "3"]);
    assert_eq!(sandbox.sql("SELECT line FROM rejects ORDER BY 1"), ["2", "4"]);
    Listener::start(&sandbox).send(padded(5, 0));
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql(ALL), ["1", "3", "5"]);
}

#[test]
fn rejects_wait_privately_for_a_replay_until_they_expire() {
    let keys = "events: model_calls";
    let sandbox = sandbox(&pipeline(keys));
    let call = |time: &str| crate::support::call(0, "acme", 1).replace("2026-09-01T12:00:00Z", time);
    let weir = Listener::start(&sandbox);
    weir.send(call("2026-09-01T12:00:00Z") + &call("02|09|2026 12:00") + "{\"torn\n");
    sandbox.await_rows("SELECT line FROM rejects ORDER BY line", &["2", "3"]);
    eventually("an empty log", || source_files(&sandbox, "log").is_empty());
    drop(weir);
    for file in source_files(&sandbox, "quarantine") {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0);
        assert!(!String::from_utf8_lossy(&fs::read(file).unwrap()).contains("2026-09-01"));
    }

    let mended = format!("{keys}, time_format: '%d|%m|%Y %H:%M'");
    sandbox.write("p.yaml", pipeline(&mended));
    for _ in 0..2 {
        sandbox.weir(&["replay", "p.yaml"]).exits(3);
        assert_eq!(
            sandbox.sql("SELECT line, date_part('day', event_time) FROM kept ORDER BY 1"),
            ["1,1", "2,2"]
        );
        assert_eq!(sandbox.sql("SELECT line FROM rejects"), ["3"]);
    }
    sandbox.write("p.yaml", pipeline(&format!("{mended}, quarantine: 1ms")));
    sandbox.weir(&["replay", "p.yaml"]).says("cannot be read again");
    assert!(source_files(&sandbox, "quarantine").is_empty());
}

#[test]
fn starting_afresh_keeps_unread_requests_and_refuses_to_drop_read_ones() {
    let sandbox = numbers("");
    Listener::stalled(&sandbox).send(padded(1, 0));
    sandbox.weir(&["run", "p.yaml", "--fresh"]).exits(0);
    sandbox.weir(&["run", "p.yaml", "--fresh"]).exits(1).says("pushed to `input`");
    assert_eq!(sandbox.sql(ALL), ["1"]);
}

#[test]
fn checks_and_tests_need_no_token_and_no_port() {
    let tests = "tests:\n  - {name: t, given: {input: [{n: 1}]}, expect: {kept: [{n: 1}]}}\n";
    let sandbox = Sandbox::with(&(pipeline("schema: {n: integer}") + tests));
    sandbox.weir(&["test", "p.yaml"]).exits(0);
    sandbox.weir(&["run", "p.yaml", "--follow"]).exits(1).says("token");
    sandbox.write("p.yaml", pipeline("schema: {n: integer}, max_body: 1GiB"));
    sandbox.weir(&["check", "p.yaml"]).exits(2).says("64MiB");
    sandbox.write("p.yaml", pipeline("schema: {n: integer}").replace("token: {file: token},", ""));
    sandbox.weir(&["check", "p.yaml"]).exits(2).says("token");
}

#[test]
fn complaint_5_a_row_that_does_not_fit_the_schema_is_kept_as_a_reject() {
    let sandbox = numbers("");
    let weir = Listener::start(&sandbox);
    weir.send("{\"n\":1}\n{\"n\":\"two\"}\n{\"n\":3}\n");
    sandbox.await_rows(ALL, &["1", "3"]);
    assert_eq!(sandbox.sql("SELECT line, cause FROM rejects"), ["2,`n` is not a whole number"]);
}

#[test]
fn a_log_that_was_cut_short_is_named() {
    let sandbox = numbers("");
    let weir = Listener::stalled(&sandbox);
    (1..=3).for_each(|n| weir.send(padded(n, 10)));
    drop(weir);
    let segment = fs::File::options().write(true).open(&source_files(&sandbox, "log")[0]).unwrap();
    segment.set_len(segment.metadata().unwrap().len() - 5).unwrap();
    sandbox.run().exits(3).says("records 3 to 3 are lost");
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql(ALL), ["1", "2"]);
}
