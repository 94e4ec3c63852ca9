//! `http('name', '/path')`. Its columns are those of the records, so it fetches them while it is planned.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::io::AsyncWriteExt;
use weir_engine::config::{ConfigPath, OneOrMany};
use weir_engine::store::Snapshot;
use weir_engine::{Call, ConnectionFunction, Error, Principal, Result, SourceConfig, Tally};

use super::pages::{Pager, Paging};
use super::{HttpConnection, MOST_BYTES};
use crate::file::{FileSource, Format};
use crate::{net, polled};

pub(super) const HTTP: ConnectionFunction = ConnectionFunction {
    name: "http",
    usage: "http('connection', '/path?key=value', rows => 'data', page_parameter => 'page')",
    arguments: 2..=2,
    has_labels: false,
    table: |call| Box::pin(table(call)),
};

async fn fetch(call: &Call) -> Result<tempfile::TempPath> {
    let paging = Paging {
        rows: call.text("rows")?,
        next: call.text("next")?,
        next_parameter: call.text("next_parameter")?,
        page_parameter: call.text("page_parameter")?,
        offset_parameter: call.text("offset_parameter")?,
        pages: call.integer("pages")?.map(|pages| pages.try_into().unwrap_or(0)),
    };
    let (_, endpoint) = net::connect::<HttpConnection>(&call.engine, &call.connection)?;
    let pager = Pager::new(endpoint, &call.required(call.text(1)?, 1)?, paging)?;
    let (file, path) = tempfile::NamedTempFile::new().map_err(Error::at(std::env::temp_dir()))?.into_parts();
    let (mut file, mut pages, mut bytes) =
        (tokio::fs::File::from_std(file), Arc::clone(&pager).records(pager.first.clone()), 0);
    while let Some(records) = pages.try_next().await? {
        let lines = String::from_iter(records.iter().flat_map(|record| [record, "\n"]));
        bytes += lines.len();
        if bytes > MOST_BYTES {
            let name = &call.connection;
            return Err(Error::Refused(format!(
                "`{name}` gave more than 256 MiB; ask for less, or limit `pages`"
            )));
        }
        file.write_all(lines.as_bytes()).await.map_err(Error::at(&path))?;
    }
    file.flush().await.map_err(Error::at(&path))?;
    Ok(path)
}

async fn table(call: Call) -> Result<Arc<dyn TableProvider>> {
    let path = Arc::new(fetch(&call).await?);
    let session = call.engine.session(&Principal::default(), Snapshot::default())?;
    let paths = OneOrMany(vec![ConfigPath::new(path.to_string_lossy())]);
    let file = FileSource { path: paths, format: Some(Format::Jsonl), ..FileSource::default() };
    let rows = file.build("http", &session).await?.everything()?;
    Ok(polled::table(call.connection.clone(), rows.schema(), move |_| {
        let (frame, tally) = (session.read_table(Arc::clone(&rows)), Tally::of(&session.task_ctx()));
        let (name, path) = (call.connection.clone(), Arc::clone(&path));
        // A remote client sees no rejects, so one is an error here.
        let verdict = async move {
            drop(path);
            match tally.totals().examples.first() {
                Some(reject) => {
                    Err(Error::Refused(format!("record {} from `{name}`: {}", reject.line, reject.cause)))
                }
                None => Ok(stream::empty()),
            }
        };
        let batches =
            stream::once(async { frame?.execute_stream().await }).try_flatten().map_err(Error::from);
        batches.chain(stream::once(verdict).try_flatten()).boxed()
    }))
}
