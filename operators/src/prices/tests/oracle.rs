//! Agreement with genai-prices' own results, and with what vendors say they charged.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use weir_engine::money;

use super::{Outcome, Row, book, crate_folder, price, pricer, row};
use crate::prices::providers;

fn reference(file: &str) -> Option<Vec<Value>> {
    let path = crate_folder().join("../../shared/data/usage").join(file);
    let Ok(text) = std::fs::read_to_string(&path) else {
        eprintln!("skipped: {} is absent", path.display());
        return None;
    };
    Some(text.lines().map(|line| serde_json::from_str(line).unwrap()).collect())
}

/// Who answered, going by the recording's name and, where it mixes providers, by the model.
fn host(file: &str, model: &str, body: &Value) -> &'static str {
    let named = ["openrouter", "bedrock_mantle", "groq", "cerebras", "huggingface", "ollama", "azure", "zai"];
    let vendor = providers::infer(model).filter(|_| !model.contains('/') || model.starts_with("models/"));
    match named.into_iter().find(|name| file.contains(name)) {
        Some("bedrock_mantle") => "aws",
        Some("huggingface") => "huggingface_together",
        Some(name) => name,
        None if body["usage"].get("queue_time").is_some() => "groq",
        None if body["usage"].get("cost").is_some() => "openrouter",
        None => vendor.unwrap_or("unknown"),
    }
}

/// The oracle's counts nest; ours are disjoint.
fn call(provider: &str, model: &str, usage: &Value) -> Row {
    let count = |name: &str| usage[name].as_i64().unwrap_or(0);
    let uncached =
        |kind: &str| count(&format!("input_{kind}_tokens")) - count(&format!("cache_{kind}_read_tokens"));
    row(json!({
        "event_time": "2025-11-06T12:00:00Z", "provider": provider, "model": model,
        "input_tokens": count("input_tokens") - count("cache_read_tokens") - count("cache_write_tokens"),
        "cache_read_tokens": count("cache_read_tokens"), "cache_write_tokens": count("cache_write_tokens"),
        "output_tokens": count("output_tokens"), "reasoning_tokens": count("output_reasoning_tokens"),
        "input_audio_tokens": uncached("audio"), "input_image_tokens": uncached("image"),
        "input_video_tokens": uncached("video"),
        "cache_read_audio_tokens": count("cache_audio_read_tokens"),
        "cache_read_image_tokens": count("cache_image_read_tokens"),
        "output_audio_tokens": count("output_audio_tokens"), "output_image_tokens": count("output_image_tokens"),
        "web_searches": count("web_searches"),
    }))
}

#[test]
fn prices_agree_with_the_oracle() {
    let Some(records) = reference("oracle/usages.jsonl") else { return };
    let mut pricer = pricer(&book("{}"));
    let mut verdicts: BTreeMap<String, usize> = BTreeMap::new();
    for record in &records {
        let Some(model) = record["model"].as_str() else {
            *verdicts.entry("no model".into()).or_default() += 1;
            continue;
        };
        let body = &record["body"];
        let provider = host(body["file"].as_str().unwrap(), model, body);
        let flavours: &[&str] = match &body["usage"] {
            usage if usage.get("prompt_tokens").is_some() => &["chat", "default", "embeddings"],
            _ => &["default", "responses", "anthropic"],
        };
        let readings: Vec<_> = record["extracted"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|group| {
                group["extractors"].as_array().unwrap().iter().map(move |one| (&group["usage"], one))
            })
            .collect();
        let reading = flavours.iter().find_map(|flavour| {
            readings.iter().find(|(_, one)| one["provider_id"] == provider && one["api_flavor"] == *flavour)
        });
        let amount = |value: &Value| money::parse(value.as_str()?);
        let theirs = reading.and_then(|(_, one)| {
            amount(&one["total_price"])
                .or_else(|| Some(amount(&one["input_price"])? + amount(&one["output_price"])?))
        });
        let call = call(provider, model, reading.unwrap_or(&readings[0]).0);
        let ours = price(&mut pricer, std::slice::from_ref(&call)).remove(0);
        *verdicts.entry(verdict(&call, &ours, theirs)).or_default() += 1;
    }
    let expected = [
        ("agrees", 877),
        ("no model", 179),
        ("neither has a price", 11),
        ("only Weir has a price", 15),
        ("the oracle bills audio as text", 2),
        ("the oracle has DeepSeek's rates from before September 2025", 1),
        ("the oracle has ten times Ministral 8B's output rate", 1),
        ("the oracle bills cache reads that have no rate as input", 1),
    ];
    assert_eq!(verdicts, expected.map(|(verdict, rows)| (verdict.to_owned(), rows)).into());
}

