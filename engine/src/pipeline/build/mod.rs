//! Plans every component of a pipeline, and gathers all mistakes instead of stopping at one.

mod sinks;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use datafusion::prelude::SessionContext;
use indexmap::IndexMap;

use super::{Graph, Origin, Pipeline, Planner, Table, definition_mark, frame};
use crate::config::{Document, Node};
use crate::events::EventTable;
use crate::grants::Lineage;
use crate::registry::{AnyStep, Component};
use crate::store::{REJECTS, Snapshot, fingerprint, storable};
use crate::{Diagnostic, Edge, Engine, Error, Output, Problem, Reference, Result};

const EPOCH_INTERVAL: Duration = Duration::from_millis(250);
const BACKLOG_LIMIT: u64 = 1 << 30;

struct Builder<'a> {
    engine: &'a Engine,
    document: &'a Document,
    /// What steps asked the last run to remember.
    remembered: &'a BTreeMap<String, String>,
    /// Files of test records, by source.
    test_records: HashMap<String, PathBuf>,
    graph: Graph,
    declared: Vec<String>,
    /// Components with mistakes. What reads them is left unplanned, to spare follow-on errors.
    broken: HashSet<String>,
    found: Vec<Diagnostic>,
    /// An outside system could not be asked for its columns, which is no mistake in the file.
    outage: Option<Error>,
}

struct PendingStep<'a> {
    name: &'a str,
    kind: &'a str,
    node: &'a Node,
    step: Box<dyn AnyStep>,
    inputs: Vec<Reference>,
}

impl Pipeline {
    /// Checks and plans the pipeline without reading its data.
    pub async fn plan(&self, engine: &Engine, session: SessionContext) -> Result<Graph> {
        self.plan_for(engine, session, &BTreeMap::new(), HashMap::new()).await
    }

    pub(crate) async fn plan_for(
        &self,
        engine: &Engine,
        session: SessionContext,
        remembered: &BTreeMap<String, String>,
        test_records: HashMap<String, PathBuf>,
    ) -> Result<Graph> {
        let graph = Graph {
            name: self.name.clone(),
            session,
            tables: IndexMap::new(),
            sinks: Vec::new(),
            slots: HashMap::new(),
            marks: BTreeMap::new(),
            reads_outside: false,
            following: self.following,
            backlogs: Default::default(),
            epoch_interval: self
                .spec
                .epoch_interval
                .map_or(EPOCH_INTERVAL, |interval| interval.0.max(Duration::from_millis(10))),
            backlog_limit: self.spec.backlog_limit.map_or(BACKLOG_LIMIT, |size| size.0),
            epoch_size: self.spec.epoch_size.map(|size| size.0),
        };
        let mut builder = Builder {
            engine,
            document: &self.document,
            remembered,
            test_records,
            graph,
            declared: Vec::new(),
            broken: HashSet::new(),
            found: self.mistakes.clone(),
            outage: None,
        };
        builder.declare(self);
        for (key, node) in self.section("sources") {
            builder.add_source(name(key), node).await;
        }
        builder.add_steps(self.section("steps")).await;
        for (key, node) in self.section("sinks") {
            builder.add_sink(key, node);
        }
        let Builder { graph, mut found, outage, .. } = builder;
        found.sort_by(|a, b| (&a.file, a.line, a.column).cmp(&(&b.file, b.line, b.column)));
        found.dedup_by(|a, b| (&a.file, a.line, a.column) == (&b.file, b.line, b.column));
        if found.is_empty() { outage.map_or(Ok(graph), Err) } else { Err(Error::Located(found)) }
    }
}

fn name(key: &Node) -> &str {
    key.text().unwrap_or_default()
}

impl<'a> Builder<'a> {
    fn report(&mut self, node: &Node, error: impl Into<Error>) {
        match self.document.locate(node, error.into()) {
            Error::Located(found) => self.found.extend(found),
            outage @ Error::Unavailable(_) => self.outage = Some(outage),
            other => self.found.push(self.document.place(node, Problem::new(other.to_string()))),
        }
    }

