//! The `rejects` table.

use std::sync::{Arc, Mutex};

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringViewArray, TimestampMicrosecondArray};
use chrono::Utc;
use datafusion::catalog::TableProvider;

use super::table::ParquetTable;
use super::{DataFile, FileWriter, Folder, Staging};
use crate::events::Type::{Integer, Text, Time};
use crate::events::{Column, column, schema_of};
use crate::{Items, Reject, Result, lock};

pub(crate) const REJECTS: &str = "rejects";

#[rustfmt::skip]
pub const COLUMNS: &[Column] = &[
    column("pipeline", Text, "The pipeline that read the record."),
    column("source", Text, "Its source."),
    column("origin", Text, "The file that held the record."),
    column("line", Integer, "The line on which the record starts, from 1."),
    column("cause", Text, "Why it could not be used. Never quotes the record."),
    column("stream", Integer, "Identifies the file's content."),
    column("position", Integer, "The record's offset in its stream."),
    column("rejected_at", Time, "When it was read."),
    column("items", Text, "If only some of its spans or results are missing, their numbers, as in `2,5`."),
];

pub(super) fn table<'a>(
    logs: impl IntoIterator<Item = (&'a Folder, &'a [DataFile])>,
) -> Arc<dyn TableProvider> {
    Arc::new(ParquetTable::new(schema_of(COLUMNS), logs))
}

/// Writes one epoch's rejects as they come, so that any number of them fits in memory.
pub(crate) struct RejectLog {
    pipeline: String,
    staging: Arc<Staging>,
    writer: Mutex<Option<FileWriter>>,
}

impl RejectLog {
    pub fn new(pipeline: &str, staging: Arc<Staging>) -> Self {
        Self { pipeline: pipeline.to_owned(), staging, writer: Mutex::default() }
    }

    pub fn open(folder: &Folder, files: &[DataFile]) -> Arc<dyn TableProvider> {
        table([(folder, files)])
    }

    pub fn add(&self, rejects: &[Reject]) -> Result<()> {
        let text = |get: fn(&Reject) -> &str| -> ArrayRef {
            Arc::new(StringViewArray::from_iter_values(rejects.iter().map(get)))
        };
        let number = |get: fn(&Reject) -> i64| -> ArrayRef {
            Arc::new(Int64Array::from_iter_values(rejects.iter().map(get)))
        };
        let listed = |items: &Items| items.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        let now = TimestampMicrosecondArray::from_value(Utc::now().timestamp_micros(), rejects.len());
        let columns: Vec<ArrayRef> = vec![
            Arc::new(StringViewArray::from_iter_values(rejects.iter().map(|_| &self.pipeline))),
            text(|reject| &reject.source),
            text(|reject| &reject.origin),
            number(|reject| reject.line as i64),
            text(|reject| &reject.cause),
            number(|reject| reject.stream),
            number(|reject| reject.position as i64),
            Arc::new(now.with_timezone("UTC")),
            Arc::new(
                rejects.iter().map(|reject| reject.items.as_ref().map(listed)).collect::<StringViewArray>(),
            ),
        ];
        self.write(&RecordBatch::try_new(schema_of(COLUMNS), columns)?)
    }

    pub fn write(&self, batch: &RecordBatch) -> Result<()> {
        let mut slot = lock(&self.writer);
        let writer = match slot.take() {
            Some(writer) => writer,
            None => self.staging.create(REJECTS, batch.schema())?,
        };
        slot.insert(writer).write(batch, None)
    }

    pub fn finish(&self) -> Result<Option<DataFile>> {
        lock(&self.writer).take().map(FileWriter::finish).transpose()
    }
}
