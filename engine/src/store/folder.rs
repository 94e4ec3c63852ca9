//! A pipeline's folder, its locks and the commit itself.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use super::bucket::{Lease, Mirror, Remote};
use super::{Manifest, Store};
use crate::{Error, Result};

/// One pipeline's part of the data folder.
#[derive(Debug, Clone)]
pub(crate) struct Folder {
    pub(super) path: PathBuf,
    /// Where a reader finds what is not at `path`. An owner has all of it there.
    pub(super) remote: Option<Remote>,
}

/// The right to commit to a pipeline's folder, held by one process at a time.
pub(crate) struct Owner {
    pub folder: Folder,
    pub store: Store,
    pub(super) _lock: File,
}

impl Folder {
    pub(super) fn on_disk(path: &Path) -> Result<Self> {
        Ok(Self { path: path.canonicalize().map_err(Error::at(path))?, remote: None })
    }

    pub fn files(&self) -> PathBuf {
        self.path.join("files")
    }

    pub fn status(&self) -> PathBuf {
        self.path.join("status.json")
    }

    pub fn source(&self, name: &str) -> PathBuf {
        self.path.join("sources").join(name)
    }

    /// From a bucket, a temporary folder with the files that the source's position builds on.
    pub fn copy_of_source(&self, name: &str, manifest: &Manifest) -> Result<Option<tempfile::TempDir>> {
        let Some(remote) = &self.remote else { return Ok(None) };
        let (copy, source) =
            (tempfile::tempdir().map_err(Error::at("a temporary folder"))?, remote.join("sources"));
        let files = manifest
            .position_files(name)
            .map(|file| (source.join(name).join(file).name, copy.path().join(file)));
        let files: Vec<_> = files.collect();
        files.iter().filter_map(|(_, path)| path.parent()).try_for_each(create_private)?;
        remote.bucket.download(files).map(|()| Some(copy))
    }

    pub(super) fn is_running(&self) -> bool {
        File::open(self.path.join("run.lock")).is_ok_and(|lock| lock.try_lock_shared().is_err())
    }

    pub fn latest(&self) -> Result<Option<Manifest>> {
        Ok(self.pin_latest()?.map(|(manifest, _)| manifest))
    }

    /// The newest manifest. None of its files is removed while the returned lock is held.
    pub fn pin_latest(&self) -> Result<Option<(Manifest, File)>> {
        self.pin_newest()?.map(|(path, pin)| Ok((read_manifest(&pin, &path)?, pin))).transpose()
    }

    pub(super) fn pin_newest(&self) -> Result<Option<(PathBuf, File)>> {
        loop {
            let Some(path) = self.manifests()?.pop() else { return Ok(None) };
            // It may be superseded and removed at any moment until it is locked.
            if let Some(pin) = pin(&path)? {
                return Ok(Some((path, pin)));
            }
        }
    }

    pub fn pin(&self, epoch: u64) -> Result<Option<File>> {
        pin(&self.manifest_path(epoch))
    }

    fn manifests(&self) -> Result<Vec<PathBuf>> {
        let mut paths = list(&self.path.join("manifests"))?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
        Ok(paths)
    }

    fn manifest_path(&self, epoch: u64) -> PathBuf {
        self.path.join(manifest_name(epoch))
    }
}

pub(super) fn manifest_name(epoch: u64) -> String {
    format!("manifests/{epoch:020}.json")
}

impl Owner {
    /// Makes `manifest` the pipeline's state. Its files must be synced already.
    pub fn commit(&self, manifest: &Manifest, claims_names: bool) -> Result<()> {
        let mirror = self.store.mirror.as_deref();
        mirror.iter().try_for_each(|mirror| mirror.upload(manifest))?;
        // Held across the check and the commit, so two pipelines cannot both claim one name.
        let names = claims_names.then(|| self.lock_names()).transpose()?;
        if names.is_some() {
            self.check_names(&manifest.pipeline, manifest.visible().into_iter().map(|(name, ..)| name))?;
        }
        sync_folder(&self.folder.files())?;
        if manifest.epoch == 1 {
            self.folder.path.ancestors().take(4).try_for_each(sync_folder)?;
        }
        fail_point("before-commit");
        let bytes = bytes::Bytes::from(manifest.to_bytes()?);
        mirror.iter().try_for_each(|mirror| mirror.commit(manifest, bytes.clone()))?;
        write_durably(&self.folder.manifest_path(manifest.epoch), &bytes, false)?;
        drop(names);
        fail_point("after-commit");
        Ok(())
    }

    fn lock_names(&self) -> Result<(Option<Lease>, File)> {
        let folder = self.store.local.join("pipelines");
        let lock = open_lock(&folder.join("names.lock"))?;
        lock.lock().map_err(Error::at(&folder))?;
        let Some(remote) = self.store.remote("pipelines/names.lease".into()) else { return Ok((None, lock)) };
        loop {
            if let Some((lease, _)) = Lease::take(remote.clone(), &self.store.name_machine()?, &folder)? {
                return Ok((Some(lease), lock));
            }
        }
    }

    /// Fails once a run on another machine has taken the pipeline over.
    pub fn check_held(&self) -> Result<()> {
        self.store.mirror.iter().try_for_each(|mirror| mirror.lease.check())
    }

