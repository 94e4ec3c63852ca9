//! Compaction and retention. A job rewrites files beside a running pipeline, and counts only once
//! a manifest lists its result.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::{cast, filter_record_batch};
use arrow::datatypes::{DataType, Int64Type, SchemaRef, TimeUnit};

use super::file::StoredFile;
use super::standing::Numbers;
use super::{DataFile, Folder, History, REJECT_COLUMNS, Staging, decode_schema, encode_schema};
use crate::events::schema_of;
use crate::{Edge, Result};

const FEWEST_FILES: usize = 8;
const MOST_FILES: usize = 256;
/// A merged file weighs at least this many times its heaviest input, which bounds rewriting.
const GROWTH: u64 = 4;
const LEAST_WEIGHT: u64 = 64 << 10;
/// An index is sorted in memory, at eight bytes a row.
const MOST_ROWS: u64 = 1 << 23;
const MOST_BYTES: u64 = 2 << 30;
/// Row groups of this size are worth keeping as they are.
const COPIED_GROUP_ROWS: u64 = 16 * 1024;
const COPIED_GROUP_BYTES: u64 = 4 << 20;
/// How long an expired row may wait for more of its file to expire.
const PATIENCE_MICROS: i64 = 3_600_000_000;

/// Rows with an earlier time in `column` may go. Those without one stay.
#[derive(Debug, Clone)]
pub(crate) struct Expiry {
    pub column: String,
    pub before_micros: i64,
}

/// An expiry in its column's own unit.
#[derive(Debug, Clone)]
struct Cutoff {
    column: String,
    before: i64,
    patience: i64,
}

#[derive(Debug)]
pub(crate) struct Job {
    inputs: Vec<DataFile>,
    /// `None` if no row of the inputs stays.
    rewrite: Option<Rewrite>,
}

#[derive(Debug)]
struct Rewrite {
    schema: String,
    columns: Vec<usize>,
    edge: Edge,
    cutoff: Option<Cutoff>,
}

#[derive(Debug)]
pub(crate) struct Done {
    inputs: Vec<String>,
    output: Option<DataFile>,
}

impl Cutoff {
    fn new(expiry: &Expiry, history: &History) -> Option<Self> {
        let schema = decode_schema(&history.schema).ok()?;
        let DataType::Timestamp(unit, _) = schema.field_with_name(&expiry.column).ok()?.data_type() else {
            return None;
        };
        let convert = |micros: i64| match unit {
            TimeUnit::Second => micros.div_euclid(1_000_000),
            TimeUnit::Millisecond => micros.div_euclid(1_000),
            TimeUnit::Microsecond => micros,
            TimeUnit::Nanosecond => micros.saturating_mul(1_000),
        };
        let (before, patience) = (convert(expiry.before_micros), convert(PATIENCE_MICROS));
        Some(Self { column: expiry.column.clone(), before, patience })
    }

    fn range(&self, file: &DataFile) -> Option<(i64, i64)> {
        file.times.get(&self.column).copied()
    }

    /// What may go from `files`. A reversal must outlast its row, or the row would stand again.
    fn behind<'a>(&self, earlier: impl IntoIterator<Item = &'a DataFile>, files: &[DataFile]) -> Self {
        let mut cutoff = self.clone();
        if files.iter().any(|file| file.reversals > 0) {
            let ranges = earlier.into_iter().filter_map(|file| self.range(file));
            cutoff.before = ranges.fold(self.before, |before, (least, _)| before.min(least));
        }
        cutoff
    }

    fn touches(&self, file: &DataFile) -> bool {
        self.range(file).is_some_and(|(least, _)| least < self.before)
    }

    fn empties(&self, file: &DataFile) -> bool {
        self.range(file).is_some_and(|(_, most)| most < self.before) && !file.untimed.contains(&self.column)
    }

    fn is_worth_rewriting(&self, file: &DataFile) -> bool {
        let is_due = |(least, most): (i64, i64)| {
            self.before.saturating_sub(least) > (most.saturating_sub(least) / 2).min(self.patience)
        };
        self.range(file).is_some_and(is_due)
    }
}

