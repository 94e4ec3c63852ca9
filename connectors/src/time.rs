//! Times as logs and spreadsheets spell them.

use std::ops::Range;

use chrono::format::{Item, Parsed, StrftimeItems};
use chrono::{DateTime, FixedOffset, LocalResult, Month, NaiveDate, NaiveDateTime, TimeZone, Weekday};
use chrono_tz::Tz;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TimeRules {
    /// The IANA zone of times that state no offset. UTC by default.
    pub zone: Option<String>,
    /// A strftime pattern, tried before the usual spellings.
    pub format: Option<String>,
}

#[derive(Clone, Debug)]
pub struct TimeParser {
    zone: Result<Tz, String>,
    format: Option<Vec<Item<'static>>>,
}

/// 1973 to 2286 in microseconds. Outside it, the unit of a Unix time cannot be told from its size.
const PLAUSIBLE: Range<i64> = 100_000_000_000_000..10_000_000_000_000_000;
const UNREADABLE: &str = "the time is not in a known spelling; describe it with `time_format`";

impl TimeParser {
    pub fn new(rules: &TimeRules) -> Self {
        let named = |name: &str| name.parse().map_err(|_| format!("`{name}` is not an IANA time zone"));
        Self {
            zone: rules.zone.as_deref().map_or(Ok(Tz::UTC), named),
            format: rules
                .format
                .as_deref()
                .map(|text| StrftimeItems::new(text).map(Item::to_owned).collect()),
        }
    }

    /// Microseconds since 1970 UTC. An error never quotes the text.
    #[inline]
    pub fn parse(&self, text: &str) -> Result<i64, String> {
        match plain_utc(text.as_bytes()) {
            Some(time) if self.format.is_none() => Ok(time),
            _ => self.parse_any(text),
        }
    }

    fn parse_any(&self, text: &str) -> Result<i64, String> {
        let text = text.trim_ascii();
        if let Some(time) = self.format.as_ref().and_then(|format| self.formatted(text, format)) {
            return time;
        }
        if let Some(time) =
            unix(text).or_else(|| Some(DateTime::parse_from_rfc3339(text).ok()?.timestamp_micros()))
        {
            return Ok(time);
        }
        // Guessing now could read day and month the other way round from the stated format.
        if self.format.is_some() && text.as_bytes().get(4) != Some(&b'-') {
            return Err("the time does not match `time_format`".into());
        }
        if let Ok(time) = DateTime::parse_from_rfc2822(text) {
            return Ok(time.timestamp_micros());
        }
        for compact in ["%Y%m%dT%H%M%S%.f%#z", "%Y%m%dT%H%M%S%.f", "%Y%m%d%H%M%S", "%Y%m%d"] {
            let whole = text.len() == 8 || text.len() >= 14;
            if let Some(time) = self.formatted(text, StrftimeItems::new(compact)).filter(|_| whole)
                && text.starts_with("20")
            {
                return time;
            }
        }
        let (local, offset) = spelled(text)?;
        self.place(local, offset)
    }

    fn formatted<'a>(
        &self,
        text: &str,
        format: impl IntoIterator<Item: std::borrow::Borrow<Item<'a>>>,
    ) -> Option<Result<i64, String>> {
        let mut parsed = Parsed::new();
        chrono::format::parse(&mut parsed, text, format.into_iter()).ok()?;
        if parsed.timestamp().is_some() {
            return Some(Ok(parsed.to_naive_datetime_with_offset(0).ok()?.and_utc().timestamp_micros()));
        }
        if parsed.hour_mod_12().is_none() {
            parsed.set_hour(0).ok()?;
        }
        if parsed.minute().is_none() {
            parsed.set_minute(0).ok()?;
        }
        let local = parsed.to_naive_date().ok()?.and_time(parsed.to_naive_time().ok()?);
        Some(self.place(local, parsed.offset()))
    }

    fn place(&self, local: NaiveDateTime, offset: Option<i32>) -> Result<i64, String> {
        if let Some(seconds) = offset {
            return Ok(local.and_utc().timestamp_micros() - i64::from(seconds) * 1_000_000);
        }
        let zone = self.zone.clone()?;
        match zone.from_local_datetime(&local) {
            LocalResult::Single(time) => Ok(time.timestamp_micros()),
            LocalResult::Ambiguous(..) => {
                Err(format!("the time is ambiguous: clocks in {zone} showed it twice, so it needs an offset"))
            }
            LocalResult::None => Err(format!("the time does not exist in {zone}: the clocks skipped it")),
        }
    }
}

