//! Makes one row of all the reports of a call. Every choice is a minimum in a fixed order of
//! values, so neither the order nor the repetition of reports can change it.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, DynComparator, Int64Array, MapBuilder, MapFieldNames,
    RecordBatch, StringBuilder, UInt32Array, make_comparator, new_null_array,
};
use arrow::compute::{SortOptions, and, is_not_null, min, not, take};
use arrow::datatypes::{DataType, Int64Type, SchemaRef, TimestampMicrosecondType};
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use weir_engine::events::SUBSETS;
use weir_engine::groups::{Gathered, Grouper, filter, is_blank};
use weir_engine::ledger::CALLS;
use weir_engine::operator::{Operator, Plan, Task, assemble};
use weir_engine::store::{Keys, Lookup};

use super::columns::{CONFLICT, KEY, PARTS, RANK, SUPERSEDED, get};

pub const NEEDS: &[&str] = &[KEY, RANK, SUPERSEDED, "span_id", "precedence"];

/// Taken from the report with the best counts or, where that has none, from the next best.
const TERMS: &[&str] = &["provider", "model", "service_tier", "region", "stated_cost", "call_id"];
/// Chosen one by one, whatever the counts.
const ATTRIBUTION: &[&str] = &["event_time", "account", "project", "session_id", "latency_ms"];
/// Only break ties. They come last, so a query that leaves them out gets the same other values.
const PROVENANCE: &[&str] = &["source", "origin", "line", "dialect"];

/// Its input is the new reports.
#[derive(Serialize, Deserialize)]
pub struct Merge {
    /// The earlier reports, by call. A call is merged from all of them or not at all.
    pub earlier: Option<Lookup>,
    /// Whether to merge calls that have no new report too.
    pub every_call: bool,
    /// Whether to give a row with `calls` = 0 for a call whose reports are all superseded.
    pub tombstones: bool,
}

impl Operator for Merge {
    const NAME: &'static str = "MergeExec";

    fn partitions(&self, _: &[Plan]) -> usize {
        1
    }

    fn gathers_inputs(&self) -> bool {
        true
    }

    fn execute(self: Arc<Self>, task: Task<'_>) -> Result<SendableRecordBatchStream> {
        let mut new = task.inputs[0].execute(0, Arc::clone(&task.context))?;
        let mut calls = Grouper::new(new.schema(), KEY, Arc::clone(&task.context))?;
        let chooses = self.earlier.is_some() && !self.every_call;
        let mut touched = if chooses { Keys::default() } else { Keys::everything() };
        let threads = task.context.session_config().target_partitions();
        Ok(task.spawn(|out| async move {
            while let Some(batch) = new.try_next().await? {
                touched.add(get(&batch, KEY)?);
                calls.push(batch)?;
            }
            calls.extend(self.earlier.as_ref(), touched).await?;
            for part in calls.finish()? {
                let part = Arc::new(part?);
                let mut lone: Vec<_> = part.lone_rows().into_iter().enumerate().collect();
                // Threads read far apart. In order of time, a row group covers little of it and can be skipped.
                lone.sort_by_cached_key(|(batch, _)| earliest(&part.batches[*batch]));
                let lone = lone.into_iter().map(|(batch, rows)| Job::Lone(batch, rows));
                let jobs: Vec<Job> = lone.chain(part.spans(8192).into_iter().map(Job::Repeated)).collect();
                let start = |job| {
                    let (part, schema, tombstones) =
                        (Arc::clone(&part), Arc::clone(&out.schema), self.tombstones);
                    SpawnedTask::spawn(async move {
                        match job {
                            Job::Lone(batch, rows) => pass(&part.batches[batch], &rows, &schema),
                            Job::Repeated(span) => merge(&part.gather(span)?, &schema, tombstones),
                        }
                    })
                };
                let mut merged = stream::iter(jobs).map(start).buffered(threads);
                while let Some(batch) = merged.next().await {
                    out.emit(batch.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))??).await;
                }
            }
            Ok(())
        }))
    }
}

fn earliest(reports: &RecordBatch) -> Option<i64> {
    min(reports.column_by_name("event_time")?.as_primitive::<TimestampMicrosecondType>())
}

