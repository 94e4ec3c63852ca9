//! The thread that changes the log. Requests that arrive during one sync share the next.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender};

use super::keys::Keys;
use super::receipt::Receipt;
use super::segment::{self, Batch};
use super::{Appended, Cursor, Segment, Shared, files};
use crate::{Error, Result, lock};

const SEGMENT_BYTES: u64 = 16 << 20;

pub enum Command {
    Append(Arc<Batch>, SyncSender<Appended>),
    Trim(Cursor, SyncSender<Result<()>>),
}

pub struct Writer {
    shared: Arc<Shared>,
    keys: Keys,
    receipt: Receipt,
    /// The segment being written. Those of earlier runs are never written again.
    active: Option<(File, Segment)>,
    last_number: u64,
    /// A write failed, and what it left has not yet been cut off.
    is_dirty: bool,
    is_failing: bool,
}

impl Writer {
    pub fn new(shared: Arc<Shared>, keys: Keys, receipt: Receipt, last_number: u64) -> Self {
        Self { shared, keys, receipt, active: None, last_number, is_dirty: false, is_failing: false }
    }

    /// Sleeps until there is a command, and ends with the log. A caller that is gone needs no answer.
    pub fn serve(mut self, commands: &Receiver<Command>) {
        while let Ok(first) = commands.recv() {
            let mut group = Vec::new();
            for command in [first].into_iter().chain(commands.try_iter()) {
                match command {
                    Command::Append(batch, reply) => group.push((batch, reply)),
                    Command::Trim(cursor, reply) => drop(reply.send(self.trim(cursor))),
                }
            }
            let batches: Vec<&Batch> = group.iter().map(|(batch, _)| &**batch).collect();
            for (outcome, (_, reply)) in self.append(&batches).into_iter().zip(&group) {
                reply.send(outcome).ok();
            }
        }
    }

    fn append(&mut self, batches: &[&Batch]) -> Vec<Appended> {
        let (held, mut next) = {
            let contents = lock(&self.shared.contents);
            (contents.bytes(), contents.next_record)
        };
        let (mut frames, mut keys) = (Vec::new(), HashSet::new());
        let mut admit = |batch: &&Batch| {
            if self.keys.contains(batch.key) || keys.contains(&batch.key) {
                return Appended::Repeated;
            }
            if !self.shared.fits(held + frames.len() as u64, batch) {
                return Appended::Full;
            }
            batch.write_frame(self.shared.stream, next, &mut frames);
            next += batch.records();
            keys.extend((batch.key != 0).then_some(batch.key));
            Appended::Stored
        };
        let mut outcomes: Vec<Appended> = batches.iter().map(&mut admit).collect();
        if frames.is_empty() {
            return outcomes;
        }
        match self.write(&frames, next) {
            Ok(()) => {
                keys.into_iter().for_each(|key| self.keys.add(key, self.last_number));
                self.is_failing = false;
            }
            Err(error) => {
                if !std::mem::replace(&mut self.is_failing, true) {
                    tracing::error!("requests are refused until the push log can be written: {error}");
                }
                // If this fails too, the next write tries it again first.
                self.undo().ok();
                outcomes.fill(Appended::Failed);
            }
        }
        outcomes
    }

    fn write(&mut self, frames: &[u8], next_record: u64) -> Result<()> {
        self.undo()?;
        // Small segments let a small log give back room before all of it is read.
        let full = SEGMENT_BYTES.min(self.shared.max_bytes / 8);
        let active = match self.active.take().filter(|(_, segment)| segment.bytes <= full) {
            Some(active) => active,
            None => self.create()?,
        };
        let (file, segment) = self.active.insert(active);
        let path = self.shared.path(segment.number);
        let header = if segment.bytes == 0 { segment::header(None) } else { Vec::new() };
        let start = segment.bytes + header.len() as u64;
        self.is_dirty = true;
        file.write_all_at(&header, 0)
            .and_then(|()| file.write_all_at(frames, start))
            .map_err(Error::at(&path))?;
        file.sync_data().map_err(Error::at(&path))?;
        if segment.bytes == 0 {
            files::sync_folder(&self.shared.folder)?;
        }
        self.is_dirty = false;
        self.receipt.write(self.shared.stream, next_record);
        segment.bytes = start + frames.len() as u64;

        let mut contents = lock(&self.shared.contents);
        contents.segments.pop_back_if(|last| last.number == segment.number);
        contents.segments.push_back(*segment);
        contents.next_record = next_record;
        Ok(())
    }

    fn create(&mut self) -> Result<(File, Segment)> {
        let number = self.last_number + 1;
        let path = self.shared.path(number);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
        let file = file.map_err(Error::at(&path))?;
        self.last_number = number;
        Ok((file, Segment { number, bytes: 0 }))
    }

    /// Cuts off a failed write, whose records a later run would otherwise find and deliver.
    fn undo(&mut self) -> Result<()> {
        if let Some((file, segment)) = self.active.as_ref().filter(|_| self.is_dirty) {
            let cut = file.set_len(segment.bytes).and_then(|()| file.sync_data());
            cut.map_err(Error::at(self.shared.path(segment.number)))?;
        }
        self.is_dirty = false;
        Ok(())
    }

    pub fn trim(&mut self, cursor: Cursor) -> Result<()> {
        let segments = lock(&self.shared.contents).segments.clone();
        let read: Vec<Segment> =
            segments.into_iter().take_while(|segment| cursor.unread(segment) == 0).collect();
        let Some(last) = read.last() else { return Ok(()) };
        // Removing segments is what frees a full disk, so it must not wait for room to save keys in.
        if let Err(error) = self.keys.save_through(last.number) {
            tracing::warn!(
                "idempotency keys will be forgotten by a restart until they can be saved: {error}"
            );
        }
        for segment in read {
            files::remove(&self.shared.path(segment.number))?;
            self.active.take_if(|(_, active)| active.number == segment.number);
            lock(&self.shared.contents).segments.pop_front();
        }
        Ok(())
    }
}
