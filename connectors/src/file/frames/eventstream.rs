//! AWS event streams: messages of a prelude, typed headers, a payload and a checksum.

use std::io;

use super::{Body, Event, Frame, Start, TOO_LARGE, UNFINISHED, utf8};
use crate::dialects::MAX_RECORD_BYTES;
use crate::file::window::Window;

const PRELUDE: usize = 12;
const CHECKSUM: usize = 4;
const DAMAGED: &str = "the message does not match its checksum";

fn number(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

/// Whether the four bytes at `at` are the checksum of those before.
fn checks(bytes: &[u8], at: usize) -> bool {
    number(bytes, at).is_some_and(|stated| stated == crc32fast::hash(&bytes[..at]) as usize)
}

/// The length of the message that starts `bytes`, if one does.
pub fn length(bytes: &[u8]) -> Option<usize> {
    let (total, headers) = (number(bytes, 0)?, number(bytes, 4)?);
    (total >= PRELUDE + headers + CHECKSUM && checks(bytes, PRELUDE - CHECKSUM)).then_some(total)
}

/// Messages are numbered as lines are.
pub fn next(window: &mut Window) -> io::Result<Option<Frame>> {
    if window.peek(1)?.is_empty() {
        return Ok(None);
    }
    let start = Start::here(window);
    let body = match length(window.peek(PRELUDE)?) {
        Some(total) if total > MAX_RECORD_BYTES => pass_damage(window, TOO_LARGE)?,
        Some(total) if window.peek(total)?.len() < total => pass_damage(window, UNFINISHED)?,
        Some(total) if checks(window.bytes(), total - CHECKSUM) => {
            window.advance(total);
            Body::Record
        }
        _ => pass_damage(window, DAMAGED)?,
    };
    window.lines += 1;
    Ok(start.frame(window, body))
}

/// Passes bytes up to the next sound prelude.
fn pass_damage(window: &mut Window, cause: &'static str) -> io::Result<Body> {
    loop {
        window.advance(1);
        match window.peek(PRELUDE)? {
            [] => return Ok(Body::Unfinished(cause)),
            bytes if length(bytes).is_some() => return Ok(Body::Broken(cause)),
            _ => {}
        }
    }
}

pub fn event(message: &[u8]) -> Result<Event<'_>, &'static str> {
    let parts = || {
        let inside = message.get(PRELUDE..message.len() - CHECKSUM)?;
        let (headers, payload) = inside.split_at_checked(number(message, 4)?)?;
        Some((event_type(headers)?, payload))
    };
    let (name, payload) = parts().ok_or("the message's headers are malformed")?;
    Ok(Event { name: name.map(utf8).transpose()?, data: utf8(payload)?.into() })
}

/// The outer `None` means that the headers are malformed.
fn event_type(mut headers: &[u8]) -> Option<Option<&[u8]>> {
    while let Some((&name_length, rest)) = headers.split_first() {
        let (name, rest) = rest.split_at_checked(name_length.into())?;
        let (value_type, rest) = rest.split_first()?;
        let (length, rest) = match value_type {
            0 | 1 => (0, rest),
            2 => (1, rest),
            3 => (2, rest),
            4 => (4, rest),
            5 | 8 => (8, rest),
            6 | 7 => rest.split_first_chunk().map(|(length, rest)| (u16::from_be_bytes(*length), rest))?,
            9 => (16, rest),
            _ => return None,
        };
        let (value, rest) = rest.split_at_checked(length.into())?;
        if name == b":event-type" || name == b":exception-type" {
            return Some(Some(value));
        }
        headers = rest;
    }
    Some(None)
}
