//! A real Apache Kafka broker on loopback. `scripts/kafka/broker` installs it when it is missing.

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, Once, PoisonError, Weak};
use std::time::{Duration, Instant};

use futures::executor::block_on;
use rdkafka::admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Message as _, Offset, TopicPartitionList};

use crate::support::{eventually, repository};

pub const PATIENCE: Duration = Duration::from_secs(180);

/// Killed when dropped.
pub struct Broker {
    pub port: u16,
    controller: u16,
    format_arguments: Vec<String>,
    process: Option<Child>,
    folder: tempfile::TempDir,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Message {
    pub partition: i32,
    pub key: Option<String>,
    pub value: Option<String>,
}

impl Message {
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(self.value.as_ref().unwrap()).unwrap()
    }
}

/// Below the range that the system hands out by itself, so it is still free after a restart.
pub fn spare_port() -> u16 {
    let mut ports = std::iter::repeat_with(|| fastrand::u16(10_000..32_000));
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

fn script() -> Command {
    Command::new(repository().join("scripts/kafka/broker"))
}

/// Fails the test when a message is not delivered.
pub struct Strict;

impl ClientContext for Strict {}

impl ProducerContext for Strict {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        assert!(result.is_ok() || std::thread::panicking(), "{result:?}");
    }
}

impl Broker {
    pub fn start() -> Self {
        Self::start_with("", &[], &[])
    }

    /// One broker for all tests that run at once and never stop it. Each uses topics of its own.
    pub fn shared() -> Arc<Self> {
        static SHARED: Mutex<Weak<Broker>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        let broker = shared.upgrade().unwrap_or_else(|| Arc::new(Self::start()));
        *shared = Arc::downgrade(&broker);
        broker
    }

