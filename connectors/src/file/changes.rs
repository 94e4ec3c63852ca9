//! Spares a look the work that earlier ones did, so that it costs what has changed.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use weir_engine::Result;
use xxhash_rust::xxh3::Xxh3;

use super::book::Book;
use super::copies::{Original, originals};
use super::input::Input;
use super::position::{Digest, State, Stream};

/// With more new files than this, sorting all files is quicker than finding their relatives.
const MOST_COMPARED: usize = 64;

/// The hash of a followed file's known records, ready to take more.
struct Resume {
    stream: i64,
    known: Digest,
    hasher: Xxh3,
}

/// By [`Input::lineage`]. A file has two while an epoch that extends it is uncommitted.
#[derive(Default)]
pub struct Resumes(HashMap<u64, Vec<Resume>>);

impl Resumes {
    pub fn add(&mut self, input: &Input, stream: &Stream, hasher: Xxh3) {
        if let Some(lineage) = input.lineage.filter(|_| stream.known.0 > 0) {
            self.0.entry(lineage).or_default().push(Resume {
                stream: stream.id,
                known: stream.known,
                hasher,
            });
        }
    }

    /// Keeps only those that go on from `state`. Returns the index of each one's stream, by lineage.
    pub fn align(&mut self, state: &State, inputs: &[Input]) -> HashMap<u64, usize> {
        let by_id: HashMap<i64, usize> = state.streams.iter().enumerate().map(|(i, s)| (s.id, i)).collect();
        let index_of = |resume: &Resume| {
            by_id.get(&resume.stream).copied().filter(|index| state.streams[*index].known == resume.known)
        };
        let present: HashSet<u64> = inputs.iter().filter_map(|input| input.lineage).collect();
        self.0.retain(|lineage, resumes| {
            resumes.retain(|resume| index_of(resume).is_some());
            resumes.truncate(1);
            present.contains(lineage) && !resumes.is_empty()
        });
        self.0.iter().filter_map(|(lineage, resumes)| Some((*lineage, index_of(resumes.first()?)?))).collect()
    }

    /// The same for one file. Returns the index of the stream that it goes on from.
    pub fn align_one(&mut self, book: &Book, input: &Input) -> Option<usize> {
        let resumes = self.0.get_mut(&input.lineage?)?;
        let stream_of = |resume: &Resume| book.stream(resume.stream).filter(|(_, s)| s.known == resume.known);
        resumes.retain(|resume| stream_of(resume).is_some());
        resumes.truncate(1);
        stream_of(resumes.first()?).map(|(index, _)| index)
    }

    pub fn hasher(&self, input: &Input) -> Option<Xxh3> {
        Some(self.0.get(&input.lineage?)?.first()?.hasher.clone())
    }
}

/// [`originals`], comparing only new files and those that begin as they do.
///
/// `stream_of` knows the files that are unchanged or have only grown. Of `state.copies`, those that
/// are still beyond doubt remain.
pub fn sort(
    state: &mut State,
    inputs: Vec<Input>,
    stream_of: impl Fn(&Input) -> Option<usize>,
) -> Result<Vec<Original>> {
    let held_by = |input: &Input| stream_of(input).filter(|_| !state.copies.contains(&input.stamp));
    let mut holders = HashMap::<usize, usize>::default();
    inputs.iter().filter_map(held_by).for_each(|index| *holders.entry(index).or_default() += 1);
    let was_held = |stream: &Stream| stream.stamp != 0 && stream.known.0 > 0;
    // A copy may have to take the place of a file that has gone.
    let any_lost =
        state.streams.iter().enumerate().any(|(index, s)| was_held(s) && !holders.contains_key(&index));
    let copies = if any_lost { BTreeSet::new() } else { state.copies.clone() };
    // A stream may have passed from a file to its copy, and then both seem to hold it.
    let is_sole_holder = |input: &Input| held_by(input).is_some_and(|index| holders.get(&index) == Some(&1));
    let is_new = |input: &&Input| !is_sole_holder(input) && !copies.contains(&input.stamp);
    let heads: Vec<Vec<u8>> =
        inputs.iter().filter(is_new).take(MOST_COMPARED + 1).map(|input| input.head.clone()).collect();
    let is_related = |head: &Vec<u8>, input: &Input| match head.is_empty() {
        true => input.head.is_empty(),
        false => head.starts_with(&input.head) || input.head.starts_with(head),
    };
    state.copies.clear();
    let (mut doubtful, mut files) = (Vec::new(), Vec::new());
    for input in inputs {
        if heads.len() > MOST_COMPARED || heads.iter().any(|head| is_related(head, &input)) {
            doubtful.push(input);
        } else if copies.contains(&input.stamp) {
            state.copies.insert(input.stamp);
        } else {
            files.push(Original { input, copies: Vec::new() });
        }
    }
    files.extend(originals(doubtful)?);
    Ok(files)
}
