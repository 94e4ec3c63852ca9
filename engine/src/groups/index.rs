//! Finds the first row that had a key. It stores eight bytes for each key, and not the keys.

/// Open addressing on a hash's top bits. A general table would wait for memory on every row of a
/// large input; this one can fetch a batch's slots ahead, and grows in one sequential pass.
#[derive(Default)]
pub struct Index {
    /// A hash above a row number plus one, or 0.
    slots: Vec<u64>,
    used: usize,
}

impl Index {
    fn home(&self, hash: u32) -> usize {
        ((u64::from(hash) * self.slots.len() as u64) >> 32) as usize
    }

    /// Makes room for keys with these hashes, and brings their slots into the cache.
    pub fn prepare(&mut self, hashes: &[u32]) {
        let needed = ((self.used + hashes.len()) * 3 / 2 + 1).next_power_of_two();
        if needed > self.slots.len() {
            let old = std::mem::replace(&mut self.slots, vec![0; needed]);
            self.used = 0;
            for slot in old.into_iter().filter(|slot| *slot != 0) {
                self.first((slot >> 32) as u32, slot as u32 - 1, |_| false);
            }
        }
        std::hint::black_box(hashes.iter().fold(0, |bits, hash| bits ^ self.slots[self.home(*hash)]));
    }

    /// The earlier row that `same_key` accepts. If there is none, `row` becomes its key's first.
    #[inline]
    pub fn first(&mut self, hash: u32, row: u32, same_key: impl Fn(u32) -> bool) -> Option<u32> {
        let mut place = self.home(hash);
        while let slot @ 1.. = self.slots[place] {
            if (slot >> 32) as u32 == hash && same_key(slot as u32 - 1) {
                return Some(slot as u32 - 1);
            }
            place = (place + 1) & (self.slots.len() - 1);
        }
        self.slots[place] = u64::from(hash) << 32 | u64::from(row + 1);
        self.used += 1;
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_hash_map_even_when_hashes_collide() {
        let mut random = fastrand::Rng::with_seed(3);
        let keys: Vec<u32> = (0..5000).map(|_| random.u32(..2000)).collect();
        let hash = |key: &u32| u32::MAX - (key / 3).wrapping_mul(0x9e37_79b9);
        let (mut index, mut firsts, mut row) = (Index::default(), std::collections::HashMap::new(), 0);
        for batch in keys.chunks(70) {
            index.prepare(&batch.iter().map(hash).collect::<Vec<_>>());
            for key in batch {
                let found = index.first(hash(key), row, |earlier| keys[earlier as usize] == *key);
                assert_eq!(found.unwrap_or(row), *firsts.entry(key).or_insert(row));
                row += 1;
            }
        }
    }
}
