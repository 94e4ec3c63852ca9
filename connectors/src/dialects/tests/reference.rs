//! Recorded provider traffic and agent logs, kept outside the repository.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::*;

fn files(pattern: &str) -> Option<Vec<PathBuf>> {
    let root = crate_folder().join("../../shared/data/usage");
    if !root.exists() {
        eprintln!("notice: no reference data at {}", root.display());
        return None;
    }
    let found = glob::glob(root.join(pattern).to_str().unwrap()).unwrap().map(Result::unwrap);
    let found: Vec<_> = found.filter(|path| !path.ends_with("index.jsonl")).collect();
    assert!(!found.is_empty(), "{pattern}");
    Some(found)
}

fn decode_file(path: &Path, table: EventTable) -> Vec<Row> {
    let bytes = std::fs::read(path).unwrap();
    let text = String::from_utf8_lossy(&bytes);
    let mut lines: Vec<String> = match path.extension().unwrap().to_str().unwrap() {
        "jsonl" => text.lines().map(|line| format!("> {line}")).collect(),
        "json" => match serde_json::from_str(&text).unwrap() {
            Value::Array(items) => items.iter().map(|item| format!("> {item}")).collect(),
            _ => vec![format!("> {text}")],
        },
        "sse" => text
            .lines()
            .filter_map(|line| line.strip_prefix("data: "))
            .map(|data| format!("~ {}", data.replace("[DONE]", "end")))
            .collect(),
        _ => aws_events(&bytes),
    };
    lines.push("~ end".into());
    let (mut decoder, mut context) =
        (Decoder::new(table, &all_columns(table), &Options::default()), Context::default());
    for (index, line) in lines.iter().enumerate() {
        let outcome = feed(&mut decoder, line, &mut context);
        let is_known = outcome != Ok(Outcome::Skipped("not a known dialect"));
        assert!(
            matches!(outcome, Ok(Outcome::Rows(_) | Outcome::Skipped(_))) && is_known,
            "{path:?}:{}: {outcome:?}",
            index + 1
        );
    }
    let rows = shown(&decoder.flush().unwrap());
    if table == EventTable::ModelCalls {
        rows.iter().for_each(assert_consistent);
    }
    rows
}

fn aws_events(mut bytes: &[u8]) -> Vec<String> {
    let mut events = Vec::new();
    while !bytes.is_empty() {
        let word = |at: usize| u32::from_be_bytes(bytes[at..at + 4].try_into().unwrap()) as usize;
        let (length, headers) = (word(0), word(4));
        let name = memchr::memmem::find(bytes, b":event-type").unwrap() + 14;
        let text = |range| std::str::from_utf8(bytes.get(range).unwrap()).unwrap();
        events.push(format!(
            "~ {} {}",
            text(name..name + usize::from(bytes[name - 1])),
            text(12 + headers..length - 4)
        ));
        bytes = &bytes[length..];
    }
    events
}

fn calls(path: &Path) -> Vec<Row> {
    decode_file(path, EventTable::ModelCalls)
}

#[test]
fn every_body_is_a_call_of_its_provider() {
    for path in files("bodies/*.jsonl").unwrap_or_default() {
        let provider = match path.file_name().unwrap().to_str().unwrap().split(['-', '.']).next().unwrap() {
            "gemini" | "vertex" => "google",
            "bedrock" => "aws",
            name => name,
        };
        let rows: Vec<Row> = calls(&path).into_iter().filter(|row| row["part"] == "0").collect();
        let text = std::fs::read_to_string(&path).unwrap();
        assert_eq!(rows.len(), text.lines().count(), "{path:?}");
        for (row, line) in rows.iter().zip(text.lines()) {
            let body: Value = serde_json::from_str(line).unwrap();
            let totals = [
                &body["usage"]["total_tokens"],
                &body["usage"]["totalTokens"],
                &body["usageMetadata"]["totalTokenCount"],
            ];
            if let Some(total) = totals.iter().find_map(|total| total.as_i64()) {
                assert_eq!(tokens(row, "total"), total, "{line}");
            }
            assert!(
                row["provider"] == provider || row["model"] == "∅",
                "{path:?}: {} {}",
                row["provider"],
                row["model"]
            );
        }
    }
}

#[test]
fn every_stream_is_one_call() {
    for path in files("streams/*/*").unwrap_or_default() {
        let rows = calls(&path);
        let has_usage =
            String::from_utf8_lossy(&std::fs::read(&path).unwrap()).replace(' ', "").contains("okens\":")
                || rows[0]["dialect"] == "gemini";
        assert_eq!((rows.len(), tokens(&rows[0], "total") > 0), (1, has_usage), "{path:?}");
    }
}

#[test]
fn batch_results_are_of_the_batch_tier() {
    for path in files("batch/*").unwrap_or_default() {
        let rows = calls(&path);
        assert_eq!(rows.len(), 2, "{path:?}");
        assert!(
            rows.iter().all(|row| row["service_tier"] == "batch" && row["id_scope"] == "global"),
            "{path:?}"
        );
    }
}

