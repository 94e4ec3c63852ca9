//! Brings together the rows that share a text key, within the memory limit.
//!
//! Rows stay in the batches that they came in, and only an index is built over them. When they
//! outgrow their share of memory they are spilled by key into buckets, which are taken one by one.

mod blank;
mod index;

use std::fs::File;
use std::hash::BuildHasher;
use std::io::{BufReader, BufWriter};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringViewArray};
use arrow::compute::interleave;
use arrow::datatypes::SchemaRef;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use datafusion::common::{Result, resources_err};
use datafusion::execution::TaskContext;
use datafusion::execution::disk_manager::RefCountedTempFile;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryReservation};
use datafusion::physical_plan::spill::get_record_batch_memory_size;
use foldhash::quality::RandomState;
use futures::TryStreamExt;

use self::blank::Blanks;
pub use self::blank::{filter, is_blank};
use self::index::Index;
use crate::store::{Keys, Lookup};

const BUCKETS: usize = 32;
const MAX_SPILL_DEPTH: usize = 5;
const INDEX_BYTES_PER_ROW: usize = 32;
const SPILL_BATCH_ROWS: usize = 2048;

/// A batch's index, and a row's within it.
pub type RowId = (u32, u32);

pub struct Grouper {
    schema: SchemaRef,
    key: usize,
    context: Arc<TaskContext>,
    hasher: RandomState,
    depth: usize,
    batches: Vec<RecordBatch>,
    keys: Vec<StringViewArray>,
    /// The number of each batch's first row, and the count of all rows.
    starts: Vec<u32>,
    firsts: Index,
    blanks: Blanks,
    /// Each later row of a key, after that key's first.
    repeats: Vec<(RowId, RowId)>,
    reservation: MemoryReservation,
    buckets: Vec<(RefCountedTempFile, StreamWriter<BufWriter<File>>)>,
}

/// Rows that include every row of their keys. Rows with a null key belong to no group.
pub struct Part {
    pub batches: Vec<RecordBatch>,
    repeats: Vec<(RowId, RowId)>,
    _reservation: MemoryReservation,
}

/// Several groups, gathered into one batch.
pub struct Gathered {
    pub rows: RecordBatch,
    pub groups: Vec<std::ops::Range<usize>>,
}

impl Grouper {
    pub fn new(schema: SchemaRef, key: &str, context: Arc<TaskContext>) -> Result<Self> {
        let consumer = MemoryConsumer::new(format!("rows grouped by {key}")).with_can_spill(true);
        Ok(Self {
            key: schema.index_of(key)?,
            reservation: consumer.register(context.memory_pool()),
            schema,
            context,
            hasher: RandomState::default(),
            depth: 0,
            batches: Vec::new(),
            keys: Vec::new(),
            starts: vec![0],
            firsts: Index::default(),
            blanks: Blanks::default(),
            repeats: Vec::new(),
            buckets: Vec::new(),
        })
    }

    pub fn push(&mut self, batch: RecordBatch) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        let batch = self.blanks.share(&batch)?;
        let size = get_record_batch_memory_size(&batch) + batch.num_rows() * INDEX_BYTES_PER_ROW;
        // A third each, since two groupers and their consumers can be at work in one plan.
        let share = match self.context.memory_pool().memory_limit() {
            MemoryLimit::Finite(limit) => limit / 3,
            _ => usize::MAX,
        };
        let has_numbers = self.starts.last().is_some_and(|rows| *rows < 1 << 31);
        let fits =
            has_numbers && self.reservation.size() + size <= share && self.reservation.try_grow(size).is_ok();
        self.keys.push(batch.column(self.key).as_string_view().clone());
        self.batches.push(batch);
        if !fits {
            self.spill()?;
        } else if self.buckets.is_empty() {
            self.index_last_batch();
        }
        Ok(())
    }

    /// Adds the stored rows that have `keys`.
    pub async fn extend(&mut self, earlier: Option<&Lookup>, keys: Keys) -> Result<()> {
        let Some(earlier) = earlier else { return Ok(()) };
        let mut batches = earlier.find(keys, &self.context);
        while let Some(batch) = batches.try_next().await? {
            self.push(batch)?;
        }
        Ok(())
    }

    fn index_last_batch(&mut self) {
        let (batch, start) = (self.keys.len() - 1, self.starts[self.keys.len() - 1]);
        let (all_keys, keys, starts) = (&self.keys, &self.keys[batch], &self.starts);
        let locate = |number: u32| {
            let batch =
                if number >= start { batch } else { starts.partition_point(|start| *start <= number) - 1 };
            (batch as u32, number - starts[batch])
        };
        let hashes: Vec<u32> =
            keys.iter().map(|key| key.map_or(0, |key| self.hasher.hash_one(key) as u32)).collect();
        self.firsts.prepare(&hashes);
        for (row, hash) in hashes.into_iter().enumerate().filter(|(row, _)| keys.is_valid(*row)) {
            let same_key = |earlier| {
                let (batch, earlier) = locate(earlier);
                all_keys[batch as usize].value(earlier as usize) == keys.value(row)
            };
            if let Some(first) = self.firsts.first(hash, start + row as u32, same_key) {
                self.repeats.push((locate(first), (batch as u32, row as u32)));
            }
        }
        self.starts.push(start + keys.len() as u32);
    }

    fn spill(&mut self) -> Result<()> {
        if self.depth == MAX_SPILL_DEPTH {
            return resources_err!(
                "the rows of one {} do not fit in memory",
                self.schema.field(self.key).name()
            );
        }
        (self.firsts, self.repeats, self.starts) = (Index::default(), Vec::new(), vec![0]);
        while self.buckets.len() < BUCKETS {
            let file = self.context.runtime_env().disk_manager.create_tmp_file("grouping rows")?;
            let writer = StreamWriter::try_new_buffered(File::create(file.path())?, &self.schema)?;
            self.buckets.push((file, writer));
        }
        let mut members = vec![Vec::new(); BUCKETS];
        for (batch, keys) in std::mem::take(&mut self.keys).iter().enumerate() {
            for (row, key) in keys.iter().enumerate() {
                let bucket = key.map_or(row, |key| (self.hasher.hash_one(key) >> 32) as usize) % BUCKETS;
                members[bucket].push((batch, row));
            }
        }
        for (rows, (_, writer)) in members.iter().zip(&mut self.buckets) {
            for rows in rows.chunks(SPILL_BATCH_ROWS) {
                writer.write(&compact(&gather(&self.batches, rows)?)?)?;
            }
        }
        self.batches.clear();
        self.reservation.free();
        Ok(())
    }

    /// Each part is loaded only when asked for.
    pub fn finish(mut self) -> Result<Box<dyn Iterator<Item = Result<Part>> + Send>> {
        if self.buckets.is_empty() {
            self.repeats.sort_unstable();
            let part = Part { batches: self.batches, repeats: self.repeats, _reservation: self.reservation };
            return Ok(Box::new(std::iter::once(Ok(part))));
        }
        self.spill()?;
        let buckets = std::mem::take(&mut self.buckets).into_iter();
        Ok(Box::new(buckets.flat_map(move |(file, writer)| {
            self.reload(&file, writer).unwrap_or_else(|error| Box::new(std::iter::once(Err(error))))
        })))
    }

    fn reload(
        &self,
        file: &RefCountedTempFile,
        mut writer: StreamWriter<BufWriter<File>>,
    ) -> Result<Box<dyn Iterator<Item = Result<Part>> + Send>> {
        writer.finish()?;
        writer.flush()?;
        let mut bucket = Self::new(
            Arc::clone(&self.schema),
            self.schema.field(self.key).name(),
            Arc::clone(&self.context),
        )?;
        bucket.depth = self.depth + 1;
        for batch in StreamReader::try_new(BufReader::new(File::open(file.path())?), None)? {
            bucket.push(batch?)?;
        }
        bucket.finish()
    }
}

