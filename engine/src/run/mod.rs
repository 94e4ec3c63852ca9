//! A run: epochs until no source has anything new or, if followed, until it is stopped.

mod edits;
mod epoch;
mod follow;
mod held;
mod layout;
mod publish;
mod replay;
mod size;
mod stage;
mod status;
mod unread;
mod upkeep;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use self::epoch::{Input, Portions};
use self::layout::Layout;
use self::publish::Publishers;
use self::status::Board;
pub use self::status::{SinkStatus, SourceStatus, Status};
pub(crate) use self::unread::Invocation;
pub use self::unread::{Unread, unread};
use self::upkeep::Upkeep;
pub(crate) use self::upkeep::trimmed_mark;
use crate::pipeline::{Destination, Graph, Pipeline};
use crate::store::{Count, Manifest, NamedTable, Owner, Snapshot, Store};
use crate::{Backlog, Engine, Error, Opening, Principal, Problem, Request, Result, Source, Tally, Totals};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Resume,
    /// Forget the pipeline's state and read all input again.
    Fresh,
    /// Read rejected records again, under the sources' present settings.
    Replay,
}

pub struct Run {
    owner: Arc<Owner>,
    graph: Graph,
    layout: Layout,
    /// The newest commit, or what the next one builds on.
    state: Manifest,
    /// A commit to a bucket that failed, and may yet have counted. Nothing else can follow `state`.
    unsettled: Option<Manifest>,
    mode: Mode,
    /// Tables to fill again from their inputs' stored rows before any new input.
    stale: BTreeSet<String>,
    /// The same pipeline, planned for after an epoch that takes in changed settings.
    settled: Option<Graph>,
    tally: Arc<Tally>,
    board: Arc<Board>,
    publishers: Publishers,
    upkeep: Upkeep,
    epochs: u64,
    /// The rows that this run added to each table.
    written: HashMap<String, u64>,
    /// In a test, the only sources that give rows.
    only_sources: Option<Vec<String>>,
    invocation: Invocation,
}

pub struct Summary {
    pub pipeline: String,
    pub epochs: u64,
    pub totals: Totals,
    /// For each sink, the rows that this run gave it, and for a table the rows that now stand.
    pub sinks: Vec<(String, u64, Option<u64>)>,
    pub findings: Vec<(String, Count)>,
}

impl Summary {
    /// Whether rows were rejected, or totals lack something.
    pub fn is_incomplete(&self) -> bool {
        self.totals.overall().rejected > 0 || self.findings.iter().any(|(_, count)| count.incomplete)
    }
}

impl Run {
    /// Plans the pipeline, takes its lock, and makes sure that it can go on from its stored state.
    pub async fn start(engine: &Engine, store: &Store, pipeline: &Pipeline, mode: Mode) -> Result<Self> {
        let plan = async |remembered: &BTreeMap<String, String>| {
            let session = engine.session(&Principal::local(), store.snapshot_beside(&pipeline.name)?)?;
            let graph = pipeline.plan_for(engine, session, remembered, HashMap::new()).await?;
            // Plans take other pipelines' tables as they stand in each epoch.
            graph.session.copied_config().get_extension::<Snapshot>().inspect(|snapshot| snapshot.release());
            Result::<_>::Ok(graph)
        };
        let mut graph = plan(&BTreeMap::new()).await?;
        if graph.sinks.is_empty() {
            let problem = Problem::new("the pipeline has no sinks, so a run would keep nothing");
            return Err(problem
                .help("add one, such as `sinks: {usage: {type: table, input: usage}}`")
                .into());
        }
        let mut layout = Layout::new(&graph)?;
        layout.check(&graph).map_err(|error| pipeline.locate(error))?;
        if let Some((name, _)) = layout.sources(&graph).find(|(_, source)| source.takes_rows())
            && !store.trusts_disk()
        {
            let message = format!(
                "`{name}` is a push source, and would acknowledge rows that are only on this machine, not in {}",
                store.root().display()
            );
            return Err(Problem::new(message)
                .help("use a data folder on a disk, or send through Kafka")
                .into());
        }
        let owner = store.own(&pipeline.name)?;
        let state = owner.folder.latest()?;
        let mut settled = None;
        if let Some(state) = &state
            && mode != Mode::Fresh
            && edits::has_new_settings(&graph, state)
        {
            settled = Some(std::mem::replace(&mut graph, plan(&state.marks).await?));
            layout = Layout::new(&graph)?;
        }
        let mut run = Self { mode, settled, ..Self::new(owner, graph, layout, state) };
        run.invocation = pipeline.invocation.clone();
        run.owner.check_names(&pipeline.name, run.named_tables().into_keys())?;
        if mode != Mode::Fresh {
            run.check_edits()?;
            run.owner.check_files(&run.state)?;
        }
        Ok(run)
    }

