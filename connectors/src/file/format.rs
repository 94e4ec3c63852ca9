//! Tells a file's format from its name and its first bytes.

use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::frames::{BOM, eventstream, sse};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    /// One JSON object a line. Read exactly as `json` is.
    Jsonl,
    /// JSON objects, or arrays of them, in any layout.
    Json,
    /// A header and rows, separated by commas, semicolons, tabs or bars.
    Csv,
    /// Apache Parquet.
    Parquet,
    /// Saved server-sent events.
    Sse,
    /// A saved AWS event stream.
    Eventstream,
}

impl Format {
    /// Looks past what compression and rotation add: `a.log.2.gz`, `a.jsonl-20260301`.
    pub(super) fn of_name(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_ascii_lowercase();
        let is_stamp = |c: char| c.is_ascii_digit() || c == '-' || c == '_';
        let mut endings = name.split_once('.')?.1.rsplit('.').map(|ending| ending.trim_end_matches(is_stamp));
        match endings.find(|ending| !matches!(*ending, "" | "gz" | "gzip" | "zst" | "zstd"))? {
            "jsonl" | "ndjson" | "json" | "log" => Some(Self::Json),
            "csv" | "tsv" => Some(Self::Csv),
            "parquet" => Some(Self::Parquet),
            "sse" => Some(Self::Sse),
            "eventstream" => Some(Self::Eventstream),
            _ => None,
        }
    }

    pub(super) fn detect(path: &Path, head: &[u8]) -> Self {
        let text = head.strip_prefix(BOM).unwrap_or(head).trim_ascii_start();
        match Self::of_name(path) {
            Some(Self::Csv) => Self::Csv,
            _ if head.starts_with(b"PAR1") => Self::Parquet,
            _ if eventstream::length(head).is_some() => Self::Eventstream,
            _ if sse::begins(text) => Self::Sse,
            _ if matches!(text.first(), Some(b'{' | b'[')) => Self::Json,
            Some(named) => named,
            // JSON Lines whose first line lost its beginning, as `tail -c` leaves it.
            None if memchr::memmem::find(text, b"\":").is_some() => Self::Json,
            None => Self::Csv,
        }
    }

    pub(super) fn canonical(self) -> Self {
        if self == Self::Jsonl { Self::Json } else { self }
    }

    pub(super) fn is_saved_stream(self) -> bool {
        matches!(self, Self::Sse | Self::Eventstream)
    }
}
