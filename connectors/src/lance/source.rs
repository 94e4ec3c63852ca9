//! The `lance` source: a dataset, and then what later versions append.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, ident};
use datafusion::prelude::SessionContext;
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use lance::Dataset;
use schemars::JsonSchema;
use serde::Deserialize;
use weir_engine::config::{ConfigPath, Duration, OneOrMany};
use weir_engine::store::fingerprint;
use weir_engine::{Engine, Error, Problem, Result, Source, SourceConfig, sql};

use super::history::{self, Mark, Unread};
use super::place::{Place, Version};
use super::table::Table;
use crate::polled::{self, Feed, Piece};

/// Fragments are read together up to so many rows, and an epoch can end after each such run.
const RUN_ROWS: usize = 1 << 20;
const SECOND: Duration = Duration(std::time::Duration::from_secs(1));

/// Reads a Lance dataset. A later run takes what was appended, or starts again if rows were changed.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LanceSource {
    /// The dataset's folder, or `s3://BUCKET/KEY`.
    path: ConfigPath,
    /// For an `s3://` path, an `s3` connection of `weir.yaml`.
    connection: Option<String>,
    /// A version's number or a tag. The default is the latest.
    version: Option<Version>,
    /// The columns to read. The default is all.
    #[serde(default)]
    columns: OneOrMany<String>,
    /// An SQL condition that rows must meet.
    #[serde(rename = "where")]
    condition: Option<String>,
    /// How often to look for a new version while followed. The default is 1s, or 10s on S3.
    every: Option<Duration>,
    #[serde(skip)]
    records: Option<PathBuf>,
}

#[async_trait]
impl SourceConfig for LanceSource {
    const TYPE: &'static str = "lance";

    async fn build(self, name: &str, session: &SessionContext) -> Result<Arc<dyn Source>> {
        if let Some(records) = &self.records {
            return polled::records(name, session, records, None).await;
        }
        let place = Place::for_reading(&*Engine::of(session)?, self.connection.as_deref(), &self.path)?;
        let table = Table::of(&place, place.open(self.version.as_ref()).await?).await?;
        let all = Schema::clone(&table.schema);
        let index = |name: &String| {
            let known = all.fields().iter().map(|field| field.name());
            let unknown = |_| Problem::new(format!("there is no column `{name}`")).suggest(name, known);
            all.index_of(name).map_err(|error| unknown(error).under("columns"))
        };
        let chosen: Vec<usize> = self.columns.0.iter().map(index).collect::<Result<_, _>>()?;
        let schema = Arc::new(if chosen.is_empty() { all.clone() } else { all.project(&chosen)? });
        let (mut state, all) = (session.state(), DFSchema::try_from(all)?);
        let condition = self.condition.as_deref().map(|text| sql::expression(&state, text, &all, &["where"]));
        let fingerprint = fingerprint(self.columns.0.iter().chain(&self.condition).map(String::as_str));
        let every = self.every.or(place.uri.starts_with("file").then_some(SECOND));
        // One partition keeps the rows in their order.
        state.config_mut().options_mut().execution.target_partitions = 1;
        let (session, condition) = (SessionContext::new_with_state(state), condition.transpose()?);
        let versions = Versions { table, session, pinned: self.version, schema, condition, fingerprint };
        Ok(polled::source(name, versions, every))
    }

    fn for_test(self, records: &Path) -> Self {
        Self { records: Some(records.to_owned()), ..self }
    }
}

struct Versions {
    table: Table,
    session: SessionContext,
    pinned: Option<Version>,
    schema: SchemaRef,
    condition: Option<Expr>,
    fingerprint: String,
}

type Pieces = BoxStream<'static, Result<Piece<Mark>>>;

impl Versions {
    async fn pieces(self: Arc<Self>, mark: Option<Mark>) -> Result<Pieces> {
        let gone = || Error::Unavailable(format!("{} is gone", self.table.place));
        let latest = self.table.place.find(self.pinned.as_ref()).await?.ok_or_else(gone)?;
        let unread = match &mark {
            Some(mark) => history::since(&self.table.place, mark, &latest).await?,
            None => None,
        };
        let restart = (mark.is_some() && unread.is_none()).then_some(Ok(Piece::Restart));
        let runs = unread.unwrap_or_else(|| vec![(latest, 0)]).into_iter().flat_map(runs);
        let pieces = stream::iter(Vec::from_iter(runs))
            .flat_map(move |(dataset, run)| Arc::clone(&self).read(dataset, run).try_flatten_stream());
        Ok(stream::iter(restart).chain(pieces).boxed())
    }

    async fn read(self: Arc<Self>, dataset: Arc<Dataset>, run: Range<usize>) -> Result<Pieces> {
        let cursor = stream::iter([Ok(Piece::Cursor(Mark::of(&dataset, run.end)))]);
        if run.is_empty() {
            return Ok(cursor.boxed());
        }
        let table = Table { dataset, fragments: Some(run), ..self.table.clone() };
        let mut rows = self.session.read_table(Arc::new(table))?;
        if let Some(condition) = &self.condition {
            rows = rows.filter(condition.clone())?;
        }
        let batches = rows
            .select(self.schema.fields().iter().map(|field| ident(field.name())))?
            .execute_stream()
            .await?;
        Ok(batches.map_ok(Piece::Rows).err_into().chain(cursor).boxed())
    }
}

/// The last may be empty, so that a version without new rows still moves the cursor.
fn runs((dataset, mut start): Unread) -> Vec<(Arc<Dataset>, Range<usize>)> {
    let (mut runs, mut rows, all) = (Vec::new(), 0, dataset.fragments().len());
    for (index, fragment) in dataset.fragments().iter().enumerate().skip(start) {
        rows += fragment.physical_rows.unwrap_or(RUN_ROWS);
        if rows >= RUN_ROWS {
            runs.push((Arc::clone(&dataset), start..index + 1));
            (start, rows) = (index + 1, 0);
        }
    }
    runs.push((dataset, start..all));
    runs
}

#[async_trait]
impl Feed for Versions {
    type Cursor = Mark;

    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn fingerprint(&self) -> String {
        self.fingerprint.clone()
    }

    fn after(self: Arc<Self>, mark: Option<Mark>) -> Pieces {
        self.pieces(mark).try_flatten_stream().boxed()
    }
}
