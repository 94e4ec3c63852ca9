//! The billing sections of `weir.yaml`, as they are written.

use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;
use weir_engine::config::{OneOrMany, Zone};
use weir_engine::config_from_text;

use super::Named;
use super::number::Number;
use super::period::Day;
use crate::prices::Percent;

/// What all invoices share.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BillingConfig {
    /// Who issues the invoices.
    pub seller: Seller,
    /// Such as `20%`. Defaults to none.
    pub tax_rate: Option<Percent>,
    /// Days from issue until payment is due. Defaults to 30.
    pub due_days: Option<Days>,
    /// What an invoice's number starts with. Defaults to `INV-`.
    pub invoice_prefix: Option<String>,
    /// The same for a credit note. Defaults to `CN-`.
    pub credit_note_prefix: Option<String>,
    /// Text for every invoice, such as how to pay.
    pub note: Option<String>,
    /// Tables or queries whose rows are added to the lists of these names.
    pub import: Import,
    /// The parts of a budget at which an alert fires. Defaults to `[80%, 100%]`.
    pub alert_at: Option<OneOrMany<Percent>>,
    /// The part of a budget from which an account's state is `degrade`. Defaults to `80%`.
    pub degrade_at: Option<Percent>,
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Seller {
    /// The legal name.
    pub name: Option<String>,
    /// The postal address, on as many lines as it needs.
    pub address: Option<String>,
    /// Where to write about an invoice.
    pub email: Option<String>,
    /// A VAT number or the like.
    pub tax_id: Option<String>,
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Import {
    /// A table's name or a query, with the keys of `subscriptions` as columns.
    pub subscriptions: Option<String>,
    /// The same for `customers`.
    pub customers: Option<String>,
    /// The same for `credits`.
    pub credits: Option<String>,
}

/// What can be charged for, by name. `model_cost` is built in.
#[derive(Debug, Default, Deserialize, JsonSchema)]
pub struct Meters(pub Named<MeterConfig>);

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct MeterConfig {
    /// A stored table with `account` and `event_time`. Defaults to `usage`, or with `event` to `usage_events`.
    pub table: Option<String>,
    /// Counts only the rows whose `meter` is this.
    pub event: Option<String>,
    /// Counts only the rows for which this SQL is true.
    #[serde(rename = "where")]
    pub filter: Option<String>,
    /// SQL for what is measured. Defaults to `quantity`.
    pub value: Option<String>,
    /// `sum` (the default), `count`, `unique`, `max` or `latest`.
    pub aggregate: Aggregate,
    /// Names, each with SQL, by which charges can match or split rows.
    pub dimensions: Named<String>,
    /// A word for the invoice, such as `tokens`. Defaults to `units`.
    pub unit: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Aggregate {
    #[default]
    Sum,
    Count,
    Unique,
    Max,
    Latest,
}

/// What customers pay, by name.
#[derive(Debug, Default, Deserialize, JsonSchema)]
pub struct Plans(pub Named<PlanConfig>);

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PlanConfig {
    /// An ISO 4217 code, such as `USD`.
    pub currency: String,
    /// The places to round to. Defaults to the currency's own.
    pub minor_unit: Option<u32>,
    /// Units of the currency for one US dollar.
    pub usd_rate: Option<Number>,
    /// What each period costs before any usage.
    pub fee: Option<Number>,
    /// The prices of meters.
    pub charges: Option<Vec<ChargeConfig>>,
    /// What comes off the fee and all charges, such as `10%`.
    pub discount: Option<Percent>,
    /// The least that a period costs.
    pub minimum: Option<Number>,
    /// The most that a period costs.
    pub cap: Option<Number>,
    /// The spend in a period at which the account's state becomes `deny`.
    pub budget: Option<Number>,
    /// Whether the account may spend no more than its credits.
    #[serde(default)]
    pub prepaid: bool,
    /// Later versions, in order of date. Each keeps the keys that it does not give.
    #[serde(default)]
    pub changes: Vec<Change>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Change {
    /// The version's first day, in each account's time zone.
    pub from: Day,
    /// The new exchange rate.
    pub usd_rate: Option<Number>,
    /// The new fee.
    pub fee: Option<Number>,
    /// Replaces all the charges.
    pub charges: Option<Vec<ChargeConfig>>,
    /// The new discount.
    pub discount: Option<Percent>,
    /// The new minimum.
    pub minimum: Option<Number>,
    /// The new cap.
    pub cap: Option<Number>,
    /// The new budget.
    pub budget: Option<Number>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ChargeConfig {
    /// What is charged for.
    pub meter: String,
    /// Its name on the invoice. Defaults to the meter's.
    pub name: Option<String>,
    /// Takes only rows whose dimensions have these values. A row goes to the first charge that takes it.
    #[serde(default, rename = "match")]
    pub matching: Named<OneOrMany<String>>,
    /// Dimensions to split by. Each group has its own allowance and tiers.
    #[serde(default)]
    pub by: OneOrMany<String>,
    /// How much is free in each period. With `cost_plus`, in the plan's currency.
    pub included: Option<Number>,
    /// One price for every unit.
    pub unit_price: Option<Number>,
    /// Tiers, each of which prices the units that fall in it.
    pub graduated: Option<Vec<Tier>>,
    /// Tiers, of which the one that the total reaches prices every unit.
    pub volume: Option<Vec<Tier>>,
    /// A price for each block of units that is begun.
    pub package: Option<Package>,
    /// What a cost in US dollars is multiplied by: 1.2 adds a fifth.
    pub cost_plus: Option<Number>,
    /// How many units a `unit_price` is for. Defaults to 1.
    pub per: Option<Number>,
    /// What comes off this charge, such as `10%`.
    pub discount: Option<Percent>,
    /// The least that this charge costs in a period.
    pub minimum: Option<Number>,
    /// The most that it costs.
    pub cap: Option<Number>,
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tier {
    /// Where the tier ends, counted after the allowance. The last tier has none.
    pub up_to: Option<Number>,
    /// The price in this tier.
    pub unit_price: Number,
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Package {
    /// The units in a package.
    pub size: Number,
    /// What one costs.
    pub price: Number,
}

/// Details for invoices. An account needs none.
#[derive(Debug, Default, Deserialize, JsonSchema)]
pub struct Customers(pub Vec<Customer>);

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Customer {
    /// The `account` of its usage.
    pub account: String,
    /// The legal name. Defaults to the account.
    pub name: Option<String>,
    /// The postal address.
    pub address: Option<String>,
    /// Where invoices go.
    pub email: Option<String>,
    /// A VAT number or the like.
    pub tax_id: Option<String>,
    /// Replaces that of `billing`.
    pub tax_rate: Option<Percent>,
    /// Replaces that of `billing`.
    pub due_days: Option<Days>,
    /// Its id at Stripe.
    pub stripe_customer: Option<String>,
}

/// Which account is on which plan, and when.
#[derive(Debug, Default, Deserialize, JsonSchema)]
pub struct Subscriptions(pub Vec<SubscriptionConfig>);

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SubscriptionConfig {
    /// The `account` of its usage.
    pub account: String,
    /// One of `plans`.
    pub plan: String,
    /// The first day. It ends the account's earlier subscription.
    pub start: Day,
    /// The first day that it no longer covers.
    pub end: Option<Day>,
    /// The day of the month on which the account's periods start. Defaults to 1.
    pub anchor_day: Option<Days>,
    /// Whose days the account uses. Defaults to UTC.
    pub time_zone: Option<Zone>,
    /// Replaces the plan's.
    pub discount: Option<Percent>,
    /// Replaces the plan's.
    pub budget: Option<Number>,
}

/// Prepaid or granted money, which pays an account's charges.
#[derive(Debug, Default, Deserialize, JsonSchema)]
pub struct Credits(pub Vec<CreditConfig>);

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CreditConfig {
    /// Whose it is.
    pub account: String,
    /// Its name on invoices, unique in the account. Defaults to `start`.
    pub id: Option<String>,
    /// In the account's currency.
    pub amount: Number,
    /// It pays from the period that holds this day.
    pub start: Day,
    /// The first day whose usage it no longer pays for.
    pub expires: Option<Day>,
}

/// Read from text, as every cell of an imported row is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Days(pub u16);

impl FromStr for Days {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self).map_err(|_| format!("`{text}` is not a whole number of days"))
    }
}

config_from_text!(Days);
