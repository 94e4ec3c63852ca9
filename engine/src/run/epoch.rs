//! One epoch: bounded plans over new input and the previous state, staged for one commit.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray};
use arrow::compute::filter_record_batch;
use arrow::datatypes::Int64Type;
use datafusion::catalog::TableProvider;
use datafusion::datasource::ViewTable;
use futures::TryStreamExt;

use super::Run;
use super::stage::{Stage, Staged};
use crate::pipeline::{Origin, Table};
use crate::store::{
    Count, DataFile, History, Manifest, RejectLog, Rows, SourceState, Staging, encode_schema, open,
};
use crate::{Edge, Error, Portion, Result, View};

pub(super) type Portions = HashMap<String, Portion>;

impl Run {
    /// Stages everything, and returns the manifest that would commit it.
    pub(super) async fn stage_epoch(&self, portions: &Portions) -> Result<Manifest> {
        let mut next = self.state.clone();
        next.epoch += 1;
        next.marks.extend(self.graph.marks.clone());
        next.tables.extend(self.named_tables());
        self.apply_restarts(portions, &mut next)?;
        let staging = Arc::new(Staging::new(&self.owner.folder, next.epoch));
        let rejects = Arc::new(RejectLog::new(&self.graph.name, Arc::clone(&staging)));
        self.withdraw_rejects(portions, &rejects, &mut next).await?;
        let log = Arc::clone(&rejects);
        self.tally.keep_rejects(Some(Arc::new(move |batch| log.add(batch))));
        let before = self.tally.totals().sources;

        for name in self.layout.0.keys() {
            self.compute(name, portions.get(name), &staging, &mut next).await?;
        }

        self.tally.keep_rejects(None);
        next.rejects.extend(rejects.finish()?);
        let after = self.tally.totals().sources;
        for (name, portion) in portions {
            let earlier = next.sources.remove(name).filter(|_| !portion.restarted);
            let mut counts = earlier.map(|source| source.counts).unwrap_or_default();
            counts.add(&after.get(name).cloned().unwrap_or_default().since(before.get(name)));
            next.sources.insert(name.clone(), SourceState { position: portion.position.clone(), counts });
        }
        self.retire(!portions.is_empty(), &mut next);
        next.committed_at = chrono::Utc::now();
        Ok(next)
    }

    /// Binds the table's views for the plans that follow, staging its new rows if need be.
    async fn compute(
        &self,
        name: &str,
        portion: Option<&Portion>,
        staging: &Arc<Staging>,
        next: &mut Manifest,
    ) -> Result<()> {
        let (table, used) = (&self.graph.tables[name], &self.layout.0[name]);
        let rows: Option<Arc<dyn TableProvider>> = match &table.origin {
            Origin::Source(_) => portion.map(|portion| Arc::clone(&portion.rows)),
            Origin::Step(output) => Some(Arc::new(ViewTable::new(output.plan.clone(), None))),
        };
        if !used.is_staged() {
            self.graph.bind(name, View::New, rows.clone());
            self.graph.bind(name, View::Current, rows);
            return Ok(());
        }
        let continues = |history: &&History| {
            used.kept
                && table.edge() != Edge::Replace
                && history.fingerprint.as_ref() == Some(&table.fingerprint)
        };
        let mut history = next.histories.get(name).filter(continues).cloned().unwrap_or_else(|| History {
            fingerprint: Some(table.fingerprint.clone()),
            edge: table.edge().into(),
            schema: encode_schema(&table.schema),
            columns: Vec::new(),
            since: next.epoch,
            next_entry: 0,
            findings: Vec::new(),
            files: Vec::new(),
        });
        history.columns = used.columns.iter().copied().collect();
        let bind = |view, files: &[DataFile], rows| {
            let files =
                (!files.is_empty()).then(|| open(&self.owner.folder, Arc::clone(&table.schema), files, rows));
            self.graph.bind(name, view, files);
        };
        // A replaced table's past is what it held before.
        let past = self
            .state
            .histories
            .get(name)
            .filter(|past| past.fingerprint == history.fingerprint && table.edge() == Edge::Replace);
        bind(View::Previous, past.map_or(&history.files, |past| &past.files), Rows::Numbered(table.edge()));
        let stage = Stage { name, table, columns: &history.columns, next_entry: history.next_entry };
        let staged = match rows {
            Some(rows) => {
                let written = stage.write(rows, &self.graph.session.state(), staging).await;
                written.map_err(|error| {
                    Error::Refused(format!(
                        "`{}` failed, and this epoch was not committed: {error}",
                        table.component
                    ))
                })?
            }
            None => Staged::default(),
        };
        bind(View::New, &staged.files, Rows::Raw);
        extend(&mut history, table, staged);
        bind(View::Current, &history.files, Rows::Standing(table.edge()));
        if used.kept {
            next.histories.insert(name.to_owned(), history);
        }
        Ok(())
    }

