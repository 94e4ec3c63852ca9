//! Stages rows as Parquet files. Nothing reads a file until a manifest lists it.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::{cast, max, max_string_view, min, min_string_view};
use arrow::datatypes::{DataType, Int64Type, SchemaRef};
use parquet::errors::ParquetError;

use super::encoder::Encoder;
use super::file::StoredFile;
use super::index::Entries;
use super::{DataFile, Folder};
use crate::{Error, Result};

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
        self.create_for(table, &RecordBatch::new_empty(schema), &[])
    }

    /// A file for rows like those of `sample`, with an index on each of the columns `indexed`.
    pub fn create_for(
        &self,
        table: &str,
        sample: &RecordBatch,
        indexed: &[&'static str],
    ) -> Result<FileWriter> {
        let number = self.files.fetch_add(1, Ordering::Relaxed);
        let name = format!("{table}-{}-{:016x}-{number}.parquet", self.epoch, self.attempt);
        let path = self.folder.join(&name);
        let file =
            File::options().write(true).create_new(true).mode(0o600).open(&path).map_err(Error::at(&path))?;
        let stored = indexed.iter().filter(|column| sample.column_by_name(column).is_some());
        Ok(FileWriter {
            encoder: Encoder::new(file, sample, indexed).map_err(failed_at(&path))?,
            indexes: stored.map(|column| (*column, Entries::default())).collect(),
            listing: DataFile { name, epoch: self.epoch, ..DataFile::default() },
            path,
        })
    }
}

/// Keeps the kind of an I/O error, such as a full disk.
fn failed_at(path: &std::path::Path) -> impl FnOnce(ParquetError) -> Error {
    move |error| match error {
        ParquetError::External(cause) => {
            Error::at(path)(cause.downcast().map_or_else(std::io::Error::other, |cause| *cause))
        }
        other => Error::at(path)(other.into()),
    }
}

pub(crate) struct FileWriter {
    path: PathBuf,
    encoder: Encoder,
    indexes: Vec<(&'static str, Entries)>,
    listing: DataFile,
}

impl FileWriter {
    pub fn rows(&self) -> u64 {
        self.listing.rows
    }

    /// `sign` names the column that is negative in a reversal.
    pub fn write(&mut self, batch: &RecordBatch, sign: Option<&str>) -> Result<()> {
        for (column, entries) in &mut self.indexes {
            entries.add(&cast(&batch[*column], &DataType::Utf8View)?, self.listing.rows);
        }
        self.observe(batch, sign)?;
        self.encoder.write(batch).map_err(failed_at(&self.path))
    }

    /// Appends all of a file with the same schema, without decoding it.
    pub(super) fn copy(&mut self, file: &StoredFile) -> Result<()> {
        for (column, entries) in &mut self.indexes {
            entries.add_file(file, column, self.listing.rows)?;
        }
        let (listing, copied) = (&mut self.listing, &file.listing);
        listing.rows += copied.rows;
        listing.reversals += copied.reversals;
        listing.untimed.extend(copied.untimed.iter().cloned());
        for (column, range) in &copied.times {
            widen(listing.times.entry(column.clone()).or_insert(*range), *range);
        }
        if let Some(range) = &copied.accounts {
            widen(listing.accounts.get_or_insert_with(|| range.clone()), range.clone());
        }
        self.encoder.copy(&file.open()?).map_err(failed_at(&self.path))
    }

    /// Syncs the file and describes it for the manifest.
    pub fn finish(self) -> Result<DataFile> {
        let Self { path, encoder, indexes, mut listing } = self;
        encoder.finish().map_err(failed_at(&path))?.finish(&mut listing).map_err(Error::at(&path))?;
        let file = StoredFile { path, listing, remote: None };
        indexes.into_iter().try_for_each(|(column, entries)| entries.write(&file, column))?;
        Ok(file.listing)
    }

    pub(super) fn discard(self) -> Result<()> {
        std::fs::remove_file(&self.path).map_err(Error::at(&self.path))
    }

    fn observe(&mut self, batch: &RecordBatch, sign: Option<&str>) -> Result<()> {
        let listing = &mut self.listing;
        listing.rows += batch.num_rows() as u64;
        for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            match (field.name().as_str(), field.data_type()) {
                (name, DataType::Timestamp(..)) => {
                    if column.null_count() > 0 {
                        listing.untimed.insert(name.to_owned());
                    }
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
