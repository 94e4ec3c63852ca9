//! What a flat table must not be billed as, and files that cannot be read at all.

use arrow::json::WriterBuilder;
use arrow::json::writer::LineDelimited;

use super::{Bench, CALLS, gzip, identified, log};

const EXPORT: &str = "model,prompt_tokens,cached_tokens,completion_tokens\n";
const COUNTS: &str = "model, input_tokens, cache_read_tokens, output_tokens";

fn mapped(input: &str) -> String {
    format!("{CALLS}\ncolumns: {{input_tokens: \"{input}\", cache_read_tokens: cached_tokens}}")
}

#[tokio::test]
async fn an_unknown_count_is_never_zero() {
    let bench = Bench::with("a.csv", format!("{EXPORT}a,1000,,10\nb,1000,400,10\nc,,,\nd,1000,,\n"));
    let read = bench.read(&mapped("prompt_tokens - cached_tokens"), COUNTS).await;
    read.assert(&["b|600|400|10", "c|-|-|-"], &[(2, "`input_tokens` is empty"), (5, "coalesce")]);
    let read = bench.read(&mapped("prompt_tokens - coalesce(cached_tokens, 0)"), COUNTS).await;
    read.assert(&["a|1000|0|10", "b|600|400|10", "c|-|-|-"], &[(5, "`output_tokens` is empty")]);

    let bench = Bench::with("a.csv", "model,input_tokens,output_tokens\na,,300\nb,0,0\nc,,0\n");
    bench.read(CALLS, COUNTS).await.assert(&["b|0|0|0"], &[(2, "`input_tokens`"), (4, "`input_tokens`")]);
}

#[tokio::test]
async fn a_stray_cell_spoils_only_its_row() {
    let settings = mapped("prompt_tokens - coalesce(cached_tokens, 0)");
    for stray in ["n/a", "1.5", "true", "2026-03-01"] {
        let bench = Bench::with("a.csv", format!("{EXPORT}a,1000,,10\n"));
        let before = bench.source("", &settings).await.unwrap().fingerprint();
        bench.append("a.csv", format!("b,{stray},0,10\n"));
        bench.read(&settings, COUNTS).await.assert(&["a|1000|0|10"], &[(3, "`prompt_tokens` is not")]);
        assert_eq!(bench.source("", &settings).await.unwrap().fingerprint(), before);
    }
    let bench = Bench::with("a.csv", format!("{EXPORT}b,n/a,0,10\na,1.5,1,10\n"));
    bench.read(&mapped("prompt_tokens * 1000"), COUNTS).await.assert(&["a|1500|1|10"], &[(2, "is not")]);
    let read = bench.read(&mapped("case when prompt_tokens = 'n/a' then 0 else 7 end"), COUNTS).await;
    read.assert(&["a|7|1|10", "b|0|0|10"], &[]);
}

#[tokio::test]
async fn only_a_providers_id_identifies_a_row() {
    let (id, uuid) = ("chatcmpl-0123456789abcdefgh", "123e4567-e89b-12d3-a456-426614174000");
    let rows = format!(
        "ID,Request ID,model,input_tokens,output_tokens\n1,{id},a,1,1\n1,{uuid},b,1,1\n{uuid},,c,1,1\n"
    );
    let read = Bench::with("a.csv", rows).read(CALLS, "model, call_id, id_scope").await;
    read.assert(&[&format!("a|{id}|global"), "b|-|-", &format!("c|{uuid}|global")], &[]);
}

#[tokio::test]
async fn sums_and_ledgers_are_not_calls() {
    let bench = Bench::with("a.csv", "model,calls,input_tokens,output_tokens\na,1,1,1\nb,50,1,1\nc,-1,1,1\n");
    bench.read(CALLS, "model").await.assert(&["a"], &[(3, "`calls` is not 1"), (4, "`calls` is not 1")]);
    bench.write("a.csv", "entry,model,calls,input_tokens,output_tokens\n0,a,1,1,1\n");
    assert!(bench.failure("a.csv", CALLS).await.contains("a ledger's rows"));
}

#[tokio::test]
async fn json_written_from_model_calls_reads_back() {
    let request = r#"{"messages":[{"role":"user","content":"hi"}]}"#;
    let wrapped = format!(
        r#"{{"event_time":1773500940,"tags":{{"a":"b"}},"request":{request},"response":{}}}"#,
        identified(7)
    );
    let anthropic = r#"{"type":"message","model":"m","usage":{"input_tokens":1,"cache_read_input_tokens":5,"output_tokens":2}}"#;
    let bench = Bench::with("a.jsonl", [&wrapped, anthropic, r#"{"model":"m","usage":{}}"#].join("\n"));
    let table = bench.source("a.jsonl", CALLS).await.unwrap().everything().unwrap();
    let batches = bench.session.read_table(table).unwrap().collect().await.unwrap();
    let mut writer = WriterBuilder::new().with_explicit_nulls(true).build::<_, LineDelimited>(Vec::new());
    batches.iter().for_each(|batch| writer.write(batch).unwrap());
    bench.write("b.jsonl", writer.into_inner());

    let columns = "* except (dialect, origin, line, stream, position)";
    let original = bench.try_read("a.jsonl", CALLS, columns).await.unwrap().rows;
    assert_eq!(original.len(), 3);
    assert_eq!(bench.try_read("b.jsonl", CALLS, columns).await.unwrap().rows, original);
}

#[tokio::test]
async fn unsupported_packings_are_named() {
    let tar = gzip([&[0; 257][..], b"ustar  \0", &[0; 300]].concat());
    let files: [(&str, &[u8], &str); 6] = [
        ("a.jsonl.bz2", b"BZh91AY&SY..", "bzip2 file"),
        ("a.jsonl.xz", b"\xfd7zXZ\0..", "xz file"),
        ("a.zip", b"PK\x03\x04..", "zip archive"),
        ("a.xlsx", b"PK\x03\x04..", "spreadsheet workbook"),
        ("logs.tgz", &tar, "tar archive"),
        ("misnamed.csv", b"PK\x03\x04..", "zip archive"),
    ];
    for (name, content, packing) in files {
        let bench = Bench::with(name, content);
        let failure = bench.failure(name, CALLS).await;
        assert!(failure.contains(&format!("cannot read this {packing}")), "{failure}");
        bench.write("good.jsonl", log([1]));
        let read = bench.read(CALLS, "input_tokens").await;
        read.assert(&["1"], &[]);
        assert_eq!(read.totals.overall().skipped, [(format!("unsupported {packing}"), 1)].into());
    }
}
