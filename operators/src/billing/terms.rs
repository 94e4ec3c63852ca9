//! Everything that `weir.yaml` agrees with customers, checked.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use chrono::NaiveDate;
use datafusion::prelude::SessionContext;
use indexmap::IndexSet;
use weir_engine::{Engine, Error, Problem, Result};

use super::Named;
use super::account::{Account, Credit, Subscription};
use super::config::{
    BillingConfig, CreditConfig, Credits, Customer, Customers, Days, Meters, Plans, SubscriptionConfig,
    Subscriptions,
};
use super::import::add_each;
use super::meter::{MODEL_COST, Meter};
use super::number::Number;
use super::period::Calendar;
use super::plan::Plan;

const FOUR_FIFTHS: Number = Number(Number::ONE.0 / 5 * 4);

#[derive(Debug)]
pub struct Terms {
    pub billing: BillingConfig,
    pub meters: Named<Meter>,
    /// Those that have a subscription.
    pub accounts: BTreeMap<String, Account>,
}

struct Builder {
    plans: Named<Arc<Plan>>,
    accounts: BTreeMap<String, Account>,
    /// The anchor day and time zone that each account's subscriptions have stated.
    stated: HashMap<String, (Option<Days>, Option<chrono_tz::Tz>)>,
}

impl Terms {
    /// `session` runs the imports.
    pub async fn load(engine: &Engine, session: &SessionContext) -> Result<Self> {
        let billing = engine.section("billing", check_billing)?;
        let mut meters = engine.section("meters", |Meters(configs)| Ok(Meter::all(configs)))?;
        let plans = engine.section("plans", |Plans(configs)| plans(configs, &mut meters))?;
        let mut builder = Builder { plans, accounts: BTreeMap::new(), stated: HashMap::new() };
        let import = &billing.import;
        let subscribe = |config| builder.subscribe(config);
        add_each(
            engine,
            session,
            "subscriptions",
            &import.subscriptions,
            |Subscriptions(all)| all,
            subscribe,
        )
        .await?;
        engine.section("customers", |Customers(all)| builder.check_subscribed(&all))?;
        let describe = |customer| builder.describe(customer);
        add_each(engine, session, "customers", &import.customers, |Customers(all)| all, describe).await?;
        let grant = |config| builder.grant(config);
        add_each(engine, session, "credits", &import.credits, |Credits(all)| all, grant).await?;
        builder.accounts.values_mut().for_each(put_in_order);
        Ok(Self { billing, meters, accounts: builder.accounts })
    }

    /// The table of model calls, whose costs give the margin.
    pub fn calls_table(&self) -> &str {
        &self.meters[MODEL_COST].table
    }

    /// The tables that plans charge for.
    pub fn charged_tables(&self) -> IndexSet<&str> {
        self.meters.values().filter(|meter| meter.is_charged).map(|meter| meter.table.as_str()).collect()
    }

    /// An account without a subscription has calendar months in UTC.
    pub fn calendar(&self, account: &str) -> Calendar {
        self.accounts.get(account).map(|account| account.calendar).unwrap_or_default()
    }
}

impl BillingConfig {
    pub fn invoice_prefix(&self) -> &str {
        self.invoice_prefix.as_deref().unwrap_or("INV-")
    }

    pub fn credit_note_prefix(&self) -> &str {
        self.credit_note_prefix.as_deref().unwrap_or("CN-")
    }

    pub fn tax_rate(&self, customer: &Customer) -> Number {
        customer.tax_rate.or(self.tax_rate).map(Number::from).unwrap_or_default()
    }

    /// In ascending order.
    pub(super) fn alert_at(&self) -> Vec<Number> {
        let given = self.alert_at.as_ref().map(|parts| parts.0.iter().copied().map(Number::from).collect());
        let parts: BTreeSet<Number> = given.unwrap_or_else(|| [FOUR_FIFTHS, Number::ONE].into());
        parts.into_iter().collect()
    }

    pub(super) fn degrade_at(&self) -> Number {
        self.degrade_at.map_or(FOUR_FIFTHS, Number::from)
    }

    pub fn due_days(&self, customer: &Customer) -> u16 {
        customer.due_days.or(self.due_days).map_or(30, |Days(days)| days)
    }
}

fn check_billing(config: BillingConfig) -> Result<BillingConfig> {
    if config.invoice_prefix() == config.credit_note_prefix() {
        return Err(Problem::new("invoices and credit notes need different prefixes").into());
    }
    Ok(config)
}

fn plans(configs: Named<super::config::PlanConfig>, meters: &mut Named<Meter>) -> Result<Named<Arc<Plan>>> {
    let (mut plans, mut problems) = (Named::new(), Vec::new());
    for (name, config) in configs {
        match Plan::new(&name, config, meters) {
            Ok(plan) => drop(plans.insert(name, Arc::new(plan))),
            Err(problem) => problems.push(problem.under(name)),
        }
    }
    if problems.is_empty() { Ok(plans) } else { Err(Error::Config(problems)) }
}

