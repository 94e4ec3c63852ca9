//! Whether a pipeline, as it now reads, can go on from what its last run stored.

use super::Run;
use crate::store::{Manifest, encode_schema};
use crate::{Edge, Error, Result};

impl Run {
    /// Refuses to add rows to a table that earlier input filled under another definition, or not at all.
    pub(super) fn check_edits(&self) -> Result<()> {
        let mut reasons = Vec::new();
        for (source, _) in
            self.layout.sources(&self.graph).filter(|(name, _)| self.state.sources.contains_key(*name))
        {
            for name in self.layout.downstream(source, |_| false) {
                let (table, used) = (&self.graph.tables[name], &self.layout.0[name]);
                if !used.kept || table.edge() == Edge::Replace {
                    continue;
                }
                let component = &table.component;
                reasons.push(match self.state.histories.get(name) {
                    None => format!("the rows of `{component}` were not kept before"),
                    Some(history) if history.fingerprint.is_none() => {
                        format!("`{component}` was left out of an earlier run")
                    }
                    Some(history) if history.fingerprint.as_ref() != Some(&table.fingerprint) => {
                        format!("`{component}`, or a table that it reads, is defined differently")
                    }
                    Some(history) if history.schema != encode_schema(&table.schema) => {
                        format!("the columns of `{component}` are different")
                    }
                    Some(history) if !used.columns.iter().all(|column| history.columns.contains(column)) => {
                        format!("more columns of `{component}` are read than were kept")
                    }
                    Some(_) => continue,
                });
            }
        }
        reasons.sort();
        reasons.dedup();
        if reasons.is_empty() {
            return Ok(());
        }
        Err(Error::Refused(format!(
            "the pipeline changed since it last ran: {}.\nUndo the change, or read all input again with --fresh.",
            reasons.join("; ")
        )))
    }

    /// Forgets all state, unless some of it could not be had again. Nothing is erased before the next commit.
    pub(super) async fn start_over(&mut self) -> Result<()> {
        let mut gone = Vec::new();
        for (name, stored) in &self.state.sources {
            match self.layout.sources(&self.graph).find(|(source, _)| source == name) {
                Some((_, source)) => gone.extend(source.vanished(&stored.position).await?),
                None => gone.push(format!("the source `{name}`")),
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
                self.owner.folder.files().parent().unwrap_or(std::path::Path::new("")).display()
            )));
        }
        self.state = Manifest {
            pipeline: self.graph.name.clone(),
            instance: self.state.instance.clone(),
            epoch: self.state.epoch,
            ..Manifest::default()
        };
        Ok(())
    }

    /// Whether there is something to commit even without new input.
    pub(super) fn is_outdated(&self) -> bool {
        let stored =
            |name: &str| self.state.histories.get(name).and_then(|history| history.fingerprint.as_ref());
        let mut kept = self.layout.0.iter().filter(|(_, used)| used.kept);
        self.graph.reads_outside
            || self.graph.marks.iter().any(|(key, value)| self.state.marks.get(key) != Some(value))
            || self.named_tables().iter().any(|(name, table)| self.state.tables.get(name) != Some(table))
            || kept.any(|(name, _)| stored(name) != Some(&self.graph.tables[name].fingerprint))
    }
}
