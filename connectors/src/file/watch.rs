//! Keeps the files of a followed source in view, at a cost that stays small however many there are.
//!
//! The most recently written files, and their folders, are checked at every poll. They are held open, so
//! neither a rename nor a deletion takes them away. All others are checked by a walk every so often.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use foldhash::{HashMap, HashSet};
use weir_engine::{Error, Result};

use super::format::Packing;
use super::input::{Input, Role, STANDARD_INPUT, Writing, stamp_of};
use super::listing::{Listing, Paths, Skipped, Tolerate, went_away};
use super::pipe::Spool;
use super::{Format, rotation};

const HOT_FILES: usize = 64;
/// How long a file must not grow before its writer is thought to have left it.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long a file stays open after it has left the paths.
const LINGER: Duration = if cfg!(test) { Duration::ZERO } else { PATIENCE };
/// The pause between walks is this for each file beyond the hot ones, and at least so many walks long.
const PAUSE_PER_FILE: Duration = Duration::from_millis(2);
const WALKS_PER_PAUSE: u32 = if cfg!(test) { 0 } else { 250 };
/// A change to a folder brings a walk forward, but to no less than this many walks after the last.
const WALKS_PER_LEAST_PAUSE: u32 = if cfg!(test) { 0 } else { 20 };
/// A larger compressed file is left until its writer pauses, since each look decompresses it all.
const LARGE_ARCHIVE: u64 = 1 << 20;
const ARCHIVE_PAUSE: Duration = Duration::from_secs(1);

/// A device and an inode.
type Key = (u64, u64);

#[derive(Clone)]
struct Watched {
    input: Input,
    key: Key,
    is_hot: bool,
    departed: Option<Instant>,
}

/// A file that a walk came upon.
struct Sighting {
    path: PathBuf,
    named: bool,
    piped: bool,
    role: Role,
    status: Metadata,
}

#[derive(Default)]
pub struct Watcher {
    files: Vec<Watched>,
    /// The indexes of those that can change without a walk.
    lively: Vec<usize>,
    folders: Vec<(PathBuf, Option<u64>)>,
    next_walk: Option<Instant>,
    earliest_walk: Option<Instant>,
    quickest_walk: Option<Duration>,
    lineages: u64,
    /// Archives that are being written, and since when.
    put_off: HashMap<Key, Instant>,
    skipped: Skipped,
    /// Why the latest walk could not open some files or folders.
    unreadable: Vec<String>,
    /// The archives among the files, with those that the user named.
    packed: (Skipped, Vec<String>),
}

pub enum Change {
    /// Only these have, by growing or by falling quiet.
    Grown(Vec<Input>),
    Any,
}

fn key_of(status: &Metadata) -> Key {
    (status.dev(), status.ino())
}

fn folder_stamp(folder: &Path) -> Option<u64> {
    Path::new(".").join(folder).metadata().ok().as_ref().map(stamp_of)
}

/// A time in the future counts as one as far in the past.
fn age(time: SystemTime) -> Duration {
    time.elapsed().unwrap_or_else(|ahead| ahead.duration())
}

impl Watched {
    fn is_lively(&self) -> bool {
        self.is_hot || self.departed.is_some() || self.input.writing == Writing::Active
    }
}

impl Sighting {
    fn of(path: PathBuf, named: bool, unreadable: &mut Vec<String>) -> Option<Self> {
        let status = || match (path != Path::new(STANDARD_INPUT)).then(|| path.metadata()).transpose()? {
            Some(status) if status.is_file() => Ok((false, status)),
            Some(status) if status.is_dir() || !named => Err(io::ErrorKind::NotFound.into()),
            _ => Ok((true, Spool::of(&path)?.file.metadata()?)),
        };
        match status().map_err(Error::at(&path)) {
            Ok((piped, status)) => return Some(Self { path, named, piped, role: Role::Wanted, status }),
            Err(error) if went_away(&error) => {}
            Err(error) => unreadable.push(error.to_string()),
        }
        None
    }
}