impl Builder {
    fn subscribe(&mut self, config: SubscriptionConfig) -> Result<(), Problem> {
        let SubscriptionConfig { account: name, start, end, .. } = config;
        let refuse = |key: &str, message: String| Err(Problem::new(message).under(key));
        let Some(plan) = self.plans.get(&config.plan) else {
            let problem = Problem::new(format!("unknown plan `{}`", config.plan)).under("plan");
            return Err(problem.help("define it under `plans`").suggest(&config.plan, self.plans.keys()));
        };
        if end.is_some_and(|end| end <= start) {
            return refuse("end", "`end` must be after `start`".into());
        }
        if config.anchor_day.is_some_and(|Days(day)| !(1..=31).contains(&day)) {
            return refuse("anchor_day", "`anchor_day` is from 1 to 31".into());
        }
        let (anchor_day, zone) = self.stated.entry(name.clone()).or_default();
        if !agree(anchor_day, config.anchor_day) {
            return refuse(
                "anchor_day",
                format!("`{name}` has another anchor day in an earlier subscription"),
            );
        }
        if !agree(zone, config.time_zone.map(|zone| zone.0)) {
            return refuse("time_zone", format!("`{name}` has another time zone in an earlier subscription"));
        }
        let account = self.accounts.entry(name.clone()).or_insert_with(|| Account {
            name: name.clone(),
            customer: Customer::default(),
            calendar: Calendar::default(),
            currency: plan.currency.clone(),
            subscriptions: Vec::new(),
            credits: Vec::new(),
        });
        if account.currency != plan.currency {
            return refuse(
                "plan",
                format!("`{name}` is billed in {}, and this plan is not", account.currency.code),
            );
        }
        if account.subscriptions.iter().any(|other| other.start == start.0) {
            return refuse("start", format!("`{name}` has two subscriptions that start on {}", start.0));
        }
        account.calendar = Calendar {
            anchor_day: anchor_day.map_or(1, |Days(day)| day.into()),
            zone: zone.unwrap_or_default(),
        };
        account.subscriptions.push(Subscription {
            plan: Arc::clone(plan),
            start: start.0,
            end: end.map_or(NaiveDate::MAX, |end| end.0),
            discount: config.discount.map(Number::from),
            budget: config.budget,
        });
        Ok(())
    }

    /// A misspelt account would otherwise be invoiced without its name and tax rate.
    fn check_subscribed(&self, listed: &[Customer]) -> Result<()> {
        let Some(at) = listed.iter().position(|customer| !self.accounts.contains_key(&customer.account))
        else {
            return Ok(());
        };
        let name = &listed[at].account;
        let problem =
            Problem::new(format!("`{name}` has no subscription")).help("add one, or remove the customer");
        Err(problem.suggest(name, self.accounts.keys().take(50)).under("account").under(at).into())
    }

    /// An imported list of customers may hold some that have yet to subscribe.
    fn describe(&mut self, customer: Customer) -> Result<(), Problem> {
        let Some(account) = self.accounts.get_mut(&customer.account) else { return Ok(()) };
        if account.customer.account == customer.account {
            return Err(Problem::new(format!("`{}` is listed twice", customer.account)).under("account"));
        }
        account.customer = customer;
        Ok(())
    }

    fn grant(&mut self, config: CreditConfig) -> Result<(), Problem> {
        let CreditConfig { account: name, id, amount, start, expires } = config;
        let Some(account) = self.accounts.get_mut(&name) else {
            return Err(
                Problem::new(format!("`{name}` has no subscription for a credit to pay")).under("account")
            );
        };
        let id = id.unwrap_or_else(|| start.0.to_string());
        if account.credits.iter().any(|other| other.id == id) {
            return Err(
                Problem::new(format!("`{name}` has two credits `{id}`")).help("give each its own `id`")
            );
        }
        if expires.is_some_and(|expires| expires <= start) {
            return Err(Problem::new("`expires` must be after `start`").under("expires"));
        }
        if Number::ratio(&[amount], &[], account.currency.minor_unit) != Ok(amount) {
            let problem = Problem::new(format!("{amount} has more places than {}", account.currency.code));
            return Err(problem.under("amount"));
        }
        let expires = expires.map_or(NaiveDate::MAX, |day| day.0);
        account.credits.push(Credit { id, amount, start: start.0, expires });
        Ok(())
    }
}

/// Keeps the first value that is given, and tells whether `given` is compatible with it.
fn agree<T: PartialEq + Copy>(known: &mut Option<T>, given: Option<T>) -> bool {
    given.is_none_or(|given| *known.get_or_insert(given) == given)
}

fn put_in_order(account: &mut Account) {
    account.subscriptions.sort_by_key(|subscription| subscription.start);
    let mut next = NaiveDate::MAX;
    for subscription in account.subscriptions.iter_mut().rev() {
        subscription.end = subscription.end.min(next);
        next = subscription.start;
    }
    account.credits.sort_by(|a, b| (a.expires, a.start, &a.id).cmp(&(b.expires, b.start, &b.id)));
}
