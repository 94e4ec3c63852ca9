//! Reads the stored rows that have given keys.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Int64Type, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::common::project_schema;
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use serde::{Deserialize, Serialize};

use super::file::StoredFile;
use super::index::key_schema;
use super::keys::{Keys, Search, hashes};
use super::manifest::schema_as_text;
use super::standing::{Numbers, StandingTable};
use super::table::ParquetTable;
use crate::Result;
use crate::groups::compact;
use crate::operator::{Operator, Plan, Task};

/// A table's standing rows, to be looked up by one text column once the keys are known.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Lookup {
    files: Vec<StoredFile>,
    column: String,
    #[serde(with = "schema_as_text")]
    schema: SchemaRef,
    /// The columns of a row's number and sign, or none.
    #[serde(with = "schema_as_text")]
    numbering: SchemaRef,
}

impl Lookup {
    /// `None` unless `table` is made of stored files.
    pub(crate) fn new(
        table: &dyn TableProvider,
        projection: Option<&Vec<usize>>,
        column: &str,
    ) -> Result<Option<Self>> {
        let any: &dyn std::any::Any = table;
        let (stored, numbering) = match (any.downcast_ref::<StandingTable>(), any.downcast_ref()) {
            (Some(standing), _) => (&standing.ledger, standing.numbering_columns()?),
            (None, Some(stored @ ParquetTable { .. })) => (stored, Vec::new()),
            (None, None) => return Ok(None),
        };
        Ok(Some(Self {
            files: stored.files.clone(),
            column: column.to_owned(),
            schema: project_schema(&table.schema(), projection)?,
            numbering: Arc::new(stored.schema.project(&numbering)?),
        }))
    }

    pub fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    /// At least the rows that have these keys, and of each key all rows or none, in no set order.
    pub fn find(&self, keys: Keys, context: &TaskContext) -> SendableRecordBatchStream {
        let mut stream = RecordBatchReceiverStream::builder(self.schema(), 2);
        if !keys.is_empty() {
            let filter_room = match context.memory_pool().memory_limit() {
                MemoryLimit::Finite(limit) => limit / 4,
                _ => usize::MAX,
            };
            let (lookup, sender) = (self.clone(), stream.tx());
            let emit = move |batch| sender.blocking_send(Ok(batch)).is_ok();
            stream.spawn_blocking(move || Ok(lookup.search(&keys.into_search(), filter_room, emit)?));
        }
        stream.build()
    }

    /// Goes from the newest file to the oldest, so it meets each reversal before the row that it
    /// takes back. Ends when `emit` says that nobody listens.
    fn search(&self, search: &Search, filter_room: usize, emit: impl Fn(RecordBatch) -> bool) -> Result<()> {
        let mut reversed = Numbers::default();
        for file in self.files.iter().rev() {
            let mut rows = self.matching(file, search, filter_room)?;
            let may_be_reversed = file.listing.reversals > 0 || !reversed.is_empty();
            if !rows.is_empty() && !self.numbering.fields().is_empty() && may_be_reversed {
                rows = self.standing(file, &rows, &mut reversed)?;
            }
            if rows.is_empty() {
                continue;
            }
            let some = Some(&rows[..]).filter(|rows| (rows.len() as u64) < file.listing.rows);
            for batch in file.read(&self.schema, some)? {
                // A few rows would otherwise hold on to all of their pages.
                let is_sparse = some.is_some() && !self.schema.fields().is_empty();
                if !emit(if is_sparse { compact(&batch?)? } else { batch? }) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    fn matching(&self, file: &StoredFile, search: &Search, filter_room: usize) -> Result<Vec<u32>> {
        match search {
            Search::Index(hashes) => file.find(&self.column, hashes, filter_room),
            Search::Everything => Ok((0..file.listing.rows as u32).collect()),
            Search::Scan(filter) => {
                let (mut rows, mut start) = (Vec::new(), 0);
                for batch in file.read(&key_schema(&self.column), None)? {
                    let batch = batch?;
                    let found = hashes(batch.column(0)).filter(|(_, hash)| filter.may_hold(*hash));
                    rows.extend(found.map(|(row, _)| (start + row) as u32));
                    start += batch.num_rows();
                }
                Ok(rows)
            }
        }
    }

    fn standing(&self, file: &StoredFile, rows: &[u32], reversed: &mut Numbers) -> Result<Vec<u32>> {
        let mut numbers: Vec<i64> = Vec::with_capacity(rows.len());
        for batch in file.read(&self.numbering, Some(rows))? {
            let batch = batch?;
            let column = |index| batch.column(index).as_primitive::<Int64Type>().values();
            numbers.extend(column(0));
            let reversals = column(0).iter().zip(column(1)).filter(|(_, sign)| **sign < 0);
            reversals.for_each(|(number, _)| reversed.insert(*number));
        }
        let standing = rows.iter().zip(numbers).filter(|(_, number)| !reversed.contains(*number));
        Ok(standing.map(|(row, _)| *row).collect())
    }
}

/// A lookup whose keys were known when it was planned.
#[derive(Serialize, Deserialize)]
pub struct Find {
    pub(crate) lookup: Lookup,
    pub(crate) keys: Keys,
}

impl Operator for Find {
    const NAME: &'static str = "FindExec";

    fn partitions(&self, _: &[Plan]) -> usize {
        1
    }

    fn execute(self: Arc<Self>, task: Task<'_>) -> datafusion::common::Result<SendableRecordBatchStream> {
        Ok(self.lookup.find(self.keys.clone(), &task.context))
    }
}
