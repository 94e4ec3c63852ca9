//! Most of a report's columns are all null or all zero. These helpers neither copy nor hold them.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, RecordBatchOptions};
use arrow::compute::FilterBuilder;
use arrow::datatypes::{DataType, Int64Type};
use datafusion::common::Result;

/// Whether every value is null, or every value is the integer 0.
pub fn is_blank(column: &dyn Array) -> bool {
    let is_zero =
        |values: &[i64]| values.chunks(256).all(|run| run.iter().fold(0, |bits, value| bits | value) == 0);
    match column.null_count() {
        0 => column.as_primitive_opt::<Int64Type>().is_some_and(|counts| is_zero(counts.values())),
        nulls => nulls == column.len(),
    }
}

fn rebuild(
    batch: &RecordBatch,
    rows: usize,
    column: impl FnMut(&ArrayRef) -> Result<ArrayRef>,
) -> Result<RecordBatch> {
    let columns = batch.columns().iter().map(column).collect::<Result<_>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(batch.schema(), columns, &options)?)
}

pub fn filter(batch: &RecordBatch, keep: &BooleanArray) -> Result<RecordBatch> {
    let keep = FilterBuilder::new(keep).optimize().build();
    rebuild(batch, keep.count(), |column| match keep.count() == column.len() || is_blank(column) {
        true => Ok(column.slice(0, keep.count())),
        false => Ok(keep.filter(column)?),
    })
}

/// One array of each type for all blank columns to share, by whether it is null.
#[derive(Default)]
pub struct Blanks(HashMap<(DataType, bool), ArrayRef>);

impl Blanks {
    pub fn share(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        rebuild(batch, batch.num_rows(), |column| {
            if !is_blank(column) {
                return Ok(Arc::clone(column));
            }
            let kind = (column.data_type().clone(), column.null_count() > 0);
            let shared = self.0.entry(kind).or_insert_with(|| Arc::clone(column));
            if shared.len() < column.len() {
                *shared = Arc::clone(column);
            }
            Ok(shared.slice(0, column.len()))
        })
    }
}
