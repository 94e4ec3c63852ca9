use serde_json::{Value, json};
use weir_engine::Result;

use crate::prices::import;

fn imported(genai: &Value, litellm: &Value) -> Result<String> {
    let folder = tempfile::tempdir().unwrap();
    let [first, second] = [("genai.json", genai), ("litellm.json", litellm)].map(|(name, json)| {
        let path = folder.path().join(name);
        std::fs::write(&path, json.to_string()).unwrap();
        path
    });
    import(&first, &second)
}

fn genai() -> Value {
    json!([{"id": "x-ai", "models": [
        {
            "id": "alpha",
            "match": {"or": [{"starts_with": "Alpha-"}, {"regex": "^alpha\\.1-\\d{8}$"}, {"regex": "^(?!a)b"}]},
            "prices": [
                {"prices": {"input_mtok": 4, "output_mtok": 8}},
                {"constraint": {"start_date": "2026-02-01"}, "prices": {"input_mtok": 2, "output_mtok": 0.30000000000000004}},
            ],
            "price_variants": [{
                "when": {"processing": "batch"},
                "constraint": {"start_date": "2026-10-14"},
                "prices": {"input_mtok": 1, "output_mtok": 0.15},
            }],
        },
        {"id": "beta", "match": {"equals": "beta"}, "prices": {"input_mtok": {"base": 1, "tiers": [{"start": 100, "price": 3}]}, "output_mtok": 5}},
        {"id": "by-the-page", "match": {"equals": "by-the-page"}, "prices": {"input_mtok": 1, "input_document_kpages": 2}},
    ]}])
}

fn litellm() -> Value {
    let entry = |provider: &str, mut rates: Value| {
        rates["litellm_provider"] = provider.into();
        rates["mode"] = "chat".into();
        rates
    };
    json!({
        "sample_spec": entry("xai", json!({"input_cost_per_token": 1})),
        "xai/alpha": entry("xai", json!({
            "input_cost_per_token": 2e-6, "output_cost_per_token": 3e-7, "cache_read_input_token_cost": 5e-7,
            "provider_specific_entry": {"us": 1.1},
        })),
        "xai/beta": entry("xai", json!({"input_cost_per_token": 9e-6, "output_cost_per_token": 9e-6, "cache_read_input_token_cost": 1e-6})),
        "xai/gamma": entry("xai", json!({
            "input_cost_per_token": 1e-6, "input_cost_per_token_above_128k_tokens": 2e-6, "input_cost_per_token_flex": 5e-7,
        })),
        "xai/delta": entry("xai", json!({
            "input_cost_per_token": 2e-6,
            "off_peak_pricing": {"input_cost_per_token": 1e-6, "windows": [{"hours_utc": "22:00-02:00", "weekdays": [6, 7]}]},
            "scheduled_pricing": [{"effective_at": "2027-02-01T08:00:00Z", "input_cost_per_token": 3e-6}],
        })),
        "xai/unknown": entry("xai", json!({"input_cost_per_token": 0, "output_cost_per_token": 0})),
        "ollama/llama": entry("ollama", json!({"input_cost_per_token": 1e-6})),
    })
}

#[test]
fn the_overlay_adds_to_the_base_and_keeps_its_history() {
    let text = imported(&genai(), &litellm()).unwrap();
    assert!(text.starts_with("weir-prices 1 "));
    let lines: Vec<&str> = text.lines().skip(1).filter(|line| !line.starts_with('#')).collect();
    let expected = [
        "[xai]",
        " alpha alpha.1 = input=4 cache_read=1 output=8 | from=2026-02-01 input=2 cache_read=0.5 output=0.3 \
         | tier=batch input=2 output=4 | tier=batch from=2026-02-01 input=1 output=0.15 | region:us=1.1",
        " beta = input=1 output=5 | above=100 input=3 output=5",
        " delta = input=2 | hours=22:00-02:00/67 input=1 | from=2027-02-01T08:00:00Z input=3",
        " gamma = input=1 | above=128000 input=2 | tier=flex input=0.5 | tier=flex above=128000",
    ];
    assert_eq!(lines, expected);
}

#[test]
fn a_wrong_input_is_refused_by_name() {
    let refusal = |genai: &Value, litellm: &Value| imported(genai, litellm).unwrap_err().to_string();
    assert!(refusal(&litellm(), &genai()).contains("genai.json is not the price data of genai-prices"));
    assert!(refusal(&genai(), &json!({"a": 1})).contains("litellm.json is not the price data of LiteLLM"));
    let mut newer = genai();
    newer[0]["models"][0]["prices"][1]["constraint"] = json!({"moon": "full"});
    assert!(refusal(&newer, &litellm()).contains("cannot read the prices of x-ai/\"alpha\""));
}
