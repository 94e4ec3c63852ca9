//! Seeded properties of the ledger.

use std::collections::BTreeMap;

use crate::support::{METERING, Sandbox, call};

const ENTRIES: &str = "call_id, event_time, account, conflicting_account, total_tokens, cost";

pub fn span(trace: usize, depth: usize, tokens: Option<u64>) -> String {
    let parent = if depth == 0 { String::new() } else { format!("\"parentSpanId\":\"{depth:016x}\",") };
    let usage = tokens.map_or(String::new(), |tokens| {
        format!(
            "{{\"key\":\"gen_ai.request.model\",\"value\":{{\"stringValue\":\"gpt-4o-mini\"}}}},\
             {{\"key\":\"gen_ai.usage.output_tokens\",\"value\":{{\"intValue\":{tokens}}}}}"
        )
    });
    format!(
        "{{\"resourceSpans\":[{{\"scopeSpans\":[{{\"spans\":[{{\"traceId\":\"{:032x}\",\"spanId\":\"{:016x}\",{parent}\
         \"startTimeUnixNano\":\"1781000000000000000\",\"attributes\":[{usage}]}}]}}]}}]}}\n",
        trace + 1,
        depth + 1
    )
}

/// Reports of calls that grow, gain accounts and nest, with the true calls and output by account.
fn reports(random: &mut fastrand::Rng, calls: usize) -> (Vec<String>, Vec<String>) {
    let (mut lines, mut truth) = (Vec::new(), BTreeMap::<&str, (u64, u64)>::new());
    for id in 0..calls {
        let (account, output) = if random.u8(..4) == 0 {
            let chain: Vec<_> =
                (0..random.usize(1..5)).map(|_| random.bool().then(|| random.u64(1..500))).collect();
            lines.extend(chain.iter().enumerate().map(|(depth, tokens)| span(id, depth, *tokens)));
            let Some(deepest) = chain.into_iter().flatten().last() else { continue };
            ("", deepest)
        } else {
            let told: Vec<_> = (0..random.usize(1..4))
                .map(|_| (["", "", "acme", "globex"][random.usize(..4)], random.u64(..500)))
                .collect();
            lines.extend(told.iter().map(|(account, output)| call(id, account, *output)));
            let account =
                told.iter().map(|(account, _)| *account).filter(|account| !account.is_empty()).min();
            (account.unwrap_or(""), told.iter().map(|(_, output)| *output).max().unwrap())
        };
        let sums = truth.entry(account).or_default();
        *sums = (sums.0 + 1, sums.1 + output);
    }
    (lines, truth.iter().map(|(account, (calls, output))| format!("{account},{calls},{output}")).collect())
}

fn by_account(table: &str) -> String {
    format!(
        "SELECT account, sum(calls), sum(output_tokens) FROM {table} GROUP BY 1 HAVING sum(calls) > 0 ORDER BY 1 NULLS FIRST"
    )
}

#[test]
fn totals_do_not_depend_on_order_duplication_files_or_runs() {
    for seed in 0..5 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut lines, truth) = reports(&mut random, 60);
        let sandbox = Sandbox::with(METERING);
        sandbox.write("clean.jsonl", lines.concat());
        let clean = sandbox.sql(&format!("SELECT {ENTRIES} FROM usage('clean.jsonl') ORDER BY call_key"));

        lines.extend((0..40).map(|_| lines[random.usize(..lines.len())].clone()).collect::<Vec<_>>());
        random.shuffle(&mut lines);
        for run in lines.chunks(lines.len().div_ceil(seed as usize + 1)) {
            for line in run {
                sandbox.append(&format!("logs/{}.jsonl", random.u64(..=seed * 2)), line);
            }
            sandbox.run().exits(0);
        }
        assert_eq!(sandbox.sql(&by_account("usage")), truth, "seed {seed}");
        assert_eq!(sandbox.sql(&by_account("usage_ledger")), truth, "seed {seed}");
        assert_eq!(
            sandbox.sql(&format!("SELECT {ENTRIES} FROM usage ORDER BY call_key")),
            clean,
            "seed {seed}"
        );
    }
}

#[test]
fn spilling_changes_nothing() {
    let mut random = fastrand::Rng::with_seed(11);
    let (mut lines, truth) = reports(&mut random, 30_000);
    random.shuffle(&mut lines);
    let sandbox = Sandbox::with(METERING);
    let (first, second) = lines.split_at(lines.len() / 2);
    sandbox.write("logs/a.jsonl", first.concat());
    // Without a folder to spill into the job must fail, which shows that it does spill.
    let mut cramped = sandbox.command(&["run", "p.yaml", "--memory", "16MiB"]);
    crate::support::finish(cramped.env("TMPDIR", sandbox.path("p.yaml")), "").exits(1);
    sandbox.weir(&["run", "p.yaml", "--memory", "16MiB"]).exits(0);
    sandbox.write("logs/b.jsonl", second.concat());
    sandbox.weir(&["run", "p.yaml", "--memory", "16MiB"]).exits(0);
    assert_eq!(sandbox.sql(&by_account("usage")), truth);
    let direct = sandbox.weir(&["sql", &by_account("usage('logs')"), "--format", "csv", "--memory", "16MiB"]);
    assert_eq!(direct.exits(0).rows(), truth);
}
