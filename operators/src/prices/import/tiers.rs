//! Service tiers. The sources give a tier's rates for one date; here they become proportions of
//! the standard rates, so that they follow those through the model's history.

use weir_engine::money;

use crate::prices::card::{Card, Sheet};
use crate::prices::rates::{Rates, Unit, scale};

#[derive(Debug, Clone)]
pub(super) struct Tier {
    name: String,
    /// When the standard rates that it was compared with began.
    from: Option<i64>,
    levels: Vec<Level>,
}

/// A tier's rates beside the standard ones, for prompts above a length.
#[derive(Debug, Clone)]
struct Level {
    above: Option<i64>,
    rates: Rates,
    standard: Rates,
}

impl Tier {
    /// Compares `sheets` with the card's standard rates at `date`, or with its first ones.
    pub fn new(name: String, sheets: &[Sheet], card: &Card, date: Option<i64>) -> Self {
        let from = card.sheet(None, date, 0).and_then(|sheet| sheet.from);
        let standard = card.sheets.iter().filter(|sheet| sheet.from == from && sheet.window.is_none());
        let levels = standard.map(|standard| Level {
            above: standard.above,
            rates: sheets
                .iter()
                .find(|s| s.above == standard.above)
                .map(|s| s.rates.clone())
                .unwrap_or_default(),
            standard: standard.rates.clone(),
        });
        Self { name, from, levels: levels.collect() }
    }

    /// A tier that multiplies every token rate.
    pub fn times(name: &str, factor: i128) -> Self {
        let standard = Rates::from_fn(|unit| unit.rate(money::ONE));
        let level = Level { above: None, rates: standard.with_tokens_times(factor), standard };
        Self { name: name.to_owned(), from: None, levels: vec![level] }
    }

    fn rate(&self, sheet: &Sheet, unit: Unit) -> Option<u64> {
        // xAI's threshold is 199,999 in one source and 200,000 in the other.
        let level = self.levels.iter().rfind(|level| level.above <= sheet.above.map(|above| above + 1))?;
        scale(sheet.rates[unit]?, level.rates[unit]?, level.standard[unit]?)
    }
}

/// Appends, for each tier, a counterpart of every standard sheet. Earlier `tiers` are trusted more.
pub(super) fn expand(card: &mut Card, tiers: &[Tier]) {
    let standard = card.sheets.clone();
    let mut names: Vec<&str> = tiers.iter().map(|tier| tier.name.as_str()).collect();
    names.sort_unstable();
    names.dedup();
    for name in names {
        for sheet in &standard {
            // A comparison made in this sheet's own period comes first.
            let mut sources: Vec<&Tier> = tiers.iter().filter(|tier| tier.name == name).collect();
            sources.sort_by_key(|tier| tier.from != sheet.from);
            let mut rates = Rates::default();
            for unit in Unit::ALL.into_iter().filter(|unit| unit.is_token()) {
                // Some tiers discount cache reads and some do not, so that rate is never derived.
                let parent = unit.parent().filter(|_| unit != Unit::CacheRead);
                let derived =
                    parent.and_then(|parent| scale(sheet.rates[unit]?, rates[parent]?, sheet.rates[parent]?));
                rates[unit] = sources.iter().find_map(|tier| tier.rate(sheet, unit)).or(derived);
            }
            if !rates.is_empty() {
                rates = Rates::from_fn(|unit| if unit.is_token() { rates[unit] } else { sheet.rates[unit] });
            }
            card.sheets.push(Sheet { tier: Some(name.to_owned()), rates, ..sheet.clone() });
        }
    }
}
