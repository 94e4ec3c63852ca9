//! `bill export` and `bill reconcile`.

use std::io::Write;
use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;
use clap::{Args, Subcommand};
use weir_engine::config::{ConfigPath, Zone};
use weir_engine::output::Format;
use weir_engine::store::Store;
use weir_engine::{Engine, Error, Problem, Result, Tally};
use weir_operators::billing::{Month, Number, Record};
use weir_operators::prices::Percent;
use weir_server::billing::export::{Printer, flat, focus};
use weir_server::billing::reconcile::{self, Comparison, MATCHES, Reconciliation};
use weir_server::billing::{Desk, Document, stripe};

use super::bill::{exit, print};
use crate::Exit;
use crate::arguments::Rows;
use crate::printing::{self, Draft, RowPrinter, count, note};

const DOCUMENTS_AT_ONCE: usize = 256;
const EVENT_COLUMNS: &[&str] = &["event_name", "account", "stripe_customer", "period", "billed_in", "value"];

#[derive(Subcommand)]
pub enum Export {
    /// Invoice lines with their customers and dates, as CSV
    Csv(Issued),
    /// The same, as Parquet
    Parquet(Issued),
    /// FOCUS 1.2, as CSV or by the extension of --output
    Focus(Issued),
    /// A printable page; for a month, one for each invoice in the folder --output
    Html(Issued),
    /// Send Stripe each meter's total, less what was already sent
    Stripe {
        /// A `stripe` connection of weir.yaml
        #[arg(default_value = "stripe")]
        connection: String,
        /// Only this one of its `events`; repeat it for several
        #[arg(long = "event", value_name = "NAME")]
        events: Vec<String>,
        /// Show the events, and neither record nor send them
        #[arg(long)]
        dry_run: bool,
        /// An unconfirmed event that you found at Stripe
        #[arg(long, value_name = "IDENTIFIER", num_args = 1..)]
        arrived: Vec<String>,
        /// An unconfirmed event that Stripe lacks, so that its usage is sent again
        #[arg(long, value_name = "IDENTIFIER", num_args = 1..)]
        lost: Vec<String>,
        #[command(flatten)]
        rows: Rows,
    },
}

#[derive(Args)]
pub struct Issued {
    /// An invoice's number, or a month
    #[arg(value_name = "NUMBER|MONTH")]
    which: String,
    /// Only this account; repeat it for several
    #[arg(long = "account", value_name = "NAME")]
    accounts: Vec<String>,
    /// Write here instead of standard output
    #[arg(long, short, value_name = "PATH")]
    output: Option<PathBuf>,
}

#[derive(Args)]
pub struct Reconcile {
    /// OpenAI's or Anthropic's cost export, or a table of day, model and cost
    #[arg(value_name = "FILE", required = true)]
    paths: Vec<String>,
    /// Compare only this provider's calls [default: the export's, or else all]
    #[arg(long)]
    provider: Option<String>,
    /// The difference that still matches; a cent always does
    #[arg(long, default_value = "1%")]
    tolerance: Percent,
    /// Whose days a plain table has [default: UTC]
    #[arg(long, value_name = "ZONE")]
    time_zone: Option<Zone>,
    /// A strftime pattern, for dates such as 03/04/2026
    #[arg(long, value_name = "PATTERN")]
    time_format: Option<String>,
    /// Whether numbers are written 1.234,5
    #[arg(long, value_name = "true|false")]
    decimal_comma: Option<bool>,
    #[command(flatten)]
    rows: Rows,
}

pub async fn export(engine: &Engine, store: &Store, command: Export) -> Result<Exit> {
    match command {
        Export::Csv(issued) => {
            issued.write_rows(engine, store, Some(Format::Csv), |_, some| flat(some)).await
        }
        Export::Parquet(issued) => {
            issued.write_rows(engine, store, Some(Format::Parquet), |_, some| flat(some)).await
        }
        Export::Focus(issued) => {
            let format =
                issued.output.as_ref().and_then(|path| path.extension()).is_none().then_some(Format::Csv);
            issued.write_rows(engine, store, format, focus).await
        }
        Export::Html(issued) => issued.write_pages(engine, store).await,
        Export::Stripe { connection, events, dry_run, arrived, lost, rows } => {
            send(engine, store, stripe::Request { connection, events, arrived, lost, dry_run }, &rows).await
        }
    }
}

impl Issued {
    async fn write_rows(
        self,
        engine: &Engine,
        store: &Store,
        format: Option<Format>,
        convert: fn(&Desk, &[Document]) -> Result<RecordBatch>,
    ) -> Result<Exit> {
        let desk = Desk::open(engine, store).await?;
        let documents = desk.documents(&self.which, &self.accounts).await?;
        let mut printer =
            RowPrinter::new(&Rows { format, output: self.output }, convert(&desk, &[])?.schema())?;
        for some in documents.chunks(DOCUMENTS_AT_ONCE) {
            printer.write(&convert(&desk, some)?)?;
        }
        printer.finish()?;
        note(format!("exported {}", count(documents.len() as u64, "document")));
        Ok(Exit::Done)
    }

