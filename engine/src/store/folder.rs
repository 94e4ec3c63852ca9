//! Folders, locks and the commit itself.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use super::{Manifest, Snapshot};
use crate::{Error, Result};

/// A data folder. Nothing is created until a pipeline runs.
#[derive(Debug, Clone)]
pub struct Store {
    root: PathBuf,
}

/// One pipeline's part of the data folder.
#[derive(Debug, Clone)]
pub(crate) struct Folder {
    path: PathBuf,
}

/// The right to commit to a pipeline's folder, held by one process at a time.
pub(crate) struct Owner {
    pub folder: Folder,
    store: Store,
    _lock: File,
}

impl Store {
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The newest commit of every pipeline.
    pub fn snapshot(&self) -> Result<Snapshot> {
        Snapshot::take(self.folders()?)
    }

    /// The same, less one pipeline, which must not read its own stored tables.
    pub fn snapshot_beside(&self, pipeline: &str) -> Result<Snapshot> {
        Snapshot::take(
            self.folders()?.into_iter().filter(|folder| !folder.path.ends_with(pipeline)).collect(),
        )
    }

    fn folders(&self) -> Result<Vec<Folder>> {
        let paths = list(&self.root.join("pipelines"))?.into_iter().filter(|path| path.is_dir());
        paths.map(|path| Ok(Folder { path: path.canonicalize().map_err(Error::at(&path))? })).collect()
    }

    pub(crate) fn own(&self, pipeline: &str) -> Result<Owner> {
        let path = self.root.join("pipelines").join(pipeline);
        for part in ["manifests", "files", "published"] {
            let part = path.join(part);
            DirBuilder::new().recursive(true).mode(0o700).create(&part).map_err(Error::at(&part))?;
        }
        let folder = Folder { path: path.canonicalize().map_err(Error::at(&path))? };
        let lock = open_lock(&path.join("run.lock"))?;
        match lock.try_lock() {
            Ok(()) => Ok(Owner { folder, store: self.clone(), _lock: lock }),
            Err(TryLockError::WouldBlock) => {
                Err(Error::Refused(format!("the pipeline `{pipeline}` is already running")))
            }
            Err(TryLockError::Error(error)) => Err(Error::at(&path)(error)),
        }
    }
}

impl Folder {
    pub fn files(&self) -> PathBuf {
        self.path.join("files")
    }

    pub fn latest(&self) -> Result<Option<Manifest>> {
        let mut manifests = list(&self.path.join("manifests"))?;
        manifests.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
        let read = |path: &PathBuf| Manifest::from_bytes(&fs::read(path).map_err(Error::at(path))?, path);
        manifests.last().map(read).transpose()
    }

    /// While the returned lock is held, no file of this pipeline is removed.
    pub fn pin(&self) -> Result<File> {
        let path = self.path.join("readers.lock");
        let lock = open_lock(&path)?;
        lock.lock_shared().map_err(Error::at(&path))?;
        Ok(lock)
    }

    fn manifest_path(&self, epoch: u64) -> PathBuf {
        self.path.join(format!("manifests/{epoch:020}.json"))
    }
}

impl Owner {
    /// Makes `manifest` the pipeline's state. Its files must be synced already.
    pub fn commit(&self, manifest: &Manifest) -> Result<()> {
        // Held across the check and the commit, so two pipelines cannot both claim one name.
        let names = self.store.root.join("pipelines/names.lock");
        let _names =
            open_lock(&names).and_then(|lock| lock.lock().map(|()| lock).map_err(Error::at(&names)))?;
        self.check_names(&manifest.pipeline, manifest.visible().into_iter().map(|(name, ..)| name))?;
        sync_folder(&self.folder.files())?;
        if manifest.epoch == 1 {
            self.folder.path.ancestors().take(4).try_for_each(sync_folder)?;
        }
        fail_point("before-commit")?;
        write_durably(&self.folder.manifest_path(manifest.epoch), &manifest.to_bytes()?, false)?;
        fail_point("after-commit")
    }

