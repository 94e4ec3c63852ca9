//! One commit of each pipeline, held still for a query.

use std::fs::File;
use std::sync::Arc;

use datafusion::catalog::TableProvider;

use super::{Folder, Manifest, REJECTS, Rows, decode_schema, open, rejects};
use crate::Result;

#[derive(Debug, Default)]
pub struct Snapshot {
    pipelines: Vec<Pinned>,
}

#[derive(Debug)]
struct Pinned {
    folder: Folder,
    manifest: Manifest,
    _pin: File,
}

impl Snapshot {
    pub(super) fn take(folders: Vec<Folder>) -> Result<Self> {
        let mut pipelines = Vec::new();
        for folder in folders {
            let pin = folder.pin()?;
            if let Some(manifest) = folder.latest()? {
                pipelines.push(Pinned { folder, manifest, _pin: pin });
            }
        }
        Ok(Self { pipelines })
    }

    pub fn manifests(&self) -> impl Iterator<Item = &Manifest> {
        self.pipelines.iter().map(|pinned| &pinned.manifest)
    }

    pub(crate) fn tables(&self) -> Result<Vec<(String, Arc<dyn TableProvider>)>> {
        let mut tables = Vec::new();
        for Pinned { folder, manifest, .. } in &self.pipelines {
            for (name, history, raw) in manifest.visible() {
                let rows = if raw { Rows::Raw } else { Rows::Standing(history.edge.into()) };
                tables.push((name, open(folder, decode_schema(&history.schema)?, &history.files, rows)));
            }
        }
        let logs = self.pipelines.iter().map(|pinned| (&pinned.folder, pinned.manifest.rejects.as_slice()));
        tables.push((REJECTS.to_owned(), rejects::table(logs)));
        Ok(tables)
    }
}
