//! The components that a build of Weir offers.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{TableFunctionImpl, TableProvider};
use datafusion::logical_expr::ScalarUDF;
use datafusion::prelude::SessionContext;
use indexmap::IndexMap;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;

use crate::config::{Document, Node};
use crate::operator::Codec;
use crate::pipeline::Planner;
use crate::{
    Connection, ConnectionFunction, Connector, Diagnostic, Engine, Outflow, Reference, Result, Sink,
    SinkConfig, Source, SourceConfig, Step,
};

type TableFunctionFactory = Box<dyn Fn(&Engine) -> Arc<dyn TableFunctionImpl> + Send + Sync>;

#[derive(Default)]
pub struct Registry {
    pub(crate) sources: IndexMap<&'static str, Component<dyn AnySource>>,
    pub(crate) steps: IndexMap<&'static str, Component<dyn AnyStep>>,
    pub(crate) sinks: IndexMap<&'static str, Component<dyn AnySink>>,
    pub(crate) sections: IndexMap<&'static str, Component<()>>,
    pub(crate) connections: IndexMap<&'static str, Component<()>>,
    pub(crate) connectors: IndexMap<&'static str, Connector>,
    pub(crate) connection_functions: IndexMap<&'static str, ConnectionFunction>,
    pub(crate) path_functions: IndexMap<&'static str, ConnectionFunction>,
    pub(crate) functions: Vec<Arc<ScalarUDF>>,
    pub(crate) file_functions: Vec<(&'static str, TableFunctionFactory)>,
    pub(crate) views: Vec<(&'static str, &'static str, Arc<dyn TableProvider>)>,
    pub codec: Codec,
}

pub(crate) struct Component<T: ?Sized> {
    pub schema: fn(&mut SchemaGenerator) -> Schema,
    pub parse: fn(&Document, &Node, &mut Vec<Diagnostic>) -> Option<Box<T>>,
}

impl Component<()> {
    fn checking<T: DeserializeOwned + JsonSchema>() -> Self {
        Self {
            schema: T::json_schema,
            parse: |file, node, found| file.parse_leniently::<T>(node, found).map(|_| Box::new(())),
        }
    }
}

impl Registry {
    pub fn source<T: SourceConfig>(&mut self) {
        let component = Component::<dyn AnySource> {
            schema: T::json_schema,
            parse: |file, node, found| Some(Box::new(file.parse_leniently::<T>(node, found)?)),
        };
        self.sources.insert(T::TYPE, component);
    }

    pub fn step<T: Step>(&mut self) {
        let component = Component::<dyn AnyStep> {
            schema: T::json_schema,
            parse: |file, node, found| Some(Box::new(file.parse_leniently::<T>(node, found)?)),
        };
        self.steps.insert(T::TYPE, component);
    }

    pub fn sink<T: SinkConfig>(&mut self) {
        let component = Component::<dyn AnySink> {
            schema: T::json_schema,
            parse: |file, node, found| Some(Box::new(file.parse_leniently::<T>(node, found)?)),
        };
        self.sinks.insert(T::TYPE, component);
    }

    /// A top-level key of `weir.yaml`.
    pub fn section<T: DeserializeOwned + JsonSchema>(&mut self, key: &'static str) {
        self.sections.insert(key, Component::checking::<T>());
    }

    pub fn connection<T: Connection>(&mut self) {
        self.connections.insert(T::TYPE, Component::checking::<T>());
        self.connectors.insert(T::TYPE, Connector::of::<T>());
    }

    pub fn connector(&self, kind: &str) -> Result<&Connector> {
        self.connectors.get(kind).ok_or_else(|| crate::Error::Internal(format!("no connector `{kind}`")))
    }

    pub fn connection_function(&mut self, function: ConnectionFunction) {
        self.connection_functions.insert(function.name, function);
    }

    /// The same with a path for its first argument, and so only for principals who may name files.
    pub fn path_function(&mut self, function: ConnectionFunction) {
        self.path_functions.insert(function.name, function);
    }

    pub fn function(&mut self, function: ScalarUDF) {
        self.functions.push(Arc::new(function));
    }

    /// A table that is worked out when it is read. It exists if `weir.yaml` has the key `section`.
    pub fn view(&mut self, name: &'static str, section: &'static str, rows: Arc<dyn TableProvider>) {
        self.views.push((name, section, rows));
    }

    /// A table function that reads paths, and so is only for principals who may name files.
    pub fn file_function(
        &mut self,
        name: &'static str,
        make: impl Fn(&Engine) -> Arc<dyn TableFunctionImpl> + Send + Sync + 'static,
    ) {
        self.file_functions.push((name, Box::new(make)));
    }
}

#[async_trait]
pub(crate) trait AnySource: Send {
    async fn build(
        self: Box<Self>,
        name: &str,
        session: &SessionContext,
        test: Option<&Path>,
    ) -> Result<Arc<dyn Source>>;
}

#[async_trait]
impl<T: SourceConfig> AnySource for T {
    async fn build(
        self: Box<Self>,
        name: &str,
        session: &SessionContext,
        test: Option<&Path>,
    ) -> Result<Arc<dyn Source>> {
        let config = match test {
            Some(records) => self.for_test(records),
            None => *self,
        };
        SourceConfig::build(config, name, session).await
    }
}

#[async_trait]
pub(crate) trait AnyStep: Send + Sync {
    fn inputs(&self) -> Result<Vec<Reference>>;
    async fn plan(&self, planner: &mut Planner<'_>) -> Result<()>;
}

#[async_trait]
impl<T: Step> AnyStep for T {
    fn inputs(&self) -> Result<Vec<Reference>> {
        Step::inputs(self)
    }
    async fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        Step::plan(self, planner).await
    }
}

pub(crate) trait AnySink: Send {
    fn build(self: Box<Self>, input: Outflow<'_>) -> Result<Arc<dyn Sink>>;
}

impl<T: SinkConfig> AnySink for T {
    fn build(self: Box<Self>, input: Outflow<'_>) -> Result<Arc<dyn Sink>> {
        SinkConfig::build(*self, input)
    }
}
