//! What is particular to OpenAI's APIs: choices, and hosted tools, which are billed outside `usage`.

use super::Fault;
use super::body::Extra;
use super::record::{Record, mark};
use super::rows::Call;
use super::tokens::{Tokens, Writer};
use super::usage::{self, Usage};
use crate::json::{Cursor, Json, Step, object_in_order};

/// Nothing in the choices is billed, but they hold a third of a body's keys.
#[inline(never)]
pub fn read_choices<'a>(record: &mut Record<'a>, cursor: &mut Cursor<'a>) -> Step {
    if cursor.peek() == b'[' {
        record.marks |= mark::CHOICES;
    }
    cursor.array(|cursor| {
        object_in_order!(cursor, "index" "message" "logprobs" "finish_reason", |cursor, key| match key {
            "message" => object_in_order!(cursor, "role" "content" "refusal" "annotations", |cursor, _| cursor.value().map(drop)),
            _ => cursor.value().map(drop),
        })
    })
}

/// Counts the searches among a response's `output` items. Opening a page is no search.
#[inline(never)]
pub fn read_output<'a>(record: &mut Record<'a>, cursor: &mut Cursor<'a>) -> Step {
    cursor.array(|cursor| {
        let (mut kind, mut action, mut status) = (Json::NULL, Json::NULL, Json::NULL);
        cursor.object(|cursor, key| {
            let value = cursor.value()?;
            match key {
                "type" => kind = value,
                "action" => action = value,
                "status" => status = value,
                _ => {}
            }
            Ok(())
        })?;
        match kind.written() {
            _ if status.written() == "failed" => {}
            "web_search_call" if matches!(action.get("type").written(), "search" | "") => {
                record.web_searches += 1
            }
            "file_search_call" => record.file_searches += 1,
            _ => {}
        }
        Ok(())
    })
}

/// Takes the provider's own count of searches, and returns the image model's work if it did any.
pub fn tool_usage<'a>(body: &Record<'a>, call: &mut Call) -> Result<Vec<Extra<'a>>, Fault> {
    let [search, images] = body.tool_usage.fields(["web_search", "image_gen"]);
    let searches = search.get("num_requests");
    if !searches.is_null() {
        call.web_searches = usage::count(searches)?;
    }
    let tokens = Tokens::reconcile(&Usage::of(images), Writer::default())?;
    if tokens.is_none_or(|tokens| tokens.prompt() + tokens.output == 0) {
        return Ok(Vec::new());
    }
    let tools = body.whole.get("tools").items();
    let tool = tools.iter().find(|tool| tool.get("type").written() == "image_generation");
    Ok(vec![Extra {
        suffix: "image".into(),
        model: tool.map_or(Json::NULL, |tool| tool.get("model")),
        tokens,
    }])
}
