//! Windows, dedupe and joins across runs, and while followed.

use crate::support::{Sandbox, call, eventually};

const EVENTS: &str = "{type: file, path: events, schema: {event_time: time, id: text, n: integer}}";
const ANSWERS: &str = "{type: file, path: answers, schema: {event_time: time, id: text, score: integer}}";
const CALLS: &str = "{type: file, path: logs, events: model_calls}";

/// Stores each of `tables` under its own name.
fn pipeline(sources: &[(&str, &str)], steps: &[&str], tables: &[&str]) -> Sandbox {
    let declared: String = sources.iter().map(|(name, source)| format!("  {name}: {source}\n")).collect();
    let steps: String = steps.iter().map(|step| format!("  {step}\n")).collect();
    let sinks: String =
        tables.iter().map(|name| format!("  {name}: {{type: table, input: {name}}}\n")).collect();
    let sandbox = Sandbox::with(&format!("sources:\n{declared}steps:\n{steps}sinks:\n{sinks}"));
    for file in ["events/a.jsonl", "answers/a.jsonl", "logs/a.jsonl"] {
        sandbox.write(file, "");
    }
    sandbox
}

/// A record for either plain source, `second`s into 2026.
fn event(second: u32, id: &str, n: u32) -> String {
    let time = format!("2026-01-01T{:02}:{:02}:{:02}Z", second / 3600, second / 60 % 60, second % 60);
    format!("{{\"event_time\":\"{time}\",\"id\":\"{id}\",\"n\":{n},\"score\":{n}}}\n")
}

fn feed(sandbox: &Sandbox, folder: &str, records: &[String]) {
    sandbox.append(&format!("{folder}/a.jsonl"), &records.concat());
    sandbox.run().exits(0);
}

/// Aggregates that are added up, that are merged, and that are computed again.
const KINDS: [&[&str]; 3] = [
    &["count(*)", "sum(cost) * 2", "sum(output_tokens) FILTER (WHERE output_tokens < 250)"],
    &[
        "max(output_tokens)",
        "count(DISTINCT output_tokens % 7)",
        "avg(output_tokens)",
        "min(call_id) FILTER (WHERE output_tokens > 200)",
        "first_value(output_tokens ORDER BY call_id)",
        "approx_distinct(call_id)",
    ],
    &["median(output_tokens)", "percentile_cont(0.5) WITHIN GROUP (ORDER BY output_tokens)", "sum(calls)"],
];

/// A window's keys, and the same in plain SQL: the rows, and a group's start, end and key.
const SPANS: [(&str, &str, &str, &str); 3] = [
    ("size: 5d", "usage", "date_bin(INTERVAL '5 days', event_time)", "min(start) + INTERVAL '5 days'"),
    (
        "size: 3d, slide: 1d",
        "usage, (VALUES (INTERVAL '0 days'), (INTERVAL '1 day'), (INTERVAL '2 days')) AS hops(back) \
         WHERE event_time IS NOT NULL OR back = INTERVAL '0 days'",
        "date_trunc('day', event_time) - back",
        "min(start) + INTERVAL '3 days'",
    ),
    (
        "gap: 3d",
        "(SELECT *, lag(event_time) OVER (PARTITION BY account ORDER BY event_time NULLS FIRST) AS before FROM usage)",
        "max(CASE WHEN before IS NULL OR event_time >= before + INTERVAL '3 days' THEN event_time END) \
         OVER (PARTITION BY account ORDER BY event_time NULLS FIRST)",
        "max(event_time) + INTERVAL '3 days'",
    ),
];

