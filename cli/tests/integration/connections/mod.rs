//! Outside systems, each against a real server where one can be installed.

mod drill;
mod relay;
mod service;
mod statements;

pub use self::relay::{Relay, Trouble};
pub use self::service::Service;
