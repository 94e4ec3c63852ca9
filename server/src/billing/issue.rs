//! Makes lines into an invoice.

use chrono::{Days, NaiveDate};
use weir_operators::billing::{
    Account, BillingConfig, Calendar, Instant, Invoice, Line, Month, Number, TooLarge, kind,
};

#[derive(Debug)]
pub struct Document {
    pub invoice: Invoice,
    pub lines: Vec<Line>,
}

impl Document {
    /// It has no number yet.
    pub(super) fn invoice(
        billing: &BillingConfig,
        account: &Account,
        month: Month,
        lines: Vec<Line>,
        now: Instant,
    ) -> Result<Self, TooLarge> {
        let Account { calendar, currency, customer, .. } = account;
        let ((start, end), today) = (calendar.bounds(month), today(*calendar, now));
        let (subtotal, tax_rate) = (lines.iter().map(|line| line.amount).sum(), billing.tax_rate(customer));
        let seller = billing.seller.clone();
        let invoice = Invoice {
            kind: kind::INVOICE.into(),
            account: account.name.clone(),
            period: month.to_string(),
            period_start: Instant(start),
            period_end: Instant(end),
            time_zone: calendar.zone.name().into(),
            currency: currency.code.clone(),
            minor_unit: currency.minor_unit.into(),
            subtotal,
            tax_rate,
            tax: Number::ratio(&[subtotal, tax_rate], &[], currency.minor_unit)?,
            issued_at: now,
            issue_date: today.to_string(),
            due_date: today
                .checked_add_days(Days::new(billing.due_days(customer).into()))
                .map(|day| day.to_string()),
            note: billing.note.clone(),
            seller_name: seller.name,
            seller_address: seller.address,
            seller_email: seller.email,
            seller_tax_id: seller.tax_id,
            customer_name: customer.name.clone().unwrap_or_else(|| account.name.clone()),
            customer_address: customer.address.clone(),
            customer_email: customer.email.clone(),
            customer_tax_id: customer.tax_id.clone(),
            stripe_customer: customer.stripe_customer.clone(),
            ..Invoice::default()
        };
        Ok(Self::new(invoice, lines))
    }

    /// Adds the tax to the lines and to the total.
    pub(super) fn new(mut invoice: Invoice, mut lines: Vec<Line>) -> Self {
        invoice.total = invoice.subtotal + invoice.tax;
        lines.extend((invoice.tax != Number::ZERO).then(|| Line {
            kind: kind::TAX.into(),
            description: format!("Tax at {}", invoice.tax_rate.as_percentage()),
            charge_start: invoice.period_start,
            charge_end: invoice.period_end,
            amount: invoice.tax,
            ..Line::default()
        }));
        for (line, place) in lines.iter_mut().zip(1..) {
            line.line = place;
            line.account.clone_from(&invoice.account);
            line.period.clone_from(&invoice.period);
            line.currency.clone_from(&invoice.currency);
        }
        Self { invoice, lines }
    }

    pub(super) fn give_number(&mut self, prefix: &str, count: usize) {
        self.invoice.number = format!("{prefix}{count:06}");
        self.lines.iter_mut().for_each(|line| line.number.clone_from(&self.invoice.number));
    }
}

pub(super) fn today(calendar: Calendar, now: Instant) -> NaiveDate {
    calendar.day_of(now.0).unwrap_or_default()
}
