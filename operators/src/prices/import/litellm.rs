//! Reading LiteLLM's price file: today's rates, per token, with conditions spelt in the keys.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Model, Models, Tier, decimal, word};
use crate::prices::card::{Card, Sheet, Window, parse_time};
use crate::prices::providers;
use crate::prices::rates::{Rate, Rates, Unit};

/// Longer keys stand before those that they start with.
const KEYS: &[(&str, Unit)] = &[
    ("input_cost_per_token_cache_hit", Unit::CacheRead),
    ("input_cost_per_token", Unit::Input),
    ("cache_read_input_token_cost", Unit::CacheRead),
    ("cache_creation_input_token_cost_above_1hr", Unit::CacheWrite1h),
    ("cache_creation_input_token_cost_above_12hr", Unit::CacheWrite12h),
    ("cache_creation_input_token_cost", Unit::CacheWrite),
    ("output_cost_per_token", Unit::Output),
    ("output_cost_per_reasoning_token", Unit::Reasoning),
    ("input_cost_per_audio_token", Unit::InputAudio),
    ("input_cost_per_image_token", Unit::InputImage),
    ("input_cost_per_video_token", Unit::InputVideo),
    ("cache_read_input_audio_token_cost", Unit::CacheReadAudio),
    ("cache_read_input_image_token_cost", Unit::CacheReadImage),
    ("output_cost_per_audio_token", Unit::OutputAudio),
    ("output_cost_per_image_token", Unit::OutputImage),
    ("output_cost_per_video_token", Unit::OutputVideo),
    ("input_cost_per_request", Unit::Request),
];
const TIERS: &[(&str, &str)] =
    &[("_batches", "batch"), ("_flex", "flex"), ("_priority", "priority"), ("_ultrafast", "ultrafast")];
const REGIONS: &[(&str, &str)] = &[
    ("/provider_specific_entry/us", "us"),
    ("/regional_processing_uplift_multiplier_us", "us"),
    ("/regional_processing_uplift_multiplier_eu", "eu"),
    ("/regional_endpoint_uplift_multiplier", "*"),
];
/// Kinds of model whose calls are billed by the token.
const MODES: &[&str] = &["chat", "completion", "embedding", "moderation", "realtime", "responses"];

pub(super) fn read(json: &Value) -> Result<Models, String> {
    let mut models = Models::new();
    for (key, entry) in json.as_object().ok_or("expected an object of models")? {
        let Some(host) = entry["litellm_provider"].as_str().filter(|_| key != "sample_spec") else {
            continue;
        };
        // Vertex has a provider name for each family: `vertex_ai-anthropic_models`.
        let host =
            ["vertex_ai", "fireworks_ai"].into_iter().find(|name| host.starts_with(name)).unwrap_or(host);
        let name = key.strip_prefix(host).and_then(|rest| rest.strip_prefix('/')).unwrap_or(key);
        if let (Some(host), Some(name), Some(model)) = (word(host), word(name), model(entry)) {
            models.entry(providers::canonical(&host)).or_default().push(Model { names: vec![name], ..model });
        }
    }
    Ok(models)
}

fn model(entry: &Value) -> Option<Model> {
    let mode = entry["mode"].as_str().filter(|mode| MODES.contains(mode))?;
    let mut by_tier = sheets(entry);
    let mut standard = by_tier.remove(&None).unwrap_or_default();
    if let Some(ranges) = entry["tiered_pricing"].as_array() {
        let range = |range: &Value| {
            let start = range["range"][0].as_f64()? as i64;
            Some(Sheet { above: (start > 0).then_some(start), ..sheets(range).remove(&None)?.pop()? })
        };
        standard = ranges.iter().map(range).collect::<Option<_>>()?;
    }
    // Zero stands for "not known" and for "paid some other way" as often as for "free".
    let base = standard.first().filter(|sheet| sheet.above.is_none())?.rates.clone();
    base[Unit::Input].filter(|rate| *rate > 0 || mode == "moderation")?;
    if base[Unit::Output] == Some(0) && !["embedding", "moderation"].contains(&mode) {
        return None;
    }
    standard.extend(off_peak(&entry["off_peak_pricing"])?);
    for change in entry["scheduled_pricing"].as_array().into_iter().flatten() {
        let from = Some(parse_time(change["effective_at"].as_str()?)?);
        standard.extend(sheets(change).remove(&None)?.into_iter().map(|sheet| Sheet { from, ..sheet }));
    }
    let search = search_rate(entry);
    for sheet in &mut standard {
        sheet.rates[Unit::WebSearch] = search;
        sheet.rates[Unit::Request] = base[Unit::Request];
    }
    let regions =
        REGIONS.iter().filter_map(|(path, name)| Some(((*name).to_owned(), decimal(entry.pointer(path)?)?)));
    let card = Card { sheets: standard, regions: regions.collect() };
    let listed = by_tier
        .into_iter()
        .filter_map(|(name, rates)| Some(Tier::new(name?.to_owned(), &rates, &card, None)));
    let fast = decimal(&entry["provider_specific_entry"]["fast"]).map(|factor| Tier::times("fast", factor));
    Some(Model { names: Vec::new(), tiers: listed.chain(fast).collect(), card })
}

