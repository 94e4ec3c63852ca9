//! Finds reports that repeat another call's usage under an identity of their own: a span's
//! ancestors, and the snapshots that a forked session replays.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch, StringViewArray, UInt32Array};
use arrow::compute::{filter_record_batch, is_not_null, take_record_batch};
use arrow::datatypes::Int64Type;
use datafusion::common::Result;
use datafusion::execution::SendableRecordBatchStream;
use foldhash::{HashMap, HashMapExt, HashSet, HashSetExt};
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use weir_engine::events::kind;
use weir_engine::groups::{Gathered, Grouper};
use weir_engine::operator::{Operator, Plan, Task, assemble};
use weir_engine::store::{Keys, Lookup};

use super::columns::{KEY, PARTS, SUPERSEDED, get};

pub const TRACE: &str = "trace_id";
pub const NEEDS: &[&str] = &[KEY, SUPERSEDED, "kind", TRACE, "span_id", "parent_span_id"];

/// Passes new reports on, then adds a marker for each report that they show to be superseded.
#[derive(Serialize, Deserialize)]
pub struct Supersede {
    /// The earlier reports, by trace.
    pub earlier: Option<Lookup>,
}

impl Operator for Supersede {
    const NAME: &'static str = "SupersedeExec";

    fn partitions(&self, _: &[Plan]) -> usize {
        1
    }

    fn gathers_inputs(&self) -> bool {
        true
    }

    fn execute(self: Arc<Self>, task: Task<'_>) -> Result<SendableRecordBatchStream> {
        let mut new = task.inputs[0].execute(0, Arc::clone(&task.context))?;
        let mut traces = Grouper::new(new.schema(), TRACE, Arc::clone(&task.context))?;
        let mut touched = if self.earlier.is_some() { Keys::default() } else { Keys::everything() };
        Ok(task.spawn(|out| async move {
            while let Some(batch) = new.try_next().await? {
                let ids = get(&batch, TRACE)?;
                if ids.null_count() < ids.len() {
                    touched.add(ids);
                    traces.push(filter_record_batch(&batch, &is_not_null(ids)?)?)?;
                }
                out.emit(assemble(&out.schema, batch.num_rows(), |name| get(&batch, name).cloned())?).await;
            }
            traces.extend(self.earlier.as_ref(), touched).await?;
            for part in traces.finish()? {
                let part = part?;
                for span in part.spans(8192) {
                    let rows = superseded(&part.gather(span)?)?;
                    let marked = assemble(&out.schema, rows.num_rows(), |name| match name {
                        SUPERSEDED => Ok(Arc::new(BooleanArray::from(vec![true; rows.num_rows()]))),
                        _ => get(&rows, name).cloned(),
                    });
                    out.emit(marked?).await;
                }
            }
            Ok(())
        }))
    }
}

struct Reports<'a> {
    kinds: &'a StringViewArray,
    spans: &'a StringViewArray,
    parents: &'a StringViewArray,
    has_usage: Vec<bool>,
}

pub fn value(column: &StringViewArray, row: usize) -> Option<&str> {
    column.is_valid(row).then(|| column.value(row))
}

/// The rows that need a marker and have none yet.
fn superseded(traces: &Gathered) -> Result<RecordBatch> {
    let text = |name| Result::<_>::Ok(get(&traces.rows, name)?.as_string_view());
    let mut has_usage = vec![false; traces.rows.num_rows()];
    for bucket in PARTS {
        let counts = get(&traces.rows, bucket)?.as_primitive::<Int64Type>();
        has_usage.iter_mut().zip(counts).for_each(|(has, count)| *has |= count > Some(0));
    }
    let reports = Reports {
        kinds: text("kind")?,
        spans: text("span_id")?,
        parents: text("parent_span_id")?,
        has_usage,
    };
    let (keys, is_marker) = (text(KEY)?, get(&traces.rows, SUPERSEDED)?.as_boolean());
    let mut rows = Vec::new();
    for trace in &traces.groups {
        let mut repeated = reports.ancestors_of_usage(trace.clone());
        repeated.extend(reports.replayed(trace.clone()));
        let identity = |row| (value(reports.spans, row), value(keys, row));
        let mut marked: HashSet<_> =
            trace.clone().filter(|row| is_marker.value(*row)).map(identity).collect();
        for row in trace.clone().filter(|row| value(reports.kinds, *row) != Some(kind::LINK)) {
            if value(reports.spans, row).is_some_and(|span| repeated.contains(span))
                && marked.insert(identity(row))
            {
                rows.push(row as u32);
            }
        }
    }
    Ok(take_record_batch(&traces.rows, &UInt32Array::from(rows))?)
}

impl Reports<'_> {
    /// Each row's own id with its parent's.
    fn edges(&self, rows: impl Iterator<Item = usize>) -> impl Iterator<Item = (&str, &str)> {
        let edges = rows.filter_map(|row| value(self.spans, row).zip(value(self.parents, row)));
        edges.filter(|(own, parent)| own != parent)
    }

    fn is(&self, kind: &str, row: usize) -> bool {
        value(self.kinds, row) == Some(kind)
    }

    fn ancestors_of_usage(&self, trace: Range<usize>) -> HashSet<&str> {
        let mut parents: HashMap<&str, &str> = HashMap::new();
        for (span, parent) in self.edges(trace.clone()) {
            parents.entry(span).and_modify(|known| *known = parent.min(known)).or_insert(parent);
        }
        let mut ancestors = HashSet::new();
        for (_, parent) in self.edges(trace.filter(|row| self.is(kind::SPAN, *row) && self.has_usage[*row])) {
            let mut next = Some(parent);
            while let Some(span) = next.filter(|span| ancestors.insert(*span)) {
                next = parents.get(span).copied();
            }
        }
        ancestors
    }

    /// Sessions that copied this snapshot from their parent. If the parent's log is not at hand,
    /// one of its forks stands in for it.
    fn replayed(&self, trace: Range<usize>) -> Vec<&str> {
        let snapshots = trace.filter(|row| self.is(kind::SNAPSHOT, *row));
        let sessions: HashSet<&str> = snapshots.clone().filter_map(|row| value(self.spans, row)).collect();
        let mut first_forks: HashMap<&str, &str> = HashMap::new();
        for (fork, parent) in self.edges(snapshots.clone()) {
            first_forks.entry(parent).and_modify(|first| *first = fork.min(first)).or_insert(fork);
        }
        let copied = |(fork, parent): &(&str, &str)| {
            sessions.contains(parent) || first_forks.get(parent) != Some(fork)
        };
        self.edges(snapshots).filter(copied).map(|(fork, _)| fork).collect()
    }
}
