//! A hash of every start of a stream, so that a shorter copy is known when the original has gone.
//!
//! Content alone decides each hash, so trails need no commit. A lost one only leaves a copy unrecognised.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tempfile::SpooledTempFile;
use xxhash_rust::xxh3::xxh3_64_with_seed;

const LINK_BYTES: u64 = 8;
const MOST_IN_MEMORY: usize = 256 << 10;

/// The number of a stream's records, the hash of its first, and the hash of them all.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chain(u64, u64, u64);

impl Chain {
    pub fn first(self) -> Option<u64> {
        (self.0 > 0).then_some(self.1)
    }
}

/// The hashes that a survey adds to a chain, until it is known which stream they are of.
pub struct Links {
    pub chain: Chain,
    from: Chain,
    added: Option<BufWriter<SpooledTempFile>>,
}

impl Links {
    pub fn after(chain: Chain) -> Self {
        Self { chain, from: chain, added: None }
    }

    pub fn add(&mut self, record_hash: u64) -> io::Result<()> {
        let Chain(records, first, last) = self.chain;
        let link = xxh3_64_with_seed(&record_hash.to_le_bytes(), last);
        self.chain = Chain(records + 1, if records == 0 { link } else { first }, link);
        // The chain holds the first, so a file of one record needs no trail.
        if records == 0 {
            return Ok(());
        }
        let added = self.added.get_or_insert_with(|| BufWriter::new(SpooledTempFile::new(MOST_IN_MEMORY)));
        added.write_all(&link.to_le_bytes())
    }
}

#[derive(Debug)]
pub struct Trails(PathBuf);

impl Trails {
    pub fn within(folder: &Path) -> Self {
        Self(folder.to_owned())
    }

    pub fn path(&self, stream: i64) -> PathBuf {
        self.0.join(format!("{stream:016x}.trail"))
    }

    pub fn extend(&self, stream: i64, links: Links) -> io::Result<()> {
        let Some(added) = links.added else { return Ok(()) };
        let mut added = added.into_inner()?;
        let mut trail = File::options().write(true).create(true).truncate(false).open(self.path(stream))?;
        trail.seek(SeekFrom::Start(links.from.0.saturating_sub(1) * LINK_BYTES))?;
        added.rewind()?;
        io::copy(&mut added, &mut trail).map(drop)
    }

    /// Whether the records of `part` are the first of `stream`, whose chain is `whole`.
    pub fn starts(&self, part: Chain, stream: i64, whole: Chain) -> bool {
        (1..=whole.0).contains(&part.0)
            && part.1 == whole.1
            && (part.0 == 1 || self.link(stream, part.0 - 2) == Some(part.2))
    }

    /// Whether enough of the stream's trail is here for [`Self::starts`] to tell.
    pub fn reaches(&self, part: Chain, stream: i64) -> bool {
        // A trail that was lost and then extended has a hole.
        part.0 < 2 || self.link(stream, part.0 - 2).is_some_and(|link| link != 0)
    }

    fn link(&self, stream: i64, index: u64) -> Option<u64> {
        let mut link = [0; LINK_BYTES as usize];
        File::open(self.path(stream)).ok()?.read_exact_at(&mut link, index * LINK_BYTES).ok()?;
        Some(u64::from_le_bytes(link))
    }
}