    pub(crate) fn for_test(store: &Store, graph: Graph, sources: Vec<String>) -> Result<Self> {
        let (owner, layout) = (store.own(&graph.name)?, Layout::new(&graph)?);
        Ok(Self { only_sources: Some(sources), ..Self::new(owner, graph, layout, None) })
    }

    fn new(owner: Owner, graph: Graph, layout: Layout, state: Option<Manifest>) -> Self {
        let instance = format!("{:016x}", fastrand::u64(..));
        let state = state.unwrap_or_else(|| Manifest {
            pipeline: graph.name.clone(),
            instance,
            ..Manifest::default()
        });
        Self {
            board: Arc::new(Board::new(&owner.folder)),
            owner: Arc::new(owner),
            layout,
            tally: Tally::of(&graph.session.task_ctx()),
            graph,
            state,
            unsettled: None,
            mode: Mode::Resume,
            stale: BTreeSet::new(),
            settled: None,
            publishers: Publishers::default(),
            upkeep: Upkeep::default(),
            epochs: 0,
            written: HashMap::new(),
            only_sources: None,
            invocation: Invocation::default(),
        }
    }

    /// Counts what the run reads, as it reads.
    pub fn tally(&self) -> Arc<Tally> {
        self.settled
            .as_ref()
            .map_or_else(|| Arc::clone(&self.tally), |graph| Tally::of(&graph.session.task_ctx()))
    }

    /// Takes what is new, commits it and delivers it.
    pub async fn finish(mut self) -> Result<Summary> {
        let outcome = self.take_everything().await;
        self.end(outcome).await
    }

    async fn take_everything(&mut self) -> Result<()> {
        let scratch = self.begin().await?;
        let mut looks = true;
        loop {
            self.publishers.wait_for_room(&self.state, self.graph.backlog_limit).await?;
            let (portions, unavailable) = match self.mode {
                Mode::Replay if looks => (self.take_rejects().await?, None),
                Mode::Replay => break,
                _ => self.take_portions(looks, scratch.path()).await?,
            };
            if !portions.is_empty() || (looks && self.is_outdated()) {
                self.run_epoch(Input::New(&portions)).await?;
            }
            unavailable.map_or(Ok(()), Err)?;
            if portions.is_empty() {
                break;
            }
            looks = false;
        }
        self.publishers.finish(None).await?;
        while self.start_upkeep()? {
            self.upkeep.wait().await;
            self.commit(self.state.clone())?;
        }
        Ok(())
    }

    /// Brings the stored state in line with the pipeline, and opens its sources and sinks.
    async fn begin(&mut self) -> Result<tempfile::TempDir> {
        let scratch = self.owner.scratch()?;
        self.owner.clean(&self.state, None)?;
        if !self.stale.is_empty() {
            self.run_epoch(Input::Stored).await?;
        }
        self.lose_sight();
        if let Some(settled) = self.settled.take() {
            self.run_epoch(Input::New(&Portions::new())).await?;
            (self.tally, self.graph) = (Tally::of(&settled.session.task_ctx()), settled);
            self.lose_sight();
        }
        if self.mode == Mode::Fresh {
            self.start_over().await?;
        }
        for (name, source) in self.sources() {
            let (owner, folder) = (format!("{}.{name}", self.graph.name), self.owner.source_folder(name)?);
            let position = self.state.sources.get(name).map(|stored| &stored.position);
            source
                .open(Opening { owner: &owner, folder: &folder, position, following: self.graph.following })
                .await?;
        }
        self.sources().for_each(|(_, source)| source.ready());
        self.note_invocation(false);
        self.publishers = Publishers::start(self)?;
        Ok(scratch)
    }

    async fn end(mut self, outcome: Result<()>) -> Result<Summary> {
        for (_, source) in self.sources() {
            source.close().await;
        }
        self.publishers.abort().await;
        // For the status, which shows what each sink has left.
        self.publishers.fullest(&self.state, self.graph.backlog_limit);
        if let Err(error) = &outcome {
            self.board.failed(error);
        }
        self.board.save(true);
        outcome?;
        self.note_invocation(self.mode != Mode::Replay);
        self.upkeep.wait().await;
        self.owner.clean(&self.state, None)?;
        let sinks = self.graph.sinks.iter().filter_map(|sink| {
            let written = self.written.get(&sink.input).copied().unwrap_or(0);
            let standing = self.state.histories.get(&sink.input)?.standing_rows();
            // Rows that an outside sink has taken may no longer be kept here.
            Some((
                sink.name.clone(),
                written,
                matches!(sink.destination, Destination::Table(_)).then_some(standing),
            ))
        });
        Ok(Summary {
            pipeline: self.graph.name.clone(),
            epochs: self.epochs,
            totals: self.tally.totals(),
            sinks: sinks.collect(),
            findings: self.state.findings().map(|(table, count)| (table.to_owned(), count.clone())).collect(),
        })
    }