    /// A source that went back to its beginning refills the tables that would otherwise double.
    fn apply_restarts(&self, portions: &Portions, next: &mut Manifest) -> Result<()> {
        let restarted = |source: &str| portions.get(source).is_some_and(|portion| portion.restarted);
        let sources: Vec<&str> = self.layout.sources(&self.graph).map(|(name, _)| name).collect();
        for source in sources.iter().filter(|source| restarted(source)) {
            for table in self.layout.repeating(&self.graph, source) {
                let shares = |other: &&&str| {
                    !restarted(other) && self.layout.downstream(other, |_| false).contains(table)
                };
                if let Some(other) = sources.iter().find(shares) {
                    return Err(Error::Refused(format!(
                        "a file of `{source}` was edited, and `{table}` also holds rows from `{other}`; read both again with --fresh"
                    )));
                }
                next.histories.remove(table);
            }
        }
        Ok(())
    }

    /// Drops the rejects of input that this epoch reads again.
    async fn withdraw_rejects(
        &self,
        portions: &Portions,
        log: &RejectLog,
        next: &mut Manifest,
    ) -> Result<()> {
        let rereads = |portion: &Portion| portion.restarted || !portion.reread.is_empty();
        if next.rejects.is_empty() || !portions.values().any(rereads) {
            return Ok(());
        }
        let earlier = RejectLog::open(&self.owner.folder, &std::mem::take(&mut next.rejects));
        let mut batches = self.graph.session.read_table(earlier)?.execute_stream().await?;
        while let Some(batch) = batches.try_next().await? {
            let (sources, streams) =
                (batch["source"].as_string_view(), batch["stream"].as_primitive::<Int64Type>());
            let stands =
                |row: usize| {
                    let portion = portions.get(sources.value(row));
                    Some(!portion.is_some_and(|portion| {
                        portion.restarted || portion.reread.contains(&streams.value(row))
                    }))
                };
            let standing =
                filter_record_batch(&batch, &(0..batch.num_rows()).map(stands).collect::<BooleanArray>())?;
            if standing.num_rows() > 0 {
                log.write(&standing)?;
            }
        }
        Ok(())
    }

    /// Tables that the pipeline no longer fills keep their rows, but cannot be resumed with a gap.
    fn retire(&self, input_moved: bool, next: &mut Manifest) {
        let is_kept = |name: &String| self.layout.0.get(name).is_some_and(|used| used.kept);
        let shown: Vec<String> = next.tables.values().map(|table| table.history.clone()).collect();
        next.histories.retain(|name, history| {
            if !is_kept(name) && input_moved {
                history.fingerprint = None;
            }
            is_kept(name) || shown.contains(name) || history.edge != Edge::Replace.into()
        });
    }
}

fn extend(history: &mut History, table: &Table, staged: Staged) {
    history.next_entry = history.next_entry.max(staged.next_entry);
    history.files.extend(staged.files);
    for (finding, rows) in table.findings().iter().zip(staged.findings) {
        match history.findings.iter_mut().find(|count| count.label == finding.label) {
            Some(count) => count.rows += rows,
            None => history.findings.push(Count {
                label: finding.label.to_owned(),
                rows,
                incomplete: finding.incomplete,
            }),
        }
    }
}
