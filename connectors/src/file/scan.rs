//! The plan node: which bytes of which files each partition reads, and what becomes of them.

use std::borrow::Cow;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use datafusion::execution::SendableRecordBatchStream;
use serde::{Deserialize, Serialize};
use weir_engine::Error;
use weir_engine::events::EventTable;
use weir_engine::operator::{Operator, Plan, Task};

use super::Format;
use super::attribution::Attribution;
use super::earlier::{Contexts, Earlier};
use super::flat::mapping::Mapping;
use super::flat::sheet::Wanted;
use super::input::Input;
use super::listing::Skipped;
use super::position::Cursor;
use super::reader::Reader;
use super::rows::{Origins, Spot, stream_of};
use crate::dialects::Options;

/// Less than this is not worth a partition of its own.
const LEAST_SHARE: u64 = if cfg!(test) { 256 } else { 1 << 20 };
/// What opening a file and decompressing a byte cost, in bytes of plain reading.
const OPENING_COST: u64 = LEAST_SHARE / 128;
const COMPRESSED_COST: u64 = 12;

/// How records become rows.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Shape {
    pub source: String,
    pub options: Options,
    pub separator: Option<u8>,
    pub decimal_comma: Option<bool>,
    pub events: Option<EventTable>,
    /// With `events`: how flat tables become them, and what SQL sets afterwards.
    pub mapping: Mapping,
    pub attribution: Attribution,
    /// Without `events`: the table's columns, and whether they were inferred rather than declared.
    pub columns: Vec<Wanted>,
    pub inferred: bool,
}

/// The records of one stream that start from `start` up to `stop`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Extent {
    pub input: Arc<Input>,
    pub stream: i64,
    pub start: Cursor,
    pub stop: Option<u64>,
    pub edited_until: Option<u64>,
    /// In a replay: the positions, in order, of the only records to read.
    pub only: Option<Vec<u64>>,
}

impl Extent {
    pub fn whole(input: Arc<Input>, stream: i64) -> Self {
        Self { input, stream, start: Cursor::default(), stop: None, edited_until: None, only: None }
    }

    /// Stored bytes, which are the unit of progress.
    fn span(&self) -> (u64, u64) {
        match self.input.is_seekable() {
            true => (self.start.offset, self.stop.unwrap_or(self.input.size)),
            false => (0, self.input.size),
        }
    }

    fn cost(&self) -> u64 {
        let (from, to) = self.span();
        OPENING_COST + (to - from) * if self.input.is_seekable() { 1 } else { COMPRESSED_COST }
    }
}

/// A reject that was found before the scan.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Notice {
    pub origin: String,
    pub line: u64,
    pub stream: i64,
    pub position: u64,
    pub cause: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Work {
    pub extents: Vec<Extent>,
    pub notices: Vec<Notice>,
    pub warnings: Vec<String>,
    pub skipped: Skipped,
    #[serde(skip)]
    pub contexts: Option<Arc<Contexts>>,
}

impl Work {
    pub fn bytes(&self) -> u64 {
        self.extents.iter().map(Extent::span).map(|(from, to)| to - from).sum()
    }
}

/// Stored bytes of an extent. Its reader moves each inner end forward to a record boundary.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Piece {
    pub extent: usize,
    pub from: u64,
    pub to: u64,
    pub first: bool,
    pub last: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Scan {
    pub shape: Arc<Shape>,
    pub columns: Vec<usize>,
    pub work: Arc<Work>,
    pub partitions: Vec<Vec<Piece>>,
    has_edits: bool,
    #[serde(skip)]
    pub earlier: Earlier,
}

impl Scan {
    /// Gives each partition one run of neighbouring bytes, so that few start in mid-file.
    pub fn new(shape: Arc<Shape>, columns: Vec<usize>, work: Arc<Work>, most_partitions: usize) -> Self {
        let total: u64 = work.extents.iter().map(Extent::cost).sum();
        let count = (total / LEAST_SHARE).clamp(1, most_partitions.max(1) as u64);
        let share = total / count + 1;
        let mut partitions = vec![Vec::new(); count as usize];
        let mut spent = 0;
        for (index, extent) in work.extents.iter().enumerate() {
            let (start, stop) = extent.span();
            let whole = Piece { extent: index, from: start, to: stop, first: true, last: true };
            if extent.input.is_seekable() && matches!(extent.input.format, Format::Json | Format::Parquet) {
                let mut from = start;
                while from < stop {
                    let at = spent + from - start;
                    let to = stop.min(from + share - at % share);
                    partitions[(at / share) as usize].push(Piece {
                        from,
                        to,
                        first: from == start,
                        last: to == stop,
                        ..whole
                    });
                    from = to;
                }
            } else {
                partitions[((spent + extent.cost() / 2) / share) as usize].push(whole);
            }
            spent += extent.cost();
        }
        partitions.retain(|pieces| !pieces.is_empty());
        let has_edits = work.extents.iter().any(|extent| extent.edited_until.is_some());
        let earlier = Earlier::with(work.contexts.clone().unwrap_or_default());
        Self { shape, columns, work, partitions, has_edits, earlier }
    }

    /// The stored bytes that a piece is sure to need. A large Parquet file is read only in parts.
    pub fn wanted(&self, piece: &Piece) -> (&Input, Range<u64>) {
        let input = &*self.work.extents[piece.extent].input;
        match input.format {
            Format::Parquet => (input, input.size.saturating_sub(1)..input.size),
            _ => (input, piece.from..piece.to),
        }
    }
}

impl Operator for Scan {
    const NAME: &'static str = "FileScan";

    fn partitions(&self, _: &[Plan]) -> usize {
        self.partitions.len()
    }

    fn execute(self: Arc<Self>, task: Task<'_>) -> datafusion::common::Result<SendableRecordBatchStream> {
        let mut reader = Box::new(Reader::new(self, &task)?);
        Ok(stream_of(task.schema, move || reader.next_batch()))
    }
}

impl Origins for Scan {
    fn origin(&self, extent: usize) -> Cow<'_, str> {
        self.work.extents[extent].input.path.to_string_lossy()
    }

    fn stream(&self, extent: usize) -> i64 {
        self.work.extents[extent].stream
    }

    fn line(&self, spot: Spot) -> io::Result<u64> {
        Ok(self.earlier.lines(&self.work.extents[spot.extent], spot.start)? + spot.line)
    }

    fn has_edits(&self) -> bool {
        self.has_edits
    }

    fn may_repeat(&self, spot: Spot) -> bool {
        self.work.extents[spot.extent].edited_until.is_some_and(|end| spot.position < end)
    }

    fn failed(&self, extent: usize, error: io::Error) -> Error {
        self.work.extents[extent].input.failed()(error)
    }
}
