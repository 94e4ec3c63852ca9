//! Responses as they came, or wrapped with who made the call and when.

use weir_engine::events::EventTable;

use super::body::{self, Api};
use super::record::{Record, mark};
use super::rows::{Call, Labels, Rows, Tags};
use super::{Fault, Outcome, batch_results, names, tools, unknown};
use crate::json::Json;

#[inline]
fn labels<'a>(outer: &Record<'a>, rows: &Rows) -> Result<Labels<'a>, Fault> {
    Ok(Labels {
        time: rows.time(outer.event_time.or(outer.timestamp))?,
        account: outer.account,
        project: outer.project,
        session: outer.session,
        tags: Tags { written: outer.tags, pairs: &[] },
    })
}

pub fn decode(outer: &Record, inner: &Record, rows: &mut Rows) -> Result<Outcome, Fault> {
    if !outer.has(mark::RESPONSE) || (outer.usage.is_reported() && !inner.usage.is_reported()) {
        return respond(outer, outer, false, rows);
    }
    // Databases export a JSON column as a string.
    if inner.whole.is_string() {
        let text = inner.whole.text();
        if let Ok(value) = Json::parse(&text) {
            return respond(outer, &Record::of(value)?, true, rows);
        }
    }
    respond(outer, inner, true, rows)
}

#[inline]
fn respond(outer: &Record, body: &Record, is_wrapped: bool, rows: &mut Rows) -> Result<Outcome, Fault> {
    let api = Api::of(body);
    if rows.wants(EventTable::ToolOutputs) && !outer.request.is_null() {
        let mut labels = labels(outer, rows)?;
        labels.time = labels.time.or(rows.time(body.created)?);
        return Ok(tools::from_request(outer.request, labels, api.map_or("wrapped", Api::dialect), rows));
    }
    let api = match api {
        Some(_) if !rows.wants(EventTable::ModelCalls) => return Ok(rows.outcome()),
        Some(api) => api,
        None if outer.has(mark::ERROR) && body.whole.is_null() => Api::Failure,
        None => return unknown::decode(body.whole, rows).and_then(|_| unknown::decode(outer.whole, rows)),
    };
    // Without an id, each chunk of a stream that was logged line by line would pass for a call.
    if !body.usage.is_reported()
        && body.object.written() == "chat.completion.chunk"
        && names::id_scope(body.id.written()).is_none()
    {
        return Ok(Outcome::Skipped("a stream chunk without usage"));
    }
    let mut call = Call::new("");
    call.labels = labels(outer, rows)?;
    call.request = outer.request;
    // OpenRouter's own `provider` is where it sent the call, not who bills for it.
    if is_wrapped || !(body.id.written().starts_with("gen-") || body.usage.host == Some("openrouter")) {
        call.provider = names::provider(outer.provider);
    }
    call.region = names::region(outer.region);
    if is_wrapped {
        call.id = outer.id;
        call.tier = names::tier(outer.tier);
        call.latency_ms = body::latency(outer.latency_ms);
        if call.labels.time.is_none() {
            call.labels.time = rows.time(outer.created)?;
        }
        if api == Api::Gemini && outer.has(mark::GOOGLE_BATCH_LINE) && batch_results::is_googles(outer.whole)
        {
            call.tier = Some("batch".into());
        }
    }
    if body.model.is_blank() {
        let [model, model_id] = outer.request.fields(["model", "modelId"]);
        call.model = names::model(outer.model.or(model).or(model_id));
    }
    body::decode(api, body, &mut call, rows)
}
