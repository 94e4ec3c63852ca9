//! A step's watermark: the time before which it expects no more rows.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, RecordBatch, TimestampMicrosecondArray};
use arrow::datatypes::{DataType, Schema, SchemaRef, TimestampMicrosecondType};
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::common::Result;
use datafusion::datasource::MemTable;
use datafusion::functions_aggregate::expr_fn::{max, min};
use datafusion::logical_expr::{Expr, cast, ident, lit};
use datafusion::physical_plan::collect;
use futures::TryStreamExt;
use weir_engine::config::Duration;
use weir_engine::events::Type;
use weir_engine::pipeline::{Planner, Slot, Upstream, frame};
use weir_engine::{Backlog, Edge, Finding, Output, Problem, View, clock};

use crate::stateful::{Epoch, Recipe, Rows, first_time, instant, late_columns, output, scan, schema_with};

const MINUTE: i64 = 60_000_000;
/// How far ahead of the wall clock a row's time may be, and still move the watermark.
const SKEW: i64 = MINUTE;
const TIME: &str = "weir_time";
/// The column that names a row's file or partition.
const ORIGIN: &str = "origin";

/// While Weir was not running, no input was idle.
static STARTED: LazyLock<i64> = LazyLock::new(now);

fn now() -> i64 {
    chrono::Utc::now().timestamp_micros()
}

#[derive(Debug, Clone, Copy)]
pub struct Patience {
    lateness: i64,
    idle: i64,
}

impl Patience {
    pub fn new(lateness: Option<Duration>, idle: Option<Duration>) -> Self {
        let micros = |length: Option<Duration>| length.map_or(MINUTE, Duration::micros);
        Self { lateness: micros(lateness), idle: micros(idle) }
    }

    pub fn never_idle(lateness: Option<Duration>) -> Self {
        Self { idle: i64::MAX, ..Self::new(lateness, None) }
    }

    /// For a step that has no watermark without `setting`: refuses any of these keys that is given.
    pub fn refuse(keys: &[(&str, bool)], setting: &str) -> Result<(), Problem> {
        match keys.iter().find(|(_, is_given)| *is_given) {
            Some((key, _)) => Err(Problem::new(format!("`{key}` has no effect without `{setting}`"))
                .under(key)
                .help(format!("add `{setting}`, or remove `{key}`"))),
            None => Ok(()),
        }
    }
}

/// The one row of a clock's table.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Reading {
    pub watermark: Option<i64>,
    wake_at: Option<i64>,
    /// No later than the first time at which the step has something to emit.
    due: Option<i64>,
    /// The watermark, in an epoch that takes it past `due`.
    pub closes: Option<i64>,
    inputs: Vec<Progress>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Progress {
    /// The greatest event time.
    latest: Option<i64>,
    /// When it last gave a row, by the wall clock.
    active: Option<i64>,
    /// If unread rows may be earlier than `latest`, the time that they have reached, if that is known.
    /// It holds for one epoch, and is not stored.
    held_at: Option<Option<i64>>,
}

impl Reading {
    pub async fn of(epoch: Epoch<'_>, slot: &Slot) -> Result<Self> {
        let batches = collect(slot.scan(epoch.0, None, &[], None).await?, epoch.0.task_ctx()).await?;
        let row = batches.iter().find(|batch| batch.num_rows() > 0);
        let time = |index: usize| first_time(row?.column(index));
        let inputs = (4..slot.schema().fields().len()).step_by(2);
        let inputs = inputs
            .map(|index| Progress { latest: time(index), active: time(index + 1), held_at: None })
            .collect();
        Ok(Self { watermark: time(0), wake_at: time(1), due: time(2), closes: time(3), inputs })
    }

    fn schema(inputs: usize) -> SchemaRef {
        let each = (0..inputs).flat_map(|input| [format!("latest_{input}"), format!("active_{input}")]);
        let names: Vec<String> = [clock::WATERMARK, clock::WAKE_AT, "due", "closes"]
            .map(String::from)
            .into_iter()
            .chain(each)
            .collect();
        schema_with(&Schema::empty(), names.iter().map(|name| (name.as_str(), Type::Time.arrow())))
    }

