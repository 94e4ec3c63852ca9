use std::collections::BTreeMap;
use std::fs;
use std::io::Read;

use arrow::array::{ArrayRef, Int64Array, StringArray};
use datafusion::prelude::{DataFrame, SessionContext, cast, col};
use tempfile::{TempDir, tempdir};
use walkdir::WalkDir;
use weir_engine::config::from_yaml;

use super::*;

fn rows(accounts: &[Option<&str>]) -> DataFrame {
    let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values((1..).take(accounts.len())));
    let accounts: ArrayRef = Arc::new(StringArray::from(accounts.to_vec()));
    let batch = RecordBatch::try_from_iter([("account", accounts), ("n", numbers)]).unwrap();
    SessionContext::new().read_batch(batch).unwrap()
}

fn build(folder: &TempDir, path: &str, more: &str) -> Result<Arc<dyn Sink>> {
    let yaml = format!("path: {}/{path}\n{more}", folder.path().display());
    from_yaml::<FileSink>("sink.yaml", &yaml)?.for_rows(Arc::clone(rows(&[]).schema().inner()), None)
}

async fn publish(sink: &Arc<dyn Sink>, owner: &str, epoch: u64, replaces: bool, accounts: &[Option<&str>]) {
    sink.publish(Delivery {
        instance: String::new(),
        updates: None,
        notes: Default::default(),
        store: weir_engine::store::Store::new(""),
        owner: owner.into(),
        epoch,
        replaces,
        rows: rows(accounts),
    })
    .await
    .unwrap();
}

/// Every file and empty folder, hidden or not, with its text.
fn contents(folder: &TempDir) -> BTreeMap<String, String> {
    let paths = WalkDir::new(folder).min_depth(1).into_iter().map(|entry| entry.unwrap().into_path());
    let leaves = paths.filter(|path| fs::read_dir(path).map_or(true, |mut inside| inside.next().is_none()));
    let relative = |path: &Path| path.strip_prefix(folder).unwrap().display().to_string();
    leaves.map(|path| (relative(&path), fs::read_to_string(&path).unwrap_or_default())).collect()
}

fn names(folder: &TempDir) -> Vec<String> {
    contents(folder).into_keys().collect()
}

#[tokio::test]
async fn one_file_is_replaced_whole() {
    let folder = tempdir().unwrap();
    let sink = build(&folder, "new/out.CSV", "").unwrap();
    assert_eq!(sink.takes(), weir_engine::Takes::WholeTable);
    publish(&sink, "p.s", 1, true, &[Some("acme")]).await;
    assert_eq!(contents(&folder), [("new/out.CSV".into(), "account,n\nacme,1\n".into())].into());
    publish(&sink, "p.s", 2, true, &[]).await;
    assert_eq!(contents(&folder), [("new/out.CSV".into(), "account,n\n".into())].into());
}

#[tokio::test]
async fn the_extension_chooses_the_compression() {
    let folder = tempdir().unwrap();
    for name in ["a.ndjson.gz", "a.jsonl.zst"] {
        publish(&build(&folder, name, "").unwrap(), "p.s", 1, true, &[None]).await;
    }
    let open = |name: &str| fs::File::open(folder.path().join(name)).unwrap();
    let mut gunzipped = Vec::new();
    flate2::read::GzDecoder::new(open("a.ndjson.gz")).read_to_end(&mut gunzipped).unwrap();
    assert_eq!(gunzipped, b"{\"account\":null,\"n\":1}\n");
    assert_eq!(zstd::decode_all(open("a.jsonl.zst")).unwrap(), gunzipped);
}

#[tokio::test]
async fn a_folder_appends_parquet_parts() {
    let folder = tempdir().unwrap();
    let sink = build(&folder, "out", "").unwrap();
    assert_eq!(sink.takes(), weir_engine::Takes::Parts);
    publish(&sink, "p.s", 1, false, &[Some("a"), Some("b")]).await;
    publish(&sink, "p.s", 2, false, &[]).await;
    publish(&sink, "p.s", 3, false, &[Some("c")]).await;
    assert_eq!(names(&folder), ["out/part-p.s-0000000001-0.parquet", "out/part-p.s-0000000003-0.parquet"]);
    let path = format!("{}/out/", folder.path().display());
    let table = SessionContext::new().read_parquet(path, Default::default()).await.unwrap();
    assert_eq!(table.count().await.unwrap(), 3);
}

#[tokio::test]
async fn a_repeated_delivery_changes_nothing_and_clears_a_crash() {
    for replaces in [false, true] {
        let folder = tempdir().unwrap();
        let sink = build(&folder, "", "format: csv\npartition_by: account").unwrap();
        publish(&sink, "p.s", 1, replaces, &[Some("b"), Some("a")]).await;
        let whole = contents(&folder);
        assert_eq!(whole["account=a/part-p.s-0000000001-0.csv"], "account,n\na,2\n");

        let crashed = folder.path().join(".p.s~staging~x");
        fs::create_dir(&crashed).unwrap();
        fs::rename(folder.path().join("account=b/part-p.s-0000000001-1.csv"), crashed.join(".1.tmp"))
            .unwrap();
        publish(&sink, "p.s", 1, replaces, &[Some("b"), Some("a")]).await;
        assert_eq!(contents(&folder), whole);
    }
}

