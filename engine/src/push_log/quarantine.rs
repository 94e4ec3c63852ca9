//! Rejected records that cannot be read from their source again. They wait here to be replayed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::segment::{self, Batch, Reader};
use super::{Records, files};
use crate::{Error, Result};

/// A file takes at least a block of the disk.
const BLOCK_BYTES: u64 = 4096;

struct Held {
    path: PathBuf,
    stream: i64,
    records: RangeInclusive<u64>,
    bytes: u64,
    since: SystemTime,
}

pub struct Quarantine {
    folder: PathBuf,
    keep_for: Duration,
    max_bytes: u64,
    /// Oldest first.
    files: VecDeque<Held>,
    bytes: u64,
}

impl Quarantine {
    pub fn open(source_folder: &Path, keep_for: Duration, max_bytes: u64) -> Result<Self> {
        let folder = source_folder.join("quarantine");
        let mut held = Vec::new();
        for files::Found { path, stream, numbers: [first, last], metadata } in files::list(&folder)? {
            let since = metadata.modified().map_err(Error::at(&path))?;
            held.push(Held {
                path,
                stream,
                records: first..=last,
                bytes: metadata.len().max(BLOCK_BYTES),
                since,
            });
        }
        held.sort_by_key(|file| file.since);
        let bytes = held.iter().map(|file| file.bytes).sum();
        let mut quarantine = Self { folder, keep_for, max_bytes, files: held.into(), bytes };
        quarantine.expire()?;
        Ok(quarantine)
    }

    /// Returns once the records are on disk.
    pub fn keep(&mut self, stream: i64, records: &BTreeMap<u64, &[u8]>) -> Result<()> {
        let (Some(&first), Some(&last)) = (records.keys().next(), records.keys().next_back()) else {
            return Ok(());
        };
        let mut frames = segment::header(None);
        for (number, record) in records {
            let mut batch = Batch::default();
            batch.push(record);
            batch.write_frame(stream, *number, &mut frames);
        }
        let path = self.folder.join(files::name(stream, &[first, last]));
        // An epoch that is tried again rejects the same records again.
        let again = path.exists().then(|| self.files.iter().rposition(|file| file.path == path)).flatten();
        files::write_durably(&path, &frames)?;
        self.bytes -= again.and_then(|index| self.files.remove(index)).map_or(0, |file| file.bytes);
        let bytes = (frames.len() as u64).max(BLOCK_BYTES);
        self.files.push_back(Held { path, stream, records: first..=last, bytes, since: SystemTime::now() });
        self.bytes += bytes;
        self.expire()
    }

    /// Removes what is too old, or too much. Touches the disk only if there is such a file.
    pub fn expire(&mut self) -> Result<()> {
        while let Some(oldest) = self.files.front() {
            let is_old = oldest.since.elapsed().is_ok_and(|age| age >= self.keep_for);
            if !is_old && self.bytes <= self.max_bytes {
                break;
            }
            if !is_old {
                tracing::warn!(
                    "the quarantine is full, so the rejects in {} expire early",
                    oldest.path.display()
                );
            }
            files::remove(&oldest.path)?;
            self.bytes -= oldest.bytes;
            self.files.pop_front();
        }
        Ok(())
    }

    /// Those of `wanted`, each a stream and a record's number, that are still here.
    pub fn find(&self, wanted: &[(i64, u64)]) -> Result<Vec<Records>> {
        let mut wanted: BTreeSet<(i64, u64)> = wanted.iter().copied().collect();
        let mut found = Vec::new();
        for Held { path, stream, records, .. } in &self.files {
            if wanted.range((*stream, *records.start())..=(*stream, *records.end())).next().is_none() {
                continue;
            }
            let mut reader = Reader::open(path, *stream, 0, u64::MAX)?;
            let mut piece = Records { stream: *stream, ..Records::default() };
            while let Some(frame) = reader.next_frame()? {
                if frame.payload.is_none() {
                    tracing::error!(
                        "{} is damaged, so record {} cannot be replayed",
                        path.display(),
                        frame.first
                    );
                }
                let asked = frame.records().filter(|(number, _)| wanted.remove(&(*stream, *number)));
                asked.for_each(|(number, record)| piece.push(number, record));
            }
            found.extend((!piece.ends.is_empty()).then_some(piece));
        }
        Ok(found)
    }
}
