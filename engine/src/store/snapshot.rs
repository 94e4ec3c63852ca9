//! One commit of each pipeline, held still for a query.

use std::fs::File;
use std::sync::{Arc, Mutex};

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::datasource::TableType;
use datafusion::logical_expr::Expr;

use super::commits::{Commit, Commits};
use super::{Folder, Manifest, REJECTS, ShownTable, rejects};
use crate::operator::Plan;
use crate::{Error, Result, lock};

#[derive(Debug, Default)]
pub struct Snapshot {
    pipelines: Vec<Arc<Commit>>,
    pins: Mutex<Vec<File>>,
}

impl Snapshot {
    pub(super) fn take(folders: Vec<Folder>, commits: &Commits) -> Result<Self> {
        let mut snapshot = Self::default();
        for folder in folders {
            if let Some((commit, pin)) = commits.pin(&folder)? {
                snapshot.pipelines.push(commit);
                lock(&snapshot.pins).extend(pin);
            }
        }
        Ok(snapshot)
    }

    /// Lets its files be removed.
    pub(crate) fn release(&self) {
        lock(&self.pins).clear();
    }

    pub fn manifests(&self) -> impl Iterator<Item = &Manifest> {
        self.pipelines.iter().map(|commit| &commit.manifest)
    }

    pub(crate) fn tables(&self) -> impl Iterator<Item = ShownTable> {
        let logs = self.pipelines.iter().map(|commit| (&commit.folder, commit.manifest.rejects.as_slice()));
        let rejects = ShownTable::undisclosed(REJECTS, rejects::table(logs));
        self.pipelines.iter().flat_map(|commit| &commit.tables).cloned().chain([rejects])
    }

    fn table(&self, name: &str) -> Option<ShownTable> {
        self.tables().find(|table| table.name == name)
    }

    pub fn stored(&self, name: &str) -> Option<super::StoredTable<'_>> {
        self.pipelines
            .iter()
            .find_map(|commit| super::StoredTable::find(&commit.folder, &commit.manifest, name))
    }

    /// The same commits, whose files stay in place only as long as this snapshot does.
    pub fn borrowed(&self) -> Self {
        Self { pipelines: self.pipelines.clone(), pins: Mutex::default() }
    }

    /// The table as it stands whenever it is scanned, rather than as it stood in this snapshot.
    pub(crate) fn live(&self, name: &str) -> Option<ShownTable> {
        let (table, (commits, held)) = (self.table(name)?, Default::default());
        let folders = self.pipelines.iter().map(|commit| commit.folder.clone()).collect();
        let live = LiveTable { name: name.to_owned(), schema: table.rows.schema(), folders, commits, held };
        Some(ShownTable { rows: Arc::new(live), ..table })
    }
}

#[derive(Debug)]
struct LiveTable {
    name: String,
    schema: SchemaRef,
    folders: Vec<Folder>,
    commits: Commits,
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
        let snapshot = Snapshot::take(self.folders.clone(), &self.commits)?;
        let table =
            snapshot.table(&self.name).map(|table| table.rows).filter(|table| table.schema() == self.schema);
        let table = table.ok_or_else(|| {
            Error::Refused(format!("the table `{}` is gone, or has other columns now", self.name))
        })?;
        *lock(&self.held) = snapshot;
        table.scan(state, projection, &[], limit).await
    }
}
