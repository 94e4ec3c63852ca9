//! OTLP JSON traces with GenAI or OpenInference attributes.

use std::borrow::Cow;

use base64::Engine;
use weir_engine::events::{EventTable, id_scope, kind};

use super::rows::{Call, Labels, Rows, Tags, ToolOutput, precedence};
use super::telemetry::{Signal, check_item};
use super::tokens::{Tokens, Writer};
use super::usage::{Count, Usage};
use super::{Fault, Outcome, names};
use crate::json::Json;

pub struct Attributes<'a>(pub Vec<(Cow<'a, str>, Json<'a>)>);

impl<'a> Attributes<'a> {
    pub fn of(list: Json<'a>) -> Self {
        let attribute = |item: Json<'a>| {
            let [key, typed] = item.fields(["key", "value"]);
            (key.text(), Self::untag(typed))
        };
        Self(list.items().into_iter().map(attribute).collect())
    }

    /// What is inside `{"stringValue": …}` and its like.
    pub fn untag(typed: Json<'a>) -> Json<'a> {
        let mut value = Json::NULL;
        typed.each_member(|_, inner| value = inner);
        value
    }

    /// The service, then the user.
    pub fn tags(&self, resource: &Self) -> [(&'static str, Json<'a>); 2] {
        let either = |keys: &[&str]| self.first(keys).or(resource.first(keys));
        [("service", either(&["service.name"])), ("user", either(&["user.id", "enduser.id"]))]
    }

    pub fn labels(&self, resource: &Self, time: Option<i64>, pairs: &'a [(&'a str, Json<'a>)]) -> Labels<'a> {
        let either = |keys: &[&str]| self.first(keys).or(resource.first(keys));
        Labels {
            time,
            account: either(&[
                "account.id",
                "tenant.id",
                "customer.id",
                "organization.id",
                "user.id",
                "enduser.id",
            ]),
            project: either(&["openinference.project.name", "project.name"]),
            session: either(&["gen_ai.conversation.id", "session.id"]),
            tags: Tags { written: Json::NULL, pairs },
        }
    }

    /// The value of the first of `keys` that is set.
    fn first(&self, keys: &[&str]) -> Json<'a> {
        let value = |key: &&str| self.0.iter().find(|(name, value)| name == key && !value.is_blank());
        keys.iter().find_map(value).map_or(Json::NULL, |(_, value)| *value)
    }

    fn usage(&self) -> Usage<'a> {
        let mut usage = Usage::default();
        for (key, value) in &self.0 {
            let prefixes = ["gen_ai.usage.", "llm.token_count.", "llm.usage."];
            let name = match prefixes.iter().find_map(|prefix| key.strip_prefix(prefix)).unwrap_or_default() {
                "input_tokens" | "prompt_tokens" | "prompt" => Count::Input,
                "output_tokens" | "completion_tokens" | "completion" => Count::Output,
                "total_tokens" | "total" => Count::Total,
                "cache_read.input_tokens"
                | "cache_read_input_tokens"
                | "cache_read_tokens"
                | "cached_tokens"
                | "input_tokens.cached"
                | "details.cache_read_tokens"
                | "prompt_details.cache_read" => Count::Cached,
                "cache_creation.input_tokens"
                | "cache_creation_input_tokens"
                | "cache_write.input_tokens"
                | "cache_write_input_tokens"
                | "cache_write_tokens"
                | "details.cache_write_tokens"
                | "prompt_details.cache_write" => Count::Written,
                "reasoning.output_tokens"
                | "reasoning_tokens"
                | "output_tokens.reasoning"
                | "details.reasoning_tokens"
                | "completion_details.reasoning" => Count::Reasoning,
                "prompt_details.audio" => Count::InputAudio,
                "completion_details.audio" => Count::OutputAudio,
                _ => continue,
            };
            usage.set(name, *value);
        }
        // A span's cache counts are within its input unless the numbers say otherwise.
        if usage.is_reported() {
            usage.raise(Count::Cached, 0);
        }
        usage
    }
}

/// `None` if the record is not an export of spans after all.
pub fn decode(export: Json, rows: &mut Rows) -> Option<Result<Outcome, Fault>> {
    let groups = Signal::Traces.groups(export)?.into_iter();
    let groups: Vec<_> =
        groups.map(|group| (Attributes::of(group.resource.get("attributes")), group.items.items())).collect();
    if groups.iter().all(|(_, spans)| spans.is_empty()) {
        return None;
    }
    let spans = groups.iter().flat_map(|(resource, spans)| spans.iter().map(move |span| (resource, *span)));
    Some(rows.each("span", spans, |(resource, span), rows| {
        decode_span(span, resource, rows).map(|()| rows.outcome())
    }))
}

