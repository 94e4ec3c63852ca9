//! Any JSON API: the `http` connection, `http('name', '/path')` and the `api` source.

mod function;
mod pages;
mod source;

use async_trait::async_trait;
use reqwest::{Method, StatusCode};
use weir_engine::{Connection, Engine, Registry, Result};

use crate::net::{connect, service};

/// What is fetched whole before it is used.
const MOST_BYTES: usize = 256 << 20;

pub fn register(registry: &mut Registry) {
    registry.connection::<HttpConnection>();
    registry.connection_function(function::HTTP);
    registry.source::<source::ApiSource>();
}

service! {
    /// A JSON API, or a receiver of the `http` sink.
    pub struct HttpConnection {}
}

#[async_trait]
impl Connection for HttpConnection {
    const TYPE: &'static str = "http";

    /// An API need not serve its own address, so only a refusal to sign in counts against it.
    async fn probe(engine: &Engine, name: &str) -> Result<String> {
        let (_, endpoint) = connect::<Self>(engine, name)?;
        let reply = endpoint.exchange(|| endpoint.request(Method::GET, "", &[])).await?;
        match reply.status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(endpoint.refusal(&reply)),
            status => Ok(format!("answers {status}")),
        }
    }
}
