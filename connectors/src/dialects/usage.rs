//! A `usage` object as reported, in any provider's spelling. `tokens` gives it meaning.

use weir_engine::events::MAX_COUNT;
use weir_engine::money;

use super::Fault;
use crate::json::{Cursor, Json, Kind, Step, object_in_order};

#[derive(Clone, Copy)]
pub enum Count {
    /// `prompt_tokens` and `completion_tokens`. Some gateways send the next two beside them.
    Prompt,
    Completion,
    Input,
    Output,
    Total,
    /// Cache counts under names that mean a part of the prompt.
    Cached,
    Written,
    /// Cache counts under Anthropic's and Bedrock's names, which mean an addition to the prompt.
    AddedRead,
    AddedWrite,
    Missed,
    Written5m,
    Written1h,
    Written12h,
    Reasoning,
    /// Gemini's counts that lie outside its prompt and its candidates.
    ToolPrompt,
    Thoughts,
    InputAudio,
    InputImage,
    InputVideo,
    CachedAudio,
    CachedImage,
    CachedVideo,
    OutputAudio,
    OutputImage,
    OutputVideo,
    WebSearches,
}

use Count::*;

/// Keys that only one API writes.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Style {
    #[default]
    Common,
    Gemini,
    Bedrock,
    Cohere,
}

#[derive(Clone, Default)]
pub struct Usage<'a> {
    counts: [i64; WebSearches as usize + 1],
    stated: u32,
    pub style: Style,
    /// What is wrong with a count, if anything is.
    pub flaw: Option<&'static str>,
    /// Whether tokens are counted under a name that we do not know.
    pub has_unknown: bool,
    /// Set by keys that only one host writes.
    pub host: Option<&'static str>,
    pub is_byok: bool,
    pub is_fast: bool,
    pub tier: Json<'a>,
    pub region: Json<'a>,
    pub iterations: Json<'a>,
    pub cost: Json<'a>,
    pub upstream_cost: Json<'a>,
    pub ticks: Json<'a>,
}

/// A whole number within the limit. `12.0` and `"12"` are twelve.
pub fn count(value: Json) -> Result<i64, &'static str> {
    let too_large = "a count is above the limit of 1,000,000,000,000";
    let text = value.written();
    let whole = match text.parse::<i64>() {
        Ok(whole) => i128::from(whole),
        Err(_) => match money::parse(text) {
            Some(units) if units % money::ONE != 0 => return Err("a count is not a whole number"),
            Some(units) => units / money::ONE,
            None if value.kind() == Kind::Number => return Err(too_large),
            None => return Err("a count is not a number"),
        },
    };
    if whole < 0 {
        return Err("a count is negative");
    }
    i64::try_from(whole).ok().filter(|whole| *whole <= MAX_COUNT).ok_or(too_large)
}

impl<'a> Usage<'a> {
    pub fn of(object: Json<'a>) -> Self {
        let mut usage = Self::default();
        if object.kind() == Kind::Object {
            let read = usage.read(&mut Cursor::new(object.written()));
            debug_assert!(read.is_ok());
        }
        usage
    }

    pub fn get(&self, name: Count) -> i64 {
        self.counts[name as usize]
    }

    pub fn has(&self, name: Count) -> bool {
        self.stated & 1 << name as u32 != 0
    }

    /// Whether there is anything to reconcile, or to refuse.
    pub fn is_reported(&self) -> bool {
        self.stated != 0 || self.flaw.is_some() || self.has_unknown
    }

    pub fn check(&self) -> Result<(), Fault> {
        self.flaw.map_or(Ok(()), |flaw| Err(flaw.into()))
    }

    /// Hosts repeat a count under several names, and leave some of them at zero.
    #[inline(always)]
    pub fn raise(&mut self, name: Count, count: i64) {
        self.counts[name as usize] = self.get(name).max(count);
        self.stated |= 1 << name as u32;
    }

    pub fn set(&mut self, name: Count, value: Json) {
        if let Some(count) = self.checked(value) {
            self.raise(name, count);
        }
    }

    fn add(&mut self, name: Count, value: Json) {
        if let Some(count) = self.checked(value) {
            self.raise(name, self.get(name) + count);
        }
    }

    fn checked(&mut self, value: Json) -> Option<i64> {
        if value.is_null() {
            return None;
        }
        count(value).inspect_err(|flaw| self.flaw = Some(flaw)).ok()
    }

