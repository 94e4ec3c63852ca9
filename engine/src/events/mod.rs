//! The event tables. Each column's description here is its entry in the manual.

mod telemetry;

use std::sync::{Arc, LazyLock};

use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef, TimeUnit};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::telemetry::{EMITTER, LOG, METRIC_POINT, SPAN};
use crate::money::MONEY;

/// The largest count one report may state. Nine million such calls still sum within 64 bits.
pub const MAX_COUNT: i64 = 1_000_000_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EventTable {
    ModelCalls,
    ToolOutputs,
    UsageEvents,
    Spans,
    Logs,
    Metrics,
}

impl EventTable {
    pub const ALL: [Self; 6] =
        [Self::ModelCalls, Self::ToolOutputs, Self::UsageEvents, Self::Spans, Self::Logs, Self::Metrics];

    pub fn name(self) -> &'static str {
        match self {
            Self::ModelCalls => "model_calls",
            Self::ToolOutputs => "tool_outputs",
            Self::UsageEvents => "usage_events",
            Self::Spans => "spans",
            Self::Logs => "logs",
            Self::Metrics => "metrics",
        }
    }

    /// Every table ends with the columns of [`ORIGIN`].
    pub fn columns(self) -> Vec<Column> {
        match self {
            Self::ModelCalls => [CALL, BUCKETS, SUBSETS, REPORT, LINEAGE, CONTENT, ORIGIN].concat(),
            Self::ToolOutputs => [TOOL_OUTPUT, ORIGIN].concat(),
            Self::UsageEvents => [USAGE_EVENT, ORIGIN].concat(),
            Self::Spans => [SPAN, EMITTER, ORIGIN].concat(),
            Self::Logs => [LOG, EMITTER, ORIGIN].concat(),
            Self::Metrics => [METRIC_POINT, EMITTER, ORIGIN].concat(),
        }
    }

    pub fn schema(self) -> SchemaRef {
        static SCHEMAS: LazyLock<[SchemaRef; 6]> =
            LazyLock::new(|| EventTable::ALL.map(|table| schema_of(&table.columns())));
        Arc::clone(&SCHEMAS[self as usize])
    }
}

/// Values of `id_scope`.
pub mod id_scope {
    pub const GLOBAL: &str = "global";
    pub const SOURCE: &str = "source";
}

