//! The rows of `invoices` and `invoice_lines`.

use super::{Instant, Number};
use crate::record;

/// Values of `kind`.
pub mod kind {
    pub const INVOICE: &str = "invoice";
    pub const CREDIT_NOTE: &str = "credit_note";

    pub const FEE: &str = "fee";
    pub const USAGE: &str = "usage";
    pub const DISCOUNT: &str = "discount";
    pub const MINIMUM: &str = "minimum";
    pub const CAP: &str = "cap";
    pub const CREDIT: &str = "credit";
    pub const ADJUSTMENT: &str = "adjustment";
    pub const TAX: &str = "tax";
    pub const REFUND: &str = "refund";
}

record! {
    pub struct Invoice {
        /// Such as `INV-000001`.
        number: String,
        /// `invoice` or `credit_note`.
        kind: String,
        /// Who pays.
        account: String,
        /// The month in which the period starts, such as `2026-01`. A credit note has its invoice's.
        period: String,
        /// The period's first instant.
        period_start: Instant,
        /// The next period's first instant.
        period_end: Instant,
        /// Whose days the account uses.
        time_zone: String,
        /// An ISO 4217 code.
        currency: String,
        /// The places to which amounts are rounded.
        minor_unit: i64,
        /// The sum of the lines before tax.
        subtotal: Number,
        /// A fraction: 0.2 for 20%.
        tax_rate: Number,
        /// The tax on the subtotal.
        tax: Number,
        /// The sum of all lines. If negative, it is owed to the customer.
        total: Number,
        /// When it was issued.
        issued_at: Instant,
        /// That day, in the account's time zone.
        issue_date: String,
        /// When payment is due. Null for a credit note.
        due_date: Option<String>,
        /// The invoice that a credit note is for.
        credits: Option<String>,
        /// The `note` of `billing`, or a credit note's reason.
        note: Option<String>,
        /// As it was at issue, like all the details below.
        seller_name: Option<String>,
        /// The seller's postal address.
        seller_address: Option<String>,
        /// The seller's email address.
        seller_email: Option<String>,
        /// The seller's VAT number or the like.
        seller_tax_id: Option<String>,
        /// The customer's name, or else the account.
        customer_name: String,
        /// The customer's postal address.
        customer_address: Option<String>,
        /// The customer's email address.
        customer_email: Option<String>,
        /// The customer's VAT number or the like.
        customer_tax_id: Option<String>,
        /// The customer's id at Stripe.
        stripe_customer: Option<String>,
    }
}

record! {
    pub struct Line {
        /// The invoice or credit note.
        number: String,
        /// The line's place in it, from 1.
        line: i64,
        /// Who pays.
        account: String,
        /// The invoice's period.
        period: String,
        /// The invoice's currency.
        currency: String,
        /// `fee`, `usage`, `discount`, `minimum`, `cap`, `credit`, `adjustment`, `tax` or `refund`.
        kind: String,
        /// The period that an adjustment corrects.
        corrects: Option<String>,
        /// The `kind` of the line that an adjustment corrects.
        adjusts: Option<String>,
        /// For people.
        description: String,
        /// The plan that priced it.
        plan: Option<String>,
        /// The charge's name, or a credit's id.
        charge: Option<String>,
        /// The charge's meter.
        meter: Option<String>,
        /// The group's values of `by`, as a JSON object.
        dimensions: Option<String>,
        /// 0 for the allowance, and from 1 for prices.
        tier: Option<i64>,
        /// The start of the time that it is for.
        charge_start: Instant,
        /// The end of that time.
        charge_end: Instant,
        /// For fees and usage. An adjustment has the change.
        quantity: Option<Number>,
        /// What `quantity` counts.
        unit: Option<String>,
        /// The price of `per` units.
        unit_price: Option<Number>,
        /// How many units `unit_price` is for.
        per: Option<Number>,
        /// Rounded to the currency's minor unit.
        amount: Number,
    }
}

impl Line {
    /// Its kind, or that of the line which it corrects.
    pub fn nature(&self) -> &str {
        self.adjusts.as_deref().unwrap_or(&self.kind)
    }

    /// The period that it is for.
    pub fn covers(&self) -> &str {
        self.corrects.as_deref().unwrap_or(&self.period)
    }

    /// Equal for a line, its adjustments, and the same line in a later rating of its period.
    pub fn identity(&self) -> impl std::hash::Hash + Eq + use<'_> {
        let rate = (self.tier, self.unit_price, self.per);
        (self.nature(), &self.plan, &self.charge, &self.dimensions, rate, self.charge_start, self.charge_end)
    }
}
