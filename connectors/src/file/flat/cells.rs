//! Turns cells into typed columns. A cell that does not fit exactly is a fault of its row.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Date32Array, Decimal128Array, Float64Array, Int64Array, MapArray,
    MapBuilder, MapFieldNames, StringBuilder, TimestampMicrosecondArray,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use weir_engine::events::{Column, MAX_COUNT, Type};
use weir_engine::{Result, money};

use super::numbers::{Doubt, Style};
use crate::file::rows::Faults;
use crate::time::{TimeParser, TimeRules};

const FINE_SCALE: i8 = 28;
const MICROSECONDS_A_DAY: i64 = 86_400_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ColumnType {
    /// Any value. Nested JSON stays JSON text.
    Text,
    /// A whole number of 64 bits.
    Integer,
    /// An exact number with up to 18 decimal places.
    Decimal,
    /// A decimal that is rounded to 18 places, where `decimal` would reject it.
    Money,
    /// A binary floating-point number.
    Float,
    /// `true` or `false`, `yes` or `no`, `1` or `0`.
    Boolean,
    /// An instant, held in UTC.
    Time,
    /// A calendar day.
    Date,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Text,
    Integer,
    /// An integer from 0 to [`MAX_COUNT`].
    Count,
    Decimal,
    /// A decimal with room for the 17 digits of a small printed float.
    Fine,
    /// A decimal that is rounded to 18 places rather than refused.
    Money,
    Float,
    Boolean,
    Time,
    Date,
    Tags,
}

impl From<ColumnType> for Kind {
    fn from(declared: ColumnType) -> Self {
        match declared {
            ColumnType::Text => Self::Text,
            ColumnType::Integer => Self::Integer,
            ColumnType::Decimal => Self::Decimal,
            ColumnType::Money => Self::Money,
            ColumnType::Float => Self::Float,
            ColumnType::Boolean => Self::Boolean,
            ColumnType::Time => Self::Time,
            ColumnType::Date => Self::Date,
        }
    }
}

impl Kind {
    pub fn of_event(column: &Column) -> Self {
        match column.holds {
            Type::Text => Self::Text,
            Type::Integer => Self::Count,
            Type::Decimal => Self::Money,
            Type::Float => Self::Float,
            Type::Time => Self::Time,
            Type::Boolean => Self::Boolean,
            Type::Tags => Self::Tags,
        }
    }

    pub fn of_arrow(data_type: &DataType) -> Self {
        match data_type {
            DataType::Boolean => Self::Boolean,
            DataType::Timestamp(..) => Self::Time,
            DataType::Date32 | DataType::Date64 => Self::Date,
            DataType::Map(..) => Self::Tags,
            other if other.is_integer() => Self::Integer,
            other if other.is_floating() => Self::Float,
            other if other.is_numeric() => Self::Decimal,
            _ => Self::Text,
        }
    }

    pub fn arrow(self) -> DataType {
        match self {
            Self::Text => Type::Text.arrow(),
            Self::Integer | Self::Count => DataType::Int64,
            Self::Decimal | Self::Money => money::MONEY,
            Self::Fine => DataType::Decimal128(money::PRECISION, FINE_SCALE),
            Self::Float => DataType::Float64,
            Self::Boolean => DataType::Boolean,
            Self::Time => Type::Time.arrow(),
            Self::Date => DataType::Date32,
            Self::Tags => Type::Tags.arrow(),
        }
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Text => "text",
            Self::Integer => "a whole number",
            Self::Count => "a count from 0 to 10^12",
            Self::Decimal => "a number with at most 18 decimal places",
            Self::Fine => "a number below 10^10 with at most 28 decimal places",
            Self::Money | Self::Float => "a number",
            Self::Boolean => "true or false",
            Self::Time => "a time",
            Self::Date => "a date",
            Self::Tags => "a JSON object of tags",
        }
    }

    /// Whether an expression of this type can mean a value of this kind.
    pub fn accepts(self, given: &DataType) -> bool {
        let is_time = |kind| matches!(kind, Self::Time | Self::Date);
        match (self, Self::of_arrow(given)) {
            (Self::Tags, Self::Tags) => true,
            _ if given.is_nested() => false,
            (Self::Text, _) | (_, Self::Text) | (Self::Boolean, Self::Boolean | Self::Integer) => true,
            (Self::Boolean | Self::Tags, _) | (_, Self::Boolean) => false,
            (wanted, given) => is_time(wanted) || !is_time(given),
        }
    }
}