#[test]
fn windows_equal_plain_sql_over_the_standing_rows_however_the_input_is_split() {
    let (mut steps, mut checks) = (vec!["usage: {type: meter, input: calls}".to_owned()], Vec::new());
    for (keys, rows, start, end) in SPANS {
        for aggregates in KINDS {
            let name = format!("w{}", checks.len());
            let each = |show: &dyn Fn(usize, &str) -> String| {
                Vec::from_iter(aggregates.iter().enumerate().map(|(at, text)| show(at, text))).join(", ")
            };
            let select = each(&|at, text| format!("m{at}: \"{text}\""));
            steps.push(format!(
                "{name}: {{type: window, input: usage, {keys}, by: account, select: {{{select}}}}}"
            ));
            let stored = format!(
                "SELECT window_start, window_end, account, {} FROM {name}",
                each(&|at, _| format!("m{at}"))
            );
            let plain = format!(
                "SELECT start, {end}, account, {} FROM (SELECT *, {start} AS start FROM {rows}) GROUP BY start, account",
                each(&|_, text| text.to_owned())
            );
            checks.push((name, stored, plain));
        }
    }
    let tables = Vec::from_iter(checks.iter().map(|(name, ..)| name.as_str()).chain(["usage"]));
    for (seed, runs) in [(1, 2), (2, 5)] {
        let mut random = fastrand::Rng::with_seed(seed);
        let sandbox =
            pipeline(&[("calls", CALLS)], &Vec::from_iter(steps.iter().map(String::as_str)), &tables);
        let mut report = |_| {
            let (id, account) = (random.usize(..45), ["", "", "acme", "globex"][random.usize(..4)]);
            let line = call(id, account, random.u64(..500));
            if id % 9 == 0 { line.replace("event_time", "other") } else { line }
        };
        Vec::from_iter((0..100).map(&mut report))
            .chunks(100 / runs)
            .for_each(|run| feed(&sandbox, "logs", run));
        assert_ne!(sandbox.sql("SELECT count(*) FROM usage_ledger WHERE calls < 0"), ["0"]);
        for (name, stored, plain) in &checks {
            let rows = |query| sandbox.sql(&format!("{query} ORDER BY 1, 3"));
            assert_eq!(rows(stored), rows(plain), "{name}, seed {seed}");
        }
    }
}

const MINUTES: &str = "SELECT date_part('minute', window_start), n FROM minutes ORDER BY 1";

fn final_minutes(more: &str) -> Sandbox {
    let step = format!(
        "minutes: {{type: window, input: events, size: 1m, select: {{n: sum(n)}}, emit: final, {more}}}"
    );
    pipeline(&[("events", EVENTS)], &[&step], &["minutes", "minutes_late"])
}

#[test]
fn a_final_window_comes_once_and_later_rows_are_kept_and_counted() {
    let sandbox = final_minutes("lateness: 10s, idle: 0");
    let absurd = event(0, "a", 64).replace("2026", "2999");
    feed(&sandbox, "events", &[event(1, "a", 1), event(69, "a", 2), absurd]);
    assert_eq!(sandbox.sql(MINUTES), [""; 0], "neither the year 2999 nor the wall clock closes a window");
    feed(&sandbox, "events", &[event(59, "a", 4), event(70, "a", 8)]);
    assert_eq!(sandbox.sql(MINUTES), ["0,5"]);
    sandbox.append(
        "events/a.jsonl",
        &[event(59, "a", 16), "{\"n\":128}\n".to_owned(), event(130, "a", 32)].concat(),
    );
    sandbox.run().exits(0).says("minutes_late: 2 rows that came late");
    assert_eq!(sandbox.sql(MINUTES), ["0,5", "1,10"]);
    assert_eq!(sandbox.sql("SELECT n FROM minutes_late ORDER BY 1"), ["16", "128"]);
}

#[test]
fn a_reversal_revises_an_open_session_and_is_late_for_a_closed_one() {
    let visits = "visits: {type: window, input: usage, gap: 36h, by: account, emit: final, lateness: 5d, \
                  select: {calls: count(*), most: max(output_tokens)}}";
    let sandbox = pipeline(
        &[("calls", CALLS)],
        &["usage: {type: meter, input: calls}", visits],
        &["visits", "visits_late"],
    );
    feed(&sandbox, "logs", &[call(0, "", 1), call(1, "", 9), call(2, "", 3)]);
    feed(&sandbox, "logs", &[call(1, "acme", 9), call(20, "", 1)]);
    feed(&sandbox, "logs", &[call(0, "", 7)]);
    assert_eq!(
        sandbox.sql("SELECT account, calls, most FROM visits ORDER BY window_start"),
        [",1,1", "acme,1,9", ",1,3"]
    );
    assert_eq!(sandbox.sql("SELECT calls, output_tokens FROM visits_late ORDER BY 1"), ["-1,-1", "1,7"]);
}

