//! Outside systems in SQL: table functions over connections, and connections' own tables.
//!
//! DataFusion plans table functions synchronously, so one async pass goes first. It checks the grants,
//! evaluates the arguments and lets each connector discover its columns.

mod call;
mod catalogue;
mod listings;
mod names;
mod sites;
mod using;

use std::ops::{ControlFlow, RangeInclusive};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema};
use datafusion::catalog::{TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::SchemaError;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::datasource::empty::EmptyTable;
use datafusion::error::DataFusionError;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::sql::parser::Statement;
use futures::future::{BoxFuture, try_join_all};

pub use self::call::{Call, moment};
pub(crate) use self::listings::{CONTENTS, Connections};
use self::sites::Site;
use crate::sql::explain;
use crate::{Engine, Error, Principal, Problem, Result};

/// Each round of planning finds at least one more label.
const MOST_LABELS: usize = 64;

type Table = Arc<dyn TableProvider>;

/// A table function whose first argument names a connection.
#[derive(Clone)]
pub struct ConnectionFunction {
    pub name: &'static str,
    /// An example of a call, shown beside a mistake.
    pub usage: &'static str,
    /// How many it takes by position, the connection included.
    pub arguments: RangeInclusive<usize>,
    /// Whether it makes a column of each of [`Call::labels`]. Then `table` is called repeatedly.
    pub has_labels: bool,
    pub table: fn(Call) -> BoxFuture<'static, Result<Table>>,
}

/// Plans users' SQL. Mistakes are [`Error::Config`], placed under `key`.
pub async fn plan(state: &SessionState, mut statement: Statement, key: &[&str]) -> Result<LogicalPlan> {
    let place = |error| match error {
        Error::Config(problems) => Error::Config(
            problems.into_iter().map(|found| key.iter().rev().fold(found, Problem::under)).collect(),
        ),
        other => other,
    };
    if let ControlFlow::Break(problem) = names::walk(&mut statement, &mut using::OuterKeys) {
        return Err(place(problem.into()));
    }
    let mut in_subqueries = names::InSubqueries::default();
    let ControlFlow::Continue(()) = names::walk(&mut statement, &mut in_subqueries);
    let (mut state, reach) = (state.clone(), Reach::of(state)?);
    catalogue::attach(&mut state, &reach, &statement).await.map_err(place)?;
    let sites = sites::find(&mut state, &reach, &mut statement).await.map_err(place)?;
    let (mut labels, mut pending, mut blank) = (Vec::new(), Vec::from_iter(&sites), Vec::new());
    loop {
        let tables = try_join_all(pending.iter().map(|site| site.table(&labels))).await.map_err(place)?;
        for (site, table) in pending.iter().zip(tables) {
            blank.extend(table.schema().fields().is_empty().then_some(&site.name));
            state.register_udtf(&site.name, Arc::new(Found(table)));
        }
        // An answer without records has no columns to go by, so it has whichever are asked for.
        let columns = Fields::from_iter(labels.iter().map(|name| Field::new(name, DataType::Null, true)));
        let empty = Arc::new(Found(Arc::new(EmptyTable::new(Arc::new(Schema::new(columns))))));
        blank.iter().for_each(|name| state.register_udtf(name, Arc::clone(&empty) as _));
        let planned = state.statement_to_plan(statement.clone()).await;
        pending.retain(|site: &&Site| site.function.has_labels);
        let open = Vec::from_iter(pending.iter().map(|site| &site.name).chain(blank.iter().copied()));
        let wanted = match &planned {
            _ if open.is_empty() || labels.len() == MOST_LABELS => Vec::new(),
            Ok(plan) => {
                borrowed(plan, &open)?.into_iter().filter(|name| in_subqueries.0.contains(name)).collect()
            }
            Err(error) => error.iter().filter_map(unknown_column).collect(),
        };
        match wanted.into_iter().find(|name| !labels.contains(name)) {
            Some(label) => labels.push(label),
            None => return planned.map_err(|error| explain(error, key)),
        }
    }
}

/// The outer columns that subqueries over `functions` read. SQL gives a bare name to the inner table first.
fn borrowed(plan: &LogicalPlan, functions: &[&String]) -> Result<Vec<String>> {
    let mut names = Vec::new();
    plan.apply_with_subqueries(|node| {
        let LogicalPlan::Subquery(inner) = node else { return Ok(TreeNodeRecursion::Continue) };
        let reads = |node: &LogicalPlan| {
            let LogicalPlan::TableScan(scan) = node else { return Ok(false) };
            Ok(functions.iter().any(|name| scan.table_name.table().strip_suffix("()") == Some(name.as_str())))
        };
        if inner.subquery.exists(reads)? {
            names.extend(inner.outer_ref_columns.iter().filter_map(|value| match value {
                Expr::OuterReferenceColumn(_, column) => Some(column.name.clone()),
                _ => None,
            }));
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(names)
}

fn unknown_column(error: &DataFusionError) -> Option<String> {
    let DataFusionError::SchemaError(error, _) = error.find_root() else { return None };
    let SchemaError::FieldNotFound { field, .. } = error.as_ref() else { return None };
    Some(field.name.clone())
}

/// An outside system's refusal belongs to the query, and so reaches a remote client too.
pub fn as_query_error(error: Error) -> DataFusionError {
    match error {
        Error::Refused(cause) => DataFusionError::Execution(cause),
        other => other.into(),
    }
}

/// The connections that exist for one session.
struct Reach {
    engine: Arc<Engine>,
    names: Vec<String>,
}

impl Reach {
    fn of(state: &SessionState) -> Result<Self> {
        let found = state.config().get_extension::<Engine>().zip(state.config().get_extension::<Principal>());
        let (engine, principal) = found.ok_or_else(|| Error::Internal("a foreign session".into()))?;
        let names = engine.connections().map(|(name, _)| name).filter(|name| principal.may_reach(name));
        Ok(Self { names: names.map(str::to_owned).collect(), engine })
    }

    fn check(&self, name: &str) -> Result<()> {
        if self.names.iter().any(|known| known == crate::connection::owner(name)) {
            return Ok(());
        }
        let problem = Problem::new(format!("unknown connection `{name}`"))
            .help("connections are named in weir.yaml, and a token needs `--allow connection:NAME`");
        Err(problem.suggest(name, &self.names).into())
    }
}

#[derive(Debug)]
struct Found(Arc<dyn TableProvider>);

impl TableFunctionImpl for Found {
    fn call_with_args(&self, _: TableFunctionArgs) -> Result<Arc<dyn TableProvider>, DataFusionError> {
        Ok(Arc::clone(&self.0))
    }
}