    async fn write_pages(self, engine: &Engine, store: &Store) -> Result<Exit> {
        let documents = Desk::open(engine, store).await?.documents(&self.which, &self.accounts).await?;
        let printer = Printer::new()?;
        let write = |document: &Document, path: Option<&Path>| {
            let (mut destination, draft) = Draft::open(path)?;
            let page = printer.page(document)?;
            writeln!(destination, "{page}").map_err(Error::at(path.unwrap_or("standard output".as_ref())))?;
            draft.map_or(Ok(()), Draft::publish)
        };
        let is_month = self.which.parse::<Month>().is_ok();
        let is_folder =
            |path: &&Path| path.is_dir() || (is_month && path.extension().is_none_or(|end| end != "html"));
        let Some(folder) = self.output.as_deref().filter(is_folder) else {
            // One page with every customer's invoice would too easily go to one of them.
            let [document] = documents.as_slice() else {
                let problem = Problem::new(format!("{} has {} documents", self.which, documents.len()));
                return Err(problem.help("give one's number, or a folder as --output").into());
            };
            return write(document, self.output.as_deref()).map(|()| Exit::Done);
        };
        std::fs::create_dir_all(folder).map_err(Error::at(folder))?;
        for document in &documents {
            let name = document.invoice.number.replace(|c: char| !c.is_alphanumeric() && c != '-', "_");
            write(document, Some(&folder.join(name + ".html")))?;
        }
        note(format!("wrote {} to {}", count(documents.len() as u64, "page"), folder.display()));
        Ok(Exit::Done)
    }
}

async fn send(engine: &Engine, store: &Store, request: stripe::Request, rows: &Rows) -> Result<Exit> {
    let is_table = rows.format()? == Format::Table;
    let report = stripe::export(engine, store, &request).await?;
    let printed = match report.sent.is_empty() && is_table {
        true => Ok(()),
        false => print(rows, stripe::Event::to_batch(&report.sent)?, EVENT_COLUMNS),
    };
    let verb = if request.dry_run { "would send" } else { "sent" };
    note(format!("{verb} {}", count(report.sent.len() as u64, "event")));
    if let Some(first) = report.without_customer.first() {
        let accounts = count(report.without_customer.len() as u64, "account");
        note(format!("left out {accounts} with usage but no `stripe_customer`, such as {first}"));
    }
    for stripe::Event { value, event_name, account, period, .. } in &report.waiting {
        note(format!(
            "a correction of {value} {event_name} for {account} in {period} waits for usage to offset"
        ));
    }
    if report.unpriced > 0 {
        note(format!("the totals lack {} without a cost", count(report.unpriced, "call")));
    }
    report.question().into_iter().for_each(note);
    match report.failure() {
        Some(causes) => Err(Error::Refused(format!("{causes}\nThe next export sends what is missing."))),
        None => printed.map(|()| exit(report.unpriced > 0 || !report.overdue.is_empty())),
    }
}

pub async fn reconcile(engine: &Engine, store: &Store, arguments: Reconcile) -> Result<Exit> {
    let Reconcile { paths, provider, tolerance, time_zone, time_format, decimal_comma, rows } = arguments;
    if rows
        .output
        .as_ref()
        .is_some_and(|output| paths.iter().any(|path| ConfigPath::new(path).covers(output)))
    {
        return Err(Problem::new("--output would overwrite the export").into());
    }
    let tolerance = tolerance.into();
    let request = reconcile::Request { paths, provider, tolerance, time_zone, time_format, decimal_comma };
    let desk = Desk::open(engine, store).await?;
    let outcome = desk.reconcile(request).await;
    let read = Tally::of(&desk.session.task_ctx()).totals();
    printing::troubles(&read);
    let Reconciliation { rows: compared, provider, days: (first, last), is_by_model, untimed } = outcome?;

    let mut printer = RowPrinter::new(&rows, Comparison::schema())?;
    printer.write(&Comparison::to_batch(&compared)?)?;
    printer.finish()?;
    let total = |side: fn(&Comparison) -> Option<Number>| compared.iter().filter_map(side).sum::<Number>();
    let (ours, theirs) = (total(|row| row.ledger_cost), total(|row| row.provider_cost));
    let matching = compared.iter().filter(|row| row.status == MATCHES).count();
    note(format!(
        "{}, {first} to {last}: ledger {ours} USD, export {theirs} USD, difference {}; {matching} of {} match",
        provider.as_deref().unwrap_or("all providers"),
        ours - theirs,
        count(compared.len() as u64, "row"),
    ));
    if !is_by_model {
        note(
            "The export names no models, so whole days are compared. Download it grouped by line item or model.",
        );
    }
    if untimed > 0 {
        note(format!("left out {} without a time", count(untimed.unsigned_abs(), "call")));
    }
    Ok(exit(matching < compared.len() || read.overall().rejected > 0))
}
