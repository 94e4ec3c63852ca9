//! Keeps a run's working folder and the bucket in step. The bucket is written first, and is the truth.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::lease::taken_over;
use super::sweep::sweep;
use super::{Condition, Lease, Remote};
use crate::store::folder::{create_private, manifest_name, or_empty};
use crate::store::sealed::damaged;
use crate::store::{Manifest, write_durably};
use crate::{Error, Result, lock};

/// Superseded manifests are removed this many at a time.
const OLD_MANIFESTS: usize = 16;
const SWEEP_EVERY: Duration = Duration::from_mins(10);

/// By their `published` folders. Sinks know their notes only as paths, and none may miss the bucket.
static OPEN: Mutex<Vec<(PathBuf, Weak<Mirror>)>> = Mutex::new(Vec::new());

#[derive(Debug)]
pub(in crate::store) struct Mirror {
    remote: Remote,
    local: PathBuf,
    pub lease: Lease,
    /// What the newest manifest lists.
    uploaded: Mutex<HashSet<String>>,
    /// Those of the sinks' records.
    tags: Mutex<HashMap<PathBuf, String>>,
    swept: Mutex<Option<Instant>>,
}

/// Every file that `manifest` needs, from its pipeline's folder.
fn needs(manifest: &Manifest) -> HashSet<String> {
    let positions = manifest.sources.keys().flat_map(|source| {
        manifest.position_files(source).map(move |name| format!("sources/{source}/{name}"))
    });
    manifest.files().map(|file| format!("files/{}", file.name)).chain(positions).collect()
}

impl Mirror {
    /// Makes `local` what the last run, on any machine, left. `None` if that one is still going.
    pub fn open(remote: Remote, local: &Path, machine: &str) -> Result<Option<Arc<Self>>> {
        let Some((lease, has_moved)) = Lease::take(remote.join("lease"), machine, local)? else {
            return Ok(None);
        };
        for part in ["manifests", "published"].into_iter().chain(has_moved.then_some("sources")) {
            let path = local.join(part);
            or_empty(fs::remove_dir_all(&path)).map_err(Error::at(&path))?;
            create_private(&path)?;
        }
        let (uploaded, tags, swept) = Default::default();
        let mirror = Self { remote, local: local.to_owned(), lease, uploaded, tags, swept };
        for listed in mirror.remote.join("published").list()? {
            let path = local.join("published").join(listed.name.rsplit('/').next().unwrap_or_default());
            if let Some((listed, bytes)) = mirror.remote.bucket.read(&listed.name)? {
                fs::write(&path, bytes).map_err(Error::at(&path))?;
                lock(&mirror.tags).insert(path, listed.tag);
            }
        }
        if let Some(listed) = mirror.remote.manifests()?.last() {
            mirror.fetch(&mirror.remote.manifest(listed)?.ok_or_else(|| taken_over(&mirror.remote))?)?;
        }
        let (mirror, mut open) = (Arc::new(mirror), lock(&OPEN));
        open.retain(|(_, mirror)| mirror.strong_count() > 0);
        open.push((local.join("published"), Arc::downgrade(&mirror)));
        Ok(Some(mirror))
    }

    /// The one that must [`Self::record`] the files of `folder`.
    pub fn recording(folder: &Path) -> Option<Arc<Self>> {
        lock(&OPEN).iter().rfind(|(published, _)| published == folder)?.1.upgrade()
    }

    fn fetch(&self, manifest: &Manifest) -> Result<()> {
        let needs = needs(manifest);
        let lacking = self.places(needs.iter().filter(|name| !self.local.join(name).exists()));
        lacking.iter().filter_map(|(_, path)| path.parent()).try_for_each(create_private)?;
        self.remote.bucket.download(lacking)?;
        *lock(&self.uploaded) = needs;
        write_durably(&self.local.join(manifest_name(manifest.epoch)), &manifest.to_bytes()?, true)
    }

    fn places<'a>(&self, names: impl Iterator<Item = &'a String>) -> Vec<(String, PathBuf)> {
        names.map(|name| (self.remote.join(name).name, self.local.join(name))).collect()
    }

    /// A local copy must not hide that the bucket has lost a file.
    pub fn check_files(&self, manifest: &Manifest) -> Result<()> {
        let files = self.remote.join("files");
        let sizes: HashMap<String, u64> =
            files.list()?.into_iter().map(|listed| (listed.name, listed.bytes)).collect();
        for file in manifest.files() {
            let object = files.join(&file.name);
            if sizes.get(&object.name) != Some(&file.bytes) {
                return Err(damaged(&object.url(), "it is missing, or has another size"));
            }
        }
        Ok(())
    }

    pub fn upload(&self, manifest: &Manifest) -> Result<()> {
        let new = self.places(needs(manifest).difference(&lock(&self.uploaded)));
        self.remote.bucket.upload(new)
    }

    /// After a failure it may have counted or not, and can be called again with the same manifest.
    pub fn commit(&self, manifest: &Manifest, bytes: Bytes) -> Result<()> {
        self.lease.confirm()?;
        let object = self.remote.join(&manifest_name(manifest.epoch));
        if object.write(bytes.clone(), Condition::Absent)?.is_none()
            && object.read()?.is_none_or(|(_, found)| found != bytes)
        {
            return Err(taken_over(&object));
        }
        // The name may have been free only because another run has used it, gone on and cleaned up.
        let mut older = self.remote.manifests()?;
        if older.pop().is_none_or(|newest| newest.name != object.name) {
            return Err(taken_over(&object));
        }
        *lock(&self.uploaded) = needs(manifest);
        if let Err(error) = self.clean(older.into_iter().map(|listed| listed.name).collect()) {
            tracing::warn!("cannot clean up, and will try again: {error}");
        }
        Ok(())
    }

    fn clean(&self, older_manifests: Vec<String>) -> Result<()> {
        if older_manifests.len() >= OLD_MANIFESTS {
            self.remote.bucket.remove(older_manifests)?;
        }
        let mut swept = lock(&self.swept);
        if swept.is_none_or(|at| at.elapsed() >= SWEEP_EVERY) {
            *swept = Some(Instant::now());
            sweep(&self.remote, &lock(&self.uploaded), &self.lease)?;
        }
        Ok(())
    }

    /// Replaces the bucket's copy of a file in `published`, unless another run has taken over.
    pub fn record(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        const TRIES: usize = 4;
        self.lease.confirm()?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let (object, bytes) = (self.remote.join("published").join(&name), Bytes::copy_from_slice(bytes));
        let mut tag = lock(&self.tags).get(path).cloned();
        for _ in 0..TRIES {
            if let Some(new) = object.write(bytes.clone(), Condition::unchanged(tag))? {
                lock(&self.tags).insert(path.to_owned(), new);
                return Ok(());
            }
            // If the lease is still ours after this, so is what was read: a write whose answer was lost.
            tag = object.read()?.map(|(listed, _)| listed.tag);
            self.lease.renew()?;
        }
        Err(Error::Unavailable(format!("{} keeps changing", object.url().display())))
    }
}
