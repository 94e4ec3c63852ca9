//! Rows as bytes: the formats of `--format` and of the file sink.

mod csv;
mod table;
#[cfg(test)]
mod tests;
mod text;

use std::collections::HashSet;
use std::io::Write;
use std::str::FromStr;
use std::sync::Arc;
use std::{fmt, mem};

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::compute::cast;
use arrow::datatypes::{Field, Schema, SchemaRef};
use arrow::json::writer::{ArrayWriter, LineDelimitedWriter};
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::properties::WriterProperties;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{Error, Result};
use table::Table;
pub use text::cell_texts;

/// How many rows are encoded before their bytes are passed on.
const SLICE_ROWS: usize = 4096;
/// A Parquet row group is held in memory until it is complete, so it ends at about this size.
const ROW_GROUP_BYTES: usize = 32 << 20;

/// How rows are written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    /// Aligned columns, for people.
    Table,
    /// Comma-separated values with a header.
    Csv,
    /// One JSON object on each line.
    Jsonl,
    /// One JSON array of objects.
    Json,
    /// Parquet, compressed with zstd.
    Parquet,
}

impl Format {
    pub const ALL: [Self; 5] = [Self::Table, Self::Csv, Self::Jsonl, Self::Json, Self::Parquet];

    pub fn name(self) -> &'static str {
        match self {
            Self::Table => "table",
            Self::Csv => "csv",
            Self::Jsonl => "jsonl",
            Self::Json => "json",
            Self::Parquet => "parquet",
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Format {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|format| format.name().eq_ignore_ascii_case(text));
        let names = || Self::ALL.map(Self::name).join(", ");
        found.ok_or_else(|| format!("`{text}` is not a format; choose from: {}", names()))
    }
}

/// Streams batches out in one format. A failure of the destination is always [`Error::Io`].
pub struct Writer<W = Box<dyn Write + Send>> {
    schema: SchemaRef,
    encoder: Encoder,
    destination: W,
}

/// Encoders write to memory, because Arrow's would turn an I/O error into text and lose its kind.
enum Encoder {
    Table(Table),
    Csv,
    Jsonl(LineDelimitedWriter<Vec<u8>>),
    Json(ArrayWriter<Vec<u8>>),
    Parquet(Box<ArrowWriter<Vec<u8>>>),
}

impl<W: Write> Writer<W> {
    pub fn new(format: Format, schema: SchemaRef, mut destination: W) -> Result<Self> {
        let schema = written_schema(&schema, format);
        let encoder = match format {
            Format::Table => Encoder::Table(Table::new(&schema)),
            Format::Csv => {
                destination.write_all(&csv::header(&schema)?).map_err(write_failed)?;
                Encoder::Csv
            }
            Format::Jsonl => Encoder::Jsonl(text::json_writer().build(Vec::new())),
            Format::Json => Encoder::Json(text::json_writer().build(Vec::new())),
            Format::Parquet => {
                let zstd = Compression::ZSTD(ZstdLevel::default());
                let properties = WriterProperties::builder().set_compression(zstd).build();
                let writer = ArrowWriter::try_new(Vec::new(), Arc::clone(&schema), Some(properties))?;
                Encoder::Parquet(Box::new(writer))
            }
        };
        Ok(Self { schema, encoder, destination })
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let types = self.schema.fields().iter().map(|field| field.data_type());
        let columns = batch.columns().iter().zip(types).map(|(column, to)| cast(column, to));
        let batch = RecordBatch::try_new_with_options(
            Arc::clone(&self.schema),
            columns.collect::<Result<_, _>>()?,
            &RecordBatchOptions::new().with_row_count(Some(batch.num_rows())),
        )?;
        for start in (0..batch.num_rows()).step_by(SLICE_ROWS) {
            let rows = batch.slice(start, SLICE_ROWS.min(batch.num_rows() - start));
            let bytes = self.encoder.encode(&rows)?;
            self.destination.write_all(&bytes).map_err(write_failed)?;
        }
        Ok(())
    }

    /// For taking what has been written so far.
    pub fn destination(&mut self) -> &mut W {
        &mut self.destination
    }

    /// Ends the output and flushes it. Without this call it is incomplete.
    pub fn finish(self) -> Result<()> {
        self.into_inner().map(drop)
    }

    /// Like [`Self::finish`], for a destination that has an ending of its own.
    pub fn into_inner(mut self) -> Result<W> {
        let bytes = self.encoder.finish()?;
        self.destination.write_all(&bytes).and_then(|()| self.destination.flush()).map_err(write_failed)?;
        Ok(self.destination)
    }
}

impl Encoder {
    /// Returns the bytes that are ready, which may not yet hold these rows.
    fn encode(&mut self, batch: &RecordBatch) -> Result<Vec<u8>> {
        Ok(match self {
            Self::Table(table) => table.push(batch)?.into_bytes(),
            Self::Csv => csv::rows(batch)?,
            Self::Jsonl(writer) => {
                writer.write(batch)?;
                mem::take(writer.get_mut())
            }
            Self::Json(writer) => {
                writer.write(batch)?;
                mem::take(writer.get_mut())
            }
            Self::Parquet(writer) => {
                writer.write(batch)?;
                if writer.memory_size() > ROW_GROUP_BYTES {
                    writer.flush()?;
                }
                mem::take(writer.inner_mut())
            }
        })
    }

    fn finish(self) -> Result<Vec<u8>> {
        Ok(match self {
            Self::Table(mut table) => table.page().into_bytes(),
            Self::Csv | Self::Jsonl(_) => Vec::new(),
            Self::Json(mut writer) => {
                writer.finish()?;
                writer.get_mut().push(b'\n');
                writer.into_inner()
            }
            Self::Parquet(writer) => writer.into_inner()?,
        })
    }
}

fn write_failed(source: std::io::Error) -> Error {
    Error::Io { context: "writing the output".into(), source }
}

/// Unpacks dictionaries. Where readers find a column by name, a repeated name gets a number.
fn written_schema(schema: &Schema, format: Format) -> SchemaRef {
    let keyed = !matches!(format, Format::Table | Format::Csv);
    let mut taken = HashSet::new();
    let fields = schema.fields().iter().map(|field| {
        let mut name = field.name().clone();
        let mut number = 1;
        while keyed && (taken.contains(&name) || (number > 1 && schema.index_of(&name).is_ok())) {
            number += 1;
            name = format!("{}_{number}", field.name());
        }
        taken.insert(name.clone());
        Field::new(name, text::unpacked(field.data_type()).clone(), true)
    });
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}
