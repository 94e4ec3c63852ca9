//! What waits in the sources, for the steps that keep time.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::{Backlog, lock};

/// By source: its backlog, and when that was last unknown, in microseconds.
#[derive(Clone, Default)]
pub(crate) struct Backlogs(Arc<Mutex<HashMap<String, (Backlog, i64)>>>);

impl Backlogs {
    pub fn set(&self, source: &str, backlog: Backlog) {
        let mut all = lock(&self.0);
        let (known, unknown_until) = all.entry(source.to_owned()).or_default();
        if *known == Backlog::Unknown {
            *unknown_until = chrono::Utc::now().timestamp_micros();
        }
        *known = backlog;
    }
}

/// The sources that one table is made from.
pub struct Upstream {
    pub(super) sources: Vec<String>,
    pub(super) backlogs: Backlogs,
}

impl Upstream {
    /// What will be left in them after this epoch.
    pub fn backlog(&self) -> Backlog {
        let all = lock(&self.backlogs.0);
        let mut origins = Vec::new();
        for (backlog, _) in self.sources.iter().filter_map(|source| all.get(source)) {
            match backlog {
                Backlog::None => {}
                Backlog::InOrder if self.sources.len() == 1 => return Backlog::InOrder,
                Backlog::Among(more) => origins.extend_from_slice(more),
                Backlog::InOrder | Backlog::Unknown => return Backlog::Unknown,
            }
        }
        if origins.is_empty() { Backlog::None } else { Backlog::Among(origins) }
    }

    /// Silence before this time, as during an outage, says nothing of the input.
    pub fn watched_since(&self) -> Option<i64> {
        let all = lock(&self.backlogs.0);
        self.sources.iter().filter_map(|source| Some(all.get(source)?.1)).max()
    }
}
