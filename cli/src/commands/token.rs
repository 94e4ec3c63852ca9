//! `token`.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray, TimestampSecondArray};
use chrono::{DateTime, NaiveDate, Utc};
use clap::Subcommand;
use datafusion::sql::TableReference;
use weir_engine::config::Duration;
use weir_engine::{Principal, Result};
use weir_server::access::{AUDIT, Grant, Token, Tokens};

use crate::Exit;
use crate::arguments::{Common, Rows};
use crate::printing::{RowPrinter, line, note};

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Print a new token, once
    Create {
        name: String,
        /// Confine it to this account's rows, without provider cost
        #[arg(long)]
        account: Option<String>,
        /// All that it may use: tables, a table's name, ingest, ingest:SOURCE, metrics, connection:NAME [default: tables]
        #[arg(long, value_name = "GRANTS", value_delimiter = ',')]
        allow: Vec<Grant>,
        /// A length of time such as 30d, a date in UTC, or an RFC 3339 time [default: never]
        #[arg(long, value_name = "WHEN", value_parser = expiry)]
        expires: Option<DateTime<Utc>>,
    },
    /// Show the tokens, without their secrets
    List {
        #[command(flatten)]
        rows: Rows,
    },
    /// End a token at once, along with its running queries
    Revoke { name: String },
}

fn expiry(text: &str) -> Result<DateTime<Utc>, String> {
    let later = text.parse().ok().map(|Duration(length)| Utc::now() + length);
    let day = || Some(text.parse::<NaiveDate>().ok()?.and_time(Default::default()).and_utc());
    later
        .or_else(day)
        .or_else(|| text.parse().ok())
        .ok_or("write 30d, 2027-03-01 or 2027-03-01T12:00:00Z".into())
}

pub fn token(common: &Common, command: TokenCommand) -> Result<Exit> {
    let tokens = Tokens::of(&common.store(None)?);
    match command {
        TokenCommand::Create { name, account, allow, expires } => {
            let token = Token::new(&name, account, allow.into_iter().collect(), expires)?;
            let engine = common.engine(None)?;
            let session = engine.session(&Principal::local(), common.store(None)?.snapshot()?)?;
            line(tokens.create(&token)?)?;
            note(format!("`{name}` may use: {}. Its token is not shown again.", token.grants_as_text()));
            for grant in &token.grants {
                if let Grant::Connection(name) = grant
                    && engine.connections().all(|(known, _)| known != name)
                {
                    note(format!("warning: weir.yaml has no connection `{name}` yet"));
                }
                if let Grant::Table(table) = grant
                    && table != AUDIT
                    && !session.table_exist(TableReference::bare(table.as_str()))?
                {
                    note(format!(
                        "warning: there is no table `{table}` yet; a connection is `connection:{table}`"
                    ));
                }
            }
        }
        TokenCommand::List { rows } => {
            let batch = table(&tokens.list()?)?;
            let mut printer = RowPrinter::new(&rows, batch.schema())?;
            printer.write(&batch)?;
            printer.finish()?;
        }
        TokenCommand::Revoke { name } => {
            tokens.revoke(&name)?;
            note(format!("revoked `{name}`"));
        }
    }
    Ok(Exit::Done)
}

fn table(tokens: &[Token]) -> Result<RecordBatch> {
    let text = |get: fn(&Token) -> Option<String>| -> ArrayRef {
        Arc::new(StringArray::from_iter(tokens.iter().map(get)))
    };
    let time = |get: fn(&Token) -> Option<DateTime<Utc>>| -> ArrayRef {
        let seconds = tokens.iter().map(|token| Some(get(token)?.timestamp()));
        Arc::new(TimestampSecondArray::from_iter(seconds).with_timezone("UTC"))
    };
    Ok(RecordBatch::try_from_iter([
        ("name", text(|token| Some(token.name.clone()))),
        ("account", text(|token| token.account.clone())),
        ("allow", text(|token| Some(token.grants_as_text()))),
        ("created_at", time(|token| Some(token.created_at))),
        ("expires_at", time(|token| token.expires_at)),
        ("status", text(|token| Some(if token.is_expired() { "expired" } else { "active" }.into()))),
    ])?)
}
