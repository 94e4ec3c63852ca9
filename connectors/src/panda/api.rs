//! Whole listings from an API that cuts them short without saying so.

use std::fmt;
use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};
use futures::stream::{self, BoxStream, StreamExt};
use indexmap::IndexSet;
use reqwest::header::ACCEPT;
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use weir_engine::{Engine, Error, Problem, Result};

use super::columns::time;
use super::connection::PandaConnection;
use crate::net::Endpoint;

pub(super) const EVERY_SITE: &str = "every site";
const UNSUCCESSFUL: [&str; 3] = ["failed", "cancelled", "closed"];
/// The server clamps listings of tasks, and of a task's jobs, to this.
const REACH: TimeDelta = TimeDelta::days(90);
/// The server cuts at this many in no order, so there is no next page to ask for.
const MOST_TASKS: usize = 100_000;
const MOST_DESCRIPTIONS: usize = 5_500;
/// They go in the URL, which Apache limits to 8,190 bytes.
const IDS_IN_A_REQUEST: usize = 250;
const REQUESTS_AT_ONCE: usize = 4;
/// A filter with one of these becomes a pattern over the caller's own tasks.
const PATTERN_MARKS: &str = "^$*+?\\|()";

pub(super) type Records = BoxStream<'static, Result<Vec<Value>>>;

/// Which tasks. The API has no listing of everyone's.
#[derive(Debug, Clone)]
pub(super) enum Scope {
    Ids(Vec<u64>),
    /// `None` is whoever signed in.
    Users(Option<IndexSet<String>>, DateTime<Utc>),
}

impl Scope {
    pub fn users(users: Option<Vec<String>>, since: Option<DateTime<Utc>>) -> Result<Self> {
        let is_plain =
            |user: &&String| !user.contains(|c| PATTERN_MARKS.contains(c)) && !user.ends_with("NULL");
        if let Some(user) = users.iter().flatten().find(|user| !is_plain(user)) {
            let problem = Problem::new(format!("PanDA would not take `{user}` for a user's name"));
            return Err(problem
                .help("write each as its tasks' `user_name`, without patterns")
                .under("users")
                .into());
        }
        let earliest = Utc::now() - REACH;
        if let Some(since) = since.filter(|since| *since < earliest - TimeDelta::minutes(1)) {
            let problem = Problem::new(format!(
                "PanDA lists only the last 90 days, and not back to {}",
                since.date_naive()
            ));
            return Err(problem.help("start later, or ask for tasks by id").under("since").into());
        }
        Ok(Self::Users(users.map(IndexSet::from_iter), since.unwrap_or(earliest)))
    }
}

fn listed(items: impl ExactSizeIterator<Item = impl ToString>) -> String {
    let more = items.len().checked_sub(10).filter(|more| *more > 0).map(|more| format!(" and {more} more"));
    Vec::from_iter(items.take(10).map(|item| item.to_string())).join(", ") + &more.unwrap_or_default()
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ids(ids) => write!(f, "task {}", listed(ids.iter())),
            Self::Users(users, since) => {
                let users = users.as_ref().map_or("the signed-in user".into(), |users| listed(users.iter()));
                write!(f, "only the tasks of {users}, modified since {}", since.format("%F %T UTC"))
            }
        }
    }
}

pub(super) fn job_scope(tasks: &[u64], unsuccessful: bool, recent: bool) -> String {
    let (kind, age) = (
        if unsuccessful { "unsuccessful " } else { "" },
        if recent { ", from the last 90 days only" } else { "" },
    );
    format!("the {kind}jobs of task {}{age}", listed(tasks.iter()))
}

pub(super) fn has_ended(job: &Value) -> bool {
    job["jobStatus"] == "finished" || is_unsuccessful(job)
}

fn is_unsuccessful(job: &Value) -> bool {
    UNSUCCESSFUL.iter().any(|status| job["jobStatus"] == *status)
}

/// The server drops what it fails to read after the cut, so a nearly full list may be a cut one too.
fn may_be_cut(length: usize, limit: usize) -> bool {
    length >= limit - limit / 10
}

