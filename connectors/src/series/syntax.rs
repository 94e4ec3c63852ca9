//! The little of PromQL and LogQL that Weir has to read. The servers parse the rest.

use std::ops::Range;

/// The query with its strings and comments blanked, byte for byte.
pub fn code(query: &str) -> String {
    let (mut closer, mut is_escaped) = (None, false);
    let mut blank = |byte: u8| {
        match (closer, byte) {
            (None, b'"' | b'\'' | b'`') => closer = Some(byte),
            (None, b'#') => closer = Some(b'\n'),
            (None, _) if byte.is_ascii() => return char::from(byte),
            _ if is_escaped => is_escaped = false,
            (Some(b'"' | b'\''), b'\\') => is_escaped = true,
            _ if closer == Some(byte) => closer = None,
            _ => {}
        }
        ' '
    };
    query.bytes().map(&mut blank).collect()
}

pub struct Function {
    /// In lower case.
    pub name: String,
    /// Where the whole call stands, if it has no arguments.
    pub bare: Option<Range<usize>>,
}

/// The functions that a query calls, in order.
pub fn functions(query: &str) -> Vec<Function> {
    let code = code(query);
    let call = |(open, _): (usize, &str)| {
        let before = code[..open].trim_end();
        let start = before.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || c == '_').len();
        let rest = code[open + 1..].trim_start().strip_prefix(')');
        Function {
            name: before[start..].to_ascii_lowercase(),
            bare: rest.map(|rest| start..code.len() - rest.len()),
        }
    };
    code.match_indices('(').map(call).collect()
}

/// Whether every version of both services takes this as a label's name.
pub fn is_label(name: &str) -> bool {
    legal(name, "_") == name
}

/// The name with `_` for each character that is not a letter, a digit or one of `marks`.
pub fn legal(name: &str, marks: &str) -> String {
    let prefix = name.chars().next().is_none_or(|first| first.is_ascii_digit()).then_some('_');
    let kept = name.chars().map(|c| if c.is_ascii_alphanumeric() || marks.contains(c) { c } else { '_' });
    prefix.into_iter().chain(kept).collect()
}

/// A string literal. JSON's escapes are among those of both languages.
pub fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
