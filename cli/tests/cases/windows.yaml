sources:
  events: {type: file, path: none, schema: {event_time: time, who: text, n: integer}}
  calls: {type: file, path: none, events: model_calls}
steps:
  hopping: {type: window, input: events, size: 2h, slide: 1h, select: {n: sum(n), people: count(DISTINCT who)}}
  quarters: {type: window, input: events, size: 2mo, slide: 1mo, time_zone: Asia/Tokyo, select: {n: max(n)}}
  visits: {type: window, input: events, gap: 30m, by: who, select: {rows: count(*), middle: median(n)}}
  usage: {type: meter, input: calls}
  hourly:
    type: window
    input: usage
    size: 1h
    by: [account]
    select:
      calls: count(*)
      large: count(*) FILTER (WHERE total_tokens > 100)
      small: sum(total_tokens) FILTER (WHERE total_tokens <= 100)
  busiest: {type: window, input: hourly, column: window_start, size: 1d, select: {calls: max(calls), rows: count(*)}}
tests:
  - name: a row is in every hopping window that holds it, and one without a time is in one
    given:
      events:
        - {event_time: 2026-01-01T10:59:59Z, who: a, n: 1}
        - {event_time: 2026-01-01T11:00:00Z, who: a, n: 2}
        - {n: 4}
    expect:
      hopping:
        - {window_start: 2026-01-01T09:00:00Z, window_end: 2026-01-01T11:00:00Z, n: 1, people: 1}
        - {window_start: 2026-01-01T10:00:00Z, window_end: 2026-01-01T12:00:00Z, n: 3, people: 1}
        - {window_start: 2026-01-01T11:00:00Z, window_end: 2026-01-01T13:00:00Z, n: 2, people: 1}
        - {window_start: null, window_end: null, n: 4, people: 0}

  - name: months hop on the zone's calendar
    given:
      events: [{event_time: 2026-01-31T15:00:00Z, n: 1}]
    expect:
      quarters:
        - {window_start: 2025-12-31T15:00:00Z, window_end: 2026-02-28T15:00:00Z}
        - {window_start: 2026-01-31T15:00:00Z, window_end: 2026-03-31T15:00:00Z}

  - name: a row between two sessions joins them, and a whole gap parts them
    given:
      events:
        - {event_time: 2026-01-01T10:00:00Z, who: a, n: 1}
        - {event_time: 2026-01-01T10:50:00Z, who: a, n: 9}
        - {event_time: 2026-01-01T11:20:00Z, who: a, n: 5}
        - {event_time: 2026-01-01T10:25:00Z, who: a, n: 3}
    expect:
      visits:
        - {window_start: 2026-01-01T10:00:00Z, window_end: 2026-01-01T11:20:00Z, rows: 3, middle: 3}
        - {window_start: 2026-01-01T11:20:00Z, window_end: 2026-01-01T11:50:00Z, rows: 1, middle: 5}

  - name: reversals leave filters exact, an emptied sum unknown, and an emptied group gone
    given:
      calls:
        - &call {event_time: 2026-01-01T10:00:00Z,
                 response: {id: chatcmpl-Aa000000000000000000000001, model: gpt-4o-mini, usage: {prompt_tokens: 50, completion_tokens: 0}}}
        - {<<: *call, account: acme}
        - <<: *call
          response: {id: chatcmpl-Aa000000000000000000000001, model: gpt-4o-mini, usage: {prompt_tokens: 500, completion_tokens: 0}}
    expect:
      hourly: [{account: acme, calls: 1, large: 1, small: null}]
      busiest: [{calls: 1, rows: 1}]
