//! Apache Kafka: a connection, a source whose offsets are committed with each epoch, and a transactional sink.

mod buffer;
mod cluster;
mod connection;
mod fault;
mod feed;
mod lookout;
mod markers;
mod native;
mod position;
mod reader;
mod replay;
mod sink;
mod source;
mod transaction;

use weir_engine::{Error, Problem, Registry, Result};

pub fn register(registry: &mut Registry) {
    registry.connection::<connection::KafkaConnection>();
    registry.source::<source::KafkaSource>();
    registry.sink::<sink::KafkaSink>();
}

/// librdkafka's calls block, and so does dropping one of its clients.
async fn blocking<T: Send + 'static>(job: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(job).await.map_err(|error| Error::Internal(error.to_string()))?
}

/// Kafka's own rule for names.
fn check_topic(name: &str) -> Option<Problem> {
    let is_legal = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let fits = (1..=249).contains(&name.len()) && name.chars().all(is_legal) && name != "." && name != "..";
    let problem = Problem::new(format!("`{name}` cannot be a Kafka topic"));
    (!fits).then(|| problem.help("a name has up to 249 letters, digits, `.`, `_` and `-`"))
}
