//! The results of batch jobs. Most bodies claim the standard tier: only the envelope tells.

use weir_engine::events::EventTable;

use super::rows::{Call, Rows};
use super::{Fault, Outcome, body, names};
use crate::json::Json;

const FAILED: Outcome = Outcome::Skipped("a failed batch request");

fn batched<'a>() -> Call<'a> {
    Call { tier: Some("batch".into()), ..Call::new("") }
}

/// One line of OpenAI's, Anthropic's, xAI's or Bedrock's results. `None` if it is none of these.
pub fn line(line: Json, rows: &mut Rows) -> Option<Result<Outcome, Fault>> {
    let [response, result, xai, bedrock, error] =
        line.fields(["response", "result", "batch_result", "modelOutput", "error"]);
    let [status, openai] = response.fields(["status_code", "body"]);
    let [result_type, anthropic] = result.fields(["type", "message"]);
    if [status, openai, result_type, xai, bedrock, error].iter().all(|part| part.is_null()) {
        return None;
    }
    if !rows.wants(EventTable::ModelCalls) {
        return Some(Ok(rows.outcome()));
    }
    let mut answer = openai.or(anthropic).or(bedrock);
    // xAI puts the body under the name of the endpoint that answered.
    xai.get("response").each_member(|_, body| answer = body.or(answer));
    let mut call = batched();
    if !bedrock.is_null() {
        call.provider = Some("aws".into());
    }
    Some(if answer.is_null() { Ok(FAILED) } else { body::decode_value(answer, call, rows) })
}

/// xAI's page of results, or a Gemini operation. `None` if it is neither.
pub fn list(whole: Json, rows: &mut Rows) -> Option<Result<Outcome, Fault>> {
    let [results, response, metadata] = whole.fields(["results", "response", "metadata"]);
    let results = results.items();
    if results.iter().any(|result| !result.get("batch_result").is_null()) {
        return Some(rows.each("result", results, |result, rows| line(result, rows).unwrap_or(Ok(FAILED))));
    }
    // An operation holds its responses twice.
    let [output, model, ended] = metadata.fields(["output", "model", "endTime"]);
    let inlined = response.or(output).or(whole).get("inlinedResponses");
    if inlined.is_null() {
        return None;
    }
    if !rows.wants(EventTable::ModelCalls) {
        return Some(Ok(rows.outcome()));
    }
    Some(rows.each("response", inlined.get("inlinedResponses").or(inlined).items(), |item, rows| {
        let mut call = Call { model: names::model(model), ..batched() };
        call.labels.time = rows.time(ended)?;
        body::decode_value(item.get("response"), call, rows)
    }))
}

/// Whether a wrapped Gemini response is a line of Vertex's or Gemini's batch results. Any log may
/// have a `key`, so Gemini's must have nothing else.
pub fn is_googles(line: Json) -> bool {
    let mut is_bare = true;
    line.each_member(|key, _| {
        is_bare &= matches!(key.written(), "key" | "response" | "metadata" | "request")
    });
    is_bare || !line.get("processed_time").is_null()
}
