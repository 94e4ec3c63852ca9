//! Makes events from a flat table: by the user's `columns`, by matching names, and by derivation.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, RecordBatch, StringViewArray};
use arrow::datatypes::{Fields, Int64Type, Schema, SchemaRef};
use datafusion::execution::{SessionState, TaskContext};
use foldhash::HashMap;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use weir_engine::events::{BUCKETS, Column, EventTable, SUBSETS, kind};
use weir_engine::{Error, Problem, Result};

use super::cells::{Kind, Spelling};
use super::loose;
use super::sheet::{Wanted, find};
use crate::dialects::{id_scope, provider_name, tier_name};
use crate::file::attribution::Attribution;
use crate::file::decoding::gather;
use crate::file::formula::{Compiled, Formula};
use crate::file::rows::{Faults, assemble};
use crate::file::scan::Shape;

/// Keeps the columns that formulas read apart from event columns of the same name.
const INPUT: &str = "input:";
/// A table's rows count as a gateway's log does.
const PRECEDENCE: i64 = 2;

/// Other names that can mean only one thing. `prompt_tokens` does where there is no cache column.
const SYNONYMS: &[(&str, &[&str])] = &[
    ("input_tokens", &["prompt_tokens"]),
    ("output_tokens", &["completion_tokens"]),
    ("cache_read_tokens", &["cache_read_input_tokens"]),
    ("cache_write_tokens", &["cache_creation_input_tokens", "cache_creation_tokens"]),
    ("event_time", &["timestamp", "created_at", "datetime", "date", "time"]),
];

/// Subsets, by the start of their names, and the bucket that holds them.
const PARTS: &[(&str, &str)] = &[
    ("reasoning_", "output_tokens"),
    ("output_", "output_tokens"),
    ("input_", "input_tokens"),
    ("cache_read_", "cache_read_tokens"),
    ("cache_write_", "cache_write_tokens"),
];

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Mapping {
    /// Event columns that are one of the table's.
    direct: Vec<Wanted>,
    formulas: Vec<Formula>,
    /// What the formulas read.
    inputs: Vec<Wanted>,
    /// The keys that flat JSON has. `None` without `columns`, when JSON is left to the dialects.
    keys: Option<Vec<String>>,
}

fn mappable(table: EventTable) -> impl Iterator<Item = Column> {
    table
        .columns()
        .into_iter()
        .filter(|column| !matches!(column.name, "origin" | "line" | "stream" | "position"))
}

fn schema_of(columns: &[Wanted]) -> Schema {
    Schema::new(columns.iter().map(Wanted::field).collect::<Fields>())
}

impl Mapping {
    pub fn plan(
        table: EventTable,
        columns: &IndexMap<String, String>,
        available: &[Wanted],
        state: &SessionState,
    ) -> Result<Self> {
        let header: Vec<String> = available.iter().map(|column| column.name.clone()).collect();
        // SQL may write `Input Tokens` as it is, as `input_tokens` or as `InputTokens`.
        let snake = |name: &str| name.to_lowercase().split_whitespace().collect::<Vec<_>>().join("_");
        let mut scope = IndexMap::new();
        for spell in [&str::to_owned as &dyn Fn(&str) -> String, &snake, &loose] {
            for column in available {
                let name = spell(&column.name);
                scope.entry(name.clone()).or_insert(Wanted { name, ..column.clone() });
            }
        }
        let mut inputs: Vec<Wanted> = scope.into_values().collect();
        let (mut mapping, mut problems, schema) = (Self::default(), Vec::new(), schema_of(&inputs));
        for (name, text) in columns {
            let Some(column) = mappable(table).find(|column| column.name == name) else {
                let problem = Problem::new(format!("`{}` has no column `{name}` to map", table.name()));
                problems.push(
                    problem.suggest(name, mappable(table).map(|c| c.name)).under(name).under("columns"),
                );
                continue;
            };
            let is_name = text.chars().all(|c| c.is_alphanumeric() || "_ ".contains(c));
            let kind = Kind::of_event(&column);
            let is_column = |index: &usize| is_name || header[*index].eq_ignore_ascii_case(text.trim());
            match find(&header, text.trim()).filter(is_column) {
                Some(index) => mapping.direct.push(Wanted::new(name, &header[index], kind)),
                None => {
                    let formula =
                        Formula::plan(state, text, &schema, kind, &["columns", name]).map_err(|error| {
                            let missing = Problem::new(format!("the table has no column `{text}`"))
                                .suggest(text, &header);
                            if is_name { missing.under(name).under("columns").into() } else { error }
                        });
                    mapping.formulas.extend(gather(formula, &mut problems)?);
                }
            }
        }
        inputs.retain(|input| mapping.formulas.iter().any(|formula| formula.inputs.contains(&input.name)));
        match problems.is_empty() {
            true => Ok(Self { inputs, keys: Some(header), ..mapping }),
            false => Err(Error::Config(problems)),
        }
    }

