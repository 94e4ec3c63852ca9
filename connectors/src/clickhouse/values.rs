//! Columns on their way from and to ClickHouse. No value changes, and a reason for refusing one quotes none.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Decimal256Array, FixedSizeBinaryArray, ListArray, MapArray, StringArray,
    StructArray,
};
use arrow::datatypes::{DataType, Decimal256Type, DecimalType, Field, Int64Type, TimeUnit, i256};
use arrow::error::ArrowError;

use super::kind::{self, Kind, Shape, Text, WIDE_DIGITS};
use crate::lossless::{lossless_cast, strict_cast};

/// The days from 1970 that `Date32` spans: the years 1900 to 2299.
const WIDE_DAYS: RangeInclusive<i64> = -25_567..=120_529;

/// Follows a column's name: "`cost` has a NULL".
pub struct Misfit(pub String);

impl From<ArrowError> for Misfit {
    fn from(_: ArrowError) -> Self {
        Self("has a value that does not convert".to_owned())
    }
}

type Converted = Result<ArrayRef, Misfit>;

/// Gives what the server sent for [`Kind::for_arrow`] the type [`Kind::arrow`]. Mostly it has it already.
pub fn received(array: &ArrayRef, kind: &Kind) -> Converted {
    if let Some(nested) = each_part(array, kind, received) {
        return nested;
    }
    match (&kind.shape, array.as_fixed_size_binary_opt()) {
        (Shape::Wide { is_signed, .. }, Some(bytes)) => wide_integers(bytes, *is_signed),
        _ => Ok(strict_cast(array, &kind.arrow())?),
    }
}

fn wide_integers(bytes: &FixedSizeBinaryArray, is_signed: bool) -> Converted {
    let numbers =
        Decimal256Array::from_unary(bytes, |value| value.try_into().map_or(i256::MAX, i256::from_le_bytes));
    let fits = |number: i256| {
        (is_signed || !number.is_negative())
            && Decimal256Type::is_valid_decimal_precision(number, WIDE_DIGITS)
    };
    if !numbers.iter().flatten().all(fits) {
        return Err(Misfit(format!("has a number of over {WIDE_DIGITS} digits; select it with toString()")));
    }
    Ok(Arc::new(numbers.with_precision_and_scale(WIDE_DIGITS, 0)?))
}

/// Converts to what a column of `kind` stores as it is. Left to itself, the server would round,
/// wrap, or put a default or NULL in a value's place, and say nothing.
pub fn for_insert(array: &ArrayRef, kind: &Kind) -> Converted {
    let given = array.data_type();
    if let DataType::Dictionary(_, values) = given {
        return for_insert(&strict_cast(array, values)?, kind);
    }
    // No map can be NULL there, and an empty one answers every look-up alike.
    if !kind.is_nullable && array.logical_null_count() > 0 && !matches!(kind.shape, Shape::Map(_)) {
        return Err(Misfit("has a NULL".to_owned()));
    }
    if let Some(nested) = each_part(array, kind, for_insert) {
        return nested;
    }
    let is_number = given.is_numeric() || matches!(given, DataType::Boolean | DataType::Null);
    let is_time =
        matches!(given, DataType::Timestamp(..) | DataType::Date32 | DataType::Date64 | DataType::Null);
    let fitted = match &kind.shape {
        Shape::Plain(to) if is_number => lossless_cast(array, to),
        Shape::Wide { is_signed, bits } if is_number => {
            lossless_cast(array, &kind.arrow()).filter(|numbers| fit_bits(numbers, *is_signed, *bits))
        }
        Shape::Date { is_wide } if is_time => {
            let days = if *is_wide { WIDE_DAYS } else { 0..=u16::MAX.into() };
            lossless_cast(array, &DataType::Date32)
                .filter(|dates| all_ticks(dates, |day| days.contains(&day)))
        }
        Shape::Time(None) if is_time => lossless_cast(array, &kind::time(TimeUnit::Second))
            .filter(|times| all_ticks(times, |second| u32::try_from(second).is_ok())),
        Shape::Time(Some(digits)) if is_time => {
            let units = [TimeUnit::Second, TimeUnit::Millisecond, TimeUnit::Microsecond];
            let unit =
                units.into_iter().find(|unit| kind::digits(*unit) >= *digits).unwrap_or(TimeUnit::Nanosecond);
            let step = 10i64.pow(kind::digits(unit).saturating_sub(*digits).into());
            lossless_cast(array, &kind::time(unit))
                .filter(|times| step == 1 || all_ticks(times, |tick| tick % step == 0))
        }
        Shape::Text(form) if *form != Text::Printed && (given.is_string() || given.is_null()) => {
            texts(strict_cast(array, &DataType::Utf8)?, *form)
        }
        Shape::Text(Text::String) if given.is_binary() => Some(strict_cast(array, &DataType::Binary)?),
        _ => return Err(Misfit(format!("is {given}"))),
    };
    fitted.ok_or_else(|| Misfit("has a value that would be changed".to_owned()))
}

