//! Turns paths, folders and globs into files.

use std::collections::BTreeMap;
use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;
use weir_engine::config::ConfigPath;
use weir_engine::{Error, Problem, Result};

use super::Format;
use super::format::Packing;
use super::input::{Input, STANDARD_INPUT};
use crate::s3::Place;

/// Below this many files a thread, starting one costs more than it saves.
const FILES_PER_THREAD: usize = 200;
pub const GLOB_OPTIONS: glob::MatchOptions = glob::MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

#[derive(Debug, Clone)]
pub struct Paths {
    /// Those on this machine, and those in buckets.
    pub paths: Vec<ConfigPath>,
    pub(crate) places: Vec<Place>,
    pub format: Option<Format>,
    /// Whether saved streams mean anything to the reader.
    pub saved_streams: bool,
}

/// What may be absent without that being an error.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tolerate {
    Nothing,
    EmptyFolders,
    /// Paths that match nothing yet, and those that cannot be read for now.
    Absence,
    /// Those, and standard input is left alone.
    Anything,
}

/// Counts by reason.
pub type Skipped = BTreeMap<String, u64>;

#[derive(Debug, Default)]
pub struct Listing {
    /// In the order of their paths.
    pub inputs: Vec<Input>,
    pub skipped: Skipped,
}

#[derive(Default)]
pub struct Found {
    /// Each path, and whether the user named it.
    pub files: Vec<(PathBuf, bool)>,
    pub skipped: Skipped,
    pub unreadable: Vec<String>,
}

impl Found {
    fn skip(&mut self, reason: &str) {
        *self.skipped.entry(reason.to_owned()).or_default() += 1;
    }

    fn cannot_read(&mut self, error: Error, tolerate: Tolerate) -> Result<()> {
        if tolerate != Tolerate::Absence {
            return Err(error);
        }
        self.unreadable.push(error.to_string());
        Ok(())
    }
}

impl Listing {
    fn add(mut self, inputs: Vec<Input>, tolerate: Tolerate) -> Result<Self> {
        for input in inputs.into_iter().filter(|input| input.size > 0) {
            match Packing::skips(&input, tolerate)? {
                Some(reason) => *self.skipped.entry(reason).or_default() += 1,
                None => self.inputs.push(input),
            }
        }
        Ok(self)
    }
}

impl Paths {
    pub fn list(&self, tolerate: Tolerate) -> Result<Listing> {
        let mut listing = self.list_files(tolerate)?;
        let objects = self.inspect_objects(tolerate, &mut listing.skipped)?;
        listing.add(objects, tolerate)
    }

    /// Leaves out the buckets.
    pub fn list_files(&self, tolerate: Tolerate) -> Result<Listing> {
        let Found { files, skipped, .. } = self.find(tolerate)?;
        Listing { inputs: Vec::with_capacity(files.len()), skipped }.add(self.inspect_all(&files)?, tolerate)
    }

    pub fn find(&self, tolerate: Tolerate) -> Result<Found> {
        let mut found = Found::default();
        for path in &self.paths {
            let before = found.files.len();
            let matches = matches(path, tolerate, &mut found)?;
            for path in &matches {
                match path.is_dir() && path != Path::new(STANDARD_INPUT) {
                    true => self.walk(path, tolerate, &mut found)?,
                    false => found.files.push((path.clone(), true)),
                }
            }
            let shown = || path.resolve().display().to_string();
            let problem = match tolerate {
                Tolerate::Nothing | Tolerate::EmptyFolders if matches.is_empty() => {
                    Problem::new(format!("`{}` matches no file", shown()))
                }
                Tolerate::Nothing if found.files.len() == before => {
                    of_no_known_format(&shown(), &found.skipped)
                }
                _ => continue,
            };
            return Err(problem.under("path").into());
        }
        found.files.sort_unstable_by(|a, b| a.0.as_os_str().cmp(b.0.as_os_str()).then(b.1.cmp(&a.1)));
        found.files.dedup_by(|a, b| a.0.as_os_str() == b.0.as_os_str());
        Ok(found)
    }

