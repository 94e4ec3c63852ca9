//! Follows pipelines side by side, and starts again any that fails.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};
use weir_engine::pipeline::Pipeline;
use weir_engine::run::{Mode, Run};
use weir_engine::store::Store;
use weir_engine::{Engine, Error, Problem, Result, Source};

const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub struct Followed {
    /// What to call it until its file has been read.
    pub name: String,
    /// Called for each start, so that a mended file takes effect.
    pub load: Box<dyn Fn() -> Result<(Engine, Pipeline)> + Send + Sync>,
}

#[derive(Clone)]
pub(crate) enum Phase {
    Starting,
    Following(Vec<Inlet>),
    /// `is_mistake` if its configuration has kept it from ever starting.
    Failed {
        error: String,
        is_mistake: bool,
    },
}

/// A source that takes rows from the server's clients.
#[derive(Clone)]
pub(crate) struct Inlet {
    pub pipeline: String,
    pub name: String,
    pub source: Arc<dyn Source>,
}

pub(crate) struct Pipelines(watch::Sender<Vec<(String, Phase)>>);

impl Pipelines {
    /// The tasks end once `stop` is true and the epochs in progress are committed.
    pub fn follow(
        store: &Store,
        all: Vec<Followed>,
        stop: &watch::Receiver<bool>,
    ) -> (Arc<Self>, JoinSet<()>) {
        let phases = all.iter().map(|followed| (followed.name.clone(), Phase::Starting));
        let (this, mut tasks) = (Arc::new(Self(watch::Sender::new(phases.collect()))), JoinSet::new());
        for (index, followed) in all.into_iter().enumerate() {
            let (all, store, stop) = (Arc::clone(&this), store.clone(), stop.clone());
            tasks.spawn(Arc::new(Keeper { all, index, followed, store, stop }).keep());
        }
        (this, tasks)
    }

    pub fn phases(&self) -> Vec<(String, Phase)> {
        self.0.borrow().clone()
    }

    pub fn inlets(&self) -> Vec<Inlet> {
        let inlets = self.phases().into_iter().flat_map(|(_, phase)| match phase {
            Phase::Following(inlets) => inlets,
            _ => Vec::new(),
        });
        inlets.collect()
    }

    /// Waits until each has started or failed.
    async fn settled(&self) -> Vec<(String, Phase)> {
        let is_settled = |all: &Vec<(String, Phase)>| !all.iter().any(|(_, p)| matches!(p, Phase::Starting));
        self.0.subscribe().wait_for(is_settled).await.map(|all| all.clone()).unwrap_or_default()
    }

    pub async fn first_failure(&self) -> Option<String> {
        self.settled().await.into_iter().find_map(|(_, phase)| match phase {
            Phase::Failed { error, .. } => Some(error),
            _ => None,
        })
    }

    /// Returns only if there are pipelines, and every one is misconfigured from the start.
    pub async fn all_mistaken(&self) -> Error {
        let all = self.settled().await;
        if all.is_empty()
            || !all.iter().all(|(_, phase)| matches!(phase, Phase::Failed { is_mistake: true, .. }))
        {
            std::future::pending::<()>().await;
        }
        Problem::new("no pipeline can start").help("`weir check PIPELINE --follow` shows its mistakes").into()
    }
}

struct Keeper {
    all: Arc<Pipelines>,
    index: usize,
    followed: Followed,
    store: Store,
    stop: watch::Receiver<bool>,
}

impl Keeper {
    async fn keep(self: Arc<Self>) {
        let mut pause = FIRST_PAUSE;
        loop {
            let (this, started) = (Arc::clone(&self), Instant::now());
            // A run waits for the disk between its steps, so it has a thread of its own.
            let run = spawn_blocking(move || Handle::current().block_on(this.run())).await;
            let Err(error) = run.unwrap_or_else(|panic| Err(Error::Internal(panic.to_string()))) else {
                return;
            };
            pause = if started.elapsed() > LONGEST_PAUSE { FIRST_PAUSE } else { pause };
            self.change(|(name, phase)| {
                for line in format!("`{name}` failed, and starts again in {pause:?}: {error}").lines() {
                    tracing::error!("{}", line.escape_debug());
                }
                let is_mistake = error.is_misuse() && matches!(phase, Phase::Starting);
                *phase = Phase::Failed { error: error.to_string(), is_mistake };
            });
            if tokio::time::timeout(pause, super::stopped(self.stop.clone())).await.is_ok() {
                return;
            }
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    async fn run(&self) -> Result<()> {
        let (engine, mut pipeline) = (self.followed.load)()?;
        pipeline.following = true;
        self.change(|(name, _)| name.clone_from(&pipeline.name));
        let run = Run::start(&engine, &self.store, &pipeline, Mode::Resume).await?;
        let opened = |sources: Vec<(String, Arc<dyn Source>)>| {
            let sources = sources.into_iter().filter(|(_, source)| source.takes_rows());
            let inlets =
                sources.map(|(name, source)| Inlet { pipeline: pipeline.name.clone(), name, source });
            self.change(|(_, phase)| *phase = Phase::Following(inlets.collect()));
        };
        run.follow(self.stop.clone(), opened).await.map(drop)
    }

    fn change(&self, change: impl FnOnce(&mut (String, Phase))) {
        self.all.0.send_modify(|all| change(&mut all[self.index]));
    }
}
