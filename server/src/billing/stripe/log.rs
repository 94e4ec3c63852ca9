//! `stripe_events`: every event is written there before it is sent, and again when its fate is known.

use std::collections::{BTreeMap, HashMap};

use datafusion::logical_expr::{Expr, ident, lit};
use datafusion::prelude::DataFrame;
use futures::TryStreamExt;
use weir_engine::Result;
use weir_operators::billing::{Instant, Month, Number, Record};
use weir_operators::record;

use crate::billing::Desk;

pub const EVENTS: &str = "stripe_events";
pub const RECORDED: &str = "recorded";
pub const CONFIRMED: &str = "confirmed";
pub const WITHDRAWN: &str = "withdrawn";

record! {
    pub struct Event {
        /// The same for every attempt to send it.
        identifier: String,
        /// `recorded` before it is sent. Then `confirmed` if Stripe has it, or `withdrawn` if it surely has not.
        state: String,
        /// `live` or `test`, as the key is.
        mode: String,
        /// Names the meter at Stripe.
        event_name: String,
        /// Whose usage it is.
        account: String,
        /// The customer's id at Stripe.
        stripe_customer: String,
        /// The period in which the usage occurred.
        period: String,
        /// The period in which it is dated, and so billed. Later than `period` for late usage.
        billed_in: String,
        /// The period's total, less what was sent before.
        value: Number,
        /// The time that Stripe is given.
        timestamp: Instant,
        /// When it reached this state.
        at: Instant,
    }
}

impl Event {
    pub(super) fn now(&self, state: &str) -> Self {
        Self { state: state.to_owned(), at: Instant::now(), ..self.clone() }
    }
}

/// What Stripe has or may have, for one meter and account.
#[derive(Debug, Default)]
pub(super) struct Standing {
    pub by_period: HashMap<String, Number>,
    pub by_billed_in: HashMap<String, Number>,
    /// How many events were ever recorded.
    pub recorded: u64,
}

#[derive(Debug, Default)]
pub(super) struct Log {
    /// By event name and account.
    pub standing: HashMap<(String, String), Standing>,
    /// By identifier.
    pub unconfirmed: BTreeMap<String, Event>,
}

impl Log {
    /// Holds sums and unconfirmed events only, however long the table is.
    pub async fn read(desk: &Desk, mode: &str) -> Result<Self> {
        let mut log = Self::default();
        if !desk.snapshot.stored(EVENTS).is_some_and(|stored| stored.manifest().is_journal()) {
            return Ok(log);
        }
        let wanted: Expr = ident("mode").eq(lit(mode));
        // One partition keeps the order in which the rows were written.
        let (mut state, plan) = desk.table(EVENTS).await?.filter(wanted)?.into_parts();
        state.config_mut().options_mut().execution.target_partitions = 1;
        let mut batches = DataFrame::new(state, plan).execute_stream().await?;
        while let Some(batch) = batches.try_next().await? {
            Event::from_batch(&batch)?.iter().for_each(|event| log.add(event));
        }
        Ok(log)
    }

    pub fn of(&mut self, event_name: &str, account: &str) -> &mut Standing {
        self.standing.entry((event_name.to_owned(), account.to_owned())).or_default()
    }

    pub fn add(&mut self, event: &Event) {
        let earlier = match event.state.as_str() {
            RECORDED => self.unconfirmed.insert(event.identifier.clone(), event.clone()),
            _ => self.unconfirmed.remove(&event.identifier),
        };
        let standing = self.of(&event.event_name, &event.account);
        standing.recorded += u64::from(event.state == RECORDED);
        earlier.iter().for_each(|earlier| standing.add(earlier, -earlier.value));
        if event.state != WITHDRAWN {
            standing.add(event, event.value);
        }
    }
}

impl Standing {
    fn add(&mut self, event: &Event, value: Number) {
        *self.by_period.entry(event.period.clone()).or_default() += value;
        *self.by_billed_in.entry(event.billed_in.clone()).or_default() += value;
    }

    pub fn sent_for(&self, month: Month) -> Number {
        self.by_period.get(&month.to_string()).copied().unwrap_or_default()
    }
}
