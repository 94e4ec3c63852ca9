//! The `kafka` sink: each delivery is one transaction of JSON messages and a marker.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use datafusion::prelude::DataFrame;
use futures::TryStreamExt;
use rdkafka::producer::BaseRecord;
use schemars::JsonSchema;
use serde::Deserialize;
use weir_engine::config::{self, OneOrMany};
use weir_engine::output::{Format, Writer, cell_texts};
use weir_engine::{Delivery, Edge, Error, Outflow, Problem, Result, Sink, SinkConfig, Takes, ledger};

use super::cluster::{Cluster, PATIENCE};
use super::connection::KafkaConnection;
use super::markers::{self, Marker};
use super::transaction::Transactor;
use super::{blocking, check_topic};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
const MARKER_PREFIX: &str = "weir.deliveries.";

/// Writes each row to a Kafka topic as JSON, exactly once for readers that use `read_committed`.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KafkaSink {
    /// A `kafka` connection of `weir.yaml`.
    connection: String,
    /// The topic, which must exist.
    topic: String,
    /// The message key: one column's text, or several columns as a JSON object. By default there is none.
    #[serde(default)]
    key: OneOrMany<String>,
    /// Whether readers know that a message supersedes earlier ones with its key, as in a compacted topic.
    #[serde(default)]
    updates: bool,
    /// How long one delivery may take, and so how long a crash may hold readers up. The default is 10m.
    transaction_timeout: Option<config::Duration>,
}

impl SinkConfig for KafkaSink {
    const TYPE: &'static str = "kafka";

    fn build(self, input: Outflow<'_>) -> Result<Arc<dyn Sink>> {
        let markers = format!("{MARKER_PREFIX}{}", self.topic);
        let bad_topic = check_topic(&self.topic).or_else(|| check_topic(&markers));
        let mut problems: Vec<Problem> =
            bad_topic.map(|problem| problem.under("topic")).into_iter().collect();
        let mut columns: Vec<&str> =
            input.schema.fields().iter().map(|field| field.name().as_str()).collect();
        columns.extend((input.edge == Edge::Ledger).then_some(ledger::ENTRY));
        for name in self.key.0.iter().filter(|name| !columns.contains(&name.as_str())) {
            problems.push(
                Problem::new(format!("there is no column `{name}`")).suggest(name, &columns).under("key"),
            );
        }
        if self.updates && input.edge != Edge::Update {
            problems.push(
                Problem::new("this input has no keyed rows to update")
                    .help("remove `updates`")
                    .under("updates"),
            );
        } else if self.updates && !self.key.0.is_empty() {
            problems.push(
                Problem::new("updates are keyed by what identifies a row").help("remove `key`").under("key"),
            );
        }
        let timeout = self.transaction_timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0);
        if !(1..=86_400).contains(&timeout.as_secs()) {
            problems.push(Problem::new("the timeout must be between 1s and 1d").under("transaction_timeout"));
        }
        let connection = match KafkaConnection::named(input.engine, &self.connection) {
            Err(Error::Config(found)) => return Err(Error::Config([problems, found].concat())),
            other => other?,
        };
        if !problems.is_empty() {
            return Err(Error::Config(problems));
        }
        let (topic, key, updates) = (self.topic, self.key.0, self.updates);
        let target = Arc::new(Target { connection, topic, markers, timeout });
        Ok(Arc::new(Producer { target, key, updates, session: tokio::sync::Mutex::default() }))
    }
}

struct Target {
    connection: KafkaConnection,
    topic: String,
    markers: String,
    timeout: Duration,
}

struct Producer {
    target: Arc<Target>,
    key: Vec<String>,
    updates: bool,
    /// Kept only after a delivery that succeeded, when its marker is known.
    session: tokio::sync::Mutex<Option<Session>>,
}

struct Session {
    transactor: Arc<Transactor>,
    last_epoch: Option<u64>,
}

#[derive(Clone)]
enum Key {
    None,
    Text(String),
    Object(Vec<String>),
}

#[async_trait]
impl Sink for Producer {
    /// Not the connection or the key: a change of those must not send the topic its rows again.
    fn fingerprint(&self) -> String {
        format!("kafka {}", self.target.topic)
    }

    fn takes(&self) -> Takes {
        if self.updates { Takes::Updates } else { Takes::Appends }
    }

