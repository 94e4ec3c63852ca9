//! The durable log between a push source's clients and its epochs.
//!
//! Records are numbered from 1. A request is acknowledged once its frame is synced, and a segment is
//! removed once an epoch has committed all of it. Every call here blocks.

mod files;
mod keys;
mod quarantine;
mod receipt;
mod segment;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};

use serde::{Deserialize, Serialize};

pub use self::files::write_durably;
use self::keys::Keys;
pub use self::quarantine::Quarantine;
use self::receipt::Receipt;
pub use self::segment::Batch;
use self::segment::Reader;
use self::writer::{Command, Writer};
use crate::{Error, Position, Result, lock};

/// Records are read in pieces of about this size, which can be decoded side by side.
const PIECE_BYTES: usize = 1 << 20;

/// How far a log has been read.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    stream: i64,
    segment: u64,
    offset: u64,
    /// The number of records before it.
    pub records: u64,
}

impl Cursor {
    pub fn load(position: &Position) -> Result<Self> {
        Self::deserialize(position).map_err(|_| {
            Error::Refused("the stored position is not a push source's; give the source a new name".into())
        })
    }

    pub fn save(self) -> Position {
        serde_json::json!(self)
    }

    fn unread(&self, segment: &Segment) -> u64 {
        match segment.number.cmp(&self.segment) {
            std::cmp::Ordering::Less => 0,
            std::cmp::Ordering::Equal => segment.bytes.saturating_sub(self.offset),
            std::cmp::Ordering::Greater => segment.bytes,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Appended {
    Stored,
    /// The same batch, with the same key, was stored before.
    Repeated,
    /// Nothing was stored, and there will be room after a commit.
    Full,
    /// Nothing was stored, because the disk refused it.
    Failed,
}

/// Records end to end, in the order of their numbers.
#[derive(Debug, Clone, Default)]
pub struct Records {
    pub stream: i64,
    pub bytes: Vec<u8>,
    /// Each record's number, and where it ends in `bytes`.
    pub ends: Vec<(u64, usize)>,
}

impl Records {
    fn push(&mut self, number: u64, record: &[u8]) {
        self.bytes.extend_from_slice(record);
        self.ends.push((number, self.bytes.len()));
    }

    pub fn get(&self, number: u64) -> Option<&[u8]> {
        let index = self.ends.binary_search_by_key(&number, |(number, _)| *number).ok()?;
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before].1);
        self.bytes.get(start..self.ends[index].1)
    }
}

/// Records that were stored and cannot be read back.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Loss {
    pub file: PathBuf,
    pub stream: i64,
    pub records: RangeInclusive<u64>,
}

pub struct Reading {
    pub pieces: Vec<Records>,
    pub losses: Vec<Loss>,
    pub end: Cursor,
}

#[derive(Debug, Clone, Copy)]
struct Segment {
    number: u64,
    bytes: u64,
}

/// What has been synced.
#[derive(Clone)]
struct Contents {
    segments: VecDeque<Segment>,
    next_record: u64,
}

impl Contents {
    fn bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.bytes).sum()
    }
}

struct Shared {
    folder: PathBuf,
    stream: i64,
    max_bytes: u64,
    contents: Mutex<Contents>,
}

impl Shared {
    fn path(&self, segment: u64) -> PathBuf {
        self.folder.join(files::name(self.stream, &[segment]))
    }

    /// An empty log takes any batch, which could otherwise be refused for ever.
    fn fits(&self, held: u64, batch: &Batch) -> bool {
        held == 0 || held + batch.bytes() <= self.max_bytes
    }
}

pub struct PushLog {
    shared: Arc<Shared>,
    commands: mpsc::Sender<Command>,
}

impl PushLog {
    /// `committed` is where the last commit left off. Damage does not stop the log from opening.
    pub fn open(source_folder: &Path, committed: Option<Cursor>, max_bytes: u64) -> Result<Self> {
        let folder = source_folder.join("log");
        let found = files::list::<1>(&folder)?;
        let stream = found.first().map(|file| file.stream).or(committed.map(|cursor| cursor.stream));
        let receipt = Receipt::open(&source_folder.join("acknowledged"))?;
        let acknowledged = receipt.read();
        let stream = stream.or(acknowledged.map(|(stream, _)| stream)).unwrap_or_else(|| fastrand::i64(1..));
        if let Some(foreign) = found.iter().find(|file| file.stream != stream) {
            return Err(Error::Refused(format!("{} belongs to another push log", foreign.path.display())));
        }
        let committed = committed.filter(|cursor| cursor.stream == stream).unwrap_or_default();
        let mut keys = Keys::load(source_folder.join("keys"))?;
        let mut contents = Contents { segments: VecDeque::new(), next_record: 1 };
        let mut last_number = committed.segment;
        for files::Found { path, numbers: [number], metadata, .. } in found {
            // A killed run may have written these frames without syncing them.
            std::fs::File::open(&path).and_then(|file| file.sync_data()).map_err(Error::at(&path))?;
            let mut reader = Reader::open(&path, stream, 0, u64::MAX)?;
            while let Some(frame) = reader.next_frame()? {
                contents.next_record = frame.first + frame.count;
                keys.add(frame.payload.map_or(0, |_| frame.key), number);
            }
            // How many records a damaged end held is unknown. Skipping one number gets it reported.
            contents.next_record += u64::from(reader.ends_damaged);
            contents.segments.push_back(Segment { number, bytes: metadata.len() });
            last_number = last_number.max(number);
        }
        files::sync_folder(&folder)?;
        let acknowledged = acknowledged.filter(|(own, _)| *own == stream).map_or(0, |(_, next)| next);
        contents.next_record = contents.next_record.max(committed.records + 1).max(acknowledged);

        let shared = Arc::new(Shared { folder, stream, max_bytes, contents: Mutex::new(contents) });
        let mut writer = Writer::new(Arc::clone(&shared), keys, receipt, last_number);
        writer.trim(committed)?;
        let (commands, received) = mpsc::channel();
        let thread = std::thread::Builder::new().name("push log".into());
        thread.spawn(move || writer.serve(&received)).map_err(Error::at(&shared.folder))?;
        Ok(Self { shared, commands })
    }

