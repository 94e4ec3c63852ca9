//! `NAME_unmatched`: reports that were given no key, less links and the spans that a deeper one supersedes.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, UInt32Array, new_null_array,
};
use arrow::compute::{and, take_record_batch};
use arrow::datatypes::{DataType, Field, Int64Type, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Result, project_schema};
use datafusion::datasource::TableType;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::{Expr, lit};
use foldhash::HashSet;
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use weir_engine::events::kind;
use weir_engine::groups::{Gathered, Grouper, filter};
use weir_engine::hidden::{ENTRY, SIGN};
use weir_engine::operator::{self, Emitter, Operator, Plan, Task, assemble};
use weir_engine::pipeline::{Planner, Slot, frame};
use weir_engine::store::{Keys, Lookup};
use weir_engine::{Edge, Finding, Output, View};

use super::columns::{KEY, RANK, SUPERSEDED, get, report_schema, subset};
use super::lineage::{TRACE, value};

const SUFFIX: &str = "_unmatched";
/// The sign that a marker has while it is grouped with listed reports.
const MARKER: i64 = 0;

fn shown_schema() -> SchemaRef {
    subset(&report_schema(), |name| ![KEY, RANK, SUPERSEDED].contains(&name))
}

fn numbered_schema() -> SchemaRef {
    let numbering = [ENTRY, SIGN].map(|name| Arc::new(Field::new(name, DataType::Int64, true)));
    Arc::new(Schema::new([&shown_schema().fields()[..], &numbering].concat()))
}

/// `edge` is that of `reports`. If they are replaced in every epoch, so is this table.
pub fn plan(planner: &mut Planner<'_>, reports: &str, edge: Edge) -> weir_engine::Result<()> {
    let appends = edge == Edge::Append;
    let table = UnmatchedTable {
        new_reports: planner.read(reports, View::New)?,
        past: appends.then(|| {
            [planner.own_past(".reports", report_schema()), planner.own_past(SUFFIX, numbered_schema())]
        }),
    };
    let label = "reported only by a lower rank and without a global id, so listed but not billed";
    let edge = if appends { Edge::Update } else { Edge::Replace };
    planner.add(Output {
        suffix: SUFFIX,
        hidden_reads: table.past.iter().flatten().chain([&table.new_reports]).cloned().collect(),
        findings: vec![Finding { label, rows: lit(true), incomplete: false }],
        indexed: if appends { &[TRACE] } else { &[] },
        key: ["source", "origin", "line", "call_id", TRACE, "span_id"].map(str::to_owned).into(),
        ..Output::new(edge, frame("unmatched", Arc::new(table))?.build()?)
    })?;
    Ok(())
}

#[derive(Debug)]
struct UnmatchedTable {
    new_reports: Arc<Slot>,
    /// The earlier reports, and this table's own rows.
    past: Option<[Arc<Slot>; 2]>,
}

#[async_trait]
impl TableProvider for UnmatchedTable {
    fn schema(&self) -> SchemaRef {
        if self.past.is_some() { numbered_schema() } else { shown_schema() }
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let (earlier, listed) = match &self.past {
            Some([reports, own]) => (reports.lookup(None, TRACE)?, own.lookup(None, TRACE)?),
            None => (None, None),
        };
        let new = self.new_reports.scan(state, None, &[], None).await?;
        Ok(operator::plan(
            Unmatched { earlier, listed },
            project_schema(&self.schema(), projection)?,
            vec![new],
        ))
    }
}

/// Lists the new reports that have no key, and retracts those that a new marker supersedes.
#[derive(Serialize, Deserialize)]
pub struct Unmatched {
    /// The earlier reports, for their markers.
    earlier: Option<Lookup>,
    listed: Option<Lookup>,
}

impl Operator for Unmatched {
    const NAME: &'static str = "UnmatchedExec";

    fn partitions(&self, _: &[Plan]) -> usize {
        1
    }

    fn gathers_inputs(&self) -> bool {
        true
    }

