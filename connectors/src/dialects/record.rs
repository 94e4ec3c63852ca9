//! The one pass over a record. Keys come in any order, so it gathers first and decides nothing.
//!
//! It keeps what the high-volume dialects need. The others only leave a mark, and read the record again.

use super::usage::Usage;
use super::{Fault, gemini, openai};
use crate::json::{Cursor, Json, Step, object_in_order};

/// Keys whose presence tells a dialect, one bit each.
pub mod mark {
    pub const CHOICES: u32 = 1;
    pub const CANDIDATES: u32 = 1 << 1;
    pub const CONVERSE: u32 = 1 << 2;
    pub const ERROR: u32 = 1 << 3;
    pub const RESPONSE: u32 = 1 << 4;
    pub const MESSAGE: u32 = 1 << 5;
    pub const PROGRESS: u32 = 1 << 6;
    pub const TRANSCRIPT: u32 = 1 << 7;
    pub const SIDECHAIN: u32 = 1 << 8;
    pub const BATCH_LINE: u32 = 1 << 9;
    pub const GOOGLE_BATCH_LINE: u32 = 1 << 10;
    pub const BATCH_LIST: u32 = 1 << 11;
    pub const LITELLM: u32 = 1 << 12;
    pub const SPANS: u32 = 1 << 13;
    pub const CLOUD_EVENT: u32 = 1 << 14;
    pub const SEQUENCE: u32 = 1 << 15;
    pub const AZURE: u32 = 1 << 16;
    pub const GROQ: u32 = 1 << 17;
    pub const OWN_ROW: u32 = 1 << 18;
}

#[derive(Default)]
pub struct Record<'a> {
    pub whole: Json<'a>,
    pub marks: u32,
    pub id: Json<'a>,
    /// The value of `type`.
    pub kind: Json<'a>,
    pub object: Json<'a>,
    pub model: Json<'a>,
    pub created: Json<'a>,
    pub tier: Json<'a>,
    pub content: Json<'a>,
    pub tool_usage: Json<'a>,
    pub latency_ms: Json<'a>,
    pub usage: Usage<'a>,
    pub web_searches: i64,
    pub file_searches: i64,
    pub event_time: Json<'a>,
    pub timestamp: Json<'a>,
    pub account: Json<'a>,
    pub project: Json<'a>,
    pub session: Json<'a>,
    pub provider: Json<'a>,
    pub region: Json<'a>,
    pub tags: Json<'a>,
    pub request: Json<'a>,
    pub payload: Json<'a>,
}

impl<'a> Record<'a> {
    pub fn has(&self, marks: u32) -> bool {
        self.marks & marks != 0
    }

    /// Reads all of `text`. `inner` receives the `response` or `message` that the record wraps.
    pub fn parse(&mut self, text: &'a str, inner: Option<&mut Self>) -> Result<(), Fault> {
        let mut cursor = Cursor::new(text);
        self.read(&mut cursor, inner)
            .and_then(|()| cursor.finish())
            .map_err(|stop| Fault(stop.describe(text)))
    }

    /// A value that was already checked as part of another record.
    pub fn of(value: Json<'a>) -> Result<Self, Fault> {
        let mut record = Self::default();
        if value.kind() == crate::json::Kind::Object {
            record.parse(value.written(), None)?;
        }
        Ok(record)
    }

    fn read(&mut self, cursor: &mut Cursor<'a>, inner: Option<&mut Self>) -> Step {
        if cursor.peek() != b'{' {
            return cursor.value().map(|whole| self.whole = whole);
        }
        let is_transcript = cursor.is_at("{\"parentUuid\"");
        self.whole = cursor.spanning(
            #[inline(always)]
            |cursor| if is_transcript { self.transcript(cursor, inner) } else { self.members(cursor, inner) },
        )?;
        Ok(())
    }

    /// In the order of the wrapped form, then of OpenAI's and Anthropic's bodies.
    #[inline(always)]
    fn members(&mut self, cursor: &mut Cursor<'a>, mut inner: Option<&mut Self>) -> Step {
        object_in_order!(cursor,
            "model" "id" "event_time" "account" "session_id" "provider" "tags" "request" "response"
            "object" "created" "type" "role" "model" "choices" "content" "stop_reason" "stop_sequence"
            "usage" "service_tier" "system_fingerprint",
            |cursor, key| self.member(key, cursor, inner.as_deref_mut())
        )
    }