    /// With more `listeners`, beside the plain one that this type's own methods use.
    pub fn start_with(properties: &str, listeners: &[String], format_arguments: &[&str]) -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| assert!(script().arg("install").status().unwrap().success()));
        let (port, controller, folder) = (spare_port(), spare_port(), tempfile::tempdir().unwrap());
        let own = [format!("PLAINTEXT://127.0.0.1:{port}"), format!("CONTROLLER://127.0.0.1:{controller}")];
        let listeners = [&own[..], listeners].concat().join(",");
        // A killed broker is let in again only when its earlier session has timed out.
        let quick = "broker.session.timeout.ms=6000\nbroker.heartbeat.interval.ms=500";
        fs::write(
            folder.path().join("extra.properties"),
            format!("listeners={listeners}\n{quick}\n{properties}\n"),
        )
        .unwrap();
        let format_arguments = format_arguments.iter().map(|&argument| argument.to_owned()).collect();
        let mut broker = Self { port, controller, format_arguments, process: None, folder };
        broker.restart();
        broker
    }

    /// As `kill -9`.
    pub fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            drop(process.kill());
            drop(process.wait());
        }
    }

    /// Kills it if it runs, starts it on the same data and ports, and waits until it listens.
    pub fn restart(&mut self) {
        self.stop();
        let path = self.folder.path().join("broker.log");
        let log = File::create(&path).unwrap();
        let mut command = script();
        command
            .arg("run")
            .arg(self.folder.path())
            .args([self.port, self.controller].map(|port| port.to_string()));
        command
            .args(&self.format_arguments)
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        let process = self.process.insert(command.spawn().unwrap());
        eventually("Kafka listens", || {
            assert!(process.try_wait().unwrap().is_none(), "{}", fs::read_to_string(&path).unwrap());
            TcpStream::connect(("127.0.0.1", self.port)).is_ok()
        });
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// A `weir.yaml` in which the connection `kafka` is this broker.
    pub fn settings(&self) -> String {
        format!("connections:\n  kafka: {{type: kafka, brokers: '{}'}}\n", self.address())
    }

    pub fn client(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config
            .set("bootstrap.servers", self.address())
            .set("reconnect.backoff.max.ms", "500")
            .set("log_level", "0");
        config
    }

    pub fn admin(&self) -> (AdminClient<DefaultClientContext>, AdminOptions) {
        let options = AdminOptions::new().request_timeout(Some(PATIENCE)).operation_timeout(Some(PATIENCE));
        (self.client().create().unwrap(), options)
    }

    pub fn create_topic(&self, topic: &str, partitions: i32) {
        self.create_topic_with(topic, partitions, &[]);
    }

    pub fn create_topic_with(&self, topic: &str, partitions: i32, settings: &[(&str, &str)]) {
        let (admin, options) = self.admin();
        let mut new = NewTopic::new(topic, partitions, TopicReplication::Fixed(1));
        new.config.extend(settings);
        block_on(admin.create_topics([&new], &options)).unwrap().remove(0).unwrap();
        self.await_partitions(topic, partitions);
    }

    pub fn delete_topic(&self, topic: &str) {
        let (admin, options) = self.admin();
        block_on(admin.delete_topics(&[topic], &options)).unwrap().remove(0).unwrap();
        let client: BaseConsumer = self.client().create().unwrap();
        eventually("the topic is gone", || partitions(&client, topic) == 0);
    }

    /// Grows the topic to `total` partitions.
    pub fn add_partitions(&self, topic: &str, total: i32) {
        let (admin, options) = self.admin();
        let new = NewPartitions::new(topic, total as usize);
        block_on(admin.create_partitions([&new], &options)).unwrap().remove(0).unwrap();
        self.await_partitions(topic, total);
    }

    /// As retention does, drops the messages before `offset`.
    pub fn expire(&self, topic: &str, partition: i32, offset: i64) {
        let (admin, options) = self.admin();
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(topic, partition, Offset::Offset(offset)).unwrap();
        block_on(admin.delete_records(&list, &options)).unwrap().elements()[0].error().unwrap();
    }

    fn await_partitions(&self, topic: &str, count: i32) {
        eventually("the partitions have a leader", || {
            let client: BaseConsumer = self.client().create().unwrap();
            partitions(&client, topic) == count
                && (0..count).all(|number| client.fetch_watermarks(topic, number, PATIENCE).is_ok())
        });
    }

    /// An idempotent producer, which waits out a restart.
    pub fn producer(&self) -> BaseProducer<Strict> {
        self.client().set("enable.idempotence", "true").create_with_context(Strict).unwrap()
    }

    /// Deals the values to the partitions in turn, and returns once Kafka has them all.
    pub fn produce(&self, topic: &str, values: impl IntoIterator<Item = impl AsRef<str>>) {
        let count = partitions(&self.client().create().unwrap(), topic);
        let producer = self.producer();
        for (value, partition) in values.into_iter().zip((0..count).cycle()) {
            send(&producer, topic, partition, Some(value.as_ref()));
        }
        producer.flush(PATIENCE).unwrap();
    }

    /// Everything that `read_committed` shows now, each partition in order.
    pub fn read(&self, topic: &str) -> Vec<Message> {
        let mut config = self.client();
        config
            .set("group.id", "test")
            .set("enable.auto.commit", "false")
            .set("auto.offset.reset", "earliest");
        config.set("isolation.level", "read_committed").set("enable.partition.eof", "true");
        let consumer: BaseConsumer = config.set("fetch.wait.max.ms", "10").create().unwrap();
        let mut unfinished: Vec<i32> = (0..partitions(&consumer, topic)).collect();
        assert!(!unfinished.is_empty(), "no topic {topic}");
        let mut list = TopicPartitionList::new();
        unfinished
            .iter()
            .for_each(|number| list.add_partition_offset(topic, *number, Offset::Beginning).unwrap());
        consumer.assign(&list).unwrap();
        let (mut messages, deadline) = (Vec::new(), Instant::now() + PATIENCE);
        while !unfinished.is_empty() {
            assert!(Instant::now() < deadline, "timed out reading {topic}");
            match consumer.poll(Duration::from_millis(100)) {
                Some(Ok(message)) => {
                    let text = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).unwrap();
                    let (key, value) = (message.key().map(text), message.payload().map(text));
                    messages.push(Message { partition: message.partition(), key, value });
                }
                Some(Err(KafkaError::PartitionEOF(number))) => unfinished.retain(|other| *other != number),
                _ => {}
            }
        }
        messages
    }

    /// As [`Self::read`], once no transaction is open. A commit shows a moment after it is acknowledged.
    pub fn read_settled(&self, topic: &str) -> Vec<Message> {
        let ends = |isolation| {
            let client: BaseConsumer = self.client().set("isolation.level", isolation).create().unwrap();
            let end = |number| client.fetch_watermarks(topic, number, PATIENCE).ok().map(|(_, end)| end);
            (0..partitions(&client, topic)).map(end).collect::<Option<Vec<_>>>()
        };
        eventually("no transaction is open", || {
            ends("read_uncommitted").is_some_and(|written| Some(written) == ends("read_committed"))
        });
        self.read(topic)
    }
}

pub fn send(producer: &BaseProducer<Strict>, topic: &str, partition: i32, value: Option<&str>) {
    let mut record = BaseRecord::<(), str>::to(topic).partition(partition);
    record.payload = value;
    while producer.in_flight_count() > 50_000 {
        producer.poll(Duration::from_millis(10));
    }
    producer.send(record).map_err(|(error, _)| error).unwrap();
}

fn partitions(client: &BaseConsumer, topic: &str) -> i32 {
    let mut count = None;
    eventually("Kafka answers", || {
        let metadata = client.fetch_metadata(Some(topic), PATIENCE);
        count = metadata.ok().map(|metadata| metadata.topics()[0].partitions().len() as i32);
        count.is_some()
    });
    count.unwrap()
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.stop();
    }
}
