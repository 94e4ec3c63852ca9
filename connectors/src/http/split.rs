//! Cuts a body into records without judging them, so that a bad one costs only itself.

use memchr::memchr3;
use weir_engine::push_log::Batch;

use crate::push::Refusal;

pub fn records(body: &[u8]) -> Result<Batch, Refusal> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii();
    if let Some(batch) = documents(body) {
        return Ok(batch);
    }
    let mut lines = body.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii).filter(|line| !line.is_empty());
    // Read by lines, a broken document could pass off one of its inner objects as a record.
    let (first, second) =
        (lines.clone().next().unwrap_or_default(), body.split(|byte| *byte == b'\n').nth(1));
    let is_array =
        first.strip_prefix(b"[").is_some_and(|rest| matches!(rest.trim_ascii_start(), [] | [b'{', ..]));
    let is_indented =
        first.ends_with(b"{") && second.is_some_and(|line| matches!(line, [b' ' | b'\t' | b'"', ..]));
    if is_array || is_indented {
        return Err(Refusal::bad(
            "the JSON's brackets or quotes do not match, so its records cannot be told apart",
        ));
    }
    let mut batch = Batch::default();
    lines.by_ref().for_each(|line| batch.push(line));
    Ok(batch)
}

/// Objects and the elements of arrays, in any layout. `None` if there is anything else.
fn documents(mut rest: &[u8]) -> Option<Batch> {
    let mut batch = Batch::default();
    while let Some(first) = rest.first() {
        match first {
            b'{' => batch.push(rest.split_off(..length(rest, false)?)?),
            b'[' => {
                while rest.split_off_first()? != &b']' {
                    let element = rest.split_off(..length(rest, true)?)?.trim_ascii();
                    if !element.is_empty() {
                        batch.push(element);
                    }
                }
            }
            _ => return None,
        }
        rest = rest.trim_ascii_start();
    }
    Some(batch)
}

/// The length of the object, or of the array's element, that `text` starts with.
fn length(text: &[u8], is_element: bool) -> Option<usize> {
    let (mut depth, mut at, mut ended_value) = (0_usize, 0, false);
    loop {
        let byte = *text.get(at)?;
        match byte {
            b',' | b']' if is_element && depth == 0 => return Some(at),
            b'"' => at = string_end(text, at + 1)?,
            // Two objects with nothing between them are two lines, so the one around them is torn.
            b'{' if ended_value && depth > 0 => return None,
            b'{' | b'[' => depth += 1,
            b'}' if depth == 1 && !is_element => return Some(at + 1),
            b'}' | b']' => depth = depth.checked_sub(1)?,
            _ => {}
        }
        ended_value = byte == b'}' || (ended_value && byte.is_ascii_whitespace());
        at += 1;
    }
}

fn string_end(text: &[u8], mut at: usize) -> Option<usize> {
    loop {
        at += memchr3(b'"', b'\\', b'\n', text.get(at..)?)?;
        match text[at] {
            b'"' => return Some(at),
            b'\\' => at += 2,
            _ => return None,
        }
    }
}
