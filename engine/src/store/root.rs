//! A data folder as a whole, on a disk or in a bucket.

use std::fs::{self, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;

use super::bucket::{Bucket, Condition, Mirror, Remote};
use super::commits::Commits;
use super::folder::{create_private, list, open_lock, or_empty};
use super::{Folder, Owner, Snapshot, sync_folder, write_durably};
use crate::{Error, Problem, Result};

/// A data folder. Nothing is created until a pipeline runs.
#[derive(Debug, Clone)]
pub struct Store {
    /// With a bucket, this machine's working folder.
    pub(super) local: PathBuf,
    bucket: Option<Arc<dyn Bucket>>,
    /// Set in the copy that an [`Owner`] has.
    pub(super) mirror: Option<Arc<Mirror>>,
    trusts_disk: bool,
    commits: Commits,
}

impl Store {
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self {
            local: root.into(),
            bucket: None,
            mirror: None,
            trusts_disk: true,
            commits: Commits::default(),
        }
    }

    pub fn in_bucket(bucket: Arc<dyn Bucket>) -> Result<Self> {
        let cache = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".cache"))).ok_or_else(|| {
            Problem::new("a data folder in a bucket needs a working folder").help("set XDG_CACHE_HOME")
        })?;
        let local = cache.join("weir/data").join(bucket.fingerprint());
        Ok(Self { bucket: Some(bucket), trusts_disk: false, ..Self::new(local) })
    }

    /// Lets push sources run with a bucket, for rows that may be lost with this machine.
    pub fn trusting_disk(&self) -> Self {
        Self { trusts_disk: true, ..self.clone() }
    }

    /// Whether what is only on this machine's disk counts as stored.
    pub(crate) fn trusts_disk(&self) -> bool {
        self.trusts_disk
    }

    /// For messages: a path or a URL.
    pub fn root(&self) -> &Path {
        self.bucket.as_ref().map_or(self.local.as_path(), |bucket| Path::new(bucket.url()))
    }

    pub fn exists(&self) -> Result<bool> {
        Ok(if self.bucket.is_some() { !self.folders()?.is_empty() } else { self.local.exists() })
    }

    /// The newest commit of every pipeline.
    pub fn snapshot(&self) -> Result<Snapshot> {
        Snapshot::take(self.folders()?, &self.commits)
    }

    /// The same, less one pipeline, which must not read its own stored tables.
    pub fn snapshot_beside(&self, pipeline: &str) -> Result<Snapshot> {
        Snapshot::take(
            self.folders()?.into_iter().filter(|folder| !folder.path.ends_with(pipeline)).collect(),
            &self.commits,
        )
    }

    /// A private folder on this machine, beside the pipelines, created if need be.
    pub fn private_folder(&self, name: &str) -> Result<PathBuf> {
        let path = self.local.join(name);
        create_private(&path)?;
        Ok(path)
    }

    /// The names in a folder of small files beside the pipelines.
    pub fn file_names(&self, folder: &str) -> Result<Vec<String>> {
        let paths = match &self.bucket {
            Some(bucket) => bucket.list(folder)?.into_iter().map(|listed| listed.name.into()).collect(),
            None => list(&self.local.join(folder))?,
        };
        Ok(paths.iter().filter_map(|path| Some(path.file_name()?.to_string_lossy().into_owned())).collect())
    }

    pub fn read_file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let path = self.local.join(name);
        match &self.bucket {
            Some(bucket) => Ok(bucket.read(name)?.map(|(_, bytes)| bytes.into())),
            None => or_empty(fs::read(&path).map(Some)).map_err(Error::at(&path)),
        }
    }

    /// Its folder is a [`Self::private_folder`].
    pub fn write_file(&self, name: &str, bytes: &[u8]) -> Result<()> {
        match &self.bucket {
            Some(bucket) => bucket.write(name, Bytes::copy_from_slice(bytes), Condition::None).map(drop),
            None => write_durably(&self.local.join(name), bytes, true),
        }
    }

    pub fn remove_file(&self, name: &str) -> Result<()> {
        if let Some(bucket) = &self.bucket {
            return bucket.remove(vec![name.to_owned()]);
        }
        let path = self.local.join(name);
        fs::remove_file(&path).map_err(Error::at(&path))?;
        path.parent().map_or(Ok(()), sync_folder)
    }

    pub(super) fn remote(&self, name: String) -> Option<Remote> {
        self.bucket.as_ref().map(|bucket| Remote { bucket: Arc::clone(bucket), name })
    }

    fn folders(&self) -> Result<Vec<Folder>> {
        if let Some(bucket) = &self.bucket {
            return Ok(bucket.folders("pipelines")?.iter().map(|name| self.folder(name)).collect());
        }
        let paths = list(&self.local.join("pipelines"))?.into_iter().filter(|path| path.is_dir());
        paths.map(|path| Folder::on_disk(&path)).collect()
    }

    /// For a reader.
    pub(crate) fn folder(&self, pipeline: &str) -> Folder {
        let name = format!("pipelines/{pipeline}");
        Folder { path: self.local.join(&name), remote: self.remote(name) }
    }

    pub(crate) fn own(&self, pipeline: &str) -> Result<Owner> {
        let running = || Error::Refused(format!("the pipeline `{pipeline}` is already running"));
        self.try_own(pipeline)?.ok_or_else(running)
    }

    pub(super) fn try_own(&self, pipeline: &str) -> Result<Option<Owner>> {
        let Folder { path, remote } = self.folder(pipeline);
        ["manifests", "files", "published"].iter().try_for_each(|part| create_private(&path.join(part)))?;
        let (folder, lock) = (Folder::on_disk(&path)?, open_lock(&path.join("run.lock"))?);
        // `weir status` holds the lock for an instant, and a killed run takes a moment to let go.
        for tries_left in (0..20).rev() {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) if tries_left == 0 => return Ok(None),
                Err(TryLockError::WouldBlock) => std::thread::sleep(std::time::Duration::from_millis(25)),
                Err(TryLockError::Error(error)) => return Err(Error::at(&path)(error)),
            }
        }
        let mut store = self.clone();
        if let Some(remote) = remote {
            let Some(mirror) = Mirror::open(remote, &folder.path, &self.name_machine()?)? else {
                return Ok(None);
            };
            store.mirror = Some(mirror);
        }
        Ok(Some(Owner { folder, store, _lock: lock }))
    }

    /// What leases call this working folder, once a run has used it.
    pub(super) fn machine(&self) -> Option<String> {
        fs::read_to_string(self.local.join("machine")).ok()
    }

    pub(super) fn name_machine(&self) -> Result<String> {
        if let Some(name) = self.machine() {
            return Ok(name);
        }
        let name = format!("{:016x}", fastrand::u64(..));
        match write_durably(&self.local.join("machine"), name.as_bytes(), false) {
            Ok(()) => Ok(name),
            Err(error) => self.machine().ok_or(error),
        }
    }

    /// Whether the pipeline is running, and its note `name`, which is empty if there is none.
    pub(crate) fn note(&self, pipeline: &str, name: &str) -> (bool, Vec<u8>) {
        let folder = self.folder(pipeline);
        match folder.remote.as_ref().map(|remote| super::bucket::Notice::read(&remote.join("lease"))) {
            Some(Ok(Some((listed, mut notice)))) if Some(&notice.machine) != self.machine().as_ref() => {
                (notice.may_be_held(&listed), notice.notes.remove(name).unwrap_or_default().into_bytes())
            }
            // Nothing is known, least of all that it has stopped.
            Some(Err(_)) => (true, Vec::new()),
            _ => (folder.is_running(), fs::read(folder.path.join(name)).unwrap_or_default()),
        }
    }
}
