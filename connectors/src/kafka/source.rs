//! The `kafka` source.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::prelude::SessionContext;
use rdkafka::consumer::CommitMode;
use rdkafka::{Offset, TopicPartitionList};
use weir_engine::config::{OneOrMany, Size};
use weir_engine::{
    Backlog, Engine, Error, Lag, Opening, Portion, Position, Problem, Replay, Request, Result, Source,
    SourceConfig, Tally, lock,
};

use super::cluster::{Cluster, PATIENCE};
use super::connection::KafkaConnection;
use super::fault::Fault;
use super::position::{Offsets, Start};
use super::reader::{Plan, Reader, Taken};
use super::{blocking, check_topic, replay};
use crate::messages::{Format, with_decoding};

const DEFAULT_PREFETCH: Size = Size(128 << 20);

with_decoding! {
    /// Reads Kafka topics whose messages are JSON records.
    pub struct KafkaSource {
        /// A `kafka` connection of `weir.yaml`.
        connection: String,
        /// One topic, or a list. All their partitions are read, new ones too.
        topic: OneOrMany<String>,
        /// Where to begin in a topic that was not read before: `earliest`, the default, or `latest`.
        #[serde(default)]
        start: Start,
        /// The consumer group that shows this source's progress to lag monitors. The default is `weir.PIPELINE.SOURCE`.
        group: Option<String>,
        /// How much to fetch ahead, which also bounds an epoch. The default is 128MiB.
        prefetch: Option<Size>,
        /// Whether to go on, with a warning, when unread messages have expired or a topic was recreated.
        #[serde(default)]
        skip_lost: bool,
        #[serde(skip)]
        test_records: Option<PathBuf>,
    }
}

#[async_trait]
impl SourceConfig for KafkaSource {
    const TYPE: &'static str = "kafka";

    async fn build(self, name: &str, session: &SessionContext) -> Result<Arc<dyn Source>> {
        let format = self.decoding().build(name, session)?;
        if let Some(records) = &self.test_records {
            return Ok(format.test_source(records));
        }
        let mut topics = self.topic.0;
        topics.sort();
        topics.dedup();
        let none = topics.is_empty().then(|| Problem::new("no topic is given"));
        if let Some(problem) = none.or_else(|| topics.iter().find_map(|topic| check_topic(topic))) {
            return Err(problem.under("topic").into());
        }
        let prefetch = usize::try_from(self.prefetch.unwrap_or(DEFAULT_PREFETCH).0).unwrap_or(usize::MAX);
        Ok(Arc::new(Topics(Arc::new(Shared {
            connection: KafkaConnection::named(&*Engine::of(session)?, &self.connection)?,
            plan: Plan { topics, start: self.start, skip_lost: self.skip_lost, prefetch },
            format,
            group: self.group,
            tally: Tally::of(&session.task_ctx()),
            run: Mutex::default(),
            reader: Mutex::default(),
            lag: Mutex::default(),
            backlog: Mutex::default(),
        }))))
    }

    fn for_test(self, records: &Path) -> Self {
        Self { test_records: Some(records.to_owned()), ..self }
    }
}

struct Topics(Arc<Shared>);

struct Shared {
    connection: KafkaConnection,
    plan: Plan,
    format: Format,
    group: Option<String>,
    tally: Arc<Tally>,
    run: Mutex<Option<Run>>,
    reader: Mutex<Option<Reader>>,
    lag: Mutex<Option<Lag>>,
    backlog: Mutex<Backlog>,
}

#[derive(Clone)]
struct Run {
    cluster: Arc<Cluster>,
    following: bool,
    is_closed: bool,
}

impl Shared {
    fn next(&self, from: &Offsets, budget: usize, starts_run: bool) -> Result<Option<Portion>> {
        let run = lock(&self.run).clone();
        let run =
            run.ok_or_else(|| Error::Internal("a Kafka source was read before it was opened".into()))?;
        if run.is_closed {
            return Ok(None);
        }
        let mut reader = lock(&self.reader);
        let reader = match &mut *reader {
            Some(reader) => reader,
            none => none.insert(Reader::new(self.plan.clone(), run.cluster, run.following)?),
        };
        let Taken { chunks, offsets, lag, backlog } = reader.next(from, budget, starts_run)?;
        for loss in std::mem::take(&mut reader.warnings) {
            tracing::warn!("{loss}");
            self.tally.warn(loss);
        }
        *lock(&self.lag) = Some(Lag::Records(lag));
        *lock(&self.backlog) = backlog;
        if offsets == *from {
            return Ok(None);
        }
        let bytes = chunks.iter().map(|chunk| chunk.bytes.len() as u64).sum();
        let (rows, position) = (self.format.table(chunks), offsets.save()?);
        Ok(Some(Portion { rows, position, bytes, restarted: false, reread: Vec::new() }))
    }

