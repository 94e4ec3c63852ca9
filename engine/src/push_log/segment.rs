//! The bytes of the log and of its quarantine: a header, then frames that each hold one request.
//!
//! A frame has one checksum for its head and one for its records, so a reader can find the next
//! frame after damage, and can tell from its number how many records were lost.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut};

use crate::{Error, Result};

const MAGIC: &[u8; 8] = b"WEIRPUSH";
const FORMAT: u32 = 1;
pub const HEADER_BYTES: u64 = 16;
const HEAD_BYTES: usize = 44;
const MARK: u32 = 0xf7e1_fa9c;
const READ_AHEAD: usize = 1 << 20;

pub fn header(format: Option<u32>) -> Vec<u8> {
    let mut bytes = MAGIC.to_vec();
    bytes.put_u32_le(format.unwrap_or(FORMAT));
    bytes.put_u32_le(crc32fast::hash(&bytes));
    bytes
}

/// The records of one request, which are stored together or not at all.
#[derive(Debug, Clone, Default)]
pub struct Batch {
    payload: Vec<u8>,
    count: u32,
    /// Zero for none.
    pub(super) key: u128,
}

impl Batch {
    /// Callers keep a batch far below 4 GiB.
    pub fn push(&mut self, record: &[u8]) {
        self.payload.put_u32_le(record.len() as u32);
        self.payload.put_slice(record);
        self.count += 1;
    }

    /// A recent batch with the same key and the same records makes this one a repeat.
    pub fn identify(&mut self, key: &[u8]) {
        let mut hasher = xxhash_rust::xxh3::Xxh3::new();
        hasher.update(&(key.len() as u64).to_le_bytes());
        hasher.update(key);
        hasher.update(&self.payload);
        self.key = hasher.digest128() | 1;
    }

    pub fn records(&self) -> u64 {
        self.count.into()
    }

    pub fn bytes(&self) -> u64 {
        (HEAD_BYTES + self.payload.len()) as u64
    }

    pub(super) fn write_frame(&self, stream: i64, first: u64, out: &mut Vec<u8>) {
        let start = out.len();
        out.put_u32_le(MARK);
        out.put_u32_le(self.payload.len() as u32);
        out.put_u32_le(self.count);
        out.put_u64_le(first);
        out.put_u128_le(self.key);
        out.put_u32_le(crc32fast::hash(&self.payload));
        out.put_u32_le(head_checksum(stream, &out[start..]));
        out.put_slice(&self.payload);
    }
}

/// Seeded with the stream, so that a record which holds another log's frame is not taken for one.
fn head_checksum(stream: i64, head: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(stream as u32);
    hasher.update(head);
    hasher.finalize()
}

pub struct Frame<'a> {
    pub first: u64,
    pub count: u64,
    pub key: u128,
    /// `None` if it is damaged.
    pub payload: Option<&'a [u8]>,
}

impl<'a> Frame<'a> {
    pub fn records(&self) -> impl Iterator<Item = (u64, &'a [u8])> + use<'a> {
        let mut rest = self.payload.unwrap_or_default();
        (self.first..).map_while(move |number| {
            let length = rest.try_get_u32_le().ok()?;
            Some((number, rest.split_off(..length as usize)?))
        })
    }
}

pub struct Reader {
    path: PathBuf,
    file: File,
    stream: i64,
    end: u64,
    /// Just past the last frame that was returned.
    pub offset: u64,
    /// Whether the bytes after the last frame are more than an interrupted write would leave.
    pub ends_damaged: bool,
    buffer: Vec<u8>,
    buffer_start: u64,
}

impl Reader {
    /// Reads the frames between `offset` and `end`.
    pub fn open(path: &Path, stream: i64, offset: u64, end: u64) -> Result<Self> {
        let file = File::open(path).map_err(Error::at(path))?;
        let end = end.min(file.metadata().map_err(Error::at(path))?.len());
        let mut found = [0; HEADER_BYTES as usize];
        if end >= HEADER_BYTES {
            file.read_exact_at(&mut found, 0).map_err(Error::at(path))?;
        }
        // A damaged header costs nothing, since each frame is checked by itself.
        let format = (&found[MAGIC.len()..]).get_u32_le();
        if format > FORMAT && header(Some(format)) == found {
            return Err(Error::Refused(format!(
                "{} has format {format}, and this release reads up to {FORMAT}; upgrade Weir",
                path.display()
            )));
        }
        let (path, offset) = (path.to_owned(), offset.max(HEADER_BYTES));
        Ok(Self { path, file, stream, end, offset, ends_damaged: false, buffer: Vec::new(), buffer_start: 0 })
    }

    /// The next frame with a sound head. Whatever lies before it is passed over.
    pub fn next_frame(&mut self) -> Result<Option<Frame<'_>>> {
        let (mut start, mut passed_data, stream) = (self.offset, false, self.stream);
        while start + HEAD_BYTES as u64 <= self.end {
            let (mut head, mut checksum) = self.bytes(start, HEAD_BYTES)?.split_at(HEAD_BYTES - 4);
            if !head.starts_with(&MARK.to_le_bytes()) || head_checksum(stream, head) != checksum.get_u32_le()
            {
                // A power cut can leave zeros where an unfinished write was going.
                passed_data |= head[0] != 0;
                start += 1;
                continue;
            }
            head.advance(4);
            let (length, count) = (head.get_u32_le(), head.get_u32_le());
            let (first, key, checksum) = (head.get_u64_le(), head.get_u128_le(), head.get_u32_le());
            let body = start + HEAD_BYTES as u64;
            if body + u64::from(length) > self.end {
                break;
            }
            self.offset = body + u64::from(length);
            let payload = Some(self.bytes(body, length as usize)?);
            let payload = payload.filter(|payload| crc32fast::hash(payload) == checksum);
            return Ok(Some(Frame { first, count: count.into(), key, payload }));
        }
        self.ends_damaged = passed_data;
        Ok(None)
    }

    fn bytes(&mut self, start: u64, length: usize) -> Result<&[u8]> {
        if start < self.buffer_start || start + length as u64 > self.buffer_start + self.buffer.len() as u64 {
            self.buffer.resize(length.max(READ_AHEAD).min((self.end - start) as usize), 0);
            self.file.read_exact_at(&mut self.buffer, start).map_err(Error::at(&self.path))?;
            self.buffer_start = start;
        }
        Ok(&self.buffer[(start - self.buffer_start) as usize..][..length])
    }
}
