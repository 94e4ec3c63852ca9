//! `weir serve`. Pipelines run on the caller's threads; the network and queries each get their own.

mod audit;
mod authentication;
mod bounded;
pub(crate) mod failure;
mod joining;
mod memory;
mod metrics;
mod pipelines;
mod plain;
pub(crate) mod queries;
mod statement;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use tokio::net::TcpListener;
use tokio::runtime::{Handle, Runtime};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
pub use weir_connectors::listen::{Address, TlsFiles};
use weir_connectors::listen::{Connections, Tls};
use weir_engine::push_log::write_durably;
use weir_engine::store::Store;
use weir_engine::{Engine, Error, Result};

use self::audit::Audit;
pub(crate) use self::audit::Progress;
pub(crate) use self::authentication::{Caller, authenticate};
use self::metrics::Metrics;
pub use self::pipelines::Followed;
pub(crate) use self::pipelines::{Inlet, Phase, Pipelines};
pub use self::queries::Limits;
use self::queries::Queries;
pub(crate) use self::statement::{MAX_SQL_BYTES, Parameters, READ_ONLY};
use crate::access::Tokens;

/// With the 512 of push sources, this leaves epochs some of the usual 1,024 open files.
const MAX_CONNECTIONS: usize = 384;
/// How long a connection may take to show a token.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long a stop waits for queries in progress.
const GRACE: Duration = Duration::from_secs(5);
/// Dropping a deeply nested statement recurses. Only the pages that are used cost memory.
const QUERY_STACK: usize = 128 << 20;

pub struct Options {
    pub flight: Address,
    pub http: Address,
    pub tls: Option<Tls>,
    pub limits: Limits,
}

/// What every protocol shares.
pub(crate) struct Server {
    pub store: Store,
    pub tokens: Tokens,
    pub queries: Arc<Queries>,
    pub pipelines: Arc<Pipelines>,
    pub metrics: Arc<Metrics>,
    pub stop: watch::Receiver<bool>,
}

/// A runtime that can be dropped inside another.
struct Threads(Option<Runtime>);

impl Threads {
    fn start(name: &str, stack: usize) -> Result<(Self, Handle)> {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.thread_name(name).thread_stack_size(stack).enable_all().build();
        let runtime = runtime.map_err(Error::at("starting threads"))?;
        let handle = runtime.handle().clone();
        Ok((Self(Some(runtime)), handle))
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// Serves until `stop` turns true.
pub async fn serve(
    engine: &Engine,
    store: &Store,
    followed: Vec<Followed>,
    options: Options,
    stop: watch::Receiver<bool>,
) -> Result<()> {
    let (_network_threads, network) = Threads::start("network", 8 << 20)?;
    let (query_threads, queries) = Threads::start("query", QUERY_STACK)?;
    let (tokens, metrics) = (Tokens::of(store), Arc::<Metrics>::default());
    let (audit, auditor) = Audit::start(engine, store).await?;
    let queries = Queries::new(engine, store, options.limits, queries, audit, Arc::clone(&metrics))?;
    let (flight, http) = (bind(&network, options.flight).await?, bind(&network, options.http).await?);
    announce(store, &flight, &http, options.tls.is_some())?;
    if tokens.list()?.is_empty() {
        tracing::warn!(
            "there is no token yet, so nobody can connect; make one with `weir token create NAME`"
        );
    }

    let (pipelines, mut following) = Pipelines::follow(store, followed, &stop);
    let (store, queries) = (store.clone(), Arc::new(queries));
    let server = Arc::new(Server { store, tokens, queries, pipelines, metrics, stop: stop.clone() });
    let flight_routes = crate::flight::router(&server);
    let http_routes = crate::http::router(&server).merge(flight_routes.clone());
    let (slots, mut listeners) = (Arc::new(Semaphore::new(MAX_CONNECTIONS)), JoinSet::new());
    for (listener, routes) in [(flight, flight_routes), (http, http_routes)] {
        let connections = Connections::new(listener, PATIENCE, options.tls.clone(), Arc::clone(&slots));
        listeners.spawn_on(answer(connections, routes, stop.clone()), &network);
    }

    tokio::select! {
        () = stopped(stop) => {}
        mistakes = server.pipelines.all_mistaken() => return Err(mistakes),
    }
    tokio::time::timeout(GRACE, listeners.join_all()).await.ok();
    while following.join_next().await.is_some() {}
    // This ends the queries that are left, which then leave their rows too.
    drop(query_threads);
    auditor.finish().await
}

async fn stopped(mut stop: watch::Receiver<bool>) {
    stop.wait_for(|stop| *stop).await.ok();
}

async fn answer(connections: Connections, routes: Router, stop: watch::Receiver<bool>) {
    if let Err(error) = connections.serve(routes, stopped(stop)).await {
        tracing::error!("stopped listening: {error}");
    }
}

/// A socket is polled by the runtime that opened it.
async fn bind(network: &Handle, address: Address) -> Result<TcpListener> {
    network.spawn(address.bind()).await.map_err(|error| Error::Internal(error.to_string()))?
}

fn announce(store: &Store, flight: &TcpListener, http: &TcpListener, tls: bool) -> Result<()> {
    let (grpc, web) = if tls { ("grpc+tls", "https") } else { ("grpc", "http") };
    let mut lines = String::new();
    for (what, scheme, listener) in [("Flight SQL", grpc, flight), ("HTTP", web, http)] {
        let address = listener.local_addr().map_err(Error::at(what))?;
        tracing::info!("{what} listens on {scheme}://{address}");
        weir_connectors::listen::warn_if_exposed(address, tls);
        lines += &format!("{scheme}://{address}\n");
    }
    write_durably(&store.private_folder("server")?.join("address"), lines.as_bytes())
}