    /// A table has one owning pipeline.
    pub fn check_names(&self, pipeline: &str, names: impl Iterator<Item = String>) -> Result<()> {
        let names: HashSet<String> = names.collect();
        for other in self.store.snapshot_beside(pipeline)?.manifests() {
            if let Some((name, ..)) = other.visible().into_iter().find(|(name, ..)| names.contains(name)) {
                return Err(Error::Refused(format!(
                    "the table `{name}` belongs to the pipeline `{}`; rename the sink, or use another --data folder",
                    other.pipeline
                )));
            }
        }
        Ok(())
    }

    /// Removes what `manifest` does not list, unless a query may still be reading it.
    pub fn clean(&self, manifest: &Manifest) -> Result<()> {
        let readers = open_lock(&self.folder.path.join("readers.lock"))?;
        if readers.try_lock().is_err() {
            return Ok(());
        }
        let mut listed: HashSet<PathBuf> =
            manifest.files().map(|file| self.folder.files().join(&file.name)).collect();
        listed.insert(self.folder.manifest_path(manifest.epoch));
        for path in [list(&self.folder.files())?, list(&self.folder.path.join("manifests"))?].concat() {
            if !listed.contains(&path) {
                fs::remove_file(&path).map_err(Error::at(&path))?;
            }
        }
        Ok(())
    }

    /// An empty private folder. What a killed run left there is removed.
    pub fn scratch(&self) -> Result<tempfile::TempDir> {
        for path in list(&self.folder.path)? {
            if path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"scratch")) {
                fs::remove_dir_all(&path).map_err(Error::at(&path))?;
            }
        }
        tempfile::TempDir::with_prefix_in("scratch", &self.folder.path).map_err(Error::at(&self.folder.path))
    }

    /// The last epoch published to the sink, if that was to the same destination.
    pub fn published(&self, sink: &str, destination: &str) -> Result<Option<u64>> {
        let path = self.folder.path.join("published").join(sink);
        let text = or_empty(fs::read_to_string(&path)).map_err(Error::at(&path))?;
        Ok(text.strip_prefix(destination).and_then(|epoch| epoch.trim().parse().ok()))
    }

    pub fn record_published(&self, sink: &str, destination: &str, epoch: u64) -> Result<()> {
        fail_point("after-publish")?;
        let text = format!("{destination} {epoch}\n");
        write_durably(&self.folder.path.join("published").join(sink), text.as_bytes(), true)
    }
}

/// Lets a test stop the process here, through the `FAILPOINTS` variable.
fn fail_point(name: &str) -> Result<()> {
    static READ_VARIABLE: std::sync::Once = std::sync::Once::new();
    // Dropping the scenario would switch its points off again.
    READ_VARIABLE.call_once(|| std::mem::forget(fail::FailScenario::setup()));
    fail::eval(name, |_| Err(Error::Internal(format!("injected failure at {name}")))).unwrap_or(Ok(()))
}

fn write_durably(path: &Path, bytes: &[u8], overwrite: bool) -> Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    let write = || -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        if overwrite { file.persist(path) } else { file.persist_noclobber(path) }?;
        Ok(())
    };
    write().map_err(Error::at(path))?;
    sync_folder(folder)
}

fn sync_folder(path: &Path) -> Result<()> {
    File::open(path).and_then(|folder| folder.sync_all()).map_err(Error::at(path))
}

/// Opens read-only where it can, so a data folder on a read-only disk can be queried.
fn open_lock(path: &Path) -> Result<File> {
    File::open(path)
        .or_else(|_| File::options().create(true).append(true).open(path))
        .map_err(Error::at(path))
}

fn or_empty<T: Default>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        other => other,
    }
}

fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = or_empty(paths).map_err(Error::at(folder))?;
    paths.sort();
    Ok(paths)
}
