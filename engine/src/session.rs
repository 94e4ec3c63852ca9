//! The engine's shared parts, and the one function that builds SQL sessions.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use datafusion::catalog::{
    CatalogProvider, CatalogProviderList, MemoryCatalogProvider, MemoryCatalogProviderList,
    MemorySchemaProvider, SchemaProvider,
};
use datafusion::execution::memory_pool::GreedyMemoryPool;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};
use datafusion::prelude::{SessionConfig, SessionContext};
use serde::de::DeserializeOwned;

use crate::config::{Document, Node, Size};
use crate::store::{ShownTable, Snapshot};
use crate::{
    Connection, Connector, Diagnostic, Error, Principal, Problem, Registry, Result, Tally, connection, lock,
    outside,
};

const DEFAULT_MEMORY: Size = Size(2 << 30);
const LEAST_MEMORY: Size = Size(16 << 20);

/// How much memory sorts, aggregates and the meter may hold before they spill to disk. Defaults to 2GiB; `--memory` overrides it.
#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Memory(Size);

/// Outside systems, by the name that pipelines know them by. Each has a `type`.
#[derive(serde::Deserialize, schemars::JsonSchema)]
#[expect(dead_code, reason = "each entry is read as its own type")]
struct Connections(std::collections::BTreeMap<String, serde_json::Value>);

type Clients = HashMap<(TypeId, String), Arc<dyn Any + Send + Sync>>;

#[derive(Clone)]
pub struct Engine {
    registry: Arc<Registry>,
    settings: Arc<Document>,
    runtime: Arc<RuntimeEnv>,
    memory: usize,
    /// What every session starts as a copy of, since building the functions takes longer than many a query.
    blank: Arc<OnceLock<SessionState>>,
    clients: Arc<Mutex<Clients>>,
}

impl Engine {
    /// `settings` is `weir.yaml`. `memory` overrides its key of that name.
    pub fn new(mut registry: Registry, settings: Option<&Path>, memory: Option<Size>) -> Result<Self> {
        registry.section::<Memory>("memory");
        registry.section::<Connections>("connections");
        registry.connection_function(outside::CONTENTS);
        let settings = match settings {
            Some(path) => Document::read(path)?,
            None => Document::parse(Path::new("weir.yaml"), "")?,
        };
        check_settings(&registry, &settings)?;
        let configured = settings.root.get("memory").map(|node| settings.parse_node(node)).transpose()?;
        let Size(memory) = memory.or(configured.map(|Memory(size)| size)).unwrap_or(DEFAULT_MEMORY);
        Self::assemble(Arc::new(registry), Arc::new(settings), memory)
    }

    /// The same engine with a memory pool of its own.
    pub fn with_memory(&self, Size(memory): Size) -> Result<Self> {
        Self::assemble(Arc::clone(&self.registry), Arc::clone(&self.settings), memory)
    }

    fn assemble(registry: Arc<Registry>, settings: Arc<Document>, memory: u64) -> Result<Self> {
        if memory < LEAST_MEMORY.0 {
            return Err(Problem::new("the memory limit must be at least 16MiB").into());
        }
        let memory = usize::try_from(memory).unwrap_or(usize::MAX);
        let runtime = RuntimeEnvBuilder::new()
            .with_memory_pool(Arc::new(GreedyMemoryPool::new(memory)))
            .with_max_temp_directory_size(u64::MAX)
            .build_arc()?;
        Ok(Self { registry, settings, runtime, memory, blank: Arc::default(), clients: Arc::default() })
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

    /// Each connection's name and type.
    pub fn connections(&self) -> impl Iterator<Item = (&str, &str)> {
        let all = self.settings.root.get("connections").map_or(&[][..], Node::entries).iter();
        all.filter_map(|(name, node)| name.text().zip(node.get("type").and_then(Node::text)))
    }

    pub fn connector(&self, name: &str) -> Result<&Connector> {
        let found = self.connections().find(|(known, _)| *known == connection::owner(name));
        let (_, kind) = found.ok_or_else(|| Problem::new(format!("weir.yaml has no connection `{name}`")))?;
        self.registry.connector(kind)
    }

    /// One `T` for each name, so that all who use a connection share its sockets and its pauses.
    pub fn client<T: Any + Send + Sync>(
        &self,
        name: &str,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        // A proxy's datasources are named by queries, so there is no end to them.
        const MOST_KEPT: usize = 1024;
        let key = (TypeId::of::<T>(), name.to_owned());
        if let Some(known) = lock(&self.clients).get(&key).and_then(|known| Arc::clone(known).downcast().ok())
        {
            return Ok(known);
        }
        let (made, mut clients) = (Arc::new(make()?), lock(&self.clients));
        if clients.len() < MOST_KEPT {
            clients.insert(key, Arc::clone(&made) as _);
        }
        Ok(made)
    }

    /// Registers only what `principal` is granted. The snapshot's files outlive the session.
    pub fn session(&self, principal: &Principal, snapshot: Snapshot) -> Result<SessionContext> {
        let tables = MemorySchemaProvider::new();
        let views = self.registry.views.iter();
        let views = views.filter(|(name, key, _)| {
            self.settings.root.get(key).is_some() && snapshot.stored(name).is_none()
        });
        let views = views.map(|(name, _, rows)| ShownTable::undisclosed(name, Arc::clone(rows)));
        for table in snapshot.tables().chain(views) {
            principal.view(&table).map(|view| tables.register_table(table.name, view)).transpose()?;
        }
        let mut state = self.blank()?.clone();
        let names = &state.config_options().catalog;
        let (catalog, catalogs) = (MemoryCatalogProvider::new(), MemoryCatalogProviderList::new());
        catalog.register_schema(&names.default_schema, Arc::new(tables))?;
        catalogs.register_catalog(names.default_catalog.clone(), Arc::new(catalog));
        state.register_catalog_list(Arc::new(catalogs));
        state.config_mut().set_extension(Arc::new(snapshot));
        state.config_mut().set_extension(Arc::new(self.clone()));
        state.config_mut().set_extension(Arc::<Tally>::default());
        state.config_mut().set_extension(Arc::new(principal.clone()));
        state.register_udtf("connections", Arc::new(outside::Connections::of(self, principal)));
        for (name, make) in self.registry.file_functions.iter().filter(|_| principal.may_name_files) {
            state.register_udtf(name, make(self));
        }
        Ok(SessionContext::new_with_state(state))
    }

    fn blank(&self) -> Result<&SessionState> {
        if let Some(blank) = self.blank.get() {
            return Ok(blank);
        }
        let mut state = SessionStateBuilder::new()
            .with_config(self.config())
            .with_runtime_env(Arc::clone(&self.runtime))
            .with_default_features()
            .build();
        datafusion_functions_json::register_all(&mut state)?;
        crate::ordered_lists::register(&mut state)?;
        for function in &self.registry.functions {
            state.register_udf(Arc::clone(function))?;
        }
        Ok(self.blank.get_or_init(|| state))
    }

    fn config(&self) -> SessionConfig {
        let mut config = SessionConfig::new().with_information_schema(true);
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
    for (name, node) in settings.root.get("connections").map_or(&[][..], Node::entries) {
        if name.text().is_some_and(|name| name.contains('/')) {
            found.push(settings.place(name, Problem::new("a connection's name cannot hold `/`")));
        }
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
