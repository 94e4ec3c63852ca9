//! Checksums inside a Parquet file, so that every byte is checked when it is read and no sooner.
//!
//! After the last row group comes a CRC-32 for each block before it, which other readers pass
//! over. The manifest holds the checksum of the rest: that list, the page offsets and the footer.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::errors::ParquetError;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaDataReader};
use parquet::file::reader::{ChunkReader, Length};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::DataFile;
use super::bucket::Remote;
use crate::{Error, Result};

const BLOCK: u64 = 4096;
const READ_AHEAD: u64 = 64 << 10;

/// Takes the checksums of what passes through it to a file.
pub(super) struct Sealer {
    file: BufWriter<File>,
    body: u64,
    block: crc32fast::Hasher,
    sums: Vec<u8>,
    tail: Option<Box<Xxh3>>,
}

impl Sealer {
    pub fn new(file: File) -> Self {
        let file = BufWriter::with_capacity(256 << 10, file);
        Self { file, body: 0, block: crc32fast::Hasher::new(), sums: Vec::new(), tail: None }
    }

    fn end_block(&mut self) {
        self.sums.extend(std::mem::take(&mut self.block).finalize().to_le_bytes());
    }

    /// Gives the blocks' checksums, which must be written next.
    pub fn end_body(&mut self) -> Vec<u8> {
        if !self.body.is_multiple_of(BLOCK) {
            self.end_block();
        }
        self.tail = Some(Box::default());
        std::mem::take(&mut self.sums)
    }

    /// Syncs the file, and notes its size and checksum.
    pub fn finish(self, listing: &mut DataFile) -> io::Result<()> {
        let file = self.file.into_inner()?;
        file.sync_data()?;
        listing.bytes = file.metadata()?.len();
        listing.body = self.body;
        listing.checksum = self.tail.unwrap_or_default().digest();
        Ok(())
    }
}

