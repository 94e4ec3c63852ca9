//! How far each partition has been read, and whether the cluster can still go on from there.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weir_engine::{Backlog, Error, Position, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::cluster::Survey;

const FORMAT: u64 = 1;

/// Where to begin in a topic that this source has not read before.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    /// The oldest message that Kafka still has.
    #[default]
    Earliest,
    /// The next message to be written.
    Latest,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offsets {
    format: u64,
    pub topics: BTreeMap<String, Topic>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topic {
    pub id: String,
    pub partitions: Vec<Read>,
    /// Whether rows came from an earlier topic of this name.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    recreated: bool,
}

/// The offsets from `first` up to `next` have been consumed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Read {
    first: i64,
    pub next: i64,
}

impl Read {
    fn nothing_before(offset: i64) -> Self {
        Self { first: offset, next: offset }
    }
}

/// One partition of one topic.
#[derive(Debug, Clone)]
pub struct Partition {
    pub topic: String,
    pub number: i32,
    /// Differs for a recreated topic, whose offsets name other messages.
    pub stream: i64,
}

impl Partition {
    pub fn new(topic: &str, id: &str, number: usize) -> Self {
        let stream = (xxh3_64(format!("kafka {topic} {id} {number}").as_bytes()) >> 1) as i64;
        Self { topic: topic.to_owned(), number: number as i32, stream }
    }

    pub fn origin(&self) -> String {
        format!("{}/{}", self.topic, self.number)
    }
}

impl Offsets {
    pub fn load(position: Option<&Position>) -> Result<Self> {
        let Some(position) = position else { return Ok(Self { format: FORMAT, topics: BTreeMap::new() }) };
        if let Some(format) = position["format"].as_u64().filter(|format| *format > FORMAT) {
            return Err(Error::Refused(format!("the Kafka offsets have format {format}; use a newer Weir")));
        }
        Self::deserialize(position)
            .map_err(|error| Error::Refused(format!("the stored position is not a Kafka source's: {error}")))
    }

    pub fn save(&self) -> Result<Position> {
        serde_json::to_value(self).map_err(|error| Error::Internal(error.to_string()))
    }

    pub fn advance(&mut self, partition: &Partition, next: i64) {
        let topic = self.topics.get_mut(&partition.topic);
        if let Some(read) = topic.and_then(|topic| topic.partitions.get_mut(partition.number as usize)) {
            read.next = next;
        }
    }

    /// Takes in new topics and partitions, and steps over what is lost. Returns each loss in words.
    pub fn reconcile(&mut self, survey: &Survey, start: Start) -> Vec<String> {
        let name = &survey.name;
        let fresh = |start, recreated| {
            let begin = |&(first, end): &(i64, i64)| if start == Start::Latest { end } else { first };
            let partitions = survey.partitions.iter().map(begin).map(Read::nothing_before).collect();
            Topic { id: survey.id.clone(), partitions, recreated }
        };
        let topic = self.topics.entry(name.clone()).or_insert_with(|| fresh(start, false));
        if topic.id != survey.id {
            *topic = fresh(Start::Earliest, topic.has_given_rows());
            return vec![format!(
                "the topic `{name}` is not the one that was read before: it was recreated, or is on another cluster"
            )];
        }
        // A partition that was added since has been ours from its first message.
        topic.partitions.resize(topic.partitions.len().max(survey.partitions.len()), Read::nothing_before(0));
        let mut losses = Vec::new();
        for (number, (read, &(first, end))) in topic.partitions.iter_mut().zip(&survey.partitions).enumerate()
        {
            let next = read.next;
            if next < first {
                losses.push(format!(
                    "offsets {next} to {} of {name}/{number} expired before they were read",
                    first - 1
                ));
            } else if next > end {
                losses.push(format!("{name}/{number} was read up to offset {next}, but now ends at {end}"));
            }
            read.next = next.max(first).min(end);
        }
        losses
    }

    /// Messages between here and the surveyed ends. Offsets have gaps, so there may be fewer.
    pub fn lag(&self, surveys: &[Survey]) -> u64 {
        let behind = |survey: &Survey| -> u64 {
            let reads = self.topics.get(&survey.name).map_or(&[][..], |topic| &topic.partitions);
            reads.iter().zip(&survey.partitions).map(|(read, (_, end))| (end - read.next).max(0) as u64).sum()
        };
        surveys.iter().map(behind).sum()
    }

    /// The partitions that have not been read to their surveyed ends.
    pub fn backlog(&self, surveys: &[Survey]) -> Backlog {
        let behind = surveys.iter().flat_map(|survey| {
            let reads = self.topics.get(&survey.name).map_or(&[][..], |topic| &topic.partitions);
            let numbered = reads.iter().zip(&survey.partitions).enumerate();
            let behind = numbered.filter(|(_, (read, (_, end)))| read.next < *end);
            behind.map(|(number, _)| Partition::new(&survey.name, &survey.id, number).origin())
        });
        Backlog::of(surveys.iter().map(|survey| survey.partitions.len()).sum(), behind)
    }
}

impl Topic {
    pub fn has_given_rows(&self) -> bool {
        self.recreated || self.partitions.iter().any(|read| read.next > read.first)
    }

    /// What was consumed, and would not come again from the topic as it is `now`.
    pub fn vanished(&self, name: &str, now: Option<&Survey>) -> Vec<String> {
        let Some(now) = now.filter(|now| now.id == self.id && !self.recreated) else {
            return vec![format!("the topic `{name}`")];
        };
        let partitions = self.partitions.iter().zip(&now.partitions).enumerate();
        let gone = partitions.filter(|(_, (read, (first, end)))| {
            read.next > read.first && (*first > read.first || *end < read.next)
        });
        gone.map(|(number, _)| format!("messages of {name}/{number}")).collect()
    }
}
