//! What the steps that keep state share: tables that are planned anew in each epoch, once the
//! keys and times of that epoch's rows are known.

mod arrival;
mod keys;

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimestampMicrosecondType};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{DFSchema, Result, ScalarValue, project_schema};
use datafusion::datasource::TableType;
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlanBuilder, cast, ident, lit, when};
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::execute_stream;
use futures::TryStreamExt;
use weir_engine::events::{CONTENT, EventTable, Type};
use weir_engine::operator::Plan;
use weir_engine::pipeline::{Slot, frame};
use weir_engine::{Edge, Output, Problem, hidden, ledger};

pub use self::arrival::{ARRIVAL, from_plan, in_arrival_order};
pub use self::keys::{KEY, Keys, group_key, match_key};

pub type Rows = LogicalPlanBuilder;

/// The number that the input gave a row which it can take back.
pub const NUMBER: &str = "weir_number";

/// Plans a table's new rows.
#[async_trait]
pub trait Recipe: Send + Sync + 'static {
    /// `None` if there are none. Columns are picked by name, and cast to the table's types.
    async fn rows(&self, epoch: Epoch<'_>) -> Result<Option<Rows>>;
}

/// A table that `recipe` fills. `reads` shows the engine the columns that it may read; a table
/// that it reads more than once in an epoch must be there twice, so that it is staged.
pub fn output(edge: Edge, schema: SchemaRef, reads: Vec<Rows>, recipe: impl Recipe) -> Result<Output> {
    let plan = frame("planned", Arc::new(Planned { schema, recipe: Box::new(recipe) }))?.build()?;
    let hidden_plans = reads.into_iter().map(Rows::build).collect::<Result<_>>()?;
    Ok(Output { hidden_plans, ..Output::new(edge, plan) })
}

struct Planned {
    schema: SchemaRef,
    recipe: Box<dyn Recipe>,
}

impl fmt::Debug for Planned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Planned")
    }
}

#[async_trait]
impl TableProvider for Planned {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let wanted = project_schema(&self.schema, projection)?;
        match self.recipe.rows(Epoch(state)).await? {
            Some(rows) => Epoch(state).plan(conform(rows, &wanted)?).await,
            None => Ok(Arc::new(EmptyExec::new(wanted))),
        }
    }
}

/// Runs the small queries that a recipe needs answered before it can plan.
#[derive(Clone, Copy)]
pub struct Epoch<'a>(pub &'a dyn Session);

impl Epoch<'_> {
    pub async fn run(self, rows: Rows) -> Result<SendableRecordBatchStream> {
        execute_stream(self.plan(rows).await?, self.0.task_ctx())
    }

    /// Optimising is a large part of a small epoch, and these plans gain nothing from a second pass.
    async fn plan(self, rows: Rows) -> Result<Plan> {
        let Some(state) = self.0.as_any().downcast_ref::<SessionState>() else {
            return self.0.create_physical_plan(&rows.build()?).await;
        };
        let mut hasty = state.clone();
        hasty.config_mut().options_mut().optimizer.max_passes = 1;
        state.query_planner().create_physical_plan(&hasty.optimize(&rows.build()?)?, state).await
    }

    pub async fn first_batch(self, rows: Rows) -> Result<Option<RecordBatch>> {
        self.run(rows).await?.try_filter(|batch| std::future::ready(batch.num_rows() > 0)).try_next().await
    }

    pub async fn count(self, rows: Rows) -> Result<usize> {
        self.run(rows.project([lit(true)])?)
            .await?
            .try_fold(0, |count, batch| std::future::ready(Ok(count + batch.num_rows())))
            .await
    }

    /// The value of an aggregate that gives a time.
    pub async fn time(self, rows: Rows, aggregate: Expr) -> Result<Option<i64>> {
        let batch = self.first_batch(rows.aggregate(Vec::<Expr>::new(), [aggregate])?).await?;
        Ok(batch.and_then(|batch| first_time(batch.column(0))))
    }
}

pub fn first_time(column: &dyn Array) -> Option<i64> {
    column.as_primitive_opt::<TimestampMicrosecondType>()?.iter().next().flatten()
}

pub fn scan(slot: &Arc<Slot>) -> Result<Rows> {
    frame(&slot.table, Arc::clone(slot) as _)
}

pub fn names(schema: &Schema) -> Vec<String> {
    schema.fields().iter().map(|field| field.name().clone()).collect()
}

/// Exactly the columns of `schema`, with its types.
pub fn conform(rows: Rows, schema: &Schema) -> Result<Rows> {
    let column =
        |field: &Arc<Field>| cast(ident(field.name()), field.data_type().clone()).alias(field.name());
    rows.project(schema.fields().iter().map(column))
}

/// Adds named columns, in place of any that have their names.
pub fn with_columns(rows: Rows, added: impl IntoIterator<Item = Expr>) -> Result<Rows> {
    let added: Vec<Expr> = added.into_iter().collect();
    let mut kept = names(rows.schema().as_arrow());
    kept.retain(|name| !added.iter().any(|column| column.schema_name().to_string() == *name));
    rows.project(kept.into_iter().map(ident).chain(added))
}

