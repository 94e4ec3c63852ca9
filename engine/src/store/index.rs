//! Finds a file's rows by the hash of a text column. An index is a cache beside its file: it is
//! never synced, and one that is missing or fails a checksum is built again.
//!
//! It holds a header, a directory of buckets, a filter, and the sorted entries: each a hash above
//! a row number, in little-endian order.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::Array;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::file::StoredFile;
use super::keys::{Bloom, ROW_MASK, hashes, part_of};
use super::sealed::read_range;
use crate::{Error, Result, lock};

/// Part of the checksums' seed, so an index of another layout is built again.
const VERSION: u64 = 1;
const HEADER_BYTES: u64 = 24;
const BUCKET_ENTRIES: usize = 64;
/// Buckets this close are cheaper to read together than apart.
const NEAR_BUCKETS: usize = 8;
/// Reading a bucket costs about as much as reading this much of a filter.
const PROBE_BYTES: usize = 4096;

/// The memory that the filters of this process hold.
static RESIDENT_BYTES: AtomicUsize = AtomicUsize::new(0);

pub(super) fn key_schema(column: &str) -> SchemaRef {
    Arc::new(Schema::new(vec![Field::new(column, DataType::Utf8View, true)]))
}

/// An index in the making.
#[derive(Default)]
pub(super) struct Entries(Vec<u64>);

impl Entries {
    pub fn add(&mut self, keys: &dyn Array, first_row: u64) {
        self.0.extend(hashes(keys).map(|(row, hash)| hash | (first_row + row as u64)));
    }

    /// Takes over the index of a file whose rows are copied, from `first_row` on.
    pub fn add_file(&mut self, file: &StoredFile, column: &str, first_row: u64) -> Result<()> {
        let entries = file.with_index(column, |index| index.entries())?;
        self.0.extend(entries.into_iter().map(|entry| entry + first_row));
        Ok(())
    }

    pub fn write(mut self, file: &StoredFile, column: &str) -> Result<()> {
        if file.listing.rows > ROW_MASK {
            return Err(Error::Internal(format!("{} has too many rows to index", file.path.display())));
        }
        self.0.sort_unstable();
        let path = file.index_path(column);
        self.write_sorted(&path, file.seed()).map_err(Error::at(&path))
    }

    fn write_sorted(&self, path: &Path, seed: u64) -> io::Result<()> {
        let (count, buckets) = (self.0.len(), bucket_count(self.0.len()));
        let mut out = BufWriter::with_capacity(64 << 10, create(path)?);
        let (mut directory, mut bytes, mut end) = (Vec::with_capacity(buckets * 8), Vec::new(), 0);
        for bucket in 0..buckets {
            bytes.clear();
            for entry in self.0[end..].iter().take_while(|entry| part_of(**entry, buckets) == bucket) {
                bytes.extend(entry.to_le_bytes());
            }
            end += bytes.len() / 8;
            directory.extend((end as u32).to_le_bytes());
            directory.extend((xxh3_64_with_seed(&bytes, seed) as u32).to_le_bytes());
        }
        let filter: Vec<_> = Bloom::new(count, &self.0).0.iter().map(|b| b.map(u64::to_le_bytes)).collect();
        let filter = filter.as_flattened().as_flattened();
        let filter_sum = xxh3_64_with_seed(filter, seed);
        for word in [count as u64, filter_sum, xxh3_64_with_seed(&directory, seed)] {
            out.write_all(&word.to_le_bytes())?;
        }
        out.write_all(&directory)?;
        out.write_all(filter)?;
        self.0.iter().try_for_each(|entry| out.write_all(&entry.to_le_bytes()))?;
        out.flush()
    }
}

fn create(path: &Path) -> io::Result<File> {
    use std::os::unix::fs::OpenOptionsExt;
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}

fn bucket_count(entries: usize) -> usize {
    entries / BUCKET_ENTRIES + 1
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word))
}

fn ensure(holds: bool) -> io::Result<()> {
    if holds { Ok(()) } else { Err(io::Error::new(io::ErrorKind::InvalidData, "it fails its checksum")) }
}

pub(super) struct Index {
    path: PathBuf,
    seed: u64,
    /// For each bucket, its checksum above the number of entries up to its end.
    directory: Vec<u64>,
    filter_at: Range<u64>,
    filter_sum: u64,
    filter: Option<Bloom>,
    /// The keys looked up without the filter so far.
    probes: usize,
}

impl Index {
    fn open(path: PathBuf, seed: u64) -> io::Result<Self> {
        let file = File::open(&path)?;
        let header: Vec<u64> = words(&read_range(&file, 0..HEADER_BYTES)?).collect();
        let (count, filter_sum, directory_sum) = (header[0], header[1], header[2]);
        ensure(count <= ROW_MASK)?;
        let filter_start = HEADER_BYTES + 8 * bucket_count(count as usize) as u64;
        let filter_at = filter_start..filter_start + 32 * Bloom::blocks_for(count as usize) as u64;
        ensure(file.metadata()?.len() == filter_at.end + 8 * count)?;
        let directory = read_range(&file, HEADER_BYTES..filter_start)?;
        ensure(xxh3_64_with_seed(&directory, seed) == directory_sum)?;
        let directory = words(&directory).collect();
        Ok(Self { path, seed, directory, filter_at, filter_sum, filter: None, probes: 0 })
    }

