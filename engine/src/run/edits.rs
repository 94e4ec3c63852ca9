//! Whether a pipeline, as it now reads, can go on from what its last run stored.

use std::collections::{BTreeMap, BTreeSet};

use super::publish::destination;
use super::upkeep::trimmed_mark;
use super::{Mode, Run};
use crate::pipeline::{Destination, Graph, Origin, definition_mark, is_definition_mark};
use crate::store::{Manifest, encode_schema};
use crate::{Edge, Error, Result, Takes};

/// Whether a setting that a step remembers, such as prices, differs from the last run's.
pub(super) fn has_new_settings(graph: &Graph, state: &Manifest) -> bool {
    let mut settings = graph.marks.iter().filter(|(key, _)| !is_definition_mark(key));
    settings.any(|(key, value)| state.marks.get(key).is_some_and(|old| old != value))
}

impl Run {
    /// Finds the tables whose stored rows no longer fit. Each is filled again from what it reads,
    /// if that was kept. Otherwise the run is refused.
    pub(super) fn check_edits(&mut self) -> Result<()> {
        let has_input = |(name, _): &(&str, _)| self.state.sources.contains_key(*name);
        let sources: Vec<&str> =
            self.layout.sources(&self.graph).filter(has_input).map(|(name, _)| name).collect();
        let fed: BTreeSet<String> = sources
            .iter()
            .flat_map(|source| self.layout.downstream(source, |_| false))
            .map(str::to_owned)
            .collect();
        let changes = self.changes();
        if self.mode == Mode::Replay && changes.keys().all(|name| sources.contains(&name.as_str())) {
            self.adopt_definitions();
        }
        let stale: BTreeSet<String> = fed.into_iter().filter(|name| !self.still_fits(name)).collect();
        let mut reasons = BTreeSet::new();
        for name in &stale {
            let component = &self.graph.tables[name].component;
            if self.graph.tables[name].edge() == Edge::Ledger
                && self.state.histories.contains_key(name)
                && self.graph.tables[name].kind != "sql"
            {
                reasons.insert(format!("`{component}` is a ledger, and its entries stay as they were made"));
            } else if let Some(source) = self.unkept_source(name, &stale) {
                reasons
                    .insert(format!("`{component}` needs earlier rows of `{source}`, which were not kept"));
            }
            reasons.extend(self.sent_for_good(name)?);
        }
        if reasons.is_empty() {
            self.stale = stale;
            return Ok(());
        }
        let lines: Vec<String> =
            changes.into_values().chain(reasons).map(|line| format!("  {line}\n")).collect();
        Err(Error::Refused(format!(
            "the pipeline cannot go on from its last run:\n{}Undo the change, or read all input again with --fresh. \
             To apply a source's new settings only to rejects and to new input, use `weir replay`.",
            lines.concat()
        )))
    }

    /// By component, which of its keys differ from the last run's.
    fn changes(&self) -> BTreeMap<String, String> {
        let keys = |marks: &BTreeMap<String, String>, name: &str| -> Option<BTreeMap<String, String>> {
            serde_json::from_str(marks.get(&definition_mark(name))?).ok()
        };
        let mut changes = BTreeMap::new();
        for name in self.layout.0.keys().map(|table| &self.graph.tables[table].component) {
            let Some((now, before)) = keys(&self.graph.marks, name).zip(keys(&self.state.marks, name)) else {
                continue;
            };
            let differing: BTreeSet<String> = now
                .keys()
                .chain(before.keys())
                .filter(|key| now.get(*key) != before.get(*key))
                .map(|key| format!("`{key}`"))
                .collect();
            if !differing.is_empty() {
                changes.insert(
                    name.clone(),
                    format!("`{name}` changed its {}", Vec::from_iter(differing).join(", ")),
                );
            }
        }
        changes
    }

    fn adopt_definitions(&mut self) {
        for (name, history) in
            self.state.histories.iter_mut().filter(|(name, _)| self.layout.0.contains_key(*name))
        {
            history.fingerprint =
                history.fingerprint.take().map(|_| self.graph.tables[name].fingerprint.clone());
        }
    }

