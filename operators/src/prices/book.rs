//! The catalogue and the user's entries together.

use foldhash::{HashMap, HashMapExt};
use weir_engine::{Error, Problem, Result, money};

use super::card::{Card, Sheet};
use super::catalogue::{Catalogue, Listing};
use super::config::PricesConfig;
use super::contract::{Contract, GLOBAL, STANDARD, region_name, tier_name};
use super::tariff::{Deal, Tariff};
use super::{names, providers};

/// Raise this when the same catalogue and configuration come to give another price.
const RULES_VERSION: u32 = 2;

/// The columns of `model_calls` that choose a [`Tariff`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Route<'a> {
    pub provider: Option<&'a str>,
    pub model: Option<&'a str>,
    pub service_tier: Option<&'a str>,
    pub region: Option<&'a str>,
}

#[derive(Debug)]
pub struct PriceBook {
    pub(super) catalogue: Catalogue,
    /// With their places in `prices.models`, the most specific first.
    pub(super) contracts: Vec<(usize, Contract)>,
    pub(super) aliases: HashMap<String, String>,
    fingerprint: String,
}

impl PriceBook {
    /// Problems' keys start inside the `prices` section.
    pub fn new(config: &PricesConfig) -> Result<Self> {
        let catalogue = match &config.catalogue {
            Some(path) => Catalogue::open(&path.resolve()).map_err(|problem| problem.under("catalogue"))?,
            None => Catalogue::shipped()?,
        };
        let settings = serde_json::to_string(&(RULES_VERSION, &config.models, &config.aliases))
            .map_err(|error| Error::Internal(error.to_string()))?;
        let fingerprint =
            format!("{}-{:016x}", catalogue.version, xxhash_rust::xxh3::xxh3_64(settings.as_bytes()));
        let fold = |name: &String| name.trim().to_lowercase();
        let aliases = config.aliases.iter().map(|(name, model)| (fold(name), fold(model))).collect();
        let mut book = Self { catalogue, contracts: Vec::new(), aliases, fingerprint };

        let (mut problems, mut scopes) = (Vec::new(), HashMap::new());
        for (index, entry) in config.models.iter().enumerate() {
            let checked = Contract::new(entry).and_then(|contract| {
                match scopes.insert(contract.scope.clone(), index) {
                    Some(earlier) => {
                        Err(Problem::new(format!("entry {} covers the same calls", earlier + 1))
                            .help("remove one, or give each its own `from` and `until`"))
                    }
                    None => book.check_names(&contract, entry.unlisted).map(|()| contract),
                }
            });
            match checked {
                Ok(contract) => book.contracts.push((index, contract)),
                Err(problem) => problems.push(problem.under(index).under("models")),
            }
        }
        for (name, model) in &config.aliases {
            let model = fold(model);
            if book.aliases.get(&fold(name)) != Some(&model) {
                let problem = Problem::new("another alias differs from this one only in letter case");
                problems.push(problem.under(name).under("aliases"));
            }
            let own = |pattern: &String| names::fits(&fold(pattern), &model);
            if !config.models.iter().filter_map(|entry| entry.model.as_ref()).any(own) && !book.lists(&model)
            {
                let problem = book.unknown(&model, "is neither in the catalogue nor under `models`");
                problems.push(problem.under(name).under("aliases"));
            }
        }
        book.contracts.sort_by_cached_key(|(_, contract)| std::cmp::Reverse(contract.specificity()));
        if problems.is_empty() { Ok(book) } else { Err(Error::Config(problems)) }
    }

