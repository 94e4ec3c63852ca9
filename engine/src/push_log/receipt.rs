//! How many records have been acknowledged, kept apart from them. Without it, a log that was cut
//! short or removed from outside would look like one whose last write never finished.
//!
//! It is written after the records are synced and is not synced itself, so it can only say too few.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use bytes::{Buf, BufMut};

use crate::{Error, Result};

pub struct Receipt(File);

impl Receipt {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
        file.map(Self).map_err(Error::at(path))
    }

    /// The log's stream, and the number of its next record.
    pub fn read(&self) -> Option<(i64, u64)> {
        let mut bytes = [0; 20];
        self.0.read_exact_at(&mut bytes, 0).ok()?;
        let (mut body, mut checksum) = bytes.split_at(16);
        (crc32fast::hash(body) == checksum.get_u32_le()).then(|| (body.get_i64_le(), body.get_u64_le()))
    }

    pub fn write(&self, stream: i64, next_record: u64) {
        let mut bytes = Vec::new();
        bytes.put_i64_le(stream);
        bytes.put_u64_le(next_record);
        bytes.put_u32_le(crc32fast::hash(&bytes));
        // The records are stored either way.
        self.0.write_all_at(&bytes, 0).ok();
    }
}
