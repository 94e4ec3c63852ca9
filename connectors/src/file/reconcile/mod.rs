//! Matches the files that are there now to the streams that earlier runs read.

mod resting;
mod strangers;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use weir_engine::{Consumers, Error, Result};
use xxhash_rust::xxh3::Xxh3;

use super::Format;
use super::book::Book;
use super::changes::{self, Resumes};
use super::copies::{Ids, Original};
use super::figures::Figures;
use super::input::{Input, Role, Writing};
use super::position::{Digest, State, Stream, Tail};
use super::scan::Notice;
use super::survey::{self, Survey, digest_at, survey};
use super::trail::Trails;
use super::window::Window;

/// How many shorter copies a stream remembers.
const COPIES: usize = 8;
const GONE: &str = "the file went away before it was read to its end";

pub type InputsByStream = HashMap<i64, Arc<Input>>;

#[derive(Default)]
pub struct Reconciled {
    /// The file that holds each stream, by id. A stream without one has vanished.
    pub inputs: InputsByStream,
    pub notices: Vec<Notice>,
    pub warnings: Vec<String>,
    pub reread: Vec<i64>,
    pub restarted: bool,
    /// Files newly found to repeat another.
    pub copies: u64,
    /// The lineages of departed files whose edited versions have taken their place.
    pub superseded: Vec<u64>,
}

/// What is known of the streams besides their position.
#[derive(Default)]
pub struct Memory {
    pub trails: Option<Trails>,
    resumes: Resumes,
}

struct Reconciler<'a> {
    state: &'a mut State,
    memory: &'a mut Memory,
    separator: Option<u8>,
    consumers: Consumers,
    /// Indexes into the streams as they were loaded. Those with one head are kept by their lengths.
    by_head: HashMap<Digest, BTreeMap<u64, Vec<usize>>>,
    by_known: HashMap<Digest, Vec<usize>>,
    head_lengths: BTreeSet<u64>,
    by_path: HashMap<String, usize>,
    /// The streams that no file continues, sorted by their first records and their figures.
    vanished: Vec<(u64, Figures, usize)>,
    /// By the index of its stream, each object that is as it was.
    resting: HashMap<usize, Input>,
    shorter_copies: HashSet<Digest>,
    ids: Ids,
    /// Streams whose unfinished last record is still to be reported.
    new_tails: BTreeSet<usize>,
    claimed: HashSet<usize>,
    seen_copies: BTreeSet<u64>,
    found: Reconciled,
}

/// Brings `state` up to date with `inputs`, without marking anything new as read.
pub fn reconcile(
    state: &mut State,
    mut inputs: Vec<Input>,
    separator: Option<u8>,
    consumers: Consumers,
    memory: &mut Memory,
) -> Result<Reconciled> {
    let present = state.streams.iter().enumerate().filter(|(_, stream)| stream.stamp != 0);
    let by_stamp: HashMap<u64, usize> = present.map(|(index, stream)| (stream.stamp, index)).collect();
    let by_lineage = memory.resumes.align(state, &inputs);
    let grown = |input: &Input| by_lineage.get(&input.lineage?).copied();
    let objects = inputs.iter().filter(|input| input.object.is_some()).map(|input| input.stamp);
    let mut repeating: HashSet<u64> = objects.filter(|stamp| state.copies.contains(stamp)).collect();
    let mut work = Reconciler::new(state, memory, separator, consumers);
    let resting = inputs.extract_if(.., |input| input.role == Role::Resting);
    work.resting = resting.filter_map(|input| Some((*by_stamp.get(&input.stamp)?, input))).collect();
    inputs.retain(|input| input.role != Role::History || work.candidates(input).next().is_some());
    let stream_of = |input: &Input| by_stamp.get(&input.stamp).copied().or_else(|| grown(input));

    let mut changed = Vec::new();
    for file in changes::sort(work.state, inputs, stream_of)? {
        let input = &file.input;
        let is_current = |index: &&usize| work.state.streams[**index].is_current(input);
        if let Some(&index) = by_stamp.get(&input.stamp).filter(is_current) {
            work.claim(index, file)?;
        } else if let Some(index) = grown(input).filter(|index| !work.is_claimed(*index))
            && work.resumed(index, input)?
        {
            work.claim(index, file)?;
        } else {
            changed.push(file);
        }
    }
    // A file under a stream's own path has the first claim to it.
    changed.sort_by_cached_key(|file| !work.by_path.contains_key(&identity(&file.input)));
    let mut strangers = Vec::new();
    for file in changed {
        match work.longest(&file.input).map_err(file.input.failed())? {
            Some((index, window)) => match work.extend(index, &file.input, window)? {
                true => work.claim(index, file)?,
                false => work.skip(&file),
            },
            None => strangers.push(file),
        }
    }
    let edits = work.strangers(strangers)?;
    work.claim_resting()?;
    work.settle_edits(edits)?;
    // An object that was a copy stays one, unless it now holds a stream.
    work.found.inputs.values().for_each(|holder| _ = repeating.remove(&holder.stamp));
    work.state.copies.extend(repeating);
    Ok(work.finish())
}

