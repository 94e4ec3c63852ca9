- about: self-hosted models
  prices:
    models:
      - {model: My-Llama, input: 0.2, output: 0.6}
      - {model: my-llama, above_tokens: 1000000, input: 0.4, output: 1.2}
      - {model: thinker, input: 1, output: 2, reasoning: 5, request: 4}
      - {model: embedder, input: 0.000000000001}
      - {provider: ollama, free: true}
  call: {model: my-llama, input_tokens: 1000000, status: negotiated}
  cases:
    - {output_tokens: 1000000, cost: 0.8, list: null, source: "prices.models[0]"}
    - {input_tokens: 0, cache_read_tokens: 1000000, provider: vllm, service_tier: batch, cost: 0.2}
    - {input_tokens: 2000000, cost: 0.8, source: "prices.models[1]"}
    - {event_time: null, cost: 0.2, status: estimated}
    - {web_searches: 1, cost: null, status: unpriced}
    - {model: thinker, output_tokens: 3000, reasoning_tokens: 1000, cost: 1.013}
    - {model: thinker, output_tokens: 1, reasoning_tokens: 2, cost: null, status: unpriced}
    - {model: embedder, input_tokens: 1, cost: 0.000000000000000001}
    - {model: embedder, output_tokens: 1, cost: null, status: unpriced, source: no output rate}
    - {provider: ollama, model: "qwen3:0.6b", web_searches: 1, cost: 0}
    - {provider: ollama, input_tokens: null, cost: null, status: no_usage}

- about: negotiated rates keep the list's proportions
  prices:
    models:
      - {model: claude-sonnet-4-5, input: 2, output: 12}
      - {model: gpt-5, output: 8}
      - {model: gpt-5, service_tier: batch, input: 0.5, output: 3}
      - {model: gpt-5, service_tier: scale, input: 1, output: 7}
      - {model: gpt-4o, input_audio: 40}
      - {model: claude-opus-4-6, region: us, input: 5, output: 25}
      - {model: claude-haiku-4-5, free: true}
  call: {model: claude-sonnet-4-5-20250929, input_tokens: 100000, status: negotiated}
  cases:
    - {output_tokens: 1000, cost: 0.212, list: 0.315}
    - {cache_read_tokens: 100000, cost: 0.22}
    - {cache_write_tokens: 1000, cache_write_1h_tokens: 1000, web_searches: 1, cost: 0.214}
    - {service_tier: batch, cost: 0.1}
    - {input_tokens: 300000, output_tokens: 1000, cost: 1.218}
    - {service_tier: priority, cost: null, status: unpriced}
    - {model: "us.anthropic.claude-sonnet-4-5-20250929-v1:0", cost: 0.2, list: 0.33}
    - {stated_cost: "1", cost: 1, list: 0.3, status: stated}
    - {model: gpt-5, output_tokens: 1000, cost: 0.133}
    - {model: gpt-5, service_tier: batch, output_tokens: 1000, cost: 0.053}
    - {model: gpt-5, service_tier: scale, cost: 0.1, list: null}
    - {model: gpt-5-codex, cost: 0.125, status: priced}
    - {model: gpt-4o, input_audio_tokens: 1000, cost: 0.2875, list: null}
    - {model: claude-opus-4-6, region: us, cost: 0.5, list: 0.55}
    - {model: claude-opus-4-6, cost: 0.5, status: priced}
    - {model: claude-haiku-4-5, service_tier: priority, file_searches: 1, cost: 0}

- about: the most specific entry wins, in any order
  prices:
    models:
      - {discount: 5%}
      - {provider: bedrock, discount: 10%}
      - {model: "gpt-*", discount: 20%}
      - {model: gpt-5, discount: 30%, from: 2026-01-01, until: 2026-07-01}
      - {model: gpt-5, discount: 40%, from: "2026-03-01T00:00:00+01:00", until: 2026-04-01}
      - {account: acme, discount: 50%}
      - {model: my-llama, input: 1}
  call: {model: gpt-5, input_tokens: 1000000, status: negotiated}
  cases:
    - {model: o3, web_searches: 1, cost: 1.9095}
    - {model: "amazon.nova-pro-v1:0", cost: 0.72}
    - {event_time: "2025-12-31T23:59:59Z", cost: 1}
    - {event_time: "2026-02-28T22:59:59Z", cost: 0.875}
    - {event_time: "2026-02-28T23:00:00Z", cost: 0.75}
    - {event_time: "2026-04-01T00:00:00Z", cost: 0.875}
    - {event_time: "2026-07-01T00:00:00Z", cost: 1}
    - {account: acme, cost: 0.625, list: 1.25}
    - {account: other, cost: 0.875}
    - {account: acme, model: my-llama, cost: 1}
    - {model: gpt-5-foo, cost: null, status: unpriced}

- about: aliases
  prices:
    models: [{model: my-llama, input: 0.2}, {model: gpt-5-mini, discount: 20%}]
    aliases: {Aide-GPT-5: gpt-5, prod: my-llama, small: gpt-5-mini, oss: groq/openai/gpt-oss-120b}
  call: {input_tokens: 1000000}
  cases:
    - {model: aide-gpt-5, provider: openai, cost: 1.25}
    - {model: aide-gpt-5, cost: 1.25}
    - {model: aide-gpt-5, provider: our-proxy, cost: 1.25}
    - {model: prod, cost: 0.2, status: negotiated}
    - {model: small, cost: 0.2, status: negotiated}
    - {model: oss, provider: anthropic, cost: 0.15}
