//! What one call used.

use super::rates::Unit;

/// The counts of a call, named and nested as the columns of `model_calls` are.
#[derive(Debug, Clone, Copy, Default)]
pub struct Call<'a> {
    /// Microseconds since 1970 UTC.
    pub event_time: Option<i64>,
    pub account: Option<&'a str>,
    pub stated_cost: Option<i128>,
    /// True when the call reported no counts, which is not the same as counts of zero.
    pub no_usage: bool,
    pub context_tokens: Option<i64>,
    pub input_tokens: i64,
    pub cache_read_tokens: i64,
    pub cache_write_tokens: i64,
    pub output_tokens: i64,
    pub cache_write_1h_tokens: i64,
    pub cache_write_12h_tokens: i64,
    pub reasoning_tokens: i64,
    pub input_audio_tokens: i64,
    pub input_image_tokens: i64,
    pub input_video_tokens: i64,
    pub cache_read_audio_tokens: i64,
    pub cache_read_image_tokens: i64,
    pub output_audio_tokens: i64,
    pub output_image_tokens: i64,
    pub output_video_tokens: i64,
    pub web_searches: i64,
    pub file_searches: i64,
}

impl Call<'_> {
    /// The length that long-context rates go by.
    #[inline]
    pub(super) fn prompt(&self) -> i64 {
        let whole = self.input_tokens.saturating_add(self.cache_read_tokens);
        self.context_tokens.unwrap_or(whole.saturating_add(self.cache_write_tokens))
    }

    /// Divides the call among the units. A quantity is negative where parts exceed their bucket.
    /// Reasoning stays in the output unless it has a rate, because some providers count it loosely.
    #[inline(always)]
    pub(super) fn split(&self, reasoning_apart: bool, mut each: impl FnMut(Unit, i64)) {
        let reasoning = if reasoning_apart { self.reasoning_tokens } else { 0 };
        let parts = [
            (Unit::InputAudio, self.input_audio_tokens),
            (Unit::InputImage, self.input_image_tokens),
            (Unit::InputVideo, self.input_video_tokens),
        ];
        bucket(Unit::Input, self.input_tokens, parts, &mut each);
        let parts = [
            (Unit::CacheReadAudio, self.cache_read_audio_tokens),
            (Unit::CacheReadImage, self.cache_read_image_tokens),
        ];
        bucket(Unit::CacheRead, self.cache_read_tokens, parts, &mut each);
        let parts = [
            (Unit::CacheWrite1h, self.cache_write_1h_tokens),
            (Unit::CacheWrite12h, self.cache_write_12h_tokens),
        ];
        bucket(Unit::CacheWrite, self.cache_write_tokens, parts, &mut each);
        let parts = [
            (Unit::Reasoning, reasoning),
            (Unit::OutputAudio, self.output_audio_tokens),
            (Unit::OutputImage, self.output_image_tokens),
            (Unit::OutputVideo, self.output_video_tokens),
        ];
        bucket(Unit::Output, self.output_tokens, parts, &mut each);
        each(Unit::WebSearch, self.web_searches);
        each(Unit::FileSearch, self.file_searches);
        each(Unit::GroundedCall, i64::from(self.web_searches > 0));
        each(Unit::Request, 1);
    }
}

#[inline(always)]
fn bucket<const N: usize>(unit: Unit, whole: i64, parts: [(Unit, i64); N], each: &mut impl FnMut(Unit, i64)) {
    each(unit, parts.iter().fold(whole, |rest, (_, part)| rest.wrapping_sub(*part)));
    for (unit, part) in &parts {
        each(*unit, *part);
    }
}
