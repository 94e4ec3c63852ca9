//! Prices an account's usage in one period. `docs/billing.md` gives the rules.

use std::collections::BTreeMap;

use super::account::{Account, Segment};
use super::config::Tier;
use super::documents::{Line, kind};
use super::meter::{MODEL_COST, Meter};
use super::number::{Number, TooLarge};
use super::period::{Instant, Month};
use super::plan::{Charge, Limits, Price};
use super::terms::Terms;
use super::usage::{AccountUsage, Total};

type Result<T> = std::result::Result<T, TooLarge>;

const QUANTITY_PLACES: u32 = 9;

pub struct Rater<'a> {
    pub terms: &'a Terms,
    pub account: &'a Account,
    pub usage: &'a AccountUsage,
}

/// A period's lines. They belong to no invoice yet.
#[derive(Debug, Default)]
pub struct Rated {
    pub lines: Vec<Line>,
    /// Rows of a charged meter that no charge takes.
    pub unmatched: i64,
}

impl Rated {
    pub fn total(&self) -> Number {
        sum(&self.lines)
    }

    pub(super) fn credits(&self) -> impl Iterator<Item = &Line> {
        self.lines.iter().filter(|line| line.kind == kind::CREDIT)
    }
}

fn sum(lines: &[Line]) -> Number {
    lines.iter().map(|line| line.amount).sum()
}

impl Rater<'_> {
    /// Fees and usage, before credits.
    pub fn charges(&self, month: Month) -> Result<Rated> {
        self.charges_before(month, i64::MAX)
    }

    pub(super) fn charges_before(&self, month: Month, instant: i64) -> Result<Rated> {
        let mut rated = Rated::default();
        for segment in self.account.segments(month) {
            let mut sheet =
                Sheet { places: self.account.currency.minor_unit, segment: &segment, lines: Vec::new() };
            sheet.add_fee()?;
            let (groups, unmatched) = self.groups(&segment, instant);
            for (charge, groups) in segment.version.charges.iter().zip(groups) {
                sheet.add_charge(charge, &self.terms.meters[&charge.meter], groups)?;
            }
            let (label, blank) = (sheet.label(), sheet.blank());
            sheet.add_limits(0, segment.limits(), &label, &blank)?;
            rated.lines.extend(sheet.lines);
            rated.unmatched += unmatched;
        }
        Ok(rated)
    }

    /// Each charge's totals by its `by`, and the rows that no charge takes.
    fn groups(&self, segment: &Segment, before: i64) -> (Vec<Groups<'_>>, i64) {
        let charges = &segment.version.charges;
        let (mut groups, mut unmatched) = (vec![Groups::new(); charges.len()], 0);
        for meter in self.terms.meters.values().filter(|meter| charges.iter().any(|c| c.meter == meter.name))
        {
            for group in self.usage.groups(&meter.name, segment.start, segment.end.min(before)) {
                let value = |name: &String| {
                    let index = meter.grouped_by.iter().position(|known| known == name)?;
                    group.values.get(index)?.as_ref()
                };
                let holds = |(name, allowed): &(String, Vec<String>)| {
                    value(name).is_some_and(|v| allowed.contains(v))
                };
                let takes = |charge: &Charge| charge.meter == meter.name && charge.matching.iter().all(holds);
                match charges.iter().position(takes) {
                    Some(index) => {
                        let key = charges[index].by.iter().map(value).collect();
                        groups[index].entry(key).or_default().merge(&group.total);
                    }
                    None => unmatched += group.total.rows,
                }
            }
        }
        (groups, unmatched)
    }
}

type Groups<'a> = BTreeMap<Vec<Option<&'a String>>, Total>;

/// A part of a quantity that has one price.
struct Part {
    tier: usize,
    quantity: Number,
    unit_price: Number,
    note: String,
}

/// One segment's lines.
struct Sheet<'a> {
    places: u32,
    segment: &'a Segment<'a>,
    lines: Vec<Line>,
}

