//! `status`.

use std::path::Path;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use chrono::{DateTime, Utc};
use datafusion::common::ScalarValue;
use datafusion::prelude::SessionContext;
use indicatif::HumanBytes;
use weir_engine::pipeline::Pipeline;
use weir_engine::run::Status;
use weir_engine::store::Manifest;
use weir_engine::{Lag, Principal, Problem, Result};

use crate::Exit;
use crate::arguments::Common;
use crate::printing::{self, count, note, tame};

const CAUSES: &str = "SELECT count(*) AS n, cause, first_value(origin || ':' || line ORDER BY origin, line) \
                      FROM rejects WHERE pipeline = $1 GROUP BY cause ORDER BY n DESC, cause LIMIT 5";

pub async fn status(common: &Common, only: Option<&str>) -> Result<Exit> {
    let store = common.store(only.map(Path::new).filter(|path| path.is_file()))?;
    let snapshot = store.snapshot()?;
    let mut manifests: Vec<Manifest> = snapshot.manifests().filter(|m| !m.is_journal()).cloned().collect();
    if manifests.is_empty() {
        note(format!("No pipeline has run in {}.", store.root().display()));
        return Ok(Exit::Done);
    }
    if let Some(only) = only {
        let name = if Path::new(only).is_file() {
            Pipeline::read(only.as_ref(), &[])?.name
        } else {
            only.to_owned()
        };
        let unknown = Problem::new(format!("`{name}` has not run in {}", store.root().display()));
        let unknown = unknown.suggest(&name, manifests.iter().map(|manifest| &manifest.pipeline));
        manifests = vec![manifests.into_iter().find(|manifest| manifest.pipeline == name).ok_or(unknown)?];
    }
    let session = common.engine(None)?.session(&Principal::local(), snapshot)?;
    for manifest in &manifests {
        describe(manifest, &Status::of(&store, &manifest.pipeline), &session).await?;
    }
    Ok(Exit::Done)
}

async fn describe(manifest: &Manifest, status: &Status, session: &SessionContext) -> Result<()> {
    let line = |text: String| printing::line(tame(&text));
    let (time, state) =
        (|time: DateTime<Utc>| time.format("%F %T UTC"), if status.running { "running" } else { "stopped" });
    line(format!(
        "{}: {state}, epoch {}, committed {}",
        manifest.pipeline,
        manifest.epoch,
        time(manifest.committed_at)
    ))?;
    let nothing = weir_engine::Counts::default();
    let mut sources: std::collections::BTreeMap<_, _> =
        status.sources.keys().map(|source| (source.as_str(), &nothing)).collect();
    sources.extend(manifest.source_counts());
    for (source, counts) in sources {
        line(format!("  source {source}: {} read, {}", HumanBytes(counts.bytes), printing::input(counts)))?;
        let Some(live) = status.sources.get(source).filter(|_| status.running) else { continue };
        let lag = match live.lag {
            Some(Lag::Bytes(bytes)) => HumanBytes(bytes).to_string(),
            Some(Lag::Records(records)) => count(records, "record"),
            None => "unknown".to_owned(),
        };
        line(format!("    {} a second, lag {lag}", count(live.records_per_second(), "record")))?;
    }
    for (step, watermark) in manifest.watermarks() {
        line(format!("  step {step}: watermark {}", time(watermark)))?;
    }
    for (sink, live) in &status.sinks {
        let holds = if status.held_by.as_ref() == Some(sink) { ", which has paused the sources" } else { "" };
        let failing = live.error.as_ref().map(|error| format!("; failing: {error}")).unwrap_or_default();
        line(format!("  sink {sink}: {} waiting{holds}{failing}", HumanBytes(live.waiting_bytes)))?;
    }
    if let Some((at, error)) = &status.last_error {
        line(format!("  last error, at {}: {error}", time(*at)))?;
    }
    for (table, rows, bytes) in manifest.table_sizes() {
        line(format!("  table {table}: {}, {}", count(rows, "row"), HumanBytes(bytes)))?;
    }
    for (table, found) in manifest.findings() {
        line(format!("  {table}: {}", printing::finding(found)))?;
    }
    line(format!("  rejects: {}", count(manifest.standing_rejects(), "record")))?;
    let causes =
        session.sql(CAUSES).await?.with_param_values(vec![ScalarValue::from(manifest.pipeline.as_str())])?;
    for batch in causes.collect().await? {
        let (records, causes) =
            (batch.column(0).as_primitive::<Int64Type>(), batch.column(1).as_string_view());
        for (row, first) in weir_engine::output::cell_texts(batch.column(2))?.into_iter().enumerate() {
            line(format!(
                "    {} × {} (first at {})",
                records.value(row),
                causes.value(row),
                first.unwrap_or_default()
            ))?;
        }
    }
    Ok(())
}
