//! The engine's shared parts, and the one function that builds SQL sessions.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use datafusion::execution::SessionStateBuilder;
use datafusion::execution::memory_pool::GreedyMemoryPool;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion::sql::TableReference;
use serde::de::DeserializeOwned;

use crate::config::{Document, Node, Size};
use crate::store::Snapshot;
use crate::{Connection, Diagnostic, Error, Problem, Registry, Result, Tally};

const DEFAULT_MEMORY: Size = Size(2 << 30);
const LEAST_MEMORY: Size = Size(16 << 20);

/// How much memory sorts, aggregates and the meter may hold before they spill to disk. Defaults to 2GiB; `--memory` overrides it.
#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Memory(Size);

/// Outside systems, by the name that pipelines know them by. Each has a `type`.
#[derive(serde::Deserialize, schemars::JsonSchema)]
#[expect(dead_code, reason = "each entry is read as its own type")]
struct Connections(std::collections::BTreeMap<String, serde_json::Value>);

#[derive(Clone)]
pub struct Engine {
    registry: Arc<Registry>,
    settings: Arc<Document>,
    runtime: Arc<RuntimeEnv>,
    memory: usize,
}

/// Who a session is for.
#[derive(Debug, Clone, Default)]
pub struct Principal {
    /// `None` grants every table.
    pub tables: Option<BTreeSet<String>>,
    pub may_name_files: bool,
}

impl Principal {
    /// The user who started the process.
    pub fn local() -> Self {
        Self { tables: None, may_name_files: true }
    }
}

impl Engine {
    /// `settings` is `weir.yaml`. `memory` overrides its key of that name.
    pub fn new(mut registry: Registry, settings: Option<&Path>, memory: Option<Size>) -> Result<Self> {
        registry.section::<Memory>("memory");
        registry.section::<Connections>("connections");
        let settings = match settings {
            Some(path) => Document::read(path)?,
            None => Document::parse(Path::new("weir.yaml"), "")?,
        };
        check_settings(&registry, &settings)?;
        let configured = settings.root.get("memory").map(|node| settings.parse_node(node)).transpose()?;
        let Size(memory) = memory.or(configured.map(|Memory(size)| size)).unwrap_or(DEFAULT_MEMORY);
        if memory < LEAST_MEMORY.0 {
            return Err(Problem::new("the memory limit must be at least 16MiB").into());
        }
        let memory = usize::try_from(memory).unwrap_or(usize::MAX);
        let runtime = RuntimeEnvBuilder::new()
            .with_memory_pool(Arc::new(GreedyMemoryPool::new(memory)))
            .with_max_temp_directory_size(u64::MAX)
            .build_arc()?;
        Ok(Self { registry: Arc::new(registry), settings: Arc::new(settings), runtime, memory })
    }

    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    /// Reads a section of `weir.yaml` and builds from it, placing the builder's problems there.
    pub fn section<T: DeserializeOwned + Default, U>(
        &self,
        key: &str,
        build: impl FnOnce(T) -> Result<U>,
    ) -> Result<U> {
        match self.settings.root.get(key) {
            Some(node) => build(self.settings.parse_node(node)?).map_err(|e| self.settings.locate(node, e)),
            None => build(T::default()),
        }
    }

    /// The engine that built `session`.
    pub fn of(session: &SessionContext) -> Result<Arc<Self>> {
        session.copied_config().get_extension().ok_or_else(|| Error::Internal("a foreign session".into()))
    }

    /// A connection of `weir.yaml`. A wrong name is a problem under the key `connection`.
    pub fn connection<T: Connection>(&self, name: &str) -> Result<T> {
        let all = self.settings.root.get("connections").map_or(&[][..], Node::entries).iter();
        let mut fitting = all.filter(|(_, node)| node.get("type").and_then(Node::text) == Some(T::TYPE));
        let names: Vec<&str> = fitting.clone().filter_map(|(key, _)| key.text()).collect();
        match fitting.find(|(key, _)| key.text() == Some(name)) {
            Some((_, node)) => self.settings.parse_node(&node.without(&["type"])),
            None => Err(Problem::new(format!("weir.yaml has no {} connection `{name}`", T::TYPE))
                .under("connection")
                .help(format!("add `connections: {{{name}: {{type: {}, …}}}}` to weir.yaml", T::TYPE))
                .suggest(name, names)
                .into()),
        }
    }