    fn sources(&self) -> impl Iterator<Item = (&str, &dyn Source)> {
        let gives_rows =
            |name: &str| self.only_sources.as_ref().is_none_or(|only| only.iter().any(|n| n == name));
        self.layout.sources(&self.graph).filter(move |(name, _)| gives_rows(name))
    }

    /// Until the sources are asked again, no epoch may move a watermark.
    fn lose_sight(&self) {
        self.sources().for_each(|(name, _)| self.graph.backlogs.set(name, Backlog::Unknown));
    }

    /// A source that is unavailable does not hold up the others. Its error comes beside their input.
    async fn take_portions(&self, starts_run: bool, scratch: &Path) -> Result<(Portions, Option<Error>)> {
        let (mut portions, mut unavailable) = (Portions::new(), None);
        for (name, source) in self.sources() {
            let stored = self.state.sources.get(name);
            let request = Request {
                position: stored.map(|stored| &stored.position),
                max_bytes: self.epoch_bytes(name),
                starts_run,
                consumers: self.layout.consumers(&self.graph, name),
                scratch,
            };
            let about = |cause| Error::Unavailable(format!("the source `{name}`: {cause}"));
            match source.next(request).await {
                Ok(portion) => {
                    portions.extend(portion.map(|portion| (name.to_owned(), portion.into())));
                    self.graph.backlogs.set(name, source.backlog());
                    source.trouble().into_iter().for_each(|cause| self.board.failed(&about(cause)));
                }
                Err(Error::Unavailable(cause)) => {
                    self.graph.backlogs.set(name, Backlog::Unknown);
                    unavailable = Some(about(cause));
                }
                Err(error) => return Err(error),
            }
            self.board.source_lag(name, source.lag());
        }
        Ok((portions, unavailable))
    }

    async fn run_epoch(&mut self, input: Input<'_>) -> Result<()> {
        let started = std::time::Instant::now();
        let (next, passing) = self.stage_epoch(input).await?;
        for (name, history) in &next.histories {
            let added =
                history.files.iter().filter(|file| file.epoch > self.state.epoch).map(|file| file.rows);
            let written = self.written.entry(name.clone()).or_default();
            *written = added.sum::<u64>() + if history.since > self.state.epoch { 0 } else { *written };
        }
        self.upkeep.known_files.extend(passing);
        self.commit(next)?;
        self.epochs += 1;
        tracing::debug!(epoch = self.state.epoch, millis = started.elapsed().as_millis() as u64, "committed");
        let Input::New(portions) = input else { return Ok(()) };
        for (name, source) in self.sources().filter(|(name, _)| portions.contains_key(*name)) {
            let Some(stored) = self.state.sources.get(name) else { continue };
            self.board.source_read(name, stored.counts.records);
            match source.committed(&stored.position).await {
                Err(error @ Error::Unavailable(_)) => self.board.failed(&error),
                other => other?,
            }
        }
        Ok(())
    }

    /// Commits `next` as the following epoch, together with any compaction that has finished.
    fn commit(&mut self, mut next: Manifest) -> Result<()> {
        (next.epoch, next.committed_at) = (self.state.epoch + 1, chrono::Utc::now());
        self.apply_upkeep(&mut next)?;
        self.unsettled = Some(next);
        self.settle()
    }

    fn settle(&mut self) -> Result<()> {
        let Some(next) = self.unsettled.take() else { return self.owner.check_held() };
        if let Err(error) = self.owner.commit(&next, next.tables != self.state.tables) {
            self.unsettled = Some(next);
            return Err(error);
        }
        self.upkeep.known_files.extend(self.state.files().map(|file| file.name.clone()));
        self.state = next;
        self.publishers.wake();
        let only = self.upkeep.is_busy().then_some(&self.upkeep.known_files);
        let removed = self.owner.clean(&self.state, only)?;
        self.upkeep.known_files.retain(|name| !removed.contains(name));
        Ok(())
    }

    fn named_tables(&self) -> BTreeMap<String, NamedTable> {
        let sinks = self.graph.sinks.iter().filter(|sink| matches!(sink.destination, Destination::Table(_)));
        let named = sinks.map(|sink| {
            let account = self.graph.tables[&sink.input].schema.column_with_name(crate::grants::ACCOUNT);
            let (history, disclosed) = (sink.input.clone(), sink.disclosed.clone());
            let account_column = account.map(|(_, field)| field.name().clone());
            (sink.name.clone(), NamedTable { history, account_column, disclosed })
        });
        // A removed sink's table stays, and its step may since have come to hold other things.
        let earlier =
            self.state.tables.iter().map(|(name, table)| {
                (name.clone(), NamedTable { disclosed: BTreeSet::new(), ..table.clone() })
            });
        earlier.chain(named).collect()
    }
}

/// Finds the mistakes that show only in how a whole pipeline runs.
pub fn check(pipeline: &Pipeline, graph: &Graph) -> Result<()> {
    Layout::new(graph)?.check(graph).map_err(|error| pipeline.locate(error))
}