impl Watcher {
    pub fn listing(&mut self) -> Listing {
        let (mut listing, mut packed) = (Listing::default(), (Skipped::new(), Vec::new()));
        for input in self.files.iter().map(|file| &file.input).filter(|input| input.size > 0) {
            let Some(packing) = Packing::of_content(&input.path, &input.head) else {
                listing.inputs.push(input.clone());
                continue;
            };
            *packed.0.entry(packing.reason()).or_default() += 1;
            packed.1.extend(input.named.then(|| format!("{}; {}", packing.refusal(input), packing.remedy())));
        }
        self.packed = packed;
        listing
    }

    pub fn skipped(&self) -> Skipped {
        let mut skipped = self.skipped.clone();
        self.packed.0.iter().for_each(|(reason, count)| *skipped.entry(reason.clone()).or_default() += count);
        skipped
    }

    pub fn trouble(&self) -> Option<String> {
        let mut causes = self.unreadable.iter().chain(&self.packed.1);
        let first = causes.next()?;
        Some(match causes.count() {
            0 => format!("{first}. Other files are still read"),
            more => format!("{first}. It and {more} more are passed over, and other files are still read"),
        })
    }

    /// All that was seen of the pipes has been read, so they may give more.
    pub fn drain_pipes(&self) {
        let inputs = self.lively.iter().map(|index| &self.files[*index].input);
        inputs.filter(|input| input.piped).for_each(|input| Spool::allow_past(&input.path, input.size));
    }

    /// What has happened to [`Self::listing`]. After an error, the next poll must be `thorough`.
    pub fn poll(&mut self, paths: &Paths, since: SystemTime, thorough: bool) -> Result<Change> {
        let has_come = |time: Option<Instant>| time.is_none_or(|time| Instant::now() >= time);
        let has_moved = |(folder, stamp): &(PathBuf, Option<u64>)| folder_stamp(folder) != *stamp;
        let is_due = thorough
            || has_come(self.next_walk)
            || (has_come(self.earliest_walk) && self.folders.iter().any(has_moved));
        let (mut touched, mut any) = (BTreeSet::new(), false);
        if !self.grow(paths.format, &mut touched) || is_due {
            any = self.walk(paths, since)?;
            self.lively = (0..self.files.len()).collect();
        }
        let now = SystemTime::now();
        for index in &self.lively {
            let input = &mut self.files[*index].input;
            let has_ended = || Spool::of(&input.path)?.has_ended();
            let idle = now.duration_since(input.modified).unwrap_or_else(|ahead| ahead.duration());
            let writing = if input.piped && has_ended().map_err(Error::at(&input.path))? && is_whole(input) {
                Writing::Done
            } else if idle < PATIENCE {
                Writing::Active
            } else {
                Writing::Quiet
            };
            touched.extend((std::mem::replace(&mut input.writing, writing) != writing).then_some(*index));
        }
        self.lively.retain(|index| self.files[*index].is_lively());
        if any {
            return Ok(Change::Any);
        }
        let grown = touched.into_iter().map(|index| &self.files[index].input).filter(|input| input.size > 0);
        Ok(Change::Grown(grown.cloned().collect()))
    }

    /// Closes the departed files that have been quiet. All that they hold must be committed.
    pub fn release(&mut self) -> bool {
        let is_spent = |file: &Watched| {
            file.departed.is_some_and(|at| at.elapsed() >= LINGER) && file.input.writing != Writing::Active
        };
        let any = self.lively.iter().any(|index| is_spent(&self.files[*index]));
        if any {
            self.remove(is_spent);
        }
        any
    }

    pub fn forget(&mut self, lineages: &[u64]) {
        if !lineages.is_empty() {
            self.remove(|file| file.input.lineage.is_some_and(|lineage| lineages.contains(&lineage)));
        }
    }

    fn remove(&mut self, is_gone: impl Fn(&Watched) -> bool) {
        self.files.retain(|file| !is_gone(file));
        self.lively = (0..self.files.len()).filter(|index| self.files[*index].is_lively()).collect();
    }

