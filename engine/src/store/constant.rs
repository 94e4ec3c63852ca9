//! Most stored columns hold one value throughout a row group. Parquet's writer would visit every
//! row to find that out, so these chunks are put together directly: a run of levels and of index 0.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, StringViewArray, new_null_array};
use arrow::datatypes::{DataType, Int64Type};
use bytes::Bytes;
use parquet::basic::Encoding;
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::Result;
use parquet::file::metadata::{ColumnChunkMetaData, OffsetIndexBuilder};
use parquet::file::statistics::Statistics;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;

const PAGE_ROWS: usize = 16 * 1024;
/// Longer text is not worth repeating in a footer's statistics.
const LONGEST_TEXT: usize = 256;

#[derive(Debug, PartialEq)]
pub(super) enum Constant {
    Null,
    Integer(i64),
    Text(String),
}

impl Constant {
    /// The value of every row of `column`, which has some, if there is one.
    pub fn of(column: &dyn Array) -> Option<Self> {
        if column.null_count() > 0 {
            return (column.null_count() == column.len()).then_some(Self::Null);
        }
        if let Some(integers) = column.as_primitive_opt::<Int64Type>() {
            let (values, first) = (integers.values(), integers.value(0));
            let same = |run: &[i64]| run.iter().fold(0, |bits, value| bits | (value ^ first)) == 0;
            return values.chunks(256).all(same).then_some(Self::Integer(first));
        }
        let text = column.as_string_view_opt()?;
        let (views, first) = (text.views(), text.value(0));
        let same = |row: usize| views[row] == views[0] || text.value(row) == first;
        (first.len() <= LONGEST_TEXT && (0..text.len()).all(same)).then(|| Self::Text(first.to_owned()))
    }

    pub fn repeat(&self, kind: &DataType, rows: usize) -> ArrayRef {
        match self {
            Self::Null => new_null_array(kind, rows),
            Self::Integer(value) => Arc::new(Int64Array::from_value(*value, rows)),
            Self::Text(text) => Arc::new(StringViewArray::from_iter_values(std::iter::repeat_n(text, rows))),
        }
    }

    pub fn encode(&self, column: ColumnDescPtr, rows: usize) -> Result<(Bytes, ColumnCloseResult)> {
        let mut sink = TrackedWrite::new(Vec::new());
        let mut writer = SerializedPageWriter::new(&mut sink);
        let mut write = |page: Page| {
            let size = page.buffer().len();
            writer.write_page(CompressedPage::new(page, size))
        };
        let dictionary = self.dictionary();
        let encoding = if dictionary.is_some() { Encoding::RLE_DICTIONARY } else { Encoding::PLAIN };
        let mut metadata = ColumnChunkMetaData::builder(Arc::clone(&column));
        if let Some(page) = dictionary {
            let written = write(page)?.bytes_written as i64;
            metadata = metadata.set_dictionary_page_offset(Some(0)).set_data_page_offset(written);
        }
        let mut offsets = OffsetIndexBuilder::new();
        for start in (0..rows).step_by(PAGE_ROWS) {
            let rows = PAGE_ROWS.min(rows - start);
            let written = write(Page::DataPage {
                buf: self.page(&column, rows).into(),
                num_values: rows as u32,
                encoding,
                def_level_encoding: Encoding::RLE,
                rep_level_encoding: Encoding::RLE,
                statistics: None,
            })?;
            offsets.append_row_count(rows as i64);
            offsets.append_offset_and_size(written.offset as i64, written.bytes_written as i32);
        }
        let bytes = Bytes::from(sink.into_inner()?);
        if let Some(statistics) = self.statistics() {
            metadata = metadata.set_statistics(statistics);
        }
        let metadata = metadata
            .set_encodings(vec![Encoding::PLAIN, Encoding::RLE, encoding])
            .set_num_values(rows as i64)
            .set_total_compressed_size(bytes.len() as i64)
            .set_total_uncompressed_size(bytes.len() as i64);
        let closed = ColumnCloseResult {
            bytes_written: bytes.len() as u64,
            rows_written: rows as u64,
            metadata: metadata.build()?,
            bloom_filter: None,
            column_index: None,
            offset_index: Some(offsets.build()),
        };
        Ok((bytes, closed))
    }

    fn dictionary(&self) -> Option<Page> {
        let plain = match self {
            Self::Null => return None,
            Self::Integer(value) => value.to_le_bytes().to_vec(),
            Self::Text(text) => [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat(),
        };
        let (buf, encoding) = (plain.into(), Encoding::PLAIN);
        Some(Page::DictionaryPage { buf, num_values: 1, encoding, is_sorted: false })
    }

    fn statistics(&self) -> Option<Statistics> {
        match self {
            Self::Null => None,
            Self::Integer(value) => Some(Statistics::int64(Some(*value), Some(*value), None, Some(0), false)),
            Self::Text(text) => {
                let value = Some(text.as_str().into());
                Some(Statistics::byte_array(value.clone(), value, None, Some(0), false))
            }
        }
    }

    fn page(&self, column: &ColumnDescPtr, rows: usize) -> Vec<u8> {
        let is_given = *self != Self::Null;
        let mut page = Vec::new();
        for (most, level) in [(column.max_rep_level(), 0), (column.max_def_level(), u8::from(is_given))] {
            if most > 0 {
                let levels = run(rows, level);
                page.extend((levels.len() as u32).to_le_bytes());
                page.extend(levels);
            }
        }
        if is_given {
            // The width of a dictionary index, in bits.
            page.push(1);
            page.extend(run(rows, 0));
        }
        page
    }
}

/// One run of Parquet's hybrid encoding: twice its length as a varint, then its value.
fn run(rows: usize, value: u8) -> Vec<u8> {
    let (mut header, mut bytes) = (rows << 1, Vec::new());
    while header >= 0x80 {
        bytes.push(header as u8 | 0x80);
        header >>= 7;
    }
    bytes.extend([header as u8, value]);
    bytes
}
