//! Decides which tables a run computes, which it writes to files, and with which columns.

use std::collections::BTreeSet;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::{LogicalPlan, Sort};
use indexmap::IndexMap;

use crate::pipeline::{Destination, Graph, Origin, Outlet, Slot};
use crate::{Consumers, Edge, Error, Problem, Result, View};

/// How the tables that lead to a sink are used, in the graph's order.
pub(super) struct Layout(pub IndexMap<String, Use>);

#[derive(Default)]
pub(super) struct Use {
    /// Its rows outlive the epoch, for a sink or for a step that looks back.
    pub kept: bool,
    pub looked_back_at: bool,
    /// Some plan reads its standing rows, and so waits for the files of its new ones.
    pub read_as_it_stands: bool,
    /// Some plan needs its new rows in their source's order.
    pub ordered: bool,
    pub columns: BTreeSet<usize>,
    scans: usize,
    /// A plan inside another is optimised twice, and DataFusion then applies a limit to each partition.
    has_limit: bool,
    readers: BTreeSet<String>,
    /// The steps that are computed again from all of it in every epoch.
    read_whole_by: BTreeSet<String>,
}

impl Use {
    /// A table that only one plan reads, once, is simply part of that plan.
    pub fn is_staged(&self) -> bool {
        self.kept || self.scans > 1 || self.has_limit
    }
}

impl Layout {
    pub fn new(graph: &Graph) -> Result<Self> {
        let state = graph.session.state();
        let mut uses: IndexMap<String, Use> = IndexMap::new();
        let width = |name: &str| graph.tables.get(name).map_or(0, |table| table.schema.fields().len());
        for sink in &graph.sinks {
            let input = uses.entry(sink.input.clone()).or_default();
            input.kept = true;
            input.ordered |= matches!(&sink.destination, Destination::Outside(sink) if sink.needs_order());
            input.columns.extend(0..width(&sink.input));
        }
        for (name, table) in graph.tables.iter().rev() {
            let Some(output) = table.output() else { continue };
            // What a step points out belongs in the summary even if no sink takes that table.
            let component_runs = uses.contains_key(&table.component);
            if !output.findings.is_empty() && component_runs {
                let own = uses.entry(name.clone()).or_default();
                own.kept = true;
                own.columns.extend(0..width(name));
            }
            if !uses.contains_key(name) {
                continue;
            }
            let mut reads: Vec<_> =
                output.hidden_reads.iter().map(|slot| (std::sync::Arc::clone(slot), None)).collect();
            for plan in output.hidden_plans.iter().chain([&output.plan]) {
                state.optimize(plan)?.apply_with_subqueries(|node| {
                    uses[name].has_limit |= matches!(
                        node,
                        LogicalPlan::Limit(_) | LogicalPlan::Sort(Sort { fetch: Some(_), .. })
                    );
                    if let LogicalPlan::TableScan(scan) = node {
                        reads.extend(Slot::behind(scan).map(|slot| (slot, scan.projection.clone())));
                    }
                    Ok(TreeNodeRecursion::Continue)
                })?;
            }
            let needs_order = output.needs_order || uses[name].ordered;
            for (slot, columns) in reads {
                let edge = graph.tables.get(&slot.table).map(|table| table.edge());
                let input = uses.entry(slot.table.clone()).or_default();
                input.looked_back_at |= slot.view == View::Previous
                    || (slot.view == View::Current && edge != Some(Edge::Replace));
                input.kept |= input.looked_back_at;
                input.read_as_it_stands |= slot.view == View::Current && edge != Some(Edge::Replace);
                let is_recomputed = table.edge() == Edge::Replace && !name.ends_with(crate::clock::SUFFIX);
                if slot.view == View::Current && edge != Some(Edge::Replace) && is_recomputed {
                    input.read_whole_by.insert(table.component.clone());
                }
                input.ordered |= needs_order && slot.view == View::New && edge == Some(Edge::Append);
                input.scans += 1;
                input.readers.insert(name.clone());
                match columns.filter(|_| edge.and_then(Edge::numbering).is_none()) {
                    Some(columns) => input.columns.extend(columns),
                    None => input.columns.extend(0..width(&slot.table)),
                }
            }
        }
        // A Parquet file needs a column to have rows.
        uses.values_mut()
            .filter(|table| table.columns.is_empty())
            .for_each(|table| table.columns.extend([0]));
        uses.sort_by_cached_key(|name, _| graph.tables.get_index_of(name));
        Ok(Self(uses))
    }

