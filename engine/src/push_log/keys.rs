//! The idempotency keys of recent requests. Each is stored in its frame, and then in a file of
//! their own when that frame's segment is removed.

use std::collections::{HashSet, VecDeque};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::files::write_durably;
use crate::{Error, Result};

const REMEMBERED: usize = 100_000;
const KEY_BYTES: usize = size_of::<u128>();

pub struct Keys {
    path: PathBuf,
    known: HashSet<u128>,
    /// Oldest first, each with its segment, or 0 once it is in the file.
    order: VecDeque<(u128, u64)>,
    in_file: usize,
}

impl Keys {
    pub fn load(path: PathBuf) -> Result<Self> {
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            other => other.map_err(Error::at(&path))?,
        };
        let (saved, _torn) = bytes.as_chunks::<KEY_BYTES>();
        let mut keys = Self { path, known: HashSet::new(), order: VecDeque::new(), in_file: saved.len() };
        saved.iter().for_each(|key| keys.add(u128::from_le_bytes(*key), 0));
        Ok(keys)
    }

    pub fn contains(&self, key: u128) -> bool {
        self.known.contains(&key)
    }

    pub fn add(&mut self, key: u128, segment: u64) {
        if key != 0 && self.known.insert(key) {
            self.order.push_back((key, segment));
        }
        if self.order.len() > REMEMBERED
            && let Some((oldest, _)) = self.order.pop_front()
        {
            self.known.remove(&oldest);
        }
    }

    /// Saves the keys of the segments up to `last`, which are about to be removed.
    pub fn save_through(&mut self, last: u64) -> Result<()> {
        let from = self.order.partition_point(|(_, segment)| *segment == 0);
        let to = self.order.partition_point(|(_, segment)| *segment <= last);
        if from == to {
            return Ok(());
        }
        let encode = |from: usize| -> Vec<u8> {
            self.order.range(from..to).flat_map(|(key, _)| key.to_le_bytes()).collect()
        };
        if self.in_file == 0 || self.in_file > 2 * REMEMBERED {
            write_durably(&self.path, &encode(0))?;
            self.in_file = to;
        } else {
            let append = File::options().write(true).open(&self.path).and_then(|file| {
                file.write_all_at(&encode(from), (self.in_file * KEY_BYTES) as u64)?;
                file.sync_data()
            });
            append.map_err(Error::at(&self.path))?;
            self.in_file += to - from;
        }
        self.order.range_mut(from..to).for_each(|(_, segment)| *segment = 0);
        Ok(())
    }
}