    fn filter_bytes(&self) -> usize {
        (self.filter_at.end - self.filter_at.start) as usize
    }

    fn read_filter(&self) -> io::Result<Bloom> {
        let bytes = read_range(&File::open(&self.path)?, self.filter_at.clone())?;
        ensure(xxh3_64_with_seed(&bytes, self.seed) == self.filter_sum)?;
        let blocks = bytes.as_chunks::<8>().0.as_chunks::<4>().0;
        Ok(Bloom(blocks.iter().map(|block| block.map(u64::from_le_bytes)).collect()))
    }

    /// The hashes that may be here. The filter is read once that is cheaper than doing without,
    /// and stays while all filters together hold less than `room`.
    fn sift(&mut self, hashes: &[u64], room: usize) -> io::Result<Vec<u64>> {
        let passing = |filter: &Bloom| hashes.iter().copied().filter(|hash| filter.may_hold(*hash)).collect();
        if let Some(filter) = &self.filter {
            return Ok(passing(filter));
        }
        let bytes = self.filter_bytes();
        let fits = RESIDENT_BYTES.load(Ordering::Relaxed) + bytes <= room;
        self.probes = hashes.len() + if fits { self.probes } else { 0 };
        if self.probes * PROBE_BYTES < bytes {
            return Ok(hashes.to_vec());
        }
        let filter = self.read_filter()?;
        let passed = passing(&filter);
        if fits {
            RESIDENT_BYTES.fetch_add(bytes, Ordering::Relaxed);
            self.filter = Some(filter);
        }
        Ok(passed)
    }

    /// The checked entries of a range of buckets.
    fn read_buckets(&self, file: &File, buckets: Range<usize>) -> io::Result<Vec<u64>> {
        let start =
            |bucket: usize| bucket.checked_sub(1).map_or(0, |last| self.directory[last] as u32) as usize;
        let at = |bucket| self.filter_at.end + 8 * start(bucket) as u64;
        let bytes = read_range(file, at(buckets.start)..at(buckets.end))?;
        let within = |bucket| 8 * (start(bucket) - start(buckets.start));
        for bucket in buckets.clone() {
            let sum = xxh3_64_with_seed(&bytes[within(bucket)..within(bucket + 1)], self.seed);
            ensure(sum as u32 == (self.directory[bucket] >> 32) as u32)?;
        }
        Ok(words(&bytes).collect())
    }

    fn entries(&self) -> io::Result<Vec<u64>> {
        self.read_buckets(&File::open(&self.path)?, 0..self.directory.len())
    }

    fn find(&mut self, hashes: &[u64], room: usize) -> io::Result<Vec<u32>> {
        let (hashes, mut rows) = (self.sift(hashes, room)?, Vec::new());
        if hashes.is_empty() {
            return Ok(rows);
        }
        let file = File::open(&self.path)?;
        let bucket = |hash: &u64| part_of(*hash, self.directory.len());
        for near in hashes.chunk_by(|a, b| bucket(b) - bucket(a) <= NEAR_BUCKETS).flat_map(|n| n.chunks(256))
        {
            let entries = self.read_buckets(&file, bucket(&near[0])..bucket(&near[near.len() - 1]) + 1)?;
            for hash in near {
                let from = &entries[entries.partition_point(|entry| entry < hash)..];
                let found = from.iter().take_while(|entry| *entry & !ROW_MASK == *hash);
                rows.extend(found.map(|entry| (entry & ROW_MASK) as u32));
            }
        }
        rows.sort_unstable();
        Ok(rows)
    }
}

impl Drop for Index {
    fn drop(&mut self) {
        if self.filter.is_some() {
            RESIDENT_BYTES.fetch_sub(self.filter_bytes(), Ordering::Relaxed);
        }
    }
}

impl StoredFile {
    /// The ascending rows whose `column` has one of the sorted `hashes`.
    pub fn find(&self, column: &str, hashes: &[u64], filter_room: usize) -> Result<Vec<u32>> {
        self.with_index(column, |index| index.find(hashes, filter_room))
    }

    fn index_path(&self, column: &str) -> PathBuf {
        self.path.with_added_extension(format!("{column}.index"))
    }

    /// Ties an index to the file that it was built from.
    fn seed(&self) -> u64 {
        self.listing.checksum ^ VERSION
    }

    fn with_index<T>(&self, column: &str, read: impl Fn(&mut Index) -> io::Result<T>) -> Result<T> {
        let mut indexes = lock(&self.listing.cache.0.indexes);
        let mut attempt = || -> io::Result<T> {
            let mut index = match indexes.remove(column) {
                Some(index) => index,
                None => Index::open(self.index_path(column), self.seed())?,
            };
            let found = read(&mut index)?;
            indexes.insert(column.to_owned(), index);
            Ok(found)
        };
        attempt().or_else(|error| {
            let path = self.index_path(column);
            tracing::info!("building {} again: {error}", path.display());
            let (mut entries, mut row) = (Entries::default(), 0);
            for batch in self.read(&key_schema(column), None)? {
                let batch = batch?;
                entries.add(batch.column(0), row);
                row += batch.num_rows() as u64;
            }
            entries.write(self, column)?;
            attempt().map_err(Error::at(path))
        })
    }
}
