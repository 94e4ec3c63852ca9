//! What both sinks do: take labels from columns, send rows in order of time, and account for what
//! is refused.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, TimestampNanosecondArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::prelude::{DataFrame, ident};
use weir_engine::config::OneOrMany;
use weir_engine::output::cell_texts;
use weir_engine::{Delivery, Error, Problem, Result, Tally};

use super::syntax::legal;

pub type Labels = Vec<(String, String)>;

/// The column that `key` names.
pub fn field<'a>(schema: &'a Schema, key: &str, name: &str) -> Result<&'a Field> {
    let names = schema.fields().iter().map(|field| field.name());
    let unknown =
        |_| Problem::new(format!("the table has no column `{name}`")).under(key).suggest(name, names);
    Ok(schema.field_with_name(name).map_err(unknown)?)
}

pub fn column<'a>(batch: &'a RecordBatch, name: &str) -> Result<&'a ArrayRef> {
    Ok(batch.column(batch.schema_ref().index_of(name)?))
}

/// The column that `time` names, or else `event_time` if there is one.
pub fn time_column(schema: &Schema, named: Option<String>) -> Result<Option<String>> {
    let usual = schema.column_with_name("event_time").map(|(_, field)| field.name().clone());
    let Some(name) = named.or(usual) else { return Ok(None) };
    match field(schema, "time", &name)?.data_type() {
        DataType::Timestamp(..) | DataType::Date32 | DataType::Date64 => Ok(Some(name)),
        _ => Err(Problem::new(format!("`{name}` does not hold times")).under("time").into()),
    }
}

pub fn times(batch: &RecordBatch, name: &str) -> Result<TimestampNanosecondArray> {
    Ok(cast(column(batch, name)?, &DataType::Timestamp(TimeUnit::Nanosecond, None))?.as_primitive().clone())
}

/// Rows of one time keep their order, so a repeated delivery is in the same order as before.
pub async fn in_time_order(rows: DataFrame, time: Option<&str>) -> Result<SendableRecordBatchStream> {
    const NUMBER: &str = "weir_number";
    let Some(time) = time else { return Ok(rows.execute_stream().await?) };
    let order = [time, NUMBER].map(|name| ident(name).sort(true, false));
    let sorted = rows.with_column(NUMBER, row_number())?.sort(order.into())?;
    Ok(sorted.drop_columns(&[NUMBER])?.execute_stream().await?)
}

/// Makes a label of each of some columns, or of each entry of one that is a map.
pub struct Labeller {
    columns: Vec<String>,
    constants: Labels,
}

impl Labeller {
    /// Unless columns are `listed`, it takes a map that is named like the `key`.
    pub fn new(
        schema: &Schema,
        key: &str,
        listed: Option<OneOrMany<String>>,
        constants: BTreeMap<String, String>,
    ) -> Result<Self> {
        let usual =
            schema.column_with_name(key).filter(|(_, field)| matches!(field.data_type(), DataType::Map(..)));
        let columns = listed.map_or_else(|| Vec::from_iter(usual.map(|_| key.to_owned())), |listed| listed.0);
        columns.iter().try_for_each(|name| field(schema, key, name).map(drop))?;
        Ok(Self {
            columns,
            constants: constants.into_iter().map(|(name, value)| (legal(&name, "_"), value)).collect(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.columns.is_empty() && self.constants.is_empty()
    }

    /// Each row's labels, not yet [`settled`].
    pub fn of(&self, batch: &RecordBatch) -> Result<Vec<Labels>> {
        let mut all = vec![self.constants.clone(); batch.num_rows()];
        for name in &self.columns {
            let array = column(batch, name)?;
            let Some(maps) = array.as_map_opt() else {
                let name = legal(name, "_");
                for (labels, value) in all.iter_mut().zip(cell_texts(array)?) {
                    labels.extend(value.map(|value| (name.clone(), value)));
                }
                continue;
            };
            let offsets = maps.value_offsets();
            let (first, last) = (offsets[0] as usize, offsets[maps.len()] as usize);
            let [names, values] =
                [maps.keys(), maps.values()].map(|part| cell_texts(&part.slice(first, last - first)));
            let mut entries = names?.into_iter().zip(values?);
            for (row, labels) in all.iter_mut().enumerate() {
                let own =
                    entries.by_ref().take(maps.value_length(row) as usize).filter(|_| maps.is_valid(row));
                labels.extend(own.filter_map(|(name, value)| Some((legal(&name?, "_"), value?))));
            }
        }
        Ok(all)
    }
}

/// Sorted, unique and without empty values, as both services want them. Otherwise, why not.
pub fn settled(mut labels: Labels) -> Result<Labels, String> {
    labels.retain(|(_, value)| !value.is_empty());
    labels.sort_unstable();
    labels.dedup();
    match labels.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        Some(pair) => Err(format!("a row has two values for the label `{}`", pair[0].0)),
        None => Ok(labels),
    }
}

/// Tells a delivery from every other, and is the same when it comes again.
pub fn identity(delivery: &Delivery) -> String {
    format!("{}.{}", delivery.instance, delivery.epoch)
}

/// What a delivery could not store. It stops the sink, unless the sink skips such rows.
pub struct Refusals {
    pub skips: bool,
    owner: String,
    /// Such as `samples`.
    unit: &'static str,
    tally: Arc<Tally>,
    count: usize,
    first_cause: Option<String>,
}

impl Refusals {
    pub fn new(delivery: &Delivery, unit: &'static str, skips: bool) -> Self {
        let tally = Tally::of(&delivery.rows.task_ctx());
        Self { skips, owner: delivery.owner.clone(), unit, tally, count: 0, first_cause: None }
    }

    pub fn add(&mut self, count: usize, cause: String) -> Result<()> {
        if !self.skips {
            let advice = format!("with `skip_refused: true` such {} are left out, with a warning", self.unit);
            return Err(Error::Refused(format!("{cause}; {advice}")));
        }
        self.count += count;
        self.first_cause.get_or_insert(cause);
        Ok(())
    }
}

/// Also when the delivery fails later, since its repeat passes over what was already dealt with.
impl Drop for Refusals {
    fn drop(&mut self) {
        let Self { owner, unit, count, first_cause: Some(cause), .. } = self else { return };
        let warning = format!("`{owner}` left out refused {unit}, at most {count}. The first: {cause}");
        // A followed run logs as it goes. A bounded one tells in its summary.
        match tracing::enabled!(tracing::Level::WARN) {
            true => tracing::warn!("{warning}"),
            false => self.tally.warn(warning),
        }
    }
}
