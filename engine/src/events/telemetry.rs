//! OpenTelemetry's model, flattened: each row carries its resource and its scope.

use super::Type::{Boolean, Float, Integer, Tags, Text, Time};
use super::{Column, column};

#[rustfmt::skip]
pub const SPAN: &[Column] = &[
    column("trace_id", Text, "The trace, in lower-case hex."),
    column("span_id", Text, "The span, in lower-case hex."),
    column("parent_span_id", Text, "Null for a root."),
    column("event_time", Time, "When the span began."),
    column("end_time", Time, "When it ended."),
    column("duration_ns", Integer, "How long it took, in nanoseconds."),
    column("name", Text, "The operation."),
    column("kind", Text, "`internal`, `server`, `client`, `producer` or `consumer`."),
    column("status", Text, "`ok` or `error`. Null when unset."),
    column("status_message", Text, "What went wrong."),
    column("trace_state", Text, "The W3C `tracestate`."),
    column("events", Text, "The span's events, as OTLP JSON."),
    column("links", Text, "Its links, as OTLP JSON."),
];

#[rustfmt::skip]
pub const LOG: &[Column] = &[
    column("event_time", Time, "When the event occurred, or else when it was observed."),
    column("observed_time", Time, "When it was collected."),
    column("severity", Text, "The level as the emitter names it, or else the name of `severity_number`."),
    column("severity_number", Integer, "From 1 to 24: 9 is INFO, 13 WARN and 17 ERROR."),
    column("name", Text, "The event's name."),
    column("body", Text, "The message. A list or a map is JSON."),
    column("trace_id", Text, "The trace, in lower-case hex."),
    column("span_id", Text, "The span, in lower-case hex."),
];

#[rustfmt::skip]
pub const METRIC_POINT: &[Column] = &[
    column("event_time", Time, "When the point was measured."),
    column("start_time", Time, "The start of the period that it covers."),
    column("name", Text, "The metric."),
    column("description", Text, "What it measures."),
    column("unit", Text, "Its unit."),
    column("kind", Text, "`gauge`, `sum`, `histogram`, `exponential_histogram` or `summary`."),
    column("temporality", Text, "`delta`, or `cumulative` if each point includes the earlier ones, so that adding them up is wrong."),
    column("is_monotonic", Boolean, "Whether a sum only grows."),
    column("value", Float, "A gauge's or a sum's value."),
    column("integer_value", Integer, "The same, exactly, if it was sent as an integer."),
    column("count", Integer, "How many values a histogram or a summary covers."),
    column("sum", Float, "Their sum."),
    column("min", Float, "The least of them."),
    column("max", Float, "The greatest."),
    column("distribution", Text, "The buckets or quantiles, as OTLP JSON."),
    column("exemplars", Text, "Sample measurements, as OTLP JSON."),
];

#[rustfmt::skip]
pub const EMITTER: &[Column] = &[
    column("service", Text, "`service.name`."),
    column("account", Text, "Who pays, from the same attributes as for a model call."),
    column("project", Text, "The project."),
    column("session_id", Text, "The conversation."),
    column("tags", Tags, "Free labels."),
    column("attributes", Tags, "The row's own attributes: `attributes['http.route']`. A list or a map is JSON."),
    column("resource", Tags, "The resource's attributes."),
    column("scope_name", Text, "The instrumentation that emitted it."),
    column("scope_version", Text, "Its version."),
];