    fn check_name(&mut self, key: &Node) {
        let name = name(key);
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
        if name == REJECTS {
            self.report(key, Problem::new("`rejects` is Weir's own table").help("choose another name"));
        } else if name.len() > 64
            || !name.starts_with(|c: char| c.is_ascii_lowercase())
            || !name.chars().all(is_plain)
        {
            let problem = Problem::new(format!("`{name}` cannot name a table"));
            self.report(
                key,
                problem.help("use up to 64 lower-case letters, digits and `_`, starting with a letter"),
            );
        }
    }

    fn declare(&mut self, pipeline: &Pipeline) {
        let spec = &pipeline.spec;
        if spec.sources.is_empty() && spec.steps.is_empty() && spec.sinks.is_empty() && self.found.is_empty()
        {
            let problem = Problem::new("the pipeline is empty").help("`weir init` writes one to start from");
            self.report(&pipeline.document.root, problem);
        }
        for (key, node) in pipeline.section("sources").iter().chain(pipeline.section("steps")) {
            let digests = node
                .entries()
                .iter()
                .map(|(key, value)| (name(key).to_owned(), fingerprint([&*value.canonical()]).into()));
            let mut digests = serde_json::Value::Object(digests.collect());
            digests.sort_all_objects();
            self.graph.marks.insert(definition_mark(name(key)), digests.to_string());
            self.check_name(key);
            if self.declared.iter().any(|known| known == name(key)) {
                let problem = Problem::new(format!("`{}` names both a source and a step", name(key)));
                self.report(key, problem.help("rename one of them"));
            }
            self.declared.push(name(key).to_owned());
        }
    }

