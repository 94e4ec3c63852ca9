//! Prometheus and what answers like it, such as VictoriaMetrics: PromQL in, and remote write out.

mod remote_write;
mod sink;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::prelude::SessionContext;
use schemars::JsonSchema;
use serde::Deserialize;
use weir_engine::{
    Call, Connection, ConnectionFunction, Content, Engine, Registry, Result, Source, SourceConfig,
};

use crate::net::{self, Endpoint};
use crate::series::{self, Api, Metrics, NAME_LABEL, Query, Settings, reply};

pub fn register(registry: &mut Registry) {
    registry.connection::<PrometheusConnection>();
    registry.source::<PrometheusSource>();
    registry.sink::<sink::PrometheusSink>();
    registry.connection_function(ConnectionFunction {
        name: "prometheus",
        usage: "prometheus('connection', 'up', now() - interval '1 hour', now(), '1m')",
        arguments: 2..=5,
        has_labels: true,
        table: |call| Box::pin(async move { table(&call) }),
    });
}

net::service! {
    /// Prometheus, or VictoriaMetrics. The URL is the one that `/api/v1/…` follows.
    pub struct PrometheusConnection {}
}

fn connect(engine: &Engine, name: &str) -> Result<Arc<Endpoint>> {
    Ok(net::connect::<PrometheusConnection>(engine, name)?.1)
}

#[async_trait]
impl Connection for PrometheusConnection {
    const TYPE: &'static str = "prometheus";

    async fn probe(engine: &Engine, name: &str) -> Result<String> {
        let endpoint = connect(engine, name)?;
        reply::listing(&endpoint, "/api/v1/query", &[("query", "1")]).await?;
        // Not every server that answers PromQL has this.
        let build = reply::listing(&endpoint, "/api/v1/status/buildinfo", &[]).await.unwrap_or_default();
        Ok(build["version"].as_str().map_or("answers PromQL".into(), |version| format!("version {version}")))
    }

    async fn contents(engine: &Engine, name: &str) -> Result<Vec<Content>> {
        let endpoint = connect(engine, name)?;
        let metrics = reply::names(&endpoint, "/api/v1/label/__name__/values", &[]).await?;
        let labels = reply::names(&endpoint, "/api/v1/labels", &[]).await?;
        let described = reply::listing(&endpoint, "/api/v1/metadata", &[]).await.unwrap_or_default();
        let metrics = metrics.into_iter().map(|name| {
            let words = ["type", "help"].map(|key| described[&name][0][key].as_str());
            Content {
                kind: "metric",
                detail: words.into_iter().flatten().collect::<Vec<_>>().join(": "),
                name,
            }
        });
        let labels = labels.into_iter().filter(|name| name != NAME_LABEL);
        Ok(metrics.chain(labels.map(|name| Content { kind: "label", name, detail: String::new() })).collect())
    }
}

fn prepare(engine: &Engine, name: &str, query: String, step: Option<Duration>) -> Result<Arc<dyn Query>> {
    Metrics::build(Api::Prometheus, connect(engine, name)?, query, step)
}

/// Without a start it gives one point of each series, as an instant query does.
fn table(call: &Call) -> Result<Arc<dyn TableProvider>> {
    let query = prepare(&call.engine, &call.connection, call.required(call.text(1)?, 1)?, call.duration(4)?)?;
    series::table(call, query, 0)
}

/// Evaluates PromQL at every step from a start on. Each row is one point of one series.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct PrometheusSource(Settings);

#[async_trait]
impl SourceConfig for PrometheusSource {
    const TYPE: &'static str = "prometheus";

    async fn build(self, name: &str, session: &SessionContext) -> Result<Arc<dyn Source>> {
        self.0.build(name, session, prepare).await
    }

    fn for_test(self, records: &Path) -> Self {
        Self(self.0.for_test(records))
    }
}
