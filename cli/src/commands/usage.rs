//! `usage`.

use weir_engine::config::{ConfigPath, Zone};
use weir_engine::output::Format;
use weir_engine::store::Snapshot;
use weir_engine::{Principal, Problem, Result, Tally};
use weir_server::report::{Report, Request};

use crate::arguments::{Common, Usage};
use crate::printing::{self, RowPrinter, note};
use crate::{Exit, progress};

pub async fn usage(common: &Common, usage: Usage) -> Result<Exit> {
    let Usage { paths, by, since, until, filter, time_zone, rows } = usage;
    let paths = if paths.is_empty() { weir_server::agent_logs::find()? } else { paths };
    if let Some(output) = rows
        .output
        .as_ref()
        .filter(|output| output.exists() && paths.iter().any(|path| ConfigPath::new(path).covers(output)))
    {
        let problem =
            Problem::new(format!("{} is among the logs, and would be overwritten", output.display()));
        return Err(problem.help("give --output another name").into());
    }
    let zone = time_zone.unwrap_or_else(local_zone);
    let request = Request { paths, by, since, until, filter, zone, total: rows.format()? == Format::Table };
    let engine = common.engine(None)?;
    let session = engine.session(&Principal::local(), Snapshot::default())?;
    let tally = Tally::of(&session.task_ctx());
    let report = Report::start(&engine, &session, request).await?;
    let job = async {
        let mut printer = RowPrinter::new(&rows, report.schema())?;
        let findings = report.finish(|batch| printer.write(batch)).await?;
        printer.finish()?;

        let totals = tally.totals();
        printing::troubles(&totals);
        note(printing::input(&totals.overall()));
        findings.iter().for_each(|found| note(printing::finding(found)));
        let lacks_costs = findings.iter().any(|found| found.incomplete);
        if lacks_costs {
            note(
                "See why with: --by model,price_source --where \"cost IS NULL\". Rates and aliases go in weir.yaml.",
            );
        }
        Ok(if lacks_costs || totals.overall().rejected > 0 { Exit::Incomplete } else { Exit::Done })
    };
    progress::watch(Tally::of(&session.task_ctx()), job).await
}

/// `TZ` if it names a zone, or else the system's, or else UTC.
fn local_zone() -> Zone {
    let names = std::env::var("TZ").into_iter().chain(iana_time_zone::get_timezone());
    names.filter_map(|name| name.trim_start_matches(':').parse().ok()).next().unwrap_or_default()
}
