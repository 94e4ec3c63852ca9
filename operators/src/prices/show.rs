//! The rates in force at one moment, as a table.

use std::sync::Arc;

use arrow::array::{ArrayRef, Decimal128Array, Int64Array, RecordBatch, StringViewArray};
use weir_engine::{Result, money};

use super::card::{Card, Sheet};
use super::contract::STANDARD;
use super::rates::{Rates, Unit};
use super::{PriceBook, names, providers};

/// These get a column each; the others share `other_rates`.
const COLUMNS: [Unit; 4] = [Unit::Input, Unit::CacheRead, Unit::CacheWrite, Unit::Output];

/// The order of the rows.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// An entry or alias that a call of the very name would meet.
    OwnExact,
    Exact,
    Own,
    Vendor,
    #[default]
    Other,
}

#[derive(Default)]
struct Row {
    rank: Rank,
    provider: Option<String>,
    model: String,
    tier: Option<String>,
    above: Option<i64>,
    rates: Rates,
    notes: Vec<String>,
    source: String,
}

impl PriceBook {
    /// What a call named `pattern` would get, then the user's entries and aliases and the list prices
    /// for each `provider/model` that contains it (`*` stands for any text), the vendor's own first.
    pub fn show(&self, pattern: Option<&str>, at_micros: i64) -> Result<RecordBatch> {
        let name = pattern.unwrap_or_default().trim().to_lowercase();
        let pattern = format!("*{name}*");
        let wanted = |provider: &str, model: &str| names::fits(&pattern, &format!("{provider}/{model}"));
        let priced_as = self.aliases.get(&name).unwrap_or(&name);
        let exact = self.by_name(priced_as);
        let vendor = exact.map(|listing| listing.provider).or_else(|| providers::infer(priced_as));
        let mut spellings = names::spellings(vendor.unwrap_or_default(), priced_as);
        spellings.push(name.clone());
        exact.iter().for_each(|listing| listing.respell(&mut spellings));
        let mut rows = Vec::new();

        for (index, contract) in &self.contracts {
            let scope = &contract.scope;
            let model = scope.model.as_deref().unwrap_or("*");
            let is_named = spellings.iter().any(|name| names::fits(model, name));
            let applies =
                is_named && scope.provider.as_deref().is_none_or(|provider| Some(provider) == vendor);
            let fits = is_named || wanted(scope.provider.as_deref().unwrap_or_default(), model);
            if fits && scope.dates.contains(&at_micros) {
                let notes = [
                    contract.discount.map(|discount| format!("discount={}", String::from(discount))),
                    scope.account.as_ref().map(|account| format!("account={account}")),
                    scope.region.as_ref().map(|region| format!("region={region}")),
                ];
                rows.push(Row {
                    rank: if applies && !name.is_empty() { Rank::OwnExact } else { Rank::Own },
                    provider: scope.provider.clone(),
                    model: model.to_owned(),
                    tier: scope.tier.clone(),
                    above: scope.above,
                    rates: contract.named.clone(),
                    notes: notes.into_iter().flatten().collect(),
                    source: format!("prices.models[{index}]"),
                });
            }
        }
        let mut aliases: Vec<_> = self.aliases.iter().filter(|(alias, _)| wanted("", alias)).collect();
        aliases.sort();
        rows.extend(aliases.into_iter().map(|(alias, model)| Row {
            rank: if *alias == name { Rank::OwnExact } else { Rank::Own },
            model: alias.clone(),
            notes: vec![format!("priced as {model}")],
            source: "prices.aliases".to_owned(),
            ..Row::default()
        }));

        for listing in self.catalogue.listings() {
            let is_exact =
                exact.is_some_and(|e| (e.provider, e.model()) == (listing.provider, listing.model()));
            if !is_exact && !listing.names().any(|model| wanted(listing.provider, model)) {
                continue;
            }
            let rank = match is_exact {
                true => Rank::Exact,
                false if Some(listing.provider) == vendor => Rank::Vendor,
                false => Rank::Other,
            };
            let card = listing.card()?;
            let regions = card
                .regions
                .iter()
                .map(|(region, factor)| format!("region:{region}={}", money::format(*factor, money::SCALE)));
            rows.extend(in_force(&card, at_micros).map(|sheet| {
                Row {
                    rank,
                    provider: Some(listing.provider.to_owned()),
                    model: listing.model().to_owned(),
                    tier: Some(sheet.tier.clone().unwrap_or_else(|| STANDARD.to_owned())),
                    above: sheet.above,
                    rates: sheet.rates.clone(),
                    notes: sheet
                        .window
                        .map(|hours| format!("hours={hours}"))
                        .into_iter()
                        .chain(regions.clone())
                        .collect(),
                    source: format!("catalogue {}", self.catalogue.version),
                }
            }));
        }
        rows.sort_by_key(|row| row.rank);
        table(&rows)
    }
}

/// The sheets that some call at `time` would get.
fn in_force(card: &Card, time: i64) -> impl Iterator<Item = &Sheet> {
    card.sheets.iter().filter(move |sheet| {
        let shortest = sheet.above.map_or(0, |above| above.saturating_add(1));
        let winner =
            card.sheets.iter().rfind(|other| other.tier == sheet.tier && other.applies(time, shortest));
        winner.is_some_and(|winner| std::ptr::eq(winner, *sheet))
    })
}

fn table(rows: &[Row]) -> Result<RecordBatch> {
    let text = |value: &dyn Fn(&Row) -> Option<String>| {
        Arc::new(rows.iter().map(value).collect::<StringViewArray>())
    };
    let other_rates = |row: &Row| {
        let others = row.rates.iter().filter(|(unit, _)| !COLUMNS.contains(unit));
        let others = others.map(|(unit, rate)| {
            format!("{}={}", unit.name(), money::format(unit.per_lot(rate), money::SCALE))
        });
        Some(others.chain(row.notes.iter().cloned()).collect::<Vec<_>>().join(" "))
    };
    let mut columns: Vec<(&str, ArrayRef)> = vec![
        ("provider", text(&|row| row.provider.clone())),
        ("model", text(&|row| Some(row.model.clone()))),
        ("service_tier", text(&|row| row.tier.clone())),
        ("above_tokens", Arc::new(rows.iter().map(|row| row.above).collect::<Int64Array>())),
    ];
    for unit in COLUMNS {
        let prices: Decimal128Array =
            rows.iter().map(|row| row.rates[unit].map(|rate| unit.per_lot(rate))).collect();
        columns.push((unit.name(), Arc::new(prices.with_data_type(money::MONEY))));
    }
    columns.push(("other_rates", text(&other_rates)));
    columns.push(("source", text(&|row| Some(row.source.clone()))));
    Ok(RecordBatch::try_from_iter_with_nullable(
        columns.into_iter().map(|(name, values)| (name, values, true)),
    )?)
}
