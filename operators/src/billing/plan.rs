//! Plans, checked and laid out as one version for each date.

use chrono::NaiveDate;
use weir_engine::Problem;
use weir_engine::store::fingerprint;

use super::Named;
use super::config::{Aggregate, ChargeConfig, Package, PlanConfig, Tier};
use super::meter::Meter;
use super::number::Number;

/// ISO 4217's currencies, by their minor units.
const MINOR_UNITS: [(u32, &str); 3] = [
    (0, "BIF CLP DJF GNF ISK JPY KMF KRW PYG RWF UGX VND VUV XAF XOF XPF"),
    (3, "BHD IQD JOD KWD LYD OMR TND"),
    (
        2,
        "AED AFN ALL AMD AOA ARS AUD AWG AZN BAM BBD BDT BGN BMD BND BOB BRL BSD BTN BWP BYN BZD CAD CDF \
         CHF CNY COP CRC CUP CVE CZK DKK DOP DZD EGP ERN ETB EUR FJD FKP GBP GEL GHS GIP GMD GTQ GYD HKD \
         HNL HTG HUF IDR ILS INR IRR JMD KES KGS KHR KPW KYD KZT LAK LBP LKR LRD LSL MAD MDL MGA MKD MMK \
         MNT MOP MRU MUR MVR MWK MXN MYR MZN NAD NGN NIO NOK NPR NZD PAB PEN PGK PHP PKR PLN QAR RON RSD \
         RUB SAR SBD SCR SDG SEK SGD SHP SLE SOS SRD SSP STN SVC SYP SZL THB TJS TMT TOP TRY TTD TWD TZS \
         UAH USD UYU UZS VES WST XCD XCG YER ZAR ZMW ZWG",
    ),
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Currency {
    pub code: String,
    pub minor_unit: u32,
}

#[derive(Debug)]
pub struct Plan {
    pub name: String,
    pub currency: Currency,
    pub prepaid: bool,
    /// In order of date. The first has always held.
    pub versions: Vec<Version>,
}

#[derive(Debug, Clone)]
pub struct Version {
    pub from: NaiveDate,
    pub usd_rate: Option<Number>,
    pub fee: Number,
    pub charges: Vec<Charge>,
    pub limits: Limits,
    pub budget: Option<Number>,
    /// Changes with anything that rating reads, the meters included.
    pub digest: String,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Limits {
    pub discount: Number,
    pub minimum: Number,
    pub cap: Option<Number>,
}

#[derive(Debug, Clone)]
pub struct Charge {
    pub name: String,
    pub meter: String,
    pub matching: Vec<(String, Vec<String>)>,
    pub by: Vec<String>,
    pub included: Number,
    pub price: Price,
    pub per: Number,
    pub limits: Limits,
}

#[derive(Debug, Clone)]
pub enum Price {
    /// A unit price is one tier.
    Graduated(Vec<Tier>),
    Volume(Vec<Tier>),
    Package(Package),
    CostPlus(Number),
}

impl Currency {
    fn new(config: &PlanConfig) -> Result<Self, Problem> {
        let code = config.currency.to_ascii_uppercase();
        let listed = MINOR_UNITS.iter().find(|(_, codes)| codes.split(' ').any(|listed| listed == code));
        match config.minor_unit.or(listed.map(|(places, _)| *places)) {
            Some(minor_unit @ ..=9) => Ok(Self { code, minor_unit }),
            Some(_) => Err(Problem::new("`minor_unit` is at most 9").under("minor_unit")),
            None => Err(Problem::new(format!("`{}` is not an ISO 4217 currency", config.currency))
                .help("use a code such as USD, EUR or JPY, or give `minor_unit`")
                .under("currency")),
        }
    }
}

impl Plan {
    pub fn new(name: &str, config: PlanConfig, meters: &mut Named<Meter>) -> Result<Self, Problem> {
        let currency = Currency::new(&config)?;
        let mut version = Version {
            from: NaiveDate::MIN,
            usd_rate: config.usd_rate.or((currency.code == "USD").then_some(Number::ONE)),
            fee: config.fee.unwrap_or_default(),
            charges: charges(config.charges.unwrap_or_default(), meters)?,
            limits: Limits {
                discount: config.discount.map(Number::from).unwrap_or_default(),
                minimum: config.minimum.unwrap_or_default(),
                cap: config.cap,
            },
            budget: config.budget,
            digest: String::new(),
        };
        let mut versions = vec![version.checked(&currency, meters)?];
        for (index, change) in config.changes.into_iter().enumerate() {
            let place = |problem: Problem| problem.under(index).under("changes");
            if change.from.0 <= version.from {
                return Err(place(Problem::new("changes must be in order of date").under("from")));
            }
            if let Some(new) = change.charges {
                version.charges = charges(new, meters).map_err(place)?;
            }
            version.from = change.from.0;
            version.usd_rate = change.usd_rate.or(version.usd_rate);
            version.fee = change.fee.unwrap_or(version.fee);
            version.budget = change.budget.or(version.budget);
            version.limits = Limits {
                discount: change.discount.map_or(version.limits.discount, Number::from),
                minimum: change.minimum.unwrap_or(version.limits.minimum),
                cap: change.cap.or(version.limits.cap),
            };
            versions.push(version.checked(&currency, meters).map_err(place)?);
        }
        Ok(Self { name: name.to_owned(), currency, prepaid: config.prepaid, versions })
    }
}

impl Version {
    fn checked(&self, currency: &Currency, meters: &Named<Meter>) -> Result<Self, Problem> {
        self.limits.check()?;
        let marks_up = self.charges.iter().any(|charge| matches!(charge.price, Price::CostPlus(_)));
        if marks_up && self.usd_rate.is_none() {
            let problem =
                Problem::new(format!("costs are in US dollars, and this plan is in {}", currency.code));
            return Err(problem.help(format!("add `usd_rate`: how many {} one dollar is", currency.code)));
        }
        if self.usd_rate == Some(Number::ZERO) {
            return Err(Problem::new("`usd_rate` cannot be zero").under("usd_rate"));
        }
        let Self { usd_rate, fee, charges, limits, .. } = self;
        let used: Vec<_> = charges.iter().map(|charge| &meters[&charge.meter].config).collect();
        let digest = fingerprint([&*format!("{:?}", (currency, usd_rate, fee, charges, limits, used))]);
        Ok(Self { digest, ..self.clone() })
    }
}

impl Limits {
    fn check(&self) -> Result<(), Problem> {
        match self.cap {
            Some(cap) if cap < self.minimum => Err(Problem::new("the cap is below the minimum").under("cap")),
            _ => Ok(()),
        }
    }
}

fn charges(configs: Vec<ChargeConfig>, meters: &mut Named<Meter>) -> Result<Vec<Charge>, Problem> {
    let mut charges: Vec<Charge> = Vec::new();
    for (index, config) in configs.into_iter().enumerate() {
        let place = |problem: Problem| problem.under(index).under("charges");
        let charge = Charge::new(config, meters).map_err(place)?;
        if charges.iter().any(|earlier| earlier.meter == charge.meter && earlier.matching.is_empty()) {
            let problem = Problem::new(format!("an earlier charge takes every row of `{}`", charge.meter));
            return Err(place(problem.help("put the charge without `match` last, or define a second meter")));
        }
        if charges.iter().any(|earlier| earlier.name == charge.name) {
            let problem = Problem::new(format!("two charges are named `{}`", charge.name));
            return Err(place(problem.help("give one a `name`")));
        }
        charges.push(charge);
    }
    Ok(charges)
}

impl Charge {
    fn new(config: ChargeConfig, meters: &mut Named<Meter>) -> Result<Self, Problem> {
        let unknown = Problem::new(format!("unknown meter `{}`", config.meter)).under("meter");
        let unknown = unknown.suggest(&config.meter, meters.keys());
        let meter = meters.get_mut(&config.meter).ok_or(unknown)?;
        meter.is_charged = true;
        let named = config.matching.keys().map(|name| (name, "match"));
        for (name, key) in named.chain(config.by.0.iter().map(|name| (name, "by"))) {
            if !meter.config.dimensions.contains_key(name) {
                let problem = Problem::new(format!("`{}` has no dimension `{name}`", meter.name)).under(key);
                let problem = problem.help(format!("give the meter `dimensions: {{{name}: …}}`"));
                return Err(problem.suggest(name, meter.config.dimensions.keys()));
            }
            if !meter.grouped_by.contains(name) {
                meter.grouped_by.push(name.clone());
            }
        }
        let limits = Limits {
            discount: config.discount.map(Number::from).unwrap_or_default(),
            minimum: config.minimum.unwrap_or_default(),
            cap: config.cap,
        };
        limits.check()?;
        Ok(Self {
            price: Price::new(&config, meter)?,
            name: config.name.unwrap_or_else(|| config.meter.clone()),
            meter: config.meter,
            matching: config.matching.into_iter().map(|(name, values)| (name, values.0)).collect(),
            by: config.by.0,
            included: config.included.unwrap_or_default(),
            per: config.per.unwrap_or(Number::ONE),
            limits,
        })
    }
}

impl Price {
    fn new(config: &ChargeConfig, meter: &Meter) -> Result<Self, Problem> {
        let given = [
            config.unit_price.map(|unit_price| Self::Graduated(vec![Tier { up_to: None, unit_price }])),
            config.graduated.clone().map(Self::Graduated),
            config.volume.clone().map(Self::Volume),
            config.package.map(Self::Package),
            config.cost_plus.map(Self::CostPlus),
        ];
        let Ok([price]) = <[Self; 1]>::try_from(Vec::from_iter(given.into_iter().flatten())) else {
            let problem = Problem::new("a charge has exactly one price");
            return Err(problem.help("give one of unit_price, graduated, volume, package and cost_plus"));
        };
        let refuse = |key: &str, message: &str| Err(Problem::new(message).under(key));
        match &price {
            Self::CostPlus(_) if meter.aggregate != Aggregate::Sum => {
                refuse("cost_plus", "`cost_plus` needs a meter that sums a cost")
            }
            Self::Graduated(_) | Self::Volume(_) | Self::Package(_) if meter.reveals_cost() => refuse(
                "meter",
                "this meter reads a provider's cost, which only `cost_plus` keeps off the invoice",
            ),
            Self::CostPlus(_) | Self::Package(_) if config.per.is_some() => {
                refuse("per", "`per` goes only with a `unit_price`")
            }
            _ if config.per == Some(Number::ZERO) => refuse("per", "`per` cannot be zero"),
            Self::Package(Package { size: Number::ZERO, .. }) => refuse("package", "`size` cannot be zero"),
            Self::Graduated(tiers) | Self::Volume(tiers) if !are_in_order(tiers) => refuse(
                if config.volume.is_some() { "volume" } else { "graduated" },
                "each tier's `up_to` must be above the one before, and the last tier has none",
            ),
            _ => Ok(price),
        }
    }
}

fn are_in_order(tiers: &[Tier]) -> bool {
    tiers.split_last().is_some_and(|(last, bounded)| {
        let bounds = [Some(Number::ZERO)].into_iter().chain(bounded.iter().map(|tier| tier.up_to));
        last.up_to.is_none() && bounds.is_sorted_by(|lower, higher| lower < higher)
    })
}
