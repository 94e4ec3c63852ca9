//! An account's spend against its budget and credit, period by period.

use std::collections::{BTreeMap, BTreeSet};

use weir_engine::events::Column;
use weir_engine::{Error, Result, hidden};

use super::usage::Stretch;
use super::{Instant, Month, Number, Rater, Record, Spent};
use crate::record;

record! {
    pub struct Balance {
        /// Who pays.
        account: String,
        /// The month in which the period starts.
        period: String,
        /// The period's first instant.
        period_start: Instant,
        /// The next period's first instant.
        period_end: Instant,
        /// An ISO 4217 code.
        currency: String,
        /// The period's charges so far, with its whole fee and minimum, before credits and tax.
        spend: Number,
        /// The part of that which credits pay.
        credit_used: Number,
        /// What the credits can still pay.
        credit_left: Number,
        /// The most that may be spent: the `budget`, or if prepaid the credit, whichever is less. Null for no limit.
        budget: Option<Number>,
        /// `allow`, `degrade` or `deny`.
        state: String,
        /// Calls that `spend` lacks, since they have no cost.
        unpriced_calls: i64,
        weir_key: String,
        /// The period's stretches, as JSON.
        weir_usage: String,
        /// The greatest part of this budget that has been reached, and that before this version of the row.
        weir_reached: Number,
        weir_reached_before: Number,
        weir_entry: Option<i64>,
        weir_sign: i64,
    }
}

record! {
    pub struct Alert {
        /// Who pays.
        account: String,
        /// The month in which the period starts.
        period: String,
        /// The part of the budget that was reached: 0.8 for 80%.
        threshold: Number,
        /// An ISO 4217 code.
        currency: String,
        /// The spend when the alert fired.
        spend: Number,
        /// The most that may be spent.
        budget: Number,
        /// `allow`, `degrade` or `deny`.
        state: String,
    }
}

impl Balance {
    pub fn shown_columns() -> Vec<Column> {
        Self::COLUMNS.iter().filter(|column| !column.name.starts_with(hidden::PREFIX)).copied().collect()
    }

    /// Rows for `months` and for the periods with usage. Any earlier period takes from the credits too.
    pub(super) fn all(rater: &Rater, mut months: BTreeSet<Month>) -> Result<Vec<Self>> {
        let Rater { terms, account, usage } = rater;
        let used = usage.stretches.iter().filter(|(_, stretch)| stretch.counts.rows != 0);
        months.extend(used.filter_map(|(start, _)| account.calendar.month_of(*start)));
        let (mut rows, mut spent, mut rated_until) = (Vec::new(), Spent::default(), account.first_month());
        for month in months {
            let Some(segment) = account.segments(month).pop() else { continue };
            let idle =
                rated_until.into_iter().flat_map(|first| first.through(month)).filter(|idle| *idle < month);
            for idle in idle.filter(|idle| account.credits_for(*idle).next().is_some()) {
                rater.rate(idle, &mut spent).ok();
            }
            rated_until = Some(month.next());
            let (start, end) = account.calendar.bounds(month);
            let stretches = usage.stretches.range(start..end).filter(|(_, stretch)| stretch.counts.rows != 0);
            let stretches: BTreeMap<&i64, &Stretch> = stretches.collect();
            // One account's absurd quantity must not stop the pipeline.
            let rated = rater.rate(month, &mut spent).ok();
            let credit_used =
                -rated.iter().flat_map(|rated| rated.credits()).map(|line| line.amount).sum::<Number>();
            let spend = rated.as_ref().map_or(Number::ZERO, |rated| rated.total() + credit_used);
            let latest = stretches.keys().next_back().map_or(start, |start| **start);
            let credit_left = rater.credit_left(month, latest, &spent);
            let prepaid = segment.subscription.plan.prepaid.then_some(credit_used + credit_left);
            let budget =
                segment.subscription.budget.or(segment.version.budget).into_iter().chain(prepaid).min();
            let reaches = |part: &Number| {
                budget.is_some_and(|budget| {
                    Number::ratio(&[budget, *part], &[], Number::PLACES).is_ok_and(|at| spend >= at)
                })
            };
            let state = match () {
                () if rated.is_none() || reaches(&Number::ONE) => "deny",
                () if reaches(&terms.billing.degrade_at()) => "degrade",
                () => "allow",
            };
            rows.push(Self {
                account: account.name.clone(),
                period: month.to_string(),
                period_start: Instant(start),
                period_end: Instant(end),
                currency: account.currency.code.clone(),
                spend,
                credit_used,
                credit_left,
                budget,
                state: state.into(),
                unpriced_calls: usage.counts((start, end)).unpriced,
                weir_key: account.name.clone(),
                weir_usage: serde_json::to_string(&stretches)
                    .map_err(|error| Error::Internal(error.to_string()))?,
                weir_reached: terms.billing.alert_at().into_iter().filter(reaches).max().unwrap_or_default(),
                weir_sign: 1,
                ..Self::default()
            });
        }
        Ok(rows)
    }

    /// Takes over the alerts that `old` has fired. A higher budget lets those that are no longer reached fire again.
    pub(super) fn follow(&mut self, old: &Self) {
        let is_raised = old.budget.is_some_and(|old| self.budget.is_none_or(|new| new > old));
        self.weir_reached_before =
            if is_raised { old.weir_reached.min(self.weir_reached) } else { old.weir_reached };
        self.weir_reached = self.weir_reached.max(self.weir_reached_before);
    }
}
