//! The arguments of a function over a connection, which are constant expressions.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arrow::array::{Array, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, IntervalUnit, TimeUnit};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder};
use datafusion::prelude::{DataFrame, SessionContext};
use datafusion::sql::sqlparser::ast;

use crate::sql::{explain, expression};
use crate::{Engine, Problem, Result, lock};

const A_TIME: &str = "a time such as '2026-09-01T12:00:00Z' or now() - interval '1 hour'";

pub struct Call {
    pub engine: Engine,
    pub connection: String,
    /// Columns that the statement names and no table has.
    pub labels: Vec<String>,
    pub(super) placed: Vec<ScalarValue>,
    /// Reading one removes it, so that those left over are known to be mistakes.
    pub(super) named: Arc<Mutex<Vec<(String, ScalarValue)>>>,
}

/// An argument's position, from 0, or the name in `name => value`.
#[derive(Clone, Copy)]
pub enum Argument {
    At(usize),
    Named(&'static str),
}

impl From<usize> for Argument {
    fn from(index: usize) -> Self {
        Self::At(index)
    }
}

impl From<&'static str> for Argument {
    fn from(name: &'static str) -> Self {
        Self::Named(name)
    }
}

impl fmt::Display for Argument {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::At(index) => write!(f, "argument {}", index + 1),
            Self::Named(name) => write!(f, "`{name}`"),
        }
    }
}

/// Each reader gives `None` for an argument that is absent or null.
impl Call {
    fn read<T>(
        &self,
        which: Argument,
        what: &str,
        convert: fn(&ScalarValue) -> Option<T>,
    ) -> Result<Option<T>> {
        let value = match which {
            Argument::At(index) => self.placed.get(index).cloned(),
            Argument::Named(name) => {
                let mut named = lock(&self.named);
                named.iter().position(|(given, _)| given == name).map(|index| named.remove(index).1)
            }
        };
        let convert =
            |value| convert(&value).ok_or_else(|| Problem::new(format!("{which} must be {what}")).into());
        value.filter(|value| !value.is_null()).map(convert).transpose()
    }

    pub fn required<T>(&self, value: Option<T>, which: impl Into<Argument>) -> Result<T> {
        value.ok_or_else(|| Problem::new(format!("{} is missing", which.into())).into())
    }

    pub fn text(&self, which: impl Into<Argument>) -> Result<Option<String>> {
        self.read(which.into(), "text in single quotes", |value| Some(value.try_as_str()??.to_owned()))
    }

    pub fn integer(&self, which: impl Into<Argument>) -> Result<Option<i64>> {
        self.read(which.into(), "a whole number", |value| value.to_string().parse().ok())
    }

    pub fn boolean(&self, which: impl Into<Argument>) -> Result<Option<bool>> {
        self.read(which.into(), "true or false", |value| value.to_string().parse().ok())
    }

    /// Nanoseconds since 1970, in UTC. A number is seconds.
    pub fn time(&self, which: impl Into<Argument>) -> Result<Option<i64>> {
        self.read(which.into(), A_TIME, time)
    }

    /// A number is seconds.
    pub fn duration(&self, which: impl Into<Argument>) -> Result<Option<Duration>> {
        self.read(which.into(), "a length of time such as '15s' or interval '5 minutes'", duration)
    }

    /// A list's items as text. A single value needs no brackets.
    pub fn texts(&self, which: impl Into<Argument>) -> Result<Option<Vec<String>>> {
        self.read(which.into(), "a value or a list such as ['a', 'b'], without nulls", |value| {
            let one = value.to_array().ok()?;
            let items = one.as_list_opt::<i32>().map_or_else(|| Arc::clone(&one), |list| list.value(0));
            let items = cast(&items, &DataType::Utf8).ok()?;
            items.as_string::<i32>().iter().map(|item| item.map(str::to_owned)).collect()
        })
    }
}

