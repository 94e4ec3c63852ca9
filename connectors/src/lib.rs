//! The outside world: files, services, and the dialects that LLM logs are written in.

mod api;
mod clickhouse;
pub mod dialects;
pub mod file;
mod file_sink;
mod http;
mod http_sink;
mod json;
mod kafka;
mod lance;
pub mod listen;
mod loki;
mod lossless;
pub mod messages;
pub mod net;
mod otlp;
mod panda;
pub mod polled;
mod prometheus;
mod push;
mod repeats;
pub mod s3;
mod series;
pub mod stripe;
pub mod time;

use std::sync::Arc;

pub use file_sink::FileSink;
use weir_engine::{Error, Registry, Result};

pub fn register(registry: &mut Registry) {
    registry.source::<file::FileSource>();
    registry.source::<http::HttpSource>();
    registry.source::<otlp::OtlpSource>();
    registry.source::<push::FlightSource>();
    registry.sink::<FileSink>();
    registry.sink::<http_sink::HttpSink>();
    api::register(registry);
    panda::register(registry);
    registry.connection::<net::proxy::ProxyConnection>();
    registry.connection::<s3::S3Connection>();
    kafka::register(registry);
    clickhouse::register(registry);
    lance::register(registry);
    prometheus::register(registry);
    loki::register(registry);
    for (name, function) in file::table_functions() {
        registry.file_function(name, move |_| Arc::clone(&function));
    }
    file::register_operators(&mut registry.codec);
    messages::register_operators(&mut registry.codec);
}

/// Runs file or network calls off the async threads.
async fn blocking<T: Send + 'static>(job: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(job).await.map_err(|error| Error::Internal(error.to_string()))?
}

fn tls_provider() -> rustls::crypto::CryptoProvider {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is the provider that is built")]
    rustls::crypto::ring::default_provider()
}
