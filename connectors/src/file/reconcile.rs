//! Matches the files that are there now to the streams that earlier runs read.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use weir_engine::{Consumers, Result};

use super::Format;
use super::copies::{Ids, Original, originals};
use super::input::Input;
use super::position::{Cursor, Digest, State, Stream};
use super::scan::Notice;
use super::survey::{self, Survey, digest_at, survey};
use super::window::Window;

/// How many shorter copies a stream remembers.
const COPIES: usize = 8;
const REFUSED: &str = "the file was edited after it was read, and was left unread: its rows would be doubled, \
                       and other files that the outputs were made from are gone";
const GONE: &str = "the file went away before it was read to its end";

pub type InputsByStream = HashMap<i64, Arc<Input>>;

#[derive(Default)]
pub struct Reconciled {
    /// The file that holds each stream, by id. A stream without one has vanished.
    pub inputs: InputsByStream,
    pub notices: Vec<Notice>,
    pub reread: Vec<i64>,
    pub restarted: bool,
    /// Files newly found to repeat another.
    pub copies: u64,
}

struct Reconciler<'a> {
    state: &'a mut State,
    separator: Option<u8>,
    consumers: Consumers,
    /// Indexes into the streams as they were loaded.
    by_head: HashMap<Digest, Vec<usize>>,
    head_lengths: BTreeSet<u64>,
    by_path: HashMap<String, usize>,
    shorter_copies: HashSet<Digest>,
    ids: Ids,
    /// Streams whose unfinished last record is still to be reported.
    new_tails: BTreeSet<usize>,
    seen_copies: BTreeSet<u64>,
    found: Reconciled,
}

/// Brings `state` up to date with `inputs`, without marking anything new as read.
pub fn reconcile(
    state: &mut State,
    inputs: Vec<Input>,
    separator: Option<u8>,
    consumers: Consumers,
) -> Result<Reconciled> {
    let present = state.streams.iter().enumerate().filter(|(_, stream)| stream.stamp != 0);
    let by_stamp: HashMap<u64, usize> = present.map(|(index, stream)| (stream.stamp, index)).collect();
    let seen_copies = state.copies.clone();
    let stamps: BTreeSet<u64> = inputs.iter().map(|input| input.stamp).collect();
    // When nothing at all has changed, copies need not be compared with their originals again.
    let files = if stamps == by_stamp.keys().chain(&seen_copies).copied().collect() {
        let inputs = inputs.into_iter().filter(|input| by_stamp.contains_key(&input.stamp));
        inputs.map(|input| Original { input, copies: Vec::new() }).collect()
    } else {
        state.copies.clear();
        originals(inputs)?
    };

    let mut work = Reconciler::new(state, separator, consumers, seen_copies);
    let mut changed = Vec::new();
    for file in files {
        match by_stamp.get(&file.input.stamp) {
            Some(&index) => work.claim(index, file)?,
            None => changed.push(file),
        }
    }
    // A file under a stream's own path has the first claim to it.
    changed.sort_by_cached_key(|file| !work.by_path.contains_key(&identity(&file.input)));
    let mut strangers = Vec::new();
    for file in changed {
        match work.continued(&file.input).map_err(file.input.failed())? {
            Some(index) => work.claim(index, file)?,
            None => strangers.push(file),
        }
    }
    let mut edits = Vec::new();
    for file in strangers {
        edits.extend(work.stranger(file)?);
    }
    work.settle_edits(edits)?;
    Ok(work.finish())
}

fn identity(input: &Input) -> String {
    match std::path::absolute(&input.path) {
        Ok(absolute) if !input.piped => absolute.display().to_string(),
        _ => input.origin(),
    }
}

struct Edit {
    index: usize,
    file: Original,
    stream: Stream,
}