    fn walk(&self, folder: &Path, tolerate: Tolerate, found: &mut Found) -> Result<()> {
        let mut entries = WalkDir::new(folder).min_depth(1).follow_links(true).into_iter();
        while let Some(entry) = entries.next() {
            let entry = match entry {
                Ok(entry) => entry,
                Err(error)
                    if error.loop_ancestor().is_some() || error.path().is_some_and(Path::is_symlink) =>
                {
                    found.skip("broken link");
                    continue;
                }
                Err(error) if error.io_error().is_some_and(|error| error.kind() == NotFound) => continue,
                Err(error) => {
                    let path = error.path().unwrap_or(folder).to_owned();
                    let cause = error.into_io_error().unwrap_or_else(|| std::io::ErrorKind::Other.into());
                    found.cannot_read(Error::at(path)(cause), tolerate)?;
                    continue;
                }
            };
            if entry.file_name().as_encoded_bytes().starts_with(b".") {
                found.skip("hidden file or folder");
                if entry.file_type().is_dir() {
                    entries.skip_current_dir();
                }
            } else if entry.file_type().is_file() && self.takes(entry.path()) {
                found.files.push((entry.into_path(), false));
            } else if !entry.file_type().is_dir() {
                found.skip(&reason_to_skip(entry.path()));
            }
        }
        Ok(())
    }

    pub fn takes(&self, path: &Path) -> bool {
        Format::of_name(path).is_some_and(|named| match self.format {
            Some(wanted) => wanted.canonical() == named,
            None => self.saved_streams || !named.is_saved_stream(),
        })
    }

    fn inspect_all(&self, files: &[(PathBuf, bool)]) -> Result<Vec<Input>> {
        let inspect = |files: &[(PathBuf, bool)]| -> Result<Vec<Input>> {
            let inputs =
                files.iter().map(|(path, named)| (Input::inspect(path, *named, self.format), *named));
            let inputs = inputs.filter(|(input, named)| *named || !input.as_ref().is_err_and(went_away));
            inputs.map(|(input, _)| input).collect()
        };
        if files.len() <= FILES_PER_THREAD {
            return inspect(files);
        }
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let shares = files.chunks(files.len().div_ceil(cores).max(FILES_PER_THREAD));
        std::thread::scope(|scope| {
            let threads: Vec<_> = shares.map(|share| scope.spawn(move || inspect(share))).collect();
            let mut inputs = Vec::with_capacity(files.len());
            for thread in threads {
                inputs.extend(thread.join().map_err(|_| Error::Internal("listing files failed".into()))??);
            }
            Ok(inputs)
        })
    }
}

pub fn of_no_known_format(folder: &str, skipped: &Skipped) -> Problem {
    let skipped: String = skipped.iter().map(|(reason, count)| format!("; {count} {reason}")).collect();
    Problem::new(format!("`{folder}` holds no file of a known format{skipped}"))
        .help("a glob such as `folder/*.txt` takes files whatever their names")
}

/// For a file in a folder, whose name is not that of a wanted format.
pub fn reason_to_skip(path: &Path) -> String {
    Packing::of_name(path).map_or_else(|| "file of another format".into(), Packing::reason)
}

/// A file that is rotated away after its folder was read is found by the next listing.
pub fn went_away(error: &Error) -> bool {
    matches!(error, Error::Io { source, .. } if source.kind() == NotFound)
}

pub fn pattern_of(path: &ConfigPath) -> String {
    let base = glob::Pattern::escape(&path.base.to_string_lossy());
    ConfigPath { base: base.into(), text: path.text.clone() }.resolve().to_string_lossy().into_owned()
}

/// A name that exists means itself, whatever it would mean as a glob.
fn matches(path: &ConfigPath, tolerate: Tolerate, found: &mut Found) -> Result<Vec<PathBuf>> {
    if path.text == STANDARD_INPUT {
        // Asking what is still there must not wait on a terminal.
        return Ok(if tolerate == Tolerate::Anything { vec![] } else { vec![STANDARD_INPUT.into()] });
    }
    let resolved = path.resolve();
    match resolved.try_exists() {
        Ok(true) => return Ok(vec![resolved]),
        Ok(false) => {}
        Err(error) => return found.cannot_read(Error::at(&resolved)(error), tolerate).map(|()| Vec::new()),
    }
    let paths = glob::glob_with(&pattern_of(path), GLOB_OPTIONS).map_err(|error| {
        Problem::new(format!("`{}` is neither a file nor a glob: {}", path.text, error.msg)).under("path")
    })?;
    let mut matched = Vec::new();
    for path in paths {
        match path {
            Ok(path) => matched.push(path),
            Err(error) => found.cannot_read(Error::at(error.path().to_owned())(error.into()), tolerate)?,
        }
    }
    Ok(matched)
}
