//! Finding records: layouts, compression, damage and partitions.

use std::io::Write;

use super::{Bench, CALLS, call, gzip, log};
use crate::dialects::MAX_RECORD_BYTES;

fn pretty(json: &str) -> String {
    serde_json::to_string_pretty(&serde_json::from_str::<serde_json::Value>(json).unwrap()).unwrap()
}

#[tokio::test]
async fn every_layout_gives_the_clean_result() {
    let (clean, calls) = (log(1..=9), (1..=9).map(call).collect::<Vec<_>>());
    let array = format!("[{}]", calls.join(","));
    let documents: String = calls.iter().map(|call| pretty(call) + "\n").collect();
    let utf16 = "\u{feff}".encode_utf16().chain(clean.encode_utf16());
    let layouts: Vec<(&str, Vec<u8>)> = vec![
        ("bom", format!("\u{feff}{clean}").into()),
        ("crlf", clean.replace('\n', "\r\n").into()),
        ("blank lines", clean.replace('\n', "\n\n  \n").into()),
        ("no last line end", clean.trim_end().into()),
        ("run together", (calls.concat() + "\n").into()),
        ("array", array.clone().into()),
        ("array of lines", format!("[\n{}\n]\n", calls.join(",\n")).into()),
        ("pretty array", pretty(&array).into()),
        ("unindented", documents.replace("  ", "").into()),
        ("mixed", (log(1..=4) + &pretty(&call(5)) + "\n" + &log(6..=9)).into()),
        ("documents", documents.into()),
        ("gzip members", [gzip(log(1..=4)), gzip(log(5..=9))].concat()),
        ("zstd", zstd::encode_all(clean.as_bytes(), 1).unwrap()),
        ("utf-16", utf16.flat_map(u16::to_le_bytes).collect()),
    ];
    for (name, content) in layouts {
        let read = Bench::with("a.jsonl", content).read(CALLS, "input_tokens").await;
        assert_eq!((read.rows.concat(), read.rejects()), ("123456789".into(), vec![]), "{name}");
    }
}

#[tokio::test]
async fn a_line_torn_anywhere_is_rejected_alone() {
    let whole = call(2).replace("gpt-4o", r#"a\"}{\\"#);
    for length in 1..whole.len() {
        for after in [3..=3, 3..=9] {
            let content = format!("{}\n{}\n{}", call(1), &whole[..length], log(after.clone()));
            let read = Bench::with("a.jsonl", content).read(CALLS, "input_tokens, line").await;
            let rows: Vec<String> = [1].into_iter().chain(after).map(|n| format!("{n}|{n}")).collect();
            read.assert(&rows.iter().map(String::as_str).collect::<Vec<_>>(), &[(2, "")]);
        }
    }
}

#[tokio::test]
async fn bad_records_are_rejected_with_their_file_line_and_cause() {
    let negative = call(7).replace(":7", ":-7") + "\n";
    let deep = format!("{{\"a\":{}{}}}\n", "[".repeat(5000), "]".repeat(5000));
    let parts =
        [&log(1..=5), "{\"a\":\"~\"}\n", &negative, "tokens\":5}}\n", &deep, &log([6]), "{\"model\":"];
    let content: Vec<u8> =
        parts.concat().bytes().map(|byte| if byte == b'~' { 0xff } else { byte }).collect();
    let read = Bench::with("a.jsonl", content).read(CALLS, "input_tokens").await;
    let causes =
        [(6, "UTF-8"), (7, "negative"), (8, "not a JSON object"), (9, "deep"), (11, "ends in the middle")];
    read.assert(&["1", "2", "3", "4", "5", "6"], &causes);
    assert!(read.totals.examples.iter().all(|reject| reject.origin.ends_with("a.jsonl")));
    let counts = read.totals.overall();
    assert_eq!((counts.records, counts.rows, counts.rejected), (11, 6, 5));
    assert_eq!(counts.bytes, read.totals.expected_bytes);
}

#[tokio::test]
async fn a_record_past_the_size_limit_is_rejected_alone() {
    let huge = format!("{{\"text\":\"{}\"}}\n", "x".repeat(MAX_RECORD_BYTES + (1 << 20)));
    let content = zstd::encode_all([log([1]), huge, log([3])].concat().as_bytes(), 1).unwrap();
    let read = Bench::with("a.jsonl.zst", content).read(CALLS, "input_tokens, line").await;
    read.assert(&["1|1", "3|3"], &[(2, "larger than 64 MiB")]);
}

#[tokio::test]
async fn a_truncated_gzip_keeps_what_came_before() {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all((log(1..=3) + "{\"mod").as_bytes()).unwrap();
    encoder.flush().unwrap();
    let read = Bench::with("a.jsonl.gz", encoder.get_ref()).read(CALLS, "input_tokens").await;
    read.assert(&["1", "2", "3"], &[(4, "truncated or damaged")]);
    let bench = Bench::with("a.jsonl.gz", [0x1f, 0x8b, 8]);
    bench.write("b.jsonl", log([1]));
    bench.read(CALLS, "input_tokens").await.assert(&["1"], &[(1, "truncated or damaged")]);
}

#[tokio::test]
async fn partitions_read_what_one_reader_does() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..40 {
        let record = |number| match random.u8(..8) {
            0 => pretty(&call(number)) + "\n",
            1 => call(number)[..random.usize(1..80)].to_owned() + "\n",
            2 => format!("\r\n[{}]\r\n", call(number)),
            _ => call(number) + "\n",
        };
        let content: String = (1..40).map(record).collect();
        let columns = "input_tokens, line, position, stream";
        let split = Bench::with("a.jsonl", &content).read(CALLS, columns).await;
        let whole = Bench::with("a.jsonl", gzip(&content)).read(CALLS, columns).await;
        assert_eq!((&split.rows, split.rejects()), (&whole.rows, whole.rejects()));
        assert!(split.rows.len() > 20);
    }
}