fn all_ticks(times: &ArrayRef, test: impl Fn(i64) -> bool) -> bool {
    strict_cast(times, &DataType::Int64)
        .is_ok_and(|ticks| ticks.as_primitive::<Int64Type>().iter().flatten().all(test))
}

fn fit_bits(numbers: &ArrayRef, is_signed: bool, bits: u16) -> bool {
    numbers.as_primitive::<Decimal256Type>().iter().flatten().all(|number| match (is_signed, bits) {
        (true, 128) => number.to_i128().is_some(),
        (false, 128) => number.to_parts().1 == 0,
        _ => is_signed || !number.is_negative(),
    })
}

fn texts(array: ArrayRef, form: Text) -> Option<ArrayRef> {
    let values: &StringArray = array.as_string_opt()?;
    let all = |test: &dyn Fn(&str) -> bool| values.iter().flatten().all(test);
    let fits = match form {
        Text::Fixed(size) => all(&|value| value.len() <= size),
        Text::Uuid => all(&is_uuid),
        Text::Ipv4 => all(&|value| value.parse::<Ipv4Addr>().is_ok()),
        // As text, an address of sixteen characters would be taken for its own bytes.
        Text::Ipv6 => {
            let octets = |value: &str| value.parse::<Ipv6Addr>().map(|address| address.octets());
            let addresses: Vec<_> =
                values.iter().map(|value| value.map(octets).transpose()).collect::<Result<_, _>>().ok()?;
            let addresses = FixedSizeBinaryArray::try_from_sparse_iter_with_size(addresses.into_iter(), 16);
            return Some(Arc::new(addresses.ok()?));
        }
        Text::String | Text::Parsed | Text::Printed => true,
    };
    fits.then_some(array)
}

pub fn is_uuid(value: &str) -> bool {
    let fits = |(at, byte): (usize, u8)| match at {
        8 | 13 | 18 | 23 => byte == b'-',
        _ => byte.is_ascii_hexdigit(),
    };
    value.len() == 36 && value.bytes().enumerate().all(fits)
}

/// Rebuilds a list, map or struct around its converted parts. `None` for anything else.
fn each_part(array: &ArrayRef, kind: &Kind, convert: fn(&ArrayRef, &Kind) -> Converted) -> Option<Converted> {
    let list = |given: &Field, item: &Kind| -> Converted {
        let lists = strict_cast(array, &DataType::new_list(given.data_type().clone(), true))?;
        let (_, offsets, values, nulls) = lists.as_list::<i32>().clone().into_parts();
        let values = convert(&values, item)?;
        let field = Arc::new(Field::new_list_field(values.data_type().clone(), true));
        Ok(Arc::new(ListArray::try_new(field, offsets, values, nulls)?))
    };
    let map = |maps: &MapArray, [key, value]: &[Kind; 2]| -> Converted {
        let (keys, values) = (convert(maps.keys(), key)?, convert(maps.values(), value)?);
        let entry = kind::entry(keys.data_type().clone(), values.data_type().clone());
        let entries = StructArray::try_new(entry.clone(), vec![keys, values], None)?;
        let (offsets, nulls) = (maps.offsets().clone(), maps.nulls().cloned());
        Ok(Arc::new(MapArray::try_new(kind::entries(entry), offsets, entries, nulls, false)?))
    };
    let tuple = |structs: &StructArray, elements: &[(String, Kind)]| -> Converted {
        let (mut fields, mut columns) = (Vec::new(), Vec::new());
        let is_numbered = elements.first().is_some_and(|(name, _)| name == "1")
            || structs.column_names().first() == Some(&"1");
        for (index, (name, kind)) in elements.iter().enumerate() {
            let found = if is_numbered { structs.columns().get(index) } else { structs.column_by_name(name) };
            let column = convert(found.ok_or_else(|| Misfit(format!("has no field `{name}`")))?, kind)?;
            fields.push(Field::new(name, column.data_type().clone(), true));
            columns.push(column);
        }
        Ok(Arc::new(StructArray::try_new(fields.into(), columns, structs.nulls().cloned())?))
    };
    Some(match (array.data_type(), &kind.shape) {
        (
            DataType::List(given) | DataType::LargeList(given) | DataType::FixedSizeList(given, _),
            Shape::List(item),
        ) => list(given, item),
        (DataType::Map(..), Shape::Map(pair)) => map(array.as_map(), pair),
        (DataType::Struct(fields), Shape::Tuple(elements)) if fields.len() == elements.len() => {
            tuple(array.as_struct(), elements)
        }
        _ => return None,
    })
}
