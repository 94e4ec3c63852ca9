//! Finds the files that rotation has taken out of a source's paths: `a.log.1` beside `a.log`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use weir_engine::{Error, Result};

use super::Format;
use super::format::Packing;
use super::input::{Input, Role, STANDARD_INPUT};
use super::listing::{GLOB_OPTIONS, Paths, pattern_of, went_away};

fn uncompressed(path: &Path) -> Option<PathBuf> {
    matches!(path.extension()?.to_str()?, "gz" | "gzip" | "zst" | "zstd").then(|| path.with_extension(""))
}

/// The names that a file may have had before it was numbered, dated or compressed.
pub fn former_names(path: &Path) -> impl Iterator<Item = PathBuf> {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let plain = uncompressed(path).and_then(|plain| name.get(..plain.file_name()?.len()));
    let parts = |c: char| matches!(c, '.' | '-' | '_');
    let stem = plain.unwrap_or(name).trim_end_matches(|c: char| c.is_ascii_digit() || parts(c));
    let ends = name.match_indices(parts).map(|(at, _)| at).filter(move |at| *at >= stem.len());
    ends.map(move |at| path.with_file_name(&name[..at])).filter(|former| Format::of_name(former).is_some())
}

/// What was last written before following began is history that nobody asked for.
pub fn role(modified: SystemTime, since: Option<SystemTime>) -> Role {
    if since.is_some_and(|since| modified >= since) { Role::Wanted } else { Role::History }
}

impl Paths {
    /// The rotated files beside `matched`, the paths' own files, and beside where those would be.
    pub fn rotated<'a>(&self, matched: impl Iterator<Item = &'a Path>) -> Result<Vec<PathBuf>> {
        let paths = self.paths.iter().filter(|path| path.text != STANDARD_INPUT && !path.resolve().is_dir());
        let names: Vec<PathBuf> = paths.clone().map(|path| path.resolve()).collect();
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let patterns: Vec<_> = paths.filter_map(|path| glob::Pattern::new(&pattern_of(path)).ok()).collect();
        let is_wanted = |former: PathBuf| {
            let dotted = Path::new(".").join(&former);
            let fits = |path| patterns.iter().any(|pattern| pattern.matches_path_with(path, GLOB_OPTIONS));
            names.contains(&former) || fits(&former) || fits(&dotted)
        };
        let matched: foldhash::HashSet<&Path> = matched.collect();
        let places = matched.iter().copied().chain(names.iter().map(PathBuf::as_path));
        let mut rotated = Vec::new();
        for folder in places.filter_map(Path::parent).collect::<BTreeSet<_>>() {
            // A folder may let its files be read and yet not be listed.
            let Ok(entries) = Path::new(".").join(folder).read_dir() else { continue };
            for entry in entries {
                let path = folder.join(entry.map_err(Error::at(folder))?.file_name());
                if !matched.contains(&*path) && former_names(&path).any(is_wanted) && path.is_file() {
                    rotated.push(path);
                }
            }
        }
        // An archive gets its original's time only when it is finished, and the original then goes.
        let all: BTreeSet<PathBuf> = rotated.iter().cloned().collect();
        rotated.retain(|path| uncompressed(path).is_none_or(|plain| !all.contains(&plain)));
        rotated.sort();
        Ok(rotated)
    }

    pub fn add_rotated(&self, inputs: &mut Vec<Input>, since: Option<SystemTime>) -> Result<()> {
        for path in self.rotated(inputs.iter().map(|input| &*input.path))? {
            match Input::inspect(&path, false, self.format) {
                Ok(mut input) => {
                    input.role = role(input.modified, since);
                    let is_plain = Packing::of_content(&path, &input.head).is_none();
                    inputs.extend(Some(input).filter(|input| input.size > 0 && is_plain));
                }
                Err(error) if went_away(&error) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
