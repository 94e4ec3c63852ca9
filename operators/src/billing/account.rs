//! One account's subscriptions and credits, and how they cut its periods.

use std::fmt::Write;
use std::sync::Arc;

use chrono::NaiveDate;
use weir_engine::store::fingerprint;

use super::config::Customer;
use super::number::Number;
use super::period::{Calendar, Month};
use super::plan::{Currency, Limits, Plan, Version};

#[derive(Debug)]
pub struct Account {
    pub name: String,
    pub customer: Customer,
    pub calendar: Calendar,
    pub currency: Currency,
    /// In order of date, and never overlapping.
    pub(super) subscriptions: Vec<Subscription>,
    /// In the order in which they pay.
    pub(super) credits: Vec<Credit>,
}

#[derive(Debug)]
pub(super) struct Subscription {
    pub plan: Arc<Plan>,
    pub start: NaiveDate,
    pub end: NaiveDate,
    pub discount: Option<Number>,
    pub budget: Option<Number>,
}

#[derive(Debug)]
pub(super) struct Credit {
    pub id: String,
    pub amount: Number,
    pub start: NaiveDate,
    pub expires: NaiveDate,
}

/// The part of a period that one version of one subscription covers.
pub struct Segment<'a> {
    pub start: i64,
    pub end: i64,
    pub(super) days: i64,
    pub(super) period_days: i64,
    pub(super) subscription: &'a Subscription,
    pub(super) version: &'a Version,
}

impl Segment<'_> {
    pub fn usd_rate(&self) -> Option<Number> {
        self.version.usd_rate
    }

    pub(super) fn limits(&self) -> Limits {
        let own = self.version.limits;
        Limits { discount: self.subscription.discount.unwrap_or(own.discount), ..own }
    }
}

impl Account {
    pub fn first_month(&self) -> Option<Month> {
        self.subscriptions.first().map(|first| self.calendar.month_of_day(first.start))
    }

    pub fn segments(&self, month: Month) -> Vec<Segment<'_>> {
        let (first, after) = (self.calendar.first_day(month), self.calendar.first_day(month.next()));
        let mut segments = Vec::new();
        for subscription in &self.subscriptions {
            let versions = &subscription.plan.versions;
            for (index, version) in versions.iter().enumerate() {
                let replaced = versions.get(index + 1).map_or(NaiveDate::MAX, |next| next.from);
                let start = first.max(subscription.start).max(version.from);
                let end = after.min(subscription.end).min(replaced);
                if start < end {
                    segments.push(Segment {
                        start: self.calendar.start_of(start),
                        end: self.calendar.start_of(end),
                        days: (end - start).num_days(),
                        period_days: (after - first).num_days(),
                        subscription,
                        version,
                    });
                }
            }
        }
        segments
    }

    /// The credits that can pay for `month`.
    pub(super) fn credits_for(&self, month: Month) -> impl Iterator<Item = &Credit> {
        let (first, after) = (self.calendar.first_day(month), self.calendar.first_day(month.next()));
        self.credits.iter().filter(move |credit| credit.start < after && credit.expires > first)
    }

    /// When `credit` expires, if that is before `month` ends.
    pub(super) fn expiry_within(&self, credit: &Credit, month: Month) -> Option<i64> {
        (credit.expires < self.calendar.first_day(month.next()))
            .then(|| self.calendar.start_of(credit.expires))
    }

    /// The longest stretch around `instant` in which nothing about rating changes.
    pub(super) fn stretch(&self, instant: i64) -> Option<(i64, i64)> {
        let month = self.calendar.month_of(instant)?;
        let segments = self.segments(month).into_iter().flat_map(|segment| [segment.start, segment.end]);
        let cuts =
            segments.chain(self.credits_for(month).filter_map(|credit| self.expiry_within(credit, month)));
        let narrow = |(start, end): (i64, i64), cut: i64| match cut <= instant {
            true => (start.max(cut), end),
            false => (start, end.min(cut)),
        };
        Some(cuts.fold(self.calendar.bounds(month), narrow))
    }

    /// Changes if the same rows would give `months` other lines.
    pub fn digest(&self, months: impl IntoIterator<Item = Month>) -> String {
        let mut text = format!("{:?}", self.calendar);
        for month in months {
            for Segment { start, end, subscription, version, .. } in self.segments(month) {
                let (plan, discount) = (&subscription.plan.name, subscription.discount);
                write!(text, "{start} {end} {plan} {} {discount:?};", version.digest).ok();
            }
            write!(text, "{month} {:?};", Vec::from_iter(self.credits_for(month))).ok();
        }
        fingerprint([text.as_str()])
    }
}
