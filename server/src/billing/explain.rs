//! Unfolds an invoice line into the rows that it was rated from, as they stood at the time.

use datafusion::common::JoinType;
use datafusion::functions_aggregate::expr_fn::sum;
use datafusion::logical_expr::{ident, lit};
use datafusion::prelude::DataFrame;
use weir_engine::{Error, Problem, Result, hidden};
use weir_operators::billing::{Line, LineRows, Number, TIME, kind, line_rows};

use super::adjust::{Pins, damaged};
use super::books::{CLOSINGS, Closing};
use super::{Desk, LINES};

/// Shown where the table has them.
const BEFORE: [&str; 5] = [TIME, "call_id", "event_id", "model", "meter"];
const AFTER: [&str; 9] = [
    "input_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "output_tokens",
    "cost",
    "price_status",
    "price_source",
    "origin",
    "line",
];

pub struct Explanation {
    pub line: Line,
    /// How its amount came about.
    pub notes: Vec<String>,
    /// The lines that it was worked out from, or that share its rows.
    pub related: Vec<Line>,
    /// For usage. `change` is 1 for a row that counts, and -1 for one that no longer does.
    pub rows: Option<DataFrame>,
}

impl Desk {
    pub async fn explain(&self, number: &str, place: i64) -> Result<Explanation> {
        let invoice = self.invoice(number).await?;
        let mut lines = self.lines_of(number).await?;
        let Some(line) = lines.iter().find(|line| line.line == place).cloned() else {
            return Err(Problem::new(format!("{number} has lines 1 to {}", lines.len())).into());
        };
        lines.retain(|other| is_related(&line, other));
        let mut explanation = Explanation { notes: Vec::new(), related: lines, rows: None, line };
        let line = &explanation.line;
        if let (Some(quantity), Some(price), Some(unit)) = (line.quantity, line.unit_price, &line.unit) {
            let per =
                line.per.filter(|per| *per != Number::ONE).map(|per| format!(" / {per}")).unwrap_or_default();
            let amount = line.amount.with_places(invoice.minor_unit as u32);
            explanation
                .notes
                .push(format!("{quantity} {unit} × {price}{per} gives {amount} {}", line.currency));
        }
        if line.nature() == kind::USAGE {
            self.add_rows(&mut explanation).await?;
        }
        Ok(explanation)
    }

    async fn add_rows(&self, explanation: &mut Explanation) -> Result<()> {
        let Explanation { line, notes, .. } = explanation;
        let meter = line.meter.as_ref().and_then(|meter| self.terms.meters.get(meter));
        let name =
            &meter.ok_or_else(|| Error::Refused("weir.yaml no longer has this line's meter".into()))?.table;
        let table = self.snapshot.stored(name).ok_or_else(|| Error::Refused(format!("`{name}` is gone")))?;
        let closings: Vec<Closing> = self.read(CLOSINGS, ident("account").eq(lit(&line.account))).await?;
        let pin = |number: &str| -> Result<_> {
            let closing = closings.iter().find(|closing| closing.number.as_deref() == Some(number));
            let pins: Pins =
                serde_json::from_str(closing.map_or("{}", |closing| &closing.pins)).map_err(damaged)?;
            Ok(pins.get(name).filter(|pin| table.continues(pin)).cloned())
        };
        let mut places = 0..table.pin().rows;
        match pin(&line.number)? {
            Some(own) => {
                notes.push(format!("from `{name}` at epoch {} of `{}`", own.epoch, own.pipeline));
                places.end = own.rows;
                if let Some(earlier) = self.last_billed(line).await?
                    && let Some(pin) = pin(&earlier)?
                {
                    notes.push(format!(
                        "the rows are those that changed after {earlier}; with none, the plan changed"
                    ));
                    places.start = pin.rows;
                }
            }
            None => notes.push(format!("`{name}` has been rebuilt since, so these are its present rows")),
        }
        let LineRows { rows, markup } =
            line_rows(&self.terms, line, table.slice(&self.session, places)?, table.edge())?;
        notes.extend(markup.map(|markup| format!("the quantity is the sum of `value` × {markup}")));
        explanation.rows = Some(shown(without_undone(rows, table.edge().numbering().is_some())?)?);
        Ok(())
    }

    /// The latest invoice before an adjustment's own that billed the line which it corrects.
    async fn last_billed(&self, line: &Line) -> Result<Option<String>> {
        let Some(corrected) = &line.corrects else { return Ok(None) };
        let between = ident("period").gt_eq(lit(corrected)).and(ident("period").lt(lit(&line.period)));
        let lines: Vec<Line> = self.read(LINES, ident("account").eq(lit(&line.account)).and(between)).await?;
        let same = lines.iter().filter(|other| other.identity() == line.identity());
        Ok(same.max_by_key(|other| &other.period).map(|other| other.number.clone()))
    }
}

fn is_related(line: &Line, other: &Line) -> bool {
    let same_segment = (line.covers(), line.charge_start) == (other.covers(), other.charge_start);
    match line.nature() {
        _ if other.line == line.line => true,
        kind::FEE => false,
        kind::USAGE => same_segment && (&line.charge, &line.dimensions) == (&other.charge, &other.dimensions),
        _ if other.line > line.line => false,
        kind::TAX => true,
        kind::CREDIT => line.covers() == other.covers(),
        _ => same_segment && (line.charge.is_none() || line.charge == other.charge),
    }
}

/// Drops each row that comes with its own reversal.
fn without_undone(rows: DataFrame, is_numbered: bool) -> Result<DataFrame> {
    if !is_numbered {
        return Ok(rows);
    }
    let counts = vec![sum(ident(hidden::SIGN)).alias("weir_net")];
    let numbers = rows.clone().aggregate(vec![ident("weir_number").alias("weir_undone")], counts)?;
    let undone = numbers.filter(ident("weir_net").eq(lit(0i64)))?;
    Ok(undone.join(rows, JoinType::RightAnti, &["weir_undone"], &["weir_number"], None)?)
}

fn shown(rows: DataFrame) -> Result<DataFrame> {
    let present = |names: &[&str]| -> Vec<_> {
        names
            .iter()
            .filter(|name| rows.schema().has_column_with_unqualified_name(name))
            .map(|name| ident(*name))
            .collect()
    };
    let own = vec![ident(hidden::SIGN).alias("change"), ident("weir_value").alias("value")];
    let columns = [present(&BEFORE), own, present(&AFTER)].concat();
    let order = [present(&[TIME, "call_id", "event_id"]), vec![ident("change")]].concat();
    Ok(rows.select(columns)?.sort_by(order)?)
}
