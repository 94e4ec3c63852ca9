//! One run's reading: from a stored position to the next portion of messages.

use std::sync::Arc;
use std::time::Duration;

use weir_engine::{Backlog, Error, Result};

use super::buffer::Lane;
use super::cluster::{Cluster, PATIENCE, Survey};
use super::feed::Feed;
use super::lookout::{Lookout, look};
use super::position::{Offsets, Partition, Start};
use crate::messages::Chunk;

/// How long a followed run's other sources may be held up by the start of an outage.
const BRIEF: Duration = Duration::from_secs(3);

#[derive(Debug, Clone)]
pub struct Plan {
    pub topics: Vec<String>,
    pub start: Start,
    pub skip_lost: bool,
    pub prefetch: usize,
}

pub struct Reader {
    plan: Plan,
    cluster: Arc<Cluster>,
    /// Only a followed run has one.
    lookout: Option<Lookout>,
    flow: Option<Flow>,
    /// The losses that `skip_lost` stepped over, for the run's summary.
    pub warnings: Vec<String>,
}

/// A feed, and the position that its next messages follow.
struct Flow {
    feed: Feed,
    offsets: Offsets,
    surveys: Arc<[Survey]>,
}

pub struct Taken {
    pub chunks: Vec<Chunk>,
    pub offsets: Offsets,
    pub lag: u64,
    pub backlog: Backlog,
}

impl Reader {
    pub fn new(plan: Plan, cluster: Arc<Cluster>, following: bool) -> Result<Self> {
        let lookout = following.then(|| Lookout::start(&cluster, &plan.topics)).transpose()?;
        Ok(Self { plan, cluster, lookout, flow: None, warnings: Vec::new() })
    }

    /// A bounded run waits until it has `budget`, or has come to the ends that it saw at its start.
    pub fn next(&mut self, from: &Offsets, budget: usize, starts_run: bool) -> Result<Taken> {
        let seen = self.lookout.as_ref().map(Lookout::latest).transpose()?;
        let fits = |flow: &Flow| match &seen {
            Some(seen) => seen.iter().all(|now| knows(from, &now.name, &now.id, now.partitions.len())),
            None => !starts_run,
        } && flow.offsets == *from;
        // After an error the flow is gone, and with it whatever was taken and not handed over.
        let mut flow = match self.flow.take().filter(fits) {
            Some(flow) => flow,
            None => self.resume(from)?,
        };
        while seen.is_none() && !flow.feed.wait(budget, BRIEF) {
            look(&self.cluster, &self.plan.topics)?;
            self.confirm(&flow.offsets)?;
        }
        let chunks = match flow.feed.take(budget, |partition, next| flow.offsets.advance(partition, next)) {
            Ok(chunks) => chunks,
            Err(fault) => {
                // If messages expired, this names them.
                self.resume(from)?;
                return Err(fault.into());
            }
        };
        if flow.offsets != *from {
            self.confirm(&flow.offsets)?;
        }
        let lag = flow.offsets.lag(seen.as_ref().unwrap_or(&flow.surveys)).max(flow.feed.waiting());
        let backlog = flow.offsets.backlog(seen.as_ref().unwrap_or(&flow.surveys));
        let offsets = flow.offsets.clone();
        self.flow = Some(flow);
        Ok(Taken { chunks, offsets, lag, backlog })
    }

    fn resume(&mut self, from: &Offsets) -> Result<Flow> {
        let surveys = look(&self.cluster, &self.plan.topics)?;
        let mut offsets = from.clone();
        let mut losses: Vec<_> =
            surveys.iter().flat_map(|now| offsets.reconcile(now, self.plan.start)).collect();
        if !losses.is_empty() && !self.plan.skip_lost {
            losses.truncate(5);
            return Err(Error::Refused(format!(
                "{}.\nTo accept the loss and go on with what Kafka has, run once with `skip_lost: true` on this source.",
                losses.join("; ")
            )));
        }
        self.warnings.append(&mut losses);
        let mut lanes = Vec::new();
        for survey in surveys.iter() {
            let reads = &offsets.topics[&survey.name].partitions;
            for (number, (read, (_, end))) in reads.iter().zip(&survey.partitions).enumerate() {
                let end = self.lookout.is_none().then_some(*end);
                lanes.push(Lane::new(Partition::new(&survey.name, &survey.id, number), read.next, end));
            }
        }
        Ok(Flow { feed: Feed::start(self.cluster.settings(), lanes, self.plan.prefetch)?, offsets, surveys })
    }

    /// librdkafka follows a recreated topic at the old offsets, so messages count only once the id is checked.
    fn confirm(&self, offsets: &Offsets) -> Result<()> {
        let patience = if self.lookout.is_some() { BRIEF } else { PATIENCE };
        for name in &self.plan.topics {
            let now = self.cluster.describe_existing(name, patience);
            let now =
                now.inspect_err(|fault| self.lookout.iter().for_each(|lookout| lookout.report(fault)))?;
            if !knows(offsets, name, &now.id, 0) {
                return Err(Error::Unavailable(format!(
                    "the topic `{name}` was recreated while it was read"
                )));
            }
        }
        Ok(())
    }
}

fn knows(offsets: &Offsets, name: &str, id: &str, partitions: usize) -> bool {
    offsets.topics.get(name).is_some_and(|topic| topic.id == id && topic.partitions.len() >= partitions)
}
