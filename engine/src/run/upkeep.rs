//! Schedules compaction and retention in the background, and takes their results into commits.

use std::collections::{HashMap, HashSet};

use futures::FutureExt;
use tokio::task::JoinHandle;

use super::Run;
use crate::pipeline::Destination;
use crate::store::upkeep::{self, Done, Expiry};
use crate::store::{Manifest, REJECTS};
use crate::{Edge, Error, Result, Takes, clock, hidden};

#[derive(Default)]
pub(super) struct Upkeep {
    /// At most one job for each table.
    running: HashMap<String, JoinHandle<Result<Done>>>,
    finished: Vec<(String, Result<Done>)>,
    /// Files that epochs wrote. While a job runs, any other may be its output.
    pub known_files: HashSet<String>,
}

/// Marks a table whose oldest rows were dropped, so that nothing later takes it for whole.
pub(crate) fn trimmed_mark(table: &str) -> String {
    format!("trimmed {table}")
}

impl Upkeep {
    pub fn is_busy(&self) -> bool {
        !self.running.is_empty() || !self.finished.is_empty()
    }

    fn has_job(&self, table: &str) -> bool {
        self.running.contains_key(table) || self.finished.iter().any(|(done, _)| done == table)
    }

    pub fn has_results(&mut self) -> bool {
        self.running.retain(|table, job| {
            let Some(ended) = job.is_finished().then(|| job.now_or_never()).flatten() else { return true };
            self.finished
                .push((table.clone(), ended.unwrap_or_else(|error| Err(Error::Internal(error.to_string())))));
            false
        });
        !self.finished.is_empty()
    }

    pub async fn wait(&mut self) {
        for (table, job) in self.running.drain() {
            self.finished
                .push((table, job.await.unwrap_or_else(|error| Err(Error::Internal(error.to_string())))));
        }
    }
}

impl Run {
    /// Starts the jobs that are worth doing, and returns whether there were any.
    pub(super) fn start_upkeep(&mut self) -> Result<bool> {
        let mut jobs = Vec::new();
        for name in self.layout.0.keys().filter(|name| !self.upkeep.has_job(name)) {
            let (table, Some(history)) = (&self.graph.tables[name], self.state.histories.get(name)) else {
                continue;
            };
            let job =
                upkeep::plan(history, self.publishers.settled(name, &self.state), self.expiry(name).as_ref());
            let indexed = table.output().map_or(&[][..], |output| output.indexed);
            jobs.extend(job.map(|job| (name.clone(), job, indexed, table.edge() == Edge::Ledger)));
        }
        let job = upkeep::plan_rejects(&self.state.rejects).filter(|_| !self.upkeep.has_job(REJECTS));
        jobs.extend(job.map(|job| (REJECTS.to_owned(), job, &[][..], true)));
        let any = !jobs.is_empty();
        for (table, job, indexed, keep_reversed) in jobs {
            let (folder, pin) = (self.owner.folder.clone(), self.owner.folder.pin(self.state.epoch)?);
            let name = table.clone();
            let run = move || {
                let _pin = pin;
                job.run(folder, name, indexed, keep_reversed)
            };
            self.upkeep.running.insert(table, tokio::task::spawn_blocking(run));
        }
        Ok(any)
    }

    pub(super) fn apply_upkeep(&mut self, next: &mut Manifest) -> Result<()> {
        self.upkeep.has_results();
        for (table, done) in std::mem::take(&mut self.upkeep.finished) {
            if table == REJECTS {
                done?.apply_to(&mut next.rejects);
                continue;
            }
            let Some(history) = next.histories.get_mut(&table) else { continue };
            let before = history.standing_rows();
            done?.apply(history);
            if history.standing_rows() < before && self.retention(&table).is_some() {
                next.marks.insert(trimmed_mark(&table), String::new());
            }
        }
        for name in self.layout.0.keys().filter(|name| self.graph.following && self.only_passes_through(name))
        {
            let settled = self.publishers.settled(name, next);
            let Some(history) = next.histories.get_mut(name).filter(|_| self.retention(name).is_none())
            else {
                continue;
            };
            if history.files.iter().any(|file| file.epoch <= settled) {
                history.files.retain(|file| file.epoch > settled);
                next.marks.insert(trimmed_mark(name), String::new());
            }
        }
        Ok(())
    }

    /// Whether nothing needs all of the table's rows: no step looks back at it, and its sinks only
    /// append or have a retention.
    pub(super) fn only_passes_through(&self, name: &str) -> bool {
        let mut sinks = self.graph.sinks.iter().filter(|sink| sink.input == name).peekable();
        let forgets = |destination: &Destination| match destination {
            Destination::Table(retention) => retention.is_some(),
            Destination::Outside(sink) => sink.takes() == Takes::Appends,
        };
        let is_plain = self.graph.tables[name].edge() == Edge::Append && !self.layout.0[name].looked_back_at;
        is_plain && sinks.peek().is_some() && sinks.all(|sink| forgets(&sink.destination))
    }

    fn retention(&self, name: &str) -> Option<&crate::pipeline::Retention> {
        let sinks = self.graph.sinks.iter().filter(|sink| sink.input == name);
        let retentions = sinks.filter_map(|sink| match &sink.destination {
            Destination::Table(retention) => retention.as_ref(),
            Destination::Outside(_) => None,
        });
        retentions.max_by_key(|retention| retention.period)
    }

    fn expiry(&self, name: &str) -> Option<Expiry> {
        if let Some(retention) = self.retention(name) {
            // In whole hours, so that a file at the edge is not rewritten on every tick.
            const HOUR: i64 = 3_600_000_000;
            let cutoff = chrono::Utc::now().timestamp_micros() - retention.period.micros();
            return Some(Expiry {
                column: retention.column.clone(),
                before_micros: cutoff - cutoff.rem_euclid(HOUR),
            });
        }
        let table = &self.graph.tables[name];
        table.schema.column_with_name(hidden::EXPIRES)?;
        let clock = self.state.histories.get(&format!("{}{}", table.component, clock::SUFFIX))?;
        let (watermark, _) = clock.files.iter().find_map(|file| file.times.get(clock::WATERMARK))?;
        Some(Expiry { column: hidden::EXPIRES.to_owned(), before_micros: *watermark })
    }
}
