# What `weir prices import` changes in its sources, and why. docs/prices.md explains the keys.
checked: 2027-01-04
corrections:
  # Wrong or missing history
  - reason: Sonnet 4's long-context beta charged a premium above 200,000 tokens.
    models: [anthropic/claude-sonnet-4-0, google/claude-4-sonnet, "aws/*anthropic.claude-sonnet-4-20250514"]
    card: >-
      input=3 cache_read=0.3 cache_write=3.75 cache_write_1h=6 output=15 web_search=10
      | above=200000 input=6 cache_read=0.6 cache_write=7.5 cache_write_1h=12 output=22.5 web_search=10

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

  # Entries that would give a wrong price
  - reason: OpenAI does not serve its open-weight models. These are a reseller's rates.
    models: [openai/gpt-oss-*]
    drop: true

  - reason: The base has no rates for these paid models, which would read as free.
    models: [cerebras/qwen-3-coder-480b, openrouter/google/lyria-*]
    drop: true
