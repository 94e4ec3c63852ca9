//! Tumbling windows on a time zone's own clock, and the SQL functions that give them.

use std::str::FromStr;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, Date32Type, TimestampMicrosecondType};
use chrono::{DateTime, Datelike, NaiveDate, Offset, TimeZone};
use chrono_tz::Tz;
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use weir_engine::config::Zone;
use weir_engine::config_from_text;
use weir_engine::events::Type;

const SECOND: i64 = 1_000_000;
const HOUR: i64 = 3600 * SECOND;
const DAY: i64 = 24 * HOUR;
/// 1970-01-05, the first Monday.
const MONDAY: i64 = 4 * DAY;

/// A window's size: `30s`, `15m`, `1h`, `1d`, `1w` or `1mo`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Period {
    Clock { length: i64, origin: i64 },
    Months(i32),
}

config_from_text!(Period);

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
        let digits = &text[..text.len() - unit.len()];
        let count = if digits.is_empty() {
            Some(1)
        } else {
            digits.parse::<i32>().ok().filter(|n| (1..=100_000).contains(n))
        };
        let clock =
            |unit: i64, origin| count.map(|count| Self::Clock { length: i64::from(count) * unit, origin });
        let period = match unit.trim() {
            "s" | "second" | "seconds" => clock(SECOND, 0),
            "m" | "min" | "minute" | "minutes" => clock(60 * SECOND, 0),
            "h" | "hour" | "hours" => clock(HOUR, 0),
            "d" | "day" | "days" => clock(DAY, 0),
            "w" | "week" | "weeks" => clock(7 * DAY, MONDAY),
            "mo" | "month" | "months" => count.map(Self::Months),
            _ => None,
        };
        period.ok_or_else(|| format!("`{text}` is not a size such as 30s, 15m, 1h, 1d, 1w or 1mo"))
    }
}

impl std::fmt::Display for Period {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::Months(months) => write!(f, "{months}mo"),
            Self::Clock { length, origin: MONDAY } => write!(f, "{}w", length / (7 * DAY)),
            Self::Clock { length, .. } => {
                let units = [(DAY, "d"), (HOUR, "h"), (60 * SECOND, "m")].into_iter();
                let (unit, name) =
                    units.into_iter().find(|(unit, _)| length % unit == 0).unwrap_or((SECOND, "s"));
                write!(f, "{}{name}", length / unit)
            }
        }
    }
}

/// Instants and wall-clock times are both microseconds since 1970.
#[derive(Clone, Copy, Default)]
struct Window {
    start: i64,
    end: i64,
    local_start: i64,
}

fn offset(zone: Tz, instant: i64) -> Option<i64> {
    let utc = DateTime::from_timestamp_micros(instant)?.naive_utc();
    Some(i64::from(zone.offset_from_utc_datetime(&utc).fix().local_minus_utc()) * SECOND)
}

/// The first instant at which the zone's clocks show `local` or later.
pub fn first_instant(zone: Tz, local: i64) -> Option<i64> {
    // Clocks skip at most a day, and in steps of a quarter hour.
    (0..=96).find_map(|step| {
        let shown = if step == 0 { local } else { (local.div_euclid(HOUR / 4) + step) * (HOUR / 4) };
        let shown = DateTime::from_timestamp_micros(shown)?.naive_utc();
        zone.from_local_datetime(&shown).earliest().map(|instant| instant.timestamp_micros())
    })
}

impl Period {
    /// How many times `part` goes into this period, if it does so exactly.
    pub fn multiple_of(self, part: Self) -> Option<usize> {
        let (whole, part) = match (self, part) {
            (Self::Months(whole), Self::Months(part)) => (whole.into(), part.into()),
            (Self::Clock { length: whole, .. }, Self::Clock { length: part, .. }) => (whole, part),
            _ => return None,
        };
        (whole % part == 0).then_some((whole / part) as usize)
    }

