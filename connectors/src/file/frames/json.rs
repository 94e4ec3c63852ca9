//! JSON objects in any layout: one a line, pretty-printed, run together or in arrays.
//!
//! Brackets and commas between objects are passed like spaces, so reading can resume after any record.

use std::io;

use jiter::Jiter;
use memchr::{memchr, memchr3, memmem};

use super::{BOM, Body, Frame, Start, TOO_LARGE, UNFINISHED, broken_line, utf8};
use crate::dialects::{MAX_DEPTH, MAX_RECORD_BYTES};
use crate::file::input::Input;
use crate::file::window::Window;

const TORN: &str = "the record is torn: its JSON stops before it is complete";
const NOT_AN_OBJECT: &str = "the record is not a JSON object";
/// A longer line may be a whole file of objects, so it is scanned rather than held.
const LONG_LINE: usize = 1 << 20;

#[derive(Default)]
pub struct Json {
    /// Whether this line has had more than spaces.
    mid_line: bool,
    indent: usize,
    open_arrays: usize,
}

impl Json {
    pub fn next(&mut self, window: &mut Window) -> io::Result<Option<Frame>> {
        loop {
            let Some(&byte) = window.peek(1)?.first() else {
                let unclosed = Body::Unfinished("the file ends before its JSON array is closed");
                return Ok(Start::here(window).frame(window, unclosed).filter(|_| self.open_arrays > 0));
            };
            match byte {
                b'{' => break,
                b'\n' => {
                    window.lines += 1;
                    (self.mid_line, self.indent) = (false, 0);
                }
                b' ' | b'\t' => self.indent += usize::from(!self.mid_line),
                b'\r' | b',' => {}
                b'[' => (self.mid_line, self.open_arrays) = (true, self.open_arrays + 1),
                b']' => self.open_arrays = self.open_arrays.saturating_sub(1),
                0xef if window.peek(BOM.len())?.starts_with(BOM) => window.advance(BOM.len() - 1),
                // What is left when a file is emptied under a writer that does not append.
                0 if window.offset() == 0 => {
                    while let [0, rest @ ..] = window.peek(1)? {
                        let zeros = 1 + rest.iter().take_while(|byte| **byte == 0).count();
                        window.advance(zeros);
                    }
                    continue;
                }
                _ => return self.stray(window),
            }
            window.advance(1);
        }
        let start = Start::here(window);
        if !std::mem::replace(&mut self.mid_line, true)
            && let Some(length) = whole_line(window)?
        {
            window.advance(length);
            return Ok(start.frame(window, Body::Record));
        }
        let body = document(window, self.indent)?;
        Ok(start.frame(window, body))
    }

    fn stray(&mut self, window: &mut Window) -> io::Result<Option<Frame>> {
        let start = Start::here(window);
        if self.open_arrays > 0 {
            let bytes = window.peek(LONG_LINE / 16)?;
            let is_element =
                |&length: &usize| matches!(bytes[length..].trim_ascii_start(), [b',' | b']', ..]);
            if let Some(length) = value_length(bytes).filter(is_element) {
                window.pass(length);
                return Ok(start.frame(window, Body::Broken(NOT_AN_OBJECT)));
            }
        }
        self.open_arrays = 0;
        broken_line(window, start, NOT_AN_OBJECT)
    }
}

/// The quick way: a line from `{` to `}` is taken for one object, and its parser finds out if not.
fn whole_line(window: &mut Window) -> io::Result<Option<usize>> {
    let mut searched = 0;
    loop {
        let bytes = window.bytes();
        if let Some(found) = memchr(b'\n', &bytes[searched..]) {
            let line = bytes[..searched + found].trim_ascii_end();
            return Ok((line.ends_with(b"}") && line.len() <= MAX_RECORD_BYTES).then_some(line.len()));
        }
        searched = bytes.len();
        if searched > LONG_LINE || !window.fill()? {
            return Ok(None);
        }
    }
}

fn value_length(bytes: &[u8]) -> Option<usize> {
    let mut parser = Jiter::new(bytes).with_allow_inf_nan();
    parser.next_skip().ok().map(|()| parser.current_index())
}

/// The record in a message that should hold one object. `None` if it is blank.
pub fn lone_record(message: &[u8]) -> Result<Option<&str>, &'static str> {
    match message.strip_prefix(BOM).unwrap_or(message).trim_ascii() {
        [] => Ok(None),
        record if record.len() > MAX_RECORD_BYTES => Err(TOO_LARGE),
        record @ [b'{', ..] => utf8(record).map(Some),
        _ => Err(NOT_AN_OBJECT),
    }
}

pub fn holds_several(bytes: &[u8]) -> bool {
    value_length(bytes).is_some_and(|length| length < bytes.len())
}

