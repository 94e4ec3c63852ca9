//! Stages rows as Parquet files. Nothing reads a file until a manifest lists it.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::{cast, max, max_string_view, min, min_string_view};
use arrow::datatypes::{DataType, Int64Type, SchemaRef};
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use super::{DataFile, Folder};
use crate::{Error, Result};

const ROW_GROUP_ROWS: usize = 128 * 1024;
const ROW_GROUP_BYTES: usize = 16 << 20;

/// Names the files of one attempt at one epoch.
#[derive(Debug)]
pub(crate) struct Staging {
    folder: PathBuf,
    epoch: u64,
    attempt: u64,
    files: AtomicUsize,
}

impl Staging {
    pub fn new(folder: &Folder, epoch: u64) -> Self {
        Self { folder: folder.files(), epoch, attempt: fastrand::u64(..), files: AtomicUsize::new(0) }
    }

    pub fn create(&self, table: &str, schema: SchemaRef) -> Result<FileWriter> {
        let number = self.files.fetch_add(1, Ordering::Relaxed);
        let name = format!("{table}-{}-{:016x}-{number}.parquet", self.epoch, self.attempt);
        let path = self.folder.join(&name);
        let file =
            File::options().write(true).create_new(true).mode(0o600).open(&path).map_err(Error::at(&path))?;
        let properties = properties(&schema);
        let writer = ArrowWriter::try_new(file, schema, Some(properties))?;
        Ok(FileWriter { path, writer, listing: DataFile { name, epoch: self.epoch, ..DataFile::default() } })
    }
}

fn properties(schema: &SchemaRef) -> WriterProperties {
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::LZ4_RAW)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_max_row_group_row_count(Some(ROW_GROUP_ROWS))
        // Ids and prompts outgrow this at once, and are then written without a lookup per value.
        .set_dictionary_page_size_limit(128 << 10);
    for field in schema.fields() {
        if matches!(field.data_type(), DataType::Int64 | DataType::Timestamp(..)) {
            properties = properties
                .set_column_dictionary_enabled(field.name().as_str().into(), false)
                .set_column_encoding(field.name().as_str().into(), Encoding::DELTA_BINARY_PACKED);
        }
    }
    properties.build()
}

pub(crate) struct FileWriter {
    path: PathBuf,
    writer: ArrowWriter<File>,
    listing: DataFile,
}

impl FileWriter {
    /// `sign` names the column that is negative in a reversal.
    pub fn write(&mut self, batch: &RecordBatch, sign: Option<&str>) -> Result<()> {
        self.observe(batch, sign)?;
        let written =
            self.writer.write(batch).and_then(|()| match self.writer.in_progress_size() > ROW_GROUP_BYTES {
                true => self.writer.flush(),
                false => Ok(()),
            });
        written.map_err(|error| Error::at(&self.path)(error.into()))
    }

    /// Syncs the file and describes it for the manifest.
    pub fn finish(mut self) -> Result<DataFile> {
        let close = || -> std::io::Result<u64> {
            let file = self.writer.into_inner()?;
            file.sync_all()?;
            Ok(file.metadata()?.len())
        };
        self.listing.bytes = close().map_err(Error::at(&self.path))?;
        Ok(self.listing)
    }

    fn observe(&mut self, batch: &RecordBatch, sign: Option<&str>) -> Result<()> {
        let listing = &mut self.listing;
        listing.rows += batch.num_rows() as u64;
        for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            match (field.name().as_str(), field.data_type()) {
                (name, DataType::Timestamp(..)) => {
                    let times = cast(column, &DataType::Int64)?;
                    let times = times.as_primitive::<Int64Type>();
                    if let Some(range) = min(times).zip(max(times)) {
                        widen(listing.times.entry(name.to_owned()).or_insert(range), range);
                    }
                }
                ("account", DataType::Utf8View) => {
                    let accounts = column.as_string_view();
                    if let Some((least, most)) = min_string_view(accounts).zip(max_string_view(accounts)) {
                        let range = (least.to_owned(), most.to_owned());
                        widen(listing.accounts.get_or_insert_with(|| range.clone()), range);
                    }
                }
                (name, DataType::Int64) if Some(name) == sign => {
                    let calls = column.as_primitive::<Int64Type>().values();
                    listing.reversals += calls.iter().filter(|calls| **calls < 0).count() as u64;
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn widen<T: Ord>(range: &mut (T, T), (least, most): (T, T)) {
    if least < range.0 {
        range.0 = least;
    }
    if most > range.1 {
        range.1 = most;
    }
}