    /// The last `count` starts of periods up to `instant`, and then the first `count` after it.
    pub fn edges_around(self, zone: Tz, instant: i64, count: usize) -> Option<Vec<i64>> {
        let own = self.window(zone, instant)?;
        let mut edges = vec![own.start; count];
        edges.resize(2 * count, own.end);
        for step in 1..count {
            edges[count - 1 - step] = self.window(zone, edges[count - step] - 1)?.start;
            edges[count + step] = self.window(zone, edges[count + step - 1])?.end;
        }
        Some(edges)
    }

    fn window(self, zone: Tz, instant: i64) -> Option<Window> {
        let offset = offset(zone, instant)?;
        let mut local = instant + offset;
        // An hour that the clocks repeat gives two windows; longer windows stretch instead.
        if let Self::Clock { length: length @ ..=HOUR, .. } = self {
            let local_start = local - local.rem_euclid(length);
            return Some(Window {
                start: local_start - offset,
                end: local_start - offset + length,
                local_start,
            });
        }
        loop {
            let (local_start, local_end) = self.on_the_clock(local)?;
            let window = Window {
                start: first_instant(zone, local_start)?,
                end: first_instant(zone, local_end)?,
                local_start,
            };
            if instant < window.end {
                return Some(window);
            }
            // The clocks went back across this window's end, and time does not.
            local = local_end;
        }
    }