    /// Reads `type`, and then that component's own struct.
    fn parse<T: ?Sized>(
        &mut self,
        node: &'a Node,
        components: &IndexMap<&'static str, Component<T>>,
        built_in: &[&'static str],
        common_keys: &[&str],
    ) -> Option<(&'a str, Box<T>)> {
        let kind = node.get("type").and_then(Node::text);
        if let Some((kind, component)) = kind.and_then(|kind| Some((kind, components.get(kind)?))) {
            return Some((
                kind,
                (component.parse)(self.document, &node.without(common_keys), &mut self.found)?,
            ));
        }
        let message = kind.map_or("`type` is missing".to_owned(), |kind| format!("unknown type `{kind}`"));
        let known = built_in.iter().chain(components.keys());
        self.report(node, Problem::new(message).under("type").suggest(kind.unwrap_or_default(), known));
        None
    }

    async fn add_source(&mut self, name: &str, node: &'a Node) {
        self.broken.insert(name.to_owned());
        let found_before = self.found.len();
        let Some((kind, config)) = self.parse(node, &self.engine.registry().sources, &[], &["type"]) else {
            return;
        };
        let test = self.test_records.get(name).map(PathBuf::as_path);
        let lost_keys = self.found.len() > found_before;
        match config.build(name, &self.graph.session, test).await {
            // Without its faulty keys, only an event table's columns are still the intended ones.
            Ok(source)
                if lost_keys && !EventTable::ALL.iter().any(|table| table.schema() == source.schema()) => {}
            Err(_) if lost_keys => {}
            Ok(source) => {
                let table = Table {
                    schema: storable(&source.schema()),
                    lineage: Lineage::of_records(&source.schema()),
                    fingerprint: fingerprint([kind, &source.fingerprint()]),
                    origin: Origin::Source(source),
                    component: name.to_owned(),
                    kind: kind.to_owned(),
                    inputs: Vec::new(),
                };
                self.graph.tables.insert(name.to_owned(), table);
                self.broken.remove(name);
            }
            Err(error) => self.report(node, error),
        }
    }

    /// Plans steps in the order of their dependencies, whatever their order in the file.
    async fn add_steps(&mut self, entries: &'a [(Node, Node)]) {
        let mut pending = Vec::new();
        for (key, node) in entries {
            let parsed = self.parse(node, &self.engine.registry().steps, &[], &["type"]);
            match parsed.map(|(kind, step)| (kind, step.inputs(), step)) {
                Some((kind, Ok(inputs), step)) => {
                    pending.push(PendingStep { name: name(key), kind, node, step, inputs });
                    continue;
                }
                Some((_, Err(error), _)) => self.report(node, error),
                None => {}
            }
            self.broken.insert(name(key).to_owned());
        }
        let waits = |step: &PendingStep, pending: &[PendingStep], declared: &[String]| {
            let awaited = |input: &Reference| {
                // A longer name that starts with the step's own is some other table.
                let giver = giver(&input.table, declared)
                    .filter(|giver| *giver != step.name || input.table == step.name);
                pending.iter().any(|other| giver == Some(other.name))
            };
            step.inputs.iter().position(awaited)
        };
        while let Some(next) = pending.iter().position(|step| waits(step, &pending, &self.declared).is_none())
        {
            let step = pending.remove(next);
            if !self.add_step(&step).await {
                self.broken.insert(step.name.to_owned());
            }
        }
        for step in &pending {
            let input = &step.inputs[waits(step, &pending, &self.declared).unwrap_or(0)];
            let message =
                format!("`{}` waits for `{}`, and their inputs form a cycle", step.name, input.table);
            let problem = Problem { message, ..input.place.clone() };
            self.report(step.node, problem.help("a step cannot read its own output"));
            self.broken.insert(step.name.to_owned());
        }
    }

    async fn add_step(&mut self, pending: &PendingStep<'_>) -> bool {
        let mut resolved = true;
        for input in &pending.inputs {
            resolved &= self.resolve(pending.node, input);
        }
        if !resolved {
            return false;
        }
        let inputs: Vec<String> = pending.inputs.iter().map(|input| input.table.clone()).collect();
        let upstream = inputs.iter().filter_map(|input| self.graph.tables.get(input));
        let definition = pending.node.without(&crate::clock::PACING).canonical();
        let fingerprint = fingerprint(upstream.map(|table| &*table.fingerprint).chain([&*definition]));
        let mut planner = Planner {
            graph: &mut self.graph,
            engine: self.engine,
            remembered: self.remembered,
            declared: &self.declared,
            step: pending.name,
            kind: pending.kind,
            inputs,
            fingerprint,
        };
        let planned = pending.step.plan(&mut planner).await;
        planned.map_err(|error| self.report(pending.node, error)).is_ok()
    }

    /// Makes sure that `input` is in the graph, taking it from another pipeline if need be.
    fn resolve(&mut self, node: &Node, input: &Reference) -> bool {
        let name = input.table.as_str();
        if self.knows(name) {
            return true;
        }
        if let Some((output, lineage)) = self.stored_elsewhere(name) {
            let table = Table {
                lineage,
                schema: output.schema(),
                origin: Origin::Step(Box::new(output)),
                fingerprint: fingerprint([name]),
                component: name.to_owned(),
                kind: "stored table".to_owned(),
                inputs: Vec::new(),
            };
            self.graph.tables.insert(name.to_owned(), table);
            self.graph.reads_outside = true;
            return true;
        }
        self.report_unknown(node, input);
        false
    }

    fn stored_elsewhere(&self, name: &str) -> Option<(Output, Lineage)> {
        let own = self.declared.iter().any(|declared| declared == name);
        let snapshot = self.graph.session.copied_config().get_extension::<Snapshot>().filter(|_| !own)?;
        let table = snapshot.live(name)?;
        let lineage = Lineage::of_stored(&table.rows.schema(), &table.disclosed);
        Some((Output::new(Edge::Replace, frame(name, table.rows).ok()?.build().ok()?), lineage))
    }

    fn knows(&self, name: &str) -> bool {
        self.graph.tables.get(name).is_some_and(|table| !table.is_private())
    }

    fn report_unknown(&mut self, node: &Node, input: &Reference) {
        if !giver(&input.table, &self.declared).is_some_and(|giver| self.broken.contains(giver)) {
            let problem =
                Problem { message: format!("unknown table `{}`", input.table), ..input.place.clone() };
            let problem = problem.help("add a source of that name").suggest(&input.table, &self.declared);
            self.report(node, problem);
        }
    }
}

/// The declared component that gives `table`: itself, or the step whose name it extends.
fn giver<'a>(table: &str, declared: &'a [String]) -> Option<&'a str> {
    let gives = |name: &&String| {
        table.strip_prefix(*name).is_some_and(|rest| rest.is_empty() || rest.starts_with('_'))
    };
    declared.iter().filter(gives).map(String::as_str).max_by_key(|name| name.len())
}
