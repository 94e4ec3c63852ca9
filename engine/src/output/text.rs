//! How one value reads as text, in every format alike.

use std::sync::Arc;

use arrow::array::{Array, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{
    DataType, Decimal32Type, Decimal64Type, Decimal128Type, Decimal256Type, DecimalType, Field, FieldRef,
};
use arrow::error::ArrowError;
use arrow::json::WriterBuilder;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};

use crate::{Error, Result, money};

/// Each value as text: decimals without trailing zeros, times as RFC 3339, nested values as JSON.
pub fn cell_texts(array: &dyn Array) -> Result<Vec<Option<String>>> {
    let mut texts = Vec::with_capacity(array.len());
    for_each_text(array, |text| texts.push(text.map(str::to_owned)))?;
    Ok(texts)
}

/// [`cell_texts`] without a `String` for each value.
pub(super) fn for_each_text(array: &dyn Array, mut visit: impl FnMut(Option<&str>)) -> Result<()> {
    let array = cast(array, unpacked(array.data_type()))?;
    let nulls = array.logical_nulls();
    let rows = (0..array.len()).map(|row| nulls.as_ref().is_none_or(|n| n.is_valid(row)).then_some(row));
    if let Some(decimals) = Decimals::of(&array) {
        rows.for_each(|row| visit(row.map(&decimals.0).as_deref()));
    } else if array.data_type().is_nested() {
        let field = Arc::new(Field::new("", array.data_type().clone(), true));
        let options = EncoderOptions::default();
        let options = options.with_explicit_nulls(true).with_encoder_factory(Arc::new(ExactDecimals));
        let mut encoder = make_encoder(&field, &array, &options)?;
        let mut json = Vec::new();
        for row in rows {
            json.clear();
            row.into_iter().for_each(|row| encoder.encode(row, &mut json));
            let text = str::from_utf8(&json).map_err(|error| Error::Internal(error.to_string()))?;
            visit(row.and(Some(text)));
        }
    } else {
        let formatter = ArrayFormatter::try_new(&array, &FormatOptions::new())?;
        let mut text = String::new();
        for row in rows {
            text.clear();
            row.into_iter().try_for_each(|row| formatter.value(row).write(&mut text))?;
            visit(row.and(Some(&text)));
        }
    }
    Ok(())
}

/// The type of the values, without the encoding that a plan happened to give them.
pub(super) fn unpacked(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::Dictionary(_, values) => unpacked(values),
        DataType::RunEndEncoded(_, values) => unpacked(values.data_type()),
        plain => plain,
    }
}

pub(super) fn json_writer() -> WriterBuilder {
    WriterBuilder::new().with_explicit_nulls(true).with_encoder_factory(Arc::new(ExactDecimals))
}

/// Gives the text of a decimal column's value in a row.
struct Decimals<'a>(Box<dyn Fn(usize) -> String + 'a>);

impl<'a> Decimals<'a> {
    fn of(array: &'a dyn Array) -> Option<Self> {
        match array.data_type() {
            DataType::Decimal32(..) => Some(Self::narrow::<Decimal32Type>(array)),
            DataType::Decimal64(..) => Some(Self::narrow::<Decimal64Type>(array)),
            DataType::Decimal128(..) => Some(Self::narrow::<Decimal128Type>(array)),
            DataType::Decimal256(..) => {
                let array = array.as_primitive::<Decimal256Type>();
                Some(Self(Box::new(|row| match array.value_as_string(row) {
                    text if text.contains('.') => text.trim_end_matches('0').trim_end_matches('.').to_owned(),
                    whole => whole,
                })))
            }
            _ => None,
        }
    }

    fn narrow<T: DecimalType<Native: Into<i128>>>(array: &'a dyn Array) -> Self {
        let array = array.as_primitive::<T>();
        Self(Box::new(|row| match array.value(row).into() {
            0 => "0".to_owned(),
            units => money::format(units, array.scale()),
        }))
    }
}

impl Encoder for Decimals<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        out.extend_from_slice(self.0(row).as_bytes());
    }
}

#[derive(Debug)]
struct ExactDecimals;

impl EncoderFactory for ExactDecimals {
    fn make_default_encoder<'a>(
        &self,
        _: &'a FieldRef,
        array: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        Ok(Decimals::of(array).map(|texts| NullableEncoder::new(Box::new(texts), array.logical_nulls())))
    }
}
