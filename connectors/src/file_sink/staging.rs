//! A delivery's files: written in a hidden folder, synced, and only then renamed into place.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use tempfile::TempDir;
use walkdir::{DirEntry, WalkDir};
use weir_engine::output::Writer;
use weir_engine::{Error, Result};

use super::compression::Output;
use super::{Encoding, extensions, parent};

pub(super) struct Staging {
    root: PathBuf,
    owner: String,
    encoding: Encoding,
    schema: SchemaRef,
    open: Option<Writer<Output>>,
    /// Where each staged file is bound, under `root`. Its index is its number.
    pub(super) folders: Vec<PathBuf>,
    hidden: TempDir,
}

impl Staging {
    pub(super) fn new(root: PathBuf, owner: String, encoding: Encoding, schema: SchemaRef) -> Result<Self> {
        create_folder(&root)?;
        let prefix = format!(".{owner}~staging~");
        for entry in fs::read_dir(&root).map_err(Error::at(&root))? {
            let entry = entry.map_err(Error::at(&root))?;
            let left_by_a_crash = entry.file_name().to_string_lossy().starts_with(&prefix);
            if left_by_a_crash {
                fs::remove_dir_all(entry.path()).map_err(Error::at(entry.path()))?;
            }
        }
        let hidden = TempDir::with_prefix_in(prefix, &root).map_err(Error::at(&root))?;
        Ok(Self { root, owner, encoding, schema, open: None, folders: Vec::new(), hidden })
    }

    pub(super) fn write(&mut self, folder: &Path, rows: &RecordBatch) -> Result<()> {
        self.part(folder)?.write(rows).map_err(|error| self.named(error))
    }

    /// The writer for `folder`: the open one, or else a new one.
    pub(super) fn part(&mut self, folder: &Path) -> Result<&mut Writer<Output>> {
        if self.folders.last().is_some_and(|last| last != folder) {
            self.close_part()?;
        }
        let writer = match self.open.take() {
            Some(writer) => writer,
            None => {
                let output = File::create_new(self.staged(self.folders.len()))
                    .and_then(|file| Output::new(file, self.encoding.compression))
                    .map_err(Error::at(&self.root))?;
                self.folders.push(folder.to_owned());
                let writer = Writer::new(self.encoding.format, Arc::clone(&self.schema), output);
                writer.map_err(|error| self.named(error))?
            }
        };
        Ok(self.open.insert(writer))
    }

    pub(super) fn close_part(&mut self) -> Result<()> {
        let Some(writer) = self.open.take() else { return Ok(()) };
        writer.into_inner().map_err(|error| self.named(error))?.close().map_err(Error::at(&self.root))
    }

    /// Publishes the only staged file as `file`.
    pub(super) fn replace_file(self, file: &Path) -> Result<()> {
        if let Ok(earlier) = fs::metadata(file) {
            // A file that its owner made private stays private.
            fs::set_permissions(self.staged(0), earlier.permissions()).map_err(Error::at(file))?;
        }
        rename(&self.staged(0), file)?;
        sync(&self.root)
    }

    /// Publishes the staged files as parts. The same delivery always gives the same names.
    pub(super) fn add_parts(self, epoch: u64, replaces: bool) -> Result<()> {
        let mut earlier = if replaces { self.published_parts()? } else { BTreeMap::new() };
        // One earlier part of each folder is overwritten, so that a reader never finds both tables there.
        let overwritten: Vec<_> = self.folders.iter().map(|folder| earlier.get_mut(folder)?.pop()).collect();
        for part in earlier.values().flatten() {
            fs::remove_file(part).map_err(Error::at(part))?;
        }
        for (number, (folder, overwritten)) in self.folders.iter().zip(overwritten).enumerate() {
            let folder = self.root.join(folder);
            fs::create_dir_all(&folder).map_err(Error::at(&folder))?;
            let name = self.part_name(epoch, number);
            let mut part = self.staged(number);
            if let Some(overwritten) = overwritten {
                rename(&part, &overwritten)?;
                part = overwritten;
            }
            rename(&part, &folder.join(name))?;
        }
        let changed: BTreeSet<&Path> =
            self.folders.iter().chain(earlier.keys()).flat_map(|folder| folder.ancestors()).collect();
        for folder in changed.into_iter().rev() {
            let path = self.root.join(folder);
            // Only an empty folder can be removed this way.
            if folder.as_os_str().is_empty() || fs::remove_dir(&path).is_err() {
                sync(&path)?;
            }
        }
        Ok(())
    }

    pub(super) fn part_prefix(&self) -> String {
        format!("part-{}-", self.owner)
    }

    pub(super) fn part_name(&self, epoch: u64, number: usize) -> String {
        format!("{}{epoch:010}-{number}.{}", self.part_prefix(), self.encoding.extension())
    }

    /// This owner's parts in any format, by their folder under `root`.
    fn published_parts(&self) -> Result<BTreeMap<PathBuf, Vec<PathBuf>>> {
        let prefix = self.part_prefix();
        let is_ours = |entry: &DirEntry| {
            let name = entry.file_name().to_string_lossy();
            if entry.file_type().is_dir() { name.contains('=') } else { is_part(&name, &prefix) }
        };
        let mut parts = BTreeMap::<_, Vec<_>>::new();
        for entry in WalkDir::new(&self.root).min_depth(1).into_iter().filter_entry(is_ours) {
            let entry = entry.map_err(|error| Error::at(&self.root)(error.into()))?;
            if let Ok(relative) = entry.path().strip_prefix(&self.root)
                && entry.file_type().is_file()
            {
                parts.entry(parent(relative).to_owned()).or_default().push(entry.into_path());
            }
        }
        Ok(parts)
    }

    /// No format's extension, so that a reader's `**/*.parquet` does not match.
    pub(super) fn staged(&self, number: usize) -> PathBuf {
        self.hidden.path().join(format!(".{number}.tmp"))
    }

    fn named(&self, error: Error) -> Error {
        match error {
            Error::Io { source, .. } => Error::at(&self.root)(source),
            other => other,
        }
    }
}

/// Whether `name` is exactly `PREFIX` `EPOCH-NUMBER.EXTENSION`. Another owner's name may share the prefix.
pub(super) fn is_part(name: &str, prefix: &str) -> bool {
    let Some((numbers, extension)) = name.strip_prefix(prefix).and_then(|rest| rest.split_once('.')) else {
        return false;
    };
    let (format, compression) = extensions(name);
    format.is_some_and(|format| Encoding { format, compression }.extension() == extension)
        && numbers.split('-').map(|number| number.parse::<u64>().is_ok()).eq([true, true])
}

/// Creates a folder and its missing parents so that they outlast a power cut.
fn create_folder(folder: &Path) -> Result<()> {
    let missing: Vec<&Path> = folder.ancestors().take_while(|path| !path.exists()).collect();
    fs::create_dir_all(folder).map_err(Error::at(folder))?;
    missing.into_iter().try_for_each(|created| sync(parent(created)))
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).map_err(Error::at(to))
}

fn sync(folder: &Path) -> Result<()> {
    File::open(folder).and_then(|folder| folder.sync_all()).map_err(Error::at(folder))
}
