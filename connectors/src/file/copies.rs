//! Finds the files that repeat another, and names streams by their content.

use std::cmp::Ordering;

use foldhash::{HashMap, HashSet};
use weir_engine::Result;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::input::{HEAD_BYTES, Input};
use super::window::Window;

pub const COPY: &str = "file that repeats another";

/// A file, and those whose whole content is the start of its content.
pub struct Original {
    pub input: Input,
    pub copies: Vec<Input>,
}

/// In the order of their content, so that no choice made later depends on names.
///
/// In that order a file starts some other exactly when it starts the next one.
pub fn originals(mut inputs: Vec<Input>) -> Result<Vec<Original>> {
    inputs.sort_by(|a, b| a.head.cmp(&b.head));
    let mut sorted: Vec<Input> = Vec::with_capacity(inputs.len());
    let mut first_tied = 0;
    for input in inputs {
        if sorted.last().is_none_or(|last| last.head != input.head) {
            first_tied = sorted.len();
        }
        // Among equals the first path ends up last, where it stands for the others.
        let (mut low, mut high) = (first_tied, sorted.len());
        while low < high {
            let middle = low.midpoint(high);
            match compare(&sorted[middle], &input)?.order {
                Ordering::Less => low = middle + 1,
                _ => high = middle,
            }
        }
        sorted.insert(low, input);
    }
    let mut originals: Vec<Original> = Vec::with_capacity(sorted.len());
    for input in sorted {
        let mut copies = Vec::new();
        if let Some(last) = originals.last()
            // A file that cannot be decompressed at all has no head, and must be reported.
            && !last.input.head.is_empty()
            && compare(&last.input, &input)?.one_starts_other
            && let Some(last) = originals.pop()
        {
            copies = last.copies;
            copies.push(last.input);
        }
        originals.push(Original { input, copies });
    }
    Ok(originals)
}

struct Comparison {
    order: Ordering,
    one_starts_other: bool,
}

fn compare(a: &Input, b: &Input) -> Result<Comparison> {
    if a.head != b.head || a.head.len() < HEAD_BYTES {
        let one_starts_other = a.head.starts_with(&b.head) || b.head.starts_with(&a.head);
        return Ok(Comparison { order: a.head.cmp(&b.head), one_starts_other });
    }
    let mut left = Window::open(a, 0, Vec::new()).map_err(a.failed())?;
    let mut right = Window::open(b, 0, Vec::new()).map_err(b.failed())?;
    loop {
        let (x, y) = (left.peek(1).map_err(a.failed())?, right.peek(1).map_err(b.failed())?);
        let shared = x.len().min(y.len());
        let order = if shared == 0 { x.len().cmp(&y.len()) } else { x[..shared].cmp(&y[..shared]) };
        if shared == 0 || order.is_ne() {
            return Ok(Comparison { order, one_starts_other: shared == 0 });
        }
        left.advance(shared);
        right.advance(shared);
    }
}

/// Gives each stream an id that no other has.
#[derive(Default)]
pub struct Ids {
    taken: HashSet<i64>,
    tries: HashMap<u64, u64>,
}

impl Ids {
    pub fn besides(taken: impl Iterator<Item = i64>) -> Self {
        Self { taken: taken.collect(), ..Self::default() }
    }

    /// The first line decides where it can, since appending does not change it.
    pub fn assign(&mut self, input: &Input) -> i64 {
        let first_line = input.head.split(|byte| matches!(byte, b'\n' | b'\r')).next().unwrap_or_default();
        let mut hash = xxh3_64(first_line);
        while !self.taken.insert((hash >> 1).cast_signed()) {
            let tries = self.tries.entry(xxh3_64(&input.head)).or_default();
            *tries += 1;
            hash = xxh3_64_with_seed(&input.head, *tries);
        }
        (hash >> 1).cast_signed()
    }
}
