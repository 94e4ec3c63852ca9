//! The `http` source: JSON Lines, JSON and CloudEvents, pushed by clients.

mod cloud_events;
mod split;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use datafusion::prelude::SessionContext;
use serde_json::json;
use weir_engine::config::OneOrMany;
use weir_engine::push_log::Batch;
use weir_engine::{Problem, Result, Source, SourceConfig};

use crate::push::{Address, Allowance, Protocol, PushSource, Receipt, Refusal, media_type, with_listening};

with_listening! {
    /// Takes JSON Lines, JSON and CloudEvents that clients POST, while the pipeline is followed.
    pub struct HttpSource {
        /// A port on loopback, or an address such as `0.0.0.0:4380`. The default is 4380.
        listen: Option<OneOrMany<Address>>,
        /// Where clients POST, which tells apart the sources on one address. The default is `/`.
        path: Option<String>,
        #[serde(skip)]
        test_records: Option<PathBuf>,
    }
}

#[async_trait]
impl SourceConfig for HttpSource {
    const TYPE: &'static str = "http";

    async fn build(self, name: &str, session: &SessionContext) -> Result<Arc<dyn Source>> {
        let format = self.decoding().build(name, session)?;
        let listening = self.listening(&[4380])?;
        let path = self.path.as_deref().unwrap_or("/");
        if !path.starts_with('/') || !path.chars().all(|c| c.is_ascii_alphanumeric() || "/-_.~".contains(c)) {
            let problem = Problem::new("a path starts with `/`, and holds letters, digits and `/-_.~`");
            return Err(problem.under("path").into());
        }
        let protocol = Arc::new(Json { path: path.trim_end_matches('/').to_owned() });
        Ok(match &self.test_records {
            Some(records) => format.test_source(records),
            None => Arc::new(PushSource::new(name, format, protocol, listening)),
        })
    }

    fn for_test(self, records: &Path) -> Self {
        Self { test_records: Some(records.to_owned()), ..self }
    }
}

struct Json {
    path: String,
}

impl Protocol for Json {
    fn serves(&self, path: &str) -> bool {
        path.trim_end_matches('/') == self.path
    }

    fn records(&self, headers: &HeaderMap, body: &[u8], _: &mut Allowance) -> Result<Batch, Refusal> {
        let media = media_type(headers);
        let is_structured = media.starts_with("application/cloudevents");
        let mut batch = Batch::default();
        if !is_structured && headers.contains_key("ce-specversion") {
            batch.push(&cloud_events::from_binary_mode(headers, &media, body));
        } else if (is_structured && !media.ends_with("+json"))
            || media.starts_with("multipart/")
            || ["protobuf", "grpc", "csv"].iter().any(|other| media.contains(other))
        {
            return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "send JSON, or JSON Lines"));
        } else if body.starts_with(&[0x1f, 0x8b]) {
            return Err(Refusal::bad("the body is compressed, but `Content-Encoding: gzip` is missing"));
        } else {
            batch = split::records(body)?;
        }
        Ok(batch)
    }

    fn answer(&self, _: &HeaderMap, outcome: Result<Receipt, Refusal>) -> Response {
        answer(outcome)
    }
}

pub fn answer(outcome: Result<Receipt, Refusal>) -> Response {
    let (status, body) = match outcome {
        Ok(Receipt { records, repeated }) => {
            (StatusCode::OK, json!({"accepted": records, "repeated": repeated}))
        }
        Err(Refusal(status, message)) => (status, json!({"error": message})),
    };
    (status, [(header::CONTENT_TYPE, "application/json")], format!("{body}\n")).into_response()
}
