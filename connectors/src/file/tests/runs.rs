//! Identity from one run to the next.

use std::collections::BTreeMap;

use weir_engine::{Consumers, Position, Reject, Request};

use super::records::{chat_stream, codex_log};
use super::{Bench, CALLS, call, gzip, identified, log};

const LEDGER: Consumers = Consumers { ledger: true, rows: false };
const ROWS: Consumers = Consumers { ledger: false, rows: true };

/// Stands in for the engine: keeps a position and the standing rejects.
struct Runs {
    bench: Bench,
    consumers: Consumers,
    columns: &'static str,
    position: Option<Position>,
    rejects: Vec<Reject>,
    warnings: Vec<String>,
    restarted: bool,
    portions: usize,
}

impl Runs {
    fn new(bench: Bench, consumers: Consumers) -> Self {
        let columns = "input_tokens";
        Self {
            bench,
            consumers,
            columns,
            position: None,
            rejects: Vec::new(),
            warnings: Vec::new(),
            restarted: false,
            portions: 0,
        }
    }

    /// Stops as a crash would after `most_portions`.
    async fn run_within(&mut self, max_bytes: u64, most_portions: usize) -> Vec<String> {
        let source = self.bench.source("", CALLS).await.unwrap();
        let mut rows = Vec::new();
        (self.portions, self.restarted) = (0, false);
        while self.portions < most_portions {
            let (position, starts_run) = (self.position.as_ref(), self.portions == 0);
            let scratch = self.bench.folder.path();
            let request = Request { position, max_bytes, starts_run, consumers: self.consumers, scratch };
            let Some(portion) = source.next(request).await.unwrap() else { break };
            let read = self.bench.select(portion.rows, self.columns).await.unwrap();
            assert_eq!(read.totals.overall().bytes, portion.bytes);
            self.rejects.retain(|reject| !portion.reread.contains(&reject.stream));
            self.rejects.extend(read.totals.examples);
            self.warnings.extend(read.totals.warnings);
            rows.extend(read.rows);
            self.restarted |= portion.restarted;
            (self.position, self.portions) = (Some(portion.position), self.portions + 1);
        }
        rows
    }

    async fn run(&mut self) -> String {
        self.run_within(u64::MAX, usize::MAX).await.join(" ")
    }

    async fn vanished(&self) -> Vec<String> {
        self.bench
            .source("", CALLS)
            .await
            .unwrap()
            .vanished(self.position.as_ref().unwrap(), self.bench.folder.path())
            .await
            .unwrap()
    }

    fn rejected_lines(&self) -> Vec<u64> {
        self.rejects.iter().map(|reject| reject.line).collect()
    }

    fn rename(&self, from: &str, to: &str) {
        std::fs::rename(self.bench.path(from), self.bench.path(to)).unwrap();
    }

    fn remove(&self, name: &str) {
        std::fs::remove_file(self.bench.path(name)).unwrap();
    }
}

#[tokio::test]
async fn any_history_delivers_each_record_once_from_the_same_place() {
    for seed in 0..25 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut runs = Runs::new(Bench::new(), LEDGER);
        runs.columns = "input_tokens, stream, position, line";
        // Each log's whole text, how much of it is written, and the file that grows.
        let mut logs: Vec<(String, usize, String)> =
            (0..3).map(|n| (log(n * 100..n * 100 + 20), 0, format!("{n}.jsonl"))).collect();
        logs.iter().for_each(|(_, _, name)| runs.bench.write(name, ""));
        runs.bench.write("other.jsonl", log([999]));
        let mut delivered = Vec::new();
        for step in 0..40 {
            let (text, written, name) = &mut logs[random.usize(..3)];
            let fresh = format!("{}-{step}.jsonl", random.u8(..));
            match random.u8(..9) {
                0 => runs.rename(&std::mem::replace(name, fresh.clone()), &fresh),
                1 => runs.bench.write(&fresh, &text[..*written]),
                2 => runs.bench.write(&fresh, gzip(&text[..*written])),
                3 => runs.bench.write(name, gzip(&text[..*written])),
                4 | 5 => delivered.extend(runs.run_within(random.u64(1..600), random.usize(1..6)).await),
                _ => {
                    *written = text.len().min(*written + random.usize(1..500));
                    runs.bench.write(name, &text[..*written]);
                }
            }
        }
        logs.iter().for_each(|(text, _, name)| runs.bench.write(name, text));
        delivered.extend(runs.run_within(random.u64(1..2000), usize::MAX).await);
        delivered.sort();
        assert_eq!(delivered.len(), 61, "seed {seed}");
        assert_eq!(delivered, runs.bench.read(CALLS, runs.columns).await.rows, "seed {seed}");
        assert_eq!((runs.run().await, runs.portions), (String::new(), 0), "seed {seed}");
        assert_eq!(runs.rejects, [], "seed {seed}");
    }
}