    fn still_fits(&self, name: &str) -> bool {
        let (table, used) = (&self.graph.tables[name], &self.layout.0[name]);
        let was_trimmed = self.state.marks.contains_key(&trimmed_mark(name));
        !used.kept
            || table.edge() == Edge::Replace
            || self.state.histories.get(name).is_some_and(|history| {
                history.fingerprint.as_ref() == Some(&table.fingerprint)
                    && history.schema == encode_schema(&table.schema)
                    && used.columns.iter().all(|column| history.columns.contains(column))
                    && (!was_trimmed || self.only_passes_through(name))
            })
    }

    /// A source upstream of `name` whose earlier rows reach it through no table that has them all.
    fn unkept_source<'a>(&'a self, name: &'a str, stale: &BTreeSet<String>) -> Option<&'a str> {
        let is_whole = |table: &str| {
            let is_kept = self.layout.0[table].kept && self.graph.tables[table].edge() != Edge::Replace;
            is_kept && !stale.contains(table) && !self.state.marks.contains_key(&trimmed_mark(table))
        };
        let read_before = |source: &&str| self.state.sources.contains_key(*source);
        let mut sources = self.layout.sources(&self.graph).map(|(source, _)| source).filter(read_before);
        sources.find(|source| self.layout.downstream(source, is_whole).contains(name))
    }

    /// Names a sink that was sent rows of `table` and cannot take them back.
    pub(super) fn sent_for_good(&self, table: &str) -> Result<Option<String>> {
        for outlet in self.graph.sinks.iter().filter(|outlet| outlet.input == table) {
            let Destination::Outside(sink) = &outlet.destination else { continue };
            let progress = self.owner.progress(&outlet.name, &destination(outlet, sink.as_ref()))?;
            if matches!(sink.takes(), Takes::Appends | Takes::Updates)
                && progress.published.or(progress.begun).is_some()
            {
                return Ok(Some(format!(
                    "the sink `{}` would be sent its rows again; give it another destination",
                    outlet.name
                )));
            }
        }
        Ok(None)
    }

    /// Forgets all state, unless some of it could not be had again. Nothing is erased before the next commit.
    pub(super) async fn start_over(&mut self) -> Result<()> {
        self.owner.check_unprotected(&self.graph.name)?;
        for table in self.layout.0.keys() {
            if let Some(reason) = self.sent_for_good(table)? {
                return Err(Error::Refused(format!("--fresh is refused: {reason}")));
            }
        }
        let mut gone = Vec::new();
        for (name, stored) in &self.state.sources {
            match self.graph.tables.get(name).map(|table| &table.origin) {
                Some(Origin::Source(source)) => {
                    gone.extend(source.vanished(&stored.position, &self.owner.source_folder(name)?).await?)
                }
                _ => gone.push(format!("the source `{name}`")),
            }
        }
        if !gone.is_empty() {
            let more =
                gone.len().checked_sub(5).filter(|more| *more > 0).map(|more| format!(" and {more} more"));
            gone.truncate(5);
            return Err(Error::Refused(format!(
                "--fresh would drop rows whose input is gone: {}{}.\nRestore it, or use another --data folder. To discard those rows, delete {}.",
                gone.join(", "),
                more.unwrap_or_default(),
                self.owner.place(&self.graph.name).display()
            )));
        }
        let Manifest { pipeline, instance, epoch, .. } = std::mem::take(&mut self.state);
        self.state = Manifest { pipeline, instance, epoch, ..Manifest::default() };
        Ok(())
    }

    /// Whether there is something to commit even without new input.
    pub(super) fn is_outdated(&self) -> bool {
        let stored =
            |name: &str| self.state.histories.get(name).and_then(|history| history.fingerprint.as_ref());
        let mut kept = self.layout.0.iter().filter(|(_, used)| used.kept);
        // A replay adopts edited definitions. Otherwise they can wait for the next epoch.
        let is_due = |(key, value): (&String, &String)| {
            (self.mode == Mode::Replay || !is_definition_mark(key))
                && self.state.marks.get(key) != Some(value)
        };
        self.graph.reads_outside
            || self.graph.marks.iter().any(is_due)
            || self.named_tables().iter().any(|(name, table)| self.state.tables.get(name) != Some(table))
            || kept.any(|(name, _)| stored(name) != Some(&self.graph.tables[name].fingerprint))
    }
}