    pub fn has_room_for(&self, batch: &Batch) -> bool {
        self.shared.fits(lock(&self.shared.contents).bytes(), batch)
    }

    /// Returns once the batch is synced, or is known not to be stored.
    pub fn append(&self, batch: &Arc<Batch>) -> Appended {
        if batch.records() == 0 {
            return Appended::Stored;
        }
        self.ask(|reply| Command::Append(Arc::clone(batch), reply)).unwrap_or(Appended::Failed)
    }

    /// Removes the segments that lie wholly before `committed`.
    pub fn trim(&self, committed: Cursor) -> Result<()> {
        let answer = self.ask(|reply| Command::Trim(self.own(Some(committed)), reply));
        answer.unwrap_or_else(|| Err(Error::Internal("the push log's writer has stopped".into())))
    }

    fn ask<T>(&self, command: impl FnOnce(mpsc::SyncSender<T>) -> Command) -> Option<T> {
        let (reply, answer) = mpsc::sync_channel(1);
        self.commands.send(command(reply)).ok()?;
        answer.recv().ok()
    }

    fn own(&self, cursor: Option<Cursor>) -> Cursor {
        let stream = self.shared.stream;
        cursor.filter(|cursor| cursor.stream == stream).unwrap_or(Cursor { stream, ..Cursor::default() })
    }

    /// The bytes after `cursor`, and at least 1 while a loss is still to be read. This does not touch the disk.
    pub fn unread(&self, cursor: Option<Cursor>) -> u64 {
        let cursor = self.own(cursor);
        let contents = lock(&self.shared.contents);
        let bytes: u64 = contents.segments.iter().map(|segment| cursor.unread(segment)).sum();
        bytes.max((cursor.records + 1 < contents.next_record).into())
    }

    /// Reads whole frames from `cursor`, until their records reach `max_bytes`.
    pub fn read(&self, cursor: Option<Cursor>, max_bytes: u64) -> Result<Reading> {
        let (start, stream) = (self.own(cursor), self.shared.stream);
        let contents = lock(&self.shared.contents).clone();
        let mut reading = Reading { pieces: Vec::new(), losses: Vec::new(), end: start };
        let (mut taken, mut damaged, mut last) = (0, None::<PathBuf>, self.shared.folder.clone());
        for segment in contents.segments.iter().filter(|segment| start.unread(segment) > 0) {
            last = self.shared.path(segment.number);
            let offset = segment.bytes - start.unread(segment);
            let mut reader = Reader::open(&last, stream, offset, segment.bytes)?;
            while let Some(frame) = reader.next_frame()? {
                let sound_from = frame.first + frame.payload.map_or(frame.count, |_| 0);
                reading.lose_before(sound_from, damaged.take().as_ref().unwrap_or(&last));
                frame.records().for_each(|(number, record)| reading.push(number, record));
                taken += frame.payload.map_or(0, |payload| payload.len() as u64);
                (reading.end.segment, reading.end.offset) = (segment.number, reader.offset);
                if taken >= max_bytes {
                    return Ok(reading);
                }
            }
            if reader.offset < segment.bytes {
                damaged.get_or_insert_with(|| last.clone());
            }
            (reading.end.segment, reading.end.offset) = (segment.number, segment.bytes);
        }
        reading.lose_before(contents.next_record, damaged.as_ref().unwrap_or(&last));
        Ok(reading)
    }
}

impl Reading {
    fn push(&mut self, number: u64, record: &[u8]) {
        match self.pieces.last_mut().filter(|piece| piece.bytes.len() < PIECE_BYTES) {
            Some(piece) => piece.push(number, record),
            None => {
                let (bytes, ends) = (record.to_vec(), vec![(number, record.len())]);
                self.pieces.push(Records { stream: self.end.stream, bytes, ends });
            }
        }
        self.end.records = number;
    }

    fn lose_before(&mut self, record: u64, file: &Path) {
        let records = self.end.records + 1..=record - 1;
        if !records.is_empty() {
            self.end.records = record - 1;
            self.losses.push(Loss { file: file.to_owned(), stream: self.end.stream, records });
        }
    }
}
