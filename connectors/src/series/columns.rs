//! The columns that a scan wants, and batches of them. What rows share is built once, and only
//! repeated a batch at a time.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use arrow::array::{
    Array, ArrayRef, MapBuilder, MapFieldNames, RecordBatch, RecordBatchOptions, StringBuilder,
    StringViewBuilder, TimestampMicrosecondArray, UInt32Array, new_null_array,
};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{is_not_null, take};
use arrow::datatypes::{DataType, SchemaRef};
use weir_engine::{Error, Problem, Result, lock};

use super::NAME_LABEL;
use crate::json::Json;

const BATCH_ROWS: usize = 8192;
/// How many labels a mistake chooses its suggestion from.
const MOST_SUGGESTED: usize = 200;

pub struct Selection {
    schema: SchemaRef,
    /// The columns that hold one label each, and that label.
    labels: Vec<(usize, String)>,
    sightings: Mutex<Sightings>,
}

#[derive(Default)]
struct Sightings {
    /// Selected labels that no row has had.
    missing: Vec<String>,
    seen: BTreeSet<String>,
    has_rows: bool,
}

impl Selection {
    /// `schema` is the projected one. Those of its columns that are among `labels` hold labels.
    pub fn new(schema: SchemaRef, labels: &[String]) -> Self {
        let names = || schema.fields().iter().map(|field| field.name());
        let label = |(index, name): (usize, &String)| match name.as_str() {
            _ if labels.contains(name) => Some((index, name.clone())),
            "name" => Some((index, NAME_LABEL.to_owned())),
            _ => None,
        };
        let missing = names().filter(|name| labels.contains(name)).cloned().collect();
        let sightings = Mutex::new(Sightings { missing, ..Sightings::default() });
        Self { labels: names().enumerate().filter_map(label).collect(), sightings, schema }
    }

    pub fn wants(&self, column: &str) -> bool {
        self.schema.column_with_name(column).is_some()
    }

    pub fn misses_labels(&self) -> bool {
        !lock(&self.sightings).missing.is_empty()
    }

    /// Fails if there were rows and none had a selected label, which is then likely misspelt.
    pub fn check_labels(&self, connection: &str) -> Result<()> {
        let Sightings { missing, seen, has_rows } = &*lock(&self.sightings);
        let Some(label) = missing.first().filter(|_| *has_rows) else { return Ok(()) };
        let labels = seen.iter().map(String::as_str).collect::<Vec<_>>().join(", ");
        let message = format!("`{label}` is no column, and no row from `{connection}` has such a label");
        let help = format!("the labels are: {labels}; `labels['{label}']` is null where one is absent");
        Err(Problem::new(message).help(help).into())
    }

    fn sight(&self, sets: &[Json<'_>]) {
        let sightings = &mut *lock(&self.sightings);
        sightings.has_rows |= !sets.is_empty();
        for set in sets {
            if sightings.missing.is_empty() {
                return;
            }
            set.each_member(|name, _| {
                let name = name.text();
                sightings.missing.retain(|missing| *missing != name);
                if sightings.seen.len() < MOST_SUGGESTED
                    && name != NAME_LABEL
                    && !sightings.seen.contains(&*name)
                {
                    sightings.seen.insert(name.into_owned());
                }
            });
        }
    }
}

pub enum Column {
    Null,
    /// A value for each row.
    Own(ArrayRef),
    /// Values, and which of them each row has.
    Shared(ArrayRef, UInt32Array),
}

impl Column {
    fn slice(&self, holds: &DataType, start: usize, length: usize) -> Result<ArrayRef> {
        Ok(match self {
            Self::Null => new_null_array(holds, length),
            Self::Own(values) => values.slice(start, length),
            Self::Shared(values, owners) => take(values, &owners.slice(start, length), None)?,
        })
    }
}

/// One reply's rows.
pub struct Rows {
    selection: Arc<Selection>,
    count: usize,
    columns: Vec<Column>,
}

impl Rows {
    pub fn new(selection: &Arc<Selection>, count: usize) -> Self {
        let columns = selection.schema.fields().iter().map(|_| Column::Null).collect();
        Self { selection: Arc::clone(selection), count, columns }
    }

