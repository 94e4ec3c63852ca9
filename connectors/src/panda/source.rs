//! The `panda` source: each change of a task, each job once it has ended, or the sites as they stand.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use chrono::{DateTime, TimeDelta, Utc};
use datafusion::prelude::SessionContext;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use weir_engine::config::{Duration, OneOrMany};
use weir_engine::store::fingerprint;
use weir_engine::{Engine, Error, Problem, Result, Source, SourceConfig, lock, outside};

use super::api::{self, Panda, Scope};
use super::columns::{JOBS, Layout, SITES, TASKS};
use crate::polled::{self, Feed, Piece};

const DEFAULT_INTERVAL: Duration = Duration(std::time::Duration::from_mins(1));
/// A change can show up later than the time that it bears, so each look goes back this far.
const OVERLAP: TimeDelta = TimeDelta::hours(2);
/// Jobs appear nearly in the order of their ids. This many of the newest are remembered one by one.
const REMEMBERED_JOBS: usize = 1_000;

/// Reads PanDA's tasks, jobs or sites.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PandaSource {
    /// A `panda` connection of `weir.yaml`.
    connection: String,
    /// `tasks` gives a row for each change that it sees, `jobs` one for each job that has ended, and `sites` replaces its rows.
    table: Table,
    /// The ids of the tasks. `jobs` needs them.
    #[serde(default)]
    tasks: OneOrMany<u64>,
    /// Whose tasks, in place of ids. The default is whoever signs in.
    users: Option<OneOrMany<String>>,
    /// Where the first run starts among those tasks: a time, or SQL such as `now() - interval '1 day'`. The default and the most is 90 days ago.
    since: Option<String>,
    /// Whether to take a task that began more than 90 days ago, whose older jobs PanDA does not list.
    #[serde(default)]
    recent: bool,
    /// How often to ask while followed. The default is 1m.
    every: Option<Duration>,
    #[serde(skip)]
    test_records: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Table {
    Tasks,
    Jobs,
    Sites,
}

impl Table {
    fn layout(self) -> &'static Layout {
        match self {
            Self::Tasks => &TASKS,
            Self::Jobs => &JOBS,
            Self::Sites => &SITES,
        }
    }
}

#[async_trait]
impl SourceConfig for PandaSource {
    const TYPE: &'static str = "panda";

    async fn build(mut self, name: &str, session: &SessionContext) -> Result<Arc<dyn Source>> {
        let (has_ids, has_users) = (!self.tasks.0.is_empty(), self.users.is_some() || self.since.is_some());
        let mistake = match self.table {
            Table::Tasks if has_ids && has_users => Some("give either `tasks`, or `users` and `since`"),
            Table::Jobs if !has_ids || has_users => {
                Some("`jobs` needs the ids in `tasks`, and no `users` or `since`")
            }
            Table::Sites if has_ids || has_users => Some("`sites` takes no `tasks`, `users` or `since`"),
            _ => None,
        };
        if let Some(mistake) = mistake {
            return Err(Problem::new(mistake).under("table").into());
        }
        if let Some(path) = &self.test_records {
            return polled::records(name, session, path, Some(self.table.layout().schema())).await;
        }
        let since = match &self.since {
            Some(text) => {
                Some(DateTime::from_timestamp_nanos(outside::moment(session, text, "since").await?))
            }
            None => None,
        };
        self.tasks.0 = Vec::from_iter(BTreeSet::from_iter(self.tasks.0));
        Scope::users(self.users.clone().map(|users| users.0), None)?;
        let (panda, every) = (Panda::connect(&*Engine::of(session)?, &self.connection)?, self.every);
        Ok(polled::source(name, Watch { panda, since, config: self }, every.or(Some(DEFAULT_INTERVAL))))
    }

    fn for_test(self, records: &Path) -> Self {
        Self { test_records: Some(records.to_owned()), ..self }
    }
}

struct Watch {
    panda: Arc<Panda>,
    since: Option<DateTime<Utc>>,
    config: PandaSource,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Cursor {
    /// Where the next listing starts, by user. Whoever signs in has the empty name.
    since: BTreeMap<String, DateTime<Utc>>,
    /// A digest of each task that the next listing may repeat, or of all the sites.
    digests: BTreeMap<u64, String>,
    jobs: BTreeMap<u64, Taken>,
}

/// A task's jobs that were given: those in `given`, and those up to `floor` that are not `open`.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Taken {
    floor: u64,
    given: BTreeSet<u64>,
    open: BTreeSet<u64>,
}

impl Taken {
    fn lacks(&self, id: u64) -> bool {
        self.open.contains(&id) || (id > self.floor && !self.given.contains(&id))
    }

    /// Jobs must come in the order of their ids.
    fn note(&mut self, id: u64, has_ended: bool) {
        if !has_ended {
            self.open.insert(id);
            return;
        }
        self.open.remove(&id);
        self.given.extend((id > self.floor).then_some(id));
        if self.given.len() > REMEMBERED_JOBS {
            self.floor = self.given.pop_first().unwrap_or(self.floor);
        }
    }
}

type Pieces = BoxStream<'static, Result<Piece<Cursor>>>;

