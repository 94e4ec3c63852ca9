//! Decides which of a run's objects are fetched, and when.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use weir_engine::{Consumers, Error, Result};

use super::{Prefix, Sighting, distinct, inspect};
use crate::file::format::Packing;
use crate::file::input::{Input, Role};
use crate::file::listing::{Paths, Skipped, Tolerate};
use crate::file::position::State;
use crate::s3::SCHEME;

/// So that a backlog of tiny objects is committed as it goes.
const MOST_IN_AN_EPOCH: usize = 20_000;
const RETRY_UNREADABLE_AFTER: Duration = Duration::from_mins(5);

#[derive(Default)]
pub struct Arrivals {
    /// One for each of the paths' places, once they are listed.
    prefixes: Vec<Prefix>,
    /// What the clients had counted by then.
    surprises: u64,
    /// By the index of its prefix, why the latest listing failed.
    outages: HashMap<usize, String>,
    /// The stamps of objects that were let in and left no mark on the position.
    tried: HashSet<u64>,
    /// By stamp: why each is skipped, and why each is passed over for now.
    packed: HashMap<u64, String>,
    unreadable: HashMap<u64, (Instant, String)>,
    /// The URLs and sizes of the new objects that have not been let in.
    pub waiting: Vec<(String, u64)>,
}

impl Arrivals {
    /// Lists the paths for the first time, or again if an epoch has failed on an object that changed.
    pub fn start_over(&mut self, paths: &Paths, tolerate: Tolerate) -> Result<()> {
        let surprises = paths.places.iter().map(|place| place.client.surprises.load(Relaxed)).sum();
        if self.prefixes.is_empty() || surprises != self.surprises {
            (self.prefixes, self.surprises) = (paths.prefixes(tolerate)?, surprises);
            self.outages.clear();
        }
        self.tried.clear();
        Ok(())
    }

    /// Whether a listing has found a change. It never waits.
    pub fn poll(&mut self, paths: &Paths) -> Result<bool> {
        let unreadable = self.unreadable.len();
        self.unreadable.retain(|_, (since, _)| since.elapsed() < RETRY_UNREADABLE_AFTER);
        let mut any = self.unreadable.len() < unreadable;
        for (index, prefix) in self.prefixes.iter_mut().enumerate() {
            match prefix.poll(paths) {
                Some(Err(Error::Unavailable(cause))) => drop(self.outages.insert(index, cause)),
                Some(outcome) => {
                    any |= outcome?;
                    self.outages.remove(&index);
                }
                None => {}
            }
        }
        Ok(any)
    }

    /// Whether there may be objects that it knows nothing of.
    pub fn is_blind(&self) -> bool {
        !self.outages.is_empty()
    }

    pub fn trouble(&self) -> Option<String> {
        let passed_over = self.unreadable.values().map(|(_, cause)| cause).min();
        let passed_over = passed_over.map(|cause| format!("{cause}. Other objects are still read"));
        self.outages.values().min().cloned().or(passed_over)
    }

    pub fn skipped(&self) -> Skipped {
        let listed =
            self.prefixes.iter().flat_map(|prefix| &prefix.skipped).map(|(reason, count)| (reason, *count));
        let mut skipped = Skipped::new();
        for (reason, count) in listed.chain(self.packed.values().map(|reason| (reason, 1))) {
            *skipped.entry(reason.clone()).or_default() += count;
        }
        skipped
    }

    /// Every object that `state` knows, and new ones of about `max_bytes`.
    pub fn inputs(
        &mut self,
        paths: &Paths,
        state: &State,
        (max_bytes, consumers): (Option<u64>, Consumers),
        tolerate: Tolerate,
    ) -> Result<Vec<Input>> {
        if self.prefixes.is_empty() {
            return Ok(Vec::new());
        }
        let sightings = distinct(&self.prefixes);
        let stamps: HashSet<u64> = sightings.iter().map(|(object, _)| object.stamp).collect();
        let held: HashSet<u64> = state.streams.iter().map(|stream| stream.stamp).collect();
        let refused: HashSet<u64> =
            state.streams.iter().filter_map(|stream| stream.refused).filter(|_| consumers.rows).collect();
        let lost = state.streams.iter().filter(|stream| stream.stamp != 0 && !stamps.contains(&stream.stamp));
        let lost: HashSet<&str> =
            lost.map(|stream| &*stream.path).filter(|path| path.starts_with(SCHEME)).collect();
        self.tried.retain(|stamp| stamps.contains(stamp) && !held.contains(stamp));

        let (mut inputs, mut fetched, mut compared, mut new) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (object, named) in sightings {
            // A followed source rejects what a single run would stop at.
            let (stamp, named) = (object.stamp, *named && tolerate != Tolerate::Absence);
            let is_copy = state.copies.contains(&stamp);
            if held.contains(&stamp) || (is_copy && lost.is_empty()) {
                inputs.push(Input::listed(object.clone(), named));
            } else if is_copy {
                // It may have to take the place of one that has gone.
                fetched.push((object.clone(), named));
            } else if refused.contains(&stamp) {
                compared.push((object.clone(), named));
            } else if !self.is_passed_over(stamp) {
                new.push((object.clone(), named));
            }
        }
        // What became of a rewritten object can only be told with all the others in view.
        let is_any_rewritten =
            !lost.is_empty() && new.iter().any(|(object, _)| lost.contains(&*object.url()));
        let count =
            max_bytes.filter(|_| !is_any_rewritten).map_or(new.len(), |most| first_within(&new, most));
        self.waiting = new.split_off(count).iter().map(|(object, _)| (object.url(), object.size)).collect();
        fetched.extend(compared.into_iter().filter(|_| count > 0).chain(new));
        for (stamp, outcome) in inspect(fetched, paths.format, true) {
            let role = if state.copies.contains(&stamp) { Role::History } else { Role::Wanted };
            inputs.extend(self.admit(stamp, outcome, tolerate)?.map(|input| Input { role, ..input }));
        }
        Ok(inputs)
    }

    fn is_passed_over(&self, stamp: u64) -> bool {
        self.tried.contains(&stamp)
            || self.packed.contains_key(&stamp)
            || self.unreadable.contains_key(&stamp)
    }

    fn admit(
        &mut self,
        listed: u64,
        outcome: Result<Option<Input>>,
        tolerate: Tolerate,
    ) -> Result<Option<Input>> {
        let input = match outcome {
            Err(Error::Refused(cause)) if tolerate == Tolerate::Absence => {
                self.unreadable.insert(listed, (Instant::now(), cause));
                return Ok(None);
            }
            other => other?,
        };
        let latest = input.as_ref().and_then(|input| input.object.as_ref());
        if latest.is_none_or(|latest| latest.stamp != listed) {
            self.prefixes.iter_mut().for_each(|prefix| prefix.revise(listed, latest));
        }
        let Some(input) = input else { return Ok(None) };
        if let Some(reason) = Packing::skips(&input, tolerate)? {
            self.packed.insert(input.stamp, reason);
            return Ok(None);
        }
        self.tried.insert(input.stamp);
        Ok(Some(input))
    }
}

/// How many of the objects fill an epoch.
fn first_within(objects: &[Sighting], max_bytes: u64) -> usize {
    let mut bytes = 0;
    let has_room = |(object, _): &&Sighting| {
        let before = bytes;
        bytes += object.size;
        before < max_bytes.max(1)
    };
    objects.iter().take(MOST_IN_AN_EPOCH).take_while(has_room).count()
}
