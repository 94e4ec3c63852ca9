//! Files that continue no stream: old copies, edits, and what is new.

use std::collections::BTreeSet;
use std::io;

use weir_engine::Result;

use super::{GONE, Reconciler, identity, line_after};
use crate::file::Format;
use crate::file::copies::Original;
use crate::file::input::{Input, Role};
use crate::file::position::{Cursor, Stream};
use crate::file::rotation::former_names;
use crate::file::scan::Notice;
use crate::file::survey::{self, Survey};

/// How many files are surveyed before their results are put away.
const SURVEYS: usize = 128;
const REFUSED: &str = "the file was edited after it was read, and was left unread: its rows would be doubled, \
                       and other files that the outputs were made from are gone";

const REREAD: &str = "was edited and is read again. A count corrected downwards, a deleted record and a record \
                      without an id take effect only with `--fresh`";
const REFILLED: &str = "no longer holds what was read from it, and is read as a new file. If it was edited \
                        rather than refilled, its records without ids now count twice";

pub struct Edit {
    index: usize,
    file: Original,
    survey: Survey,
    /// Whether all that changed is that the last row got its end.
    has_only_grown: bool,
}

impl Reconciler<'_> {
    pub(super) fn strangers(&mut self, mut files: Vec<Original>) -> Result<Vec<Edit>> {
        for history in files.extract_if(.., |file| file.input.role == Role::History) {
            self.state.copies.insert(history.input.stamp);
        }
        files.retain(|file| {
            let refused = self.former(&file.input).and_then(|index| self.state.streams[index].refused);
            !(self.consumers.rows && refused == Some(file.input.stamp))
        });
        for (index, stream) in self.state.streams.iter().enumerate().filter(|_| !files.is_empty()) {
            if let Some(first) = stream.chain.first().filter(|_| !self.is_claimed(index)) {
                self.vanished.push((first, stream.figures.clone(), index));
            }
        }
        self.vanished.sort_unstable();
        let (mut edits, mut files) = (Vec::new(), files.into_iter());
        while files.len() > 0 {
            let some: Vec<Original> = files.by_ref().take(SURVEYS).collect();
            let sought =
                |input| self.former(input).map_or(&[][..], |index| &self.state.streams[index].samples);
            let inputs: Vec<_> = some.iter().map(|file| (&file.input, sought(&file.input))).collect();
            let surveys = survey::all(&inputs, self.separator);
            for (file, survey) in some.into_iter().zip(surveys) {
                let survey = survey.map_err(file.input.failed())?;
                edits.extend(self.stranger(file, survey)?);
            }
        }
        Ok(edits)
    }

    /// The stream that was last seen under this file's path.
    fn former(&self, input: &Input) -> Option<usize> {
        self.by_path.get(&identity(input)).copied().filter(|_| !input.piped && input.role != Role::Departed)
    }

    fn stranger(&mut self, file: Original, mut survey: Survey) -> Result<Option<Edit>> {
        let input = &file.input;
        if self.shorter_copies.contains(&survey.whole) && self.unread_in(&survey.stream).is_none() {
            self.skip(&file);
            return Ok(None);
        }
        if let Some(index) = self.with_grown_row(input).map_err(input.failed())? {
            // No row has moved, so a ledger merges each with its earlier report.
            survey.stream.edited_until = self.state.streams[index].edited_until;
            return Ok(Some(Edit { index, file, survey, has_only_grown: true }));
        }
        let edited = self.former(input).filter(|index| self.is_edit(*index, input, &survey));
        survey.stream.edited_until = edited.map(|_| survey.stream.known.0).filter(|_| self.consumers.ledger);
        let holder = |index: &usize| self.found.inputs.get(&self.state.streams[*index].id);
        if let Some(index) = edited.filter(|i| holder(i).is_none_or(|old| old.role == Role::Departed)) {
            return Ok(Some(Edit { index, file, survey, has_only_grown: false }));
        }
        if let Some(index) = self.unread_in(&survey.stream) {
            return self.shorten(index, file, survey).map(|()| None);
        }
        if self.copied(&survey.stream).next().is_some() || self.starts_resting(&survey.stream)? {
            self.skip(&file);
            return Ok(None);
        }
        let was_there = |old: &Stream| old.stamp != 0 && old.read.offset > 0;
        if self.former(input).is_some_and(|old| !self.is_claimed(old) && was_there(&self.state.streams[old]))
        {
            self.found.warnings.push(format!("{} {REFILLED}", input.origin()));
        }
        survey.stream.id = self.ids.assign(input);
        while self.found.inputs.contains_key(&survey.stream.id) {
            survey.stream.id = self.ids.assign(input);
        }
        let index = self.state.streams.len();
        self.state.streams.push(Stream::default());
        self.put(index, input, survey)?;
        self.claim(index, file).map(|()| None)
    }

    /// The stream that `input` starts with, but whose last row was read before it was whole.
    fn with_grown_row(&self, input: &Input) -> io::Result<Option<usize>> {
        let mut grown = None;
        if input.format == Format::Csv {
            self.starts(input, |index, _| {
                grown = Some(index);
                Ok(())
            })?;
        }
        Ok(grown)
    }

    fn is_edit(&self, index: usize, input: &Input, survey: &Survey) -> bool {
        let (stream, familiar) = (&self.state.streams[index], survey.familiar);
        let holder = self.found.inputs.get(&stream.id);
        // Weaker evidence than a whole record, so it counts only if the old content is nowhere else.
        let keeps_figures = holder.is_none_or(|old| old.role == Role::Departed)
            && stream.figures.survive_in(&survey.stream.figures);
        if !input.is_followed() {
            return familiar > 0 || keeps_figures;
        }
        // A followed log is far more often begun anew than edited, perhaps with the same lines, but
        // not with the same times.
        let was_rotated = holder.is_some_and(|old| former_names(&old.path).any(|name| name == input.path));
        let keeps_most = familiar > 0 && familiar * 2 >= stream.samples.len();
        let keeps_times = survey.has_familiar_time || (keeps_figures && survey.begins_timed);
        // The start of the old content may be a file that is being copied over.
        !was_rotated && (keeps_most || (keeps_times && self.copied(&survey.stream).next().is_none()))
    }

    /// The vanished streams that are long enough to begin with all the records of `part`, and seem to.
    pub(super) fn alike(&self, part: &Stream) -> impl Iterator<Item = usize> {
        let sought = (part.chain.first(), &part.figures);
        let start = self.vanished.partition_point(|(first, figures, _)| (Some(*first), figures) < sought);
        let alike = self.vanished[start..]
            .iter()
            .take_while(move |(first, figures, _)| Some(*first) == sought.0 && figures.starts_with(sought.1));
        alike.map(|(.., index)| *index).filter(|index| part.known.0 <= self.state.streams[*index].known.0)
    }

    /// Those that do.
    fn copied(&self, part: &Stream) -> impl Iterator<Item = usize> {
        self.alike(part).filter(|index| {
            let (trails, whole) = (self.memory.trails.as_ref(), &self.state.streams[*index]);
            trails.is_some_and(|trails| trails.starts(part.chain, whole.id, whole.chain))
        })
    }

    /// A vanished stream that was not read as far as `part`, a shorter copy of it, goes.
    fn unread_in(&self, part: &Stream) -> Option<usize> {
        let furthest = self.copied(part).max_by_key(|index| self.state.streams[*index].read.offset);
        let is_gone = |index: &usize| !self.is_claimed(*index) && !self.resting.contains_key(index);
        furthest.filter(|index| self.state.streams[*index].read.offset < part.known.0 && is_gone(index))
    }

    /// Lets a shorter copy stand in for a file that went before it was read.
    fn shorten(&mut self, index: usize, file: Original, mut survey: Survey) -> Result<()> {
        let (old, new) = (&self.state.streams[index], &mut survey.stream);
        (new.id, new.read, new.edited_until) = (old.id, old.read, old.edited_until);
        self.found.reread.push(old.passing_id());
        self.found.notices.push(Notice {
            origin: old.path.clone(),
            line: line_after(new.known.0, new.known_lines),
            stream: old.passing_id(),
            position: new.known.0,
            cause: GONE.into(),
        });
        self.put(index, &file.input, survey)?;
        self.claim(index, file)
    }

    pub(super) fn skip(&mut self, copy: &Original) {
        let stamps = copy.copies.iter().chain([&copy.input]).map(|copy| copy.stamp);
        self.found.copies += stamps.clone().filter(|stamp| !self.seen_copies.contains(stamp)).count() as u64;
        self.state.copies.extend(stamps);
    }

    pub(super) fn settle_edits(&mut self, edits: Vec<Edit>) -> Result<()> {
        let edited: BTreeSet<usize> = edits.iter().map(|edit| edit.index).collect();
        let mut delivered = (0..self.state.streams.len()).filter(|i| self.state.streams[*i].read.offset > 0);
        let can_restart = delivered.all(|index| self.is_claimed(index) || edited.contains(&index));
        for Edit { index, file, mut survey, has_only_grown } in edits {
            let old = &mut self.state.streams[index];
            if let Some(holder) = self.found.inputs.remove(&old.id) {
                self.found.superseded.extend(holder.lineage);
                self.state.copies.extend((holder.role == Role::Resting).then_some(holder.stamp));
            }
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
            if self.consumers.ledger && !has_only_grown {
                self.found.warnings.push(format!("{} {REREAD}", file.input.origin()));
            }
            (survey.stream.id, survey.stream.copies) = (old.id, std::mem::take(&mut old.copies));
            self.found.reread.push(old.id);
            self.found.restarted |= self.consumers.rows;
            self.put(index, &file.input, survey)?;
            self.claim(index, file)?;
        }
        if self.found.restarted {
            self.state.streams.iter_mut().for_each(|stream| stream.read = Cursor::default());
            self.found.reread = self.state.streams.iter().flat_map(|s| [s.id, s.passing_id()]).collect();
            self.new_tails.extend(0..self.state.streams.len());
        }
        Ok(())
    }
}
