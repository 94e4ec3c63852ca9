//! Brings outside sinks up to the newest commit, each in a task of its own, so that one that is
//! down delays only itself.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use arrow::datatypes::SchemaRef;
use backon::{BackoffBuilder, ExponentialBuilder};
use datafusion::common::JoinType;
use datafusion::logical_expr::{ident, lit};
use datafusion::prelude::{DataFrame, SessionContext};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::Run;
use super::status::Board;
use crate::pipeline::{Destination, Outlet};
use crate::store::{DataFile, History, Manifest, Owner, Progress, Rows, fingerprint, open};
use crate::{Delivery, Edge, Error, Result, Sink, Takes, Updates, hidden, lock};

/// After an outage a backlog goes out in deliveries of about this many stored bytes.
const DELIVERY_BYTES: u64 = 16 << 20;

#[derive(Default)]
pub(super) struct Publishers {
    all: Vec<Arc<Publisher>>,
    tasks: JoinSet<Result<()>>,
    /// Sent after each commit, and dropped when there will be no more.
    commits: Option<watch::Sender<()>>,
}

struct Publisher {
    name: String,
    owner_name: String,
    sink: Arc<dyn Sink>,
    destination: String,
    table: String,
    fingerprint: String,
    edge: Edge,
    schema: SchemaRef,
    key: Vec<String>,
    /// It has one partition, which keeps rows in the same order for a repeated delivery.
    session: SessionContext,
    owner: Arc<Owner>,
    board: Arc<Board>,
    progress: Mutex<Progress>,
}

pub(super) fn destination(outlet: &Outlet, sink: &dyn Sink) -> String {
    fingerprint([outlet.input.as_str(), &sink.fingerprint()])
}

impl Publishers {
    pub fn start(run: &Run) -> Result<Self> {
        let mut state = run.graph.session.state();
        state.config_mut().options_mut().execution.target_partitions = 1;
        let session = SessionContext::new_with_state(state);
        let (commits, woken) = watch::channel(());
        let mut publishers = Self { commits: Some(commits), ..Self::default() };
        for outlet in &run.graph.sinks {
            let Destination::Outside(sink) = &outlet.destination else { continue };
            let (table, destination) = (&run.graph.tables[&outlet.input], destination(outlet, sink.as_ref()));
            let publisher = Arc::new(Publisher {
                name: outlet.name.clone(),
                owner_name: format!("{}.{}", run.graph.name, outlet.name),
                sink: Arc::clone(sink),
                progress: Mutex::new(run.owner.progress(&outlet.name, &destination)?),
                destination,
                table: outlet.input.clone(),
                fingerprint: table.fingerprint.clone(),
                edge: table.edge(),
                schema: Arc::clone(&table.schema),
                key: table.output().map(|output| output.key.clone()).unwrap_or_default(),
                session: session.clone(),
                owner: Arc::clone(&run.owner),
                board: Arc::clone(&run.board),
            });
            publishers
                .tasks
                .spawn(Arc::clone(&publisher).keep_publishing(woken.clone(), run.graph.following));
            publishers.all.push(publisher);
        }
        Ok(publishers)
    }

    pub fn wake(&self) {
        self.commits.iter().for_each(|commits| commits.send_replace(()));
    }

    /// The newest epoch of `table` that no sink still has to read as it was written.
    pub fn settled(&self, table: &str, state: &Manifest) -> u64 {
        let waiting = self.all.iter().filter(|publisher| publisher.table == table && !publisher.is_whole());
        let published = waiting
            .map(|publisher| publisher.history(state).and_then(|history| publisher.published(history)));
        published.map(|epoch| epoch.unwrap_or(0)).min().unwrap_or(state.epoch)
    }

    /// A sink with more than `limit` bytes to deliver, if there is one.
    pub fn fullest(&self, state: &Manifest, limit: u64) -> Option<String> {
        let mut fullest = None;
        for publisher in self.all.iter().filter(|publisher| !publisher.is_whole()) {
            let Some(history) = publisher.history(state) else { continue };
            let published = publisher.published(history);
            let waiting =
                history.files.iter().filter(|file| Some(file.epoch) > published).map(|file| file.bytes).sum();
            publisher.board.sink(&publisher.name, |status| status.waiting_bytes = waiting);
            fullest = fullest.or((waiting > limit).then(|| publisher.name.clone()));
        }
        fullest
    }

    /// For a bounded run, in which a sink that fails is not tried again.
    pub async fn wait_for_room(&mut self, state: &Manifest, limit: u64) -> Result<()> {
        while self.fullest(state, limit).is_some() {
            if let Ok(Some(ended)) =
                tokio::time::timeout(Duration::from_millis(50), self.tasks.join_next()).await
            {
                ended.map_err(|error| Error::Internal(error.to_string()))??;
            }
        }
        Ok(())
    }

    /// Lets every sink take what is committed, and returns the first failure.
    pub async fn finish(&mut self, patience: Option<Duration>) -> Result<()> {
        self.commits = None;
        let all = async {
            let mut outcome = Ok(());
            while let Some(ended) = self.tasks.join_next().await {
                outcome = outcome.and(ended.unwrap_or_else(|error| Err(Error::Internal(error.to_string()))));
            }
            outcome
        };
        let late =
            |_| Error::Unavailable("a sink has not taken all its rows; the next run delivers them".into());
        tokio::time::timeout(patience.unwrap_or(Duration::MAX), all).await.map_err(late)?
    }

    pub async fn abort(&mut self) {
        self.tasks.shutdown().await;
    }
}

