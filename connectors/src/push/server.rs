//! One listening address, shared by the sources of a pipeline that name it.

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::response::Response;
use secrecy::{ExposeSecret, SecretString};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;
use weir_engine::push_log::{Appended, PushLog};
use weir_engine::{Error, Problem, Result, lock};

use super::{Allowance, AnyProtocol, RETRY_SECONDS, Receipt, Refusal, body};
use crate::listen::{Address, Connections, Lease, Tls, TlsFiles};

/// How long a stop waits for requests in progress.
const GRACE: Duration = Duration::from_secs(5);

/// Half of the usual limit on open files, so that epochs can still open theirs.
static SLOTS: LazyLock<Arc<Semaphore>> = LazyLock::new(|| Arc::new(Semaphore::new(512)));

/// A source, as its server sees it.
pub struct Inlet {
    pub protocol: AnyProtocol,
    pub token: SecretString,
    pub max_body: usize,
    pub timeout: Duration,
    pub tls: Option<TlsFiles>,
    pub log: Arc<PushLog>,
}

enum Phase {
    Bound(TcpListener, Vec<Arc<Inlet>>),
    Serving(oneshot::Sender<()>, JoinHandle<std::io::Result<()>>),
    Closed,
}

pub struct Server {
    pipeline: String,
    configured: SocketAddr,
    pub address: SocketAddr,
    tls: Option<Tls>,
    phase: Mutex<Phase>,
}

impl Server {
    /// Adds `inlet` to the pipeline's server on `address`, which is bound if there is none yet.
    pub async fn join(pipeline: &str, address: SocketAddr, inlet: Arc<Inlet>) -> Result<Arc<Self>> {
        static SERVERS: tokio::sync::Mutex<Vec<Weak<Server>>> = tokio::sync::Mutex::const_new(Vec::new());
        let mut servers = SERVERS.lock().await;
        servers.retain(|server| server.strong_count() > 0);
        for server in servers.iter().filter_map(Weak::upgrade) {
            if (server.pipeline.as_str(), server.configured) == (pipeline, address)
                && let Phase::Bound(_, inlets) = &mut *lock(&server.phase)
            {
                if inlets.iter().any(|other| other.tls != inlet.tls) {
                    return Err(Problem::new(format!("the sources on {address} differ in `tls`")).into());
                }
                inlets.push(inlet);
                return Ok(Arc::clone(&server));
            }
        }
        let tls = inlet.tls.as_ref().map(TlsFiles::load).transpose()?;
        let listener = Address(address).bind().await?;
        let server = Arc::new(Self {
            pipeline: pipeline.to_owned(),
            configured: address,
            address: listener.local_addr().map_err(Error::at(address.to_string()))?,
            tls,
            phase: Mutex::new(Phase::Bound(listener, vec![inlet])),
        });
        servers.push(Arc::downgrade(&server));
        Ok(server)
    }

    /// Call it once every source has joined. Until then clients wait, where an answer could miss a
    /// source or refuse a signal for good.
    pub fn serve(&self) {
        let mut phase = lock(&self.phase);
        *phase = match std::mem::replace(&mut *phase, Phase::Closed) {
            Phase::Bound(listener, inlets) => {
                let patience = inlets.iter().map(|inlet| inlet.timeout).max().unwrap_or_default();
                let router = Router::new().fallback(handle).with_state(Arc::new(inlets));
                let connections = Connections::new(listener, patience, self.tls.clone(), Arc::clone(&SLOTS));
                let (stop, stopped) = oneshot::channel();
                let serving = connections.serve(router, async { stopped.await.unwrap_or_default() });
                Phase::Serving(stop, tokio::spawn(serving))
            }
            other => other,
        };
    }

    pub async fn close(&self) {
        let phase = std::mem::replace(&mut *lock(&self.phase), Phase::Closed);
        if let Phase::Serving(stop, task) = phase {
            drop(stop);
            if timeout(GRACE, task).await.is_err() {
                tracing::warn!("gave up waiting for the clients of {}", self.address);
            }
        }
    }
}