    /// Takes in what was appended to the hot files. Returns whether nothing else has happened to them.
    fn grow(&mut self, format: Option<Format>, grown: &mut BTreeSet<usize>) -> bool {
        let mut grow = |index: usize| -> io::Result<bool> {
            let watched = &mut self.files[index];
            let old = &watched.input;
            let status = match &old.held {
                _ if !watched.is_hot => return Ok(true),
                Some(file) if old.piped || watched.departed.is_some() => file.metadata()?,
                _ => old.path.metadata()?,
            };
            if stamp_of(&status) == old.stamp {
                return Ok(true);
            }
            let is_same = key_of(&status) == watched.key && old.is_seekable();
            let Some(file) = old.held.as_ref().filter(|_| is_same) else { return Ok(false) };
            let input = Input::follow(Arc::clone(file), &old.path, old.named, old.piped, format)?;
            if !input.extends(old) {
                return Ok(false);
            }
            watched.input = Input { lineage: old.lineage, role: old.role, ..input };
            grown.insert(index);
            Ok(true)
        };
        self.lively.iter().all(|index| grow(*index).unwrap_or(false))
    }

    fn sightings(&mut self, paths: &Paths, since: SystemTime) -> Result<Vec<Sighting>> {
        let found = paths.find(Tolerate::Absence)?;
        let rotated = paths.rotated(found.files.iter().map(|(path, _)| &**path))?;
        (self.skipped, self.unreadable) = (found.skipped, found.unreadable);
        let mut sightings = Vec::with_capacity(found.files.len());
        for (path, named) in found.files {
            sightings.extend(Sighting::of(path, named, &mut self.unreadable));
        }
        for path in rotated {
            sightings.extend(Sighting::of(path, false, &mut self.unreadable).map(|sighting| {
                let modified = sighting.status.modified().unwrap_or(since);
                Sighting { role: rotation::role(modified, Some(since)), ..sighting }
            }));
        }
        // Two links to one file, or a file that was renamed during the walk.
        let mut keys = HashSet::default();
        sightings.retain(|sighting| keys.insert(key_of(&sighting.status)));
        sightings.sort_by_key(|sighting| Reverse((sighting.piped, sighting.status.modified().ok())));
        Ok(sightings)
    }

