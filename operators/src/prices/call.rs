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

/// A count for each of [`Unit::ALL`]. Reasoning is still inside the output here, because few
/// models price it apart and some providers count it loosely.
pub(super) type Quantities = [i64; Unit::COUNT];

impl Call<'_> {
    /// The length that long-context rates go by.
    pub(super) fn prompt(&self) -> i64 {
        let whole = self.input_tokens.saturating_add(self.cache_read_tokens);
        self.context_tokens.unwrap_or(whole.saturating_add(self.cache_write_tokens))
    }

    /// None if a count is negative or absurd, or parts exceed their bucket.
    #[inline]
    pub(super) fn quantities(&self) -> Option<Quantities> {
        let rest =
            |bucket: i64, parts: &[i64]| parts.iter().fold(bucket, |rest, part| rest.wrapping_sub(*part));
        let quantities = [
            rest(
                self.input_tokens,
                &[self.input_audio_tokens, self.input_image_tokens, self.input_video_tokens],
            ),
            rest(self.cache_read_tokens, &[self.cache_read_audio_tokens, self.cache_read_image_tokens]),
            rest(self.cache_write_tokens, &[self.cache_write_1h_tokens, self.cache_write_12h_tokens]),
            rest(
                self.output_tokens,
                &[self.output_audio_tokens, self.output_image_tokens, self.output_video_tokens],
            ),
            self.cache_write_1h_tokens,
            self.cache_write_12h_tokens,
            self.reasoning_tokens,
            self.input_audio_tokens,
            self.input_image_tokens,
            self.input_video_tokens,
            self.cache_read_audio_tokens,
            self.cache_read_image_tokens,
            self.output_audio_tokens,
            self.output_image_tokens,
            self.output_video_tokens,
            self.web_searches,
            self.file_searches,
            i64::from(self.web_searches > 0),
            1,
        ];
        // Below 2^48, far above `MAX_COUNT`, nothing wrapped and a cost fits the money type.
        (quantities.iter().fold(0, |bits, quantity| bits | quantity) >> 48 == 0).then_some(quantities)
    }
}
