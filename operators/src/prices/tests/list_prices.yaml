- about: mistakes that other meters have made
  cases:
    # Cache writes are not also input.
    - {model: claude-3-7-sonnet-20250219, input_tokens: 3, cache_write_tokens: 12304, output_tokens: 550, cost: 0.054399}
    # One-hour writes cost more than five-minute ones.
    - {model: claude-opus-4-8, cache_write_tokens: 1000000, cache_write_1h_tokens: 400000, cost: 7.75}
    # Writes cross the long-context cliff too.
    - {model: claude-sonnet-4-20250514, cache_write_tokens: 5000, context_tokens: 205000, cost: 0.0375}
    - {model: claude-sonnet-4-20250514, cache_write_tokens: 5000, input_tokens: 200000, cost: 1.2375}
    # Reasoning is output.
    - {model: grok-4.20-0309-reasoning, input_tokens: 9992, cache_read_tokens: 128, output_tokens: 4308, reasoning_tokens: 2809, cost: 0.0232856}
    # The small model is not the large one.
    - {model: gpt-4o-mini, input_tokens: 1000, output_tokens: 1000, cost: 0.00075}
    # A price can change in the middle of a day.
    - {model: deepseek-v4-flash, event_time: "2026-08-16T15:59:59Z", input_tokens: 5369, output_tokens: 13615, cost: 0.00456386}
    - {model: deepseek-v4-flash, event_time: "2026-08-16T16:00:00Z", input_tokens: 5369, output_tokens: 13615, cost: 0.01016708}

- about: the long-context cliff
  call: {model: claude-sonnet-4-5, output_tokens: 1000}
  cases:
    - {input_tokens: 200000, cost: 0.615}
    - {input_tokens: 200001, cost: 1.222506}
    - {input_tokens: 1, cache_read_tokens: 100000, cache_write_tokens: 100000, cost: 0.832506}
    - {input_tokens: 300000, context_tokens: 180000, cost: 0.915}
    - {cache_write_tokens: 1000000, cache_write_1h_tokens: 1000000, cost: 12.0225}
    - {cache_write_tokens: 1000000, cache_write_1h_tokens: 1000000, service_tier: batch, cost: 6.01125}
    - {model: gpt-5.4, input_tokens: 272000, cost: 0.695}
    - {model: gpt-5.4, input_tokens: 272001, cost: 1.382505}
    - {model: gpt-5.4, input_tokens: 272001, service_tier: priority, cost: null}
    - {model: "us.anthropic.claude-sonnet-4-5-20250929-v1:0", input_tokens: 300000, cost: 2.00475}
    - {model: grok-4-0709, input_tokens: 200000, cost: 1.23}

- about: service tiers
  call: {model: gpt-5, input_tokens: 1000000}
  cases:
    - {cost: 1.25, list: 1.25, source: "openai/gpt-5, catalogue "}
    - {service_tier: default, cost: 1.25}
    - {service_tier: batch, cost: 0.625, source: openai/gpt-5 batch}
    - {service_tier: flex, cost: 0.625}
    - {service_tier: priority, cost: 2.5}
    - {service_tier: scale, cost: null, source: no rates for the scale tier}
    - {model: gpt-5-mini, service_tier: priority, cost: 0.45}
    - {model: grok-4.3, input_tokens: 100000, service_tier: batch, cost: 0.1}
    - {model: claude-opus-4-6, service_tier: fast, cost: 30}
    - {model: claude-opus-5, service_tier: fast, cost: 10}
    - {model: claude-3-5-haiku-20241022, service_tier: batch, cost: 0.4}
    # Gemini's batches do not discount cache reads.
    - {model: gemini-2.5-flash, cache_read_tokens: 1000000, service_tier: batch, cost: 0.18}
    # A tier follows the standard rate of its time.
    - {model: o3, event_time: "2025-05-01T00:00:00Z", service_tier: batch, cost: 5}
    - {model: o3, service_tier: batch, cost: 1}

- about: dates
  call: {input_tokens: 1000000, output_tokens: 1000000}
  cases:
    - {model: o3, event_time: "2025-06-09T23:59:59.999999Z", cost: 50}
    - {model: o3, event_time: "2025-06-10T00:00:00Z", cost: 10}
    - {model: o3, event_time: null, cost: 10, status: estimated}
    - {model: claude-opus-4-6, event_time: "2026-03-12T23:00:00Z", cost: 47.5}
    - {model: claude-opus-4-6, event_time: "2026-03-13T00:00:00Z", cost: 30}
    - {model: global.anthropic.claude-opus-4-6-v1, event_time: "2026-03-12T23:00:00Z", cost: 47.5}
    - {model: global.anthropic.claude-opus-4-6-v1, cost: 30}
    - {model: mistral-large-latest, event_time: "2025-11-01T00:00:00Z", cost: 8}
    - {model: mistral-large-latest, cost: 2}
    - {model: mistral-large-2411, cost: 8}
    # The price doubles in 2027, after the tests' present.
    - {model: gemini-3.6-flash, event_time: null, cost: 4.5, status: estimated}
    - {model: gemini-3.6-flash, event_time: "2027-01-01T00:00:00Z", cost: 9}

