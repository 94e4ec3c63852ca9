//! Lance datasets, in a folder or on S3: a SQL function, a source and a sink.

mod history;
mod place;
mod sink;
mod source;
mod table;
mod upsert;

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use futures::FutureExt;
use weir_engine::config::ConfigPath;
use weir_engine::{Call, ConnectionFunction, Registry, Result};

use self::place::{Place, Version};
use self::table::Table;

pub fn register(registry: &mut Registry) {
    registry.source::<source::LanceSource>();
    registry.sink::<sink::LanceSink>();
    registry.path_function(ConnectionFunction {
        name: "lance",
        usage: "lance('path'), lance('path', 3) or lance('path', 'tag')",
        arguments: 1..=2,
        has_labels: false,
        table: |call| table(call).boxed(),
    });
}

async fn table(call: Call) -> Result<Arc<dyn TableProvider>> {
    let (path, connection) = (call.required(call.text(0)?, 0)?, call.text("connection")?);
    let version = call.texts(1)?.map(|texts| Version(texts.join(",")));
    let place = Place::for_reading(&call.engine, connection.as_deref(), &ConfigPath::new(path))?;
    Ok(Arc::new(Table::of(&place, place.open(version.as_ref()).await?).await?))
}
