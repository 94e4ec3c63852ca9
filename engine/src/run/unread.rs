//! Looks, from outside a run, for input that a pipeline has yet to take.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use datafusion::prelude::DataFrame;
use serde::{Deserialize, Serialize};

use super::{Run, Status};
use crate::pipeline::{Graph, Origin, Pipeline};
use crate::store::{Folder, Manifest, Snapshot, Store};
use crate::{Engine, Lag, Principal, Result};

/// How long a running pipeline is given to catch up.
const PATIENCE: Duration = Duration::from_secs(5);
const INVOCATION: &str = "invocation.json";

pub enum Unread {
    /// What the next run would take from a source.
    Rows(Box<DataFrame>),
    /// Input that cannot be looked at. It came after this instant, or at any time.
    After(Option<DateTime<Utc>>),
}

/// How the pipeline was last started. It is a note, and never state.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Invocation {
    folder: PathBuf,
    path: PathBuf,
    set: Vec<(String, String)>,
    /// Its sources, each with whether it can be looked at.
    sources: Vec<(String, bool)>,
    /// When the latest run that ended well last looked for input.
    looked_at: Option<DateTime<Utc>>,
}

impl Invocation {
    pub(crate) fn new(path: &Path, set: &[(String, String)]) -> Self {
        let folder = std::env::current_dir().unwrap_or_default();
        Self {
            folder,
            path: path.to_owned(),
            set: set.to_vec(),
            looked_at: Some(Utc::now()),
            ..Self::default()
        }
    }

    fn file(folder: &Folder) -> PathBuf {
        folder.status().with_file_name(INVOCATION)
    }

    fn read(folder: &Folder) -> Self {
        let bytes = std::fs::read(Self::file(folder)).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }
}

impl Run {
    pub(super) fn note_invocation(&self, has_ended: bool) {
        let (folder, mut note) = (&self.owner.folder, self.invocation.clone());
        note.sources = self.sources().map(|(name, source)| (name.to_owned(), source.can_peek())).collect();
        let earlier = Invocation::read(folder);
        if !has_ended {
            note.looked_at = earlier.looked_at;
        } else if self.graph.following {
            note.looked_at = Some(Utc::now());
        }
        if note == earlier {
            return;
        }
        let draft = Invocation::file(folder).with_extension("draft");
        let write = || {
            std::fs::write(&draft, serde_json::to_vec(&note)?)?;
            std::fs::rename(&draft, Invocation::file(folder))
        };
        if let Err(error) = write() {
            tracing::warn!(%error, "cannot note how the pipeline was started");
        }
    }
}

/// By source, what may have come after `manifest`. Writes nothing, and needs no lock.
pub async fn unread(engine: &Engine, store: &Store, manifest: &Manifest) -> Vec<(String, Unread)> {
    let folder = store.folder(&manifest.pipeline);
    let (is_running, note) = store.note(&manifest.pipeline, INVOCATION);
    let note: Invocation = serde_json::from_slice(&note).unwrap_or_default();
    let mut sources: BTreeMap<&str, bool> =
        manifest.sources.keys().map(|name| (name.as_str(), false)).collect();
    if !note.sources.is_empty() {
        sources = note.sources.iter().map(|(name, can_peek)| (name.as_str(), *can_peek)).collect();
    }
    // The pipeline's file, or a source's input, may have been moved since.
    let graph = match sources.values().any(|can_peek| *can_peek) {
        true => plan_sources(engine, &note).await.ok(),
        false => None,
    };
    let (mut found, deadline) = (Vec::new(), Instant::now() + PATIENCE);
    for name in sources.into_keys() {
        let peeked = match &graph {
            Some(graph) => peek(graph, name, manifest, &folder).await,
            None => None,
        };
        let unread = match peeked {
            Some(Ok(None)) => continue,
            Some(Ok(Some(rows))) => Unread::Rows(Box::new(rows)),
            Some(Err(error)) if !error.is_misuse() && !is_running => Unread::After(None),
            _ => Unread::After(read_until(store, manifest, name, &note, deadline).await),
        };
        found.push((name.to_owned(), unread));
    }
    found
}

async fn plan_sources(engine: &Engine, note: &Invocation) -> Result<Graph> {
    // Under the paths that it ran with, a source knows its files without reading them.
    let is_here = std::env::current_dir().is_ok_and(|here| here == note.folder);
    let path = if is_here { note.path.clone() } else { note.folder.join(&note.path) };
    let session = engine.session(&Principal::local(), Snapshot::default())?;
    Pipeline::read(&path, &note.set)?.up_to("").plan(engine, session).await
}

/// `None` if the source cannot be looked at.
async fn peek(
    graph: &Graph,
    name: &str,
    manifest: &Manifest,
    folder: &Folder,
) -> Option<Result<Option<DataFrame>>> {
    let Origin::Source(source) = &graph.tables.get(name)?.origin else { return None };
    if !source.can_peek() {
        return None;
    }
    let rows = async {
        let copy = folder.copy_of_source(name, manifest)?;
        let path = copy.as_ref().map_or_else(|| folder.source(name), |copy| copy.path().to_owned());
        source.peek(manifest.sources.get(name).map(|stored| &stored.position), &path).await
    };
    let rows = rows.await;
    Some(rows.and_then(|rows| Ok(rows.map(|rows| graph.session.read_table(rows)).transpose()?)))
}

/// When the source was last known to have nothing waiting, by what its runs have noted.
async fn read_until(
    store: &Store,
    manifest: &Manifest,
    source: &str,
    note: &Invocation,
    deadline: Instant,
) -> Option<DateTime<Utc>> {
    loop {
        let status = Status::of(store, &manifest.pipeline);
        let lag = status.sources.get(source).and_then(|source| source.lag);
        let is_drained = matches!(lag, Some(Lag::Bytes(0) | Lag::Records(0)));
        match status.running {
            true if is_drained && status.held_by.is_none() => return Some(Utc::now()),
            true if Instant::now() < deadline => tokio::time::sleep(PATIENCE / 50).await,
            false if is_drained || lag.is_none() => return note.looked_at.max(Some(manifest.committed_at)),
            _ => return None,
        }
    }
}