#[test]
fn claude_code_totals() {
    let expected = [
        ("v1.0-long", 170, 22_976),
        ("v1.0-sidechains", 170, 51_933),
        ("v2.0-short", 6, 844),
        ("v2.0-thinking", 2, 484),
        ("v2.1-cache1h-subagent", 34, 6_874),
    ];
    for (name, responses, output) in expected {
        let Some(paths) = files(&format!("claude-code/{name}.jsonl")) else { return };
        let (mut largest, mut nested) = (HashMap::new(), HashSet::new());
        for row in calls(&paths[0]) {
            if name.starts_with("v2.1") && row["precedence"] == "1" {
                nested.insert(row["call_id"].clone());
            } else {
                let most = largest.entry(row["call_id"].clone()).or_insert(0);
                *most = tokens(&row, "output").max(*most);
            }
        }
        assert_eq!((largest.len(), largest.values().sum::<i64>()), (responses, output), "{name}");
        assert_eq!(nested.len(), if name.starts_with("v2.1") { 12 } else { 0 });
    }
}

#[test]
fn codex_totals() {
    for (name, total) in
        [("v0.39", 283_081), ("v0.66", 27_148), ("v0.104", 7_240_100), ("fork/*", 15_309_178)]
    {
        let Some(paths) = files(&format!("codex/{name}.jsonl")) else { return };
        let rows: Vec<Row> = paths.iter().flat_map(|path| calls(path)).collect();
        let known: HashSet<_> = rows.iter().map(|row| (&row["span_id"], &row["trace_id"])).collect();
        let own = rows.iter().filter(|row| !known.contains(&(&row["parent_span_id"], &row["trace_id"])));
        assert_eq!(own.map(|row| tokens(row, "total")).sum::<i64>(), total, "{name}");
    }
}

#[test]
fn agents_tool_outputs_find_their_calls() {
    for path in ["claude-code/*.jsonl", "codex/*.jsonl"].into_iter().filter_map(files).flatten() {
        let text = std::fs::read_to_string(&path).unwrap();
        let rows = decode_file(&path, EventTable::ToolOutputs);
        assert_eq!(
            rows.len(),
            text.matches("\"tool_result\"").count() + text.matches("_call_output\"").count(),
            "{path:?}"
        );
        assert!(rows.iter().all(|row| row["tool"] != "∅" && row["arguments"] != "∅"), "{path:?}");
    }
}

#[test]
fn spans_and_gateway_logs() {
    let Some(paths) = files("spans/otlp/*.json") else { return };
    let spans: Vec<Row> = calls(&paths[0]).into_iter().filter(|row| row["kind"] == "span").collect();
    let sum = |name| spans.iter().map(|row| tokens(row, name)).sum::<i64>();
    assert_eq!((spans.len(), sum("input") + sum("cache_read"), sum("output")), (6, 3 * 4648, 3 * 129));
    assert!(spans.iter().all(|row| row["provider"] == "openai"));
    let rows = calls(&paths[1]);
    assert!(rows.iter().any(|row| tokens(row, "total") == 7488 && tokens(row, "cache_read") == 2688));
    assert!(rows.iter().all(|row| row["trace_id"].len() == 32 && row["span_id"].len() == 16));
    let rows = calls(&files("litellm/*.json").unwrap()[0]);
    assert_eq!(
        (tokens(&rows[0], "total"), &*rows[0]["provider"], &*rows[0]["stated_cost"]),
        (30, "openai", "∅")
    );
}

/// The oracle lists every extractor that can parse a body, right or wrong; one must agree with us.
#[test]
fn counts_agree_with_the_oracle() {
    let Some(paths) = files("oracle/usages.jsonl") else { return };
    let table = EventTable::ModelCalls;
    let mut decoder = Decoder::new(table, &all_columns(table), &Options::default());
    let (mut explained, mut wrong) = (BTreeMap::new(), Vec::new());
    for line in std::fs::read_to_string(&paths[0]).unwrap().lines() {
        let entry: Value = serde_json::from_str(line).unwrap();
        let outcome = feed(&mut decoder, &format!("> {}", entry["body"]), &mut Context::default());
        let Some(row) = shown(&decoder.flush().unwrap()).into_iter().next() else {
            wrong.push(format!("{outcome:?} {}", entry["body"]));
            continue;
        };
        assert_consistent(&row);
        let sum = |names: &str| names.split(' ').map(|name| tokens(&row, name)).sum::<i64>();
        let ours = [
            ("input_tokens", sum("input cache_read cache_write")),
            ("cache_read_tokens", sum("cache_read")),
            ("cache_write_tokens", sum("cache_write")),
            ("output_tokens", sum("output")),
            ("input_audio_tokens", sum("input_audio cache_read_audio")),
            ("output_image_tokens", sum("output_image")),
        ];
        let agrees = |theirs: &Value| {
            ours.iter().all(|(name, count)| theirs["usage"][name].as_i64().unwrap_or(0) == *count)
        };
        if entry["extracted"].as_array().unwrap().iter().any(agrees) {
            continue;
        }
        let usage = &entry["body"]["usage"];
        let fault = if usage["iterations"].to_string().contains("compaction") {
            "it leaves out compactions"
        } else if usage["completion_tokens"]
            .as_i64()
            .is_some_and(|count| count + sum("reasoning") == sum("output") && count < sum("output"))
        {
            "it leaves out thinking that only the total shows"
        } else if usage["num_cached_tokens"] == sum("cache_read") && usage["total_tokens"] == sum("total") {
            "it overlooks Mistral's cache reads"
        } else {
            wrong.push(format!("{ours:?} {} {}", entry["body"], entry["extracted"][0]["usage"]));
            continue;
        };
        *explained.entry(fault).or_insert(0) += 1;
    }
    assert!(wrong.is_empty(), "{explained:?}\n{}", wrong.join("\n"));
    assert_eq!(explained.values().collect::<Vec<_>>(), [&1, &2, &20], "{explained:?}");
}
