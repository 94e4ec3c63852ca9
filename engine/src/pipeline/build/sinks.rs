//! Plans a pipeline's sinks.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};

use super::{Builder, name};
use crate::config::{ConfigPath, Node};
use crate::grants::ACCOUNT;
use crate::pipeline::spec::TableSink;
use crate::pipeline::{Destination, Outlet, Retention, Table};
use crate::registry::AnySink;
use crate::store::standing_schema;
use crate::{Edge, Outflow, Problem, Reference, Result, Sink, Takes};

enum Config<'a> {
    Table(TableSink),
    Outside(&'a str, Box<dyn AnySink>),
}

impl<'a> Builder<'a> {
    pub(super) fn add_sink(&mut self, key: &Node, node: &'a Node) {
        const COMMON: &[&str] = &["type", "input"];
        self.check_name(key);
        let config = if node.get("type").and_then(Node::text) == Some("table") {
            self.document
                .parse_leniently::<TableSink>(&node.without(COMMON), &mut self.found)
                .map(Config::Table)
        } else {
            self.parse(node, &self.engine.registry().sinks, &["table"], COMMON)
                .map(|(kind, config)| Config::Outside(kind, config))
        };
        let Some(input) = node.get("input").and_then(Node::text) else {
            let problem = Problem::new("`input` must name one table").under("input");
            return self.report(node, problem.suggest(name(key), &self.declared));
        };
        let Some(table) = self.graph.tables.get(input).filter(|table| !table.is_private()) else {
            return self.report_unknown(node, &Reference::new(input, "input"));
        };
        let disclosed = match &config {
            Some(Config::Table(config)) => match disclosed(config, table) {
                Ok(columns) => columns,
                Err(problem) => return self.report(node, problem),
            },
            _ => BTreeSet::new(),
        };
        let (kind, destination) = match config {
            None => return,
            Some(Config::Table(config)) => match retention(config, table) {
                Ok(retention) => ("table", Destination::Table(retention)),
                Err(problem) => return self.report(node, problem),
            },
            Some(Config::Outside(kind, config)) => {
                let edge = table.edge();
                let outflow =
                    Outflow { schema: standing_schema(&table.schema, edge), edge, engine: self.engine };
                match config.build(outflow).and_then(|sink| check_takes(sink, input, edge)) {
                    Ok(sink) => (kind, Destination::Outside(sink)),
                    Err(error) => return self.report(node, error),
                }
            }
        };
        let outlet = Outlet {
            name: name(key).to_owned(),
            kind: kind.to_owned(),
            input: input.to_owned(),
            destination,
            disclosed,
        };
        let taken = self.graph.sinks.iter().flat_map(|other| self.claims(other)).collect::<Vec<_>>();
        if let Some(claim) = self.claims(&outlet).into_iter().find(|claim| taken.contains(claim)) {
            let problem = Problem::new(format!("another sink already writes {claim}"));
            self.report(key, problem.help("give each sink a destination of its own"));
        }
        self.check_feedback(node);
        self.graph.sinks.push(outlet);
    }

    /// A pipeline that read its own output would count it again on every run.
    fn check_feedback(&mut self, sink: &Node) {
        let paths = |node: &Node| {
            node.get("path")
                .and_then(|path| self.document.parse_node::<Vec<ConfigPath>>(path).ok())
                .unwrap_or_default()
        };
        let Some(written) = paths(sink).first().map(ConfigPath::resolve) else { return };
        let mut sources = self.document.root.get("sources").map_or(&[][..], Node::entries).iter();
        if let Some((source, _)) =
            sources.find(|(_, node)| paths(node).iter().any(|read| read.covers(&written)))
        {
            let problem =
                Problem::new(format!("the source `{}` would read what this sink writes", name(source)));
            self.report(sink, problem.under("path").help("write outside the source's path"));
        }
    }

    fn claims(&self, sink: &Outlet) -> Vec<String> {
        let is_ledger = self.graph.tables.get(&sink.input).is_some_and(|table| table.edge() == Edge::Ledger);
        match &sink.destination {
            Destination::Table(_) if is_ledger => vec![sink.name.clone(), format!("{}_ledger", sink.name)],
            Destination::Table(_) => vec![sink.name.clone()],
            Destination::Outside(outside) if outside.takes() == Takes::WholeTable => {
                vec![outside.fingerprint()]
            }
            Destination::Outside(_) => Vec::new(),
        }
    }
}

fn disclosed(config: &TableSink, table: &Table) -> Result<BTreeSet<String>, Problem> {
    let names = || table.schema.fields().iter().map(|field| field.name());
    for (key, listed) in [("disclose", &config.disclose), ("withhold", &config.withhold)] {
        if let Some(unknown) = listed.0.iter().find(|name| !names().any(|known| known == *name)) {
            let problem = Problem::new(format!("the table has no column `{unknown}`"));
            return Err(problem.under(key).suggest(unknown, names()));
        }
    }
    let mut columns = table.lineage.disclosed();
    columns.extend(config.disclose.0.iter().cloned());
    columns.retain(|name| !config.withhold.0.contains(name));
    Ok(if columns.contains(ACCOUNT) { columns } else { BTreeSet::new() })
}

fn retention(config: TableSink, table: &Table) -> Result<Option<Retention>, Problem> {
    let Some(period) = config.retain else { return Ok(None) };
    let column = config.column.unwrap_or_else(|| "event_time".to_owned());
    let times = table
        .schema
        .fields()
        .iter()
        .filter(|field| matches!(field.data_type(), DataType::Timestamp(TimeUnit::Microsecond, _)));
    let times: Vec<&String> = times.map(|field| field.name()).collect();
    if times.contains(&&column) {
        return Ok(Some(Retention { column, period }));
    }
    let problem =
        Problem::new(format!("the table has no time column `{column}` to retain rows by")).under("column");
    Err(problem.help("name one with `column`").suggest(&column, times))
}

/// Refuses to send a row's versions to a destination whose readers would add them up.
fn check_takes(sink: Arc<dyn Sink>, input: &str, edge: Edge) -> Result<Arc<dyn Sink>> {
    let problem = match (edge, sink.takes()) {
        (Edge::Replace, Takes::Appends | Takes::Updates) => {
            Problem::new(format!("`{input}` is replaced on every run, and this sink can only append"))
                .help("use a `table` or `file` sink, or a `window` step")
        }
        (Edge::Update, Takes::Appends) => {
            Problem::new(format!("`{input}` revises its rows, and this sink's readers would add the versions up"))
                .help("give the window `emit: final`, or the sink `updates: true` if its readers keep the last row of each key")
        }
        _ => return Ok(sink),
    };
    Err(problem.under("input").into())
}
