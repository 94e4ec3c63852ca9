//! A bounded run: epochs until no source has anything new.

mod edits;
mod epoch;
mod layout;
mod publish;
mod stage;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use self::epoch::Portions;
use self::layout::Layout;
use crate::pipeline::{Destination, Graph, Pipeline};
use crate::store::{Count, Manifest, NamedTable, Owner, Store};
use crate::{Engine, Principal, Problem, Request, Result, Tally, Totals};

/// Each epoch reads the state before it, so epochs grow with it to keep a backfill linear.
const LEAST_EPOCH_BYTES: u64 = 1 << 30;

pub struct Run {
    owner: Owner,
    graph: Graph,
    layout: Layout,
    /// The newest commit, or what the next one builds on.
    state: Manifest,
    tally: Arc<Tally>,
    /// In a test, the only sources that give rows.
    only_sources: Option<Vec<String>>,
}

pub struct Summary {
    pub pipeline: String,
    pub epochs: u64,
    pub totals: Totals,
    /// For each sink, the rows that this run gave it and the rows that now stand.
    pub sinks: Vec<(String, u64, u64)>,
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
    pub async fn start(engine: &Engine, store: &Store, pipeline: &Pipeline, fresh: bool) -> Result<Self> {
        let plan = async |remembered: &BTreeMap<String, String>| {
            let session = engine.session(&Principal::local(), store.snapshot_beside(&pipeline.name)?)?;
            pipeline.plan_for(engine, session, remembered, HashMap::new()).await
        };
        let mut graph = plan(&BTreeMap::new()).await?;
        if graph.sinks.is_empty() {
            let problem = Problem::new("the pipeline has no sinks, so a run would keep nothing");
            return Err(problem
                .help("add one, such as `sinks: {usage: {type: table, input: usage}}`")
                .into());
        }
        let owner = store.own(&pipeline.name)?;
        let state = owner.folder.latest()?;
        if let Some(state) = state.as_ref().filter(|state| !fresh && state.marks != graph.marks) {
            graph = plan(&state.marks).await?;
        }
        let mut run = Self::new(owner, graph, state)?;
        run.owner.check_names(&pipeline.name, run.named_tables().into_keys())?;
        match fresh {
            true => run.start_over().await?,
            false => run.check_edits()?,
        }
        Ok(run)
    }

    pub(crate) fn for_test(store: &Store, graph: Graph, sources: Vec<String>) -> Result<Self> {
        Ok(Self { only_sources: Some(sources), ..Self::new(store.own(&graph.name)?, graph, None)? })
    }

    fn new(owner: Owner, graph: Graph, state: Option<Manifest>) -> Result<Self> {
        let state = state.unwrap_or_else(|| Manifest {
            pipeline: graph.name.clone(),
            instance: format!("{:016x}", fastrand::u64(..)),
            ..Manifest::default()
        });
        let tally = Tally::of(&graph.session.task_ctx());
        Ok(Self { owner, layout: Layout::new(&graph)?, graph, state, tally, only_sources: None })
    }

    /// Counts what the run reads, as it reads.
    pub fn tally(&self) -> Arc<Tally> {
        Arc::clone(&self.tally)
    }

    pub async fn finish(mut self) -> Result<Summary> {
        let scratch = self.owner.scratch()?;
        let started_at = self.state.epoch;
        self.publish().await?;
        loop {
            let starts_run = self.state.epoch == started_at;
            let portions = self.take_portions(starts_run, scratch.path()).await?;
            if portions.is_empty() && !(starts_run && self.is_outdated()) {
                break;
            }
            let next = self.stage_epoch(&portions).await?;
            self.owner.commit(&next)?;
            self.state = next;
            self.publish().await?;
            self.owner.clean(&self.state)?;
        }
        self.owner.clean(&self.state)?;
        Ok(self.summary(started_at))
    }

    async fn take_portions(&self, starts_run: bool, scratch: &std::path::Path) -> Result<Portions> {
        let mut portions = Portions::new();
        let gives_rows =
            |name: &str| self.only_sources.as_ref().is_none_or(|only| only.iter().any(|n| n == name));
        for (name, source) in self.layout.sources(&self.graph).filter(|(name, _)| gives_rows(name)) {
            let stored = self.state.sources.get(name);
            let read_before = stored.map_or(0, |stored| stored.counts.bytes);
            let request = Request {
                position: stored.map(|stored| &stored.position),
                max_bytes: self.graph.epoch_size.unwrap_or(read_before.max(LEAST_EPOCH_BYTES)),
                starts_run,
                consumers: self.layout.consumers(&self.graph, name),
                scratch,
            };
            portions.extend(source.next(request).await?.map(|portion| (name.to_owned(), portion)));
        }
        Ok(portions)
    }

    fn named_tables(&self) -> BTreeMap<String, NamedTable> {
        let sinks = self.graph.sinks.iter().filter(|sink| matches!(sink.destination, Destination::Table));
        let named = sinks.map(|sink| {
            let account = self.graph.tables[&sink.input].schema.column_with_name("account");
            let account_column = account.map(|(_, field)| field.name().clone());
            (sink.name.clone(), NamedTable { history: sink.input.clone(), account_column })
        });
        named.collect()
    }

    fn summary(&self, started_at: u64) -> Summary {
        let sinks = self.graph.sinks.iter().filter_map(|sink| {
            let history = self.state.histories.get(&sink.input)?;
            let written =
                history.files.iter().filter(|file| file.epoch > started_at).map(|file| file.rows).sum();
            Some((sink.name.clone(), written, history.standing_rows()))
        });
        Summary {
            pipeline: self.graph.name.clone(),
            epochs: self.state.epoch - started_at,
            totals: self.tally.totals(),
            sinks: sinks.collect(),
            findings: self.state.findings().map(|(table, count)| (table.to_owned(), count.clone())).collect(),
        }
    }
}
