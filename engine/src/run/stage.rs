//! Runs one table's plan into Parquet files, one for all of a small epoch. Rows that fit in
//! memory are encoded and synced beside the epoch's later plans.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering};

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::datatypes::{Int64Type, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::common::DFSchema;
use datafusion::common::runtime::{JoinSet, SpawnedTask};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::logical_expr::ident;
use datafusion::physical_expr::{Partitioning, PhysicalExpr};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::spill::get_record_batch_memory_size;
use datafusion::physical_plan::{ExecutionPlanProperties, execute_stream_partitioned};
use futures::{TryFutureExt, TryStreamExt};

use super::held::Held;
use crate::pipeline::{Table, frame};
use crate::store::{DataFile, FileWriter, Staging};
use crate::{Edge, Error, Result};

/// A file costs a sync, so partitions share one until the table has this many new rows.
const SHARED_ROWS: usize = 128 * 1024;
/// An index is sorted in memory, so its file ends here.
const INDEXED_FILE_ROWS: u64 = 1 << 22;

#[derive(Default)]
pub(super) struct Staged {
    /// All the new rows, if there are any and they fit.
    pub held: Option<Arc<Held>>,
    writing: Vec<SpawnedTask<Result<Vec<DataFile>>>>,
    /// By how much each of the table's findings grew.
    pub findings: Vec<i64>,
    pub next_entry: i64,
}

impl Staged {
    /// Waits until the files are synced, and gives them up.
    pub async fn files(&mut self) -> Result<Vec<DataFile>> {
        let mut files = Vec::new();
        for lane in self.writing.drain(..) {
            files.extend(lane.await.map_err(|error| Error::Internal(error.to_string()))??);
        }
        Ok(files)
    }
}

pub(super) struct Stage<'a> {
    pub name: &'a str,
    pub table: &'a Table,
    pub columns: &'a [usize],
    /// Whether files, and rows within them, must keep the order of the plan's partitions.
    pub ordered: bool,
    /// Whether rows that fit in memory need files as well.
    pub needs_files: bool,
    /// The memory that the epoch's earlier tables hold.
    pub held_bytes: usize,
    pub next_entry: i64,
}

struct Shared {
    name: String,
    schema: SchemaRef,
    staging: Arc<Staging>,
    numbering: Option<(&'static str, &'static str)>,
    next_entry: AtomicI64,
    findings: Vec<(Arc<dyn PhysicalExpr>, AtomicI64)>,
    indexed: &'static [&'static str],
    ordered: bool,
    rows: AtomicUsize,
    /// The first partition's, which the others use too at first.
    first_lane: tokio::sync::Mutex<Lane>,
    /// Covers the rows held for the epoch's later plans, until they outgrow `room`.
    memory: MemoryReservation,
    room: AtomicUsize,
}

/// Files written one after another.
#[derive(Default)]
struct Lane {
    writer: Option<FileWriter>,
    held: Vec<RecordBatch>,
    unwritten: Vec<RecordBatch>,
    files: Vec<DataFile>,
}

impl Stage<'_> {
    pub async fn write(
        self,
        rows: Arc<dyn TableProvider>,
        state: &SessionState,
        staging: &Arc<Staging>,
    ) -> Result<Staged> {
        let schema = Arc::new(self.table.schema.project(self.columns)?);
        let names = schema.fields().iter().map(|field| ident(field.name()));
        let in_order = self.ordered.then(|| crate::operator::keeping_order(state));
        let state = in_order.as_ref().unwrap_or(state);
        let mut plan = state.create_physical_plan(&frame(self.name, rows)?.project(names)?.build()?).await?;
        let threads = state.config().target_partitions();
        // Encoding is the slow part, so it is spread out, unless the rows may be in a chosen order.
        if self.table.edge() != Edge::Replace
            && !self.ordered
            && self.table.output().is_some()
            && plan.output_partitioning().partition_count() < threads
        {
            plan = Arc::new(RepartitionExec::try_new(plan, Partitioning::RoundRobinBatch(threads))?);
        }
        let columns = DFSchema::try_from(Arc::clone(&schema))?;
        let findings = self.table.findings().iter().map(|finding| {
            Ok((state.create_physical_expr(finding.rows.clone(), &columns)?, AtomicI64::new(0)))
        });
        let pool = &state.runtime_env().memory_pool;
        let room = match pool.memory_limit() {
            MemoryLimit::Finite(limit) => (limit / 8).saturating_sub(self.held_bytes),
            _ => 0,
        };
        let shared = Arc::new(Shared {
            indexed: self.table.output().map_or(&[], |output| output.indexed),
            ordered: self.ordered,
            rows: AtomicUsize::new(0),
            first_lane: Default::default(),
            memory: MemoryConsumer::new("new rows").register(pool),
            room: AtomicUsize::new(room),
            name: self.name.to_owned(),
            findings: findings.collect::<Result<_>>()?,
            schema,
            staging: Arc::clone(staging),
            numbering: self.table.edge().numbering(),
            next_entry: AtomicI64::new(self.next_entry),
        });
        let mut writers = JoinSet::new();
        for (number, partition) in execute_stream_partitioned(plan, state.task_ctx())?.into_iter().enumerate()
        {
            writers.spawn(Arc::clone(&shared).write(number, partition).map_ok(move |lane| (number, lane)));
        }
        let mut lanes = Vec::new();
        while let Some(lane) = writers.join_next().await {
            lanes.push(lane.map_err(|error| Error::Internal(error.to_string()))??);
        }
        lanes.sort_by_key(|(number, _)| *number);
        let mut lanes: Vec<Lane> = lanes.into_iter().map(|(_, lane)| lane).collect();
        lanes.insert(0, std::mem::take(&mut *shared.first_lane.lock().await));
        let batches: Vec<_> = lanes.iter_mut().flat_map(|lane| std::mem::take(&mut lane.held)).collect();
        let held = (shared.room.load(Ordering::Relaxed) > 0 && !batches.is_empty()).then(|| {
            let memory = shared.memory.split(shared.memory.size());
            Arc::new(Held { schema: Arc::clone(&self.table.schema), batches, memory })
        });
        let is_needed = self.needs_files || held.is_none();
        lanes.retain(|lane| {
            lane.writer.is_some() || !lane.files.is_empty() || (is_needed && !lane.unwritten.is_empty())
        });
        let close = |lane| {
            let shared = Arc::clone(&shared);
            SpawnedTask::spawn_blocking(move || shared.close(lane))
        };
        Ok(Staged {
            held,
            writing: lanes.into_iter().map(close).collect(),
            findings: shared.findings.iter().map(|(_, count)| count.load(Ordering::Relaxed)).collect(),
            next_entry: shared.next_entry.load(Ordering::Relaxed),
        })
    }
}

