//! Tables that only grow and belong to no pipeline, such as invoices. `--fresh` never touches them.

use arrow::array::RecordBatch;

use super::manifest::Edge;
use super::{History, Manifest, NamedTable, Owner, Staging, Store, encode_schema, fail_point};
use crate::{Error, Result};

/// No pipeline's name has a dot.
const PREFIX: &str = "weir.";

/// The right to add to one journal, held by one process at a time.
pub struct Journal {
    owner: Owner,
    state: Manifest,
    disclosed: Vec<String>,
}

impl Manifest {
    pub fn is_journal(&self) -> bool {
        self.pipeline.starts_with(PREFIX)
    }
}

fn protection(pipeline: &str) -> String {
    format!("protects {pipeline}")
}

impl Journal {
    /// A snapshot that is taken after this has all of the journal.
    pub fn open(store: &Store, name: &str) -> Result<Self> {
        let pipeline = format!("{PREFIX}{name}");
        let owner = store.try_own(&pipeline)?.ok_or_else(|| {
            Error::Refused(format!("another command is writing to `{name}`; try again when it has ended"))
        })?;
        let new =
            || Manifest { pipeline, instance: format!("{:016x}", fastrand::u64(..)), ..Manifest::default() };
        let state = owner.folder.latest()?.unwrap_or_else(new);
        Ok(Self { owner, state, disclosed: Vec::new() })
    }

    /// From the next commit on, `--fresh` is refused for `pipeline`.
    pub fn protect(&mut self, pipeline: &str) {
        self.state.marks.insert(protection(pipeline), String::new());
    }

    /// From the next commit on, an account sees every column of its rows in these tables. It sees no others.
    pub fn disclosing(self, tables: &[&str]) -> Self {
        Self { disclosed: tables.iter().map(|name| (*name).to_owned()).collect(), ..self }
    }

    /// Adds rows to several tables in one commit. A batch without rows only creates its table.
    pub fn append(&mut self, tables: &[(&str, RecordBatch)]) -> Result<()> {
        let mut next = self.state.clone();
        (next.epoch, next.committed_at) = (next.epoch + 1, chrono::Utc::now());
        let staging = Staging::new(&self.owner.folder, next.epoch);
        for (name, rows) in tables {
            let history = next.histories.entry((*name).to_owned()).or_insert_with(|| History {
                fingerprint: Some(String::new()),
                edge: Edge::Append,
                schema: String::new(),
                columns: (0..rows.num_columns()).collect(),
                since: next.epoch,
                next_entry: 0,
                findings: Vec::new(),
                files: Vec::new(),
            });
            if let Some(merge) = super::upkeep::plan(history, next.epoch, None) {
                merge.run(self.owner.folder.clone(), (*name).to_owned(), &[], true)?.apply(history);
            }
            // Earlier files have nulls for columns that a later release adds.
            history.schema = encode_schema(&rows.schema());
            if rows.num_rows() > 0 {
                let mut file = staging.create_for(name, rows, &[])?;
                file.write(rows, None)?;
                history.files.push(file.finish()?);
                fail_point("after-staging");
            }
            let account_column = rows.column_by_name("account").map(|_| "account".to_owned());
            let (history, columns) = ((*name).to_owned(), rows.schema_ref().fields().iter());
            let columns = columns.filter(|_| self.disclosed.contains(&history));
            let disclosed = columns.map(|field| field.name().clone()).collect();
            next.tables.insert(history.clone(), NamedTable { history, account_column, disclosed });
        }
        self.owner.commit(&next, next.tables != self.state.tables)?;
        self.state = next;
        self.owner.clean(&self.state, None).map(drop)
    }
}

impl Owner {
    /// Refuses if a journal holds something that was made from this pipeline's tables.
    pub fn check_unprotected(&self, pipeline: &str) -> Result<()> {
        let snapshot = self.store.snapshot_beside(pipeline)?;
        match snapshot.manifests().any(|other| other.marks.contains_key(&protection(pipeline))) {
            false => Ok(()),
            true => Err(Error::Refused(format!(
                "--fresh is refused: invoices were issued from the tables of `{pipeline}`.\n\
                 New input and new prices revise them without it. To rate all history again from the input \
                 that is left, delete {}.",
                self.place(pipeline).display()
            ))),
        }
    }
}
