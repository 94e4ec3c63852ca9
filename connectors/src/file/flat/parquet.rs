//! Parquet files. A row's number serves as its position.

use std::io;

use arrow::array::{ArrayRef, RecordBatch, StringBuilder};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::SchemaRef;
use arrow::json::LineDelimitedWriter;
use foldhash::HashMap;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use weir_engine::Result;

use super::sheet::Sheet;
use crate::file::input::Input;
use crate::file::medium::Medium;
use crate::file::rows::{Faults, assemble};
use crate::file::scan::Piece;

const BATCH_ROWS: usize = 8192;
const SAMPLE_ROWS: usize = 256;
/// Event columns that are large and cannot be wrong, so they are read only on request.
const CONTENT: [&str; 3] = ["messages", "tools", "response"];

pub type Opened = ParquetRecordBatchReaderBuilder<Medium>;

/// The inner error is the cause for rejecting the file.
pub fn open(input: &Input) -> io::Result<Result<Opened, String>> {
    if !input.is_seekable() {
        return Ok(Err("Parquet cannot be read from inside gzip or zstd; decompress the file".into()));
    }
    let opened = Opened::try_new(input.medium()?);
    input.confirm_fetched()?;
    Ok(opened.map_err(|_| "the Parquet file is unfinished or damaged".into()))
}

fn as_json(batch: &RecordBatch) -> Result<String> {
    let mut writer = LineDelimitedWriter::new(Vec::new());
    writer.write(batch)?;
    Ok(String::from_utf8_lossy(&writer.into_inner()).into_owned())
}

/// The first rows as text, to sample from. The inner error is that of [`open`].
pub fn first_rows(input: &Input) -> io::Result<Result<Vec<String>, String>> {
    Ok(open(input)?.map(|file| {
        let batch = file.with_batch_size(SAMPLE_ROWS).build().ok().and_then(|mut rows| rows.next()?.ok());
        let text = batch.and_then(|batch| as_json(&batch).ok()).unwrap_or_default();
        text.lines().map(str::to_owned).collect()
    }))
}

pub struct ParquetRows {
    schema: SchemaRef,
    unopened: Option<Box<Opened>>,
    reader: Option<ParquetRecordBatchReader>,
    next_row: u64,
}

impl ParquetRows {
    /// Takes the row groups whose share of the rows begins in the piece's share of the bytes.
    pub fn new(file: Opened, piece: &Piece, size: u64) -> Self {
        let sizes: Vec<u64> =
            file.metadata().row_groups().iter().map(|g| g.num_rows().unsigned_abs()).collect();
        let total = u128::from(sizes.iter().sum::<u64>().max(1));
        let (mut groups, mut first_row, mut next_row) = (Vec::new(), 0, None);
        for (index, rows) in sizes.into_iter().enumerate() {
            if (piece.from..piece.to).contains(&((u128::from(first_row) * u128::from(size) / total) as u64)) {
                groups.push(index);
                next_row.get_or_insert(first_row);
            }
            first_row += rows;
        }
        let schema = file.schema().to_owned();
        let unopened = Some(Box::new(file.with_row_groups(groups).with_batch_size(BATCH_ROWS)));
        Self { schema, unopened, reader: None, next_row: next_row.unwrap_or(0) }
    }

    pub fn names(&self) -> Vec<String> {
        self.schema.fields().iter().map(|field| field.name().clone()).collect()
    }

    pub fn next_row(&self) -> u64 {
        self.next_row
    }

    /// The next rows: as `needed` for a plain table, else as `sheet` wants them. An error is a cause.
    pub fn next(
        &mut self,
        sheet: &Sheet,
        (needed, plain): (&SchemaRef, bool),
        records: Option<&mut StringBuilder>,
        faults: &mut Faults,
    ) -> Option<Result<RecordBatch, String>> {
        let is_read = |name: &str| needed.index_of(name).is_ok() || !(plain || CONTENT.contains(&name));
        let sources = sheet.layout.wanted.iter().zip(&sheet.layout.indexes);
        let sources: Vec<Option<usize>> =
            sources.map(|(column, index)| index.filter(|_| is_read(&column.name))).collect();
        let read = || -> Result<Option<RecordBatch>> {
            if let Some(file) = self.unopened.take() {
                let mask = match records {
                    Some(_) => ProjectionMask::all(),
                    None => ProjectionMask::roots(file.parquet_schema(), sources.iter().flatten().copied()),
                };
                self.reader = Some(file.with_projection(mask).build()?);
            }
            let Some(batch) = self.reader.as_mut().and_then(Iterator::next).transpose()? else {
                return Ok(None);
            };
            let cells =
                |index: &Option<usize>| batch.column_by_name(self.schema.field((*index)?).name()).cloned();
            let cells = sources.iter().map(cells).collect();
            let typed = match plain {
                true => native(sheet, cells, needed, batch.num_rows(), faults)?,
                false => sheet.typed(cells, batch.num_rows(), faults)?,
            };
            if let Some(records) = records {
                records.extend(as_json(&batch)?.lines().map(Some));
            }
            self.next_row += batch.num_rows() as u64;
            Ok(Some(typed))
        };
        let cause =
            "the Parquet file is damaged, or a column has a type that cannot be used, from this row on";
        read().map_err(|_| cause.into()).transpose()
    }
}

/// Columns keep their Parquet types unless the table gives them others.
fn native(
    sheet: &Sheet,
    cells: Vec<Option<ArrayRef>>,
    needed: &SchemaRef,
    rows: usize,
    faults: &mut Faults,
) -> Result<RecordBatch> {
    let mut columns = HashMap::default();
    for (wanted, cells) in sheet.layout.wanted.iter().zip(cells) {
        let Some(cells) = cells else { continue };
        let target = needed.field_with_name(&wanted.name)?.data_type();
        let column = match *target == wanted.kind.arrow() {
            true => sheet.spelling.convert(&cells, wanted.kind, &wanted.from, faults)?,
            false => {
                cast_with_options(&cells, target, &CastOptions { safe: false, ..CastOptions::default() })?
            }
        };
        columns.insert(&*wanted.name, column);
    }
    assemble(needed, rows, |name| columns.get(name).cloned())
}