#[tokio::test]
async fn a_portion_stops_at_the_first_boundary_past_its_size() {
    let array = format!("[{}]", (1..=4).map(call).collect::<Vec<_>>().join(","));
    let csv = "model,input_tokens,output_tokens\nm,1,0\nm,2,0\nm,3,0\nm,4,0\n";
    for (name, content) in [("a.jsonl", &*log(1..=4)), ("a.json", &array), ("a.csv", csv)] {
        let mut runs = Runs::new(Bench::with(name, content), LEDGER);
        assert_eq!(runs.run_within(1, usize::MAX).await, ["1", "2", "3", "4"]);
        assert_eq!((runs.portions, runs.rejects.len()), (4, 0), "{name}");
    }
}

#[tokio::test]
async fn an_unfinished_line_is_rejected_until_it_is_whole() {
    let last = call(3);
    let mut runs = Runs::new(Bench::with("a.jsonl", log([1]) + "garbage\n" + &last[..30]), LEDGER);
    assert_eq!((runs.run().await, runs.rejected_lines()), ("1".into(), vec![2, 3]));
    assert_eq!((runs.run().await, runs.portions), (String::new(), 0));
    runs.bench.append("a.jsonl", &last[30..]);
    assert_eq!((runs.run().await, runs.rejected_lines()), ("3".into(), vec![2]));
}

#[tokio::test]
async fn rotated_and_refilled_paths_are_new_streams() {
    let mut runs = Runs::new(Bench::with("a.jsonl", log([1, 2])), LEDGER);
    runs.run().await;
    runs.bench.append("a.jsonl", log([3]));
    runs.rename("a.jsonl", "a.jsonl.1");
    runs.bench.write("a.jsonl", log([1, 4, 5]));
    assert_eq!(runs.run().await, "1 3 4 5");
    runs.bench.write("a.jsonl", log([1, 6, 7, 8]));
    assert_eq!((runs.run().await, runs.rejects.len()), ("1 6 7 8".into(), 0));
    let path = runs.bench.path("a.jsonl").display().to_string();
    assert_eq!(runs.vanished().await, [format!("the earlier content of {path}")]);
    assert!(matches!(&runs.warnings[..], [only] if only.starts_with(&format!("{path} no longer holds"))));
}

#[tokio::test]
async fn files_with_the_same_first_lines_keep_apart() {
    let mut runs = Runs::new(Bench::with("b.jsonl", log((10..20).chain([1]))), LEDGER);
    runs.columns = "stream";
    let mut streams = runs.run_within(1, 2).await;
    runs.bench.write("a.jsonl", log((10..20).chain([2, 3])));
    streams.extend(runs.run_within(300, usize::MAX).await);
    let mut sizes = BTreeMap::<String, usize>::new();
    streams.into_iter().for_each(|stream| *sizes.entry(stream).or_default() += 1);
    assert!(matches!(sizes.into_values().collect::<Vec<_>>()[..], [11, 12] | [12, 11]));
}

#[tokio::test]
async fn an_old_copy_is_known_after_its_original_has_gone() {
    let mut runs = Runs::new(Bench::with("a.jsonl", log(1..=4)), LEDGER);
    runs.bench.write("old.jsonl", log(1..=2));
    assert_eq!(runs.run().await, "1 2 3 4");
    runs.remove("a.jsonl");
    runs.remove("old.jsonl");
    assert_eq!(runs.run().await, "");
    runs.bench.write("old.jsonl.gz", gzip(log(1..=2)));
    assert_eq!((runs.run().await, runs.vanished().await.len()), (String::new(), 1));
}

#[tokio::test]
async fn a_ledger_takes_only_identified_rows_from_an_edited_file() {
    let content = |first| format!("{}\n{}\n{}\n", identified(first), identified(2), call(3));
    let mut runs = Runs::new(Bench::with("a.jsonl", "garbage\n".to_owned() + &content(1)), LEDGER);
    assert_eq!((runs.run().await, runs.rejected_lines()), ("1 2 3".into(), vec![1]));
    runs.bench.write("a.jsonl", content(11));
    assert!(runs.vanished().await.is_empty());
    assert_eq!((runs.run().await, runs.rejected_lines(), runs.restarted), ("11 2".into(), vec![3], false));
    assert!(runs.rejects[0].cause.contains("edited") && runs.rejects[0].cause.contains("--fresh"));
    runs.bench.append("a.jsonl", log([4]));
    assert_eq!(runs.run().await, "4");
}

