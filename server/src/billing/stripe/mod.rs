//! Keeps Stripe's meters at Weir's totals, for the command and the sink alike.

mod config;
mod log;
mod plan;
mod sink;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};

use futures::StreamExt;
use weir_connectors::stripe::{Failure, MeterEvent, Stripe};
use weir_engine::store::{Journal, Store};
use weir_engine::{Engine, Error, Problem, Result};
use weir_operators::billing::{Instant, Record};

pub(super) use self::config::StripeConnection;
use self::log::{CONFIRMED, Log, WITHDRAWN};
pub use self::log::{EVENTS, Event};
pub(super) use self::sink::StripeSink;
use super::Desk;

const CUSTOMERS_AT_ONCE: usize = 32;
const EVENTS_NAMED: usize = 20;

#[derive(Debug, Clone, Default)]
pub struct Request {
    pub connection: String,
    /// Empty for all of the connection's.
    pub events: Vec<String>,
    /// Unconfirmed identifiers that the user found at Stripe.
    pub arrived: Vec<String>,
    /// Those that the user found missing there.
    pub lost: Vec<String>,
    pub dry_run: bool,
}

#[derive(Debug, Default)]
pub struct Report {
    /// What Stripe confirmed, or in a dry run would be sent.
    pub sent: Vec<Event>,
    /// Unconfirmed for so long that Stripe may no longer know a repeat.
    pub overdue: Vec<Event>,
    /// Corrections that exceed the present period's usage.
    pub waiting: Vec<Event>,
    pub without_customer: BTreeSet<String>,
    /// Calls whose cost is missing from the totals.
    pub unpriced: u64,
    /// Each cause, and the accounts whose events failed for it.
    pub failures: BTreeMap<String, BTreeSet<String>>,
}

impl Report {
    pub fn failure(&self) -> Option<String> {
        let describe = |(cause, accounts): (&String, &BTreeSet<String>)| {
            let more =
                if accounts.len() > 1 { format!(" and {} more", accounts.len() - 1) } else { String::new() };
            format!("{cause} (for {}{more})", accounts.first().map_or("", String::as_str))
        };
        let lines: Vec<String> = self.failures.iter().take(EVENTS_NAMED).map(describe).collect();
        (!lines.is_empty()).then(|| lines.join("\n"))
    }

    /// What the user must decide.
    pub fn question(&self) -> Option<String> {
        let describe = |event: &Event| {
            let Event { identifier, value, event_name, account, stripe_customer, .. } = event;
            let time =
                chrono::DateTime::from_timestamp_micros(event.at.0).unwrap_or_default().format("%F %R UTC");
            format!(
                "  {identifier}: {value} {event_name} for {account} ({stripe_customer}), recorded {time}\n"
            )
        };
        let named: String = self.overdue.iter().take(EVENTS_NAMED).map(describe).collect();
        (!named.is_empty()).then(|| {
            format!(
                "Stripe never confirmed {} of Weir's events, and a repeat could now be billed twice. \
                 Nothing more is sent to those customers' meters.\n{named}\
                 Look for each at Stripe, then run `weir bill export stripe` with --arrived IDENTIFIER or --lost IDENTIFIER.",
                self.overdue.len()
            )
        })
    }
}

