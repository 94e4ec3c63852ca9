//! One model's list prices, and their text in the catalogue:
//! `input=3 output=15 | above=200000 input=6 output=22.5 | region:us=1.1`.

use std::fmt;
use std::str::FromStr;

use chrono::{DateTime, NaiveDate, NaiveTime, SecondsFormat, Timelike};
use weir_engine::money;

use super::rates::{Rates, Unit};

const MINUTE: i64 = 60_000_000;
const DAY_MINUTES: i64 = 24 * 60;

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Card {
    /// Of a tier's sheets, the last that applies to a call prices it.
    pub sheets: Vec<Sheet>,
    /// Factors on token rates; `*` is any region.
    pub regions: Vec<(String, i128)>,
}

/// Rates, and the calls they are for. A sheet without rates leaves its calls unpriced.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Sheet {
    pub tier: Option<String>,
    pub from: Option<i64>,
    pub window: Option<Window>,
    /// For prompts strictly longer than this.
    pub above: Option<i64>,
    pub rates: Rates,
}

impl Sheet {
    #[inline]
    pub fn applies(&self, time: i64, prompt: i64) -> bool {
        self.from.is_none_or(|from| time >= from)
            && self.above.is_none_or(|above| prompt > above)
            && self.window.is_none_or(|window| window.holds(time))
    }
}

impl Card {
    /// A tier's sheet for a prompt length at a date, leaving aside the time of day.
    pub fn sheet(&self, tier: Option<&str>, date: Option<i64>, prompt: i64) -> Option<&Sheet> {
        let mut sheets = self.sheets.iter().filter(|s| s.tier.as_deref() == tier && s.window.is_none());
        sheets.rfind(|sheet| sheet.applies(date.unwrap_or(i64::MIN), prompt))
    }

    pub fn region_factor(&self, region: &str) -> Option<i128> {
        let factor = |wanted| self.regions.iter().find(|(name, _)| name == wanted).map(|(_, factor)| *factor);
        factor(region).or_else(|| factor("*"))
    }
}

/// Hours of the day in UTC, on some days of the week: `01:00-04:00/12345`, where Monday is 1.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Window {
    start: i64,
    end: i64,
    /// Bit 0 is Monday.
    days: u8,
}

impl Window {
    const EVERY_DAY: u8 = 0x7f;

    fn holds(self, time: i64) -> bool {
        let minutes = time.div_euclid(MINUTE);
        // 1 January 1970 was a Thursday.
        let weekday = (minutes.div_euclid(DAY_MINUTES) + 3).rem_euclid(7);
        let minute = minutes.rem_euclid(DAY_MINUTES);
        let in_hours = match self.start < self.end {
            true => (self.start..self.end).contains(&minute),
            false => minute >= self.start || minute < self.end,
        };
        in_hours && self.days >> weekday & 1 == 1
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (hours, days) = text.split_once('/').unwrap_or((text, "1234567"));
        let (start, end) = hours.split_once('-')?;
        let minute = |text| NaiveTime::parse_from_str(text, "%H:%M").map(|t| t.hour() * 60 + t.minute()).ok();
        let days =
            days.bytes().try_fold(0, |set, day| matches!(day, b'1'..=b'7').then(|| set | 1 << (day - b'1')));
        Some(Self { start: minute(start)?.into(), end: minute(end)?.into(), days: days? })
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { start, end, days } = *self;
        write!(f, "{:02}:{:02}-{:02}:{:02}", start / 60, start % 60, end / 60, end % 60)?;
        if days != Self::EVERY_DAY {
            f.write_str("/")?;
            (0..7).filter(|day| days >> day & 1 == 1).try_for_each(|day| write!(f, "{}", day + 1))?;
        }
        Ok(())
    }
}

/// Microseconds of a date at midnight UTC, or of an RFC 3339 time.
pub(super) fn parse_time(text: &str) -> Option<i64> {
    match NaiveDate::parse_from_str(text, "%Y-%m-%d") {
        // chrono would read `01-02-26` as a day in the year 1.
        Ok(date) => {
            (text.find('-') == Some(4)).then(|| date.and_time(NaiveTime::MIN).and_utc().timestamp_micros())
        }
        Err(_) => DateTime::parse_from_rfc3339(text).ok().map(|time| time.timestamp_micros()),
    }
}

pub(super) fn format_time(micros: i64) -> String {
    let time = DateTime::from_timestamp_micros(micros).unwrap_or_default();
    time.to_rfc3339_opts(SecondsFormat::AutoSi, true).replace("T00:00:00Z", "")
}

impl FromStr for Card {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut card = Self::default();
        for part in text.split('|').map(str::trim) {
            let mut sheet = Sheet::default();
            for word in part.split_ascii_whitespace() {
                read_word(word, &mut sheet, &mut card).ok_or_else(|| format!("cannot read `{word}`"))?;
            }
            if sheet != Sheet::default() {
                card.sheets.push(sheet);
            }
        }
        Ok(card)
    }
}

fn read_word(word: &str, sheet: &mut Sheet, card: &mut Card) -> Option<()> {
    let (key, value) = word.split_once('=')?;
    match (key, key.strip_prefix("region:")) {
        (_, Some(region)) => card.regions.push((region.to_owned(), money::parse(value)?)),
        ("tier", _) => sheet.tier = Some(value.to_owned()),
        ("from", _) => sheet.from = Some(parse_time(value)?),
        ("hours", _) => sheet.window = Some(Window::parse(value)?),
        ("above", _) => sheet.above = Some(value.parse().ok()?),
        _ => {
            let unit = Unit::named(key)?;
            sheet.rates[unit] = Some(unit.rate(money::parse(value)?)?);
        }
    }
    Some(())
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let decimal = |units| money::format(units, money::SCALE);
        let sheets = self.sheets.iter().map(|sheet| {
            let conditions = [
                sheet.tier.as_ref().map(|tier| format!("tier={tier}")),
                sheet.from.map(|from| format!("from={}", format_time(from))),
                sheet.window.map(|window| format!("hours={window}")),
                sheet.above.map(|above| format!("above={above}")),
            ];
            let rates = sheet
                .rates
                .iter()
                .map(|(unit, rate)| format!("{}={}", unit.name(), decimal(unit.per_lot(rate))));
            conditions.into_iter().flatten().chain(rates).collect::<Vec<_>>().join(" ")
        });
        let regions = self.regions.iter().map(|(name, factor)| format!("region:{name}={}", decimal(*factor)));
        f.write_str(&sheets.chain(regions).collect::<Vec<_>>().join(" | "))
    }
}
