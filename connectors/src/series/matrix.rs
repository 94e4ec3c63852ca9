//! Decodes a matrix, the result of a metric query in either service, in one pass over its text.

use std::sync::Arc;

use arrow::array::{BooleanBufferBuilder, Float64Array, UInt32Array};
use weir_engine::Result;

use super::histogram::Histograms;
use super::{Column, Rows, Selection, reply};
use crate::json::{Cursor, Json, Step, Stop};
use crate::net::Endpoint;

const MALFORMED: Stop = Stop(0);

#[derive(Default)]
pub struct Matrix<'a> {
    /// The labels of each series.
    pub series: Vec<Json<'a>>,
    /// For each point: its series, its time in microseconds and its value.
    pub owners: Vec<u32>,
    pub times: Vec<i64>,
    pub values: Vec<f64>,
    histograms: Histograms,
}

impl<'a> Matrix<'a> {
    pub fn decode(endpoint: &Endpoint, text: &'a str) -> Result<Self> {
        let mut matrix = Self::default();
        reply::results(endpoint, text, "matrix", |cursor| matrix.read_series(cursor))?;
        Ok(matrix)
    }

    fn read_series(&mut self, cursor: &mut Cursor<'a>) -> Step {
        let mut labels = Json::NULL;
        cursor.object(|cursor, key| match key {
            "metric" => cursor.value().map(|value| labels = value),
            "values" => cursor.array(|cursor| {
                let value = self.read_point(cursor)?;
                // Rust reads `NaN`, `Inf`, `+Inf` and `-Inf` too.
                self.values.push(value.written().parse().map_err(|_| MALFORMED)?);
                Ok(())
            }),
            "histograms" => cursor.array(|cursor| {
                let histogram = self.read_point(cursor)?;
                self.histograms.add(self.values.len(), histogram).ok_or(MALFORMED)?;
                self.values.push(f64::NAN);
                Ok(())
            }),
            _ => cursor.skip(),
        })?;
        self.owners.resize(self.times.len(), self.series.len() as u32);
        self.series.push(labels);
        Ok(())
    }

    /// Takes `[seconds, value]`, and keeps the time.
    #[inline(always)]
    fn read_point(&mut self, cursor: &mut Cursor<'a>) -> Step<Json<'a>> {
        let (time, value) = cursor.pair()?;
        let seconds: f64 = time.written().parse().map_err(|_| MALFORMED)?;
        // Times are whole milliseconds, and never before 1970.
        self.times.push(((seconds * 1000.0 + 0.5) as i64).saturating_mul(1000));
        if cursor.more(b']')? { Err(MALFORMED) } else { Ok(value) }
    }

    pub fn rows(self, selection: &Arc<Selection>) -> Result<Rows> {
        let count = self.times.len();
        let mut rows = Rows::new(selection, count);
        rows.fill_labels("labels", &self.series, Some(&UInt32Array::from(self.owners)))?;
        rows.fill_times(|| self.times);
        rows.fill("value", || {
            let mut is_float = BooleanBufferBuilder::new(count);
            is_float.append_n(count, true);
            self.histograms.rows().iter().for_each(|row| is_float.set_bit(*row, false));
            let nulls = (!self.histograms.rows().is_empty()).then(|| is_float.finish().into());
            Column::Own(Arc::new(Float64Array::new(self.values.into(), nulls)))
        });
        rows.fill("histogram", || self.histograms.column(count));
        Ok(rows)
    }
}