    /// Problems are placed from the pipeline's top level.
    pub fn check(&self, graph: &Graph) -> Result<()> {
        let mut problems = Vec::new();
        for (table, used) in self.0.iter().filter(|_| graph.following) {
            problems.extend(used.read_whole_by.iter().map(|step| {
                Problem::new(format!("`{step}` needs all of `{table}` in every epoch, so it cannot be followed"))
                    .help("use a `window`, `join` or `dedupe` step, or query the stored table with `weir sql`; over a ledger, keep `calls` and filter by no quantity")
                    .under(step)
                    .under("steps")
            }));
        }
        for sink in graph.sinks.iter().filter(|sink| matches!(sink.destination, Destination::Table(Some(_))))
        {
            let is_unlimited = |other: &Outlet| {
                other.input == sink.input && matches!(other.destination, Destination::Table(None))
            };
            if self.0[&sink.input].looked_back_at
                || graph.tables[&sink.input].edge() != Edge::Append
                || graph.sinks.iter().any(is_unlimited)
            {
                let problem = Problem::new(format!(
                    "the old rows of `{}` are still needed, so they cannot be dropped",
                    sink.input
                ));
                let help = "only a table that appends, and that no step or other sink needs whole, can have a retention";
                problems.push(problem.help(help).under("retain").under(&sink.name).under("sinks"));
            }
        }
        if problems.is_empty() { Ok(()) } else { Err(Error::Config(problems)) }
    }

    /// `table` and all that reads it, directly or not. `stop` names tables not to look past.
    pub fn downstream<'a>(&'a self, table: &'a str, stop: impl Fn(&str) -> bool) -> BTreeSet<&'a str> {
        let mut reached = BTreeSet::from([table]);
        for (name, used) in &self.0 {
            if reached.contains(name.as_str()) && !stop(name) {
                reached.extend(used.readers.iter().map(String::as_str));
            }
        }
        reached
    }

    pub fn sources<'a>(&'a self, graph: &'a Graph) -> impl Iterator<Item = (&'a str, &'a dyn crate::Source)> {
        self.0.keys().filter_map(|name| match &graph.tables.get(name)?.origin {
            Origin::Source(source) => Some((name.as_str(), source.as_ref())),
            Origin::Step(_) => None,
        })
    }

    /// The kept tables that would hold a row twice if `source` gave it twice.
    pub fn repeating<'a>(&'a self, graph: &Graph, source: &'a str) -> Vec<&'a str> {
        let appends = |name: &&str| {
            let grows = matches!(graph.tables[*name].edge(), Edge::Append | Edge::Update);
            self.0[*name].kept && (grows || name.ends_with(crate::clock::SUFFIX))
        };
        let is_safe =
            |name: &str| absorbs(graph, name) || graph.tables[name].output().is_some_and(|own| own.recounts);
        self.downstream(source, is_safe).into_iter().filter(appends).filter(|name| !is_safe(name)).collect()
    }

    pub fn consumers(&self, graph: &Graph, source: &str) -> Consumers {
        Consumers {
            ledger: self.downstream(source, |_| false).into_iter().any(|name| absorbs(graph, name)),
            rows: !self.repeating(graph, source).is_empty(),
        }
    }
}

fn absorbs(graph: &Graph, table: &str) -> bool {
    graph.tables[table].output().is_some_and(|output| output.absorbs_repeats)
}
