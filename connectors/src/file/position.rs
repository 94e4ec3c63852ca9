//! What the source has consumed, as committed with each epoch.

use std::collections::BTreeSet;
use std::ops::Not;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::figures::Figures;
use super::input::{Input, Writing};
use super::trail::Chain;

/// The length and hash of the start of some content.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digest(pub u64, pub u64);

/// A place between two records.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    pub offset: u64,
    /// Line ends before it.
    pub lines: u64,
    /// In a saved stream: whether a call is known to end here, so that no earlier event matters.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub between_calls: bool,
}

/// A record that was not consumed, because the file ends inside it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tail {
    pub position: u64,
    pub line: u64,
    pub cause: String,
    /// As it was then. The record has been rejected unless this is [`Writing::Active`].
    #[serde(default)]
    pub writing: Writing,
}

/// Content that only ever grows, wherever it is kept.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stream {
    pub id: i64,
    /// Where it was last seen, and that file's stamp, which is 0 once the file has gone.
    pub path: String,
    pub stamp: u64,
    /// Its first bytes, to find candidates quickly.
    pub head: Digest,
    /// Its complete records. A file that starts with these continues the stream.
    pub known: Digest,
    pub known_lines: u64,
    #[serde(skip_serializing_if = "Not::not")]
    pub known_between_calls: bool,
    pub chain: Chain,
    /// How much of that has been delivered.
    pub read: Cursor,
    /// Hashes of a few records, to tell an edited file from a new one.
    pub samples: Vec<u64>,
    pub figures: Figures,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tail: Option<Tail>,
    /// Rows before this offset may have been delivered from other positions.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub edited_until: Option<u64>,
    /// The stamp of an edited file that was reported and left unread.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused: Option<u64>,
    /// Shorter copies, which `known` alone cannot recognise.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub copies: Vec<Digest>,
}

impl Stream {
    /// Whether `input` is its file, with nothing in it to look at again.
    pub fn is_current(&self, input: &Input) -> bool {
        self.stamp == input.stamp && self.tail.as_ref().is_none_or(|tail| tail.writing == input.writing)
    }

    pub fn has_rejected_tail(&self) -> bool {
        self.tail.as_ref().is_some_and(|tail| tail.writing != Writing::Active)
    }

    /// The stream named by rejects that last only until the file changes.
    ///
    /// It is not the stream's own id, so that they can be withdrawn without the others.
    pub fn passing_id(&self) -> i64 {
        !self.id
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    pub streams: Vec<Stream>,
    /// The stamps of files known to repeat a stream.
    pub copies: BTreeSet<u64>,
    /// When the source was first followed. Files rotated out of its paths since then are still its own.
    pub followed_since: Option<SystemTime>,
}
