//! ethPandaOps' Panda proxy. Each of its datasources is the connection `PROXY/DATASOURCE`.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use reqwest::Method;
use serde_json::Value;
use weir_engine::{Connection, Content, Engine, Error, Problem, Result};

use super::{Access, Service, connect, service};

/// Each is also the prefix of its paths.
const KINDS: [&str; 3] = ["clickhouse", "prometheus", "loki"];

service! {
    /// ethPandaOps' Panda proxy, which holds the credentials of ClickHouse, Prometheus and Loki datasources.
    pub struct ProxyConnection {}
}

pub(super) fn access(engine: &Engine, proxy: &str, kind: &str, datasource: &str) -> Result<Access> {
    let mut access = engine.connection::<ProxyConnection>(proxy)?.access();
    if !KINDS.contains(&kind) {
        let problem = Problem::new(format!("`{proxy}` reaches only {}", KINDS.join(", ")));
        return Err(problem.under("connection").into());
    }
    access.url = format!("{}/{kind}/", access.url.trim_end_matches('/'));
    access.fixed_headers.push(("x-datasource", datasource.to_owned()));
    Ok(access)
}

async fn datasources(engine: &Engine, proxy: &str) -> Result<Vec<Content>> {
    let (_, endpoint) = connect::<ProxyConnection>(engine, proxy)?;
    let reply = endpoint.exchange(|| endpoint.request(Method::GET, "/datasources", &[])).await?;
    if !reply.status.is_success() {
        return Err(endpoint.refusal(&reply));
    }
    let lists = serde_json::from_slice(&reply.body).ok().filter(Value::is_object);
    let lists =
        lists.ok_or_else(|| Error::Refused(format!("`{proxy}` is no Panda proxy; check its `url`")))?;
    let mut found = Vec::new();
    for kind in KINDS {
        let details = lists[format!("{kind}_info")].as_array().map_or(&[][..], Vec::as_slice);
        for name in lists[kind].as_array().into_iter().flatten().filter_map(Value::as_str) {
            let detail = details
                .iter()
                .find(|info| info["name"] == name)
                .and_then(|info| info["description"].as_str());
            found.push(Content {
                kind,
                name: format!("{proxy}/{name}"),
                detail: detail.unwrap_or_default().to_owned(),
            });
        }
    }
    Ok(found)
}

#[async_trait]
impl Connection for ProxyConnection {
    const TYPE: &'static str = "panda_proxy";

    async fn probe(engine: &Engine, name: &str) -> Result<String> {
        let names = Vec::from_iter(datasources(engine, name).await?.into_iter().map(|found| found.name));
        Ok(if names.is_empty() { "no datasources".into() } else { names.join(", ") })
    }

    /// The datasources, or what one of them holds. Datasources of different kinds can share a name.
    async fn contents(engine: &Engine, name: &str) -> Result<Vec<Content>> {
        let Some((proxy, _)) = name.split_once('/') else { return datasources(engine, name).await };
        let (known, mut found) = (datasources(engine, proxy).await?, Vec::new());
        if !known.iter().any(|source| source.name == name) {
            let problem = Problem::new(format!("unknown datasource `{name}`"));
            return Err(problem.suggest(name, known.iter().map(|source| &source.name)).into());
        }
        for source in known.iter().filter(|source| source.name == name) {
            found.extend((engine.registry().connector(source.kind)?.contents)(engine, name).await?);
        }
        Ok(found)
    }

    async fn table(
        engine: &Engine,
        name: &str,
        database: Option<&str>,
        table: &str,
    ) -> Result<Option<Arc<dyn TableProvider>>> {
        if !name.contains('/') {
            let problem = Problem::new(format!("`{name}` has no tables of its own"));
            return Err(problem.help(format!("write \"{name}/DATASOURCE\".{table}")).into());
        }
        (engine.registry().connector("clickhouse")?.table)(engine, name, database, table).await
    }
}
