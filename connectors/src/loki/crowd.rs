//! Divides the entries of one nanosecond, when they are more than a page holds.
//!
//! A filter and its negation are added to the end of the query. Every entry passes exactly one of
//! them, so a poor choice costs requests and never entries.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::entries::{Entry, Page};
use crate::series::syntax::{is_label, quoted};

const SAMPLE_ENTRIES: usize = 64;
const LONGEST_PIECE: usize = 3;

/// An entry's texts, by label. Its line is under `None`.
type Texts<'a> = BTreeMap<Option<Cow<'a, str>>, Cow<'a, str>>;

fn texts<'a>(page: &Page<'a>, entry: &Entry<'a>) -> Texts<'a> {
    let mut texts = Texts::from([(None, entry.line.text())]);
    for set in [page.streams[entry.stream as usize], entry.metadata, entry.parsed] {
        set.each_member(|name, value| drop(texts.insert(Some(name.text()), value.text())));
    }
    // A stage cannot filter by `__tenant_id__` and its like.
    texts.retain(|name, _| name.as_ref().is_none_or(|name| is_label(name) && !name.starts_with("__")));
    texts
}

/// Two stages that each keep about half of the entries, or `None` if all look alike.
pub fn halves(page: &Page<'_>) -> Option<[String; 2]> {
    let mut seen = HashSet::new();
    let is_new = |entry: &&Entry<'_>| {
        let parts = [page.streams[entry.stream as usize], entry.line, entry.metadata, entry.parsed];
        seen.insert(parts.map(|part| part.written().to_owned()))
    };
    let distinct: Vec<_> = page.entries.iter().filter(is_new).collect();
    let spaced = distinct.iter().step_by(distinct.len().div_ceil(SAMPLE_ENTRIES).max(1));
    let sample: Vec<Texts<'_>> = spaced.map(|entry| texts(page, entry)).collect();

    // How many entries contain each short piece of text. The longest text separates where none does.
    let (mut counts, mut longest) = (BTreeMap::new(), BTreeMap::new());
    for (name, text) in sample.iter().flatten() {
        let pieces = (1..=LONGEST_PIECE).flat_map(|length| text.as_bytes().windows(length));
        for piece in BTreeSet::from_iter(pieces.filter_map(|piece| str::from_utf8(piece).ok())) {
            *counts.entry((name, piece)).or_insert(0) += 1;
        }
        let known: &mut &str = longest.entry(name).or_default();
        *known = std::cmp::max_by_key(*known, &**text, |text| text.len());
    }
    for (name, text) in longest.into_iter().filter(|(_, text)| !text.is_empty()) {
        counts.insert(
            (name, text),
            sample.iter().filter(|texts| texts.get(name).is_some_and(|own| own == text)).count(),
        );
    }
    // A reply has this character for bytes that are not UTF-8, which it would not match.
    counts.retain(|(_, piece), count| *count < sample.len() && !piece.contains(char::REPLACEMENT_CHARACTER));
    let ((name, piece), _) =
        counts.into_iter().min_by_key(|(_, count)| (2 * count).abs_diff(sample.len()))?;
    Some(match name {
        None => ["|=", "!="].map(|operator| format!("{operator} {}", quoted(piece))),
        Some(name) => {
            let escaped =
                piece.chars().flat_map(|c| c.is_ascii_punctuation().then_some('\\').into_iter().chain([c]));
            let pattern = quoted(&format!("(?s).*{}.*", String::from_iter(escaped)));
            ["=~", "!~"].map(|operator| format!("| {name} {operator} {pattern}"))
        }
    })
}