/// The next job for a table, if one is due. Files newer than `settled_epoch` are left alone.
pub(crate) fn plan(history: &History, settled_epoch: u64, expiry: Option<&Expiry>) -> Option<Job> {
    let edge = Edge::from(history.edge);
    let settled = history.files.iter().take_while(|file| file.epoch <= settled_epoch).count();
    let files = &history.files[..if edge == Edge::Replace { 0 } else { settled }];
    let cutoff = expiry.and_then(|expiry| Cutoff::new(expiry, history));
    let cutoff_for = |run: std::ops::Range<usize>| {
        cutoff.as_ref().map(|cutoff| cutoff.behind(&files[..run.start], &files[run]))
    };
    if let Some(cutoff) = &cutoff {
        let (mut inputs, mut kept) = (Vec::new(), Vec::new());
        for file in files {
            let alone = std::slice::from_ref(file);
            match cutoff.empties(file) && cutoff.behind(kept.iter().copied(), alone).empties(file) {
                true => inputs.push(file.clone()),
                false => kept.push(file),
            }
        }
        if !inputs.is_empty() {
            return Some(Job { inputs, rewrite: None });
        }
    }
    let is_due =
        |cutoff: Option<&Cutoff>, at: usize| cutoff.is_some_and(|c| c.is_worth_rewriting(&files[at]));
    let expiring = || {
        let due = |at: &usize| is_due(cutoff.as_ref(), *at) && is_due(cutoff_for(*at..at + 1).as_ref(), *at);
        (0..files.len()).find(due).map(|at| at..at + 1)
    };
    let run = first_merge(files).or_else(expiring)?;
    let (schema, columns) = (history.schema.clone(), history.columns.clone());
    let rewrite = Rewrite { schema, columns, edge, cutoff: cutoff_for(run.clone()) };
    Some(Job { inputs: files[run].to_vec(), rewrite: Some(rewrite) })
}

/// The same for a pipeline's rejects. The job's result goes to [`Done::apply_to`].
pub(crate) fn plan_rejects(files: &[DataFile]) -> Option<Job> {
    let inputs = files[first_merge(files)?].to_vec();
    let (schema, columns) = (encode_schema(&schema_of(REJECT_COLUMNS)), (0..REJECT_COLUMNS.len()).collect());
    Some(Job { inputs, rewrite: Some(Rewrite { schema, columns, edge: Edge::Append, cutoff: None }) })
}

fn first_merge(files: &[DataFile]) -> Option<std::ops::Range<usize>> {
    (0..files.len()).find_map(|start| Some(start..start + mergeable(&files[start..])?))
}

/// The most files from the start that are worth merging. Only neighbours merge, to keep the order.
fn mergeable(files: &[DataFile]) -> Option<usize> {
    let (mut rows, mut weight, mut heaviest, mut longest) = (0, 0, 0, None);
    for (file, count) in files.iter().zip(1..=MOST_FILES) {
        rows += file.rows;
        weight += file.bytes.max(LEAST_WEIGHT);
        heaviest = file.bytes.max(heaviest);
        if rows > MOST_ROWS || weight > MOST_BYTES {
            break;
        }
        if count >= FEWEST_FILES && heaviest * GROWTH <= weight {
            longest = Some(count);
        }
    }
    longest
}

impl Job {
    /// Blocks. Unless `keep_reversed`, a row and its retraction cancel; a ledger's never do.
    pub(crate) fn run(
        self,
        folder: Folder,
        table: String,
        indexed: &'static [&'static str],
        keep_reversed: bool,
    ) -> Result<Done> {
        let files: Vec<_> = self.inputs.iter().map(|listing| StoredFile::new(&folder, listing)).collect();
        let epoch = self.inputs.iter().map(|file| file.epoch).max().unwrap_or_default();
        let staging = Staging::new(&folder, epoch);
        let output = match self.rewrite {
            Some(rewrite) => rewrite.run(&files, &staging, &table, indexed, keep_reversed)?,
            None => None,
        };
        Ok(Done { inputs: self.inputs.into_iter().map(|file| file.name).collect(), output })
    }
}

