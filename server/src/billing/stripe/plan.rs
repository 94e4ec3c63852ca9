//! Which events bring Stripe up to the present totals.

use std::collections::HashSet;

use weir_engine::store::fingerprint;
use weir_engine::{Error, Result};
use weir_operators::billing::{Calendar, Instant, MeterTotal, Month, Number, meter_totals};

use super::Report;
use super::config::StripeConnection;
use super::log::{Event, Log, RECORDED};
use crate::billing::Desk;
use crate::billing::adjust::damaged;

const PLACES: u32 = 9;
const SIGNIFICANT_DIGITS: u32 = 15;
const SECOND: i64 = 1_000_000;
/// Stripe counts an event some time after it takes it, so the end of the grace is too late.
const PROCESSING: i64 = 600 * SECOND;

/// Dates an event in its own period while Stripe's invoice for that is open, and otherwise now.
pub(super) fn date(event: &mut Event, calendar: Calendar, grace: i64, now: Instant) -> Result<()> {
    let (_, end) = calendar.bounds(event.period.parse().map_err(damaged)?);
    let time = if now.0 < end + grace - PROCESSING { now.0.min(end - 1) } else { now.0 };
    event.timestamp = Instant(time - time % SECOND);
    event.billed_in = calendar.month_of(time).map(|month| month.to_string()).unwrap_or_default();
    Ok(())
}

/// As much of `value` as one event can hold.
fn leading_digits(value: Number) -> Number {
    let digits = value.0.unsigned_abs().checked_ilog10().map_or(0, |power| power + 1);
    Number(value.0 - value.0 % 10i128.pow(digits.saturating_sub(SIGNIFICANT_DIGITS)))
}

/// Adds the new events to `log`, and returns them.
pub(super) async fn new_events(
    desk: &Desk,
    connection: &StripeConnection,
    mode: &str,
    log: &mut Log,
    report: &mut Report,
) -> Result<Vec<Event>> {
    let (now, mut events) = (Instant::now(), Vec::new());
    // Clocks in the east are in tomorrow's month already.
    let last = Month::of(chrono::Utc::now().date_naive()).next();
    for (event_name, config) in &connection.events {
        let meter = &desk.terms.meters[&config.meter];
        if desk.snapshot.stored(&meter.table).is_none_or(|table| table.is_trimmed()) {
            return Err(Error::Refused(format!(
                "the Stripe event `{event_name}` needs all of `{}`, from a `table` sink without `retain`",
                meter.table
            )));
        }
        let rows = desk.table(&meter.table).await?;
        let mut owed = Vec::new();
        for total in meter_totals(&desk.terms, &meter.name, rows, config.from..=last).await? {
            let MeterTotal { account, month, quantity, start, unpriced, .. } = total;
            let factors = [quantity.max(Number::ZERO), config.times.unwrap_or(Number::ONE)];
            let value = Number::ratio(&factors, &[], PLACES)? - log.of(event_name, &account).sent_for(month);
            let Some(customer) = &desk.terms.accounts[&account].customer.stripe_customer else {
                report.without_customer.extend((value != Number::ZERO).then_some(account));
                continue;
            };
            report.unpriced += if meter.reveals_cost() { unpriced } else { 0 };
            owed.extend((start <= now.0 && value != Number::ZERO).then(|| Event {
                state: RECORDED.into(),
                mode: mode.to_owned(),
                event_name: event_name.clone(),
                stripe_customer: customer.clone(),
                account,
                period: month.to_string(),
                value,
                at: now,
                ..Event::default()
            }));
        }
        let overdue = report.overdue.iter().filter(|event| event.event_name == *event_name);
        let held: HashSet<&String> = overdue.map(|event| &event.account).collect();
        owed.retain(|event| !held.contains(&event.account));
        // Usage goes first, and makes room for corrections.
        owed.sort_by_key(|event| event.value < Number::ZERO);
        for mut event in owed {
            let calendar = desk.terms.calendar(&event.account);
            date(&mut event, calendar, connection.grace(), now)?;
            // Stripe bills a negative total as 0, so the rest of a correction waits for more usage.
            let room = log.of(event_name, &event.account).by_billed_in.get(&event.billed_in).copied();
            let mut left = event.value.max(-room.unwrap_or_default().max(Number::ZERO));
            report
                .waiting
                .extend((left != event.value).then(|| Event { value: event.value - left, ..event.clone() }));
            while left != Number::ZERO {
                event.value = leading_digits(left);
                left = left - event.value;
                event.identifier = identifier(&event, log.of(event_name, &event.account).recorded + 1);
                log.add(&event);
                events.push(event.clone());
            }
        }
    }
    Ok(events)
}

/// With the value in it, a copy of the data folder repeats an identifier only for the same event.
fn identifier(event: &Event, number: u64) -> String {
    let Event { event_name, account, stripe_customer, period, value, .. } = event;
    let digest = fingerprint([event_name.as_str(), account, stripe_customer, &value.to_string()]);
    format!("weir-{period}-{number}-{digest}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_stays_in_its_period_while_stripe_still_bills_that() {
        let micros = |text| chrono::DateTime::parse_from_rfc3339(text).unwrap().timestamp_micros();
        let cases = [
            ("2026-01-20T10:00:00.7Z", "2026-01-20T10:00:00Z", "2026-01"),
            ("2026-02-01T00:00:00Z", "2026-01-31T23:59:59Z", "2026-01"),
            ("2026-02-01T00:49:00Z", "2026-01-31T23:59:59Z", "2026-01"),
            ("2026-02-01T00:51:00Z", "2026-02-01T00:51:00Z", "2026-02"),
            ("2026-06-09T00:00:00Z", "2026-06-09T00:00:00Z", "2026-06"),
        ];
        for (now, timestamp, billed_in) in cases {
            let mut event = Event { period: "2026-01".into(), ..Event::default() };
            date(&mut event, Calendar::default(), 3600 * SECOND, Instant(micros(now))).unwrap();
            assert_eq!(
                (event.timestamp.0, event.billed_in.as_str()),
                (micros(timestamp), billed_in),
                "{now}"
            );
        }
    }
}
