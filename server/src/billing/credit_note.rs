//! Gives back part or all of an invoice.

use datafusion::logical_expr::{ident, lit};
use weir_engine::{Error, Problem, Result};
use weir_operators::billing::{Calendar, Instant, Invoice, Line, Number, kind};

use super::issue::today;
use super::{Desk, Document, INVOICES};

pub async fn notes_for(desk: &Desk, number: &str) -> Result<Vec<Invoice>> {
    desk.read(INVOICES, ident("credits").eq(lit(number))).await
}

pub fn draft(
    invoice: Invoice,
    earlier: &[Invoice],
    amount: Option<Number>,
    reason: &str,
) -> Result<Document> {
    let Invoice { number, currency, .. } = &invoice;
    let places = invoice.minor_unit as u32;
    let credited = -earlier.iter().map(|note| note.subtotal).sum::<Number>();
    let left = invoice.subtotal - credited;
    if left <= Number::ZERO {
        return Err(Error::Refused(format!("{number} has nothing left to give back")));
    }
    let amount = amount.unwrap_or(left);
    if amount == Number::ZERO || amount > left || Number::ratio(&[amount], &[], places)? != amount {
        let message = format!("--amount must be above 0 and at most {} {currency}", left.with_places(places));
        return Err(Problem::new(message)
            .help(format!("it is before tax, and has up to {places} places"))
            .into());
    }
    let tax_so_far = Number::ratio(&[credited + amount, invoice.tax_rate], &[], places)?;
    let line = Line {
        kind: kind::REFUND.into(),
        description: format!("Credit for {number}: {reason}"),
        charge_start: invoice.period_start,
        charge_end: invoice.period_end,
        amount: -amount,
        ..Line::default()
    };
    let calendar = Calendar { zone: invoice.time_zone.parse().unwrap_or_default(), ..Calendar::default() };
    let now = Instant::now();
    let note = Invoice {
        kind: kind::CREDIT_NOTE.into(),
        subtotal: -amount,
        tax: -tax_so_far - earlier.iter().map(|note| note.tax).sum(),
        issued_at: now,
        issue_date: today(calendar, now).to_string(),
        due_date: None,
        credits: Some(number.clone()),
        note: Some(reason.to_owned()),
        ..invoice
    };
    Ok(Document::new(note, vec![line]))
}