impl Part {
    /// For each batch, the rows whose key no other row has.
    pub fn lone_rows(&self) -> Vec<arrow::array::BooleanArray> {
        let all = |batch: &RecordBatch| {
            let mut mask = arrow::array::BooleanBufferBuilder::new(batch.num_rows());
            mask.append_n(batch.num_rows(), true);
            mask
        };
        let mut masks: Vec<_> = self.batches.iter().map(all).collect();
        for (batch, row) in self.repeats.iter().flat_map(|(first, later)| [first, later]) {
            masks[*batch as usize].set_bit(*row as usize, false);
        }
        masks.iter_mut().map(|mask| mask.finish().into()).collect()
    }

    /// Cuts the groups of two or more rows into spans of about `rows` rows, for [`Self::gather`].
    pub fn spans(&self, rows: usize) -> Vec<std::ops::Range<usize>> {
        let mut spans = Vec::new();
        let (mut start, mut end) = (0, 0);
        for group in self.repeats.chunk_by(|a, b| a.0 == b.0) {
            end += group.len();
            if end - start >= rows || end == self.repeats.len() {
                spans.push(std::mem::replace(&mut start, end)..end);
            }
        }
        spans
    }

    pub fn gather(&self, span: std::ops::Range<usize>) -> Result<Gathered> {
        let (mut rows, mut groups) = (Vec::new(), Vec::new());
        for group in self.repeats[span].chunk_by(|a, b| a.0 == b.0) {
            groups.push(rows.len()..rows.len() + group.len() + 1);
            let members = std::iter::once(&group[0].0).chain(group.iter().map(|(_, later)| later));
            rows.extend(members.map(|(batch, row)| (*batch as usize, *row as usize)));
        }
        Ok(Gathered { rows: gather(&self.batches, &rows)?, groups })
    }
}

/// `rows` must not be empty.
fn gather(batches: &[RecordBatch], rows: &[(usize, usize)]) -> Result<RecordBatch> {
    // Arrow's cost grows with the batches that it is given, so it gets only those in use.
    let mut places = vec![usize::MAX; batches.len()];
    let mut used: Vec<&RecordBatch> = Vec::new();
    let renumber = |(batch, row): &(usize, usize)| {
        if places[*batch] == usize::MAX {
            places[*batch] = used.len();
            used.push(&batches[*batch]);
        }
        (places[*batch], *row)
    };
    let rows: Vec<(usize, usize)> = rows.iter().map(renumber).collect();
    let schema = batches[0].schema();
    let columns = (0..schema.fields().len()).map(|index| {
        let arrays: Vec<&dyn Array> = used.iter().map(|batch| batch.column(index).as_ref()).collect();
        match arrays.iter().all(|array| array.null_count() == array.len()) {
            true => Ok(arrow::array::new_null_array(arrays[0].data_type(), rows.len())),
            false => interleave(&arrays, &rows),
        }
    });
    Ok(RecordBatch::try_new(Arc::clone(&schema), columns.collect::<Result<_, _>>()?)?)
}

/// Copies text out of buffers that other rows share, so that holding these rows holds only them.
pub fn compact(batch: &RecordBatch) -> Result<RecordBatch> {
    let own = |column: &ArrayRef| match column.as_string_view_opt() {
        Some(text) => Arc::new(text.gc()) as ArrayRef,
        None => Arc::clone(column),
    };
    Ok(RecordBatch::try_new(batch.schema(), batch.columns().iter().map(own).collect())?)
}
