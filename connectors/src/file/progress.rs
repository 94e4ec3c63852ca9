//! Chooses each epoch's input, and remembers between epochs what would be dear to find out again.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use weir_engine::{Backlog, Consumers, Error, Portion, Position, Result};

use super::book::{Book, Draft, token_of};
use super::copies::COPY;
use super::earlier::Contexts;
use super::input::{Input, Role};
use super::listing::{Listing, Skipped, Tolerate};
use super::objects::{Arrivals, prefetch};
use super::position::State;
use super::reconcile::{InputsByStream, Memory, Reconciled, extend_grown, reconcile};
use super::scan::{Extent, Work};
use super::source::Files;
use super::survey;
use super::watch::{Change, Watcher};

/// How often a look is made again at once when a file changes under it.
const RETRIES: usize = 3;
/// File times come from a clock that lags the one a process reads.
const CLOCK_LAG: Duration = Duration::from_millis(20);
/// As an epoch's size: all that there is.
pub const EVERYTHING: u64 = u64::MAX >> 1;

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
    /// The source's own, once it is open.
    pub folder: Option<PathBuf>,
    /// The latest position given out. All else here holds only once that is committed.
    offered: Option<Book>,
    /// The file of each stream, as the latest look found it.
    found: InputsByStream,
    arrivals: Arrivals,
    /// The skipped objects that this run has counted.
    counted: Skipped,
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
}

fn newly_skipped(skipped: Skipped, counted: &mut Skipped) -> Skipped {
    let newly = skipped.into_iter().map(|(reason, count)| {
        (reason.clone(), count.saturating_sub(counted.insert(reason, count).unwrap_or(0)))
    });
    newly.filter(|(_, count)| *count > 0).collect()
}

/// What may have happened to the files since the last look.
enum Look {
    Nothing,
    Grown(Vec<Input>),
    Anything(Listing),
}

/// An epoch's input, before its position is saved.
struct Attempt {
    draft: Draft,
    work: Work,
    restarted: bool,
    reread: Vec<i64>,
}

/// What the latest epoch leaves.
#[derive(Default, Clone)]
pub struct Outlook {
    /// The bytes of whole records that are known and not yet read.
    pub lag: Option<u64>,
    pub backlog: Backlog,
    pub trouble: Option<String>,
}

impl Progress {
    /// Whether `position` is the one that was last given out.
    pub fn has_offered(&self, position: Option<&Position>) -> bool {
        self.offered.as_ref().is_some_and(|book| book.token == token_of(position))
    }

    pub fn load(&self, position: Option<&Position>) -> Result<Book> {
        Book::load(position, self.folder.as_deref())
    }

    pub fn outlook(&self) -> Outlook {
        let Some(book) = &self.offered else { return Outlook::default() };
        let unread = book.unread.iter().map(|index| &book.state.streams[*index]);
        let origins = unread.clone().filter_map(|stream| Some(self.found.get(&stream.id)?.origin()));
        let (waiting, is_blind) = (&self.arrivals.waiting, self.arrivals.is_blind());
        let origins = origins.chain(waiting.iter().map(|(url, _)| url.clone()));
        let sizes = unread.map(|stream| stream.known.0 - stream.read.offset);
        let trouble = self.follower.as_ref().and_then(|follower| follower.watcher.trouble());
        Outlook {
            lag: (!is_blind).then(|| sizes.chain(waiting.iter().map(|(_, size)| *size)).sum()),
            backlog: match is_blind {
                true => Backlog::Unknown,
                false => Backlog::of(book.state.streams.len() + waiting.len(), origins),
            },
            trouble: trouble.or_else(|| self.arrivals.trouble()),
        }
    }

