sources:
  events: {type: file, path: none, schema: {event_time: time, id: text, part: text, n: integer}}
  answers: {type: file, path: none, schema: {event_time: time, question: text, score: integer}}
steps:
  once: {type: dedupe, input: events, by: [id, part]}
  hourly: {type: dedupe, input: events, by: id, within: 1h, lateness: 1d}
  names: {type: sql, query: "SELECT * FROM (VALUES (1, 'one'), (2, 'two'), (2, 'again')) AS t(number, name)"}
  named: {type: join, input: events, with: names, on: n = number}
  known: {type: join, input: events, with: names, on: n = number, kind: inner, select: {loud: upper(name)}}
  scored: {type: join, input: events, with: answers, on: id = question, within: 10m, lateness: 1h, select: {score: score}}
tests:
  - name: the first row of a key wins, and neither null nor a shifted boundary makes a duplicate
    given:
      events:
        - {id: a, part: bc, n: 9}
        - {id: a, part: bc, n: 1}
        - {id: ab, part: c, n: 2}
        - {id: a, n: 3}
        - {id: a, n: 3}
    expect:
      once: [{n: 9}, {n: 2}, {n: 3}, {n: 3}]

  - name: within counts from the rows that were kept, in both directions
    given:
      events:
        - {id: a, event_time: 2026-01-01T10:00:00Z, n: 1}
        - {id: a, event_time: 2026-01-01T10:59:59Z, n: 2}
        - {id: a, event_time: 2026-01-01T11:00:00Z, n: 3}
        - {id: a, event_time: 2026-01-01T09:30:00Z, n: 4}
    expect:
      hourly: [{n: 1}, {n: 3}]

  - name: a lookup keeps rows without a match, unless it is inner
    given:
      events: [{id: a, n: 1}, {id: b, n: 3}, {id: c}]
    expect:
      named: [{id: a, name: one}, {id: b, name: null}, {id: c, name: null}]
      known: [{id: a, loud: ONE}]

  - name: streams pair within the interval, and a row left alone comes out when none can come
    given:
      events:
        - {id: a, event_time: 2026-01-01T10:00:00Z}
        - {id: b, event_time: 2026-01-01T10:00:00Z}
        - {id: c, event_time: 2026-01-01T12:00:00Z}
      answers:
        - {question: b, event_time: 2026-01-01T10:10:01Z, score: 1}
        - {question: a, event_time: 2026-01-01T10:10:00Z, score: 2}
        - {question: a, event_time: 2026-01-01T09:50:00Z, score: 3}
        - {question: z, event_time: 2026-01-01T12:00:00Z, score: 4}
    expect:
      scored: [{id: a, score: 2}, {id: a, score: 3}, {id: b, score: null}]
      scored_late: []
