//! Flat tables, as they are and as events.

use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;

use super::{Bench, CALLS, identified};

const USAGE: &str = "model, event_time, input_tokens, total_tokens, cast(stated_cost as decimal(9, 2))";
const CLEAN: [&str; 2] = ["a|2026-03-14T10:00:00Z|1234|1239|0.50", "b|2026-03-15T00:00:00Z|7|9|1200.25"];

#[tokio::test]
async fn csv_as_people_save_it() {
    let header = "Model,Event Time,Input Tokens,outputTokens,stated_cost";
    let (semicolons, tabs) = (header.replace(',', ";"), header.replace(',', "\t"));
    let files = [
        format!("{header}\na,2026-03-14T10:00:00Z,1234,5,0.5\nb,2026-03-15,7,2,1200.25"),
        format!(
            "\u{feff}{header}\r\n\r\na, 14 March 2026 10:00 ,\"1,234\",5,$0.50\r\n,,,,\r\nb,03/15/2026,7,2.0,\"1,200.25\"\r\n"
        ),
        format!(
            "Usage, March;;;;\n\n{semicolons}\na;14.03.2026 10:00;1.234;5;0,5\n;;;;\nb;15.03.2026;7;2;1.200,25\n"
        ),
        format!("sep=;\n{semicolons}\na;1773482400;1 234;5;0,5\n{semicolons}\nb;2026/03/15;7;2;1'200,25;\n"),
        format!(
            "Usage report\n{tabs}\ra\t2026-03-14 11:00+01:00\t1234\t5\t5e-1\rb\t2026-03-15\t7\t2\t1200.25\r"
        ),
    ];
    for content in files {
        let read = Bench::with("a.csv", &content).read(CALLS, USAGE).await;
        assert_eq!((&read.rows, read.rejects()), (&CLEAN.map(String::from).to_vec(), vec![]), "{content}");
    }
}

#[tokio::test]
async fn ambiguities_are_named_and_options_settle_them() {
    let header = "model;event_time;input_tokens;output_tokens;stated_cost";
    let bench = Bench::with("a.csv", format!("{header}\na;03/04/2026;1;1;\nb;;1;1;1.250\n"));
    bench.read(CALLS, USAGE).await.assert(&[], &[(2, "`time_format`"), (3, "`decimal_comma`")]);
    let settled = format!("{CALLS}\ntime_format: '%d/%m/%Y'\ntime_zone: Europe/Paris\ndecimal_comma: true");
    bench.read(&settled, USAGE).await.assert(&["a|2026-04-02T22:00:00Z|1|2|-", "b|-|1|2|1250.00"], &[]);
}

#[tokio::test]
async fn a_bad_row_is_rejected_alone() {
    let rows = [
        "model,input_tokens,output_tokens,total_tokens",
        "a,1,1,2",
        "\"b,1,1,2",
        "c,-1,1,0",
        "\"d\n\"\"e\"\"\",1,1,",
        "f,1,1",
        "g,1.5,1,",
        "h,5,1,9",
        "i,99999999999999999999,1,",
        "j,1,1,2",
        "Total,4,4,8",
    ];
    let read = Bench::with("a.csv", rows.join("\n")).read(CALLS, "model, line").await;
    let causes = [
        (3, "quote"),
        (4, "a count"),
        (7, "cells"),
        (8, "a count"),
        (9, "sum"),
        (10, "a count"),
        (12, "total"),
    ];
    read.assert(&["a|2", "d\n\"e\"|5", "j|11"], &causes);
}

#[tokio::test]
async fn a_mapping_serves_csv_and_json() {
    let csv = "Request ID,Engine,Prompt Tokens,Cached,completion_tokens,Customer\nr1,a,10,4,2,acme\nr2,a,1,4,2,acme\n";
    let json = r#"{"request id":"r1","engine":"a","promptTokens":10,"cached":4,"completion_tokens":2,"Customer":"acme"}
        {"request id":"r2","engine":"a","promptTokens":1,"cached":4,"completion_tokens":2}"#;
    let settings = "events: model_calls\nprovider: Bedrock\naccount: record->>'Customer'\ncolumns: {call_id: request id, \
                    model: engine, input_tokens: prompttokens - cached, cache_read_tokens: CACHED}";
    let columns =
        "call_id, id_scope, model, provider, account, input_tokens, total_tokens, kind, web_searches";
    for (name, content, line) in [("a.csv", csv, 3), ("a.jsonl", json, 2)] {
        let read = Bench::with(name, content).read(settings, columns).await;
        read.assert(&["r1|source|a|aws|acme|6|12|call|0"], &[(line, "`input_tokens` is not a count")]);
    }
}

