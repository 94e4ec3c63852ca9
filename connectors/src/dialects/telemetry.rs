//! OTLP JSON as the `spans`, `logs` and `metrics` tables.

use std::borrow::Cow;

use serde_json::Value;
use weir_engine::events::EventTable;

use super::otlp::{Attributes, hex_id};
use super::rows::{Cell, Rows, Telemetry};
use super::{Fault, Outcome};
use crate::json::{Json, Kind};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Signal {
    Traces,
    Logs,
    Metrics,
}

/// The spans, log records or metrics of one scope.
#[derive(Clone, Copy)]
pub(crate) struct Group<'a> {
    pub resource: Json<'a>,
    pub scope: Json<'a>,
    pub items: Json<'a>,
}

/// Members by their names in OTLP JSON, or in the `snake_case` of other protobuf printers.
fn members<'a, const N: usize>(object: Json<'a>, names: [&str; N]) -> [Json<'a>; N] {
    let mut found = [Json::NULL; N];
    object.each_member(|key, value| {
        let letters =
            key.written().bytes().filter(|byte| *byte != b'_').map(|byte| byte.to_ascii_lowercase());
        let is_it = |name: &&str| letters.clone().eq(name.bytes().map(|byte| byte.to_ascii_lowercase()));
        if let Some(index) = names.iter().position(is_it) {
            found[index] = value;
        }
    });
    found
}

impl Signal {
    pub(super) fn of(table: EventTable) -> Option<Self> {
        match table {
            EventTable::Spans => Some(Self::Traces),
            EventTable::Logs => Some(Self::Logs),
            EventTable::Metrics => Some(Self::Metrics),
            EventTable::ModelCalls | EventTable::ToolOutputs | EventTable::UsageEvents => None,
        }
    }

    /// The lists of an export, from the outermost in.
    pub(crate) fn keys(self) -> [&'static str; 3] {
        match self {
            Self::Traces => ["resourceSpans", "scopeSpans", "spans"],
            Self::Logs => ["resourceLogs", "scopeLogs", "logRecords"],
            Self::Metrics => ["resourceMetrics", "scopeMetrics", "metrics"],
        }
    }

    /// `None` if this is not an export of the signal, or if one of its lists is something else.
    pub(crate) fn groups(self, export: Json<'_>) -> Option<Vec<Group<'_>>> {
        let [resources, scopes, items] = self.keys();
        let old_scopes = scopes.replace("scope", "instrumentationLibrary");
        let is_list = |list: &Json| matches!(list.kind(), Kind::Array | Kind::Null);
        let is_object = |value: &Json| value.kind() == Kind::Object;
        // Tempo's traces are in `batches`.
        let [list, batches] = members(export, [resources, "batches"]);
        let list = if self == Self::Traces { list.or(batches) } else { list };
        let mut groups = Vec::new();
        for group in Some(list).filter(|list| list.kind() == Kind::Array)?.items() {
            let [resource, new, old] =
                members(Some(group).filter(is_object)?, ["resource", scopes, &old_scopes]);
            for scoped in Some(new.or(old)).filter(is_list)?.items() {
                let names = ["scope", "instrumentationLibrary", items];
                let [scope, library, items] = members(Some(scoped).filter(is_object)?, names);
                groups.push(Group {
                    resource,
                    scope: scope.or(library),
                    items: Some(items).filter(is_list)?,
                });
            }
        }
        Some(groups)
    }
}

/// Where a row comes from.
struct Emitter<'a> {
    resource: Attributes<'a>,
    scope: [Json<'a>; 2],
}

pub fn decode(signal: Signal, export: Json, rows: &mut Rows) -> Result<Outcome, Fault> {
    let groups = signal.groups(export).unwrap_or_default();
    let emitters: Vec<Emitter> = groups
        .iter()
        .map(|group| Emitter {
            resource: Attributes::of(group.resource.get("attributes")),
            scope: group.scope.fields(["name", "version"]),
        })
        .collect();
    let items = groups.iter().zip(&emitters);
    let items =
        items.flat_map(|(group, emitter)| group.items.items().into_iter().map(move |item| (item, emitter)));
    let noun = match signal {
        Signal::Traces => "span",
        Signal::Logs => "log record",
        Signal::Metrics => "metric",
    };
    rows.each(noun, items, |(item, emitter), rows| {
        check_item(item)?;
        match signal {
            Signal::Traces => span(item, emitter, rows),
            Signal::Logs => log(item, emitter, rows),
            Signal::Metrics => metric(item, emitter, rows),
        }?;
        Ok(rows.outcome())
    })
}

pub(super) fn check_item(item: Json) -> Result<(), Fault> {
    if item.kind() == Kind::Object {
        Ok(())
    } else {
        Err("it is neither a JSON object nor valid protobuf".into())
    }
}

impl Emitter<'_> {
    fn add(&self, rows: &mut Rows, time: Option<i64>, attributes: Json, cells: &[(&str, Cell)]) {
        let attributes = Attributes::of(attributes);
        let pairs = attributes.tags(&self.resource);
        rows.telemetry(&Telemetry {
            labels: attributes.labels(&self.resource, time, &pairs),
            service: pairs[0].1,
            scope: self.scope,
            attributes: &attributes.0,
            resource: &self.resource.0,
            cells,
        });
    }
}

