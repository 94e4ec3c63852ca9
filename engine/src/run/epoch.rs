//! One epoch: bounded plans over new input and the previous state, staged for one commit.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray};
use arrow::compute::filter_record_batch;
use arrow::datatypes::Int64Type;
use datafusion::catalog::TableProvider;
use datafusion::datasource::ViewTable;
use futures::TryStreamExt;

use super::Run;
use super::stage::{Stage, Staged};
use super::upkeep::trimmed_mark;
use crate::pipeline::{Origin, Table, is_definition_mark};
use crate::store::{
    Count, DataFile, History, Manifest, RejectLog, Rows, SourceState, Staging, encode_schema, fail_point,
    open,
};
use crate::{Edge, Error, Portion, Result, View};

pub(super) type Portions = HashMap<String, Taken>;

pub(super) struct Taken {
    pub portion: Portion,
    /// The rejected records that these rows are read from again.
    pub replayed: HashSet<(i64, u64)>,
}

impl From<Portion> for Taken {
    fn from(portion: Portion) -> Self {
        Self { portion, replayed: HashSet::new() }
    }
}

impl std::ops::Deref for Taken {
    type Target = Portion;

    fn deref(&self) -> &Portion {
        &self.portion
    }
}

#[derive(Clone, Copy)]
pub(super) enum Input<'a> {
    New(&'a Portions),
    /// The rows that tables hold already, for the stale tables that read them.
    Stored,
}

impl Run {
    /// Stages everything. Returns the manifest that would commit it, and the files that it will not list.
    pub(super) async fn stage_epoch(&self, input: Input<'_>) -> Result<(Manifest, Vec<String>)> {
        let (nothing, mut passing) = (Portions::new(), Vec::new());
        let mut next = self.state.clone();
        let portions = match input {
            Input::New(portions) => {
                next.marks.extend(self.graph.marks.clone());
                portions
            }
            Input::Stored => {
                next.marks
                    .extend(self.graph.marks.clone().into_iter().filter(|(key, _)| is_definition_mark(key)));
                next.histories.retain(|name, _| !self.stale.contains(name));
                self.stale.iter().for_each(|name| drop(next.marks.remove(&trimmed_mark(name))));
                &nothing
            }
        };
        next.epoch += 1;
        next.tables.extend(self.named_tables());
        self.apply_restarts(portions, &mut next)?;
        let staging = Arc::new(Staging::new(&self.owner.folder, next.epoch));
        let rejects = Arc::new(RejectLog::new(&self.graph.name, Arc::clone(&staging)));
        self.withdraw_rejects(portions, &rejects, &mut next).await?;
        let log = Arc::clone(&rejects);
        self.tally.keep_rejects(Some(Arc::new(move |batch| log.add(batch))));
        let before = self.tally.totals().sources;

        // A step judges its rows by its clock's past before that clock is computed.
        for name in self.layout.0.keys().filter(|name| name.ends_with(crate::clock::SUFFIX)) {
            let fits =
                |past: &&History| past.fingerprint.as_ref() == Some(&self.graph.tables[name].fingerprint);
            let files = next.histories.get(name).filter(fits).map_or(&[][..], |past| &past.files);
            self.bind(name, View::Previous, files, Rows::Raw);
        }
        let mut computed: Vec<(&String, History, Staged)> = Vec::new();
        for name in self.layout.0.keys() {
            if matches!(input, Input::Stored) && self.present_as_new(name, &next) {
                continue;
            }
            let held = computed.iter().filter_map(|(.., staged)| staged.held.as_ref());
            let held_bytes = held.map(|held| held.memory.size()).sum();
            let portion = portions.get(name).map(|taken| &taken.portion);
            let staged = self.compute(name, portion, &staging, &next, held_bytes).await;
            let staged = staged.map_err(|error| self.failed(name, error))?;
            computed.extend(staged.map(|(history, staged)| (name, history, staged)));
        }
        for name in self.layout.0.keys() {
            [View::New, View::Current].into_iter().for_each(|view| self.graph.bind(name, view, None));
        }
        for (name, mut history, mut staged) in computed {
            history.files.extend(staged.files().await.map_err(|error| self.failed(name, error))?);
            match self.layout.0[name].kept {
                true => drop(next.histories.insert(name.clone(), history)),
                false => passing.extend(history.files.into_iter().map(|file| file.name)),
            }
        }

        self.tally.keep_rejects(None);
        next.rejects.extend(rejects.finish()?);
        let after = self.tally.totals().sources;
        for (name, portion) in portions {
            let earlier = next.sources.remove(name).filter(|_| !portion.restarted);
            let mut counts = earlier.map(|source| source.counts).unwrap_or_default();
            let replayed = portion.replayed.len() as u64;
            (counts.records, counts.rejected) =
                (counts.records.saturating_sub(replayed), counts.rejected.saturating_sub(replayed));
            counts.add(&after.get(name).cloned().unwrap_or_default().since(before.get(name)));
            next.sources.insert(name.clone(), SourceState { position: portion.position.clone(), counts });
        }
        self.retire(!portions.is_empty(), &mut next);
        Ok((next, passing))
    }