#[test]
fn an_edited_file_refills_windows_instead_of_doubling_them() {
    let step = "minutes: {type: window, input: events, size: 1m, select: {n: sum(n)}}";
    for sandbox in [pipeline(&[("events", EVENTS)], &[step], &["minutes"]), final_minutes("lateness: 0")] {
        for n in [2, 4] {
            sandbox.write("events/a.jsonl", [event(1, "a", 1), event(2, "a", n), event(60, "a", 0)].concat());
            sandbox.run().exits(0);
            assert_eq!(sandbox.sql(MINUTES)[0], format!("0,{}", n + 1));
        }
    }
}

#[test]
fn complaint_11_a_quiet_source_still_gives_its_last_window_and_then_nothing_is_written() {
    let sandbox = final_minutes("lateness: 0, idle: 200ms");
    sandbox.write("events/a.jsonl", event(59, "a", 7));
    let _run = sandbox.following();
    sandbox.await_rows(MINUTES, &["0,7"]);
    eventually("two seconds without a write", || {
        let entries = walkdir::WalkDir::new(sandbox.path(".weir")).into_iter();
        let last = entries.filter_map(|entry| entry.ok()?.metadata().ok()?.modified().ok()).max();
        last.unwrap().elapsed().is_ok_and(|quiet| quiet.as_secs() >= 2)
    });
}

fn joined(more: &str) -> Sandbox {
    let step = format!(
        "pairs: {{type: join, input: events, with: answers, on: id, select: {{score: score}}, {more}}}"
    );
    pipeline(&[("events", EVENTS), ("answers", ANSWERS)], &[&step], &["pairs"])
}

#[test]
fn complaint_11_one_idle_stream_does_not_hold_a_join_back() {
    let sandbox = joined("within: 1s, lateness: 0, idle: 1s");
    let (_run, mut second) = (sandbox.following(), 0);
    eventually("a row without a partner", || {
        second += 10;
        sandbox.append("events/a.jsonl", &event(second, "a", second));
        sandbox.weir(&["sql", "SELECT n, score FROM pairs WHERE n = 10", "--format", "csv"]).rows() == ["10,"]
    });
}

#[test]
fn complaint_9_a_join_forgets_rows_that_the_watermark_has_passed() {
    let sandbox = joined("within: 10s, lateness: 0, kind: inner");
    for minute in 0..12 {
        let records = Vec::from_iter((0..100).map(|id| event(minute * 60, &id.to_string(), minute)));
        sandbox.append("answers/a.jsonl", &records.concat());
        feed(&sandbox, "events", &records);
    }
    assert_eq!(sandbox.sql("SELECT count(*), sum(n - score) FROM pairs"), ["1200,0"]);
    for side in ["left", "right"] {
        let held = sandbox
            .sql(&format!("SELECT count(*) FROM file('.weir/pipelines/p/files/pairs.{side}-*.parquet')"));
        assert!((100..=300).contains(&held[0].parse::<u32>().unwrap()), "{side} holds {held:?} of 1200 rows");
    }
}

#[test]
fn a_lookup_in_a_stream_takes_the_last_row_that_its_key_then_had() {
    let sandbox = joined("kind: left");
    feed(&sandbox, "events", &[event(0, "a", 1)]);
    sandbox.append("answers/a.jsonl", &[event(0, "a", 20), event(0, "a", 10), event(0, "b", 40)].concat());
    feed(&sandbox, "events", &[event(0, "a", 2)]);
    feed(&sandbox, "answers", &[event(0, "a", 30)]);
    feed(&sandbox, "events", &[event(0, "a", 3), event(0, "b", 4)]);
    assert_eq!(sandbox.sql("SELECT n, score FROM pairs ORDER BY 1"), ["1,", "2,10", "3,30", "4,40"]);
}

