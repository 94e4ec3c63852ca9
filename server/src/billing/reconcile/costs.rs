//! Reads a provider's cost export.

use datafusion::logical_expr::{ident, lit};
use datafusion::prelude::SessionContext;
use weir_connectors::file::{ColumnType, FileSource};
use weir_engine::{Error, Result, SourceConfig};
use weir_operators::billing::{Instant, Number, Record};
use weir_operators::record;

const SOURCE: &str = "costs";
/// Headers in order of preference, in lower case and without punctuation.
const DAYS: &[&str] = &["usagedateutc", "starttime", "starttimeiso", "day", "date", "usagedate", "timestamp"];
const MODELS: &[&str] = &["model", "modelname", "modelversion", "lineitem"];
const COSTS: &[&str] = &["costusd", "amountvalue", "cost", "totalcost", "amountusd", "amount", "spend"];
const CURRENCIES: &[&str] = &["amountcurrency", "currency"];
/// A header that only one provider's export has.
const MARKS: [(&str, &str); 2] = [("amountvalue", "openai"), ("usagedateutc", "anthropic")];

record! {
    pub struct Cost {
        day: Option<Instant>,
        model: Option<String>,
        cost: Option<Number>,
        currency: Option<String>,
    }
}

pub struct Costs {
    pub provider: Option<&'static str>,
    pub rows: Vec<Cost>,
}

impl Costs {
    pub async fn read(session: &SessionContext, mut files: FileSource) -> Result<Self> {
        let schema = files.clone().build(SOURCE, session).await?.schema();
        let headers: Vec<&str> = schema.fields().iter().map(|field| field.name().as_str()).collect();
        if headers.is_empty() {
            return Err(Error::Refused("the export is empty".into()));
        }
        let folded = |header: &str| header.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
        let find = |names: &[&str]| {
            names.iter().find_map(|name| headers.iter().copied().find(|header| folded(header) == *name))
        };
        let need = |names, what: &str| {
            find(names).ok_or_else(|| {
                Error::Refused(format!(
                    "the export has no `{what}` column, only: {}\n  help: download the provider's costs and \
                     not its usage, or give a table of day, model and cost",
                    headers.join(", ")
                ))
            })
        };
        let columns = [
            ("day", Some(need(DAYS, "day")?), ColumnType::Time),
            ("cost", Some(need(COSTS, "cost")?), ColumnType::Money),
            ("model", find(MODELS), ColumnType::Text),
            ("currency", find(CURRENCIES), ColumnType::Text),
        ];
        // With declared types, a cell that does not fit is a reject that names its line.
        files.schema = Some(
            columns.iter().filter_map(|(_, header, kind)| Some(((*header)?.to_owned(), *kind))).collect(),
        );
        let table = session.read_table(files.build(SOURCE, session).await?.everything()?)?;
        let null = lit(datafusion::scalar::ScalarValue::Null);
        let named = columns.map(|(name, header, _)| header.map_or(null.clone(), ident).alias(name));
        let mut rows = Cost::collect(table.select(named)?).await?;
        let has_line_items = find(MODELS) == find(&["lineitem"]);
        for row in &mut rows {
            row.check()?;
            let model = row.model.as_deref().map(|name| if has_line_items { model_of(name) } else { name });
            row.model =
                model.map(str::trim).filter(|name| name.contains(char::is_alphanumeric)).map(str::to_owned);
        }
        let provider = MARKS.iter().find(|(mark, _)| find(&[mark]).is_some()).map(|(_, provider)| *provider);
        Ok(Self { provider, rows })
    }
}

impl Cost {
    /// OpenAI lists a day without costs as a row with nothing but its date.
    fn check(&self) -> Result<()> {
        let fault = match self {
            Self { currency: Some(code), .. } if !code.trim().eq_ignore_ascii_case("usd") => {
                format!("is in {code}, and the ledger is in USD")
            }
            Self { day: None, cost: Some(cost), .. } => format!("has a cost of {cost} without a day"),
            Self { cost: None, model: Some(model), .. } => format!("has a row for `{model}` without a cost"),
            _ => return Ok(()),
        };
        Err(Error::Refused(format!("the export {fault}")))
    }
}

/// The model in one of OpenAI's line items, such as `batch api | gpt-5-2025-08-07, cached input`.
fn model_of(item: &str) -> &str {
    let named = item.split_once(',').map_or(item, |(model, _)| model);
    named.rsplit_once('|').map_or(named, |(_, model)| model)
}