fn at_once(pieces: impl IntoIterator<Item = Piece<Cursor>, IntoIter: Send + 'static>) -> Pieces {
    stream::iter(pieces).map(Ok).boxed()
}

impl Watch {
    fn scopes(&self, cursor: &Cursor) -> Result<Vec<(String, Scope)>> {
        if !self.config.tasks.0.is_empty() {
            return Ok(vec![(String::new(), Scope::Ids(self.config.tasks.0.clone()))]);
        }
        let users = self.config.users.iter().flat_map(|users| &users.0).map(|user| Some(vec![user.clone()]));
        let scope = |user: Option<Vec<String>>| {
            let name = user.clone().unwrap_or_default().concat();
            let since = cursor.since.get(&name).copied().or(self.since);
            Ok((name, Scope::users(user, since).map_err(|error| Error::Refused(error.to_string()))?))
        };
        users.chain(self.config.users.is_none().then_some(None)).map(scope).collect()
    }

    async fn tasks(&self, earlier: Cursor) -> Result<Pieces> {
        let (mut next, mut pieces) = (Cursor::default(), Vec::new());
        for (user, scope) in self.scopes(&earlier)? {
            let since = match &scope {
                Scope::Users(_, since) => Some((Utc::now() - OVERLAP).max(*since)),
                Scope::Ids(_) => None,
            };
            let (text, mut changed) = (scope.to_string(), Vec::new());
            for task in Arc::clone(&self.panda).tasks(scope).try_concat().await? {
                let (id, digest) =
                    (task["jediTaskID"].as_u64().unwrap_or_default(), fingerprint([&*task.to_string()]));
                let is_known =
                    [&earlier, &next].iter().any(|cursor| cursor.digests.get(&id) == Some(&digest));
                // The server is asked in whole seconds.
                let modified = super::columns::time(&task["modificationTime"]);
                if since
                    .zip(modified)
                    .is_none_or(|(since, modified)| modified.timestamp() >= since.timestamp())
                {
                    next.digests.insert(id, digest);
                }
                changed.extend((!is_known).then_some(task));
            }
            next.since.extend(since.map(|since| (user, since)));
            pieces.push(Piece::Rows(TASKS.batch(&changed, &text)?));
        }
        Ok(at_once(pieces.into_iter().chain([Piece::Cursor(next)])))
    }

    async fn jobs(self: Arc<Self>, task: u64, cursor: Arc<Mutex<Cursor>>) -> Result<Pieces> {
        let taken = lock(&cursor).jobs.get(&task).cloned();
        // A task that has been watched since it was young has had no job age unseen.
        let mut ids = self.panda.job_ids(task, self.config.recent || taken.is_some()).await?;
        ids.retain(|id| taken.as_ref().is_none_or(|taken| taken.lacks(*id)));
        ids.sort_unstable();
        let scope = api::job_scope(&[task], false, self.config.recent);
        let step = move |mut jobs: Vec<Value>| {
            let mut cursor = lock(&cursor);
            let taken = cursor.jobs.entry(task).or_default();
            jobs.iter()
                .for_each(|job| taken.note(job["PandaID"].as_u64().unwrap_or_default(), api::has_ended(job)));
            jobs.retain(api::has_ended);
            Ok(at_once([Piece::Rows(JOBS.batch(&jobs, &scope)?), Piece::Cursor(cursor.clone())]))
        };
        let described = Arc::clone(&self.panda).describe(task, ids);
        Ok(described.map(move |jobs| jobs.and_then(&step)).try_flatten().boxed())
    }

    async fn sites(&self, earlier: Cursor) -> Result<Pieces> {
        let sites = self.panda.sites().await?;
        let digests = BTreeMap::from([(0, fingerprint([&*Value::from(sites.clone()).to_string()]))]);
        if digests == earlier.digests {
            return Ok(at_once([]));
        }
        let restart = (!earlier.digests.is_empty()).then_some(Piece::Restart);
        let rest = [
            Piece::Rows(SITES.batch(&sites, api::EVERY_SITE)?),
            Piece::Cursor(Cursor { digests, ..earlier }),
        ];
        Ok(at_once(restart.into_iter().chain(rest)))
    }
}

impl Feed for Watch {
    type Cursor = Cursor;

    fn schema(&self) -> SchemaRef {
        self.config.table.layout().schema()
    }

    fn fingerprint(&self) -> String {
        format!("{:?} {}", self.config.table, self.panda.fingerprint())
    }

    fn after(self: Arc<Self>, cursor: Option<Cursor>) -> Pieces {
        let cursor = cursor.unwrap_or_default();
        match self.config.table {
            Table::Tasks => stream::once(async move { self.tasks(cursor).await }).try_flatten().boxed(),
            Table::Sites => stream::once(async move { self.sites(cursor).await }).try_flatten().boxed(),
            Table::Jobs => {
                let (tasks, cursor) =
                    (stream::iter(self.config.tasks.0.clone()), Arc::new(Mutex::new(cursor)));
                tasks
                    .then(move |task| Arc::clone(&self).jobs(task, Arc::clone(&cursor)))
                    .try_flatten()
                    .boxed()
            }
        }
    }
}
