//! Captured logs with known totals. They are others' data, so they live beside the repository.

use std::path::PathBuf;

use crate::support::{Sandbox, repository};

fn data() -> Option<PathBuf> {
    let folder = repository().join("../shared/data/usage");
    if !folder.exists() {
        eprintln!("skipped: no reference data in {}", folder.display());
    }
    folder.exists().then_some(folder)
}

#[test]
fn totals_match_the_reference() {
    let Some(data) = data() else { return };
    let calls_and_output = "sum(calls), sum(output_tokens)";
    let cases = [
        ("claude-code/v1.0-long.jsonl", calls_and_output, "170,22976"),
        ("claude-code/v1.0-sidechains.jsonl", calls_and_output, "170,51933"),
        ("claude-code/v2.0-short.jsonl", calls_and_output, "6,844"),
        ("claude-code/v2.0-thinking.jsonl", calls_and_output, "2,484"),
        (
            "claude-code/v2.1-cache1h-subagent.jsonl",
            "sum(calls), sum(output_tokens) FILTER (WHERE model NOT LIKE '%haiku%')",
            "46,6874",
        ),
        ("codex/v0.39.jsonl", "sum(total_tokens), count(cost)", "283081,0"),
        ("codex/v0.66.jsonl", "sum(total_tokens)", "27148"),
        ("codex/v0.104.jsonl", "sum(total_tokens)", "7240100"),
        ("codex/fork", "sum(total_tokens)", "15309178"),
        (
            "spans/otlp/genai-tempo-batches.json",
            "sum(calls), sum(input_tokens + cache_read_tokens), sum(output_tokens)",
            "2,4648,129",
        ),
        (
            "spans/otlp/openinference-smolagents.json",
            "sum(calls), sum(input_tokens), sum(output_tokens)",
            "6,12448,7122",
        ),
    ];
    for (path, select, expected) in cases {
        let query = format!("SELECT {select} FROM usage('{}')", data.join(path).display());
        assert_eq!(Sandbox::new().sql(&query), [expected], "{path}");
    }
}

#[test]
fn every_body_stream_and_batch_decodes() {
    let Some(data) = data() else { return };
    let sandbox = Sandbox::new();
    for folder in ["bodies", "streams", "batch", "litellm"] {
        let entries =
            walkdir::WalkDir::new(data.join(folder)).into_iter().map(|entry| entry.unwrap().into_path());
        let logs = entries.filter(|path| path.is_file() && !path.ends_with("index.jsonl"));
        let files: Vec<String> = logs.map(|path| path.display().to_string()).collect();
        // Exit code 0 says that nothing was rejected.
        let decoded = sandbox.sql(&format!(
            "SELECT DISTINCT origin FROM model_calls('{}') WHERE total_tokens > 0",
            files.join("', '")
        ));
        let silent: Vec<_> = files.iter().filter(|file| !decoded.contains(file)).collect();
        assert!(silent.is_empty(), "no usage from {silent:#?}");
    }
}
