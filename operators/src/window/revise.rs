//! Keeps windows current. An epoch aggregates its new rows, and merges them into the groups that
//! they touch. A group that cannot be merged is computed again from the rows that stand.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::{DataType, SchemaRef, TimestampMicrosecondType};
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::common::{JoinType, Result};
use datafusion::functions_aggregate::expr_fn::{bool_or, max, min};
use datafusion::logical_expr::{Expr, ident, lit};
use futures::TryStreamExt;
use weir_engine::events::Type;
use weir_engine::hidden::{EXPIRES, SIGN};
use weir_engine::pipeline::{Planner, Slot};
use weir_engine::{Edge, Output, View};

use super::groups::{END, Groups, START, WINDOW_END, WINDOW_START};
use super::measures::{ROWS, Upkeep};
use crate::stateful::{
    Epoch, KEY, Keys, NUMBERING, Recipe, Rows, added, conform, instant, output, retracted, scan, schema_with,
    union, with_columns,
};
use crate::watermark::{Reading, is_after, is_on_time};

/// Negative for a group from which this epoch takes a row back.
const LEAST_SIGN: &str = "weir_least_sign";
/// More ranges of time than this are read as one.
const MOST_RANGES: usize = 16;

/// A window over an input that is not replaced.
pub struct Incremental {
    pub groups: Groups,
    /// The output's columns.
    pub shown: SchemaRef,
    pub input: Arc<Slot>,
    /// The input's new rows, with their signs.
    pub new: Rows,
    /// The rows that stand, if a group may have to be computed again.
    pub standing: Option<Rows>,
    /// The clock's past, if windows close.
    pub clock: Option<Arc<Slot>>,
}

impl Incremental {
    /// Adds the updated table of windows under `suffix`, and returns its name.
    pub fn add(self, planner: &mut Planner<'_>, suffix: &'static str) -> weir_engine::Result<String> {
        let this = Arc::new(self);
        let sample = this.changes(None)?;
        let schema = schema_with(sample.schema().as_arrow(), []);
        let reads =
            [Ok(this.new.clone())].into_iter().chain(this.clock.iter().map(scan)).collect::<Result<_>>()?;
        let changes = output(Edge::Append, Arc::clone(&schema), reads, Changes(Arc::clone(&this)))?;
        let changes = planner.add(Output { suffix: ".changes", private: true, ..changes })?;
        let changes = planner.read(&changes, View::New)?;

        let mut own = vec![(KEY, DataType::Utf8View)];
        for part in this.groups.measures.kept() {
            own.push((&part.name, schema.field_with_name(&part.name)?.data_type().clone()));
        }
        let kept = own.iter().map(|(name, _)| (*name).to_owned()).collect();
        own.extend(this.clock.as_ref().map(|_| (EXPIRES, Type::Time.arrow())));
        let stored = schema_with(&this.shown, own.into_iter().chain(NUMBERING));
        let past = planner.own_past(suffix, Arc::clone(&stored));

        let reads = [&changes, &changes, &past].into_iter().map(scan);
        let reads = reads.chain(this.standing.clone().map(Ok)).collect::<Result<_>>()?;
        let by = this.groups.by.iter().map(|(name, _)| name.clone());
        let key = [WINDOW_START.to_owned()].into_iter().chain(by).collect();
        let private = !suffix.is_empty();
        let table = output(Edge::Update, stored, reads, Revisions { window: this, changes, past, kept })?;
        planner.add(Output { suffix, private, key, indexed: &[KEY], ..table })
    }

    /// The groups of this epoch's rows, less those of windows that `watermark` has closed.
    fn changes(&self, watermark: Option<i64>) -> Result<Rows> {
        let mut rows = self.groups.place(self.new.clone())?;
        if self.clock.is_some() {
            rows = rows.filter(match self.groups.is_session() {
                true => is_on_time(ident(START), watermark),
                false => is_after(ident(END), watermark),
            })?;
        }
        self.groups.aggregate(rows, self.groups.measures.kept(), Some(min(ident(SIGN)).alias(LEAST_SIGN)))
    }
}

struct Changes(Arc<Incremental>);

#[async_trait]
impl Recipe for Changes {
    async fn rows(&self, epoch: Epoch<'_>) -> Result<Option<Rows>> {
        match &self.0.clock {
            _ if self.0.input.is_empty() => Ok(None),
            Some(clock) => self.0.changes(Reading::of(epoch, clock).await?.watermark).map(Some),
            None => self.0.changes(None).map(Some),
        }
    }
}

struct Revisions {
    window: Arc<Incremental>,
    changes: Arc<Slot>,
    past: Arc<Slot>,
    /// The hidden columns that a stored row takes from its group.
    kept: Vec<String>,
}

#[async_trait]
impl Recipe for Revisions {
    async fn rows(&self, epoch: Epoch<'_>) -> Result<Option<Rows>> {
        let Incremental { groups, standing, .. } = &*self.window;
        if self.changes.is_empty() {
            return Ok(None);
        }
        let changes = scan(&self.changes)?;
        let old = self.touched(epoch).await?;
        let mut columns = self.changes.schema().as_ref().clone();
        columns.fields = columns.fields.iter().filter(|field| field.name() != LEAST_SIGN).cloned().collect();
        let mut pieces = conform(changes, &columns)?;
        if let Some(old) = &old {
            pieces = pieces.union(conform(groups.restore(old.clone())?, &columns)?.build()?)?;
        }

        let mut revisions = Vec::from_iter(old.map(retracted).transpose()?);
        if let Some((standing, stale)) = standing.clone().zip(self.stale(epoch).await?) {
            let stale_pieces = pieces.clone().filter(stale.has_row())?;
            revisions.push(self.store(self.recompute(epoch, standing, stale_pieces, &stale).await?)?);
            pieces = pieces.filter(!stale.has_row())?;
        }
        if groups.measures.upkeep != Upkeep::Recompute {
            revisions.push(self.store(groups.merge(pieces)?)?);
        }
        union(revisions, &self.past.schema())
    }
}

