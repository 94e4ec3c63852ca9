//! A provider's response, bare or inside any envelope.

use weir_engine::events::id_scope::{GLOBAL, SOURCE};
use weir_engine::money;

use super::record::{Record, mark};
use super::rows::{Call, Rows};
use super::tokens::{Tokens, Writer};
use super::usage::{self, Count, Style, Usage};
use super::{Fault, Outcome, anthropic, gemini, names, openai, unknown};
use crate::json::{Json, Kind};

#[derive(Clone, Copy, PartialEq)]
pub enum Api {
    Chat,
    Responses,
    Anthropic,
    Gemini,
    Converse,
    Cohere,
    /// An error in place of a response.
    Failure,
}

impl Api {
    pub fn of(body: &Record) -> Option<Self> {
        let usage = &body.usage;
        if body.has(mark::ERROR) && !usage.is_reported() {
            return Some(Self::Failure);
        }
        Some(match (body.object.written(), body.kind.written()) {
            ("chat.completion" | "chat.completion.chunk" | "text_completion", _) => Self::Chat,
            ("response" | "response.compaction" | "realtime.response", _) => Self::Responses,
            // Codex's and OpenAI's conversation items are of this type too, but name no model.
            (_, "message") if usage.is_reported() || !body.model.is_null() => Self::Anthropic,
            _ if body.has(mark::CHOICES)
                && (usage.is_reported() || !body.model.is_null() || body.has(mark::AZURE)) =>
            {
                Self::Chat
            }
            _ if usage.style == Style::Gemini => Self::Gemini,
            _ if body.has(mark::CANDIDATES) && !body.model.is_null() => Self::Gemini,
            _ if usage.style == Style::Bedrock && body.has(mark::CONVERSE) => Self::Converse,
            // Nothing but the names of the counts is left to go by. A typed event or a job that
            // has them is likely to be a sum of calls that are reported on their own.
            ("" | "list", "") if usage.is_reported() && !usage.has_unknown => match usage.style {
                Style::Bedrock => Self::Converse,
                Style::Cohere => Self::Cohere,
                _ if usage.has(Count::Prompt) => Self::Chat,
                _ if usage.has(Count::AddedRead) || usage.has(Count::AddedWrite) => Self::Anthropic,
                _ => Self::Responses,
            },
            ("", "") if !body.model.is_blank() && has_empty_usage(body.whole) => Self::Chat,
            _ => return None,
        })
    }

    pub fn dialect(self) -> &'static str {
        match self {
            Self::Chat | Self::Failure => "openai_chat",
            Self::Responses => "openai_responses",
            Self::Anthropic => "anthropic",
            Self::Gemini => "gemini",
            Self::Converse => "bedrock_converse",
            Self::Cohere => "cohere",
        }
    }
}

/// A request may have a `usage` too, but with settings in it.
#[cold]
fn has_empty_usage(body: Json) -> bool {
    let mut is_empty = false;
    body.each_member(|key, usage| {
        if key.written() == "usage" {
            is_empty = matches!(usage.kind(), Kind::Null | Kind::Object);
            usage.each_member(|_, value| is_empty &= value.is_null());
        }
    });
    is_empty && unknown::counts_tokens(body) == Ok(false)
}

/// The host, where the body leaves no doubt.
fn revealed_host(api: Api, body: &Record) -> Option<&'static str> {
    let id = body.id.written();
    match api {
        _ if id.starts_with("gen-") => Some("openrouter"),
        _ if body.usage.host.is_some() => body.usage.host,
        Api::Gemini => Some("google"),
        // Several SDKs spell their counts as Bedrock does, but name the model beside them.
        Api::Converse if body.has(mark::CONVERSE) || body.model.is_null() => Some("aws"),
        Api::Anthropic if id.starts_with("msg_bdrk_") => Some("aws"),
        Api::Anthropic if id.starts_with("msg_vrtx_") => Some("google"),
        _ if body.has(mark::AZURE) => Some("azure"),
        _ if body.has(mark::GROQ) => Some("groq"),
        _ => None,
    }
}

/// Decodes a value that should be a response.
pub fn decode_value<'a, 'r: 'a>(
    value: Json<'a>,
    mut call: Call<'a>,
    rows: &mut Rows<'r>,
) -> Result<Outcome, Fault> {
    let body = Record::of(value)?;
    match Api::of(&body) {
        Some(api) => decode(api, &body, &mut call, rows),
        None => unknown::decode(value, rows),
    }
}

