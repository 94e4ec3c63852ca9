use std::io::{self, ErrorKind};

use arrow::array::{ArrayRef, DictionaryArray, Int8Array, Int64Array, StringArray};
use arrow::compute::concat_batches;
use arrow::datatypes::DataType;
use datafusion::prelude::SessionContext;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::*;

async fn query(sql: &str) -> RecordBatch {
    let batches = SessionContext::new().sql(sql).await.unwrap().collect().await.unwrap();
    concat_batches(&batches[0].schema(), &batches).unwrap()
}

async fn sample() -> RecordBatch {
    query(
        "select account, calls, cast(cost as decimal(38, 18)) as cost,
                arrow_cast(at, 'Timestamp(Microsecond, Some(\"UTC\"))') as at, map([label], [team]) as tags
         from (values ('acme', 1200, '10.5', '2026-09-01T10:00:00.25Z', 'team', 'a'),
                      ('東京', -3, '0.0000000028', null, 'team', null),
                      (null, 0, null, '2026-09-02T00:00:00Z', 'team', 'b'))
              t(account, calls, cost, at, label, team)",
    )
    .await
}

fn bytes(format: Format, batch: &RecordBatch) -> Vec<u8> {
    let mut writer = Writer::new(format, batch.schema(), Vec::new()).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}

fn text(format: Format, batch: &RecordBatch) -> String {
    String::from_utf8(bytes(format, batch)).unwrap()
}

fn column(name: &str, values: impl arrow::array::Array + 'static) -> RecordBatch {
    RecordBatch::try_from_iter([(name, Arc::new(values) as ArrayRef)]).unwrap()
}

#[tokio::test]
async fn text_formats() {
    let batch = sample().await;
    let table = r#"account  calls             cost  at                        tags
-------  -----  ---------------  ------------------------  -------------
acme      1200    10.5           2026-09-01T10:00:00.250Z  {"team":"a"}
東京        -3     0.0000000028  NULL                      {"team":null}
NULL         0  NULL             2026-09-02T00:00:00Z      {"team":"b"}
"#;
    assert_eq!(text(Format::Table, &batch), table);
    let csv = r#"account,calls,cost,at,tags
acme,1200,10.5,2026-09-01T10:00:00.250Z,"{""team"":""a""}"
東京,-3,0.0000000028,,"{""team"":null}"
,0,,2026-09-02T00:00:00Z,"{""team"":""b""}"
"#;
    assert_eq!(text(Format::Csv, &batch), csv);
    let objects = [
        r#"{"account":"acme","calls":1200,"cost":10.5,"at":"2026-09-01T10:00:00.250Z","tags":{"team":"a"}}"#,
        r#"{"account":"東京","calls":-3,"cost":0.0000000028,"at":null,"tags":{"team":null}}"#,
        r#"{"account":null,"calls":0,"cost":null,"at":"2026-09-02T00:00:00Z","tags":{"team":"b"}}"#,
    ];
    assert_eq!(text(Format::Jsonl, &batch), objects.join("\n") + "\n");
    assert_eq!(text(Format::Json, &batch), format!("[{}]\n", objects.join(",")));
}

#[tokio::test]
async fn parquet_keeps_types_and_values() {
    let batch = sample().await;
    let file = bytes::Bytes::from(bytes(Format::Parquet, &batch));
    let reader = ParquetRecordBatchReaderBuilder::try_new(file).unwrap();
    assert!(matches!(reader.metadata().row_group(0).column(0).compression(), Compression::ZSTD(_)));
    assert_eq!(reader.build().unwrap().next().unwrap().unwrap().columns(), batch.columns());
}

#[test]
fn no_rows_still_give_a_header() {
    let empty = column("calls", Int64Array::from(Vec::<i64>::new()));
    let shown = [Format::Table, Format::Csv, Format::Jsonl, Format::Json].map(|format| text(format, &empty));
    assert_eq!(shown, ["calls\n-----\n", "calls\n", "", "[]\n"]);
}

