//! Saved server-sent events.

use std::borrow::Cow;
use std::io;

use memchr::memchr2;

use super::{Body, Event, Frame, Start, TOO_LARGE, UNFINISHED, broken_line, pass_empty_lines};
use crate::dialects::MAX_RECORD_BYTES;
use crate::file::window::Window;

pub const DONE: &str = "[DONE]";

pub fn begins(line: &[u8]) -> bool {
    ["data:", "event:", "id:", "retry:", ": ", ":\n", ":\r"]
        .iter()
        .any(|field| line.starts_with(field.as_bytes()))
}

/// An event ends at an empty line, or at a line of complete data, since copies often lose empty lines.
pub fn next(window: &mut Window) -> io::Result<Option<Frame>> {
    'events: while pass_empty_lines(window)? {
        let start = Start::here(window);
        let (mut at, mut has_data) = (0, false);
        loop {
            let mut found = memchr2(b'\n', b'\r', &window.bytes()[at..]);
            while found.is_none() && window.bytes().len() <= MAX_RECORD_BYTES && window.fill()? {
                found = memchr2(b'\n', b'\r', &window.bytes()[at..]);
            }
            let end = found.map_or(window.bytes().len(), |found| at + found);
            if end > MAX_RECORD_BYTES {
                window.pass(at);
                return broken_line(window, start, TOO_LARGE);
            }
            let bytes = window.peek(end + 2)?;
            let line = bytes[at..end].trim_ascii();
            let data = line.strip_prefix(b"data:").map(<[u8]>::trim_ascii_start);
            let complete = data.is_some_and(|data| {
                data == DONE.as_bytes() || (!has_data && data.starts_with(b"{") && data.ends_with(b"}"))
            });
            let whole = |data| jiter::Jiter::new(data).next_skip().is_ok() || data == DONE.as_bytes();
            let (length, body) = match line {
                _ if complete && (found.is_some() || data.is_some_and(whole)) => (end, Body::Record),
                [] if has_data => (at, Body::Record),
                [b':', ..] | [] if at == 0 || (line.is_empty() && found.is_some()) => {
                    window.pass(end);
                    continue 'events;
                }
                _ if found.is_none() => (end, Body::Unfinished(UNFINISHED)),
                _ if at == 0 && !begins(line) => (end, Body::Broken("the line is not part of an event")),
                // The data was torn, and this line starts the next event.
                _ if has_data && (line.starts_with(b"event:") || line.starts_with(b"data: {\"")) => {
                    (at, Body::Record)
                }
                _ => {
                    has_data |= data.is_some();
                    at = end + if bytes[end..].starts_with(b"\r\n") { 2 } else { 1 };
                    continue;
                }
            };
            window.pass(length);
            return Ok(start.frame(window, body));
        }
    }
    Ok(None)
}

pub fn event(text: &str) -> Event<'_> {
    let mut event = Event { name: None, data: Cow::Borrowed("") };
    for (field, value) in text.split(['\n', '\r']).filter_map(|line| line.split_once(':')) {
        match field.trim_start() {
            "event" => event.name = Some(value.trim()),
            "data" if event.data.is_empty() => event.data = value.trim().into(),
            "data" => event.data.to_mut().extend(["\n", value]),
            _ => {}
        }
    }
    event
}
