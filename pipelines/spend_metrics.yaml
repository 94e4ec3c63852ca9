name: spend_metrics
description: Prices every model call, and keeps each month's spend by account and model in Prometheus.

params:
  input: samples/usage # weir run spend_metrics.yaml --follow --set input=/var/log/llm

sources:
  calls: {type: file, path: "${input}", events: model_calls}

steps:
  usage: {type: meter, input: calls}
  monthly:
    type: window
    input: usage
    size: 1mo
    by: [account, model, "to_char(event_time, '%Y-%m') AS month"]
    select: {calls: sum(calls), cost: sum(cost)}

sinks:
  # Each is a gauge, since a late report can lower a total.
  spend:
    type: prometheus
    input: monthly
    connection: metrics
    metrics: {llm_spend_dollars: cost, llm_calls: calls, llm_unpriced_calls: unpriced_calls}
    labels: [account, model, month]

tests:
  - name: a call that is logged twice is counted once
    given:
      calls:
        - &call
          account: acme
          event_time: 2026-09-01T12:00:00Z
          response:
            id: chatcmpl-B9MHDbslfkBeAs8l4bebGdFOJ6PeG
            model: gpt-4o-mini
            usage: {prompt_tokens: 1000, completion_tokens: 1000}
        - *call
    expect:
      spend:
        - {account: acme, month: 2026-09, calls: 1, cost: 0.00075}
