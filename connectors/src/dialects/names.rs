//! One spelling for providers, tiers and regions, and how far an id can be trusted.

use std::borrow::Cow;

use weir_engine::events::id_scope::{GLOBAL, SOURCE};

use super::rows::Name;
use crate::json::Json;

/// Shorter random parts than this could recur in another customer's log.
const UNIQUE_LENGTH: usize = 16;

/// The scope of an id, by its shape. `None` is a weak id, which counts as absent.
pub fn id_scope(id: &str) -> Option<&'static str> {
    let completion = id.strip_prefix("chatcmpl-").or_else(|| id.strip_prefix("cmpl-"));
    let random =
        completion.or_else(|| ["msg_", "resp_", "gen-"].iter().find_map(|start| id.strip_prefix(start)));
    let hex = |dashes: &[usize]| {
        id.bytes()
            .enumerate()
            .all(|(at, byte)| if dashes.contains(&at) { byte == b'-' } else { byte.is_ascii_hexdigit() })
            && id.bytes().any(|byte| !matches!(byte, b'0' | b'-'))
    };
    match (random, id.len()) {
        (Some(random), _) if random.len() >= UNIQUE_LENGTH => Some(GLOBAL),
        // Ollama draws from a thousand ids.
        (Some(random), _) if completion.is_some() && random.len() <= 3 => None,
        (_, 0) => None,
        (None, 36) if hex(&[8, 13, 18, 23]) => Some(GLOBAL),
        (None, 32) if hex(&[]) => Some(GLOBAL),
        _ => Some(SOURCE),
    }
}

/// Like [`id_scope`] for an id known to be a response's. Google's have no prefix to know them by.
pub fn response_scope(id: Json, provider: Option<&str>) -> Option<&'static str> {
    match id_scope(&id.text()) {
        Some(_) if provider == Some("google") && id.written().len() >= UNIQUE_LENGTH => Some(GLOBAL),
        scope => scope,
    }
}

fn lower(name: Cow<'_, str>) -> Cow<'_, str> {
    if name.bytes().any(|byte| byte.is_ascii_uppercase() || byte == b' ') {
        name.trim().to_ascii_lowercase().into()
    } else {
        name
    }
}

/// Our name for a provider, from its names in LiteLLM, OpenTelemetry and the SDKs, in lower case.
fn known_provider(name: &str) -> Option<&'static str> {
    Some(match name {
        "openai" | "openai.chat" | "openai.responses" | "text-completion-openai" => "openai",
        "anthropic" | "anthropic.messages" => "anthropic",
        "google"
        | "gemini"
        | "vertex"
        | "vertexai"
        | "vertex_ai"
        | "vertex-ai"
        | "vertex_ai_beta"
        | "google-vertex"
        | "google-gla"
        | "google_genai"
        | "google.generative-ai"
        | "gcp.gemini"
        | "gcp.vertex_ai"
        | "gcp.gen_ai" => "google",
        "aws" | "bedrock" | "bedrock_converse" | "aws.bedrock" | "aws_bedrock" | "aws-bedrock"
        | "amazon-bedrock" | "amazon bedrock" => "aws",
        "azure" | "azure_ai" | "azure_openai" | "azure-openai" | "azure openai" | "azure.ai.openai"
        | "azure.ai.inference" | "az.ai.openai" | "az.ai.inference" => "azure",
        "xai" | "x_ai" | "x-ai" | "x.ai" => "xai",
        "mistral" | "mistralai" | "mistral_ai" => "mistral",
        "together" | "together_ai" | "togetherai" => "together",
        "fireworks" | "fireworks_ai" => "fireworks",
        "cohere" | "cohere_chat" => "cohere",
        "ollama" | "ollama_chat" => "ollama",
        "deepseek" => "deepseek",
        "openrouter" => "openrouter",
        "groq" => "groq",
        "cerebras" => "cerebras",
        "perplexity" => "perplexity",
        _ => return None,
    })
}

