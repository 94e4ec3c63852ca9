//! The source's YAML, and the checks that need no more than a sample of the data.

use std::path::Path;
use std::sync::Arc;

use arrow::datatypes::{Field, Fields, Schema};
use async_trait::async_trait;
use datafusion::execution::SessionState;
use datafusion::prelude::SessionContext;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use weir_engine::config::{ConfigPath, OneOrMany, Zone};
use weir_engine::events::EventTable;
use weir_engine::{Error, Problem, Result, Source, SourceConfig};

use super::Format;
use super::attribution::Attribution;
use super::flat::cells::{ColumnType, Kind};
use super::flat::infer;
use super::flat::mapping::Mapping;
use super::flat::sheet::Wanted;
use super::formula::Formula;
use super::listing::{Paths, Tolerate};
use super::scan::Shape;
use super::source::Files;
use crate::dialects::Options;
use crate::time::TimeRules;

/// Reads files, folders, globs or standard input.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FileSource {
    /// Files, folders (with all below them), globs, or `-` for standard input.
    pub path: OneOrMany<ConfigPath>,
    /// By default each file's name and first bytes decide. gzip and zstd are always recognised.
    pub format: Option<Format>,
    /// The event table to decode records into. Without it, the rows have the files' own columns.
    pub events: Option<EventTable>,
    /// For flat tables: each event column's source, as a column's name or SQL over the columns.
    pub columns: Option<IndexMap<String, String>>,
    /// The table's columns and their types. By default they are inferred from the first rows.
    pub schema: Option<IndexMap<String, ColumnType>>,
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
    pub tags: IndexMap<String, String>,
    /// Who served the calls whose records do not say, such as `xai`. Plain text, not SQL.
    pub provider: Option<String>,
    /// The time zone of times that have no offset. The default is UTC.
    pub time_zone: Option<Zone>,
    /// A `strftime` pattern for times, such as `%d/%m/%Y %H:%M`.
    pub time_format: Option<String>,
    /// The character between CSV cells, or `tab`. By default the first rows decide.
    pub separator: Option<String>,
    /// Whether CSV numbers are written as `1.234,5`. By default the first rows decide.
    pub decimal_comma: Option<bool>,
}

#[async_trait]
impl SourceConfig for FileSource {
    const TYPE: &'static str = "file";

    async fn build(self, name: &str, session: &SessionContext) -> Result<Arc<dyn Source>> {
        let mut problems = Vec::new();
        let mut shape = self.shape(name, &mut problems);
        if let Some(table) = self.events {
            if let Some(columns) = self.columns.as_ref().filter(|_| problems.is_empty()) {
                let mapping = self.mapping(table, columns, &shape, &session.state());
                shape.mapping = gather(mapping, &mut problems)?.unwrap_or_default();
            }
            shape.attribution = self.attribution(table, session, &mut problems)?;
        }
        Ok(Arc::new(self.files(shape, problems)?))
    }

    fn for_test(self, records: &Path) -> Self {
        let is_flat = |format| matches!(format, Some(Format::Csv | Format::Parquet));
        let flat =
            is_flat(self.format) || self.path.0.iter().any(|path| is_flat(Format::of_name(&path.resolve())));
        let columns = self.columns.or((flat && self.events.is_some()).then(IndexMap::new));
        let path = OneOrMany(vec![ConfigPath::new(records.to_string_lossy())]);
        Self { path, format: Some(Format::Jsonl), columns, ..self }
    }
}

/// Keeps mistakes for later, so that all are reported together.
pub(super) fn gather<T>(result: Result<T>, problems: &mut Vec<Problem>) -> Result<Option<T>> {
    match result {
        Err(Error::Config(found)) => {
            problems.extend(found);
            Ok(None)
        }
        other => other.map(Some),
    }
}

impl FileSource {
    /// For table functions, which have no session to plan expressions in and need none.
    pub(super) fn without_expressions(&self, name: &str) -> Result<Files> {
        let mut problems = Vec::new();
        let shape = self.shape(name, &mut problems);
        self.files(shape, problems)
    }