/// Completes `call`, which holds what the envelope said, and adds its rows.
pub fn decode<'a, 'r: 'a>(
    api: Api,
    body: &Record<'a>,
    call: &mut Call<'a>,
    rows: &mut Rows<'r>,
) -> Result<Outcome, Fault> {
    if api == Api::Failure {
        return Ok(Outcome::Skipped("an error response"));
    }
    let usage = &body.usage;
    if call.dialect.is_empty() {
        call.dialect = api.dialect();
    }
    if !body.model.is_blank() {
        call.model = names::model(body.model);
    }
    if call.provider.is_none() {
        let settings = rows.settings;
        let host = revealed_host(api, body).or(settings.provider.as_deref());
        call.provider = host.or_else(|| names::provider_of_model(call.model.as_deref()?)).map(Into::into);
    }
    let host = if api == Api::Gemini { Some("google") } else { call.provider.as_deref() };
    (call.id, call.id_scope) = match names::response_scope(body.id, host) {
        Some(GLOBAL) => (body.id, Some(GLOBAL)),
        _ if !call.id.is_blank() && names::id_scope(call.id.written()).is_some() => {
            (call.id, call.id_scope.or(Some(SOURCE)))
        }
        Some(scope) => (body.id, Some(scope)),
        None => (Json::NULL, None),
    };
    if call.labels.time.is_none() {
        call.labels.time = rows.time(body.created)?;
    }
    if call.tier.is_none() {
        let stated = if body.tier.kind() == Kind::Object { body.tier.get("type") } else { body.tier };
        if let Some(tier) = names::tier(if usage.is_fast { "fast".into() } else { usage.tier.or(stated) }) {
            call.tier = Some(tier);
        }
    }
    if call.region.is_none()
        && let Some(region) = names::region(usage.region)
    {
        call.region = Some(region);
    }
    call.latency_ms = call.latency_ms.or_else(|| latency(body.latency_ms));
    call.response = body.whole;

    let writer = Writer { provider: call.provider.as_deref(), model: call.model.as_deref(), is_span: false };
    call.tokens = Tokens::reconcile(usage, writer)?;
    if !(usage.cost.is_null() && usage.ticks.is_null()) {
        call.stated_cost = stated_cost(usage, revealed_host(api, body).or(writer.provider))?;
    }
    call.web_searches =
        if usage.has(Count::WebSearches) { usage.get(Count::WebSearches) } else { body.web_searches };
    call.file_searches = body.file_searches;

    // A hosted tool or an advisor is another model, with a rate card and so a row of its own.
    let extras = match api {
        Api::Anthropic if !usage.iterations.is_null() => anthropic::iterations(usage.iterations, call)?,
        Api::Responses if !body.tool_usage.is_null() => openai::tool_usage(body, call)?,
        Api::Gemini => {
            call.web_searches = gemini::billed_searches(call.web_searches, call.model.as_deref());
            Vec::new()
        }
        _ => Vec::new(),
    };
    rows.call(call);
    for Extra { suffix, model, tokens } in extras {
        let id = call.id.filled().map(|id| format!("{id}#{suffix}"));
        rows.call(&Call {
            id: id.as_deref().into(),
            id_scope: call.id_scope,
            labels: call.labels,
            provider: call.provider.clone(),
            model: names::model(model),
            tier: call.tier.clone().filter(|tier| tier == "batch"),
            region: call.region.clone(),
            tokens,
            // A stated charge is for the whole response, and the first row has it.
            stated_cost: call.stated_cost.map(|_| 0),
            precedence: call.precedence,
            ..Call::new(call.dialect)
        });
    }
    Ok(rows.outcome())
}

/// Another model's work within a response.
pub struct Extra<'a> {
    pub suffix: String,
    pub model: Json<'a>,
    pub tokens: Option<Tokens>,
}

/// Milliseconds, alone or in Bedrock's `metrics`. Nothing is billed by it, so nonsense is only unknown.
#[inline]
pub fn latency(value: Json) -> Option<i64> {
    match value.kind() {
        Kind::Null => None,
        Kind::Object => usage::count(value.get("latencyMs")).ok(),
        _ => value.written().parse::<f64>().ok().filter(|ms| *ms >= 0.0).map(|ms| ms.round() as i64),
    }
}

/// Only what a host really charged. Gateways put their own estimates under `cost` too.
fn stated_cost(usage: &Usage, host: Option<&str>) -> Result<Option<i128>, Fault> {
    let amount = |value: Json, parse: fn(&str) -> Option<i128>| {
        let plausible =
            parse(value.written()).filter(|units| (0..money::ONE * 10i128.pow(18)).contains(units));
        plausible.ok_or(Fault::from("the stated cost is negative, too large or not a number"))
    };
    const TICKS_PER_DOLLAR: i128 = 10_000_000_000;
    Ok(match host {
        _ if !usage.ticks.is_null() => Some(amount(usage.ticks, money::parse)? / TICKS_PER_DOLLAR),
        Some("openrouter") if !usage.is_byok => Some(amount(usage.cost, money::parse_float)?),
        // With the caller's own key, the fee alone would pass for the whole cost.
        Some("openrouter") if !usage.upstream_cost.is_null() => {
            Some(amount(usage.cost, money::parse_float)? + amount(usage.upstream_cost, money::parse_float)?)
        }
        _ => None,
    })
}