- about: the clock
  call: {model: deepseek-v4-pro, input_tokens: 1000000}
  cases:
    - {event_time: "2026-08-14T02:00:00Z", cost: 0.435}
    - {event_time: "2026-08-17T00:59:59Z", cost: 0.66}
    - {event_time: "2026-08-17T01:00:00Z", cost: 1.32}
    - {event_time: "2026-08-17T04:00:00Z", cost: 0.66}
    - {event_time: "2026-08-17T09:59:59Z", cost: 1.32}
    # The last Saturday with peaks, then Sunday, Monday, Friday and Saturday.
    - {event_time: "2026-08-22T02:00:00Z", cost: 1.32}
    - {event_time: "2026-08-23T02:00:00Z", cost: 0.66}
    - {event_time: "2026-08-24T02:00:00Z", cost: 1.32}
    - {event_time: "2026-08-28T07:00:00Z", cost: 1.32}
    - {event_time: "2026-08-29T07:00:00Z", cost: 0.66}
    - {model: deepseek-v4-flash, event_time: "2026-09-09T02:00:00Z", cost: 0.44}
    - {model: deepseek-v4-flash, event_time: "2026-09-10T02:00:00Z", cost: 0.3}
    - {model: deepseek-chat, event_time: "2025-06-01T16:29:00Z", cost: 0.27}
    - {model: deepseek-chat, event_time: "2025-06-01T16:30:00Z", cost: 0.135}
    - {model: deepseek-chat, event_time: "2025-06-02T00:29:00Z", cost: 0.135}
    - {model: deepseek-chat, event_time: "2025-11-01T20:00:00Z", cost: 0.28}

- about: regions
  call: {input_tokens: 100000}
  cases:
    - {provider: aws, model: "global.anthropic.claude-sonnet-4-5-20250929-v1:0", cost: 0.3}
    - {provider: aws, model: "eu.anthropic.claude-sonnet-4-5-20250929-v1:0", cost: 0.33}
    - {provider: aws, model: "us.anthropic.claude-sonnet-4-5-20250929-v1:0", region: us, cost: 0.33}
    - {provider: aws, model: "us-gov.anthropic.claude-sonnet-4-5-20250929-v1:0", cost: 0.36}
    - {provider: aws, model: us-gov.anthropic.claude-sonnet-5, cost: 0.24}
    - {model: claude-opus-4-6, region: global, cost: 0.5}
    - {model: claude-opus-4-6, region: us, cost: 0.55}
    - {model: claude-opus-4-6, region: us, service_tier: batch, web_searches: 1, cost: 0.285}
    - {model: claude-opus-4-6, region: mars, cost: null, source: no rates for the region mars}
    - {model: gpt-5.4, region: eu, cost: 0.275}

- about: modalities and cache lifetimes
  cases:
    - {model: gpt-4o-audio-preview-2024-12-17, input_tokens: 3000, input_audio_tokens: 1000, output_tokens: 300, output_audio_tokens: 100, cost: 0.055}
    - {model: gemini-2.5-flash, input_tokens: 2000, input_audio_tokens: 1000, cache_read_tokens: 2000, cache_read_audio_tokens: 1000, cost: 0.00143}
    - {model: gemini-2.5-flash, input_tokens: 300000, input_audio_tokens: 300000, cost: 0.3}
    - {model: gemini-2.5-pro, input_tokens: 3000, input_audio_tokens: 1000, input_video_tokens: 1000, cost: 0.00375}
    - {model: gemini-2.5-flash-image, output_tokens: 1300, output_image_tokens: 1290, cost: 0.038725}
    - {model: gpt-4o, input_tokens: 1000, input_image_tokens: 800, cost: 0.0025}
    - {model: gpt-4o, input_tokens: 1000, input_audio_tokens: 800, cost: null, source: no input_audio rate}
    - {model: gpt-4o, output_tokens: 1000, output_image_tokens: 800, cost: null, source: no output_image rate}
    - {model: gpt-5, cache_write_tokens: 1000, cost: 0.00125}
    - {model: gpt-5.6-sol, cache_write_tokens: 1000, cost: 0.00625}
    - {model: gpt-5, cache_write_tokens: 1000, cache_write_1h_tokens: 1, cost: null, source: no cache_write_1h rate}
    - {model: claude-opus-4-6, cache_write_tokens: 1000, cache_write_12h_tokens: 1, cost: null}
    - {model: deepseek-v4-flash, cache_read_tokens: 1, cost: 0.0000000028}

- about: hosted tools and fees
  call: {input_tokens: 0}
  cases:
    - {model: claude-sonnet-4-5, web_searches: 3, cost: 0.03}
    - {model: claude-sonnet-4-5, web_searches: 3, service_tier: batch, cost: 0.03}
    - {model: claude-sonnet-4-5, file_searches: 1, cost: null, source: no file_search rate}
    - {model: gpt-5, web_searches: 1, file_searches: 2, cost: 0.015}
    - {model: gemini-2.5-flash, cost: 0}
    - {model: gemini-2.5-flash, web_searches: 3, cost: 0.035}
    - {model: gemini-3-flash-preview, web_searches: 3, cost: 0.042}

- about: statuses
  call: {model: gpt-5}
  cases:
    - {cost: null, status: no_usage}
    - {input_tokens: 0, output_tokens: 0, cost: 0}
    - {model: nobody-knows, input_tokens: 0, cost: null, source: no price for nobody-knows}
    - {model: null, input_tokens: 5, cost: null, source: names no model}
    - {input_tokens: 1000, stated_cost: "0.002", cost: 0.002, list: 0.00125, status: stated}
    - {input_tokens: 1000, stated_cost: "0", event_time: null, cost: 0, status: stated}
    - {model: nobody-knows, input_tokens: 1000, stated_cost: "0.002", cost: 0.002, list: null, status: stated}
    - {stated_cost: "0.002", cost: 0.002, list: null, status: stated}
    - {input_tokens: -1, cost: null, source: out of range}
    - {input_tokens: 9223372036854775807, cache_read_tokens: 9223372036854775807, cost: null}
    - {input_tokens: 5, input_image_tokens: 6, cost: null, source: exceeds its bucket}
    - {model: o1-pro, input_tokens: 1000000000000, output_tokens: 1000000000000, cost: 750000000}
