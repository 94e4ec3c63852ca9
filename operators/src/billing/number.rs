//! Money and quantities: decimals of 18 places, multiplied exactly and rounded once.

use std::fmt;
use std::ops::{Add, AddAssign, Neg, Sub};
use std::str::FromStr;

use arrow::datatypes::i256;
use weir_engine::config_from_text;
use weir_engine::money::{self, ONE, SCALE};

use crate::prices::Percent;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Number(pub i128);

/// A result of 10¹⁸ or more. Below that, any invoice's lines can be added up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TooLarge;

impl From<TooLarge> for weir_engine::Error {
    fn from(_: TooLarge) -> Self {
        Self::Refused("a quantity or an amount is too large to bill".into())
    }
}

impl Number {
    pub const ZERO: Self = Self(0);
    pub const ONE: Self = Self(ONE);
    pub const PLACES: u32 = SCALE as u32;

    pub fn whole(number: i64) -> Self {
        Self(i128::from(number) * ONE)
    }

    /// The product of `over` divided by that of `under`, with halves rounded away from zero.
    pub fn ratio(over: &[Self], under: &[Self], places: u32) -> Result<Self, TooLarge> {
        let step = 10i128.pow(Self::PLACES - places);
        // Whole numbers go in without their scale, which leaves room in 256 bits.
        let (mut top, mut bottom) = (i256::from_i128(ONE / step), i256::ONE);
        let times = |side: &mut i256, by: i128| {
            *side = side.checked_mul(i256::from_i128(by)).ok_or(TooLarge)?;
            Ok(())
        };
        for (factors, is_over) in [(over, true), (under, false)] {
            for factor in factors {
                let (digits, scale) = factor.fraction();
                times(&mut top, if is_over { digits } else { scale })?;
                times(&mut bottom, if is_over { scale } else { digits })?;
            }
        }
        let nearest = || {
            let steps = top.checked_abs()?.checked_add(bottom >> 1)?.checked_div(bottom)?.to_i128()?;
            steps.checked_mul(step).filter(|units| *units < ONE * ONE)
        };
        nearest().map(|units| Self(if top.is_negative() { -units } else { units })).ok_or(TooLarge)
    }

    fn fraction(self) -> (i128, i128) {
        const HALF_SCALE: i128 = 1_000_000_000;
        match self.0 {
            units if units % ONE == 0 => (units / ONE, 1),
            units if units % HALF_SCALE == 0 => (units / HALF_SCALE, HALF_SCALE),
            units => (units, ONE),
        }
    }

    /// How many of `size` it takes to hold this.
    pub fn packages(self, size: Self) -> Result<Self, TooLarge> {
        let count = self.0.unsigned_abs().div_ceil(size.0.unsigned_abs());
        i64::try_from(count).map(Self::whole).map_err(|_| TooLarge)
    }

    /// With at least `places` places, as money is shown.
    pub fn with_places(self, places: u32) -> String {
        let text = self.to_string();
        match (text.split_once('.').map_or(0, |(_, fraction)| fraction.len()), places as usize) {
            (has, wanted) if has >= wanted => text,
            (0, wanted) => format!("{text}.{}", "0".repeat(wanted)),
            (has, wanted) => text + &"0".repeat(wanted - has),
        }
    }

    pub fn as_percentage(self) -> String {
        format!("{}%", money::format(self.0, SCALE - 2))
    }
}

impl From<Percent> for Number {
    fn from(percent: Percent) -> Self {
        Self(percent.0 / 100)
    }
}

impl FromStr for Number {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let units = money::parse(text).filter(|units| (0..ONE * ONE).contains(units));
        units.map(Self).ok_or_else(|| format!("`{text}` is not a number from 0 up, such as 20 or 0.25"))
    }
}

config_from_text!(Number);

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&money::format(self.0, SCALE))
    }
}

impl Add for Number {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl AddAssign for Number {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sub for Number {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Neg for Number {
    type Output = Self;

    fn neg(self) -> Self {
        Self::ZERO - self
    }
}

impl std::iter::Sum for Number {
    fn sum<I: Iterator<Item = Self>>(numbers: I) -> Self {
        numbers.fold(Self::ZERO, Add::add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn products_are_exact_and_round_halves_away_from_zero() {
        let numbers = |text: &str| -> Vec<Number> {
            text.split_whitespace().map(|text| Number(money::parse(text).unwrap())).collect()
        };
        let cases = [
            ("99.99 25", "30", 2, Ok("83.33")),
            ("-0.125", "", 2, Ok("-0.13")),
            ("0.124999999999999999", "", 2, Ok("0.12")),
            ("1", "3", 9, Ok("0.333333333")),
            ("5", "2", 0, Ok("3")),
            ("4", "3", 0, Ok("1")),
            ("123456789.000000000000000001 1.2 151.37", "", 18, Ok("22425184981.116000000000000182")),
            ("1e17 10", "", 2, Err(TooLarge)),
            ("1", "0", 2, Err(TooLarge)),
        ];
        for (over, under, places, expected) in cases {
            let result = Number::ratio(&numbers(over), &numbers(under), places);
            assert_eq!(result.map(|number| number.to_string()), expected.map(str::to_owned), "{over}");
        }
    }
}