    /// In Claude Code's order.
    #[inline(never)]
    fn transcript(&mut self, cursor: &mut Cursor<'a>, mut inner: Option<&mut Self>) -> Step {
        object_in_order!(cursor,
            "parentUuid" "isSidechain" "userType" "cwd" "sessionId" "version" "gitBranch" "slug" "type"
            "message" "requestId" "type" "uuid" "timestamp" "toolUseResult",
            |cursor, key| self.member(key, cursor, inner.as_deref_mut())
        )
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn member(&mut self, key: &str, cursor: &mut Cursor<'a>, inner: Option<&mut Self>) -> Step {
        let mut unused = Json::NULL;
        let (field, mark) = match key {
            "id" | "responseId" | "response_id" => (&mut self.id, 0),
            "type" => (&mut self.kind, 0),
            "object" => (&mut self.object, 0),
            "model" | "modelVersion" | "model_version" | "modelId" => (&mut self.model, 0),
            "created" | "created_at" | "createTime" | "create_time" => (&mut self.created, 0),
            "service_tier" | "serviceTier" => (&mut self.tier, 0),
            "content" => (&mut self.content, 0),
            "tool_usage" => (&mut self.tool_usage, 0),
            "latency_ms" | "metrics" => (&mut self.latency_ms, 0),
            "event_time" => (&mut self.event_time, 0),
            "timestamp" => (&mut self.timestamp, 0),
            "account" => (&mut self.account, 0),
            "project" | "cwd" => (&mut self.project, 0),
            "session_id" | "sessionId" => (&mut self.session, 0),
            "provider" => (&mut self.provider, 0),
            "region" => (&mut self.region, 0),
            "tags" => (&mut self.tags, 0),
            "request" => (&mut self.request, 0),
            "payload" => (&mut self.payload, 0),
            "usage" | "usageMetadata" | "usage_metadata" => return self.usage.read(cursor),
            "response" => return self.wrapped(mark::RESPONSE, cursor, inner),
            "message" => return self.wrapped(mark::MESSAGE, cursor, inner),
            "data" => return self.progress(cursor, inner),
            "choices" => return openai::read_choices(self, cursor),
            "output" => return openai::read_output(self, cursor),
            "candidates" => return gemini::read_candidates(self, cursor),
            "x_groq" | "meta" => return self.extension(key, cursor),
            "isSidechain" if cursor.peek() == b't' => (&mut unused, mark::SIDECHAIN),
            "uuid" => (&mut unused, mark::TRANSCRIPT),
            "stopReason" => (&mut unused, mark::CONVERSE),
            "error" => (&mut unused, mark::ERROR),
            "custom_id" | "batch_result" | "recordId" => (&mut unused, mark::BATCH_LINE),
            "key" | "processed_time" => (&mut unused, mark::GOOGLE_BATCH_LINE),
            "results" | "inlinedResponses" | "done" => (&mut unused, mark::BATCH_LIST),
            "call_type" => (&mut unused, mark::LITELLM),
            "resourceSpans" | "resource_spans" | "batches" => (&mut unused, mark::SPANS),
            "specversion" => (&mut unused, mark::CLOUD_EVENT),
            "cache_write_1h_tokens" | "meter" | "dialect" => (&mut unused, mark::OWN_ROW),
            "seq" => (&mut unused, mark::SEQUENCE),
            "prompt_filter_results" | "content_filters" => (&mut unused, mark::AZURE),
            _ => (&mut unused, 0),
        };
        let value = cursor.value()?;
        if !value.is_null() {
            *field = value;
            self.marks |= mark;
        }
        Ok(())
    }

    fn wrapped(&mut self, mark: u32, cursor: &mut Cursor<'a>, inner: Option<&mut Self>) -> Step {
        let Some(inner) = inner.filter(|_| !self.has(mark::RESPONSE)) else { return cursor.skip() };
        if cursor.peek() != b'{' && mark != mark::RESPONSE {
            return cursor.skip();
        }
        if self.has(mark::MESSAGE | mark::PROGRESS) {
            *inner = Self::default();
            self.marks &= !(mark::MESSAGE | mark::PROGRESS);
        }
        self.marks |= mark;
        inner.read(cursor, None)
    }

    /// Claude Code nests a subagent's whole line at `data.message`.
    #[inline(never)]
    fn progress(&mut self, cursor: &mut Cursor<'a>, mut inner: Option<&mut Self>) -> Step {
        cursor.object(|cursor, key| {
            if key != "message" {
                return cursor.skip();
            }
            cursor.object(|cursor, key| match key {
                "message" => self.wrapped(mark::PROGRESS, cursor, inner.as_deref_mut()),
                "timestamp" => cursor.value().map(|time| self.created = time),
                _ => cursor.skip(),
            })
        })
    }

    /// Groq's streams and Cohere's embeddings keep their usage in an object of their own.
    #[inline(never)]
    fn extension(&mut self, key: &str, cursor: &mut Cursor<'a>) -> Step {
        let value = cursor.value()?;
        let usage = if key == "x_groq" {
            self.marks |= mark::GROQ;
            value.get("usage")
        } else if value.get("billed_units").is_null() {
            Json::NULL
        } else {
            value
        };
        if !self.usage.is_reported() && !usage.is_null() {
            self.usage = Usage::of(usage);
        }
        Ok(())
    }
}
