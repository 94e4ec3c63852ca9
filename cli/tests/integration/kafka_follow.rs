//! Kafka under `--follow`, and `weir replay`.

use std::collections::BTreeMap;

use rdkafka::producer::Producer;

use crate::broker::{Broker, PATIENCE, send};
use crate::kafka::{COPY, calls, published, set_up};
use crate::support::{call, eventually, finish};

#[test]
fn a_followed_run_outlives_the_broker_and_finds_new_partitions() {
    let mut broker = Broker::start();
    let sandbox = set_up(&broker, "live", 2, &COPY.replace("events:", "prefetch: 20KiB, events:"));
    let run = sandbox.following();
    broker.produce("live-in", calls(0..300));
    sandbox.await_rows("SELECT count(*) FROM slim", &["300"]);
    broker.produce("live-in", calls(300..600));
    broker.stop();
    eventually("the outage in the status", || sandbox.weir(&["status"]).out.contains("Kafka"));
    broker.restart();
    broker.add_partitions("live-in", 3);
    broker.produce("live-in", calls(600..900));
    sandbox.await_rows("SELECT count(*), count(DISTINCT n) FROM slim", &["900,900"]);
    eventually("every row in the topic", || broker.read("live-out").len() >= 900);
    assert_eq!(run.signal("TERM"), Some(0));
    assert_eq!(published(&broker, "live"), (0..900).collect::<Vec<_>>());

    // A delivery that is stuck in an outage does not hold up the stop.
    let from_file = COPY.replace("type: kafka, connection: kafka, topic: NAME-in", "type: file, path: logs");
    let sandbox = set_up(&broker, "stuck", 1, &from_file);
    sandbox.write("logs/a.jsonl", call(0, "acme", 0));
    let run = sandbox.following();
    eventually("the first row", || broker.read("stuck-out").len() == 1);
    broker.stop();
    sandbox.append("logs/a.jsonl", &call(1, "acme", 1));
    sandbox.await_rows("SELECT count(*) FROM slim", &["2"]);
    let asked = std::time::Instant::now();
    assert_eq!(run.signal("TERM"), Some(0));
    assert!(asked.elapsed().as_secs() < 22, "{:?}", asked.elapsed());
}

#[test]
fn a_topic_that_is_recreated_under_a_followed_run_stops_it() {
    let broker = Broker::shared();
    let sandbox = set_up(&broker, "swap", 1, COPY);
    let mut run = sandbox.following();
    broker.produce("swap-in", calls(0..2));
    sandbox.await_rows("SELECT count(*) FROM slim", &["2"]);
    broker.delete_topic("swap-in");
    broker.create_topic("swap-in", 1);
    broker.produce("swap-in", calls(2..9));
    eventually("the run's end", || run.0.try_wait().unwrap().is_some());
    assert!(sandbox.read("follow.log").contains("topic `swap-in`"), "{}", sandbox.read("follow.log"));
    assert_eq!(sandbox.sql("SELECT count(*) FROM slim"), ["2"]);
}

#[test]
fn a_window_is_keyed_and_a_group_that_is_emptied_gets_a_tombstone() {
    let pipeline = "
name: NAME
sources:
  calls: {type: kafka, connection: kafka, topic: NAME-in, events: model_calls}
steps:
  usage: {type: meter, input: calls}
  daily: {type: window, input: usage, size: 1d, by: account, select: {cost: sum(cost)}}
sinks:
  out: {type: kafka, connection: kafka, input: daily, topic: NAME-out, updates: true}
";
    let broker = Broker::shared();
    let sandbox = set_up(&broker, "keyed", 1, pipeline);
    for report in [call(0, "", 1000), call(0, "acme", 1000), call(28, "acme", 1000)] {
        broker.produce("keyed-in", [report]);
        sandbox.run().exits(0);
    }
    let mut histories = BTreeMap::<String, Vec<_>>::new();
    for message in broker.read_settled("keyed-out") {
        let key: serde_json::Value = serde_json::from_str(message.key.as_ref().unwrap()).unwrap();
        assert_eq!(key["window_start"], "2026-09-01T00:00:00Z");
        let cost = message.value.is_some().then(|| message.json()["cost"].to_string());
        histories.entry(key["account"].to_string()).or_default().push(cost);
    }
    let cost = |text: &str| Some(text.to_owned());
    assert_eq!(histories["null"], [cost("0.00075"), None]);
    assert_eq!(histories["\"acme\""], [cost("0.00075"), cost("0.0015")]);
}

#[test]
fn rejected_messages_are_replayed_by_offset() {
    let broker = Broker::shared();
    let sandbox = set_up(&broker, "again", 2, COPY);
    let local = |n: u64| {
        call(n as usize, "acme", n).replace(&format!("2026-09-{:02}T12:00:00Z", n + 1), "03/04/2026")
    };
    broker.produce(
        "again-in",
        (0..12).map(|n| if n % 3 == 0 { local(n) } else { call(n as usize, "acme", n) }),
    );
    sandbox.run().exits(3);
    broker.expire("again-in", 0, 1);
    sandbox.write("p.yaml", sandbox.read("p.yaml").replace("events:", "time_format: '%d/%m/%Y', events:"));
    sandbox.weir(&["replay", "p.yaml"]).says("1 of the rejects");
    assert_eq!(published(&broker, "again"), (1..12).collect::<Vec<_>>());
    assert_eq!(sandbox.sql("SELECT origin, position FROM rejects"), ["again-in/0,0"]);
}

#[test]
fn a_final_window_waits_for_the_partition_that_is_furthest_behind() {
    let pipeline = "
name: NAME
epoch_size: 2KiB
sources:
  calls: {type: kafka, connection: kafka, topic: NAME-in, events: model_calls}
steps:
  usage: {type: meter, input: calls}
  days: {type: window, input: usage, size: 1d, select: {n: sum(calls)}, emit: final}
sinks:
  days: {type: table, input: days}
  late: {type: table, input: days_late}
";
    let broker = Broker::shared();
    let sandbox = set_up(&broker, "skew", 2, pipeline);
    // Equal shares take the first partition through the days six times as fast as the second.
    let producer = broker.producer();
    for (day, repeat) in (0..10).flat_map(|day| (0..7).map(move |repeat| (day, repeat))) {
        send(&producer, "skew-in", i32::from(repeat > 0), Some(&call(day + 28 * repeat, "acme", 1)));
    }
    producer.flush(PATIENCE).unwrap();
    let mut crashing = sandbox.command(&["run", "p.yaml"]);
    finish(crashing.env("FAILPOINTS", "after-commit=4*off->return"), "").exits(1);
    assert_eq!(
        sandbox.sql("SELECT count(*) BETWEEN 1 AND 8 FROM days"),
        ["true"],
        "windows close on the way"
    );
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql("SELECT n FROM days"), ["7"; 9]);
    assert_eq!(sandbox.sql("SELECT count(*) FROM late"), ["0"]);
}
