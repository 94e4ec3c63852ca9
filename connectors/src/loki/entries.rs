//! A reply's log entries: found in one pass over its text, and then copied only into wanted columns.

use std::sync::Arc;

use arrow::array::{Int64Array, StringViewBuilder, UInt32Array};
use arrow::datatypes::Field;
use weir_engine::Result;
use weir_engine::events::Type;

use crate::json::{Cursor, Json, Step, Stop};
use crate::net::Endpoint;
use crate::series::{Column, Rows, Selection, reply};

pub fn columns() -> Vec<Field> {
    let columns = [
        ("event_time", Type::Time),
        ("line", Type::Text),
        ("labels", Type::Tags),
        ("metadata", Type::Tags),
        ("parsed", Type::Tags),
        ("time_ns", Type::Integer),
    ];
    columns.map(|(name, holds)| Field::new(name, holds.arrow(), true)).into()
}

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub time: i64,
    pub stream: u32,
    pub line: Json<'a>,
    pub metadata: Json<'a>,
    pub parsed: Json<'a>,
}

#[derive(Default)]
pub struct Page<'a> {
    /// The labels of each stream.
    pub streams: Vec<Json<'a>>,
    /// In order of time only within a stream.
    pub entries: Vec<Entry<'a>>,
}

impl<'a> Page<'a> {
    pub fn decode(endpoint: &Endpoint, text: &'a str) -> Result<Self> {
        let mut page = Self::default();
        reply::results(endpoint, text, "streams", |cursor| {
            let mut labels = Json::NULL;
            cursor.object(|cursor, key| match key {
                "stream" => cursor.value().map(|value| labels = value),
                "values" => cursor.array(|cursor| page.read_entry(cursor)),
                _ => cursor.skip(),
            })?;
            page.streams.push(labels);
            Ok(())
        })?;
        Ok(page)
    }

    fn read_entry(&mut self, cursor: &mut Cursor<'a>) -> Step {
        let (time, line) = cursor.pair()?;
        let [mut metadata, mut parsed] = [Json::NULL; 2];
        while cursor.more(b']')? {
            cursor.object(|cursor, key| match key {
                "structuredMetadata" => cursor.value().map(|value| metadata = value),
                "parsed" => cursor.value().map(|value| parsed = value),
                _ => cursor.skip(),
            })?;
        }
        let time = time.written().parse().map_err(|_| Stop(0))?;
        self.entries.push(Entry { time, stream: self.streams.len() as u32, line, metadata, parsed });
        Ok(())
    }

    pub fn rows(&self, selection: &Arc<Selection>) -> Result<Rows> {
        let entries = || self.entries.iter();
        let mut rows = Rows::new(selection, self.entries.len());
        rows.fill_times(|| entries().map(|entry| entry.time / 1000).collect());
        rows.fill("time_ns", || {
            Column::Own(Arc::new(Int64Array::from_iter_values(entries().map(|entry| entry.time))))
        });
        rows.fill("line", || {
            let bytes: usize = entries().map(|entry| entry.line.written().len()).sum();
            let mut lines = StringViewBuilder::with_capacity(self.entries.len())
                .with_fixed_block_size(bytes.max(1) as u32);
            let mut buffer = String::new();
            entries().for_each(|entry| lines.append_value(entry.line.text_in(&mut buffer)));
            Column::Own(Arc::new(lines.finish()))
        });
        let owners = UInt32Array::from_iter_values(entries().map(|entry| entry.stream));
        rows.fill_labels("labels", &self.streams, Some(&owners))?;
        rows.fill_labels("metadata", &Vec::from_iter(entries().map(|entry| entry.metadata)), None)?;
        rows.fill_labels("parsed", &Vec::from_iter(entries().map(|entry| entry.parsed)), None)?;
        Ok(rows)
    }
}
