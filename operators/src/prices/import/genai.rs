//! Reading genai-prices, the base of the catalogue and the source of its history.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Model, Models, Tier, decimal, word};
use crate::prices::card::{Sheet, Window, parse_time};
use crate::prices::providers;
use crate::prices::rates::{Rates, Unit};

const KEYS: &[(&str, Unit)] = &[
    ("input_mtok", Unit::Input),
    ("cache_read_mtok", Unit::CacheRead),
    ("cache_write_mtok", Unit::CacheWrite),
    ("cache_write_1h_mtok", Unit::CacheWrite1h),
    ("output_mtok", Unit::Output),
    ("output_reasoning_mtok", Unit::Reasoning),
    ("input_audio_mtok", Unit::InputAudio),
    ("input_image_mtok", Unit::InputImage),
    ("input_video_mtok", Unit::InputVideo),
    ("cache_audio_read_mtok", Unit::CacheReadAudio),
    ("cache_image_read_mtok", Unit::CacheReadImage),
    ("output_audio_mtok", Unit::OutputAudio),
    ("output_image_mtok", Unit::OutputImage),
    ("output_video_mtok", Unit::OutputVideo),
    ("web_searches_kcount", Unit::WebSearch),
    ("storage_searches_kcount", Unit::FileSearch),
    ("requests_kcount", Unit::Request),
];

pub(super) fn read(json: &Value) -> Result<Models, String> {
    let mut models = Models::new();
    for provider in json.as_array().ok_or("expected a list of providers")? {
        let id = provider["id"].as_str().and_then(word).ok_or("a provider has no id")?;
        let listed = models.entry(providers::canonical(&id)).or_default();
        for entry in provider["models"].as_array().ok_or_else(|| format!("{id} has no models"))? {
            listed
                .push(model(entry).ok_or_else(|| format!("cannot read the prices of {id}/{}", entry["id"]))?);
        }
    }
    Ok(models)
}

fn model(entry: &Value) -> Option<Model> {
    let mut model = Model::default();
    literals(&entry["match"], &mut model.names);
    // The id leads the line, unless it is only a label, which might shadow another model's name.
    let id = entry["id"]
        .as_str()
        .and_then(|id| word(id.trim_end_matches('-')))
        .filter(|id| !id.starts_with("regional."));
    if let Some(id) =
        id.filter(|id| model.names.is_empty() || model.names.iter().any(|name| related(name, id)))
    {
        model.names.retain(|name| *name != id);
        model.names.insert(0, id);
    }
    match &entry["prices"] {
        Value::Array(periods) => {
            for period in periods {
                let when = conditions(&period["constraint"])?;
                model.card.sheets.extend(sheets(&period["prices"], &when)?);
            }
        }
        prices => model.card.sheets = sheets(prices, &Sheet::default())?,
    }
    for variant in entry["price_variants"].as_array().into_iter().flatten() {
        let when = variant["when"].as_object()?;
        let name = when.get("processing").or(when.get("service_tier")).and_then(Value::as_str).and_then(word);
        if let Some(name) = name.filter(|name| name != "default" && when.len() == 1) {
            // The date says when the rates were checked. The tier is older than that.
            let checked = conditions(&variant["constraint"])?.from;
            let rates = sheets(&variant["prices"], &Sheet::default())?;
            model.tiers.push(Tier::new(name, &rates, &model.card, checked));
        }
    }
    Some(model)
}

fn related(name: &str, id: &str) -> bool {
    name.starts_with(id) || id.starts_with(name)
}

/// The names that a rule spells out. `contains: gpt-5` becomes `gpt-5` and matches nothing longer.
fn literals(rule: &Value, names: &mut Vec<String>) {
    for (kind, operand) in rule.as_object().into_iter().flatten() {
        let literal = match (kind.as_str(), operand) {
            (_, Value::Array(rules)) => {
                rules.iter().for_each(|rule| literals(rule, names));
                continue;
            }
            // Others add a snapshot's date, which lookups allow for anyway.
            ("regex", Value::String(regex)) => plain_text(regex),
            (_, Value::String(text)) => Some(text.trim_end_matches(['-', '@']).to_owned()),
            _ => None,
        };
        names.extend(literal.as_deref().and_then(word).filter(|name| !names.contains(name)));
    }
}

/// What an anchored regular expression matches, less a trailing date, if that is one fixed text.
fn plain_text(regex: &str) -> Option<String> {
    let inner = regex.strip_prefix('^')?.strip_suffix('$')?;
    let inner =
        [r"-\d{8}", r"-\d{4}-\d{2}-\d{2}"].iter().find_map(|date| inner.strip_suffix(date)).unwrap_or(inner);
    let text = inner.replace('\\', "");
    let fixed = regex::escape(&text).replace(r"\-", "-") == inner;
    fixed.then_some(text)
}

fn conditions(constraint: &Value) -> Option<Sheet> {
    let mut sheet = Sheet::default();
    for (key, value) in constraint.as_object().into_iter().flatten() {
        let clock = |key: &str| constraint[key].as_str()?.strip_suffix(":00Z");
        match key.as_str() {
            "start_date" => sheet.from = Some(parse_time(value.as_str()?)?),
            "start_time" | "end_time" => {
                sheet.window =
                    Some(Window::parse(&format!("{}-{}", clock("start_time")?, clock("end_time")?))?);
            }
            _ => return None,
        }
    }
    Some(sheet)
}

/// A sheet for short prompts, then one for each threshold.
fn sheets(prices: &Value, when: &Sheet) -> Option<Vec<Sheet>> {
    let prices = prices.as_object()?;
    if prices.is_empty() {
        let free = Rates::from_fn(|unit| (unit.is_token() && unit != Unit::Reasoning).then_some(0));
        return Some(vec![Sheet { rates: free, ..when.clone() }]);
    }
    // Every call would be short of a charge that Weir cannot count, such as pages. Audio by the
    // hour is the exception: it only leaves audio tokens without a rate.
    let is_counted =
        |key: &String| key.ends_with("audio_hours") || KEYS.iter().any(|(known, _)| known == key);
    if !prices.keys().all(is_counted) {
        return Some(vec![when.clone()]);
    }
    let steps = |price: &'_ Value| price["tiers"].as_array().cloned().unwrap_or_default();
    let mut thresholds = BTreeSet::from([None]);
    for step in prices.values().flat_map(steps) {
        thresholds.insert(Some(step["start"].as_i64()?));
    }
    let sheet = |above: Option<i64>| {
        let mut sheet = Sheet { above, ..when.clone() };
        for (key, unit) in KEYS {
            let Some(price) = prices.get(*key) else { continue };
            let steps = steps(price);
            let step = steps
                .iter()
                .filter(|step| step["start"].as_i64() <= above)
                .max_by_key(|step| step["start"].as_i64());
            let price = step.map_or(price.get("base").unwrap_or(price), |step| &step["price"]);
            sheet.rates[*unit] = Some(unit.rate(decimal(price)?)?);
        }
        Some(sheet)
    };
    thresholds.into_iter().map(sheet).collect()
}
