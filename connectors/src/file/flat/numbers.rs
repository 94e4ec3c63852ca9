//! Numbers as spreadsheets write them: `1,234.5`, `1.234,5`, `1 234,5`, `1'234.5`.

use std::borrow::Cow;

const SPACERS: [char; 5] = [' ', '\'', '\u{a0}', '\u{202f}', '\u{2019}'];

/// What a CSV file shows of its way with numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Style {
    pub decimal_comma: Option<bool>,
    /// Semicolons suggest decimal commas, so there even `1.234` is in doubt.
    semicolons: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Doubt {
    NotANumber,
    Ambiguous,
}

/// `text` as a plain number, if it is one with this decimal mark.
fn read(text: &str, decimal_comma: bool) -> Option<String> {
    let (decimal, thousands) = if decimal_comma { (',', '.') } else { ('.', ',') };
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let (mantissa, exponent) = unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
    let (whole, fraction) = mantissa.split_once(decimal).unwrap_or((mantissa, ""));
    let groups: Vec<&str> = whole.split(|c| c == thousands || SPACERS.contains(&c)).collect();
    let grouped = match groups.as_slice() {
        [first, rest @ ..] if !rest.is_empty() => {
            (1..=3).contains(&first.len())
                && !first.starts_with('0')
                && rest.iter().all(|group| group.len() == 3)
        }
        _ => true,
    };
    let sign = if text.starts_with('-') { "-" } else { "" };
    let point = if fraction.is_empty() { "" } else { "." };
    let plain = format!("{sign}{}{point}{fraction}{exponent}", groups.concat());
    let digits = groups.iter().chain([&fraction]).all(|part| part.bytes().all(|byte| byte.is_ascii_digit()));
    (grouped && digits && plain.parse::<f64>().is_ok()).then_some(plain)
}

impl Style {
    pub fn of<'a>(separator: u8, cells: impl Iterator<Item = &'a str>) -> Self {
        let (mut commas, mut points) = (false, false);
        for cell in cells.filter(|cell| cell.len() < 40 && cell.contains(['.', ','])) {
            let (comma, point) = (read(cell, true).is_some(), read(cell, false).is_some());
            commas |= comma && !point;
            points |= point && !comma;
        }
        Self { decimal_comma: (commas != points).then_some(commas), semicolons: separator == b';' }
    }

    /// `text` as a plain number. `whole` says that only a whole number makes sense.
    pub fn plain(self, text: &str, whole: bool) -> Result<Cow<'_, str>, Doubt> {
        if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()) {
            return Ok(text.into());
        }
        let text = text.trim().strip_prefix('$').unwrap_or(text.trim());
        let (comma, point) = match (read(text, true), read(text, false)) {
            (None, None) => return Err(Doubt::NotANumber),
            (Some(comma), Some(point)) if comma != point => (comma, point),
            (Some(only), _) | (_, Some(only)) => return Ok(only.into()),
        };
        // One mark, followed by three digits.
        let (marked_by_comma, has_fraction) = (text.contains(','), !text.ends_with("000"));
        let decimal_comma = match self.decimal_comma {
            Some(known) => known,
            None if !self.semicolons && (whole || !marked_by_comma) => false,
            None if whole && has_fraction => !marked_by_comma,
            None => return Err(Doubt::Ambiguous),
        };
        Ok(if decimal_comma { comma } else { point }.into())
    }
}