impl Write for Sealer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(tail) = &mut self.tail {
            self.file.write_all(bytes)?;
            tail.update(bytes);
            return Ok(bytes.len());
        }
        let bytes = &bytes[..bytes.len().min((BLOCK - self.body % BLOCK) as usize)];
        self.file.write_all(bytes)?;
        self.block.update(bytes);
        self.body += bytes.len() as u64;
        if !bytes.is_empty() && self.body.is_multiple_of(BLOCK) {
            self.end_block();
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// What follows a file's rows, checked and parsed.
pub(super) struct Footer {
    sums: Vec<[u8; 4]>,
    pub metadata: ArrowReaderMetadata,
}

/// An open file that gives no byte unchecked.
#[derive(Clone)]
pub(super) struct Sealed {
    path: Arc<PathBuf>,
    file: Arc<Medium>,
    body: u64,
    pub footer: Arc<Footer>,
}

enum Medium {
    Disk(File),
    Bucket(Remote),
}

impl Medium {
    fn read(&self, ranges: Vec<Range<u64>>, path: &std::path::Path) -> Result<Vec<Bytes>> {
        match self {
            Self::Disk(file) => ranges
                .into_iter()
                .map(|range| Ok(read_range(file, range).map_err(Error::at(path))?.into()))
                .collect(),
            Self::Bucket(remote) => remote.bucket.read_ranges(&remote.name, ranges)?.ok_or_else(|| {
                Error::Refused(format!(
                    "{} is gone. A file is removed an hour after its table stops listing it, so start again; \
                     if that does not help, restore it from a backup.",
                    path.display()
                ))
            }),
        }
    }
}

pub(super) fn damaged(path: &std::path::Path, how: &str) -> Error {
    Error::Refused(format!(
        "{} is damaged: {how}.\nRestore it from a backup, or read all input again with --fresh.",
        path.display()
    ))
}

pub(super) fn read_range(file: &File, range: Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    file.read_exact_at(&mut bytes, range.start)?;
    Ok(bytes)
}

impl Sealed {
    /// Opens the file if it has the size that was committed.
    pub fn open_whole(path: &std::path::Path, listing: &DataFile) -> Result<File> {
        let file = File::open(path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => damaged(path, "it is missing"),
            _ => Error::at(path)(error),
        })?;
        match file.metadata().map_err(Error::at(path))?.len() {
            bytes if bytes == listing.bytes => Ok(file),
            bytes => Err(damaged(path, &format!("it has {bytes} bytes, not {}", listing.bytes))),
        }
    }

    pub fn open(path: &std::path::Path, listing: &DataFile) -> Result<Self> {
        Self::of(Medium::Disk(Self::open_whole(path, listing)?), path, listing)
    }

    pub fn in_bucket(remote: &Remote, listing: &DataFile) -> Result<Self> {
        Self::of(Medium::Bucket(remote.clone()), &remote.url(), listing)
    }

    fn of(file: Medium, path: &std::path::Path, listing: &DataFile) -> Result<Self> {
        let known = &listing.cache.0.footer;
        let footer = match known.get() {
            Some(footer) => footer,
            None => {
                let range = listing.body..listing.bytes;
                let tail = file.read(vec![range], path)?.pop().unwrap_or_default();
                if xxh3_64(&tail) != listing.checksum {
                    return Err(damaged(path, "its footer fails its checksum"));
                }
                let footer = Footer::parse(tail, listing)?;
                known.get_or_init(|| Arc::new(footer))
            }
        };
        let footer = Arc::clone(footer);
        Ok(Self { path: Arc::new(path.to_owned()), file: Arc::new(file), body: listing.body, footer })
    }

    pub fn read(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(self.read_all(&[range])?.pop().unwrap_or_default())
    }

    pub fn read_all(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        if ranges.iter().any(|range| range.end > self.body) {
            return Err(Error::Internal(format!("a read past the rows of {}", self.path.display())));
        }
        let blocks = |range: &Range<u64>| {
            range.start / BLOCK * BLOCK..range.end.next_multiple_of(BLOCK).min(self.body)
        };
        let read = self.file.read(ranges.iter().map(blocks).collect(), &self.path)?;
        ranges.iter().zip(read).map(|(range, bytes)| self.checked(range, &bytes)).collect()
    }

    /// `bytes` are the blocks that hold `range`.
    fn checked(&self, range: &Range<u64>, bytes: &Bytes) -> Result<Bytes> {
        let (first, start) = (range.start / BLOCK, range.start / BLOCK * BLOCK);
        if start + (bytes.len() as u64) < range.end {
            return Err(damaged(&self.path, "it is too short"));
        }
        let mut blocks = bytes.chunks(BLOCK as usize).zip(&self.footer.sums[first as usize..]);
        if let Some(block) = blocks.position(|(block, sum)| crc32fast::hash(block).to_le_bytes() != *sum) {
            let at = start + block as u64 * BLOCK;
            return Err(damaged(&self.path, &format!("the block at byte {at} fails its checksum")));
        }
        Ok(bytes.slice((range.start - start) as usize..(range.end - start) as usize))
    }

    fn read_ahead(&self, start: u64) -> Result<Bytes> {
        self.read(start..(start + READ_AHEAD).min(self.body))
    }

    pub fn check_every_block(&self) -> Result<()> {
        (0..self.body).step_by(READ_AHEAD as usize).try_for_each(|start| self.read_ahead(start).map(drop))
    }
}

impl Footer {
    fn parse(tail: Bytes, listing: &DataFile) -> Result<Self> {
        let mut reader = ParquetMetaDataReader::new().with_offset_index_policy(PageIndexPolicy::Optional);
        reader.try_parse_sized(&tail, listing.bytes)?;
        let metadata = ArrowReaderMetadata::try_new(Arc::new(reader.finish()?), ArrowReaderOptions::new())?;
        let sums = tail.as_chunks().0.iter().take(listing.body.div_ceil(BLOCK) as usize);
        Ok(Self { sums: sums.copied().collect(), metadata })
    }
}

pub(super) fn into_parquet_error(error: Error) -> ParquetError {
    ParquetError::External(Box::new(error))
}

impl Length for Sealed {
    fn len(&self) -> u64 {
        self.body
    }
}

impl ChunkReader for Sealed {
    type T = Cursor;

    fn get_read(&self, start: u64) -> Result<Cursor, ParquetError> {
        Ok(Cursor { file: self.clone(), next: start, ready: Bytes::new() })
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        self.read(start..start + length as u64).map_err(into_parquet_error)
    }
}

pub(super) struct Cursor {
    file: Sealed,
    next: u64,
    ready: Bytes,
}

impl Read for Cursor {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.ready.is_empty() {
            self.ready = self.file.read_ahead(self.next).map_err(io::Error::other)?;
            self.next += self.ready.len() as u64;
        }
        (&mut self.ready).reader().read(into)
    }
}
