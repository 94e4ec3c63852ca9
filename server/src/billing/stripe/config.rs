//! The `stripe` connection.

use std::collections::BTreeMap;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use weir_connectors::stripe::Stripe;
use weir_engine::config::Duration;
use weir_engine::{Connection, Engine, Problem, Result, Secret};
use weir_operators::billing::{Month, Number, Terms};

const HOUR: i64 = 3_600_000_000;
/// An hour short of the 24 for which Stripe knows an identifier.
const LONGEST_RETRY: i64 = 23 * HOUR;
const LONGEST_GRACE: i64 = 72 * HOUR;
const LONGEST_NAME: usize = 100;

/// A Stripe account, and the meters whose totals it is sent.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StripeConnection {
    /// A secret or restricted key that may write meter events.
    pub(super) token: Secret,
    /// What to send, by the event name of a Stripe meter that sums raw events.
    pub(super) events: BTreeMap<String, StripeEvent>,
    /// How long Stripe waits for usage after a period ends. The default is 1h, and the most 72h.
    grace: Option<Duration>,
    /// How long an unconfirmed event is sent again without asking. The default and the most is 23h.
    retry_for: Option<Duration>,
    /// The default is `https://api.stripe.com`.
    pub(super) url: Option<String>,
}

/// One Stripe meter.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct StripeEvent {
    /// One of `meters`, or `model_cost`.
    pub meter: String,
    /// The first period to send, such as `2026-01`. Stripe must not have its usage from elsewhere.
    pub from: Month,
    /// Multiplies the meter's total. Required for a cost: 120 gives cents with a markup of 20%.
    pub times: Option<Number>,
}

#[async_trait]
impl Connection for StripeConnection {
    const TYPE: &'static str = "stripe";

    async fn probe(engine: &Engine, name: &str) -> Result<String> {
        let connection = Self::named(engine, name, &[])?;
        Stripe::new(name, connection.url.as_deref(), &connection.token)?.probe().await
    }
}

impl StripeConnection {
    /// Keeps only `events`, unless that is empty.
    pub(super) fn named(engine: &Engine, name: &str, events: &[String]) -> Result<Self> {
        let mut this: Self = engine.connection(name)?;
        let mistake = |text: &str| Err(Problem::new(format!("`{name}` {text}")).under("connection").into());
        if this.events.is_empty() {
            return mistake("has no `events` to send");
        }
        if this.events.keys().any(|event| !(1..=LONGEST_NAME).contains(&event.chars().count())) {
            return mistake("has an event name that is empty or longer than 100 characters");
        }
        if this.grace() > LONGEST_GRACE {
            return mistake("has a `grace` of more than the 72h that Stripe allows");
        }
        if this.retry_for() > LONGEST_RETRY {
            return mistake("has a `retry_for` of more than 23h, after which a repeat could be billed twice");
        }
        if let Some(unknown) = events.iter().find(|event| !this.events.contains_key(*event)) {
            let problem = Problem::new(format!("`{name}` has no event `{unknown}`")).under("events");
            return Err(problem.suggest(unknown, this.events.keys()).into());
        }
        this.events.retain(|event, _| events.is_empty() || events.contains(event));
        Ok(this)
    }

    pub(super) fn check_meters(&self, terms: &Terms) -> Result<(), Problem> {
        for (name, StripeEvent { meter, times, .. }) in &self.events {
            let Some(known) = terms.meters.get(meter) else {
                let problem =
                    Problem::new(format!("the Stripe event `{name}` has the unknown meter `{meter}`"));
                return Err(problem.suggest(meter, terms.meters.keys()));
            };
            if known.reveals_cost() && times.is_none() {
                let problem = Problem::new(format!(
                    "the Stripe event `{name}` would show customers what providers charge"
                ));
                return Err(problem.help("give it `times`: 120 sends cents with a markup of 20%"));
            }
        }
        Ok(())
    }

    pub(super) fn grace(&self) -> i64 {
        self.grace.map_or(HOUR, Duration::micros)
    }

    pub(super) fn retry_for(&self) -> i64 {
        self.retry_for.map_or(LONGEST_RETRY, Duration::micros)
    }
}
