//! The times, counts and ids of a stream's first records, which outlast an edit of their words.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

const RECORDS: usize = 6;
/// Taken from each end of a record, so that a long one costs little.
const FIGURES: usize = 12;
/// A word this long with a digit in it is an id, not a name such as `acme2`.
const ID_LENGTH: usize = 12;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Figures(Vec<u32>);

impl Figures {
    pub fn add(&mut self, record: &[u8]) {
        let is_torn = || record.starts_with(b"{") && !record.trim_ascii_end().ends_with(b"}");
        if self.0.len() == RECORDS || is_torn() {
            return;
        }
        let figures = record.split(|byte| !byte.is_ascii_alphanumeric()).filter(|word| {
            let looked_at = if word.len() < ID_LENGTH { 1 } else { word.len() };
            word.iter().take(looked_at).any(u8::is_ascii_digit)
        });
        let ends = figures.clone().take(FIGURES).chain(figures.rev().take(FIGURES));
        let hash = ends.fold(None, |hash, figure| Some(xxh3_64_with_seed(figure, hash.unwrap_or(0))));
        self.0.extend(hash.map(|hash| hash as u32));
    }

    /// Whether `later` keeps most of these. Unrelated files often share their first record.
    pub fn survive_in(&self, later: &Self) -> bool {
        let kept = self.0.iter().filter(|hash| later.0.contains(hash)).count();
        kept * 2 > self.0.len() || (kept == 1 && self.0.len() == 2 && later.0.len() == 1)
    }
}
