//! Questions to a cluster: which topics it has, and where their partitions start and end.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use backon::{BlockingRetryable, ConstantBuilder};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};
use weir_engine::{Result, lock};

use super::connection::KafkaConnection;
use super::fault::Fault;
use super::native::{self, Description};

/// How long an answer may take before the cluster counts as down.
pub const PATIENCE: Duration = Duration::from_secs(15);

/// A topic as it is now.
#[derive(Debug, Clone)]
pub struct Survey {
    pub name: String,
    pub id: String,
    /// For each partition: its first offset, and the end of what is committed.
    pub partitions: Vec<(i64, i64)>,
}

/// Keeps the latest reason that a connection failed, since a request only says that it timed out.
#[derive(Default)]
struct Complaints(Mutex<Option<(Code, String)>>);

impl ClientContext for Complaints {
    fn error(&self, error: KafkaError, reason: &str) {
        if let Some(code) = error.rdkafka_error_code().filter(|code| *code != Code::AllBrokersDown) {
            *lock(&self.0) = Some((code, reason.to_owned()));
        }
    }
}

impl ConsumerContext for Complaints {}

/// It never fetches messages, so no question waits behind a long poll.
pub struct Cluster {
    client: BaseConsumer<Complaints>,
    settings: ClientConfig,
    brokers: String,
    has_answered: AtomicBool,
    is_abandoned: AtomicBool,
}

impl Cluster {
    /// `group` is where [`Self::show_progress`] writes.
    pub fn connect(connection: &KafkaConnection, group: Option<&str>) -> Result<Self> {
        let settings = connection.settings()?;
        let mut config = settings.clone();
        if let Some(group) = group {
            // No group is ever joined. The timeout only bounds how long a commit waits for a coordinator.
            config
                .set("group.id", group)
                .set("session.timeout.ms", "3000")
                .set("enable.auto.commit", "false");
        }
        config.set("socket.timeout.ms", PATIENCE.as_millis().to_string());
        Ok(Self {
            client: config
                .create_with_context(Complaints::default())
                .map_err(Fault::during("connecting to Kafka"))?,
            settings,
            brokers: connection.brokers(),
            has_answered: AtomicBool::new(false),
            is_abandoned: AtomicBool::new(false),
        })
    }

    /// For other clients of the same cluster.
    pub fn settings(&self) -> ClientConfig {
        self.settings.clone()
    }

    /// Ends any wait for a description, now and later.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }

    /// `None` if there is no such topic.
    pub fn describe(&self, topic: &str, patience: Duration) -> Result<Option<Description>, Fault> {
        let goes_on = || !self.is_turned_away() && !self.is_abandoned.load(Relaxed);
        let found = match native::describe(&self.client, topic, patience, goes_on) {
            Ok(description) => Some(description),
            Err(Code::UnknownTopicOrPartition) => None,
            Err(code @ Code::TopicAuthorizationFailed) => {
                return Err(Fault::coded(
                    code,
                    format!("Kafka does not allow this user the topic `{topic}`"),
                ));
            }
            Err(code) => {
                let may_pass = !self.is_turned_away();
                let cause =
                    lock(&self.client.context().0).clone().map_or(code.to_string(), |(_, cause)| cause);
                return Err(Fault {
                    text: format!("cannot reach Kafka at {}: {cause}", self.brokers),
                    may_pass,
                });
            }
        };
        self.has_answered.store(true, Relaxed);
        self.hear_complaints();
        *lock(&self.client.context().0) = None;
        Ok(found)
    }

    pub fn describe_existing(&self, topic: &str, patience: Duration) -> Result<Description, Fault> {
        let missing = || Fault::lasting(format!("Kafka at {} has no topic `{topic}`", self.brokers));
        self.describe(topic, patience)?.ok_or_else(missing)
    }

    /// Each with its number of partitions.
    pub fn topics(&self) -> Result<Vec<(String, usize)>, Fault> {
        // Only a description says why a cluster cannot be reached. Any topic serves, and any answer.
        let described = self.describe("__consumer_offsets", PATIENCE);
        described
            .map(drop)
            .or_else(|fault| if lock(&self.client.context().0).is_some() { Err(fault) } else { Ok(()) })?;
        let found =
            self.client.fetch_metadata(None, PATIENCE).map_err(Fault::during("listing Kafka's topics"))?;
        Ok(found.topics().iter().map(|topic| (topic.name().to_owned(), topic.partitions().len())).collect())
    }

    fn hear_complaints(&self) {
        // A poll gives nothing for a commit's reply too, so one is not enough to empty the queue.
        let mut quiet = 0;
        while quiet < 16 {
            quiet = if self.client.poll(Duration::ZERO).is_some() { 0 } else { quiet + 1 };
        }
    }

    /// A broker that is stopping breaks handshakes too, so these count only if it has never answered.
    fn is_turned_away(&self) -> bool {
        self.hear_complaints();
        let complaint = lock(&self.client.context().0);
        let is_refusal = |(code, reason): &(Code, String)| {
            matches!(code, Code::Authentication | Code::SSL) && !reason.contains("transport failure")
        };
        !self.has_answered.load(Relaxed) && complaint.as_ref().is_some_and(is_refusal)
    }

    pub fn survey(&self, topic: &str) -> Result<Survey, Fault> {
        let Description { id, partitions } = self.describe_existing(topic, PATIENCE)?;
        // A partition has no leader for a moment after it is created, or while its leader moves.
        let deadline = Instant::now() + PATIENCE;
        let goes_on =
            |fault: &Fault| fault.may_pass && Instant::now() < deadline && !self.is_abandoned.load(Relaxed);
        let pauses = ConstantBuilder::new().with_delay(Duration::from_millis(100)).without_max_times();
        let offsets = |which| {
            (|| self.offsets(topic, partitions, which))
                .retry(pauses)
                .sleep(std::thread::sleep)
                .when(goes_on)
                .call()
        };
        let (firsts, ends) = (offsets(Offset::Beginning)?, offsets(Offset::End)?);
        Ok(Survey { name: topic.to_owned(), id, partitions: firsts.into_iter().zip(ends).collect() })
    }

    fn offsets(&self, topic: &str, partitions: usize, which: Offset) -> Result<Vec<i64>, Fault> {
        let action = format!("asking Kafka for the offsets of `{topic}`");
        let mut list = TopicPartitionList::new();
        list.add_partition_range(topic, 0, partitions as i32 - 1);
        list.set_all_offsets(which).map_err(Fault::during(&action))?;
        let found = self.client.offsets_for_times(list, PATIENCE).map_err(Fault::during(&action))?;
        let elements = found.elements();
        let offsets = elements.iter().map(|element| {
            element.error().map_err(Fault::during(&action))?;
            match element.offset() {
                Offset::Offset(offset) => Ok(offset),
                _ => Err(Fault::passing(format!("{action}: partition {} gave none", element.partition()))),
            }
        });
        offsets.collect()
    }

    /// Commits offsets to the group, for lag monitors. Weir never reads them, so a failure harms nothing.
    pub fn show_progress(&self, offsets: &TopicPartitionList, mode: CommitMode) {
        if let Err(error) = self.client.commit(offsets, mode) {
            tracing::debug!("the consumer group's offsets were not updated: {error}");
        }
    }
}
