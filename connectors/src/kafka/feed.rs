//! Fetches partitions on a thread of its own, ahead of the epochs and up to a bound.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use weir_engine::{Error, Result, lock};

use super::buffer::{Buffer, Lane};
use super::fault::Fault;
use super::native::{Batches, Item};
use super::position::Partition;
use crate::messages::Chunk;

/// How soon the thread notices that it should stop.
const POLL: Duration = Duration::from_millis(100);

pub struct Feed {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    capacity: usize,
}

struct State {
    buffer: Buffer,
    /// Fetching stops at the first fault, so that nothing after it can be mistaken for what comes next.
    fault: Option<Fault>,
    is_stopped: bool,
}

impl State {
    fn is_finished(&self) -> bool {
        self.is_stopped || self.fault.is_some() || self.buffer.lanes.iter().all(Lane::is_complete)
    }
}

impl Feed {
    pub fn start(mut config: ClientConfig, lanes: Vec<Lane>, capacity: usize) -> Result<Self> {
        config
            // Assigning needs a group's name, but the group is never joined or written to.
            .set("group.id", "weir")
            .set("enable.auto.commit", "false")
            .set("enable.auto.offset.store", "false")
            .set("auto.offset.reset", "error")
            .set("isolation.level", "read_committed")
            .set("enable.partition.eof", "true")
            .set("check.crcs", "true")
            .set("queued.max.messages.kbytes", "16384")
            .set("fetch.max.bytes", "16777216")
            .set("fetch.wait.max.ms", "200")
            .set("fetch.queue.backoff.ms", "10");
        let consumer: BaseConsumer = config.create().map_err(Fault::during("connecting to Kafka"))?;
        let assigned =
            offsets(lanes.iter().filter(|lane| !lane.is_complete())).and_then(|list| consumer.assign(&list));
        assigned.map_err(Fault::during("assigning Kafka partitions"))?;
        let state = Mutex::new(State { buffer: Buffer::new(lanes), fault: None, is_stopped: false });
        let shared = Arc::new(Shared { state, changed: Condvar::new(), capacity });
        let filled = Arc::clone(&shared);
        let fetch = move || {
            let outcome = filled.fill(&consumer);
            lock(&filled.state).fault = outcome.err();
            filled.changed.notify_all();
        };
        let thread = thread::Builder::new().name("kafka-fetch".into()).spawn(fetch);
        Ok(Self { shared, thread: Some(thread.map_err(Error::at("starting a thread"))?) })
    }

    /// Whether, within `patience`, there came to be `budget` to take or nothing more to wait for.
    pub fn wait(&self, budget: usize, patience: Duration) -> bool {
        let Shared { state, changed, capacity } = &*self.shared;
        let is_short =
            |state: &mut State| state.buffer.weight() < budget.min(*capacity) && !state.is_finished();
        let waited = changed.wait_timeout_while(lock(state), patience, is_short);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    pub fn waiting(&self) -> u64 {
        lock(&self.shared.state).buffer.lanes.iter().map(Lane::waiting).sum()
    }

    /// Takes messages, and tells `advance` where each partition then stands. A fault follows the last of them.
    pub fn take(&self, budget: usize, mut advance: impl FnMut(&Partition, i64)) -> Result<Vec<Chunk>, Fault> {
        let mut state = lock(&self.shared.state);
        let chunks = state.buffer.take(budget);
        if let Some(fault) = state.fault.as_ref().filter(|_| chunks.is_empty()) {
            return Err(fault.clone());
        }
        state.buffer.lanes.iter().for_each(|lane| advance(&lane.partition, lane.next()));
        if !chunks.is_empty() {
            self.shared.changed.notify_all();
        }
        Ok(chunks)
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        lock(&self.shared.state).is_stopped = true;
        self.shared.changed.notify_all();
        drop(self.thread.take().map(JoinHandle::join));
    }
}

fn offsets<'a>(lanes: impl IntoIterator<Item = &'a Lane>) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for lane in lanes {
        list.add_partition(&lane.partition.topic, lane.partition.number)
            .set_offset(Offset::Offset(lane.next()))?;
    }
    Ok(list)
}

impl Shared {
    fn fill(&self, consumer: &BaseConsumer) -> Result<(), Fault> {
        let mut batches = Batches::new(consumer).ok_or_else(|| Fault::lasting("no consumer queue".into()))?;
        loop {
            let is_full = |state: &mut State| state.buffer.weight() >= self.capacity && !state.is_stopped;
            let waited = self.changed.wait_while(lock(&self.state), is_full);
            if waited.unwrap_or_else(PoisonError::into_inner).is_finished() {
                return Ok(());
            }
            for run in batches.next(POLL).chunk_by(Item::is_beside) {
                if let Some(complete) = self.accept(run)? {
                    consumer.pause(&complete).map_err(Fault::during("pausing a Kafka partition"))?;
                }
            }
            self.changed.notify_all();
        }
    }

    /// Takes one partition's messages, or one event. Returns the partition if this completes it.
    fn accept(&self, run: &[Item]) -> Result<Option<TopicPartitionList>, Fault> {
        let Some(first) = run.first() else { return Ok(None) };
        // Errors of no partition are about the unused group.
        let Some((topic, number)) = first.place() else { return Ok(None) };
        let buffer = &mut lock(&self.state).buffer;
        let is_it = |lane: &Lane| lane.partition.number == number && lane.partition.topic == topic;
        let lane = buffer.lanes.iter().position(is_it).filter(|lane| !buffer.lanes[*lane].is_complete());
        let Some(lane) = lane else { return Ok(None) };
        match first.event() {
            None => buffer.push(lane, run.iter().map(|item| (item.offset(), item.value()))),
            Some((Code::PartitionEOF, _)) => buffer.lanes[lane].reach(first.offset()),
            Some((code, cause)) => {
                return Err(Fault::coded(code, format!("reading {topic}/{number}: {cause}")));
            }
        }
        let lane = &buffer.lanes[lane];
        Ok(lane.is_complete().then(|| offsets([lane]).ok()).flatten())
    }
}

/// Reads `lanes` to their ends, a bounded piece at a time. `check` is called whenever Kafka is slow.
pub fn read_through(
    config: ClientConfig,
    lanes: Vec<Lane>,
    mut check: impl FnMut() -> Result<(), Fault>,
    mut visit: impl FnMut(Chunk),
) -> Result<()> {
    const PIECE: usize = 8 << 20;
    let feed = Feed::start(config, lanes, PIECE)?;
    loop {
        while !feed.wait(PIECE, Duration::from_secs(2)) {
            check()?;
        }
        let chunks = feed.take(PIECE, |_, _| ())?;
        if chunks.is_empty() {
            return Ok(());
        }
        chunks.into_iter().for_each(&mut visit);
    }
}
