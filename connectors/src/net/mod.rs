//! What every connector over HTTP shares: its keys, TLS, credentials, time-outs and retries.

mod access;
mod endpoint;
pub(crate) mod proxy;
mod retry;
mod tls;

use std::sync::Arc;

use weir_engine::{Connection, Engine, Result};

pub use self::access::{Access, Service};
pub(crate) use self::access::{is_loopback, service};
pub use self::endpoint::{Endpoint, Reply};
pub use self::retry::Fault;

/// Finds a connection, or a Panda proxy's datasource. It reads no secret and sends nothing.
pub fn connect<T: Connection + Service>(engine: &Engine, name: &str) -> Result<(T, Arc<Endpoint>)> {
    let (connection, access) = match name.split_once('/') {
        Some((proxy, datasource)) => (T::default(), proxy::access(engine, proxy, T::TYPE, datasource)?),
        None => {
            let connection: T = engine.connection(name)?;
            let access = connection.access();
            (connection, access)
        }
    };
    let endpoint = engine.client(&format!("{} {name}", T::TYPE), || Endpoint::new(name, access))?;
    Ok((connection, endpoint))
}