/// [`reconcile`] for when nothing but `grown` has changed, which looks at no other stream. Returns
/// theirs by index, unless one of the files is not the known holder of one.
pub fn extend_grown(
    book: &Book,
    holders: &InputsByStream,
    grown: Vec<Input>,
    separator: Option<u8>,
    memory: &mut Memory,
) -> Result<Option<(BTreeMap<usize, Stream>, Reconciled)>> {
    let mut index_of = |input: &Input| {
        let index = memory.resumes.align_one(book, input)?;
        let holder = holders.get(&book.state.streams[index].id)?;
        (holder.lineage == input.lineage && input.role != Role::History).then_some(index)
    };
    let Some(indexes) = grown.iter().map(&mut index_of).collect::<Option<Vec<_>>>() else { return Ok(None) };
    let streams = indexes.iter().map(|index| book.state.streams[*index].clone()).collect();
    let mut state = State { streams, ..State::default() };
    let mut work = Reconciler::new(&mut state, memory, separator, Consumers::default());
    for (index, input) in grown.into_iter().enumerate() {
        if !work.state.streams[index].is_current(&input) && !work.resumed(index, &input)? {
            return Ok(None);
        }
        work.claim(index, Original { input, copies: Vec::new() })?;
    }
    let found = work.finish();
    Ok(Some((indexes.into_iter().zip(state.streams).collect(), found)))
}

/// The line of the next record. A place between records lies before the line end.
fn line_after(offset: u64, lines: u64) -> u64 {
    lines + 1 + u64::from(offset > 0)
}

fn identity(input: &Input) -> String {
    match std::path::absolute(&input.path) {
        Ok(absolute) if !input.piped && input.object.is_none() => absolute.display().to_string(),
        _ => input.origin(),
    }
}

/// A last CSV row that was read without its line end may have grown since.
fn is_between_records(input: &Input, window: &mut Window) -> io::Result<bool> {
    Ok(input.format != Format::Csv || matches!(window.peek(1)?, [] | [b'\r' | b'\n', ..]))
}

impl<'a> Reconciler<'a> {
    fn new(
        state: &'a mut State,
        memory: &'a mut Memory,
        separator: Option<u8>,
        consumers: Consumers,
    ) -> Self {
        let mut by_head = HashMap::<Digest, BTreeMap<u64, Vec<usize>>>::default();
        let mut by_known = HashMap::<Digest, Vec<usize>>::default();
        for (index, stream) in state.streams.iter().enumerate().filter(|(_, stream)| stream.known.0 > 0) {
            by_head.entry(stream.head).or_default().entry(stream.known.0).or_default().push(index);
            by_known.entry(stream.known).or_default().push(index);
        }
        Self {
            head_lengths: by_head.keys().map(|head| head.0).collect(),
            by_head,
            by_known,
            by_path: state.streams.iter().enumerate().map(|(index, s)| (s.path.clone(), index)).collect(),
            shorter_copies: state.streams.iter().flat_map(|stream| stream.copies.clone()).collect(),
            ids: Ids::besides(state.streams.iter().filter(|s| s.known.0 > 0).map(|stream| stream.id)),
            new_tails: BTreeSet::new(),
            claimed: HashSet::default(),
            found: Reconciled::default(),
            vanished: Vec::new(),
            resting: HashMap::default(),
            seen_copies: state.copies.clone(),
            state,
            memory,
            separator,
            consumers,
        }
    }

    fn is_claimed(&self, index: usize) -> bool {
        self.found.inputs.contains_key(&self.state.streams[index].id)
    }

    fn claim(&mut self, index: usize, file: Original) -> Result<()> {
        let stream = &mut self.state.streams[index];
        for copy in &file.copies {
            self.state.copies.insert(copy.stamp);
            if self.seen_copies.contains(&copy.stamp) {
                continue;
            }
            self.found.copies += 1;
            let digest = Window::hashing(copy).and_then(|mut window| survey::whole(&mut window));
            let digest = digest.map_err(copy.failed())?;
            if !stream.copies.contains(&digest) {
                stream.copies.insert(0, digest);
                stream.copies.truncate(COPIES);
            }
        }
        (stream.path, stream.stamp, stream.refused) = (identity(&file.input), file.input.stamp, None);
        self.claimed.insert(index);
        self.found.inputs.insert(stream.id, Arc::new(file.input));
        Ok(())
    }

    /// The streams that begin as `input` does, with their lengths.
    fn candidates(&self, input: &Input) -> impl Iterator<Item = (&u64, &Vec<usize>)> {
        let heads = self.head_lengths.range(..=input.head.len() as u64);
        heads.filter_map(|length| self.by_head.get(&survey::head(input, *length))).flatten()
    }

