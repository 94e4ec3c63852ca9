//! Laying LiteLLM's rates over the base. They add models, tiers and missing rates, and replace none.

use super::{Model, Models};
use crate::prices::card::{Card, Sheet};
use crate::prices::rates::{Rates, Unit, scale};
use crate::prices::{names, providers};

/// Taken although the base lacks them. LiteLLM's other providers include subscriptions and local
/// servers, whose entries are not what anybody is charged.
const EXTRA_PROVIDERS: &[&str] = &["dashscope", "deepinfra", "nebius", "sambanova", "vercel_ai_gateway"];

pub(super) fn apply(models: &mut Models, listed: Models) {
    let mut added = Models::new();
    for (provider, entries) in listed {
        if !models.contains_key(&provider) && !EXTRA_PROVIDERS.contains(&provider.as_str()) {
            continue;
        }
        for entry in entries {
            if !absorb(models, &provider, &entry) {
                added.entry(provider.clone()).or_default().push(entry);
            }
        }
    }
    for (provider, entries) in added {
        models.entry(provider).or_default().extend(entries);
    }
}

/// Whether the base already prices the entry's model, in which case it is completed from the entry.
fn absorb(models: &mut Models, provider: &str, entry: &Model) -> bool {
    let Some(name) = entry.names.first() else { return true };
    let spellings = names::spellings(provider, name);
    let found = providers::price_lists(provider).find_map(|list| {
        let place = |name| models.get(list)?.iter().position(|model| model.names.contains(name));
        Some((list, spellings.iter().find_map(place)?))
    });
    let Some((list, model)) = found.and_then(|(list, at)| Some((list, models.get_mut(list)?.get_mut(at)?)))
    else {
        return false;
    };
    let headline = |rates: &Rates| (rates[Unit::Input], rates[Unit::Output].unwrap_or(0));
    let theirs = entry.card.sheets.first().map(|sheet| headline(&sheet.rates));
    let agrees = model.card.sheets.iter().any(|sheet| Some(headline(&sheet.rates)) == theirs);
    if agrees && list == provider {
        complete(model, entry);
    }
    // Where they differ the base is right, unless LiteLLM's name is the narrower one and may have
    // a price of its own: a reseller's, a Bedrock geography's or an OpenAI snapshot's.
    let is_narrower =
        provider == "openai" || names::without_geography(name).is_some() || name.starts_with("us-gov.");
    agrees || list == provider && (model.names.contains(name) || !is_narrower)
}

fn complete(model: &mut Model, entry: &Model) {
    let card = &mut model.card;
    if card.sheets.iter().all(|sheet| sheet.above.is_none()) {
        add_long_context(card, &entry.card);
    }
    for unit in Unit::ALL {
        // A rate that only some periods have began or ended, and that is history.
        if card.sheets.iter().any(|sheet| sheet.rates[unit].is_some()) {
            continue;
        }
        for sheet in card.sheets.iter_mut().filter(|sheet| !sheet.rates.is_empty()) {
            let Some(Sheet { rates: theirs, .. }) = entry.card.sheet(None, None, 0) else { continue };
            sheet.rates[unit] = match unit.parent() {
                Some(parent) => {
                    theirs[unit].and_then(|rate| scale(rate, sheet.rates[parent]?, theirs[parent]?))
                }
                None => theirs[unit].filter(|_| unit == Unit::WebSearch),
            };
        }
    }
    for (region, factor) in &entry.card.regions {
        if card.regions.iter().all(|(known, _)| known != region) {
            card.regions.push((region.clone(), *factor));
        }
    }
    model.tiers.extend(entry.tiers.iter().cloned());
}

/// Gives the card's current period the entry's long-context rates.
fn add_long_context(card: &mut Card, entry: &Card) {
    let (Some(short), Some(current)) = (entry.sheets.first(), card.sheets.last().cloned()) else { return };
    // Some entries repeat the short rates under the long keys, and not always faithfully.
    let is_dearer = |sheet: &&Sheet| sheet.rates[Unit::Input] > short.rates[Unit::Input];
    for long in
        entry.sheets.iter().filter(|sheet| sheet.above.is_some() && sheet.from.is_none()).filter(is_dearer)
    {
        let rates = Rates::from_fn(|unit| {
            let factor = unit.lineage().find_map(|unit| long.rates[unit].zip(short.rates[unit]));
            match factor.filter(|_| unit.is_token()) {
                Some((long, short)) => scale(current.rates[unit]?, long, short),
                None => current.rates[unit],
            }
        });
        card.sheets.push(Sheet { above: long.above, rates, ..current.clone() });
    }
}
