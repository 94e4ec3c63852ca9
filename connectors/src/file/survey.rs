//! Reads a new or changed file ahead of its scan, to learn its digests and where its records end.

use std::io;

use xxhash_rust::xxh3::xxh3_64;

use super::Format;
use super::flat::parquet;
use super::frames::{Body, Frames};
use super::input::Input;
use super::position::{Cursor, Digest, Stream, Tail};
use super::window::Window;

const SAMPLES: usize = 6;

pub struct Survey {
    /// The stream as it now stands. Nothing new is marked as read.
    pub stream: Stream,
    /// All the content, complete or not.
    pub whole: Digest,
    /// Whether a record had one of the hashes looked for.
    pub familiar: bool,
}

/// The digest of the first `length` bytes, if the content has that many.
pub fn digest_at(window: &mut Window, length: u64) -> io::Result<Option<Digest>> {
    let reached = window.pass_to(length)?;
    window.mark();
    let (length, hash) = window.digest();
    Ok(reached.then_some(Digest(length, hash)))
}

pub fn whole(window: &mut Window) -> io::Result<Digest> {
    window.pass_to(u64::MAX)?;
    let length = window.offset();
    Ok(digest_at(window, length)?.unwrap_or_default())
}

pub fn head(input: &Input, length: u64) -> Digest {
    let head = &input.head[..length.min(input.head.len() as u64) as usize];
    Digest(head.len() as u64, xxh3_64(head))
}

/// Keeps the smallest hashes, which spreads the samples over the stream however it grows.
struct Sampler<'a> {
    samples: Vec<u64>,
    /// Unrelated files often share their first record, so it proves nothing.
    at_first: bool,
    sought: &'a [u64],
    familiar: bool,
}

impl Sampler<'_> {
    fn add(&mut self, record: &[u8]) {
        let hash = xxh3_64(record);
        self.familiar |= self.sought.contains(&hash);
        if !std::mem::take(&mut self.at_first)
            && let Err(index @ ..SAMPLES) = self.samples.binary_search(&hash)
        {
            self.samples.insert(index, hash);
            self.samples.truncate(SAMPLES);
        }
    }
}

/// Extends `stream` with the rest of `input`. `window` is hashing, and marked where `stream` ends.
pub fn survey(
    input: &Input,
    mut window: Window,
    mut stream: Stream,
    separator: Option<u8>,
    sought: &[u64],
) -> io::Result<Survey> {
    let samples = std::mem::take(&mut stream.samples);
    let mut sampler = Sampler { samples, at_first: stream.known.0 == 0, sought, familiar: false };
    stream.tail = None;
    if input.format == Format::Parquet {
        match parquet::first_rows(input)? {
            Ok(rows) => {
                rows.iter().for_each(|row| sampler.add(row.as_bytes()));
                stream.known = whole(&mut window)?;
            }
            Err(cause) => stream.tail = Some(Tail { position: 0, line: 1, cause }),
        }
    } else {
        window.lines = stream.known_lines;
        let mut frames = Frames::new(input, window, separator)?;
        while let Some(frame) = frames.next()? {
            match frame.body {
                Body::Unfinished(cause) => {
                    stream.tail =
                        Some(Tail { position: frame.position, line: frame.line, cause: cause.into() });
                    break;
                }
                // Saved streams have events in common whatever calls they are of.
                Body::Record if !input.format.is_saved_stream() => sampler.add(frames.bytes(&frame)),
                _ => {}
            }
            frames.window.mark();
            stream.known_lines = frames.window.lines;
        }
        window = frames.window;
        let (length, hash) = window.digest();
        stream.known = Digest(length, hash);
    }
    stream.head = head(input, stream.known.0);
    stream.samples = sampler.samples;
    Ok(Survey { stream, whole: whole(&mut window)?, familiar: sampler.familiar })
}

/// The end of the first record that ends `bytes` or more past what has been read.
pub fn cut(input: &Input, stream: &Stream, bytes: u64, separator: Option<u8>) -> io::Result<Cursor> {
    let end = Cursor { offset: stream.known.0, lines: stream.known_lines };
    let wanted = stream.read.offset.saturating_add(bytes.max(1));
    if wanted >= end.offset || !input.is_seekable() || !matches!(input.format, Format::Json | Format::Csv) {
        return Ok(end);
    }
    let mut frames = Frames::open(input, stream.read.offset, separator)?;
    while let Some(frame) = frames.next()?.filter(|frame| frame.end < end.offset) {
        if frame.end >= wanted {
            return Ok(Cursor { offset: frame.end, lines: stream.read.lines + frames.window.lines });
        }
    }
    Ok(end)
}
