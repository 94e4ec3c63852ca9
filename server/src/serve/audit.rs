//! The `audit` table. It is a pipeline like any other, fed through a durable log.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use chrono::{DateTime, Utc};
use serde_json::json;
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinHandle, JoinSet};
use tonic::Status;
use weir_engine::pipeline::Pipeline;
use weir_engine::run::{Mode, Run};
use weir_engine::store::Store;
use weir_engine::{Engine, Error, Result};

use super::failure::outcome;
use super::{Caller, Followed, Pipelines};

const PIPELINE: &str = "
name: weir-audit
epoch_interval: 1s
sources:
  requests:
    type: flight
    schema:
      event_time: time
      token: text
      account: text
      client: text
      protocol: text
      action: text
      query: text
      status: text
      error: text
      rows: integer
      duration_ms: float
sinks:
  audit: {type: table, input: requests}
";
/// Requests in progress and rows not yet logged. Past this, requests are refused.
const MAX_PENDING: usize = 4096;
const MAX_TEXT_BYTES: usize = 16 << 10;
/// Rows that come within this time share a sync.
const GATHER: Duration = Duration::from_millis(100);
const LAST_WORDS: Duration = Duration::from_secs(5);

pub(crate) struct Audit(mpsc::Sender<String>);

/// How many rows a request has moved.
#[derive(Default)]
pub(crate) struct Progress(AtomicU64);

impl Progress {
    pub fn add(&self, rows: usize) {
        self.0.fetch_add(rows as u64, Ordering::Relaxed);
    }

    pub fn rows(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// A request in progress, which holds the room for its row.
pub(crate) struct Entry {
    pub caller: Caller,
    pub action: &'static str,
    pub progress: Arc<Progress>,
    pub started: Instant,
    arrived: DateTime<Utc>,
    text: String,
    room: mpsc::OwnedPermit<String>,
}

pub(super) struct Auditor {
    engine: Engine,
    store: Store,
    closing: watch::Sender<bool>,
    stop: watch::Sender<bool>,
    writer: JoinHandle<()>,
    following: JoinSet<()>,
}

fn pipeline() -> Result<Pipeline> {
    Pipeline::parse(Path::new("audit.yaml"), PIPELINE, &[])
}

fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}

impl Audit {
    pub(super) async fn start(engine: &Engine, store: &Store) -> Result<(Self, Auditor)> {
        // Nobody is told that these rows are stored, and each second's are committed.
        let store = &store.trusting_disk();
        let (own, (stop, stopped)) = (engine.clone(), watch::channel(false));
        let followed =
            Followed { name: "audit".into(), load: Box::new(move || Ok((own.clone(), pipeline()?))) };
        let (pipelines, following) = Pipelines::follow(store, vec![followed], &stopped);
        if let Some(error) = pipelines.first_failure().await {
            stop.send_replace(true);
            return Err(Error::Refused(format!(
                "cannot keep the `audit` table, which one server at a time owns: {error}"
            )));
        }
        let ((sender, rows), (closing, closed)) = (mpsc::channel(MAX_PENDING), watch::channel(false));
        let writer = tokio::spawn(write(rows, pipelines, closed));
        let (engine, store) = (engine.clone(), store.clone());
        Ok((Self(sender), Auditor { engine, store, closing, stop, writer, following }))
    }

    /// Nothing runs that could not be recorded.
    pub fn begin(&self, caller: &Caller, action: &'static str, text: &str) -> Result<Entry, Status> {
        let room = self.0.clone().try_reserve_owned();
        Ok(Entry {
            room: room.map_err(|_| Status::unavailable("the server has too many requests to record"))?,
            caller: caller.clone(),
            text: shortened(text).to_owned(),
            progress: Arc::default(),
            started: Instant::now(),
            arrived: Utc::now(),
            action,
        })
    }
}

impl Entry {
    pub(super) fn finish(self, failure: Option<&Status>) {
        let Caller { token, address, protocol, .. } = &self.caller;
        // An error may quote a value, which the table's readers need not be allowed to see.
        let error = failure.map(|failure| shortened(failure.message())).map(|message| {
            message.split_once('\'').map_or_else(|| message.to_owned(), |(start, _)| format!("{start}…"))
        });
        let row = json!({
            "event_time": self.arrived,
            "token": token.name,
            "account": token.account,
            "client": address.ip(),
            "protocol": protocol,
            "action": self.action,
            "query": self.text,
            "status": outcome(failure),
            "error": error,
            "rows": self.progress.rows(),
            "duration_ms": self.started.elapsed().as_micros() as f64 / 1000.0,
        });
        self.room.send(row.to_string());
    }
}

async fn write(mut rows: mpsc::Receiver<String>, pipelines: Arc<Pipelines>, closing: watch::Receiver<bool>) {
    let mut taken = Vec::new();
    loop {
        tokio::select! {
            count = rows.recv_many(&mut taken, MAX_PENDING) => if count == 0 { return },
            () = super::stopped(closing.clone()), if !rows.is_closed() => rows.close(),
        }
        while !taken.is_empty() {
            match log(&taken, &pipelines).await {
                Ok(()) => taken.clear(),
                Err(error) => {
                    tracing::warn!("cannot write to the `audit` table: {error}");
                    tokio::time::sleep(GATHER * 50).await;
                }
            }
        }
        tokio::time::sleep(GATHER).await;
    }
}

async fn log(rows: &[String], pipelines: &Pipelines) -> Result<()> {
    let inlet =
        pipelines.inlets().pop().ok_or_else(|| Error::Unavailable("its pipeline has stopped".into()))?;
    let records: ArrayRef = Arc::new(StringArray::from_iter_values(rows));
    inlet.source.ingest(RecordBatch::try_from_iter([("record", records)])?, None).await
}

impl Auditor {
    /// Commits the last rows, so that they can be read while no server runs.
    pub async fn finish(mut self) -> Result<()> {
        self.closing.send_replace(true);
        tokio::time::timeout(LAST_WORDS, &mut self.writer).await.ok();
        self.stop.send_replace(true);
        while self.following.join_next().await.is_some() {}
        Run::start(&self.engine, &self.store, &pipeline()?, Mode::Resume).await?.finish().await.map(drop)
    }
}

/// A server that fails to start must not leave the pipeline running.
impl Drop for Auditor {
    fn drop(&mut self) {
        self.stop.send_replace(true);
        self.writer.abort();
    }
}