/// A difference is explained only if the stated cause accounts for all of it.
fn verdict(call: &Row, ours: &Outcome, theirs: Option<i128>) -> String {
    let at = |count: &str, rate: &str| {
        i128::from(call[count].as_i64().unwrap()) * money::parse(rate).unwrap() / 1_000_000
    };
    let verdict = match (ours.cost, theirs, call["model"].as_str().unwrap()) {
        (None, None, _) => "neither has a price",
        (Some(_), None, _) => "only Weir has a price",
        (ours, theirs, _) if ours == theirs => "agrees",
        (Some(ours), Some(theirs), "gpt-4o-audio-preview-2024-12-17")
            if ours - theirs == at("input_audio_tokens", "37.5") =>
        {
            "the oracle bills audio as text"
        }
        (Some(ours), Some(theirs), "deepseek-reasoner")
            if theirs - ours == at("input_tokens", "0.27") + at("output_tokens", "1.77") =>
        {
            "the oracle has DeepSeek's rates from before September 2025"
        }
        (Some(ours), Some(theirs), "ministral-8b-latest") if theirs - ours == at("output_tokens", "0.9") => {
            "the oracle has ten times Ministral 8B's output rate"
        }
        (None, Some(theirs), "mistral-large-latest")
            if ours.source.contains("no cache_read rate")
                && theirs
                    == at("input_tokens", "2") + at("cache_read_tokens", "2") + at("output_tokens", "6") =>
        {
            "the oracle bills cache reads that have no rate as input"
        }
        _ => return format!("unexplained: {call:?} gave {ours:?} against {theirs:?}"),
    };
    verdict.to_owned()
}

/// A body's counts and the charge that it states. Decoding proper belongs to the connectors.
fn charged(provider: &str, body: &Value) -> Option<Row> {
    let usage = &body["usage"];
    let count = |paths: &[&str]| paths.iter().find_map(|path| usage.pointer(path)?.as_i64()).unwrap_or(0);
    let detail = |name: &str| {
        count(&[&format!("/prompt_tokens_details/{name}"), &format!("/input_tokens_details/{name}")])
    };
    let (prompt, read, written) =
        (count(&["/prompt_tokens", "/input_tokens"]), detail("cached_tokens"), detail("cache_write_tokens"));
    let stated = match usage["cost_in_usd_ticks"].as_i64() {
        Some(ticks) => money::format(ticks.into(), 10),
        None if usage["is_byok"] == true => {
            usage["cost_details"]["upstream_inference_cost"].as_number()?.to_string()
        }
        None => usage["cost"].as_number()?.to_string(),
    };
    Some(row(json!({
        "provider": provider, "model": body["model"],
        "event_time": body["created"].as_i64().or(body["created_at"].as_i64())? * 1_000_000,
        "input_tokens": prompt - read - written, "cache_read_tokens": read, "cache_write_tokens": written,
        "output_tokens": count(&["/total_tokens"]) - prompt,
        "web_searches": count(&["/server_side_tool_usage_details/web_search_calls", "/server_tool_use_details/web_search_requests", "/server_tool_use/web_search_requests"]),
        "stated_cost": money::format(money::parse_float(&stated)?, money::SCALE),
    })))
}

#[test]
fn list_prices_agree_with_what_vendors_charged() {
    let mut pricer = pricer(&book("{}"));
    let (mut agreed, mut differed) = (BTreeMap::new(), Vec::new());
    for file in ["xai-chat", "xai-responses", "openrouter-chat", "openrouter-responses"] {
        let Some(bodies) = reference(&format!("bodies/{file}.jsonl")) else { return };
        let provider = file.split('-').next().unwrap();
        for call in bodies.iter().filter_map(|body| charged(provider, body)) {
            let ours = price(&mut pricer, std::slice::from_ref(&call)).remove(0);
            match ours.list_cost.map(|list| ours.cost.unwrap() - list) {
                Some(0) => *agreed.entry(provider).or_insert(0) += 1,
                excess => {
                    let excess =
                        excess.map_or("no list cost".into(), |excess| money::format(excess, money::SCALE));
                    differed.push(format!("{} {excess}", call["model"].as_str().unwrap()));
                }
            }
        }
    }
    differed.sort();
    assert_eq!(agreed, [("openrouter", 29), ("xai", 9)].into());
    let expected = [
        // The catalogue's rate on that date is not the one charged.
        "google/gemini-2.5-flash -0.000097245",
        // Reads and writes overlap, so that this test's subtraction leaves a negative input.
        "google/gemini-2.5-flash no list cost",
        // Rates again.
        "google/gemini-3.6-flash 0.00012",
        // Fees on top of the tokens, whose own cost is the list cost.
        "openai/gpt-4o-mini 0.015885",
        "openai/gpt-5.1-codex-mini 0.002",
        // Rates again: the catalogue knows only a later price.
        "openai/gpt-5.6-sol 0.0013276",
        "openai/gpt-5.6-sol 0.015169",
    ];
    assert_eq!(differed, expected);
}
