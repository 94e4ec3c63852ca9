//! An invoice as one printable page, which loads nothing from outside.

use chrono::NaiveDate;
use minijinja::{Environment, Value, context};
use weir_engine::config::Zone;
use weir_engine::{Error, Result};
use weir_operators::billing::{Calendar, Instant, Invoice, Line, Number, kind};

use crate::billing::Document;
use crate::billing::adjust::damaged;

/// Its ending turns escaping on.
const TEMPLATE: &str = "invoice.html";
const QUANTITY_PLACES: u32 = 4;

pub struct Printer(Environment<'static>);

fn broken(error: minijinja::Error) -> Error {
    Error::Internal(error.to_string())
}

impl Printer {
    pub fn new() -> Result<Self> {
        let mut templates = Environment::new();
        templates.add_template(TEMPLATE, include_str!("invoice.html")).map_err(broken)?;
        Ok(Self(templates))
    }

    pub fn page(&self, Document { invoice, lines }: &Document) -> Result<String> {
        let Zone(zone) = invoice.time_zone.parse().map_err(damaged)?;
        let style = Style { invoice, calendar: Calendar { zone, ..Calendar::default() } };
        let (tax, lines): (Vec<&Line>, Vec<&Line>) = lines.iter().partition(|line| line.kind == kind::TAX);
        let headed: Vec<(String, &Line)> =
            lines.into_iter().map(|line| (style.heading(line), line)).collect();
        let mut sections = Vec::new();
        for section in headed.chunk_by(|a, b| a.0 == b.0) {
            let lines: Result<Value> = section.iter().map(|(_, line)| style.line(line)).collect();
            sections.push(context! { heading => section[0].0.clone(), lines => lines? });
        }
        let party = |name: Option<&String>, [address, email, tax_id]: [&Option<String>; 3]| {
            context! { name => name.cloned(), address => address.clone(), email => email.clone(), tax_id => tax_id.clone() }
        };
        let Invoice { seller_address, seller_email, seller_tax_id, .. } = invoice;
        let Invoice { customer_address, customer_email, customer_tax_id, .. } = invoice;
        let is_owed = invoice.total < Number::ZERO;
        let values = context! {
            title => if invoice.kind == kind::CREDIT_NOTE { "Credit note" } else { "Invoice" },
            number => invoice.number.clone(),
            account => invoice.account.clone(),
            seller => party(invoice.seller_name.as_ref(), [seller_address, seller_email, seller_tax_id]),
            customer => party(Some(&invoice.customer_name), [customer_address, customer_email, customer_tax_id]),
            issued => day(invoice.issue_date.parse().ok()),
            due => invoice.due_date.as_ref().filter(|_| invoice.total > Number::ZERO).map(|due| day(due.parse().ok())),
            credits => invoice.credits.clone(),
            period => style.days(invoice.period_start, invoice.period_end),
            time_zone => invoice.time_zone.replace('_', " "),
            currency => invoice.currency.clone(),
            sections => Value::from_iter(sections),
            subtotal => style.money(invoice.subtotal),
            tax_label => tax.first().map(|line| line.description.clone()),
            tax => style.money(invoice.tax),
            total => style.money(invoice.total),
            is_owed => is_owed,
            balance => style.money(if is_owed { -invoice.total } else { invoice.total }),
            note => invoice.note.clone(),
        };
        self.0.get_template(TEMPLATE).and_then(|template| template.render(values)).map_err(broken)
    }
}

struct Style<'a> {
    invoice: &'a Invoice,
    calendar: Calendar,
}

impl Style<'_> {
    fn money(&self, amount: Number) -> String {
        grouped(amount, self.invoice.minor_unit as u32)
    }

    /// People expect the last day, where the tables have the next one's start.
    fn days(&self, start: Instant, end: Instant) -> String {
        match (self.calendar.day_of(start.0), self.calendar.day_of(end.0 - 1)) {
            (first, last) if first == last => day(first),
            (first, last) => format!("{} – {}", day(first), day(last)),
        }
    }

    fn heading(&self, line: &Line) -> String {
        let days = self.days(line.charge_start, line.charge_end);
        match line.kind.as_str() {
            kind::ADJUSTMENT => format!("Corrections for {days}"),
            kind::CREDIT => "Prepaid credit".into(),
            _ => days,
        }
    }

    fn line(&self, line: &Line) -> Result<Value> {
        // A cost-plus line's quantity is its amount before rounding, at the price 1.
        let is_money = line.unit.as_ref() == Some(&line.currency);
        let quantity = match line.quantity {
            Some(worth) if is_money && line.tier == Some(0) => {
                Some(self.money(Number::ratio(&[worth], &[], self.invoice.minor_unit as u32)?))
            }
            Some(quantity) if !is_money => {
                let short = Number::ratio(&[quantity], &[], QUANTITY_PLACES)?;
                Some(grouped(if short == Number::ZERO { quantity } else { short }, 0))
            }
            _ => None,
        };
        let unit = line.unit.as_deref().map(|unit| match (unit, quantity.as_deref()) {
            ("months" | "packages" | "units", Some("1")) => unit.trim_end_matches('s'),
            _ => unit,
        });
        let price = line.unit_price.filter(|_| !is_money && line.tier != Some(0));
        // The heading names the period.
        let said = format!("Correction for {}: ", line.covers());
        Ok(context! {
            number => line.line,
            description => line.description.strip_prefix(&said).unwrap_or(&line.description),
            unit => unit,
            quantity => quantity,
            price => price.map(|price| self.money(price)),
            per => line.per.filter(|per| price.is_some() && *per != Number::ONE).map(|per| grouped(per, 0)),
            amount => self.money(line.amount),
        })
    }
}

fn day(date: Option<NaiveDate>) -> String {
    date.map(|date| date.format("%-d %b %Y").to_string()).unwrap_or_default()
}

/// `−1,234.50`, with at least `places` places.
fn grouped(number: Number, places: u32) -> String {
    let mut text = Number(number.0.abs()).with_places(places);
    let whole = text.find('.').unwrap_or(text.len());
    for at in (1..whole).rev().filter(|at| (whole - at).is_multiple_of(3)) {
        text.insert(at, ',');
    }
    if number < Number::ZERO { format!("−{text}") } else { text }
}