impl Rewrite {
    fn run(
        &self,
        files: &[StoredFile],
        staging: &Staging,
        table: &str,
        indexed: &'static [&'static str],
        keep_reversed: bool,
    ) -> Result<Option<DataFile>> {
        let schema = Arc::new(decode_schema(&self.schema)?.project(&self.columns)?);
        let cancelled = match self.edge.numbering().filter(|_| self.edge == Edge::Update && !keep_reversed) {
            Some(numbering) => pairs(files, &schema, numbering)?,
            None => Numbers::default(),
        };
        let Some(largest) = files.iter().max_by_key(|file| file.listing.rows) else { return Ok(None) };
        let sample = largest.read(&schema, None)?.next().transpose()?;
        let sample = sample.unwrap_or_else(|| RecordBatch::new_empty(Arc::clone(&schema)));
        let mut writer = staging.create_for(table, &sample, indexed)?;
        for file in files {
            let cutoff = self.cutoff.as_ref().filter(|cutoff| cutoff.touches(&file.listing));
            if cutoff.is_none() && cancelled.is_empty() && is_worth_copying(file, &schema)? {
                writer.copy(file)?;
                continue;
            }
            for batch in file.read(&schema, None)? {
                let mut batch = batch?;
                if let Some(Cutoff { column, before, .. }) = cutoff {
                    batch = retain(&batch, column, |time| time >= *before)?;
                }
                if let Some((number, _)) = self.edge.numbering().filter(|_| !cancelled.is_empty()) {
                    batch = retain(&batch, number, |number| !cancelled.contains(number))?;
                }
                writer.write(&batch, self.edge.numbering().map(|(_, sign)| sign))?;
            }
        }
        if writer.rows() == 0 { writer.discard().map(|()| None) } else { writer.finish().map(Some) }
    }
}

fn is_worth_copying(file: &StoredFile, schema: &SchemaRef) -> Result<bool> {
    let footer = file.open()?.footer;
    let groups = footer.metadata.metadata().num_row_groups() as u64;
    let DataFile { rows, bytes, .. } = file.listing;
    let is_large = rows >= groups * COPIED_GROUP_ROWS || bytes >= groups * COPIED_GROUP_BYTES;
    Ok(is_large && footer.metadata.schema().fields() == schema.fields())
}

/// The rows whose `column` is null or passes `keep`.
fn retain(batch: &RecordBatch, column: &str, keep: impl Fn(i64) -> bool) -> Result<RecordBatch> {
    let values = cast(batch.column(batch.schema_ref().index_of(column)?), &DataType::Int64)?;
    let kept = values.as_primitive::<Int64Type>().iter().map(|value| Some(value.is_none_or(&keep)));
    Ok(filter_record_batch(batch, &kept.collect::<BooleanArray>())?)
}

/// The numbers whose row and retraction are both in `files`.
fn pairs(files: &[StoredFile], schema: &SchemaRef, (number, sign): (&str, &str)) -> Result<Numbers> {
    let numbering = Arc::new(schema.project(&[schema.index_of(number)?, schema.index_of(sign)?])?);
    let (mut rows, mut paired) = (Numbers::default(), Numbers::default());
    for file in files {
        for batch in file.read(&numbering, None)? {
            let batch = batch?;
            let column = |index| batch.column(index).as_primitive::<Int64Type>().values();
            for (number, sign) in column(0).iter().zip(column(1)) {
                if *sign >= 0 {
                    rows.insert(*number);
                } else if rows.contains(*number) {
                    paired.insert(*number);
                }
            }
        }
    }
    Ok(paired)
}

impl Done {
    /// Lists the result in place of its inputs, unless some of those are no longer listed.
    pub(crate) fn apply(self, history: &mut History) -> bool {
        self.apply_to(&mut history.files)
    }

    pub(crate) fn apply_to(self, files: &mut Vec<DataFile>) -> bool {
        let inputs: foldhash::HashSet<&String> = self.inputs.iter().collect();
        let is_input = |file: &DataFile| inputs.contains(&file.name);
        if files.iter().filter(|file| is_input(file)).count() < inputs.len() {
            return false;
        }
        let first = files.iter().position(is_input).unwrap_or_default();
        files.retain(|file| !is_input(file));
        files.splice(first..first, self.output);
        true
    }
}
