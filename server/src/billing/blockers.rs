//! Reasons why an invoice may be wrong, and so is not issued.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::str::FromStr;

use datafusion::functions_aggregate::expr_fn::min;
use datafusion::logical_expr::{cast, ident, lit};
use datafusion::prelude::DataFrame;
use weir_engine::Result;
use weir_engine::events::Type;
use weir_engine::run::{Unread, unread};
use weir_engine::store::{Manifest, Store};
use weir_operators::billing::{Account, AccountUsage, Instant, Month, Record, TIME, Usage};
use weir_operators::record;

use super::Desk;
use super::books::{WAIVERS, Waiver};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    Unpriced,
    Untimed,
    Conflicting,
    Unassigned,
    Unsubscribed,
    Unmatched,
    Unmetered,
    Credited,
    Rejects,
    Unread,
    Open,
    Invalid,
}

impl Cause {
    const WAIVABLE: [Self; 10] = [
        Self::Unpriced,
        Self::Untimed,
        Self::Conflicting,
        Self::Unassigned,
        Self::Unsubscribed,
        Self::Unmatched,
        Self::Unmetered,
        Self::Credited,
        Self::Rejects,
        Self::Unread,
    ];

    pub fn can_be_waived(self) -> bool {
        Self::WAIVABLE.contains(&self)
    }

    /// Whether the same rows block every account.
    pub fn is_shared(self) -> bool {
        matches!(self, Self::Unassigned | Self::Rejects)
    }

    /// How to find the rows, or mend them.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Unpriced => {
                "add a rate under `prices` and run the pipeline; see SELECT model, price_source FROM usage WHERE cost IS NULL"
            }
            Self::Untimed => "see the rows WHERE event_time IS NULL; a source's `event_time` can supply it",
            Self::Conflicting => "see SELECT * FROM usage WHERE conflicting_account IS NOT NULL",
            Self::Unassigned => "see the rows WHERE account IS NULL; a source's `account` can supply it",
            Self::Unsubscribed => "add a subscription that covers them",
            Self::Unmatched => "add a charge without `match` after the others",
            Self::Unmetered => {
                "compare SELECT DISTINCT meter FROM usage_events with each meter's `event`; a meter that no plan charges for makes its events free"
            }
            Self::Credited => {
                "see `weir bill preview --lines`, and undo the change if the credit note was for it"
            }
            Self::Rejects => "mend them and run the pipeline; see SELECT * FROM rejects",
            Self::Unread => "run the pipeline",
            Self::Open => "close it after its last day",
            Self::Invalid => "see `weir bill show --account` and the account's rows",
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Reads only those that can be waived.
impl FromStr for Cause {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::WAIVABLE.into_iter().find(|cause| cause.to_string() == text);
        found.ok_or_else(|| {
            format!("choose from: {}", Self::WAIVABLE.map(|cause| cause.to_string()).join(", "))
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Blocker {
    pub cause: Cause,
    /// The period that the rows fall in, if that is known.
    pub month: Option<Month>,
    pub rows: i64,
    pub detail: String,
}

impl Blocker {
    pub(super) fn new(cause: Cause, month: Option<Month>, rows: i64) -> Self {
        Self { cause, month, rows, detail: String::new() }
    }

    pub(super) fn with(cause: Cause, month: Month, detail: String) -> Self {
        Self { cause, month: Some(month), rows: 1, detail }
    }
}

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (noun, fault) = match self.cause {
            Cause::Unpriced => ("call", "without a cost"),
            Cause::Untimed => ("row", "without a time"),
            Cause::Conflicting => ("call", "reported under two accounts"),
            Cause::Unassigned => ("row", "without an account"),
            Cause::Unsubscribed => ("row", "outside any subscription"),
            Cause::Unmatched => ("row", "that no charge matches"),
            Cause::Unmetered => ("event", "that no meter names"),
            Cause::Rejects => ("record", "rejected"),
            Cause::Unread | Cause::Credited | Cause::Open | Cause::Invalid => {
                return write!(f, "{}: {}", self.cause, self.detail);
            }
        };
        write!(f, "{}: {} {noun}{} {fault}", self.cause, self.rows, if self.rows == 1 { "" } else { "s" })?;
        self.month.iter().try_for_each(|month| write!(f, " in {month}"))
    }
}

/// What is wrong with an account's own rows in `month`.
pub fn in_rows(account: &Account, usage: &AccountUsage, month: Month) -> [Blocker; 4] {
    let counts = usage.counts(account.calendar.bounds(month));
    let covered: i64 =
        account.segments(month).iter().map(|part| usage.counts((part.start, part.end)).rows).sum();
    [
        (Cause::Unpriced, counts.unpriced),
        (Cause::Conflicting, counts.conflicting),
        (Cause::Unmetered, counts.unmetered),
        (Cause::Unsubscribed, counts.rows - covered),
    ]
    .map(|(cause, rows)| Blocker::new(cause, Some(month), rows))
}

record! {
    struct Waiting {
        account: Option<String>,
        earliest: Instant,
    }
}

/// What may touch any account, and the waivers.
pub struct Surroundings {
    rejects: i64,
    /// By account, or `None` for any: how early the unread input may be, and where it waits.
    waiting: HashMap<Option<String>, (i64, String)>,
    /// The most rows that were waived, by cause, account and period.
    waived: HashMap<(String, Option<String>, Option<String>), i64>,
}

impl Surroundings {
    pub async fn new(desk: &Desk, store: &Store) -> Result<Self> {
        let mut own = Self { rejects: 0, waiting: HashMap::new(), waived: HashMap::new() };
        for manifest in feeding_pipelines(desk)?.into_values() {
            own.rejects += manifest.standing_rejects() as i64;
            for (source, found) in unread(&desk.engine, store, manifest).await {
                let place = format!("the source `{source}` of `{}`", manifest.pipeline);
                let (all, detail) = match found {
                    Unread::Rows(rows) => (waiting_in(*rows).await?, format!("{place} has new input")),
                    Unread::After(since) => {
                        let earliest = Instant(since.map_or(i64::MIN, |since| since.timestamp_micros()));
                        let state = since.map_or("is behind, or cannot be read".into(), |at| {
                            format!("was last read on {}", at.date_naive())
                        });
                        (vec![Waiting { account: None, earliest }], format!("{place} {state}"))
                    }
                };
                for Waiting { account, earliest: Instant(earliest) } in all {
                    // A step may turn a name that nobody is billed under into anyone's.
                    let account = account.filter(|name| desk.terms.accounts.contains_key(name));
                    let known = own.waiting.entry(account).or_insert((i64::MAX, String::new()));
                    *known = known.clone().min((earliest, detail.clone()));
                }
            }
        }
        for Waiver { cause, account, period, rows, .. } in desk.read(WAIVERS, lit(true)).await? {
            let most = own.waived.entry((cause, account, period)).or_default();
            *most = rows.max(*most);
        }
        Ok(own)
    }

