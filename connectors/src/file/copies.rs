//! Finds the files that repeat another, and names streams by their content.

use std::cmp::Ordering;

use foldhash::{HashMap, HashSet};
use weir_engine::Result;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::input::{HEAD_BYTES, Input};
use super::objects::prefetching;
use super::window::Window;

pub const COPY: &str = "file that repeats another";
/// How far to look for the place where files with one head part.
const MOST_SHARED: u64 = 1 << 20;

/// A file, and those whose whole content is the start of its content.
pub struct Original {
    pub input: Input,
    pub copies: Vec<Input>,
}

/// A file being sorted.
struct Keyed {
    input: Input,
    /// Among many files with one head: the bytes from the first place where any two of them differ.
    parting: Option<Vec<u8>>,
}

/// In the order of their content, so that no choice made later depends on names.
///
/// In that order a file starts some other exactly when it starts the next one.
pub fn originals(mut inputs: Vec<Input>) -> Result<Vec<Original>> {
    inputs.sort_by(|a, b| a.head.cmp(&b.head));
    let mut partings = Vec::with_capacity(inputs.len());
    for tied in inputs.chunk_by(|a, b| a.head == b.head) {
        partings.extend(partings_of(tied)?);
    }
    let mut sorted: Vec<Keyed> = Vec::with_capacity(inputs.len());
    let mut first_tied = 0;
    for file in inputs.into_iter().zip(partings).map(|(input, parting)| Keyed { input, parting }) {
        if sorted.last().is_none_or(|last| last.input.head != file.input.head) {
            first_tied = sorted.len();
        }
        // Among equals the first path ends up last, where it stands for the others.
        let (mut low, mut high) = (first_tied, sorted.len());
        while low < high {
            let middle = low.midpoint(high);
            match compare(&sorted[middle], &file)?.order {
                Ordering::Less => low = middle + 1,
                _ => high = middle,
            }
        }
        sorted.insert(low, file);
    }
    let (mut originals, mut copies) = (Vec::with_capacity(sorted.len()), Vec::new());
    let mut files = sorted.into_iter().peekable();
    while let Some(file) = files.next() {
        match files.peek() {
            // A file that cannot be decompressed at all has no head, and must be reported.
            Some(next) if !file.input.head.is_empty() && compare(&file, next)?.one_starts_other => {
                copies.push(file.input);
            }
            _ => originals.push(Original { input: file.input, copies: std::mem::take(&mut copies) }),
        }
    }
    Ok(originals)
}

/// Lets files that all begin alike, with one system prompt say, be sorted without opening them again.
fn partings_of(tied: &[Input]) -> Result<Vec<Option<Vec<u8>>>> {
    if tied.len() < 4 || tied[0].head.len() < HEAD_BYTES {
        return Ok(vec![None; tied.len()]);
    }
    let mut shared = MOST_SHARED;
    for other in prefetching(&tied[1..]) {
        shared = read_both(&tied[0], other, shared)?.shared;
    }
    let parting = |input: &Input| {
        let start = input.start(shared as usize + HEAD_BYTES).map_err(input.failed())?;
        Ok(Some(start.get(shared as usize..).unwrap_or_default().to_vec()))
    };
    prefetching(tied).map(parting).collect()
}

struct Comparison {
    order: Ordering,
    one_starts_other: bool,
    /// How many bytes were found equal by reading.
    shared: u64,
}

fn compare(a: &Keyed, b: &Keyed) -> Result<Comparison> {
    let partings = a.parting.as_ref().zip(b.parting.as_ref());
    let mut keys = [(&a.input.head, &b.input.head)].into_iter().chain(partings);
    match keys.find(|(x, y)| x != y || x.len() < HEAD_BYTES) {
        Some((x, y)) => Ok(Comparison {
            order: x.cmp(y),
            one_starts_other: x.starts_with(y) || y.starts_with(x),
            shared: 0,
        }),
        None => read_both(&a.input, &b.input, u64::MAX),
    }
}

/// Compares up to `limit` bytes of content.
fn read_both(a: &Input, b: &Input, limit: u64) -> Result<Comparison> {
    let mut left = Window::open(a, 0, Vec::new()).map_err(a.failed())?;
    let mut right = Window::open(b, 0, Vec::new()).map_err(b.failed())?;
    loop {
        let passed = left.offset();
        let (x, y) = (left.peek(1).map_err(a.failed())?, right.peek(1).map_err(b.failed())?);
        let length = (x.len().min(y.len()) as u64).min(limit - passed) as usize;
        if length == 0 {
            return Ok(Comparison { order: x.len().cmp(&y.len()), one_starts_other: true, shared: passed });
        }
        if x[..length] != y[..length] {
            let equal = x.iter().zip(y).take_while(|(x, y)| x == y).count();
            return Ok(Comparison {
                order: x.cmp(y),
                one_starts_other: false,
                shared: passed + equal as u64,
            });
        }
        left.advance(length);
        right.advance(length);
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
