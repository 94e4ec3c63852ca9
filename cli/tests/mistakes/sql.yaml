sources:
  calls: {type: file, path: /does/not/exist, events: model_calls}
  typed: {type: file, path: a, events: model_calls, account: "lower(pth)"}
  #                                                                 ^ unknown column `pth` | did you mean `path`?
steps:
  usage: {type: meter, input: calls}
  column:
    type: sql
    query: |
      SELECT account,
             sum(cots) AS cost
      #          ^ unknown column `cots` | did you mean `cost`?
      FROM usage GROUP BY account
  types:
    type: sql
    query: SELECT model * cost AS wrong FROM usage
    #             ^ Utf8View * Decimal128 | CAST
  syntax: {type: sql, query: "SELECT account FROM usage WHERE ORDER BY 1"}
  #                                                                 ^ invalid SQL | quotes
  writes: {type: sql, query: DROP TABLE usage}
  #                          ^ one SELECT | sinks
  slim: {type: sql, query: SELECT account FROM calls}
  again: {type: meter, input: slim}
  #                           ^ no `model` column | events: model_calls
  daily:
    type: window
    input: usage
    size: 1d
    by: [acount]
    #    ^ unknown column `acount` | did you mean `account`?
    select:
      plain: cost
      #      ^ not an aggregate | move it to `by`
      text: sum(model)
      #     ^ sum | 
