//! The books: invoices that are drafted from one snapshot of the stored tables and never change.

mod adjust;
mod blockers;
mod books;
mod credit_note;
mod draft;
mod explain;
pub mod export;
mod issue;
mod margin;
pub mod reconcile;
pub mod stripe;

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::logical_expr::{Expr, ident, lit};
use datafusion::prelude::{DataFrame, SessionContext};
use datafusion::sql::TableReference;
use weir_engine::store::{Snapshot, Store, StoredTable};
use weir_engine::{Engine, Error, Principal, Problem, Registry, Result, reference};
use weir_operators::billing::{Alert, Balance, Invoice, Line, Record, Terms};

pub use self::blockers::{Blocker, Cause};
pub use self::books::{Books, INVOICES, LINES, Waiver};
pub use self::draft::{Document, Draft};
pub use self::explain::Explanation;

pub(crate) fn register(registry: &mut Registry) {
    registry.connection::<stripe::StripeConnection>();
    registry.sink::<stripe::StripeSink>();
    registry.view("margin", "plans", Arc::new(margin::MarginTable));
}

pub(crate) fn table_reference() -> String {
    let tables = [
        (INVOICES, Invoice::COLUMNS),
        (LINES, Line::COLUMNS),
        ("margin", margin::Margin::COLUMNS),
        ("balances", &Balance::shown_columns()),
        ("balances_alerts", Alert::COLUMNS),
        (books::WAIVERS, Waiver::COLUMNS),
        (books::CLOSINGS, books::Closing::COLUMNS),
        (stripe::EVENTS, stripe::Event::COLUMNS),
    ];
    tables.map(|(name, columns)| reference::columns(name, columns)).concat()
}

/// One snapshot, and the terms to rate it by.
pub struct Desk {
    pub session: SessionContext,
    pub terms: Arc<Terms>,
    engine: Engine,
    snapshot: Arc<Snapshot>,
}

impl Desk {
    pub async fn open(engine: &Engine, store: &Store) -> Result<Self> {
        Self::at(engine, store.snapshot()?).await
    }

    async fn at(engine: &Engine, snapshot: Snapshot) -> Result<Self> {
        let session = engine.session(&Principal::local(), snapshot)?;
        let snapshot = session.copied_config().get_extension::<Snapshot>();
        let snapshot = snapshot.ok_or_else(|| Error::Internal("a session without a snapshot".into()))?;
        let terms = Arc::new(Terms::load(engine, &session).await?);
        Ok(Self { session, terms, engine: engine.clone(), snapshot })
    }

    /// The rows of one of the books' tables that pass `filter`. None before the first commit.
    pub async fn read<T: Record>(&self, table: &str, filter: Expr) -> Result<Vec<T>> {
        match self.snapshot.stored(table).is_some_and(|stored| stored.manifest().is_journal()) {
            true => T::collect(self.table(table).await?.filter(filter)?).await,
            false => Ok(Vec::new()),
        }
    }

    pub async fn invoice(&self, number: &str) -> Result<Invoice> {
        let unknown =
            Problem::new(format!("there is no invoice `{number}`")).help("`weir bill show` lists them");
        Ok(self.read(INVOICES, ident("number").eq(lit(number))).await?.pop().ok_or(unknown)?)
    }

    pub async fn lines_of(&self, number: &str) -> Result<Vec<Line>> {
        let mut lines: Vec<Line> = self.read(LINES, ident("number").eq(lit(number))).await?;
        lines.sort_by_key(|line| line.line);
        Ok(lines)
    }

    async fn table(&self, name: &str) -> Result<DataFrame> {
        Ok(self.session.table(TableReference::bare(name)).await?)
    }

    /// The tables that plans charge for, and that of model calls if there is one.
    fn billed_tables(&self) -> Result<BTreeMap<&str, StoredTable<'_>>> {
        let calls = Some(self.terms.calls_table()).filter(|table| self.snapshot.stored(table).is_some());
        let find = |name| match self.snapshot.stored(name) {
            None => Err(Error::Refused(format!(
                "a plan charges for `{name}`, and no pipeline has stored that table in this data folder; \
                 see `weir run` and --data"
            ))),
            Some(table) if table.is_trimmed() => Err(Error::Refused(format!(
                "`{name}` has lost its old rows to `retain`, so it cannot be billed from"
            ))),
            Some(table) => Ok((name, table)),
        };
        self.terms.charged_tables().into_iter().chain(calls).map(find).collect()
    }
}
