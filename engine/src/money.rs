//! The one money type: a 38-digit decimal with 18 places, held as an `i128`.

use arrow::datatypes::DataType;

pub const PRECISION: u8 = 38;
pub const SCALE: i8 = 18;
pub const MONEY: DataType = DataType::Decimal128(PRECISION, SCALE);
/// One whole unit of currency.
pub const ONE: i128 = 10i128.pow(SCALE as u32);

/// Writes a scaled decimal exactly, without trailing zeros.
pub fn format(units: i128, scale: i8) -> String {
    let sign = if units < 0 { "-" } else { "" };
    let digits = units.unsigned_abs().to_string();
    let Ok(scale) = usize::try_from(scale) else {
        return format!("{sign}{digits}{}", "0".repeat(scale.unsigned_abs().into()));
    };
    let digits = format!("{digits:0>width$}", width = scale + 1);
    let (whole, fraction) = digits.split_at(digits.len() - scale);
    match fraction.trim_end_matches('0') {
        "" => format!("{sign}{whole}"),
        fraction => format!("{sign}{whole}.{fraction}"),
    }
}

/// Reads plain or scientific decimal text. Digits past the eighteenth place round half up.
pub fn parse(text: &str) -> Option<i128> {
    let (mantissa, exponent) = match text.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => (mantissa, i32::from(exponent.parse::<i16>().ok()?)),
        None => (text, 0),
    };
    let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    if whole.is_empty() && fraction.is_empty() {
        return None;
    }
    // How many of the written digits stand at or above the last place we keep.
    let kept = i32::try_from(whole.len()).ok()? + exponent + i32::from(SCALE);
    let (mut units, mut seen) = (0i128, 0);
    for digit in whole.chars().chain(fraction.chars()) {
        let digit = i128::from(digit.to_digit(10)?);
        if seen < kept {
            units = units.checked_mul(10)?.checked_add(digit)?;
        } else if seen == kept && digit >= 5 {
            units = units.checked_add(1)?;
        }
        seen += 1;
    }
    if units != 0 && kept > seen {
        units = units.checked_mul(10i128.checked_pow((kept - seen).unsigned_abs())?)?;
    }
    let sign = if mantissa.starts_with('-') { -1 } else { 1 };
    (units < 10i128.pow(PRECISION.into())).then_some(sign * units)
}

/// Like [`parse`] for a number that went through a float: 12 significant digits drop the noise.
pub fn parse_float(text: &str) -> Option<i128> {
    let units = parse(text)?;
    let surplus = units.unsigned_abs().checked_ilog10().unwrap_or(0).saturating_sub(11);
    let step = 10i128.pow(surplus);
    Some((units + units.signum() * (step / 2)) / step * step)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_survives_a_round_trip() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let units = random.i128(-ONE * ONE..ONE * ONE) / 10i128.pow(random.u32(0..36));
            assert_eq!(parse(&format(units, SCALE)), Some(units));
        }
    }

    #[test]
    fn spellings() {
        let shown = |units: Option<i128>| units.map(|units| format(units, SCALE));
        assert_eq!(shown(parse("2.8e-9")).as_deref(), Some("0.0000000028"));
        assert_eq!(shown(parse("-1.50E2")).as_deref(), Some("-150"));
        assert_eq!(shown(parse("5e-19")).as_deref(), Some("0.000000000000000001"));
        assert_eq!(shown(parse_float("0.00022500000000000002")).as_deref(), Some("0.000225"));
        assert_eq!(shown(parse_float("0.29999999999999993")).as_deref(), Some("0.3"));
        for bad in ["", ".", "1,5", "1e30", "NaN", "--1"] {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }
}
