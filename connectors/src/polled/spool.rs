//! One epoch's rows, between their arrival and their scan: the first in memory, and the rest on disk.

use std::io::{BufReader, BufWriter};
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use datafusion::catalog::TableProvider;
use futures::{StreamExt, TryStreamExt, stream};
use tempfile::{NamedTempFile, TempPath};
use weir_engine::{Error, Result};

use super::Batches;
use crate::blocking;

const HELD_BYTES: u64 = 32 << 20;

pub(super) fn size(batch: &RecordBatch) -> u64 {
    let columns = batch.columns().iter();
    let sizes = columns.map(|column| match column.as_ref() {
        // The slice's size leaves out the text that views point to.
        views if views.data_type() == &arrow::datatypes::DataType::Utf8View => views.get_buffer_memory_size(),
        other => other.to_data().get_slice_memory_size().unwrap_or_else(|_| other.get_buffer_memory_size()),
    });
    sizes.sum::<usize>() as u64
}

pub(super) struct Spool {
    schema: SchemaRef,
    folder: PathBuf,
    held: Vec<RecordBatch>,
    written: Option<(StreamWriter<BufWriter<std::fs::File>>, TempPath)>,
    pub bytes: u64,
}

impl Spool {
    pub fn new(schema: SchemaRef, folder: PathBuf) -> Self {
        Self { schema, folder, held: Vec::new(), written: None, bytes: 0 }
    }

    pub async fn add(mut self, batch: RecordBatch) -> Result<Self> {
        self.bytes += size(&batch);
        if self.bytes <= HELD_BYTES {
            self.held.push(batch);
            return Ok(self);
        }
        blocking(move || {
            let (mut writer, path) = match self.written.take() {
                Some(open) => open,
                None => {
                    let file = NamedTempFile::new_in(&self.folder).map_err(Error::at(&self.folder))?;
                    let (file, path) = file.into_parts();
                    (StreamWriter::try_new_buffered(file, &self.schema)?, path)
                }
            };
            writer.write(&batch)?;
            Ok(Self { written: Some((writer, path)), ..self })
        })
        .await
    }

    pub fn into_table(self, source: &str) -> Result<Arc<dyn TableProvider>> {
        let path =
            self.written.map(|(mut writer, path)| writer.finish().map(|()| Arc::new(path))).transpose()?;
        Ok(super::table::counted(source, self.schema, move |_| {
            let held = stream::iter(self.held.clone()).map(Ok);
            held.chain(stream::iter(path.clone()).flat_map(read_back)).boxed()
        }))
    }
}

fn read_back(path: Arc<TempPath>) -> Batches {
    let open = blocking(move || {
        let file = std::fs::File::open(&*path).map_err(Error::at(&*path))?;
        Ok(StreamReader::try_new(BufReader::new(file), None)?)
    });
    let batches = |reader| {
        stream::try_unfold(reader, |mut reader: StreamReader<_>| {
            blocking(move || Ok(reader.next().transpose()?.map(|batch| (batch, reader))))
        })
    };
    stream::once(open).map_ok(batches).try_flatten().boxed()
}
