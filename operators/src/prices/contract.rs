//! One entry of `prices.models`: which calls it covers, and the rates it makes of the list's.

use std::ops::Range;

use weir_engine::Problem;

use super::card::{Card, Sheet};
use super::config::{ModelPrice, Percent};
use super::rates::{Rates, Unit, scale};
use super::{names, providers};

pub(super) const STANDARD: &str = "standard";
pub(super) const GLOBAL: &str = "global";

/// A tier's name as sheets spell it.
pub(super) fn tier_name(tier: Option<&str>) -> String {
    match tier.unwrap_or_default().trim().to_lowercase() {
        tier if ["", "auto", "default", "on_demand"].contains(&tier.as_str()) => STANDARD.to_owned(),
        tier => tier,
    }
}

pub(super) fn region_name(region: Option<&str>) -> String {
    match region.unwrap_or_default().trim().to_lowercase() {
        region if ["", "not_available"].contains(&region.as_str()) => GLOBAL.to_owned(),
        region => region,
    }
}

/// The calls that an entry covers.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Scope {
    pub account: Option<String>,
    pub model: Option<String>,
    pub provider: Option<String>,
    pub tier: Option<String>,
    pub region: Option<String>,
    pub above: Option<i64>,
    pub dates: Range<i64>,
}

#[derive(Debug, Clone)]
pub(super) struct Contract {
    pub scope: Scope,
    pub named: Rates,
    pub discount: Option<Percent>,
}

impl Contract {
    pub fn new(entry: &ModelPrice) -> Result<Self, Problem> {
        let mut named = Rates::default();
        for unit in Unit::ALL {
            let Some(price) = entry.price(unit) else { continue };
            let rate =
                unit.rate(price.0).ok_or_else(|| Problem::new("this rate is too high").under(unit.name()))?;
            if unit.per_lot(rate) != price.0 {
                let places = 18 - unit.lot().ilog10();
                return Err(
                    Problem::new(format!("a rate has at most {places} decimal places")).under(unit.name())
                );
            }
            named[unit] = Some(rate);
        }
        let ways = [entry.free, entry.discount.is_some(), !named.is_empty()];
        if ways.into_iter().filter(|given| *given).count() != 1 {
            return Err(Problem::new("an entry needs exactly one kind of price")
                .help("give rates such as `input` and `output`, or a `discount`, or `free: true`"));
        }
        if entry.free {
            named = Rates::from_fn(|unit| (unit != Unit::Reasoning).then_some(0));
        }
        let dates = entry.from.map_or(i64::MIN, |from| from.0)..entry.until.map_or(i64::MAX, |until| until.0);
        if dates.is_empty() {
            return Err(Problem::new("`until` must be later than `from`").under("until"));
        }
        let scope = Scope {
            account: entry.account.clone(),
            model: entry.model.as_ref().map(|model| model.trim().to_lowercase()),
            provider: entry.provider.as_deref().map(providers::canonical),
            tier: entry.service_tier.as_deref().map(|tier| tier_name(Some(tier))),
            region: entry.region.as_deref().map(|region| region_name(Some(region))),
            above: entry.above_tokens.map(i64::from),
            dates,
        };
        Ok(Self { scope, named, discount: entry.discount })
    }

    /// The greater wins where two entries cover one call.
    pub fn specificity(&self) -> impl Ord + use<> {
        let Scope { account, model, provider, tier, region, above, dates } = &self.scope;
        let model = model.as_ref().map(|model| (!model.contains('*'), model.len()));
        let narrowed = (provider.is_some(), tier.is_some(), region.is_some());
        (account.is_some(), model, narrowed, *above, dates.start, std::cmp::Reverse(dates.end))
    }

    pub fn covers(&self, provider: &str, spellings: &[String], tier: &str, region: &str) -> bool {
        let Scope { model, .. } = &self.scope;
        let allows =
            |wanted: &Option<String>, actual| wanted.as_deref().is_none_or(|wanted| wanted == actual);
        allows(&self.scope.provider, provider)
            && allows(&self.scope.tier, tier)
            && allows(&self.scope.region, region)
            && model.as_ref().is_none_or(|model| spellings.iter().any(|name| names::fits(model, name)))
    }

    fn is_free(&self) -> bool {
        Unit::ALL.into_iter().all(|unit| unit.lineage().find_map(|unit| self.named[unit]) == Some(0))
    }

    /// The rates where the list has none to go by: each unit costs what its nearest named parent does.
    pub fn flat_rates(&self) -> Rates {
        Rates::from_fn(|unit| match unit {
            Unit::Reasoning => self.named[unit],
            _ => unit.lineage().find_map(|unit| self.named[unit]),
        })
    }

    /// Whether the entry can price a listed model in a tier or region that the list lacks.
    pub fn supplies(&self, tier_is_listed: bool, region_is_listed: bool) -> bool {
        self.is_free()
            || (tier_is_listed || self.scope.tier.is_some())
                && (region_is_listed || self.scope.region.is_some())
    }

    /// The rates for calls that the list prices by `sheet`, which has `region_factor` in it.
    ///
    /// A named rate stands for the plainest call that the entry covers. Cache rates, other tiers,
    /// long prompts and regions keep the proportion to it that they have in the list.
    pub fn rates(&self, card: &Card, sheet: &Sheet, region_factor: i128) -> Rates {
        let list = &sheet.rates;
        if let Some(Percent(off)) = self.discount {
            return Rates::from_fn(|unit| scale(list[unit]?, Percent::WHOLE - off, Percent::WHOLE));
        }
        if self.is_free() || list.is_empty() && self.scope.above.is_some() {
            return self.flat_rates();
        }
        let tier = self.scope.tier.as_ref().and(sheet.tier.as_deref());
        let plainest = card.sheet(tier, sheet.from, self.scope.above.map_or(0, |above| above + 1));
        let mut plainest = plainest.map(|sheet| sheet.rates.clone().with_implied()).unwrap_or_default();
        if self.scope.region.is_some() {
            plainest = plainest.with_tokens_times(region_factor);
        }
        Rates::from_fn(|unit| {
            let Some((anchor, rate)) = unit.lineage().find_map(|unit| Some((unit, self.named[unit]?))) else {
                return list[unit];
            };
            match plainest[anchor].filter(|rate| *rate > 0) {
                Some(listed) => scale(rate, list[unit]?, listed),
                // The list has no such rate, or gives it away, so there is no proportion to keep.
                None => (unit != Unit::Reasoning || anchor == unit).then_some(rate),
            }
        })
    }
}
