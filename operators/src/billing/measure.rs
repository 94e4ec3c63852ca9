//! One pass over a metered table. DataFusion reads the columns and works out the meters' SQL. The
//! grouping is done here, since each account has periods of its own.

use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{Decimal128Type, Int64Type, TimestampMicrosecondType};
use datafusion::common::runtime::JoinSet;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::logical_expr::{Expr, cast, ident, lit};
use datafusion::prelude::DataFrame;
use futures::TryStreamExt;
use weir_engine::money::MONEY;
use weir_engine::{Error, Result, hidden};

use super::meter::{Meter, TIME, as_text, owner_and_time};
use super::period::Calendar;
use super::tally::{Input, NOWHERE, Set, Tally, signed};
use super::terms::Terms;
use super::usage::{AccountUsage, Counts, QUARTER_HOUR, Stretch, Usage};
use crate::stateful::instant;

const ACCOUNT: &str = "account";
const COST: &str = "cost";
const CONFLICT: &str = "conflicting_account";
const UNMETERED: &str = "unmetered";
/// About what a group takes, here and in the result.
const GROUP_BYTES: usize = 320;
const UNIQUE_BYTES: usize = 32;

/// The rows from `start` until `end`, and those without a time.
pub fn between(start: i64, end: i64) -> Expr {
    ident(TIME).gt_eq(instant(start)).and(ident(TIME).lt(instant(end))).or(ident(TIME).is_null())
}

/// Adds up `rows` of `table` for every meter that a plan charges for.
pub async fn measure(terms: &Arc<Terms>, table: &str, rows: DataFrame) -> Result<Usage> {
    measure_with(terms, charged_meters(terms, table), table, rows).await
}

/// What [`measure`] would read of `rows`.
pub(super) fn project_for(terms: &Terms, table: &str, rows: DataFrame) -> Result<DataFrame> {
    project(terms, &charged_meters(terms, table), table, rows)
}

fn charged_meters(terms: &Terms, table: &str) -> Vec<Meter> {
    terms.meters.values().filter(|meter| meter.is_charged && meter.table == table).cloned().collect()
}

/// Rows with a negative [`hidden::SIGN`] are subtracted.
pub(super) async fn measure_with(
    terms: &Arc<Terms>,
    meters: Vec<Meter>,
    table: &str,
    rows: DataFrame,
) -> Result<Usage> {
    let rows = project(terms, &meters, table, rows)?;
    let pool = Arc::clone(rows.task_ctx().memory_pool());
    let mut tasks = JoinSet::new();
    for mut batches in rows.execute_stream_partitioned().await? {
        let memory = MemoryConsumer::new("meters' totals").register(&pool);
        let mut pass = Pass {
            places: Places {
                terms: Arc::clone(terms),
                names: Set::default(),
                accounts: Vec::new(),
                stretches: Vec::new(),
            },
            tallies: meters.iter().cloned().map(Tally::new).collect(),
            is_calls: table == terms.calls_table(),
            usage: Usage::default(),
        };
        tasks.spawn(async move {
            while let Some(batch) = batches.try_next().await? {
                pass.add(&batch);
                memory.try_resize(pass.bytes())?;
            }
            Result::<(Usage, MemoryReservation)>::Ok((pass.finish(), memory))
        });
    }
    let mut usage = Usage::default();
    while let Some(part) = tasks.join_next().await {
        usage.merge(part.map_err(|error| Error::Internal(error.to_string()))??.0);
    }
    Ok(usage)
}

/// Whether no meter names a row's event, which a misspelling on either side would cause.
fn is_unmetered(terms: &Terms, table: &str) -> Option<Expr> {
    let meters = terms.meters.values().filter(|meter| meter.table == table);
    let events: Vec<Expr> =
        meters.map(|meter| meter.config.event.as_ref().map(lit)).collect::<Option<_>>()?;
    (!events.is_empty()).then(|| ident("meter").in_list(events, false).is_not_true())
}