/// OTLP JSON writes ids in hex; a generic protobuf printer writes them in base64.
pub fn hex_id(id: Json, bytes: usize) -> Option<String> {
    let id = id.filled()?;
    let hex = match base64::engine::general_purpose::STANDARD.decode(&*id) {
        Ok(raw) if raw.len() == bytes && id.ends_with('=') => {
            raw.iter().map(|byte| format!("{byte:02x}")).collect()
        }
        _ => format!("{:0>width$}", id.to_ascii_lowercase(), width = bytes * 2),
    };
    hex.bytes().any(|digit| digit != b'0').then_some(hex)
}

fn decode_span(span: Json, resource: &Attributes, rows: &mut Rows) -> Result<(), Fault> {
    check_item(span)?;
    #[rustfmt::skip]
    let [attributes, status, spellings @ ..] = span.fields([
        "attributes", "status", "traceId", "trace_id", "spanId", "span_id", "parentSpanId", "parent_span_id",
        "startTimeUnixNano", "start_time_unix_nano", "endTimeUnixNano", "end_time_unix_nano",
    ]);
    let [trace, own, parent, start, end] =
        std::array::from_fn(|index| spellings[2 * index].or(spellings[2 * index + 1]));
    let (trace, own, parent) = (hex_id(trace, 16), hex_id(own, 8), hex_id(parent, 8));
    let span_key = trace.as_ref().zip(own.as_ref()).map(|(trace, own)| format!("{trace}:{own}"));
    let attributes = Attributes::of(attributes);
    let pairs = attributes.tags(resource);
    let labels =
        |rows: &Rows, time: Json| rows.time(time).map(|time| attributes.labels(resource, time, &pairs));
    let open_kind = attributes.first(&["openinference.span.kind"]);
    let dialect = if open_kind.is_null() { "otel_genai" } else { "openinference" };

    if rows.wants(EventTable::ToolOutputs)
        && (open_kind.written() == "TOOL"
            || attributes.first(&["gen_ai.operation.name"]).written() == "execute_tool")
    {
        rows.tool_output(&ToolOutput {
            id: attributes
                .first(&["gen_ai.tool.call.id", "tool_call.id", "tool.id"])
                .or(span_key.as_deref().into()),
            labels: labels(rows, end.or(start))?,
            tool: attributes.first(&["gen_ai.tool.name", "tool.name"]),
            arguments: attributes.first(&[
                "gen_ai.tool.call.arguments",
                "gcp.vertex.agent.tool_call_args",
                "input.value",
            ]),
            output: attributes.first(&[
                "gen_ai.tool.call.result",
                "gcp.vertex.agent.tool_response",
                "output.value",
            ]),
            is_error: match status.get("code").written() {
                "2" | "STATUS_CODE_ERROR" => Some(true),
                "1" | "STATUS_CODE_OK" => Some(false),
                _ => None,
            },
            dialect,
        });
    }
    if !rows.wants(EventTable::ModelCalls) {
        return Ok(());
    }
    let link = Call {
        trace: trace.as_deref(),
        span: own.as_deref(),
        parent: parent.as_deref(),
        kind: kind::LINK,
        ..Call::new(dialect)
    };
    let usage = attributes.usage();
    if !usage.is_reported() {
        if parent.is_some() && span_key.is_some() {
            rows.call(&link);
        }
        return Ok(());
    }

    let model = names::model(attributes.first(&[
        "gen_ai.response.model",
        "llm.model_name",
        "gen_ai.request.model",
        "embedding.model_name",
    ]));
    let stated = attributes.first(&["gen_ai.provider.name", "llm.provider", "gen_ai.system", "llm.system"]);
    let provider =
        names::provider_of_address(&attributes.first(&["server.address", "gen_ai.openai.api_base"]).text())
            .or_else(|| names::instrumented_provider(stated, model.as_deref()))
            .or(rows.settings.provider.as_deref())
            .or_else(|| names::provider_of_model(model.as_deref()?));
    let response_id = attributes.first(&["gen_ai.response.id"]);
    let (id, id_scope) = match names::response_scope(response_id, provider) {
        Some(scope) => (response_id, Some(scope)),
        None => (span_key.as_deref().into(), span_key.as_ref().map(|_| id_scope::SOURCE)),
    };
    let labels = labels(rows, start)?;
    let texts =
        ["gen_ai.input.messages", "gen_ai.output.messages"].map(|key| attributes.first(&[key]).text());
    let [request, response] = texts.each_ref().map(|text| Json::parse(text).unwrap_or_default());
    rows.call(&Call {
        id,
        id_scope,
        labels,
        provider: provider.map(Into::into),
        tokens: Tokens::reconcile(&usage, Writer { provider, model: model.as_deref(), is_span: true })?,
        model,
        tier: names::tier(
            attributes.first(&["openai.response.service_tier", "gen_ai.openai.response.service_tier"]),
        ),
        latency_ms: rows.time(end).ok().flatten().zip(labels.time).map(|(end, start)| (end - start) / 1000),
        precedence: precedence::SPAN,
        kind: kind::SPAN,
        request,
        response,
        ..link
    });
    Ok(())
}