pub async fn export(engine: &Engine, store: &Store, request: &Request) -> Result<Report> {
    let connection = StripeConnection::named(engine, &request.connection, &request.events)?;
    let stripe = Stripe::new(&request.connection, connection.url.as_deref(), &connection.token)?;
    let mode = if stripe.is_live { "live" } else { "test" };
    if !store.exists()? {
        return Err(Error::Refused(format!("no pipeline has run in {}", store.root().display())));
    }
    let journal = (!request.dry_run).then(|| Journal::open(store, "stripe")).transpose()?;
    let desk = Desk::open(engine, store).await?;
    connection.check_meters(&desk.terms)?;

    let (mut log, mut report) = (Log::read(&desk, mode).await?, Report::default());
    let mut records = answers(request, &mut log)?;
    let sender = Sender { stripe, connection: &connection, desk: &desk, is_down: false.into() };
    let earlier = log.unconfirmed.values().filter(|event| connection.events.contains_key(&event.event_name));
    let mut earlier: Vec<Event> = earlier.cloned().collect();
    report.overdue = earlier.extract_if(.., |event| sender.is_overdue(event)).collect();
    earlier.sort_by_key(|event| (event.at, event.value.0 < 0));
    let new = plan::new_events(&desk, &connection, mode, &mut log, &mut report).await?;
    let Some(mut journal) = journal else {
        return Ok(Report { sent: [earlier, new].concat(), ..report });
    };
    let mut write = |events: &[Event]| match events {
        [] => Ok(()),
        _ => journal.append(&[(EVENTS, Event::to_batch(events)?)]),
    };
    records.extend_from_slice(&new);
    write(&records)?;

    // Stripe allows one request at a time for each customer and meter.
    let mut queues = BTreeMap::<_, Vec<_>>::new();
    for (event, in_doubt) in earlier.into_iter().map(|e| (e, true)).chain(new.into_iter().map(|e| (e, false)))
    {
        queues
            .entry((event.stripe_customer.clone(), event.event_name.clone()))
            .or_default()
            .push((event, in_doubt));
    }
    let queues: Vec<_> = queues.into_values().map(|queue| sender.send_in_order(queue)).collect();
    let outcomes: Vec<_> = futures::stream::iter(queues).buffer_unordered(CUSTOMERS_AT_ONCE).collect().await;
    let mut settled = Vec::new();
    for (events, failure) in outcomes {
        settled.extend(events);
        if let Some((account, error)) = failure {
            report.failures.entry(error.to_string()).or_default().insert(account);
        }
    }
    write(&settled)?;
    settled.retain(|event| event.state == CONFIRMED);
    settled.sort_by(|a, b| (&a.event_name, &a.account).cmp(&(&b.event_name, &b.account)));
    Ok(Report { sent: settled, ..report })
}

/// Applies what the user found at Stripe to `log`.
fn answers(request: &Request, log: &mut Log) -> Result<Vec<Event>> {
    let mut events = Vec::new();
    for (identifiers, state) in [(&request.arrived, CONFIRMED), (&request.lost, WITHDRAWN)] {
        for identifier in identifiers {
            let unknown = || Problem::new(format!("`{identifier}` is not an unconfirmed event"));
            let event = log.unconfirmed.get(identifier).ok_or_else(unknown)?.now(state);
            log.add(&event);
            events.push(event);
        }
    }
    Ok(events)
}

struct Sender<'a> {
    stripe: Stripe,
    connection: &'a StripeConnection,
    desk: &'a Desk,
    /// Set by a failure that every other event would meet too.
    is_down: AtomicBool,
}

impl Sender<'_> {
    fn is_overdue(&self, event: &Event) -> bool {
        Instant::now().0 - event.at.0 > self.connection.retry_for()
    }

    /// Each event comes with whether Stripe may have it. Returns those whose fate is now known, and any failure.
    async fn send_in_order(&self, queue: Vec<(Event, bool)>) -> (Vec<Event>, Option<(String, Error)>) {
        let (mut settled, mut failure) = (Vec::new(), None);
        for (mut event, mut in_doubt) in queue {
            if failure.is_none() && !self.is_down.load(Ordering::Relaxed) {
                match self.send(&mut event, in_doubt).await {
                    Ok(()) => {
                        settled.push(event.now(CONFIRMED));
                        continue;
                    }
                    Err(failed) => {
                        in_doubt |= failed.in_doubt;
                        self.is_down.fetch_or(!failed.is_own, Ordering::Relaxed);
                        failure = Some((event.account.clone(), failed.error));
                    }
                }
            }
            settled.extend((!in_doubt).then(|| event.now(WITHDRAWN)));
        }
        (settled, failure)
    }

    async fn send(&self, event: &mut Event, is_repeat: bool) -> Result<(), Failure> {
        let unsent = |error| Failure { error, in_doubt: false, is_own: true };
        // The process may have been suspended since it looked.
        if is_repeat && self.is_overdue(event) {
            return Err(unsent(Error::Refused("an unconfirmed event grew too old to repeat".into())));
        }
        let calendar = self.desk.terms.calendar(&event.account);
        plan::date(event, calendar, self.connection.grace(), Instant::now()).map_err(unsent)?;
        let request = MeterEvent {
            event_name: &event.event_name,
            identifier: &event.identifier,
            customer: &event.stripe_customer,
            value: event.value.to_string(),
            unix_time: event.timestamp.0 / 1_000_000,
        };
        self.stripe.send(request).await
    }
}
