- about: snapshots, and what hosts put around a name
  call: {input_tokens: 100000}
  cases:
    - {model: claude-sonnet-4-5-20250929, cost: 0.3, source: anthropic/claude-sonnet-4-5}
    - {model: " Claude-Sonnet-4-5 ", cost: 0.3}
    - {model: "claude-opus-4-6[1m]", cost: 0.5}
    - {model: claude-3-5-sonnet-latest, cost: 0.3}
    - {model: anthropic/claude-haiku-4-5, cost: 0.1}
    - {model: gpt-4o-2024-08-06, cost: 0.25}
    - {model: gpt-4o-2024-05-13, cost: 0.5}
    - {model: gpt-5-nano-2025-08-07, cost: 0.005}
    - {model: "ft:gpt-4o-2024-08-06:acme:support:9x2", cost: 0.375}
    - {model: "ft:gpt-4.1-mini-2025-04-14:acme::9x2", cost: 0.08}
    - {model: gpt-4o-mini-2024-07-18.ft-0e208cf3, provider: azure, cost: 0.03}
    - {model: models/gemini-2.5-pro, cost: 0.125}
    - {model: gemini-2.0-flash-001, cost: 0.01}
    - {model: gemini-2.5-pro-preview-05-06, cost: 0.125}
    - {model: projects/p/locations/global/publishers/google/models/gemini-2.5-flash, provider: google, cost: 0.03}
    - {model: claude-3-5-sonnet-v2@20241022, provider: google, cost: 0.3}
    - {model: claude-sonnet-5@default, provider: google, cost: 0.2}
    - {model: "us.amazon.nova-micro-v1:0", cost: 0.0035}
    - {model: "us.anthropic.claude-3-5-haiku-20241022-v1:0", cost: 0.08}
    - {model: "bedrock/us.anthropic.claude-opus-4-5-20251101-v1:0", cost: 0.55}
    - {model: "arn:aws:bedrock:us-east-1:111122223333:inference-profile/us.amazon.nova-pro-v1:0", cost: 0.08}
    - {model: anthropic/claude-4.5-sonnet-20250929, provider: openrouter, cost: 0.3}
    - {model: openrouter/openai/gpt-5-mini, cost: 0.025, source: openrouter/}

- about: a similar name is another model
  call: {input_tokens: 100000, cost: null}
  cases:
    - {model: gpt-5-foo}
    - {model: gpt-5-nano-pro}
    - {model: claude-opus-4-9}
    - {model: claude-opus-4-10}
    - {model: claude-sonnet-4-5-distilled}
    - {model: my-claude-sonnet-4-5, provider: google}
    - {model: gemini-2.5-pro-ultra}
    - {model: deepseek-r1-distill-qwen-7b}
    - {model: "ft:gpt-5-2025-08-07:acme::9x2"}
    - {model: gpt-5-2025-08-07.ft-0e208cf3, provider: azure}
    - {model: "us.anthropic.claude-opus-4-9-v1:0"}
    - {model: "arn:aws:bedrock:us-east-1:111122223333:application-inference-profile/a1b2c3"}
    - {model: "gpt-5 gpt-5-2025-08-07"}
    - {model: "input=1.25", provider: openai}
    - {model: "=", provider: openai}
    - {model: "modèle-é2025"}

- about: providers
  call: {input_tokens: 100000}
  cases:
    - {provider: bedrock, model: "amazon.nova-pro-v1:0", cost: 0.08}
    - {provider: aws.bedrock, model: "amazon.nova-pro-v1:0", cost: 0.08}
    - {provider: vertex_ai, model: gemini-2.5-flash, cost: 0.03}
    - {provider: gcp.gemini, model: gemini/gemini-2.5-flash, cost: 0.03}
    - {provider: x-ai, model: grok-3, cost: 0.3}
    - {provider: OpenAI.responses, model: gpt-5, cost: 0.125}
    - {provider: azure.ai.openai, model: gpt-5, cost: 0.125}
    - {provider: groq, model: openai/gpt-oss-120b, cost: 0.015}
    - {provider: ollama, model: deepseek-r1, cost: null, source: no price for ollama/deepseek-r1}
    - {provider: groq, model: gpt-5, cost: null}
    - {provider: "openai]\n[openai", model: gpt-5, cost: null}
    # Open weights: the name does not tell who ran them.
    - {model: llama-3.3-70b-versatile, cost: null}
    - {model: openai/gpt-oss-120b, cost: null}
    - {model: google/gemma-4-31b-it, cost: null}
