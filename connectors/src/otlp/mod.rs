//! The `otlp` source: OpenTelemetry's protocol, over gRPC and over HTTP, on any of its ports.

mod answers;
mod export;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use datafusion::prelude::SessionContext;
use weir_engine::config::OneOrMany;
use weir_engine::events::EventTable;
use weir_engine::push_log::Batch;
use weir_engine::{Problem, Result, Source, SourceConfig};

use crate::dialects::Signal;
use crate::push::{Address, Allowance, Protocol, PushSource, Receipt, Refusal, media_type, with_listening};

with_listening! {
    /// Takes one OpenTelemetry signal, over gRPC and HTTP, while the pipeline is followed. `events` picks
    /// it: `logs`, `metrics`, or traces for `spans`, `model_calls` and `tool_outputs`.
    pub struct OtlpSource {
        /// Ports on loopback, or addresses such as `0.0.0.0:4317`. Sources may share them. The default is 4317 and 4318.
        listen: Option<OneOrMany<Address>>,
        #[serde(skip)]
        test_records: Option<PathBuf>,
    }
}

#[async_trait]
impl SourceConfig for OtlpSource {
    const TYPE: &'static str = "otlp";

    async fn build(self, name: &str, session: &SessionContext) -> Result<Arc<dyn Source>> {
        let signal = match self.events {
            Some(EventTable::Spans | EventTable::ModelCalls | EventTable::ToolOutputs) => Signal::Traces,
            Some(EventTable::Logs) => Signal::Logs,
            Some(EventTable::Metrics) => Signal::Metrics,
            Some(EventTable::UsageEvents) | None => {
                let problem =
                    Problem::new("an `otlp` source needs `events` to name what it keeps").under("events");
                return Err(problem
                    .help("choose from: spans, logs, metrics, model_calls, tool_outputs")
                    .into());
            }
        };
        if self.columns.is_some() {
            let problem =
                Problem::new("OTLP records are not flat, so `columns` cannot map them").under("columns");
            return Err(problem.help("use a `sql` step").into());
        }
        let format = self.decoding().build(name, session)?;
        let listening = self.listening(&[4317, 4318])?;
        Ok(match &self.test_records {
            Some(records) => format.test_source(records),
            None => Arc::new(PushSource::new(name, format, Arc::new(signal), listening)),
        })
    }

    fn for_test(self, records: &Path) -> Self {
        Self { test_records: Some(records.to_owned()), ..self }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Transport {
    Grpc,
    Protobuf,
    Json,
}

impl Transport {
    fn of(headers: &HeaderMap) -> Option<Self> {
        match media_type(headers).as_str() {
            "application/grpc" | "application/grpc+proto" => Some(Self::Grpc),
            "application/x-protobuf" | "application/protobuf" => Some(Self::Protobuf),
            "application/json" => Some(Self::Json),
            _ => None,
        }
    }
}

impl Protocol for Signal {
    fn serves(&self, path: &str) -> bool {
        let paths = match self {
            Self::Traces => ["/v1/traces", "/opentelemetry.proto.collector.trace.v1.TraceService/Export"],
            Self::Logs => ["/v1/logs", "/opentelemetry.proto.collector.logs.v1.LogsService/Export"],
            Self::Metrics => {
                ["/v1/metrics", "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export"]
            }
        };
        paths.contains(&path)
    }

    fn records(&self, headers: &HeaderMap, body: &[u8], allowance: &mut Allowance) -> Result<Batch, Refusal> {
        match Transport::of(headers) {
            Some(Transport::Json) => export::from_json(*self, body, allowance),
            Some(Transport::Protobuf) => export::from_protobuf(*self, body, allowance),
            Some(Transport::Grpc) => match body.split_first_chunk() {
                Some((&[compressed @ (0 | 1), a, b, c, d], message))
                    if u32::from_be_bytes([a, b, c, d]) as usize == message.len() =>
                {
                    let encoding = headers.get("grpc-encoding").filter(|_| compressed == 1);
                    export::from_protobuf(*self, &allowance.decompress(encoding, message)?, allowance)
                }
                _ => Err(Refusal::bad("the call does not hold exactly one message")),
            },
            None => Err(Refusal::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "the Content-Type must be application/x-protobuf or application/json",
            )),
        }
    }

    fn answer(&self, headers: &HeaderMap, outcome: Result<Receipt, Refusal>) -> Response {
        answers::answer(Transport::of(headers).unwrap_or(Transport::Json), outcome.err())
    }
}
