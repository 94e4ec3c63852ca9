//! A table is filled with seeded changes, and held to a model of its rows.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, Int64Array, RecordBatch, StringViewArray, TimestampMicrosecondArray, new_null_array,
};
use arrow::compute::concat_batches;
use arrow::datatypes::{Int64Type, SchemaRef};
use datafusion::logical_expr::{Expr, ident, lit};
use datafusion::prelude::SessionContext;
use datafusion::scalar::ScalarValue;
use futures::TryStreamExt;

use super::file::StoredFile;
use super::upkeep::{Expiry, plan};
use super::*;
use crate::events::Type::{Decimal, Integer, Tags, Text, Time};
use crate::events::{column, schema_of};
use crate::{Edge, Result, hidden};

const INDEXED: &[&str] = &["key"];

/// A row's key and time, by its number.
type Model = BTreeMap<i64, (String, Option<i64>)>;

struct Table {
    _root: tempfile::TempDir,
    folder: Folder,
    history: History,
    model: Model,
    epoch: u64,
    random: fastrand::Rng,
}

fn schema() -> SchemaRef {
    let columns = [
        (hidden::ENTRY, Integer),
        (hidden::SIGN, Integer),
        ("key", Text),
        ("time", Time),
        ("account", Text),
        ("cost", Decimal),
        ("tags", Tags),
    ];
    schema_of(&columns.map(|(name, holds)| column(name, holds, "")))
}

fn batch(rows: &[(i64, i64, String, Option<i64>)]) -> RecordBatch {
    let schema = schema();
    let columns: Vec<ArrayRef> = vec![
        Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.0))),
        Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.1))),
        Arc::new(StringViewArray::from_iter_values(rows.iter().map(|row| &row.2))),
        Arc::new(TimestampMicrosecondArray::from_iter(rows.iter().map(|row| row.3)).with_timezone("UTC")),
        Arc::new(StringViewArray::from_iter_values(rows.iter().map(|_| "an account with a long name"))),
        new_null_array(schema.field(5).data_type(), rows.len()),
        new_null_array(schema.field(6).data_type(), rows.len()),
    ];
    RecordBatch::try_new(schema, columns).unwrap()
}

fn key(number: usize) -> String {
    format!("a key that is not inlined {number}")
}

fn model_of(batches: &[RecordBatch]) -> Model {
    let rows = concat_batches(&schema(), batches).unwrap();
    let times = rows["time"].as_primitive::<arrow::datatypes::TimestampMicrosecondType>();
    let keys = rows["key"].as_string_view().iter().flatten().map(str::to_owned);
    let numbers = rows[hidden::ENTRY].as_primitive::<Int64Type>().values();
    let model: Model = numbers.iter().copied().zip(keys.zip(times)).collect();
    assert_eq!(model.len(), rows.num_rows(), "a row came twice");
    model
}

