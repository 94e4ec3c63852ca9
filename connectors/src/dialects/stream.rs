//! Saved streams. The few events that bear on the bill are kept, then read as one response.

use base64::Engine;
use indexmap::IndexMap;

use super::batch::Batch;
use super::body::{self, Api};
use super::record::{Record, mark};
use super::rows::{Call, Rows, Settings};
use super::usage::Usage;
use super::{Fault, Outcome, Place};
use crate::json::Json;

/// More keys than any `usage` has; a stream cannot grow the state past it.
const USAGE_KEYS: usize = 256;

pub struct Stream {
    api: Api,
    id: String,
    origin: String,
    line: Option<u64>,
    stream: i64,
    position: u64,
    /// The first event that names the model.
    head: String,
    /// The latest event with usage, or the latest state of the response.
    last: String,
    /// Anthropic's deltas restate some counts and leave the others standing.
    usage: IndexMap<String, String>,
    web_searches: i64,
    /// Of all events: Azure shows itself only in a first chunk that has nothing else.
    marks: u32,
    /// Whether the last event of a complete stream was seen.
    pub is_over: bool,
}

pub struct Event<'a> {
    api: Api,
    /// The response, or the part of it that the event carries.
    body: &'a Record<'a>,
    is_first: bool,
    is_last: bool,
}

impl<'a> Event<'a> {
    /// `None` for an event that says nothing about the call.
    pub fn of(name: Option<&str>, outer: &'a Record<'a>, inner: &'a Record<'a>) -> Option<Self> {
        let event = |api, body, is_first, is_last| Some(Self { api, body, is_first, is_last });
        let name = if outer.kind.is_blank() { name.unwrap_or_default() } else { outer.kind.written() };
        match name {
            "message_start" => event(Api::Anthropic, inner, true, false),
            "message_delta" => event(Api::Anthropic, outer, false, false),
            "message_stop" => event(Api::Anthropic, outer, false, true),
            "messageStart" => event(Api::Converse, outer, true, false),
            "metadata" => event(Api::Converse, outer, false, true),
            _ if name.starts_with("response.") && outer.has(mark::RESPONSE) => {
                let is_last = matches!(
                    name,
                    "response.completed" | "response.incomplete" | "response.failed" | "response.done"
                );
                event(Api::Responses, inner, false, is_last)
            }
            _ => event(Api::of(outer).filter(|api| *api != Api::Failure)?, outer, false, false),
        }
    }

    /// Whether no later event is of the same call.
    pub fn ends_call(&self) -> bool {
        let finishes = |candidate: &Json| !candidate.get("finishReason").is_null();
        self.is_last
            || (self.api == Api::Gemini
                && self.body.usage.is_reported()
                && self.body.whole.get("candidates").items().iter().any(finishes))
    }

    /// An end marker alone starts no call.
    pub fn can_start(&self) -> bool {
        let body = self.body;
        self.is_first
            || body.usage.is_reported()
            || body.has(mark::AZURE)
            || !body.id.or(body.model).is_blank()
    }
}

impl Stream {
    pub fn new(event: &Event, place: &Place) -> Self {
        Self {
            api: event.api,
            id: String::new(),
            origin: place.origin.into(),
            line: place.line,
            stream: place.stream,
            position: place.position,
            head: String::new(),
            last: String::new(),
            usage: IndexMap::new(),
            web_searches: 0,
            marks: 0,
            is_over: false,
        }
    }

    pub fn continues_with(&self, event: &Event) -> bool {
        let id = event.body.id.written();
        !self.is_over
            && !event.is_first
            && event.api == self.api
            && (id.is_empty() || self.id.is_empty() || id == self.id)
    }

    pub fn absorb(&mut self, event: &Event) {
        let body = event.body;
        if self.id.is_empty() {
            self.id = body.id.written().into();
        }
        if self.head.is_empty() && !body.id.or(body.model).is_blank() {
            self.head = body.whole.written().into();
        }
        if self.api == Api::Anthropic {
            body.whole.get("usage").each_member(|key, value| {
                if let (Some(key), Some(value)) = (key.source(), value.source())
                    && self.usage.len() < USAGE_KEYS
                {
                    self.usage.insert(key.into(), value.into());
                }
            });
        } else if body.usage.is_reported() || self.api == Api::Responses {
            body.whole.written().clone_into(&mut self.last);
        }
        self.marks |= body.marks;
        self.web_searches = self.web_searches.max(body.web_searches);
        // Gemini has no end marker, and its older streams have no id to tell the next one by.
        self.is_over = event.is_last || (self.id.is_empty() && event.ends_call());
    }

    pub fn finish(self, settings: &Settings, batch: &mut Batch) -> Result<Outcome, Fault> {
        let place =
            Place { origin: &self.origin, line: self.line, stream: self.stream, position: self.position };
        let mut rows = Rows::new(settings, Some(batch), &place);
        if !rows.wants(weir_engine::events::EventTable::ModelCalls) {
            return Ok(rows.outcome());
        }
        let members: Vec<String> = self.usage.iter().map(|(key, value)| format!("{key}:{value}")).collect();
        let usage = format!("{{{}}}", members.join(","));
        let parse = |text| Json::parse(text).unwrap_or_default();
        let (head, mut body) = (Record::of(parse(&self.head))?, Record::of(parse(&self.last))?);
        if self.api == Api::Anthropic {
            body.usage = Usage::of(parse(&usage));
        }
        let api = Api::of(&body).filter(|api| *api == Api::Failure).unwrap_or(self.api);
        body.id = body.id.or(head.id);
        body.model = body.model.or(head.model);
        body.created = head.created.or(body.created);
        body.tier = body.tier.or(head.tier);
        body.marks = self.marks;
        body.web_searches = self.web_searches;
        // Only the Responses API ends with the whole response; a chunk is not one.
        if self.api != Api::Responses {
            body.whole = Json::NULL;
        }
        body::decode(api, &body, &mut Call::new(""), &mut rows)
    }
}

pub fn unwrap_chunk(payload: Json) -> Option<String> {
    let encoded = payload.get("bytes").filled()?;
    String::from_utf8(base64::engine::general_purpose::STANDARD.decode(&*encoded).ok()?).ok()
}
