//! One pass over a metered table. DataFusion reads the columns and works out the meters' SQL. The
//! grouping is done here, since each account has periods of its own.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringViewArray};
use arrow::datatypes::{Decimal128Type, Int64Type, TimestampMicrosecondType};
use datafusion::common::runtime::JoinSet;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::logical_expr::{Expr, cast, ident, lit};
use datafusion::prelude::DataFrame;
use foldhash::fast::RandomState;
use futures::TryStreamExt;
use indexmap::IndexSet;
use weir_engine::money::{MONEY, ONE};
use weir_engine::{Error, Result, hidden};
use xxhash_rust::xxh3::xxh3_128;

use super::config::Aggregate;
use super::meter::{Meter, TIME, as_text, owner_and_time};
use super::period::Calendar;
use super::terms::Terms;
use super::usage::{AccountUsage, Counts, Group, QUARTER_HOUR, State, Stretch, Total, Usage};
use crate::stateful::instant;

const ACCOUNT: &str = "account";
const COST: &str = "cost";
const CONFLICT: &str = "conflicting_account";
const UNMETERED: &str = "unmetered";
/// For a row that belongs to no stretch.
const NOWHERE: u32 = u32::MAX;
/// About what a group takes, here and in the result.
const GROUP_BYTES: usize = 320;
const UNIQUE_BYTES: usize = 32;

type Set<T> = IndexSet<T, RandomState>;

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

fn signed(value: i128, sign: i64) -> i128 {
    if sign < 0 { value.saturating_neg() } else { value }
}

/// One meter's columns in a batch.
struct Input<'a> {
    filter: Option<&'a arrow::array::BooleanArray>,
    value: Option<&'a ArrayRef>,
    nulls: Option<&'a arrow::buffer::NullBuffer>,
    dimensions: Vec<&'a StringViewArray>,
}

impl<'a> Input<'a> {
    fn new(batch: &'a RecordBatch, meter: usize) -> Self {
        let column = |part: &dyn std::fmt::Display| batch.column_by_name(&format!("{meter} {part}"));
        let value = column(&"value");
        Self {
            filter: column(&"filter").map(|filter| filter.as_boolean()),
            value,
            nulls: value.and_then(|value| value.nulls()),
            dimensions: (0..).map_while(|level| column(&level)).map(|texts| texts.as_string_view()).collect(),
        }
    }

    #[inline]
    fn counts(&self, row: usize) -> bool {
        self.filter.is_none_or(|filter| filter.is_valid(row) && filter.value(row))
            && self.nulls.is_none_or(|nulls| nulls.is_valid(row))
    }
}

/// One meter's totals. A group is a stretch, split by one dimension after another.
struct Tally {
    meter: Meter,
    values: Set<Box<str>>,
    /// For each dimension, its groups: one of the level before, and one of `values`.
    levels: Vec<Set<(u32, u32)>>,
    totals: Vec<Total>,
    unique: usize,
    /// Stretches from which a row was taken back, if that cannot be undone.
    spoilt: Set<u32>,
}

impl Tally {
    fn new(meter: Meter) -> Self {
        let levels = vec![Set::default(); meter.grouped_by.len()];
        Self { meter, values: Set::default(), levels, totals: Vec::new(), unique: 0, spoilt: Set::default() }
    }

    fn add(&mut self, input: &Input, stretches: &[u32], times: &[i64], sign: impl Fn(usize) -> i64) {
        let integers = input.value.and_then(|value| value.as_primitive_opt::<Int64Type>());
        let decimals = input.value.and_then(|value| value.as_primitive_opt::<Decimal128Type>());
        let texts = input.value.and_then(|value| value.as_string_view_opt());
        let value = |row: usize| match (decimals, integers) {
            (Some(decimals), _) => decimals.value(row),
            (_, Some(integers)) => i128::from(integers.value(row)) * ONE,
            _ => ONE,
        };
        for (row, stretch) in stretches.iter().enumerate() {
            if *stretch == NOWHERE || !input.counts(row) {
                continue;
            }
            let (sign, group) = (sign(row), self.group(*stretch, &input.dimensions, row));
            if sign < 0 && !self.meter.is_additive() {
                self.spoilt.insert(*stretch);
            }
            let total = &mut self.totals[group];
            total.rows += sign;
            match (&mut total.state, self.meter.aggregate) {
                (State::Sum(sum), _) => *sum = sum.saturating_add(signed(value(row), sign)),
                (state, Aggregate::Sum | Aggregate::Count) => *state = State::Sum(signed(value(row), sign)),
                (state, Aggregate::Unique) => {
                    let digest = xxh3_128(texts.map_or("", |texts| texts.value(row)).as_bytes());
                    match state {
                        State::Unique(seen) => self.unique += usize::from(seen.insert(digest)),
                        state => *state = State::Unique([digest].into()),
                    }
                }
                (_, aggregate) => {
                    let time = if aggregate == Aggregate::Latest { times[row] } else { 0 };
                    total.merge(&Total { rows: 0, state: State::Greatest(time, value(row)) });
                }
            }
        }
    }

    #[inline]
    fn group(&mut self, stretch: u32, dimensions: &[&StringViewArray], row: usize) -> usize {
        let mut group = stretch as usize;
        for (level, texts) in self.levels.iter_mut().zip(dimensions) {
            let value = texts.is_valid(row).then(|| texts.value(row)).map_or(NOWHERE, |text| {
                self.values.get_index_of(text).unwrap_or_else(|| self.values.insert_full(text.into()).0)
                    as u32
            });
            group = level.insert_full((group as u32, value)).0;
        }
        if group >= self.totals.len() {
            self.totals.resize(group + 1, Total::default());
        }
        group
    }

    fn finish(self, stretches: &mut [Vec<Group>]) {
        for (mut group, total) in self.totals.into_iter().enumerate() {
            if matches!(total.state, State::Empty) {
                continue;
            }
            let mut values = Vec::with_capacity(self.levels.len());
            for level in self.levels.iter().rev() {
                let (wider, value) = level[group];
                values.push(self.values.get_index(value as usize).map(|text| text.to_string()));
                group = wider as usize;
            }
            values.reverse();
            stretches[group].push(Group { meter: self.meter.name.clone(), values, total });
        }
    }
}
