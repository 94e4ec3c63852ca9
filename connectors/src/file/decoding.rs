//! The settings that turn records into rows, shared by every source of records.

use std::sync::Arc;

use arrow::datatypes::{Fields, Schema, SchemaRef};
use datafusion::prelude::SessionContext;
use indexmap::IndexMap;
use weir_engine::config::Zone;
use weir_engine::events::EventTable;
use weir_engine::{Error, Problem, Result};

use super::attribution::Attribution;
use super::flat::cells::{ColumnType, Kind};
use super::flat::mapping::Mapping;
use super::flat::sheet::Wanted;
use super::formula::Formula;
use super::scan::Shape;
use crate::dialects::Options;
use crate::time::TimeRules;

/// Adds the keys of [`Decoding`] to a source's configuration, with the derives that one needs.
///
/// It is a macro because serde's `flatten` loses the place of a mistake in the YAML.
macro_rules! with_decoding {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident {
        $($(#[$field_meta:meta])* $field_visibility:vis $field:ident: $holds:ty),* $(,)?
    }) => {
        #[derive(Debug, Clone, serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        $(#[$meta])*
        $visibility struct $name {
            $($(#[$field_meta])* $field_visibility $field: $holds,)*
            /// The event table to decode records into. Without it, the rows have the records' own columns.
            pub events: Option<weir_engine::events::EventTable>,
            /// For flat tables: each event column's source, as a column's name or SQL over the columns.
            pub columns: Option<indexmap::IndexMap<String, String>>,
            /// The records' columns and their types. Those of files are by default inferred from the first rows.
            pub schema: Option<indexmap::IndexMap<String, $crate::file::ColumnType>>,
            /// SQL for who pays, over `record`, `path` and the decoded columns. Null keeps the decoded value.
            pub account: Option<String>,
            /// SQL for the project, as for `account`.
            pub project: Option<String>,
            /// SQL for the conversation, as for `account`.
            pub session_id: Option<String>,
            /// SQL for the event's time, as for `account`. It may give a time, text or a Unix time.
            pub event_time: Option<String>,
            /// SQL for the model, as for `account`.
            pub model: Option<String>,
            /// SQL for each tag, as for `account`. Other tags are kept.
            #[serde(default)]
            pub tags: indexmap::IndexMap<String, String>,
            /// Who served the calls whose records do not say, such as `xai`. Plain text, not SQL.
            pub provider: Option<String>,
            /// The time zone of times that have no offset. The default is UTC.
            pub time_zone: Option<weir_engine::config::Zone>,
            /// A `strftime` pattern for times, such as `%d/%m/%Y %H:%M`.
            pub time_format: Option<String>,
        }

        impl $name {
            pub fn decoding(&self) -> $crate::messages::Decoding {
                $crate::messages::Decoding {
                    events: self.events,
                    columns: self.columns.clone(),
                    schema: self.schema.clone(),
                    account: self.account.clone(),
                    project: self.project.clone(),
                    session_id: self.session_id.clone(),
                    event_time: self.event_time.clone(),
                    model: self.model.clone(),
                    tags: self.tags.clone(),
                    provider: self.provider.clone(),
                    time_zone: self.time_zone,
                    time_format: self.time_format.clone(),
                }
            }
        }
    };
}
pub(crate) use with_decoding;

/// The values of the keys that `with_decoding!` adds and documents.
#[derive(Debug, Clone, Default)]
pub struct Decoding {
    pub events: Option<EventTable>,
    pub columns: Option<IndexMap<String, String>>,
    pub schema: Option<IndexMap<String, ColumnType>>,
    pub account: Option<String>,
    pub project: Option<String>,
    pub session_id: Option<String>,
    pub event_time: Option<String>,
    pub model: Option<String>,
    pub tags: IndexMap<String, String>,
    pub provider: Option<String>,
    pub time_zone: Option<Zone>,
    pub time_format: Option<String>,
}

/// Keeps mistakes for later, so that all are reported together.
pub fn gather<T>(result: Result<T>, problems: &mut Vec<Problem>) -> Result<Option<T>> {
    match result {
        Err(Error::Config(found)) => {
            problems.extend(found);
            Ok(None)
        }
        other => other.map(Some),
    }
}

impl Shape {
    pub fn schema(&self) -> SchemaRef {
        match self.events {
            Some(table) => table.schema(),
            None => Arc::new(Schema::new(self.columns.iter().map(Wanted::field).collect::<Fields>())),
        }
    }
}

impl Decoding {
    fn expressions(&self) -> impl Iterator<Item = (&'static str, &String)> {
        let Self { account, project, session_id, event_time, model, .. } = self;
        let names = ["account", "project", "session_id", "event_time", "model"];
        let texts = [account, project, session_id, event_time, model];
        names.into_iter().zip(texts).filter_map(|(name, text)| Some((name, text.as_ref()?)))
    }

    fn declared(&self) -> Vec<Wanted> {
        let columns = self.schema.iter().flatten();
        columns.map(|(name, holds)| Wanted::new(name, name, Kind::from(*holds))).collect()
    }

    /// All that needs neither a session nor data.
    pub(crate) fn shape(&self, source: &str, problems: &mut Vec<Problem>) -> Shape {
        let mut mistake = |key: &str, message: &str, help: &str| {
            problems.push(Problem::new(message).help(help).under(key));
        };
        let is_malformed = |text: &String| chrono::format::StrftimeItems::new(text).parse().is_err();
        if self.time_format.as_ref().is_some_and(is_malformed) {
            mistake("time_format", "this is not a strftime pattern", "an example is '%d/%m/%Y %H:%M'");
        }
        if self.events.is_none() {
            let others = [("columns", self.columns.is_some()), ("tags", !self.tags.is_empty())];
            let others = others.into_iter().chain([("provider", self.provider.is_some())]);
            let given = others.filter_map(|(key, given)| given.then_some(key));
            for key in self.expressions().map(|(key, _)| key).chain(given) {
                mistake(key, &format!("`{key}` needs an event table"), "add `events: model_calls`");
            }
        } else if self.schema.is_some() && self.columns.is_none() {
            let help = "remove `schema`, or add `columns` that read it";
            mistake("schema", "event tables have fixed columns", help);
        }
        let zone = self.time_zone.map(|zone| zone.0.name().to_owned());
        let times = TimeRules { zone, format: self.time_format.clone() };
        Shape {
            source: source.to_owned(),
            options: Options { provider: self.provider.clone(), times },
            events: self.events,
            columns: if self.events.is_none() { self.declared() } else { Vec::new() },
            ..Shape::default()
        }
    }

    /// Adds the SQL to `shape`. `infer` gives the columns that `columns` can read when none are declared.
    pub(crate) fn plan(
        &self,
        shape: &mut Shape,
        session: &SessionContext,
        infer: impl FnOnce(&Shape) -> Result<Vec<Wanted>>,
        problems: &mut Vec<Problem>,
    ) -> Result<()> {
        let Some(table) = self.events else { return Ok(()) };
        if let Some(columns) = self.columns.as_ref().filter(|_| problems.is_empty()) {
            let available = if self.schema.is_some() { Ok(self.declared()) } else { infer(shape) };
            let mapping = available.and_then(|known| Mapping::plan(table, columns, &known, &session.state()));
            shape.mapping = gather(mapping, problems)?.unwrap_or_default();
        }
        shape.attribution = self.attribution(table, session, problems)?;
        Ok(())
    }

    fn attribution(
        &self,
        table: EventTable,
        session: &SessionContext,
        problems: &mut Vec<Problem>,
    ) -> Result<Attribution> {
        let mut attribution = Attribution::default();
        if self.expressions().next().is_none() && self.tags.is_empty() {
            return Ok(attribution);
        }
        let (state, scope) = (session.state(), Attribution::scope(&table.schema()));
        for (name, text) in self.expressions() {
            let Some(column) = table.columns().into_iter().find(|column| column.name == name) else {
                let problem = Problem::new(format!("`{}` has no `{name}` column", table.name()));
                problems.push(problem.help("remove this key, or set a tag instead").under(name));
                continue;
            };
            let formula = Formula::plan(&state, text, &scope, Kind::of_event(&column), &[name]);
            attribution.columns.extend(gather(formula, problems)?);
        }
        for (name, text) in &self.tags {
            let formula = Formula::plan(&state, text, &scope, Kind::Text, &["tags", name]);
            attribution.tags.extend(gather(formula, problems)?);
        }
        Ok(attribution)
    }

    pub(crate) fn fingerprint(&self, shape: &Shape) -> String {
        let settings = serde_json::json!({
            "events": self.events,
            "columns": self.columns,
            "schema": self.schema,
            "expressions": self.expressions().collect::<Vec<_>>(),
            "tags": self.tags,
            "provider": self.provider,
            "time_zone": shape.options.times.zone,
            "time_format": self.time_format,
            "separator": shape.separator,
            "decimal_comma": shape.decimal_comma,
        });
        settings.to_string()
    }
}
