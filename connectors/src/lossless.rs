//! Changing a column's type for a destination, without changing a value.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::DataType;
use arrow::error::ArrowError;

/// A value that does not convert is an error, where Arrow's default is null.
pub fn strict_cast(array: &dyn Array, to: &DataType) -> Result<ArrayRef, ArrowError> {
    cast_with_options(array, to, &CastOptions { safe: false, ..CastOptions::default() })
}

/// `None` unless every value comes back as it was.
pub fn lossless_cast(array: &ArrayRef, to: &DataType) -> Option<ArrayRef> {
    let from = array.data_type();
    if from == to {
        return Some(Arc::clone(array));
    }
    let cast = strict_cast(array, to).ok()?;
    let is_kept = from.is_null()
        || from.is_string() && to.is_string()
        || strict_cast(&cast, from).is_ok_and(|back| back.to_data() == array.to_data());
    is_kept.then_some(cast)
}
