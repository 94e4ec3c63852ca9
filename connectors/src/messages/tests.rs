use datafusion::physical_plan::collect;
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};
use weir_engine::Result;
use weir_engine::operator::Codec;

use super::{Chunk, Format, with_decoding};
use crate::file::tests::{Bench, CALLS, call, codex_log, lines, log};

with_decoding! {
    struct Settings {}
}

fn format(bench: &Bench, yaml: &str) -> Result<Format> {
    weir_engine::config::from_yaml::<Settings>("test.yaml", yaml)?.decoding().build("input", &bench.session)
}

/// Positions start at 100.
fn chunk(stream: i64, messages: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Chunk {
    let mut chunk = Chunk { origin: format!("topic/{stream}"), stream, ..Chunk::default() };
    for (position, message) in (100..).zip(messages) {
        chunk.bytes.extend(message.as_ref());
        chunk.messages.push((position, chunk.bytes.len()));
    }
    chunk
}

#[tokio::test]
async fn messages_give_the_rows_that_a_file_gives() {
    let flat: String = (1..40).map(|n| format!("{{\"engine\":\"m\\u00e9{n}\",\"n\":{n}}}\n")).collect();
    let mapped = "events: model_calls\nschema: {engine: text, n: integer}\n\
                  columns: {model: engine, input_tokens: n, output_tokens: n * 2}";
    for (settings, text, columns) in [
        ("events: model_calls\naccount: record->>'object'", log(1..40), "account, model, total_tokens"),
        (CALLS, format!("{SESSION}\n{}", codex_log(1..=39)), "call_id, model, total_tokens"),
        (mapped, flat.clone(), "model, total_tokens"),
        ("schema: {engine: text, n: decimal}", flat, "*"),
    ] {
        let bench = Bench::with("a.jsonl", &text);
        let format = format(&bench, settings).unwrap();
        let read = bench.select(format.table(vec![chunk(1, text.lines())]), columns).await.unwrap();
        assert_eq!((read.rows.len(), read.rejects()), (39, vec![]), "{settings}");
        assert_eq!(read.rows, bench.read(settings, columns).await.rows);
        assert_eq!(read.totals.overall().bytes, read.totals.expected_bytes);
        let file = format.test_source(&bench.path("a.jsonl")).everything().unwrap();
        assert_eq!(read.rows, bench.select(file, columns).await.unwrap().rows);
    }
}

#[tokio::test]
async fn a_bad_message_is_rejected_alone_with_its_position() {
    let (bench, good) = (Bench::new(), format!(" {}\r\n", call(1)));
    let messages = [&good.as_bytes()[..30], b"{\"a\":\"\xff\"}", b"", b"[1]", good.as_bytes()];
    let table = format(&bench, CALLS).unwrap().table(vec![chunk(7, messages), chunk(8, [call(2)])]);
    let read = bench.select(table, "input_tokens, origin, stream, line, position").await.unwrap();
    let causes = [(100, ""), (101, "UTF-8"), (103, "not a JSON object")];
    read.assert(&["1|topic/7|7|104|104", "2|topic/8|8|100|100"], &causes);
    assert_eq!((read.totals.overall().records, read.totals.overall().skipped["empty message"]), (6, 1));
}

const SESSION: &str = r#"{"type":"session_meta","payload":{"id":"s1"}}"#;

#[tokio::test]
async fn a_record_whose_context_is_in_another_chunk_is_rejected() {
    let panday = r#"{"v":1,"seq":2,"session_id":"s","event":"assistant_message","usage":{"input_tokens":5,"output_tokens":1}}"#;
    let (bench, codex) = (Bench::new(), codex_log(2..=2));
    let chunks = vec![chunk(1, [SESSION]), chunk(2, codex.lines().take(1).chain([panday]))];
    let read = bench.select(format(&bench, CALLS).unwrap().table(chunks), "model").await.unwrap();
    read.assert(&[], &[(100, "earlier records"), (101, "earlier records")]);
}

#[test]
fn columns_must_be_known_without_data() {
    for (settings, message) in [
        ("time_zone: UTC", "needs `events` or `schema`"),
        ("events: model_calls\ncolumns: {model: engine}", "needs a `schema`"),
        (
            "events: model_calls\ncolumns: {model: engine}\nschema: {engine: text}",
            "no column for `input_tokens`",
        ),
    ] {
        let error = format(&Bench::new(), settings).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[tokio::test]
async fn a_scan_of_messages_survives_serialisation() {
    let bench = Bench::new();
    let table = format(&bench, CALLS).unwrap().table(vec![chunk(1, [call(5)])]);
    let tokens = bench.session.read_table(table).unwrap().select_columns(&["input_tokens"]).unwrap();
    let mut codec = Codec::default();
    super::register_operators(&mut codec);
    let plan = tokens.create_physical_plan().await.unwrap();
    let bytes = physical_plan_to_bytes_with_extension_codec(plan, &codec).unwrap();
    let context = Bench::new().session.task_ctx();
    let plan = physical_plan_from_bytes_with_extension_codec(&bytes, &context, &codec).unwrap();
    assert_eq!(collect(plan, context).await.unwrap().iter().flat_map(lines).collect::<Vec<_>>(), ["5"]);
}
