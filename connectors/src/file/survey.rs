//! Reads a new or changed file ahead of its scan, to learn its digests and where its records end.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::Format;
use super::figures::is_timed;
use super::flat::parquet;
use super::frames::{Body, Frame, Frames, sse};
use super::input::{Input, Writing};
use super::position::{Cursor, Digest, Stream, Tail};
use super::trail::Links;
use super::window::Window;
use crate::dialects;

const SAMPLES: usize = 6;
const OPEN_CALL: &str = "the file ends before this saved stream does";

pub struct Survey {
    /// The stream as it now stands. Nothing new is marked as read.
    pub stream: Stream,
    /// All the content, complete or not.
    pub whole: Digest,
    /// How many of the hashes looked for were those of a record.
    pub familiar: usize,
    /// Whether one of those records has a time, and whether most of the first few do.
    pub has_familiar_time: bool,
    pub begins_timed: bool,
    /// What lets a later survey go on from the end of the known records.
    pub hasher: Xxh3,
    pub links: Links,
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
struct Sampler {
    samples: Vec<u64>,
    /// Unrelated files often share their first record, so it proves nothing.
    at_first: bool,
    unmet: Vec<u64>,
    met_time: bool,
}

impl Sampler {
    fn add(&mut self, hash: u64, record: &[u8]) {
        self.met_time |= self.unmet.contains(&hash) && is_timed(record);
        self.unmet.retain(|sought| *sought != hash);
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
    let mut sampler =
        Sampler { samples, at_first: stream.known.0 == 0, unmet: sought.to_vec(), met_time: false };
    let (mut links, writing) = (Links::after(stream.chain), input.writing);
    let (mut timed, is_compared) = (0, !sought.is_empty());
    stream.tail = None;
    if input.format == Format::Parquet {
        match parquet::first_rows(input)? {
            Ok(rows) => {
                for row in rows {
                    sampler.add(xxh3_64(row.as_bytes()), row.as_bytes());
                    timed += usize::from(stream.figures.add(row.as_bytes()) && is_timed(row.as_bytes()));
                }
                stream.known = whole(&mut window)?;
            }
            Err(cause) => stream.tail = Some(Tail { position: 0, line: 1, cause, writing }),
        }
    } else {
        window.lines = stream.known_lines;
        // A compressed file that is whole has no half-written row, and one that is not shows as damaged.
        window.writing = if input.is_compressed() { Writing::Done } else { writing };
        let mut frames = Frames::new(input, window, separator)?;
        let tail = |frame: Frame, cause: &str| Tail {
            position: frame.position,
            line: frame.line,
            cause: cause.into(),
            writing,
        };
        let is_saved_stream = input.format.is_saved_stream();
        while let Some(frame) = frames.next()? {
            match frame.body {
                Body::Unfinished(cause) => {
                    stream.tail.get_or_insert_with(|| tail(frame, cause));
                    break;
                }
                Body::Record => {
                    let hash = xxh3_64(frames.bytes(&frame));
                    links.add(hash)?;
                    // Saved streams have events in common whatever calls they are of.
                    if !is_saved_stream {
                        let record = frames.bytes(&frame);
                        sampler.add(hash, record);
                        // Only a file that is compared with an earlier one needs this.
                        timed += usize::from(stream.figures.add(record) && is_compared && is_timed(record));
                    }
                }
                _ => {}
            }
            let ends_call = is_saved_stream && input.is_followed() && ends_call(&frames, &frame);
            if is_saved_stream && writing == Writing::Active && !ends_call {
                stream.tail.get_or_insert_with(|| tail(frame, OPEN_CALL));
                continue;
            }
            frames.window.mark();
            (stream.known_lines, stream.known_between_calls) = (frames.window.lines, ends_call);
            (stream.chain, stream.tail) = (links.chain, None);
        }
        window = frames.window;
        let (length, hash) = window.digest();
        stream.known = Digest(length, hash);
    }
    stream.head = head(input, stream.known.0);
    stream.samples = sampler.samples;
    let (hasher, familiar) = (window.hasher(), sought.len() - sampler.unmet.len());
    let whole = whole(&mut window)?;
    input.confirm()?;
    let (has_familiar_time, begins_timed) = (sampler.met_time, timed * 2 > stream.figures.count());
    Ok(Survey { stream, whole, familiar, has_familiar_time, begins_timed, hasher, links })
}

fn ends_call(frames: &Frames, frame: &Frame) -> bool {
    let event = (frame.body == Body::Record).then(|| frames.event(frame).ok()).flatten();
    event.is_some_and(|event| event.data == sse::DONE || dialects::ends_call(event.name, &event.data))
}

/// Surveys files from their starts, on every core if there is enough to read. Each comes with its `sought`.
pub fn all(files: &[(&Input, &[u64])], separator: Option<u8>) -> Vec<io::Result<Survey>> {
    const BYTES_PER_THREAD: u64 = if cfg!(test) { 256 } else { 1 << 20 };
    let next = AtomicUsize::new(0);
    let work = || {
        let indexes = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let surveys = indexes.map_while(|index| {
            let (input, sought) = files.get(index)?;
            let window = Window::hashing(input);
            Some((
                index,
                window.and_then(|window| survey(input, window, Stream::default(), separator, sought)),
            ))
        });
        surveys.collect::<Vec<_>>()
    };
    let worth = (files.iter().map(|(input, _)| input.size).sum::<u64>() / BYTES_PER_THREAD) as usize;
    let cores = || std::thread::available_parallelism().map_or(1, usize::from);
    let threads = if worth.min(files.len()) > 1 { worth.min(files.len()).min(cores()) } else { 1 };
    let mut surveys = std::thread::scope(|scope| {
        let others: Vec<_> = (1..threads).map(|_| scope.spawn(work)).collect();
        let mut surveys = work();
        for other in others {
            surveys.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        surveys
    });
    surveys.sort_by_key(|(index, _)| *index);
    surveys.into_iter().map(|(_, survey)| survey).collect()
}

/// The end of the first record that ends `bytes` or more past what has been read.
pub fn cut(input: &Input, stream: &Stream, bytes: u64, separator: Option<u8>) -> io::Result<Cursor> {
    let end = Cursor {
        offset: stream.known.0,
        lines: stream.known_lines,
        between_calls: stream.known_between_calls,
    };
    let wanted = stream.read.offset.saturating_add(bytes.max(1));
    if wanted >= end.offset || !input.is_seekable() || !matches!(input.format, Format::Json | Format::Csv) {
        return Ok(end);
    }
    let mut frames = Frames::open(input, stream.read.offset, separator)?;
    while let Some(frame) = frames.next()?.filter(|frame| frame.end < end.offset) {
        if frame.end >= wanted {
            return Ok(Cursor {
                offset: frame.end,
                lines: stream.read.lines + frames.window.lines,
                between_calls: false,
            });
        }
    }
    Ok(end)
}