    fn execute(self: Arc<Self>, task: Task<'_>) -> Result<SendableRecordBatchStream> {
        let (context, schema) = (Arc::clone(&task.context), numbered_schema());
        let mut new = task.inputs[0].execute(0, Arc::clone(&context))?;
        let mut traces = Grouper::new(Arc::clone(&schema), TRACE, Arc::clone(&context))?;
        Ok(task.spawn(|out| async move {
            let mut touched = Keys::default();
            while let Some(reports) = new.try_next().await? {
                for (picked, sign) in [(is_unmatched(&reports)?, 1), (is_marker(&reports)?, MARKER)] {
                    let rows = signed(&filter(&reports, &picked)?, &schema, sign)?;
                    touched.add(get(&rows, TRACE)?);
                    traces.push(rows)?;
                }
            }
            if let Some(earlier) = &self.earlier {
                let mut earlier = earlier.find(touched.clone(), &context);
                while let Some(reports) = earlier.try_next().await? {
                    traces.push(signed(&filter(&reports, &is_marker(&reports)?)?, &schema, MARKER)?)?;
                }
            }
            traces.extend(self.listed.as_ref(), touched).await?;
            for part in traces.finish()? {
                let part = part?;
                for (rows, lone) in part.batches.iter().zip(part.lone_rows()) {
                    emit(&out, &filter(rows, &and(&lone, &is_new(rows)?)?)?, 1).await?;
                }
                for span in part.spans(8192) {
                    let (retracted, listed) = changes(&part.gather(span)?)?;
                    emit(&out, &retracted, -1).await?;
                    emit(&out, &listed, 1).await?;
                }
            }
            Ok(())
        }))
    }
}

fn is_marker(reports: &RecordBatch) -> Result<BooleanArray> {
    Ok(get(reports, SUPERSEDED)?.as_boolean().clone())
}

fn is_unmatched(reports: &RecordBatch) -> Result<BooleanArray> {
    let (keys, kinds) = (get(reports, KEY)?, get(reports, "kind")?.as_string_view());
    let markers = is_marker(reports)?;
    let is_listed = |row| keys.is_null(row) && !markers.value(row) && value(kinds, row) != Some(kind::LINK);
    Ok((0..reports.num_rows()).map(|row| Some(is_listed(row))).collect())
}

fn is_new(rows: &RecordBatch) -> Result<BooleanArray> {
    let (numbers, signs) = (get(rows, ENTRY)?, get(rows, SIGN)?.as_primitive::<Int64Type>());
    Ok((0..rows.num_rows()).map(|row| Some(numbers.is_null(row) && signs.value(row) != MARKER)).collect())
}

/// `rows` in `schema`, with this sign and with the numbers that they have, if any.
fn signed(rows: &RecordBatch, schema: &SchemaRef, sign: i64) -> Result<RecordBatch> {
    assemble(schema, rows.num_rows(), |name| -> Result<ArrayRef> {
        match (name, rows.column_by_name(name)) {
            (SIGN, _) => Ok(Arc::new(Int64Array::from_value(sign, rows.num_rows()))),
            (ENTRY, None) => Ok(new_null_array(&DataType::Int64, rows.num_rows())),
            _ => get(rows, name).cloned(),
        }
    })
}

async fn emit(out: &Emitter, rows: &RecordBatch, sign: i64) -> Result<()> {
    out.emit(signed(rows, &out.schema, sign)?).await;
    Ok(())
}

/// The listed rows that are now marked, and the new ones that are not.
fn changes(traces: &Gathered) -> Result<(RecordBatch, RecordBatch)> {
    let rows = &traces.rows;
    let (spans, signs) =
        (get(rows, "span_id")?.as_string_view(), get(rows, SIGN)?.as_primitive::<Int64Type>());
    let (numbers, is_new) = (get(rows, ENTRY)?, is_new(rows)?);
    let (mut retracted, mut listed) = (Vec::new(), Vec::new());
    for trace in &traces.groups {
        let markers = trace.clone().filter(|row| signs.value(*row) == MARKER);
        let marked: HashSet<&str> = markers.filter_map(|row| value(spans, row)).collect();
        for row in trace.clone() {
            match value(spans, row).is_some_and(|span| marked.contains(span)) {
                true if numbers.is_valid(row) => retracted.push(row as u32),
                false if is_new.value(row) => listed.push(row as u32),
                _ => {}
            }
        }
    }
    let take = |picked: Vec<u32>| take_record_batch(rows, &UInt32Array::from(picked));
    Ok((take(retracted)?, take(listed)?))
}