    fn sets(&self, name: &str) -> bool {
        self.direct.iter().any(|column| column.name == name) || self.formulas.iter().any(|f| f.target == name)
    }

    /// The columns to take from a table with this header. The error says what is missing.
    pub fn wanted(
        &self,
        table: EventTable,
        header: &[String],
        later: &Attribution,
    ) -> Result<Vec<Wanted>, String> {
        let inputs = self
            .inputs
            .iter()
            .map(|input| Wanted { name: format!("{INPUT}{}", input.name), ..input.clone() });
        let mut wanted: Vec<Wanted> = inputs.chain(self.direct.iter().cloned()).collect();
        for column in mappable(table).filter(|column| !self.sets(column.name)) {
            let synonyms =
                SYNONYMS.iter().filter(|(name, _)| *name == column.name).flat_map(|(_, others)| *others);
            if let Some(index) =
                [&column.name].into_iter().chain(synonyms).find_map(|name| find(header, name))
            {
                wanted.push(Wanted::new(column.name, &header[index], Kind::of_event(&column)));
            }
        }
        let has = |name: &str| {
            self.sets(name)
                || wanted.iter().any(|c| c.name == name)
                || later.columns.iter().any(|f| f.target == name)
        };
        let needed: &[&str] = match table {
            EventTable::ModelCalls => &["model", "input_tokens", "output_tokens"],
            EventTable::ToolOutputs => &["output"],
            EventTable::UsageEvents => &["meter", "quantity"],
            EventTable::Spans | EventTable::Metrics => &["name"],
            EventTable::Logs => &["body"],
        };
        if let Some(missing) = needed.iter().find(|name| !has(name)) {
            return Err(format!("the table has no column for `{missing}`; give its source under `columns`"));
        }
        if table == EventTable::ModelCalls && !self.sets("input_tokens") {
            let is_prompt = |c: &Wanted| c.name == "input_tokens" && loose(&c.from) != "inputtokens";
            let is_cache = |name: &&String| loose(name).contains("cache") && loose(name).contains("token");
            let is_understood = |name: &String| wanted.iter().any(|column| column.from == *name);
            if header.iter().filter(is_cache).any(|name| wanted.iter().any(is_prompt) || !is_understood(name))
            {
                return Err(
                    "the table counts cached tokens, and its prompt count may or may not include them; \
                            give `input_tokens` (uncached only) and `cache_read_tokens` under `columns`"
                        .into(),
                );
            }
        }
        Ok(wanted)
    }

    pub fn wanted_from_json(
        &self,
        table: EventTable,
        later: &Attribution,
    ) -> Result<Option<Vec<Wanted>>, String> {
        let Some(keys) = &self.keys else { return Ok(None) };
        let mut wanted = self.wanted(table, keys, later)?;
        // A key may first appear long after the sample.
        for column in mappable(table) {
            if !self.sets(column.name) && wanted.iter().all(|known| known.name != column.name) {
                wanted.push(Wanted::new(column.name, column.name, Kind::of_event(&column)));
            }
        }
        Ok(Some(wanted))
    }
}

type Columns = HashMap<String, ArrayRef>;

pub struct Mapper {
    inputs: SchemaRef,
    formulas: Vec<Compiled>,
    table: Option<EventTable>,
    provider: Option<String>,
}

impl Mapper {
    pub fn new(shape: &Shape, context: &TaskContext) -> Result<Self> {
        let inputs = Arc::new(schema_of(&shape.mapping.inputs));
        let formulas = shape.mapping.formulas.iter().map(|formula| formula.compile(&inputs, context));
        let formulas = formulas.collect::<Result<_>>()?;
        Ok(Self { inputs, formulas, table: shape.events, provider: shape.options.provider.clone() })
    }