fn seconds_as_nanos(value: &ScalarValue) -> Option<i64> {
    match value.cast_to(&DataType::Decimal128(38, 9)).ok()? {
        ScalarValue::Decimal128(nanos, ..) => nanos?.try_into().ok(),
        _ => None,
    }
}

fn time(value: &ScalarValue) -> Option<i64> {
    let kind = value.data_type();
    if kind.is_numeric() {
        return seconds_as_nanos(value);
    }
    let is_time = matches!(kind, DataType::Timestamp(..) | DataType::Date32 | DataType::Date64);
    match value.cast_to(&DataType::Timestamp(TimeUnit::Nanosecond, Some("UTC".into()))).ok()? {
        ScalarValue::TimestampNanosecond(nanos, _) if is_time || kind.is_string() => nanos,
        _ => None,
    }
}

fn duration(value: &ScalarValue) -> Option<Duration> {
    const DAY: i64 = 86_400_000_000_000;
    if let Some(length) =
        value.try_as_str().flatten().and_then(|text| text.parse::<crate::config::Duration>().ok())
    {
        return Some(length.0);
    }
    let nanos = match seconds_as_nanos(value) {
        Some(nanos) => nanos,
        None => match value.cast_to(&DataType::Interval(IntervalUnit::MonthDayNano)).ok()? {
            ScalarValue::IntervalMonthDayNano(Some(length)) if length.months == 0 => {
                DAY.checked_mul(length.days.into())?.checked_add(length.nanoseconds)?
            }
            _ => return None,
        },
    };
    Some(Duration::from_nanos(nanos.try_into().ok()?))
}

pub(super) async fn evaluate(state: &SessionState, value: ast::Expr) -> Result<ScalarValue> {
    let not_constant =
        || Problem::new("the arguments must be constants, not columns, subqueries or parameters");
    let has_inputs = |part: &ast::Expr| match part {
        ast::Expr::Identifier(_) | ast::Expr::CompoundIdentifier(_) | ast::Expr::Subquery(_) => true,
        ast::Expr::Value(value) => matches!(value.value, ast::Value::Placeholder(_)),
        _ => false,
    };
    let found = ast::visit_expressions(&value, |part| match has_inputs(part) {
        true => std::ops::ControlFlow::Break(()),
        false => std::ops::ControlFlow::Continue(()),
    });
    if found.is_break() {
        return Err(not_constant().help("text takes single quotes").into());
    }
    let value = state.create_logical_expr_from_sql_expr(
        ast::ExprWithAlias { expr: value, alias: None },
        &DFSchema::empty(),
    );
    constant(state, value.map_err(|error| explain(error, &[]))?, &[]).await
}

async fn constant(state: &SessionState, value: Expr, key: &[&str]) -> Result<ScalarValue> {
    if let Expr::Literal(value, _) = value {
        return Ok(value);
    }
    let job = async {
        let plan = LogicalPlanBuilder::empty(true).project([value])?.build()?;
        let batches = DataFrame::new(state.clone(), plan).collect().await?;
        let column = batches.iter().flat_map(|batch| batch.columns()).find(|column| !column.is_empty());
        column.map_or(Ok(ScalarValue::Null), |column| ScalarValue::try_from_array(column, 0))
    };
    job.await.map_err(|error| explain(error, key))
}

/// A time in YAML, which may be an SQL expression, as nanoseconds since 1970.
pub async fn moment(session: &SessionContext, text: &str, key: &str) -> Result<i64> {
    if let Some(nanos) = time(&text.into()) {
        return Ok(nanos);
    }
    let mistake = || Problem::new(format!("`{text}` is not {A_TIME}")).under(key);
    let state = session.state();
    let value = expression(&state, text, &DFSchema::empty(), &[key]).map_err(|_| mistake())?;
    // A misspelt date such as 2026-13-01 would otherwise be a subtraction.
    let is_plain = matches!(value, Expr::Literal(..));
    let value = constant(&state, value, &[key]).await?;
    Ok(time(&value).filter(|_| is_plain || !value.data_type().is_numeric()).ok_or_else(mistake)?)
}
