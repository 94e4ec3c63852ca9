//! A query over a range of time, as a table of SQL and as a pipeline's source.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Field, Schema, SchemaRef, TimestampMicrosecondType};
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::prelude::SessionContext;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weir_engine::config::{Duration, OneOrMany};
use weir_engine::events::Type;
use weir_engine::outside::moment;
use weir_engine::store::fingerprint;
use weir_engine::{Call, Engine, Problem, Result, Source};

use super::{HOUR, MINUTE, Piece, Pieces, Selection, now, rfc3339};
use crate::net::Endpoint;
use crate::polled::{self, Feed, Scan};

/// A point at `end` belongs to it, and a log entry at `end` does not, as in the services' APIs.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    pub start: i64,
    pub end: i64,
}

pub trait Query: Send + Sync {
    fn endpoint(&self) -> &Endpoint;

    /// Those that it always has, `event_time` first.
    fn columns(&self) -> Vec<Field>;

    fn step(&self) -> Option<i64> {
        None
    }

    /// A function in it whose values would change as the range grows.
    fn needs_whole_range(&self) -> Option<String> {
        None
    }

    /// With a `limit` it may stop after that many rows.
    fn read(self: Arc<Self>, span: Span, selection: Arc<Selection>, limit: Option<usize>) -> Pieces;
}

fn schema(mut columns: Vec<Field>, labels: &[String]) -> SchemaRef {
    columns.extend(labels.iter().map(|label| Field::new(label, Type::Text.arrow(), true)));
    Arc::new(Schema::new(columns))
}

fn checked(start: i64, end: i64) -> Result<Span> {
    if end < start.max(0) {
        let message =
            format!("the range ends at {}, before its start, {}", rfc3339(end), rfc3339(start.max(0)));
        return Err(Problem::new(message).into());
    }
    Ok(Span { start: start.max(0), end })
}

/// The table of `function(connection, query, start, end)`. Without a start, the range is `default_length` long.
pub fn table(call: &Call, query: Arc<dyn Query>, default_length: i64) -> Result<Arc<dyn TableProvider>> {
    let end = call.time(3)?.unwrap_or_else(now);
    let span = checked(call.time(2)?.unwrap_or(end.saturating_sub(default_length)), end)?;
    let columns = query.columns();
    let mut labels = call.labels.clone();
    labels.retain(|label| columns.iter().all(|column| column.name() != label));
    let all = schema(columns, &labels);
    Ok(polled::table(call.connection.clone(), Arc::clone(&all), move |Scan { projection, limit }| {
        let projected = match projection.map(|columns| all.project(&columns)).transpose() {
            Ok(projected) => projected.map_or_else(|| Arc::clone(&all), Arc::new),
            Err(error) => return stream::iter([Err(error.into())]).boxed(),
        };
        scan(Arc::clone(&query), span, Arc::new(Selection::new(projected, &labels)), limit)
    }))
}

/// Under a limit, rows wait until every selected label has been seen: a misspelt one would otherwise
/// pass as a column of nulls.
fn scan(
    query: Arc<dyn Query>,
    span: Span,
    selection: Arc<Selection>,
    limit: Option<usize>,
) -> BoxStream<'static, Result<RecordBatch>> {
    let connection = query.endpoint().name().to_owned();
    let pieces = query.read(span, Arc::clone(&selection), limit.filter(|_| !selection.misses_labels()));
    let (mut held, mut held_rows) = (Vec::new(), 0);
    let batches = pieces.map(Some).chain(stream::iter([None])).flat_map(move |piece| {
        match piece {
            Some(Ok(Piece::Rows(batch))) if limit.is_none_or(|limit| held_rows < limit) => {
                held_rows += batch.num_rows();
                held.push(Ok(batch));
            }
            Some(Ok(_)) => {}
            Some(Err(error)) => return stream::iter(vec![Err(error)]),
            None => {
                let mistake = selection.check_labels(&connection).err();
                return stream::iter(
                    mistake.map_or_else(|| std::mem::take(&mut held), |error| vec![Err(error)]),
                );
            }
        }
        let waits = limit.is_some() && selection.misses_labels();
        stream::iter(if waits { Vec::new() } else { std::mem::take(&mut held) })
    });
    batches.boxed()
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// A connection of `weir.yaml` of this type, or `PROXY/DATASOURCE`.
    connection: String,
    /// The query, in the service's own language.
    query: String,
    /// Where the first run begins: a time, or an expression such as `now() - interval '1 day'`. The default is an hour ago.
    start: Option<String>,
    /// Where to stop. Without it the source goes on with the clock.
    end: Option<String>,
    /// The time between a metric's points. The default is 1m.
    step: Option<Duration>,
    /// Labels that get a column of their own.
    #[serde(default)]
    labels: OneOrMany<String>,
    /// How far to stay behind the clock. What reaches the server later than this is not read. The default is 1m.
    lag: Option<Duration>,
    /// How often a followed pipeline asks for more. The default is 10s.
    every: Option<Duration>,
    #[serde(skip)]
    test_records: Option<PathBuf>,
}