enum Job {
    Lone(usize, BooleanArray),
    Repeated(std::ops::Range<usize>),
}

/// A call with a single report is that report.
fn pass(batch: &RecordBatch, lone: &BooleanArray, schema: &SchemaRef) -> Result<RecordBatch> {
    let billed = and(&is_not_null(get(batch, KEY)?)?, &not(get(batch, SUPERSEDED)?.as_boolean())?)?;
    let rows = batch.num_rows();
    let calls = assemble(schema, rows, |name| match name {
        CALLS => Ok(Arc::new(Int64Array::from_value(1, rows))),
        CONFLICT => Ok(new_null_array(&DataType::Utf8View, rows)),
        _ => get(batch, name).cloned(),
    })?;
    filter(&calls, &and(lone, &billed)?)
}

/// Compares rows column by column. Nulls come last.
#[derive(Default)]
struct Order(Vec<DynComparator>);

impl Order {
    fn by(mut self, column: &dyn Array, descending: bool) -> Result<Self> {
        if !is_blank(column) {
            self.0.push(make_comparator(column, column, SortOptions { descending, nulls_first: false })?);
        }
        Ok(self)
    }

    fn by_names<'a>(
        self,
        rows: &RecordBatch,
        names: impl IntoIterator<Item = &'a str>,
        descending: bool,
    ) -> Result<Self> {
        let mut columns = names.into_iter().filter_map(|name| rows.column_by_name(name));
        columns.try_fold(self, |order, column| order.by(column, descending))
    }

    fn compare(&self, a: u32, b: u32) -> Ordering {
        self.0
            .iter()
            .map(|compare| compare(a as usize, b as usize))
            .find(|order| order.is_ne())
            .unwrap_or(Ordering::Equal)
    }
}

/// One call's reports.
struct Call {
    /// Indexes into `Merger::ranked`.
    reports: std::ops::Range<usize>,
    stands: bool,
}

struct Merger<'a> {
    rows: &'a RecordBatch,
    /// Row numbers: call by call, and within a call from the best counts to the worst.
    ranked: Vec<u32>,
    calls: Vec<Call>,
    /// Orders reports by their say in attribution.
    trust: Order,
}

fn merge(gathered: &Gathered, schema: &SchemaRef, tombstones: bool) -> Result<RecordBatch> {
    let rows = &gathered.rows;
    let superseded = superseded_rows(gathered)?;
    let totals = totals(rows)?;
    let counts = Order::default()
        .by(&superseded, false)?
        .by(&is_not_null(&totals)?, true)?
        .by_names(rows, [RANK, "precedence"], false)?
        .by(&totals, true)?
        .by_names(
            rows,
            PARTS.into_iter().rev().chain(SUBSETS.iter().map(|c| c.name)).chain(["context_tokens"]),
            true,
        )?
        .by_names(rows, [TERMS, PROVENANCE].concat(), false)?;
    let mut ranked: Vec<u32> = (0..rows.num_rows() as u32).collect();
    let mut calls = Vec::new();
    for reports in &gathered.groups {
        ranked[reports.clone()].sort_unstable_by(|a, b| counts.compare(*a, *b));
        let stands = !superseded.value(ranked[reports.start] as usize);
        if stands || tombstones {
            calls.push(Call { reports: reports.clone(), stands });
        }
    }
    let trust = Order::default().by_names(rows, [RANK, "precedence", "event_time"], false)?;
    let merger = Merger { rows, ranked, calls, trust };
    assemble(schema, merger.calls.len(), |name| merger.column(name))
}

/// Markers, and the reports of the spans that they mark.
fn superseded_rows(gathered: &Gathered) -> Result<BooleanArray> {
    let markers = get(&gathered.rows, SUPERSEDED)?.as_boolean();
    if markers.true_count() == 0 {
        return Ok(markers.clone());
    }
    let spans = get(&gathered.rows, "span_id")?.as_string_view();
    let mut superseded = Vec::new();
    for reports in &gathered.groups {
        let marked: foldhash::HashSet<&str> =
            reports.clone().filter(|row| markers.value(*row)).map(|row| spans.value(row)).collect();
        superseded
            .extend(reports.clone().map(|row| spans.is_valid(row) && marked.contains(spans.value(row))));
    }
    Ok(superseded.into())
}