fn project(terms: &Terms, meters: &[Meter], table: &str, rows: DataFrame) -> Result<DataFrame> {
    let (state, plan) = rows.into_parts();
    let schema = plan.schema();
    let has = |name: &str| schema.has_column_with_unqualified_name(name);
    let [account, time] = owner_and_time(table, schema)?;
    let mut columns = vec![account.alias(ACCOUNT), time.alias(TIME)];
    columns.extend((has(COST) && has("price_status")).then(|| cast(ident(COST), MONEY).alias(COST)));
    columns.extend(has(CONFLICT).then(|| as_text(ident(CONFLICT)).alias(CONFLICT)));
    columns.extend(has(hidden::SIGN).then(|| ident(hidden::SIGN)));
    columns.extend(is_unmetered(terms, table).filter(|_| has("meter")).map(|test| test.alias(UNMETERED)));
    for (index, meter) in meters.iter().enumerate() {
        let planned = meter.plan(&state, schema)?;
        columns.extend(planned.filter.map(|filter| filter.alias(format!("{index} filter"))));
        columns.extend(planned.value.map(|value| value.alias(format!("{index} value"))));
        let dimensions = planned.dimensions.into_iter().enumerate();
        columns.extend(dimensions.map(|(level, value)| value.alias(format!("{index} {level}"))));
    }
    Ok(DataFrame::new(state, plan).select(columns)?)
}

/// Numbers each account's stretches as rows reach them.
struct Places {
    terms: Arc<Terms>,
    names: Set<Box<str>>,
    accounts: Vec<Seen>,
    /// Each one's account, start and counts.
    stretches: Vec<(usize, i64, Counts)>,
}

#[derive(Default)]
struct Seen {
    /// The start, end and number of the stretch that was met last, and of all of them.
    latest: (i64, i64, u32),
    all: Vec<(i64, i64, u32)>,
    untimed: i64,
}

impl Places {
    fn account(&mut self, name: &str) -> usize {
        self.names.get_index_of(name).unwrap_or_else(|| {
            self.accounts.push(Seen::default());
            self.names.insert_full(name.into()).0
        })
    }

    #[inline]
    fn stretch(&mut self, account: usize, time: i64) -> Option<u32> {
        match self.accounts[account].latest {
            (start, end, number) if (start..end).contains(&time) => Some(number),
            _ => self.other_stretch(account, time),
        }
    }

    fn other_stretch(&mut self, account: usize, time: i64) -> Option<u32> {
        let seen = &mut self.accounts[account];
        let place = seen.all.partition_point(|(_, end, _)| *end <= time);
        if seen.all.get(place).is_none_or(|(start, ..)| *start > time) {
            let (start, end) = match self.terms.accounts.get(&*self.names[account]) {
                Some(known) => known.stretch(time)?,
                None => Calendar::default().bounds(Calendar::default().month_of(time)?),
            };
            seen.all.insert(place, (start, end, self.stretches.len() as u32));
            self.stretches.push((account, start, Counts::default()));
        }
        seen.latest = seen.all[place];
        Some(seen.latest.2)
    }
}

/// One partition's work.
struct Pass {
    places: Places,
    tallies: Vec<Tally>,
    /// Every model call must be billable, even if no meter counts it.
    is_calls: bool,
    usage: Usage,
}

impl Pass {
    fn add(&mut self, batch: &RecordBatch) {
        let signs =
            batch.column_by_name(hidden::SIGN).map(|signs| signs.as_primitive::<Int64Type>().values());
        let sign = |row: usize| signs.map_or(1, |signs| signs[row]);
        let inputs: Vec<Input> = (0..self.tallies.len()).map(|index| Input::new(batch, index)).collect();
        let stretches = self.place(batch, &inputs, sign);
        let times = batch[TIME].as_primitive::<TimestampMicrosecondType>().values();
        for (tally, input) in self.tallies.iter_mut().zip(&inputs) {
            tally.add(input, &stretches, times, sign);
        }
    }

