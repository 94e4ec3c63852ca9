//! `--follow`: an epoch at every tick that finds input, until the run is told to stop.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::epoch::Input;
use super::{Run, Summary};
use crate::pipeline::Origin;
use crate::{Error, Lag, Result, Source, clock};

type Sources = Vec<(String, Arc<dyn Source>)>;

/// How long a stopping run waits for its sinks. What they miss is delivered by the next run.
const SINK_GRACE: Duration = Duration::from_secs(10);

impl Run {
    /// Once `stop` turns true, the epoch in progress is committed and the run ends. `opened` is given
    /// the sources once they take input.
    pub async fn follow(
        mut self,
        stop: watch::Receiver<bool>,
        opened: impl FnOnce(Sources),
    ) -> Result<Summary> {
        let outcome = self.keep_going(stop, opened).await;
        self.end(outcome).await
    }

    async fn keep_going(
        &mut self,
        mut stop: watch::Receiver<bool>,
        opened: impl FnOnce(Sources),
    ) -> Result<()> {
        let scratch = self.begin().await?;
        let sources = self.sources().filter_map(|(name, _)| match &self.graph.tables[name].origin {
            Origin::Source(source) => Some((name.to_owned(), Arc::clone(source))),
            Origin::Step(_) => None,
        });
        opened(sources.collect());
        tracing::info!(pipeline = self.graph.name, epoch = self.state.epoch, "following");
        let mut is_due = self.is_outdated();
        while !*stop.borrow() {
            let next_tick = Instant::now() + self.graph.epoch_interval;
            let is_behind = match self.tick(is_due, scratch.path()).await {
                Ok(is_behind) => {
                    is_due = false;
                    is_behind
                }
                Err(error @ Error::Unavailable(_)) => {
                    self.board.failed(&error);
                    false
                }
                Err(error) => return Err(error),
            };
            self.board.save(false);
            if !is_behind {
                tokio::time::timeout_at(next_tick, stop.changed()).await.ok();
            }
        }
        tracing::info!(pipeline = self.graph.name, epoch = self.state.epoch, "stopping");
        for (_, source) in self.sources() {
            source.close().await;
        }
        if let Err(error) = self.publishers.finish(Some(SINK_GRACE)).await {
            self.tally.warn(error.to_string());
        }
        Ok(())
    }

    /// Returns whether a full epoch's input is waiting, so that the next should start at once.
    async fn tick(&mut self, is_due: bool, scratch: &Path) -> Result<bool> {
        self.settle()?;
        let held_by = self.publishers.fullest(&self.state, self.graph.backlog_limit);
        self.board.held_by(held_by.clone());
        // While sources are held back they would look idle, so no window may close by the clock either.
        if held_by.is_some() {
            self.lose_sight();
            return Ok(false);
        }
        let (portions, unavailable) = self.take_portions(true, scratch).await?;
        if !portions.is_empty() || is_due || (unavailable.is_none() && self.is_woken()) {
            self.run_epoch(Input::New(&portions)).await?;
        } else if self.upkeep.has_results() {
            self.commit(self.state.clone())?;
        }
        self.start_upkeep()?;
        unavailable.inspect(|error| self.board.failed(error));
        let is_full = |name: &str| {
            portions.get(name).is_some_and(|portion| portion.bytes >= self.epoch_bytes(name) / 2)
        };
        let is_drained = |lag| matches!(lag, Some(Lag::Bytes(0) | Lag::Records(0)));
        Ok(self.sources().any(|(name, source)| is_full(name) && !is_drained(source.lag())))
    }

    /// Whether a step asked for an epoch by now.
    fn is_woken(&self) -> bool {
        let clocks = self.layout.0.keys().filter(|name| name.ends_with(clock::SUFFIX));
        let files =
            clocks.filter_map(|name| self.state.histories.get(name)).flat_map(|history| &history.files);
        let now = chrono::Utc::now().timestamp_micros();
        files.filter_map(|file| file.times.get(clock::WAKE_AT)).any(|(earliest, _)| *earliest <= now)
    }
}
