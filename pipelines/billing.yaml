name: billing
description: Meters model calls and other usage for invoices, and keeps each account's balance.

params:
  input: samples/billing/calls # weir run billing.yaml --set input=/var/log/llm
  events: samples/billing/events # CloudEvents, or CSV with event_id, event_time, account, meter, quantity

sources:
  calls: {type: file, path: "${input}", events: model_calls}
  events: {type: file, path: "${events}", events: usage_events}

steps:
  usage: {type: meter, input: calls}
  # An event's id is unique within its source, and a table of events may name no source.
  sourced: {type: sql, query: "SELECT * REPLACE (coalesce(event_source, '') AS event_source) FROM events"}
  usage_events: {type: dedupe, input: sourced, by: [event_source, account, meter, event_id]}
  balances: {type: balances, input: [usage, usage_events]}

sinks:
  usage: {type: table, input: usage}
  usage_events: {type: table, input: usage_events}
  balances: {type: table, input: balances}
  alerts: {type: table, input: balances_alerts} # or an http, kafka or file sink

tests:
  - name: an event that is delivered twice counts once
    given:
      events:
        - &event
          specversion: "1.0"
          id: run-1
          source: sandbox
          type: sandbox_seconds
          subject: acme
          time: 2026-09-01T12:00:00Z
          data: {quantity: 90}
        - *event
    expect:
      usage_events:
        - {account: acme, meter: sandbox_seconds, quantity: 90}
