//! `bill`.

use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Subcommand};
use datafusion::logical_expr::{ident, lit};
use futures::TryStreamExt;
use weir_engine::Result;
use weir_engine::output::Format;
use weir_operators::billing::{Invoice, Line, Month, Number, Record};
use weir_server::billing::{Blocker, Books, Cause, Desk, Draft, INVOICES, LINES};

use super::bill_export::{Export, Reconcile, export, reconcile};
use crate::Exit;
use crate::arguments::{Common, Rows};
use crate::printing::{RowPrinter, count, note};

const ACCOUNTS_NAMED: usize = 5;
const BLOCKERS_SHOWN: usize = 20;

/// What a table for people shows. The other formats have every column.
const INVOICE_COLUMNS: &[&str] =
    &["number", "account", "period", "currency", "subtotal", "tax", "total", "due_date"];
const LINE_COLUMNS: &[&str] = &["line", "description", "quantity", "unit", "unit_price", "per", "amount"];

#[derive(Subcommand)]
pub enum Bill {
    /// Show the invoices that `close` would issue, and what blocks them
    Preview {
        #[command(flatten)]
        scope: Scope,
        /// Show their lines
        #[arg(long)]
        lines: bool,
        #[command(flatten)]
        rows: Rows,
    },
    /// Issue a month's invoices; repeating it changes nothing
    Close {
        #[command(flatten)]
        scope: Scope,
        #[command(flatten)]
        rows: Rows,
    },
    /// List invoices, or one invoice's lines
    Show {
        /// An invoice's number, or a month
        #[arg(value_name = "NUMBER|MONTH")]
        which: Option<String>,
        /// Only this account; repeat it for several
        #[arg(long = "account", value_name = "NAME")]
        accounts: Vec<String>,
        /// Show their lines
        #[arg(long)]
        lines: bool,
        #[command(flatten)]
        rows: Rows,
    },
    /// List the calls or events behind an invoice's line, with their rates and places in the logs
    Explain {
        /// The invoice
        number: String,
        /// The line, from 1
        line: u32,
        #[command(flatten)]
        rows: Rows,
    },
    /// Put on record that something which blocks a month is accepted
    Waive {
        #[command(flatten)]
        scope: Scope,
        /// unpriced, untimed, conflicting, unassigned, unsubscribed, unmatched, rejects or unread
        cause: Cause,
        /// Why, for the record
        #[arg(long, value_parser = NonEmptyStringValueParser::new())]
        reason: String,
    },
    /// Issue a credit note for an invoice
    Credit {
        /// The invoice
        number: String,
        /// How much to give back, before tax [default: all that is left]
        #[arg(long)]
        amount: Option<Number>,
        /// Why, for the customer
        #[arg(long, value_parser = NonEmptyStringValueParser::new())]
        reason: String,
        #[command(flatten)]
        rows: Rows,
    },
    /// Write issued invoices as CSV, Parquet, FOCUS or HTML, or send usage to Stripe
    #[command(subcommand)]
    Export(Export),
    /// Compare the ledger with a provider's cost export, by day and model
    Reconcile(Reconcile),
}

#[derive(Args)]
pub struct Scope {
    /// The month in which the period starts, such as 2026-01
    month: Month,
    /// Only this account; repeat it for several
    #[arg(long = "account", value_name = "NAME")]
    accounts: Vec<String>,
}

