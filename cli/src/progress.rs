//! Shows how a long job is going, and stops it on Ctrl-C.

use std::io::IsTerminal;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use tokio::signal::unix::{SignalKind, signal};
use weir_engine::{Error, Result, Tally};

use crate::{Exit, printing};

const TICK: Duration = Duration::from_millis(250);
/// Where standard error is a log, a line this often is enough.
const LOG_EVERY: Duration = Duration::from_secs(10);

static BAR: LazyLock<ProgressBar> = LazyLock::new(|| {
    let style = ProgressStyle::with_template("{bar:30} {msg} ({elapsed})");
    ProgressBar::new(0).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
});

/// Takes the bar out of the way of results, for the rest of the job.
pub fn hide() {
    if !BAR.is_finished() {
        BAR.finish_and_clear();
    }
}

/// An interrupted job is dropped, which removes its temporary files and commits nothing.
pub async fn watch(tally: Arc<Tally>, job: impl Future<Output = Result<Exit>>) -> Result<Exit> {
    let display = tokio::spawn(show(tally));
    let outcome = tokio::select! {
        outcome = job => outcome,
        Ok(()) = tokio::signal::ctrl_c() => Ok(Exit::Interrupted),
    };
    display.abort();
    hide();
    outcome
}

/// Turns true on SIGINT or SIGTERM. A second signal ends the process at once, which is as safe as a crash.
pub fn stop_on_signal() -> Result<tokio::sync::watch::Receiver<bool>> {
    let listen = |kind| signal(kind).map_err(Error::at("listening for signals"));
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    let (stop, stopped) = tokio::sync::watch::channel(false);
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            if stop.send_replace(true) {
                std::process::exit(Exit::Interrupted as i32);
            }
        }
    });
    Ok(stopped)
}

async fn show(tally: Arc<Tally>) {
    let mut logged = Instant::now();
    tokio::time::sleep(TICK).await;
    loop {
        tokio::time::sleep(TICK).await;
        let totals = tally.totals();
        let (counts, expected) = (totals.overall(), totals.expected_bytes);
        let (read, records) = (HumanBytes(counts.bytes), printing::count(counts.records, "record"));
        let message = format!("{read} of {}, {records}, {} rejected", HumanBytes(expected), counts.rejected);
        if expected == 0 || BAR.is_finished() {
            continue;
        }
        if std::io::stderr().is_terminal() {
            BAR.set_length(expected);
            BAR.set_position(counts.bytes);
            BAR.set_message(message);
        } else if logged.elapsed() >= LOG_EVERY {
            logged = Instant::now();
            printing::note(message);
        }
    }
}