    async fn publish(&self, delivery: Delivery) -> Result<()> {
        let (id, epoch) = (format!("weir.{}.{}", delivery.owner, delivery.instance), delivery.epoch);
        let mut kept = self.session.lock().await;
        let session = match kept.take() {
            Some(session) => session,
            None => self.connect(&id).await?,
        };
        let topic = &self.target.topic;
        match session.last_epoch {
            Some(last) if last == epoch => {
                *kept = Some(session);
                return Ok(());
            }
            Some(last) if last > epoch => {
                return Err(Error::Refused(format!(
                    "`{topic}` already has epoch {last} from this sink, but the data folder is at {epoch}; was it restored from a copy?"
                )));
            }
            Some(_) if delivery.replaces && !self.updates => {
                return Err(Error::Refused(format!(
                    "`{topic}` has earlier rows from this sink, which cannot be taken back; write to a new topic"
                )));
            }
            _ => {}
        }
        let transactor = session.transactor;
        match self.deliver(&transactor, id, delivery).await {
            Ok(marked) => *kept = Some(Session { transactor, last_epoch: marked.or(session.last_epoch) }),
            Err(error) => {
                blocking(move || Ok(Arc::into_inner(transactor).map(Transactor::abort))).await?;
                return Err(error);
            }
        }
        Ok(())
    }
}

impl Producer {
    async fn connect(&self, id: &str) -> Result<Session> {
        let (target, id) = (Arc::clone(&self.target), id.to_owned());
        let cluster = blocking(move || {
            let cluster = Cluster::connect(&target.connection, None)?;
            cluster.describe_existing(&target.topic, PATIENCE)?;
            Ok(Arc::new(cluster))
        })
        .await?;
        markers::prepare(&cluster, &self.target.markers).await?;
        let target = Arc::clone(&self.target);
        blocking(move || {
            let transactor = Arc::new(Transactor::start(cluster.settings(), &id, target.timeout)?);
            Ok(Session { transactor, last_epoch: markers::last_epoch(&cluster, &target.markers, &id)? })
        })
        .await
    }

    /// Returns the epoch of its marker. A delivery without messages needs none.
    async fn deliver(
        &self,
        transactor: &Arc<Transactor>,
        sink: String,
        delivery: Delivery,
    ) -> Result<Option<u64>> {
        let beginning = Arc::clone(transactor);
        blocking(move || Ok(beginning.begin()?)).await?;
        let key = match (&delivery.updates, &self.key[..]) {
            (Some(updates), _) => Key::Object(updates.key.clone()),
            (None, _) if self.updates => {
                return Err(Error::Internal("updates came without their key".into()));
            }
            (None, []) => Key::None,
            (None, [column]) => Key::Text(column.clone()),
            (None, columns) => Key::Object(columns.to_vec()),
        };
        let mut sent = 0;
        if let Some(updates) = delivery.updates {
            sent += self.send(transactor, updates.deleted, &key, false).await?;
        }
        sent += self.send(transactor, delivery.rows, &key, true).await?;
        let marker = Marker { sink, epoch: delivery.epoch };
        let (transactor, target) = (Arc::clone(transactor), Arc::clone(&self.target));
        blocking(move || {
            let value = serde_json::to_vec(&marker).map_err(|error| Error::Internal(error.to_string()))?;
            let record = BaseRecord::to(&target.markers).partition(0).key(marker.sink.as_bytes());
            if sent > 0 {
                transactor.send(record.payload(&value[..]))?;
            }
            transactor.commit()?;
            Ok((sent > 0).then_some(marker.epoch))
        })
        .await
    }

    /// Returns how many it sent. Without `values`, the messages are tombstones.
    async fn send(
        &self,
        transactor: &Arc<Transactor>,
        rows: DataFrame,
        key: &Key,
        values: bool,
    ) -> Result<usize> {
        let (mut batches, mut sent) = (rows.execute_stream().await?, 0);
        while let Some(batch) = batches.try_next().await? {
            sent += batch.num_rows();
            let (transactor, target, key) = (Arc::clone(transactor), Arc::clone(&self.target), key.clone());
            blocking(move || {
                let json = if values { json_lines(&batch)? } else { Vec::new() };
                let mut lines = lines(&json);
                for key in key.of(&batch)? {
                    let mut record = BaseRecord::to(&target.topic);
                    (record.key, record.payload) = (key.as_deref(), lines.next());
                    transactor.send(record)?;
                }
                Ok(())
            })
            .await?;
        }
        Ok(sent)
    }
}

impl Key {
    fn of(&self, batch: &RecordBatch) -> Result<Vec<Option<Vec<u8>>>> {
        Ok(match self {
            Self::None => vec![None; batch.num_rows()],
            Self::Text(name) => {
                let texts = cell_texts(batch.column(batch.schema().index_of(name)?))?;
                texts.into_iter().map(|text| text.map(String::into_bytes)).collect()
            }
            Self::Object(names) => {
                let schema = batch.schema();
                let columns =
                    names.iter().map(|name| schema.index_of(name)).collect::<Result<Vec<_>, _>>()?;
                lines(&json_lines(&batch.project(&columns)?)?).map(|line| Some(line.to_vec())).collect()
            }
        })
    }
}

fn json_lines(batch: &RecordBatch) -> Result<Vec<u8>> {
    let mut writer = Writer::new(Format::Jsonl, batch.schema(), Vec::new())?;
    writer.write(batch)?;
    writer.into_inner()
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    memchr::memchr_iter(b'\n', text).scan(0, |start, end| Some(&text[std::mem::replace(start, end + 1)..end]))
}
