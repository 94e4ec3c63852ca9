//! Cuts a delivery into inserts. The cuts depend on the rows alone, and not on their batches.

use std::sync::Arc;

use arrow::array::{Array, AsArray, OffsetSizeTrait, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::DataType;
use datafusion::common::runtime::SpawnedTask;
use datafusion::execution::SendableRecordBatchStream;
use futures::TryStreamExt;
use weir_engine::{Error, Result};

use super::table::Table;

// A repeat must be cut as the first attempt was, so these two and `weight` are a stored format.
const BLOCK_WEIGHT: usize = 16 << 20;
/// A block ends only at a multiple of this.
const STEP_ROWS: usize = 256;

struct Cutter {
    /// `None` once it has ended.
    batches: Option<SendableRecordBatchStream>,
    table: Arc<Table>,
    rest: Option<RecordBatch>,
}

/// The next block is made in a task of its own, while this one is inserted.
pub struct Blocks(SpawnedTask<(Result<Option<RecordBatch>>, Cutter)>);

impl Blocks {
    pub fn new(batches: SendableRecordBatchStream, table: Arc<Table>) -> Self {
        Self::after(Cutter { batches: Some(batches), table, rest: None })
    }

    fn after(mut cutter: Cutter) -> Self {
        Self(SpawnedTask::spawn(async move { (cutter.next().await, cutter) }))
    }

    pub async fn next(self) -> Result<Option<(RecordBatch, Self)>> {
        let (block, cutter) = self.0.await.map_err(|error| Error::Internal(error.to_string()))?;
        Ok(block?.map(|block| (block, Self::after(cutter))))
    }
}

impl Cutter {
    async fn next(&mut self) -> Result<Option<RecordBatch>> {
        let (mut parts, mut rows, mut total) = (Vec::new(), 0, 0);
        let is_full = |rows: usize, total: usize| total >= BLOCK_WEIGHT && rows.is_multiple_of(STEP_ROWS);
        while !is_full(rows, total)
            && let Some(batch) = self.batch().await?
        {
            let mut taken = 0;
            while taken < batch.num_rows() && !is_full(rows, total) {
                let step = (STEP_ROWS - rows % STEP_ROWS).min(batch.num_rows() - taken);
                total +=
                    batch.columns().iter().map(|column| weight(column, taken, taken + step)).sum::<usize>();
                (taken, rows) = (taken + step, rows + step);
            }
            self.rest = (taken < batch.num_rows()).then(|| batch.slice(taken, batch.num_rows() - taken));
            parts.push(batch.slice(0, taken));
        }
        let Some(first) = parts.first().filter(|_| rows > 0) else { return Ok(None) };
        let block = concat_batches(first.schema_ref(), &parts)?;
        drop(parts);
        self.table.fit(&block).map(Some)
    }

    async fn batch(&mut self) -> Result<Option<RecordBatch>> {
        let (None, Some(batches)) = (&self.rest, &mut self.batches) else { return Ok(self.rest.take()) };
        let batch = batches.try_next().await?;
        if batch.is_none() {
            self.batches = None;
        }
        Ok(batch)
    }
}

/// Roughly the bytes of the rows from `start` to `end`. Unlike Arrow's sizes, it is a sum over rows.
fn weight(array: &dyn Array, start: usize, end: usize) -> usize {
    fn span<O: OffsetSizeTrait>(offsets: &[O], start: usize, end: usize) -> (usize, usize) {
        (offsets[start].as_usize(), offsets[end].as_usize())
    }
    let length = |(from, to): (usize, usize)| to - from;
    let within = |values: &dyn Array, (from, to)| weight(values, from, to);
    let lengths = |views: &[u128]| views[start..end].iter().map(|view| *view as u32 as usize).sum();
    let contents = match array.data_type() {
        DataType::Utf8 => length(span(array.as_string::<i32>().offsets(), start, end)),
        DataType::LargeUtf8 => length(span(array.as_string::<i64>().offsets(), start, end)),
        DataType::Binary => length(span(array.as_binary::<i32>().offsets(), start, end)),
        DataType::Utf8View => lengths(array.as_string_view().views()),
        DataType::BinaryView => lengths(array.as_binary_view().views()),
        DataType::List(_) => {
            let lists = array.as_list::<i32>();
            within(lists.values(), span(lists.offsets(), start, end))
        }
        DataType::FixedSizeList(_, size) => {
            let size = size.unsigned_abs() as usize;
            within(array.as_fixed_size_list().values(), (start * size, end * size))
        }
        DataType::Map(..) => within(array.as_map().entries(), span(array.as_map().offsets(), start, end)),
        DataType::Struct(_) => {
            array.as_struct().columns().iter().map(|field| weight(field, start, end)).sum()
        }
        _ => 0,
    };
    contents + (end - start) * array.data_type().primitive_width().unwrap_or(4)
}
