//! The `window` step.

use arrow::datatypes::DataType;
use async_trait::async_trait;
use datafusion::common::DFSchema;
use datafusion::execution::SessionState;
use datafusion::logical_expr::utils::{columnize_expr, find_aggregate_exprs};
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, ident, lit};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use weir_engine::config::{OneOrMany, Zone};
use weir_engine::pipeline::{Planner, frame};
use weir_engine::sql::{explain, expression, verify};
use weir_engine::{Edge, Error, Output, Problem, Reference, Result, Step, View};

use crate::calendar::{Bound, Period};
use crate::meter::UNPRICED_CALLS;

/// Aggregates standing rows in tumbling windows. Gives `window_start`, `window_end`, then `by` and `select`. Late rows and reversals revise their window, and rows without a time share one whose bounds are null. A window that uses a ledger's `cost` also gives `unpriced_calls`.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Window {
    /// The table to aggregate.
    input: String,
    /// Such as `30s`, `15m`, `1h`, `1d`, `1w` or `1mo`. Weeks start on Monday.
    size: Period,
    /// Whose clocks the windows follow, such as `Europe/Paris`. Defaults to UTC.
    time_zone: Option<Zone>,
    /// The time column. Defaults to `event_time`.
    column: Option<String>,
    /// Columns to group by, or expressions such as `tags['team'] AS team`.
    #[serde(default)]
    by: OneOrMany<String>,
    /// Output columns, each an SQL aggregate such as `sum(cost)`.
    select: IndexMap<String, String>,
}

#[async_trait]
impl Step for Window {
    const TYPE: &'static str = "window";

    fn inputs(&self) -> Result<Vec<Reference>> {
        Ok(vec![Reference::new(&self.input, "input")])
    }

    async fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let rows = frame(&self.input, planner.read(&self.input, View::Current)?)?;
        let (state, schema) = (planner.session().state(), rows.schema().as_ref().clone());
        let mut problems = Vec::new();
        let mut keys: Vec<Expr> = gather(self.bounds(&schema), &mut problems).into_iter().flatten().collect();
        for (index, text) in self.by.0.iter().enumerate() {
            keys.extend(gather(grouping(&state, text, &schema, &["by", &index.to_string()]), &mut problems));
        }
        let mut measures = Vec::new();
        for (name, text) in &self.select {
            measures.extend(gather(measure(&state, &rows, name, text), &mut problems));
        }
        if !problems.is_empty() {
            return Err(Error::Config(problems));
        }
        let uses_cost =
            measures.iter().any(|measure| measure.column_refs().iter().any(|column| column.name == "cost"));
        if uses_cost
            && planner.edge(&self.input)? == Edge::Ledger
            && !self.select.contains_key("unpriced_calls")
        {
            measures.push(measure(&state, &rows, "unpriced_calls", UNPRICED_CALLS)?);
        }
        let plan = aggregate(rows, keys, measures)
            .and_then(LogicalPlanBuilder::build)
            .map_err(|error| explain(error, &["select"]))?;
        verify(&state, &plan, &["by"])?;
        planner.add(Output::new(Edge::Replace, plan)).map(drop)
    }
}

fn gather<T>(result: Result<T>, problems: &mut Vec<Problem>) -> Option<T> {
    let keep = |error| match error {
        Error::Config(found) => problems.extend(found),
        other => problems.push(Problem::new(other.to_string())),
    };
    result.map_err(keep).ok()
}

impl Window {
    fn bounds(&self, schema: &DFSchema) -> Result<[Expr; 2]> {
        let name = self.column.as_deref().unwrap_or("event_time");
        let is_time = |kind: &DataType| matches!(kind, DataType::Timestamp(..));
        if !schema.field_with_unqualified_name(name).is_ok_and(|field| is_time(field.data_type())) {
            let times =
                schema.fields().iter().filter(|field| is_time(field.data_type())).map(|field| field.name());
            let problem =
                Problem::new(format!("`{}` has no time column `{name}`", self.input)).under("column");
            return Err(problem
                .help("make one in an `sql` step, with to_timestamp")
                .suggest(name, times)
                .into());
        }
        let arguments =
            vec![ident(name), lit(self.size.to_string()), lit(self.time_zone.unwrap_or_default().0.name())];
        let bound = |bound: Bound| {
            let function = bound.function();
            function.call(arguments.clone()).alias(function.name())
        };
        Ok([bound(Bound::Start), bound(Bound::End)])
    }
}

/// A column or an expression to group by, named as it was written unless it has an alias.
pub fn grouping(state: &SessionState, text: &str, schema: &DFSchema, key: &[&str]) -> Result<Expr> {
    if schema.has_column_with_unqualified_name(text) {
        return Ok(ident(text).alias(text));
    }
    Ok(match expression(state, text, schema, key)? {
        named @ Expr::Alias(_) => named,
        Expr::Column(column) => ident(&column.name).alias(&column.name),
        other => other.alias(text),
    })
}

fn measure(state: &SessionState, rows: &LogicalPlanBuilder, name: &str, text: &str) -> Result<Expr> {
    let key = ["select", name];
    let measure = expression(state, text, rows.schema(), &key)?.unalias();
    let aggregates = find_aggregate_exprs([&measure]);
    if aggregates.is_empty() {
        let problem = Problem::new(format!("`{text}` is not an aggregate")).under(name).under("select");
        return Err(problem.help("use sum, count, max or the like, or move it to `by`").into());
    }
    let alone = rows.clone().aggregate(Vec::<Expr>::new(), aggregates).and_then(LogicalPlanBuilder::build);
    verify(state, &alone.map_err(|error| explain(error, &key))?, &key)?;
    Ok(measure.alias(name))
}

/// Groups by named `keys`, and gives them followed by `measures`, which may compute with aggregates.
pub fn aggregate(
    rows: LogicalPlanBuilder,
    keys: Vec<Expr>,
    measures: Vec<Expr>,
) -> datafusion::common::Result<LogicalPlanBuilder> {
    let mut columns: Vec<Expr> = keys.iter().map(|key| ident(key.schema_name().to_string())).collect();
    let grouped = rows.aggregate(keys, find_aggregate_exprs(&measures))?;
    for measure in measures {
        columns.push(columnize_expr(measure, grouped.plan())?);
    }
    grouped.project(columns)
}
