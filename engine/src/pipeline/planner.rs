//! What a step sees of the pipeline while it is planned.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::SessionContext;

use super::{Graph, Origin, Slot, Table, Upstream};
use crate::grants::{Lineage, Secrecy, trace};
use crate::store::{standing_schema, why_not_storable};
use crate::{Edge, Engine, Error, Output, Problem, Result, View};

pub struct Planner<'a> {
    pub(super) graph: &'a mut Graph,
    pub(super) engine: &'a Engine,
    pub(super) remembered: &'a BTreeMap<String, String>,
    pub(super) declared: &'a [String],
    pub(super) step: &'a str,
    pub(super) kind: &'a str,
    pub(super) inputs: Vec<String>,
    pub(super) fingerprint: String,
}

impl Planner<'_> {
    pub fn engine(&self) -> &Engine {
        self.engine
    }

    pub fn session(&self) -> &SessionContext {
        &self.graph.session
    }

    /// Whether the run goes on until it is stopped. Only then may the passing of time close windows.
    pub fn is_following(&self) -> bool {
        self.graph.following
    }

    /// The name of the step being planned.
    pub fn step(&self) -> &str {
        self.step
    }

    /// How one of the step's inputs or earlier outputs changes.
    pub fn edge(&self, table: &str) -> Result<Edge> {
        Ok(self.table(table)?.edge())
    }

    /// The columns that identify a row of an updated input.
    pub fn key(&self, table: &str) -> Result<Vec<String>> {
        Ok(self.table(table)?.output().map(|output| output.key.clone()).unwrap_or_default())
    }

    /// The columns of `table`, then those of every table that it is made from.
    pub fn lineage(&self, table: &str) -> Vec<SchemaRef> {
        self.ancestry(table).into_iter().map(|(_, table)| Arc::clone(&table.schema)).collect()
    }

    pub fn upstream(&self, table: &str) -> Upstream {
        let sources = self.ancestry(table).into_iter().filter(|(_, table)| table.output().is_none());
        let sources = sources.map(|(name, _)| name.clone()).collect();
        Upstream { sources, backlogs: self.graph.backlogs.clone() }
    }

    fn ancestry(&self, table: &str) -> Vec<(&String, &Table)> {
        let mut names = indexmap::IndexSet::from([table]);
        let mut tables = Vec::new();
        while let Some(found) =
            names.get_index(tables.len()).and_then(|name| self.graph.tables.get_key_value(*name))
        {
            names.extend(found.1.inputs.iter().map(String::as_str));
            tables.push(found);
        }
        tables
    }

    pub fn read(&mut self, name: &str, view: View) -> Result<Arc<Slot>> {
        let table = self.table(name)?;
        let schema = match (table.edge(), view) {
            (edge, View::Current) => standing_schema(&table.schema, edge),
            _ => Arc::clone(&table.schema),
        };
        Ok(self.slot(name, view, schema))
    }

    /// What stood, before this epoch, in an output that the step has yet to add.
    pub fn own_past(&mut self, suffix: &str, schema: SchemaRef) -> Arc<Slot> {
        self.slot(&format!("{}{suffix}", self.step), View::Previous, schema)
    }

    /// Keeps `value` with the step's state, and tells whether the last run kept another.
    pub fn remember(&mut self, key: &str, value: String) -> bool {
        let key = format!("{}.{key}", self.step);
        let changed = self.remembered.get(&key).is_some_and(|old| *old != value);
        self.graph.marks.insert(key, value);
        changed
    }

    /// Notes that the step reads something other than the pipeline's own tables.
    pub fn reads_outside(&mut self) {
        self.graph.reads_outside = true;
    }

    /// Adds a table and returns its name. No account sees it until [`Self::derives`] or [`Self::declares`].
    pub fn add(&mut self, output: Output) -> Result<String> {
        let name = format!("{}{}", self.step, output.suffix);
        if name != self.step && self.declared.contains(&name) {
            let problem =
                Problem::new(format!("this step also gives a table `{name}`, but that name is taken"));
            return Err(problem.help("rename one of them").into());
        }
        let schema = output.schema();
        if let Some(reason) = why_not_storable(&schema) {
            return Err(reason.into());
        }
        let table = Table {
            origin: Origin::Step(Box::new(output)),
            schema,
            fingerprint: self.fingerprint.clone(),
            component: self.step.to_owned(),
            kind: self.kind.to_owned(),
            inputs: self.inputs.clone(),
            lineage: Lineage::default(),
        };
        self.graph.tables.insert(name.clone(), table);
        Ok(name)
    }

    /// Says that an added table holds what `plan` would compute from the step's inputs. `plan` is not run.
    pub fn derives(&mut self, suffix: &str, plan: &LogicalPlan) {
        let tables = &self.graph.tables;
        let known = |name: &str| tables.get(name).map(|table| table.lineage.clone()).unwrap_or_default();
        self.declares(suffix, trace(plan, &known));
    }

    /// Gives the step's word for what an added table's columns reveal.
    pub fn declares(&mut self, suffix: &str, lineage: Lineage) {
        if let Some(table) = self.graph.tables.get_mut(&format!("{}{suffix}", self.step)) {
            table.lineage = lineage;
        }
    }

    /// What a column of an input reveals. `None` if there is no such column.
    pub fn secrecy(&self, table: &str, column: &str) -> Option<Secrecy> {
        let table = self.graph.tables.get(table)?;
        table.schema.column_with_name(column).map(|_| table.lineage.column(column))
    }

    fn table(&self, name: &str) -> Result<&Table> {
        self.graph.tables.get(name).ok_or_else(|| Error::Internal(format!("`{name}` is not an input")))
    }

    fn slot(&mut self, table: &str, view: View, schema: SchemaRef) -> Arc<Slot> {
        let slot = self.graph.slots.entry((table.to_owned(), view));
        Arc::clone(slot.or_insert_with(|| Slot::new(table, view, schema)))
    }
}
