//! Native histograms, as a struct with a list of buckets.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, ListArray, StringArray, StructArray, UInt32Array};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, FieldRef, Fields};

use super::Column;
use crate::json::Json;

/// Which bounds a bucket includes, by the number that the API gives it.
const BOUNDS: [&str; 4] = ["(]", "[)", "()", "[]"];

fn float(name: &str) -> Field {
    Field::new(name, DataType::Float64, true)
}

fn bucket_fields() -> Fields {
    vec![float("lower"), float("upper"), float("count"), Field::new("bounds", DataType::Utf8, true)].into()
}

fn bucket() -> FieldRef {
    Arc::new(Field::new_list_field(DataType::Struct(bucket_fields()), true))
}

fn fields() -> Fields {
    vec![float("count"), float("sum"), Field::new("buckets", DataType::List(bucket()), true)].into()
}

pub fn data_type() -> DataType {
    DataType::Struct(fields())
}

#[derive(Default)]
pub struct Histograms {
    rows: Vec<usize>,
    /// Counts and sums.
    totals: [Vec<f64>; 2],
    lengths: Vec<usize>,
    /// Lower bounds, upper bounds and counts.
    buckets: [Vec<f64>; 3],
    bounds: Vec<&'static str>,
}

impl Histograms {
    /// `None` if it is malformed.
    pub fn add(&mut self, row: usize, histogram: Json<'_>) -> Option<()> {
        let [count, sum, buckets] = histogram.fields(["count", "sum", "buckets"]);
        for (column, number) in self.totals.iter_mut().zip([count, sum]) {
            column.push(number.written().parse().ok()?);
        }
        let buckets = buckets.items();
        for bucket in &buckets {
            let [rule, numbers @ ..] = <[Json<'_>; 4]>::try_from(bucket.items()).ok()?;
            self.bounds.push(BOUNDS.get(rule.written().parse::<usize>().ok()?)?);
            for (column, number) in self.buckets.iter_mut().zip(numbers) {
                column.push(number.written().parse().ok()?);
            }
        }
        self.lengths.push(buckets.len());
        self.rows.push(row);
        Some(())
    }

    /// The rows that hold a histogram.
    pub fn rows(&self) -> &[usize] {
        &self.rows
    }

    pub fn column(self, row_count: usize) -> Column {
        if self.rows.is_empty() {
            return Column::Null;
        }
        let floats = |numbers: Vec<f64>| Arc::new(Float64Array::from(numbers)) as ArrayRef;
        let bounds: ArrayRef = Arc::new(StringArray::from(self.bounds));
        let buckets = self.buckets.into_iter().map(floats).chain([bounds]).collect();
        let buckets = Arc::new(StructArray::new(bucket_fields(), buckets, None));
        let lists: ArrayRef =
            Arc::new(ListArray::new(bucket(), OffsetBuffer::from_lengths(self.lengths), buckets, None));
        let values =
            StructArray::new(fields(), self.totals.into_iter().map(floats).chain([lists]).collect(), None);
        let mut owners = vec![None; row_count];
        for (row, index) in self.rows.into_iter().zip(0..) {
            owners[row] = Some(index);
        }
        Column::Shared(Arc::new(values), UInt32Array::from(owners))
    }
}
