//! Paths, expressions, functions and plans.

use datafusion::physical_plan::collect;
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};
use weir_engine::Error;
use weir_engine::operator::Codec;

use super::{Bench, CALLS, call, gzip, lines, log};

#[tokio::test]
async fn folders_globs_and_names() {
    let bench = Bench::with("a.jsonl", log([1]));
    bench.write("deep/er/a.jsonl.1", log([2]));
    bench.write("b.log.2.gz", gzip(log([3])));
    bench.write("[ab].jsonl", log([4]));
    bench.write(".hidden/a.jsonl", log([5]));
    bench.write("notes.txt", log([6]));
    let read = bench.read(CALLS, "input_tokens").await;
    read.assert(&["1", "2", "3", "4"], &[]);
    let skipped: Vec<_> = read.totals.overall().skipped.into_iter().collect();
    assert_eq!(skipped, [("file of another format".into(), 1), ("hidden file or folder".into(), 1)]);
    for (path, expected) in [("[ab].jsonl", "4"), ("*.txt", "6"), ("**/a.json*", "12"), ("d*", "2")] {
        assert_eq!(
            bench.try_read(path, CALLS, "input_tokens").await.unwrap().rows.concat(),
            expected,
            "{path}"
        );
    }
    assert!(bench.source("absent/*.jsonl", CALLS).await.is_ok());
    assert!(bench.failure("absent/*.jsonl", CALLS).await.contains("matches no file"));
    assert!(Bench::with("a.txt", "x").failure("", CALLS).await.contains("no file of a known format"));
}

#[tokio::test]
async fn copies_are_read_once_and_lookalikes_are_not_copies() {
    let bench = Bench::with("a.jsonl", log(10..30));
    bench.write("b.jsonl.gz", gzip(log(10..30)));
    bench.write("c.jsonl", log(10..20));
    bench.write("d.jsonl", log([10]));
    bench.write("e.jsonl", log((10..20).chain([99])));
    let read = bench.read(CALLS, "count(*), count(distinct stream), max(input_tokens)").await;
    read.assert(&["31|2|99"], &[]);
    assert_eq!(read.totals.overall().skipped["file that repeats another"], 3);

    let streams = bench.read(CALLS, "stream, position").await.rows;
    std::fs::rename(bench.path("e.jsonl"), bench.path("0.jsonl")).unwrap();
    assert_eq!(bench.read(CALLS, "stream, position").await.rows, streams);
}

const ATTRIBUTION: &str = r#"events: model_calls
account: coalesce(record->>'customer', split_part(path, '/', -2))
project: case when input_tokens > 1 then 'large' end
event_time: record->>'at'
tags: {share: "10 / (input_tokens - 3)", team: "record->>'team'"}"#;

fn attributed() -> Bench {
    let wrap = |n, keys: &str| format!("{{{keys},\"project\":\"own\",\"response\":{}}}\n", call(n));
    let records = [
        wrap(
            1,
            r#""customer":"acme","at":"2026-03-14 10:00","tags":{"team":"old","kept":"yes"},"team":"new""#,
        ),
        wrap(2, r#""tags":{"team":"old"}"#),
        wrap(3, r#""customer":"zero""#),
        wrap(4, r#""at":"soon""#),
    ];
    Bench::with("globex/a.jsonl", records.concat())
}

#[tokio::test]
async fn expressions_win_unless_null_and_fail_alone() {
    let causes = [(3, "`share` fails"), (4, "`event_time`")];
    let read = attributed().read(ATTRIBUTION, "account, project, event_time, tags").await;
    let rows = [
        "acme|own|2026-03-14T10:00:00Z|{kept: yes, share: -5, team: new}",
        "globex|large|-|{team: old, share: -10}",
    ];
    read.assert(&rows, &causes);
    attributed().read(ATTRIBUTION, "count(*)").await.assert(&["2"], &causes);
}

#[tokio::test]
async fn a_scan_survives_serialisation() {
    let bench = attributed();
    let table = bench.source("", ATTRIBUTION).await.unwrap().everything().unwrap();
    let accounts = bench.session.read_table(table).unwrap().select_columns(&["account"]).unwrap();
    let mut codec = Codec::default();
    crate::file::register_operators(&mut codec);
    let plan = accounts.create_physical_plan().await.unwrap();
    let bytes = physical_plan_to_bytes_with_extension_codec(plan, &codec).unwrap();
    let context = Bench::new().session.task_ctx();
    let plan = physical_plan_from_bytes_with_extension_codec(&bytes, &context, &codec).unwrap();
    let mut rows: Vec<String> = collect(plan, context).await.unwrap().iter().flat_map(lines).collect();
    rows.sort();
    assert_eq!(rows, ["acme", "globex"]);
}

#[tokio::test]
async fn build_reports_every_mistake_without_the_data() {
    let settings = "events: model_calls\nseparator: ab\naccount: acount\nproject: model * 2\nsession_id: tags\n\
                    event_time: 'true'\ntags: {all: sum(input_tokens)}";
    let Err(Error::Config(problems)) = Bench::new().source("absent", settings).await else {
        panic!("accepted")
    };
    let keys: Vec<String> = problems.iter().map(|problem| problem.key.join(".")).collect();
    assert_eq!(keys, ["separator", "account", "project", "session_id", "event_time", "tags.all"]);
    assert!(Bench::new().failure("absent", "account: path").await.contains("needs an event table"));
}

#[tokio::test]
async fn functions_take_several_paths_and_hide_links() {
    let bench = Bench::with("a.jsonl", log([1]));
    bench.write("b.csv", "model,kind,input_tokens,output_tokens\nm,call,2,0\nm,link,,\n");
    let (a, b) = (bench.path("a.jsonl").display().to_string(), bench.path("b.csv").display().to_string());
    let query = format!("select input_tokens from model_calls('{a}', '{b}') order by 1");
    bench.sql(&query).await.unwrap().assert(&["1", "2"], &[]);
    bench.sql(&format!("select kind from file('{b}')")).await.unwrap().assert(&["call", "link"], &[]);
    let misuse = bench.sql("select * from file(1)").await.err().unwrap();
    assert!(misuse.to_string().contains("single quotes"));
}

#[tokio::test]
async fn among_files_that_begin_alike_exactly_the_repeats_are_skipped() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..20 {
        let bench = Bench::new();
        let ending = |_| (0..random.usize(..4)).flat_map(|_| vec![random.u64(1..3); 7]).collect::<Vec<_>>();
        let mut files: Vec<Vec<u64>> =
            (0..12).map(ending).map(|ending| [vec![9; 8], ending].concat()).collect();
        for (name, numbers) in files.iter().enumerate() {
            bench.write(&format!("{name}.jsonl"), log(numbers.iter().copied()));
        }
        files.sort();
        files.dedup();
        let is_original =
            |file: &&Vec<u64>| files.iter().filter(|other| other.starts_with(file)).count() == 1;
        let expected: usize = files.iter().filter(is_original).map(Vec::len).sum();
        bench.read(CALLS, "count(*)").await.assert(&[&expected.to_string()], &[]);
    }
}