#[tokio::test]
async fn an_edit_that_keeps_no_sampled_record_is_known_by_its_figures() {
    let of =
        |account: &str| log(1..=5).replace("{\"object", &format!("{{\"account\":\"{account}\",\"object"));
    let torn = format!("{}\n", &call(2)[..40]);
    let edits = [(of("acme"), of("Acme 'R' Us")), (log([1]) + &torn, log([1])), (torn + &log([1]), log([1]))];
    for (before, after) in edits {
        let mut runs = Runs::new(Bench::with("a.jsonl", before), LEDGER);
        runs.run().await;
        runs.bench.write("a.jsonl", &after);
        assert!(runs.vanished().await.is_empty(), "{after}");
        assert_eq!((runs.run().await, runs.vanished().await), (String::new(), vec![]), "{after}");
        assert!(matches!(&runs.warnings[..], [only] if only.contains("a.jsonl was edited")), "{after}");
    }
}

#[tokio::test]
async fn a_last_row_that_grows_is_reported_from_the_same_place() {
    let mut runs = Runs::new(Bench::with("a.csv", "model,input_tokens,output_tokens\nm,100,1"), LEDGER);
    runs.columns = "stream, position, output_tokens";
    let first = runs.run().await;
    runs.bench.append("a.csv", "00\nm,5,5\n");
    let stream = first.strip_suffix("|33|1").unwrap();
    assert_eq!(runs.run().await, format!("{stream}|33|100 {stream}|43|5"));
    assert_eq!((runs.rejects.len(), runs.warnings.len()), (0, 0));
}

#[tokio::test]
async fn plain_rows_restart_after_an_edit_unless_input_has_vanished() {
    let mut runs = Runs::new(Bench::with("a.jsonl", log(1..=3)), ROWS);
    runs.bench.write("b.jsonl", log([7]));
    runs.columns = "input_tokens, stream";
    let before = runs.run().await;
    runs.bench.write("a.jsonl", log([0, 2, 3]));
    assert_eq!((runs.run().await, runs.restarted), (before.replacen('1', "0", 1), true));

    runs.remove("b.jsonl");
    for first in [44, 555] {
        runs.bench.write("a.jsonl", log([first, 2, 3]));
        assert_eq!((runs.run().await, runs.restarted, runs.rejects.len()), (String::new(), false, 1));
        assert!(runs.rejects[0].origin.ends_with("a.jsonl") && runs.rejects[0].cause.contains("edited"));
        assert_eq!((runs.run().await, runs.portions), (String::new(), 0));
    }
}

#[tokio::test]
async fn a_later_run_knows_what_came_before() {
    let mut runs = Runs::new(Bench::with("a.jsonl", codex_log(1..=2)), LEDGER);
    runs.columns = "model, input_tokens";
    assert_eq!(runs.run_within(1, usize::MAX).await, ["gpt-5|10"; 2]);
    runs.bench.append("a.jsonl", codex_log(2..=3));
    assert_eq!(runs.run().await, "gpt-5|10");

    let mut runs = Runs::new(Bench::with("a.sse", chat_stream(1)), LEDGER);
    assert_eq!(runs.run().await, "1");
    runs.bench.append("a.sse", chat_stream(2));
    assert_eq!(runs.run().await, "2");
}

#[tokio::test]
async fn a_file_replaced_during_a_run_stops_it_and_a_newer_position_is_refused() {
    let bench = Bench::with("a.jsonl", log([1]));
    let (source, scratch) = (bench.source("", CALLS).await.unwrap(), bench.folder.path());
    let request = |position| Request { position, max_bytes: 1, starts_run: true, consumers: LEDGER, scratch };
    let portion = source.next(request(None)).await.unwrap().unwrap();
    bench.write("a.jsonl", log([2]));
    assert!(bench.select(portion.rows, "model").await.err().unwrap().to_string().contains("was replaced"));
    let newer = serde_json::json!({"version": 4});
    assert!(source.next(request(Some(&newer))).await.err().unwrap().to_string().contains("newer Weir"));
}
