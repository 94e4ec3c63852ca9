//! ClickHouse's types, and the Arrow types that stand for them.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, TimeUnit};

use super::syntax;

/// The most digits that Arrow's widest decimal has.
pub const WIDE_DIGITS: u8 = 76;
const MOST_DEPTH: usize = 64;

const PLAIN: [(&str, DataType); 11] = [
    ("Bool", DataType::Boolean),
    ("Int8", DataType::Int8),
    ("Int16", DataType::Int16),
    ("Int32", DataType::Int32),
    ("Int64", DataType::Int64),
    ("UInt8", DataType::UInt8),
    ("UInt16", DataType::UInt16),
    ("UInt32", DataType::UInt32),
    ("UInt64", DataType::UInt64),
    ("Float32", DataType::Float32),
    ("Float64", DataType::Float64),
];

#[derive(Debug, Clone)]
pub struct Kind {
    pub shape: Shape,
    pub is_nullable: bool,
}

#[derive(Debug, Clone)]
pub enum Shape {
    /// A number or `Bool` that Arrow has too.
    Plain(DataType),
    BFloat16,
    /// An integer of 128 or 256 bits.
    Wide {
        is_signed: bool,
        bits: u16,
    },
    Text(Text),
    /// `Date32` if wide, and else `Date`.
    Date {
        is_wide: bool,
    },
    /// `DateTime64` with so many digits after the second, or `DateTime`.
    Time(Option<u8>),
    List(Box<Kind>),
    Map(Box<[Kind; 2]>),
    /// Elements without names are named by their number, from 1.
    Tuple(Vec<(String, Kind)>),
    /// An `AggregateFunction`, which only the server can make sense of.
    State,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Text {
    String,
    Fixed(usize),
    Uuid,
    Ipv4,
    Ipv6,
    /// An `Enum` or `JSON`: the server parses it, and refuses what it cannot.
    Parsed,
    /// Any other type, which is read as the server prints it.
    Printed,
}

impl Kind {
    pub fn parse(written: &str) -> Self {
        Self::nested(written, 0)
    }

    fn nested(written: &str, depth: usize) -> Self {
        let (name, arguments) = match written.trim().strip_suffix(')').and_then(|rest| rest.split_once('(')) {
            Some((name, arguments)) => (name, syntax::items(arguments)),
            None => (written.trim(), Vec::new()),
        };
        let inner = |written| Self::nested(written, depth + 1);
        let printed = Shape::Text(Text::Printed);
        let shape = match (name, arguments.as_slice()) {
            _ if depth > MOST_DEPTH => printed,
            ("Nullable", [of]) => return Self { is_nullable: true, ..inner(of) },
            ("LowCardinality", [of]) | ("SimpleAggregateFunction", [_, of]) => return inner(of),
            ("Nothing" | "Dynamic" | "Variant", _) => return Self { shape: printed, is_nullable: true },
            ("Array", [of]) => Shape::List(Box::new(inner(of))),
            ("Map", [key, value]) => Shape::Map(Box::new([inner(key), inner(value)])),
            ("Tuple", [_, ..]) => Self::tuple(&arguments, depth),
            ("Nested", _) => {
                Shape::List(Box::new(Self { shape: Self::tuple(&arguments, depth), is_nullable: false }))
            }
            _ => scalar(name, &arguments).unwrap_or(printed),
        };
        Self { shape, is_nullable: false }
    }

    fn tuple(elements: &[&str], depth: usize) -> Shape {
        let element = |(number, written): (usize, &&str)| match syntax::leading_name(written) {
            (name, rest) if rest.starts_with(' ') => (name, Self::nested(rest, depth + 1)),
            _ => (number.to_string(), Self::nested(written, depth + 1)),
        };
        Shape::Tuple((1..).zip(elements).map(element).collect())
    }

    /// Its type in Weir.
    pub fn arrow(&self) -> DataType {
        match &self.shape {
            Shape::Plain(same) => same.clone(),
            Shape::BFloat16 => DataType::Float32,
            Shape::Wide { .. } => DataType::Decimal256(WIDE_DIGITS, 0),
            Shape::Text(_) | Shape::State => DataType::Utf8,
            Shape::Date { .. } => DataType::Date32,
            Shape::Time(Some(7..)) => time(TimeUnit::Nanosecond),
            Shape::Time(_) => time(TimeUnit::Microsecond),
            Shape::List(item) => DataType::new_list(item.arrow(), true),
            Shape::Map(pair) => DataType::Map(entries(entry(pair[0].arrow(), pair[1].arrow())), false),
            Shape::Tuple(elements) => DataType::Struct(
                elements.iter().map(|(name, kind)| Field::new(name, kind.arrow(), true)).collect(),
            ),
        }
    }

    /// Whether it, or any part of it, passes `test`.
    pub fn holds(&self, test: fn(&Shape) -> bool) -> bool {
        match &self.shape {
            Shape::List(item) => item.holds(test),
            Shape::Map(pair) => pair.iter().any(|kind| kind.holds(test)),
            Shape::Tuple(elements) => elements.iter().any(|(_, kind)| kind.holds(test)),
            scalar => test(scalar),
        }
    }

