//! One commit of each pipeline, held still for a query.

use std::fs::File;
use std::sync::{Arc, Mutex};

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::datasource::TableType;
use datafusion::logical_expr::Expr;

use super::{Folder, Manifest, REJECTS, Rows, decode_schema, open, rejects};
use crate::operator::Plan;
use crate::{Error, Result, lock};

#[derive(Debug, Default)]
pub struct Snapshot {
    pipelines: Vec<(Folder, Manifest)>,
    pins: Mutex<Vec<File>>,
}

impl Snapshot {
    pub(super) fn take(folders: Vec<Folder>) -> Result<Self> {
        let mut snapshot = Self::default();
        for folder in folders {
            if let Some((manifest, pin)) = folder.pin_latest()? {
                snapshot.pipelines.push((folder, manifest));
                lock(&snapshot.pins).push(pin);
            }
        }
        Ok(snapshot)
    }

    /// Lets its files be removed.
    pub(crate) fn release(&self) {
        lock(&self.pins).clear();
    }

    pub fn manifests(&self) -> impl Iterator<Item = &Manifest> {
        self.pipelines.iter().map(|(_, manifest)| manifest)
    }

    pub(crate) fn tables(&self) -> Result<Vec<(String, Arc<dyn TableProvider>)>> {
        let mut tables = Vec::new();
        for (folder, manifest) in &self.pipelines {
            for (name, history, raw) in manifest.visible() {
                let rows = if raw { Rows::Raw } else { Rows::Standing(history.edge.into()) };
                tables.push((name, open(folder, decode_schema(&history.schema)?, &history.files, rows)));
            }
        }
        let logs = self.pipelines.iter().map(|(folder, manifest)| (folder, manifest.rejects.as_slice()));
        tables.push((REJECTS.to_owned(), rejects::table(logs)));
        Ok(tables)
    }

    fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        Ok(self.tables()?.into_iter().find(|(known, _)| known == name).map(|(_, table)| table))
    }

    pub fn stored(&self, name: &str) -> Option<super::StoredTable<'_>> {
        self.pipelines.iter().find_map(|(folder, manifest)| super::StoredTable::find(folder, manifest, name))
    }

    /// The same commits, whose files stay in place only as long as this snapshot does.
    pub fn borrowed(&self) -> Self {
        Self { pipelines: self.pipelines.clone(), pins: Mutex::default() }
    }

    /// The table as it stands whenever it is scanned, rather than as it stood in this snapshot.
    pub(crate) fn live(&self, name: &str) -> Option<Arc<dyn TableProvider>> {
        let schema = self.table(name).ok()??.schema();
        let folders = self.pipelines.iter().map(|(folder, _)| folder.clone()).collect();
        Some(Arc::new(LiveTable { name: name.to_owned(), schema, folders, held: Mutex::default() }))
    }
}

#[derive(Debug)]
struct LiveTable {
    name: String,
    schema: SchemaRef,
    folders: Vec<Folder>,
    /// Keeps the latest scan's files in place.
    held: Mutex<Snapshot>,
}

#[async_trait]
impl TableProvider for LiveTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> datafusion::common::Result<Plan> {
        let snapshot = Snapshot::take(self.folders.clone())?;
        let table = snapshot.table(&self.name)?.filter(|table| table.schema() == self.schema);
        let table = table.ok_or_else(|| {
            Error::Refused(format!("the table `{}` is gone, or has other columns now", self.name))
        })?;
        *lock(&self.held) = snapshot;
        table.scan(state, projection, &[], limit).await
    }
}
