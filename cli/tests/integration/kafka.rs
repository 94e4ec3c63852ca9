//! The Kafka source and sink, against a real broker.

use std::ops::Range;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{BaseProducer, Producer};
use rdkafka::{Offset, TopicPartitionList};

use crate::broker::{Broker, PATIENCE, Strict, send};
use crate::support::{Sandbox, call, finish};

/// Rows pass through without the meter, which would hide a message that is read twice.
pub const COPY: &str = "
name: NAME
sources:
  calls: {type: kafka, connection: kafka, topic: NAME-in, events: model_calls}
steps:
  slim: {type: sql, query: 'SELECT account, output_tokens AS n FROM calls'}
sinks:
  slim: {type: table, input: slim}
  out: {type: kafka, connection: kafka, input: slim, topic: NAME-out, key: account}
";

pub fn set_up(broker: &Broker, name: &str, partitions: i32, pipeline: &str) -> Sandbox {
    broker.create_topic(&format!("{name}-in"), partitions);
    broker.create_topic(&format!("{name}-out"), 3);
    let sandbox = Sandbox::with(&pipeline.replace("NAME", name));
    sandbox.write("weir.yaml", broker.settings());
    sandbox
}

pub fn calls(numbers: Range<u64>) -> impl Iterator<Item = String> {
    numbers.map(|n| call(n as usize, "acme", n))
}

pub fn published(broker: &Broker, name: &str) -> Vec<u64> {
    let messages = broker.read_settled(&format!("{name}-out"));
    let mut numbers: Vec<_> = messages.iter().map(|message| message.json()["n"].as_u64().unwrap()).collect();
    numbers.sort_unstable();
    numbers
}

#[track_caller]
fn assert_has(broker: &Broker, sandbox: &Sandbox, name: &str, numbers: impl IntoIterator<Item = u64>) {
    let numbers: Vec<u64> = numbers.into_iter().collect();
    assert_eq!(published(broker, name), numbers);
    assert_eq!(
        sandbox.sql("SELECT n FROM slim ORDER BY n"),
        numbers.iter().map(u64::to_string).collect::<Vec<_>>()
    );
}

fn edit(sandbox: &Sandbox, from: &str, to: &str) {
    assert!(sandbox.read("p.yaml").contains(from));
    sandbox.write("p.yaml", sandbox.read("p.yaml").replace(from, to));
}

fn transactional(broker: &Broker, id: &str) -> BaseProducer<Strict> {
    let producer: BaseProducer<_> =
        broker.client().set("transactional.id", id).create_with_context(Strict).unwrap();
    producer.init_transactions(PATIENCE).unwrap();
    producer
}

#[test]
fn a_crash_at_any_step_loses_and_doubles_no_message() {
    let broker = Broker::shared();
    let sandbox = set_up(&broker, "crash", 3, &format!("epoch_size: 600{COPY}"));
    for (point, round) in ["before-commit", "after-commit", "after-publish"].into_iter().zip(0..) {
        broker.produce("crash-in", calls(round * 14..(round + 1) * 14));
        // Several epochs may go out in one delivery, so there need not be a second.
        let passes = if point == "after-publish" { "" } else { "1*off->" };
        for _ in 0..2 {
            let mut crashing = sandbox.command(&["run", "p.yaml"]);
            finish(crashing.env("FAILPOINTS", format!("{point}={passes}return")), "").exits(1).says(point);
        }
        sandbox.run().exits(0);
        assert_has(&broker, &sandbox, "crash", 0..(round + 1) * 14);
    }

    let monitor: BaseConsumer = broker.client().set("group.id", "weir.crash.calls").create().unwrap();
    let mut list = TopicPartitionList::new();
    list.add_partition_range("crash-in", 0, 2);
    let shown = monitor.committed_offsets(list, PATIENCE).unwrap();
    assert_eq!(
        shown.elements().iter().map(|each| each.offset()).collect::<Vec<_>>(),
        [15, 15, 12].map(Offset::Offset)
    );
}

#[test]
fn only_committed_transactions_are_read_and_a_bad_message_is_rejected_alone() {
    let broker = Broker::shared();
    let sandbox = set_up(&broker, "mixed", 1, COPY);
    let producer = transactional(&broker, "mixed");
    let write = |numbers| {
        producer.begin_transaction().unwrap();
        calls(numbers).for_each(|call| send(&producer, "mixed-in", 0, Some(&call)));
        producer.flush(PATIENCE).unwrap();
    };
    write(0..2);
    send(&producer, "mixed-in", 0, Some("{torn"));
    send(&producer, "mixed-in", 0, None);
    producer.commit_transaction(PATIENCE).unwrap();
    write(100..103);
    producer.abort_transaction(PATIENCE).unwrap();
    write(2..4);
    sandbox.run().exits(3).says("mixed-in/0").says("empty message");
    assert_has(&broker, &sandbox, "mixed", 0..2);
    assert_eq!(sandbox.sql("SELECT origin, position FROM rejects"), ["mixed-in/0,2"]);

    producer.commit_transaction(PATIENCE).unwrap();
    broker.read_settled("mixed-in");
    broker.add_partitions("mixed-in", 2);
    broker.produce("mixed-in", calls(4..8));
    sandbox.run().exits(0);
    sandbox.run().exits(0).says("nothing new");
    assert_has(&broker, &sandbox, "mixed", 0..8);
}

