//! Finds where records begin and end. What they mean is for others.

pub mod csv;
pub mod eventstream;
pub mod json;
pub mod sse;

use std::borrow::Cow;
use std::io;

use super::Format;
use super::input::Input;
use super::window::Window;

pub const BOM: &[u8] = b"\xef\xbb\xbf";
pub const TOO_LARGE: &str = "the record is larger than 64 MiB";
pub const NOT_UTF8: &str = "the record is not valid UTF-8";
const UNFINISHED: &str = "the file ends in the middle of this record";
const DAMAGED: &str = "the compressed file is truncated or damaged from here on";

const _: () = assert!(crate::dialects::MAX_RECORD_BYTES == 64 << 20, "TOO_LARGE states the limit");

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Body {
    Record,
    Skipped(&'static str),
    Broken(&'static str),
    /// Broken for now, though more bytes may mend it. Nothing follows.
    Unfinished(&'static str),
}

#[derive(Debug, Clone, Copy)]
pub struct Frame {
    pub position: u64,
    pub end: u64,
    /// From 1, counted from where the window was opened.
    pub line: u64,
    pub body: Body,
}

/// Where a frame began.
#[derive(Clone, Copy)]
struct Start {
    position: u64,
    line: u64,
}

impl Start {
    fn here(window: &Window) -> Self {
        Self { position: window.offset(), line: window.lines + 1 }
    }

    /// The frame that ends where the window now stands.
    fn frame(self, window: &Window, body: Body) -> Option<Frame> {
        Some(Frame { position: self.position, end: window.offset(), line: self.line, body })
    }
}

/// One event of a saved stream.
pub struct Event<'a> {
    pub name: Option<&'a str>,
    pub data: Cow<'a, str>,
}

pub enum Grammar {
    Json(json::Json),
    Csv(csv::Csv),
    Sse,
    Eventstream,
}

pub struct Frames {
    pub window: Window,
    pub grammar: Grammar,
    finished: bool,
}

impl Frames {
    /// `window` stands between two records of `input`, which is not Parquet.
    pub fn new(input: &Input, window: Window, separator: Option<u8>) -> io::Result<Self> {
        let grammar = match input.format {
            Format::Csv => Grammar::Csv(csv::Csv::sniff(input, separator)?),
            Format::Sse => Grammar::Sse,
            Format::Eventstream => Grammar::Eventstream,
            Format::Json | Format::Jsonl | Format::Parquet => Grammar::Json(json::Json::default()),
        };
        Ok(Self { window, grammar, finished: false })
    }

    pub fn open(input: &Input, offset: u64, separator: Option<u8>) -> io::Result<Self> {
        Self::new(input, Window::open(input, offset, Vec::new())?, separator)
    }

    pub fn next(&mut self) -> io::Result<Option<Frame>> {
        if self.finished {
            return Ok(None);
        }
        let window = &mut self.window;
        let frame = match &mut self.grammar {
            Grammar::Json(json) => json.next(window)?,
            Grammar::Csv(csv) => csv.next(window)?,
            Grammar::Sse => sse::next(window)?,
            Grammar::Eventstream => eventstream::next(window)?,
        };
        self.finished = frame.is_none_or(|frame| matches!(frame.body, Body::Unfinished(_)));
        if self.finished && window.damaged {
            let body = Body::Unfinished(DAMAGED);
            return Ok(frame
                .map(|frame| Frame { body, ..frame })
                .or(Start::here(window).frame(window, body)));
        }
        Ok(frame)
    }

    /// The bytes of the latest frame, which is a [`Body::Record`].
    pub fn bytes(&self, frame: &Frame) -> &[u8] {
        self.window.recent(frame.position, frame.end)
    }

    pub fn text(&self, frame: &Frame) -> Result<&str, &'static str> {
        utf8(self.bytes(frame))
    }

    pub fn event(&self, frame: &Frame) -> Result<Event<'_>, &'static str> {
        match self.grammar {
            Grammar::Eventstream => eventstream::event(self.bytes(frame)),
            _ => self.text(frame).map(sse::event),
        }
    }

    /// For a record that did not parse: if it is several, goes back to give them one by one.
    pub fn split(&mut self, frame: &Frame) -> bool {
        let several = matches!(self.grammar, Grammar::Json(_)) && json::holds_several(self.bytes(frame));
        if several {
            self.window.rewind(frame.position);
        }
        several
    }
}

fn utf8(bytes: &[u8]) -> Result<&str, &'static str> {
    simdutf8::basic::from_utf8(bytes).map_err(|_| NOT_UTF8)
}

/// Passes the rest of a line that is no record.
fn broken_line(window: &mut Window, start: Start, cause: &'static str) -> io::Result<Option<Frame>> {
    let body = if window.pass_line()? { Body::Broken(cause) } else { Body::Unfinished(cause) };
    Ok(start.frame(window, body))
}

/// Passes line ends and byte order marks. Returns whether anything follows.
fn pass_empty_lines(window: &mut Window) -> io::Result<bool> {
    loop {
        match window.peek(BOM.len())? {
            [] => return Ok(false),
            [b'\r', b'\n', ..] => window.advance(1),
            [b'\n' | b'\r', ..] => {
                window.advance(1);
                window.lines += 1;
            }
            bytes if bytes.starts_with(BOM) => window.advance(BOM.len()),
            _ => return Ok(true),
        }
    }
}