/// An attribute's value or a log's body, less OTLP's type tags. Lists and maps become plain JSON.
pub(super) fn plain_text(value: Json<'_>) -> Option<Cow<'_, str>> {
    fn untagged(value: Json) -> Value {
        let mut plain = Value::Null;
        value.each_member(|tag, inner| {
            plain = match inner.kind() {
                Kind::Object => nested(inner),
                Kind::Text if tag.written().starts_with("int") => {
                    inner.written().parse::<i64>().map_or(Value::Null, Value::from)
                }
                Kind::Text | Kind::Escaped => inner.text().into(),
                _ => serde_json::from_str(inner.written()).unwrap_or_default(),
            }
        });
        plain
    }
    fn nested(list: Json) -> Value {
        let items = list.get("values").items();
        let pairs = items.iter().map(|item| item.fields(["key", "value"]));
        match items.first().is_some_and(|first| first.get("key").is_string()) {
            true => pairs.map(|[key, value]| (key.text(), untagged(value))).collect(),
            false => items.iter().copied().map(untagged).collect(),
        }
    }
    match value.kind() {
        Kind::Null => None,
        Kind::Object => Some(nested(value).to_string().into()),
        _ => Some(value.text()),
    }
}

fn text(value: Json<'_>) -> Cell<'_> {
    Cell::Text(value.filled())
}

fn id(value: Json, bytes: usize) -> Cell<'static> {
    Cell::Text(hex_id(value, bytes).map(Into::into))
}

fn json(value: Json<'_>) -> Cell<'_> {
    Cell::Text(value.source().filter(|json| json != "[]"))
}

fn number<T: std::str::FromStr>(value: Json, name: &str) -> Result<Option<T>, Fault> {
    let parsed = (!value.is_blank()).then(|| value.written().parse());
    parsed.transpose().map_err(|_| Fault(format!("`{name}` is not a number of its kind")))
}

/// OTLP's times are always in nanoseconds, and 0 is none.
fn nanos(value: Json) -> Result<Option<i64>, Fault> {
    Ok(number::<i64>(value, "timeUnixNano")?.filter(|nanos| *nanos > 0))
}

fn micros(value: Json) -> Result<Option<i64>, Fault> {
    Ok(nanos(value)?.map(|nanos| nanos / 1000))
}

/// The place, from 1, of an enum's value among `names`. It is written as that, or as a name in capitals.
fn variant(value: Json, names: &[&str]) -> Option<usize> {
    let last = value.written().rsplit('_').next().unwrap_or_default();
    let named = || names.iter().position(|name| name.eq_ignore_ascii_case(last)).map(|index| index + 1);
    last.parse().ok().or_else(named).filter(|place| (1..=names.len()).contains(place))
}

fn named(value: Json, names: &[&'static str]) -> Cell<'static> {
    Cell::Text(variant(value, names).map(|place| names[place - 1].into()))
}

fn span(span: Json, emitter: &Emitter, rows: &mut Rows) -> Result<(), Fault> {
    #[rustfmt::skip]
    let [trace, own, parent, state, name, kind, start, end, status, attributes, events, links] = members(span, [
        "traceId", "spanId", "parentSpanId", "traceState", "name", "kind", "startTimeUnixNano", "endTimeUnixNano",
        "status", "attributes", "events", "links",
    ]);
    let [code, message] = status.fields(["code", "message"]);
    let cells = [
        ("trace_id", id(trace, 16)),
        ("span_id", id(own, 8)),
        ("parent_span_id", id(parent, 8)),
        ("trace_state", text(state)),
        ("name", text(name)),
        ("kind", named(kind, &["internal", "server", "client", "producer", "consumer"])),
        ("end_time", Cell::Integer(micros(end)?)),
        ("duration_ns", Cell::Integer(nanos(end)?.zip(nanos(start)?).map(|(end, start)| end - start))),
        ("status", named(code, &["ok", "error"])),
        ("status_message", text(message)),
        ("events", json(events)),
        ("links", json(links)),
    ];
    emitter.add(rows, micros(start)?, attributes, &cells);
    Ok(())
}

fn log(log: Json, emitter: &Emitter, rows: &mut Rows) -> Result<(), Fault> {
    #[rustfmt::skip]
    const SEVERITIES: [&str; 24] = [
        "TRACE", "TRACE2", "TRACE3", "TRACE4", "DEBUG", "DEBUG2", "DEBUG3", "DEBUG4", "INFO", "INFO2", "INFO3", "INFO4",
        "WARN", "WARN2", "WARN3", "WARN4", "ERROR", "ERROR2", "ERROR3", "ERROR4", "FATAL", "FATAL2", "FATAL3", "FATAL4",
    ];
    #[rustfmt::skip]
    let [time, observed, level, severity, name, body, trace, span, attributes] = members(log, [
        "timeUnixNano", "observedTimeUnixNano", "severityNumber", "severityText", "eventName", "body", "traceId",
        "spanId", "attributes",
    ]);
    let cells = [
        ("observed_time", Cell::Integer(micros(observed)?)),
        ("severity_number", Cell::Integer(variant(level, &SEVERITIES).map(|place| place as i64))),
        ("severity", if severity.is_blank() { named(level, &SEVERITIES) } else { text(severity) }),
        ("name", text(name)),
        ("body", Cell::Text(plain_text(Attributes::untag(body)))),
        ("trace_id", id(trace, 16)),
        ("span_id", id(span, 8)),
    ];
    emitter.add(rows, micros(time)?.or(micros(observed)?), attributes, &cells);
    Ok(())
}

fn metric(metric: Json, emitter: &Emitter, rows: &mut Rows) -> Result<(), Fault> {
    const KINDS: [&str; 5] = ["gauge", "sum", "histogram", "exponential_histogram", "summary"];
    let [name, description, unit, data @ ..] = members(
        metric,
        ["name", "description", "unit", "gauge", "sum", "histogram", "exponentialHistogram", "summary"],
    );
    let (kind, data) =
        KINDS.into_iter().zip(data).find(|(_, data)| !data.is_null()).ok_or("it has no data")?;
    let [points, temporality, monotonic] =
        members(data, ["dataPoints", "aggregationTemporality", "isMonotonic"]);
    let point = |point| {
        check_item(point)?;
        #[rustfmt::skip]
        let [attributes, time, start, flags, double, integer, count, sum, min, max] = members(point, [
            "attributes", "timeUnixNano", "startTimeUnixNano", "flags", "asDouble", "asInt", "count", "sum", "min", "max",
        ]);
        // The lowest flag says that the point only marks a gap in its series.
        let is_recorded = number::<u32>(flags, "flags")?.unwrap_or(0) & 1 == 0;
        let is_distribution = !matches!(kind, "gauge" | "sum");
        let [double, integer, count, sum, min, max] =
            [double, integer, count.or(is_distribution.then_some("0").into()), sum, min, max]
                .map(|value| if is_recorded { value } else { Json::NULL });
        let cells = [
            ("name", text(name)),
            ("description", text(description)),
            ("unit", text(unit)),
            ("kind", text(kind.into())),
            ("temporality", named(temporality, &["delta", "cumulative"])),
            ("is_monotonic", Cell::Boolean((kind == "sum").then(|| monotonic.boolean() == Some(true)))),
            ("start_time", Cell::Integer(micros(start)?)),
            ("value", Cell::Float(number(double.or(integer), "asDouble")?)),
            ("integer_value", Cell::Integer(number(integer, "asInt")?)),
            ("count", Cell::Integer(number(count, "count")?)),
            ("sum", Cell::Float(number(sum, "sum")?)),
            ("min", Cell::Float(number(min, "min")?)),
            ("max", Cell::Float(number(max, "max")?)),
            ("distribution", Cell::Text(distribution(point).map(Into::into))),
            ("exemplars", json(point.get("exemplars"))),
        ];
        Ok((micros(time)?, attributes, cells))
    };
    // All of a metric's points or none, so that replaying it doubles nothing.
    let points: Vec<_> = points.items().into_iter().map(point).collect::<Result<_, Fault>>()?;
    points.iter().for_each(|(time, attributes, cells)| emitter.add(rows, *time, *attributes, cells));
    Ok(())
}

fn distribution(point: Json) -> Option<String> {
    #[rustfmt::skip]
    const NAMES: [&str; 8] = [
        "explicitBounds", "bucketCounts", "scale", "zeroCount", "zeroThreshold", "positive", "negative", "quantileValues",
    ];
    let member = |(name, value): (&&str, Json)| Some(format!("\"{name}\":{}", value.source()?));
    let written: Vec<String> = NAMES.iter().zip(members(point, NAMES)).filter_map(member).collect();
    (!written.is_empty()).then(|| format!("{{{}}}", written.join(",")))
}
