//! What a reader that starts in mid-file may need from the part before: line numbers and context.
//!
//! Both are worked out only on request. Partitions share checkpoints, so the total stays linear.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use weir_engine::lock;

use super::frames::{Body, Frames};
use super::scan::Extent;
use super::window::Window;
use crate::dialects::{Context, Decoder};

const CHECKPOINT_BYTES: u64 = if cfg!(test) { 200 } else { 4 << 20 };

/// By stream and offset.
type Checkpoints<T> = BTreeMap<(i64, u64), T>;

#[derive(Default)]
pub struct Earlier {
    lines: Mutex<Checkpoints<u64>>,
    contexts: Arc<Contexts>,
}

/// A followed source keeps these from one epoch to the next.
#[derive(Default)]
pub struct Contexts(Mutex<Checkpoints<Context>>);

impl Contexts {
    pub fn save(&self, stream: i64, offset: u64, context: Context) {
        lock(&self.0).insert((stream, offset), context);
    }

    /// Keeps the last checkpoint of each stream that is `wanted`, and no other.
    pub fn keep_latest(&self, wanted: impl Fn(i64) -> bool) {
        let mut checkpoints = lock(&self.0);
        let latest: BTreeMap<i64, u64> = checkpoints.keys().copied().filter(|key| wanted(key.0)).collect();
        checkpoints.retain(|(stream, offset), _| latest.get(stream) == Some(offset));
    }
}

impl fmt::Debug for Contexts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Contexts")
    }
}

fn nearest<T: Clone>(checkpoints: &Checkpoints<T>, stream: i64, offset: u64) -> Option<(u64, T)> {
    checkpoints.range((stream, 0)..=(stream, offset)).next_back().map(|(key, value)| (key.1, value.clone()))
}

impl Earlier {
    pub fn with(contexts: Arc<Contexts>) -> Self {
        Self { contexts, ..Self::default() }
    }

    /// The number of line ends before `offset`.
    pub fn lines(&self, extent: &Extent, offset: u64) -> io::Result<u64> {
        if offset == extent.start.offset {
            return Ok(extent.start.lines);
        }
        let mut checkpoints = lock(&self.lines);
        let (from, lines) =
            nearest(&checkpoints, extent.stream, offset).unwrap_or((extent.start.offset, extent.start.lines));
        if from == offset {
            return Ok(lines);
        }
        let mut window = Window::open(&extent.input, from, Vec::new())?;
        while window.offset() < offset && window.pass_to(offset.min(window.offset() + CHECKPOINT_BYTES))? {
            checkpoints.insert((extent.stream, window.offset()), lines + window.lines);
        }
        Ok(lines + window.lines)
    }

    /// What the records before `position` say about those after.
    pub fn context(&self, extent: &Extent, position: u64, decoder: &mut Decoder) -> io::Result<Context> {
        let mut checkpoints = lock(&self.contexts.0);
        let (mut saved, mut context) = nearest(&checkpoints, extent.stream, position).unwrap_or_default();
        let mut frames = Frames::open(&extent.input, saved, None)?;
        while let Some(frame) = frames.next()?.filter(|frame| frame.position < position) {
            if frame.position - saved >= CHECKPOINT_BYTES {
                saved = frame.position;
                checkpoints.insert((extent.stream, saved), context.clone());
            }
            if frame.body == Body::Record
                && let Ok(record) = frames.text(&frame)
            {
                decoder.observe(record, &mut context);
            }
        }
        Ok(context)
    }
}
