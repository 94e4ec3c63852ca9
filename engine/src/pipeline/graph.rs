//! A planned pipeline.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use datafusion::datasource::ViewTable;
use datafusion::logical_expr::ident;
use datafusion::prelude::SessionContext;
use indexmap::IndexMap;

use super::backlogs::Backlogs;
use super::{Slot, frame};
use crate::grants::Lineage;
use crate::{Edge, Error, Finding, Output, Result, Sink, Source, View};

pub struct Graph {
    pub name: String,
    pub(crate) session: SessionContext,
    /// Each comes after all that it reads, its own past aside.
    pub(crate) tables: IndexMap<String, Table>,
    pub(crate) sinks: Vec<Outlet>,
    pub(crate) slots: HashMap<(String, View), Arc<Slot>>,
    /// Settings that steps asked to have remembered with their state.
    pub(crate) marks: BTreeMap<String, String>,
    /// Some plan reads what no source tracks, so any run may give a new result.
    pub(crate) reads_outside: bool,
    pub(crate) following: bool,
    pub(crate) backlogs: Backlogs,
    pub(crate) epoch_size: Option<u64>,
    pub(crate) epoch_interval: std::time::Duration,
    pub(crate) backlog_limit: u64,
}

pub(crate) struct Table {
    pub origin: Origin,
    pub schema: SchemaRef,
    /// Changes with the table's definition, or that of anything it reads.
    pub fingerprint: String,
    /// The source or step that gives it, that component's type, and the tables that it names.
    pub component: String,
    pub kind: String,
    pub inputs: Vec<String>,
    pub lineage: Lineage,
}

pub(crate) enum Origin {
    Source(Arc<dyn Source>),
    Step(Box<Output>),
}

pub(crate) struct Outlet {
    pub name: String,
    pub kind: String,
    pub input: String,
    pub destination: Destination,
    /// What an account may see of a stored table.
    pub disclosed: BTreeSet<String>,
}

pub(crate) enum Destination {
    Table(Option<Retention>),
    Outside(Arc<dyn Sink>),
}

/// Rows whose time in `column` is older than `period` are dropped.
pub(crate) struct Retention {
    pub column: String,
    pub period: crate::config::Duration,
}

const DEFINITION: &str = "definition of ";

/// The mark that holds a digest of each of a component's keys.
pub(crate) fn definition_mark(component: &str) -> String {
    format!("{DEFINITION}{component}")
}

/// Such a mark only serves to name what was edited. Any other is a setting that a step remembers.
pub(crate) fn is_definition_mark(key: &str) -> bool {
    key.starts_with(DEFINITION)
}

impl Table {
    pub fn output(&self) -> Option<&Output> {
        match &self.origin {
            Origin::Source(_) => None,
            Origin::Step(output) => Some(output),
        }
    }

    pub fn edge(&self) -> Edge {
        self.output().map_or(Edge::Append, |output| output.edge)
    }

    pub fn is_private(&self) -> bool {
        self.output().is_some_and(|output| output.private)
    }

    pub fn findings(&self) -> &[Finding] {
        self.output().map_or(&[], |output| &output.findings)
    }
}

impl Graph {
    pub fn session(&self) -> &SessionContext {
        &self.session
    }

    pub(crate) fn bind(&self, table: &str, view: View, rows: Option<Arc<dyn TableProvider>>) {
        if let Some(slot) = self.slots.get(&(table.to_owned(), view)) {
            slot.bind(rows);
        }
    }

    /// One table over all the input there is, as a single plan that stores nothing.
    pub fn into_query(self, wanted: &str) -> Result<Arc<dyn TableProvider>> {
        for (name, table) in &self.tables {
            let rows: Arc<dyn TableProvider> = match &table.origin {
                Origin::Source(source) => source.everything()?,
                Origin::Step(output) => Arc::new(ViewTable::new(output.plan.clone(), None)),
            };
            self.bind(name, View::New, Some(Arc::clone(&rows)));
            // With no past there is nothing to reverse, so every entry stands.
            let current = without_hidden_columns(rows, table.edge())?;
            if name == wanted {
                return Ok(current);
            }
            self.bind(name, View::Current, Some(current));
        }
        Err(Error::Internal(format!("the pipeline has no table `{wanted}`")))
    }
}

fn without_hidden_columns(rows: Arc<dyn TableProvider>, edge: Edge) -> Result<Arc<dyn TableProvider>> {
    if edge.numbering().is_none() {
        return Ok(rows);
    }
    let schema = crate::store::standing_schema(&rows.schema(), edge);
    let names = schema.fields().iter().map(|field| ident(field.name()));
    Ok(Arc::new(ViewTable::new(frame("rows", rows)?.project(names)?.build()?, None)))
}
