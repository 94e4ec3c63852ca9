//! The `prices` section of `weir.yaml`.

use std::str::FromStr;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};
use weir_engine::config::ConfigPath;
use weir_engine::{config_from_text, money};

use super::card::{format_time, parse_time};
use super::rates::Unit;

/// Your own rates and model names, on top of the catalogue's list prices.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PricesConfig {
    /// Negotiated rates and self-hosted models. The most specific entry that covers a call prices it.
    pub models: Vec<ModelPrice>,
    /// Names found in logs, each with the model to price it as.
    pub aliases: IndexMap<String, String>,
    /// A file from `weir prices import`, to use instead of the built-in catalogue.
    #[serde(serialize_with = "write_path", skip_serializing_if = "Option::is_none")]
    pub catalogue: Option<ConfigPath>,
}

fn write_path<S: Serializer>(path: &Option<ConfigPath>, output: S) -> Result<S::Ok, S::Error> {
    let fields = path.as_ref().map(|path| [("base", path.base.as_path()), ("text", path.text.as_ref())]);
    fields.map(IndexMap::from).serialize(output)
}

/// Which calls an entry covers, and what they cost. Token rates are US dollars per million.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ModelPrice {
    /// The model, with its dated snapshots. `*` stands for any text. Default: every model.
    pub model: Option<String>,
    /// Only calls that this provider served.
    pub provider: Option<String>,
    /// Only this account's calls.
    pub account: Option<String>,
    /// Only this tier: `standard`, `batch`, `flex`, `priority` and so on.
    pub service_tier: Option<String>,
    /// Only calls pinned to this region, or `global` for those that are not pinned.
    pub region: Option<String>,
    /// Only calls whose whole prompt is longer than this.
    pub above_tokens: Option<u32>,
    /// Only calls at or after this date (UTC) or RFC 3339 time.
    pub from: Option<Moment>,
    /// Only calls before this date (UTC) or RFC 3339 time.
    pub until: Option<Moment>,
    /// The model, provider or tier is meant as written, though the catalogue has one with nearly that name.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unlisted: bool,
    /// The calls cost nothing.
    pub free: bool,
    /// What comes off the list price, such as `15%`.
    pub discount: Option<Percent>,
    /// Uncached prompt tokens.
    pub input: Option<Dollars>,
    /// Generated tokens.
    pub output: Option<Dollars>,
    /// Tokens read from a cache.
    pub cache_read: Option<Dollars>,
    /// Tokens written to a cache.
    pub cache_write: Option<Dollars>,
    /// Tokens cached for an hour.
    pub cache_write_1h: Option<Dollars>,
    /// Tokens cached for twelve hours.
    pub cache_write_12h: Option<Dollars>,
    /// Reasoning tokens.
    pub reasoning: Option<Dollars>,
    /// Audio in the prompt.
    pub input_audio: Option<Dollars>,
    /// Images in the prompt.
    pub input_image: Option<Dollars>,
    /// Video in the prompt.
    pub input_video: Option<Dollars>,
    /// Audio read from a cache.
    pub cache_read_audio: Option<Dollars>,
    /// Images read from a cache.
    pub cache_read_image: Option<Dollars>,
    /// Generated audio.
    pub output_audio: Option<Dollars>,
    /// Generated images.
    pub output_image: Option<Dollars>,
    /// Generated video.
    pub output_video: Option<Dollars>,
    /// Dollars per thousand web searches.
    pub web_search: Option<Dollars>,
    /// Dollars per thousand file searches.
    pub file_search: Option<Dollars>,
    /// Dollars per thousand calls that searched the web, however many times each.
    pub grounded_call: Option<Dollars>,
    /// Dollars per thousand calls, on top of their tokens.
    pub request: Option<Dollars>,
}

impl ModelPrice {
    pub(super) fn price(&self, unit: Unit) -> Option<Dollars> {
        match unit {
            Unit::Input => self.input,
            Unit::CacheRead => self.cache_read,
            Unit::CacheWrite => self.cache_write,
            Unit::Output => self.output,
            Unit::CacheWrite1h => self.cache_write_1h,
            Unit::CacheWrite12h => self.cache_write_12h,
            Unit::Reasoning => self.reasoning,
            Unit::InputAudio => self.input_audio,
            Unit::InputImage => self.input_image,
            Unit::InputVideo => self.input_video,
            Unit::CacheReadAudio => self.cache_read_audio,
            Unit::CacheReadImage => self.cache_read_image,
            Unit::OutputAudio => self.output_audio,
            Unit::OutputImage => self.output_image,
            Unit::OutputVideo => self.output_video,
            Unit::WebSearch => self.web_search,
            Unit::FileSearch => self.file_search,
            Unit::GroundedCall => self.grounded_call,
            Unit::Request => self.request,
        }
    }
}

/// An amount at the money type's scale.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(into = "String")]
pub struct Dollars(pub i128);

impl FromStr for Dollars {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let amount = money::parse(text.strip_prefix('$').unwrap_or(text)).filter(|amount| *amount >= 0);
        amount.map(Self).ok_or_else(|| format!("`{text}` is not a price in dollars, such as 0.25"))
    }
}

impl From<Dollars> for String {
    fn from(amount: Dollars) -> Self {
        money::format(amount.0, money::SCALE)
    }
}

/// From 0 to 100, at the money type's scale.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(into = "String")]
pub struct Percent(pub i128);

impl Percent {
    pub(super) const WHOLE: i128 = 100 * money::ONE;
}

impl FromStr for Percent {
    type Err = String;

    /// The sign is required: a bare `0.5` could mean a half or half a percent.
    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.strip_suffix('%').and_then(|number| money::parse(number.trim_end()));
        let percent = number.filter(|percent| (0..=Self::WHOLE).contains(percent));
        percent.map(Self).ok_or_else(|| format!("`{text}` is not a percentage from 0% to 100%, such as 15%"))
    }
}

impl From<Percent> for String {
    fn from(percent: Percent) -> Self {
        money::format(percent.0, money::SCALE) + "%"
    }
}

/// Microseconds since 1970 UTC.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(into = "String")]
pub struct Moment(pub i64);

impl FromStr for Moment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let fault = || format!("`{text}` is not a date such as 2026-03-01 or 2026-03-01T00:00:00+01:00");
        parse_time(text).map(Self).ok_or_else(fault)
    }
}

impl From<Moment> for String {
    fn from(moment: Moment) -> Self {
        format_time(moment.0)
    }
}

config_from_text!(Dollars);
config_from_text!(Percent);
config_from_text!(Moment);