    fn walk(&mut self, paths: &Paths, since: SystemTime) -> Result<bool> {
        let began = Instant::now();
        let sightings = self.sightings(paths, since)?;
        let quickest =
            *self.quickest_walk.insert(self.quickest_walk.unwrap_or(Duration::MAX).min(began.elapsed()));
        let seen = sightings.len() as u64 + self.skipped.values().sum::<u64>();
        let pause = PAUSE_PER_FILE * u32::try_from(seen.saturating_sub(HOT_FILES as u64)).unwrap_or(u32::MAX);
        self.next_walk = Some(began + pause.max(quickest * WALKS_PER_PAUSE));
        self.earliest_walk = Some(began + quickest * WALKS_PER_LEAST_PAUSE);

        // The files are replaced only at the end, so that an error lets go of none that is held.
        let mut earlier: HashMap<Key, Watched> =
            self.files.iter().map(|old| (old.key, old.clone())).collect();
        let put_off = std::mem::take(&mut self.put_off);
        let mut files = Vec::with_capacity(sightings.len());
        for (rank, sighting) in sightings.into_iter().enumerate() {
            let key = key_of(&sighting.status);
            match self.inspect(&sighting, earlier.get(&key), rank < HOT_FILES, paths.format) {
                Ok(file) if self.puts_off(&file, &put_off) => files.extend(earlier.remove(&key)),
                Ok(file) => {
                    earlier.remove(&key);
                    files.push(file);
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                // History is read only if it continues a stream, so its absence is no news.
                Err(_) if sighting.role == Role::History => {}
                Err(error) => self.unreadable.push(Error::at(&sighting.path)(error).to_string()),
            }
        }
        let mut departed: Vec<Watched> =
            earlier.into_values().filter(|old| old.input.held.is_some()).collect();
        departed.retain(|old| old.input.role != Role::History);
        departed.sort_by_key(|old| Reverse((old.input.modified, old.key)));
        for old in departed.into_iter().take(HOT_FILES) {
            let path = old.input.path.clone();
            files.extend(self.depart(old, paths.format).map_err(Error::at(path))?);
        }
        let hot =
            files.iter().filter(|file| file.is_hot && !file.input.piped).map(|file| file.input.path.clone());
        let roots: Vec<PathBuf> = paths.paths.iter().map(|path| path.resolve()).collect();
        let folder =
            |path: PathBuf| if path.is_dir() { Some(path) } else { path.parent().map(Path::to_owned) };
        let folders = hot.filter_map(|path| path.parent().map(Path::to_owned));
        let folders: BTreeSet<PathBuf> = folders.chain(roots.into_iter().filter_map(folder)).collect();
        self.folders = folders.into_iter().map(|folder| (folder.clone(), folder_stamp(&folder))).collect();

        let is_same = |(a, b): (&Watched, &Watched)| {
            (a.input.stamp, a.input.role, a.input.path.as_os_str())
                == (b.input.stamp, b.input.role, b.input.path.as_os_str())
        };
        let changed = files.len() != self.files.len() || !files.iter().zip(&self.files).all(is_same);
        self.files = files;
        Ok(changed)
    }

    fn inspect(
        &mut self,
        sighting: &Sighting,
        old: Option<&Watched>,
        is_hot: bool,
        format: Option<Format>,
    ) -> io::Result<Watched> {
        let Sighting { path, named, piped, role, status } = sighting;
        let old = old.map(|old| &old.input);
        let mut input = match old.filter(|old| old.stamp == stamp_of(status) && old.path == *path) {
            Some(unchanged) => unchanged.clone(),
            None => {
                let file = if *piped { Spool::of(path)?.file.try_clone()? } else { File::open(path)? };
                if key_of(&file.metadata()?) != key_of(status) {
                    self.next_walk = None;
                    return Err(io::ErrorKind::NotFound.into());
                }
                let input = self.descend(Input::follow(Arc::new(file), path, *named, *piped, format)?, old);
                let was_wanted =
                    old.is_some_and(|old| old.lineage == input.lineage && old.role != Role::History);
                Input { role: if was_wanted { Role::Wanted } else { *role }, ..input }
            }
        };
        if input.role == Role::Departed {
            input.role = Role::Wanted;
        }
        // Parquet's readers seek, so they cannot share one open file.
        input.held = input.held.filter(|_| *piped || (is_hot && input.format != Format::Parquet));
        Ok(Watched { input, key: key_of(status), is_hot, departed: None })
    }

    fn depart(&mut self, old: Watched, format: Option<Format>) -> io::Result<Option<Watched>> {
        let Some(file) = &old.input.held else { return Ok(None) };
        let input = match stamp_of(&file.metadata()?) == old.input.stamp {
            true => old.input.clone(),
            false => {
                let Input { path, named, piped, .. } = &old.input;
                self.descend(Input::follow(Arc::clone(file), path, *named, *piped, format)?, Some(&old.input))
            }
        };
        let departed = old.departed.or(Some(Instant::now()));
        Ok(Some(Watched { input: Input { role: Role::Departed, ..input }, departed, ..old }))
    }

    /// `old` is what had the same inode before.
    fn descend(&mut self, input: Input, old: Option<&Input>) -> Input {
        self.lineages += 1;
        let kept = old.filter(|old| input.extends(old)).and_then(|old| old.lineage);
        Input { lineage: kept.or(Some(self.lineages)), ..input }
    }

    fn puts_off(&mut self, Watched { input, key, .. }: &Watched, before: &HashMap<Key, Instant>) -> bool {
        if input.is_seekable() || input.size <= LARGE_ARCHIVE || age(input.modified) >= ARCHIVE_PAUSE {
            return false;
        }
        let since = before.get(key).copied().unwrap_or_else(Instant::now);
        let waits = since.elapsed() < PATIENCE;
        if waits {
            self.put_off.insert(*key, since);
            self.next_walk = self.next_walk.min(Some(Instant::now() + ARCHIVE_PAUSE));
        }
        waits
    }
}

/// Whether a pipe's last bytes had arrived when `input` was made.
fn is_whole(input: &Input) -> bool {
    input.held.as_ref().and_then(|file| file.metadata().ok()).is_some_and(|status| status.len() == input.size)
}