#[test]
fn expired_messages_and_a_recreated_topic_are_named() {
    let broker = Broker::shared();
    let sandbox = set_up(&broker, "lost", 1, COPY);
    broker.produce("lost-in", calls(0..2));
    sandbox.run().exits(0);
    broker.produce("lost-in", calls(2..6));
    broker.expire("lost-in", 0, 4);
    sandbox.run().exits(1).says("offsets 2 to 3 of lost-in/0 expired");
    edit(&sandbox, "events:", "skip_lost: true, events:");
    sandbox.run().says("offsets 2 to 3");
    edit(&sandbox, "skip_lost: true", "skip_lost: false");

    broker.delete_topic("lost-in");
    sandbox.run().exits(1).says("no topic `lost-in`");
    broker.create_topic("lost-in", 1);
    broker.produce("lost-in", calls(6..16));
    sandbox.run().exits(1).says("recreated");
    edit(&sandbox, "skip_lost: false", "skip_lost: true");
    sandbox.run().says("recreated");
    assert_has(&broker, &sandbox, "lost", (0..2).chain(4..16));
}

#[test]
fn fresh_reads_a_topic_again_only_while_it_is_whole() {
    let broker = Broker::shared();
    let sandbox = set_up(&broker, "fresh", 1, COPY.split("  out:").next().unwrap());
    broker.produce("fresh-in", calls(0..3));
    sandbox.run().exits(0);
    sandbox.weir(&["run", "p.yaml", "--fresh"]).exits(0).says("3 records in");
    broker.expire("fresh-in", 0, 1);
    sandbox.weir(&["run", "p.yaml", "--fresh"]).exits(1).says("messages of fresh-in/0");

    edit(&sandbox, "events:", "start: latest, events:");
    sandbox.weir(&["run", "p.yaml", "--data", "late"]).exits(0);
    broker.produce("fresh-in", calls(3..4));
    sandbox.weir(&["run", "p.yaml", "--data", "late"]).exits(0).says("1 record in");
}

#[test]
fn keys_go_where_java_sends_them_and_a_row_that_is_too_large_waits() {
    let broker = Broker::shared();
    let sandbox = set_up(&broker, "keys", 1, COPY);
    broker.delete_topic("keys-out");
    broker.create_topic_with("keys-out", 7, &[("max.message.bytes", "2000")]);
    // The hashes are those of Kafka's own test of `Utils.murmur2`.
    let hashes = [("21", -973932308), ("foobar", -790332482), ("abc", 479470107)];
    broker.produce("keys-in", hashes.iter().zip(0..).map(|((key, _), n)| call(n, key, n as u64)));
    sandbox.run().exits(0);
    for message in broker.read_settled("keys-out") {
        let (_, hash) = hashes.iter().find(|(key, _)| Some(*key) == message.key.as_deref()).unwrap();
        assert_eq!(message.partition, (hash & i32::MAX) % 7);
    }

    let mut random = fastrand::Rng::with_seed(1);
    let long: String = (0..3000).map(|_| random.alphanumeric()).collect();
    broker.produce("keys-in", [call(3, "acme", 3), call(4, &long, 4)]);
    sandbox.run().exits(1).says("too large for the topic `keys-out`").says("max.message.bytes");
    assert_eq!(published(&broker, "keys"), [0, 1, 2]);
    let (admin, options) = broker.admin();
    let defaults = rdkafka::admin::AlterConfig::new(rdkafka::admin::ResourceSpecifier::Topic("keys-out"));
    futures::executor::block_on(admin.alter_configs([&defaults], &options)).unwrap().remove(0).unwrap();
    sandbox.run().exits(0);
    assert_has(&broker, &sandbox, "keys", 0..5);
}

#[test]
fn mistakes_are_found_without_a_broker() {
    let sandbox = Sandbox::with(COPY.replace("NAME", "a").as_str());
    let check = |connection: &str| {
        sandbox.write("weir.yaml", format!("connections: {{kafka: {{type: kafka, {connection}}}}}"));
        sandbox.weir(&["check", "p.yaml"])
    };
    let sign_in = "sasl: plain, username: weir, password: {env: UNSET}";
    check(&format!("brokers: ['localhost:1', 'kafka.invalid:1'], {sign_in}")).exits(2).says("without TLS");
    check(&format!("brokers: 'localhost:1,kafka.invalid:1', {sign_in}")).exits(2).says("without TLS");
    check(&format!("brokers: 'kafka.invalid:1', tls: true, {sign_in}")).exits(0);
    check(&format!("brokers: 'kafka.invalid:1', allow_plaintext_password: true, {sign_in}")).exits(0);
    check("brokers: 'localhost:1', username: weir").exits(2).says("`password`");
    check("brokers: 'ssl://localhost:1'").exits(2).says("host:port");
    check(&format!("brokers: '[::1]:1', {sign_in}")).exits(0);
    edit(&sandbox, "key: account", "key: acount, updates: true");
    check("brokers: 'localhost:1'").exits(2).says("did you mean `account`").says("no keyed rows");
}
