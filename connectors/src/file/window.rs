//! A buffer that slides over a file's content, counting lines and hashing on request.

use std::io;

use xxhash_rust::xxh3::Xxh3;

use super::input::{Content, Input, Writing, is_damage};

/// Small enough to stay in a core's cache between the kernel's copy and the decoder's pass.
const BUFFER_BYTES: usize = 128 << 10;

pub struct Window {
    content: Content,
    buffer: Vec<u8>,
    /// The offset in the content of the buffer's first byte.
    base: u64,
    start: usize,
    end: usize,
    ended: bool,
    /// Whether the content ended because it could not be decompressed further.
    pub damaged: bool,
    /// Line ends passed since the window was opened.
    pub lines: u64,
    /// Whether the last line may yet go on. Only a survey asks; a scan stops before such a line.
    pub writing: Writing,
    hashing: Option<Box<Hashing>>,
}

/// Hashes bytes as they leave the buffer, and remembers the hash at one marked offset.
struct Hashing {
    hasher: Xxh3,
    hashed: u64,
    mark: u64,
    at_mark: Xxh3,
}

impl Window {
    /// `buffer` is one that an earlier window gave back, or an empty one.
    pub fn open(input: &Input, offset: u64, mut buffer: Vec<u8>) -> io::Result<Self> {
        let needed = if input.is_seekable() { input.size.saturating_sub(offset) + 1 } else { u64::MAX };
        let length = needed.min(BUFFER_BYTES as u64) as usize;
        if buffer.len() < length || buffer.len() > 32 * BUFFER_BYTES {
            buffer = vec![0; length];
        }
        let content = input.content(offset)?;
        let (start, end, ended, damaged) = (0, 0, false, false);
        Ok(Self {
            content,
            buffer,
            base: offset,
            start,
            end,
            ended,
            damaged,
            lines: 0,
            writing: Writing::Done,
            hashing: None,
        })
    }

    /// A window at the start of the content that can give a [`Self::digest`].
    pub fn hashing(input: &Input) -> io::Result<Self> {
        Self::resuming(input, 0, Xxh3::new())
    }

    /// As [`Self::hashing`], marked at `offset`. `hasher` has had all that comes before.
    pub fn resuming(input: &Input, offset: u64, hasher: Xxh3) -> io::Result<Self> {
        let hashing = Hashing { at_mark: hasher.clone(), hasher, hashed: offset, mark: offset };
        Ok(Self { hashing: Some(Box::new(hashing)), ..Self::open(input, offset, Vec::new())? })
    }

    pub fn into_buffer(self) -> Vec<u8> {
        self.buffer
    }

    pub fn offset(&self) -> u64 {
        self.base + self.start as u64
    }

    /// What has been read and not yet passed.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    /// Bytes that were passed since the last [`Self::fill`].
    pub fn recent(&self, from: u64, to: u64) -> &[u8] {
        &self.buffer[(from - self.base) as usize..(to - self.base) as usize]
    }

    /// Passes bytes without counting their line ends.
    pub fn advance(&mut self, length: usize) {
        self.start += length;
    }

    pub fn pass(&mut self, length: usize) {
        self.lines += memchr::memchr_iter(b'\n', &self.bytes()[..length]).count() as u64;
        self.start += length;
    }

    /// Goes back to a [`Self::recent`] offset on the same line.
    pub fn rewind(&mut self, offset: u64) {
        self.start = (offset - self.base) as usize;
    }

    /// Passes everything before `offset`. Returns whether the content is that long.
    pub fn pass_to(&mut self, offset: u64) -> io::Result<bool> {
        loop {
            self.pass(offset.saturating_sub(self.offset()).min(self.bytes().len() as u64) as usize);
            if self.offset() >= offset || !self.fill()? {
                return Ok(self.offset() >= offset);
            }
        }
    }

    /// Passes the rest of the line, however long, but not its end. Returns whether it has one.
    pub fn pass_line(&mut self) -> io::Result<bool> {
        loop {
            let found = memchr::memchr(b'\n', self.bytes());
            self.advance(found.unwrap_or(self.bytes().len()));
            if found.is_some() || !self.fill()? {
                return Ok(found.is_some());
            }
        }
    }

    /// At least `length` bytes, unless the content ends first.
    pub fn peek(&mut self, length: usize) -> io::Result<&[u8]> {
        while self.bytes().len() < length && self.fill()? {}
        Ok(self.bytes())
    }

    /// Reads more, keeping [`Self::bytes`]. Returns whether there was any.
    pub fn fill(&mut self) -> io::Result<bool> {
        if self.ended {
            return Ok(false);
        }
        self.hash_to(self.offset());
        self.buffer.copy_within(self.start..self.end, 0);
        (self.base, self.end, self.start) = (self.offset(), self.end - self.start, 0);
        let held = self.end;
        // Growing by half keeps the work on a long record linear.
        if held > self.buffer.len() / 3 * 2 {
            self.buffer.resize(held + held / 2 + 1, 0);
        }
        let full = self.buffer.len().min(held + BUFFER_BYTES.max(held / 2));
        while self.end < full && !self.ended {
            match self.content.read(&mut self.buffer[self.end..full]) {
                Ok(0) => self.ended = true,
                Ok(read) => self.end += read,
                Err(error) if is_damage(&error) => (self.ended, self.damaged) = (true, true),
                Err(error) => return Err(error),
            }
        }
        Ok(self.end > held)
    }

    /// Sets where [`Self::digest`] ends: here.
    pub fn mark(&mut self) {
        let offset = self.offset();
        if let Some(hashing) = &mut self.hashing {
            hashing.mark = offset;
            if hashing.hashed == offset {
                hashing.at_mark = hashing.hasher.clone();
            }
        }
    }

    /// The length and hash of the content before the mark.
    pub fn digest(&mut self) -> (u64, u64) {
        self.hash_to(self.offset());
        self.hashing.as_ref().map_or((0, 0), |hashing| (hashing.mark, hashing.at_mark.digest()))
    }

    /// The state behind the latest [`Self::digest`].
    pub fn hasher(&self) -> Xxh3 {
        self.hashing.as_ref().map_or_else(Xxh3::new, |hashing| hashing.at_mark.clone())
    }

    fn hash_to(&mut self, offset: u64) {
        let Some(hashing) = &mut self.hashing else { return };
        for stop in [hashing.mark, offset] {
            if stop > hashing.hashed {
                hashing
                    .hasher
                    .update(&self.buffer[(hashing.hashed - self.base) as usize..(stop - self.base) as usize]);
                hashing.hashed = stop;
                if stop == hashing.mark {
                    hashing.at_mark = hashing.hasher.clone();
                }
            }
        }
    }
}
