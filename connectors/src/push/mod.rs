//! What the `http` and `otlp` sources share: a listener, a token, limits and the durable log.

mod body;
mod ingest;
mod server;
mod source;
mod table;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time;

use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use weir_engine::config::{Duration, OneOrMany, Size};
use weir_engine::push_log::Batch;
use weir_engine::{Error, Problem, Result, Secret};

pub use self::body::Allowance;
pub use self::ingest::FlightSource;
pub use self::source::PushSource;
use crate::dialects::MAX_RECORD_BYTES;
pub use crate::listen::Address;
use crate::listen::TlsFiles;

/// How long a client that was turned away is asked to wait.
pub const RETRY_SECONDS: u8 = 1;

/// Wraps a push source's config struct, adding the keys of the listener and the log, and those of
/// `with_decoding!`.
macro_rules! with_listening {
    ($(#[$doc:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $crate::messages::with_decoding! {
            $(#[$doc])*
            pub struct $name {
                $($fields)*
                /// What clients must send as `Authorization: Bearer TOKEN`.
                token: weir_engine::Secret,
                /// Serves TLS, and nothing else, with these files. Sources on one address need the same.
                tls: Option<$crate::listen::TlsFiles>,
                /// The largest request, before and after decompression. The default is 16MiB, and the most 64MiB.
                max_body: Option<weir_engine::config::Size>,
                /// How long a client may take to send a request's head, and again its body. The default is 30s.
                timeout: Option<weir_engine::config::Duration>,
                /// How much may wait on disk for a commit before clients are told to retry. The default is 1GiB.
                log_size: Option<weir_engine::config::Size>,
                /// How long rejected records are kept for `weir replay`. The default is 7d.
                quarantine: Option<weir_engine::config::Duration>,
            }
        }

        impl $name {
            fn listening(&self, default_ports: &[u16]) -> weir_engine::Result<$crate::push::Listening> {
                let default = || default_ports.iter().copied().map($crate::push::Address::loopback).collect();
                let addresses = self.listen.clone().unwrap_or_else(|| weir_engine::config::OneOrMany(default()));
                let Self { max_body, timeout, log_size, quarantine, .. } = *self;
                let logging = $crate::push::Logging::new(log_size, quarantine);
                $crate::push::Listening::new(addresses, &self.token, self.tls.clone(), max_body, timeout, logging)
            }
        }
    };
}
pub(crate) use with_listening;

#[derive(Clone, Copy)]
pub struct Logging {
    log_size: u64,
    quarantine: time::Duration,
}

impl Logging {
    pub fn new(log_size: Option<Size>, quarantine: Option<Duration>) -> Self {
        Self {
            log_size: log_size.map_or(1 << 30, |size| size.0),
            quarantine: quarantine.map_or(time::Duration::from_hours(7 * 24), |quarantine| quarantine.0),
        }
    }
}

pub struct Listening {
    addresses: Vec<SocketAddr>,
    token: Secret,
    max_body: usize,
    timeout: time::Duration,
    tls: Option<TlsFiles>,
    logging: Logging,
}

impl Listening {
    pub fn new(
        addresses: OneOrMany<Address>,
        token: &Secret,
        tls: Option<TlsFiles>,
        max_body: Option<Size>,
        timeout: Option<Duration>,
        logging: Logging,
    ) -> Result<Self> {
        let mut addresses: Vec<SocketAddr> = addresses.0.into_iter().map(|address| address.0).collect();
        addresses.sort();
        addresses.dedup();
        let listening = Self {
            addresses,
            token: token.clone(),
            max_body: max_body.map_or(16 << 20, |size| size.0 as usize),
            timeout: timeout.map_or(time::Duration::from_secs(30), |timeout| timeout.0),
            tls,
            logging,
        };
        let mistakes = [
            (listening.addresses.is_empty(), "listen", "no address is given"),
            (listening.max_body > MAX_RECORD_BYTES, "max_body", "a request can be at most 64MiB"),
            (listening.timeout.is_zero(), "timeout", "no client is this quick"),
        ];
        let made = mistakes.into_iter().filter(|(is_made, ..)| *is_made);
        let problems: Vec<_> = made.map(|(_, key, message)| Problem::new(message).under(key)).collect();
        if problems.is_empty() { Ok(listening) } else { Err(Error::Config(problems)) }
    }
}

/// Why nothing of a request is acknowledged. It never quotes the request.
#[derive(Debug)]
pub struct Refusal(pub StatusCode, pub String);

impl Refusal {
    pub fn new(status: StatusCode, message: &str) -> Self {
        Self(status, message.to_owned())
    }

    pub fn bad(message: &str) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn may_pass(&self) -> bool {
        matches!(self.0, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE)
    }
}

pub struct Receipt {
    pub records: u64,
    /// Whether every source had them already.
    pub repeated: bool,
}

/// How one kind of request holds records, and how it is answered.
pub trait Protocol: Send + Sync {
    fn serves(&self, path: &str) -> bool;

    /// `body` is free of its `Content-Encoding`. This may block. A batch that can only equal
    /// another by being its retry comes back identified.
    fn records(&self, headers: &HeaderMap, body: &[u8], allowance: &mut Allowance) -> Result<Batch, Refusal>;

    fn answer(&self, headers: &HeaderMap, outcome: Result<Receipt, Refusal>) -> Response;
}

pub type AnyProtocol = Arc<dyn Protocol>;

/// The `Content-Type`, in lower case and without parameters.
pub fn media_type(headers: &HeaderMap) -> String {
    let text = headers.get("content-type").and_then(|value| value.to_str().ok()).unwrap_or_default();
    text.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}
