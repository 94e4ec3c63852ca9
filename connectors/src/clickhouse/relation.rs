//! A table or query on the server, whose columns are known.

use std::fmt;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::datasource::TableType;
use datafusion::error::DataFusionError;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown};
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt, stream};
use weir_engine::operator::Plan;
use weir_engine::{Error, Problem, Result};

use super::kind::{Kind, Shape};
use super::server::Server;
use super::syntax::{self, TableName};
use super::values::{self, Misfit};
use super::{filter, guard};
use crate::polled;

const COUNTED_BATCH: usize = 65_536;

#[derive(Clone)]
pub struct Column {
    pub name: String,
    pub kind: Kind,
}

impl Column {
    /// Without an alias, which would hide the stored column from a condition.
    pub fn selected(&self) -> String {
        self.kind.for_arrow(&syntax::name(&self.name))
    }
}

#[derive(Clone)]
pub struct Relation {
    pub server: Arc<Server>,
    /// What follows `FROM`.
    pub from: String,
    pub columns: Vec<Column>,
    /// Whether a row may be replaced by a later one with its key.
    pub is_revised: bool,
}

impl Relation {
    pub async fn of_query(server: Arc<Server>, sql: &str) -> Result<Self> {
        // The line end closes a trailing comment.
        let from = format!("({}\n)", sql.trim().trim_end_matches(|c: char| c == ';' || c.is_whitespace()));
        let select = format!("SELECT * FROM {from}");
        guard::check(&server, &select).await?;
        let described = server.rows(&format!("DESCRIBE ({select})")).await?;
        let columns = described.into_iter().map(|[name, kind]| Column { name, kind: Kind::parse(&kind) });
        Ok(Self { server, from, columns: columns.collect(), is_revised: false })
    }

    pub async fn of_table(server: Arc<Server>, name: &TableName) -> Result<Option<Self>> {
        let found = name.in_system();
        let sql = format!(
            "SELECT name, type, (SELECT any(engine) FROM system.tables WHERE {found}) FROM system.columns \
             WHERE {found} AND default_kind != 'EPHEMERAL' ORDER BY position"
        );
        let described = server.rows(&sql).await?;
        let Some([_, _, engine]) = described.first() else { return Ok(None) };
        // Until parts are merged, such a table holds every version of a row.
        let is_revised = engine.ends_with("ReplacingMergeTree");
        let from = format!("{}{}", name.sql(), if is_revised { " FINAL" } else { "" });
        let columns = described.into_iter().map(|[name, kind, _]| Column { name, kind: Kind::parse(&kind) });
        Ok(Some(Self { server, from, columns: columns.collect(), is_revised }))
    }

    pub fn select(&self, values: &str, conditions: &[String]) -> String {
        let clause = if conditions.is_empty() { "" } else { " WHERE " };
        format!("SELECT {values} FROM {}{clause}{}", self.from, conditions.join(" AND "))
    }

    pub fn check_readable(&self) -> Result<()> {
        match self.columns.iter().find(|column| column.kind.holds(|shape| matches!(shape, Shape::State))) {
            Some(Column { name, .. }) => {
                Err(Problem::new(format!("`{name}` holds the states of an aggregate"))
                    .help("finish them in ClickHouse's own SQL, with a function such as sumMerge")
                    .into())
            }
            None => Ok(()),
        }
    }

    fn statement(&self, conditions: &[String], limit: Option<usize>) -> String {
        if self.columns.is_empty() {
            return self.select("toString(count())", conditions);
        }
        let values = Vec::from_iter(self.columns.iter().map(Column::selected)).join(", ");
        self.select(&values, conditions) + &limit.map(|rows| format!(" LIMIT {rows}")).unwrap_or_default()
    }

    pub fn read(
        &self,
        conditions: &[String],
        limit: Option<usize>,
    ) -> BoxStream<'static, Result<RecordBatch>> {
        let (server, sql) = (Arc::clone(&self.server), self.statement(conditions, limit));
        let (columns, schema) = (self.columns.clone(), self.schema());
        if columns.is_empty() {
            let counted = async move {
                let [count] = server.numbers(&sql).await?;
                let count = usize::try_from(count.unwrap_or(0)).unwrap_or(0).min(limit.unwrap_or(usize::MAX));
                Ok::<_, Error>(stream::iter(rows_without_columns(schema, count)))
            };
            return counted.try_flatten_stream().boxed();
        }
        let conform = move |batch: Result<RecordBatch>| -> Result<RecordBatch> {
            let batch = batch?;
            let arrays = columns.iter().zip(batch.columns()).map(|(Column { name, kind }, array)| {
                values::received(array, kind)
                    .map_err(|Misfit(why)| Error::Refused(format!("ClickHouse's column `{name}` {why}")))
            });
            Ok(RecordBatch::try_new(Arc::clone(&schema), arrays.collect::<Result<_>>()?)?)
        };
        server.stream(sql).map(conform).boxed()
    }
}

fn rows_without_columns(schema: SchemaRef, count: usize) -> impl Iterator<Item = Result<RecordBatch>> {
    (0..count).step_by(COUNTED_BATCH).map(move |start| {
        let options = RecordBatchOptions::new().with_row_count(Some(COUNTED_BATCH.min(count - start)));
        Ok(RecordBatch::try_new_with_options(Arc::clone(&schema), Vec::new(), &options)?)
    })
}

impl fmt::Debug for Relation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "clickhouse {}", self.server.name())
    }
}

#[async_trait]
impl TableProvider for Relation {
    fn schema(&self) -> SchemaRef {
        let fields = self.columns.iter().map(|column| Field::new(&column.name, column.kind.arrow(), true));
        Arc::new(Schema::new(fields.collect::<Fields>()))
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>, DataFusionError> {
        let support = |filter: &&Expr| match filter::condition(filter, &self.columns) {
            Some(_) => TableProviderFilterPushDown::Exact,
            None => TableProviderFilterPushDown::Unsupported,
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Plan, DataFusionError> {
        let conditions: Option<Vec<String>> =
            filters.iter().map(|filter| filter::condition(filter, &self.columns)).collect();
        let conditions =
            conditions.ok_or_else(|| Error::Internal("a filter has no ClickHouse form".into()))?;
        let mut projected = self.clone();
        if let Some(indexes) = projection {
            projected.columns = indexes.iter().map(|index| self.columns[*index].clone()).collect();
        }
        projected.check_readable()?;
        let description = format!("{self:?}: {}", projected.statement(&conditions, limit));
        let rows =
            polled::table(description, projected.schema(), move |_| projected.read(&conditions, limit));
        rows.scan(state, None, &[], limit).await
    }
}
