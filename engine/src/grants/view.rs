//! A table behind a screen. Its scan is planned apart from the query and has no children, statistics
//! or metrics, so the optimiser cannot move a user's expression past it, nor `EXPLAIN` look inside.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DataType, Fields, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Result, project_schema};
use datafusion::datasource::TableType;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, TableProviderFilterPushDown, cast, ident, lit};
use datafusion::physical_expr::{EquivalenceProperties, Partitioning};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
};

use crate::operator::Plan;
use crate::pipeline::frame;
use crate::store::ShownTable;

#[derive(Debug)]
pub(super) struct Screened {
    name: String,
    rows: Arc<dyn TableProvider>,
    schema: SchemaRef,
    own_rows: Option<Expr>,
}

impl Screened {
    pub fn whole(table: &ShownTable) -> Self {
        let (name, rows) = (table.name.clone(), Arc::clone(&table.rows));
        Self { name, schema: rows.schema(), rows, own_rows: None }
    }

    pub fn for_account(table: &ShownTable, column: &str, account: &str) -> Self {
        let whole = Self::whole(table);
        let fields = whole.schema.fields().iter().filter(|field| table.disclosed.contains(field.name()));
        let schema = Arc::new(Schema::new(fields.cloned().collect::<Fields>()));
        // Compared as numbers, `07` would be the account `7`.
        let is_text = schema.field_with_name(column).is_ok_and(|field| field.data_type().is_string());
        let owner = if is_text { ident(column) } else { cast(ident(column), DataType::Utf8) };
        Self { schema, own_rows: Some(owner.eq(lit(account))), ..whole }
    }
}

/// Whether `test` only compares columns with constants. That cannot fail, and so cannot quote a row.
fn is_silent(test: &Expr) -> bool {
    use Operator::{And, Eq, Gt, GtEq, Lt, LtEq, NotEq, Or};
    let is_plain = |value: &Expr| matches!(value, Expr::Column(_) | Expr::Literal(..));
    match test {
        Expr::BinaryExpr(BinaryExpr { left, op: And | Or, right }) => is_silent(left) && is_silent(right),
        Expr::BinaryExpr(BinaryExpr { left, op: Eq | NotEq | Lt | LtEq | Gt | GtEq, right }) => {
            is_plain(left) && is_plain(right)
        }
        Expr::InList(test) => is_plain(&test.expr) && test.list.iter().all(is_plain),
        Expr::IsNull(value) | Expr::IsNotNull(value) => is_plain(value),
        _ => false,
    }
}

#[async_trait]
impl TableProvider for Screened {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        let support = |test: &&Expr| match is_silent(test) {
            true => TableProviderFilterPushDown::Exact,
            false => TableProviderFilterPushDown::Unsupported,
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Plan> {
        let schema = project_schema(&self.schema, projection)?;
        let mut rows = frame(&self.name, Arc::clone(&self.rows))?;
        let tests = self.own_rows.iter().chain(filters).cloned().map(unnormalize_col);
        if let Some(test) = tests.reduce(Expr::and) {
            rows = rows.filter(test)?;
        }
        rows = rows.project(schema.fields().iter().map(|field| ident(field.name())))?;
        if limit.is_some() {
            rows = rows.limit(0, limit)?;
        }
        let plan = state.create_physical_plan(rows.plan()).await?;
        let properties = Arc::new(PlanProperties::new(
            EquivalenceProperties::new(schema),
            Partitioning::UnknownPartitioning(plan.output_partitioning().partition_count()),
            EmissionType::Incremental,
            Boundedness::Bounded,
        ));
        Ok(Arc::new(TableExec { name: self.name.clone(), plan, properties }))
    }
}

struct TableExec {
    name: String,
    plan: Plan,
    properties: Arc<PlanProperties>,
}

impl fmt::Debug for TableExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TableExec: {}", self.name)
    }
}

impl DisplayAs for TableExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl ExecutionPlan for TableExec {
    fn name(&self) -> &str {
        "TableExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    /// A recursive query runs its scans again.
    fn reset_state(self: Arc<Self>) -> Result<Plan> {
        let plan = datafusion::physical_plan::execution_plan::reset_plan_states(Arc::clone(&self.plan))?;
        Ok(Arc::new(Self { name: self.name.clone(), plan, properties: Arc::clone(&self.properties) }))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.plan.execute(partition, context)
    }
}