pub fn codex_log(turns: std::ops::RangeInclusive<u64>) -> String {
    let usage = |n: u64| {
        format!(r#"{{"input_tokens":{n},"cached_input_tokens":0,"output_tokens":0,"total_tokens":{n}}}"#)
    };
    let line = |kind: &str, payload: String| {
        format!("{{\"timestamp\":\"2026-03-01T10:00:00Z\",\"type\":\"{kind}\",\"payload\":{payload}}}\n")
    };
    let turn = |n: u64| {
        let info = format!(r#"{{"total_token_usage":{},"last_token_usage":{}}}"#, usage(n * 10), usage(10));
        let start =
            if n == 1 { line("turn_context", r#"{"model":"gpt-5","cwd":"/p"}"#.into()) } else { "".into() };
        start + &line("event_msg", format!(r#"{{"type":"token_count","info":{info}}}"#)).repeat(2)
    };
    turns.map(turn).collect()
}

#[tokio::test]
async fn a_partition_that_starts_in_mid_file_knows_what_came_before() {
    let read = Bench::with("a.jsonl", codex_log(1..=30)).read(CALLS, "count(model), sum(total_tokens)").await;
    read.assert(&["30|300"], &[]);
}

pub fn chat_stream(tokens: u64) -> String {
    let chunk = |rest: &str| {
        format!(
            r#"data: {{"id":"chatcmpl-{tokens:029}","object":"chat.completion.chunk","model":"gpt-4o",{rest}}}"#
        )
    };
    let usage = format!(r#""choices":[],"usage":{{"prompt_tokens":{tokens},"completion_tokens":1}}"#);
    format!(": waiting\n\n{}\n\n{}\n\ndata: [DONE]\n\n", chunk(r#""choices":[{"delta":{}}]"#), chunk(&usage))
}

#[tokio::test]
async fn saved_server_sent_events() {
    let clean = chat_stream(1) + &chat_stream(2);
    let spread = clean.replace(",\"model", ",\ndata: \"model");
    for content in
        [&clean, &clean.replace('\n', "\r\n"), &clean.replace("\n\n", "\n"), clean.trim_end(), &spread]
    {
        Bench::with("a.sse", content).read(CALLS, "input_tokens").await.assert(&["1", "2"], &[]);
    }
    let torn = chat_stream(1) + "data: {\"id\":\"ch\n" + &chat_stream(2).replace(": waiting\n\n", "");
    Bench::with("a.log", torn).read(CALLS, "input_tokens").await.assert(&["1", "2"], &[(9, "")]);
}

fn aws_message(event: &str, payload: &str) -> Vec<u8> {
    let headers =
        [b"\x04flag\x00\x0b:event-type\x07\x00", &[event.len() as u8][..], event.as_bytes()].concat();
    let lengths = [16 + headers.len() + payload.len(), headers.len()];
    let mut message: Vec<u8> = lengths.iter().flat_map(|length| (*length as u32).to_be_bytes()).collect();
    message.extend(crc32fast::hash(&message).to_be_bytes());
    message.extend([&headers, payload.as_bytes()].concat());
    message.extend(crc32fast::hash(&message).to_be_bytes());
    message
}

#[tokio::test]
async fn a_damaged_aws_message_is_rejected_alone() {
    let mut damaged = aws_message("contentBlockDelta", r#"{"delta":{"text":"hello"}}"#);
    damaged[50] ^= 1;
    let usage = r#"{"usage":{"inputTokens":5,"outputTokens":2,"totalTokens":7}}"#;
    let messages =
        [aws_message("messageStart", r#"{"role":"assistant"}"#), damaged, aws_message("metadata", usage)];
    let read = Bench::with("a.eventstream", messages.concat()).read(CALLS, "total_tokens").await;
    read.assert(&["7"], &[(2, "checksum")]);
}

#[tokio::test]
async fn every_reference_stream_gives_one_call() {
    let streams = std::env::var("CARGO_MANIFEST_DIR").unwrap() + "/../../shared/data/usage/streams";
    let Ok(files) = glob::glob(&format!("{streams}/*/*")).map(Iterator::flatten) else { return };
    let (bench, files) = (Bench::new(), files.collect::<Vec<_>>());
    if files.is_empty() {
        eprintln!("skipped: the reference data is absent");
    }
    for file in files {
        let read =
            bench.sql(&format!("select count(*) from model_calls('{}')", file.display())).await.unwrap();
        assert_eq!((&*read.rows[0], read.rejects()), ("1", vec![]), "{}", file.display());
    }
}
