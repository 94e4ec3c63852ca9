//! Which closed periods must be rated again, and the lines that correct them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use datafusion::logical_expr::lit;
use indexmap::IndexMap;
use weir_engine::store::{Pin, StoredTable};
use weir_engine::{Error, Result};
use weir_operators::billing::{Account, Line, Month, Number, TIME, kind};

use super::Desk;
use super::books::{CLOSINGS, Closing};

pub type Pins = BTreeMap<String, Pin>;

pub fn damaged(error: impl std::fmt::Display) -> Error {
    Error::Refused(format!("the books are damaged: {error}"))
}

/// What has been closed for one account.
#[derive(Debug, Default)]
pub struct Past {
    pub months: BTreeSet<Month>,
    pub latest: Closing,
}

impl Past {
    pub async fn of_all(desk: &Desk) -> Result<HashMap<String, Self>> {
        let mut all = HashMap::<String, Self>::new();
        for closing in desk.read::<Closing>(CLOSINGS, lit(true)).await? {
            let past = all.entry(closing.account.clone()).or_default();
            past.months.insert(closing.period.parse().map_err(damaged)?);
            if closing.turn > past.latest.turn {
                past.latest = closing;
            }
        }
        Ok(all)
    }

    pub fn has_later_than(&self, month: Month) -> bool {
        self.months.last().is_some_and(|last| *last > month)
    }

    /// The closed periods whose lines may no longer be right. They are always the last ones.
    pub fn in_doubt(&self, account: &Account, changes: &mut Changes) -> Result<Vec<Month>> {
        if self.months.is_empty() {
            return Ok(Vec::new());
        }
        let has_same_terms = self.latest.terms == account.digest(self.months.iter().copied());
        let settled = if has_same_terms { changes.unchanged_before(&self.latest.pins)? } else { i64::MIN };
        Ok(self.months.iter().copied().filter(|month| account.calendar.bounds(*month).1 > settled).collect())
    }
}

/// Tells from the manifests alone how far back the billed tables have changed.
pub struct Changes<'a> {
    tables: &'a BTreeMap<&'a str, StoredTable<'a>>,
    known: HashMap<String, i64>,
}

impl<'a> Changes<'a> {
    pub fn new(tables: &'a BTreeMap<&'a str, StoredTable<'a>>) -> Self {
        Self { tables, known: HashMap::new() }
    }

    pub fn pins(&self) -> Result<String> {
        let pins: Pins = self.tables.iter().map(|(name, table)| ((*name).to_owned(), table.pin())).collect();
        serde_json::to_string(&pins).map_err(|error| Error::Internal(error.to_string()))
    }

    fn unchanged_before(&mut self, text: &str) -> Result<i64> {
        if let Some(known) = self.known.get(text) {
            return Ok(*known);
        }
        let pins: Pins = serde_json::from_str(text).map_err(damaged)?;
        let of = |(name, table): (&&str, &StoredTable)| {
            pins.get(*name).map_or(i64::MIN, |pin| table.unchanged_before(pin, TIME))
        };
        let instant = self.tables.iter().map(of).min().unwrap_or(i64::MAX);
        self.known.insert(text.to_owned(), instant);
        Ok(instant)
    }
}

/// The lines that bring `billed`, which is all that was billed for `month`, to `due`.
pub fn adjustments<'a>(month: Month, due: &'a [Line], billed: impl Iterator<Item = &'a Line>) -> Vec<Line> {
    let mut differences = IndexMap::new();
    let signed = due.iter().map(|line| (line, false)).chain(billed.map(|line| (line, true)));
    for (line, is_billed) in signed {
        let sign = |number: Number| if is_billed { -number } else { number };
        let (_, quantity, amount) =
            differences.entry(line.identity()).or_insert((line, Number::ZERO, Number::ZERO));
        *quantity += sign(line.quantity.unwrap_or_default());
        *amount += sign(line.amount);
    }
    let prefix = format!("Correction for {month}: ");
    let changed = differences.into_values().filter(|(.., amount)| *amount != Number::ZERO);
    let adjustment = |(line, quantity, amount): (&Line, Number, Number)| Line {
        number: String::new(),
        kind: kind::ADJUSTMENT.into(),
        corrects: Some(month.to_string()),
        adjusts: Some(line.nature().to_owned()),
        description: format!(
            "{prefix}{}",
            line.description.strip_prefix(&prefix).unwrap_or(&line.description)
        ),
        quantity: line.quantity.map(|_| quantity),
        amount,
        ..line.clone()
    };
    changed.map(adjustment).collect()
}
