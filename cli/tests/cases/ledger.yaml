# The ledger's rules. The suite also runs each test with one record to an epoch.
sources:
  first: {type: file, path: none, events: model_calls}
  peer: {type: file, path: none, events: model_calls}
  second: {type: file, path: none, events: model_calls}
steps:
  usage: {type: meter, input: [[first, peer], second]}
tests:
  - name: a provider's id merges across sources
    given:
      first:
        - &a {id: chatcmpl-Aa000000000000000000000001, created: 1781000000, model: gpt-4o-mini, usage: {prompt_tokens: 10, completion_tokens: 5}}
      peer: [*a]
      second: [*a]
    expect:
      usage: [{total_tokens: 15, calls: 1}]
      usage_unmatched: []

  - name: any other id is scoped by source and account
    given:
      first:
        - &own {id: "17", account: acme, response: &anonymous {model: gpt-4o-mini, usage: {prompt_tokens: 10, completion_tokens: 5}}}
        - *own
        - {<<: *own, account: globex}
      peer: [*own]
    expect:
      usage:
        - {source: first, account: acme}
        - {source: first, account: globex}
        - {source: peer, account: acme}

  - name: an account and an id cannot run together into another's key
    given:
      first:
        - {id: c/d, account: a, response: *anonymous}
        - {id: d, account: a/c, response: *anonymous}
    expect:
      usage: [{account: a}, {account: a/c}]

  - name: a weak id counts as absent, and records without one are known by position
    given:
      first:
        - &weak {id: chatcmpl-412, model: gpt-4o-mini, usage: {prompt_tokens: 10, completion_tokens: 5}}
        - *weak
        - *anonymous
    expect:
      usage: [{call_id: null, line: 1}, {call_id: null, line: 2}, {call_id: null, line: 3}]

  - name: counts come from the higher rank, even when they are smaller
    given:
      first: [*a]
      second: [{<<: *a, usage: {prompt_tokens: 999, completion_tokens: 5}}]
    expect:
      usage: [{input_tokens: 10, source: first}]

  - name: within a rank the larger counts win, whichever came first
    given:
      first:
        - &grown {<<: *a, usage: {prompt_tokens: 10, completion_tokens: 50}}
        - *a
    expect:
      usage: [{output_tokens: 50}]

  - name: attribution is chosen apart from the counts, and null never replaces a value
    given:
      first:
        - {session_id: s1, tags: {team: search}, response: *a}
        - *grown
      second:
        - {account: acme, session_id: s2, tags: {team: ads, env: prod}, response: *a}
    expect:
      usage:
        - {output_tokens: 50, account: acme, session_id: s1, tags: {team: search, env: prod}, conflicting_account: null}

  - name: a report without usage is counted, and a later one completes it
    given:
      first:
        - &queued {id: resp_0a0000000000000000000000000000000000000000000001, object: response, created_at: 1781000000, model: gpt-5, status: queued, usage: null}
        - {<<: *queued, id: resp_0a0000000000000000000000000000000000000000000002}
        - {<<: *queued, status: completed, usage: {input_tokens: 8, output_tokens: 2}}
    expect:
      usage:
        - {total_tokens: 10, price_status: priced}
        - {total_tokens: null, cost: null, price_status: no_usage}

  - name: two accounts for one call are a visible conflict
    given:
      first: [{account: globex, response: *a}]
      second: [{account: acme, response: *a}]
    expect:
      usage: [{account: globex, conflicting_account: acme}]

  - name: a lower-ranked report that cannot be matched is listed, not billed
    given:
      first: [*a]
      second:
        - *own
        - {<<: *a, id: chatcmpl-Aa000000000000000000000002}
    expect:
      usage: [{source: first}, {source: second, call_id: chatcmpl-Aa000000000000000000000002}]
      usage_unmatched: [{source: second, call_id: "17", input_tokens: 10}]

  - name: a span supersedes an ancestor that came first, through a span without usage
    given:
      first:
        - &agent
          resourceSpans: [{scopeSpans: [{spans: [{traceId: &trace 5b8efff798038103d269b633813fc60c, spanId: "00000000000000a1", attributes: [
            &model {key: gen_ai.request.model, value: {stringValue: gpt-4o-mini}},
            {key: gen_ai.usage.input_tokens, value: {intValue: 100}}]}]}]}]
        - &leaf
          resourceSpans: [{scopeSpans: [{spans: [{traceId: *trace, spanId: "00000000000000a3", parentSpanId: "00000000000000a2", attributes: [
            *model, {key: gen_ai.usage.input_tokens, value: {intValue: 60}}]}]}]}]
        - &tool
          resourceSpans: [{scopeSpans: [{spans: [{traceId: *trace, spanId: "00000000000000a2", parentSpanId: "00000000000000a1"}]}]}]
    expect:
      usage: [{input_tokens: 60}]

  - name: a span supersedes an ancestor that comes last, and twice
    given:
      first: [*tool, *leaf, *agent, *agent]
    expect:
      usage: [{input_tokens: 60}]

  - name: an agent's span stands when nothing below it has usage
    given:
      first: [*agent, *tool]
    expect:
      usage: [{input_tokens: 100}]

  - name: a missing time stays null, and its price is an estimate
    given:
      first: [*anonymous]
    expect:
      usage: [{event_time: null, price_status: estimated, cost: 0.0000045}]

  - name: a model without a price is never free
    given:
      first: [{<<: *a, model: gpt-4o-minimal}]
    expect:
      usage: [{cost: null, price_status: unpriced}]