/// A provider's name as someone stated it. One that we do not know is kept, in lower case.
pub fn provider(name: Json<'_>) -> Name<'_> {
    let name = name.filled()?;
    if let Some(known) = known_provider(&name) {
        return Some(known.into());
    }
    let name = lower(name);
    Some(known_provider(&name).map_or(name, Cow::from))
}

/// The host that instrumentation names. It may name a framework instead, and says `openai` or
/// `anthropic` for whatever is reached through those SDKs; none of these tells who bills.
pub fn instrumented_provider(name: Json, model: Option<&str>) -> Option<&'static str> {
    match known_provider(&lower(name.text()))? {
        "openai" | "anthropic" => None,
        // Google's agent kit names Google whichever model it calls.
        "google"
            if model
                .and_then(provider_of_model)
                .is_some_and(|maker| !matches!(maker, "google" | "anthropic" | "mistral")) =>
        {
            None
        }
        host => Some(host),
    }
}

pub fn provider_of_address(address: &str) -> Option<&'static str> {
    let host = address.split_once("://").map_or(address, |(_, rest)| rest).split(['/', ':']).next()?;
    let domain = host.rmatch_indices('.').nth(1).map_or(host, |(dot, _)| &host[dot + 1..]);
    match domain {
        "googleapis.com" => Some("google"),
        "amazonaws.com" => host.starts_with("bedrock").then_some("aws"),
        "x.ai" => Some("xai"),
        _ => known_provider(domain.split_once('.')?.0),
    }
}

/// The maker of a model that is sold under this very name by its maker. Open weights tell nothing.
pub fn provider_of_model(model: &str) -> Option<&'static str> {
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| model.starts_with(prefix));
    let maker = match model.as_bytes() {
        [b'g', b'p', b't', b'-', rest @ ..] => return (!rest.starts_with(b"oss")).then_some("openai"),
        [b'o', b'1'..=b'9'] | [b'o', b'1'..=b'9', b'-', ..] => "openai",
        _ if model.starts_with("claude-") => {
            return Some(if model.contains('@') { "google" } else { "anthropic" });
        }
        _ if starts(&["chatgpt-", "codex-", "ft:gpt-", "text-embedding-3", "text-embedding-ada"]) => {
            return Some("openai");
        }
        _ if model.contains("anthropic.claude")
            || model.contains("amazon.")
            || model.starts_with("arn:aws") =>
        {
            return Some("aws");
        }
        _ if starts(&["gemini-"]) => "google",
        _ if starts(&["grok-"]) => "xai",
        _ if starts(&["deepseek-chat", "deepseek-reasoner", "deepseek-v4-"]) => "deepseek",
        _ if starts(&["mistral-large", "mistral-medium", "mistral-small", "magistral-", "codestral-"]) => {
            "mistral"
        }
        _ => return None,
    };
    // A colon starts the tag of a local copy.
    (!model.contains(':')).then_some(maker)
}

#[inline(always)]
pub fn without_prefix<'a>(name: Cow<'a, str>, prefix: &str) -> Cow<'a, str> {
    match name {
        Cow::Borrowed(name) => name.strip_prefix(prefix).unwrap_or(name).into(),
        Cow::Owned(name) => name.strip_prefix(prefix).unwrap_or(&name).to_owned().into(),
    }
}

#[inline(always)]
pub fn model(name: Json<'_>) -> Name<'_> {
    Some(without_prefix(name.filled()?, "models/"))
}

#[inline(always)]
pub fn tier(name: Json<'_>) -> Name<'_> {
    if matches!(name.written(), "" | "default" | "standard") {
        return None;
    }
    let name = without_prefix(without_prefix(lower(name.text()), "on_demand_"), "service_tier_");
    match &*name {
        "default" | "standard" | "auto" | "on_demand" | "unspecified" | "traffic_type_unspecified" => None,
        _ => Some(name),
    }
}

#[inline(always)]
pub fn region(name: Json<'_>) -> Name<'_> {
    let unpinned = |name: &str| matches!(name, "" | "global" | "not_available");
    if unpinned(name.written()) { None } else { Some(lower(name.text())).filter(|name| !unpinned(name)) }
}
