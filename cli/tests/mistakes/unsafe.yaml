sources:
  calls: {type: file, path: [logs, "old/**/*.csv"], events: model_calls}
steps:
  slim: {type: sql, query: "SELECT call_id, model, input_tokens FROM calls"}
  usage: {type: meter, input: slim}
  #                           ^ drops columns | trace_id | SELECT *
  owned: {type: sql, query: "SELECT * REPLACE ('acme' AS account) FROM calls"}
  fine: {type: meter, input: owned}
  maps: {type: sql, query: SELECT count(*) AS n FROM calls GROUP BY tags}
  #                        ^ a map cannot be grouped by | to_text
  mixed: {type: sql, query: SELECT * FROM calls WHERE model > 5}
  #                                                   ^ is text | TRY_CAST
sinks:
  inside: {type: file, input: calls, path: logs/out}
  #                                        ^ `calls` would read | outside
  matched: {type: file, input: calls, path: old/2026/all.csv}
  #                                         ^ `calls` would read | outside
  beside: {type: file, input: calls, path: logs2/all.csv}
