//! A stored table as it stood at some commit, and what has changed in it since.

use std::ops::Range;
use std::sync::Arc;

use datafusion::prelude::{DataFrame, SessionContext};
use serde::{Deserialize, Serialize};

use super::{Folder, History, Manifest, Rows, decode_schema, open};
use crate::operator::keeping_order;
use crate::{Edge, Result};

/// Names a state of one table. It holds no file in place, and is kept in other tables as JSON.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pin {
    pub pipeline: String,
    instance: String,
    since: u64,
    pub epoch: u64,
    /// Reversals included. Compaction keeps the order of rows, so these stay the first ones.
    pub rows: u64,
}

pub struct StoredTable<'a> {
    pub(super) folder: &'a Folder,
    pub(super) manifest: &'a Manifest,
    /// The name of its history.
    pub(super) name: &'a str,
    pub(super) history: &'a History,
}

impl<'a> StoredTable<'a> {
    pub(super) fn find(folder: &'a Folder, manifest: &'a Manifest, table: &str) -> Option<Self> {
        let name = &manifest.tables.get(table)?.history;
        Some(Self { folder, manifest, name, history: manifest.histories.get(name)? })
    }

    pub fn manifest(&self) -> &'a Manifest {
        self.manifest
    }

    pub fn edge(&self) -> Edge {
        self.history.edge.into()
    }

    /// Whether its oldest rows were dropped.
    pub fn is_trimmed(&self) -> bool {
        self.manifest.marks.contains_key(&crate::run::trimmed_mark(self.name))
    }

    pub fn pin(&self) -> Pin {
        Pin {
            pipeline: self.manifest.pipeline.clone(),
            instance: self.manifest.instance.clone(),
            since: self.history.since,
            epoch: self.manifest.epoch,
            rows: self.history.files.iter().map(|file| file.rows).sum(),
        }
    }

    /// Whether it has only been added to since `pin`.
    pub fn continues(&self, pin: &Pin) -> bool {
        (&pin.instance, pin.since) == (&self.manifest.instance, self.history.since)
            && matches!(self.edge(), Edge::Append | Edge::Ledger)
            && pin.epoch <= self.manifest.epoch
    }

    /// No row with an earlier time in `column` has changed since `pin`. Reads no file.
    pub fn unchanged_before(&self, pin: &Pin, column: &str) -> i64 {
        if !self.continues(pin) {
            return i64::MIN;
        }
        let mut rows = 0;
        let added = self.history.files.iter().filter(|file| {
            rows += file.rows;
            rows > pin.rows
        });
        added.filter_map(|file| file.times.get(column)).map(|(least, _)| *least).min().unwrap_or(i64::MAX)
    }

    /// The stored rows at these places, reversals included.
    pub fn slice(&self, session: &SessionContext, places: Range<u64>) -> Result<DataFrame> {
        let mut state = keeping_order(&session.state());
        state.config_mut().options_mut().execution.target_partitions = 1;
        let (session, schema) = (SessionContext::new_with_state(state), decode_schema(&self.history.schema)?);
        let read = |files| session.read_table(open(self.folder, Arc::clone(&schema), files, Rows::Raw));
        let (mut whole, mut parts, mut first) = (Vec::new(), Vec::new(), 0);
        for file in &self.history.files {
            let (skip, end) =
                (places.start.saturating_sub(first), places.end.saturating_sub(first).min(file.rows));
            if (skip, end) == (0, file.rows) {
                whole.push(file.clone());
            } else if skip < end {
                parts.push(
                    read(std::slice::from_ref(file))?.limit(skip as usize, Some((end - skip) as usize))?,
                );
            }
            first += file.rows;
        }
        Ok(parts.into_iter().try_fold(read(&whole)?, DataFrame::union)?)
    }
}
