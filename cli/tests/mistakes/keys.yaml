name: keys
sorces: {}
#^ unknown key `sorces` | did you mean `sources`?
params: {input: logs, needed: }
sources:
  calls: {type: file, path: "${inptu}", events: model_calls}
  #                         ^ unknown parameter `inptu` | did you mean `input`?
  more: {type: file, path: a, evnts: model_calls, format: jsonlines}
  #                           ^ unknown key `evnts` | did you mean `events`?
  #                                                       ^ jsonlines | jsonl
  other: {type: flie, path: a}
  #             ^ unknown type `flie` | did you mean `file`?
  unset: {type: file, path: "${needed}", events: model_calls}
  #                         ^ has no value | --set needed=
steps:
  usage: {type: meter, input: cals}
  #                           ^ unknown table `cals` | did you mean `calls`?
  quiet: {type: meter, input: other}
  daily: {type: window, input: calls, size: 1 fortnight, select: {n: count(*)}}
  #                                         ^ not a size | 15m
  loop_a: {type: sql, query: SELECT * FROM loop_b}
  #                                        ^ cycle | own output
  loop_b: {type: sql, query: SELECT * FROM loop_a}
  #                                        ^ cycle | own output
  Upper: {type: sql, query: SELECT 1 AS one}
  #^ cannot name a table | lower-case
sinks:
  out: {type: table, input: nowhere}
  #                         ^ unknown table `nowhere` | choose from
  kept: {type: table, input: calls, colour: red}
  #                                 ^ unknown key `colour` | did you mean `column`?
