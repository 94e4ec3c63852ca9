//! Compares freshly priced calls with their standing entries, and gives what the ledger must append.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array, make_comparator};
use arrow::compute::kernels::numeric::neg;
use arrow::compute::{SortOptions, and, filter_record_batch, is_not_null, is_null, take_record_batch};
use arrow::datatypes::Int64Type;
use datafusion::common::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use weir_engine::groups::{Gathered, Grouper, filter};
use weir_engine::ledger::{CALLS, ENTRY};
use weir_engine::operator::{Operator, Plan, Task, assemble};
use weir_engine::store::{Keys, Lookup};

use super::columns::{KEY, get};

/// A change in these alone is no reason to reverse an entry.
const INCIDENTAL: &[&str] = &[ENTRY, "price_source", "source", "origin", "line", "dialect"];

/// Its input is fresh entries, which have no number yet.
#[derive(Serialize, Deserialize)]
pub struct Revise {
    /// The standing entries. They are found by the fresh ones' keys, so any call that was merged is revised.
    pub standing: Lookup,
    /// Whether the fresh entries are all there should be, so that any other is reversed.
    pub every_call: bool,
}

impl Operator for Revise {
    const NAME: &'static str = "ReviseExec";

    fn partitions(&self, _: &[Plan]) -> usize {
        1
    }

    fn gathers_inputs(&self) -> bool {
        true
    }

    fn execute(self: Arc<Self>, task: Task<'_>) -> Result<SendableRecordBatchStream> {
        let mut fresh = task.inputs[0].execute(0, Arc::clone(&task.context))?;
        let mut calls = Grouper::new(fresh.schema(), KEY, Arc::clone(&task.context))?;
        let mut touched = if self.every_call { Keys::everything() } else { Keys::default() };
        Ok(task.spawn(|out| async move {
            while let Some(batch) = fresh.try_next().await? {
                touched.add(get(&batch, KEY)?);
                calls.push(batch)?;
            }
            calls.extend(Some(&self.standing), touched).await?;
            for part in calls.finish()? {
                let part = part?;
                for (batch, lone) in part.batches.iter().zip(part.lone_rows()) {
                    out.emit(filter(batch, &and(&lone, &is_fresh_entry(batch)?)?)?).await;
                    if self.every_call {
                        let gone = and(&lone, &is_not_null(get(batch, ENTRY)?)?)?;
                        out.emit(reverse(&filter_record_batch(batch, &gone)?)?).await;
                    }
                }
                for span in part.spans(8192) {
                    let (old, new) = changed(&part.gather(span)?)?;
                    out.emit(reverse(&old)?).await;
                    out.emit(new).await;
                }
            }
            Ok(())
        }))
    }
}

/// Fresh, and not a tombstone.
fn is_fresh_entry(rows: &RecordBatch) -> Result<BooleanArray> {
    let stands = BooleanArray::from_unary(get(rows, CALLS)?.as_primitive::<Int64Type>(), |calls| calls > 0);
    Ok(and(&is_null(get(rows, ENTRY)?)?, &stands)?)
}

/// The standing entries that no longer hold, and the entries that replace them.
fn changed(pairs: &Gathered) -> Result<(RecordBatch, RecordBatch)> {
    let rows = &pairs.rows;
    let columns = rows.schema_ref().fields().iter().zip(rows.columns());
    let compared = columns.filter(|(field, column)| {
        !INCIDENTAL.contains(&field.name().as_str()) && column.null_count() < column.len()
    });
    let comparators = compared.map(|(_, column)| make_comparator(column, column, SortOptions::default()));
    let comparators = comparators.collect::<Result<Vec<_>, _>>()?;
    let (numbers, is_entry) = (get(rows, ENTRY)?, is_fresh_entry(rows)?);
    let (mut old, mut new) = (Vec::new(), Vec::new());
    for pair in &pairs.groups {
        let fresh = pair.clone().find(|row| is_entry.value(*row));
        let standing = pair.clone().filter(|row| numbers.is_valid(*row));
        let same = |row: &usize| {
            fresh.is_some_and(|fresh| comparators.iter().all(|compare| compare(fresh, *row).is_eq()))
        };
        let unchanged = standing.clone().find(same);
        old.extend(standing.filter(|row| Some(*row) != unchanged).map(|row| row as u32));
        new.extend(fresh.filter(|_| unchanged.is_none()).map(|row| row as u32));
    }
    Ok((take_record_batch(rows, &UInt32Array::from(old))?, take_record_batch(rows, &UInt32Array::from(new))?))
}

/// The same number, time and dimensions, with every quantity negated.
fn reverse(entries: &RecordBatch) -> Result<RecordBatch> {
    assemble(entries.schema_ref(), entries.num_rows(), |name| -> Result<ArrayRef> {
        let column = get(entries, name)?;
        let is_quantity = column.data_type().is_numeric() && !INCIDENTAL.contains(&name);
        Ok(if is_quantity { neg(column)? } else { Arc::clone(column) })
    })
}
