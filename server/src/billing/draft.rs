//! A month's invoices, as they would be issued now.

use std::collections::{BTreeMap, HashMap};

use datafusion::logical_expr::{Expr, ident, lit};
use weir_engine::store::Store;
use weir_engine::{Problem, Result};
use weir_operators::billing::{
    Account, Calendar, Instant, Line, Month, Number, Rater, Spent, TooLarge, Usage, between, kind, measure,
};

use super::adjust::{Changes, Past, adjustments};
use super::blockers::{Surroundings, in_rows};
use super::books::{Closing, LINES};
pub use super::issue::Document;
use super::{Blocker, Cause, Desk};

#[derive(Debug, Default)]
pub struct Draft {
    /// In the order of their accounts, the blocked ones included.
    pub documents: Vec<Document>,
    pub blocked: BTreeMap<String, Vec<Blocker>>,
    /// How many accounts had the month closed before.
    pub closed_before: usize,
    /// How many have an earlier period that is still open, and the first such month.
    pub left_open: Option<(usize, Month)>,
    pub(super) closings: Vec<Closing>,
}

/// An account that has the month to close.
struct Job<'a> {
    account: &'a Account,
    past: &'a Past,
    /// The closed periods to rate again, and then the month itself.
    months: Vec<Month>,
}

impl Draft {
    /// For the accounts named in `only`, or else for all.
    pub async fn new(desk: &Desk, store: &Store, month: Month, only: &[String]) -> Result<Self> {
        if desk.terms.accounts.is_empty() {
            let problem = Problem::new("weir.yaml has no subscriptions, so there is nobody to bill");
            return Err(problem.help("`weir init billing` writes an example").into());
        }
        let (tables, pasts, never) = (desk.billed_tables()?, Past::of_all(desk).await?, Past::default());
        let (mut draft, mut changes, mut jobs) = (Self::default(), Changes::new(&tables), Vec::new());
        let is_wanted = |name: &String| only.is_empty() || only.contains(name);
        for account in desk.terms.accounts.values().filter(|account| is_wanted(&account.name)) {
            let past = pasts.get(&account.name).unwrap_or(&never);
            if past.months.contains(&month) {
                draft.closed_before += 1;
                continue;
            }
            let mut months =
                if past.has_later_than(month) { Vec::new() } else { past.in_doubt(account, &mut changes)? };
            months.push(month);
            draft.note_open_periods(account, past, month);
            jobs.push(Job { account, past, months });
        }

        let (mut start, mut end) = Calendar::default().bounds(month);
        for Job { account, months, .. } in &jobs {
            start = start.min(account.calendar.bounds(months[0]).0);
            end = end.max(account.calendar.bounds(month).1);
        }
        let mut usage = Usage::default();
        for table in tables.keys() {
            usage.merge(
                measure(&desk.terms, table, desk.table(table).await?.filter(between(start, end))?).await?,
            );
        }
        let is_known =
            |name: &&String| desk.terms.accounts.contains_key(*name) || usage.accounts.contains_key(*name);
        if let Some(name) = only.iter().find(|name| !is_known(name)) {
            let problem = Problem::new(format!("`{name}` has no subscription, and no usage in {month}"));
            return Err(problem.suggest(name, desk.terms.accounts.keys().take(50)).into());
        }

        let billed = billed_lines(desk, jobs.iter().map(|job| job.months[0]).min()).await?;
        let surroundings = Surroundings::new(desk, store).await?;
        let closer = Closer {
            desk,
            usage: &usage,
            surroundings: &surroundings,
            refunds: desk.read(LINES, ident("kind").eq(lit(kind::REFUND))).await?,
            pins: changes.pins()?,
            month,
            now: Instant::now(),
        };
        for job in &jobs {
            closer.add(job, billed.get(&job.account.name).map_or(&[], Vec::as_slice), &mut draft);
        }
        let strangers = usage.accounts.iter().filter(|(name, _)| !desk.terms.accounts.contains_key(*name));
        for (name, usage) in strangers.filter(|(name, _)| is_wanted(name)) {
            let rows = usage.counts(Calendar::default().bounds(month)).rows;
            let found = [
                Blocker::new(Cause::Unsubscribed, Some(month), rows),
                Blocker::new(Cause::Untimed, None, usage.untimed),
            ];
            let standing: Vec<Blocker> =
                found.into_iter().filter(|found| surroundings.stands(name, found)).collect();
            draft.blocked.extend((!standing.is_empty()).then(|| (name.clone(), standing)));
        }
        Ok(draft)
    }

    fn note_open_periods(&mut self, account: &Account, past: &Past, month: Month) {
        let is_open = |earlier: &Month| {
            *earlier < month && !past.months.contains(earlier) && !account.segments(*earlier).is_empty()
        };
        if let Some(open) = account.first_month().and_then(|first| first.through(month).find(is_open)) {
            let (accounts, first) = self.left_open.unwrap_or((0, open));
            self.left_open = Some((accounts + 1, first.min(open)));
        }
    }
}

