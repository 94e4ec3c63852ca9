//! `weir usage`: what a set of logs cost, grouped.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Decimal128Array, Int64Array, RecordBatch, StringViewArray};
use arrow::compute::{filter_record_batch, not, sum, sum_checked};
use arrow::datatypes::{DataType, Decimal128Type, Field, Int64Type, Schema, SchemaRef};
use chrono::{DateTime, Days, Months, NaiveDate, NaiveDateTime, NaiveTime};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::functions::expr_fn::to_char;
use datafusion::functions_aggregate::expr_fn as aggregates;
use datafusion::logical_expr::{Expr, ExprFunctionExt, ExprSchemable, ident, lit};
use datafusion::prelude::SessionContext;
use futures::TryStreamExt;
use weir_engine::config::Zone;
use weir_engine::events::BUCKETS;
use weir_engine::output::cell_texts;
use weir_engine::pipeline::frame;
use weir_engine::sql::{explain, expression};
use weir_engine::store::Count;
use weir_engine::{Engine, Error, Finding, Problem, Result};
use weir_operators::calendar::{Bound, first_instant};
use weir_operators::meter::findings;
use weir_operators::window::grouping;

const UNTIMED: &str = "untimed rows";

pub struct Request {
    pub paths: Vec<String>,
    pub by: Vec<String>,
    pub since: Option<String>,
    pub until: Option<String>,
    pub filter: Option<String>,
    pub zone: Zone,
    /// Whether to end with a row of totals. The grouping columns are then text.
    pub total: bool,
}

/// Rows of grouping columns and sums. Behind them come hidden counts, which become findings.
pub struct Report {
    rows: SendableRecordBatchStream,
    schema: SchemaRef,
    keys: usize,
    total: bool,
    sums: Vec<Option<i128>>,
    findings: Vec<Finding>,
    left_out: i64,
}

impl Report {
    pub async fn start(engine: &Engine, session: &SessionContext, request: Request) -> Result<Self> {
        let state = session.state();
        let mut rows = frame("usage", crate::usage_function::table(engine, request.paths.clone()))?;
        let schema = Arc::clone(rows.schema());
        let by = request.by.iter().flat_map(|list| split_list(list));
        let mut keys = by.map(|name| key(&state, name, &schema, request.zone)).collect::<Result<Vec<_>>>()?;
        let order: Vec<_> =
            keys.iter().map(|key| ident(key.schema_name().to_string()).sort(true, false)).collect();
        if let Some(filter) = &request.filter {
            let filter = filter_expression(&state, filter, &schema, request.zone)?;
            rows = rows.filter(filter).map_err(|error| explain(error, &["--where"]))?;
        }
        // Calls without a time are neither in a range nor out of it, so they are counted apart.
        if let Some(range) = request.range()? {
            rows = rows.filter(range.or(ident("event_time").is_null()))?;
            keys.push(ident("event_time").is_null().alias(UNTIMED));
        }
        let count = |rows: Expr| aggregates::count(lit(1)).filter(rows).build();
        let summed = BUCKETS.iter().map(|bucket| bucket.name).chain(["cost"]);
        let mut measures = vec![aggregates::count(lit(1)).alias("calls")];
        measures.extend(summed.map(|name| aggregates::sum(ident(name)).alias(name)));
        measures.push(count(ident("cost").is_null())?.alias("unpriced_calls"));
        let (shown, findings) = (order.len() + measures.len(), findings());
        for finding in &findings {
            measures.push(count(finding.rows.clone())?.alias(finding.label));
        }
        let sums = vec![None; measures.len()];
        let mut plan = rows.aggregate(keys, measures).map_err(|error| explain(error, &["--by"]))?;
        if !order.is_empty() {
            plan = plan.sort(order.clone())?;
        }
        let rows = session.execute_logical_plan(plan.build()?).await?.execute_stream().await?;
        let (all, total) = (rows.schema(), request.total && !order.is_empty());
        let fields = all.fields().iter().filter(|field| field.name() != UNTIMED).take(shown).enumerate().map(
            |(index, field)| {
                let kind =
                    if total && index < order.len() { DataType::Utf8View } else { field.data_type().clone() };
                Field::new(field.name(), kind, true)
            },
        );
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        Ok(Self { rows, schema, keys: order.len(), total, sums, findings, left_out: 0 })
    }