impl<'a> Reconciler<'a> {
    fn new(
        state: &'a mut State,
        separator: Option<u8>,
        consumers: Consumers,
        seen_copies: BTreeSet<u64>,
    ) -> Self {
        let mut by_head = HashMap::<Digest, Vec<usize>>::default();
        for (index, stream) in state.streams.iter().enumerate().filter(|(_, stream)| stream.known.0 > 0) {
            by_head.entry(stream.head).or_default().push(index);
        }
        Self {
            head_lengths: by_head.keys().map(|head| head.0).collect(),
            by_head,
            by_path: state.streams.iter().enumerate().map(|(index, s)| (s.path.clone(), index)).collect(),
            shorter_copies: state.streams.iter().flat_map(|stream| stream.copies.clone()).collect(),
            ids: Ids::besides(state.streams.iter().filter(|s| s.known.0 > 0).map(|stream| stream.id)),
            new_tails: BTreeSet::new(),
            found: Reconciled::default(),
            state,
            separator,
            consumers,
            seen_copies,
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
        self.found.inputs.insert(stream.id, Arc::new(file.input));
        Ok(())
    }

    /// Finds the longest free stream that `input` starts with, and extends it.
    fn continued(&mut self, input: &Input) -> io::Result<Option<usize>> {
        let heads = self.head_lengths.range(..=input.head.len() as u64);
        let candidates = heads.filter_map(|length| self.by_head.get(&survey::head(input, *length)));
        let mut candidates: Vec<usize> =
            candidates.flatten().copied().filter(|i| !self.is_claimed(*i)).collect();
        if candidates.is_empty() {
            return Ok(None);
        }
        candidates.sort_by_key(|index| self.state.streams[*index].known.0);
        let mut window = Window::hashing(input)?;
        let mut longest = None;
        for index in candidates {
            let known = self.state.streams[index].known;
            // A last row that was read without its line end may have grown since.
            if digest_at(&mut window, known.0)? == Some(known)
                && (input.format != Format::Csv || matches!(window.peek(1)?, [] | [b'\r' | b'\n', ..]))
            {
                longest = Some(index);
            }
        }
        let Some(index) = longest else { return Ok(None) };
        let old = self.state.streams[index].clone();
        if window.offset() != old.known.0 {
            window = Window::hashing(input)?;
            digest_at(&mut window, old.known.0)?;
        }
        if old.tail.is_some() || old.refused.is_some() || (old.stamp == 0 && old.read.offset < old.known.0) {
            self.found.reread.push(old.passing_id());
        }
        let Survey { stream, .. } = survey(input, window, old, self.separator, &[])?;
        self.new_tails.insert(index);
        self.state.streams[index] = stream;
        Ok(Some(index))
    }

    /// Takes a file that continues no stream: an old copy, an edit, or something new.
    fn stranger(&mut self, file: Original) -> Result<Option<Edit>> {
        let input = &file.input;
        let former = self.by_path.get(&identity(input)).copied().filter(|_| !input.piped);
        let old = former.map(|index| &self.state.streams[index]);
        if self.consumers.rows && old.is_some_and(|old| old.refused == Some(input.stamp)) {
            return Ok(None);
        }
        let sought = old.map_or(&[][..], |old| &old.samples);
        let Survey { mut stream, whole, familiar } = Window::hashing(input)
            .and_then(|window| survey(input, window, Stream::default(), self.separator, sought))
            .map_err(input.failed())?;
        if self.shorter_copies.contains(&whole) {
            let stamps = file.copies.iter().chain([input]).map(|copy| copy.stamp);
            self.found.copies +=
                stamps.clone().filter(|stamp| !self.seen_copies.contains(stamp)).count() as u64;
            self.state.copies.extend(stamps);
            return Ok(None);
        }
        stream.edited_until = Some(stream.known.0).filter(|_| familiar && self.consumers.ledger);
        if let Some(index) = former.filter(|index| familiar && !self.is_claimed(*index)) {
            return Ok(Some(Edit { index, file, stream }));
        }
        stream.id = self.ids.assign(input);
        while self.found.inputs.contains_key(&stream.id) {
            stream.id = self.ids.assign(input);
        }
        let index = self.state.streams.len();
        self.state.streams.push(stream);
        self.new_tails.insert(index);
        self.claim(index, file).map(|()| None)
    }

    fn settle_edits(&mut self, edits: Vec<Edit>) -> Result<()> {
        let edited: BTreeSet<usize> = edits.iter().map(|edit| edit.index).collect();
        let mut delivered = (0..self.state.streams.len()).filter(|i| self.state.streams[*i].read.offset > 0);
        let can_restart = delivered.all(|index| self.is_claimed(index) || edited.contains(&index));
        for Edit { index, file, stream } in edits {
            let old = &mut self.state.streams[index];
            self.found.reread.push(old.passing_id());
            if self.consumers.rows && !can_restart {
                old.refused = Some(file.input.stamp);
                let (origin, cause) = (file.input.origin(), REFUSED.into());
                self.found.notices.push(Notice {
                    origin,
                    line: 1,
                    stream: old.passing_id(),
                    position: 0,
                    cause,
                });
                continue;
            }
            *old = Stream { id: old.id, copies: std::mem::take(&mut old.copies), ..stream };
            self.found.reread.push(old.id);
            self.found.restarted |= self.consumers.rows;
            self.new_tails.insert(index);
            self.claim(index, file)?;
        }
        if self.found.restarted {
            self.state.streams.iter_mut().for_each(|stream| stream.read = Cursor::default());
            self.found.reread = self.state.streams.iter().flat_map(|s| [s.id, s.passing_id()]).collect();
            self.new_tails.extend(0..self.state.streams.len());
        }
        Ok(())
    }

    fn finish(self) -> Reconciled {
        let Self { state, new_tails, mut found, .. } = self;
        let mut index = 0;
        state.streams.retain_mut(|stream| {
            let input = found.inputs.get(&stream.id).filter(|input| input.stamp == stream.stamp);
            let mut notice = |origin, line, position, cause| {
                found.notices.push(Notice { origin, line, stream: stream.passing_id(), position, cause });
            };
            match (input, &stream.tail) {
                (Some(input), Some(tail)) if new_tails.contains(&index) => {
                    notice(input.origin(), tail.line, tail.position, tail.cause.clone());
                }
                (None, _) if stream.stamp != 0 && stream.read.offset < stream.known.0 => {
                    notice(stream.path.clone(), stream.read.lines + 1, stream.read.offset, GONE.into());
                }
                _ => {}
            }
            index += 1;
            if input.is_none() {
                stream.stamp = 0;
            }
            // Without one whole record there is nothing to continue, and its reject is out of date.
            let is_void = input.is_none() && stream.known.0 == 0;
            if is_void {
                found.reread.push(stream.passing_id());
            }
            !is_void
        });
        found
    }
}
