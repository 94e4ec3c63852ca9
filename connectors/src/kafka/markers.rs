//! The compacted topic that says which delivery each sink committed last.
//!
//! A marker is part of its delivery's transaction. A group's offset would do too, but expires within days.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use serde::{Deserialize, Serialize};
use weir_engine::{Error, Result};

use super::blocking;
use super::buffer::Lane;
use super::cluster::{Cluster, PATIENCE};
use super::fault::Fault;
use super::feed::read_through;
use super::position::Partition;

/// Its key is the sink too, so that compaction keeps each sink's last.
#[derive(Serialize, Deserialize)]
pub struct Marker {
    pub sink: String,
    pub epoch: u64,
}

/// Creates the topic if it is missing, and refuses one that would let markers expire.
pub async fn prepare(cluster: &Arc<Cluster>, topic: &str) -> Result<()> {
    let (asked, name) = (Arc::clone(cluster), topic.to_owned());
    let exists = blocking(move || Ok(asked.describe(&name, PATIENCE)?.is_some())).await?;
    let admin = cluster.settings().create().map_err(Fault::during("connecting to Kafka"))?;
    let options = AdminOptions::new().request_timeout(Some(PATIENCE));
    let prepared =
        if exists { check(&admin, topic, &options).await } else { create(&admin, topic, &options).await };
    tokio::task::spawn_blocking(move || drop(admin));
    Ok(prepared?)
}

type Admin = AdminClient<DefaultClientContext>;

async fn create(admin: &Admin, topic: &str, options: &AdminOptions) -> Result<(), Fault> {
    let action = format!("creating the compacted topic `{topic}` for delivery markers");
    // -1 is the cluster's default replication. Only closed segments are compacted, so they are small.
    let new = NewTopic::new(topic, 1, TopicReplication::Fixed(-1))
        .set("cleanup.policy", "compact")
        .set("segment.bytes", "4194304");
    match admin.create_topics([&new], options).await.map_err(Fault::during(&action))?.pop() {
        Some(Err((_, code))) if code != Code::TopicAlreadyExists => {
            Err(Fault::during(&action)(KafkaError::AdminOp(code)))
        }
        _ => Ok(()),
    }
}

/// A user who may not read the topic's settings is trusted to have made it as the manual says.
async fn check(admin: &Admin, topic: &str, options: &AdminOptions) -> Result<(), Fault> {
    let described = admin.describe_configs([&ResourceSpecifier::Topic(topic)], options).await;
    let settings = described.ok().and_then(|mut all| all.pop()?.ok());
    match settings.and_then(|settings| settings.get("cleanup.policy")?.value.clone()) {
        Some(policy) if policy != "compact" => Err(Fault::lasting(format!(
            "the topic `{topic}` holds delivery markers, which must not expire; set its cleanup.policy to compact"
        ))),
        _ => Ok(()),
    }
}

/// The last epoch that `sink` committed. Its earlier transaction must have been settled first.
pub fn last_epoch(cluster: &Cluster, topic: &str, sink: &str) -> Result<Option<u64>> {
    // The committed end could lie before our marker, behind another sink's open transaction.
    let mut config = cluster.settings();
    let action = format!("asking Kafka for the offsets of `{topic}`");
    let client: BaseConsumer =
        config.set("isolation.level", "read_uncommitted").create().map_err(Fault::during(&action))?;
    let deadline = Instant::now() + PATIENCE;
    let (first, end) = loop {
        match client.fetch_watermarks(topic, 0, PATIENCE) {
            // A topic that was just created has no leader for a moment.
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(100)),
            outcome => break outcome.map_err(Fault::during(&action))?,
        }
    };
    let deadline = Instant::now() + PATIENCE;
    let check = || match Instant::now() < deadline {
        true => Ok(()),
        false => Err(Fault::passing(format!(
            "cannot read `{topic}` to its end: Kafka is down, or another sink's transaction there is still open"
        ))),
    };
    let (mut last, mut is_damaged) = (None, false);
    let lanes = vec![Lane::new(Partition::new(topic, "", 0), first, Some(end))];
    read_through(cluster.settings(), lanes, check, |chunk| {
        let mut start = 0;
        for (_, end) in chunk.messages {
            match serde_json::from_slice::<Marker>(&chunk.bytes[start..end]) {
                Ok(marker) if marker.sink == sink => last = Some(marker.epoch),
                Ok(_) => {}
                Err(_) => is_damaged |= end > start,
            }
            start = end;
        }
    })?;
    match is_damaged {
        true => {
            Err(Error::Refused(format!("the topic `{topic}` holds other messages than delivery markers")))
        }
        false => Ok(last),
    }
}
