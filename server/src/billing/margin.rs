//! The `margin` table, which is worked out whenever it is read.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::datasource::TableType;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::logical_expr::{Expr, ident, lit};
use weir_engine::operator::Plan;
use weir_engine::store::Snapshot;
use weir_engine::{Engine, Error, Result};
use weir_operators::billing::{Instant, Invoice, Month, Number, Rater, Record, Usage, kind, measure};
use weir_operators::record;

use super::adjust::Past;
use super::{Desk, INVOICES};

record! {
    pub struct Margin {
        /// Who pays.
        account: String,
        /// The month in which the period starts.
        period: String,
        /// The period's first instant.
        period_start: Instant,
        /// The next period's first instant.
        period_end: Instant,
        /// `open` or `closed`.
        status: String,
        /// That of `revenue`. Null for an account without a subscription.
        currency: Option<String>,
        /// The period's charges as they are rated now, less its credit notes, before credits and tax.
        revenue: Option<Number>,
        /// The same in US dollars. Null without a `usd_rate`.
        revenue_usd: Option<Number>,
        /// What providers charged for the period's calls, in US dollars.
        cost: Number,
        /// `revenue_usd` less `cost`.
        margin: Option<Number>,
        /// Calls that all of these lack, since they have no cost.
        unpriced_calls: i64,
    }
}

#[derive(Debug)]
pub struct MarginTable;

#[async_trait]
impl TableProvider for MarginTable {
    fn schema(&self) -> SchemaRef {
        Margin::schema()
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
    ) -> datafusion::common::Result<Plan> {
        let parts = state.config().get_extension::<Engine>().zip(state.config().get_extension::<Snapshot>());
        let (engine, snapshot): (Arc<Engine>, _) =
            parts.ok_or_else(|| Error::Internal("a foreign session".into()))?;
        // Whoever may read this table need not be granted those that it is made from.
        let rows = margins(&Desk::at(&engine, snapshot.borrowed()).await?).await?;
        Ok(MemorySourceConfig::try_new_exec(
            &[vec![Margin::to_batch(&rows)?]],
            self.schema(),
            projection.cloned(),
        )?)
    }
}

/// A row for each period with usage, and for each that is subscribed to and has begun.
async fn margins(desk: &Desk) -> Result<Vec<Margin>> {
    let mut usage = Usage::default();
    for table in desk.billed_tables()?.keys() {
        usage.merge(measure(&desk.terms, table, desk.table(table).await?).await?);
    }
    let (pasts, now) = (Past::of_all(desk).await?, Instant::now());
    let mut refunds = HashMap::<(String, String), Number>::new();
    for note in desk.read::<Invoice>(INVOICES, ident("kind").eq(lit(kind::CREDIT_NOTE))).await? {
        *refunds.entry((note.account, note.period)).or_default() += note.subtotal;
    }
    let mut rows = Vec::new();
    for name in desk.terms.accounts.keys().chain(usage.accounts.keys()).collect::<BTreeSet<_>>() {
        let (account, usage, calendar) =
            (desk.terms.accounts.get(name), usage.of(name), desk.terms.calendar(name));
        let used = usage.stretches.iter().filter(|(_, stretch)| stretch.counts.rows != 0);
        let mut months: BTreeSet<Month> = used.filter_map(|(start, _)| calendar.month_of(*start)).collect();
        if let Some(account) = account
            && let Some((first, last)) = account.first_month().zip(calendar.month_of(now.0))
        {
            months.extend(first.through(last).filter(|month| !account.segments(*month).is_empty()));
        }
        for month in months {
            let ((start, end), period) = (calendar.bounds(month), month.to_string());
            let counts = usage.counts((start, end));
            let refunded = refunds.get(&(name.clone(), period.clone())).copied().unwrap_or_default();
            let rater = account.map(|account| Rater { terms: &desk.terms, account, usage });
            let (revenue, revenue_usd) = match rater {
                Some(rater) => revenue(&rater, month, refunded).unzip(),
                None => (Some(Number::ZERO), Some(Some(Number::ZERO))),
            };
            let is_closed = pasts.get(name).is_some_and(|past| past.months.contains(&month));
            rows.push(Margin {
                account: name.clone(),
                period,
                period_start: Instant(start),
                period_end: Instant(end),
                status: if is_closed { "closed" } else { "open" }.into(),
                currency: account.map(|account| account.currency.code.clone()),
                revenue,
                revenue_usd: revenue_usd.flatten(),
                cost: Number(counts.cost),
                margin: revenue_usd.flatten().map(|revenue| revenue - Number(counts.cost)),
                unpriced_calls: counts.unpriced,
            });
        }
    }
    Ok(rows)
}

/// In the account's currency, and in US dollars at each segment's rate. `None` if it is too large.
fn revenue(rater: &Rater, month: Month, refunded: Number) -> Option<(Number, Option<Number>)> {
    const USD_PLACES: u32 = 6;
    let (rated, segments) = (rater.charges(month).ok()?, rater.account.segments(month));
    let in_dollars = segments.iter().enumerate().map(|(index, segment)| {
        let lines = rated.lines.iter().filter(|line| line.charge_start.0 == segment.start);
        let amount: Number = lines.map(|line| line.amount).chain((index == 0).then_some(refunded)).sum();
        Number::ratio(&[amount], &[segment.usd_rate()?], USD_PLACES).ok()
    });
    Some((rated.total() + refunded, in_dollars.sum()))
}
