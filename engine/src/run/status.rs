//! What a run knows that its commits do not: lag, rates and errors. It is a note, and never state.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::store::{Folder, Store};
use crate::{Error, Lag, lock};

const SAVE_EVERY: Duration = Duration::from_secs(1);
const RATE_SPAN: Duration = Duration::from_secs(5);
/// An error that keeps coming is logged this often.
const REPEAT_AFTER: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    #[serde(skip)]
    pub running: bool,
    pub sources: BTreeMap<String, SourceStatus>,
    pub sinks: BTreeMap<String, SinkStatus>,
    /// The sink whose backlog has paused the sources.
    pub held_by: Option<String>,
    pub last_error: Option<(DateTime<Utc>, String)>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SourceStatus {
    pub lag: Option<Lag>,
    /// Records a second, and when that was measured.
    rate: Option<(u64, DateTime<Utc>)>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SinkStatus {
    pub waiting_bytes: u64,
    /// Why its latest delivery failed, if it did.
    pub error: Option<String>,
}

impl SourceStatus {
    /// Over the last few seconds. An idle run writes nothing, so an old figure means none.
    pub fn records_per_second(&self) -> u64 {
        let is_recent = |at: &DateTime<Utc>| (Utc::now() - at).to_std().unwrap_or_default() < RATE_SPAN;
        self.rate.filter(|(_, at)| is_recent(at)).map_or(0, |(rate, _)| rate)
    }
}

impl Status {
    pub fn of(store: &Store, pipeline: &str) -> Self {
        let (running, note) = store.note(pipeline, "status.json");
        Self { running, ..serde_json::from_slice(&note).unwrap_or_default() }
    }

    fn read(folder: &Folder) -> Self {
        std::fs::read(folder.status())
            .ok()
            .and_then(|bytes| serde_json::from_slice(&bytes).ok())
            .unwrap_or_default()
    }
}

pub(super) struct Board(Mutex<Notes>);

struct Notes {
    path: PathBuf,
    status: Status,
    saved: (Status, Instant),
    /// Each source's count of records after its recent epochs.
    readings: HashMap<String, VecDeque<(Instant, u64)>>,
    /// Recent errors, with when each was logged.
    logged: HashMap<String, Instant>,
}

impl Board {
    pub fn new(folder: &Folder) -> Self {
        let saved = Status::read(folder);
        let status = Status { last_error: saved.last_error.clone(), ..Status::default() };
        Self(Mutex::new(Notes {
            path: folder.status(),
            status,
            saved: (saved, Instant::now()),
            readings: HashMap::new(),
            logged: HashMap::new(),
        }))
    }

    pub fn source_lag(&self, source: &str, lag: Option<Lag>) {
        lock(&self.0).status.sources.entry(source.to_owned()).or_default().lag = lag;
    }

    pub fn source_read(&self, source: &str, records: u64) {
        let notes = &mut *lock(&self.0);
        let readings = notes.readings.entry(source.to_owned()).or_default();
        while readings.len() > 1 && readings[0].0.elapsed() > RATE_SPAN {
            readings.pop_front();
        }
        let rate = readings
            .front()
            .map(|(at, earlier)| records.saturating_sub(*earlier) as f64 / at.elapsed().as_secs_f64());
        readings.push_back((Instant::now(), records));
        notes.status.sources.entry(source.to_owned()).or_default().rate =
            rate.map(|rate| (rate.round() as u64, Utc::now()));
    }

    pub fn sink(&self, sink: &str, change: impl FnOnce(&mut SinkStatus)) {
        change(lock(&self.0).status.sinks.entry(sink.to_owned()).or_default());
    }

    pub fn held_by(&self, sink: Option<String>) {
        let status = &mut lock(&self.0).status;
        if let (None, Some(sink)) = (&status.held_by, &sink) {
            tracing::warn!(sink, "the sink's backlog is at its limit, so sources are paused");
        }
        status.held_by = sink;
    }

    pub fn failed(&self, error: &Error) {
        let (notes, message) = (&mut *lock(&self.0), error.to_string());
        notes.logged.retain(|_, at| at.elapsed() < REPEAT_AFTER);
        if let Entry::Vacant(entry) = notes.logged.entry(message.clone()) {
            entry.insert(Instant::now());
            tracing::warn!("{}", message.escape_debug());
            notes.status.last_error = Some((Utc::now(), message));
        }
    }

    /// Writes only what has changed and, unless `now`, at most once a second.
    pub fn save(&self, now: bool) {
        let notes = &mut *lock(&self.0);
        if notes.status == notes.saved.0 || (!now && notes.saved.1.elapsed() < SAVE_EVERY) {
            return;
        }
        notes.saved = (notes.status.clone(), Instant::now());
        let draft = notes.path.with_extension("draft");
        let write = || {
            std::fs::write(&draft, serde_json::to_vec(&notes.status)?)
                .and_then(|()| std::fs::rename(&draft, &notes.path))
        };
        if let Err(error) = write() {
            tracing::warn!(%error, "cannot save the status");
        }
    }
}