/// How one file writes times and numbers.
pub struct Spelling {
    times: TimeParser,
    /// For times that Arrow printed, which no `time_format` describes.
    printed_times: TimeParser,
    days: TimeParser,
    /// `None` where numbers are always plain.
    numbers: Option<Style>,
}

/// `None` when nothing more can be said than that the cell is not of its kind.
type Misfit = Option<String>;

impl Spelling {
    pub fn new(rules: &TimeRules, numbers: Option<Style>) -> Self {
        Self {
            times: TimeParser::new(rules),
            printed_times: TimeParser::new(&TimeRules { format: None, ..rules.clone() }),
            days: TimeParser::new(&TimeRules { zone: None, ..rules.clone() }),
            numbers,
        }
    }

    pub fn number<'a>(&self, text: &'a str, whole: bool) -> Result<Cow<'a, str>, Doubt> {
        self.numbers.map_or(Ok(text.trim().into()), |style| style.plain(text, whole))
    }

    pub fn is_time(&self, text: &str) -> bool {
        self.times.parse(text).is_ok()
    }

    /// The narrowest exact kind for a plain number.
    pub fn kind_of_number(plain: &str) -> Kind {
        match (plain.parse::<i64>(), places(plain)) {
            (Ok(_), _) => Kind::Integer,
            (_, ..=18) if money::parse(plain).is_some() && plain.contains(['.', 'e', 'E']) => Kind::Decimal,
            (_, 19..) if exact(plain, FINE_SCALE).is_some() => Kind::Fine,
            _ => Kind::Text,
        }
    }

    fn plain<'a>(&self, text: &'a str, whole: bool) -> Result<Cow<'a, str>, Misfit> {
        self.number(text, whole).map_err(|doubt| {
            let ambiguous = "its comma or point may mark decimals or thousands; set `decimal_comma`";
            (doubt == Doubt::Ambiguous).then(|| ambiguous.into())
        })
    }

    fn integer(&self, text: &str) -> Result<i64, Misfit> {
        if let Ok(number) = text.parse() {
            return Ok(number);
        }
        let units = exact(&self.plain(text, true)?, money::SCALE).filter(|units| units % money::ONE == 0);
        units.and_then(|units| i64::try_from(units / money::ONE).ok()).ok_or(None)
    }

    pub fn convert(
        &self,
        values: &ArrayRef,
        kind: Kind,
        name: &str,
        faults: &mut Faults,
    ) -> Result<ArrayRef> {
        let (given, wanted) = (values.data_type(), kind.arrow());
        let is_alike = matches!(
            (kind, given),
            (Kind::Time, DataType::Timestamp(_, Some(_))) | (Kind::Tags, DataType::Map(..))
        );
        if (given == &wanted && kind != Kind::Count) || kind == Kind::Text || is_alike {
            return Ok(cast(values, &wanted)?);
        }
        if let (Kind::Count, Some(counts)) = (kind, values.as_primitive_opt::<Int64Type>())
            && counts.iter().flatten().all(|count| (0..=MAX_COUNT).contains(&count))
        {
            return Ok(Arc::clone(values));
        }
        // A file's way of writing says nothing about text that Arrow printed from a typed value.
        let printed = Kind::of_arrow(given) != Kind::Text;
        if printed && self.numbers.is_some() && !given.is_temporal() {
            return Self::new(&TimeRules::default(), None).convert(values, kind, name, faults);
        }
        let times = if printed { &self.printed_times } else { &self.times };
        let cells = cast(values, &DataType::Utf8View)?;
        let mut cells = Cells { cells: &cells, kind, name, faults };
        Ok(match kind {
            Kind::Text => Arc::clone(cells.cells),
            Kind::Integer => Arc::new(cells.parse::<_, Int64Array>(|text| self.integer(text))),
            Kind::Count => Arc::new(cells.parse::<_, Int64Array>(|text| {
                Some(self.integer(text)?).filter(|count| (0..=MAX_COUNT).contains(count)).ok_or(None)
            })),
            Kind::Decimal | Kind::Fine | Kind::Money => {
                let units = cells.parse::<_, Decimal128Array>(|text| {
                    let plain = self.plain(text, false)?;
                    match kind {
                        Kind::Money if given.is_floating() => money::parse_float(&plain),
                        Kind::Money => money::parse(&plain),
                        Kind::Fine => exact(&plain, FINE_SCALE),
                        _ => exact(&plain, money::SCALE),
                    }
                    .ok_or(None)
                });
                Arc::new(units.with_data_type(wanted))
            }
            Kind::Float => Arc::new(
                cells.parse::<f64, Float64Array>(|text| self.plain(text, false)?.parse().or(Err(None))),
            ),
            Kind::Boolean => Arc::new(cells.parse::<_, BooleanArray>(|text| match &*text.to_lowercase() {
                "true" | "yes" | "1" => Ok(true),
                "false" | "no" | "0" => Ok(false),
                _ => Err(None),
            })),
            Kind::Time => {
                let instants =
                    cells.parse::<_, TimestampMicrosecondArray>(|text| times.parse(text).map_err(Some));
                Arc::new(instants.with_data_type(wanted))
            }
            Kind::Date => Arc::new(cells.parse::<_, Date32Array>(|text| {
                let instant =
                    Some(self.days.parse(text)?).filter(|instant| instant % MICROSECONDS_A_DAY == 0);
                instant.and_then(|instant| i32::try_from(instant / MICROSECONDS_A_DAY).ok()).ok_or(None)
            })),
            Kind::Tags => {
                let mut tags = Tags::new();
                let objects =
                    cells.parse::<IndexMap<String, Value>, Vec<_>>(|t| serde_json::from_str(t).or(Err(None)));
                for object in objects {
                    tags.push(object.iter().flatten().filter(|(_, value)| !value.is_null()).map(
                        |(key, value)| {
                            (key, Some(value.as_str().map_or_else(|| value.to_string(), str::to_owned)))
                        },
                    ))?;
                }
                tags.finish()
            }
        })
    }
}

