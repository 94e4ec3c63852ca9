//! `emit: final`: keeps windows to itself, and appends each once the watermark has passed its end.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::common::{JoinType, Result};
use datafusion::logical_expr::{Expr, ident, lit};
use weir_engine::hidden::SIGN;
use weir_engine::pipeline::{Planner, Slot};
use weir_engine::{Edge, Output, View};

use super::groups::{Span, WINDOW_END};
use super::revise::Incremental;
use crate::stateful::{Epoch, NUMBER, Recipe, Rows, instant, output, scan, schema_with, union};
use crate::watermark::{Clock, Dues, Input, Late, Patience, Reading, Timed, is_after, is_on_time};

pub fn plan(
    planner: &mut Planner<'_>,
    mut window: Incremental,
    patience: Patience,
) -> weir_engine::Result<()> {
    let (input, time, span) = (Arc::clone(&window.input), window.groups.time.clone(), window.groups.span);
    let times = Input::new(planner, &input.table, scan(&input)?, time.clone())?;
    let clock = Clock::new(planner, patience, vec![times]);
    let before = Arc::clone(&clock.past);
    let recomputes_sessions = window.groups.is_session() && window.standing.is_some();
    if recomputes_sessions {
        let on_time = OnTime { new: window.new.clone(), time: time.clone(), clock: Arc::clone(&before) };
        window.standing = Some(on_time.add(planner)?);
    }
    let shown = Arc::clone(&window.shown);
    let open = Incremental { clock: Some(Arc::clone(&before)), ..window }.add(planner, ".open")?;

    let revised = scan(&planner.read(&open, View::New)?)?.filter(ident(SIGN).gt(lit(0i64)))?;
    let open = planner.read(&open, View::Current)?;
    let ends = |rows| Timed::new(rows, ident(WINDOW_END));
    let after = clock.add(planner, Some(Dues { added: ends(revised.clone())?, all: ends(scan(&open)?)? }))?;
    let reads = vec![scan(&before)?, scan(&after)?, scan(&open)?, revised.clone()];
    let split_off = recomputes_sessions.then_some(revised);
    let closed = Closed { before: Arc::clone(&before), after, open, split_off };
    planner.add(output(Edge::Append, shown, reads, closed)?)?;

    let cutoff = Box::new(move |watermark| match span {
        Span::Fixed { slide, zone, .. } => {
            slide.edges_around(zone, watermark, 1).map_or(watermark, |own| own[0])
        }
        Span::Session { .. } => watermark,
    });
    Late { input, time, clock: before, cutoff }.add(planner, "_late")
}

struct Closed {
    before: Arc<Slot>,
    after: Arc<Slot>,
    open: Arc<Slot>,
    /// This epoch's sessions. A reversal can split one off that lies wholly behind the watermark.
    split_off: Option<Rows>,
}

#[async_trait]
impl Recipe for Closed {
    async fn rows(&self, epoch: Epoch<'_>) -> Result<Option<Rows>> {
        let Some(until) = Reading::of(epoch, &self.after).await?.closes else { return Ok(None) };
        let was_open = is_after(ident(WINDOW_END), Reading::of(epoch, &self.before).await?.watermark);
        let closed =
            scan(&self.open)?.filter(was_open.clone().and(ident(WINDOW_END).lt_eq(instant(until))))?;
        let split_off = self.split_off.clone().map(|sessions| sessions.filter(!was_open)).transpose()?;
        union([closed].into_iter().chain(split_off), &self.open.schema())
    }
}

/// A late row can fall in a session that is still open, so the input's standing rows are not the
/// session's. These are.
struct OnTime {
    new: Rows,
    time: Expr,
    clock: Arc<Slot>,
}

impl OnTime {
    /// Keeps the rows, and returns those that stand.
    fn add(self, planner: &mut Planner<'_>) -> weir_engine::Result<Rows> {
        let schema = schema_with(self.new.schema().as_arrow(), []);
        let table = output(Edge::Append, schema, vec![self.new.clone(), scan(&self.clock)?], self)?;
        let name = planner.add(Output { suffix: ".rows", private: true, ..table })?;
        let rows = scan(&planner.read(&name, View::Current)?)?;
        let gone =
            rows.clone().filter(ident(SIGN).lt(lit(0i64)))?.project([ident(NUMBER).alias("weir_gone")])?;
        let is_gone = ident(NUMBER).eq(ident("weir_gone"));
        Ok(rows.join_on(gone.build()?, JoinType::LeftAnti, [is_gone])?)
    }
}

#[async_trait]
impl Recipe for OnTime {
    async fn rows(&self, epoch: Epoch<'_>) -> Result<Option<Rows>> {
        let watermark = Reading::of(epoch, &self.clock).await?.watermark;
        self.new.clone().filter(is_on_time(self.time.clone(), watermark)).map(Some)
    }
}