    pub fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    /// Gives every row to `write`, and returns what the totals should be read with.
    pub async fn finish(mut self, mut write: impl FnMut(&RecordBatch) -> Result<()>) -> Result<Vec<Count>> {
        while let Some(batch) = self.rows.try_next().await? {
            let batch = self.drop_untimed(batch)?;
            self.add_up(&batch)?;
            let mut columns = batch.columns()[..self.schema.fields().len()].to_vec();
            for key in columns[..self.keys].iter_mut().filter(|_| self.total) {
                *key = Arc::new(StringViewArray::from_iter(cell_texts(key)?));
            }
            write(&RecordBatch::try_new(self.schema(), columns)?)?;
        }
        if self.total && self.sums[0].is_some() {
            write(&self.total_row()?)?;
        }
        let counts = self.findings.iter().zip(&self.sums[self.sums.len() - self.findings.len()..]);
        let count = |label: &str, rows, incomplete| Count { label: label.to_owned(), rows, incomplete };
        let counts =
            counts.map(|(finding, rows)| count(finding.label, rows.unwrap_or(0) as i64, finding.incomplete));
        let left_out = count("without a time, so left out by --since or --until", self.left_out, false);
        Ok(counts.chain([left_out]).filter(|count| count.rows > 0).collect())
    }

    fn drop_untimed(&mut self, mut batch: RecordBatch) -> Result<RecordBatch> {
        let Ok(index) = batch.schema_ref().index_of(UNTIMED) else { return Ok(batch) };
        let untimed = batch.remove_column(index);
        let calls = arrow::compute::filter(batch.column(self.keys), untimed.as_boolean())?;
        self.left_out += sum(calls.as_primitive::<Int64Type>()).unwrap_or(0);
        Ok(filter_record_batch(&batch, &not(untimed.as_boolean())?)?)
    }

    fn add_up(&mut self, batch: &RecordBatch) -> Result<()> {
        for (total, column) in self.sums.iter_mut().zip(&batch.columns()[self.keys..]) {
            let part = match column.as_primitive_opt::<Int64Type>() {
                Some(counts) => sum_checked(counts)?.map(i128::from),
                None => sum_checked(column.as_primitive::<Decimal128Type>())?,
            };
            *total = part.map(|part| part + total.unwrap_or(0)).or(*total);
        }
        Ok(())
    }

    fn total_row(&self) -> Result<RecordBatch> {
        let cell = |(index, field): (usize, &Arc<Field>)| -> ArrayRef {
            match (index.checked_sub(self.keys), field.data_type()) {
                (None, _) => Arc::new(StringViewArray::from(vec![if index == 0 { "Total" } else { "" }])),
                (Some(sum), DataType::Int64) => {
                    Arc::new(Int64Array::from(vec![self.sums[sum].and_then(|sum| sum.try_into().ok())]))
                }
                (Some(sum), money) => {
                    Arc::new(Decimal128Array::from(vec![self.sums[sum]]).with_data_type(money.clone()))
                }
            }
        };
        Ok(RecordBatch::try_new(self.schema(), self.schema.fields().iter().enumerate().map(cell).collect())?)
    }
}

/// Splits at the commas that are outside brackets and quotes.
fn split_list(list: &str) -> impl Iterator<Item = &str> {
    let (mut depth, mut quoted) = (0, false);
    let separates = move |character: char| {
        match character {
            '\'' => quoted = !quoted,
            '(' | '[' if !quoted => depth += 1,
            ')' | ']' if !quoted => depth -= 1,
            _ => {}
        }
        character == ',' && depth == 0 && !quoted
    };
    list.split(separates).map(str::trim).filter(|item| !item.is_empty())
}

const PERIODS: [&str; 3] = ["day", "week", "month"];

fn period(name: &str, zone: Zone) -> Expr {
    let date = Bound::Date.function().call(vec![ident("event_time"), lit(name), lit(zone.0.name())]);
    if name == "month" { to_char(date, lit("%Y-%m")) } else { date }
}

