//! A meter: which rows count, and what is measured in them.

use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, ExprSchemable, cast, ident, lit};
use weir_engine::money::MONEY;
use weir_engine::{Error, Problem, Result, sql};

use super::Named;
use super::config::{Aggregate, MeterConfig};

pub const MODEL_COST: &str = "model_cost";
pub const TIME: &str = "event_time";

#[derive(Debug, Clone)]
pub struct Meter {
    pub name: String,
    pub table: String,
    pub unit: String,
    pub(super) aggregate: Aggregate,
    pub(super) config: MeterConfig,
    /// The dimensions that some charge uses. Rows are grouped by these alone.
    pub(super) grouped_by: Vec<String>,
    pub(super) is_charged: bool,
}

/// A meter's SQL, planned over its table.
pub(super) struct Planned {
    pub filter: Option<Expr>,
    /// Integers or money, or text for `unique`. `None` for `count`.
    pub value: Option<Expr>,
    pub dimensions: Vec<Expr>,
}

impl Meter {
    pub(super) fn all(configs: Named<MeterConfig>) -> Named<Self> {
        let dimensions =
            ["model", "provider", "project", "service_tier"].map(|name| (name.into(), name.into()));
        let built_in = MeterConfig {
            value: Some("cost".into()),
            dimensions: dimensions.into(),
            unit: Some("USD".into()),
            ..MeterConfig::default()
        };
        let configs = [(MODEL_COST.to_owned(), built_in)].into_iter().chain(configs);
        configs.map(|(name, config)| (name.clone(), Self::new(name, config))).collect()
    }

    fn new(name: String, config: MeterConfig) -> Self {
        let by_default = if config.event.is_some() { "usage_events" } else { "usage" };
        Self {
            name,
            table: config.table.clone().unwrap_or_else(|| by_default.into()),
            unit: config.unit.clone().unwrap_or_else(|| "units".into()),
            aggregate: config.aggregate,
            config,
            grouped_by: Vec::new(),
            is_charged: false,
        }
    }

    /// Whether its total tells what a provider charged.
    pub fn reveals_cost(&self) -> bool {
        let value = self.config.value.as_deref().unwrap_or_default().to_lowercase();
        // Every second piece is outside quotes.
        let code = value.split('\'').step_by(2);
        let mut words = code.flat_map(|code| code.split(|c: char| !c.is_alphanumeric() && c != '_'));
        words.any(|word| ["cost", "list_cost", "stated_cost"].contains(&word))
    }

    /// Whether a part of a period has a part of the total.
    pub(super) fn is_additive(&self) -> bool {
        matches!(self.aggregate, Aggregate::Sum | Aggregate::Count)
    }

    pub(super) fn plan(&self, state: &SessionState, schema: &DFSchema) -> Result<Planned> {
        let parse = |text: &str, key: &str| {
            sql::expression(state, text, schema, &["meters", &self.name, key]).map(Expr::unalias)
        };
        let mistake = |key: &str, message: String, help: &str| -> Error {
            Problem::new(message).help(help).under(key).under(&self.name).under("meters").into()
        };
        let MeterConfig { event, filter, value, dimensions, .. } = &self.config;
        let mut conditions = Vec::new();
        if let Some(event) = event {
            conditions.push(parse("meter", "event")?.eq(lit(event)));
        }
        if let Some(filter) = filter {
            let filter = parse(filter, "where")?;
            if filter.get_type(schema)? != DataType::Boolean {
                return Err(mistake("where", "this is not a condition".into(), "compare it with something"));
            }
            conditions.push(filter);
        }
        let given = |value: &Option<String>| parse(value.as_deref().unwrap_or("quantity"), "value");
        let value = match self.aggregate {
            Aggregate::Count => {
                conditions.extend(value.is_some().then(|| given(value)).transpose()?.map(Expr::is_not_null));
                None
            }
            Aggregate::Unique => Some(as_text(given(value)?)),
            Aggregate::Sum | Aggregate::Max | Aggregate::Latest => {
                let value = given(value)?;
                Some(match value.get_type(schema)? {
                    kind if kind.is_integer() => cast(value, DataType::Int64),
                    kind if kind.is_decimal() || kind.is_string() => cast(value, MONEY),
                    kind => {
                        let message = format!("a value of type {kind} is not an exact number");
                        return Err(mistake("value", message, "use CAST(… AS DECIMAL(38, 9))"));
                    }
                })
            }
        };
        let dimension = |name: &String| parse(&dimensions[name], "dimensions").map(as_text);
        Ok(Planned {
            filter: conditions.into_iter().reduce(Expr::and),
            value,
            dimensions: self.grouped_by.iter().map(dimension).collect::<Result<_>>()?,
        })
    }
}

pub(super) fn as_text(value: Expr) -> Expr {
    cast(value, DataType::Utf8View)
}

/// The account and the time of a metered table's rows.
pub(super) fn owner_and_time(table: &str, schema: &DFSchema) -> Result<[Expr; 2]> {
    if !schema.has_column_with_unqualified_name("account") {
        return Err(Problem::new(format!("`{table}` has no column `account` to bill by")).into());
    }
    Ok([as_text(ident("account")), crate::stateful::time_column(table, schema, Some(TIME), "meters")?])
}
