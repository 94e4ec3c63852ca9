//! The ledger's costs beside a provider's, by day and model.

mod costs;

use std::collections::BTreeMap;

use chrono::NaiveDate;
use datafusion::functions::datetime::expr_fn::date_bin;
use datafusion::functions_aggregate::expr_fn::{count, sum};
use datafusion::logical_expr::{ident, lit};
use datafusion::scalar::ScalarValue;
use weir_connectors::file::FileSource;
use weir_engine::config::{ConfigPath, OneOrMany, Zone};
use weir_engine::{Error, Problem, Result};
use weir_operators::billing::{Calendar, Instant, Number, Record, TIME, between};
use weir_operators::prices::{provider_name, served_by, undated_name};
use weir_operators::record;

use self::costs::Costs;
use super::Desk;

pub const MATCHES: &str = "matches";
const CENT: i128 = Number::ONE.0 / 100;
/// Every time zone's days start on one.
const QUARTER_HOUR_MILLIS: i32 = 900_000;

pub struct Request {
    pub paths: Vec<String>,
    pub provider: Option<String>,
    /// A fraction of the provider's cost.
    pub tolerance: Number,
    pub time_zone: Option<Zone>,
    pub time_format: Option<String>,
    pub decimal_comma: Option<bool>,
}

record! {
    pub struct Comparison {
        day: String,
        model: Option<String>,
        calls: i64,
        unpriced: i64,
        ledger_cost: Option<Number>,
        provider_cost: Option<Number>,
        difference: Number,
        status: String,
    }
}

record! {
    struct Metered {
        time: Option<Instant>,
        provider: Option<String>,
        model: Option<String>,
        calls: i64,
        priced: i64,
        cost: Number,
    }
}

pub struct Reconciliation {
    pub rows: Vec<Comparison>,
    /// `None` if every provider's calls were compared.
    pub provider: Option<String>,
    pub days: (NaiveDate, NaiveDate),
    pub is_by_model: bool,
    /// The provider's calls that have no time, and so no day.
    pub untimed: i64,
}

#[derive(Default)]
struct Pair {
    row: Comparison,
    /// How many of the export's rows it sums.
    parts: i128,
}

impl Desk {
    pub async fn reconcile(&self, request: Request) -> Result<Reconciliation> {
        let Request { paths, provider, tolerance, time_zone, time_format, decimal_comma } = request;
        let path = OneOrMany(paths.iter().map(ConfigPath::new).collect());
        let files = FileSource { path, time_zone, time_format, decimal_comma, ..FileSource::default() };
        let costs = Costs::read(&self.session, files).await?;
        if costs.provider.is_some() && time_zone.is_some_and(|zone| zone != Zone::default()) {
            return Err(Problem::new("this export's days are in UTC, so it takes no --time-zone").into());
        }
        let provider = provider.as_deref().or(costs.provider).map(provider_name);
        let calendar = Calendar { zone: time_zone.unwrap_or_default().0, ..Calendar::default() };
        let day_of = |time: Option<Instant>| calendar.day_of(time?.0);
        let days = || costs.rows.iter().filter_map(|row| day_of(row.day));
        let (first, last) = days()
            .min()
            .zip(days().max())
            .ok_or_else(|| Error::Refused("the export has no readable rows".into()))?;
        let is_by_model = costs.rows.iter().any(|row| row.model.is_some());
        let name = |host: &str, model: &Option<String>| {
            model.as_ref().filter(|_| is_by_model).map(|model| undated_name(host, model)).unzip()
        };

        let (mut pairs, mut untimed) = (BTreeMap::<_, Pair>::new(), 0);
        let end = calendar.start_of(last.succ_opt().unwrap_or(last));
        for metered in self.metered(calendar.start_of(first), end).await? {
            let host = served_by(metered.provider.as_deref(), metered.model.as_deref().unwrap_or_default());
            if provider.as_ref().is_some_and(|wanted| *wanted != host) {
                continue;
            }
            let Some(day) = day_of(metered.time) else {
                untimed += metered.calls;
                continue;
            };
            let (model, key) = name(&host, &metered.model);
            let row = &mut pairs.entry((day, key)).or_default().row;
            row.model = row.model.take().into_iter().chain(model).min();
            row.calls += metered.calls;
            row.unpriced += metered.calls - metered.priced;
            if metered.priced > 0 {
                *row.ledger_cost.get_or_insert_default() += metered.cost;
            }
        }
        for stated in &costs.rows {
            let Some((day, cost)) = day_of(stated.day).zip(stated.cost) else { continue };
            let host = served_by(provider.as_deref(), stated.model.as_deref().unwrap_or_default());
            let (model, key) = name(&host, &stated.model);
            let Pair { row, parts } = pairs.entry((day, key)).or_default();
            row.model = row.model.take().or(model);
            *row.provider_cost.get_or_insert_default() += cost;
            *parts += 1;
        }

        let is_in_cents = costs.rows.iter().all(|row| row.cost.unwrap_or_default().0 % CENT == 0);
        let mut rows = Vec::new();
        for ((day, _), Pair { mut row, parts }) in pairs {
            let stated = row.provider_cost.unwrap_or_default();
            let rounding = Number(CENT.max(if is_in_cents { parts * CENT / 2 } else { 0 }));
            let allowed =
                Number::ratio(&[Number(stated.0.abs()), tolerance], &[], Number::PLACES)?.max(rounding);
            (row.day, row.difference) = (day.to_string(), row.ledger_cost.unwrap_or_default() - stated);
            row.status = status(&row, allowed).to_owned();
            rows.push(row);
        }
        Ok(Reconciliation { rows, provider, days: (first, last), is_by_model, untimed })
    }

    async fn metered(&self, start: i64, end: i64) -> Result<Vec<Metered>> {
        let table = self.terms.calls_table();
        if self.snapshot.stored(table).is_none() {
            return Err(Error::Refused(format!(
                "no pipeline has stored `{table}` in this data folder; see `weir run` and --data"
            )));
        }
        let stride = lit(ScalarValue::new_interval_dt(0, QUARTER_HOUR_MILLIS));
        let origin = lit(ScalarValue::TimestampMicrosecond(Some(0), Some("UTC".into())));
        let groups =
            vec![date_bin(stride, ident(TIME), origin).alias("time"), ident("provider"), ident("model")];
        let sums = vec![
            count(lit(1)).alias("calls"),
            count(ident("cost")).alias("priced"),
            sum(ident("cost")).alias("cost"),
        ];
        Metered::collect(self.table(table).await?.filter(between(start, end))?.aggregate(groups, sums)?).await
    }
}

fn status(row: &Comparison, allowed: Number) -> &'static str {
    match row {
        Comparison { unpriced: 1.., .. } => "unpriced",
        _ if row.difference.0.abs() <= allowed.0 => MATCHES,
        Comparison { calls: 0, .. } => "unmetered",
        Comparison { provider_cost: None, .. } => "unbilled",
        _ => "differs",
    }
}