/// `2026-03-14T15:09:00.000Z`, which nearly every log writes, several times faster than in general.
fn plain_utc(text: &[u8]) -> Option<i64> {
    let (&[y0, y1, y2, y3, b'-', m0, m1, b'-', d0, d1, b'T', h0, h1, b':', n0, n1, b':', s0, s1], rest) =
        text.split_first_chunk()?
    else {
        return None;
    };
    let (f0, f1, f2) = match *rest {
        [b'.', f0, f1, f2, b'Z'] => (f0, f1, f2),
        [b'Z'] => (b'0', b'0', b'0'),
        _ => return None,
    };
    let number = |digits: &[u8]| {
        digits.iter().try_fold(0, |sum, digit| Some(sum * 10 + char::from(*digit).to_digit(10)?))
    };
    let date =
        NaiveDate::from_ymd_opt(number(&[y0, y1, y2, y3])? as i32, number(&[m0, m1])?, number(&[d0, d1])?)?;
    let time = date.and_hms_milli_opt(
        number(&[h0, h1])?,
        number(&[n0, n1])?,
        number(&[s0, s1])?,
        number(&[f0, f1, f2])?,
    )?;
    Some(time.and_utc().timestamp_micros())
}

/// Unix seconds, milliseconds, microseconds or nanoseconds, told apart by size.
pub fn unix(text: &str) -> Option<i64> {
    if text.as_bytes().get(4) == Some(&b'-') {
        return None;
    }
    let scaled = |(whole, millionths): (i64, i64)| {
        let micros = match whole {
            ..100_000_000_000 => whole.checked_mul(1_000_000)?.checked_add(millionths)?,
            100_000_000_000..100_000_000_000_000 => whole * 1000 + millionths / 1000,
            100_000_000_000_000..100_000_000_000_000_000 => whole,
            _ => whole / 1000,
        };
        PLAUSIBLE.contains(&micros).then_some(micros)
    };
    let fractional = || {
        let (units, one) = (weir_engine::money::parse(text)?, weir_engine::money::ONE);
        Some((i64::try_from(units / one).ok()?, (units % one / (one / 1_000_000)) as i64))
    };
    text.parse().ok().map(|whole| (whole, 0)).or_else(fractional).and_then(scaled)
}

/// A date in any order, then perhaps a clock time, then perhaps an offset in seconds.
fn spelled(text: &str) -> Result<(NaiveDateTime, Option<i32>), String> {
    let text = text.to_ascii_uppercase();
    let clock_start =
        text.find(':').map(|colon| text[..colon].trim_end_matches(|c: char| c.is_ascii_digit()).len());
    let (date, rest) = text.split_at(clock_start.unwrap_or(text.len()));
    let mut date = match date.strip_suffix('T') {
        Some(bare) if bare.ends_with(|c: char| c.is_ascii_digit()) => bare.to_owned(),
        _ => date.to_owned(),
    };
    let (clock, rest) =
        rest.split_at(rest.find(|c| !matches!(c, '0'..='9' | ':' | '.' | ',')).unwrap_or(rest.len()));
    let (mut half, mut offset) = (None, None);
    // JavaScript ends with the zone's name in brackets.
    for word in rest.split('(').next().unwrap_or_default().split_whitespace() {
        match word {
            "AM" | "A.M." => half = Some(0),
            "PM" | "P.M." => half = Some(12),
            "Z" | "UTC" | "GMT" => offset = offset.or(Some(0)),
            // `date` and `ctime` put the year last.
            _ if word.len() == 4 && word.bytes().all(|b| b.is_ascii_digit()) => {
                date = format!("{date} {word}")
            }
            _ if word.contains(['+', '-']) => offset = Some(offset_seconds(word).ok_or(UNREADABLE)?),
            _ if offset.is_some() => {}
            _ => return Err("the time's zone name is ambiguous; use an offset, or `time_format`".into()),
        }
    }
    let local = at_clock(calendar_date(&date)?, clock, half).ok_or(UNREADABLE)?;
    Ok((local, offset))
}

fn offset_seconds(word: &str) -> Option<i32> {
    let signed = word.trim_start_matches("GMT").trim_start_matches("UTC");
    let full = match signed.split_at_checked(1)? {
        (sign, hour) if hour.len() <= 2 => format!("{sign}{hour:0>2}:00"),
        _ => signed.to_owned(),
    };
    Some(full.parse::<FixedOffset>().ok()?.local_minus_utc())
}

fn at_clock(date: NaiveDate, clock: &str, half: Option<u32>) -> Option<NaiveDateTime> {
    if clock.is_empty() {
        return date.and_hms_opt(0, 0, 0);
    }
    let (whole, fraction) = clock.split_once(['.', ',']).unwrap_or((clock, ""));
    let micros = format!("{fraction:0<6}")[..6].parse().ok()?;
    let parts: Vec<u32> = whole.split(':').map(|part| part.parse().ok()).collect::<Option<_>>()?;
    let (hour, minute, second) = match parts[..] {
        [hour, minute] if fraction.is_empty() => (hour, minute, 0),
        [hour, minute, second] => (hour, minute, second),
        _ => return None,
    };
    let hour = match half {
        Some(half) => (1..=12).contains(&hour).then_some(hour % 12 + half)?,
        None => hour,
    };
    date.and_hms_micro_opt(hour, minute, second, micros)
}

