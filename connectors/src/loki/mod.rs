//! Grafana Loki: LogQL in, and log entries out.

mod crowd;
mod entries;
mod logs;
mod push;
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
    Call, Connection, ConnectionFunction, Content, Engine, Problem, Registry, Result, Source, SourceConfig,
};

use self::logs::Logs;
use crate::net::{self, Endpoint, Service};
use crate::series::{self, Api, HOUR, Metrics, Query, Settings, reply};

const LABELS_PATH: &str = "/loki/api/v1/labels";

pub fn register(registry: &mut Registry) {
    registry.connection::<LokiConnection>();
    registry.source::<LokiSource>();
    registry.sink::<sink::LokiSink>();
    registry.connection_function(ConnectionFunction {
        name: "loki",
        usage: "loki('connection', '{app=\"api\"} |= \"error\"', now() - interval '1 hour', now())",
        arguments: 2..=5,
        has_labels: true,
        table: |call| Box::pin(async move { table(&call) }),
    });
}

net::service! {
    /// Grafana Loki. The URL is the one that `/loki/api/v1/…` follows.
    pub struct LokiConnection {
        /// Sent as `X-Scope-OrgID`, which a server with several tenants needs. A query can read `a|b`.
        tenant: Option<String>,
    }
}

fn connect(engine: &Engine, name: &str) -> Result<(LokiConnection, Arc<Endpoint>)> {
    let (connection, endpoint) = net::connect::<LokiConnection>(engine, name)?;
    let Some(tenant) = &connection.tenant else { return Ok((connection, endpoint)) };
    let mut access = connection.access();
    access.fixed_headers.push(("x-scope-orgid", tenant.clone()));
    let endpoint = engine.client(&format!("loki tenant {name}"), || Endpoint::new(name, access))?;
    Ok((connection, endpoint))
}

#[async_trait]
impl Connection for LokiConnection {
    const TYPE: &'static str = "loki";

    async fn probe(engine: &Engine, name: &str) -> Result<String> {
        let labels = reply::names(&connect(engine, name)?.1, LABELS_PATH, &[]).await?;
        Ok(format!("labels in recent logs: {}", labels.len()))
    }

    /// The labels of the last day's streams, each with some of its values.
    async fn contents(engine: &Engine, name: &str) -> Result<Vec<Content>> {
        const SHOWN: usize = 10;
        let (endpoint, start) = (connect(engine, name)?.1, series::rfc3339(series::now() - 24 * HOUR));
        let mut contents = Vec::new();
        for label in reply::names(&endpoint, LABELS_PATH, &[("start", &start)]).await? {
            let path = format!("/loki/api/v1/label/{label}/values");
            let mut values = reply::names(&endpoint, &path, &[("start", &start)]).await?;
            if values.len() > SHOWN {
                values[SHOWN] = format!("and {} more", values.len() - SHOWN);
                values.truncate(SHOWN + 1);
            }
            contents.push(Content { kind: "label", name: label, detail: values.join(", ") });
        }
        Ok(contents)
    }
}

fn prepare(engine: &Engine, name: &str, query: String, step: Option<Duration>) -> Result<Arc<dyn Query>> {
    let endpoint = connect(engine, name)?.1;
    match logs::pipeline(&query) {
        None => Metrics::build(Api::Loki, endpoint, query, step),
        Some(_) if step.is_some() => {
            let problem = Problem::new("a query for log lines has no step").under("step");
            Err(problem.help("to count lines at each step, wrap it in `count_over_time(… [1m])`").into())
        }
        Some(pipeline) => Ok(Arc::new(Logs { endpoint, query: pipeline.to_owned() })),
    }
}

fn table(call: &Call) -> Result<Arc<dyn TableProvider>> {
    let query = prepare(&call.engine, &call.connection, call.required(call.text(1)?, 1)?, call.duration(4)?)?;
    series::table(call, query, HOUR)
}

/// Reads a LogQL query from a start on. Each row is a log entry or, for a metric query, one point of one series.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct LokiSource(Settings);

#[async_trait]
impl SourceConfig for LokiSource {
    const TYPE: &'static str = "loki";

    async fn build(self, name: &str, session: &SessionContext) -> Result<Arc<dyn Source>> {
        self.0.build(name, session, prepare).await
    }

    fn for_test(self, records: &Path) -> Self {
        Self(self.0.for_test(records))
    }
}
