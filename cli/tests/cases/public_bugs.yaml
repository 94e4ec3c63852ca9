# Metering mistakes that other tools have shipped, each with its right value.
sources:
  calls: {type: file, path: none, events: model_calls}
steps:
  usage: {type: meter, input: calls}
  total:
    type: sql
    query: SELECT sum(calls) AS calls, sum(total_tokens) AS tokens, sum(cost) AS cost FROM usage
tests:
  - name: cache writes are not also billed as input
    given:
      calls:
        - event_time: 2025-04-07T10:00:00Z
          response:
            {id: msg_01Aa0000000000000000000001, type: message, model: claude-3-7-sonnet-20250219,
             usage: {input_tokens: 3, cache_creation_input_tokens: 12304, cache_read_input_tokens: 0, output_tokens: 550}}
    expect:
      usage: [{cost: 0.054399}]

  - name: one-hour cache writes cost more than five-minute ones
    given:
      calls:
        - event_time: 2026-06-15T10:00:00Z
          response:
            {id: msg_01Aa0000000000000000000002, type: message, model: claude-opus-4-8,
             usage: {input_tokens: 0, output_tokens: 0, cache_creation_input_tokens: 1000000,
                     cache_creation: {ephemeral_5m_input_tokens: 600000, ephemeral_1h_input_tokens: 400000}}}
    expect:
      usage: [{cost: 7.75}]

  - name: cache writes cross the long-context cliff with the rest of the prompt
    # 200,001 input tokens at 6 cost 1.200006, which leaves 0.0375 for the writes.
    given:
      calls:
        - event_time: 2025-10-01T10:00:00Z
          response:
            {id: msg_01Aa0000000000000000000003, type: message, model: claude-sonnet-4-20250514,
             usage: {input_tokens: 200001, cache_creation_input_tokens: 5000, output_tokens: 0}}
    expect:
      usage: [{cost: 1.237506}]

  - name: xAI's reasoning is outside its completion count
    given:
      calls:
        - event_time: 2026-08-15T10:00:00Z
          response:
            {id: 3f0c9d1e-5b7a-4c21-9e44-0a1b2c3d4e5f, object: chat.completion, model: grok-4.20,
             usage: {prompt_tokens: 10120, completion_tokens: 1499, total_tokens: 14428,
                     prompt_tokens_details: {cached_tokens: 128}, completion_tokens_details: {reasoning_tokens: 2809}}}
    expect:
      usage: [{output_tokens: 4308, cost: 0.0232856}]

  - name: Gemini's thoughts are output
    given:
      calls:
        - {responseId: kQ7baP3xLZKd2roPx8a1wQ4, modelVersion: gemini-2.5-flash,
           usageMetadata: {promptTokenCount: 7, candidatesTokenCount: 1, thoughtsTokenCount: 98, totalTokenCount: 106}}
    expect:
      usage: [{output_tokens: 99, reasoning_tokens: 98}]

  - name: compaction is billed on top of the message
    given:
      calls:
        - {id: msg_01Aa0000000000000000000007, type: message, model: claude-sonnet-4-6,
           usage: {input_tokens: 23000, output_tokens: 1000,
                   iterations: [{type: compaction, input_tokens: 180000, output_tokens: 3500},
                                {type: message, input_tokens: 23000, output_tokens: 1000}]}}
    expect:
      usage: [{input_tokens: 203000, output_tokens: 4500, context_tokens: 180000}]

  - name: the last and largest of a Claude Code message's lines counts
    given:
      calls:
        - &line {type: assistant, sessionId: s, requestId: req_1, timestamp: 2026-01-05T10:00:00Z,
                 message: {id: msg_01Aa0000000000000000000008, model: claude-haiku-4-5, usage: {input_tokens: 4, output_tokens: 9}}}
        - *line
        - <<: *line
          message: {id: msg_01Aa0000000000000000000008, model: claude-haiku-4-5, usage: {input_tokens: 4, output_tokens: 159}}
    expect:
      usage: [{output_tokens: 159}]

  - name: an agent's span does not add to its children's
    given:
      calls:
        - resourceSpans:
            - scopeSpans:
                - spans:
                    - traceId: 5b8efff798038103d269b633813fc60c
                      spanId: "00000000000000a1"
                      startTimeUnixNano: "1781000000000000000"
                      attributes: &usage
                        - {key: gen_ai.request.model, value: {stringValue: gpt-5.5}}
                        - {key: gen_ai.usage.input_tokens, value: {intValue: "14426"}}
                        - {key: gen_ai.usage.output_tokens, value: {intValue: 771}}
                    - traceId: 5b8efff798038103d269b633813fc60c
                      spanId: "00000000000000a2"
                      parentSpanId: "00000000000000a1"
                      startTimeUnixNano: "1781000000000000000"
                      attributes: *usage
    expect:
      total: [{calls: 1, cost: 0.09526}]

  - name: gpt-4o-mini is not gpt-4o
    given:
      calls:
        - {id: chatcmpl-Aa000000000000000000000011, object: chat.completion, created: 1781000000, model: gpt-4o-mini,
           usage: {prompt_tokens: 1000, completion_tokens: 1000, total_tokens: 2000}}
    expect:
      usage: [{cost: 0.00075}]

  - name: a repricing applies from its own hour
    given:
      calls:
        - event_time: 2026-08-16T16:05:00Z
          response:
            {id: 7c1d2e3f-4a5b-4c6d-8e7f-901a2b3c4d5e, object: chat.completion, model: deepseek-v4-flash,
             usage: {prompt_tokens: 5369, completion_tokens: 13615, total_tokens: 18984,
                     prompt_cache_hit_tokens: 0, prompt_cache_miss_tokens: 5369}}
    expect:
      usage: [{cost: 0.01016708}]
