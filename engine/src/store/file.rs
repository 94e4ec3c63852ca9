//! One listed file: where it is, what is remembered of it, and its rows.

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use arrow::array::RecordBatch;
use arrow::compute::cast;
use arrow::datatypes::SchemaRef;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReaderBuilder, RowSelection};
use serde::{Deserialize, Serialize};

use super::bucket::Remote;
use super::index::Index;
use super::sealed::{Footer, Sealed};
use super::{DataFile, Folder, Manifest};
use crate::Result;
use crate::operator::assemble;

const BATCH_ROWS: usize = 8192;
const CHECKED_AT_START: u64 = 32 << 20;

/// Shared by the copies of a listing, and so freed when no manifest in memory lists the file.
#[derive(Clone, Default)]
pub(super) struct Cache(pub Arc<Remembered>);

#[derive(Default)]
pub(super) struct Remembered {
    pub footer: OnceLock<Arc<Footer>>,
    pub indexes: Mutex<HashMap<String, Index>>,
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Cache")
    }
}

impl PartialEq for Cache {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct StoredFile {
    pub path: PathBuf,
    pub listing: DataFile,
    /// Is read if the file is not at `path`.
    #[serde(skip)]
    pub remote: Option<Remote>,
}

impl StoredFile {
    pub fn new(folder: &Folder, listing: &DataFile) -> Self {
        let remote = folder.remote.as_ref().map(|remote| remote.join("files").join(&listing.name));
        Self { path: folder.files().join(&listing.name), listing: listing.clone(), remote }
    }

    pub fn open(&self) -> Result<Sealed> {
        match (Sealed::open(&self.path, &self.listing), &self.remote) {
            (Err(_), Some(remote)) => Sealed::in_bucket(remote, &self.listing),
            (opened, _) => opened,
        }
    }

    /// The columns of `schema`, for all rows or for the ascending `rows`. Only their pages are read.
    pub fn read(
        &self,
        schema: &SchemaRef,
        rows: Option<&[u32]>,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        let file = self.open()?;
        let metadata = file.footer.metadata.clone();
        let roots = schema.fields().iter().filter_map(|field| metadata.schema().index_of(field.name()).ok());
        let mask = ProjectionMask::roots(metadata.parquet_schema(), roots);
        let sizes: Vec<_> = metadata.metadata().row_groups().iter().map(|group| group.num_rows()).collect();
        let mut reader = ParquetRecordBatchReaderBuilder::new_with_metadata(file, metadata)
            .with_projection(mask)
            .with_batch_size(BATCH_ROWS);
        if let Some(rows) = rows {
            let (groups, selection) = select(&sizes, rows);
            reader = reader.with_row_groups(groups).with_row_selection(selection);
        }
        let schema = Arc::clone(schema);
        Ok(reader.build()?.map(move |batch| {
            let batch = batch?;
            // As in a query, a column that is newer than the file is null.
            let nothing = arrow::array::NullArray::new(batch.num_rows());
            let column = |name: &str| {
                let stored = batch.column_by_name(name).map_or(&nothing as _, AsRef::as_ref);
                Ok(cast(stored, schema.field_with_name(name)?.data_type())?)
            };
            Ok(assemble(&schema, batch.num_rows(), column)?)
        }))
    }
}

/// The row groups that hold `rows`, and the rows' places among those groups alone.
fn select(sizes: &[i64], mut rows: &[u32]) -> (Vec<usize>, RowSelection) {
    let (mut groups, mut ranges) = (Vec::new(), Vec::new());
    let (mut end, mut skipped) = (0, 0);
    for (group, size) in sizes.iter().map(|size| *size as usize).enumerate() {
        end += size;
        let inside;
        (inside, rows) = rows.split_at(rows.partition_point(|row| (*row as usize) < end));
        match inside.is_empty() {
            true => skipped += size,
            false => groups.push(group),
        }
        ranges.extend(inside.iter().map(|row| *row as usize - skipped).map(|row| row..row + 1));
    }
    (groups, RowSelection::from_consecutive_ranges(ranges.into_iter(), end - skipped))
}

/// Names a missing or truncated file before a run builds on it. The newest few are read in full;
/// damage inside the others is named when that part is read.
pub(super) fn check_files(folder: &Folder, manifest: &Manifest) -> Result<()> {
    let mut listings: Vec<&DataFile> = manifest.files().collect();
    listings.sort_by_key(|listing| std::cmp::Reverse(listing.epoch));
    let mut allowed = CHECKED_AT_START;
    for listing in listings {
        let path = folder.files().join(&listing.name);
        match allowed.checked_sub(listing.bytes) {
            Some(left) => {
                Sealed::open(&path, listing)?.check_every_block()?;
                allowed = left;
            }
            None => drop(Sealed::open_whole(&path, listing)?),
        }
    }
    Ok(())
}