impl Table {
    fn new(seed: u64) -> Self {
        let root = tempfile::tempdir().unwrap();
        let folder = Store::new(root.path()).own("test").unwrap().folder.clone();
        let history = History {
            fingerprint: None,
            edge: Edge::Update.into(),
            schema: encode_schema(&schema()),
            columns: (0..schema().fields().len()).collect(),
            since: 0,
            next_entry: 0,
            findings: Vec::new(),
            files: Vec::new(),
        };
        Self {
            _root: root,
            folder,
            history,
            model: Model::new(),
            epoch: 0,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// An epoch that retracts about `retracted` rows and adds `added`, with times near ten for each epoch.
    fn change(&mut self, added: usize, retracted: usize, keys: usize) {
        self.epoch += 1;
        let mut rows = Vec::new();
        for _ in 0..retracted {
            let number = self.random.i64(0..=self.history.next_entry);
            rows.extend(self.model.remove(&number).map(|(key, time)| (number, -1, key, time)));
        }
        for _ in 0..added {
            let time = (self.random.u8(..) > 0).then(|| self.epoch as i64 * 10 + self.random.i64(-15..15));
            let (number, key) = (self.history.next_entry, key(self.random.usize(..keys)));
            self.model.insert(number, (key.clone(), time));
            rows.push((number, 1, key, time));
            self.history.next_entry += 1;
        }
        let staging = Staging::new(&self.folder, self.epoch);
        let mut writer = staging.create_for("t", &batch(&rows), INDEXED).unwrap();
        rows.chunks(700).for_each(|rows| writer.write(&batch(rows), Some(hidden::SIGN)).unwrap());
        self.history.files.push(writer.finish().unwrap());
    }

    /// Runs every job that is due, and counts them.
    fn keep_up(&mut self, expiry: Option<&Expiry>, keep_reversed: bool) -> usize {
        let mut jobs = 0;
        while let Some(job) = plan(&self.history, self.epoch, expiry) {
            let done = job.run(self.folder.clone(), "t".into(), INDEXED, keep_reversed).unwrap();
            assert!(done.apply(&mut self.history));
            jobs += 1;
            assert!(jobs < 100, "upkeep never ends");
        }
        jobs
    }

    /// As a new process would find it.
    fn forget(&mut self) {
        self.history.files.iter_mut().for_each(|file| file.cache = Default::default());
    }

    fn path(&self, file: usize) -> std::path::PathBuf {
        self.folder.files().join(&self.history.files[file].name)
    }

    async fn scan(&self, rows: Rows, filter: Expr) -> Result<Vec<RecordBatch>> {
        let session = SessionContext::new_with_config(
            datafusion::prelude::SessionConfig::new().with_target_partitions(1),
        );
        let table = open(&self.folder, schema(), &self.history.files, rows);
        Ok(session.read_table(table)?.filter(filter)?.collect().await?)
    }

    async fn standing(&self) -> Result<Model> {
        Ok(model_of(&self.scan(Rows::Numbered(Edge::Update), lit(true)).await?))
    }

    async fn find(&self, keys: Keys) -> Result<Model> {
        let table = open(&self.folder, schema(), &self.history.files, Rows::Numbered(Edge::Update));
        let lookup = Lookup::new(table.as_ref(), None, "key")?.unwrap();
        Ok(model_of(&lookup.find(keys, &Default::default()).try_collect::<Vec<_>>().await?))
    }

    async fn check_lookup(&self, wanted: impl Iterator<Item = usize>) {
        let wanted: std::collections::HashSet<String> = wanted.map(key).collect();
        let mut keys = Keys::default();
        keys.add(&(Arc::new(StringViewArray::from_iter_values(&wanted)) as ArrayRef));
        let mut expected = self.model.clone();
        expected.retain(|_, (key, _)| wanted.contains(key));
        assert_eq!(self.find(keys).await.unwrap(), expected);
    }
}

fn flip(path: &std::path::Path, at: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[at] ^= 4;
    fs::write(path, bytes).unwrap();
}

#[tokio::test]
async fn lookups_and_scans_give_the_standing_rows_through_any_compaction() {
    for keep_reversed in [true, false] {
        let (mut table, mut jobs) = (Table::new(1), 0);
        for epoch in 0..40 {
            table.change(1 + epoch * 7 % 200, 60, 900);
            let before = table.scan(Rows::Raw, lit(true)).await.unwrap();
            jobs += table.keep_up(None, keep_reversed);
            let after = table.scan(Rows::Raw, lit(true)).await.unwrap();
            if keep_reversed {
                assert_eq!(
                    concat_batches(&schema(), &before).unwrap(),
                    concat_batches(&schema(), &after).unwrap()
                );
            }
            table.check_lookup((epoch..1000).step_by(1 + epoch * 9)).await;
        }
        assert!(jobs >= 3 && table.history.files.len() < 12, "{jobs} jobs, {:?}", table.history.files);
        assert_eq!(table.standing().await.unwrap(), table.model);
        assert_eq!(table.find(Keys::everything()).await.unwrap(), table.model);
        assert_eq!(table.history.standing_rows(), table.model.len() as u64);
        assert_eq!(table.history.files[0].reversals > 0, keep_reversed);
    }
}

#[tokio::test]
async fn large_row_groups_are_merged_without_decoding_and_stay_indexed() {
    let mut table = Table::new(2);
    for added in [17_000, 30, 17_000, 17_000, 5, 17_000, 17_000, 9] {
        table.change(added, 20, 50_000);
    }
    assert_eq!(table.keep_up(None, true), 1);
    let merged = StoredFile::new(&table.folder, &table.history.files[0]).open().unwrap();
    assert_eq!(merged.footer.metadata.metadata().num_row_groups(), 8);
    assert_eq!(table.standing().await.unwrap(), table.model);
    for step in [20_000, 900, 7] {
        table.check_lookup((0..60_000).step_by(step)).await;
    }
}

#[tokio::test]
async fn too_many_keys_to_list_still_find_all_of_their_rows() {
    let mut table = Table::new(3);
    (0..3).for_each(|_| table.change(500, 100, 300));
    let mut keys = Keys::default();
    keys.add(&(Arc::new(StringViewArray::from_iter_values([key(1)])) as ArrayRef));
    keys.add(&new_null_array(&Text.arrow(), 1 << 21));
    keys.add(&(Arc::new(StringViewArray::from_iter_values([key(2)])) as ArrayRef));
    assert!(matches!(keys.clone().into_search(), keys::Search::Scan(_)));
    let found = table.find(keys).await.unwrap();
    table.model.retain(|_, (held, _)| [key(1), key(2)].contains(held));
    assert!(!found.is_empty());
    assert_eq!(found, table.model);
}

#[tokio::test]
async fn files_without_the_keys_or_the_times_are_not_opened() {
    let mut table = Table::new(4);
    (0..2).for_each(|_| table.change(40, 20, 10));
    table.epoch = 1000;
    table.change(300, 0, 10);
    (0..2).for_each(|file| fs::remove_file(table.path(file)).unwrap());
    table.check_lookup(10..5000).await;
    let late = ident("time").gt(lit(ScalarValue::TimestampMicrosecond(Some(5000), Some("UTC".into()))));
    let found = model_of(&table.scan(Rows::Numbered(Edge::Update), late).await.unwrap());
    table.model.retain(|_, (_, time)| *time > Some(5000));
    assert_eq!(found, table.model);
}

#[tokio::test]
async fn expiry_drops_only_expired_rows_and_revives_none() {
    let mut table = Table::new(5);
    for epoch in 0..40 {
        table.change(30, 25, 100);
        let before_micros = epoch * 10 - 100;
        table.keep_up(Some(&Expiry { column: "time".into(), before_micros }), epoch % 2 == 0);
        let standing = table.standing().await.unwrap();
        assert!(standing.keys().all(|number| table.model.contains_key(number)), "a row stands again");
        let mut due =
            table.model.iter().filter(|(_, (_, time))| time.is_none_or(|time| time >= before_micros));
        assert!(due.all(|(number, _)| standing.contains_key(number)), "a row is lost");
    }
    table.keep_up(Some(&Expiry { column: "time".into(), before_micros: 10_000 }), false);
    table.model.retain(|_, (_, time)| time.is_none());
    assert!(!table.model.is_empty());
    assert_eq!(table.standing().await.unwrap(), table.model);
}

#[test]
fn upkeep_leaves_unsettled_files_and_gives_way_to_a_changed_table() {
    let mut table = Table::new(6);
    (0..10).for_each(|_| table.change(3, 1, 10));
    assert!(plan(&table.history, 7, None).is_none());
    let run = || plan(&table.history, 8, None).unwrap().run(table.folder.clone(), "t".into(), INDEXED, true);
    let (first, second) = (run().unwrap(), run().unwrap());
    assert!(first.apply(&mut table.history));
    assert!(!second.apply(&mut table.history));
    assert_eq!(table.history.files.iter().map(|file| file.epoch).collect::<Vec<_>>(), [8, 9, 10]);
}

#[tokio::test]
async fn a_flipped_bit_is_named_in_a_data_file_and_mended_in_an_index() {
    let mut table = Table::new(7);
    table.change(3000, 0, 100_000);
    let (path, name) = (table.path(0), table.history.files[0].name.clone());
    let bytes = table.history.files[0].bytes as usize;
    for at in (0..bytes).step_by(bytes / 15).chain([bytes - 1]) {
        flip(&path, at);
        table.forget();
        for read in [table.standing().await, table.find(Keys::everything()).await] {
            let error = read.unwrap_err().to_string();
            assert!(error.contains(&format!("{name} is damaged")), "at {at}: {error}");
        }
        flip(&path, at);
    }
    let index = path.with_added_extension("key.index");
    let sound = fs::read(&index).unwrap();
    for at in [0, 9, 17, 30, 1000, sound.len() - 1] {
        flip(&index, at);
        table.forget();
        table.check_lookup(0..100_000).await;
        assert_eq!(fs::read(&index).unwrap(), sound, "at {at}");
    }
    fs::remove_file(&index).unwrap();
    table.check_lookup(0..2000).await;
}

#[test]
fn columns_that_are_constant_for_a_while_keep_their_values() {
    let table = Table::new(8);
    let schema = schema_of(&[column("number", Integer, ""), column("text", Text, "")]);
    let run = |number: Option<i64>, text: Option<&str>, rows: usize| {
        let numbers = Arc::new(Int64Array::from(vec![number; rows]));
        RecordBatch::try_new(
            Arc::clone(&schema),
            vec![numbers, Arc::new(StringViewArray::from(vec![text; rows]))],
        )
    };
    let values = [(None, None), (Some(0), Some("")), (Some(i64::MIN), Some("longer than twelve bytes"))];
    for (first, second) in values.iter().flat_map(|first| values.iter().map(move |second| (first, second))) {
        let batches = [run(first.0, first.1, 17_000).unwrap(), run(second.0, second.1, 63).unwrap()];
        let mut writer = Staging::new(&table.folder, 1).create("t", Arc::clone(&schema)).unwrap();
        batches.iter().for_each(|batch| writer.write(batch, None).unwrap());
        let file = StoredFile::new(&table.folder, &writer.finish().unwrap());
        // A reader that knows nothing of Weir's checksums.
        let plain = parquet::arrow::arrow_reader::ParquetRecordBatchReader::try_new(
            fs::File::open(&file.path).unwrap(),
            20_000,
        );
        let all = concat_batches(&schema, &batches).unwrap();
        assert_eq!(plain.unwrap().next().unwrap().unwrap(), all);
        let last = file.read(&schema, Some(&[16_999, 17_000])).unwrap().next().unwrap().unwrap();
        assert_eq!(last, all.slice(16_999, 2));
    }
}