/// Values of `kind`.
pub mod kind {
    pub const CALL: &str = "call";
    pub const SPAN: &str = "span";
    pub const LINK: &str = "link";
    pub const SNAPSHOT: &str = "snapshot";
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Type {
    Text,
    Integer,
    Decimal,
    Float,
    Time,
    Boolean,
    Tags,
}

impl Type {
    pub fn arrow(self) -> DataType {
        match self {
            Self::Text => DataType::Utf8View,
            Self::Integer => DataType::Int64,
            Self::Decimal => MONEY,
            Self::Float => DataType::Float64,
            Self::Time => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Self::Boolean => DataType::Boolean,
            Self::Tags => {
                let key = Field::new("key", DataType::Utf8, false);
                let value = Field::new("value", DataType::Utf8, true);
                let entry = DataType::Struct(Fields::from(vec![key, value]));
                DataType::Map(Arc::new(Field::new("entries", entry, false)), false)
            }
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Column {
    pub name: &'static str,
    pub holds: Type,
    pub description: &'static str,
}

pub const fn column(name: &'static str, holds: Type, description: &'static str) -> Column {
    Column { name, holds, description }
}

pub fn schema_of(columns: &[Column]) -> SchemaRef {
    let fields = columns.iter().map(|c| Field::new(c.name, c.holds.arrow(), true));
    Arc::new(Schema::new(fields.collect::<Fields>()))
}

use Type::{Boolean, Decimal, Integer, Tags, Text, Time};

#[rustfmt::skip]
pub const CALL: &[Column] = &[
    column("call_id", Text, "The call's id. Null when it has none, or only a weak one."),
    column("id_scope", Text, "`global` if a provider makes the id unique everywhere, `source` for any other id, null without one."),
    column("event_time", Time, "When the call ran. Null when no record says."),
    column("account", Text, "Who pays."),
    column("project", Text, "The project, or a coding agent's working directory."),
    column("session_id", Text, "The conversation."),
    column("provider", Text, "Who served and bills the call. Null when the record does not tell."),
    column("model", Text, "The model that answered."),
    column("service_tier", Text, "`batch`, `flex`, `priority`, `fast` and so on, in lower case. Null for the standard tier."),
    column("region", Text, "Where inference was pinned, such as `us`. Null for global."),
    column("latency_ms", Integer, "How long the call took."),
    column("tags", Tags, "Free labels: `tags['team']`."),
];

/// Disjoint buckets and their sum. All are null when a report states no usage.
#[rustfmt::skip]
pub const BUCKETS: &[Column] = &[
    column("input_tokens", Integer, "Prompt tokens neither read from nor written to a cache."),
    column("cache_read_tokens", Integer, "Prompt tokens read from a cache."),
    column("cache_write_tokens", Integer, "Prompt tokens written to a cache."),
    column("output_tokens", Integer, "Generated tokens, reasoning included."),
    column("total_tokens", Integer, "The sum of the four buckets. All five are null when no usage was reported."),
];

/// What else changes the price. Each is 0 when not reported.
#[rustfmt::skip]
pub const SUBSETS: &[Column] = &[
    column("reasoning_tokens", Integer, "The part of `output_tokens` spent on reasoning."),
    column("cache_write_1h_tokens", Integer, "The part of `cache_write_tokens` kept for an hour."),
    column("cache_write_12h_tokens", Integer, "The part of `cache_write_tokens` kept for twelve hours."),
    column("input_audio_tokens", Integer, "The audio part of `input_tokens`."),
    column("input_image_tokens", Integer, "The image part of `input_tokens`."),
    column("input_video_tokens", Integer, "The video part of `input_tokens`."),
    column("cache_read_audio_tokens", Integer, "The audio part of `cache_read_tokens`."),
    column("cache_read_image_tokens", Integer, "The image part of `cache_read_tokens`."),
    column("output_audio_tokens", Integer, "The audio part of `output_tokens`."),
    column("output_image_tokens", Integer, "The image part of `output_tokens`."),
    column("output_video_tokens", Integer, "The video part of `output_tokens`."),
    column("web_searches", Integer, "Web searches that the provider ran."),
    column("file_searches", Integer, "File searches that the provider ran."),
];

#[rustfmt::skip]
pub const REPORT: &[Column] = &[
    column("context_tokens", Integer, "The longest prompt of a call that sampled several times. Null otherwise."),
    column("stated_cost", Decimal, "What the provider or reseller says it charged, in US dollars."),
    column("dialect", Text, "The format that the record was recognised as."),
    column("precedence", Integer, "0 for a provider's own response, 1 for a copy of one, 2 for a gateway's log, 3 for a span. Within one input the lowest supplies the counts."),
];

#[rustfmt::skip]
pub const LINEAGE: &[Column] = &[
    column("kind", Text, "`call`; `span`; `snapshot`, which a forked session may replay; or `link`, a span that is no call and only connects a trace."),
    column("trace_id", Text, "A span's trace, or a digest of a snapshot's counters."),
    column("span_id", Text, "The span, or a snapshot's session."),
    column("parent_span_id", Text, "The span's parent, or the session that a snapshot's was forked from."),
];

#[rustfmt::skip]
pub const CONTENT: &[Column] = &[
    column("messages", Text, "The request's messages, as JSON."),
    column("tools", Text, "The request's tool definitions, as JSON."),
    column("response", Text, "The response, as JSON."),
];

#[rustfmt::skip]
const TOOL_OUTPUT: &[Column] = &[
    column("tool_call_id", Text, "The id of the tool call that this answers."),
    column("event_time", Time, "When the result was logged."),
    column("account", Text, "Who pays."),
    column("project", Text, "The project, or a coding agent's working directory."),
    column("session_id", Text, "The conversation."),
    column("tool", Text, "The tool's name."),
    column("arguments", Text, "The call's arguments, as JSON."),
    column("output", Text, "What the tool returned."),
    column("is_error", Boolean, "Whether the tool failed. Null when the log does not say."),
    column("tags", Tags, "Free labels."),
    column("dialect", Text, "The format that the record was recognised as."),
];

#[rustfmt::skip]
const USAGE_EVENT: &[Column] = &[
    column("event_id", Text, "The event's id, unique within `event_source`."),
    column("event_source", Text, "Who emitted the event."),
    column("event_time", Time, "When the usage occurred."),
    column("account", Text, "Who pays."),
    column("project", Text, "The project."),
    column("meter", Text, "What was used."),
    column("quantity", Decimal, "How much was used."),
    column("tags", Tags, "Free labels."),
];

#[rustfmt::skip]
pub const ORIGIN: &[Column] = &[
    column("origin", Text, "The file that held the record."),
    column("line", Integer, "The line, or Parquet row, on which the record starts, from 1."),
    column("stream", Integer, "Identifies the file's content across moves, copies and compression."),
    column("position", Integer, "The record's offset in its stream."),
    column("part", Integer, "Tells apart the rows that one record gave, in order from 0."),
];
