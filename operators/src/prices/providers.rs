//! Providers' names, and whose prices apply to whom.

/// Each provider, then other spellings of it, all as [`canonical`] folds them.
#[rustfmt::skip]
const SPELLINGS: &[(&str, &[&str])] = &[
    ("anthropic", &["claude"]),
    ("aws", &["amazon", "amazon_bedrock", "aws_bedrock", "bedrock", "bedrock_converse"]),
    ("azure", &["az_ai_inference", "az_ai_openai", "azure_ai", "azure_ai_inference", "azure_ai_openai", "azure_openai"]),
    ("cerebras", &[]),
    ("cohere", &["cohere_chat"]),
    ("deepinfra", &[]),
    ("deepseek", &[]),
    ("fireworks", &["fireworks_ai"]),
    ("google", &[
        "gcp", "gcp_gemini", "gcp_gen_ai", "gcp_vertex_ai", "gemini", "google_ai_studio", "google_genai",
        "google_generative_ai", "google_gla", "google_vertex", "vertex", "vertex_ai", "vertex_ai_beta", "vertexai",
    ]),
    ("groq", &[]),
    ("minimax", &[]),
    ("mistral", &["mistral_ai", "mistralai"]),
    ("moonshot", &["moonshot_ai", "moonshotai"]),
    ("openai", &["open_ai", "text_completion_openai"]),
    ("openrouter", &["open_router"]),
    ("perplexity", &[]),
    ("together", &["together_ai", "togetherai"]),
    ("voyage", &["voyage_ai", "voyageai"]),
    ("xai", &["x_ai"]),
    ("zai", &["z_ai"]),
];

/// Vendors that sell their own models, and how those models' names begin.
#[rustfmt::skip]
const VENDORS: &[(&str, &[&str])] = &[
    ("anthropic", &["claude-"]),
    ("aws", &["amazon.", "anthropic.", "arn:aws", "global."]),
    ("cohere", &["command-"]),
    ("deepseek", &["deepseek-"]),
    ("google", &["gemini-", "models/gemini-"]),
    ("minimax", &["minimax-"]),
    ("mistral", &["codestral", "devstral", "magistral", "ministral", "mistral-", "open-mi", "pixtral", "voxtral"]),
    ("moonshot", &["kimi-", "moonshot-"]),
    ("openai", &["chatgpt-", "codex-", "computer-use-", "ft:gpt-", "ft:o4", "gpt-", "o1", "o3", "o4", "omni-moderation", "text-embedding-3", "text-embedding-ada"]),
    ("perplexity", &["sonar"]),
    ("voyage", &["voyage-"]),
    ("xai", &["grok-"]),
];

/// The name that the catalogue uses. One that it does not know is only folded.
pub(super) fn canonical(provider: &str) -> String {
    let folded = provider.trim().to_lowercase().replace(['-', '.', ' '], "_");
    // The Vercel AI SDK appends the API: `openai.responses`.
    let bare = ["_chat", "_messages", "_responses"].iter().find_map(|api| folded.strip_suffix(api));
    let bare = bare.unwrap_or(&folded);
    let known = SPELLINGS.iter().find(|(name, others)| *name == bare || others.contains(&bare));
    known.map_or(folded, |(name, _)| (*name).to_owned())
}

/// Who served a call whose record does not say: the model's vendor, or a host that its name spells out.
pub(super) fn infer(model: &str) -> Option<&'static str> {
    let vendor_of = |model: &str| {
        let vendor = VENDORS.iter().find(|(_, starts)| starts.iter().any(|start| model.starts_with(start)));
        vendor.map(|(name, _)| *name).or(super::names::without_geography(model).map(|_| "aws"))
    };
    let prefixed = model.split_once('/').and_then(|(prefix, rest)| {
        let prefix = canonical(prefix);
        Some((SPELLINGS.iter().find(|(name, _)| *name == prefix)?.0, rest))
    });
    match prefixed {
        // `google/gemma-3` names who made the weights, and not who ran them.
        Some((named, rest)) if named != "aws" && VENDORS.iter().any(|(vendor, _)| *vendor == named) => {
            vendor_of(rest)
        }
        Some((host, _)) => Some(host),
        None => vendor_of(model),
    }
}

/// The provider, then the vendors whose models it resells at their own list prices.
pub(super) fn price_lists(provider: &str) -> impl Iterator<Item = &str> {
    let resold: &[&str] = match provider {
        "azure" => &["openai", "anthropic"],
        "google" => &["anthropic"],
        _ => &[],
    };
    std::iter::once(provider).chain(resold.iter().copied())
}