    #[inline(always)]
    fn take(&mut self, name: Option<Count>, cursor: &mut Cursor<'a>) -> Step {
        match (cursor.small_integer(), name) {
            (Some(count), Some(name)) => self.raise(name, count),
            (Some(_), None) => {}
            (None, Some(name)) => self.take_unusual(name, cursor)?,
            (None, None) => cursor.skip()?,
        }
        Ok(())
    }

    #[inline(never)]
    fn take_unusual(&mut self, name: Count, cursor: &mut Cursor<'a>) -> Step {
        cursor.value().map(|value| self.set(name, value))
    }

    #[inline(never)]
    pub fn read(&mut self, cursor: &mut Cursor<'a>) -> Step {
        object_in_order!(cursor,
            "prompt_tokens" "completion_tokens" "input_tokens" "cache_creation_input_tokens"
            "cache_read_input_tokens" "cache_creation" "input_tokens_details" "output_tokens"
            "output_tokens_details" "total_tokens" "prompt_tokens_details" "completion_tokens_details"
            "service_tier",
            |cursor, key| self.member(key, cursor)
        )
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn member(&mut self, key: &str, cursor: &mut Cursor<'a>) -> Step {
        let name = match key {
            "prompt_tokens" => Prompt,
            "completion_tokens" => Completion,
            "input_tokens" => Input,
            "output_tokens" => Output,
            "total_tokens" => Total,
            "cache_read_input_tokens" => AddedRead,
            "cache_creation_input_tokens" => AddedWrite,
            "prompt_tokens_details" | "input_tokens_details" | "input_token_details" => {
                return self.input_details(cursor);
            }
            "completion_tokens_details" | "output_tokens_details" | "output_token_details" => {
                return self.output_details(cursor);
            }
            "cache_creation" => return self.lifetimes(cursor),
            "service_tier" | "serviceTier" | "trafficType" | "traffic_type" => {
                return cursor.value().map(|tier| self.tier = tier.or(self.tier));
            }
            _ => return self.read_other(key, cursor),
        };
        self.take(Some(name), cursor)
    }

    #[inline(never)]
    fn input_details(&mut self, cursor: &mut Cursor<'a>) -> Step {
        // Google's Python SDK writes its list of modalities under OpenAI's key.
        if cursor.peek() == b'[' {
            return cursor.value().map(|list| self.modalities(list, [InputAudio, InputImage, InputVideo]));
        }
        object_in_order!(cursor, "cached_tokens" "audio_tokens", |cursor, key| self.input_detail(key, cursor))
    }

    #[inline(always)]
    fn input_detail(&mut self, key: &str, cursor: &mut Cursor<'a>) -> Step {
        let name = match key {
            "cached_tokens" => Some(Cached),
            "cache_write_tokens" | "cache_creation_tokens" => Some(Written),
            "audio_tokens" => Some(InputAudio),
            "image_tokens" => Some(InputImage),
            "video_tokens" => Some(InputVideo),
            "cache_write_tokens_details" | "cache_creation_token_details" => return self.lifetimes(cursor),
            "cached_tokens_details" => {
                let [audio, image] = cursor.value()?.fields(["audio_tokens", "image_tokens"]);
                self.set(CachedAudio, audio);
                self.set(CachedImage, image);
                return Ok(());
            }
            _ => None,
        };
        self.take(name, cursor)
    }

    #[inline(never)]
    fn output_details(&mut self, cursor: &mut Cursor<'a>) -> Step {
        object_in_order!(cursor,
            "reasoning_tokens" "audio_tokens" "accepted_prediction_tokens" "rejected_prediction_tokens",
            |cursor, key| {
                let name = match key {
                    "reasoning_tokens" | "thinking_tokens" => Some(Reasoning),
                    "audio_tokens" => Some(OutputAudio),
                    "image_tokens" => Some(OutputImage),
                    "video_tokens" => Some(OutputVideo),
                    _ => None,
                };
                self.take(name, cursor)
            }
        )
    }

    #[inline(never)]
    fn lifetimes(&mut self, cursor: &mut Cursor<'a>) -> Step {
        object_in_order!(cursor, "ephemeral_5m_input_tokens" "ephemeral_1h_input_tokens", |cursor, key| {
            let name = match key {
                "ephemeral_5m_input_tokens" => Some(Written5m),
                "ephemeral_1h_input_tokens" => Some(Written1h),
                "ttl_12h_tokens" => Some(Written12h),
                _ => None,
            };
            self.take(name, cursor)
        })
    }

    #[inline(never)]
    fn read_other(&mut self, key: &str, cursor: &mut Cursor<'a>) -> Step {
        let value = cursor.value()?;
        let (name, style) = match key {
            "cached_tokens"
            | "num_cached_tokens"
            | "prompt_cache_hit_tokens"
            | "cached_input_tokens"
            | "cache_read_tokens" => (Cached, self.style),
            "cache_write_tokens" | "cache_write_input_tokens" => (Written, self.style),
            "prompt_cache_miss_tokens" => (Missed, self.style),
            "reasoning_tokens" | "reasoning_output_tokens" => (Reasoning, self.style),
            "inputTokens" => (Input, Style::Bedrock),
            "outputTokens" => (Output, Style::Bedrock),
            "totalTokens" => (Total, Style::Bedrock),
            "cacheReadInputTokens" | "cacheReadInputTokenCount" => (AddedRead, Style::Bedrock),
            "cacheWriteInputTokens" | "cacheWriteInputTokenCount" => (AddedWrite, Style::Bedrock),
            "promptTokenCount" | "prompt_token_count" => (Input, Style::Gemini),
            "candidatesTokenCount" | "candidates_token_count" | "responseTokenCount" => {
                (Output, Style::Gemini)
            }
            "totalTokenCount" | "total_token_count" => (Total, Style::Gemini),
            "cachedContentTokenCount" | "cached_content_token_count" => (Cached, Style::Gemini),
            "toolUsePromptTokenCount" | "tool_use_prompt_token_count" => (ToolPrompt, Style::Gemini),
            "thoughtsTokenCount" | "thoughts_token_count" => (Thoughts, Style::Gemini),
            _ => {
                self.note(key, value);
                return Ok(());
            }
        };
        self.style = style;
        self.set(name, value);
        Ok(())
    }

    /// Everything that is not a plain count.
    fn note(&mut self, key: &str, value: Json<'a>) {
        match key {
            "inference_geo" => self.region = value,
            "speed" => self.is_fast = value.written() == "fast",
            "iterations" => self.iterations = value,
            "server_tool_use" | "server_tool_use_details" => {
                self.set(WebSearches, value.get("web_search_requests"))
            }
            "server_side_tool_usage_details" => self.set(WebSearches, value.get("web_search_calls")),
            "cost" => self.cost = value,
            "cost_details" => self.upstream_cost = value.get("upstream_inference_cost"),
            "is_byok" => (self.is_byok, self.host) = (value.boolean() == Some(true), Some("openrouter")),
            "cost_in_usd_ticks" => (self.ticks, self.host) = (value, Some("xai")),
            "queue_time" => self.host = Some("groq"),
            "promptTokensDetails" | "toolUsePromptTokensDetails" | "tool_use_prompt_tokens_details" => {
                self.modalities(value, [InputAudio, InputImage, InputVideo])
            }
            "cacheTokensDetails" | "cache_tokens_details" => {
                self.modalities(value, [CachedAudio, CachedImage, CachedVideo]);
            }
            "candidatesTokensDetails" | "candidates_tokens_details" | "responseTokensDetails" => {
                self.modalities(value, [OutputAudio, OutputImage, OutputVideo]);
            }
            "cacheDetails" => {
                for [lifetime, tokens] in value.items().iter().map(|item| item.fields(["ttl", "inputTokens"]))
                {
                    self.add(if lifetime.written() == "1h" { Written1h } else { Written5m }, tokens);
                }
            }
            "billed_units" => {
                let [input, output] = value.fields(["input_tokens", "output_tokens"]);
                (self.style, self.host) = (Style::Cohere, Some("cohere"));
                self.set(Input, input);
                self.set(Output, output);
            }
            _ => {
                let counts = value.kind() == Kind::Number && value.written() != "0";
                self.has_unknown |= counts && (key.contains("token") || key.contains("Token"));
            }
        }
    }

    fn modalities(&mut self, list: Json, [audio, image, video]: [Count; 3]) {
        for item in list.items() {
            let [modality, camel, snake] = item.fields(["modality", "tokenCount", "token_count"]);
            match modality.written() {
                "AUDIO" => self.add(audio, camel.or(snake)),
                // Gemini reads and bills a document's pages as images.
                "IMAGE" | "DOCUMENT" => self.add(image, camel.or(snake)),
                "VIDEO" => self.add(video, camel.or(snake)),
                _ => {}
            }
        }
    }
}