    /// What blocks the invoice for the last of `months`, which are all that it is rated from.
    pub fn blockers(&self, account: &Account, usage: &Usage, months: &[Month], now: Instant) -> Vec<Blocker> {
        let mut found = vec![
            Blocker::new(Cause::Rejects, None, self.rejects),
            Blocker::new(Cause::Unassigned, None, usage.adrift),
        ];
        for month in months {
            let (start, end) = account.calendar.bounds(*month);
            let rows = usage.unassigned.range(start..end).map(|(_, rows)| rows).sum();
            found.push(Blocker::new(Cause::Unassigned, Some(*month), rows));
        }
        let Some(month) = months.last().copied() else { return found };
        let end = account.calendar.bounds(month).1;
        let waiting = [None, Some(account.name.clone())].map(|whose| self.waiting.get(&whose));
        if now.0 < end {
            found.push(Blocker::with(Cause::Open, month, format!("{month} has not ended")));
        } else if let Some((_, detail)) = waiting.into_iter().flatten().find(|(earliest, _)| *earliest < end)
        {
            found.push(Blocker::with(Cause::Unread, month, detail.clone()));
        }
        found
    }

    pub fn stands(&self, account: &str, blocker: &Blocker) -> bool {
        let waived = |whose: Option<&str>| {
            let key =
                (blocker.cause.to_string(), whose.map(str::to_owned), blocker.month.map(|m| m.to_string()));
            self.waived.get(&key).is_some_and(|rows| *rows >= blocker.rows)
        };
        blocker.rows > 0 && !waived(None) && !waived(Some(account))
    }
}

fn feeding_pipelines(desk: &Desk) -> Result<BTreeMap<&str, &Manifest>> {
    let manifests = desk.billed_tables()?.into_values().map(|table| table.manifest());
    Ok(manifests.map(|manifest| (manifest.pipeline.as_str(), manifest)).collect())
}

/// A row without an account may be anyone's, and one without a time may fall anywhere.
async fn waiting_in(rows: DataFrame) -> Result<Vec<Waiting>> {
    let column = |name: &str, holds: Type| {
        let kind = rows.schema().field_with_unqualified_name(name).map(|field| field.data_type().clone());
        let fits = kind.is_ok_and(|kind| kind == holds.arrow());
        if fits { ident(name) } else { cast(lit(datafusion::common::ScalarValue::Null), holds.arrow()) }
    };
    let time = cast(column(TIME, Type::Time), Type::Integer.arrow());
    let time = datafusion::functions::expr_fn::coalesce(vec![time, lit(i64::MIN)]);
    let columns = vec![column("account", Type::Text).alias("account"), time.alias("time")];
    let earliest = min(ident("time")).alias("earliest");
    Waiting::collect(rows.select(columns)?.aggregate(vec![ident("account")], vec![earliest])?).await
}