/// Passes one object by counting brackets. `indent` is that of the line it starts on.
fn document(window: &mut Window, indent: usize) -> io::Result<Body> {
    let mut scanner = Scanner { indent, ..Scanner::default() };
    let mut dropped = 0;
    let (length, body) = loop {
        if let Some(found) = scanner.scan(window.bytes()) {
            break found;
        }
        let held = window.bytes().len();
        let too_large = dropped + held > MAX_RECORD_BYTES;
        if too_large && scanner.before_rival.is_none() {
            window.pass(held);
            (dropped, scanner.at, scanner.content_end) = (dropped + held, 0, 0);
        }
        if (too_large && scanner.before_rival.is_some()) || !window.fill()? {
            let unfinished = (window.bytes().len(), Body::Unfinished(UNFINISHED));
            break scanner.before_rival.map_or(unfinished, |length| (length, Body::Broken(TORN)));
        }
    };
    window.pass(length);
    Ok(match body {
        _ if dropped + length <= MAX_RECORD_BYTES => body,
        Body::Unfinished(_) => Body::Unfinished(TOO_LARGE),
        _ => Body::Broken(TOO_LARGE),
    })
}

#[derive(Default)]
struct Scanner {
    indent: usize,
    at: usize,
    depth: usize,
    in_string: bool,
    escaped: bool,
    several_lines: bool,
    /// The column, while a later line has had only spaces.
    column: Option<usize>,
    /// The last byte that was not a space, and where it ends.
    last: u8,
    content_end: usize,
    /// Where the content stood when a line began like a new record, though it could be a nested value.
    /// If the object never closes properly, it was torn there.
    before_rival: Option<usize>,
}

impl Scanner {
    /// Returns the object's length, or `None` to ask for more bytes.
    fn scan(&mut self, bytes: &[u8]) -> Option<(usize, Body)> {
        while let Some(&byte) = bytes.get(self.at) {
            if self.in_string && byte != b'\n' {
                self.string(bytes);
                continue;
            }
            match byte {
                b'\n' if self.in_string && !self.several_lines => return Some((self.at, Body::Broken(TORN))),
                b'\n' => {
                    (self.in_string, self.escaped) = (false, false);
                    (self.several_lines, self.column) = (true, Some(0));
                }
                b' ' | b'\t' => self.column = self.column.map(|column| column + 1),
                b'\r' => {}
                _ => {
                    if let Some(found) = self.token(byte, bytes) {
                        return Some(found);
                    }
                }
            }
            self.at += 1;
        }
        None
    }

    fn string(&mut self, bytes: &[u8]) {
        if std::mem::take(&mut self.escaped) {
            self.at += 1;
        } else {
            self.at =
                memchr3(b'"', b'\\', b'\n', &bytes[self.at..]).map_or(bytes.len(), |found| self.at + found);
            match bytes.get(self.at) {
                Some(b'"') => (self.in_string, self.at) = (false, self.at + 1),
                Some(b'\\') => (self.escaped, self.at) = (true, self.at + 1),
                _ => {}
            }
        }
        self.content_end = self.at;
    }

    fn token(&mut self, byte: u8, bytes: &[u8]) -> Option<(usize, Body)> {
        if self.column.take().is_some_and(|column| column <= self.indent) && byte == b'{' {
            let torn_at = *self.before_rival.get_or_insert(self.content_end);
            if !matches!(self.last, b'[' | b',' | b':') || self.depth > MAX_DEPTH {
                return Some((torn_at, Body::Broken(TORN)));
            }
        }
        (self.last, self.content_end) = (byte, self.at + 1);
        match byte {
            b'"' => self.in_string = true,
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' if self.depth > 1 => self.depth -= 1,
            b'}' | b']' => {
                let torn_at = self.before_rival.filter(|_| value_length(&bytes[..=self.at]).is_none());
                return Some(torn_at.map_or((self.at + 1, Body::Record), |at| (at, Body::Broken(TORN))));
            }
            _ => {}
        }
        None
    }
}

/// The first offset in `from..to` at which a record starts, whatever came before.
///
/// That is a `{` that begins a line and follows a `}`, which no JSON value can contain.
pub fn boundary(input: &Input, from: u64, to: u64) -> io::Result<Option<u64>> {
    const LOOK_BACK: usize = 16;
    let mut window = Window::open(input, from.saturating_sub(LOOK_BACK as u64), Vec::new())?;
    while window.offset() < to && window.fill()? {
        let (offset, bytes) = (window.offset(), window.bytes());
        for brace in memmem::find_iter(bytes, b"\n{").map(|found| found + 1) {
            let before = bytes[brace.saturating_sub(LOOK_BACK)..brace].trim_ascii_end();
            if offset + brace as u64 >= from && before.ends_with(b"}") {
                return Ok(Some(offset + brace as u64).filter(|found| *found < to));
            }
        }
        window.advance(bytes.len().saturating_sub(LOOK_BACK));
    }
    Ok(None)
}
