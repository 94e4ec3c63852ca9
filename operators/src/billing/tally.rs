//! Adds up one meter's rows, once each has been placed in its account's stretch of time.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringViewArray};
use arrow::datatypes::{Decimal128Type, Int64Type};
use foldhash::fast::RandomState;
use indexmap::IndexSet;
use weir_engine::money::ONE;
use xxhash_rust::xxh3::xxh3_128;

use super::config::Aggregate;
use super::meter::Meter;
use super::usage::{Group, State, Total};

/// For a row that belongs to no stretch.
pub const NOWHERE: u32 = u32::MAX;

pub type Set<T> = IndexSet<T, RandomState>;

pub fn signed(value: i128, sign: i64) -> i128 {
    if sign < 0 { value.saturating_neg() } else { value }
}

/// One meter's columns in a batch.
pub(super) struct Input<'a> {
    filter: Option<&'a arrow::array::BooleanArray>,
    value: Option<&'a ArrayRef>,
    nulls: Option<&'a arrow::buffer::NullBuffer>,
    dimensions: Vec<&'a StringViewArray>,
}

impl<'a> Input<'a> {
    pub fn new(batch: &'a RecordBatch, meter: usize) -> Self {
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
    pub fn counts(&self, row: usize) -> bool {
        self.filter.is_none_or(|filter| filter.is_valid(row) && filter.value(row))
            && self.nulls.is_none_or(|nulls| nulls.is_valid(row))
    }
}

/// One meter's totals. A group is a stretch, split by one dimension after another.
pub(super) struct Tally {
    meter: Meter,
    values: Set<Box<str>>,
    /// One for each dimension.
    levels: Vec<Level>,
    pub totals: Vec<Total>,
    pub unique: usize,
    /// Stretches from which a row was taken back, if that cannot be undone.
    pub spoilt: Set<u32>,
}

/// Groups, each made of one of the level before and one of the tally's values.
#[derive(Clone, Default)]
struct Level {
    groups: Vec<(u32, u32)>,
    /// Half the size of an `IndexSet`, and one cache miss fewer.
    numbers: foldhash::HashMap<(u32, u32), u32>,
}

impl Level {
    #[inline]
    fn number(&mut self, group: (u32, u32)) -> u32 {
        self.numbers.get(&group).copied().unwrap_or_else(|| {
            self.numbers.insert(group, self.groups.len() as u32);
            self.groups.push(group);
            self.groups.len() as u32 - 1
        })
    }
}

impl Tally {
    pub fn new(meter: Meter) -> Self {
        let levels = vec![Level::default(); meter.grouped_by.len()];
        Self { meter, values: Set::default(), levels, totals: Vec::new(), unique: 0, spoilt: Set::default() }
    }

    pub fn add(&mut self, input: &Input, stretches: &[u32], times: &[i64], sign: impl Fn(usize) -> i64) {
        let integers = input.value.and_then(|value| value.as_primitive_opt::<Int64Type>());
        let decimals = input.value.and_then(|value| value.as_primitive_opt::<Decimal128Type>());
        let texts = input.value.and_then(|value| value.as_string_view_opt());
        let value = |row: usize| match (decimals, integers) {
            (Some(decimals), _) => decimals.value(row),
            (_, Some(integers)) => i128::from(integers.value(row)) * ONE,
            _ => ONE,
        };
        let counts = |row: &usize| stretches[*row] != NOWHERE && input.counts(*row);
        let rows: Vec<usize> = (0..stretches.len()).filter(counts).collect();
        for (&row, group) in rows.iter().zip(self.groups(&rows, stretches, &input.dimensions)) {
            let (sign, group) = (sign(row), group as usize);
            if sign < 0 && !self.meter.is_additive() {
                self.spoilt.insert(stretches[row]);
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

    /// Each step is a short loop of its own, so that the processor overlaps its cache misses.
    fn groups(&mut self, rows: &[usize], stretches: &[u32], dimensions: &[&StringViewArray]) -> Vec<u32> {
        let mut groups: Vec<u32> = rows.iter().map(|row| stretches[*row]).collect();
        for (level, texts) in self.levels.iter_mut().zip(dimensions) {
            let mut number = |text: &str| {
                self.values.get_index_of(text).unwrap_or_else(|| self.values.insert_full(text.into()).0)
                    as u32
            };
            let value = |row: &usize| if texts.is_valid(*row) { number(texts.value(*row)) } else { NOWHERE };
            let values: Vec<u32> = rows.iter().map(value).collect();
            for (group, value) in groups.iter_mut().zip(values) {
                *group = level.number((*group, value));
            }
        }
        let needed = groups.iter().max().map_or(0, |last| *last as usize + 1);
        self.totals.resize(needed.max(self.totals.len()), Total::default());
        groups
    }

    pub fn finish(self, stretches: &mut [Vec<Group>]) {
        for (mut group, total) in self.totals.into_iter().enumerate() {
            if matches!(total.state, State::Empty) {
                continue;
            }
            let mut values = Vec::with_capacity(self.levels.len());
            for level in self.levels.iter().rev() {
                let (wider, value) = level.groups[group];
                values.push(self.values.get_index(value as usize).map(|text| text.to_string()));
                group = wider as usize;
            }
            values.reverse();
            stretches[group].push(Group { meter: self.meter.name.clone(), values, total });
        }
    }
}
