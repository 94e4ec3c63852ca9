//! The `lance` sink: each delivery is one commit, which names the delivery.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::prelude::DataFrame;
use futures::{FutureExt, StreamExt};
use lance::Dataset;
use lance::dataset::{CommitBuilder, InsertBuilder, WriteDestination, WriteMode, WriteParams};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weir_engine::config::{ConfigPath, OneOrMany};
use weir_engine::{Delivery, Edge, Error, Outflow, Problem, Result, Sink, SinkConfig, Takes};

use super::place::Place;
use super::table::Table;
use super::{history, upsert};
use crate::lossless::lossless_cast;
use crate::repeats::{FOREIGN_ROWS, WhenUnsure, input_mark, read_notes, write_notes};

/// Writes a Lance dataset, exactly once. It is created if it is not there.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LanceSink {
    /// The dataset's folder, or `s3://BUCKET/KEY`.
    path: ConfigPath,
    /// For an `s3://` path, an `s3` connection of `weir.yaml`.
    connection: Option<String>,
    /// The default is `append`.
    #[serde(default)]
    mode: Mode,
    /// For `upsert`, the columns that identify a row. A `window` has its own.
    #[serde(default)]
    key: OneOrMany<String>,
    /// Whether the first append may add to rows that are there already. Otherwise it stops, since they may be a copy from another data folder.
    #[serde(default)]
    shared: bool,
    /// For an append that a failure left in doubt, once its version has been cleaned up. The default is `stop`.
    #[serde(default)]
    when_unsure: WhenUnsure,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Mode {
    /// Adds new rows.
    #[default]
    Append,
    /// Adds new rows, in place of those with the same key.
    Upsert,
    /// Makes the whole table the dataset's next version.
    Replace,
}

impl LanceSink {
    fn problem(&self, input: &Outflow<'_>) -> Option<Problem> {
        let names = || input.schema.fields().iter().map(|field| field.name());
        if let Some(name) = self.key.0.iter().find(|name| !names().any(|known| known == *name)) {
            return Some(
                Problem::new(format!("there is no column `{name}`")).suggest(name, names()).under("key"),
            );
        }
        let (key, message) = match (self.mode, input.edge, self.key.0.is_empty()) {
            (Mode::Append | Mode::Replace, _, false) => ("key", "only `mode: upsert` has a key"),
            (Mode::Append, Edge::Update, _) => ("input", "this input revises its rows; add `mode: upsert`"),
            (Mode::Append, Edge::Replace, _) => {
                ("input", "this input is replaced on every run; add `mode: replace`")
            }
            (Mode::Upsert, Edge::Ledger, _) => {
                ("mode", "a ledger has reversals; `append` its entries, or `replace` with those that stand")
            }
            (Mode::Upsert, Edge::Update, false) => ("key", "this input has a key of its own; remove `key`"),
            (Mode::Upsert, Edge::Append | Edge::Replace, true) => ("mode", "an upsert needs a `key`"),
            _ => return None,
        };
        Some(Problem::new(message).under(key))
    }
}

impl SinkConfig for LanceSink {
    const TYPE: &'static str = "lance";

    fn build(self, input: Outflow<'_>) -> Result<Arc<dyn Sink>> {
        if let Some(problem) = self.problem(&input) {
            return Err(problem.into());
        }
        let takes = match (self.mode, input.edge) {
            (Mode::Replace, _) | (_, Edge::Replace) => Takes::WholeTable,
            (Mode::Upsert, _) => Takes::Updates,
            (Mode::Append, _) => Takes::Appends,
        };
        let place = Place::for_writing(input.engine, self.connection.as_deref(), &self.path)?;
        Ok(Arc::new(Committer { config: self, place, takes }))
    }
}

struct Committer {
    config: LanceSink,
    place: Arc<Place>,
    takes: Takes,
}

/// The version that stood when a delivery was first tried.
#[derive(Serialize, Deserialize)]
struct Notes {
    epoch: u64,
    version: u64,
}

impl Committer {
    /// Looks back for this writer's last commit, which is usually the latest version.
    async fn has_arrived(
        &self,
        latest: Option<&Arc<Dataset>>,
        writer: &str,
        epoch: u64,
        notes: &Path,
    ) -> Result<bool> {
        let tried_at =
            read_notes(notes)?.filter(|notes: &Notes| notes.epoch == epoch).map(|notes| notes.version);
        let (mut current, latest) = (latest.cloned(), latest.map_or(0, |dataset| dataset.version_id()));
        while let Some(dataset) = current.filter(|dataset| Some(dataset.version_id()) > tried_at) {
            let properties = history::transaction(&self.place, &dataset)
                .await?
                .and_then(|made| made.transaction_properties);
            let last = properties.as_ref().and_then(|properties| properties.get(writer)?.split_once('.'));
            if let Some((mark, last)) = last {
                let why = match (mark == input_mark(notes), last.parse::<u64>().unwrap_or(0).cmp(&epoch)) {
                    (true, Ordering::Equal) => return Ok(true),
                    (true, Ordering::Greater) => "later rows from this sink than its data folder knows of",
                    (false, _) if self.config.mode == Mode::Append => {
                        "rows from this sink under another `path` or `input`, and would get them again"
                    }
                    _ => break,
                };
                return Err(Error::Refused(format!("{} has {why}", self.place)));
            }
            let earlier = dataset.version_id() - 1;
            current = if earlier == 0 { None } else { self.place.at(earlier).await? };
            let is_in_doubt = current.is_none() && tried_at.is_some_and(|version| version < earlier);
            if is_in_doubt && self.config.mode == Mode::Append {
                let doubt = format!(
                    "rows were being added to {}, whose version {earlier} has since been cleaned up",
                    self.place
                );
                return Ok(!self.config.when_unsure.resends(&doubt)?);
            }
        }
        write_notes(notes, &Notes { epoch, version: latest }).await?;
        Ok(false)
    }