    pub fn next(&mut self, files: &Files, unfamiliar: Option<Book>, ask: Ask) -> Result<Option<Portion>> {
        let mut in_step = unfamiliar.is_none();
        let book = unfamiliar.or(self.offered.take());
        let mut book = book.ok_or_else(|| Error::Internal("a position was lost".into()))?;
        let mut tries = 0;
        let found = loop {
            match self.attempt(files, &book, in_step, ask) {
                Err(Error::Io { context, source }) if self.follower.is_some() && tries == RETRIES => {
                    return Err(Error::Unavailable(format!("{context}: {source}")));
                }
                Err(Error::Io { .. }) if self.follower.is_some() => {}
                Err(Error::Unavailable(_)) if tries < RETRIES => {}
                // None of those objects was of use, but the next may be.
                Ok(None) if !self.arrivals.waiting.is_empty() && book.unread.is_empty() => {
                    in_step = true;
                    continue;
                }
                found => break found?,
            }
            (tries, in_step) = (tries + 1, false);
        };
        let mut portion = None;
        if let Some(Attempt { draft, work, restarted, reread }) = found {
            book.apply(draft);
            let since = &mut book.state.followed_since;
            *since = since.or(self.follower.as_ref().map(|follower| follower.began));
            let (position, bytes) = (book.save(self.folder.as_deref())?, work.bytes());
            portion = Some(Portion { rows: files.table(Some(work)), position, bytes, restarted, reread });
        }
        self.offered = Some(book);
        Ok(portion)
    }

    fn tolerance(&self, state: &State) -> Tolerate {
        match self.follower {
            Some(_) => Tolerate::Absence,
            None if state.streams.is_empty() => Tolerate::Nothing,
            None => Tolerate::EmptyFolders,
        }
    }

    /// Whether objects call for a look at everything. Those that were fetched are read before more are.
    fn has_arrivals(&mut self, files: &Files, book: &Book, in_step: bool) -> Result<bool> {
        if !in_step {
            return self.arrivals.start_over(&files.paths, self.tolerance(&book.state)).map(|()| true);
        }
        let is_object = |index: &usize| {
            self.found.get(&book.state.streams[*index].id).is_some_and(|input| input.object.is_some())
        };
        if book.unread.iter().any(is_object) {
            return Ok(false);
        }
        let has_changed = self.follower.is_some() && self.arrivals.poll(&files.paths)?;
        Ok(has_changed || !self.arrivals.waiting.is_empty())
    }

    fn look(&mut self, files: &Files, book: &Book, in_step: bool, ask: Ask) -> Result<Look> {
        let is_quiet = !self.has_arrivals(files, book, in_step)?;
        let (state, tolerate) = (&book.state, self.tolerance(&book.state));
        let Some(follower) = &mut self.follower else {
            if is_quiet && !ask.looks {
                return Ok(Look::Nothing);
            }
            let mut listing = files.paths.list_files(tolerate)?;
            listing.skipped.retain(|_, _| ask.looks || !in_step);
            if state.followed_since.is_some() {
                files.paths.add_rotated(&mut listing.inputs, state.followed_since)?;
            }
            return Ok(Look::Anything(listing));
        };
        let since = state.followed_since.unwrap_or(follower.began);
        Ok(match follower.watcher.poll(&files.paths, since, !in_step)? {
            Change::Grown(inputs) if is_quiet && !inputs.is_empty() => Look::Grown(inputs),
            Change::Grown(_) if is_quiet && !(follower.caught_up && follower.watcher.release()) => {
                Look::Nothing
            }
            _ => Look::Anything(follower.watcher.listing()),
        })
    }

