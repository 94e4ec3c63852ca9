//! The `loki` sink: each row is one log entry.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, RecordBatch};
use async_trait::async_trait;
use futures::TryStreamExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use weir_engine::config::{OneOrMany, Size};
use weir_engine::output::{Format, Writer, cell_texts};
use weir_engine::{Delivery, Outflow, Problem, Result, Sink, SinkConfig, Takes};
use xxhash_rust::xxh3::xxh3_128;

use super::push::{self, Entry};
use crate::net::Endpoint;
use crate::repeats::{read_notes, write_notes};
use crate::series::outgoing::{self, Labeller, Labels, Refusals, column, field};
use crate::series::syntax::quoted;
use crate::series::{MINUTE, now};

/// Loki refuses an entry that is an hour behind its stream's newest. A request that spans less can be repeated.
const LONGEST_SPAN: u64 = 20 * MINUTE as u64;
/// How many entries of a delivery's last instant the next delivery knows of.
const MOST_CARRIED: usize = 10_000;

/// Pushes each row as one log entry.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LokiSink {
    /// A `loki` connection of `weir.yaml`.
    connection: String,
    /// The column of the entry's text. The default is a text column named `line`, or else the whole row as JSON.
    line: Option<String>,
    /// The columns that become the stream's labels. A map gives all its entries. The default is the map `labels`.
    labels: Option<OneOrMany<String>>,
    /// Labels that every stream gets.
    #[serde(default)]
    constant_labels: BTreeMap<String, String>,
    /// The columns that become structured metadata, in the same way. The default is the map `metadata`.
    metadata: Option<OneOrMany<String>>,
    /// The column of the entry's time. The default is `event_time`. With `now`, and for a row without a time, it is the clock's.
    time: Option<String>,
    /// The largest request, before compression. The default is 1MiB.
    max_body: Option<Size>,
    /// Whether to go on, with a warning, when entries are refused. Otherwise the sink keeps them and stops.
    #[serde(default)]
    skip_refused: bool,
}

impl SinkConfig for LokiSink {
    const TYPE: &'static str = "loki";

    fn build(self, input: Outflow<'_>) -> Result<Arc<dyn Sink>> {
        let (connection, endpoint) = super::connect(input.engine, &self.connection)?;
        if connection.tenant.is_some_and(|tenant| tenant.contains('|')) {
            let problem =
                Problem::new(format!("`{}` has several tenants, and a push goes to one", self.connection));
            return Err(problem.under("connection").into());
        }
        let schema = &input.schema;
        let labels = Labeller::new(schema, "labels", self.labels, self.constant_labels)?;
        if labels.is_empty() {
            let problem = Problem::new("a stream needs at least one label").under("labels");
            return Err(problem
                .help("list columns in `labels`, or add `constant_labels: {job: weir}`")
                .into());
        }
        let line = match &self.line {
            Some(name) => Some(field(schema, "line", name)?),
            None => schema.field_with_name("line").ok().filter(|field| field.data_type().is_string()),
        };
        Ok(Arc::new(Pusher {
            endpoint,
            line: line.map(|field| field.name().clone()),
            labels,
            metadata: Labeller::new(schema, "metadata", self.metadata, BTreeMap::new())?,
            time: match self.time.as_deref() {
                Some("now") => None,
                _ => outgoing::time_column(schema, self.time)?,
            },
            max_body: self.max_body.map_or(1 << 20, |size| size.0 as usize),
            skips: self.skip_refused,
        }))
    }
}

struct Pusher {
    endpoint: Arc<Endpoint>,
    line: Option<String>,
    labels: Labeller,
    metadata: Labeller,
    time: Option<String>,
    max_body: usize,
    skips: bool,
}

/// Whatever makes a repeated delivery's entries the same as before.
#[derive(Default, Serialize, Deserialize)]
struct Progress {
    delivery: String,
    /// How many of its rows, in order of time, are dealt with.
    done: u64,
    /// The clock when it began.
    stamp: i64,
    /// As the delivery before left them, and as this one does.
    twins_before: Twins,
    twins_after: Twins,
}

/// Loki keeps one of the entries that are equal in stream, time and line. So that each row counts,
/// such a twin moves on by a nanosecond.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Twins {
    time: i64,
    /// The latest time that each line has taken in its stream, where that is not before `time`.
    taken: BTreeMap<u128, i64>,
}