    fn to_rows(&self) -> Result<Rows> {
        let each = self.inputs.iter().flat_map(|input| [input.latest, input.active]);
        let times = [self.watermark, self.wake_at, self.due, self.closes].into_iter().chain(each);
        let column =
            |time| Arc::new(TimestampMicrosecondArray::from(vec![time]).with_timezone("UTC")) as ArrayRef;
        let batch = RecordBatch::try_new(Self::schema(self.inputs.len()), times.map(column).collect())?;
        frame("clock", Arc::new(MemTable::try_new(batch.schema(), vec![vec![batch]])?))
    }

    /// The greatest event time of all inputs, and when the last of them fell silent.
    fn last_heard(&self, started: i64) -> Option<(i64, i64)> {
        let latest = self.inputs.iter().filter_map(|input| input.latest).max()?;
        Some((latest, self.inputs.iter().filter_map(|input| input.active).fold(started, i64::max)))
    }

    /// `followed` holds when the run started and the time now, if inputs can be idle.
    fn advance(&mut self, patience: Patience, followed: Option<(i64, i64)>) {
        let is_idle = |input: &Progress| {
            followed.is_some_and(|(started, now)| {
                let since = input.active.map_or(started, |active| active.max(started));
                since < now && now - since >= patience.idle
            })
        };
        let reached = |input: &Progress| input.held_at.unwrap_or(input.latest);
        let slowest = self.inputs.iter().filter(|input| !is_idle(input)).map(reached).min();
        // Event time runs on from where it stopped, so a pause in a replay does not skip to today.
        let unattended = || {
            let (started, now) = followed?;
            self.last_heard(started).map(|(latest, silent)| latest + (now - silent))
        };
        let reached = slowest.unwrap_or_else(unattended);
        self.watermark = self.watermark.max(reached.map(|time| time.saturating_sub(patience.lateness)));
    }

    /// When silence alone would take the watermark to `due`.
    fn alarm(&self, patience: Patience, started: i64) -> Option<i64> {
        let (latest, silent) = self.last_heard(started)?;
        let wait = self.due?.saturating_add(patience.lateness).saturating_sub(latest);
        Some(silent.saturating_add(wait.max(patience.idle)))
    }
}

/// Rows, and a time that each has.
#[derive(Clone)]
pub struct Timed(Rows);

impl Timed {
    pub fn new(rows: Rows, time: Expr) -> Result<Self> {
        rows.project([time.alias(TIME)]).map(Self)
    }
}

/// The new rows that move a clock.
pub struct Input {
    times: Timed,
    /// Whether they have [`ORIGIN`].
    has_origins: bool,
    upstream: Upstream,
}

impl Input {
    /// `rows` come from the step's input `table`.
    pub fn new(planner: &Planner<'_>, table: &str, rows: Rows, time: Expr) -> Result<Self> {
        let origin = rows.schema().field_with_unqualified_name(ORIGIN).ok();
        let has_origins = origin.is_some_and(|field| field.data_type().is_string());
        let columns = [time.alias(TIME)].into_iter().chain(has_origins.then(|| ident(ORIGIN)));
        Ok(Self { times: Timed(rows.project(columns)?), has_origins, upstream: planner.upstream(table) })
    }

    async fn update(&self, epoch: Epoch<'_>, progress: &mut Progress, now: i64) -> Result<()> {
        let believable = self.times.0.clone().filter(ident(TIME).lt_eq(instant(now + SKEW)))?;
        let (latest, backlog) =
            (epoch.time(believable.clone(), max(ident(TIME))).await?, self.upstream.backlog());
        progress.latest = progress.latest.max(latest);
        if latest.is_some() || backlog != Backlog::None {
            progress.active = Some(now);
        }
        progress.held_at = match backlog {
            Backlog::None | Backlog::InOrder => None,
            Backlog::Among(origins) if self.has_origins => Some(slowest(epoch, believable, origins).await?),
            Backlog::Among(_) | Backlog::Unknown => Some(None),
        };
        Ok(())
    }
}

