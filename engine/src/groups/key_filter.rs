//! Picks the earlier rows that an epoch's new ones touch.

use std::hash::BuildHasher;

use arrow::array::{ArrayRef, AsArray, BooleanArray};
use foldhash::quality::FixedState;

/// Remembers keys in a fixed 2 MB. It may claim one that it never saw, but never denies one.
pub struct KeyFilter {
    bits: Vec<u64>,
    pub(super) is_empty: bool,
}

impl Default for KeyFilter {
    fn default() -> Self {
        Self { bits: vec![0; 1 << 18], is_empty: true }
    }
}

impl KeyFilter {
    fn place(&self, key: &str) -> (usize, u64) {
        let hash = FixedState::default().hash_one(key);
        (
            (hash >> 32) as usize % self.bits.len(),
            1 << (hash & 63) | 1 << (hash >> 6 & 63) | 1 << (hash >> 12 & 63),
        )
    }

    pub fn add(&mut self, keys: &ArrayRef) {
        for key in keys.as_string_view().iter().flatten() {
            let (word, mask) = self.place(key);
            self.bits[word] |= mask;
            self.is_empty = false;
        }
    }

    pub(super) fn select(&self, keys: &ArrayRef) -> BooleanArray {
        let seen = |(word, mask): (usize, u64)| self.bits[word] & mask == mask;
        keys.as_string_view().iter().map(|key| Some(key.is_some_and(|key| seen(self.place(key))))).collect()
    }
}