    fn on_the_clock(self, local: i64) -> Option<(i64, i64)> {
        match self {
            Self::Clock { length, origin } => {
                let start = local - (local - origin).rem_euclid(length);
                Some((start, start + length))
            }
            Self::Months(months) => {
                let date = DateTime::from_timestamp_micros(local)?;
                let month = date.year() * 12 + date.month0() as i32;
                let first = month - month.rem_euclid(months);
                let midnight = |month: i32| {
                    let day =
                        NaiveDate::from_ymd_opt(month.div_euclid(12), month.rem_euclid(12) as u32 + 1, 1)?;
                    Some(day.and_hms_opt(0, 0, 0)?.and_utc().timestamp_micros())
                };
                midnight(first).zip(midnight(first + months))
            }
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Bound {
    Start,
    End,
    Date,
}

impl Bound {
    pub fn function(self) -> ScalarUDF {
        ScalarUDF::from(WindowFunction {
            bound: self,
            signature: Signature::user_defined(Volatility::Immutable),
        })
    }
}

/// `window_start`, `window_end` and `window_date` of `(time, size [, time zone])`.
#[derive(Debug, PartialEq, Eq, Hash)]
struct WindowFunction {
    bound: Bound,
    signature: Signature,
}

impl ScalarUDFImpl for WindowFunction {
    fn name(&self) -> &str {
        match self.bound {
            Bound::Start => "window_start",
            Bound::End => "window_end",
            Bound::Date => "window_date",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        match given {
            [time, settings @ ..] if (1..=2).contains(&settings.len()) && !time.is_numeric() => {
                Ok([Type::Time.arrow()].into_iter().chain(settings.iter().map(|_| DataType::Utf8)).collect())
            }
            _ => plan_err!("{} takes a time, a size and optionally a time zone", self.name()),
        }
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(if self.bound == Bound::Date { DataType::Date32 } else { Type::Time.arrow() })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let period: Period = setting(call.args.get(1), "")?;
        let Zone(zone) = setting(call.args.get(2), "UTC")?;
        let times = call.args[0].to_array(call.number_rows)?;
        let times = times.as_primitive::<TimestampMicrosecondType>();
        // A lookup in a zone's rules is slow, and rows share few windows.
        let mut recent = [Window::default(); 256];
        let grain = match period {
            Period::Clock { length, .. } => length.min(DAY / 2).ilog2(),
            Period::Months(_) => DAY.ilog2(),
        };
        let mut window = |time: i64| {
            let known = &mut recent[(time >> grain) as usize % 256];
            if !(known.start..known.end).contains(&time) {
                *known = period.window(zone, time)?;
            }
            Some(*known)
        };
        let result: ArrayRef = match self.bound {
            Bound::Date => Arc::new(
                times
                    .iter()
                    .map(|time| Some(window(time?)?.local_start.div_euclid(DAY) as i32))
                    .collect::<arrow::array::PrimitiveArray<Date32Type>>(),
            ),
            bound => {
                let pick = |window: Window| if bound == Bound::Start { window.start } else { window.end };
                let bounds: arrow::array::TimestampMicrosecondArray =
                    times.iter().map(|time| window(time?).map(pick)).collect();
                Arc::new(bounds.with_timezone("UTC"))
            }
        };
        Ok(ColumnarValue::Array(result))
    }
}

fn setting<T: FromStr<Err = String>>(argument: Option<&ColumnarValue>, default: &str) -> Result<T> {
    let text = match argument {
        None => Some(default),
        Some(ColumnarValue::Scalar(value)) => value.try_as_str().flatten(),
        Some(ColumnarValue::Array(_)) => None,
    };
    let text =
        text.ok_or_else(|| plan_datafusion_err!("a window's size and time zone must be constant text"))?;
    text.parse().map_err(|error| plan_datafusion_err!("{error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn micros(text: &str) -> i64 {
        DateTime::parse_from_rfc3339(text).unwrap().timestamp_micros()
    }

    #[test]
    fn windows_follow_the_local_clock() {
        #[rustfmt::skip]
        let cases = [
            ("1d", "Europe/Paris", "2026-03-29T12:00:00Z", "2026-03-28T23:00:00Z", "2026-03-29T22:00:00Z"),
            ("1h", "America/New_York", "2026-11-01T06:30:00Z", "2026-11-01T06:00:00Z", "2026-11-01T07:00:00Z"),
            ("1h", "Asia/Kathmandu", "2026-01-01T00:00:00Z", "2025-12-31T23:15:00Z", "2026-01-01T00:15:00Z"),
            ("1w", "UTC", "2026-10-04T23:59:59Z", "2026-09-28T00:00:00Z", "2026-10-05T00:00:00Z"),
            ("3mo", "Asia/Tokyo", "2026-03-31T15:00:00Z", "2026-03-31T15:00:00Z", "2026-06-30T15:00:00Z"),
            // Santiago has no midnight on this day.
            ("1d", "America/Santiago", "2026-09-06T12:00:00Z", "2026-09-06T04:00:00Z", "2026-09-07T03:00:00Z"),
        ];
        for (size, zone, time, start, end) in cases {
            let window = size.parse::<Period>().unwrap().window(zone.parse().unwrap(), micros(time)).unwrap();
            assert_eq!((window.start, window.end), (micros(start), micros(end)), "{size} {zone}");
        }
    }

    #[test]
    fn windows_tile_time_across_clock_changes() {
        let mut random = fastrand::Rng::with_seed(7);
        let changes = [
            ("Europe/Paris", "2026-10-25T01:00:00Z"),
            ("America/Santiago", "2026-04-05T03:00:00Z"),
            ("America/New_York", "2026-03-08T07:00:00Z"),
        ];
        for _ in 0..3000 {
            let (zone, change) = changes[random.usize(..3)];
            let period: Period =
                ["15m", "1h", "90m", "2h", "6h", "1d", "1w", "1mo"][random.usize(..8)].parse().unwrap();
            assert_eq!(period.to_string().parse(), Ok(period));
            let (zone, time) = (zone.parse().unwrap(), micros(change) + random.i64(-3 * HOUR..3 * HOUR));
            let window = period.window(zone, time).unwrap();
            assert!((window.start..window.end).contains(&time), "{period} {zone} {time}");
            assert_eq!(period.window(zone, window.end).unwrap().start, window.end, "{period} {zone} {time}");
        }
    }
}