    /// Builds a column only if it is wanted.
    pub fn fill(&mut self, name: &str, build: impl FnOnce() -> Column) {
        if let Some((index, _)) = self.selection.schema.column_with_name(name) {
            self.columns[index] = build();
        }
    }

    pub fn fill_times(&mut self, micros: impl FnOnce() -> Vec<i64>) {
        let times = || TimestampMicrosecondArray::from(micros()).with_timezone("UTC");
        self.fill("event_time", || Column::Own(Arc::new(times())));
    }

    /// Fills the column `map` and those of single labels from JSON objects, reading each once. There is
    /// one for each row, unless `owners` says whose they are. A label overrides an earlier call's.
    pub fn fill_labels(&mut self, map: &str, sets: &[Json<'_>], owners: Option<&UInt32Array>) -> Result<()> {
        let selection = Arc::clone(&self.selection);
        selection.sight(sets);
        let names = MapFieldNames { entry: "entries".into(), key: "key".into(), value: "value".into() };
        let mut maps = selection
            .wants(map)
            .then(|| MapBuilder::new(Some(names), StringBuilder::new(), StringBuilder::new()));
        if maps.is_none() && (selection.labels.is_empty() || sets.iter().all(|set| set.is_null())) {
            return Ok(());
        }
        let mut singles: Vec<_> = selection
            .labels
            .iter()
            .map(|(_, label)| (label.as_str(), Json::NULL, StringViewBuilder::with_capacity(sets.len())))
            .collect();
        for set in sets {
            set.each_member(|name, value| {
                let name = name.text();
                singles.iter_mut().filter(|single| single.0 == name).for_each(|single| single.1 = value);
                if let Some(maps) = maps.as_mut().filter(|_| name != NAME_LABEL) {
                    maps.keys().append_value(name);
                    maps.values().append_value(value.text());
                }
            });
            for (_, value, builder) in &mut singles {
                builder.append_option(std::mem::take(value).filled());
            }
            maps.iter_mut().try_for_each(|maps| maps.append(true))?;
        }
        let column = |values: ArrayRef| match owners {
            Some(owners) => Column::Shared(values, owners.clone()),
            None => Column::Own(values),
        };
        if let Some(mut maps) = maps {
            self.fill(map, || column(Arc::new(maps.finish())));
        }
        for ((index, _), (_, _, mut builder)) in selection.labels.iter().zip(singles) {
            let values = builder.finish();
            if values.null_count() < values.len() {
                self.overlay(*index, column(Arc::new(values)))?;
            }
        }
        Ok(())
    }

    fn overlay(&mut self, index: usize, over: Column) -> Result<()> {
        self.columns[index] = match &self.columns[index] {
            Column::Null => over,
            under => {
                let whole = |column: &Column| column.slice(&DataType::Utf8View, 0, self.count);
                let (over, under) = (whole(&over)?, whole(under)?);
                Column::Own(zip(&is_not_null(&over)?, &over, &under)?)
            }
        };
        Ok(())
    }

    pub fn batches(self) -> impl Iterator<Item = Result<RecordBatch>> + Send {
        (0..self.count).step_by(BATCH_ROWS).map(move |start| {
            let (schema, length) = (&self.selection.schema, BATCH_ROWS.min(self.count - start));
            let columns = self.columns.iter().zip(schema.fields());
            let columns = columns.map(|(column, field)| column.slice(field.data_type(), start, length));
            let options = RecordBatchOptions::new().with_row_count(Some(length));
            RecordBatch::try_new_with_options(Arc::clone(schema), columns.collect::<Result<_>>()?, &options)
                .map_err(Error::from)
        })
    }
}