impl Twins {
    fn place(&mut self, stream: &str, line: &str, time: i64) -> i64 {
        if time != self.time {
            let has_advanced = time > self.time;
            self.taken.retain(|_, taken| has_advanced && *taken >= time);
            self.time = time;
        }
        let key = xxh3_128(stream.as_bytes()).rotate_left(1) ^ xxh3_128(line.as_bytes());
        *self.taken.entry(key).and_modify(|taken| *taken += 1).or_insert(time)
    }
}

fn object(labels: Labels) -> Result<String, String> {
    Ok(Value::from_iter(outgoing::settled(labels)?).to_string())
}

fn entry(
    twins: &mut Twins,
    time: i64,
    line: &str,
    labels: Labels,
    metadata: Labels,
) -> Result<Entry, String> {
    let (stream, metadata) = (object(labels)?, object(metadata)?);
    if stream == "{}" {
        return Err("a row has no labels, and a stream needs one; add `constant_labels`".into());
    }
    // Before 3.0, Loki refuses a third element unless it is set to take them.
    let metadata = if metadata == "{}" { String::new() } else { format!(",{metadata}") };
    Ok(Entry {
        value: format!(r#"["{}",{}{metadata}]"#, twins.place(&stream, line, time), quoted(line)),
        stream,
    })
}

impl Pusher {
    fn lines(&self, batch: &RecordBatch) -> Result<Vec<String>> {
        if let Some(name) = &self.line {
            return Ok(cell_texts(column(batch, name)?)?
                .into_iter()
                .map(Option::unwrap_or_default)
                .collect());
        }
        let mut writer = Writer::new(Format::Jsonl, batch.schema(), Vec::new())?;
        writer.write(batch)?;
        Ok(String::from_utf8_lossy(&writer.into_inner()?).lines().map(str::to_owned).collect())
    }
}

#[async_trait]
impl Sink for Pusher {
    /// Loki cannot replace entries, so other settings do not send the earlier rows again.
    fn fingerprint(&self) -> String {
        self.endpoint.fingerprint()
    }

    fn takes(&self) -> Takes {
        Takes::Appends
    }

    async fn publish(&self, delivery: Delivery) -> Result<()> {
        let mut refusals = Refusals::new(&delivery, "entries", self.skips);
        let (identity, mut progress) =
            (outgoing::identity(&delivery), read_notes::<Progress>(&delivery.notes)?.unwrap_or_default());
        if progress.delivery != identity {
            let twins_before = progress.twins_after;
            progress = Progress { delivery: identity, stamp: now(), twins_before, ..Progress::default() };
            write_notes(&delivery.notes, &progress).await?;
        }
        let mut twins = progress.twins_before.clone();
        let mut batches = outgoing::in_time_order(delivery.rows, self.time.as_deref()).await?;
        let (mut request, mut bytes, mut first_time, mut count) = (Vec::new(), 0, 0, 0);
        while let Some(batch) = batches.try_next().await? {
            let times = self.time.as_ref().map(|name| outgoing::times(&batch, name)).transpose()?;
            let labelled = self.labels.of(&batch)?.into_iter().zip(self.metadata.of(&batch)?);
            for (row, (line, (labels, metadata))) in self.lines(&batch)?.into_iter().zip(labelled).enumerate()
            {
                let own_time =
                    times.as_ref().filter(|times| times.is_valid(row)).map(|times| times.value(row));
                let time = own_time.unwrap_or(progress.stamp + count as i64);
                count += 1;
                match entry(&mut twins, time, &line, labels, metadata) {
                    _ if count <= progress.done => {}
                    Err(cause) => refusals.add(1, cause)?,
                    Ok(entry) => {
                        let size = entry.stream.len() + entry.value.len();
                        if !request.is_empty()
                            && (bytes + size > self.max_body || time.abs_diff(first_time) > LONGEST_SPAN)
                        {
                            push::store(&self.endpoint, std::mem::take(&mut request), &mut refusals).await?;
                            progress.done = count - 1;
                            write_notes(&delivery.notes, &progress).await?;
                        }
                        if request.is_empty() {
                            (bytes, first_time) = (0, time);
                        }
                        bytes += size;
                        request.push(entry);
                    }
                }
            }
        }
        push::store(&self.endpoint, request, &mut refusals).await?;
        twins.taken = twins.taken.into_iter().take(MOST_CARRIED).collect();
        write_notes(&delivery.notes, &Progress { done: count, twins_after: twins, ..progress }).await
    }
}
