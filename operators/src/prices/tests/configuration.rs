use serde_json::json;
use weir_engine::config::from_yaml;

use super::{PriceBook, PricesConfig, book, price, pricer, row};

fn mistakes(yaml: &str) -> String {
    from_yaml("weir.yaml", yaml).and_then(|config| PriceBook::new(&config)).unwrap_err().to_string()
}

#[test]
fn mistakes_name_their_key_and_cause() {
    for (yaml, expected) in [
        ("models: [{model: m}]", "models.0: an entry needs exactly one kind of price"),
        ("models: [{model: m, input: 1, discount: 5%}]", "exactly one kind of price"),
        ("models: [{model: m, imput: 1}]", "did you mean `input`?"),
        ("models: [{model: m, input: -1}]", "`-1` is not a price"),
        ("models: [{model: m, input: '0,5'}]", "`0,5` is not a price"),
        ("models: [{model: m, input: 1e9}]", "models.0.input: this rate is too high"),
        ("models: [{model: m, output: 1e-13}]", "models.0.output: a rate has at most 12 decimal places"),
        ("models: [{discount: 0.15}]", "such as 15%"),
        ("models: [{discount: 101%}]", "from 0% to 100%"),
        ("models: [{free: true, from: 01-02-26}]", "is not a date"),
        ("models: [{free: true, from: 2026-02-01, until: 2026-02-01}]", "models.0.until: "),
        ("models: [{model: m, input: 1}, {model: M, input: 2}]", "models.1: entry 1 covers the same calls"),
        ("models: [{model: claude-sonet-4-5, discount: 5%}]", "did you mean `claude-sonnet-4-5`?"),
        ("models: [{provider: antropic, discount: 10%}]", "did you mean `anthropic`?"),
        ("models: [{provider: ollama, discount: 10%}]", "provider: `ollama` has no list price"),
        ("{models: [{provider: antropic, discount: 1%}], aliases: {a: o3}}", "did you mean `anthropic`?"),
        ("models: [{provider: antropic, input: 1}]", "did you mean `anthropic`?"),
        ("models: [{provider: openai, model: claude-opus-4-6, discount: 1%}]", "to discount at openai"),
        ("models: [{model: 'cluade-*', discount: 1%}]", "fits no model"),
        ("models: [{service_tier: btach, discount: 10%}]", "did you mean `batch`?"),
        ("models: [{service_tier: scale, discount: 10%}]", "service_tier: `scale` has no list price"),
        ("models: [{service_tier: btach, input: 1}]", "did you mean `batch`?"),
        ("models: [{region: gobal, input: 1}]", "did you mean `global`?"),
        ("models: [{model: claude-sonet-4-5, input: 1}]", "`claude-sonnet-4-5`? If the name is right"),
        ("models: [{model: gpt4o-mini, free: true}]", "unlisted: true"),
        ("aliases: {a: gtp-5}", "aliases.a: `gtp-5` is neither in the catalogue nor under `models`"),
        ("aliases: {a: gpt-5, A: gpt-4o}", "aliases.a: another alias differs"),
        ("catalogue: no/such/file", "catalogue: cannot read"),
    ] {
        let found = mistakes(yaml);
        assert!(found.contains(expected), "{yaml}\n{found}");
    }
    let both = mistakes("{models: [{model: m}], aliases: {a: b}}");
    assert!(both.contains("models.0") && both.contains("aliases.a"), "{both}");
}

#[test]
fn an_entry_covers_the_model_that_it_means() {
    for (entry, logged) in [
        ("model: claude-sonnet-4.5, discount: 100%", "claude-sonnet-4-5-20250929"),
        ("model: claude-sonnet-4-5, discount: 100%", "claude-sonnet-4.5"),
        ("model: claude-opus-4-0, discount: 100%", "claude-opus-4-20250514"),
        ("model: 'anthropic/claude-*', discount: 100%", "anthropic/claude-haiku-4-5"),
        ("model: 'claude-haiku-4-5-2025*', discount: 100%", "claude-haiku-4-5-20251001"),
        ("model: claude-sonet-4-5, unlisted: true, input: 0", "claude-sonet-4-5"),
    ] {
        let call = row(json!({"model": logged, "input_tokens": 1, "event_time": "2026-06-01T12:00:00Z"}));
        let found = price(&mut pricer(&book(&format!("models: [{{{entry}}}]"))), &[call]).remove(0);
        assert_eq!((found.cost, &*found.status), (Some(0), "negotiated"), "{entry}");
    }
}

#[test]
fn the_fingerprint_follows_the_prices() {
    let configs = ["{}", "models: [{discount: 5%}]", "models: [{discount: 6%}]", "aliases: {a: gpt-5}"];
    let fingerprints: std::collections::HashSet<_> = configs.map(|yaml| book(yaml).fingerprint()).into();
    assert_eq!(fingerprints.len(), configs.len());
    assert!(fingerprints.contains(&book("models: [{discount: 5.0%}]").fingerprint()));
}

#[test]
fn another_catalogue_replaces_the_shipped_one() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("prices.txt");
    let yaml = format!("catalogue: {}", path.display());
    let calls = ["gpt-9", "gpt-5"].map(|model| row(json!({"model": model, "input_tokens": 1})));

    std::fs::write(&path, "\u{feff}weir-prices 1 x\r\n[openai]\r\n gpt-9 = input=2\r\n").unwrap();
    let first = book(&yaml);
    let costs: Vec<_> = price(&mut pricer(&first), &calls).iter().map(|outcome| outcome.cost).collect();
    assert_eq!(costs, [Some(2_000_000_000_000), None]);
    let config: PricesConfig = from_yaml("weir.yaml", &yaml).unwrap();
    assert_eq!(serde_json::from_value::<PricesConfig>(json!(config)).unwrap(), config);

    std::fs::write(&path, "weir-prices 1 x\n[openai]\n gpt-9 = input=two\n").unwrap();
    let damaged = book(&yaml);
    assert_ne!(damaged.fingerprint(), first.fingerprint());
    let error = pricer(&damaged).price(&super::batch(&calls)).unwrap_err().to_string();
    assert!(error.contains("openai/gpt-9: cannot read `input=two`"), "{error}");

    std::fs::write(&path, "weir-prices 2 x\n").unwrap();
    assert!(mistakes(&yaml).contains("has format 2"));
    std::fs::write(&path, "{}").unwrap();
    assert!(mistakes(&yaml).contains("not a Weir price catalogue"));
}
