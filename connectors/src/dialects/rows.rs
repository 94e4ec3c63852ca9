//! The rows that dialects make, borrowing from their record, and where they put them.

use std::borrow::Cow;

use weir_engine::Items;
use weir_engine::events::{EventTable, kind};

use super::batch::Batch;
use super::tokens::Tokens;
use super::{Fault, Outcome, Place};
use crate::json::{Json, Kind};
use crate::time::{self, TimeParser};

pub type Name<'a> = Option<Cow<'a, str>>;

/// Values of `precedence`.
pub mod precedence {
    pub const COPY: i64 = 1;
    pub const GATEWAY: i64 = 2;
    pub const SPAN: i64 = 3;
}

#[derive(Clone, Copy, Default)]
pub struct Tags<'a> {
    /// An object, or a list of `key:value` labels.
    pub written: Json<'a>,
    pub pairs: &'a [(&'a str, Json<'a>)],
}

/// What rows of every table have.
#[derive(Clone, Copy, Default)]
pub struct Labels<'a> {
    pub time: Option<i64>,
    pub account: Json<'a>,
    pub project: Json<'a>,
    pub session: Json<'a>,
    pub tags: Tags<'a>,
}

#[derive(Clone, Default)]
pub struct Call<'a> {
    pub id: Json<'a>,
    pub id_scope: Option<&'static str>,
    pub labels: Labels<'a>,
    pub provider: Name<'a>,
    pub model: Name<'a>,
    pub tier: Name<'a>,
    pub region: Name<'a>,
    pub latency_ms: Option<i64>,
    pub tokens: Option<Tokens>,
    pub web_searches: i64,
    pub file_searches: i64,
    pub stated_cost: Option<i128>,
    pub dialect: &'static str,
    pub precedence: i64,
    pub kind: &'static str,
    pub trace: Option<&'a str>,
    pub span: Option<&'a str>,
    pub parent: Option<&'a str>,
    pub request: Json<'a>,
    pub response: Json<'a>,
}

impl Call<'_> {
    #[inline(always)]
    pub fn new(dialect: &'static str) -> Self {
        Self { dialect, kind: kind::CALL, ..Self::default() }
    }
}

#[derive(Clone, Copy, Default)]
pub struct ToolOutput<'a> {
    pub id: Json<'a>,
    pub labels: Labels<'a>,
    pub tool: Json<'a>,
    pub arguments: Json<'a>,
    pub output: Json<'a>,
    pub is_error: Option<bool>,
    pub dialect: &'static str,
}

pub struct UsageEvent<'a> {
    pub id: &'a str,
    pub source: Json<'a>,
    pub labels: Labels<'a>,
    pub meter: &'a str,
    pub quantity: i128,
}

/// A value for one of the telemetry tables' own columns. A time is an integer.
pub enum Cell<'a> {
    Text(Name<'a>),
    Integer(Option<i64>),
    Float(Option<f64>),
    Boolean(Option<bool>),
}

pub struct Telemetry<'a> {
    pub labels: Labels<'a>,
    pub service: Json<'a>,
    /// Its name and its version.
    pub scope: [Json<'a>; 2],
    pub attributes: &'a [(Cow<'a, str>, Json<'a>)],
    pub resource: &'a [(Cow<'a, str>, Json<'a>)],
    pub cells: &'a [(&'a str, Cell<'a>)],
}

pub struct Settings {
    pub table: EventTable,
    pub provider: Option<String>,
    pub times: TimeParser,
}

/// Takes the rows of one record. A dialect adds a row only once nothing more can fail for it.
pub struct Rows<'a> {
    pub settings: &'a Settings,
    /// Absent while records are only being observed.
    batch: Option<&'a mut Batch>,
    place: &'a Place<'a>,
    added: usize,
    /// The next row's `part`.
    part: usize,
    only: Option<&'a Items>,
}

impl<'a> Rows<'a> {
    pub fn new(settings: &'a Settings, batch: Option<&'a mut Batch>, place: &'a Place<'a>) -> Self {
        Self { settings, batch, place, added: 0, part: 0, only: None }
    }

    /// Has [`Self::each`] pass over all but `items`.
    pub fn only(self, items: &'a Items) -> Self {
        Self { only: Some(items), ..self }
    }

    pub fn wants(&self, table: EventTable) -> bool {
        self.settings.table == table
    }

    pub fn call(&mut self, call: &Call) {
        self.add(|batch, place, part| batch.call(call, place, part));
    }

    pub fn tool_output(&mut self, result: &ToolOutput) {
        self.add(|batch, place, part| batch.tool_output(result, place, part));
    }

    pub fn usage_event(&mut self, event: &UsageEvent) {
        self.add(|batch, place, part| batch.usage_event(event, place, part));
    }

    pub fn telemetry(&mut self, row: &Telemetry) {
        self.add(|batch, place, part| batch.telemetry(row, place, part));
    }

    fn add(&mut self, write: impl FnOnce(&mut Batch, &Place, usize)) {
        if let Some(batch) = &mut self.batch {
            write(batch, self.place, self.part);
        }
        self.added += 1;
        self.part += 1;
    }

    /// The rows added so far; if none, the record held nothing for this table.
    pub fn outcome(&self) -> Outcome {
        match (self.added, self.settings.table) {
            (0, EventTable::ModelCalls) => Outcome::Skipped("not a model call"),
            (0, EventTable::ToolOutputs) => Outcome::Skipped("not a tool output"),
            (0, EventTable::UsageEvents) => Outcome::Skipped("not a usage event"),
            (0, EventTable::Spans) => Outcome::Skipped("not a span"),
            (0, EventTable::Logs) => Outcome::Skipped("not a log record"),
            (0, EventTable::Metrics) => Outcome::Skipped("not a metric point"),
            (added, _) => Outcome::Rows(added),
        }
    }

    /// Decodes the independent items of one record, so that a bad one costs only itself.
    pub fn each<T>(
        &mut self,
        noun: &str,
        items: impl IntoIterator<Item = T>,
        mut decode: impl FnMut(T, &mut Self) -> Result<Outcome, Fault>,
    ) -> Result<Outcome, Fault> {
        let (mut first, mut faulty) = (None, Items::new());
        for (item, number) in items.into_iter().zip(1..) {
            if self.only.is_some_and(|only| !only.contains(&number)) {
                continue;
            }
            // A call without an id is known by its part, which must not depend on the fate of others.
            self.part = self.part.max(number as usize - 1);
            if let Err(Fault(cause)) = decode(item, self) {
                first.get_or_insert_with(|| format!("{noun} {number}: {cause}"));
                faulty.insert(number);
            }
        }
        let Some(mut cause) = first else { return Ok(self.outcome()) };
        if faulty.len() > 1 {
            cause += &format!(" (and {} more)", faulty.len() - 1);
        }
        if self.added == 0 {
            Err(Fault(cause))
        } else {
            Ok(Outcome::Partial(self.added, Fault(cause), faulty))
        }
    }

    /// Zero is what many writers put for a time they do not have.
    #[inline]
    pub fn time(&self, value: Json) -> Result<Option<i64>, Fault> {
        if matches!(value.written(), "" | "0") {
            return Ok(None);
        }
        if value.kind() == Kind::Number
            && let Some(time) = time::unix(value.written())
        {
            return Ok(Some(time));
        }
        self.settings.times.parse(&value.text()).map(Some).map_err(Fault)
    }
}