struct Cells<'a> {
    cells: &'a ArrayRef,
    kind: Kind,
    name: &'a str,
    faults: &'a mut Faults,
}

impl Cells<'_> {
    fn parse<T, A: FromIterator<Option<T>>>(&mut self, parse: impl Fn(&str) -> Result<T, Misfit>) -> A {
        let Self { cells, kind, name, faults } = self;
        let parse_cell = |(row, cell): (usize, Option<&str>)| {
            let fault = |misfit: Misfit| match misfit {
                Some(cause) => faults.add(row, format!("`{name}`: {cause}")),
                None => faults.add(row, format!("`{name}` is not {}", kind.describe())),
            };
            parse(cell.map(str::trim).filter(|text| !text.is_empty())?).map_err(fault).ok()
        };
        cells.as_string_view().iter().enumerate().map(parse_cell).collect()
    }
}

/// How many decimal places a plain number needs.
fn places(plain: &str) -> i64 {
    let (mantissa, exponent) = plain.split_once(['e', 'E']).unwrap_or((plain, "0"));
    if !mantissa.contains(|digit| ('1'..='9').contains(&digit)) {
        return 0;
    }
    let written = mantissa.split_once('.').map_or(0, |(_, fraction)| fraction.trim_end_matches('0').len());
    written as i64 - i64::from(exponent.parse::<i32>().unwrap_or(i32::MIN))
}

fn exact(plain: &str, scale: i8) -> Option<i128> {
    // Moving the point lets the money parser serve any scale.
    let (mantissa, exponent) = plain.split_once(['e', 'E']).unwrap_or((plain, "0"));
    let exponent = exponent.parse::<i16>().ok()?.checked_add((scale - money::SCALE).into())?;
    money::parse(&format!("{mantissa}e{exponent}")).filter(|_| places(plain) <= scale.into())
}

/// Builds a `tags` column. A row without tags is null.
pub struct Tags(MapBuilder<StringBuilder, StringBuilder>);

impl Tags {
    pub fn new() -> Self {
        let names = MapFieldNames { entry: "entries".into(), key: "key".into(), value: "value".into() };
        Self(MapBuilder::new(Some(names), StringBuilder::new(), StringBuilder::new()))
    }

    pub fn push(
        &mut self,
        tags: impl Iterator<Item = (impl AsRef<str>, Option<impl AsRef<str>>)>,
    ) -> Result<()> {
        let mut any = false;
        for (key, value) in tags {
            self.0.keys().append_value(key);
            self.0.values().append_option(value);
            any = true;
        }
        Ok(self.0.append(any)?)
    }

    pub fn finish(mut self) -> ArrayRef {
        Arc::new(self.0.finish())
    }
}

/// One row of a `tags` column.
pub fn tags_of(tags: &MapArray, row: usize) -> impl Iterator<Item = (&str, Option<&str>)> {
    let (keys, values) = (tags.keys().as_string::<i32>(), tags.values().as_string::<i32>());
    let entries = tags.value_offsets()[row] as usize..tags.value_offsets()[row + 1] as usize;
    let entries = entries.filter(move |_| tags.is_valid(row));
    entries.map(|entry| (keys.value(entry), values.is_valid(entry).then(|| values.value(entry))))
}
