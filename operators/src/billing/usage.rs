//! What rows add up to, for each account and each stretch of time in which its terms are the same.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Number;

/// Every time zone's day starts on a multiple of this.
pub(super) const QUARTER_HOUR: i64 = 15 * 60 * 1_000_000;

#[derive(Debug, Default)]
pub struct Usage {
    pub accounts: BTreeMap<String, AccountUsage>,
    /// Rows without an account, by the quarter of an hour that they fall in.
    pub unassigned: BTreeMap<i64, i64>,
    /// Those that have no time either.
    pub adrift: i64,
}

#[derive(Debug, Default)]
pub struct AccountUsage {
    /// By their starts.
    pub stretches: BTreeMap<i64, Stretch>,
    pub untimed: i64,
    /// A row was taken back from a total that cannot subtract it.
    pub(super) needs_recount: bool,
}

/// The `balances` step stores these as JSON.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Stretch {
    pub counts: Counts,
    pub(super) groups: Vec<Group>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Counts {
    pub rows: i64,
    /// What providers charged, in units of the money type.
    pub cost: i128,
    pub unpriced: i64,
    /// Calls that are billed here or elsewhere, and were reported under both.
    pub conflicting: i64,
    /// Events that no meter names. They are not among `rows`.
    pub unmetered: i64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Group {
    pub meter: String,
    /// Of the meter's `grouped_by`.
    pub values: Vec<Option<String>>,
    pub total: Total,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Total {
    pub rows: i64,
    pub state: State,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) enum State {
    #[default]
    Empty,
    Sum(i128),
    /// The greatest time and value. `max` gives every row the same time.
    Greatest(i64, i128),
    /// Digests of the values.
    Unique(BTreeSet<u128>),
}

impl Total {
    pub fn merge(&mut self, other: &Self) {
        self.rows += other.rows;
        match (&mut self.state, &other.state) {
            (State::Sum(sum), State::Sum(more)) => *sum = sum.saturating_add(*more),
            (State::Greatest(time, value), State::Greatest(other_time, other_value)) => {
                (*time, *value) = (*time, *value).max((*other_time, *other_value));
            }
            (State::Unique(seen), State::Unique(more)) => seen.extend(more),
            (_, State::Empty) => {}
            (own, other) => *own = other.clone(),
        }
    }

    pub fn quantity(&self) -> Number {
        match &self.state {
            State::Empty => Number::ZERO,
            State::Sum(value) | State::Greatest(_, value) => Number(*value),
            State::Unique(seen) => Number::whole(seen.len() as i64),
        }
    }
}

impl Counts {
    pub(super) fn add(&mut self, other: Self) {
        self.rows += other.rows;
        self.cost = self.cost.saturating_add(other.cost);
        self.unpriced += other.unpriced;
        self.conflicting += other.conflicting;
        self.unmetered += other.unmetered;
    }
}

impl Stretch {
    pub(super) fn merge(&mut self, other: Self) {
        self.counts.add(other.counts);
        self.groups.extend(other.groups);
        self.groups.sort_by(|a, b| (&a.meter, &a.values).cmp(&(&b.meter, &b.values)));
        self.groups.dedup_by(|later, kept| {
            let is_same = (&later.meter, &later.values) == (&kept.meter, &kept.values);
            if is_same {
                kept.total.merge(&later.total);
            }
            is_same
        });
    }
}

impl AccountUsage {
    /// For an account that has no rows.
    pub fn none() -> &'static Self {
        static NONE: AccountUsage =
            AccountUsage { stretches: BTreeMap::new(), untimed: 0, needs_recount: false };
        &NONE
    }

    pub fn counts(&self, (start, end): (i64, i64)) -> Counts {
        let mut counts = Counts::default();
        self.stretches.range(start..end).for_each(|(_, stretch)| counts.add(stretch.counts));
        counts
    }

    pub(super) fn groups<'a>(
        &'a self,
        meter: &'a str,
        start: i64,
        end: i64,
    ) -> impl Iterator<Item = &'a Group> {
        let groups = self.stretches.range(start..end.max(start)).flat_map(|(_, stretch)| &stretch.groups);
        groups.filter(move |group| group.meter == meter && group.total.rows != 0)
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.untimed += other.untimed;
        self.needs_recount |= other.needs_recount;
        for (start, stretch) in other.stretches {
            self.stretches.entry(start).or_default().merge(stretch);
        }
    }
}

impl Usage {
    pub fn of(&self, account: &str) -> &AccountUsage {
        self.accounts.get(account).unwrap_or(AccountUsage::none())
    }

    pub fn merge(&mut self, other: Self) {
        self.adrift += other.adrift;
        for (quarter, rows) in other.unassigned {
            *self.unassigned.entry(quarter).or_default() += rows;
        }
        for (account, usage) in other.accounts {
            self.accounts.entry(account).or_default().merge(usage);
        }
    }
}