/// Each tier's sheets, from short prompts to long.
fn sheets(entry: &Value) -> BTreeMap<Option<&'static str>, Vec<Sheet>> {
    let mut found: BTreeMap<_, Rates> = BTreeMap::new();
    for (key, value) in entry.as_object().into_iter().flatten() {
        if let (Some((unit, tier, above)), Some(rate)) = (parse_key(key), rate(value)) {
            // A zero for anything but input and output is a placeholder.
            let is_stated = rate > 0 || unit.parent().is_none() && unit.is_token();
            found.entry((tier, above)).or_default()[unit] = is_stated.then_some(rate);
        }
    }
    let mut sheets: BTreeMap<_, Vec<Sheet>> = BTreeMap::new();
    for ((tier, above), mut rates) in found {
        rates[Unit::Reasoning] = rates[Unit::Reasoning].filter(|rate| Some(*rate) != rates[Unit::Output]);
        sheets.entry(tier).or_default().push(Sheet { above, rates, ..Sheet::default() });
    }
    sheets
}

fn parse_key(key: &str) -> Option<(Unit, Option<&'static str>, Option<i64>)> {
    let (unit, rest) = KEYS.iter().find_map(|(start, unit)| Some((*unit, key.strip_prefix(start)?)))?;
    let tier = TIERS.iter().find_map(|(end, tier)| Some((rest.strip_suffix(end)?, Some(*tier))));
    let above = match tier.map_or(rest, |(rest, _)| rest) {
        "" => None,
        rest => Some(
            i64::from(rest.strip_prefix("_above_")?.strip_suffix("k_tokens")?.parse::<u32>().ok()?) * 1000,
        ),
    };
    Some((unit, tier.and_then(|(_, tier)| tier), above))
}

fn rate(value: &Value) -> Option<Rate> {
    Rate::try_from(decimal(value)?).ok()
}

/// Logs do not say how much context a search fetched, so only one price for all sizes will do.
fn search_rate(entry: &Value) -> Option<Rate> {
    let mut sizes = entry["search_context_cost_per_query"].as_object()?.values().map(rate);
    let first = sizes.next()?;
    sizes.all(|other| other == first).then_some(first)?.filter(|rate| *rate > 0)
}

fn off_peak(pricing: &Value) -> Option<Vec<Sheet>> {
    if pricing.is_null() {
        return Some(Vec::new());
    }
    // Weekdays in another zone do not line up with days in UTC.
    if pricing.get("weekday_timezone").is_some() {
        return None;
    }
    let rates = sheets(pricing).remove(&None)?.pop()?.rates;
    let listed = |value: &Value| value.as_array().cloned().unwrap_or_else(|| vec![value.clone()]);
    let mut sheets = Vec::new();
    for rule in listed(pricing.get("windows").unwrap_or(pricing)) {
        let days =
            rule["weekdays"].as_array().map(|days| days.iter().map(Value::to_string).collect::<String>());
        for hours in listed(&rule["hours_utc"]) {
            let window =
                Window::parse(&format!("{}/{}", hours.as_str()?, days.as_deref().unwrap_or("1234567")))?;
            sheets.push(Sheet { window: Some(window), rates: rates.clone(), ..Sheet::default() });
        }
    }
    Some(sheets)
}
