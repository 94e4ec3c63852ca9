//! Bounds how many connections are open, and for how long one that shows no token stays so.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::extract::connect_info::Connected;
use axum::serve::{IncomingStream, Listener};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, Sleep, sleep_until};
use weir_engine::lock;

/// Half of the usual limit on open files, so that epochs can still open theirs.
const MAX_CONNECTIONS: usize = 512;
/// Longer than clients usually keep an idle connection, so that they are the ones to close it.
const IDLE: Duration = Duration::from_mins(5);

/// When a connection will be closed.
#[derive(Debug, Clone)]
pub struct Lease(Arc<Mutex<Instant>>);

impl Lease {
    /// Leaves room for a request that takes up to `timeout`, and for a pause after it.
    pub fn renew(&self, timeout: Duration) {
        *lock(&self.0) = Instant::now() + timeout + IDLE;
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
}

impl Connections {
    pub fn new(listener: TcpListener, timeout: Duration) -> Self {
        Self { listener, timeout }
    }
}

impl Listener for Connections {
    type Io = Connection;
    type Addr = std::net::SocketAddr;

    async fn accept(&mut self) -> (Connection, Self::Addr) {
        static SLOTS: std::sync::LazyLock<Arc<Semaphore>> =
            std::sync::LazyLock::new(|| Arc::new(Semaphore::new(MAX_CONNECTIONS)));
        let (stream, peer) = Listener::accept(&mut self.listener).await;
        let slot = Arc::clone(&SLOTS).acquire_owned().await.ok();
        stream.set_nodelay(true).ok();
        let end = Instant::now() + self.timeout;
        let lease = Lease(Arc::new(Mutex::new(end)));
        (Connection { stream, lease, alarm: Box::pin(sleep_until(end)), _slot: slot }, peer)
    }

    fn local_addr(&self) -> io::Result<Self::Addr> {
        self.listener.local_addr()
    }
}

pub struct Connection {
    stream: TcpStream,
    lease: Lease,
    alarm: Pin<Box<Sleep>>,
    _slot: Option<OwnedSemaphorePermit>,
}

impl Connection {
    fn stream(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut TcpStream>> {
        while self.alarm.as_mut().poll(context).is_ready() {
            let end = *lock(&self.lease.0);
            if end <= Instant::now() {
                return Err(io::ErrorKind::TimedOut.into());
            }
            self.alarm.as_mut().reset(end);
        }
        Ok(Pin::new(&mut self.stream))
    }
}

type Polled<T> = Poll<io::Result<T>>;

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Polled<()> {
        self.stream(context)?.poll_read(context, into)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Polled<usize> {
        self.stream(context)?.poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled<()> {
        self.stream(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled<()> {
        self.stream(context)?.poll_shutdown(context)
    }
}
