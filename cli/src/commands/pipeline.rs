//! `init`, `check`, `test` and `run`.

use std::path::Path;
use std::time::Instant;

use futures::StreamExt;
use futures::stream::FuturesOrdered;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use weir_engine::pipeline::run_tests;
use weir_engine::run::{Mode, Run, Summary};
use weir_engine::{Principal, Problem, Result};
use weir_server::shipped;

use crate::arguments::{Common, PipelineFile};
use crate::printing::{self, count, line, note};
use crate::{Exit, progress};

pub fn init(name: Option<&str>) -> Result<Exit> {
    let Some(name) = name else {
        for name in shipped::names() {
            line(format!("{name}: {}", shipped::pipeline(name, &[])?.description().unwrap_or_default()))?;
        }
        note("Write one into this folder with: weir init NAME");
        return Ok(Exit::Done);
    };
    let (written, spare) = (shipped::init(name)?, shipped::spare_settings(name));
    written.iter().for_each(|path| note(format!("wrote {}", path.display())));
    if written.contains(&spare) {
        note(format!("weir.yaml was left as it is; copy what it lacks from {}", spare.display()));
    }
    note(format!("Next: weir run {name}.yaml"));
    Ok(Exit::Done)
}

pub async fn check(common: &Common, file: &PipelineFile, mermaid: bool, follow: bool) -> Result<Exit> {
    let (engine, mut pipeline) = (common.engine(Some(&file.path))?, file.read()?);
    pipeline.following = follow;
    let session = engine
        .session(&Principal::local(), common.store(Some(&file.path))?.snapshot_beside(&pipeline.name)?)?;
    let graph = pipeline.plan(&engine, session).await?;
    weir_engine::run::check(&pipeline, &graph)?;
    match mermaid {
        true => line(graph.mermaid())?,
        false => line(format!("{} is valid", file.path.display()))?,
    }
    Ok(Exit::Done)
}

/// Tries every connection at once, and prints a line for each.
pub async fn connect(common: &Common, pipeline: Option<&Path>) -> Result<Exit> {
    let engine = &common.engine(pipeline)?;
    let probe = |(name, kind)| async move {
        let outcome = async { (engine.connector(name)?.probe)(engine, name).await };
        (name, kind, outcome.await)
    };
    let mut outcomes: FuturesOrdered<_> = engine.connections().map(probe).collect();
    if outcomes.is_empty() {
        let problem = Problem::new("there are no connections to try");
        return Err(problem.help("name them under `connections` in weir.yaml, or give --config").into());
    }
    let mut exit = Exit::Done;
    while let Some((name, kind, outcome)) = outcomes.next().await {
        let (verdict, detail) = match outcome {
            Ok(found) => ("ok    ", found),
            Err(error) => {
                exit = Exit::Failed;
                ("FAILED", error.to_string().replace("\n  help:", ";"))
            }
        };
        line(format!(
            "{verdict} {name} ({kind}): {}",
            printing::tame(detail.trim_start_matches("connection: "))
        ))?;
    }
    Ok(exit)
}

pub async fn test(common: &Common, file: &PipelineFile) -> Result<Exit> {
    let results = run_tests(&common.engine(Some(&file.path))?, &file.read()?).await?;
    if results.is_empty() {
        let problem = Problem::new(format!("{} has no tests", file.path.display()));
        return Err(problem.help("add some under `tests`; `weir init metering` shows how").into());
    }
    for result in &results {
        line(format!("{} {}", if result.differences.is_empty() { "ok    " } else { "FAILED" }, result.name))?;
        result.differences.iter().try_for_each(|difference| line(format!("         {difference}")))?;
    }
    let failed = results.iter().filter(|result| !result.differences.is_empty()).count();
    line(format!("{} passed, {failed} failed", results.len() - failed))?;
    Ok(if failed == 0 { Exit::Done } else { Exit::Failed })
}

pub async fn run(common: &Common, file: &PipelineFile, mode: Mode, follow: bool) -> Result<Exit> {
    let started = Instant::now();
    start_logging(common.log.unwrap_or(if follow { LevelFilter::INFO } else { LevelFilter::ERROR }));
    let stop = follow.then(progress::stop_on_signal).transpose()?;
    let mut pipeline = file.read()?;
    pipeline.following = follow;
    let run =
        Run::start(&common.engine(Some(&file.path))?, &common.store(Some(&file.path))?, &pipeline, mode)
            .await?;
    if let Some(stop) = stop {
        // A clean stop is a success to a supervisor, whatever was rejected on the way.
        summarise(&run.follow(stop, drop).await?, started);
        return Ok(Exit::Done);
    }
    let tally = run.tally();
    let job = async {
        let summary = run.finish().await?;
        progress::hide();
        summarise(&summary, started);
        Ok(if summary.is_incomplete() { Exit::Incomplete } else { Exit::Done })
    };
    progress::watch(tally, job).await
}

/// Libraries' logs are left out: they may quote what they were given.
pub fn start_logging(level: LevelFilter) {
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    tracing_subscriber::registry()
        .with(lines.log_internal_errors(false))
        .with(Targets::new().with_target("weir", level))
        .init();
}

fn summarise(summary: &Summary, started: Instant) {
    printing::troubles(&summary.totals);
    match summary.epochs {
        0 => note(format!("{}: nothing new", summary.pipeline)),
        epochs => note(format!(
            "{}: {} in {:.2} s",
            summary.pipeline,
            count(epochs, "epoch"),
            started.elapsed().as_secs_f64()
        )),
    }
    for (source, counts) in &summary.totals.sources {
        note(format!("  source {source}: {}", printing::input(counts)));
    }
    for (sink, written, standing) in &summary.sinks {
        let total = standing.map(|rows| format!(", {} in all", count(rows, "row"))).unwrap_or_default();
        note(format!("  sink {sink}: {} written{total}", count(*written, "row")));
    }
    for (table, found) in &summary.findings {
        note(format!("  {table}: {}", printing::finding(found)));
    }
    if summary.totals.overall().rejected > 0 {
        note("See every reject with: weir sql \"SELECT * FROM rejects\"");
    }
}
