//! Filters as ClickHouse conditions, where they mean exactly the same there. Floats never do:
//! the two order NaN and the zeros differently.

use arrow::datatypes::{DataType, Decimal128Type, Decimal256Type, DecimalType, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::{BinaryExpr, Expr, Like, Operator};

use super::kind::{Shape, Text};
use super::relation::Column;
use super::syntax;
use super::values::is_uuid;

/// The server refuses a statement of 256KiB, or of 50,000 nodes.
const MOST_BYTES: usize = 16 << 10;
const MOST_DEPTH: usize = 32;

pub fn condition(filter: &Expr, columns: &[Column]) -> Option<String> {
    Translator(columns).condition(filter, 0).filter(|sql| sql.len() <= MOST_BYTES)
}

struct Translator<'a>(&'a [Column]);

impl Translator<'_> {
    fn condition(&self, filter: &Expr, depth: usize) -> Option<String> {
        let inner = |filter: &Expr| (depth < MOST_DEPTH).then(|| self.condition(filter, depth + 1))?;
        Some(match filter {
            Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) => {
                format!("({} {op} {})", inner(left)?, inner(right)?)
            }
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => match left.as_literal() {
                Some(_) => self.comparison(right, op.swap()?, left)?,
                None => self.comparison(left, *op, right)?,
            },
            // A filter that was accepted may since have been simplified to this.
            Expr::Literal(ScalarValue::Boolean(truth), _) => {
                truth.map_or_else(|| "NULL".to_owned(), |is| is.to_string())
            }
            Expr::Not(filter) => format!("not({})", inner(filter)?),
            Expr::IsNull(value) => format!("isNull({})", self.column(value)?.selected()),
            Expr::IsNotNull(value) => format!("isNotNull({})", self.column(value)?.selected()),
            Expr::Column(_) => {
                self.column(filter).filter(|column| column.kind.arrow() == DataType::Boolean)?.selected()
            }
            // What the server's own IN says of NULL depends on a setting.
            Expr::InList(InList { expr, list, negated }) if !list.is_empty() => {
                let tests = list.iter().map(|value| self.comparison(expr, Operator::Eq, value));
                negate(tests.collect::<Option<Vec<_>>>()?.join(" OR "), *negated)
            }
            Expr::Like(Like { negated, expr, pattern, escape_char: None, case_insensitive: false }) => {
                let column =
                    self.column(expr).filter(|column| matches!(column.kind.shape, Shape::Text(_)))?;
                let pattern = pattern.as_literal()?.try_as_str()?.filter(|text| !text.contains('\\'))?;
                negate(format!("{} LIKE {}", column.selected(), syntax::text(pattern)), *negated)
            }
            _ => return None,
        })
    }

    fn column(&self, value: &Expr) -> Option<&Column> {
        let name = &value.try_as_col()?.name;
        let column = self.0.iter().find(|column| column.name == *name)?;
        (!column.kind.arrow().is_nested() && !matches!(column.kind.shape, Shape::State)).then_some(column)
    }

    fn comparison(&self, column: &Expr, op: Operator, value: &Expr) -> Option<String> {
        use Operator::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
        let (column, value) = (self.column(column)?, value.as_literal()?);
        if !matches!(op, Eq | NotEq | Lt | LtEq | Gt | GtEq) || value.is_null() {
            return None;
        }
        let stored = syntax::name(&column.name);
        let Shape::Text(form) = column.kind.shape else {
            let value = Some(value).filter(|value| value.data_type() == column.kind.arrow())?;
            return Some(format!("{stored} {op} {}", literal(value, &column.kind.shape)?));
        };
        let text = value.try_as_str()??;
        // The stored value can use an index. It is compared where only this text stands for it.
        let is_exact = match form {
            Text::Uuid => is_uuid(text) && !text.bytes().any(|byte| byte.is_ascii_uppercase()),
            Text::Fixed(size) => text.len() == size && !text.ends_with('\0'),
            _ => false,
        };
        let compared = if op == Eq && is_exact { stored } else { column.selected() };
        Some(format!("{compared} {op} {}", syntax::text(text)))
    }
}

fn negate(condition: String, is_negated: bool) -> String {
    format!("{}({condition})", if is_negated { "not" } else { "" })
}

fn literal(value: &ScalarValue, shape: &Shape) -> Option<String> {
    let decimal =
        |digits: String, precision, scale| format!("CAST('{digits}', 'Decimal({precision}, {scale})')");
    Some(match *value {
        ScalarValue::Decimal256(Some(units), ..) if matches!(shape, Shape::Wide { .. }) => {
            format!("toInt256('{units}')")
        }
        ScalarValue::Decimal128(Some(units), precision, scale) => {
            decimal(Decimal128Type::format_decimal(units, precision, scale), precision, scale)
        }
        ScalarValue::Decimal256(Some(units), precision, scale) => {
            decimal(Decimal256Type::format_decimal(units, precision, scale), precision, scale)
        }
        ScalarValue::Date32(Some(day)) => from_ticks(day.into(), &DataType::Date32),
        ScalarValue::TimestampMicrosecond(Some(tick), _)
        | ScalarValue::TimestampNanosecond(Some(tick), _) => from_ticks(tick, &value.data_type()),
        ScalarValue::Boolean(Some(truth)) => truth.to_string(),
        _ if value.data_type().is_integer() => value.to_string(),
        _ => return None,
    })
}

/// A date, time or integer, from the number that Arrow holds for it.
pub fn from_ticks(ticks: i64, arrow: &DataType) -> String {
    match arrow {
        DataType::Date32 => format!("(toDate32('1970-01-01') + {ticks})"),
        DataType::Timestamp(TimeUnit::Nanosecond, _) => {
            format!("fromUnixTimestamp64Nano(toInt64({ticks}), 'UTC')")
        }
        DataType::Timestamp(..) => format!("fromUnixTimestamp64Micro(toInt64({ticks}), 'UTC')"),
        _ => ticks.to_string(),
    }
}

/// The reverse of [`from_ticks`], for the server to work out.
pub fn to_ticks(value: &str, arrow: &DataType) -> String {
    match arrow {
        DataType::Date32 => format!("toInt32({value})"),
        DataType::Timestamp(TimeUnit::Nanosecond, _) => {
            format!("toUnixTimestamp64Nano(toDateTime64({value}, 9))")
        }
        DataType::Timestamp(..) => format!("toUnixTimestamp64Micro(toDateTime64({value}, 6))"),
        _ => value.to_owned(),
    }
}