/// The rows of all `parts`, each conformed to `schema`.
pub fn union(parts: impl IntoIterator<Item = Rows>, schema: &Schema) -> Result<Option<Rows>> {
    let mut parts = parts.into_iter().map(|part| conform(part, schema));
    let join = |all: Rows, part: Result<Rows>| all.union(part?.build()?);
    parts.next().map(|first| parts.try_fold(first?, join)).transpose()
}

/// The columns of `schema` and then `added`, as a table stores them.
pub fn schema_with<'a>(schema: &Schema, added: impl IntoIterator<Item = (&'a str, DataType)>) -> SchemaRef {
    let own = schema.fields().iter().map(|field| Field::new(field.name(), field.data_type().clone(), true));
    let added = added.into_iter().map(|(name, kind)| Field::new(name, kind, true));
    Arc::new(Schema::new(own.chain(added).collect::<Vec<_>>()))
}

/// The columns that make a table an updated one.
pub const NUMBERING: [(&str, DataType); 2] =
    [(hidden::ENTRY, DataType::Int64), (hidden::SIGN, DataType::Int64)];

/// `rows` as additions to an updated table.
pub fn added(rows: Rows) -> Result<Rows> {
    with_columns(rows, [lit(ScalarValue::Int64(None)).alias(hidden::ENTRY), lit(1i64).alias(hidden::SIGN)])
}

/// Standing rows of an updated table, as their own retractions.
pub fn retracted(rows: Rows) -> Result<Rows> {
    with_columns(rows, [lit(-1i64).alias(hidden::SIGN)])
}

/// `columns` of a table's new rows with their sign and [`NUMBER`]. A ledger's reversal gets back
/// the quantities of its entry, so that any expression gives the same value for both.
pub fn signed(rows: Rows, edge: Edge, columns: &[String]) -> Result<Rows> {
    let Some((number, sign)) = edge.numbering() else {
        let own = [lit(1i64).alias(hidden::SIGN), lit(ScalarValue::Int64(None)).alias(NUMBER)];
        return rows.project(columns.iter().map(ident).chain(own));
    };
    let mut restored = vec![ident(sign).alias(hidden::SIGN), ident(number).alias(NUMBER)];
    for name in columns {
        let is_numeric = ident(name).get_type(rows.schema())?.is_numeric();
        restored.push(
            match edge == Edge::Ledger && is_numeric && ![ledger::ENTRY, "line"].contains(&&**name) {
                true => when(ident(sign).lt(lit(0i64)), -ident(name)).otherwise(ident(name))?.alias(name),
                false => ident(name),
            },
        );
    }
    rows.project(restored)
}

/// The columns that a table of late rows keeps: all but hidden ones, and a model call's content.
pub fn late_columns(schema: &Schema) -> Vec<String> {
    let mut columns = names(schema);
    let is_calls = columns == names(&EventTable::ModelCalls.schema());
    let is_content = |name: &str| is_calls && CONTENT.iter().any(|column| column.name == name);
    columns.retain(|name| name == hidden::SIGN || !(name.starts_with(hidden::PREFIX) || is_content(name)));
    columns
}

pub fn instant(micros: i64) -> Expr {
    lit(ScalarValue::TimestampMicrosecond(Some(micros), Some("UTC".into())))
}

pub fn shifted(time: Expr, micros: i64) -> Expr {
    cast(cast(time, DataType::Int64) + lit(micros), Type::Time.arrow())
}

/// The time column of `table` that the step's `key` names, in Weir's own type for times.
pub fn time_column(
    table: &str,
    schema: &DFSchema,
    name: Option<&str>,
    key: &str,
) -> weir_engine::Result<Expr> {
    let name = name.unwrap_or("event_time");
    let is_time = |kind: &DataType| matches!(kind, DataType::Timestamp(..));
    if !schema.field_with_unqualified_name(name).is_ok_and(|field| is_time(field.data_type())) {
        let times =
            schema.fields().iter().filter(|field| is_time(field.data_type())).map(|field| field.name());
        let problem = Problem::new(format!("`{table}` has no time column `{name}`")).under(key);
        return Err(problem.help("make one in an `sql` step, with to_timestamp").suggest(name, times).into());
    }
    Ok(ident(name).cast_to(&Type::Time.arrow(), schema)?)
}

/// The type of a column that rows are matched by.
pub fn key_type(table: &str, schema: &Schema, name: &str) -> Result<DataType, Problem> {
    match schema.field_with_name(name).map(Field::data_type) {
        Err(_) => Err(Problem::new(format!("`{table}` has no column `{name}`")).suggest(name, names(schema))),
        Ok(kind) if kind.is_nested() => {
            Err(Problem::new(format!("`{name}` holds several values, so it is no key"))
                .help("pick one in an `sql` step"))
        }
        Ok(kind) => Ok(kind.clone()),
    }
}

/// Refuses names that would clash with a step's own columns, or be hidden with them.
pub fn check_names(names: &[String], key: &str) -> Result<(), Problem> {
    match names.iter().find(|name| name.starts_with(hidden::PREFIX)) {
        Some(name) => {
            Err(Problem::new(format!("`{name}` starts with `{}`, which is Weir's own", hidden::PREFIX))
                .under(key)
                .help("rename the column"))
        }
        None => Ok(()),
    }
}
