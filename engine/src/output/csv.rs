//! CSV that is safe to open in a spreadsheet.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{ArrayRef, LargeStringBuilder, RecordBatch};
use arrow::csv::WriterBuilder;
use arrow::datatypes::{DataType, Field, Schema};

use super::text::for_each_text;
use crate::{Result, money};

/// What starts a formula. East Asian editions also take the full-width forms.
const FORMULA_SIGNS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

pub(super) fn header(schema: &Schema) -> Result<Vec<u8>> {
    let fields = schema.fields().iter().map(|field| Field::new(inert(field.name()), DataType::Utf8, true));
    encode(&RecordBatch::new_empty(Arc::new(Schema::new(fields.collect::<Vec<_>>()))), true)
}

pub(super) fn rows(batch: &RecordBatch) -> Result<Vec<u8>> {
    if batch.num_columns() == 0 {
        return Ok(Vec::new());
    }
    let columns = batch.columns().iter().map(|column| Ok(("", printable(column)?)));
    encode(&RecordBatch::try_from_iter(columns.collect::<Result<Vec<_>>>()?)?, false)
}

fn encode(batch: &RecordBatch, header: bool) -> Result<Vec<u8>> {
    let mut writer = WriterBuilder::new().with_header(header).build(Vec::new());
    writer.write(batch)?;
    Ok(writer.into_inner())
}

/// Turns to text the columns that Arrow would refuse, or write differently from our other formats.
fn printable(column: &ArrayRef) -> Result<ArrayRef> {
    let holds = column.data_type();
    if holds.is_integer() || holds.is_floating() || matches!(holds, DataType::Timestamp(..)) {
        return Ok(Arc::clone(column));
    }
    let mut texts = LargeStringBuilder::with_capacity(column.len(), column.len() * 16);
    if holds.is_numeric() {
        for_each_text(column, |text| texts.append_option(text))?;
    } else {
        for_each_text(column, |text| texts.append_option(text.map(inert)))?;
    }
    Ok(Arc::new(texts.finish()))
}

/// Puts an apostrophe before text that a spreadsheet would evaluate.
fn inert(text: &str) -> Cow<'_, str> {
    let formula = text.starts_with(['\t', '\r']) || text.trim_start().starts_with(FORMULA_SIGNS);
    let negative_number = || text.starts_with('-') && money::parse(text).is_some();
    if formula && !negative_number() { format!("'{text}").into() } else { text.into() }
}