pub async fn bill(common: &Common, command: Bill) -> Result<Exit> {
    let (engine, store) = (common.engine(None)?, common.store(None)?);
    match command {
        Bill::Export(what) => export(&engine, &store, what).await,
        Bill::Reconcile(arguments) => reconcile(&engine, &store, arguments).await,
        Bill::Preview { scope, lines, rows } => {
            let draft =
                Draft::new(&Desk::open(&engine, &store).await?, &store, scope.month, &scope.accounts).await?;
            let documents = draft.documents.iter();
            match lines {
                true => {
                    print_lines(&rows, Line::to_batch(documents.flat_map(|each| &each.lines))?, &["account"])?
                }
                false => print(
                    &rows,
                    Invoice::to_batch(documents.map(|each| &each.invoice))?,
                    &INVOICE_COLUMNS[1..7],
                )?,
            }
            summarise(&draft, scope.month, "drafted");
            // That a month is still running is no fault in a preview.
            Ok(exit(draft.blocked.values().flatten().any(|blocker| blocker.cause != Cause::Open)))
        }
        Bill::Close { scope, rows } => {
            rows.format()?;
            let draft = Books::open(&engine, &store).await?.close(scope.month, &scope.accounts).await?;
            if !draft.documents.is_empty() || rows.format()? != Format::Table {
                print(
                    &rows,
                    Invoice::to_batch(draft.documents.iter().map(|each| &each.invoice))?,
                    INVOICE_COLUMNS,
                )?;
            }
            summarise(&draft, scope.month, "issued");
            Ok(exit(!draft.blocked.is_empty()))
        }
        Bill::Show { which, accounts, lines, rows } => {
            let desk = Desk::open(&engine, &store).await?;
            match which.map(|text| text.parse::<Month>().map_err(|_| text)).transpose() {
                Ok(month) => list(&desk, month, &accounts, lines, &rows).await,
                Err(number) => show(&desk, &number, &rows).await,
            }
        }
        Bill::Explain { number, line, rows } => {
            explain(&Desk::open(&engine, &store).await?, &number, line, &rows).await
        }
        Bill::Waive { scope: Scope { month, accounts }, cause, reason } => {
            let waivers = Books::open(&engine, &store).await?.waive(month, cause, &accounts, &reason).await?;
            match waivers.len() {
                0 => note(format!("nothing is blocked in {month} as {cause}")),
                made => note(format!("recorded {} in bill_waivers", count(made as u64, "waiver"))),
            }
            Ok(Exit::Done)
        }
        Bill::Credit { number, amount, reason, rows } => {
            rows.format()?;
            let (issued, is_new) =
                Books::open(&engine, &store).await?.credit(&number, amount, &reason).await?;
            print(&rows, Invoice::to_batch([&issued])?, &INVOICE_COLUMNS[..7])?;
            note(format!("{} {}", if is_new { "issued" } else { "nothing new: this is" }, issued.number));
            Ok(Exit::Done)
        }
    }
}

pub(super) fn exit(is_blocked: bool) -> Exit {
    if is_blocked { Exit::Incomplete } else { Exit::Done }
}

async fn list(
    desk: &Desk,
    month: Option<Month>,
    accounts: &[String],
    lines: bool,
    rows: &Rows,
) -> Result<Exit> {
    let mut wanted = month.map_or(lit(true), |month| ident("period").eq(lit(month.to_string())));
    if !accounts.is_empty() {
        wanted = wanted.and(ident("account").in_list(accounts.iter().map(lit).collect(), false));
    }
    if lines {
        let mut lines: Vec<Line> = desk.read(LINES, wanted).await?;
        lines.sort_by(|a, b| (&a.number, a.line).cmp(&(&b.number, b.line)));
        print_lines(rows, Line::to_batch(&lines)?, &["number", "account"])?;
    } else {
        let mut invoices: Vec<Invoice> = desk.read(INVOICES, wanted).await?;
        invoices.sort_by(|a, b| (a.issued_at, &a.number).cmp(&(b.issued_at, &b.number)));
        print(rows, Invoice::to_batch(&invoices)?, INVOICE_COLUMNS)?;
    }
    Ok(Exit::Done)
}

