//! A stand-in for a table. Plans are made once, and each epoch binds the rows behind it.

use std::sync::{Arc, Mutex};

use arrow::array::ArrayRef;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Result, internal_datafusion_err, project_schema};
use datafusion::datasource::{TableType, provider_as_source, source_as_provider};
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, TableProviderFilterPushDown, TableScan};
use datafusion::physical_plan::empty::EmptyExec;

use crate::operator::{self, Plan};
use crate::store::{Find, Keys, Lookup};
use crate::{View, lock};

#[derive(Debug)]
pub struct Slot {
    pub table: String,
    pub view: View,
    schema: SchemaRef,
    rows: Mutex<Option<Arc<dyn TableProvider>>>,
}

impl Slot {
    pub(super) fn new(table: &str, view: View, schema: SchemaRef) -> Arc<Self> {
        Arc::new(Self { table: table.to_owned(), view, schema, rows: Mutex::default() })
    }

    /// `None` leaves it without rows.
    pub(crate) fn bind(&self, rows: Option<Arc<dyn TableProvider>>) {
        *lock(&self.rows) = rows;
    }

    /// Whether it is known to hold no rows in this epoch.
    pub fn is_empty(&self) -> bool {
        lock(&self.rows).is_none()
    }

    /// At least the rows whose `column` holds one of `keys`, which are arrays of text views.
    /// With the column [`crate::Output::indexed`], this costs what it finds and not what is stored.
    pub async fn find(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        column: &str,
        keys: &[ArrayRef],
    ) -> Result<Plan> {
        let rows = lock(&self.rows).clone();
        let Some(lookup) =
            rows.map(|rows| Lookup::new(rows.as_ref(), projection, column)).transpose()?.flatten()
        else {
            return self.scan(state, projection, &[], None).await;
        };
        let (schema, mut wanted) = (lookup.schema(), Keys::default());
        keys.iter().for_each(|keys| wanted.add(keys));
        Ok(operator::plan(Find { lookup, keys: wanted }, schema, Vec::new()))
    }

    /// The same as [`Self::find`], for an operator that learns its keys while it runs. `None` if
    /// there are no rows. The slot must be one of [`View::Previous`].
    pub fn lookup(&self, projection: Option<&Vec<usize>>, column: &str) -> Result<Option<Lookup>> {
        let Some(rows) = lock(&self.rows).clone() else { return Ok(None) };
        let lookup = Lookup::new(rows.as_ref(), projection, column)?;
        lookup.map(Some).ok_or_else(|| internal_datafusion_err!("`{}` is not stored", self.table))
    }

    /// The slot that `scan` reads, if it reads one.
    pub fn behind(scan: &TableScan) -> Option<Arc<Self>> {
        let provider: Arc<dyn std::any::Any + Send + Sync> = source_as_provider(&scan.source).ok()?;
        provider.downcast().ok()
    }
}

/// Starts a plan that reads `table`.
pub fn frame(name: &str, table: Arc<dyn TableProvider>) -> Result<LogicalPlanBuilder> {
    LogicalPlanBuilder::scan(datafusion::sql::TableReference::bare(name), provider_as_source(table), None)
}

#[async_trait]
impl TableProvider for Slot {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let rows = lock(&self.rows).clone();
        match rows {
            Some(rows) => {
                let support = rows.supports_filters_pushdown(&filters.iter().collect::<Vec<_>>())?;
                let taken = filters
                    .iter()
                    .zip(support)
                    .filter(|(_, support)| *support != TableProviderFilterPushDown::Unsupported);
                let taken: Vec<Expr> = taken.map(|(filter, _)| unnormalize_col(filter.clone())).collect();
                rows.scan(
                    state,
                    projection,
                    if rows.get_logical_plan().is_some() { &[] } else { &taken },
                    None,
                )
                .await
            }
            None => Ok(Arc::new(EmptyExec::new(project_schema(&self.schema, projection)?))),
        }
    }

    /// Stored rows can be pruned. A source must deliver and count every record, whatever its readers want.
    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        let support = match self.view {
            View::New => TableProviderFilterPushDown::Unsupported,
            View::Previous | View::Current => TableProviderFilterPushDown::Inexact,
        };
        Ok(vec![support; filters.len()])
    }
}