    /// Takes in what `look` saw, without marking anything as read.
    fn draft(
        &mut self,
        files: &Files,
        book: &Book,
        look: Look,
        ask: Ask,
    ) -> Result<(Draft, Reconciled, Skipped)> {
        let separator = files.shape.separator;
        let Listing { mut inputs, skipped } = match look {
            Look::Nothing => return Ok(Default::default()),
            Look::Anything(listing) => listing,
            Look::Grown(inputs) => {
                match extend_grown(book, &self.found, inputs, separator, &mut self.memory)? {
                    Some((streams, mut found)) => {
                        self.found.extend(found.inputs.drain());
                        return Ok((Draft { streams, outline: None }, found, Skipped::new()));
                    }
                    None => {
                        self.follower.as_mut().map(|follower| follower.watcher.listing()).unwrap_or_default()
                    }
                }
            }
        };
        let (mut state, tolerate) = (book.state.clone(), self.tolerance(&book.state));
        let max_bytes = Some(ask.max_bytes).filter(|bytes| *bytes < EVERYTHING);
        inputs.extend(self.arrivals.inputs(&files.paths, &state, (max_bytes, ask.consumers), tolerate)?);
        let mut found = reconcile(&mut state, inputs, separator, ask.consumers, &mut self.memory)?;
        self.found = std::mem::take(&mut found.inputs);
        Ok((book.draft_of(state), found, skipped))
    }

    fn attempt(&mut self, files: &Files, book: &Book, in_step: bool, ask: Ask) -> Result<Option<Attempt>> {
        let is_piped =
            |index: &usize| self.found.get(&book.state.streams[*index].id).is_some_and(|input| input.piped);
        if let Some(follower) =
            self.follower.as_ref().filter(|_| in_step && !book.unread.iter().any(is_piped))
        {
            follower.watcher.drain_pipes();
        }
        let look = self.look(files, book, in_step, ask)?;
        if matches!(look, Look::Nothing) && self.follower.as_ref().is_some_and(|follower| follower.caught_up)
        {
            return Ok(None);
        }
        let (mut draft, found, skipped) = self.draft(files, book, look, ask)?;
        book.add_unread(&mut draft);
        let extents = self.take(&mut draft, ask.max_bytes, files)?;
        let Reconciled { notices, warnings, reread, restarted, copies, superseded, .. } = found;
        let is_empty = book.is_unchanged_by(&mut draft) && notices.is_empty() && !restarted;
        let mut work = Work { extents, notices, warnings, skipped, contexts: None };
        if let Some(follower) = &mut self.follower {
            follower.caught_up = is_empty;
            follower.watcher.forget(&superseded);
            let is_hot = |id| self.found.get(&id).is_some_and(|input| input.held.is_some());
            follower.contexts.keep_latest(|id| in_step && is_hot(id) && !reread.contains(&id));
            if !is_empty {
                work.skipped = newly_skipped(follower.watcher.skipped(), &mut follower.counted);
                work.contexts = Some(Arc::clone(&follower.contexts));
            }
        }
        if !is_empty {
            for (reason, count) in newly_skipped(self.arrivals.skipped(), &mut self.counted) {
                *work.skipped.entry(reason).or_default() += count;
            }
        }
        work.skipped.extend((copies > 0).then(|| (COPY.into(), copies)));
        Ok((!is_empty).then_some(Attempt { draft, work, restarted, reread }))
    }

    /// Marks about `max_bytes` of known records as read.
    fn take(&self, draft: &mut Draft, max_bytes: u64, files: &Files) -> Result<Vec<Extent>> {
        let (mut extents, mut taken, separator) = (Vec::new(), 0, files.shape.separator);
        let unread = draft.streams.values_mut().filter(|stream| stream.read.offset < stream.known.0);
        let mut unread: Vec<_> =
            unread.filter_map(|stream| Some((self.found.get(&stream.id)?, stream))).collect();
        // As within an epoch. Names tend to follow time, and stored files can be skipped only if rows do.
        unread.sort_unstable_by_key(|(input, _)| input.path.as_os_str());
        let inputs = Vec::from_iter(unread.iter().map(|(input, _)| *input));
        for (index, (input, stream)) in unread.into_iter().enumerate() {
            let mut input = Arc::clone(input);
            if input.role == Role::Resting {
                prefetch(inputs[index..].iter().map(|input| (&***input, 0..1)));
                input = Arc::new(Input::clone(&input).fetched(files.paths.format)?);
            }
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