impl Publisher {
    async fn keep_publishing(self: Arc<Self>, mut commits: watch::Receiver<()>, retries: bool) -> Result<()> {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(250))
            .with_max_delay(Duration::from_secs(15));
        let backoff = backoff.with_jitter().without_max_times();
        let mut delays = backoff.build();
        loop {
            if let Some(pause) = self.sink.pause() {
                wait_unless_run_ends(&mut commits, if retries { pause } else { Duration::MAX }).await;
            }
            let is_last_try = commits.has_changed().is_err();
            commits.mark_unchanged();
            let delivered = self.deliver().await;
            self.board
                .sink(&self.name, |status| status.error = delivered.as_ref().err().map(Error::to_string));
            match delivered {
                Ok(true) if is_last_try && self.sink.repeats() => return Ok(()),
                Ok(true) => delays = backoff.build(),
                Ok(false) if is_last_try => return Ok(()),
                Ok(false) => drop(commits.changed().await),
                Err(error) => {
                    let error = format!("the sink `{}` failed: {error}", self.name);
                    if is_last_try || !retries {
                        return Err(Error::Refused(format!(
                            "{error}\nIts rows are stored, and the next run delivers them."
                        )));
                    }
                    self.board.failed(&Error::Unavailable(error));
                    wait_unless_run_ends(&mut commits, delays.next().unwrap_or_default()).await;
                }
            }
        }
    }

    /// A destination that can replace its rows gets an updated table whole.
    fn is_whole(&self) -> bool {
        matches!(
            (self.sink.takes(), self.edge),
            (Takes::WholeTable, _) | (Takes::Parts, Edge::Update | Edge::Replace)
        )
    }

    fn history<'a>(&self, state: &'a Manifest) -> Option<&'a History> {
        state
            .histories
            .get(&self.table)
            .filter(|history| history.fingerprint.as_ref() == Some(&self.fingerprint))
    }

    /// `None` if the destination holds nothing of the table as it now is.
    fn published(&self, history: &History) -> Option<u64> {
        lock(&self.progress).published.filter(|epoch| *epoch >= history.since)
    }

    fn record(&self, progress: Progress) -> Result<()> {
        self.owner.record_progress(&self.name, &self.destination, progress)?;
        *lock(&self.progress) = progress;
        Ok(())
    }

    /// Makes one delivery, and returns whether there was one to make.
    async fn deliver(&self) -> Result<bool> {
        let Some((state, _pin)) = self.owner.folder.pin_latest()? else { return Ok(false) };
        let Some(history) = self.history(&state) else { return Ok(false) };
        let progress = *lock(&self.progress);
        let published = self.published(history);
        let mut files: Vec<DataFile> =
            history.files.iter().filter(|file| Some(file.epoch) > published).cloned().collect();
        if published.is_some() && files.is_empty() && !self.sink.repeats() {
            return Ok(false);
        }
        let mut epoch = state.epoch;
        if self.is_whole() {
            files = history.files.clone();
        } else {
            // A delivery that may have begun is repeated exactly, so that the sink can tell.
            let begun = progress.begun.filter(|begun| *begun >= history.since && Some(*begun) > published);
            files.sort_by_key(|file| file.epoch);
            epoch = begun.unwrap_or_else(|| last_epoch_within(&files, DELIVERY_BYTES).unwrap_or(state.epoch));
            files.retain(|file| file.epoch <= epoch);
            self.record(Progress { begun: Some(epoch), ..progress })?;
        }
        let read =
            |rows| self.session.read_table(open(&self.owner.folder, Arc::clone(&self.schema), &files, rows));
        let shows_standing = self.is_whole() || self.edge == Edge::Update;
        let rows = read(if shows_standing { Rows::Standing(self.edge) } else { Rows::Raw })?;
        let updates = match self.edge == Edge::Update && !self.is_whole() {
            true => Some(Updates {
                key: self.key.clone(),
                deleted: self.deleted(read(Rows::Raw)?, rows.clone())?,
            }),
            false => None,
        };
        let (owner, instance, replaces) =
            (self.owner_name.clone(), state.instance.clone(), published.is_none() || self.is_whole());
        let notes = self.owner.progress_path(&self.name, &self.destination).with_extension("notes");
        let store = self.owner.store.clone();
        self.sink.publish(Delivery { owner, instance, epoch, replaces, rows, notes, store, updates }).await?;
        crate::store::fail_point("after-publish");
        self.record(Progress { published: Some(epoch), begun: None })?;
        Ok(true)
    }

    /// The keys that were retracted and not given again.
    fn deleted(&self, raw: DataFrame, standing: DataFrame) -> Result<DataFrame> {
        let keys = || self.key.iter().map(ident);
        let retracted = raw.filter(ident(hidden::SIGN).lt(lit(0i64)))?.select(keys())?.distinct()?;
        let kept = |name: &String| format!("{}{name}", hidden::PREFIX);
        let standing = standing.select(self.key.iter().map(|name| ident(name).alias(kept(name))))?;
        let same = |name| {
            datafusion::logical_expr::binary_expr(
                ident(name),
                datafusion::logical_expr::Operator::IsNotDistinctFrom,
                ident(kept(name)),
            )
        };
        let deleted = retracted.join_on(standing, JoinType::LeftAnti, self.key.iter().map(same))?;
        Ok(deleted.sort(keys().map(|key| key.sort(true, true)).collect())?)
    }
}

async fn wait_unless_run_ends(commits: &mut watch::Receiver<()>, time: Duration) {
    tokio::time::timeout(time, async { while commits.changed().await.is_ok() {} }).await.ok();
}

/// The epoch of the file that brings `files` to `bytes`, or else of the last one.
fn last_epoch_within(files: &[DataFile], bytes: u64) -> Option<u64> {
    let mut total = 0;
    let fills = |file: &&DataFile| {
        total += file.bytes;
        total >= bytes
    };
    files.iter().find(fills).or(files.last()).map(|file| file.epoch)
}
