//! Listening for clients: with or without TLS, for a bounded number of connections, and only briefly
//! for one that shows no token.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::Pin;
use std::str::FromStr;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use axum::extract::connect_info::Connected;
use axum::serve::{IncomingStream, Listener};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, Sleep, sleep_until};
use tokio_rustls::{Accept, TlsAcceptor};
use weir_engine::config::ConfigPath;
use weir_engine::{Error, Problem, Result, config_from_text, lock};

/// Longer than clients usually keep an idle connection, so that they are the ones to close it.
const IDLE: Duration = Duration::from_mins(5);

/// An address to listen on: `127.0.0.1:4380`, `[::]:4380`, or only a port, for loopback.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address(pub SocketAddr);

impl Address {
    pub fn loopback(port: u16) -> Self {
        Self((Ipv4Addr::LOCALHOST, port).into())
    }

    pub async fn bind(self) -> Result<TcpListener> {
        let failed = |source| Error::Io { context: format!("listening on {}", self.0), source };
        TcpListener::bind(self.0).await.map_err(failed)
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let port = text.strip_prefix("localhost:").unwrap_or(text).parse().map(Self::loopback);
        port.or_else(|_| text.parse().map(Self))
            .map_err(|_| format!("`{text}` is neither a port nor an address such as 127.0.0.1:4380"))
    }
}

config_from_text!(Address);

pub fn warn_if_exposed(address: SocketAddr, has_tls: bool) {
    if !has_tls && !address.ip().is_loopback() {
        tracing::warn!("{address} is served without TLS, so anyone on the way can read its tokens");
    }
}

/// The PEM files that a listener serves TLS with.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TlsFiles {
    /// The server's certificate, followed by the rest of its chain.
    pub certificate: ConfigPath,
    /// Its private key.
    pub key: ConfigPath,
}

#[derive(Clone)]
pub struct Tls(TlsAcceptor);

impl TlsFiles {
    pub fn load(&self) -> Result<Tls> {
        let read = |path: &ConfigPath| std::fs::read(path.resolve()).map_err(Error::at(path.resolve()));
        let lacks = |path: &ConfigPath, what| Problem::new(format!("{} holds no {what} in PEM", path.text));
        let chain: Option<Vec<_>> =
            CertificateDer::pem_slice_iter(&read(&self.certificate)?).map(Result::ok).collect();
        let chain =
            chain.filter(|chain| !chain.is_empty()).ok_or_else(|| lacks(&self.certificate, "certificate"))?;
        let key = PrivateKeyDer::from_pem_slice(&read(&self.key)?);
        let key = key.map_err(|_| lacks(&self.key, "unencrypted private key"))?;
        let mut config = rustls::ServerConfig::builder_with_provider(crate::tls_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(|error| {
                Problem::new(format!("cannot serve TLS with this certificate and key: {error}"))
            })?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Tls(Arc::new(config).into()))
    }
}

/// When a connection will be closed. Handlers get it as their `ConnectInfo`.
#[derive(Debug, Clone)]
pub struct Lease {
    pub peer: SocketAddr,
    end: Arc<Mutex<Instant>>,
}

impl Lease {
    /// Leaves room for a request that takes up to `timeout`, and for a pause after it.
    pub fn renew(&self, timeout: Duration) {
        *lock(&self.end) = Instant::now() + timeout + IDLE;
    }
}

impl Connected<IncomingStream<'_, Connections>> for Lease {
    fn connect_info(stream: IncomingStream<'_, Connections>) -> Self {
        stream.io().lease.clone()
    }
}

pub struct Connections {
    listener: TcpListener,
    timeout: Duration,
    tls: Option<Tls>,
    slots: Arc<Semaphore>,
}

impl Connections {
    /// Each connection takes one of `slots`, and is closed after `timeout` unless its lease is renewed.
    pub fn new(listener: TcpListener, timeout: Duration, tls: Option<Tls>, slots: Arc<Semaphore>) -> Self {
        Self { listener, timeout, tls, slots }
    }

    /// Speaks HTTP/1 and HTTP/2 until `stop`, and then waits for the requests in progress.
    pub async fn serve(
        self,
        routes: Router,
        stop: impl Future<Output = ()> + Send + 'static,
    ) -> io::Result<()> {
        axum::serve(self, routes.into_make_service_with_connect_info::<Lease>())
            .with_graceful_shutdown(stop)
            .await
    }
}

impl Listener for Connections {
    type Io = Connection;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Connection, Self::Addr) {
        let (stream, peer) = Listener::accept(&mut self.listener).await;
        let slot = Arc::clone(&self.slots).acquire_owned().await.ok();
        stream.set_nodelay(true).ok();
        let end = Instant::now() + self.timeout;
        let lease = Lease { peer, end: Arc::new(Mutex::new(end)) };
        let stream = match &self.tls {
            Some(Tls(acceptor)) => Stream::Greeting(Box::new(acceptor.accept(stream))),
            None => Stream::Open(Box::pin(stream)),
        };
        (Connection { stream, lease, alarm: Box::pin(sleep_until(end)), _slot: slot }, peer)
    }

    fn local_addr(&self) -> io::Result<Self::Addr> {
        self.listener.local_addr()
    }
}

trait Duplex: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Duplex for T {}

enum Stream {
    /// The TLS handshake is the connection's own first job, so a slow one holds up no other.
    Greeting(Box<Accept<TcpStream>>),
    Open(Pin<Box<dyn Duplex>>),
    Failed,
}

pub struct Connection {
    stream: Stream,
    lease: Lease,
    alarm: Pin<Box<Sleep>>,
    _slot: Option<OwnedSemaphorePermit>,
}

type Polled<T> = Poll<io::Result<T>>;

impl Connection {
    fn stream(&mut self, context: &mut Context<'_>) -> Polled<Pin<&mut dyn Duplex>> {
        while self.alarm.as_mut().poll(context).is_ready() {
            let end = *lock(&self.lease.end);
            if end <= Instant::now() {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            self.alarm.as_mut().reset(end);
        }
        if let Stream::Greeting(handshake) = &mut self.stream {
            let greeted = ready!(Pin::new(&mut **handshake).poll(context));
            self.stream = greeted.map_or(Stream::Failed, |stream| Stream::Open(Box::pin(stream)));
        }
        Poll::Ready(match &mut self.stream {
            Stream::Open(stream) => Ok(stream.as_mut()),
            _ => Err(io::ErrorKind::ConnectionAborted.into()),
        })
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Polled<()> {
        ready!(self.stream(context))?.poll_read(context, into)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Polled<usize> {
        ready!(self.stream(context))?.poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[io::IoSlice<'_>],
    ) -> Polled<usize> {
        ready!(self.stream(context))?.poll_write_vectored(context, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled<()> {
        ready!(self.stream(context))?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled<()> {
        ready!(self.stream(context))?.poll_shutdown(context)
    }
}