    /// Shows all the rows of a table that is up to date as if they were new, if it is such a table.
    fn present_as_new(&self, name: &str, next: &Manifest) -> bool {
        let table = &self.graph.tables[name];
        let fits = |history: &&History| {
            self.layout.0[name].kept && history.fingerprint.as_ref() == Some(&table.fingerprint)
        };
        let Some(history) = next.histories.get(name).filter(fits) else { return false };
        self.bind(name, View::Previous, &[], Rows::Raw);
        self.bind(name, View::New, &history.files, Rows::Raw);
        self.bind(name, View::Current, &history.files, Rows::Standing(table.edge()));
        true
    }

    fn bind(&self, name: &str, view: View, files: &[DataFile], rows: Rows) {
        let schema = Arc::clone(&self.graph.tables[name].schema);
        self.graph.bind(
            name,
            view,
            (!files.is_empty()).then(|| open(&self.owner.folder, schema, files, rows)),
        );
    }

    /// Binds the table's views for the plans that follow, staging its new rows if need be. The
    /// history lacks the files that are still being written.
    async fn compute(
        &self,
        name: &str,
        portion: Option<&Portion>,
        staging: &Arc<Staging>,
        next: &Manifest,
        held_bytes: usize,
    ) -> Result<Option<(History, Staged)>> {
        let (table, used) = (&self.graph.tables[name], &self.layout.0[name]);
        let rows: Option<Arc<dyn TableProvider>> = match &table.origin {
            Origin::Source(_) => portion.map(|portion| Arc::clone(&portion.rows)),
            Origin::Step(output) => Some(Arc::new(ViewTable::new(output.plan.clone(), None))),
        };
        if !used.is_staged() {
            self.graph.bind(name, View::New, rows.clone());
            self.graph.bind(name, View::Current, rows);
            return Ok(None);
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
        let bind = |view, files: &[DataFile], rows| self.bind(name, view, files, rows);
        // A replaced table's past is what it held before.
        let past = next
            .histories
            .get(name)
            .filter(|past| past.fingerprint == history.fingerprint && table.edge() == Edge::Replace);
        bind(View::Previous, past.map_or(&history.files, |past| &past.files), Rows::Numbered(table.edge()));
        let stage = Stage {
            name,
            table,
            columns: &history.columns,
            next_entry: history.next_entry,
            ordered: used.ordered,
            needs_files: used.kept,
            held_bytes,
        };
        let mut staged = match rows {
            Some(rows) => stage.write(rows, &self.graph.session.state(), staging).await?,
            None => Staged::default(),
        };
        fail_point("after-staging");
        count(&mut history, table, &staged);
        let held = staged.held.clone().map(|held| held as Arc<dyn TableProvider>);
        if held.is_some() && !used.read_as_it_stands {
            self.graph.bind(name, View::Current, held.clone().filter(|_| table.edge() == Edge::Replace));
        } else {
            let files = staged.files().await?;
            bind(View::New, &files, Rows::Raw);
            history.files.extend(files);
            bind(View::Current, &history.files, Rows::Standing(table.edge()));
        }
        if held.is_some() {
            self.graph.bind(name, View::New, held);
        }
        Ok(Some((history, staged)))
    }

    fn failed(&self, table: &str, error: Error) -> Error {
        let (component, cause) = (&self.graph.tables[table].component, crate::sql::without_values(&error));
        let message = format!("`{component}` failed, and this epoch was not committed: {cause}");
        match error {
            Error::Unavailable(_) => Error::Unavailable(message),
            _ => Error::Refused(message),
        }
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
                        "the input of `{source}` was edited or replaced, and `{table}` also holds rows from `{other}`; read both again with --fresh"
                    )));
                }
                if let Some(reason) = self.sent_for_good(table)? {
                    return Err(Error::Refused(format!(
                        "the input of `{source}` was edited or replaced, and {reason}, or restore the input"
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
        let rereads =
            |taken: &Taken| taken.restarted || !taken.reread.is_empty() || !taken.replayed.is_empty();
        if next.rejects.is_empty() || !portions.values().any(rereads) {
            return Ok(());
        }
        let earlier = RejectLog::open(&self.owner.folder, &std::mem::take(&mut next.rejects));
        let mut batches = self.graph.session.read_table(earlier)?.execute_stream().await?;
        while let Some(batch) = batches.try_next().await? {
            let (sources, streams) =
                (batch["source"].as_string_view(), batch["stream"].as_primitive::<Int64Type>());
            let positions = batch["position"].as_primitive::<Int64Type>();
            let stands = |row: usize| {
                let portion = portions.get(sources.value(row));
                Some(!portion.is_some_and(|portion| {
                    portion.restarted
                        || portion.reread.contains(&streams.value(row))
                        || portion.replayed.contains(&(streams.value(row), positions.value(row) as u64))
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

fn count(history: &mut History, table: &Table, staged: &Staged) {
    history.next_entry = history.next_entry.max(staged.next_entry);
    for (finding, rows) in table.findings().iter().zip(staged.findings.iter().copied()) {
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
