//! The keys that an epoch touches, as hashes that are the same in every release.

use arrow::array::{Array, ArrayRef, AsArray};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

/// The low bits of a hash are clear, so that an index can keep a row number in them.
pub(super) const ROW_MASK: u64 = (1 << 24) - 1;
/// Past this many, keys are only remembered in a filter of a fixed size.
const MOST_LISTED: usize = 1 << 21;

/// The hash of each key that is not null, with its row. `keys` holds text views.
pub(super) fn hashes(keys: &dyn Array) -> impl Iterator<Item = (usize, u64)> {
    let rows = if keys.null_count() == keys.len() { 0 } else { keys.len() };
    let keys = keys.as_string_view().iter().take(rows).enumerate();
    keys.filter_map(|(row, key)| Some((row, xxh3_64(key?.as_bytes()) & !ROW_MASK)))
}

/// Which of `parts` equal ranges a hash is in, so that sorted hashes visit them in order.
pub(super) fn part_of(hash: u64, parts: usize) -> usize {
    (((hash >> 32) * parts as u64) >> 32) as usize
}

/// A Bloom filter that looks at one cache line for a key, and errs about once in 700 times.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Bloom(pub Vec<[u64; 4]>);

impl Bloom {
    pub fn blocks_for(keys: usize) -> usize {
        keys / 16 + 1
    }

    pub fn new(room: usize, hashes: &[u64]) -> Self {
        let mut filter = Self(vec![[0; 4]; Self::blocks_for(room)]);
        hashes.iter().for_each(|hash| filter.add(*hash));
        filter
    }

    #[inline]
    fn place(&self, hash: u64) -> (usize, [u64; 4]) {
        let mixed = (hash >> 24).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let two_bits = |shift: u32| 1u64 << (mixed >> shift & 63) | 1 << (mixed >> (shift + 6) & 63);
        (part_of(hash, self.0.len()), [two_bits(16), two_bits(28), two_bits(40), two_bits(52)])
    }

    fn add(&mut self, hash: u64) {
        let (block, bits) = self.place(hash);
        self.0[block].iter_mut().zip(bits).for_each(|(word, bits)| *word |= bits);
    }

    #[inline]
    pub fn may_hold(&self, hash: u64) -> bool {
        let (block, [a, b, c, d]) = self.place(hash);
        let words = &self.0[block];
        (a & !words[0]) | (b & !words[1]) | (c & !words[2]) | (d & !words[3]) == 0
    }
}

/// Text keys to look up, in bounded memory. A lookup may take another key for one of them, but
/// it gives either all of a key's rows or none.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Keys(Held);

#[derive(Debug, Clone, Serialize, Deserialize)]
enum Held {
    Listed(Vec<u64>),
    Filtered(Bloom),
    Everything,
}

impl Default for Keys {
    fn default() -> Self {
        Self(Held::Listed(Vec::new()))
    }
}

impl Keys {
    /// Finds every row, those without a key too.
    pub fn everything() -> Self {
        Self(Held::Everything)
    }

    /// `keys` holds text views. Nulls are left out.
    pub fn add(&mut self, keys: &ArrayRef) {
        match &mut self.0 {
            Held::Listed(listed) if listed.len() + keys.len() > MOST_LISTED => {
                self.0 = Held::Filtered(Bloom::new(4 * MOST_LISTED, listed));
                self.add(keys);
            }
            Held::Listed(listed) => listed.extend(hashes(keys).map(|(_, hash)| hash)),
            Held::Filtered(filter) => hashes(keys).for_each(|(_, hash)| filter.add(hash)),
            Held::Everything => {}
        }
    }

    pub fn is_empty(&self) -> bool {
        matches!(&self.0, Held::Listed(listed) if listed.is_empty())
    }

    pub(super) fn into_search(self) -> Search {
        match self.0 {
            Held::Listed(mut listed) => {
                listed.sort_unstable();
                listed.dedup();
                Search::Index(listed)
            }
            Held::Filtered(filter) => Search::Scan(filter),
            Held::Everything => Search::Everything,
        }
    }
}

/// One lookup searches every file the same way, or they could disagree about a mistaken key.
pub(super) enum Search {
    /// Sorted hashes.
    Index(Vec<u64>),
    Scan(Bloom),
    Everything,
}