fn calendar_date(text: &str) -> Result<NaiveDate, String> {
    let (mut month_name, mut numbers) = (None, Vec::new());
    for word in text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()) {
        let digits = ["ST", "ND", "RD", "TH"].iter().find_map(|end| word.strip_suffix(end)).unwrap_or(word);
        if let Ok(number) = digits.parse::<u32>() {
            numbers.push((number, digits.len()));
        } else if let Ok(month) = word.replace("SEPT", "SEP").parse::<Month>().or_else(|_| word.parse()) {
            month_name = Some(month.number_from_month());
        } else if word != "AT" && word.parse::<Weekday>().is_err() {
            return Err(UNREADABLE.into());
        }
    }
    let (year, month, day) = match (month_name, &numbers[..]) {
        (Some(month), &[(year, 4), (day, _)] | &[(day, _), (year, 4)]) => (year, month, day),
        (None, &[(year, 4), (month, _), (day, _)]) => (year, month, day),
        (None, &[(day, _), (month, _), (year, 4)]) if text.contains('.') || day > 12 || day == month => {
            (year, month, day)
        }
        (None, &[(month, _), (day, _), (year, 4)]) if day > 12 => (year, month, day),
        (None, &[_, _, (_, 4)]) => {
            return Err("the date is ambiguous: day or month could come first; \
                        set `time_format`, such as \"%d/%m/%Y %H:%M\""
                .into());
        }
        (None, &[(day, _), (month, _), (year, 2)]) if text.contains('.') => (2000 + year, month, day),
        (None, &[_, _, _]) | (Some(_), &[_, _]) => {
            return Err("the date is ambiguous: its year is not written in full; set `time_format`".into());
        }
        _ => return Err(UNREADABLE.into()),
    };
    NaiveDate::from_ymd_opt(year as i32, month, day).ok_or_else(|| "the date is not in the calendar".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, zone: Option<&str>, format: Option<&str>) -> String {
        let rules = TimeRules { zone: zone.map(Into::into), format: format.map(Into::into) };
        match TimeParser::new(&rules).parse(text) {
            Ok(micros) => DateTime::from_timestamp_micros(micros).unwrap().naive_utc().to_string(),
            Err(cause) => cause,
        }
    }

    #[test]
    fn spellings_of_one_instant() {
        let spellings = "2026-03-14T15:09:00Z|2026-03-14t16:09:00+01:00|2026-03-14 15:09|2026-03-14T15:09:00|\
            2026-03-14 17:09:00+02|2026-03-14 10:09:00 -0500|2026-03-14 15:09:00 UTC|2026/3/14 15:09:00|\
            2026-03-14 16:09:00 +0100 CET|2026-03-14 15:09:00,000|14.03.2026 15:09|14.3.26 15:09|14/03/2026 15:09|\
            3/14/2026, 3:09:00 PM|March 14th, 2026 at 3:09pm|14-Mar-2026 15:09|Sat, 14 Mar 2026 15:09:00 GMT|\
            Sat Mar 14 15:09:00 UTC 2026|Sat Mar 14 2026 16:09:00 GMT+0100 (Central European Time)|\
            20260314T150900Z|20260314150900|1773500940| 1773500940000 |1773500940000000|1773500940000000000|\
            1773500940.0|1.77350094e9";
        for text in spellings.split('|') {
            assert_eq!(read(text, None, None), "2026-03-14 15:09:00", "{text}");
        }
        assert_eq!(read("2026-03-14T15:09:00.025Z", None, None), "2026-03-14 15:09:00.025");
        assert!(read("2026-02-30T15:09:00Z", None, None).contains("calendar"));
        assert_eq!(read("1773500940.25", None, None), "2026-03-14 15:09:00.250");
        assert_eq!(read("2026-03-14 12:09:00.123456789 am", None, None), "2026-03-14 00:09:00.123456");
        for text in ["2026-08-01", "20260801", "1 August 2026", "Aug 1st 2026"] {
            assert_eq!(read(text, None, None), "2026-08-01 00:00:00", "{text}");
        }
    }

    #[test]
    fn doubt_is_named() {
        for text in ["03/04/2026", "03-04-2026 10:00", "3/14/26", "2026-03-14 10:00 IST"] {
            let cause = read(text, None, None);
            assert!(cause.contains("ambiguous") && cause.contains("time_format"), "{text}: {cause}");
        }
        for text in ["", "soon", "46095", "-5", "2026-02-30", "2026-03-14 25:00", "é:é", "1e30", "12:30"] {
            assert!(read(text, None, None).starts_with("the "), "{text}");
        }
    }

    #[test]
    fn zone_and_format() {
        let berlin = Some("Europe/Berlin");
        assert_eq!(read("2026-07-01 12:00", berlin, None), "2026-07-01 10:00:00");
        assert_eq!(read("2026-07-01T12:00:00Z", berlin, Some("%d/%m/%Y")), "2026-07-01 12:00:00");
        assert_eq!(read("03/04/2026", berlin, Some("%d/%m/%Y")), "2026-04-02 22:00:00");
        assert!(read("04/13/2026", None, Some("%d/%m/%Y")).contains("does not match"));
        assert!(read("2026-10-25 02:30", berlin, None).contains("twice"));
        assert!(read("2026-03-29 02:30", berlin, None).contains("skipped"));
        assert!(read("2026-03-29", Some("Mars/Olympus"), None).contains("IANA"));
    }
}
