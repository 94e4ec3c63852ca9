//! A meter seen on its own: its totals by period, and the rows behind one invoice line.

use std::ops::RangeInclusive;
use std::sync::Arc;

use datafusion::logical_expr::{Expr, lit};
use datafusion::prelude::DataFrame;
use weir_engine::{Edge, Error, Problem, Result};

use super::documents::Line;
use super::measure::measure_with;
use super::meter::{Meter, owner_and_time};
use super::plan::{Charge, Price};
use super::usage::Total;
use super::{Month, Number, Terms};
use crate::stateful::{Rows, instant, names, signed};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MeterTotal {
    pub account: String,
    pub month: Month,
    pub start: i64,
    pub end: i64,
    pub quantity: Number,
    /// Calls in the period that have no cost.
    pub unpriced: u64,
}

/// For each period in which an account has a subscription, the total of the rows under it.
/// `rows` are the standing rows of the meter's table.
pub async fn meter_totals(
    terms: &Arc<Terms>,
    meter: &str,
    rows: DataFrame,
    months: RangeInclusive<Month>,
) -> Result<Vec<MeterTotal>> {
    let unknown = || Problem::new(format!("unknown meter `{meter}`")).suggest(meter, terms.meters.keys());
    let meter = Meter { grouped_by: Vec::new(), ..terms.meters.get(meter).ok_or_else(unknown)?.clone() };
    let calendars = || terms.accounts.values().map(|account| account.calendar);
    let start = calendars().map(|calendar| calendar.bounds(*months.start()).0).min().unwrap_or_default();
    let end = calendars().map(|calendar| calendar.bounds(*months.end()).1).max().unwrap_or_default();
    let rows = rows.filter(super::between(start, end))?;
    let usage = measure_with(terms, vec![meter.clone()], &meter.table, rows).await?;
    let mut totals = Vec::new();
    for account in terms.accounts.values() {
        for month in months.start().through(*months.end()) {
            let (usage, segments) = (usage.of(&account.name), account.segments(month));
            let (mut total, (start, end)) = (Total::default(), account.calendar.bounds(month));
            let groups =
                segments.iter().flat_map(|segment| usage.groups(&meter.name, segment.start, segment.end));
            groups.for_each(|group| total.merge(&group.total));
            totals.extend((!segments.is_empty()).then(|| MeterTotal {
                account: account.name.clone(),
                month,
                start,
                end,
                quantity: total.quantity(),
                unpriced: usage.counts((start, end)).unpriced.unsigned_abs(),
            }));
        }
    }
    Ok(totals)
}

/// The rows behind a line.
pub struct LineRows {
    /// With `weir_value`, and a sign and a number as an updated table has them.
    pub rows: DataFrame,
    /// What a cost is multiplied by, if the line is cost-plus.
    pub markup: Option<Number>,
}

/// Of `rows`, which are a table as it is stored, those that the charge and group of `line` take.
pub fn line_rows(terms: &Terms, line: &Line, rows: DataFrame, edge: Edge) -> Result<LineRows> {
    let gone = || Error::Refused("weir.yaml no longer has the charge that gave this line".into());
    let account = terms.accounts.get(&line.account).ok_or_else(gone)?;
    let segments = account.segments(line.covers().parse().map_err(Error::Internal)?);
    let covers = |segment: &&super::Segment| (segment.start..segment.end).contains(&line.charge_start.0);
    let version = segments.iter().find(covers).ok_or_else(gone)?.version;
    let index = version.charges.iter().position(|charge| Some(&charge.name) == line.charge.as_ref());
    let (charge, earlier) = version.charges[..=index.ok_or_else(gone)?].split_last().ok_or_else(gone)?;
    let meter = &terms.meters[&charge.meter];

    let (state, plan) = rows.into_parts();
    let mut columns = names(plan.schema().as_arrow());
    columns.retain(|name| !name.starts_with(weir_engine::hidden::PREFIX));
    let plan = signed(Rows::from(plan), edge, &columns)?.build()?;
    let planned = meter.plan(&state, plan.schema())?;
    let dimension = |name: &String| {
        meter.grouped_by.iter().position(|known| known == name).map(|index| planned.dimensions[index].clone())
    };
    let takes = |charge: &Charge| {
        let holds = |(name, allowed): &(String, Vec<String>)| {
            Some(dimension(name)?.in_list(allowed.iter().map(lit).collect(), false).is_true())
        };
        charge.matching.iter().filter_map(holds).fold(lit(true), Expr::and)
    };
    let [owner, time] = owner_and_time(&meter.table, plan.schema())?;
    let mut conditions = vec![
        owner.eq(lit(&line.account)),
        time.clone().gt_eq(instant(line.charge_start.0)),
        time.lt(instant(line.charge_end.0)),
        takes(charge),
    ];
    conditions.extend(earlier.iter().filter(|other| other.meter == charge.meter).map(|other| !takes(other)));
    let group: super::Named<Option<String>> =
        serde_json::from_str(line.dimensions.as_deref().unwrap_or("{}")).map_err(|_| gone())?;
    for (name, value) in group {
        let dimension = dimension(&name).ok_or_else(gone)?;
        conditions.push(value.map_or(dimension.clone().is_null(), |value| dimension.eq(lit(value))));
    }
    let value = planned.value.clone().unwrap_or(lit(1i64));
    conditions.extend(planned.filter.clone().into_iter().chain([value.clone().is_not_null()]));
    let rows = DataFrame::new(state, plan).filter(conditions.into_iter().fold(lit(true), Expr::and))?;
    let markup = match charge.price {
        Price::CostPlus(markup) => {
            Some(Number::ratio(&[markup, version.usd_rate.unwrap_or(Number::ONE)], &[], Number::PLACES)?)
        }
        _ => None,
    };
    Ok(LineRows { rows: rows.with_column("weir_value", value)?, markup })
}