/// The table's columns, and the periods as if they were columns too.
fn with_periods(schema: &DFSchema) -> Result<DFSchema> {
    let field =
        |name| Field::new(name, if name == "month" { DataType::Utf8 } else { DataType::Date32 }, true);
    Ok(schema.join(&Schema::new(PERIODS.map(field).to_vec()).try_into()?)?)
}

fn expand_periods(expression: Expr, zone: Zone) -> Result<Expr> {
    use datafusion::common::tree_node::{Transformed, TreeNode};
    let expand = |node| match node {
        Expr::Column(column) if PERIODS.contains(&column.name()) => {
            Ok(Transformed::yes(period(&column.name, zone)))
        }
        other => Ok(Transformed::no(other)),
    };
    Ok(expression.transform_up(expand)?.data)
}

fn key(state: &SessionState, text: &str, schema: &DFSchema, zone: Zone) -> Result<Expr> {
    let key = expand_periods(grouping(state, text, &with_periods(schema)?, &["--by"])?, zone)?;
    let mut name = key.schema_name().to_string();
    let mut value = key.unalias();
    if matches!(value.get_type(schema), Ok(DataType::Map(..))) {
        value = weir_operators::text::function().call(vec![value]);
    }
    // The sum of the same name keeps it.
    if BUCKETS.iter().map(|bucket| bucket.name).chain(["calls", "cost"]).any(|sum| sum == name) {
        name = format!("{name}_each");
    }
    Ok(value.alias(name))
}

fn filter_expression(state: &SessionState, text: &str, schema: &DFSchema, zone: Zone) -> Result<Expr> {
    expand_periods(expression(state, text, &with_periods(schema)?, &["--where"])?, zone)
}

impl Request {
    fn range(&self) -> Result<Option<Expr>> {
        let bound = |option: &str, text: &Option<String>| {
            let unreadable = |text| {
                let problem = Problem::new(format!("`{text}` is not a date or time")).under(option);
                Error::from(
                    problem.help("write 2026-09, 2026-09-30, 2026-09-30T14:00 or 2026-09-30T14:00:00Z"),
                )
            };
            text.as_ref().map(|text| span(text, self.zone).ok_or_else(|| unreadable(text))).transpose()
        };
        let since = bound("--since", &self.since)?.map(|(start, _)| start);
        let until = bound("--until", &self.until)?.map(|(_, end)| end);
        if since.zip(until).is_some_and(|(since, until)| since >= until) {
            return Err(Problem::new("--since is not before --until").into());
        }
        let time = |micros| lit(ScalarValue::TimestampMicrosecond(Some(micros), Some("UTC".into())));
        let since = since.map(|micros| ident("event_time").gt_eq(time(micros)));
        Ok(since
            .into_iter()
            .chain(until.map(|micros| ident("event_time").lt(time(micros))))
            .reduce(Expr::and))
    }
}

/// The start and end of the month, day or moment that `text` names, in microseconds.
pub fn span(text: &str, Zone(zone): Zone) -> Option<(i64, i64)> {
    if let Ok(moment) = DateTime::parse_from_rfc3339(text) {
        return Some((moment.timestamp_micros(), moment.timestamp_micros()));
    }
    let instant = |local: NaiveDateTime| first_instant(zone, local.and_utc().timestamp_micros());
    let midnight = |date: NaiveDate| instant(date.and_time(NaiveTime::MIN));
    let spaced = text.replace('T', " ");
    if let Some(local) =
        ["%F %T%.f", "%F %R"].iter().find_map(|format| NaiveDateTime::parse_from_str(&spaced, format).ok())
    {
        return instant(local).map(|moment| (moment, moment));
    }
    let date = |text: &str, format| {
        NaiveDate::parse_from_str(text, format).ok().filter(|date| date.format(format).to_string() == text)
    };
    if let Some(day) = date(text, "%F").or_else(|| date(text, "%Y%m%d")) {
        return midnight(day).zip(midnight(day.checked_add_days(Days::new(1))?));
    }
    let first = date(&format!("{text}-01"), "%F")?;
    midnight(first).zip(midnight(first.checked_add_months(Months::new(1))?))
}
