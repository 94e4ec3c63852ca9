//! Turns batches into the row groups of one Parquet file.

use std::fs::File;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Field};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::{Compression, Encoding};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::Result;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::{ColumnDescPtr, ColumnPath};

use super::constant::Constant;
use super::sealed::{Sealed, Sealer};

const ROW_GROUP_ROWS: usize = 128 * 1024;
const ROW_GROUP_BYTES: usize = 16 << 20;
/// A lookup reads one page of each column for a row.
const INDEXED_PAGE_ROWS: usize = 1024;
const SAMPLE_ROWS: usize = 1024;
const LONGEST_ID: usize = 64;

pub(super) struct Encoder {
    writer: SerializedFileWriter<Sealer>,
    factory: ArrowRowGroupWriterFactory,
    /// Those of the open row group, if there is one.
    columns: Vec<Column>,
    rows: usize,
}

#[derive(Default)]
struct Column {
    leaves: Vec<(ColumnDescPtr, ArrowColumnWriter)>,
    /// While this is set, the leaves have been given nothing.
    constant: Option<Constant>,
}

/// The mean length of a sample of text that hardly repeats, as with ids and prompts.
fn unique_length(column: &ArrayRef) -> Option<usize> {
    let sample: Vec<&str> = column.as_string_view_opt()?.iter().take(SAMPLE_ROWS).flatten().collect();
    let distinct = sample.iter().collect::<foldhash::HashSet<_>>().len();
    (sample.len() >= SAMPLE_ROWS / 4 && distinct * 4 > sample.len() * 3)
        .then(|| sample.iter().map(|text| text.len()).sum::<usize>() / sample.len())
}

fn properties(sample: &RecordBatch, indexed: &[&str]) -> WriterProperties {
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::LZ4_RAW)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_dictionary_page_size_limit(128 << 10);
    if !indexed.is_empty() {
        properties = properties.set_data_page_row_count_limit(INDEXED_PAGE_ROWS);
    }
    for (field, column) in sample.schema_ref().fields().iter().zip(sample.columns()) {
        let path = || ColumnPath::from(field.name().as_str());
        let unique = unique_length(column).filter(|_| field.name() != "account");
        let delta = match field.data_type() {
            DataType::Int64 | DataType::Timestamp(..) => Some(Encoding::DELTA_BINARY_PACKED),
            _ => unique.filter(|length| *length <= LONGEST_ID).map(|_| Encoding::DELTA_BYTE_ARRAY),
        };
        // What these encodings leave is close to random, so compressing it would only take time.
        if let Some(encoding) = delta {
            properties = properties
                .set_column_dictionary_enabled(path(), false)
                .set_column_encoding(path(), encoding)
                .set_column_compression(path(), Compression::UNCOMPRESSED);
        }
        if unique.is_some() || matches!(field.data_type(), DataType::Decimal128(..)) {
            properties = properties
                .set_column_dictionary_enabled(path(), false)
                .set_column_statistics_enabled(path(), EnabledStatistics::None);
        }
    }
    properties.build()
}

impl Encoder {
    /// `sample` gives the schema, and rows by which to choose encodings.
    pub fn new(file: File, sample: &RecordBatch, indexed: &[&str]) -> Result<Self> {
        let writer =
            ArrowWriter::try_new(Sealer::new(file), sample.schema(), Some(properties(sample, indexed)))?;
        let (writer, factory) = writer.into_serialized_writer()?;
        Ok(Self { writer, factory, columns: Vec::new(), rows: 0 })
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        if self.rows == 0 {
            self.open_group(batch.num_columns())?;
        }
        let given = batch.schema_ref().fields().iter().zip(batch.columns());
        for (column, (field, values)) in self.columns.iter_mut().zip(given) {
            column.write(field, values, self.rows)?;
        }
        self.rows += batch.num_rows();
        let leaves = self.columns.iter().flat_map(|column| &column.leaves);
        let bytes: usize = leaves.map(|(_, writer)| writer.get_estimated_total_bytes()).sum();
        if self.rows >= ROW_GROUP_ROWS || bytes > ROW_GROUP_BYTES { self.close_group() } else { Ok(()) }
    }

    fn open_group(&mut self, columns: usize) -> Result<()> {
        self.columns.resize_with(columns, Column::default);
        let schema = self.writer.schema_descr();
        let writers = self.factory.create_column_writers(self.writer.flushed_row_groups().len())?;
        for (leaf, writer) in writers.into_iter().enumerate() {
            self.columns[schema.get_column_root_idx(leaf)].leaves.push((schema.column(leaf), writer));
        }
        Ok(())
    }

    fn close_group(&mut self) -> Result<()> {
        let rows = std::mem::take(&mut self.rows);
        if rows == 0 {
            return Ok(());
        }
        let mut group = self.writer.next_row_group()?;
        for Column { leaves, constant } in self.columns.drain(..) {
            for (leaf, writer) in leaves {
                match &constant {
                    Some(constant) => {
                        let (bytes, closed) = constant.encode(leaf, rows)?;
                        group.append_column(&bytes, closed)?;
                    }
                    None => writer.close()?.append_to_row_group(&mut group)?,
                }
            }
        }
        group.close().map(drop)
    }

    /// Appends the row groups of a file with the same schema, without decoding them.
    pub fn copy(&mut self, file: &Sealed) -> Result<()> {
        self.close_group()?;
        let metadata = file.footer.metadata.metadata();
        for (number, stored) in metadata.row_groups().iter().enumerate() {
            let mut group = self.writer.next_row_group()?;
            for (leaf, chunk) in stored.columns().iter().enumerate() {
                let closed = ColumnCloseResult {
                    bytes_written: chunk.compressed_size() as u64,
                    rows_written: stored.num_rows() as u64,
                    metadata: chunk.clone(),
                    bloom_filter: None,
                    column_index: None,
                    offset_index: metadata.offset_index().map(|offsets| offsets[number][leaf].clone()),
                };
                group.append_column(file, closed)?;
            }
            group.close()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Sealer> {
        self.close_group()?;
        self.writer.flush()?;
        let sums = self.writer.inner_mut().end_body();
        self.writer.write_all(&sums)?;
        self.writer.into_inner()
    }
}

impl Column {
    fn write(&mut self, field: &Field, values: &ArrayRef, earlier_rows: usize) -> Result<()> {
        if earlier_rows == 0 {
            self.constant = Constant::of(values);
        } else if let Some(ended) = self.constant.take_if(|held| Constant::of(values).as_ref() != Some(held))
        {
            self.encode(field, &ended.repeat(field.data_type(), earlier_rows))?;
        }
        if self.constant.is_none() { self.encode(field, values) } else { Ok(()) }
    }

    fn encode(&mut self, field: &Field, values: &ArrayRef) -> Result<()> {
        let mut leaves = self.leaves.iter_mut().zip(compute_leaves(field, values)?);
        leaves.try_for_each(|((_, writer), leaf)| writer.write(&leaf))
    }
}
