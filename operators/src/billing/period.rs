//! Billing periods: months that start on an anchor day, in an account's time zone.

use std::fmt;
use std::str::FromStr;

use chrono::{DateTime, Datelike, NaiveDate, NaiveTime};
use chrono_tz::Tz;
use weir_engine::config_from_text;

use crate::calendar::first_instant;

const YEARS: std::ops::RangeInclusive<i32> = 1970..=9999;

/// Microseconds since 1970 UTC.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant(pub i64);

impl Instant {
    pub fn now() -> Self {
        Self(chrono::Utc::now().timestamp_micros())
    }
}

/// Names the period that starts in it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Month(i32);

impl Month {
    pub fn of(date: NaiveDate) -> Self {
        Self(date.year() * 12 + date.month0() as i32)
    }

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    /// This month and those after it, up to and including `last`.
    pub fn through(self, last: Self) -> impl Iterator<Item = Self> {
        (self.0..=last.0).map(Self)
    }
}

impl FromStr for Month {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Day(first) =
            format!("{text}-01").parse().map_err(|_| format!("`{text}` is not a month such as 2026-01"))?;
        Ok(Self::of(first))
    }
}

config_from_text!(Month);

impl fmt::Display for Month {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04}-{:02}", self.0 / 12, self.0 % 12 + 1)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Day(pub NaiveDate);

impl FromStr for Day {
    type Err = String;

    /// A table may hold a date as its midnight.
    fn from_str(text: &str) -> Result<Self, String> {
        let date = text.trim_end_matches('Z').trim_end_matches("T00:00:00").parse::<NaiveDate>().ok();
        let date = date.filter(|date| YEARS.contains(&date.year()));
        date.map(Self).ok_or_else(|| format!("`{text}` is not a date such as 2026-01-31"))
    }
}

config_from_text!(Day);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Calendar {
    pub anchor_day: u32,
    pub zone: Tz,
}

impl Default for Calendar {
    fn default() -> Self {
        Self { anchor_day: 1, zone: Tz::UTC }
    }
}

impl Calendar {
    pub fn first_day(self, Month(month): Month) -> NaiveDate {
        let on = |day| NaiveDate::from_ymd_opt(month / 12, (month % 12) as u32 + 1, day);
        (1..=self.anchor_day).rev().find_map(on).unwrap_or_default()
    }

    pub fn start_of(self, day: NaiveDate) -> i64 {
        let local = day.and_time(NaiveTime::MIN).and_utc().timestamp_micros();
        first_instant(self.zone, local).unwrap_or(local)
    }

    pub fn bounds(self, month: Month) -> (i64, i64) {
        (self.start_of(self.first_day(month)), self.start_of(self.first_day(month.next())))
    }

    pub fn day_of(self, instant: i64) -> Option<NaiveDate> {
        let time = DateTime::from_timestamp_micros(instant).filter(|time| YEARS.contains(&time.year()))?;
        Some(time.with_timezone(&self.zone).date_naive())
    }

    pub fn month_of_day(self, day: NaiveDate) -> Month {
        let month = Month::of(day);
        if day < self.first_day(month) { Month(month.0 - 1) } else { month }
    }

    /// `None` for a time before 1970 or after 9999.
    pub fn month_of(self, instant: i64) -> Option<Month> {
        let month = self.month_of_day(self.day_of(instant)?);
        // Where clocks go back across midnight, the last day is shown again after the next has begun.
        Some(if instant < self.bounds(month).1 { month } else { month.next() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_keep_their_anchor_and_follow_the_local_clock() {
        let cases = [
            (31, "UTC", "2026-01", "2026-01-31T00:00:00Z", "2026-02-28T00:00:00Z"),
            (31, "UTC", "2026-02", "2026-02-28T00:00:00Z", "2026-03-31T00:00:00Z"),
            (30, "Asia/Tokyo", "2028-02", "2028-02-28T15:00:00Z", "2028-03-29T15:00:00Z"),
            (1, "Europe/Paris", "2026-03", "2026-02-28T23:00:00Z", "2026-03-31T22:00:00Z"),
            (6, "America/Santiago", "2026-08", "2026-08-06T04:00:00Z", "2026-09-06T04:00:00Z"),
        ];
        let micros = |text| DateTime::parse_from_rfc3339(text).unwrap().timestamp_micros();
        for (anchor_day, zone, month, start, end) in cases {
            let (calendar, month) =
                (Calendar { anchor_day, zone: zone.parse().unwrap() }, month.parse().unwrap());
            let (start, end) = (micros(start), micros(end));
            assert_eq!(calendar.bounds(month), (start, end), "{zone} {month}");
            let found = [start, end - 1, end].map(|instant| calendar.month_of(instant));
            assert_eq!(found, [month, month, month.next()].map(Some), "{zone} {month}");
        }
    }
}
