//! The `sql` step.

mod linear;

use std::sync::Arc;

use arrow::datatypes::DataType;
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::DataFusionError;
use datafusion::execution::FunctionRegistry;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::TableReference;
use datafusion::sql::parser::{DFParser, Statement};
use datafusion::sql::resolve::resolve_table_references;
use datafusion::sql::sqlparser::ast::{self, Visit, Visitor};
use schemars::JsonSchema;
use serde::Deserialize;
use weir_engine::pipeline::{Planner, Slot, frame};
use weir_engine::sql::{analyse, explain, verify};
use weir_engine::{Edge, Output, Problem, Reference, Result, Step, View, outside};

const QUERY: &[&str] = &["query"];
const INPUT: &str = "input";
/// Any other name before a dot is a connection's.
const OWN: [&str; 2] = ["datafusion", "public"];

/// Runs a query over the pipeline's tables, other pipelines' stored tables, `file('path')` and connections. A query that takes appended rows one at a time sees only the new ones. Any other is computed again from all standing rows, and its output is replaced.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sql {
    /// One `SELECT`, in DataFusion's dialect, with JSON functions and the `->` and `->>` operators.
    query: String,
    /// A table that the query may call `input`.
    input: Option<String>,
}

#[async_trait]
impl Step for Sql {
    const TYPE: &'static str = "sql";

    fn inputs(&self) -> Result<Vec<Reference>> {
        let mut inputs: Vec<Reference> =
            self.input.iter().map(|table| Reference::new(table, INPUT)).collect();
        for (name, within) in tables_in(&self.statement()?)? {
            if self.input.as_ref().is_none_or(|input| name != *input && name != INPUT) {
                inputs.push(Reference {
                    table: name,
                    place: Problem { within, ..Problem::default() }.under("query"),
                });
            }
        }
        Ok(inputs)
    }

    async fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let tables: Vec<String> = self.inputs()?.into_iter().map(|input| input.table).collect();
        let whole = self.plan_over(planner, &tables, View::Current).await?;
        verify(&planner.session().state(), &whole, QUERY)?;
        let edges = tables.iter().map(|table| planner.edge(table)).collect::<Result<Vec<_>>>()?;
        let shape = Shape::of(&whole)?;
        if shape.reads_outside {
            planner.reads_outside();
        }
        if let ([table], [Edge::Ledger], true) = (&tables[..], &edges[..], shape.is_row_wise)
            && let Some(plan) = linear::over_entries(&whole, frame(table, planner.read(table, View::New)?)?)?
        {
            planner.add(Output::new(Edge::Ledger, plan))?;
            planner.derives("", &whole);
            return Ok(());
        }
        let output = match shape.is_row_wise && edges.iter().all(|edge| *edge == Edge::Append) {
            true => Output::new(Edge::Append, self.plan_over(planner, &tables, View::New).await?),
            false => Output::new(Edge::Replace, whole.clone()),
        };
        planner.add(output)?;
        planner.derives("", &whole);
        Ok(())
    }
}

impl Sql {
    fn statement(&self) -> Result<Statement> {
        let mut statements = DFParser::parse_sql(&self.query).map_err(|error| explain(error, QUERY))?;
        match (statements.pop_front(), statements.is_empty()) {
            (Some(Statement::Statement(query)), true) if matches!(*query, ast::Statement::Query(_)) => {
                Ok(Statement::Statement(query))
            }
            _ => Err(not_a_select()),
        }
    }

    /// The tables stand in the session's catalogue only while the query is planned.
    async fn plan_over(
        &self,
        planner: &mut Planner<'_>,
        tables: &[String],
        view: View,
    ) -> Result<LogicalPlan> {
        let session = planner.session().clone();
        let names = tables
            .iter()
            .map(|table| (table.as_str(), table))
            .chain(self.input.iter().map(|table| (INPUT, table)));
        let mut displaced: Vec<(TableReference, Option<Arc<dyn TableProvider>>)> = Vec::new();
        for (name, table) in names {
            let name = TableReference::bare(name);
            displaced.push((name.clone(), session.deregister_table(name.clone())?));
            session.register_table(name, planner.read(table, view)?)?;
        }
        let plan = outside::plan(&session.state(), self.statement()?, QUERY).await;
        for (name, table) in displaced.into_iter().rev() {
            session.deregister_table(name.clone())?;
            table.map(|table| session.register_table(name, table)).transpose()?;
        }
        match plan? {
            LogicalPlan::Ddl(_) | LogicalPlan::Dml(_) => Err(not_a_select()),
            plan => Ok(json_as_text(with_settled_types(plan, &session.state()), &session)?),
        }
    }
}