/// The least of the times that `origins` reach in `rows`, if every one of them is there.
async fn slowest(epoch: Epoch<'_>, rows: Rows, origins: Vec<String>) -> Result<Option<i64>> {
    let mut reached: HashMap<String, Option<i64>> =
        origins.into_iter().map(|origin| (origin, None)).collect();
    let origin = cast(ident(ORIGIN), DataType::Utf8View);
    let mut batches = epoch.run(rows.aggregate([origin], [max(ident(TIME))])?).await?;
    while let Some(batch) = batches.try_next().await? {
        let times = batch.column(1).as_primitive::<TimestampMicrosecondType>();
        for (origin, time) in batch.column(0).as_string_view().iter().zip(times) {
            origin.and_then(|origin| reached.get_mut(origin)).into_iter().for_each(|reached| *reached = time);
        }
    }
    Ok(reached.into_values().min().flatten())
}

/// The times at which a step has rows to emit.
pub struct Dues {
    /// Those that this epoch adds.
    pub added: Timed,
    pub all: Timed,
}

/// A step's clock before its table is added.
pub struct Clock {
    /// What it read before this epoch, by which rows are judged late.
    pub past: Arc<Slot>,
    patience: Patience,
    inputs: Vec<Input>,
}

impl Clock {
    pub fn new(planner: &mut Planner<'_>, patience: Patience, inputs: Vec<Input>) -> Self {
        LazyLock::force(&STARTED);
        Self { past: planner.own_past(clock::SUFFIX, Reading::schema(inputs.len())), patience, inputs }
    }

    /// Adds the clock's table, and returns what it reads after this epoch.
    pub fn add(self, planner: &mut Planner<'_>, dues: Option<Dues>) -> weir_engine::Result<Arc<Slot>> {
        let timed = self
            .inputs
            .iter()
            .map(|input| &input.times)
            .chain(dues.iter().flat_map(|dues| [&dues.added, &dues.all]));
        let reads = timed.map(|timed| timed.0.clone()).chain([scan(&self.past)?]).collect();
        let schema = self.past.schema();
        let tick = Tick { clock: self, dues, followed: planner.is_following() };
        let table = output(Edge::Replace, schema, reads, tick)?;
        let name = planner.add(Output { suffix: clock::SUFFIX, private: true, ..table })?;
        planner.read(&name, View::New)
    }
}

struct Tick {
    clock: Clock,
    dues: Option<Dues>,
    followed: bool,
}

#[async_trait]
impl Recipe for Tick {
    async fn rows(&self, epoch: Epoch<'_>) -> Result<Option<Rows>> {
        let (Clock { past, patience, inputs }, now) = (&self.clock, now());
        let mut reading = Reading { closes: None, ..Reading::of(epoch, past).await? };
        for (input, progress) in inputs.iter().zip(&mut reading.inputs) {
            input.update(epoch, progress, now).await?;
        }
        let started =
            inputs.iter().filter_map(|input| input.upstream.watched_since()).fold(*STARTED, i64::max);
        reading.advance(*patience, self.followed.then_some((started, now)));
        if let Some(Dues { added, all }) = &self.dues {
            let added = epoch.time(added.0.clone(), min(ident(TIME))).await?;
            reading.due = reading.due.into_iter().chain(added).min();
            reading.closes = reading.watermark.filter(|mark| reading.due.is_some_and(|due| due <= *mark));
            if let Some(watermark) = reading.closes {
                let open = all.0.clone().filter(ident(TIME).gt(instant(watermark)))?;
                reading.due = epoch.time(open, min(ident(TIME))).await?;
            }
        }
        // A bounded run sets it too, for a followed one that comes after.
        reading.wake_at = reading.alarm(*patience, started);
        reading.to_rows().map(Some)
    }
}

