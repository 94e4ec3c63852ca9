//! The `dedupe` step. Its state is the key and time of every row that it let through.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::{and, filter_record_batch, is_not_null, take_record_batch};
use arrow::datatypes::{DataType, Int64Type, Schema, SchemaRef, TimestampMicrosecondType};
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::common::{JoinType, Result, ScalarValue};
use datafusion::datasource::MemTable;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::{ident, lit};
use futures::TryStreamExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weir_engine::config::{Duration, OneOrMany};
use weir_engine::events::Type;
use weir_engine::groups::{Gathered, Grouper};
use weir_engine::hidden::EXPIRES;
use weir_engine::operator::{self, Operator, Plan, Task};
use weir_engine::pipeline::{Planner, Slot, frame};
use weir_engine::{Edge, Error, Finding, Output, Problem, Reference, Step, View};

use crate::stateful::{
    ARRIVAL, Epoch, KEY, Keys, Recipe, Rows, check_names, conform, from_plan, in_arrival_order, key_type,
    match_key, names, output, scan, schema_with, shifted, time_column, union, with_columns,
};
use crate::watermark::{Clock, Input, Patience, Reading, is_after};

const REPEAT: &str = "weir_repeat";

/// Passes on the first row of each key, and drops the rest. A row with a null in its key is never a duplicate.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Dedupe {
    /// A table that only appends.
    input: String,
    /// The columns that make a row's key.
    by: OneOrMany<String>,
    /// Makes a row a duplicate only of one less than this far from it in time, and lets keys expire. Without it they never do.
    within: Option<Duration>,
    /// With `within`, the time column. Defaults to `event_time`.
    column: Option<String>,
    /// With `within`, how far the watermark stays behind the greatest time seen. Defaults to `1m`.
    lateness: Option<Duration>,
}

#[async_trait]
impl Step for Dedupe {
    const TYPE: &'static str = "dedupe";

    fn inputs(&self) -> weir_engine::Result<Vec<Reference>> {
        Ok(vec![Reference::new(&self.input, "input")])
    }

    async fn plan(&self, planner: &mut Planner<'_>) -> weir_engine::Result<()> {
        let input = planner.read(&self.input, View::New)?;
        let (schema, unchanged) = (input.schema(), scan(&input)?);
        self.check(planner.edge(&self.input)?, &schema)?;
        let time = |_| time_column(&self.input, scan(&input)?.schema(), self.column.as_deref(), "column");
        let time = self.within.map(time).transpose()?;
        let arrivals = in_arrival_order(planner, input, match_key(self.by.0.iter().map(ident).collect()))?;
        let rows = scan(&arrivals)?;

        let (mut expires, mut clock) = (lit(ScalarValue::Null), None);
        if let Some((time, within)) = time.zip(self.within) {
            // A key is forgotten only when later rows show that time has moved on.
            let times = Input::new(planner, &self.input, rows.clone(), time.clone())?;
            let own = Clock::new(planner, Patience::never_idle(self.lateness), vec![times]);
            (expires, clock) = (shifted(time, within.micros()), Some(Arc::clone(&own.past)));
            own.add(planner, None)?;
        }
        let keyed = rows.clone().filter(ident(KEY).is_not_null())?;
        let new = conform(with_columns(keyed, [expires.alias(EXPIRES)])?, &seen_schema())?;
        let past = planner.own_past(".seen", seen_schema());
        let reads = [Ok(new.clone()), scan(&past)]
            .into_iter()
            .chain(clock.iter().map(scan))
            .collect::<Result<_>>()?;
        let recipe = Unseen { new: new.clone(), past, clock, within: self.within.map(Duration::micros) };
        let seen = output(Edge::Append, seen_schema(), reads, recipe)?;
        // Without `within` nothing expires, since every `EXPIRES` is null.
        let seen = planner.add(Output { suffix: ".seen", private: true, indexed: &[KEY], ..seen })?;

        let firsts = scan(&planner.read(&seen, View::New)?)?.project([ident(ARRIVAL).alias("weir_first")])?;
        Repeats { offered: new, passed: firsts.clone() }.add(planner)?;
        let is_first = ident(ARRIVAL).eq(ident("weir_first"));
        let firsts = firsts.join_on(rows.clone().build()?, JoinType::RightSemi, [is_first])?;
        let keyless = conform(rows.filter(ident(KEY).is_null())?, &schema)?;
        let plan = conform(firsts, &schema)?.union(keyless.build()?)?.build()?;
        planner.add(Output::new(Edge::Append, plan))?;
        planner.derives("", unchanged.plan());
        Ok(())
    }
}

impl Dedupe {
    fn check(&self, edge: Edge, schema: &Schema) -> weir_engine::Result<()> {
        if edge != Edge::Append {
            let problem =
                Problem::new(format!("`{}` takes rows back, so a first row may not stand", self.input));
            return Err(problem
                .under("input")
                .help("dedupe its input instead; `meter` merges duplicates by itself")
                .into());
        }
        let mut problems = Vec::from_iter(check_names(&names(schema), "input").err());
        if self.by.0.is_empty() {
            problems.push(Problem::new("`by` must name a column").under("by").help("by: [event_id]"));
        }
        for (index, name) in self.by.0.iter().enumerate() {
            problems.extend(
                key_type(&self.input, schema, name).err().map(|problem| problem.under(index).under("by")),
            );
        }
        match self.within.map(Duration::micros) {
            Some(0) => {
                problems.push(Problem::new("`within` cannot be zero").under("within").help("within: 1h"))
            }
            Some(_) => {}
            None => {
                let given = [("column", self.column.is_some()), ("lateness", self.lateness.is_some())];
                problems.extend(Patience::refuse(&given, "within").err());
            }
        }
        if problems.is_empty() { Ok(()) } else { Err(Error::Config(problems)) }
    }
}

