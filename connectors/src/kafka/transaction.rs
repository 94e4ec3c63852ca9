//! A transactional producer. After any failure it is dropped, and its successor finds out what was committed.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Message};
use weir_engine::lock;

use super::fault::Fault;

const PATIENCE: Duration = Duration::from_secs(30);
/// Kafka refuses a whole batch that is over a topic's limit, so batches stay well under the usual one.
const BATCH_BYTES: usize = 128 << 10;
/// Up to here the topic's own limit decides.
const MOST_BYTES: usize = 64 << 20;

/// Keeps the first message that failed, since the transaction only says that one did.
#[derive(Default)]
struct Failures(Mutex<Option<Fault>>);

impl ClientContext for Failures {}

impl ProducerContext for Failures {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, message)) = result {
            let fault = refusal(error.clone(), message.topic(), message.payload_len() + message.key_len());
            // The others are purged with it, and their reports may come first.
            let mut first = lock(&self.0);
            if first.as_ref().is_none_or(|first| first.may_pass && !fault.may_pass) {
                *first = Some(fault);
            }
        }
    }
}

fn refusal(error: KafkaError, topic: &str, size: usize) -> Fault {
    match error.rdkafka_error_code() {
        Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge) if size >= MOST_BYTES => {
            Fault::lasting(format!("a row of {size} bytes is too large for `{topic}`: the limit is 64MiB"))
        }
        Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge) => Fault::lasting(format!(
            "a row of {size} bytes is too large for the topic `{topic}`; raise its max.message.bytes to {} or more",
            size.max(BATCH_BYTES) + 1024
        )),
        Some(Code::InvalidRecord) => Fault::lasting(format!(
            "Kafka refused a row for `{topic}`: {error}. A compacted topic needs a `key` that is never null"
        )),
        _ => Fault::during(&format!("writing to `{topic}`"))(error),
    }
}

pub struct Transactor(BaseProducer<Failures>);

impl Transactor {
    /// Fences any earlier producer with this id, and waits until its transaction is aborted or complete.
    pub fn start(mut config: ClientConfig, id: &str, timeout: Duration) -> Result<Self, Fault> {
        config
            .set("transactional.id", id)
            .set("transaction.timeout.ms", timeout.as_millis().to_string())
            .set("message.timeout.ms", timeout.min(PATIENCE).as_millis().to_string())
            .set("partitioner", "murmur2_random")
            .set("compression.codec", "lz4")
            .set("batch.size", BATCH_BYTES.to_string())
            .set("message.max.bytes", MOST_BYTES.to_string())
            .set("queue.buffering.max.kbytes", (MOST_BYTES >> 10).to_string())
            .set("retry.backoff.ms", "10")
            .set("delivery.report.only.error", "true");
        let producer: BaseProducer<_> =
            config.create_with_context(Failures::default()).map_err(Fault::during("connecting to Kafka"))?;
        producer.init_transactions(PATIENCE).map_err(Fault::during("starting Kafka transactions"))?;
        Ok(Self(producer))
    }

    pub fn begin(&self) -> Result<(), Fault> {
        self.0.begin_transaction().map_err(Fault::during("beginning a Kafka transaction"))
    }

    /// Waits while the producer's queue is full.
    pub fn send(&self, mut record: BaseRecord<'_, [u8], [u8]>) -> Result<(), Fault> {
        loop {
            let Err((error, unsent)) = self.0.send(record) else { return Ok(()) };
            let is_full = error.rdkafka_error_code() == Some(Code::QueueFull);
            self.listen(Duration::from_millis(5))?;
            if !is_full {
                let size = [unsent.key, unsent.payload].into_iter().flatten().map(<[u8]>::len).sum();
                return Err(refusal(error, unsent.topic, size));
            }
            record = unsent;
        }
    }

    fn listen(&self, time: Duration) -> Result<(), Fault> {
        self.0.poll(time);
        lock(&self.0.context().0).clone().map_or(Ok(()), Err)
    }

    /// Waits until Kafka has all that was sent. The crate's own flush sleeps 100 ms at a time.
    pub fn flush(&self) -> Result<(), Fault> {
        let deadline = Instant::now() + 2 * PATIENCE;
        while self.0.in_flight_count() > 0 && Instant::now() < deadline {
            self.listen(Duration::from_millis(2))?;
        }
        Ok(())
    }

    pub fn commit(&self) -> Result<(), Fault> {
        self.flush()?;
        self.0.commit_transaction(PATIENCE).map_err(Fault::during("committing a Kafka transaction"))
    }

    /// Tries to spare readers the wait for the transaction's timeout.
    pub fn abort(self) {
        self.0.purge(rdkafka::producer::PurgeConfig::default().queue());
        drop(self.0.flush(Duration::from_secs(2)));
        drop(self.0.abort_transaction(Duration::from_secs(3)));
    }
}