    fn show_progress(&self, offsets: &Offsets) -> Result<()> {
        let Some(run) = lock(&self.run).clone() else { return Ok(()) };
        let mut list = TopicPartitionList::new();
        for (name, topic) in offsets.topics.iter().filter(|(name, _)| self.plan.topics.contains(name)) {
            for (read, number) in topic.partitions.iter().zip(0..) {
                let added = list.add_partition(name, number).set_offset(Offset::Offset(read.next));
                added.map_err(Fault::during("listing offsets"))?;
            }
        }
        // A bounded run may exit at once.
        run.cluster.show_progress(&list, if run.following { CommitMode::Async } else { CommitMode::Sync });
        Ok(())
    }

    fn vanished(&self, offsets: &Offsets) -> Result<Vec<String>> {
        let cluster = Cluster::connect(&self.connection, None)?;
        let mut gone = Vec::new();
        for (name, topic) in offsets.topics.iter().filter(|(_, topic)| topic.has_given_rows()) {
            if self.plan.start == Start::Latest {
                gone.push(format!("the topic `{name}`, which `start: latest` would not read again"));
                continue;
            }
            let is_there = self.plan.topics.contains(name) && cluster.describe(name, PATIENCE)?.is_some();
            gone.extend(topic.vanished(name, is_there.then(|| cluster.survey(name)).transpose()?.as_ref()));
        }
        Ok(gone)
    }
}

#[async_trait]
impl Source for Topics {
    fn schema(&self) -> SchemaRef {
        self.0.format.schema()
    }

    fn fingerprint(&self) -> String {
        self.0.format.fingerprint()
    }

    fn everything(&self) -> Result<Arc<dyn TableProvider>> {
        Err(Error::Refused("a Kafka topic can only be read by a run, which keeps its offsets".into()))
    }

    async fn open(&self, opening: Opening<'_>) -> Result<()> {
        let group = self.0.group.clone().unwrap_or_else(|| format!("weir.{}", opening.owner));
        let (shared, following) = (Arc::clone(&self.0), opening.following);
        blocking(move || {
            let cluster = Arc::new(Cluster::connect(&shared.connection, Some(&group))?);
            *lock(&shared.run) = Some(Run { cluster, following, is_closed: false });
            Ok(())
        })
        .await
    }

    async fn next(&self, request: Request<'_>) -> Result<Option<Portion>> {
        let (shared, from, starts_run) =
            (Arc::clone(&self.0), Offsets::load(request.position)?, request.starts_run);
        let budget = usize::try_from(request.max_bytes).unwrap_or(usize::MAX).max(1);
        blocking(move || shared.next(&from, budget, starts_run)).await
    }

    async fn committed(&self, position: &Position) -> Result<()> {
        let (shared, offsets) = (Arc::clone(&self.0), Offsets::load(Some(position))?);
        blocking(move || shared.show_progress(&offsets)).await
    }

    /// Nothing was acknowledged, so what was fetched ahead is left to the next run.
    async fn close(&self) {
        let shared = Arc::clone(&self.0);
        let close = move || {
            lock(&shared.run).iter_mut().for_each(|run| run.is_closed = true);
            *lock(&shared.reader) = None;
            Ok(())
        };
        drop(blocking(close).await);
    }

    fn lag(&self) -> Option<Lag> {
        *lock(&self.0.lag)
    }

    fn backlog(&self) -> Backlog {
        lock(&self.0.backlog).clone()
    }

    async fn replay(&self, position: &Position, records: &[(i64, u64)]) -> Result<Option<Replay>> {
        let (shared, offsets, records) =
            (Arc::clone(&self.0), Offsets::load(Some(position))?, records.to_vec());
        let find = move || replay::find(&Cluster::connect(&shared.connection, None)?, &offsets, &records);
        let chunks = blocking(find).await?;
        let found =
            chunks.iter().flat_map(|chunk| chunk.messages.iter().map(|(offset, _)| (chunk.stream, *offset)));
        let records = found.collect();
        Ok(Some(Replay { rows: self.0.format.table(chunks), records }))
    }

    async fn vanished(&self, position: &Position, _: &Path) -> Result<Vec<String>> {
        let (shared, offsets) = (Arc::clone(&self.0), Offsets::load(Some(position))?);
        blocking(move || shared.vanished(&offsets)).await
    }
}
