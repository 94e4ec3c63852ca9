params:
  who: O'Brien
sources:
  calls:
    type: file
    path: none
    events: model_calls
    account: record->>'customer'
  orders: {type: file, path: none, schema: {at: time, amount: decimal, detail: text}}
steps:
  # Listed before its input, on purpose.
  daily:
    type: window
    input: usage
    size: 1d
    time_zone: America/New_York
    by: [account, "tags['team'] AS team"]
    select: {calls: count(*), largest: max(total_tokens), marked_up: sum(cost) * 1.2}
  usage: {type: meter, input: calls}
  dear: {type: sql, input: usage, query: "SELECT account, total_tokens FROM input WHERE total_tokens > 100"}
  billed:
    type: sql
    query: SELECT upper(account) AS customer, calls, cost * 1.2 AS price FROM usage WHERE model LIKE 'gpt%'
  named: {type: sql, query: "SELECT account FROM calls WHERE account = '${who}'"}
  colours: {type: sql, query: "SELECT detail->>'colour' AS colour, detail->'sizes' AS sizes FROM orders"}
  mixed: {type: sql, query: "SELECT 1 AS n FROM orders WHERE amount > 5 UNION ALL SELECT amount FROM orders"}
  monthly: {type: window, input: orders, column: at, size: 1mo, select: {amount: sum(amount)}}
tests:
  - name: windows follow the zone, and stay exact when an entry is reversed
    given:
      calls:
        - &call {customer: acme, event_time: 2026-03-08T04:59:59Z, tags: {team: search},
                 response: {id: chatcmpl-Aa000000000000000000000001, model: gpt-4o-mini, usage: {prompt_tokens: 1000, completion_tokens: 0}}}
        - <<: *call
          event_time: 2026-03-08T05:00:00Z
          response: {id: chatcmpl-Aa000000000000000000000002, model: gpt-4o-mini, usage: {prompt_tokens: 50, completion_tokens: 0}}
        - <<: *call
          response: {id: chatcmpl-Aa000000000000000000000001, model: gpt-4o-mini, usage: {prompt_tokens: 2000, completion_tokens: 0}}
    expect:
      daily:
        - {window_start: 2026-03-07T05:00:00Z, team: search, calls: 1, largest: 2000, marked_up: 0.00036, unpriced_calls: 0}
        - {window_start: 2026-03-08T05:00:00Z, window_end: 2026-03-09T04:00:00Z, calls: 1, largest: 50}
      dear: [{account: acme, total_tokens: 2000}]
      billed: [{customer: ACME, price: 0.00036}, {customer: ACME, price: 0.000009}]

  - name: a parameter inside quotes stays text
    given:
      calls: [*call, {<<: *call, customer: O'Brien}]
    expect:
      named: [{account: O'Brien}]

  - name: JSON functions, exact decimals, and rows without a time
    given:
      orders:
        - {at: 2026-01-31T23:59:59Z, amount: 0.1, detail: {colour: red, sizes: [1, 2]}}
        - {at: 2026-01-01T00:00:00Z, amount: 0.2}
        - {amount: 7}
    expect:
      colours: [{colour: red, sizes: "[1,2]"}, {colour: null}, {colour: null}]
      mixed: [{n: 1}, {n: 0.1}, {n: 0.2}, {n: 7}]
      monthly: [{window_start: 2026-01-01, amount: 0.3}, {window_start: null, amount: 7}]

  - name: a bad record is rejected alone
    given:
      calls:
        - *call
        - {response: {model: gpt-4o-mini, usage: {prompt_tokens: -1, completion_tokens: 0}}}
        - '{"response": {"model": "gpt-4o-mi'
        - {response: {model: gpt-4o-mini, usage: {prompt_tokens: 99999999999999999999, completion_tokens: 0}}}
    expect:
      usage: [{total_tokens: 1000}]
      rejects: [{line: 2}, {line: 3}, {line: 4}]