/// Makes a query from a connection's name, the query's text and a step.
type Prepare = fn(&Engine, &str, String, Option<std::time::Duration>) -> Result<Arc<dyn Query>>;

impl Settings {
    pub fn for_test(self, records: &Path) -> Self {
        Self { test_records: Some(records.to_owned()), ..self }
    }

    pub async fn build(
        self,
        name: &str,
        session: &SessionContext,
        prepare: Prepare,
    ) -> Result<Arc<dyn Source>> {
        let step = self.step.map(|step| step.0);
        let query = prepare(&*Engine::of(session)?, &self.connection, self.query.clone(), step)?;
        if let Some(function) = query.needs_whole_range() {
            let problem =
                Problem::new(format!("`{function}()` depends on the whole range, and a source's grows"));
            return Err(problem.under("query").help("give a fixed time, or call it from SQL").into());
        }
        let labels = self.labels.0;
        let schema = schema(query.columns(), &labels);
        let is_taken =
            |label: &&String| schema.fields().iter().filter(|field| field.name() == *label).count() > 1;
        if let Some(label) = labels.iter().find(is_taken) {
            let problem = Problem::new(format!("there is already a column `{label}`")).under("labels");
            return Err(problem.help(format!("a step can read `labels['{label}']`")).into());
        }
        if let Some(records) = &self.test_records {
            return polled::records(name, session, records, Some(schema)).await;
        }
        let end = match &self.end {
            Some(end) => moment(session, end, "end").await?,
            None => i64::MAX,
        };
        let start = match &self.start {
            Some(start) => moment(session, start, "start").await?,
            None => {
                let start = now().min(end).saturating_sub(HOUR);
                start - start % query.step().unwrap_or(1)
            }
        };
        let shape = [self.query, format!("{:?} {labels:?}", query.step())];
        let feed = Range {
            fingerprint: fingerprint(shape.iter().map(String::as_str)),
            span: checked(start, end)?,
            lag: self.lag.map_or(MINUTE, |lag| lag.micros() * 1000),
            query,
            schema,
            labels,
        };
        Ok(polled::source(name, feed, self.every))
    }
}

struct Range {
    query: Arc<dyn Query>,
    schema: SchemaRef,
    labels: Vec<String>,
    fingerprint: String,
    span: Span,
    lag: i64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Cursor {
    /// Everything before this time has been read.
    next: i64,
    /// The time of the oldest row among it, in microseconds.
    oldest: Option<i64>,
}

impl Range {
    fn read(&self, span: Span, limit: Option<usize>) -> Pieces {
        let selection = Selection::new(Arc::clone(&self.schema), &self.labels);
        Arc::clone(&self.query).read(span, Arc::new(selection), limit)
    }
}

#[async_trait]
impl Feed for Range {
    type Cursor = Cursor;

    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn fingerprint(&self) -> String {
        self.fingerprint.clone()
    }

    fn after(self: Arc<Self>, cursor: Option<Cursor>) -> BoxStream<'static, Result<polled::Piece<Cursor>>> {
        let first @ Cursor { next, mut oldest } =
            cursor.unwrap_or(Cursor { next: self.span.start, oldest: None });
        let span = Span { start: next, end: self.span.end.min(now() - self.lag) };
        let pieces = self.read(span, None).map_ok(move |piece| match piece {
            Piece::Rows(batch) => {
                let times = batch.column(0).as_primitive::<TimestampMicrosecondType>();
                oldest = oldest.into_iter().chain(arrow::compute::min(times)).min();
                polled::Piece::Rows(batch)
            }
            Piece::Reached(next) => polled::Piece::Cursor(Cursor { next, oldest }),
        });
        // A start such as `now()` is fixed at once, or each run would move it on.
        stream::iter(cursor.is_none().then_some(Ok(polled::Piece::Cursor(first)))).chain(pieces).boxed()
    }

    /// Retention removes the oldest rows first.
    async fn vanished(&self, cursor: &Cursor) -> Result<Vec<String>> {
        let Some(start) = cursor.oldest.map(|micros| micros * 1000) else { return Ok(Vec::new()) };
        let mut pieces = self.read(Span { start, end: start + 1000 }, Some(1));
        while let Some(piece) = pieces.try_next().await? {
            if matches!(piece, Piece::Rows(_)) {
                return Ok(Vec::new());
            }
        }
        Ok(vec![format!("what `{}` had at {}", self.query.endpoint().name(), rfc3339(start))])
    }
}
