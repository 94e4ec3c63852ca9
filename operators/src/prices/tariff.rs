//! Pricing one call, once its provider, model, tier and region are resolved.

use foldhash::HashMap;

use super::call::Call;
use super::card::Sheet;
use super::contract::Scope;
use super::rates::{Rates, Unit};

/// Values of `price_status`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Priced,
    Negotiated,
    Stated,
    Estimated,
    Unpriced,
    NoUsage,
}

impl Status {
    pub const ALL: [Self; 6] =
        [Self::Priced, Self::Negotiated, Self::Stated, Self::Estimated, Self::Unpriced, Self::NoUsage];

    pub fn name(self) -> &'static str {
        match self {
            Self::Priced => "priced",
            Self::Negotiated => "negotiated",
            Self::Stated => "stated",
            Self::Estimated => "estimated",
            Self::Unpriced => "unpriced",
            Self::NoUsage => "no_usage",
        }
    }
}

/// Where a cost came from, or why there is none. [`Tariff::describe`] puts it in words.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Basis {
    List,
    /// An index into `prices.models`.
    Contract(usize),
    Stated,
    NoUsage,
    BadCounts,
    NotListed,
    NoRate(Unit),
}

/// Amounts are US dollars at the money type's scale.
#[derive(Debug, Clone, Copy)]
pub struct Quote<'a> {
    pub cost: Option<i128>,
    pub list_cost: Option<i128>,
    pub status: Status,
    pub basis: Basis,
    rates: Option<&'a Rates>,
}

/// What one rate contributed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Line {
    pub unit: Unit,
    pub quantity: i64,
    /// For one unit; the line's amount is exactly this times the quantity.
    pub rate: i128,
}

impl Quote<'_> {
    /// The lines that sum to `cost`, given the call that was quoted. A stated cost has none.
    pub fn lines(&self, call: &Call) -> Vec<Line> {
        let mut lines = Vec::new();
        match self.rates.map(|rates| charge(rates, call, |line| lines.push(line))) {
            Some(Ok(_)) => lines,
            _ => Vec::new(),
        }
    }
}

#[inline(always)]
fn charge(rates: &Rates, call: &Call, mut each: impl FnMut(Line)) -> Result<i128, Basis> {
    let (mut total, mut bits, mut missing) = (0u128, 0, None);
    call.split(
        rates[Unit::Reasoning].is_some(),
        #[inline(always)]
        |unit, quantity| {
            if quantity == 0 {
                return;
            }
            bits |= quantity;
            match rates[unit] {
                Some(rate) => {
                    total = total.wrapping_add(u128::from(rate) * u128::from(quantity.cast_unsigned()));
                    each(Line { unit, quantity, rate: rate.into() });
                }
                // Few models have a fee per call, and those that do list it.
                None if matches!(unit, Unit::Request | Unit::GroundedCall) => {}
                None => missing = Some(unit),
            }
        },
    );
    // From 0 to 2^48, far above `MAX_COUNT`, nothing has wrapped and the cost fits the money type.
    match (bits >> 48, missing) {
        (0, None) => Ok(total.cast_signed()),
        (0, Some(unit)) => Err(Basis::NoRate(unit)),
        _ => Err(Basis::BadCounts),
    }
}

/// An entry of `prices.models`, worked out for one tariff.
#[derive(Debug)]
pub(super) struct Deal {
    pub index: usize,
    pub scope: Scope,
    /// One for each of the tariff's sheets.
    pub by_sheet: Vec<Rates>,
    /// For calls that no sheet covers.
    pub unlisted: Option<Rates>,
}

/// Everything needed to price the calls of one [`Route`](super::Route).
#[derive(Debug, Default)]
pub struct Tariff {
    /// The model as `price_source` names it.
    pub(super) subject: String,
    pub(super) version: String,
    /// Why there are no sheets.
    pub(super) gap: Option<String>,
    pub(super) sheets: Vec<Sheet>,
    /// The most specific first, here and for each account.
    pub(super) deals: Vec<Deal>,
    pub(super) account_deals: HashMap<String, Vec<Deal>>,
}

impl Tariff {
    /// Prices a call at its own time, or at `now_micros` if it has none.
    #[inline(always)]
    pub fn quote(&self, call: &Call, now_micros: i64) -> Quote<'_> {
        let unknown = |status, basis| Quote { cost: None, list_cost: None, status, basis, rates: None };
        let quote = match call.no_usage {
            true => unknown(Status::NoUsage, Basis::NoUsage),
            false => self.compute(call, call.event_time.unwrap_or(now_micros)),
        };
        match call.stated_cost {
            Some(_) => Quote {
                cost: call.stated_cost,
                list_cost: quote.list_cost,
                ..unknown(Status::Stated, Basis::Stated)
            },
            None => quote,
        }
    }

    #[inline(always)]
    fn compute(&self, call: &Call, time: i64) -> Quote<'_> {
        let prompt = call.prompt();
        let total = |rates: Option<&Rates>| charge(rates.ok_or(Basis::NotListed)?, call, |_| {});
        let sheet = self.sheets.iter().rposition(|sheet| sheet.applies(time, prompt));
        let list_rates = sheet.map(|sheet| &self.sheets[sheet].rates);
        let list_cost = total(list_rates);
        let covers = |Deal { scope, .. }: &&Deal| {
            scope.dates.contains(&time) && scope.above.is_none_or(|above| prompt > above)
        };
        let own = call.account.and_then(|account| self.account_deals.get(account)?.iter().find(covers));
        let deal = own.or_else(|| self.deals.iter().find(covers));
        let (rates, cost, status, basis) = match deal {
            Some(deal) => {
                let rates = sheet.map_or(deal.unlisted.as_ref(), |sheet| deal.by_sheet.get(sheet));
                (rates, total(rates), Status::Negotiated, Basis::Contract(deal.index))
            }
            None => (list_rates, list_cost, Status::Priced, Basis::List),
        };
        let (status, basis) = match cost {
            Err(cause) => (Status::Unpriced, cause),
            Ok(_) if call.event_time.is_none() => (Status::Estimated, basis),
            Ok(_) => (status, basis),
        };
        Quote { cost: cost.ok(), list_cost: list_cost.ok(), status, basis, rates }
    }

    /// The text of `price_source`.
    pub fn describe(&self, basis: Basis) -> String {
        let Self { subject, version, gap, .. } = self;
        match basis {
            Basis::List => format!("{subject}, catalogue {version}"),
            Basis::Contract(index) => format!("{subject}, prices.models[{index}]"),
            Basis::Stated => "stated by the provider".to_owned(),
            Basis::NoUsage => "the call reported no usage".to_owned(),
            Basis::BadCounts => "a count is out of range, or a part exceeds its bucket".to_owned(),
            Basis::NotListed => {
                gap.clone().unwrap_or_else(|| format!("{subject} has no rates for that date"))
            }
            Basis::NoRate(unit) => format!("{subject} has no {} rate for this call", unit.name()),
        }
    }
}