/// By account, the lines for `first` and later periods, and all that used credit.
async fn billed_lines(desk: &Desk, first: Option<Month>) -> Result<HashMap<String, Vec<Line>>> {
    let mut billed = HashMap::<String, Vec<Line>>::new();
    let Some(first) = first else { return Ok(billed) };
    let is = |column: &str, kind: &str| -> Expr { ident(column).eq(lit(kind)) };
    let wanted = ident("period")
        .gt_eq(lit(first.to_string()))
        .or(is("kind", kind::CREDIT))
        .or(is("adjusts", kind::CREDIT));
    let is_rated = ident("kind").in_list(vec![lit(kind::TAX), lit(kind::REFUND)], true);
    let mut lines: Vec<Line> = desk.read(LINES, wanted.and(is_rated)).await?;
    lines.sort_by(|a, b| (&a.period, a.line).cmp(&(&b.period, b.line)));
    for line in lines {
        billed.entry(line.account.clone()).or_default().push(line);
    }
    Ok(billed)
}

struct Closer<'a> {
    desk: &'a Desk,
    usage: &'a Usage,
    surroundings: &'a Surroundings,
    /// The lines of all credit notes.
    refunds: Vec<Line>,
    pins: String,
    month: Month,
    now: Instant,
}

impl Closer<'_> {
    fn add(&self, job: &Job, billed: &[Line], draft: &mut Draft) {
        let (Job { account, past, months }, month) = (job, self.month);
        let (usage, is_subscribed) = (self.usage.of(&account.name), !account.segments(month).is_empty());
        let mut found: Vec<Blocker> =
            months.iter().flat_map(|month| in_rows(account, usage, *month)).collect();
        found.push(Blocker::new(Cause::Untimed, None, usage.untimed));
        let document = self.lines(job, billed, &mut found).and_then(|lines| {
            let is_due = is_subscribed || !lines.is_empty();
            is_due
                .then(|| Document::invoice(&self.desk.terms.billing, account, month, lines, self.now))
                .transpose()
        });
        let document = document.unwrap_or_else(|TooLarge| {
            found.push(Blocker::with(
                Cause::Invalid,
                month,
                "a quantity or an amount is 10¹⁸ or more".into(),
            ));
            None
        });
        if !past.months.is_empty() && past.latest.currency != account.currency.code {
            let detail = format!("earlier invoices are in {}, and the plan is not", past.latest.currency);
            found.push(Blocker::with(Cause::Invalid, month, detail));
        }
        let stands = |blocker: &Blocker| self.surroundings.stands(&account.name, blocker);
        found.retain(stands);
        let mut shared = self.surroundings.blockers(account, self.usage, months, self.now);
        shared.retain(stands);
        // An account with nothing to bill is not worth naming for what blocks everyone.
        if !found.is_empty() || (document.is_some() && !shared.is_empty()) {
            found.extend(shared);
            draft.blocked.insert(account.name.clone(), found);
        } else if shared.is_empty()
            && (document.is_some() || past.months.first().is_some_and(|first| *first < month))
        {
            // Closing out of order changes what the later periods' credits should have paid.
            let closed = past.months.iter().copied().chain([month]);
            let terms = if past.has_later_than(month) { String::new() } else { account.digest(closed) };
            draft.closings.push(Closing {
                account: account.name.clone(),
                period: month.to_string(),
                number: None,
                currency: account.currency.code.clone(),
                turn: past.latest.turn + 1,
                terms,
                pins: self.pins.clone(),
            });
        }
        draft.documents.extend(document);
    }

    /// The month's own lines, and then the adjustments.
    fn lines(&self, job: &Job, billed: &[Line], found: &mut Vec<Blocker>) -> Result<Vec<Line>, TooLarge> {
        let rater =
            Rater { terms: &self.desk.terms, account: job.account, usage: self.usage.of(&job.account.name) };
        let periods: Vec<String> = job.months.iter().map(Month::to_string).collect();
        let mut spent = Spent::default();
        billed
            .iter()
            .filter(|line| !periods.iter().any(|p| p == line.covers()))
            .for_each(|line| spent.add(line));
        let (mut lines, mut corrections) = (Vec::new(), Vec::new());
        for (month, period) in job.months.iter().zip(&periods) {
            let rated = rater.rate(*month, &mut spent)?;
            found.push(Blocker::new(Cause::Unmatched, Some(*month), rated.unmatched));
            if *month == self.month {
                lines = rated.lines;
            } else {
                let changes =
                    adjustments(*month, &rated.lines, billed.iter().filter(|line| line.covers() == period));
                let is_for_it = |line: &&Line| line.account == job.account.name && line.period == *period;
                if changes.iter().map(|line| line.amount).sum::<Number>() < Number::ZERO
                    && let Some(refund) = self.refunds.iter().find(is_for_it)
                {
                    let detail =
                        format!("a correction gives money back for {month}, as {} did", refund.number);
                    found.push(Blocker::with(Cause::Credited, *month, detail));
                }
                corrections.extend(changes);
            }
        }
        lines.append(&mut corrections);
        Ok(lines)
    }
}
