//! Tells a file's format from its name and its first bytes.

use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weir_engine::{Problem, Result};

use super::frames::{BOM, eventstream, sse};
use super::input::Input;
use super::listing::Tolerate;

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

/// A compression, archive or workbook that Weir does not open.
#[derive(Clone, Copy)]
pub(super) struct Packing {
    pub name: &'static str,
    endings: &'static [&'static str],
    /// Where its mark is in the content, once gzip or zstd is undone.
    mark: (usize, &'static [u8]),
}

const PACKINGS: &[Packing] = &[
    Packing { name: "tar archive", endings: &["tar", "tgz", "tbz2", "txz"], mark: (257, b"ustar\0") },
    Packing { name: "tar archive", endings: &[], mark: (257, b"ustar  \0") },
    Packing { name: "bzip2 file", endings: &["bz2"], mark: (4, b"1AY&SY") },
    Packing { name: "xz file", endings: &["xz"], mark: (0, b"\xfd7zXZ\0") },
    Packing { name: "lz4 file", endings: &["lz4"], mark: (0, b"\x04\x22\x4d\x18") },
    Packing { name: "zip archive", endings: &["zip"], mark: (0, b"PK\x03\x04") },
    Packing { name: "7z archive", endings: &["7z"], mark: (0, b"7z\xbc\xaf\x27\x1c") },
    Packing { name: "RAR archive", endings: &["rar"], mark: (0, b"Rar!\x1a\x07") },
    Packing { name: "twice gzipped file", endings: &[], mark: (0, b"\x1f\x8b") },
    Packing { name: WORKBOOK, endings: &["xlsx", "xlsm", "ods"], mark: (0, b"PK\x03\x04") },
    Packing { name: WORKBOOK, endings: &["xls"], mark: (0, b"\xd0\xcf\x11\xe0") },
];
const WORKBOOK: &str = "spreadsheet workbook";

impl Packing {
    fn is_named(self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        let mut endings = name.split('.').skip(1);
        endings.any(|ending| self.endings.contains(&ending))
    }

    pub fn of_name(path: &Path) -> Option<Self> {
        PACKINGS.iter().copied().find(|packing| packing.is_named(path))
    }

    /// The name only decides between those that share a mark.
    pub fn of_content(path: &Path, head: &[u8]) -> Option<Self> {
        let is_marked =
            |Self { mark: (at, mark), .. }: &Self| head.get(*at..).is_some_and(|rest| rest.starts_with(mark));
        PACKINGS.iter().copied().filter(is_marked).min_by_key(|packing| !packing.is_named(path))
    }

    /// The reason, if the input is packed. That is an error for one that the user named.
    pub fn skips(input: &Input, tolerate: Tolerate) -> Result<Option<String>> {
        match Self::of_content(&input.path, &input.head) {
            Some(packing) if input.named && tolerate != Tolerate::Anything => {
                Err(Problem::new(packing.refusal(input)).help(packing.remedy()).under("path").into())
            }
            packing => Ok(packing.map(Self::reason)),
        }
    }

    /// For a file that is skipped.
    pub fn reason(self) -> String {
        format!("unsupported {}", self.name)
    }

    /// For one that the user named.
    pub fn refusal(self, input: &Input) -> String {
        format!("`{}`: Weir cannot read this {}", input.origin(), self.name)
    }

    pub fn remedy(self) -> &'static str {
        match self.name {
            WORKBOOK => "save the sheet as CSV",
            _ => "unpack it first; only gzip and zstd are read as they are",
        }
    }
}
