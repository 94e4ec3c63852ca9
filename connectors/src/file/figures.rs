//! The times, counts and ids of a stream's first records, which outlast an edit of their words.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

const RECORDS: usize = 6;
/// Taken from each end of a record, so that a long one costs little.
const FIGURES: usize = 12;
/// A word this long with a digit in it is an id, not a name such as `acme2`.
const ID_LENGTH: usize = 12;

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Figures(Vec<u32>);

/// Whether a record holds a time of day or a Unix time, which a log that is begun anew would not repeat.
pub fn is_timed(record: &[u8]) -> bool {
    let digits = |bytes: &[u8]| bytes.iter().all(u8::is_ascii_digit);
    let is_clock = |at: &[u8]| at[2] == b':' && at[5] == b':' && at.chunks(3).all(|part| digits(&part[..2]));
    let is_unix = |word: &[u8]| matches!(word.len(), 10 | 13 | 16 | 19) && word[0] == b'1' && digits(word);
    record.windows(8).any(is_clock) || record.split(|byte| !byte.is_ascii_alphanumeric()).any(is_unix)
}

impl Figures {
    /// Returns whether the record was one of those that count.
    pub fn add(&mut self, record: &[u8]) -> bool {
        let is_torn = || record.starts_with(b"{") && !record.trim_ascii_end().ends_with(b"}");
        if self.0.len() == RECORDS || is_torn() {
            return false;
        }
        let figures = record.split(|byte| !byte.is_ascii_alphanumeric()).filter(|word| {
            let looked_at = if word.len() < ID_LENGTH { 1 } else { word.len() };
            word.iter().take(looked_at).any(u8::is_ascii_digit)
        });
        let ends = figures.clone().take(FIGURES).chain(figures.rev().take(FIGURES));
        let hash = ends.fold(None, |hash, figure| Some(xxh3_64_with_seed(figure, hash.unwrap_or(0))));
        self.0.extend(hash.map(|hash| hash as u32));
        hash.is_some()
    }

    pub fn starts_with(&self, start: &Self) -> bool {
        self.0.starts_with(&start.0)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Whether `later` keeps most of these. Unrelated files often share their first record.
    pub fn survive_in(&self, later: &Self) -> bool {
        let kept = self.0.iter().filter(|hash| later.0.contains(hash)).count();
        kept * 2 > self.0.len() || (kept == 1 && self.0.len() == 2 && later.0.len() == 1)
    }
}
