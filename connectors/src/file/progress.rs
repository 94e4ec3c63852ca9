//! Chooses each epoch's input, and remembers between epochs what would be dear to find out again.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use weir_engine::{Consumers, Error, Portion, Position, Result};

use super::copies::COPY;
use super::earlier::Contexts;
use super::listing::{Listing, Skipped, Tolerate};
use super::position::{State, token_of};
use super::reconcile::{InputsByStream, Memory, Reconciled, reconcile};
use super::scan::{Extent, Work};
use super::source::Files;
use super::survey;
use super::watch::Watcher;

/// How often a look is made again at once when a file changes under it.
const RETRIES: usize = 3;
/// File times come from a clock that lags the one a process reads.
const CLOCK_LAG: Duration = Duration::from_millis(20);

#[derive(Debug, Clone, Copy)]
pub struct Ask {
    pub max_bytes: u64,
    pub consumers: Consumers,
    pub looks: bool,
}

#[derive(Default)]
pub struct Progress {
    pub memory: Memory,
    pub follower: Option<Follower>,
    /// The latest position given out, by its token. All else here holds only once that is committed.
    offered: Option<(u64, State)>,
    /// The file of each stream, as the latest look found it.
    found: InputsByStream,
}

pub struct Follower {
    watcher: Watcher,
    began: SystemTime,
    /// Whether all that the watcher has shown is committed.
    caught_up: bool,
    contexts: Arc<Contexts>,
    /// The skipped files that this run has counted.
    counted: Skipped,
}

impl Follower {
    pub fn new() -> Self {
        Self {
            watcher: Watcher::default(),
            began: SystemTime::now() - CLOCK_LAG,
            caught_up: false,
            contexts: Arc::default(),
            counted: Skipped::new(),
        }
    }

    fn newly_skipped(&mut self) -> Skipped {
        let newly = self.watcher.skipped.iter().map(|(reason, count)| {
            (reason.clone(), count.saturating_sub(self.counted.insert(reason.clone(), *count).unwrap_or(0)))
        });
        newly.filter(|(_, count)| *count > 0).collect()
    }
}

impl Progress {
    /// Loads `position`, unless it is the one that was last given out.
    pub fn unfamiliar(&self, position: Option<&Position>) -> Result<Option<(u64, State)>> {
        let token = token_of(position);
        let is_offered = self.offered.as_ref().is_some_and(|(offered, _)| *offered == token);
        (!is_offered).then(|| Ok((token, State::load(position)?))).transpose()
    }

    /// The bytes of whole records that are known and not yet read.
    pub fn lag(&self) -> Option<u64> {
        let streams = self.offered.as_ref()?.1.streams.iter();
        Some(streams.filter(|s| s.stamp != 0).map(|s| s.known.0.saturating_sub(s.read.offset)).sum())
    }

    pub fn next(
        &mut self,
        files: &Files,
        unfamiliar: Option<(u64, State)>,
        ask: Ask,
    ) -> Result<Option<Portion>> {
        let mut in_step = unfamiliar.is_none();
        let committed = unfamiliar.or(self.offered.take());
        let (token, committed) = committed.ok_or_else(|| Error::Internal("a position was lost".into()))?;
        let mut tries = 0;
        let found = loop {
            match self.attempt(files, &committed, in_step, ask) {
                Err(Error::Io { context, source }) if self.follower.is_some() && tries == RETRIES => {
                    return Err(Error::Unavailable(format!("{context}: {source}")));
                }
                Err(Error::Io { .. }) if self.follower.is_some() => {}
                Err(Error::Unavailable(_)) if tries < RETRIES => {}
                found => break found?,
            }
            (tries, in_step) = (tries + 1, false);
        };
        self.offered = Some(match &found {
            Some((portion, state)) => (token_of(Some(&portion.position)), state.clone()),
            None => (token, committed),
        });
        Ok(found.map(|(portion, _)| portion))
    }

    /// The files that are there, unless nothing calls for a look.
    fn look(&mut self, files: &Files, state: &State, in_step: bool, ask: Ask) -> Result<Option<Listing>> {
        let Some(follower) = &mut self.follower else {
            if in_step && !ask.looks {
                return Ok(None);
            }
            let tolerate = if state.streams.is_empty() { Tolerate::Nothing } else { Tolerate::EmptyFolders };
            let mut listing = files.paths.list(tolerate)?;
            if state.followed_since.is_some() {
                files.paths.add_rotated(&mut listing.inputs, state.followed_since)?;
            }
            return Ok(Some(listing));
        };
        let since = state.followed_since.unwrap_or(follower.began);
        let changed = follower.watcher.poll(&files.paths, since, !in_step)?;
        let changed = changed || !in_step || (follower.caught_up && follower.watcher.release());
        Ok(changed.then(|| Listing { inputs: follower.watcher.inputs(), skipped: Skipped::new() }))
    }

    fn attempt(
        &mut self,
        files: &Files,
        committed: &State,
        in_step: bool,
        ask: Ask,
    ) -> Result<Option<(Portion, State)>> {
        let listing = self.look(files, committed, in_step, ask)?;
        if listing.is_none() && self.follower.as_ref().is_some_and(|follower| follower.caught_up) {
            return Ok(None);
        }
        let (mut state, mut work, mut found) = (committed.clone(), Work::default(), Reconciled::default());
        if let Some(Listing { inputs, skipped }) = listing {
            found = reconcile(&mut state, inputs, files.shape.separator, ask.consumers, &mut self.memory)?;
            self.found = std::mem::take(&mut found.inputs);
            (work.notices, work.warnings, work.skipped) = (found.notices, found.warnings, skipped);
        }
        work.extents = self.take(&mut state, ask.max_bytes, files.shape.separator)?;
        let is_empty = state == *committed && work.notices.is_empty() && !found.restarted;
        if let Some(follower) = &mut self.follower {
            follower.caught_up = is_empty;
            follower.watcher.forget(&found.superseded);
            let is_hot = |id| self.found.get(&id).is_some_and(|input| input.held.is_some());
            follower.contexts.keep_latest(|id| in_step && is_hot(id) && !found.reread.contains(&id));
            if !is_empty {
                state.followed_since.get_or_insert(follower.began);
                (work.skipped, work.contexts) =
                    (follower.newly_skipped(), Some(Arc::clone(&follower.contexts)));
            }
        }
        if is_empty {
            return Ok(None);
        }
        work.skipped.extend((found.copies > 0).then(|| (COPY.into(), found.copies)));
        let (position, bytes, rows) = (state.save()?, work.bytes(), files.table(Some(work)));
        Ok(Some((Portion { rows, position, bytes, restarted: found.restarted, reread: found.reread }, state)))
    }

    /// Marks about `max_bytes` of known records as read.
    fn take(&self, state: &mut State, max_bytes: u64, separator: Option<u8>) -> Result<Vec<Extent>> {
        let (mut extents, mut taken) = (Vec::new(), 0);
        for stream in state.streams.iter_mut().filter(|stream| stream.read.offset < stream.known.0) {
            let Some(input) = self.found.get(&stream.id).cloned() else { continue };
            let end = survey::cut(&input, stream, max_bytes - taken, separator).map_err(input.failed())?;
            let start = std::mem::replace(&mut stream.read, end);
            let (stop, edited_until) = (Some(end.offset), stream.edited_until);
            extents.push(Extent { start, stop, edited_until, ..Extent::whole(input, stream.id) });
            taken += end.offset - start.offset;
            if taken >= max_bytes {
                break;
            }
        }
        Ok(extents)
    }
}
