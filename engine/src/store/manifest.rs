//! The stored form of a commit. These types are the format: change them only with `FORMAT`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use arrow::ipc::convert::{IpcSchemaEncoder, fb_to_schema};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::file::Cache;
use crate::{Counts, Error, Position, Result};

const FORMAT: u32 = 1;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub pipeline: String,
    /// Random, and kept across `--fresh`.
    pub instance: String,
    /// 0 before the first commit.
    pub epoch: u64,
    pub committed_at: DateTime<Utc>,
    pub(crate) sources: BTreeMap<String, SourceState>,
    /// The rows kept for each of the pipeline's own tables.
    pub(crate) histories: BTreeMap<String, History>,
    /// What `table` sinks show to SQL.
    pub(crate) tables: BTreeMap<String, NamedTable>,
    pub(crate) rejects: Vec<DataFile>,
    pub(crate) marks: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct SourceState {
    pub position: Position,
    pub counts: Counts,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct NamedTable {
    pub history: String,
    pub account_column: Option<String>,
    /// The columns that an account may see of its rows. It sees none unless `account_column` is one.
    #[serde(default)]
    pub disclosed: BTreeSet<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Edge {
    Append,
    Ledger,
    Update,
    Replace,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct History {
    /// `None` once its sources have moved on without it.
    pub fingerprint: Option<String>,
    pub edge: Edge,
    /// Arrow's IPC form, in base 64.
    pub schema: String,
    /// The indexes of the columns that every file holds.
    pub columns: Vec<usize>,
    /// The epoch in which these files last started from nothing.
    pub since: u64,
    pub next_entry: i64,
    pub findings: Vec<Count>,
    pub files: Vec<DataFile>,
}

/// How many standing rows a step's finding applies to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Count {
    pub label: String,
    pub rows: i64,
    pub incomplete: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct DataFile {
    pub name: String,
    pub epoch: u64,
    pub bytes: u64,
    /// Where its row groups end.
    pub body: u64,
    /// Of all that follows the row groups, which includes their own checksums.
    pub checksum: u64,
    pub rows: u64,
    pub reversals: u64,
    /// The least and greatest value of each time column, in its own unit.
    pub times: BTreeMap<String, (i64, i64)>,
    /// The time columns that hold a null.
    pub untimed: BTreeSet<String>,
    pub accounts: Option<(String, String)>,
    #[serde(skip)]
    pub(super) cache: Cache,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    /// Of the text of `manifest`.
    #[serde(default)]
    checksum: String,
    manifest: T,
}

impl Manifest {
    pub(super) fn to_bytes(&self) -> Result<Vec<u8>> {
        let failed = |error: serde_json::Error| Error::Internal(error.to_string());
        let manifest = serde_json::value::to_raw_value(self).map_err(failed)?;
        let checksum = super::fingerprint([manifest.get()]);
        serde_json::to_vec(&Versioned { format: FORMAT, checksum, manifest }).map_err(failed)
    }

    pub(super) fn from_bytes(bytes: &[u8], path: &Path) -> Result<Self> {
        let damaged = |error| Error::Refused(format!("{} is damaged: {error}", path.display()));
        let stored: Versioned<&serde_json::value::RawValue> =
            serde_json::from_slice(bytes).map_err(damaged)?;
        if stored.format > FORMAT {
            return Err(Error::Refused(format!(
                "{} has format {}, and this Weir reads up to {FORMAT}; upgrade Weir",
                path.display(),
                stored.format
            )));
        }
        if stored.checksum != super::fingerprint([stored.manifest.get()]) {
            return Err(Error::Refused(format!("{} is damaged: it fails its checksum", path.display())));
        }
        serde_json::from_str(stored.manifest.get()).map_err(damaged)
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &DataFile> {
        self.histories.values().flat_map(|history| &history.files).chain(&self.rejects)
    }

    /// The files in the source's folder that its position builds on. See [`Position`].
    pub(super) fn position_files<'a>(&'a self, source: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        let names = self.sources.get(source).and_then(|source| source.position["builds_on"].as_array());
        let is_inside = |name: &&str| !name.split('/').any(|part| matches!(part, "" | ".."));
        names.into_iter().flatten().filter_map(Position::as_str).filter(is_inside)
    }

    /// What each source has given since the pipeline started.
    pub fn source_counts(&self) -> impl Iterator<Item = (&str, &Counts)> {
        self.sources.iter().map(|(name, source)| (name.as_str(), &source.counts))
    }

    /// Each stored table's standing rows and bytes on disk.
    pub fn table_sizes(&self) -> impl Iterator<Item = (&str, u64, u64)> {
        self.tables.iter().filter_map(|(name, table)| {
            let history = self.histories.get(&table.history)?;
            Some((name.as_str(), history.standing_rows(), history.files.iter().map(|file| file.bytes).sum()))
        })
    }

    /// What steps point out about the rows that stand, by table.
    pub fn findings(&self) -> impl Iterator<Item = (&str, &Count)> {
        let live = self.histories.iter().filter(|(_, history)| history.fingerprint.is_some());
        let all = live.flat_map(|(name, history)| {
            // A private table goes by its step's name.
            let shown = name.split_once('.').map_or(name.as_str(), |(step, _)| step);
            history.findings.iter().map(move |count| (shown, count))
        });
        all.filter(|(_, count)| count.rows != 0)
    }

    /// Each step that keeps time, with its watermark.
    pub fn watermarks(&self) -> impl Iterator<Item = (&str, DateTime<Utc>)> {
        self.histories.iter().filter_map(|(name, history)| {
            let (micros, _) =
                history.files.iter().find_map(|file| file.times.get(crate::clock::WATERMARK))?;
            name.strip_suffix(crate::clock::SUFFIX).zip(DateTime::from_timestamp_micros(*micros))
        })
    }

    pub fn standing_rejects(&self) -> u64 {
        self.rejects.iter().map(|file| file.rows).sum()
    }

    /// The names that SQL sees, each with its history and whether it shows raw ledger entries.
    pub(crate) fn visible(&self) -> Vec<(String, &History, bool)> {
        let mut visible = Vec::new();
        for (name, table) in &self.tables {
            let Some(history) = self.histories.get(&table.history) else { continue };
            visible.push((name.clone(), history, false));
            if history.edge == Edge::Ledger {
                visible.push((format!("{name}_ledger"), history, true));
            }
        }
        visible
    }
}

impl History {
    pub fn standing_rows(&self) -> u64 {
        let (rows, reversals) =
            self.files.iter().fold((0, 0), |sum, f| (sum.0 + f.rows, sum.1 + f.reversals));
        rows.saturating_sub(2 * reversals)
    }
}

impl From<crate::Edge> for Edge {
    fn from(edge: crate::Edge) -> Self {
        match edge {
            crate::Edge::Append => Self::Append,
            crate::Edge::Ledger => Self::Ledger,
            crate::Edge::Update => Self::Update,
            crate::Edge::Replace => Self::Replace,
        }
    }
}

impl From<Edge> for crate::Edge {
    fn from(edge: Edge) -> Self {
        match edge {
            Edge::Append => Self::Append,
            Edge::Ledger => Self::Ledger,
            Edge::Update => Self::Update,
            Edge::Replace => Self::Replace,
        }
    }
}

pub(crate) fn encode_schema(schema: &Schema) -> String {
    let mut dictionaries = arrow::ipc::writer::DictionaryTracker::new(false);
    let encoded = IpcSchemaEncoder::new().with_dictionary_tracker(&mut dictionaries).schema_to_fb(schema);
    BASE64_STANDARD.encode(encoded.finished_data())
}

pub(crate) fn decode_schema(text: &str) -> Result<SchemaRef> {
    let damaged =
        |error: &dyn std::fmt::Display| Error::Refused(format!("a stored schema is damaged: {error}"));
    let bytes = BASE64_STANDARD.decode(text).map_err(|error| damaged(&error))?;
    Ok(Arc::new(fb_to_schema(arrow::ipc::root_as_schema(&bytes).map_err(|error| damaged(&error))?)))
}

/// For `#[serde(with)]`.
pub(super) mod schema_as_text {
    use arrow::datatypes::SchemaRef;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(schema: &SchemaRef, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&super::encode_schema(schema))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SchemaRef, D::Error> {
        super::decode_schema(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
