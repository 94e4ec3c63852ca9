//! The `stripe` sink: the export, run whenever a table has changed.

use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::Mutex;
use weir_engine::config::Duration;
use weir_engine::{Delivery, Engine, Error, Outflow, Result, Sink, SinkConfig, Takes};

use super::{Request, StripeConnection, export};

const EVERY: std::time::Duration = std::time::Duration::from_mins(15);

/// Sinks share one journal, whose lock would turn the second away.
static TURN: Mutex<()> = Mutex::const_new(());

/// Sends Stripe what its meters' totals have grown by, when the input changes. Totals come from the stored tables.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StripeSink {
    /// A `stripe` connection of `weir.yaml`.
    connection: String,
    /// Which of its `events` to send. The default is all.
    #[serde(default)]
    events: Vec<String>,
    /// While followed, the time between sends. The default is 15m. Other runs send once, at their end.
    every: Option<Duration>,
}

impl SinkConfig for StripeSink {
    const TYPE: &'static str = "stripe";

    fn build(self, input: Outflow<'_>) -> Result<Arc<dyn Sink>> {
        let Self { connection, events, every } = self;
        let events =
            StripeConnection::named(input.engine, &connection, &events)?.events.into_keys().collect();
        Ok(Arc::new(Exporter {
            engine: input.engine.clone(),
            request: Request { connection, events, ..Request::default() },
            every: every.map_or(EVERY, |every| every.0),
        }))
    }
}

struct Exporter {
    engine: Engine,
    request: Request,
    every: std::time::Duration,
}

#[async_trait]
impl Sink for Exporter {
    fn fingerprint(&self) -> String {
        format!("{} to `{}`", self.request.events.join(", "), self.request.connection)
    }

    /// The journal knows what was sent, so a table that is rebuilt doubles nothing.
    fn takes(&self) -> Takes {
        Takes::WholeTable
    }

    fn pause(&self) -> Option<std::time::Duration> {
        Some(self.every)
    }

    async fn publish(&self, delivery: Delivery) -> Result<()> {
        let _turn = TURN.lock().await;
        let report = export(&self.engine, &delivery.store, &self.request).await?;
        tracing::info!(events = report.sent.len(), "sent to Stripe");
        if report.unpriced > 0 {
            tracing::warn!(calls = report.unpriced, "Stripe's totals lack calls that have no cost");
        }
        let troubles: Vec<String> = report.failure().into_iter().chain(report.question()).collect();
        if troubles.is_empty() { Ok(()) } else { Err(Error::Refused(troubles.join("\n"))) }
    }
}
