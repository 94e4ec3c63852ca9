//! Prepaid credits pay a period's charges.

use std::collections::BTreeMap;

use super::documents::{Line, kind};
use super::number::{Number, TooLarge};
use super::period::{Instant, Month};
use super::rating::{Rated, Rater};

/// What each of an account's credits has paid so far, by id.
#[derive(Debug, Clone, Default)]
pub struct Spent(BTreeMap<String, Number>);

impl Spent {
    /// Takes note of `line`, if it is a credit or corrects one.
    pub fn add(&mut self, line: &Line) {
        if let (kind::CREDIT, Some(id)) = (line.nature(), &line.charge) {
            *self.0.entry(id.clone()).or_default() += -line.amount;
        }
    }

    fn left(&self, credit: &super::account::Credit) -> Number {
        (credit.amount - self.0.get(&credit.id).copied().unwrap_or_default()).max(Number::ZERO)
    }
}

impl Rater<'_> {
    /// A period's charges and the credits that pay them, which are added to `spent`.
    pub fn rate(&self, month: Month, spent: &mut Spent) -> Result<Rated, TooLarge> {
        let mut rated = self.charges(month)?;
        let (charges, mut paid) = (rated.total(), Number::ZERO);
        let (start, end) = self.account.calendar.bounds(month);
        for credit in self.account.credits_for(month) {
            let payable = match self.account.expiry_within(credit, month) {
                Some(expiry) => charges.min(self.charges_before(month, expiry)?.total()),
                None => charges,
            };
            let amount = spent.left(credit).min(payable - paid);
            if amount > Number::ZERO {
                let line = Line {
                    kind: kind::CREDIT.into(),
                    description: format!("Prepaid credit: {}", credit.id),
                    charge: Some(credit.id.clone()),
                    charge_start: Instant(start),
                    charge_end: Instant(end),
                    amount: -amount,
                    ..Line::default()
                };
                spent.add(&line);
                rated.lines.push(line);
                paid += amount;
            }
        }
        Ok(rated)
    }

    /// What is left of the credits that can still pay for usage at `instant` in `month`.
    pub(super) fn credit_left(&self, month: Month, instant: i64, spent: &Spent) -> Number {
        let is_valid =
            |credit: &&_| self.account.expiry_within(credit, month).is_none_or(|end| instant < end);
        self.account.credits_for(month).filter(is_valid).map(|credit| spent.left(credit)).sum()
    }
}