impl Revisions {
    /// The stored rows that this epoch replaces.
    async fn touched(&self, epoch: Epoch<'_>) -> Result<Option<Rows>> {
        if self.past.is_empty() {
            return Ok(None);
        }
        let found = Keys::of(epoch, scan(&self.changes)?).await?.find(&self.past)?;
        if !self.window.groups.is_session() {
            return Ok(Some(found));
        }
        let overlaps =
            |(start, end)| ident(WINDOW_END).gt(instant(start)).and(ident(WINDOW_START).lt(instant(end)));
        let times = Times::of(epoch, scan(&self.changes)?).await?.hull();
        found.filter(times.test(overlaps, ident(WINDOW_START))).map(Some)
    }

    /// The keys of the groups that merging cannot bring up to date, if there are any.
    async fn stale(&self, epoch: Epoch<'_>) -> Result<Option<Arc<Keys>>> {
        let Incremental { groups, standing, .. } = &*self.window;
        let changes = match groups.measures.upkeep {
            _ if standing.is_none() => return Ok(None),
            Upkeep::Add | Upkeep::Merge => scan(&self.changes)?.filter(ident(LEAST_SIGN).lt(lit(0i64)))?,
            Upkeep::Recompute => scan(&self.changes)?,
        };
        Ok(Some(Keys::of(epoch, changes).await?).filter(|keys| !keys.is_empty()))
    }

    /// The groups that take the place of `pieces`, from the standing rows of their times.
    async fn recompute(
        &self,
        epoch: Epoch<'_>,
        standing: Rows,
        pieces: Rows,
        keys: &Arc<Keys>,
    ) -> Result<Rows> {
        let groups = &self.window.groups;
        let within =
            |time: &Expr, start: Expr, end: Expr| time.clone().gt_eq(start).and(time.clone().lt(end));
        let mut times = Times::of(epoch, pieces.clone()).await?;
        if groups.is_session() || times.ranges.len() > MOST_RANGES {
            times = times.hull();
        }
        let wanted = times
            .test(|(start, end)| within(&groups.time, instant(start), instant(end)), groups.time.clone());
        let mut rows =
            with_columns(groups.place(standing.filter(wanted)?)?, [groups.key()])?.filter(keys.has_row())?;
        if groups.is_session() {
            // Another of the key's sessions may reach into these times, and it stays as it is.
            let (start, end, untimed) = ("weir_from", "weir_until", "weir_untimed");
            let bounds = [
                min(ident(START)).alias(start),
                max(ident(END)).alias(end),
                bool_or(ident(START).is_null()).alias(untimed),
            ];
            let reach = pieces.aggregate([ident(KEY).alias("weir_owner")], bounds)?.build()?;
            let is_replaced = within(&ident(START), ident(start), ident(end))
                .or(ident(START).is_null().and(ident(untimed)));
            rows = rows.join_on(reach, JoinType::Inner, [ident(KEY).eq(ident("weir_owner")), is_replaced])?;
        }
        groups.aggregate(rows, &groups.measures.parts, None)
    }

    fn store(&self, groups: Rows) -> Result<Rows> {
        let rows = self.window.groups.show(groups.filter(ident(ROWS).gt(lit(0i64)))?, &self.kept)?;
        added(with_columns(rows, [ident(WINDOW_END).alias(EXPIRES)])?)
    }
}

/// The times that some groups cover.
struct Times {
    /// In order, and apart from each other.
    ranges: Vec<(i64, i64)>,
    untimed: bool,
}

impl Times {
    async fn of(epoch: Epoch<'_>, groups: Rows) -> Result<Self> {
        let (mut all, mut times) = (BTreeSet::new(), Self { ranges: Vec::new(), untimed: false });
        let mut batches = epoch.run(groups.project([ident(START), ident(END)])?).await?;
        while let Some(batch) = batches.try_next().await? {
            let [starts, ends] =
                [0, 1].map(|index| batch.column(index).as_primitive::<TimestampMicrosecondType>());
            times.untimed |= batch.column(0).null_count() > 0;
            all.extend(starts.iter().zip(ends).filter_map(|(start, end)| start.zip(end)));
        }
        for (start, end) in all {
            match times.ranges.last_mut() {
                Some(last) if start <= last.1 => last.1 = last.1.max(end),
                _ => times.ranges.push((start, end)),
            }
        }
        Ok(times)
    }

    fn hull(self) -> Self {
        let whole = self.ranges.first().zip(self.ranges.last()).map(|(first, last)| (first.0, last.1));
        Self { ranges: Vec::from_iter(whole), ..self }
    }

    /// Whether a row `meets` one of the ranges, or lacks its `time` as some of the groups do.
    fn test(&self, meets: impl Fn((i64, i64)) -> Expr, time: Expr) -> Expr {
        let untimed = self.untimed.then(|| time.is_null());
        self.ranges.iter().copied().map(meets).chain(untimed).reduce(Expr::or).unwrap_or(lit(false))
    }
}