impl Shared {
    async fn write(
        self: Arc<Self>,
        partition: usize,
        mut batches: SendableRecordBatchStream,
    ) -> Result<Lane> {
        let mut own = Lane::default();
        while let Some(batch) = batches.try_next().await? {
            if batch.num_rows() == 0 {
                continue;
            }
            let batch = self.prepare(batch)?;
            self.count_findings(&batch)?;
            let is_small = self.rows.fetch_add(batch.num_rows(), Ordering::Relaxed) < SHARED_ROWS;
            match (is_small && !self.ordered) || partition == 0 {
                true => self.append(&mut *self.first_lane.lock().await, batch, is_small)?,
                false => self.append(&mut own, batch, is_small)?,
            }
        }
        Ok(own)
    }

    fn append(&self, lane: &mut Lane, batch: RecordBatch, may_wait: bool) -> Result<()> {
        let size = get_record_batch_memory_size(&batch);
        let fits = self.memory.size() + size <= self.room.load(Ordering::Relaxed)
            && self.memory.try_grow(size).is_ok();
        if fits {
            lane.held.push(batch.clone());
        } else {
            self.room.store(0, Ordering::Relaxed);
            self.memory.free();
            lane.held.clear();
        }
        lane.unwritten.push(batch);
        if fits && may_wait { Ok(()) } else { self.encode(lane) }
    }

    fn encode(&self, lane: &mut Lane) -> Result<()> {
        for batch in lane.unwritten.drain(..) {
            let mut writer = match lane.writer.take() {
                Some(open) => open,
                None => self.staging.create_for(&self.name, &batch, self.indexed)?,
            };
            writer.write(&batch, self.numbering.map(|(_, sign)| sign))?;
            match writer.rows() >= INDEXED_FILE_ROWS && !self.indexed.is_empty() {
                true => lane.files.push(writer.finish()?),
                false => lane.writer = Some(writer),
            }
        }
        Ok(())
    }

    fn close(&self, mut lane: Lane) -> Result<Vec<DataFile>> {
        self.encode(&mut lane)?;
        lane.files.extend(lane.writer.map(FileWriter::finish).transpose()?);
        Ok(lane.files)
    }

    /// Gives the batch the stored schema, and a ledger's new entries their numbers.
    fn prepare(&self, batch: RecordBatch) -> Result<RecordBatch> {
        let (_, mut columns, _) = batch.into_parts();
        if let Some((number, _)) = self.numbering {
            let index = self.schema.index_of(number)?;
            let mut next = self.next_entry.fetch_add(columns[index].null_count() as i64, Ordering::Relaxed)..;
            let numbers = columns[index]
                .as_primitive::<Int64Type>()
                .iter()
                .filter_map(|number| number.or_else(|| next.next()));
            columns[index] = Arc::new(Int64Array::from_iter_values(numbers)) as ArrayRef;
        }
        Ok(RecordBatch::try_new(Arc::clone(&self.schema), columns)?)
    }

    fn count_findings(&self, batch: &RecordBatch) -> Result<()> {
        let signs = self.numbering.and_then(|(_, sign)| batch.column_by_name(sign));
        let signs = signs.map(|calls| calls.as_primitive::<Int64Type>().values());
        for (predicate, count) in &self.findings {
            let applies = predicate.evaluate(batch)?.into_array(batch.num_rows())?;
            let rows = applies.as_boolean().iter().enumerate().filter(|(_, applies)| *applies == Some(true));
            count
                .fetch_add(rows.map(|(row, _)| signs.map_or(1, |signs| signs[row])).sum(), Ordering::Relaxed);
        }
        Ok(())
    }
}