pub(super) struct Panda {
    endpoint: Endpoint,
    advice: String,
    trusts_anyone: bool,
}

#[derive(Deserialize)]
struct Envelope {
    success: bool,
    #[serde(default)]
    message: Value,
    #[serde(default)]
    data: Value,
}

impl Panda {
    pub fn connect(engine: &Engine, name: &str) -> Result<Arc<Self>> {
        engine.client(name, || {
            let (access, advice) = engine.connection::<PandaConnection>(name)?.access(name)?;
            Ok(Self { trusts_anyone: access.trusts_anyone, endpoint: Endpoint::new(name, access)?, advice })
        })
    }

    pub fn fingerprint(&self) -> String {
        self.endpoint.fingerprint()
    }

    /// `subject` starts every error.
    async fn get<T: DeserializeOwned>(&self, subject: &str, path: &str, query: &[(&str, &str)]) -> Result<T> {
        let Self { endpoint, advice, .. } = self;
        // With any other value, the answer is written as Python.
        let build = || Ok(endpoint.request(Method::GET, path, query)?.header(ACCEPT, "application/json"));
        let reply = endpoint.exchange(build).await.map_err(|error| match error {
            Error::Unavailable(cause) if cause.contains("peer certificate") => {
                Error::Refused(format!("{subject}: {cause}; check X509_CERT_DIR, or its `ca`"))
            }
            Error::Unavailable(cause) if cause.contains("fatal alert") => {
                Error::Refused(format!("{subject}: {cause}; {advice}"))
            }
            Error::Unavailable(cause) => Error::Unavailable(format!("{subject}: {cause}")),
            other => other,
        })?;
        let refuse = |cause: String| Error::Refused(format!("{subject}: {cause}"));
        let check_url = "check that its `url`, or PANDA_API_URL_SSL, ends in /api/v1";
        match reply.status {
            StatusCode::OK => {}
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                return Err(refuse(format!("{}; {advice}", endpoint.quote(&reply))));
            }
            _ => return Err(refuse(format!("{}; {check_url}", endpoint.quote(&reply)))),
        }
        let foreign = |_| refuse(format!("`{}` does not answer as PanDA does; {check_url}", endpoint.name()));
        let Envelope { success, message, data } = serde_json::from_slice(&reply.body).map_err(foreign)?;
        if success {
            return serde_json::from_value(data).map_err(foreign);
        }
        let message = endpoint.scrub(message.as_str().unwrap_or("no reason"));
        let advice = if message.contains("SSL") { format!("; {advice}") } else { String::new() };
        Err(refuse(format!("`{}` answered: {message:.300}{advice}", endpoint.name())))
    }

    pub async fn whoami(&self) -> Result<String> {
        let user: Value = self.get("signing in", "system/get_user_attributes", &[]).await?;
        let warning =
            if self.trusts_anyone { "; PANDA_VERIFY_HOST=off leaves the server unchecked" } else { "" };
        Ok(format!("signed in as {}{warning}", user["user_dn_clean"].as_str().unwrap_or("an unnamed user")))
    }

    async fn about_task<T: DeserializeOwned>(
        &self,
        task: u64,
        path: &str,
        more: &[(&str, &str)],
    ) -> Result<T> {
        self.get(&format!("task {task}"), path, &[&[("task_id", task.to_string().as_str())], more].concat())
            .await
    }

    async fn task(&self, id: u64) -> Result<Value> {
        self.about_task(id, "task/get_detailed_info", &[]).await
    }

    pub fn tasks(self: Arc<Self>, scope: Scope) -> Records {
        match scope {
            Scope::Ids(ids) => {
                let ask = move |id| {
                    let this = Arc::clone(&self);
                    async move { Ok(vec![this.task(id).await?]) }
                };
                stream::iter(ids).map(ask).buffered(REQUESTS_AT_ONCE).boxed()
            }
            Scope::Users(users, since) => {
                let users = users.map_or(vec![None], |users| users.into_iter().map(Some).collect());
                let ask = move |user| Arc::clone(&self).tasks_of(user, since);
                stream::iter(users).map(ask).buffered(REQUESTS_AT_ONCE).boxed()
            }
        }
    }

    async fn tasks_of(self: Arc<Self>, user: Option<String>, since: DateTime<Utc>) -> Result<Vec<Value>> {
        let subject = format!("the tasks of {}", user.as_deref().unwrap_or("the signed-in user"));
        let filters = user.map_or("{}".into(), |user| serde_json::json!({"userName": user}).to_string());
        let (since, most) = (since.format("%F %T").to_string(), MOST_TASKS.to_string());
        let query = [("since", since.as_str()), ("filters", &filters), ("n_tasks", &most)];
        let tasks: Vec<Value> = self.get(&subject, "task/get_tasks_detailed_info_since", &query).await?;
        if may_be_cut(tasks.len(), MOST_TASKS) {
            return Err(Error::Refused(format!(
                "{subject}: the list may be cut short; give a later `since`"
            )));
        }
        Ok(tasks)
    }

    /// Fails unless they are all of the task's jobs, or `recent` accepts those of the last 90 days.
    pub async fn job_ids(&self, task: u64, recent: bool) -> Result<Vec<u64>> {
        let details = self.task(task).await?;
        let is_old = time(&details["creationDate"]).is_some_and(|created| created < Utc::now() - REACH);
        if is_old && !recent {
            return Err(Error::Refused(format!(
                "task {task} began more than 90 days ago, and PanDA lists no older jobs; set `recent` to true to take the rest"
            )));
        }
        let ids: Vec<u64> = self.about_task(task, "task/get_job_ids", &[]).await?;
        // A failure of the server's database is an empty success.
        if ids.is_empty() && !is_old && details["nFilesFinished"].as_u64() > Some(0) {
            return Err(Error::Unavailable(format!(
                "task {task} has finished files, but PanDA listed no jobs"
            )));
        }
        Ok(ids)
    }

    pub async fn jobs(self: Arc<Self>, task: u64, unsuccessful: bool, recent: bool) -> Result<Records> {
        let ids = self.job_ids(task, recent).await?;
        if !unsuccessful {
            return Ok(self.describe(task, ids));
        }
        let jobs: Vec<Value> =
            self.about_task(task, "task/get_job_descriptions", &[("unsuccessful_only", "True")]).await?;
        if !may_be_cut(jobs.len(), MOST_DESCRIPTIONS) {
            return Ok(stream::iter([Ok(jobs)]).boxed());
        }
        Ok(self
            .describe(task, ids)
            .map(|jobs| Ok(jobs?.into_iter().filter(is_unsuccessful).collect()))
            .boxed())
    }

    /// In the order of `ids`.
    pub fn describe(self: Arc<Self>, task: u64, ids: Vec<u64>) -> Records {
        let ask = move |ids: Vec<u64>| {
            let this = Arc::clone(&self);
            async move {
                let texts = Vec::from_iter(ids.iter().map(u64::to_string));
                let query = Vec::from_iter(texts.iter().map(|id| ("job_ids", id.as_str())));
                let jobs: Vec<Value> =
                    this.get(&format!("task {task}"), "job/get_description_incl_archive", &query).await?;
                match (0..ids.len())
                    .find(|index| jobs.get(*index).is_none_or(|job| job["PandaID"] != ids[*index]))
                {
                    Some(index) => Err(Error::Unavailable(format!(
                        "task {task}: PanDA lists job {}, but did not describe it",
                        ids[index]
                    ))),
                    None => Ok(jobs),
                }
            }
        };
        stream::iter(ids).chunks(IDS_IN_A_REQUEST).map(ask).buffered(REQUESTS_AT_ONCE).boxed()
    }

    pub async fn sites(&self) -> Result<Vec<Value>> {
        // The default is analysis sites only.
        let sites: std::collections::BTreeMap<String, Value> =
            self.get("the sites", "metaconfig/get_site_specs", &[("type", "all")]).await?;
        Ok(sites.into_values().collect())
    }
}
