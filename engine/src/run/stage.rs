//! Runs one table's plan into Parquet files, one for each partition.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::datatypes::{Int64Type, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::common::DFSchema;
use datafusion::common::runtime::JoinSet;
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::logical_expr::ident;
use datafusion::physical_expr::{Partitioning, PhysicalExpr};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlanProperties, execute_stream_partitioned};
use futures::TryStreamExt;

use crate::pipeline::{Table, frame};
use crate::store::{DataFile, FileWriter, Staging};
use crate::{Edge, Error, Result};

#[derive(Default)]
pub(super) struct Staged {
    pub files: Vec<DataFile>,
    /// By how much each of the table's findings grew.
    pub findings: Vec<i64>,
    pub next_entry: i64,
}

pub(super) struct Stage<'a> {
    pub name: &'a str,
    pub table: &'a Table,
    pub columns: &'a [usize],
    pub next_entry: i64,
}

struct Shared {
    name: String,
    schema: SchemaRef,
    staging: Arc<Staging>,
    numbering: Option<(&'static str, &'static str)>,
    next_entry: AtomicI64,
    findings: Vec<(Arc<dyn PhysicalExpr>, AtomicI64)>,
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
        let mut plan = state.create_physical_plan(&frame(self.name, rows)?.project(names)?.build()?).await?;
        let threads = state.config().target_partitions();
        // Encoding is the slow part, so it is spread out, unless the rows may be in a chosen order.
        if self.table.edge() != Edge::Replace
            && self.table.output().is_some()
            && plan.output_partitioning().partition_count() < threads
        {
            plan = Arc::new(RepartitionExec::try_new(plan, Partitioning::RoundRobinBatch(threads))?);
        }
        let columns = DFSchema::try_from(Arc::clone(&schema))?;
        let findings = self.table.findings().iter().map(|finding| {
            Ok((state.create_physical_expr(finding.rows.clone(), &columns)?, AtomicI64::new(0)))
        });
        let shared = Arc::new(Shared {
            name: self.name.to_owned(),
            findings: findings.collect::<Result<_>>()?,
            schema,
            staging: Arc::clone(staging),
            numbering: self.table.edge().numbering(),
            next_entry: AtomicI64::new(self.next_entry),
        });
        let mut writers = JoinSet::new();
        for partition in execute_stream_partitioned(plan, state.task_ctx())? {
            writers.spawn(Arc::clone(&shared).write(partition));
        }
        let mut files = Vec::new();
        while let Some(written) = writers.join_next().await {
            files.extend(written.map_err(|error| Error::Internal(error.to_string()))??);
        }
        files.sort_by(|a, b| a.name.cmp(&b.name));
        let findings = shared.findings.iter().map(|(_, count)| count.load(Ordering::Relaxed)).collect();
        Ok(Staged { files, findings, next_entry: shared.next_entry.load(Ordering::Relaxed) })
    }
}

impl Shared {
    async fn write(self: Arc<Self>, mut batches: SendableRecordBatchStream) -> Result<Option<DataFile>> {
        let mut writer: Option<FileWriter> = None;
        while let Some(batch) = batches.try_next().await? {
            if batch.num_rows() == 0 {
                continue;
            }
            let batch = self.prepare(batch)?;
            self.count_findings(&batch)?;
            let open = match writer.take() {
                Some(open) => open,
                None => self.staging.create(&self.name, Arc::clone(&self.schema))?,
            };
            writer.insert(open).write(&batch, self.numbering.map(|(_, sign)| sign))?;
        }
        writer.map(FileWriter::finish).transpose()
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