async fn show(desk: &Desk, number: &str, rows: &Rows) -> Result<Exit> {
    let invoice = desk.invoice(number).await?;
    let Invoice { customer_name, period, issue_date, currency, .. } = &invoice;
    note(format!("{number} to {customer_name} for {period}, issued on {issue_date}"));
    print_lines(rows, Line::to_batch(&desk.lines_of(number).await?)?, &[])?;
    let due = invoice.due_date.iter().map(|day| format!(", due on {day}")).collect::<String>();
    note(format!("total {} {currency}{due}", invoice.total.with_places(invoice.minor_unit as u32)));
    Ok(Exit::Done)
}

async fn explain(desk: &Desk, number: &str, line: u32, rows: &Rows) -> Result<Exit> {
    let explanation = desk.explain(number, line.into()).await?;
    note(format!("{number} line {line}: {}", explanation.line.description));
    explanation.notes.iter().for_each(|text| note(format!("  {text}")));
    let Some(behind) = explanation.rows else {
        return print_lines(rows, Line::to_batch(&explanation.related)?, &[]).map(|()| Exit::Done);
    };
    for other in explanation.related.iter().filter(|other| other.line != explanation.line.line) {
        note(format!("  line {} is for the same rows: {}", other.line, other.description));
    }
    let mut batches = behind.execute_stream().await?;
    let mut printer = RowPrinter::new(rows, batches.schema())?;
    while let Some(batch) = batches.try_next().await? {
        printer.write(&batch)?;
    }
    printer.finish().map(|()| Exit::Done)
}

fn print_lines(rows: &Rows, lines: RecordBatch, first: &[&str]) -> Result<()> {
    print(rows, lines, &[first, LINE_COLUMNS].concat())
}

pub(super) fn print(rows: &Rows, mut batch: RecordBatch, for_people: &[&str]) -> Result<()> {
    if rows.format()? == Format::Table {
        let columns = for_people.iter().map(|name| batch.schema_ref().index_of(name));
        batch = batch.project(&columns.collect::<Result<Vec<_>, _>>()?)?;
    }
    let mut printer = RowPrinter::new(rows, batch.schema())?;
    printer.write(&batch)?;
    printer.finish()
}

fn summarise(draft: &Draft, month: Month, verb: &str) {
    let others = [(draft.closed_before, "closed before"), (draft.blocked.len(), "blocked")];
    let others = others.iter().filter(|(accounts, _)| *accounts > 0);
    let others: String =
        others.map(|(accounts, state)| format!(", {} {state}", count(*accounts as u64, "account"))).collect();
    note(format!("{month}: {} {verb}{others}", count(draft.documents.len() as u64, "invoice")));
    if let Some((accounts, first)) = draft.left_open {
        note(format!(
            "  earlier periods are still open for {}, from {first}",
            count(accounts as u64, "account")
        ));
    }
    let mut by_blocker = BTreeMap::<&Blocker, Vec<&str>>::new();
    for (account, blockers) in &draft.blocked {
        blockers.iter().for_each(|blocker| by_blocker.entry(blocker).or_default().push(account));
    }
    let by_blocker = Vec::from_iter(by_blocker);
    for group in by_blocker.chunk_by(|(a, _), (b, _)| a.cause == b.cause) {
        for (blocker, accounts) in group.iter().take(BLOCKERS_SHOWN) {
            let more = accounts.len().checked_sub(ACCOUNTS_NAMED).filter(|more| *more > 0);
            let more = more.map(|more| format!(" and {more} more")).unwrap_or_default();
            note(format!(
                "  {blocker}; blocks {}{more}",
                accounts[..accounts.len().min(ACCOUNTS_NAMED)].join(", ")
            ));
        }
        if group.len() > BLOCKERS_SHOWN {
            note(format!("  and {} more like those", group.len() - BLOCKERS_SHOWN));
        }
        let cause = group[0].0.cause;
        note(format!("    help: {}", cause.remedy()));
        if cause.can_be_waived() {
            let whose = if cause.is_shared() { "" } else { " --account NAME" };
            note(format!("    or accept it: weir bill waive {month} {cause}{whose} --reason TEXT"));
        }
    }
}