#[test]
fn a_lookup_over_a_ledger_takes_back_what_it_joined_and_refuses_two_matches() {
    let steps = [
        "usage: {type: meter, input: calls}",
        "plans: {type: sql, query: \"SELECT * FROM file('plans.csv')\"}",
        "billed: {type: join, input: usage, with: plans, on: account}",
        "totals: {type: window, input: billed, size: 1mo, by: plan, select: {output: sum(output_tokens), cost: sum(cost)}}",
    ];
    let sandbox = pipeline(&[("calls", CALLS)], &steps, &["totals"]);
    let totals = || sandbox.sql("SELECT plan, output, unpriced_calls FROM totals ORDER BY 1");
    sandbox.write("plans.csv", "account,plan\nacme,free\n");
    feed(&sandbox, "logs", &[call(1, "acme", 1), call(2, "acme", 2)]);
    sandbox.write("plans.csv", "account,plan\nacme,free\nacme,paid\n");
    sandbox.append("logs/a.jsonl", &call(2, "acme", 4));
    sandbox.run().exits(1).says("several rows for one key (account), such as `acme`");
    assert_eq!(totals(), ["free,3,0"]);
    sandbox.write("plans.csv", "account,plan\nacme,paid\n");
    sandbox.run().exits(0);
    assert_eq!(totals(), ["free,1,0", "paid,4,0"]);
}

#[test]
fn dedupe_keeps_the_first_row_of_a_large_epoch_and_forgets_keys_only_when_told() {
    let steps = [
        "once: {type: dedupe, input: events, by: id}",
        "recent: {type: dedupe, input: events, by: id, within: 10s, lateness: 0}",
    ];
    let sandbox = pipeline(&[("events", EVENTS)], &steps, &["once", "recent"]);
    // Several megabytes, so that it is read in several partitions.
    feed(&sandbox, "events", &Vec::from_iter((0..40_000).map(|n| event(0, &(n % 20_000).to_string(), n))));
    feed(&sandbox, "events", &[event(9, "1", 50_000), event(3600, "1", 60_000)]);
    assert_eq!(sandbox.sql("SELECT count(*), max(n) FROM once"), ["20000,19999"]);
    assert_eq!(sandbox.sql("SELECT n FROM recent WHERE n >= 19999 ORDER BY 1"), ["19999", "60000"]);
    sandbox
        .weir(&["status"])
        .says("once: 20,002 rows dropped as repeats")
        .says("recent: 20,001 rows dropped");
}

#[test]
fn a_backlog_in_several_files_makes_no_row_late_or_forgotten() {
    let steps = [
        "minutes: {type: window, input: events, size: 1m, select: {n: sum(n)}, emit: final, lateness: 0}",
        "once: {type: dedupe, input: events, by: id, within: 10s, lateness: 0}",
    ];
    let sandbox = pipeline(&[("events", EVENTS)], &steps, &["minutes", "minutes_late", "once"]);
    sandbox.write("p.yaml", format!("epoch_size: 130\n{}", sandbox.read("p.yaml")));
    for (name, n) in [("a", 1), ("b", 2)] {
        let records = (0..4).map(|minute| event(minute * 60, &minute.to_string(), n));
        sandbox.write(&format!("events/{name}.jsonl"), records.collect::<String>());
    }
    sandbox.run().exits(0).says("3 epochs");
    assert_eq!(sandbox.sql(MINUTES), ["0,3", "1,3", "2,3"]);
    assert_eq!(sandbox.sql("SELECT count(*) FROM minutes_late"), ["0"]);
    assert_eq!(sandbox.sql("SELECT count(*) FROM once"), ["4"]);
}

#[test]
fn final_windows_outlive_a_change_of_lateness() {
    let sandbox = final_minutes("lateness: 0");
    feed(&sandbox, "events", &[event(1, "a", 1), event(61, "a", 2)]);
    sandbox.write("p.yaml", sandbox.read("p.yaml").replace("lateness: 0", "lateness: 30s, idle: 1h"));
    sandbox.run().exits(0).says("nothing new");
    feed(&sandbox, "events", &[event(125, "a", 4)]);
    feed(&sandbox, "events", &[event(119, "a", 8), event(150, "a", 16)]);
    assert_eq!(sandbox.sql(MINUTES), ["0,1", "1,10"]);
}