    fn paths(&self) -> Paths {
        Paths { paths: self.path.0.clone(), format: self.format, saved_streams: self.events.is_some() }
    }

    fn expressions(&self) -> impl Iterator<Item = (&'static str, &String)> {
        let Self { account, project, session_id, event_time, model, .. } = self;
        let names = ["account", "project", "session_id", "event_time", "model"];
        let texts = [account, project, session_id, event_time, model];
        names.into_iter().zip(texts).filter_map(|(name, text)| Some((name, text.as_ref()?)))
    }

    fn declared(&self) -> Vec<Wanted> {
        self.schema
            .iter()
            .flatten()
            .map(|(name, holds)| Wanted::new(name, name, Kind::from(*holds)))
            .collect()
    }

    fn shape(&self, name: &str, problems: &mut Vec<Problem>) -> Shape {
        let mut mistake = |key: &str, message: &str, help: &str| {
            problems.push(Problem::new(message).help(help).under(key));
        };
        if self.path.0.is_empty() {
            mistake("path", "no path is given", "name a file, a folder or a glob");
        }
        let separator = match self.separator.as_deref().map(str::as_bytes) {
            None => None,
            Some(b"tab" | b"\\t") => Some(b'\t'),
            Some(&[byte]) if !b"\"\r\n".contains(&byte) => Some(byte),
            Some(_) => {
                mistake("separator", "a separator is one ASCII character", "write ';', ',', '|' or tab");
                None
            }
        };
        if self
            .time_format
            .as_ref()
            .is_some_and(|text| chrono::format::StrftimeItems::new(text).parse().is_err())
        {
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
            mistake(
                "schema",
                "event tables have fixed columns",
                "remove `schema`, or add `columns` that read it",
            );
        }
        let zone = self.time_zone.map(|zone| zone.0.name().to_owned());
        let times = TimeRules { zone, format: self.time_format.clone() };
        Shape {
            source: name.to_owned(),
            options: Options { provider: self.provider.clone(), times },
            separator,
            decimal_comma: self.decimal_comma,
            events: self.events,
            ..Shape::default()
        }
    }

    fn mapping(
        &self,
        table: EventTable,
        columns: &IndexMap<String, String>,
        shape: &Shape,
        state: &SessionState,
    ) -> Result<Mapping> {
        let available = match self.schema {
            Some(_) => self.declared(),
            None => infer::columns(&self.paths().list(Tolerate::Nothing)?.inputs, shape)?,
        };
        Mapping::plan(table, columns, &available, state)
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

    fn files(&self, mut shape: Shape, problems: Vec<Problem>) -> Result<Files> {
        if !problems.is_empty() {
            return Err(Error::Config(problems));
        }
        let paths = self.paths();
        let of =
            |columns: &[Wanted]| Arc::new(Schema::new(columns.iter().map(Wanted::field).collect::<Fields>()));
        let schema = match (self.events, &self.schema) {
            (Some(table), _) => table.schema(),
            (None, Some(_)) => {
                shape.columns = self.declared();
                of(&shape.columns)
            }
            (None, None) => {
                let inputs = paths.list(Tolerate::Nothing)?.inputs;
                shape.inferred = true;
                let native: Option<Vec<Field>> = infer::parquet_fields(&inputs)?;
                shape.columns = match &native {
                    Some(fields) => fields.iter().map(Wanted::like).collect(),
                    None => infer::columns(&inputs, &shape)?,
                };
                native.map_or_else(|| of(&shape.columns), |fields| Arc::new(Schema::new(fields)))
            }
        };
        let fingerprint = self.fingerprint(&shape);
        Ok(Files { paths, shape: Arc::new(shape), schema, fingerprint, found: Arc::default() })
    }

    fn fingerprint(&self, shape: &Shape) -> String {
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
            "decimal_comma": self.decimal_comma,
        });
        settings.to_string()
    }
}