#[tokio::test]
async fn a_missing_or_doubtful_column_is_named() {
    let bench = Bench::with("a.csv", "model,prompt_tokens\na,1\n");
    assert!(bench.failure("a.csv", CALLS).await.contains("no column for `output_tokens`"));
    bench.read(CALLS, "model").await.assert(&[], &[(1, "`output_tokens`")]);
    let mapped = bench.failure("a.csv", "events: model_calls\ncolumns: {input_tokens: promt_tokens}").await;
    assert!(mapped.contains("columns.input_tokens") && mapped.contains("`prompt_tokens`?"), "{mapped}");
    bench.write("a.csv", "model,prompt_tokens,completion_tokens\na,3,1\n");
    bench.read(CALLS, "input_tokens, output_tokens").await.assert(&["3|1"], &[]);
    bench.write("a.csv", "model,prompt_tokens,completion_tokens,cached_tokens\na,3,1,2\n");
    assert!(bench.failure("a.csv", CALLS).await.contains("may or may not include"));
}

#[tokio::test]
async fn parquet_written_from_model_calls_reads_back() {
    let wrap = |n| {
        format!(
            r#"{{"event_time":"2026-03-14T10:00:00Z","tags":{{"n":"{n}"}},"response":{}}}"#,
            identified(n)
        )
    };
    let bench = Bench::with("a.jsonl", (1..=50).map(wrap).collect::<Vec<_>>().join("\n"));
    let table = bench.source("a.jsonl", CALLS).await.unwrap().everything().unwrap();
    let batches = bench.session.read_table(table).unwrap().collect().await.unwrap();
    let small_groups = WriterProperties::builder().set_max_row_group_row_count(Some(7)).build();
    let mut writer = ArrowWriter::try_new(Vec::new(), batches[0].schema(), Some(small_groups)).unwrap();
    batches.iter().for_each(|batch| writer.write(batch).unwrap());
    let parquet = writer.into_inner().unwrap();
    bench.write("b.parquet", &parquet);

    let columns = "* except (origin, line, stream, position)";
    let original = bench.try_read("a.jsonl", CALLS, columns).await.unwrap().rows;
    assert_eq!(original.len(), 50);
    for settings in [CALLS, ""] {
        assert_eq!(bench.try_read("b.parquet", settings, columns).await.unwrap().rows, original);
    }
    let lines = bench.try_read("b.parquet", CALLS, "count(distinct line), max(line)").await.unwrap();
    lines.assert(&["50|50"], &[]);
    bench.try_read("b.parquet", "", "count(*)").await.unwrap().assert(&["50"], &[]);
    bench.write("b.parquet", &parquet[..parquet.len() / 2]);
    bench.try_read("b.parquet", CALLS, "model").await.unwrap().assert(&[], &[(1, "unfinished")]);
}

async fn types(bench: &Bench) -> String {
    let schema = bench.source("", "").await.unwrap().schema();
    schema
        .fields()
        .iter()
        .map(|field| format!("{} {}", field.name(), field.data_type()))
        .collect::<Vec<_>>()
        .join("; ")
}

#[tokio::test]
async fn inference_loses_nothing() {
    let bench = Bench::with(
        "a.csv",
        "zip,n,price,long,day,n\n007,1,0.1,12345678901234567890123,2026-03-01,true\n12,,2,1,,\n",
    );
    let expected = "zip Utf8View; n Int64; price Decimal128(38, 18); long Utf8View; day Date32; n_6 Boolean";
    assert_eq!(types(&bench).await, expected);
    bench.read("", "zip, long").await.assert(&["007|12345678901234567890123", "12|1"], &[]);

    let json = r#"{"id":"12","cost":0.00022500000000000002,"nested":{"a":[1]},"text":"a\nb"} {"cost":1,"late":true}"#;
    let read = Bench::with("a.json", json).read("", "*").await;
    let rows =
        ["-|1.0000000000000000000000000000|-|-|true", "12|0.0002250000000000000200000000|{\"a\":[1]}|a\nb|-"];
    read.assert(&rows, &[]);
}

#[tokio::test]
async fn later_rows_that_do_not_fit_are_rejected() {
    let bench = Bench::with("a.jsonl", "{\"n\":1}\n");
    let table = bench.source("", "").await.unwrap().everything().unwrap();
    bench.append("a.jsonl", "{\"n\":2.5}\n{\"n\":3,\"m\":1}\n{\"n\":4}\n");
    let read = bench.select(table, "count(*)").await.unwrap();
    read.assert(&["2"], &[(2, "`n` is not a whole number"), (3, "declare a `schema`")]);
    bench.read("schema: {n: decimal}", "sum(n) = 10.5").await.assert(&["true"], &[]);
}

#[tokio::test]
async fn files_that_spell_and_order_columns_differently_share_them() {
    let bench = Bench::with("a.csv", "name,amount\nx,1\n");
    bench.write("b.csv", "AMOUNT;Name\n2;y\n");
    bench.read("", "*").await.assert(&["x|1", "y|2"], &[]);
}

#[tokio::test]
async fn a_row_of_totals_is_not_data() {
    let bench = Bench::with("a.csv", "day,item,amount\n2026-03-01,x,1\n2026-03-02,y,2\nTotal:,,3\n");
    bench.read("", "max(day), sum(amount)").await.assert(&["2026-03-02|3"], &[(4, "a total")]);
    Bench::with("a.csv", "measure,value\ntotal,3\n").read("", "*").await.assert(&["total|3"], &[]);
}
