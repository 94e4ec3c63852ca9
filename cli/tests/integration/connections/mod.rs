//! Outside systems, each against a real server where one can be installed.

mod api;
mod clickhouse;
mod drill;
mod lance;
mod loki;
mod panda;
mod prometheus;
mod relay;
mod remote_write;
mod s3;
mod series;
mod service;
mod statements;
mod together;

pub use self::relay::{Relay, Trouble};
pub use self::s3::S3Server;
pub use self::service::Service;
