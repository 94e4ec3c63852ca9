//! The meter's plans, as tables. Each asks its inputs for no more columns than its reader needs.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Result, project_schema};
use datafusion::datasource::TableType;
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::expressions::col;
use datafusion::physical_plan::projection::ProjectionExec;
use weir_engine::ledger::CALLS;
use weir_engine::operator::{self, Plan};
use weir_engine::pipeline::Slot;
use weir_engine::store::Lookup;

use super::columns::{CONFLICT, KEY, PARTS, ledger_schema, report_schema, subset};
use super::lineage::{self, Supersede, TRACE};
use super::merge::{self, Merge};
use super::price::Price;
use super::revise::Revise;
use crate::prices::{INPUTS, PriceBook, PricesConfig};

fn has(schema: &SchemaRef, name: &str) -> bool {
    schema.column_with_name(name).is_some()
}

/// A scan of `new`, and a lookup by `key` in `previous`, for the columns that `keep` accepts.
async fn read_reports(
    state: &dyn Session,
    new: &Slot,
    previous: Option<&Arc<Slot>>,
    key: &str,
    keep: impl Fn(&str) -> bool,
) -> Result<(Plan, Option<Lookup>)> {
    let schema = report_schema();
    let columns: Vec<usize> =
        (0..schema.fields().len()).filter(|index| keep(schema.field(*index).name())).collect();
    let earlier = previous.map(|previous| previous.lookup(Some(&columns), key)).transpose()?.flatten();
    Ok((new.scan(state, Some(&columns), &[], None).await?, earlier))
}

/// This epoch's reports, and markers for those that they supersede.
#[derive(Debug)]
pub struct ReportTable {
    pub new: Arc<Slot>,
    pub previous: Option<Arc<Slot>>,
}

#[async_trait]
impl TableProvider for ReportTable {
    fn schema(&self) -> SchemaRef {
        report_schema()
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
        let wanted = project_schema(&self.schema(), projection)?;
        let needed =
            |name: &str| has(&wanted, name) || lineage::NEEDS.contains(&name) || PARTS.contains(&name);
        let (new, earlier) = read_reports(state, &self.new, self.previous.as_ref(), TRACE, needed).await?;
        Ok(operator::plan(Supersede { earlier }, wanted, vec![new]))
    }
}

/// What this epoch appends to the ledger.
pub struct LedgerTable {
    pub new_reports: Arc<Slot>,
    pub previous_reports: Option<Arc<Slot>>,
    pub previous_entries: Arc<Slot>,
    /// Whether calls without a new report may have changed too.
    pub every_call: bool,
    pub prices: PricesConfig,
    pub book: Arc<PriceBook>,
}

impl fmt::Debug for LedgerTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LedgerTable")
    }
}

#[async_trait]
impl TableProvider for LedgerTable {
    fn schema(&self) -> SchemaRef {
        ledger_schema()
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
        let (wanted, every_call) = (project_schema(&self.schema(), projection)?, self.every_call);
        let standing = self.previous_entries.lookup(None, KEY)?;
        let revises = standing.is_some();
        let entries = if revises { self.schema() } else { Arc::clone(&wanted) };
        let used = |name: &str| has(&entries, name) || INPUTS.contains(&name);

        let needed = |name: &str| used(name) || merge::NEEDS.contains(&name);
        let (new, earlier) =
            read_reports(state, &self.new_reports, self.previous_reports.as_ref(), KEY, needed).await?;
        let merged = subset(&self.schema(), |name| {
            used(name) && (has(&report_schema(), name) || [CALLS, CONFLICT].contains(&name))
        });
        let calls = operator::plan(Merge { earlier, every_call, tombstones: revises }, merged, vec![new]);

        let price = Price {
            prices: self.prices.clone(),
            now: chrono::Utc::now().timestamp_micros(),
            book: Some(Arc::clone(&self.book)),
        };
        let fresh = operator::plan(price, Arc::clone(&entries), vec![calls]);
        let Some(standing) = standing else { return Ok(fresh) };
        let changes = operator::plan(Revise { standing, every_call }, Arc::clone(&entries), vec![fresh]);
        let columns =
            wanted.fields().iter().map(|field| Ok((col(field.name(), &entries)?, field.name().clone())));
        Ok(Arc::new(ProjectionExec::try_new(columns.collect::<Result<Vec<_>>>()?, changes)?))
    }
}
