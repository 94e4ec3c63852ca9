//! Finds consumed input again, wherever its files now are.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use weir_engine::{Consumers, Replay, Result};

use super::Format;
use super::input::Input;
use super::listing::Tolerate;
use super::objects::Arrivals;
use super::position::State;
use super::reconcile::{InputsByStream, Memory, reconcile};
use super::scan::{Extent, Work};
use super::source::Files;

/// The position of a reject that stands for all of a stream before `stop`. It shows as a negative number.
pub fn all_before(stop: u64) -> u64 {
    !stop
}

impl Files {
    fn locate(&self, state: &mut State) -> Result<InputsByStream> {
        let mut inputs = self.paths.list_files(Tolerate::Anything)?.inputs;
        if state.followed_since.is_some() {
            self.paths.add_rotated(&mut inputs, None)?;
        }
        let (consumers, memory) = (Consumers::default(), &mut Memory::default());
        let mut arrivals = Arrivals::default();
        arrivals.start_over(&self.paths, Tolerate::Anything)?;
        inputs.extend(arrivals.inputs(&self.paths, state, (None, consumers), Tolerate::Anything)?);
        Ok(reconcile(state, inputs, self.shape.separator, consumers, memory)?.inputs)
    }

    pub fn gone(&self, mut state: State) -> Result<Vec<String>> {
        let inputs = self.locate(&mut state)?;
        let gone = state.streams.into_iter().filter(|s| s.read.offset > 0 && !inputs.contains_key(&s.id));
        let describe = |path: String| match Path::new(&path).is_file() {
            true => format!("the earlier content of {path}"),
            false => path,
        };
        Ok(gone.map(|stream| describe(stream.path)).collect())
    }

    pub fn read_again(&self, mut state: State, rejected: &[(i64, u64)]) -> Result<Option<Replay>> {
        let inputs = self.locate(&mut state)?;
        let mut wanted = BTreeMap::<i64, BTreeSet<u64>>::new();
        for (stream, position) in rejected {
            wanted.entry(*stream).or_default().insert(*position);
        }
        let (mut work, mut records) = (Work::default(), Vec::new());
        for stream in &state.streams {
            let (Some(input), Some(positions)) = (inputs.get(&stream.id), wanted.get(&stream.id)) else {
                continue;
            };
            let input = Arc::new(Input::clone(input).fetched(self.paths.format)?);
            let extent = |stop| Extent {
                stop: Some(stop),
                edited_until: stream.edited_until,
                ..Extent::whole(Arc::clone(&input), stream.id)
            };
            // An edit takes `read` back to the start, and the next run then reads these records anyway.
            let consumed = stream.read.offset;
            if let Some(&position) = positions.range(all_before(consumed)..).next() {
                work.extents.push(extent(!position));
                records.push((stream.id, position));
            }
            let only: Vec<u64> = positions.range(..consumed).copied().collect();
            if let (Some(&last), Format::Json | Format::Csv) = (only.last(), input.format) {
                records.extend(only.iter().map(|position| (stream.id, *position)));
                work.extents.push(Extent { only: Some(only), ..extent(last + 1) });
            }
        }
        Ok((!records.is_empty()).then(|| Replay { rows: self.table(Some(work)), records }))
    }
}
