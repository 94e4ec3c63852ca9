//! PanDA, the workload manager, through its API v1.

mod api;
mod columns;
mod connection;
mod source;

use std::sync::Arc;

use chrono::DateTime;
use datafusion::catalog::TableProvider;
use futures::{StreamExt, TryStreamExt, stream};
use weir_engine::{Call, ConnectionFunction, Problem, Registry, Result};

use self::api::{Panda, Records, Scope};
use self::columns::{JOBS, Layout, SITES, TASKS};
use crate::polled;

type Table = Result<Arc<dyn TableProvider>>;

pub fn register(registry: &mut Registry) {
    registry.connection::<connection::PandaConnection>();
    registry.source::<source::PandaSource>();
    let mut add = |name, usage, arguments, table| {
        registry.connection_function(ConnectionFunction { name, usage, arguments, has_labels: false, table });
    };
    add("panda_task", "panda_task('connection', 4001)", 2..=2, |call| Box::pin(async move { task(&call) }));
    add(
        "panda_tasks",
        "panda_tasks('connection', ['User One', 'User Two'], now() - interval '1 day')",
        1..=3,
        |call| Box::pin(async move { tasks(&call) }),
    );
    add("panda_jobs", "panda_jobs('connection', [4001, 4002], unsuccessful => true)", 2..=2, |call| {
        Box::pin(async move { jobs(&call) })
    });
    add("panda_sites", "panda_sites('connection')", 1..=1, |call| Box::pin(async move { sites(&call) }));
}

fn table(
    call: &Call,
    layout: &'static Layout,
    scope: String,
    read: impl Fn(Arc<Panda>) -> Records + Send + Sync + 'static,
) -> Table {
    let panda = Panda::connect(&call.engine, &call.connection)?;
    let note = format!("`{}` gave {scope}", call.connection);
    let is_narrow = scope.contains("only");
    let scan = move |_| {
        let scope = scope.clone();
        read(Arc::clone(&panda)).map(move |records| layout.batch(&records?, &scope)).boxed()
    };
    Ok(if is_narrow {
        polled::table_with_note(note, layout.schema(), scan)
    } else {
        polled::table(note, layout.schema(), scan)
    })
}

fn ids(texts: Vec<String>) -> Result<Vec<u64>> {
    let parse = |text: String| text.parse().map_err(|_| Problem::new(format!("`{text}` is not a task's id")));
    let ids: indexmap::IndexSet<u64> = texts.into_iter().map(parse).collect::<Result<_, _>>()?;
    Ok(ids.into_iter().collect())
}

fn tasks_in(call: &Call, scope: Scope) -> Table {
    table(call, &TASKS, scope.to_string(), move |panda| panda.tasks(scope.clone()))
}

fn task(call: &Call) -> Table {
    tasks_in(call, Scope::Ids(ids(call.required(call.texts(1)?, 1)?)?))
}

fn tasks(call: &Call) -> Table {
    let (users, since) = (call.texts(1)?.or(call.texts("users")?), call.time(2)?.or(call.time("since")?));
    let is_id = |user: &String| user.parse::<u64>().is_ok();
    let scope = match (call.texts("ids")?, users) {
        (Some(given), None) if since.is_none() => Scope::Ids(ids(given)?),
        (None, Some(given)) if since.is_none() && given.iter().any(is_id) => Scope::Ids(ids(given)?),
        (None, users) => Scope::users(users, since.map(DateTime::from_timestamp_nanos))?,
        _ => return Err(Problem::new("give either `ids`, or `users` and `since`").into()),
    };
    tasks_in(call, scope)
}

fn jobs(call: &Call) -> Table {
    let tasks = ids(call.required(call.texts(1)?, 1)?)?;
    let (unsuccessful, recent) =
        (call.boolean("unsuccessful")? == Some(true), call.boolean("recent")? == Some(true));
    table(call, &JOBS, api::job_scope(&tasks, unsuccessful, recent), move |panda| {
        let of_task = move |task| Arc::clone(&panda).jobs(task, unsuccessful, recent);
        stream::iter(tasks.clone()).then(of_task).try_flatten().boxed()
    })
}

fn sites(call: &Call) -> Table {
    table(call, &SITES, api::EVERY_SITE.into(), |panda| {
        stream::once(async move { panda.sites().await }).boxed()
    })
}