    /// `value`, in a type that every version of the server writes to Arrow alike.
    pub fn for_arrow(&self, value: &str) -> String {
        match self.holds(|shape| !matches!(shape, Shape::Plain(_) | Shape::Text(Text::String))) {
            true => format!("CAST({value}, {})", syntax::text(&self.portable())),
            false => value.to_owned(),
        }
    }

    fn portable(&self) -> String {
        let written = match &self.shape {
            Shape::Wide { is_signed: false, bits: 256 } => "UInt256".to_owned(),
            Shape::Wide { .. } => "Int256".to_owned(),
            Shape::List(item) => format!("Array({})", item.portable()),
            Shape::Map(pair) => format!("Map({}, {})", pair[0].portable(), pair[1].portable()),
            // Without names, elements are cast by position.
            Shape::Tuple(elements) => {
                format!(
                    "Tuple({})",
                    Vec::from_iter(elements.iter().map(|(_, kind)| kind.portable())).join(", ")
                )
            }
            _ => declare(&self.arrow(), false).unwrap_or_default(),
        };
        nullable(written, self.is_nullable)
    }
}

fn scalar(name: &str, arguments: &[&str]) -> Option<Shape> {
    Some(match (name, arguments) {
        ("String", _) => Shape::Text(Text::String),
        ("FixedString", [size]) => Shape::Text(Text::Fixed(size.parse().ok()?)),
        ("UUID", _) => Shape::Text(Text::Uuid),
        ("IPv4", _) => Shape::Text(Text::Ipv4),
        ("IPv6", _) => Shape::Text(Text::Ipv6),
        ("Enum8" | "Enum16" | "JSON", _) => Shape::Text(Text::Parsed),
        ("Date" | "Date32", _) => Shape::Date { is_wide: name == "Date32" },
        ("DateTime", _) => Shape::Time(None),
        ("DateTime64", [digits, ..]) => Shape::Time(Some(digits.parse().ok()?)),
        ("Int128" | "Int256", _) => Shape::Wide { is_signed: true, bits: name[3..].parse().ok()? },
        ("UInt128" | "UInt256", _) => Shape::Wide { is_signed: false, bits: name[4..].parse().ok()? },
        ("BFloat16", _) => Shape::BFloat16,
        ("Decimal", [precision, scale]) => {
            Shape::Plain(match (precision.parse().ok()?, scale.parse().ok()?) {
                (precision @ ..=38, scale) => DataType::Decimal128(precision, scale),
                (precision, scale) => DataType::Decimal256(precision, scale),
            })
        }
        ("AggregateFunction", _) => Shape::State,
        _ => Shape::Plain(PLAIN.into_iter().find(|(plain, _)| *plain == name)?.1),
    })
}

/// The ClickHouse type that holds every value of an Arrow type, if there is one.
pub fn declare(arrow: &DataType, is_nullable: bool) -> Option<String> {
    use DataType::*;
    let of = |field: &Field| declare(field.data_type(), field.is_nullable());
    let scalar = match arrow {
        Dictionary(_, values) => return declare(values, is_nullable),
        List(item) | LargeList(item) | FixedSizeList(item, _) => {
            return Some(format!("Array({})", of(item)?));
        }
        Map(entries, _) => {
            let Struct(pair) = entries.data_type() else { return None };
            return Some(format!(
                "Map({}, {})",
                declare(pair.first()?.data_type(), false)?,
                of(pair.last()?)?
            ));
        }
        Struct(fields) => {
            let named =
                fields.iter().map(|field| Some(format!("{} {}", syntax::name(field.name()), of(field)?)));
            return Some(format!("Tuple({})", named.collect::<Option<Vec<_>>>()?.join(", ")));
        }
        Null | Utf8 | LargeUtf8 | Utf8View => "String".to_owned(),
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => "String".to_owned(),
        Date32 | Date64 => "Date32".to_owned(),
        Timestamp(unit, _) => format!("DateTime64({}, 'UTC')", digits(*unit)),
        Decimal32(precision, scale @ 0..)
        | Decimal64(precision, scale @ 0..)
        | Decimal128(precision, scale @ 0..)
        | Decimal256(precision, scale @ 0..) => format!("Decimal({precision}, {scale})"),
        _ => PLAIN.into_iter().find(|(_, plain)| plain == arrow)?.0.to_owned(),
    };
    Some(nullable(scalar, is_nullable))
}

fn nullable(written: String, is_nullable: bool) -> String {
    if is_nullable { format!("Nullable({written})") } else { written }
}

pub fn digits(unit: TimeUnit) -> u8 {
    match unit {
        TimeUnit::Second => 0,
        TimeUnit::Millisecond => 3,
        TimeUnit::Microsecond => 6,
        TimeUnit::Nanosecond => 9,
    }
}

pub fn time(unit: TimeUnit) -> DataType {
    DataType::Timestamp(unit, Some("UTC".into()))
}

/// With [`entries`], names a map's parts as Weir's own `tags` does.
pub fn entry(key: DataType, value: DataType) -> Fields {
    Fields::from(vec![Field::new("key", key, false), Field::new("value", value, true)])
}

pub fn entries(entry: Fields) -> FieldRef {
    Arc::new(Field::new("entries", DataType::Struct(entry), false))
}