impl Sheet<'_> {
    fn share(&self) -> (Number, Number) {
        (Number::whole(self.segment.days), Number::whole(self.segment.period_days))
    }

    fn prorated(&self, value: Number, places: u32) -> Result<Number> {
        let (days, period_days) = self.share();
        Number::ratio(&[value, days], &[period_days], places)
    }

    fn label(&self) -> String {
        format!("{} plan", self.segment.subscription.plan.name)
    }

    /// Says how much of the period this is, unless it is all.
    fn days(&self) -> String {
        let Segment { days, period_days, .. } = self.segment;
        if days == period_days { String::new() } else { format!(", {days} of {period_days} days") }
    }

    fn blank(&self) -> Line {
        Line {
            plan: Some(self.segment.subscription.plan.name.clone()),
            charge_start: Instant(self.segment.start),
            charge_end: Instant(self.segment.end),
            ..Line::default()
        }
    }

    fn add_fee(&mut self) -> Result<()> {
        let fee = self.segment.version.fee;
        if fee != Number::ZERO {
            self.lines.push(Line {
                kind: kind::FEE.into(),
                description: self.label() + &self.days(),
                quantity: Some(self.prorated(Number::ONE, QUANTITY_PLACES)?),
                unit: Some("months".into()),
                unit_price: Some(fee),
                per: Some(Number::ONE),
                amount: self.prorated(fee, self.places)?,
                ..self.blank()
            });
        }
        Ok(())
    }

    fn add_charge(&mut self, charge: &Charge, meter: &Meter, groups: Groups) -> Result<()> {
        let first = self.lines.len();
        let name = if charge.name == MODEL_COST { "Model usage" } else { &charge.name };
        let blank =
            Line { charge: Some(charge.name.clone()), meter: Some(meter.name.clone()), ..self.blank() };
        for (values, total) in groups {
            let mut line = Line { kind: kind::USAGE.into(), description: name.to_owned(), ..blank.clone() };
            if !values.is_empty() {
                let shown: Vec<&str> =
                    values.iter().map(|value| value.map_or("none", String::as_str)).collect();
                line.description += &format!(" ({})", shown.join(", "));
                let named =
                    charge.by.iter().cloned().zip(values.into_iter().map(|value| value.cloned().into()));
                line.dimensions = Some(serde_json::Value::Object(named.collect()).to_string());
            }
            for part in self.parts(charge, meter, total.quantity())? {
                self.add_part(part, charge, meter, &line)?;
            }
        }
        self.add_limits(first, charge.limits, name, &blank)
    }

    /// An allowance or a tier's end, for this much of the period.
    fn bound(&self, whole: Number, meter: &Meter) -> Result<Number> {
        let (days, period_days) = self.share();
        if days == period_days || !meter.is_additive() {
            return Ok(whole);
        }
        let is_large = whole.0.saturating_mul(self.segment.days.into()) >= period_days.0 * 1000;
        self.prorated(whole, if is_large { 0 } else { 4 })
    }

    fn parts(&self, charge: &Charge, meter: &Meter, total: Number) -> Result<Vec<Part>> {
        let mut factors = vec![total.max(Number::ZERO)];
        if let Price::CostPlus(markup) = charge.price {
            factors.extend([markup, self.segment.usd_rate().unwrap_or(Number::ONE)]);
        }
        let total = Number::ratio(&factors, &[], Number::PLACES)?;
        let free = total.min(self.bound(charge.included, meter)?);
        let left = total - free;
        let part = |tier, quantity, unit_price, note| Part { tier, quantity, unit_price, note };
        let mut parts = vec![part(0, free, Number::ZERO, ", included".into())];
        let end = |tier: &Tier| tier.up_to.map_or(Ok(left), |end| self.bound(end, meter));
        let note = |tiers: &[Tier], index: usize| match tiers.len() {
            1 => String::new(),
            _ => format!(", tier {}", index + 1),
        };
        match &charge.price {
            Price::CostPlus(_) => parts.push(part(1, left, Number::ONE, String::new())),
            Price::Package(package) => {
                let note = format!(", in packages of {} {}", package.size, meter.unit);
                parts.push(part(1, left.packages(package.size)?, package.price, note));
            }
            Price::Graduated(tiers) => {
                let mut below = Number::ZERO;
                for (index, tier) in tiers.iter().enumerate() {
                    let reached = left.min(end(tier)?);
                    parts.push(part(index + 1, reached - below, tier.unit_price, note(tiers, index)));
                    below = reached;
                }
            }
            Price::Volume(tiers) => {
                for (index, tier) in tiers.iter().enumerate() {
                    if left <= end(tier)? {
                        parts.push(part(index + 1, left, tier.unit_price, note(tiers, index)));
                        break;
                    }
                }
            }
        }
        parts.retain(|part| part.quantity > Number::ZERO);
        Ok(parts)
    }

    fn add_part(&mut self, part: Part, charge: &Charge, meter: &Meter, line: &Line) -> Result<()> {
        let Part { tier, mut quantity, unit_price, mut note } = part;
        let is_prorated = tier > 0 && !meter.is_additive() && self.segment.days < self.segment.period_days;
        let (days, period_days) = if is_prorated { self.share() } else { (Number::ONE, Number::ONE) };
        let amount = Number::ratio(&[quantity, unit_price, days], &[charge.per, period_days], self.places)?;
        if is_prorated {
            quantity = self.prorated(quantity, QUANTITY_PLACES)?;
            note += &self.days();
        }
        let unit = match charge.price {
            Price::CostPlus(_) => &self.segment.subscription.plan.currency.code,
            Price::Package(_) if tier > 0 => "packages",
            _ => &meter.unit,
        };
        self.lines.push(Line {
            description: format!("{}{note}", line.description),
            tier: Some(tier as i64),
            quantity: Some(quantity),
            unit: Some(unit.to_owned()),
            unit_price: Some(unit_price),
            per: Some(charge.per),
            amount,
            ..line.clone()
        });
        Ok(())
    }

    /// Applies a discount, a minimum and a cap to the lines from `first` on.
    fn add_limits(&mut self, first: usize, limits: Limits, name: &str, blank: &Line) -> Result<()> {
        let mut running = sum(&self.lines[first..]);
        let discount = -Number::ratio(&[running, limits.discount], &[], self.places)?;
        running += discount;
        let shortfall = (self.prorated(limits.minimum, self.places)? - running).max(Number::ZERO);
        running += shortfall;
        let cap = limits.cap.map(|cap| self.prorated(cap, self.places)).transpose()?.unwrap_or(running);
        let excess = (cap - running).min(Number::ZERO);
        for (kind, amount) in [(kind::DISCOUNT, discount), (kind::MINIMUM, shortfall), (kind::CAP, excess)] {
            let description = match kind {
                _ if amount == Number::ZERO => continue,
                kind::DISCOUNT => format!("{name}: {} discount", limits.discount.as_percentage()),
                kind::MINIMUM => format!("{name}: up to the minimum of {}", running.with_places(self.places)),
                _ => format!("{name}: down to the cap of {}", cap.with_places(self.places)),
            };
            self.lines.push(Line { kind: kind.into(), description, amount, ..blank.clone() });
        }
        Ok(())
    }
}
