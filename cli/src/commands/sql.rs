//! `sql`, and its shell.

use std::io::{self, IsTerminal};

use datafusion::prelude::SessionContext;
use futures::TryStreamExt;
use rustyline::error::ReadlineError;
use weir_engine::{Engine, Error, Principal, Problem, Result, Tally};
use weir_server::query;

use crate::arguments::{Common, Rows};
use crate::printing::{self, RowPrinter, note};
use crate::{Exit, progress};

pub async fn sql(common: &Common, query: Option<String>, rows: &Rows) -> Result<Exit> {
    let engine = common.engine(None)?;
    let text = match query {
        Some(text) => text,
        None if io::stdin().is_terminal() => return shell(common, &engine, rows).await,
        None => io::read_to_string(io::stdin()).map_err(Error::at("standard input"))?,
    };
    execute(&engine.session(&Principal::local(), common.store().snapshot()?)?, &text, rows).await
}

async fn execute(session: &SessionContext, text: &str, rows: &Rows) -> Result<Exit> {
    let statements = query::statements(text)?;
    if statements.is_empty() {
        return Err(Problem::new("the query is empty").into());
    }
    let tally = Tally::of(&session.task_ctx());
    let mut printed = false;
    for statement in statements {
        let mut batches = query::plan(session, text, statement).await?.execute_stream().await?;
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
        if progress::watch(Tally::of(&session.task_ctx()), job).await? == Exit::Interrupted {
            return Ok(Exit::Interrupted);
        }
    }
    let totals = tally.take();
    printing::troubles(&totals);
    Ok(if totals.overall().rejected > 0 { Exit::Incomplete } else { Exit::Done })
}

async fn shell(common: &Common, engine: &Engine, rows: &Rows) -> Result<Exit> {
    let failed = |error: ReadlineError| Error::Refused(format!("cannot read the terminal: {error}"));
    let mut editor = rustyline::DefaultEditor::new().map_err(failed)?;
    let session = engine.session(&Principal::local(), common.store().snapshot()?)?;
    note(
        "End a statement with `;`. SHOW TABLES; lists the tables as they stood when the shell opened. Ctrl-D leaves.",
    );
    let mut text = String::new();
    loop {
        match editor.readline(if text.is_empty() { "weir> " } else { "   -> " }) {
            Ok(line)
                if text.is_empty()
                    && matches!(line.trim().trim_end_matches(';'), "exit" | "quit" | "\\q") =>
            {
                break;
            }
            Ok(line) if text.is_empty() && line.trim().is_empty() => {}
            Ok(line) => text += &(line + "\n"),
            Err(ReadlineError::Interrupted) => text.clear(),
            Err(ReadlineError::Eof) => break,
            Err(error) => return Err(failed(error)),
        }
        if text.trim_end().ends_with(';') {
            editor.add_history_entry(text.trim_end()).map_err(failed)?;
            if let Err(error) = execute(&session, &std::mem::take(&mut text), rows).await {
                printing::error(&error);
            }
        }
    }
    Ok(Exit::Done)
}
