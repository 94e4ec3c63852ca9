//! Weir's own corrections to the sources, kept with their reasons in `catalogue/corrections.yaml`.

use indexmap::IndexMap;
use serde::Deserialize;
use weir_engine::config::from_yaml;
use weir_engine::{Error, Result, money};

use super::{Model, Models, Tier, tiers};
use crate::prices::card::{Card, Sheet};
use crate::prices::config::{Dollars, Moment};
use crate::prices::names;
use crate::prices::rates::{Rates, Unit};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Corrections {
    /// Price changes that a source dates after this outlive a replaced card.
    checked: Moment,
    corrections: Vec<Correction>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Correction {
    #[serde(rename = "reason")]
    _reason: String,
    /// Patterns over `provider/name`.
    models: Vec<String>,
    /// Leaves the models unpriced.
    #[serde(default)]
    drop: bool,
    /// Takes these names off the base's lines. With `card`, each gets a line of its own.
    #[serde(default)]
    detach: bool,
    /// Further names of the models.
    #[serde(default)]
    names: Vec<String>,
    /// Replaces the standard rates.
    card: Option<String>,
    /// Adds a long-context premium that the sources have forgotten.
    long_context: Option<LongContext>,
    /// Factors on the standard rates, for tiers that the sources lack.
    #[serde(default)]
    tiers: IndexMap<String, Dollars>,
    /// For each unit that lacks a rate, a price or the unit to copy.
    #[serde(default)]
    fill: IndexMap<String, String>,
    /// Like `fill`, but replaces a rate too.
    #[serde(default)]
    set: IndexMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LongContext {
    above: i64,
    /// Factors on the rates for the prompt and for the output.
    input: Dollars,
    output: Dollars,
    until: Option<Moment>,
}

impl LongContext {
    fn add_to(&self, card: &mut Card) {
        // Any other card has a history or a premium of its own by now.
        let [short] = card.sheets.as_slice() else { return };
        let (prompt, output) =
            (short.rates.with_tokens_times(self.input.0), short.rates.with_tokens_times(self.output.0));
        let rates = Rates::from_fn(|unit| {
            if unit.lineage().any(|unit| unit == Unit::Output) { output[unit] } else { prompt[unit] }
        });
        let after = self.until.map(|until| Sheet { from: Some(until.0), ..short.clone() });
        card.sheets.push(Sheet { above: Some(self.above), rates, ..short.clone() });
        card.sheets.extend(after);
    }
}

impl Corrections {
    pub fn shipped() -> Result<Self> {
        from_yaml("corrections.yaml", include_str!("../../../catalogue/corrections.yaml"))
    }

    fn each(
        &self,
        models: &mut Models,
        mut apply: impl FnMut(&Correction, &mut Model) -> Result<()>,
    ) -> Result<()> {
        for (provider, models) in models {
            for model in models {
                let full: Vec<String> = model.names.iter().map(|name| format!("{provider}/{name}")).collect();
                let covers = |pattern: &String| full.iter().any(|name| names::fits(pattern, name));
                let mut corrections = self.corrections.iter().filter(|fix| fix.models.iter().any(covers));
                corrections.try_for_each(|fix| apply(fix, model))?;
            }
        }
        Ok(())
    }

    /// The corrections to the base, which come before the overlay.
    pub fn replace(&self, models: &mut Models) -> Result<()> {
        for fix in self.corrections.iter().filter(|fix| fix.detach) {
            for (provider, pattern) in fix.models.iter().filter_map(|pattern| pattern.split_once('/')) {
                let Some(models) = models.get_mut(provider) else { continue };
                models.iter_mut().for_each(|model| model.names.retain(|name| !names::fits(pattern, name)));
                if fix.card.is_some() {
                    models.push(Model { names: vec![pattern.to_owned()], ..Model::default() });
                }
            }
        }
        self.each(models, |fix, model| {
            model.names.extend(fix.names.iter().cloned());
            if let Some(card) = &fix.card {
                let mut card: Card = card.parse().map_err(Error::Internal)?;
                card.sheets
                    .extend(model.card.sheets.drain(..).filter(|sheet| sheet.from > Some(self.checked.0)));
                model.card = card;
            }
            fix.long_context.iter().for_each(|premium| premium.add_to(&mut model.card));
            Ok(())
        })
    }

    /// Expands the tiers, fills gaps, and removes what cannot be priced.
    pub fn complete(&self, models: &mut Models) -> Result<()> {
        self.each(models, |fix, model| {
            model.tiers.extend(fix.tiers.iter().map(|(name, factor)| Tier::times(name, factor.0)));
            if fix.drop {
                model.card = Card::default();
            }
            Ok(())
        })?;
        for models in models.values_mut() {
            models.retain(|model| model.card.sheets.iter().any(|sheet| !sheet.rates.is_empty()));
            models.iter_mut().for_each(|model| tiers::expand(&mut model.card, &model.tiers));
        }
        self.each(models, |fix, model| {
            let changes = fix
                .fill
                .iter()
                .map(|change| (change, false))
                .chain(fix.set.iter().map(|change| (change, true)));
            for ((unit, value), replaces) in changes {
                let fault = || Error::Internal(format!("cannot read the correction `{unit}: {value}`"));
                let unit = Unit::named(unit).ok_or_else(fault)?;
                for sheet in model.card.sheets.iter_mut().filter(|sheet| !sheet.rates.is_empty()) {
                    let rate = match Unit::named(value) {
                        Some(other) => sheet.rates[other],
                        None => {
                            Some(money::parse(value).and_then(|price| unit.rate(price)).ok_or_else(fault)?)
                        }
                    };
                    sheet.rates[unit] = sheet.rates[unit].filter(|_| !replaces).or(rate);
                }
            }
            Ok(())
        })
    }
}
