name: metering
description: Prices every model call in a folder of logs, and sums them by day.

params:
  input: samples/usage # weir run metering.yaml --set input=/var/log/llm
  time_zone: UTC

sources:
  calls: {type: file, path: "${input}", events: model_calls}

steps:
  usage: {type: meter, input: calls}
  daily:
    type: window
    input: usage
    size: 1d
    time_zone: "${time_zone}"
    by: [account, model]
    select:
      calls: sum(calls)
      total_tokens: sum(total_tokens)
      cost: sum(cost)

sinks:
  usage: {type: table, input: usage}
  daily: {type: table, input: daily}

tests:
  - name: a call that is logged twice is billed once
    given:
      calls:
        - &call
          account: acme
          event_time: 2026-09-01T12:00:00Z
          response:
            id: chatcmpl-B9MHDbslfkBeAs8l4bebGdFOJ6PeG
            object: chat.completion
            model: gpt-4o-mini
            usage: {prompt_tokens: 1000, completion_tokens: 1000, total_tokens: 2000}
        - *call
    expect:
      usage:
        - {account: acme, total_tokens: 2000, cost: 0.00075, price_status: priced}

  - name: a model without a price is counted, not free
    given:
      calls:
        - event_time: 2026-09-01T12:00:00Z
          response: {model: in-house-7b, usage: {prompt_tokens: 10, completion_tokens: 5}}
    expect:
      daily:
        - {model: in-house-7b, calls: 1, cost: null, unpriced_calls: 1}
