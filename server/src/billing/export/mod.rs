//! Issued invoices, for other systems and for customers.

mod focus;
mod html;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Fields, Schema};
use datafusion::logical_expr::{ident, lit};
use weir_engine::{Problem, Result};
use weir_operators::billing::{Invoice, Line, Month, Record};

pub use self::focus::focus;
pub use self::html::Printer;
use super::{Desk, Document, INVOICES, LINES};

/// Amounts stay out, since a spreadsheet would add them up once for each line.
const REPEATED: &[&str] = &[
    "issue_date",
    "due_date",
    "credits",
    "tax_rate",
    "customer_name",
    "customer_address",
    "customer_email",
    "customer_tax_id",
];

impl Desk {
    /// The document with the number `which`, or a month's, in order.
    pub async fn documents(&self, which: &str, accounts: &[String]) -> Result<Vec<Document>> {
        let mut wanted = match which.parse::<Month>() {
            Ok(month) => ident("period").eq(lit(month.to_string())),
            Err(_) => ident("number").eq(lit(self.invoice(which).await?.number)),
        };
        if !accounts.is_empty() {
            wanted = wanted.and(ident("account").in_list(accounts.iter().map(lit).collect(), false));
        }
        let mut invoices: Vec<Invoice> = self.read(INVOICES, wanted.clone()).await?;
        let missing = accounts.iter().find(|account| invoices.iter().all(|each| each.account != **account));
        if invoices.is_empty() || missing.is_some() {
            let whom = missing.map(|account| format!(" to `{account}`")).unwrap_or_default();
            let problem = Problem::new(format!("nothing was issued{whom} for {which}"));
            return Err(problem
                .help("`weir bill show` lists invoices, and `weir bill close` issues them")
                .into());
        }
        invoices.sort_by(|a, b| (a.issued_at, &a.number).cmp(&(b.issued_at, &b.number)));
        let mut by_number = HashMap::<String, Vec<Line>>::new();
        for line in self.read::<Line>(LINES, wanted).await? {
            by_number.entry(line.number.clone()).or_default().push(line);
        }
        let with_lines = |invoice: Invoice| {
            let mut lines = by_number.remove(&invoice.number).unwrap_or_default();
            lines.sort_by_key(|line| line.line);
            Document { invoice, lines }
        };
        Ok(invoices.into_iter().map(with_lines).collect())
    }
}

/// A row for each line, with its invoice's dates and customer.
pub fn flat(documents: &[Document]) -> Result<RecordBatch> {
    let lines = Line::to_batch(documents.iter().flat_map(|document| &document.lines))?;
    let invoices = documents.iter().flat_map(|each| std::iter::repeat_n(&each.invoice, each.lines.len()));
    let invoices = Invoice::to_batch(invoices)?;
    let wanted = REPEATED.iter().map(|name| invoices.schema_ref().index_of(name));
    let invoices = invoices.project(&wanted.collect::<Result<Vec<_>, _>>()?)?;
    let fields: Fields =
        [&lines, &invoices].iter().flat_map(|part| part.schema_ref().fields()).cloned().collect();
    Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), [lines.columns(), invoices.columns()].concat())?)
}
