//! Gathers the wanted cells of CSV rows and flat JSON objects.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringViewBuilder};
use arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use foldhash::HashMap;
use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, Peek};
use serde::{Deserialize, Serialize};
use weir_engine::Result;

use super::cells::{Kind, Spelling};
use super::loose;
use super::numbers::Style;
use crate::dialects::{Fault, Outcome};
use crate::file::frames::csv::Csv;
use crate::file::rows::{Faults, assemble};
use crate::file::scan::Shape;

/// Objects whose keys are data would otherwise grow the table of keys without end.
const MOST_REMEMBERED_KEYS: usize = 10_000;

/// A column to take from a table.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wanted {
    pub name: String,
    /// Its name in the file.
    pub from: String,
    pub kind: Kind,
    /// `None` if the kind was declared.
    #[serde(skip)]
    pub sample: Option<Sample>,
}

/// What the first records showed of a column.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Sample {
    /// Its kind without its stray cells.
    pub besides_text: Option<Kind>,
}

impl Wanted {
    pub fn new(name: &str, from: &str, kind: Kind) -> Self {
        Self { name: name.to_owned(), from: from.to_owned(), kind, sample: None }
    }

    pub fn like(field: &Field) -> Self {
        Self::new(field.name(), field.name(), Kind::of_arrow(field.data_type()))
    }

    pub fn field(&self) -> Field {
        Field::new(&self.name, self.kind.arrow(), true)
    }
}

/// Where one file keeps the wanted columns.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout {
    pub wanted: Vec<Wanted>,
    /// Each one's place in `header`. Both are empty for JSON.
    pub indexes: Vec<Option<usize>>,
    header: Vec<String>,
    style: Option<Style>,
}

/// The place of a column in a header: as spelled if it is there, else loosely.
pub fn find(header: &[String], name: &str) -> Option<usize> {
    header.iter().position(|given| given == name).or_else(|| {
        let name = Some(loose(name)).filter(|name| !name.is_empty())?;
        header.iter().position(|given| loose(given) == name)
    })
}

impl Layout {
    /// The error says what the file lacks.
    pub fn of_header(shape: &Shape, header: &[String], mut style: Option<Style>) -> Result<Self, String> {
        let wanted = match shape.events {
            _ if header.is_empty() => Vec::new(),
            Some(table) => shape.mapping.wanted(table, header, &shape.attribution)?,
            None => shape.columns.clone(),
        };
        let mut indexes: Vec<Option<usize>> =
            wanted.iter().map(|column| find(header, &column.from)).collect();
        if shape.inferred {
            // A column that is some other's by its exact name is not also this one's loosely.
            for (index, column) in indexes.iter_mut().zip(&wanted) {
                let is_taken =
                    |given: &String| *given != column.from && wanted.iter().any(|w| w.from == *given);
                *index = index.filter(|index| !is_taken(&header[*index]));
            }
            if let Some(index) = (0..header.len()).find(|index| !indexes.contains(&Some(*index))) {
                return Err(format!(
                    "column {} was not in the files that the columns were inferred from",
                    index + 1
                ));
            }
        } else if let Some((column, _)) = wanted.iter().zip(&indexes).find(|(_, index)| index.is_none()) {
            return Err(format!("the table has no column `{}`", column.from));
        }
        if let Some(style) = &mut style {
            style.decimal_comma = shape.decimal_comma.or(style.decimal_comma);
        }
        Ok(Self { wanted, indexes, header: header.to_vec(), style })
    }

    /// `None` when the dialects read JSON.
    pub fn of_json(shape: &Shape) -> Result<Option<Self>, String> {
        let wanted = match shape.events {
            None => Some(shape.columns.clone()),
            Some(table) => shape.mapping.wanted_from_json(table, &shape.attribution)?,
        };
        Ok(wanted.map(|wanted| Self { wanted, indexes: Vec::new(), header: Vec::new(), style: None }))
    }
}

pub struct Sheet {
    pub layout: Layout,
    pub spelling: Spelling,
    pub schema: SchemaRef,
    inferred: bool,
    for_events: bool,
    /// The wanted columns that each JSON key feeds.
    keys: HashMap<String, Vec<usize>>,
    cells: Vec<StringViewBuilder>,
    rows: usize,
    /// The JSON record at hand, in buffers that last: its latest key, and its cells as parts of one text.
    key: String,
    text: String,
    row: Vec<Option<Range<usize>>>,
}

/// A JSON value as a cell. Nested values stay JSON text.
pub struct Member<'a> {
    pub text: Cow<'a, str>,
    pub is_string: bool,
}

