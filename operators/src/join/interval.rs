//! Pairs the rows of two streams that are close in time. Each side keeps its rows until the
//! watermark shows that no partner can still come.

use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::common::{JoinType, Result, ScalarValue};
use datafusion::logical_expr::{Expr, ident, lit};
use weir_engine::events::Type;
use weir_engine::hidden::EXPIRES;
use weir_engine::pipeline::{Planner, Slot};
use weir_engine::{Edge, Output, View};

use super::{Join, Kind, Matching, OTHER_KEY};
use crate::stateful::{
    Epoch, KEY, Keys, Recipe, Rows, instant, names, output, scan, schema_with, shifted, time_column, union,
    with_columns,
};
use crate::watermark::{Clock, Dues, Input, Late, Patience, Reading, Timed, is_after, is_on_time};

const TIME: &str = "weir_time";
const OTHER_TIME: &str = "weir_other_time";

pub(super) fn plan(
    planner: &mut Planner<'_>,
    join: &Join,
    matching: Matching,
    within: i64,
) -> weir_engine::Result<()> {
    let (input, with) = (planner.read(&join.input, View::New)?, planner.read(&join.with, View::New)?);
    let (own, other) = (scan(&input)?, scan(&with)?);
    let time = time_column(&join.input, own.schema(), join.column.as_deref(), "column")?;
    let with_column = join.with_column.as_deref().or(join.column.as_deref());
    let with_time = time_column(&join.with, other.schema(), with_column, "with_column")?;
    let times = vec![
        Input::new(planner, &join.input, own.clone(), time.clone())?,
        Input::new(planner, &join.with, other.clone(), with_time.clone())?,
    ];
    let clock = Clock::new(planner, Patience::new(join.lateness, join.idle), times);
    let before = Arc::clone(&clock.past);

    let own = with_columns(own, [matching.input_key.clone().alias(KEY), time.clone().alias(TIME)])?;
    let left = Side::add(planner, ".left", own, &input.schema(), within, &before)?;
    let other = matching.other_side(other, vec![with_time.clone().alias(TIME)])?;
    // A left row is found to have no partner only when it expires, and they must still be there.
    let reach = if matching.kind == Kind::Left { 2 * within } else { within };
    let right = Side::add(planner, ".right", other, &matching.added_schema, reach, &before)?;

    let expiries = |slot| Timed::new(scan(slot)?, ident(EXPIRES));
    let waiting = planner.read(&left.new.table, View::Current)?;
    let dues = Dues { added: expiries(&left.new)?, all: expiries(&waiting)? };
    let after = clock.add(planner, (matching.kind == Kind::Left).then_some(dues))?;
    let reads = [&left.new, &left.past, &right.new, &right.past, &waiting, &before, &after];
    let reads = reads.into_iter().map(scan).collect::<Result<_>>()?;
    let shown = Arc::clone(&matching.shown);
    let pairs = Pairs { left, right, waiting, before: Arc::clone(&before), after, matching, within };
    planner.add(output(Edge::Append, shown, reads, pairs)?)?;

    for (suffix, input, time) in [("_late", input, time), ("_with_late", with, with_time)] {
        Late { input, time, clock: Arc::clone(&before), cutoff: Box::new(|mark| mark) }
            .add(planner, suffix)?;
    }
    Ok(())
}

/// One stream's rows that came on time.
struct Side {
    new: Arc<Slot>,
    past: Arc<Slot>,
}

impl Side {
    /// Keeps `columns` of `rows`, until the watermark is more than `reach` past their time.
    fn add(
        planner: &mut Planner<'_>,
        suffix: &'static str,
        rows: Rows,
        columns: &SchemaRef,
        reach: i64,
        clock: &Arc<Slot>,
    ) -> weir_engine::Result<Self> {
        let own = [(KEY, DataType::Utf8View), (TIME, Type::Time.arrow()), (EXPIRES, Type::Time.arrow())];
        let schema = schema_with(columns, own);
        let rows = with_columns(rows, [shifted(ident(TIME), reach + 1).alias(EXPIRES)])?;
        let past = planner.own_past(suffix, Arc::clone(&schema));
        let reads = vec![rows.clone(), scan(clock)?];
        let table = output(Edge::Append, schema, reads, OnTime { rows, clock: Arc::clone(clock) })?;
        let name = planner.add(Output { suffix, private: true, indexed: &[KEY], ..table })?;
        Ok(Self { new: planner.read(&name, View::New)?, past })
    }
}

struct OnTime {
    rows: Rows,
    clock: Arc<Slot>,
}

#[async_trait]
impl Recipe for OnTime {
    async fn rows(&self, epoch: Epoch<'_>) -> Result<Option<Rows>> {
        let watermark = Reading::of(epoch, &self.clock).await?.watermark;
        self.rows.clone().filter(is_on_time(ident(TIME), watermark)).map(Some)
    }
}

struct Pairs {
    left: Side,
    right: Side,
    /// All the left rows.
    waiting: Arc<Slot>,
    before: Arc<Slot>,
    after: Arc<Slot>,
    matching: Matching,
    within: i64,
}

#[async_trait]
impl Recipe for Pairs {
    async fn rows(&self, epoch: Epoch<'_>) -> Result<Option<Rows>> {
        let mut output = Vec::new();
        if !self.left.new.is_empty() {
            output.push(self.with_right_rows(epoch, scan(&self.left.new)?, JoinType::Inner).await?);
        }
        if !self.right.new.is_empty() && !self.left.past.is_empty() {
            let earlier = Keys::of(epoch, scan(&self.right.new)?).await?.find(&self.left.past)?;
            output.push(self.pair(earlier, scan(&self.right.new)?, JoinType::Inner)?);
        }
        if let Some(until) = Reading::of(epoch, &self.after).await?.closes {
            let was_waiting = is_after(ident(EXPIRES), Reading::of(epoch, &self.before).await?.watermark);
            let due = scan(&self.waiting)?.filter(was_waiting.and(ident(EXPIRES).lt_eq(instant(until))))?;
            let nulls =
                names(&self.matching.added_schema).into_iter().map(|name| lit(ScalarValue::Null).alias(name));
            output.push(with_columns(self.with_right_rows(epoch, due, JoinType::LeftAnti).await?, nulls)?);
        }
        union(output, &self.matching.shown)
    }
}

impl Pairs {
    async fn with_right_rows(&self, epoch: Epoch<'_>, left: Rows, kind: JoinType) -> Result<Rows> {
        let keys = Keys::of(epoch, left.clone()).await?;
        let right =
            keys.find(&self.right.past)?.union(scan(&self.right.new)?.filter(keys.has_row())?.build()?)?;
        self.pair(left, right, kind)
    }

    fn pair(&self, left: Rows, right: Rows, kind: JoinType) -> Result<Rows> {
        let columns = names(&self.matching.added_schema).into_iter().map(ident);
        let right =
            right.project(columns.chain([ident(KEY).alias(OTHER_KEY), ident(TIME).alias(OTHER_TIME)]))?;
        let [earliest, latest] = [-self.within, self.within].map(|offset| shifted(ident(TIME), offset));
        let conditions: [Expr; 2] =
            [ident(KEY).eq(ident(OTHER_KEY)), ident(OTHER_TIME).between(earliest, latest)];
        left.join_on(right.build()?, kind, conditions)
    }
}