#[test]
fn lists_in_opposite_orders_are_each_sorted() {
    let lists =
        ["array_agg(n ORDER BY n)", "array_agg(n ORDER BY n DESC)", "array_agg(DISTINCT n ORDER BY n DESC)"];
    let lists = lists.map(|list| format!("array_to_string({list}, '')"));
    let texts = ["", " DESC"].map(|order| format!("string_agg(n::text, '' ORDER BY n{order})"));
    let all = [&lists[..], &texts].concat();
    let select: Vec<_> = all.iter().enumerate().map(|(index, sql)| format!("c{index}: \"{sql}\"")).collect();
    let step = format!("lists: {{type: window, input: events, size: 1d, select: {{{}}}}}", select.join(", "));
    let sandbox = pipeline(&[("events", EVENTS)], &[&step], &["lists", "events"]);
    for numbers in [[3, 1, 5], [4, 6, 2]] {
        feed(&sandbox, "events", &numbers.map(|n| event(0, "a", n)));
    }
    let expected = ["123456,654321,654321,123456,654321"];
    assert_eq!(sandbox.sql("SELECT c0, c1, c2, c3, c4 FROM lists"), expected);
    let halves = "(SELECT id, n FROM events WHERE n < 4 UNION ALL SELECT id, n FROM events WHERE n > 3)";
    let sorted = "(SELECT * FROM events ORDER BY n LIMIT 9)";
    for from in ["events", halves, &format!("{halves} GROUP BY id"), sorted] {
        assert_eq!(sandbox.sql(&format!("SELECT {} FROM {from}", all.join(", "))), expected, "{from}");
    }
}

#[test]
fn a_lookup_waits_while_its_file_is_being_written_again() {
    let steps = [
        "plans: {type: sql, query: \"SELECT * FROM file('plans.csv')\"}",
        "billed: {type: join, input: events, with: plans, on: id}",
    ];
    let sandbox = pipeline(&[("events", EVENTS)], &steps, &["billed"]);
    sandbox.write("plans.csv", "id,plan\na,gold\n");
    let _run = sandbox.following();
    sandbox.await_rows("SELECT count(*) FROM billed", &["0"]);
    sandbox.write("plans.csv", "");
    sandbox.append("events/a.jsonl", &event(0, "a", 1));
    eventually("the cause", || sandbox.read("follow.log").contains("has become empty"));
    sandbox.write("plans.csv", "id,plan\na,silver\n");
    sandbox.await_rows("SELECT plan FROM billed", &["silver"]);
}

#[test]
fn a_limit_holds_in_a_step_that_another_reads() {
    let steps = [
        "top: {type: sql, query: 'SELECT n FROM events ORDER BY n DESC LIMIT 3'}",
        "some: {type: sql, query: 'SELECT n FROM events LIMIT 20000'}",
        "sums: {type: sql, query: 'SELECT sum(n) AS n FROM top UNION ALL SELECT sum(1) FROM some'}",
    ];
    let sandbox = pipeline(&[("events", EVENTS)], &steps, &["sums"]);
    // Several megabytes, so that it is read in several partitions.
    feed(&sandbox, "events", &Vec::from_iter((0..40_000).map(|n| event(0, "a", n))));
    assert_eq!(sandbox.sql("SELECT n FROM sums ORDER BY 1"), ["20000", "119994"]);
}

#[test]
fn a_pause_for_a_sink_is_not_taken_for_a_silent_source() {
    let sandbox = final_minutes("lateness: 0, idle: 1s");
    let down = "  down: {type: file, input: events, path: blocked/out}\n";
    sandbox.write("p.yaml", format!("backlog_limit: 1\n{}{down}", sandbox.read("p.yaml")));
    sandbox.write("blocked", "a file where the sink needs a folder");
    sandbox.write("events/a.jsonl", event(58, "a", 1));
    let _run = sandbox.following();
    let status = || sandbox.weir(&["status"]).out;
    eventually("paused sources", || status().contains("has paused the sources"));
    // Long enough for silence to have closed the window.
    std::thread::sleep(std::time::Duration::from_secs(3));
    std::fs::remove_file(sandbox.path("blocked")).unwrap();
    sandbox.await_rows(MINUTES, &["0,1"]);
    let first_write = |folder: &str, prefix: &str| {
        let entries = std::fs::read_dir(sandbox.path(folder)).unwrap().map(Result::unwrap);
        let files = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
        files.map(|entry| entry.metadata().unwrap().modified().unwrap()).min().unwrap()
    };
    let waited =
        first_write(".weir/pipelines/p/files", "minutes-").duration_since(first_write("blocked/out", ""));
    assert!(waited.unwrap().as_millis() > 1500, "the window closed as soon as the pause ended");
}