#[tokio::test]
async fn replacing_removes_only_the_owners_parts() {
    let folder = tempdir().unwrap();
    let sink = build(&folder, "", "format: csv\npartition_by: account").unwrap();
    publish(&sink, "p.s", 1, false, &[Some("a"), Some("b"), Some("c")]).await;
    publish(&sink, "p.s", 2, false, &[Some("a")]).await;
    publish(&sink, "p.s-2", 1, false, &[Some("b")]).await;
    fs::create_dir(folder.path().join("backup")).unwrap();
    let others = ["backup/part-p.s-0000000001-0.csv", "notes.csv", "part-p.s-0000000001-0.old.csv"];
    others.iter().for_each(|name| fs::write(folder.path().join(name), "mine").unwrap());

    publish(&sink, "p.s", 3, true, &[Some("a")]).await;
    let parts = ["account=a/part-p.s-0000000003-0.csv", "account=b/part-p.s-2-0000000001-0.csv"];
    assert_eq!(names(&folder), [&parts[..], &others[..]].concat());
    assert_eq!(contents(&folder)[parts[0]], "account,n\na,1\n");
}

#[tokio::test]
async fn any_value_gets_one_folder_of_its_own() {
    let folder = tempdir().unwrap();
    let sink = build(&folder, "out", "format: jsonl\npartition_by: [account]").unwrap();
    let (long, longer) = ("é".repeat(200), "é".repeat(201));
    let values = [Some("../../x"), Some(""), None, Some("null"), Some("a b%"), Some(&long), Some(&longer)];
    publish(&sink, "p.s", 1, false, &values).await;
    let names = names(&folder);
    let folders: Vec<_> = names.iter().map(|name| name.split('/').nth(1).unwrap()).collect();
    let short = ["%6E%75%6C%6C", "..%2F..%2Fx", "", "__HIVE_DEFAULT_PARTITION__", "a%20b%25"];
    let (cut, whole): (Vec<&str>, Vec<&str>) = folders.iter().partition(|name| name.contains("%A9~"));
    assert_eq!(whole, short.map(|value| format!("account={value}")));
    assert_ne!(cut[0], cut[1]);
    assert!(contents(&folder).values().any(|text| text.contains(&longer)));
}

#[tokio::test]
async fn interleaved_partitions_get_one_part_each() {
    let folder = tempdir().unwrap();
    let sink = build(&folder, "", "format: jsonl\npartition_by: account").unwrap();
    let accounts: Vec<String> = (0..20_000).map(|row| (row % 50).to_string()).collect();
    publish(&sink, "p.s", 1, false, &accounts.iter().map(|a| Some(a.as_str())).collect::<Vec<_>>()).await;
    let lines: Vec<usize> = contents(&folder).values().map(|text| text.lines().count()).collect();
    assert_eq!(lines, [400; 50]);
}

#[tokio::test]
async fn a_failed_delivery_leaves_the_earlier_one() {
    for path in ["out.csv", "out"] {
        let folder = tempdir().unwrap();
        let sink = build(&folder, path, "format: csv").unwrap();
        publish(&sink, "p.s", 1, true, &[Some("acme")]).await;
        let before = contents(&folder);
        let failing = cast(col("account"), arrow::datatypes::DataType::Int64);
        let rows = rows(&[Some("x")]).with_column("n", failing).unwrap();
        assert!(
            sink.publish(Delivery {
                instance: String::new(),
                updates: None,
                notes: Default::default(),
                store: weir_engine::store::Store::new(""),
                owner: "p.s".into(),
                epoch: 2,
                replaces: true,
                rows
            })
            .await
            .is_err()
        );
        assert_eq!(contents(&folder), before);
    }
}

#[cfg(unix)]
#[tokio::test]
async fn the_umask_decides_until_the_user_does() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = tempdir().unwrap();
    let (plain, out) = (folder.path().join("plain"), folder.path().join("out.csv"));
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    fs::write(&plain, "").unwrap();
    publish(&build(&folder, "out.csv", "").unwrap(), "p.s", 1, true, &[]).await;
    assert_eq!(mode(&out), mode(&plain));

    fs::set_permissions(&out, fs::Permissions::from_mode(0o600)).unwrap();
    symlink(&out, folder.path().join("link.csv")).unwrap();
    publish(&build(&folder, "link.csv", "").unwrap(), "p.s", 2, true, &[Some("a")]).await;
    assert_eq!((mode(&out), contents(&folder)["out.csv"].as_str()), (0o600, "account,n\na,1\n"));
}

#[test]
fn mistakes_are_reported_and_nothing_is_written() {
    let folder = tempdir().unwrap();
    for (path, more, expected) in [
        ("out", "partition_by: [acount]", "did you mean `account`?"),
        ("out", "partition_by: [n, n]", "partition_by.1: `n` is listed twice"),
        ("out.csv", "partition_by: n", "cannot be partitioned"),
        ("out.csv", "format: parquet", "extension says csv"),
        ("out.csv", "compression: gzip", "must then end in `.gz`"),
        ("out.parquet.gz", "", "always compressed"),
        ("out.gz", "format: csv", "name the format"),
        ("out", "format: table", "for the terminal"),
    ] {
        let message = build(&folder, path, more).err().unwrap().to_string();
        assert!(message.contains(expected), "{path} {more}: {message}");
    }
    assert!(contents(&folder).is_empty());
}
