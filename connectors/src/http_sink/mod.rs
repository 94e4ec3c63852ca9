//! The `http` sink: rows as JSON Lines, in requests that a receiver can tell from their repeats.

mod cuts;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::prelude::{DataFrame, lit};
use futures::TryStreamExt;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, StatusCode};
use schemars::JsonSchema;
use serde::Deserialize;
use weir_engine::config::Size;
use weir_engine::output::{Format, Writer};
use weir_engine::{Delivery, Error, Outflow, Problem, Result, Sink, SinkConfig, Takes, lock};

use self::cuts::Cuts;
use crate::api::HttpConnection;
use crate::net::{Endpoint, connect};

const DELETED: &str = "_deleted";
/// Rows are encoded this many at a time, so that wide ones take little memory.
const SLICE_ROWS: usize = 512;

/// POSTs rows as JSON Lines, at least once, with an `Idempotency-Key` that a repeated request repeats.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HttpSink {
    /// An `http` connection of `weir.yaml`.
    connection: String,
    /// Added to the connection's URL.
    path: Option<String>,
    /// Whether the receiver replaces a row when it gets a later one with the same key, as a `window` needs.
    #[serde(default)]
    updates: bool,
    /// The largest request. A row that is larger still goes alone. The default is 1MiB.
    max_body: Option<Size>,
}

impl SinkConfig for HttpSink {
    const TYPE: &'static str = "http";

    fn build(self, input: Outflow<'_>) -> Result<Arc<dyn Sink>> {
        if self.updates && input.schema.column_with_name(DELETED).is_some() {
            let problem =
                Problem::new(format!("`{DELETED}` marks removed rows, so no column can have that name"));
            return Err(problem.under("updates").into());
        }
        let ((_, endpoint), path) =
            (connect::<HttpConnection>(input.engine, &self.connection)?, self.path.unwrap_or_default());
        if path.contains(['?', '#']) {
            return Err(Problem::new("a query belongs in the connection's `url`").under("path").into());
        }
        endpoint.locate(&path)?;
        Ok(Arc::new(Receiver {
            endpoint,
            path,
            updates: self.updates,
            max_body: self.max_body.map_or(1 << 20, |size| size.0 as usize),
            accepted: Mutex::default(),
        }))
    }
}

struct Receiver {
    endpoint: Arc<Endpoint>,
    path: String,
    updates: bool,
    max_body: usize,
    /// The keys of the unfinished delivery's requests that were accepted, in order.
    accepted: Mutex<Vec<String>>,
}

/// Cuts one delivery into requests. The cuts depend on the rows alone, and not on their batches.
struct Requests<'a> {
    receiver: &'a Receiver,
    cuts: &'a Cuts,
    number: usize,
    body: Vec<u8>,
    /// Whether the receiver refused request `number` for its size.
    was_too_large: bool,
}

impl Requests<'_> {
    async fn send_all(&mut self, parts: &[DataFrame]) -> Result<()> {
        for rows in parts {
            self.add(rows.clone()).await?;
        }
        self.send().await
    }

    async fn add(&mut self, rows: DataFrame) -> Result<()> {
        let mut batches = rows.execute_stream().await?;
        while let Some(batch) = batches.try_next().await? {
            for start in (0..batch.num_rows()).step_by(SLICE_ROWS) {
                let mut writer = Writer::new(Format::Jsonl, batch.schema(), Vec::new())?;
                writer.write(&batch.slice(start, SLICE_ROWS.min(batch.num_rows() - start)))?;
                for line in writer.into_inner()?.split_inclusive(|byte| *byte == b'\n') {
                    if self.body.len() + line.len() > self.cuts.size(self.number) {
                        self.send().await?;
                    }
                    self.body.extend_from_slice(line);
                }
            }
        }
        Ok(())
    }

    async fn send(&mut self) -> Result<()> {
        let body = std::mem::take(&mut self.body);
        if body.is_empty() {
            return Ok(());
        }
        // With the digest, a request that is cut again does not reuse the key that was refused.
        let key =
            format!("{}.{}.{:016x}", self.cuts.delivery, self.number, xxhash_rust::xxh3::xxh3_64(&body));
        if lock(&self.receiver.accepted).get(self.number) != Some(&key) {
            self.post(&key, body.into()).await?;
            let mut accepted = lock(&self.receiver.accepted);
            accepted.truncate(self.number);
            accepted.push(key);
        }
        self.number += 1;
        Ok(())
    }

    /// The answer may echo the rows, so errors do not quote it.
    async fn post(&mut self, key: &str, body: Bytes) -> Result<()> {
        let Receiver { endpoint, path, .. } = self.receiver;
        let build = || {
            let request =
                endpoint.request(Method::POST, path, &[])?.header(CONTENT_TYPE, "application/x-ndjson");
            Ok(request.header("idempotency-key", key).body(body.clone()))
        };
        let status = endpoint.deliver(build, &AtomicBool::default()).await?.status;
        if status.is_success() {
            return Ok(());
        }
        self.was_too_large = status == StatusCode::PAYLOAD_TOO_LARGE;
        let advice = endpoint.advice(status).or(self.was_too_large.then_some("lower the sink's `max_body`"));
        Err(Error::Refused(
            endpoint.answered(status) + &advice.map(|advice| format!("; {advice}")).unwrap_or_default(),
        ))
    }
}

#[async_trait]
impl Sink for Receiver {
    fn fingerprint(&self) -> String {
        self.endpoint.fingerprint() + &self.path
    }

    fn takes(&self) -> Takes {
        if self.updates { Takes::Updates } else { Takes::Appends }
    }

    async fn publish(&self, delivery: Delivery) -> Result<()> {
        let Delivery { owner, instance, epoch, rows, updates, notes, .. } = delivery;
        let deleted = updates.map(|updates| updates.deleted.with_column(DELETED, lit(true))).transpose()?;
        let parts: Vec<DataFrame> = deleted.into_iter().chain([rows]).collect();
        let mut cuts = Cuts::of(format!("{owner}.{instance}.{epoch}"), self.max_body, notes).await?;
        loop {
            let mut requests =
                Requests { receiver: self, cuts: &cuts, number: 0, body: Vec::new(), was_too_large: false };
            let outcome = requests.send_all(&parts).await;
            let Requests { number, was_too_large, .. } = requests;
            if !was_too_large || cuts.size(number) <= self.max_body {
                return outcome;
            }
            cuts = cuts.resized(number, self.max_body).await?;
        }
    }
}