/// Whether `time` is after the `watermark`. With none yet, any time is.
pub fn is_after(time: Expr, watermark: Option<i64>) -> Expr {
    match watermark {
        Some(watermark) => time.gt(instant(watermark)),
        None => time.is_not_null(),
    }
}

/// Whether `time` is the `watermark` or after it.
pub fn is_on_time(time: Expr, watermark: Option<i64>) -> Expr {
    is_after(time, watermark.map(|watermark| watermark.saturating_sub(1)))
}

/// The rows of `input` that came too late for a step, or without a time.
pub struct Late {
    pub input: Arc<Slot>,
    pub time: Expr,
    pub clock: Arc<Slot>,
    /// The earliest time that is not late, at a given watermark.
    pub cutoff: Box<dyn Fn(i64) -> i64 + Send + Sync>,
}

impl Late {
    pub fn add(self, planner: &mut Planner<'_>, suffix: &'static str) -> weir_engine::Result<()> {
        let rows = scan(&self.input)?.project(late_columns(&self.input.schema()).into_iter().map(ident))?;
        let schema = schema_with(rows.schema().as_arrow(), []);
        let table = output(Edge::Append, schema, vec![rows.clone(), scan(&self.clock)?], self)?;
        let findings = vec![Finding { label: Finding::LATE, rows: lit(true), incomplete: false }];
        planner.add(Output { suffix, findings, ..table })?;
        planner.derives(suffix, rows.plan());
        Ok(())
    }
}

#[async_trait]
impl Recipe for Late {
    async fn rows(&self, epoch: Epoch<'_>) -> Result<Option<Rows>> {
        if self.input.is_empty() {
            return Ok(None);
        }
        let cutoff = Reading::of(epoch, &self.clock).await?.watermark.map(&self.cutoff);
        scan(&self.input)?.filter(is_on_time(self.time.clone(), cutoff).is_not_true()).map(Some)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Patience = Patience { lateness: 5, idle: 60 };

    /// Each input is its greatest event time, and when it was last active.
    fn reading(inputs: &[Option<(i64, i64)>]) -> Reading {
        let progress = |input: &Option<(i64, i64)>| Progress {
            latest: input.map(|input| input.0),
            active: input.map(|input| input.1),
            held_at: None,
        };
        Reading { inputs: inputs.iter().map(progress).collect(), ..Reading::default() }
    }

    #[test]
    fn idle_inputs_hold_nothing_back_and_only_while_followed() {
        let (fast, slow) = (Some((500, 1050)), Some((100, 1000)));
        let cases = [
            ("bounded", [fast, slow], None, Some(95)),
            ("bounded, one never heard", [fast, None], None, None),
            ("both active", [fast, slow], Some((0, 1059)), Some(95)),
            ("one idle", [fast, slow], Some((0, 1060)), Some(495)),
            ("one never heard", [fast, None], Some((0, 1050)), Some(495)),
            ("all idle", [fast, slow], Some((0, 1250)), Some(695)),
            ("just restarted", [fast, slow], Some((9000, 9001)), Some(95)),
            ("idle since the restart", [fast, slow], Some((9000, 9100)), Some(595)),
        ];
        for (name, inputs, followed, watermark) in cases {
            let mut reading = reading(&inputs);
            reading.advance(PATIENCE, followed);
            assert_eq!(reading.watermark, watermark, "{name}");
        }
    }

    #[test]
    fn the_alarm_rings_at_the_first_moment_that_something_is_due() {
        assert_eq!(reading(&[Some((500, 1000))]).alarm(PATIENCE, 0), None);
        for due in [496, 520, 900] {
            let mut reading = Reading { due: Some(due), ..reading(&[Some((500, 1000))]) };
            let alarm = reading.alarm(PATIENCE, 0).unwrap();
            reading.advance(PATIENCE, Some((0, alarm - 1)));
            assert!(reading.watermark < Some(due));
            reading.advance(PATIENCE, Some((0, alarm)));
            assert!(reading.watermark >= Some(due));
        }
    }
}