    /// The event columns that `cells` give, by name.
    pub fn events(&self, cells: &RecordBatch, spelling: &Spelling, faults: &mut Faults) -> Result<Columns> {
        let (rows, schema) = (cells.num_rows(), cells.schema());
        let names = schema.fields().iter().map(|field| field.name().clone());
        let mut events = Events { columns: names.zip(cells.columns().iter().cloned()).collect(), rows };
        let inputs =
            assemble(&self.inputs, rows, |name| events.columns.get(&format!("{INPUT}{name}")).cloned())?;
        for formula in &self.formulas {
            events.columns.insert(formula.target.clone(), formula.evaluate(&inputs, spelling, faults)?);
        }
        events.fill_count("part", 0);
        events.fill_text("dialect", Some("table"));
        match self.table {
            Some(EventTable::ModelCalls) => {
                events.fill_text("kind", Some(kind::CALL));
                events.fill_text("provider", self.provider.as_deref());
                events.fill_count("precedence", PRECEDENCE);
                events.identify();
                events.respell("provider", provider_name);
                events.respell("service_tier", tier_name);
                events.add_up(faults);
            }
            Some(EventTable::UsageEvents) => events.require(&["meter", "quantity"], faults),
            Some(EventTable::ToolOutputs | EventTable::Spans | EventTable::Logs | EventTable::Metrics)
            | None => {}
        }
        Ok(events.columns)
    }
}

struct Events {
    columns: Columns,
    rows: usize,
}

impl Events {
    fn texts(&self, name: &str) -> StringViewArray {
        self.columns
            .get(name)
            .map_or_else(|| StringViewArray::new_null(self.rows), |c| c.as_string_view().clone())
    }

    fn counts(&self, name: &str) -> Int64Array {
        let given = self.columns.get(name).map(|column| column.as_primitive::<Int64Type>().clone());
        given.unwrap_or_else(|| Int64Array::new_null(self.rows))
    }

    fn set(&mut self, name: &str, column: impl Array + 'static) {
        self.columns.insert(name.to_owned(), Arc::new(column));
    }

    fn fill_text(&mut self, name: &str, default: Option<&str>) {
        self.set(name, self.texts(name).iter().map(|text| text.or(default)).collect::<StringViewArray>());
    }

    fn fill_count(&mut self, name: &str, default: i64) {
        self.set(name, Int64Array::from_iter_values(self.counts(name).iter().map(|n| n.unwrap_or(default))));
    }

    fn require(&self, names: &[&str], faults: &mut Faults) {
        for name in names {
            let is_missing = |row: &usize| self.columns.get(*name).is_none_or(|column| column.is_null(*row));
            (0..self.rows).filter(is_missing).for_each(|row| faults.add(row, format!("`{name}` is empty")));
        }
    }

    fn identify(&mut self) {
        let (ids, stated) = (self.texts("call_id"), self.texts("id_scope"));
        let scopes: StringViewArray = ids
            .iter()
            .zip(&stated)
            .map(|(id, stated)| id.and_then(|id| stated.or_else(|| id_scope(id))))
            .collect();
        self.set(
            "call_id",
            ids.iter().zip(&scopes).map(|(id, scope)| scope.and(id)).collect::<StringViewArray>(),
        );
        self.set("id_scope", scopes);
    }

    fn respell(&mut self, name: &str, ours: fn(&str) -> Option<Cow<'_, str>>) {
        self.set(name, self.texts(name).iter().map(|text| text.and_then(ours)).collect::<StringViewArray>());
    }

    fn add_up(&mut self, faults: &mut Faults) {
        let names = BUCKETS.iter().map(|bucket| bucket.name).filter(|name| *name != "total_tokens");
        let buckets: Vec<(&str, Int64Array)> = names.map(|name| (name, self.counts(name))).collect();
        let sum = |row| {
            buckets.iter().filter(|(_, n)| n.is_valid(row)).map(|(_, n)| n.value(row)).reduce(|a, b| a + b)
        };
        let totals: Int64Array = (0..self.rows).map(sum).collect();
        for (row, (stated, total)) in self.counts("total_tokens").iter().zip(&totals).enumerate() {
            if stated.is_some_and(|stated| stated != total.unwrap_or(0)) {
                let cause = "`total_tokens` is not the sum of the buckets; `input_tokens` must leave out cached tokens";
                faults.add(row, cause.into());
            }
        }
        for (name, counts) in &buckets {
            let filled = counts.iter().zip(&totals).map(|(count, total)| total.map(|_| count.unwrap_or(0)));
            self.set(name, filled.collect::<Int64Array>());
        }
        self.set("total_tokens", totals);
        for Column { name, .. } in SUBSETS {
            self.fill_count(name, 0);
            let Some((_, bucket)) = PARTS.iter().find(|(start, _)| name.starts_with(start)) else { continue };
            for (row, (part, whole)) in self.counts(name).iter().zip(&self.counts(bucket)).enumerate() {
                if part > whole.or(Some(0)) {
                    faults.add(row, format!("`{name}` is more than `{bucket}`, of which it is a part"));
                }
            }
        }
    }
}
