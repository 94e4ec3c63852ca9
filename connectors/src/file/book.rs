//! Keeps a source's [`State`] so that an epoch costs what it touches, however many files there are.
//!
//! A position holds the streams that differ from a base, which is an immutable file in the source's
//! folder. A new base is written once positions have carried as many streams as it will hold.
//! Until then, what is too much for a position goes into layers over the base, which merge like a counter's bits.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use foldhash::HashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weir_engine::push_log::write_durably;
use weir_engine::{Error, Position, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::position::{State, Stream};

const VERSION: u64 = 3;
/// A position may always hold this many streams.
const FEW: usize = if cfg!(test) { 2 } else { 64 };
/// And never more than this many.
const MANY: usize = 128;
const BASES: &str = "positions";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Saved {
    version: u64,
    /// Tells one position from another without reading it.
    token: u64,
    /// The hash of the base, which also names it.
    base: Option<u64>,
    /// The hashes of the layers, lowest first. Each is a `Saved` without a base.
    layers: Vec<u64>,
    /// The files of those, for the engine.
    builds_on: Vec<String>,
    streams: Vec<Stream>,
    /// The index of each of those, and how many there are in all. Version 1 lists them all instead.
    places: Option<(Vec<usize>, usize)>,
    /// Absent if they are those of the base and its layers.
    copies: Option<BTreeSet<u64>>,
    followed_since: Option<SystemTime>,
}

pub fn token_of(position: Option<&Position>) -> u64 {
    position.map_or(0, |position| position["token"].as_u64().unwrap_or(1))
}

/// What one epoch makes of a state.
#[derive(Default)]
pub struct Draft {
    /// By index.
    pub streams: BTreeMap<usize, Stream>,
    /// After a look at every file: the number of streams, and the copies.
    pub outline: Option<(usize, BTreeSet<u64>)>,
}

#[derive(Default)]
pub struct Book {
    pub state: State,
    pub token: u64,
    /// The indexes of the streams whose files are there, with known records still to be read.
    pub unread: BTreeSet<usize>,
    by_id: HashMap<i64, usize>,
    base: Option<u64>,
    /// Each with the indexes of its streams.
    layers: Vec<(u64, BTreeSet<usize>)>,
    /// Whether a layer has had other copies than the base.
    has_layered_copies: bool,
    /// The streams that differ from those, and whether the copies do.
    changed: BTreeSet<usize>,
    has_other_copies: bool,
    /// How many streams and copies were saved since the base was.
    carried: usize,
}

fn base_path(folder: &Path, base: u64) -> PathBuf {
    folder.join(base_name(base))
}

fn base_name(base: u64) -> String {
    format!("{BASES}/{base:016x}.json")
}

fn write_base(folder: &Path, contents: &impl Serialize) -> Result<u64> {
    let bytes = serde_json::to_vec(contents).map_err(|error| Error::Internal(error.to_string()))?;
    let (base, bases) = (xxh3_64(&bytes), folder.join(BASES));
    DirBuilder::new().recursive(true).mode(0o700).create(&bases).map_err(Error::at(&bases))?;
    fs::File::open(folder).and_then(|folder| folder.sync_all()).map_err(Error::at(folder))?;
    write_durably(&base_path(folder, base), &bytes).map(|()| base)
}

fn read_base<T: DeserializeOwned>(folder: Option<&Path>, base: u64) -> Result<T> {
    let path = base_path(folder.ok_or_else(|| Error::Internal("a source was not opened".into()))?, base);
    let damaged = |cause: String| Error::Refused(format!("{} is damaged: {cause}", path.display()));
    let bytes = fs::read(&path).map_err(|error| damaged(error.to_string()))?;
    if xxh3_64(&bytes) != base {
        return Err(damaged("it fails its checksum".into()));
    }
    serde_json::from_slice(&bytes).map_err(|error| damaged(error.to_string()))
}

/// Removes every base and layer but those of `committed`.
pub fn remove_old_bases(folder: &Path, committed: &Position) -> Result<()> {
    let hashes = committed["layers"].as_array().into_iter().flatten().chain([&committed["base"]]);
    let kept = Vec::from_iter(hashes.filter_map(Position::as_u64).map(|base| base_path(folder, base)));
    if kept.is_empty() {
        return Ok(());
    }
    let folder = folder.join(BASES);
    for entry in fs::read_dir(&folder).map_err(Error::at(&folder))? {
        let path = entry.map_err(Error::at(&folder))?.path();
        if !kept.contains(&path) {
            fs::remove_file(&path).map_err(Error::at(&path))?;
        }
    }
    Ok(())
}

impl Book {
    pub fn load(position: Option<&Position>, folder: Option<&Path>) -> Result<Self> {
        let Some(position) = position else { return Ok(Self::default()) };
        if let Some(version) = position["version"].as_u64().filter(|version| *version > VERSION) {
            return Err(Error::Refused(format!(
                "a newer Weir saved this source's position (version {version}); this one reads up to {VERSION}"
            )));
        }
        let saved = Saved::deserialize(position)
            .map_err(|error| Error::Refused(format!("this source's saved position is damaged: {error}")))?;
        let state: State = saved.base.map(|base| read_base(folder, base)).transpose()?.unwrap_or_default();
        let state = State { followed_since: saved.followed_since, ..state };
        let mut book = Self { state, base: saved.base, token: token_of(Some(position)), ..Self::default() };
        for layer in &saved.layers {
            book.overlay(read_base(folder, *layer)?);
            book.layers.push((*layer, std::mem::take(&mut book.changed)));
            book.has_layered_copies |= std::mem::take(&mut book.has_other_copies);
        }
        book.overlay(saved);
        Ok(book)
    }

    fn overlay(&mut self, Saved { streams, places, copies, .. }: Saved) {
        let (places, count) = places.unwrap_or_else(|| ((0..streams.len()).collect(), streams.len()));
        self.has_other_copies |= copies.is_some();
        let outline = Some((count, copies.unwrap_or_else(|| self.state.copies.clone())));
        self.apply(Draft { streams: places.into_iter().zip(streams).collect(), outline });
    }

    pub fn stream(&self, id: i64) -> Option<(usize, &Stream)> {
        self.by_id.get(&id).map(|index| (*index, &self.state.streams[*index]))
    }

    /// What turns the state into `later`.
    pub fn draft_of(&self, later: State) -> Draft {
        let outline = Some((later.streams.len(), later.copies));
        let streams = later.streams.into_iter().enumerate();
        Draft { streams: streams.filter(|(index, stream)| self.differs(*index, stream)).collect(), outline }
    }

    fn differs(&self, index: usize, stream: &Stream) -> bool {
        self.state.streams.get(index) != Some(stream)
    }

    /// Adds to `draft` the streams that have records to read.
    pub fn add_unread(&self, draft: &mut Draft) {
        for index in self.unread.range(..draft.outline.as_ref().map_or(usize::MAX, |(count, _)| *count)) {
            draft.streams.entry(*index).or_insert_with(|| self.state.streams[*index].clone());
        }
    }

    /// Leaves in `draft` only what it changes, and returns whether that is nothing.
    pub fn is_unchanged_by(&self, draft: &mut Draft) -> bool {
        draft.streams.retain(|index, stream| self.differs(*index, stream));
        let is_same =
            |(count, copies): &(_, _)| *count == self.state.streams.len() && *copies == self.state.copies;
        draft.streams.is_empty() && draft.outline.as_ref().is_none_or(is_same)
    }

    pub fn apply(&mut self, Draft { streams, outline }: Draft) {
        let is_whole = outline.is_some();
        if let Some((count, copies)) = outline {
            self.state.streams.resize_with(count, Stream::default);
            self.changed.retain(|index| *index < count);
            self.has_other_copies |= copies != self.state.copies;
            self.state.copies = copies;
            (self.unread, self.by_id) = Default::default();
        }
        for (index, stream) in streams {
            self.state.streams[index] = stream;
            self.changed.insert(index);
            self.index(index);
        }
        (0..self.state.streams.len()).take_while(|_| is_whole).for_each(|index| self.index(index));
    }

    fn index(&mut self, index: usize) {
        let stream = &self.state.streams[index];
        self.by_id.insert(stream.id, index);
        match stream.stamp != 0 && stream.read.offset < stream.known.0 {
            true => self.unread.insert(index),
            false => self.unread.remove(&index),
        };
    }

    /// Without a `folder`, the position holds everything.
    pub fn save(&mut self, folder: Option<&Path>) -> Result<Position> {
        let State { streams, copies, .. } = &self.state;
        let size = self.changed.len() + if self.has_other_copies { copies.len() } else { 0 };
        self.carried += size;
        match folder {
            Some(folder) if size > FEW && self.carried >= streams.len() => {
                self.base = Some(write_base(folder, &self.state)?);
                (self.layers, self.changed, self.carried) = Default::default();
                (self.has_other_copies, self.has_layered_copies) = (false, false);
            }
            Some(folder) if size > MANY => self.write_layer(folder)?,
            _ => {}
        }
        self.token = fastrand::u64(2..);
        let layers = Vec::from_iter(self.layers.iter().map(|(layer, _)| *layer));
        let saved = Saved {
            token: self.token,
            base: self.base,
            builds_on: self.base.iter().chain(&layers).copied().map(base_name).collect(),
            layers,
            followed_since: self.state.followed_since,
            ..self.differences(&self.changed, self.has_other_copies)
        };
        serde_json::to_value(saved).map_err(|error| Error::Internal(error.to_string()))
    }

    fn differences(&self, indexes: &BTreeSet<usize>, with_copies: bool) -> Saved {
        let State { streams, copies, .. } = &self.state;
        Saved {
            version: VERSION,
            streams: indexes.range(..streams.len()).map(|index| streams[*index].clone()).collect(),
            places: Some((indexes.range(..streams.len()).copied().collect(), streams.len())),
            copies: with_copies.then(|| copies.clone()),
            ..Saved::default()
        }
    }

    fn write_layer(&mut self, folder: &Path) -> Result<()> {
        let mut indexes = std::mem::take(&mut self.changed);
        while let Some((_, lower)) = self.layers.pop_if(|(_, lower)| lower.len() <= 2 * indexes.len()) {
            indexes.extend(lower);
        }
        self.has_layered_copies |= std::mem::take(&mut self.has_other_copies);
        let layer = write_base(folder, &self.differences(&indexes, self.has_layered_copies))?;
        self.layers.push((layer, indexes));
        Ok(())
    }
}
