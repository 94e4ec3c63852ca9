name: usage_to_clickhouse
description: Prices every model call, and appends the ledger to ClickHouse exactly once.

params:
  input: samples/usage # weir run usage_to_clickhouse.yaml --set input=/var/log/llm
  table: usage

sources:
  calls: {type: file, path: "${input}", events: model_calls}

steps:
  usage: {type: meter, input: calls}

sinks:
  # A revised call arrives as a reversal and a new entry, so count with sum(calls) and not count().
  warehouse: {type: clickhouse, input: usage, connection: warehouse, table: "${table}"}

tests:
  - name: a call that is logged twice is sent once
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
      warehouse:
        - {account: acme, calls: 1, cost: 0.00075}