/// The sum of the buckets, null where none was reported.
pub fn totals(rows: &RecordBatch) -> Result<Int64Array> {
    let mut sums = vec![0i64; rows.num_rows()];
    let mut reported = BooleanArray::from(vec![false; rows.num_rows()]);
    for bucket in PARTS {
        let counts = get(rows, bucket)?.as_primitive::<Int64Type>();
        match counts.null_count() {
            0 => sums
                .iter_mut()
                .zip(counts.values())
                .for_each(|(sum, count)| *sum = sum.saturating_add(*count)),
            _ => sums
                .iter_mut()
                .zip(counts)
                .for_each(|(sum, count)| *sum = sum.saturating_add(count.unwrap_or(0))),
        }
        reported = arrow::compute::or(&reported, &is_not_null(counts)?)?;
    }
    let reported = arrow::buffer::NullBuffer::new(reported.values().clone());
    Ok(Int64Array::new(sums.into(), Some(reported).filter(|reported| reported.null_count() > 0)))
}

impl Merger<'_> {
    fn column(&self, name: &str) -> Result<ArrayRef> {
        if name == CALLS {
            return Ok(Arc::new(Int64Array::from_iter_values(
                self.calls.iter().map(|call| call.stands.into()),
            )));
        }
        let column = get(self.rows, if name == CONFLICT { "account" } else { name })?;
        if is_blank(column) {
            return Ok(column.slice(0, self.calls.len()));
        }
        let values = Order::default().by(column, false)?;
        let nulls = column.nulls();
        let given = |row: &u32| nulls.is_none_or(|nulls| nulls.is_valid(*row as usize));
        let preferred = |a: &u32, b: &u32| self.trust.compare(*a, *b).then_with(|| values.compare(*a, *b));
        let trusted = |reports: &[u32]| reports.iter().copied().filter(given).min_by(preferred);
        let chosen = match name {
            "tags" => return self.tags(column),
            CONFLICT => self.choose(|reports| {
                let first = trusted(reports)?;
                reports
                    .iter()
                    .copied()
                    .filter(|row| given(row) && values.compare(*row, first).is_ne())
                    .min_by(preferred)
            }),
            _ if ATTRIBUTION.contains(&name) => self.choose(trusted),
            _ if TERMS.contains(&name) => self.choose(|reports| reports.iter().copied().find(given)),
            _ => self.choose(|reports| reports.first().copied()),
        };
        Ok(take(column, &chosen, None)?)
    }

    fn choose(&self, choose: impl Fn(&[u32]) -> Option<u32>) -> UInt32Array {
        self.calls.iter().map(|call| choose(&self.ranked[call.reports.clone()])).collect()
    }

    /// Each tag is chosen on its own, like a column.
    fn tags(&self, column: &ArrayRef) -> Result<ArrayRef> {
        let tags = column.as_map();
        let (keys, values) = (tags.keys().as_string::<i32>(), tags.values().as_string::<i32>());
        let names = MapFieldNames { entry: "entries".into(), key: "key".into(), value: "value".into() };
        let mut merged = MapBuilder::new(Some(names), StringBuilder::new(), StringBuilder::new());
        for call in &self.calls {
            let mut chosen: BTreeMap<&str, (u32, &str)> = BTreeMap::new();
            for row in call.reports.clone().filter(|row| tags.is_valid(*row)) {
                let entries = tags.value_offsets()[row] as usize..tags.value_offsets()[row + 1] as usize;
                for entry in entries.filter(|entry| values.is_valid(*entry)) {
                    let offered = (row as u32, values.value(entry));
                    let best = chosen.entry(keys.value(entry)).or_insert(offered);
                    if self.trust.compare(offered.0, best.0).then(offered.1.cmp(best.1)).is_lt() {
                        *best = offered;
                    }
                }
            }
            for (key, (_, value)) in &chosen {
                merged.keys().append_value(key);
                merged.values().append_value(value);
            }
            merged.append(!chosen.is_empty())?;
        }
        Ok(Arc::new(merged.finish()))
    }
}