    /// Extends the stream that `input` held before it grew, without reading that again.
    fn resumed(&mut self, index: usize, input: &Input) -> Result<bool> {
        let Some(hasher) = self.memory.resumes.hasher(input) else { return Ok(false) };
        let known = self.state.streams[index].known.0;
        let mut window = Window::resuming(input, known, hasher).map_err(input.failed())?;
        if !is_between_records(input, &mut window).map_err(input.failed())? {
            return Ok(false);
        }
        self.extend(index, input, window)
    }

    /// Shows `visit` each free stream that `input` starts with, shortest first, with the window at its end.
    fn starts(
        &self,
        input: &Input,
        mut visit: impl FnMut(usize, &mut Window) -> io::Result<()>,
    ) -> io::Result<Option<Window>> {
        let is_free = |index: &&usize| !self.is_claimed(**index);
        let free = self.candidates(input).filter(|(_, streams)| streams.iter().any(|index| is_free(&index)));
        let lengths: BTreeSet<u64> = free.map(|(length, _)| *length).collect();
        if lengths.is_empty() {
            return Ok(None);
        }
        let mut window = Window::hashing(input)?;
        for length in lengths {
            let Some(digest) = digest_at(&mut window, length)? else { break };
            if let Some(index) = self.by_known.get(&digest).and_then(|same| same.iter().rfind(is_free)) {
                visit(*index, &mut window)?;
            }
        }
        Ok(Some(window))
    }

    /// The longest free stream that `input` continues, and a window that is marked at its end.
    fn longest(&self, input: &Input) -> io::Result<Option<(usize, Window)>> {
        let mut longest: Option<(usize, Xxh3)> = None;
        let window = self.starts(input, |index, window| {
            if is_between_records(input, window)? {
                longest = Some((index, window.hasher()));
            }
            Ok(())
        })?;
        let Some(((index, hasher), mut window)) = longest.zip(window) else { return Ok(None) };
        let known = self.state.streams[index].known.0;
        let is_there = window.digest().0 == known && window.offset() == known;
        Ok(Some((index, if is_there { window } else { Window::resuming(input, known, hasher)? })))
    }

    /// `window` is marked where the stream's known records end. Returns whether `input` is to hold the
    /// stream: a resting object keeps it from a mere copy.
    fn extend(&mut self, index: usize, input: &Input, window: Window) -> Result<bool> {
        let old = &self.state.streams[index];
        let survey = survey(input, window, old.clone(), self.separator, &[]).map_err(input.failed())?;
        let adds_nothing =
            survey.stream.known == old.known && (survey.stream.tail.is_none() || old.tail.is_some());
        if adds_nothing && self.resting.contains_key(&index) {
            return Ok(false);
        }
        if old.has_rejected_tail()
            || old.refused.is_some()
            || (old.stamp == 0 && old.read.offset < old.known.0)
        {
            self.found.reread.push(old.passing_id());
        }
        self.put(index, input, survey).map(|()| true)
    }

    /// Makes the surveyed stream the one at `index`.
    fn put(&mut self, index: usize, input: &Input, survey: Survey) -> Result<()> {
        let Survey { stream, hasher, links, .. } = survey;
        if let Some(trails) = &self.memory.trails {
            trails.extend(stream.id, links).map_err(Error::at(trails.path(stream.id)))?;
        }
        self.memory.resumes.add(input, &stream, hasher);
        self.new_tails.insert(index);
        self.state.streams[index] = stream;
        Ok(())
    }

    fn finish(self) -> Reconciled {
        let Self { state, new_tails, claimed, mut found, .. } = self;
        let mut index = 0;
        state.streams.retain_mut(|stream| {
            // A stream without a whole record is never continued: a new one takes its place, and its id.
            let is_replaced = stream.known.0 == 0 && !claimed.contains(&index);
            let input =
                found.inputs.get(&stream.id).filter(|input| input.stamp == stream.stamp && !is_replaced);
            let mut notice = |origin, line, position, cause| {
                found.notices.push(Notice { origin, line, stream: stream.passing_id(), position, cause });
            };
            match (input, &stream.tail) {
                (Some(input), Some(tail)) if new_tails.contains(&index) && stream.has_rejected_tail() => {
                    notice(input.origin(), tail.line, tail.position, tail.cause.clone());
                }
                (None, _) if stream.stamp != 0 && stream.read.offset < stream.known.0 => {
                    notice(
                        stream.path.clone(),
                        line_after(stream.read.offset, stream.read.lines),
                        stream.read.offset,
                        GONE.into(),
                    );
                }
                (None, Some(tail)) if stream.known.0 > 0 && tail.writing == Writing::Active => {
                    notice(stream.path.clone(), tail.line, tail.position, tail.cause.clone());
                }
                _ => {}
            }
            index += 1;
            if input.is_none() {
                stream.stamp = 0;
            }
            // Without one whole record there is nothing to continue, and its reject is out of date.
            let is_void = input.is_none() && stream.known.0 == 0;
            if is_void && stream.has_rejected_tail() {
                found.reread.push(stream.passing_id());
            }
            if let (None, Some(tail @ Tail { writing: Writing::Active, .. })) = (input, &mut stream.tail) {
                tail.writing = Writing::Quiet;
            }
            !is_void
        });
        found
    }
}
