//! The only ways in which a model's name may differ from a listed one: a snapshot's date and
//! what a host puts around it. Likeness counts for nothing.

use super::providers;

/// `#` is a digit.
const DATES: &[&str] = &["-########", "@########", "-####-##-##"];
const GEMINI_VERSIONS: &[&str] = &["-00#", "@00#"];
const PREVIEW_DATES: &[&str] = &["-##-##", "-##-####"];
const CLAUDE_MARKS: &[&str] = &["-latest", "@latest", "@default", "-v#"];
const BEDROCK_VERSIONS: &[&str] = &["-v#:#", "-v#", ":#"];
/// Bedrock's cross-region profiles. `global.` and `us-gov.` have prices of their own.
const GEOGRAPHIES: &[&str] = &["us.", "eu.", "apac.", "au.", "ca.", "in.", "jp."];

/// The names to look a lower-case model name up by, the most exact first.
pub(super) fn spellings(provider: &str, model: &str) -> Vec<String> {
    let mut stems = vec![model];
    let mut name = model.strip_suffix("[1m]").unwrap_or(model);
    if let Some((prefix, rest)) = name.split_once('/')
        && providers::canonical(prefix) == provider
    {
        name = rest;
    }
    let is_path = match provider {
        "google" => name.starts_with("models/") || name.contains("publishers/"),
        "aws" => name.starts_with("arn:") || name.starts_with("converse/") || name.starts_with("invoke/"),
        _ => false,
    };
    if is_path {
        name = name.rsplit('/').next().unwrap_or(name);
    }
    // `ft:BASE:owner:suffix:id` is priced as `ft:BASE`.
    if name.starts_with("ft:") {
        name = name.match_indices(':').nth(1).map_or(name, |(end, _)| &name[..end]);
    }
    // Azure writes a fine-tune as `BASE.ft-id`.
    name = name.find(".ft-").map_or(name, |at| &name[..at + ".ft".len()]);
    stems.push(name);
    if provider == "aws" {
        let local = without_geography(name).unwrap_or(name);
        stems.extend([local, local.strip_prefix("anthropic.").unwrap_or(local)]);
    }
    let mut spellings: Vec<String> = Vec::new();
    for stem in stems {
        // Real names end in at most a version, a date and a mark.
        for name in std::iter::successors(Some(stem), |name| shorter(provider, name)).take(4) {
            if !spellings.iter().any(|seen| seen == name) {
                spellings.push(name.to_owned());
            }
        }
    }
    spellings
}

/// Equal for two ways to write one model's name: `claude-sonnet-4-5` and `claude-4.5-sonnet`.
pub(super) fn words(model: &str) -> (Vec<&str>, Vec<&str>) {
    let words = model.split(['-', '.', '_', ' ']).filter(|word| !["0", "latest"].contains(word));
    words.partition(|word| word.starts_with(|c: char| c.is_ascii_digit()))
}

/// One name for all of a provider's spellings.
pub fn provider_name(provider: &str) -> String {
    providers::canonical(provider)
}

/// The provider that a call's record names, or else the one that its model implies.
pub fn served_by(provider: Option<&str>, model: &str) -> String {
    let implied = || providers::infer(&model.to_lowercase()).unwrap_or_default().to_owned();
    provider.map_or_else(implied, providers::canonical)
}

/// A model's name without its snapshot, and a key that is equal for all ways to write that.
pub fn undated_name(provider: &str, model: &str) -> (String, String) {
    let name = spellings(provider, &model.trim().to_lowercase().replace(' ', "-")).pop().unwrap_or_default();
    let (numbers, words) = words(&name);
    let key = [words, numbers].concat().join(" ");
    (name, key)
}

pub(super) fn without_geography(model: &str) -> Option<&str> {
    GEOGRAPHIES.iter().find_map(|prefix| model.strip_prefix(prefix))
}

fn shorter<'a>(provider: &str, name: &'a str) -> Option<&'a str> {
    let strip = |shapes: &[&str]| shapes.iter().find_map(|shape| strip_shape(name, shape));
    strip(DATES)
        .or_else(|| strip(BEDROCK_VERSIONS).filter(|_| provider == "aws"))
        .or_else(|| strip(CLAUDE_MARKS).filter(|_| name.starts_with("claude-")))
        .or_else(|| strip(GEMINI_VERSIONS).filter(|_| name.starts_with("gemini-")))
        .or_else(|| strip(PREVIEW_DATES).filter(|rest| rest.ends_with("-preview")))
}

fn strip_shape<'a>(name: &'a str, shape: &str) -> Option<&'a str> {
    let (rest, end) = name.split_at_checked(name.len().checked_sub(shape.len())?)?;
    let fits = |(have, want): (u8, u8)| if want == b'#' { have.is_ascii_digit() } else { have == want };
    end.bytes().zip(shape.bytes()).all(fits).then_some(rest)
}

/// Whether `name` fits a pattern in which `*` stands for any text.
pub(super) fn fits(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
    inner
        .and_then(|inner| middle.split('*').try_fold(inner, |left, part| Some(left.split_once(part)?.1)))
        .is_some()
}
