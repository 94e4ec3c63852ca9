# What `weir prices import` changes in its sources, and why. docs/prices.md explains the keys.
checked: 2027-01-04
corrections:
  # Wrong or missing history
  - reason: Sonnet 4's long-context beta charged a premium above 200,000 tokens.
    models: [anthropic/claude-sonnet-4-0, google/claude-4-sonnet, "aws/*anthropic.claude-sonnet-4-20250514"]
    long_context: {above: 200000, input: 2, output: 1.5}

  - reason: The clouds charged Anthropic's long-context premium on the 4.6 models while it lasted.
    models: [google/claude-sonnet-4-6, "aws/*anthropic.claude-sonnet-4-6", "aws/*anthropic.claude-opus-4-6"]
    long_context: {above: 200000, input: 2, output: 1.5, until: 2026-03-13}

  - reason: Grok 4 doubled above 128,000 tokens. LiteLLM listed this until the models were retired.
    models: [xai/grok-4-0709, xai/grok-4-fast-*, xai/grok-4-1-fast-*]
    long_context: {above: 128000, input: 2, output: 2}

  - reason: Fast mode cost six times the standard rates on these. LiteLLM listed it until it was withdrawn.
    models: [anthropic/claude-opus-4-6, anthropic/claude-opus-4-7]
    tiers: {fast: 6}

  - reason: Fast mode cost twice the standard rates. LiteLLM listed it until it was withdrawn.
    models: [anthropic/claude-opus-4-8]
    tiers: {fast: 2}

  - reason: DeepSeek ended its night discount on 5 September 2025, and cut its prices with V3.2.
    models: [deepseek/deepseek-chat]
    card: >-
      input=0.27 cache_read=0.07 output=1.1
      | from=2025-02-26 hours=16:30-00:30 input=0.135 cache_read=0.035 output=0.55
      | from=2025-09-05T16:00:00Z input=0.56 cache_read=0.07 output=1.68
      | from=2025-09-29T10:00:00Z input=0.28 cache_read=0.028 output=0.42

  - reason: The same changes as for deepseek-chat.
    models: [deepseek/deepseek-reasoner]
    card: >-
      input=0.55 cache_read=0.14 output=2.19
      | from=2025-02-26 hours=16:30-00:30 input=0.135 cache_read=0.035 output=0.55
      | from=2025-09-05T16:00:00Z input=0.56 cache_read=0.07 output=1.68
      | from=2025-09-29T10:00:00Z input=0.28 cache_read=0.028 output=0.42

  - reason: Before the price cut, o3's cache reads cost a quarter of its input, as they did after.
    models: [openai/o3]
    card: >-
      input=10 cache_read=2.5 output=40 web_search=10 file_search=2.5
      | from=2025-06-10 input=2 cache_read=0.5 output=8 web_search=10 file_search=2.5

  - reason: >-
      V4 was repriced at 16:00 UTC on 16 August 2026, and doubles in two peak windows from then on.
      Weekends are off-peak from 23 August, Beijing time. The base cannot combine dates with hours.
    models: [deepseek/deepseek-v4-flash, deepseek/deepseek-flash]
    card: >-
      input=0.14 cache_read=0.0028 output=0.28
      | from=2026-08-16T16:00:00Z input=0.22 cache_read=0.007 output=0.66
      | from=2026-08-16T16:00:00Z hours=01:00-04:00 input=0.44 cache_read=0.014 output=1.32
      | from=2026-08-16T16:00:00Z hours=06:00-10:00 input=0.44 cache_read=0.014 output=1.32
      | from=2026-08-22T16:00:00Z input=0.22 cache_read=0.007 output=0.66
      | from=2026-08-22T16:00:00Z hours=01:00-04:00/12345 input=0.44 cache_read=0.014 output=1.32
      | from=2026-08-22T16:00:00Z hours=06:00-10:00/12345 input=0.44 cache_read=0.014 output=1.32
      | from=2026-09-10 input=0.15 cache_read=0.003 output=0.6
      | from=2026-09-10 hours=01:00-04:00/12345 input=0.3 cache_read=0.006 output=1.2
      | from=2026-09-10 hours=06:00-10:00/12345 input=0.3 cache_read=0.006 output=1.2

  - reason: The same repricing and peak windows as V4 Flash.
    models: [deepseek/deepseek-v4-pro]
    card: >-
      input=0.435 cache_read=0.003625 output=0.87
      | from=2026-08-16T16:00:00Z input=0.66 cache_read=0.022 output=1.98
      | from=2026-08-16T16:00:00Z hours=01:00-04:00 input=1.32 cache_read=0.044 output=3.96
      | from=2026-08-16T16:00:00Z hours=06:00-10:00 input=1.32 cache_read=0.044 output=3.96
      | from=2026-08-22T16:00:00Z input=0.66 cache_read=0.022 output=1.98
      | from=2026-08-22T16:00:00Z hours=01:00-04:00/12345 input=1.32 cache_read=0.044 output=3.96
      | from=2026-08-22T16:00:00Z hours=06:00-10:00/12345 input=1.32 cache_read=0.044 output=3.96

  - reason: >-
      The alias moved to Large 3 and then to Large 4. The base keeps Large 2's rates for it. The
      moves are dated at those models' releases, and the rates are theirs in the base.
    models: [mistral/mistral-large-latest]
    detach: true
    tiers: {batch: 0.5}
    card: >-
      input=2 output=6
      | from=2025-12-02 input=0.5 cache_read=0.05 output=1.5
      | from=2026-10-06 input=0.68 cache_read=0.07 output=2.09
      | from=2026-10-20 input=1.36 cache_read=0.14 output=4.18

  - reason: The base has Magistral Medium's rates, and LiteLLM its successor's and the day it ended.
    models: [mistral/magistral-medium-latest]
    detach: true
    card: input=2 output=5 | from=2026-07-31 input=1.5 cache_read=0.15 output=7.5

  - reason: The base has Magistral Small's rates, and LiteLLM its successor's and the day it ended.
    models: [mistral/magistral-small-latest]
    detach: true
    card: input=0.5 output=1.5 | from=2026-07-31 input=0.15 cache_read=0.015 output=0.6

  - reason: >-
      The introductory price began with 3.7 Flash on 13 August 2026. The base dates it from launch,
      but a call through OpenRouter on 12 August was charged the full price.
    models: [google/gemini-3.6-flash]
    card: >-
      input=1.5 cache_read=0.15 output=7.5 web_search=14
      | from=2026-08-13 input=0.75 cache_read=0.075 output=3.75 web_search=14
      | from=2027-01-01 input=1.5 cache_read=0.15 output=7.5 web_search=14

  - reason: GovCloud costs more than other regions. The base lumps it with them; LiteLLM has its rates.
    models: [aws/us-gov.*]
    detach: true

  # Rates that the price lists leave unsaid
  - reason: The audio previews charge far more for audio than for text.
    models: [openai/gpt-4o-audio-preview]
    fill: {input_audio: 40, output_audio: 80}

  - reason: The audio previews charge far more for audio than for text.
    models: [openai/gpt-4o-mini-audio-preview]
    fill: {input_audio: 10, output_audio: 20}

  - reason: >-
      OpenAI caches by itself. Where it lists no rate for reads or writes, those tokens are
      ordinary input.
    models: [openai/*, azure/gpt-*, azure/o1*, azure/o3*, azure/o4*]
    fill: {cache_read: input, cache_write: input}

  - reason: A Gemini model that lists no audio rate has one price for every kind of input.
    models: [google/gemini-*]
    fill: {input_audio: input, cache_read_audio: cache_read}

  - reason: These models generate only audio, so their output rate is the rate for audio.
    models: [google/gemini-*-tts*, openai/*-tts]
    fill: {output_audio: output}

  - reason: These models generate only images, so their output rate is the rate for images.
    models: [openai/gpt-image-*]
    fill: {output_image: output}

  - reason: Before Gemini 3, Google charges for each grounded prompt, however many searches it ran.
    models: [google/gemini-2.*]
    set: {grounded_call: web_search, web_search: 0}

  - reason: Anthropic's batches halve every token rate. The sources have dropped this for retired models.
    models: [anthropic/claude-*, google/claude-*]
    tiers: {batch: 0.5}

  # Names of one model, which would otherwise lack a price or its history
  - reason: These are aliases of Grok 4.20, whose price fell on 30 April 2026.
    models: [xai/grok-4.20]
    names: [grok-4.20-0309, grok-4.20-reasoning, grok-4.20-non-reasoning, grok-4.20-reasoning-latest,
      grok-4.20-non-reasoning-latest, grok-4.20-beta-0309-reasoning, grok-4.20-beta-0309-non-reasoning]

  - reason: The previews of Gemini 2.5 Pro cost what the final model does.
    models: [google/gemini-2.5-pro]
    names: [gemini-2.5-pro-preview]

  # Entries that would give a wrong price
  - reason: OpenAI does not serve its open-weight models. These are a reseller's rates.
    models: [openai/gpt-oss-*]
    drop: true

  - reason: The base has no rates for these paid models, which would read as free.
    models: [cerebras/qwen-3-coder-480b, openrouter/google/lyria-*]
    drop: true