/// Mistakes are left to `verify`.
fn with_settled_types(plan: LogicalPlan, state: &datafusion::execution::SessionState) -> LogicalPlan {
    let types =
        |plan: &LogicalPlan| Vec::from_iter(plan.schema().iter().map(|(_, field)| field.data_type().clone()));
    let analysed = analyse(state, plan.clone());
    analysed.ok().filter(|analysed| types(analysed) != types(&plan)).unwrap_or(plan)
}

fn not_a_select() -> weir_engine::Error {
    Problem::new("a step's query is one SELECT").under("query").help("sinks do the writing").into()
}

/// `->` gives a union of types, which no file format holds. Such a column becomes JSON text.
pub fn json_as_text(
    plan: LogicalPlan,
    functions: &dyn FunctionRegistry,
) -> Result<LogicalPlan, DataFusionError> {
    let is_union = |kind: &DataType| matches!(kind, DataType::Union(..));
    if !plan.schema().fields().iter().any(|field| is_union(field.data_type())) {
        return Ok(plan);
    }
    let to_text = functions.udf("json_union_to_text")?;
    let convert = |(table, field): (Option<&TableReference>, &arrow::datatypes::FieldRef)| match Expr::from((
        table, field,
    )) {
        column if is_union(field.data_type()) => to_text.call(vec![column]).alias(field.name()),
        column => column,
    };
    let columns: Vec<Expr> = plan.schema().iter().map(convert).collect();
    LogicalPlanBuilder::from(plan).project(columns)?.build()
}

type Named = (String, Option<(usize, usize)>);

/// The tables that a query names, with their places. Table functions and `WITH` names are not tables.
fn tables_in(statement: &Statement) -> Result<Vec<Named>> {
    struct Finder(Vec<Named>);
    impl Visitor for Finder {
        type Break = ();
        fn pre_visit_table_factor(&mut self, factor: &ast::TableFactor) -> std::ops::ControlFlow<()> {
            if let ast::TableFactor::Table { name, args: None, .. } = factor
                && let Some(name) = name.0.last().and_then(|part| part.as_ident())
            {
                let text =
                    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_lowercase() };
                self.0.push((text, Some((name.span.start.line as usize, name.span.start.column as usize))));
            }
            std::ops::ControlFlow::Continue(())
        }
    }
    let mut finder = Finder(Vec::new());
    if let Statement::Statement(query) = statement {
        let _ = query.visit(&mut finder);
    }
    let (tables, _) = resolve_table_references(statement, true)?;
    let own = tables
        .iter()
        .filter(|table| table.catalog().or(table.schema()).is_none_or(|first| OWN.contains(&first)));
    let mut unseen: std::collections::HashSet<&str> = own.map(TableReference::table).collect();
    finder.0.retain(|(name, _)| unseen.remove(name.as_str()));
    Ok(finder.0)
}

struct Shape {
    /// Each output row comes from one input row alone, so new rows can be taken on their own.
    is_row_wise: bool,
    reads_outside: bool,
}

impl Shape {
    fn of(plan: &LogicalPlan) -> Result<Self> {
        let mut shape = Self { is_row_wise: true, reads_outside: false };
        plan.apply_with_subqueries(|node| {
            use LogicalPlan::{Filter, Projection, SubqueryAlias, TableScan, Union, Unnest};
            let is_outside = matches!(node, TableScan(scan) if Slot::behind(scan).is_none());
            shape.reads_outside |= is_outside;
            shape.is_row_wise &= !is_outside
                && matches!(
                    node,
                    Projection(_) | Filter(_) | SubqueryAlias(_) | Union(_) | Unnest(_) | TableScan(_)
                );
            node.apply_subqueries(|_| {
                shape.is_row_wise = false;
                Ok(TreeNodeRecursion::Continue)
            })
        })?;
        Ok(shape)
    }
}