    /// The columns to write: the dataset's own, if rows are added to it.
    async fn schema(&self, given: &Schema, kept: Option<&Arc<Dataset>>) -> Result<SchemaRef> {
        let Some(dataset) = kept else {
            return Ok(Arc::new(Schema::new(given.fields().iter().map(without_views).collect::<Fields>())));
        };
        let stored = Table::of(&self.place, Arc::clone(dataset)).await?.schema;
        let field = |given: &FieldRef| {
            let name = given.name();
            stored.field_with_name(name).cloned().map_err(|_| {
                let known = stored.fields().iter().map(|field| field.name());
                let problem =
                    Problem::new(format!("{} has no column `{name}`", self.place)).suggest(name, known);
                Error::Refused(problem.to_string())
            })
        };
        Ok(Arc::new(Schema::new(given.fields().iter().map(field).collect::<Result<Vec<_>>>()?)))
    }

    async fn fitted(&self, rows: DataFrame, schema: SchemaRef) -> Result<SendableRecordBatchStream> {
        let (wanted, place) = (Arc::clone(&schema), self.place.to_string());
        let batches = rows.execute_stream().await?.map(move |batch| {
            let batch = batch?;
            let columns = wanted.fields().iter().zip(batch.columns()).map(|(field, array)| {
                let (name, kind) = (field.name(), field.data_type());
                let refusal =
                    |why| Error::Refused(format!("{place} has `{name}` as {kind}, which cannot hold {why}"));
                if !field.is_nullable() && array.logical_null_count() > 0 {
                    return Err(refusal("a NULL"));
                }
                lossless_cast(array, kind).ok_or_else(|| refusal("the input's values unchanged"))
            });
            Ok(RecordBatch::try_new(Arc::clone(&wanted), columns.collect::<Result<_>>()?)?)
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, batches)))
    }
}

/// Lance has no view types.
fn without_views(field: &FieldRef) -> FieldRef {
    let plain = match field.data_type() {
        DataType::Utf8View => DataType::Utf8,
        DataType::BinaryView => DataType::Binary,
        DataType::List(item) => DataType::List(without_views(item)),
        DataType::Map(entries, is_sorted) => DataType::Map(without_views(entries), *is_sorted),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(without_views).collect()),
        other => other.clone(),
    };
    Arc::new(Field::clone(field).with_data_type(plain))
}

#[async_trait]
impl Sink for Committer {
    /// The path as written, so that a project can be moved with its data.
    fn fingerprint(&self) -> String {
        format!("lance {}", self.config.path.text)
    }

    fn takes(&self) -> Takes {
        self.takes
    }

    fn needs_order(&self) -> bool {
        self.takes == Takes::Updates && !self.config.key.0.is_empty()
    }

    async fn publish(&self, delivery: Delivery) -> Result<()> {
        let Delivery { owner, instance, epoch, replaces, mut rows, notes, updates, .. } = delivery;
        let (place, mode) = (&self.place, self.config.mode);
        let latest = place.find(None).await?;
        if latest.is_none() && !replaces {
            return Err(Error::Refused(format!(
                "{place} is gone, with the rows that it was given; restore it, or name another `path` to send them all"
            )));
        }
        let writer = format!("weir.{owner}.{instance}");
        if self.has_arrived(latest.as_ref(), &writer, epoch, &notes).await? {
            return Ok(());
        }
        if let Some(dataset) =
            latest.as_ref().filter(|_| replaces && mode == Mode::Append && !self.config.shared)
            && dataset.count_rows(None).boxed().await.map_err(|error| place.failure(error))? > 0
        {
            return Err(Error::Refused(format!("{place} {FOREIGN_ROWS}")));
        }
        let key = updates.as_ref().map_or(&self.config.key.0, |updates| &updates.key).clone();
        let given = Vec::from_iter(updates.iter().map(|updates| &updates.deleted).chain([&rows]).cloned());
        if mode == Mode::Upsert && updates.is_none() {
            rows = upsert::last_of_each(rows, &key)?;
        }
        let kept = latest.as_ref().filter(|_| mode != Mode::Replace);
        let schema = self.schema(rows.schema().as_arrow(), kept).await?;
        let destination = latest.clone().map_or(WriteDestination::Uri(&place.uri), WriteDestination::Dataset);
        let parameters = WriteParams {
            mode: match (&latest, kept) {
                (None, _) => WriteMode::Create,
                (_, None) => WriteMode::Overwrite,
                _ => WriteMode::Append,
            },
            session: Some(Arc::clone(&place.session)),
            transaction_properties: Some(Arc::new(HashMap::from([(
                writer,
                format!("{}.{epoch}", input_mark(&notes)),
            )]))),
            ..WriteParams::default()
        };
        let (writer, batches) = (
            InsertBuilder::new(destination.clone()).with_params(&parameters),
            self.fitted(rows, schema).await?,
        );
        let mut transaction =
            writer.execute_uncommitted_stream(batches).boxed().await.map_err(|error| place.failure(error))?;
        if let Some(dataset) = kept.filter(|_| mode == Mode::Upsert) {
            transaction.operation =
                upsert::replacing(place, dataset, &key, given, transaction.operation).await?;
        }
        let mut commit = CommitBuilder::new(destination).with_session(Arc::clone(&place.session));
        if latest.is_none() {
            // Otherwise it would overwrite a dataset that another writer has created meanwhile.
            commit = commit.with_max_retries(0);
        }
        commit.execute(transaction).boxed().await.map(drop).map_err(|error| place.failure(error))
    }
}