#[test]
fn formulas_stay_text_and_negative_numbers_stay_numbers() {
    let values = ["=1+1", "+x", "-2+3", "@SUM(A1)", " =1", "\tx", "＝1", "-12.5", "a=b"];
    let csv = text(Format::Csv, &column("=name", StringArray::from(values.to_vec())));
    assert_eq!(csv, "'=name\n'=1+1\n'+x\n'-2+3\n'@SUM(A1)\n' =1\n'\tx\n'＝1\n-12.5\na=b\n");
}

#[test]
fn a_table_escapes_control_characters() {
    let batch = column("a\n", StringArray::from(vec!["\x1b[2J\r\n\u{202e}é"]));
    let lines: Vec<String> = text(Format::Table, &batch).lines().map(str::to_owned).collect();
    assert_eq!([&lines[0], &lines[2]], [r"a\n", r"\u{1b}[2J\r\n\u{202e}é"]);
}

#[test]
fn a_long_table_streams_and_is_headed_again_when_it_widens() {
    let batch = column("n", Int64Array::from_iter_values((0..30_000).chain([i64::MAX])));
    let mut writer = Writer::new(Format::Table, batch.schema(), Vec::new()).unwrap();
    writer.write(&batch).unwrap();
    assert!(writer.destination.len() > 100_000);
    let shown = String::from_utf8(writer.into_inner().unwrap()).unwrap();
    assert_eq!(shown.lines().filter(|line| line.trim() == "n").count(), 2);
    assert_eq!(shown.lines().filter(|line| line.trim().parse::<i64>().is_ok()).count(), 30_001);
}

#[tokio::test]
async fn every_decimal_is_exact_wherever_it_stands() {
    let batch = query(
        "select arrow_cast('100.50', 'Decimal256(60, 30)') a, arrow_cast('100', 'Decimal256(60, 0)') b,
                [cast('12345678901234567890.000000000000000001' as decimal(38, 18)), null] c,
                named_struct('x', cast('-0.10' as decimal(5, 2))) d, null e",
    )
    .await;
    let texts: Vec<_> = batch.columns().iter().flat_map(|column| cell_texts(column).unwrap()).collect();
    let list = "[12345678901234567890.000000000000000001,null]";
    let expected = [Some("100.5"), Some("100"), Some(list), Some(r#"{"x":-0.1}"#), None];
    assert_eq!(texts.iter().map(Option::as_deref).collect::<Vec<_>>(), expected);
}

#[test]
fn a_null_inside_a_dictionary_is_null() {
    let values = Arc::new(StringArray::from(vec![Some("=a"), None]));
    let batch = column("d", DictionaryArray::new(Int8Array::from(vec![0, 1]), values));
    assert_eq!(text(Format::Jsonl, &batch), "{\"d\":\"=a\"}\n{\"d\":null}\n");
    assert_eq!(text(Format::Csv, &batch), "d\n'=a\n\"\"\n");
}

#[test]
fn repeated_names_lose_no_column() {
    let schema = Schema::new(["a", "a", "a_2"].map(|name| Field::new(name, DataType::Int64, false)).to_vec());
    let columns = (1..=3).map(|value| Arc::new(Int64Array::from(vec![value])) as ArrayRef).collect();
    let batch = RecordBatch::try_new(Arc::new(schema), columns).unwrap();
    assert_eq!(text(Format::Jsonl, &batch), "{\"a\":1,\"a_3\":2,\"a_2\":3}\n");
}

#[test]
fn a_closed_pipe_keeps_its_kind() {
    let batch = column("n", Int64Array::from(vec![1]));
    for format in Format::ALL {
        let (reader, pipe) = io::pipe().unwrap();
        drop(reader);
        let written = Writer::new(format, batch.schema(), pipe).and_then(|mut writer| {
            writer.write(&batch)?;
            writer.finish()
        });
        let closed =
            matches!(written, Err(Error::Io { source, .. }) if source.kind() == ErrorKind::BrokenPipe);
        assert!(closed, "{format}");
    }
}
