//! Refuses entries of `prices.models` that can never apply, or that look like a slip of the pen.

use std::collections::BTreeSet;

use weir_engine::Problem;

use super::contract::{Contract, GLOBAL, STANDARD};
use super::{PriceBook, names};

const UNDISCOUNTABLE: &str = "has no list price to discount";

fn is_near(given: &str, listed: &str) -> bool {
    let slips = match given.len() {
        ..4 => 0,
        4..12 => 1,
        _ => 2,
    };
    given.len().abs_diff(listed.len()) <= slips.max(1)
        && (strsim::damerau_levenshtein(given, listed) <= slips
            || names::words(given) == names::words(listed))
}

fn nearest<'a>(given: &str, listed: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let near = listed.into_iter().filter(|listed| is_near(given, listed));
    near.min_by_key(|listed| {
        (names::words(given) != names::words(listed), strsim::damerau_levenshtein(given, listed))
    })
}

/// An entry with rates may name what the catalogue lacks, unless that is nearly something it has.
fn refuse_near<'a>(given: &str, listed: impl IntoIterator<Item = &'a str>) -> Result<(), Problem> {
    nearest(given, listed).map_or(Ok(()), |listed| {
        Err(Problem::new(format!("`{given}` is not in the catalogue, but is very like a name that is"))
            .help(format!("did you mean `{listed}`? If the name is right, add `unlisted: true`")))
    })
}

impl PriceBook {
    pub(super) fn check_names(&self, contract: &Contract, unlisted: bool) -> Result<(), Problem> {
        let (scope, is_discount) = (&contract.scope, contract.discount.is_some());
        if unlisted && !is_discount {
            return Ok(());
        }
        let check = |key: &str, given: &str, listed: BTreeSet<&str>, must_be_listed: bool| {
            let checked = match listed.contains(given) {
                true => Ok(()),
                false if must_be_listed => {
                    Err(Problem::new(format!("`{given}` {UNDISCOUNTABLE}")).suggest(given, listed))
                }
                false if unlisted => Ok(()),
                false => refuse_near(given, listed),
            };
            checked.map_err(|problem| problem.under(key))
        };
        if let Some(provider) = &scope.provider {
            let listed = self.catalogue.listings().map(|listing| listing.provider).collect();
            // An alias gives a list price to a call that any provider served.
            check("provider", provider, listed, is_discount && self.aliases.is_empty())?;
        }
        if let Some(tier) = &scope.tier {
            check(
                "service_tier",
                tier,
                self.catalogue.words("tier=").chain([STANDARD]).collect(),
                is_discount,
            )?;
        }
        if let Some(region) = &scope.region {
            let listed: BTreeSet<&str> = self.catalogue.words("region:").chain([GLOBAL]).collect();
            // Some models have one factor for every region.
            let must_be_listed = is_discount && !listed.contains("*");
            check("region", region, listed, must_be_listed)?;
        }
        let Some(model) = &scope.model else { return Ok(()) };
        self.check_model(model, scope.provider.as_deref(), is_discount)
            .map_err(|problem| problem.under("model"))
    }

    fn check_model(&self, model: &str, provider: Option<&str>, is_discount: bool) -> Result<(), Problem> {
        if self.aliases.iter().any(|(alias, target)| names::fits(model, alias) || names::fits(model, target))
        {
            return Ok(());
        }
        let listed = || self.catalogue.listings().flat_map(|listing| listing.names());
        if model.contains('*') {
            return match is_discount && !self.fits_a_listing(model) {
                true => Err(self.unknown(model, "fits no model that has a list price to discount")),
                false => Ok(()),
            };
        }
        match provider {
            Some(provider) if self.catalogue.find(provider, model).is_some() => Ok(()),
            Some(provider) if is_discount => {
                Err(self.unknown(model, &format!("{UNDISCOUNTABLE} at {provider}")))
            }
            _ if self.lists(model) => Ok(()),
            _ if is_discount => Err(self.unknown(model, UNDISCOUNTABLE)),
            _ => refuse_near(model, listed()),
        }
    }

    fn fits_a_listing(&self, pattern: &str) -> bool {
        let start = pattern.split('*').next().unwrap_or_default().trim_end_matches(['-', ':', '@']);
        // Logs add dates, regions and paths that the catalogue's names lack.
        let undated = start.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end_matches(['-', '@']);
        let bare = pattern.rsplit('/').next().unwrap_or(pattern);
        let patterns = [pattern, bare, names::without_geography(bare).unwrap_or(bare)];
        let mut listed = self.catalogue.listings().flat_map(|listing| listing.names());
        listed.any(|name| patterns.iter().any(|pattern| names::fits(pattern, name)))
            || pattern.starts_with("arn:")
            || self.lists(start)
            || (start.len() >= undated.len() + "-2026".len() && self.lists(undated))
    }
}