/// A row expires `within` after its time, so expiries are as far apart as times.
fn seen_schema() -> SchemaRef {
    schema_with(
        &Schema::empty(),
        [(KEY, DataType::Utf8View), (ARRIVAL, DataType::Int64), (EXPIRES, Type::Time.arrow())],
    )
}

/// The new rows that repeat no earlier one.
struct Unseen {
    new: Rows,
    past: Arc<Slot>,
    clock: Option<Arc<Slot>>,
    within: Option<i64>,
}

#[async_trait]
impl Recipe for Unseen {
    async fn rows(&self, epoch: Epoch<'_>) -> Result<Option<Rows>> {
        let mut rows = vec![self.new.clone()];
        if !self.past.is_empty() {
            let mut seen = Keys::of(epoch, self.new.clone()).await?.find(&self.past)?;
            if let Some(clock) = &self.clock {
                let watermark = Reading::of(epoch, clock).await?.watermark;
                seen = seen.filter(is_after(ident(EXPIRES), watermark).or(ident(EXPIRES).is_null()))?;
            }
            rows.push(with_columns(seen, [lit(ScalarValue::Null).alias(ARRIVAL)])?);
        }
        let Some(rows) = union(rows, &seen_schema())? else { return Ok(None) };
        let rows = epoch.0.create_physical_plan(&rows.build()?).await?;
        from_plan(operator::plan(Firsts { within: self.within }, seen_schema(), vec![rows])).map(Some)
    }
}

/// A row without content for each one that was dropped, so that they are counted in every commit.
struct Repeats {
    offered: Rows,
    passed: Rows,
}

impl Repeats {
    fn add(self, planner: &mut Planner<'_>) -> weir_engine::Result<()> {
        let schema = schema_with(&Schema::empty(), [(REPEAT, DataType::Boolean)]);
        let table = output(Edge::Append, schema, vec![self.offered.clone(), self.passed.clone()], self)?;
        let findings = vec![Finding { label: Finding::REPEATED, rows: lit(true), incomplete: false }];
        planner.add(Output { suffix: ".repeats", private: true, findings, ..table }).map(drop)
    }
}

#[async_trait]
impl Recipe for Repeats {
    async fn rows(&self, epoch: Epoch<'_>) -> Result<Option<Rows>> {
        let offered = epoch.count(self.offered.clone()).await?;
        let dropped = offered.saturating_sub(epoch.count(self.passed.clone()).await?);
        let batch =
            RecordBatch::try_from_iter([(REPEAT, Arc::new(BooleanArray::from(vec![true; dropped])) as _)])?;
        let table = MemTable::try_new(batch.schema(), vec![vec![batch]])?;
        (dropped > 0).then(|| frame("repeats", Arc::new(table))).transpose()
    }
}

/// Takes rows of the state's columns, where those of earlier epochs have no arrival, and gives
/// the new ones to keep.
#[derive(Serialize, Deserialize)]
pub struct Firsts {
    within: Option<i64>,
}

impl Operator for Firsts {
    const NAME: &'static str = "FirstsExec";

    fn partitions(&self, _: &[Plan]) -> usize {
        1
    }

    fn gathers_inputs(&self) -> bool {
        true
    }

    fn execute(self: Arc<Self>, task: Task<'_>) -> Result<SendableRecordBatchStream> {
        let mut rows = datafusion::physical_plan::execute_stream(
            Arc::clone(&task.inputs[0]),
            Arc::clone(&task.context),
        )?;
        let mut keys = Grouper::new(seen_schema(), KEY, Arc::clone(&task.context))?;
        Ok(task.spawn(|out| async move {
            while let Some(batch) = rows.try_next().await? {
                keys.push(RecordBatch::try_new(seen_schema(), batch.columns().to_vec())?)?;
            }
            for part in keys.finish()? {
                let part = part?;
                for (batch, lone) in part.batches.iter().zip(part.lone_rows()) {
                    out.emit(filter_record_batch(batch, &and(&lone, &is_not_null(&batch[ARRIVAL])?)?)?).await;
                }
                for span in part.spans(8192) {
                    out.emit(self.choose(&part.gather(span)?)?).await;
                }
            }
            Ok(())
        }))
    }
}

impl Firsts {
    fn choose(&self, Gathered { rows, groups }: &Gathered) -> Result<RecordBatch> {
        let arrivals = rows[ARRIVAL].as_primitive::<Int64Type>();
        let expiries = rows[EXPIRES].as_primitive::<TimestampMicrosecondType>();
        let (mut chosen, mut kept) = (Vec::new(), BTreeSet::new());
        for group in groups {
            let mut members = Vec::from_iter(group.clone());
            members.sort_unstable_by_key(|row| arrivals.is_valid(*row).then(|| arrivals.value(*row)));
            kept.clear();
            for row in members {
                let time = expiries.is_valid(row).then(|| expiries.value(row));
                let reach = self.within.map_or(0, |within| within - 1);
                let near =
                    time.map(|time| time.saturating_sub(reach))..=time.map(|time| time.saturating_add(reach));
                if arrivals.is_null(row) || kept.range(near).next().is_none() {
                    kept.insert(time);
                    chosen.extend(arrivals.is_valid(row).then_some(row as u32));
                }
            }
        }
        Ok(take_record_batch(rows, &UInt32Array::from(chosen))?)
    }
}
