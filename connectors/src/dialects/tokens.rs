//! Turns reported counts into disjoint buckets, or says why they do not add up.

use weir_engine::events::MAX_COUNT;

use super::Fault;
use super::usage::Count::*;
use super::usage::{Count, Style, Usage};

#[derive(Clone, Copy, Default)]
pub struct Media {
    pub audio: i64,
    pub image: i64,
    pub video: i64,
}

impl Media {
    fn of(usage: &Usage, [audio, image, video]: [Count; 3]) -> Self {
        Self { audio: usage.get(audio), image: usage.get(image), video: usage.get(video) }
    }

    fn sum(self) -> i64 {
        self.audio + self.image + self.video
    }
}

#[derive(Clone, Copy, Default)]
pub struct Tokens {
    pub input: i64,
    pub cache_read: i64,
    pub cache_write: i64,
    pub output: i64,
    pub reasoning: i64,
    pub cache_write_1h: i64,
    pub cache_write_12h: i64,
    pub input_media: Media,
    pub cached_media: Media,
    pub output_media: Media,
    /// The longest prompt of several, or 0.
    pub context: i64,
}

/// What is known about the writer of some counts. The same names mean different things by host.
#[derive(Clone, Copy, Default)]
pub struct Writer<'a> {
    pub provider: Option<&'a str>,
    pub model: Option<&'a str>,
    /// Instrumentation, which should count the cache within the prompt and sometimes does not.
    pub is_span: bool,
}

impl Tokens {
    pub fn prompt(&self) -> i64 {
        self.input + self.cache_read + self.cache_write
    }

    /// `None` if no usage was reported.
    #[inline]
    pub fn reconcile(usage: &Usage, writer: Writer) -> Result<Option<Self>, Fault> {
        if !usage.is_reported() {
            return Ok(None);
        }
        usage.check()?;
        let is_chat = usage.has(Prompt) || usage.has(Completion);
        let (input, output) = if is_chat { (Prompt, Completion) } else { (Input, Output) };
        if !usage.has(input) && !usage.has(output) {
            return Err(super::unknown::UNPLACED.into());
        }
        let mut prompt = usage.get(input) + usage.get(ToolPrompt);
        let mut output = usage.get(output) + usage.get(Thoughts);
        let mut reasoning = usage.get(Reasoning) + usage.get(Thoughts);
        let by_lifetime = usage.get(Written5m) + usage.get(Written1h) + usage.get(Written12h);
        // Cohere's cache count is of the raw prompt, not of the units that it bills.
        let read = if usage.style == Style::Cohere { 0 } else { usage.get(Cached).max(usage.get(AddedRead)) };
        let mut write = usage.get(Written).max(usage.get(AddedWrite));
        if !usage.has(Written) && !usage.has(AddedWrite) {
            write = by_lifetime;
        }

        let has_added_names = !is_chat && !usage.has(Cached) && !usage.has(Written);
        let is_openrouter = || writer.provider == Some("openrouter") || usage.host == Some("openrouter");
        if usage.has(Total) {
            match usage.get(Total) - prompt - output {
                0 => {}
                surplus if surplus == reasoning && usage.style != Style::Gemini => output += reasoning,
                surplus
                    if surplus == read + write
                        && (has_added_names || writer.is_span || usage.has(AddedRead)) =>
                {
                    prompt += surplus;
                }
                // Gemini's OpenAI-compatible endpoint counts thinking only in the total.
                surplus @ 1.. if reasoning == 0 && usage.style != Style::Gemini && is_gemini(writer) => {
                    (output, reasoning) = (output + surplus, surplus);
                }
                surplus => {
                    let (total, parts) = (usage.get(Total), usage.get(Total) - surplus);
                    return Err(Fault(format!(
                        "the token counts sum to {parts}, but the stated total is {total}"
                    )));
                }
            }
        } else {
            if has_added_names || (writer.is_span && read + write > prompt) {
                prompt += read + write;
            }
            if (is_chat && writer.provider == Some("xai")) || (writer.is_span && reasoning > output) {
                output += reasoning;
            }
        }
        // OpenRouter reports a Gemini cache that one call both made and used as written and as read.
        if read + write > prompt && write <= prompt && is_openrouter() {
            write = (write - read).max(0);
        }
        // It also estimates reasoning with its own tokenizer, which can exceed the billed output.
        if reasoning > output && is_openrouter() {
            reasoning = output;
        }

        let mut tokens = Self {
            input: prompt - read - write,
            cache_read: read,
            cache_write: write,
            output,
            reasoning,
            cache_write_1h: usage.get(Written1h),
            cache_write_12h: usage.get(Written12h),
            input_media: Media::of(usage, [InputAudio, InputImage, InputVideo]),
            cached_media: Media::of(usage, [CachedAudio, CachedImage, CachedVideo]),
            output_media: Media::of(usage, [OutputAudio, OutputImage, OutputVideo]),
            context: 0,
        };
        if usage.has(Missed) && usage.get(Missed) + read != prompt {
            return Err("cache hits and misses do not sum to the prompt".into());
        }
        if tokens.input_media.sum() > 0 {
            tokens.split_media();
        }
        tokens.check()?;
        Ok(Some(tokens))
    }

    /// Media are reported for the whole prompt; ours are for the uncached part. Where a report does
    /// not say what was cached, text goes first and only the media that cannot fit follow.
    fn split_media(&mut self) {
        let (input, cached) = (&mut self.input_media, &mut self.cached_media);
        let mut kinds = [
            (&mut input.video, &mut cached.video),
            (&mut input.image, &mut cached.image),
            (&mut input.audio, &mut cached.audio),
        ];
        let mut excess = -self.input - self.cache_write;
        for (input, cached) in &mut kinds {
            **input = (**input - **cached).max(0);
            excess += **input;
        }
        for (input, cached) in &mut kinds {
            let moved = excess.clamp(0, **input);
            (**input, **cached, excess) = (**input - moved, **cached + moved, excess - moved);
        }
        // Media that were written to the cache have no column of their own.
        let mut written = kinds.iter().map(|(input, _)| **input).sum::<i64>() - self.input;
        for (input, _) in kinds {
            let moved = written.clamp(0, *input);
            (*input, written) = (*input - moved, written - moved);
        }
    }

    #[inline]
    pub fn check(&self) -> Result<(), Fault> {
        let cause = if self.input < 0 {
            "more tokens are cached than the prompt holds"
        } else if self.reasoning > self.output {
            "more tokens are reasoning than the output holds"
        } else if self.cache_write_1h + self.cache_write_12h > self.cache_write {
            "the cache writes by lifetime exceed all cache writes"
        } else if self.cached_media.sum() > self.cache_read || self.output_media.sum() > self.output {
            "the audio, image and video tokens exceed the count that they are part of"
        } else if self.prompt().max(self.output) > MAX_COUNT {
            "a count is above the limit of 1,000,000,000,000"
        } else {
            return Ok(());
        };
        Err(cause.into())
    }

    /// Adds a further sampling of the same model.
    pub fn add(&mut self, other: &Self) -> Result<(), Fault> {
        self.input += other.input;
        self.cache_read += other.cache_read;
        self.cache_write += other.cache_write;
        self.cache_write_1h += other.cache_write_1h;
        self.output += other.output;
        self.check()
    }
}

fn is_gemini(writer: Writer) -> bool {
    writer.provider == Some("google") || writer.model.is_some_and(|model| model.contains("gemini"))
}