    /// Registers only what `principal` is granted. The snapshot's files outlive the session.
    pub fn session(&self, principal: &Principal, snapshot: Snapshot) -> Result<SessionContext> {
        let snapshot = Arc::new(snapshot);
        let mut state = SessionStateBuilder::new()
            .with_config(
                self.config().with_extension(Arc::clone(&snapshot)).with_extension(Arc::new(self.clone())),
            )
            .with_runtime_env(Arc::clone(&self.runtime))
            .with_default_features()
            .build();
        datafusion_functions_json::register_all(&mut state)?;
        let session = SessionContext::new_with_state(state);
        crate::ordered_lists::register(&session);
        for function in &self.registry.functions {
            session.register_udf(function.as_ref().clone());
        }
        for (name, make) in self.registry.file_functions.iter().filter(|_| principal.may_name_files) {
            session.register_udtf(name, make(self));
        }
        let views = self.registry.views.iter();
        let views = views.filter(|(name, key, _)| {
            self.settings.root.get(key).is_some() && snapshot.stored(name).is_none()
        });
        let views = views.map(|(name, _, rows)| ((*name).to_owned(), Arc::clone(rows)));
        for (name, table) in snapshot.tables()?.into_iter().chain(views) {
            if principal.tables.as_ref().is_none_or(|granted| granted.contains(&name)) {
                session.register_table(TableReference::bare(name), table)?;
            }
        }
        Ok(session)
    }

    fn config(&self) -> SessionConfig {
        let mut config =
            SessionConfig::new().with_information_schema(true).with_extension(Arc::<Tally>::default());
        let threads = config.target_partitions();
        let options = config.options_mut();
        // Otherwise `cost * 1.2` is a float.
        options.sql_parser.parse_float_as_decimal = true;
        options.sql_parser.collect_spans = true;
        // It confuses a column with a computed one of the same name, in a plan that reads `tags['team']`.
        options.optimizer.enable_leaf_expression_pushdown = false;
        options.execution.time_zone = Some("UTC".to_owned());
        // Every thread's sort sets this much aside, which must leave room under a low limit.
        let reserve = &mut options.execution.sort_spill_reservation_bytes;
        *reserve = (*reserve).min(self.memory / 8 / threads);
        config
    }
}

fn check_settings(registry: &Registry, settings: &Document) -> Result<()> {
    settings.parse_node::<indexmap::IndexMap<String, serde::de::IgnoredAny>>(&settings.root)?;
    let mut found = Vec::new();
    for (key, value) in settings.root.entries() {
        let name = key.text().unwrap_or_default();
        match registry.sections.get(name) {
            Some(section) => drop((section.parse)(settings, value, &mut found)),
            None => {
                let problem = Problem::new(format!("unknown key `{name}`"));
                found.push(settings.place(key, problem.suggest(name, registry.sections.keys())));
            }
        }
    }
    check_connections(registry, settings, &mut found);
    if found.is_empty() { Ok(()) } else { Err(Error::Located(found)) }
}

fn check_connections(registry: &Registry, settings: &Document, found: &mut Vec<Diagnostic>) {
    for (_, node) in settings.root.get("connections").map_or(&[][..], Node::entries) {
        let kind = node.get("type").and_then(Node::text).unwrap_or_default();
        match registry.connections.get(kind) {
            Some(connection) => drop((connection.parse)(settings, &node.without(&["type"]), found)),
            None => {
                let problem = Problem::new(format!("unknown connection type `{kind}`")).under("type");
                found.push(settings.place(node, problem.suggest(kind, registry.connections.keys())));
            }
        }
    }
}