async fn handle(
    State(inlets): State<Arc<Vec<Arc<Inlet>>>>,
    ConnectInfo(lease): ConnectInfo<Lease>,
    request: Request,
) -> Response {
    let (head, mut body) = request.into_parts();
    let Some(any) = inlets.iter().find(|inlet| inlet.protocol.serves(head.uri.path())).or(inlets.first())
    else {
        return crate::http::answer(Err(Refusal::new(StatusCode::NOT_FOUND, "nothing listens here")));
    };
    let outcome = match route(&inlets, &head) {
        Ok(takers) => {
            lease.renew(any.timeout * 2);
            take(takers, &head.headers, &mut body).await
        }
        Err(refusal) => Err(refusal),
    };
    let hint = match &outcome {
        Ok(_) => None,
        Err(refusal) => {
            tracing::debug!("refused a request with {}: {}", refusal.0, refusal.1);
            // A client that waits for leave to send would take reading its body as that leave.
            if !head.headers.contains_key(header::EXPECT) {
                timeout(any.timeout, body::discard(body)).await.ok();
            }
            match refusal.0 {
                StatusCode::UNAUTHORIZED => {
                    Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")))
                }
                StatusCode::METHOD_NOT_ALLOWED => Some((header::ALLOW, HeaderValue::from_static("POST"))),
                _ => refusal.may_pass().then(|| (header::RETRY_AFTER, u16::from(RETRY_SECONDS).into())),
            }
        }
    };
    let mut response = any.protocol.answer(&head.headers, outcome);
    response.headers_mut().extend(hint);
    response
}

/// The sources that accept the request's token and serve its path: at least one.
fn route(inlets: &[Arc<Inlet>], head: &Parts) -> Result<Vec<Arc<Inlet>>, Refusal> {
    let given = head.headers.get(header::AUTHORIZATION).map_or(&[][..], HeaderValue::as_bytes);
    let token = given.split_at_checked(7).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
    let token = token.map_or(&[][..], |(_, token)| token.trim_ascii());
    let accepts = |inlet: &&Arc<Inlet>| bool::from(token.ct_eq(inlet.token.expose_secret().as_bytes()));
    let mut takers: Vec<_> = inlets.iter().filter(accepts).cloned().collect();
    if takers.is_empty() {
        return Err(Refusal::new(
            StatusCode::UNAUTHORIZED,
            "send the source's token as `Authorization: Bearer TOKEN`",
        ));
    }
    takers.retain(|inlet| inlet.protocol.serves(head.uri.path()));
    if takers.is_empty() {
        return Err(Refusal::new(
            StatusCode::NOT_FOUND,
            "no source with this token keeps what is sent to this path",
        ));
    }
    if head.method != Method::POST {
        return Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "send records with POST"));
    }
    Ok(takers)
}

async fn take(takers: Vec<Arc<Inlet>>, headers: &HeaderMap, body: &mut Body) -> Result<Receipt, Refusal> {
    let mut allowance = Allowance::new(takers.iter().map(|inlet| inlet.max_body).min().unwrap_or_default())?;
    let late = |_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body took longer than `timeout` to arrive");
    let bytes = timeout(takers[0].timeout, allowance.receive(body)).await.map_err(late)??;
    let headers = headers.clone();
    // The task holds the allowance to its end, even if the client hangs up.
    let stored = spawn_blocking(move || store(&takers, &headers, &bytes, &mut allowance)).await;
    stored
        .unwrap_or_else(|_| Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the request was interrupted")))
}

fn store(
    takers: &[Arc<Inlet>],
    headers: &HeaderMap,
    body: &[u8],
    allowance: &mut Allowance,
) -> Result<Receipt, Refusal> {
    let protocol = &takers[0].protocol;
    let body = allowance.decompress(headers.get(header::CONTENT_ENCODING), body)?;
    let mut batch = protocol.records(headers, &body, allowance)?;
    let key = headers.get("idempotency-key").map(HeaderValue::as_bytes).filter(|key| !key.is_empty());
    if let Some(key) = key {
        batch.identify(key);
    }
    let full =
        || Refusal::new(StatusCode::TOO_MANY_REQUESTS, "the log is full until the pipeline catches up");
    // Otherwise one source would keep a request that another makes the client send again.
    if takers.len() > 1 && !takers.iter().all(|inlet| inlet.log.has_room_for(&batch)) {
        return Err(full());
    }
    let (batch, mut repeated) = (Arc::new(batch), true);
    for inlet in takers {
        match inlet.log.append(&batch) {
            Appended::Stored => repeated = false,
            Appended::Repeated => {}
            Appended::Full => return Err(full()),
            Appended::Failed => {
                return Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the log cannot be written"));
            }
        }
    }
    Ok(Receipt { records: batch.records(), repeated })
}