/// Calls `take` for each member of an object. A null one has no value. `key` is a buffer.
pub fn members<'a>(
    record: &'a str,
    key: &mut String,
    mut take: impl FnMut(&str, Option<Member<'a>>),
) -> Result<(), Fault> {
    let mut parser = Jiter::new(record.as_bytes()).with_allow_inf_nan();
    let mut walk = || -> Result<(), JiterError> {
        let mut more = parser.next_object()?.map(|first| first.clone_into(key)).is_some();
        while more {
            let peek = parser.peek()?;
            let start = parser.current_index();
            parser.known_skip(peek)?;
            let raw = &record[start..parser.current_index()];
            let text = match peek {
                Peek::String if raw.contains('\\') => {
                    Jiter::new(raw.as_bytes()).next_str()?.to_owned().into()
                }
                Peek::String => raw[1..raw.len() - 1].into(),
                _ => raw.into(),
            };
            take(key, (peek != Peek::Null).then_some(Member { text, is_string: peek == Peek::String }));
            more = parser.next_key()?.map(|next| next.clone_into(key)).is_some();
        }
        parser.finish()
    };
    walk().map_err(|error| match error.error_type {
        JiterErrorType::JsonError(JsonErrorType::RecursionLimitExceeded) => {
            Fault("the JSON is nested too deeply".into())
        }
        other => Fault(format!("invalid JSON: {other}")),
    })
}

impl Sheet {
    pub fn new(layout: Layout, shape: &Shape) -> Self {
        Self {
            spelling: Spelling::new(&shape.options.times, layout.style),
            schema: Arc::new(Schema::new(layout.wanted.iter().map(Wanted::field).collect::<Fields>())),
            inferred: shape.inferred,
            for_events: shape.events.is_some(),
            keys: HashMap::default(),
            cells: layout.wanted.iter().map(|_| StringViewBuilder::with_capacity(0)).collect(),
            rows: 0,
            key: String::new(),
            text: String::new(),
            row: vec![None; layout.wanted.len()],
            layout,
        }
    }

    pub fn csv(&mut self, csv: &Csv, row: &str) -> Result<Outcome, Fault> {
        if csv.is_total(row, self.for_events) {
            return Err(Fault(
                "the row looks like a total of other rows, which would count them twice".into(),
            ));
        }
        for (cells, index) in self.cells.iter_mut().zip(&self.layout.indexes) {
            cells.append_option(index.and_then(|index| csv.cell(row, index)));
        }
        self.rows += 1;
        Ok(Outcome::Rows(1))
    }

    pub fn row_as_json(&self, csv: &Csv, row: &str) -> String {
        let cells = self.layout.header.iter().enumerate();
        serde_json::Value::from_iter(cells.map(|(index, name)| (name.clone(), csv.cell(row, index))))
            .to_string()
    }

    pub fn json(&mut self, record: &str) -> Result<Outcome, Fault> {
        let Self { layout, keys, inferred, key, text, row, .. } = self;
        text.clear();
        row.fill(None);
        let mut unknown = false;
        if keys.len() > MOST_REMEMBERED_KEYS {
            keys.clear();
        }
        members(record, key, |key, member| {
            let Some(member) = member else { return };
            if !keys.contains_key(key) {
                let feeds =
                    |column: &Wanted| column.from == key || (!*inferred && loose(&column.from) == loose(key));
                let fed = (0..layout.wanted.len()).filter(|index| feeds(&layout.wanted[*index]));
                keys.insert(key.to_owned(), fed.collect());
            }
            unknown |= keys[key].is_empty();
            for &index in &keys[key] {
                if row[index].is_none() || layout.wanted[index].from == key {
                    row[index] = Some(text.len()..text.len() + member.text.len());
                    text.push_str(&member.text);
                }
            }
        })?;
        if unknown && self.inferred {
            return Err(Fault(
                "the record has a field that the first records lacked; declare a `schema`".into(),
            ));
        }
        for (cells, cell) in self.cells.iter_mut().zip(&self.row) {
            cells.append_option(cell.clone().map(|cell| &self.text[cell]));
        }
        self.rows += 1;
        Ok(Outcome::Rows(1))
    }

    pub fn flush(&mut self, faults: &mut Faults) -> Result<RecordBatch> {
        let cells = self.cells.iter_mut().map(|cells| Some(Arc::new(cells.finish()) as ArrayRef)).collect();
        let rows = std::mem::take(&mut self.rows);
        self.typed(cells, rows, faults)
    }

    /// Converts each wanted column, given in their order, to its kind.
    pub fn typed(
        &self,
        cells: Vec<Option<ArrayRef>>,
        rows: usize,
        faults: &mut Faults,
    ) -> Result<RecordBatch> {
        let mut columns = HashMap::default();
        for (wanted, cells) in self.layout.wanted.iter().zip(cells) {
            if let Some(cells) = cells {
                columns
                    .insert(&*wanted.name, self.spelling.convert(&cells, wanted.kind, &wanted.from, faults)?);
            }
        }
        assemble(&self.schema, rows, |name| columns.get(name).cloned())
    }
}
