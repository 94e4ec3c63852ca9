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

use weir_engine::{Problem, Registry};

// librdkafka's calls block, and so does dropping one of its clients.
use crate::blocking;

pub fn register(registry: &mut Registry) {
    registry.connection::<connection::KafkaConnection>();
    registry.source::<source::KafkaSource>();
    registry.sink::<sink::KafkaSink>();
}

/// Kafka's own rule for names.
fn check_topic(name: &str) -> Option<Problem> {
    let is_legal = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let fits = (1..=249).contains(&name.len()) && name.chars().all(is_legal) && name != "." && name != "..";
    let problem = Problem::new(format!("`{name}` cannot be a Kafka topic"));
    (!fits).then(|| problem.help("a name has up to 249 letters, digits, `.`, `_` and `-`"))
}
