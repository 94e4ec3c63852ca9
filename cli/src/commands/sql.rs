//! `sql`, over the data folder or a server.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::AsArray;
use clap::Args;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::prelude::SessionContext;
use futures::future::LocalBoxFuture;
use futures::{FutureExt, TryStreamExt};
use weir_engine::store::Snapshot;
use weir_engine::{Engine, Error, Principal, Problem, Result, Tally};
use weir_server::client::Client;
use weir_server::query;

use crate::arguments::{Common, Rows};
use crate::printing::{self, RowPrinter, note};
use crate::shell::Shell;
use crate::{Exit, progress};

const NAMES: &str = "SELECT table_name, column_name FROM information_schema.columns";

#[derive(Args)]
pub struct Sql {
    query: Option<String>,
    /// Ask `weir serve` at this address, such as grpc://127.0.0.1:4390 or grpc+tls://HOST:PORT
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    /// The server's token; the variable keeps it from other users of this machine
    #[arg(long, env = "WEIR_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Trust this PEM certificate instead of the system's
    #[arg(long, value_name = "FILE", requires = "server")]
    tls_ca: Option<PathBuf>,
    #[command(flatten)]
    rows: Rows,
}

enum Tables {
    Local(SessionContext),
    Remote(Client),
}

pub async fn sql(common: &Common, sql: Sql) -> Result<Exit> {
    let tables = match &sql.server {
        Some(url) => Tables::Remote(Client::connect(url, sql.token.as_deref(), sql.tls_ca.as_deref()).await?),
        None => {
            Tables::Local(common.engine(None)?.session(&Principal::local(), common.store(None)?.snapshot()?)?)
        }
    };
    let text = match sql.query {
        Some(text) => text,
        None if io::stdin().is_terminal() => return shell(&tables, &sql.rows).await,
        None => io::read_to_string(io::stdin()).map_err(Error::at("standard input"))?,
    };
    execute(&tables, &text, &sql.rows).await
}

impl Tables {
    /// One job for each statement of `text`, which plans and starts it when it is awaited.
    fn statements<'a>(
        &'a self,
        text: &'a str,
    ) -> Result<Vec<LocalBoxFuture<'a, Result<SendableRecordBatchStream>>>> {
        Ok(match self {
            Self::Local(session) => {
                let start = |statement| async move {
                    Ok(query::plan(session, text, statement).await?.execute_stream().await?)
                };
                query::statements(text)?.into_iter().map(|one| start(one).boxed_local()).collect()
            }
            Self::Remote(client) => {
                let start = |sql: String| async move { client.query(&sql).await };
                query::split(text)?.into_iter().map(|one| start(one).boxed_local()).collect()
            }
        })
    }

    fn tally(&self) -> Arc<Tally> {
        match self {
            Self::Local(session) => Tally::of(&session.task_ctx()),
            Self::Remote(_) => Arc::default(),
        }
    }

    /// What the shell completes.
    async fn names(&self) -> Result<BTreeSet<String>> {
        let engine = Engine::new(weir_server::registry(), None, None)?;
        let state = engine.session(&Principal::local(), Snapshot::default())?.state();
        let functions = state.scalar_functions().keys().chain(state.aggregate_functions().keys());
        let mut names: BTreeSet<String> = functions.chain(state.window_functions().keys()).cloned().collect();
        for job in self.statements(NAMES)? {
            for batch in job.await?.try_collect::<Vec<_>>().await? {
                let columns = batch.columns().iter().filter_map(|column| column.as_string_opt::<i32>());
                names.extend(columns.flatten().flatten().map(printing::tame));
            }
        }
        Ok(names)
    }
}

async fn execute(tables: &Tables, text: &str, rows: &Rows) -> Result<Exit> {
    let (statements, tally) = (tables.statements(text)?, tables.tally());
    if statements.is_empty() {
        return Err(Problem::new("the query is empty").into());
    }
    let mut printed = false;
    for statement in statements {
        let mut batches = statement.await?;
        if batches.schema().fields().is_empty() {
            continue;
        }
        if std::mem::replace(&mut printed, true) && rows.output.is_some() {
            return Err(Problem::new("--output takes the rows of one query").into());
        }
        let job = async {
            let mut printer = RowPrinter::new(rows, batches.schema())?;
            while let Some(batch) = batches.try_next().await? {
                printer.write(&batch)?;
            }
            printer.finish().map(|()| Exit::Done)
        };
        if progress::watch(Arc::clone(&tally), job).await? == Exit::Interrupted {
            return Ok(Exit::Interrupted);
        }
    }
    let totals = tally.take();
    printing::troubles(&totals);
    Ok(if totals.overall().rejected > 0 { Exit::Incomplete } else { Exit::Done })
}

async fn shell(tables: &Tables, rows: &Rows) -> Result<Exit> {
    let mut shell = Shell::open(tables.names().await?)?;
    note("End a statement with `;`. SHOW TABLES; lists the tables, Tab completes a name, and Ctrl-D leaves.");
    if matches!(tables, Tables::Local(_)) {
        note("Tables stay as they stood when the shell opened.");
    }
    while let Some(text) = shell.read()? {
        if let Err(error) = execute(tables, &text, rows).await {
            printing::error(&error);
        }
    }
    Ok(Exit::Done)
}
