//! Makes events from a flat table: by the user's `columns`, by matching names, and by derivation.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::{Fields, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::execution::{SessionState, TaskContext};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use weir_engine::events::{Column, EventTable, kind};
use weir_engine::{Error, Problem, Result, sql};

use super::cells::{Kind, Spelling};
use super::events::{CALL_COUNTS, Columns, Events, ID_COLUMNS, unknown_count};
use super::sheet::{Wanted, find};
use super::{loose, operands};
use crate::dialects::{LEDGER, provider_name, tier_name};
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
        let sampled = DFSchema::try_from(schema_of(&inputs))?;
        for column in mappable(table) {
            // A mistake in the SQL is reported below.
            if let Some(Ok(parsed)) =
                columns.get(column.name).map(|text| sql::expression(state, text, &sampled, &[]))
            {
                operands::settle(&parsed, Kind::of_event(&column), &mut inputs);
            }
        }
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

    /// Columns that are no event's, but tell which call a row is and whether it is one.
    fn clues(&self, table: EventTable) -> impl Iterator<Item = &'static str> {
        let ids = ID_COLUMNS.into_iter().filter(|_| !self.sets("call_id"));
        ids.chain(CALL_COUNTS).filter(move |_| table == EventTable::ModelCalls)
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
        if table == EventTable::ModelCalls
            && ["entry", "calls"].iter().all(|name| find(header, name).is_some())
        {
            return Err(LEDGER.into());
        }
        let clues = self.clues(table).filter_map(|name| Some((name, &header[find(header, name)?])));
        wanted.extend(clues.map(|(name, from)| Wanted::new(name, from, Kind::Text)));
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
        for name in self.clues(table) {
            if wanted.iter().all(|known| known.name != name) {
                wanted.push(Wanted::new(name, name, Kind::Text));
            }
        }
        Ok(Some(wanted))
    }
}

pub struct Mapper {
    inputs: SchemaRef,
    /// Each with the numbers that it reads, if it gives a count of tokens.
    formulas: Vec<(Compiled, Vec<usize>)>,
    table: Option<EventTable>,
    provider: Option<String>,
}

impl Mapper {
    pub fn new(shape: &Shape, context: &TaskContext) -> Result<Self> {
        let inputs = Arc::new(schema_of(&shape.mapping.inputs));
        let formulas = shape.mapping.formulas.iter().map(|formula| {
            let terms = formula.inputs.iter().filter_map(|name| inputs.index_of(name).ok());
            let is_term = |index: &usize| {
                formula.target.ends_with("_tokens") && inputs.field(*index).data_type().is_numeric()
            };
            Ok((formula.compile(&inputs, context)?, terms.filter(is_term).collect()))
        });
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
        for (formula, terms) in &self.formulas {
            let values = formula.evaluate(&inputs, spelling, faults)?;
            let terms: Vec<&ArrayRef> = terms.iter().map(|index| inputs.column(*index)).collect();
            // One blank term makes a sum null, and the others must not be lost with it.
            for row in (0..rows).filter(|row| values.is_null(*row)) {
                if terms.iter().any(|term| term.is_null(row)) && terms.iter().any(|term| term.is_valid(row)) {
                    faults.add(row, unknown_count(&formula.target));
                }
            }
            events.columns.insert(formula.target.clone(), values);
        }
        events.fill_count("part", 0);
        events.fill_text("dialect", Some("table"));
        match self.table {
            Some(EventTable::ModelCalls) => {
                events.fill_text("kind", Some(kind::CALL));
                events.fill_text("provider", self.provider.as_deref());
                events.fill_count("precedence", PRECEDENCE);
                events.require_single_calls(spelling, faults);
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
