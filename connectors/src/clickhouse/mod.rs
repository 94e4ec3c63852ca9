//! ClickHouse over HTTP: a SQL function, a catalogue, a source and a sink.

mod cursor;
mod filter;
mod guard;
mod kind;
mod relation;
mod reply;
mod server;
mod sink;
mod source;
mod syntax;
mod values;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use futures::FutureExt;
use weir_engine::{Call, Connection, ConnectionFunction, Content, Engine, Registry, Result};

use self::relation::Relation;
use self::server::{Purpose, Server};
use self::syntax::TableName;
use crate::net;

net::service! {
    /// A ClickHouse server, by its HTTP interface: port 8123, or 8443 with TLS.
    pub struct ClickHouseConnection {
        /// Where tables named without a database are. The default is the user's own.
        database: Option<String>,
        /// ClickHouse settings for every request, such as `{max_execution_time: 60}`.
        #[serde(default)]
        settings: BTreeMap<String, String>,
        /// Whether rows travel compressed with LZ4. By default they do, unless the server is on this machine.
        compress: Option<bool>,
    }
}

pub fn register(registry: &mut Registry) {
    registry.connection::<ClickHouseConnection>();
    registry.source::<source::ClickHouseSource>();
    registry.sink::<sink::ClickHouseSink>();
    registry.connection_function(ConnectionFunction {
        name: "clickhouse",
        usage: "clickhouse('connection', 'SELECT …')",
        arguments: 2..=2,
        has_labels: false,
        table: |call| query(call).boxed(),
    });
}

async fn query(call: Call) -> Result<Arc<dyn TableProvider>> {
    let sql = call.required(call.text(1)?, 1)?;
    let server = Server::named(&call.engine, &call.connection, Purpose::Reading)?;
    Ok(Arc::new(Relation::of_query(server, &sql).await?))
}

#[async_trait]
impl Connection for ClickHouseConnection {
    const TYPE: &'static str = "clickhouse";

    async fn probe(engine: &Engine, name: &str) -> Result<String> {
        let [version] = Server::named(engine, name, Purpose::Reading)?.row("SELECT version()").await?;
        Ok(format!("ClickHouse {version}"))
    }

    async fn contents(engine: &Engine, name: &str) -> Result<Vec<Content>> {
        const TABLES: &str = "SELECT if(database = currentDatabase(), name, concat(database, '.', name)), \
            concat(engine, ifNull(concat(', ', toString(total_rows), ' rows'), '')) FROM system.tables \
            WHERE lower(database) NOT IN ('system', 'information_schema') AND NOT is_temporary ORDER BY 1";
        let tables = Server::named(engine, name, Purpose::Reading)?.rows(TABLES).await?;
        Ok(tables.into_iter().map(|[name, detail]| Content { kind: "table", name, detail }).collect())
    }

    async fn table(
        engine: &Engine,
        name: &str,
        database: Option<&str>,
        table: &str,
    ) -> Result<Option<Arc<dyn TableProvider>>> {
        let server = Server::named(engine, name, Purpose::Reading)?;
        let name = TableName { database: database.map(str::to_owned), table: table.to_owned() };
        Ok(Relation::of_table(server, &name).await?.map(|relation| Arc::new(relation) as _))
    }
}
