//! `/metrics`: what the server has counted, and what the data folder says now.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tonic::Status;
use weir_engine::{Error, Lag, Result, run};

use super::audit::Entry;
use super::failure::outcome;
use super::{Phase, Server};

type Labels = Vec<(&'static str, String)>;

pub(crate) struct Metrics {
    pub unauthenticated: Counter,
    requests: Family<Labels, Counter>,
    rows: Family<Labels, Counter>,
    query_seconds: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        let (unauthenticated, requests, rows) = Default::default();
        Self {
            unauthenticated,
            requests,
            rows,
            query_seconds: Histogram::new(exponential_buckets(0.001, 4.0, 10)),
        }
    }
}

/// The library writes a label's value as it is.
fn labels(pairs: &[(&'static str, &str)]) -> Labels {
    pairs.iter().map(|(name, value)| (*name, value.replace(['"', '\\', '\n'], "_"))).collect()
}

impl Metrics {
    pub(super) fn observe(&self, entry: &Entry, failure: Option<&Status>) {
        let action = ("action", entry.action);
        let request = labels(&[action, ("protocol", entry.caller.protocol), ("status", outcome(failure))]);
        self.requests.get_or_create(&request).inc();
        self.rows.get_or_create(&labels(&[action])).inc_by(entry.progress.rows());
        if entry.action == "query" {
            self.query_seconds.observe(entry.started.elapsed().as_secs_f64());
        }
    }

    pub fn render(&self, server: &Server) -> Result<String> {
        let mut registry = Registry::with_prefix("weir");
        registry.register("requests", "Queries and ingests that have ended", self.requests.clone());
        registry.register("rows", "Rows that they sent or took", self.rows.clone());
        registry.register("query_seconds", "From a query's arrival to its end", self.query_seconds.clone());
        registry.register("unauthenticated", "Requests without a valid token", self.unauthenticated.clone());
        let running: Gauge = Gauge::default();
        running.set(server.queries.running() as i64);
        registry.register("queries_running", "Queries that have their turn", running);
        stored(&mut registry, server)?;
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .map_err(|error| Error::Internal(error.to_string()))?;
        Ok(text)
    }
}

fn stored(registry: &mut Registry, server: &Server) -> Result<()> {
    let mut gauge = |name: &str, help: &str| {
        let family = Family::<Labels, Gauge>::default();
        registry.register(name, help, family.clone());
        move |pairs: &[(&'static str, &str)], value: u64| {
            family.get_or_create(&labels(pairs)).set(value as i64);
        }
    };
    let up = gauge("pipeline_up", "Whether this server is following the pipeline");
    let epoch = gauge("pipeline_epoch", "The newest commit");
    let committed = gauge("pipeline_commit_timestamp_seconds", "When that was made");
    let rejects = gauge("pipeline_rejects", "Rejected records that stand");
    let records = gauge("source_records", "Records read since the pipeline began");
    let lag = gauge("source_lag", "Input that waits");
    let waiting = gauge("sink_waiting_bytes", "Committed rows that a sink has yet to take");
    let (rows, bytes) = (gauge("table_rows", "Rows that stand"), gauge("table_bytes", "Size on disk"));
    for (name, phase) in server.pipelines.phases() {
        up(&[("pipeline", &name)], matches!(phase, Phase::Following(_)).into());
    }
    for manifest in server.store.snapshot()?.manifests() {
        let pipeline = ("pipeline", manifest.pipeline.as_str());
        epoch(&[pipeline], manifest.epoch);
        committed(&[pipeline], manifest.committed_at.timestamp() as u64);
        rejects(&[pipeline], manifest.standing_rejects());
        for (source, counts) in manifest.source_counts() {
            records(&[pipeline, ("source", source)], counts.records);
        }
        for (table, standing, size) in manifest.table_sizes() {
            rows(&[("table", table)], standing);
            bytes(&[("table", table)], size);
        }
        let status = run::Status::of(&server.store, &manifest.pipeline);
        for (source, status) in &status.sources {
            match status.lag {
                Some(Lag::Bytes(bytes)) => lag(&[pipeline, ("source", source), ("unit", "bytes")], bytes),
                Some(Lag::Records(count)) => lag(&[pipeline, ("source", source), ("unit", "records")], count),
                None => {}
            }
        }
        status
            .sinks
            .iter()
            .for_each(|(sink, status)| waiting(&[pipeline, ("sink", sink)], status.waiting_bytes));
    }
    Ok(())
}
