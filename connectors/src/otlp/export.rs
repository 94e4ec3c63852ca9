//! Cuts an export into one OTLP JSON record for each span, log record or metric. Each can then be
//! rejected and replayed alone.

use axum::http::StatusCode;
use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use opentelemetry_proto::tonic::logs::v1::LogRecord;
use opentelemetry_proto::tonic::metrics::v1::Metric;
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use serde::Serialize;
use weir_engine::push_log::Batch;

use crate::dialects::Signal;
use crate::json::{Json, Kind};
use crate::push::{Allowance, Refusal};

/// Each record repeats its resource, so records outgrow their request. This is how far they may.
const MAX_RECORDS_BYTES: u64 = 96 << 20;
/// For one span, log record or metric. Decoded, an empty field can take a hundred times its size.
const MAX_FIELDS: usize = 1 << 19;

struct Records<'a> {
    signal: Signal,
    batch: Batch,
    allowance: &'a mut Allowance,
    /// Whether an equal export can only be a retry. A span's ids name it, and so do a metric point's
    /// attributes and time, but two log records may be alike.
    is_unique: bool,
}

/// Whether a log record has an id, or a time too fine for the same words to be logged twice in it.
fn is_unique_log(record: Json) -> bool {
    let [attributes, times @ ..] = record.fields([
        "attributes",
        "timeUnixNano",
        "time_unix_nano",
        "observedTimeUnixNano",
        "observed_time_unix_nano",
    ]);
    // A clock of whole milliseconds can be a few nanoseconds off after passing through a float.
    let is_fine = |nanos: u64| (1_000..=999_000).contains(&(nanos % 1_000_000));
    times.iter().any(|time| time.written().parse().is_ok_and(is_fine))
        || attributes.items().iter().any(|attribute| attribute.get("key").written() == "log.record.uid")
}

impl<'a> Records<'a> {
    fn new(signal: Signal, allowance: &'a mut Allowance) -> Self {
        Self { signal, batch: Batch::default(), allowance, is_unique: signal != Signal::Logs }
    }

    fn finish(mut self) -> Batch {
        if self.is_unique {
            self.batch.identify(&[]);
        }
        self.batch
    }

    fn add(&mut self, resource: &str, scope: &str, item: &str) -> Result<(), Refusal> {
        self.is_unique = self.is_unique || Json::parse(item).is_ok_and(is_unique_log);
        let [resources, scopes, items] = self.signal.keys();
        let record = format!(
            r#"{{"{resources}":[{{"resource":{resource},"{scopes}":[{{"scope":{scope},"{items}":[{item}]}}]}}]}}"#
        );
        self.push(record.as_bytes())
    }

    fn push(&mut self, record: &[u8]) -> Result<(), Refusal> {
        self.allowance.spend(record.len())?;
        self.batch.push(record);
        if self.batch.bytes() > MAX_RECORDS_BYTES {
            let message = "the export is larger than 96MiB once flattened; send smaller batches";
            return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        Ok(())
    }
}

pub fn from_json(signal: Signal, body: &[u8], allowance: &mut Allowance) -> Result<Batch, Refusal> {
    let text = str::from_utf8(body).map_err(|_| Refusal::bad("the body is not UTF-8"))?;
    let export = Json::parse(text).map_err(|stop| Refusal(StatusCode::BAD_REQUEST, stop.describe(text)))?;
    let Some(groups) = signal.groups(export) else {
        let mut is_empty = export.kind() == Kind::Object;
        export.each_member(|_, value| is_empty &= value.is_null());
        let message = format!("the body is not an export with `{}`", signal.keys()[0]);
        return if is_empty { Ok(Batch::default()) } else { Err(Refusal(StatusCode::BAD_REQUEST, message)) };
    };
    let mut records = Records::new(signal, allowance);
    for group in groups {
        let [resource, scope] =
            [group.resource, group.scope].map(|value| value.source().unwrap_or("{}".into()));
        for item in group.items.items() {
            records.add(&resource, &scope, &item.source().unwrap_or("null".into()))?;
        }
    }
    Ok(records.finish())
}

/// The three signals' requests have the same outer layers, which are walked without being decoded.
pub fn from_protobuf(signal: Signal, body: &[u8], allowance: &mut Allowance) -> Result<Batch, Refusal> {
    let mut records = Records::new(signal, allowance);
    each_field(body, 1, |group| {
        let resource = heading::<Resource>(group)?;
        each_field(group, 2, |scoped| {
            let scope = heading::<InstrumentationScope>(scoped)?;
            each_field(scoped, 2, |item| {
                let json = match signal {
                    Signal::Traces => as_json::<Span>(item),
                    Signal::Logs => as_json::<LogRecord>(item),
                    Signal::Metrics => as_json::<Metric>(item),
                };
                match json {
                    Some(json) => records.add(&resource, &scope, &json),
                    // As a string it is rejected, and waits in the quarantine with its bytes.
                    None => {
                        let encoded = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, item);
                        records.add(&resource, &scope, &format!("\"{encoded}\""))
                    }
                }
            })
        })
    })?;
    Ok(records.finish())
}

fn malformed() -> Refusal {
    Refusal::bad("the body is not a valid OTLP export in protobuf")
}

/// A group's resource, or a scope, as JSON.
fn heading<T: Message + Default + Serialize>(message: &[u8]) -> Result<String, Refusal> {
    // A message that comes in several parts is their concatenation.
    let mut whole = Vec::new();
    each_field(message, 1, |part| {
        whole.extend_from_slice(part);
        Ok(())
    })?;
    as_json::<T>(&whole).ok_or_else(malformed)
}

fn as_json<T: Message + Default + Serialize>(message: &[u8]) -> Option<String> {
    // A field takes at least two bytes.
    let is_crowded = message.len() > 2 * MAX_FIELDS && count_fields(message, 0) > MAX_FIELDS;
    serde_json::to_string(&T::decode(Some(message).filter(|_| !is_crowded)?).ok()?).ok()
}

/// Counts too many where text happens to read as a message, and never too few.
fn count_fields(message: &[u8], depth: usize) -> usize {
    let mut count = 0;
    let nested = |field| {
        count += 1 + if depth < 100 { count_fields(field, depth + 1) } else { 0 };
        Ok(())
    };
    fields(message, None, nested).ok();
    count
}

fn each_field<'a>(
    message: &'a [u8],
    tag: u32,
    visit: impl FnMut(&'a [u8]) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    fields(message, Some(tag), visit)
}

/// Visits the length-delimited fields that have the `wanted` tag, or any.
fn fields<'a>(
    mut message: &'a [u8],
    wanted: Option<u32>,
    mut visit: impl FnMut(&'a [u8]) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    while !message.is_empty() {
        let (tag, wire) = decode_key(&mut message).map_err(|_| malformed())?;
        if wire == WireType::LengthDelimited && wanted.is_none_or(|wanted| wanted == tag) {
            let length = decode_varint(&mut message).map_err(|_| malformed())?;
            visit(message.split_off(..length as usize).ok_or_else(malformed)?)?;
        } else if wanted == Some(tag) {
            return Err(malformed());
        } else {
            skip_field(wire, tag, &mut message, DecodeContext::default()).map_err(|_| malformed())?;
        }
    }
    Ok(())
}