    /// The line for `provider/model`, or for a model at its own vendor.
    pub(super) fn by_name(&self, name: &str) -> Option<Listing<'_>> {
        let spelt_out = name
            .split_once('/')
            .and_then(|(provider, model)| self.catalogue.find(&providers::canonical(provider), model));
        spelt_out.or_else(|| self.catalogue.find(providers::infer(name)?, name))
    }

    pub(super) fn lists(&self, model: &str) -> bool {
        self.catalogue.mentions(model) || self.by_name(model).is_some()
    }

    pub(super) fn unknown(&self, model: &str, fault: &str) -> Problem {
        let listed = self.catalogue.listings().flat_map(|listing| listing.names());
        let problem = Problem::new(format!("`{model}` {fault}")).suggest(model, listed);
        match problem.help.as_ref().is_some_and(|help| help.starts_with("did you mean")) {
            true => problem,
            false => problem.help("`weir prices show` lists the models"),
        }
    }

    /// Changes whenever any price may.
    pub fn fingerprint(&self) -> String {
        self.fingerprint.clone()
    }

    /// Costs tens of microseconds, so keep the result. Fails only on a damaged catalogue.
    pub fn tariff(&self, route: Route) -> Result<Tariff> {
        let logged = route.model.unwrap_or_default().trim().to_lowercase();
        let named = route.provider.map(providers::canonical).filter(|provider| !provider.is_empty());
        let mut spellings = names::spellings(named.as_deref().unwrap_or_default(), &logged);
        let alias = spellings.iter().find_map(|name| self.aliases.get(name));
        let model = alias.unwrap_or(&logged);
        let provider = named.as_deref().or_else(|| providers::infer(model)).unwrap_or_default();
        spellings.extend(names::spellings(provider, model));
        let tier = tier_name(route.service_tier);
        // Bedrock's model id already says where the call ran.
        let region = region_name(route.region.filter(|_| provider != "aws"));

        // An alias is the user's word on what to charge, so it may lead to another provider's list.
        let listing = self.catalogue.find(provider, model).or_else(|| self.by_name(alias?));
        listing.iter().for_each(|listing| listing.respell(&mut spellings));
        let card = listing.map(|listing| listing.card()).transpose()?;
        let name = match listing {
            Some(listing) => format!("{}/{}", listing.provider, listing.model()),
            None if provider.is_empty() => model.clone(),
            None => format!("{provider}/{model}"),
        };
        let factor = match region.as_str() {
            GLOBAL => Some(money::ONE),
            region => card.as_ref().and_then(|card| card.region_factor(region)),
        };
        let mut sheets = card.as_ref().map(|card| sheets_of(card, &tier, factor)).unwrap_or_default();
        let has_tier = !sheets.is_empty();

        let mut tariff = Tariff { version: self.catalogue.version.clone(), ..Tariff::default() };
        tariff.gap = match () {
            _ if model.is_empty() => Some("the call names no model".to_owned()),
            _ if card.is_none() => Some(format!("no price for {name}")),
            _ if !has_tier => Some(format!("{name} has no rates for the {tier} tier")),
            _ if factor.is_none() => Some(format!("{name} has no rates for the region {region}")),
            _ => None,
        };
        if factor.is_none() {
            sheets.clear();
        }
        for (index, contract) in &self.contracts {
            if !contract.covers(provider, &spellings, &tier, &region) {
                continue;
            }
            let by_sheet = card.iter().flat_map(|card| {
                sheets.iter().map(move |sheet| contract.rates(card, sheet, factor.unwrap_or(money::ONE)))
            });
            let stands_alone = card.is_none() || contract.supplies(has_tier, factor.is_some());
            let unlisted = (stands_alone && contract.discount.is_none()).then(|| contract.flat_rates());
            // A discount on everything must not hide the rates given for an unlisted model.
            if card.is_none() && unlisted.is_none() {
                continue;
            }
            let deal =
                Deal { index: *index, scope: contract.scope.clone(), by_sheet: by_sheet.collect(), unlisted };
            match &contract.scope.account {
                Some(account) => tariff.account_deals.entry(account.clone()).or_default().push(deal),
                None => tariff.deals.push(deal),
            }
        }
        let qualifiers =
            [tier.as_str(), &region].into_iter().filter(|word| ![STANDARD, GLOBAL].contains(word));
        tariff.subject = qualifiers.fold(name, |subject, word| subject + " " + word);
        tariff.sheets = sheets;
        Ok(tariff)
    }
}

fn sheets_of(card: &Card, tier: &str, region_factor: Option<i128>) -> Vec<Sheet> {
    let sheets = card.sheets.iter().filter(|sheet| sheet.tier.as_deref().unwrap_or(STANDARD) == tier);
    let rates =
        |sheet: &Sheet| sheet.rates.with_tokens_times(region_factor.unwrap_or(money::ONE)).with_implied();
    sheets.map(|sheet| Sheet { rates: rates(sheet), ..sheet.clone() }).collect()
}
