//! Plain structs that are also the rows of a table.

use std::sync::Arc;

pub use arrow::array::RecordBatch;
use arrow::array::{
    Array, ArrayRef, AsArray, Decimal128Array, Int64Array, StringViewArray, TimestampMicrosecondArray,
};
use arrow::datatypes::{Decimal128Type, Int64Type, SchemaRef, TimestampMicrosecondType};
use datafusion::prelude::DataFrame;
use futures::TryStreamExt;
pub use weir_engine::Result;
pub use weir_engine::events::{Column, column};
use weir_engine::events::{Type, schema_of};
use weir_engine::money::MONEY;

use super::{Instant, Number};

/// Declared with [`crate::record!`].
pub trait Record: Sized + Send + 'static {
    const COLUMNS: &'static [Column];

    fn to_batch<'a>(rows: impl IntoIterator<Item = &'a Self>) -> Result<RecordBatch>;

    fn from_batch(batch: &RecordBatch) -> Result<Vec<Self>>;

    fn schema() -> SchemaRef {
        schema_of(Self::COLUMNS)
    }

    fn collect(rows: DataFrame) -> impl Future<Output = Result<Vec<Self>>> + Send {
        async move {
            let (mut batches, mut records) = (rows.execute_stream().await?, Vec::new());
            while let Some(batch) = batches.try_next().await? {
                records.extend(Self::from_batch(&batch)?);
            }
            Ok(records)
        }
    }
}

/// A field's type. Null is read as the default value, unless the field is an `Option`.
pub trait Cell: Default + Sized + 'static {
    const HOLDS: Type;

    fn write<'a>(cells: impl Iterator<Item = Option<&'a Self>>) -> ArrayRef;

    fn read(column: &dyn Array, row: usize) -> Self;
}

impl<T: Cell> Cell for Option<T> {
    const HOLDS: Type = T::HOLDS;

    fn write<'a>(cells: impl Iterator<Item = Option<&'a Self>>) -> ArrayRef {
        T::write(cells.map(|cell| cell?.as_ref()))
    }

    fn read(column: &dyn Array, row: usize) -> Self {
        Some(T::read(column, row))
    }
}

impl Cell for String {
    const HOLDS: Type = Type::Text;

    fn write<'a>(cells: impl Iterator<Item = Option<&'a Self>>) -> ArrayRef {
        Arc::new(cells.collect::<StringViewArray>())
    }

    fn read(column: &dyn Array, row: usize) -> Self {
        column.as_string_view().value(row).to_owned()
    }
}

impl Cell for i64 {
    const HOLDS: Type = Type::Integer;

    fn write<'a>(cells: impl Iterator<Item = Option<&'a Self>>) -> ArrayRef {
        Arc::new(cells.map(Option::<&Self>::copied).collect::<Int64Array>())
    }

    fn read(column: &dyn Array, row: usize) -> Self {
        column.as_primitive::<Int64Type>().value(row)
    }
}

impl Cell for Number {
    const HOLDS: Type = Type::Decimal;

    fn write<'a>(cells: impl Iterator<Item = Option<&'a Self>>) -> ArrayRef {
        Arc::new(cells.map(|cell| Some(cell?.0)).collect::<Decimal128Array>().with_data_type(MONEY))
    }

    fn read(column: &dyn Array, row: usize) -> Self {
        Self(column.as_primitive::<Decimal128Type>().value(row))
    }
}

impl Cell for Instant {
    const HOLDS: Type = Type::Time;

    fn write<'a>(cells: impl Iterator<Item = Option<&'a Self>>) -> ArrayRef {
        Arc::new(cells.map(|cell| Some(cell?.0)).collect::<TimestampMicrosecondArray>().with_timezone("UTC"))
    }

    fn read(column: &dyn Array, row: usize) -> Self {
        Self(column.as_primitive::<TimestampMicrosecondType>().value(row))
    }
}

/// Fills one field of each of `rows` from the column `name`.
pub fn fill<R, T: Cell>(
    batch: &RecordBatch,
    name: &str,
    rows: &mut [R],
    field: fn(&mut R) -> &mut T,
) -> Result<()> {
    let column = arrow::compute::cast(batch.column(batch.schema_ref().index_of(name)?), &T::HOLDS.arrow())?;
    for (index, row) in rows.iter_mut().enumerate().filter(|(index, _)| column.is_valid(*index)) {
        *field(row) = T::read(&column, index);
    }
    Ok(())
}

/// Declares a struct and its [`Record`]. Each field's one line of documentation describes its column.
#[macro_export]
macro_rules! record {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident {
        $($(#[doc = $doc:literal])? $field:ident: $kind:ty),* $(,)?
    }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Default, PartialEq)]
        $visibility struct $name {
            $($(#[doc = $doc])? pub $field: $kind,)*
        }

        const _: () = {
            use $crate::billing::record::{Cell, Column, Record, RecordBatch, Result, column, fill};

            impl Record for $name {
                const COLUMNS: &'static [Column] = &[
                    $(column(stringify!($field), <$kind as Cell>::HOLDS, concat!($($doc)?).trim_ascii())),*
                ];

                fn to_batch<'a>(rows: impl IntoIterator<Item = &'a Self>) -> Result<RecordBatch> {
                    let rows = Vec::from_iter(rows);
                    let columns = vec![$(<$kind as Cell>::write(rows.iter().map(|row| Some(&row.$field)))),*];
                    Ok(RecordBatch::try_new(Self::schema(), columns)?)
                }

                fn from_batch(batch: &RecordBatch) -> Result<Vec<Self>> {
                    let mut rows = vec![Self::default(); batch.num_rows()];
                    $(fill(batch, stringify!($field), &mut rows, |row| &mut row.$field)?;)*
                    Ok(rows)
                }
            }
        };
    };
}
