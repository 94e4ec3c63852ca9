sources:
  calls: {type: file, path: none, events: model_calls}
  plans: {type: file, path: none, schema: {account: text, model: text}}
steps:
  usage: {type: meter, input: calls}
  uneven: {type: window, input: usage, size: 10m, slide: 3m, select: {n: count(*)}}
  #                                                      ^ not a multiple | divides
  both: {type: window, input: usage, size: 1h, gap: 5m, select: {n: count(*)}}
  #                                                 ^ sessions have no | remove
  lax: {type: window, input: usage, size: 1h, lateness: 5m, select: {n: count(*)}}
  #                                                     ^ no effect | emit: final
  twice: {type: dedupe, input: usage, by: call_id}
  #                            ^ takes rows back | meter
  typo: {type: dedupe, input: calls, by: [cal_id]}
  #                                       ^ no column `cal_id` | did you mean `call_id`?
  clash: {type: join, input: calls, with: plans, on: account}
  #                                       ^ a column `model` already | select
  paired: {type: join, input: usage, with: calls, on: call_id, within: 1m}
  #                           ^ takes rows back | lookup