    /// Names a missing or damaged file before a run builds on it.
    pub fn check_files(&self, manifest: &Manifest) -> Result<()> {
        self.store.mirror.iter().try_for_each(|mirror| mirror.check_files(manifest))?;
        super::file::check_files(&self.folder, manifest)
    }

    /// For messages: the pipeline's folder, as a path or a URL.
    pub fn place(&self, pipeline: &str) -> PathBuf {
        self.store.folder(pipeline).remote.map_or_else(|| self.folder.path.clone(), |remote| remote.url())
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

    /// Removes the manifests that no reader holds, then the files that no remaining one lists, and
    /// returns their names. With `only`, no other data file is removed.
    pub fn clean(&self, newest: &Manifest, only: Option<&HashSet<String>>) -> Result<HashSet<String>> {
        let mut listed: HashSet<String> = newest.files().map(|file| file.name.clone()).collect();
        for path in list(&self.folder.path.join("manifests"))? {
            let file = File::open(&path).map_err(Error::at(&path))?;
            if path != self.folder.manifest_path(newest.epoch) && file.try_lock().is_ok() {
                fs::remove_file(&path).map_err(Error::at(&path))?;
            } else if path != self.folder.manifest_path(newest.epoch) {
                listed.extend(read_manifest(&file, &path)?.files().map(|file| file.name.clone()));
            }
        }
        fail_point("during-clean-up");
        let mut removed = HashSet::new();
        for path in list(&self.folder.files())? {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            // An index is named after its data file.
            let name = name.find(".parquet").map_or(&*name, |end| &name[..end + ".parquet".len()]);
            if !listed.contains(name) && only.is_none_or(|only| only.contains(name)) {
                or_empty(fs::remove_file(&path)).map_err(Error::at(&path))?;
                removed.insert(name.to_owned());
            }
        }
        Ok(removed)
    }

    pub fn source_folder(&self, source: &str) -> Result<PathBuf> {
        let path = self.folder.source(source);
        if !path.exists() {
            create_private(&path)?;
            path.ancestors().skip(1).take(5).try_for_each(sync_folder)?;
        }
        Ok(path)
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

    /// How far the sink has got. Each destination that it has had is remembered apart.
    pub fn progress(&self, sink: &str, destination: &str) -> Result<Progress> {
        let path = self.progress_path(sink, destination);
        match or_empty(fs::read(&path).map(Some)).map_err(Error::at(&path))? {
            Some(bytes) => serde_json::from_slice(&bytes)
                .map_err(|error| Error::Refused(format!("{} is damaged: {error}", path.display()))),
            None => Ok(Progress::default()),
        }
    }

    pub fn record_progress(&self, sink: &str, destination: &str, progress: Progress) -> Result<()> {
        let bytes = serde_json::to_vec(&progress).map_err(|error| Error::Internal(error.to_string()))?;
        write_durably(&self.progress_path(sink, destination), &bytes, true)?;
        fail_point(if progress.begun.is_some() { "before-publish" } else { "after-recording" });
        Ok(())
    }

    pub fn progress_path(&self, sink: &str, destination: &str) -> PathBuf {
        self.folder.path.join(format!("published/{sink}-{destination}.json"))
    }
}

/// A sink's deliveries, each named by its last epoch.
#[derive(Debug, Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Progress {
    pub published: Option<u64>,
    /// One that may or may not have arrived.
    pub begun: Option<u64>,
}

/// Lets a test end the process here, as a crash would, through the `FAILPOINTS` variable.
pub(crate) fn fail_point(name: &str) {
    static READ_VARIABLE: std::sync::Once = std::sync::Once::new();
    // Dropping the scenario would switch its points off again.
    READ_VARIABLE.call_once(|| std::mem::forget(fail::FailScenario::setup()));
    fail::eval(name, |_| {
        eprintln!("injected failure at {name}");
        std::process::exit(1)
    });
}

/// `None` if the manifest has been removed.
fn pin(path: &Path) -> Result<Option<File>> {
    let open = || {
        let file = File::open(path)?;
        file.lock_shared()?;
        Ok(path.try_exists()?.then_some(file))
    };
    or_empty(open()).map_err(Error::at(path))
}

pub(super) fn read_manifest(mut file: &File, path: &Path) -> Result<Manifest> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).map_err(Error::at(path))?;
    Manifest::from_bytes(&bytes, path)
}

pub(super) fn create_private(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(Error::at(path))
}

/// A sink's record or notes in a working folder go to the bucket first.
pub(crate) fn write_durably(path: &Path, bytes: &[u8], overwrite: bool) -> Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    Mirror::recording(folder).iter().try_for_each(|mirror| mirror.record(path, bytes))?;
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

pub(crate) fn sync_folder(path: &Path) -> Result<()> {
    File::open(path).and_then(|folder| folder.sync_all()).map_err(Error::at(path))
}

pub(super) fn open_lock(path: &Path) -> Result<File> {
    File::options().create(true).append(true).open(path).map_err(Error::at(path))
}

pub(super) fn or_empty<T: Default>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        other => other,
    }
}

pub(super) fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = or_empty(paths).map_err(Error::at(folder))?;
    paths.sort();
    Ok(paths)
}
