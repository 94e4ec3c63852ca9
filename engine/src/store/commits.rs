//! Each pipeline's newest commit, parsed once however many queries read it.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use datafusion::catalog::TableProvider;

use super::folder::read_manifest;
use super::{Folder, Manifest, Rows, decode_schema, open};
use crate::{Error, Result, lock};

/// A table under the name that SQL knows it by.
#[derive(Debug, Clone)]
pub(crate) struct ShownTable {
    pub name: String,
    pub rows: Arc<dyn TableProvider>,
    pub account_column: Option<String>,
    pub disclosed: BTreeSet<String>,
}

impl ShownTable {
    /// One that no account sees.
    pub fn undisclosed(name: &str, rows: Arc<dyn TableProvider>) -> Self {
        Self { name: name.to_owned(), rows, account_column: None, disclosed: BTreeSet::new() }
    }
}

#[derive(Debug)]
pub(super) struct Commit {
    pub folder: Folder,
    pub manifest: Manifest,
    pub tables: Vec<ShownTable>,
    /// A folder that was deleted and made again uses the same names, so a name is not enough.
    identity: Identity,
}

#[derive(Debug, PartialEq)]
enum Identity {
    File(PathBuf, u64, u64, i64, i64),
    Object { name: String, tag: String },
}

#[derive(Debug, Clone, Default)]
pub(super) struct Commits(Arc<Mutex<HashMap<PathBuf, Arc<Commit>>>>);

impl Commits {
    /// None of the commit's files is removed while the returned lock is held. A bucket has no locks.
    pub fn pin(&self, folder: &Folder) -> Result<Option<(Arc<Commit>, Option<File>)>> {
        if let Some(remote) = &folder.remote {
            while let Some(listed) = remote.manifests()?.pop() {
                let identity = Identity::Object { name: listed.name.clone(), tag: listed.tag.clone() };
                if let Some(commit) = self.remember(folder, identity, || remote.manifest(&listed))? {
                    return Ok(Some((commit, None)));
                }
            }
            return Ok(None);
        }
        let Some((path, pin)) = folder.pin_newest()? else { return Ok(None) };
        let facts = pin.metadata().map_err(Error::at(&path))?;
        let identity =
            Identity::File(path.clone(), facts.ino(), facts.len(), facts.mtime(), facts.mtime_nsec());
        let commit = self.remember(folder, identity, || read_manifest(&pin, &path).map(Some))?;
        Ok(commit.map(|commit| (commit, Some(pin))))
    }

    fn remember(
        &self,
        folder: &Folder,
        identity: Identity,
        read: impl FnOnce() -> Result<Option<Manifest>>,
    ) -> Result<Option<Arc<Commit>>> {
        let known = lock(&self.0).get(&folder.files()).cloned();
        if known.as_ref().is_some_and(|known| known.identity == identity) {
            return Ok(known);
        }
        let Some(mut manifest) = read()? else { return Ok(None) };
        if let Some(known) = known {
            keep_caches(&known.manifest, &mut manifest);
        }
        let tables = tables(folder, &manifest)?;
        let commit = Arc::new(Commit { folder: folder.clone(), manifest, tables, identity });
        lock(&self.0).insert(folder.files(), Arc::clone(&commit));
        Ok(Some(commit))
    }
}

/// Files never change, so what was read of one holds for as long as it is listed.
fn keep_caches(earlier: &Manifest, manifest: &mut Manifest) {
    let caches: HashMap<_, _> = earlier.files().map(|file| (&file.name, &file.cache)).collect();
    for file in manifest.histories.values_mut().flat_map(|history| &mut history.files) {
        if let Some(cache) = caches.get(&file.name) {
            file.cache = (*cache).clone();
        }
    }
}

fn tables(folder: &Folder, manifest: &Manifest) -> Result<Vec<ShownTable>> {
    let mut tables = Vec::new();
    for (name, history, raw) in manifest.visible() {
        let named = manifest.tables.get(name.strip_suffix("_ledger").filter(|_| raw).unwrap_or(&name));
        let rows = if raw { Rows::Raw } else { Rows::Standing(history.edge.into()) };
        tables.push(ShownTable {
            rows: open(folder, decode_schema(&history.schema)?, &history.files, rows),
            account_column: named.and_then(|table| table.account_column.clone()),
            disclosed: named.map(|table| table.disclosed.clone()).unwrap_or_default(),
            name,
        });
    }
    Ok(tables)
}
