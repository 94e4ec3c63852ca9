//! The `clickhouse` source: a table or query, whole or by a cursor.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef, TimeUnit};
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::prelude::SessionContext;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::Deserialize;
use weir_engine::config::Duration;
use weir_engine::store::fingerprint;
use weir_engine::{Engine, Error, Problem, Result, Source, SourceConfig};

use super::cursor::Follower;
use super::relation::Relation;
use super::server::{Purpose, Server};
use super::syntax::TableName;
use crate::polled::{self, Feed, Piece};

const MINUTE: Duration = Duration(std::time::Duration::from_mins(1));

/// Reads a ClickHouse table or query. Without a `cursor`, each run replaces the rows of the last.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClickHouseSource {
    /// A `clickhouse` connection of `weir.yaml`.
    connection: String,
    /// `table` or `database.table`.
    table: Option<String>,
    /// A SELECT in ClickHouse's own SQL, in place of `table`.
    query: Option<String>,
    /// A time, date or integer column that grows as rows are inserted. Each run then takes only new rows.
    cursor: Option<String>,
    /// How late a row may be inserted. For a time it is 1m by default, and for an integer 0.
    lag: Option<Lag>,
    /// Whether to go on, with a warning, when rows came later than `lag` allows. They are then never read.
    #[serde(default)]
    skip_late: bool,
    /// How often to look while followed. The default is 10s, or 1m without a cursor.
    every: Option<Duration>,
    #[serde(skip)]
    records: Option<PathBuf>,
}

/// A length of time or a number, as the cursor's type has it.
#[derive(Debug)]
struct Lag(String);

impl FromStr for Lag {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self(text.to_owned()))
    }
}

weir_engine::config_from_text!(Lag);

impl ClickHouseSource {
    async fn relation(&self, session: &SessionContext) -> Result<Relation> {
        let server = Server::named(&*Engine::of(session)?, &self.connection, Purpose::Reading)?;
        match (&self.table, &self.query) {
            (Some(table), None) => {
                Relation::of_table(server, &TableName::parse(table)).await?.ok_or_else(|| {
                    let help = format!("SELECT * FROM contents('{}') lists the tables", self.connection);
                    Problem::new(format!("there is no table `{table}`")).help(help).under("table").into()
                })
            }
            (None, Some(query)) => Relation::of_query(server, query).await.map_err(|error| match error {
                Error::Config(found) => {
                    Error::Config(found.into_iter().map(|one| one.under("query")).collect())
                }
                other => other,
            }),
            _ => Err(Problem::new("give either `table` or `query`").into()),
        }
    }

    fn lag_in_ticks(&self, cursor: &DataType) -> Result<i64, Problem> {
        const DAY: u64 = 86_400_000_000;
        let given = self.lag.as_ref().map(|lag| lag.0.as_str());
        let micros = |default: Duration| {
            let lag = given
                .map_or(Ok(default), str::parse)
                .map_err(|why: String| Problem::new(why).under("lag"))?;
            Ok::<_, Problem>(lag.micros())
        };
        match cursor {
            DataType::Timestamp(TimeUnit::Nanosecond, _) => Ok(micros(MINUTE)? * 1000),
            DataType::Timestamp(..) => micros(MINUTE),
            DataType::Date32 => {
                Ok(micros(Duration(std::time::Duration::ZERO))?.unsigned_abs().div_ceil(DAY) as i64)
            }
            _ if cursor.is_integer() => {
                given.map_or(Some(0), |lag| lag.parse().ok().filter(|lag| *lag >= 0)).ok_or_else(|| {
                    Problem::new("an integer cursor's lag is a number: how far to stay below its greatest")
                        .under("lag")
                })
            }
            _ => Err(Problem::new("a cursor must be a time, a date or an integer of up to 64 bits")
                .under("cursor")),
        }
    }
}

#[async_trait]
impl SourceConfig for ClickHouseSource {
    const TYPE: &'static str = "clickhouse";

    async fn build(self, name: &str, session: &SessionContext) -> Result<Arc<dyn Source>> {
        if let Some(records) = &self.records {
            return polled::records(name, session, records, None).await;
        }
        if self.cursor.is_none() && (self.lag.is_some() || self.skip_late) {
            return Err(Problem::new("`lag` and `skip_late` need a `cursor`").into());
        }
        let relation = self.relation(session).await?;
        relation.check_readable()?;
        let shape = [&self.table, &self.query, &self.cursor].map(|key| key.as_deref().unwrap_or_default());
        let fingerprint = fingerprint(shape);
        let Some(cursor) = &self.cursor else {
            return Ok(polled::source(name, Snapshot { relation, fingerprint }, self.every.or(Some(MINUTE))));
        };
        let names = || relation.columns.iter().map(|column| &column.name);
        let unknown = || {
            Problem::new(format!("there is no column `{cursor}`")).suggest(cursor, names()).under("cursor")
        };
        let index = names().position(|name| name == cursor).ok_or_else(unknown)?;
        let arrow = relation.columns[index].kind.arrow();
        let (lag, skips_late) = (self.lag_in_ticks(&arrow)?, self.skip_late);
        Ok(polled::source(
            name,
            Follower { relation, fingerprint, index, arrow, lag, skips_late },
            self.every,
        ))
    }

    fn for_test(self, records: &Path) -> Self {
        Self { records: Some(records.to_owned()), ..self }
    }
}

struct Snapshot {
    relation: Relation,
    fingerprint: String,
}

impl Feed for Snapshot {
    type Cursor = bool;

    fn schema(&self) -> SchemaRef {
        self.relation.schema()
    }

    fn fingerprint(&self) -> String {
        self.fingerprint.clone()
    }

    fn is_snapshot(&self) -> bool {
        true
    }

    fn after(self: Arc<Self>, was_read: Option<bool>) -> BoxStream<'static, Result<Piece<bool>>> {
        let rows = self.relation.read(&[], None).map_ok(Piece::Rows);
        stream::iter(was_read.map(|_| Ok(Piece::Restart)))
            .chain(rows)
            .chain(stream::iter([Ok(Piece::Cursor(true))]))
            .boxed()
    }
}