    /// Counts each row where it belongs, and returns its stretch.
    fn place(&mut self, batch: &RecordBatch, inputs: &[Input], sign: impl Fn(usize) -> i64) -> Vec<u32> {
        let accounts = batch[ACCOUNT].as_string_view();
        let times = batch[TIME].as_primitive::<TimestampMicrosecondType>();
        let costs = batch.column_by_name(COST).map(|costs| costs.as_primitive::<Decimal128Type>());
        let conflicts = batch.column_by_name(CONFLICT).map(|names| names.as_string_view());
        let conflicts = conflicts.filter(|names| names.null_count() < names.len());
        let unmetered = batch.column_by_name(UNMETERED).map(|flags| flags.as_boolean());
        let (places, mut stretches) = (&mut self.places, vec![NOWHERE; batch.num_rows()]);
        for (row, (name, time)) in accounts.iter().zip(times).enumerate() {
            if !self.is_calls && !inputs.iter().any(|input| input.counts(row)) {
                if let (Some(true), Some(name), Some(time)) =
                    (unmetered.map(|flags| flags.value(row)), name, time)
                {
                    let account = places.account(name);
                    if let Some(stretch) = places.stretch(account, time) {
                        places.stretches[stretch as usize].2.unmetered += sign(row);
                    }
                }
                continue;
            }
            let sign = sign(row);
            let Some(name) = name else {
                match time {
                    Some(time) => {
                        let quarter = time.saturating_sub(time.rem_euclid(QUARTER_HOUR));
                        *self.usage.unassigned.entry(quarter).or_default() += sign;
                    }
                    None => self.usage.adrift += sign,
                }
                continue;
            };
            let account = places.account(name);
            let Some((time, stretch)) = time.and_then(|time| Some((time, places.stretch(account, time)?)))
            else {
                places.accounts[account].untimed += sign;
                continue;
            };
            stretches[row] = stretch;
            let counts = &mut places.stretches[stretch as usize].2;
            counts.rows += sign;
            match costs {
                Some(costs) if costs.is_null(row) => counts.unpriced += sign,
                Some(costs) if self.is_calls => {
                    counts.cost = counts.cost.saturating_add(signed(costs.value(row), sign))
                }
                _ => {}
            }
            if let Some(other) = conflicts.filter(|names| names.is_valid(row)).map(|names| names.value(row)) {
                counts.conflicting += sign;
                let other = places.account(other);
                if let Some(stretch) = places.stretch(other, time) {
                    places.stretches[stretch as usize].2.conflicting += sign;
                }
            }
        }
        stretches
    }

    fn bytes(&self) -> usize {
        let tallies =
            self.tallies.iter().map(|tally| tally.totals.len() * GROUP_BYTES + tally.unique * UNIQUE_BYTES);
        self.places.stretches.len() * GROUP_BYTES + tallies.sum::<usize>()
    }

    fn finish(self) -> Usage {
        let Self { places, tallies, mut usage, .. } = self;
        let begin = |seen: &Seen| AccountUsage { untimed: seen.untimed, ..AccountUsage::default() };
        let mut accounts: Vec<AccountUsage> = places.accounts.iter().map(begin).collect();
        let mut groups = vec![Vec::new(); places.stretches.len()];
        for tally in tallies {
            for stretch in &tally.spoilt {
                accounts[places.stretches[*stretch as usize].0].needs_recount = true;
            }
            tally.finish(&mut groups);
        }
        for ((account, start, counts), groups) in places.stretches.into_iter().zip(groups) {
            accounts[account].stretches.insert(start, Stretch { counts, groups });
        }
        usage.accounts = places.names.into_iter().map(String::from).zip(accounts).collect();
        usage
    }
}
