//! The shipped metering pipeline gives from a push log and from Kafka, in tiny epochs and with a crash
//! at every step, what it gives from a file in one. So do the HTTP and Kafka sinks.

use super::Listener;
use super::sink::Receiver;
use crate::broker::Broker;
use crate::conformance::FAIL_POINTS;
use crate::support::{Sandbox, call, finish, repository};

const FILE: &str = "calls: {type: file, path: \"${input}\",";

fn metering(source: &str, sink: &str) -> String {
    let shipped = std::fs::read_to_string(repository().join("pipelines/metering.yaml")).unwrap();
    let (shipped, _tests) = shipped.split_once("\ntests:").unwrap();
    assert!(shipped.contains(FILE));
    let named = shipped.replace("name: metering", "name: p").replace("input: calls", "input: input");
    named.replace(FILE, &format!("input: {{{source},")) + sink
}

/// A bad record, and reports that revise those of earlier rounds.
fn round(number: usize) -> Vec<String> {
    let report = |n: usize| call(n % 11, if n < 11 { "" } else { "acme" }, n as u64);
    (number * 6..number * 6 + 6).map(report).chain([call(99, "acme", 1).replace("2026", "never")]).collect()
}

fn results(sandbox: &Sandbox) -> [Vec<String>; 3] {
    [
        "SELECT call_id, account, event_time, total_tokens, cost FROM usage ORDER BY 1",
        "SELECT * FROM daily ORDER BY window_start, account",
        "SELECT count(*) FROM rejects",
    ]
    .map(|query| sandbox.sql(query))
}

/// `delivered` gives the sink's JSON Lines.
fn conforms(sandbox: &Sandbox, feed: impl Fn(Vec<String>), delivered: impl Fn() -> String) {
    let whole = Sandbox::with(&metering("type: file, path: in.jsonl", ""));
    whole.write("in.jsonl", (0..FAIL_POINTS.len()).flat_map(round).collect::<String>());
    whole.run().exits(3).says("1 epoch in");

    sandbox.write("p.yaml", format!("epoch_size: 400\n{}", sandbox.read("p.yaml")));
    for (number, point) in FAIL_POINTS.into_iter().enumerate() {
        feed(round(number));
        // Several epochs may go out in one delivery, so there need not be a second.
        let passes = if point.ends_with("publish") || point.ends_with("recording") { "" } else { "1*off->" };
        let mut crashing = sandbox.command(&["run", "p.yaml"]);
        finish(crashing.env("FAILPOINTS", format!("{point}={passes}return")), "").exits(1).says(point);
    }
    assert!(matches!(sandbox.run().code, Some(0 | 3)));
    assert_eq!(results(sandbox), results(&whole));
    sandbox.write("out.jsonl", delivered());
    let entries =
        |from: &str| sandbox.sql(&format!("SELECT entry, calls, total_tokens FROM {from} ORDER BY 1, 2"));
    assert_eq!(entries("file('out.jsonl')"), entries("usage_ledger"));
}

#[test]
fn the_http_source_and_sink_conform() {
    let receiver = Receiver::start(&[]);
    let sink = "  out: {type: http, input: usage, connection: billing, max_body: 2KiB}\n";
    let sandbox = receiver.sandbox(&metering("type: http, listen: 0, token: {file: token}", sink));
    let feed = |records: Vec<String>| {
        let weir = Listener::stalled(&sandbox);
        records.chunks(2).for_each(|request| weir.send(request.concat()));
    };
    conforms(&sandbox, feed, || receiver.kept());
}

#[test]
fn the_kafka_source_and_sink_conform() {
    let broker = Broker::shared();
    let sink = "  out: {type: kafka, connection: kafka, input: usage, topic: NAME-out}\n";
    let pipeline = metering("type: kafka, connection: kafka, topic: NAME-in", sink);
    let sandbox = crate::kafka::set_up(&broker, "conform", 3, &pipeline);
    let delivered =
        || broker.read_settled("conform-out").iter().map(|message| format!("{}\n", message.json())).collect();
    conforms(&sandbox, |records| broker.produce("conform-in", records), delivered);
}
