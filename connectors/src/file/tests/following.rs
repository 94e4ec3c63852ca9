//! Followed files: what waits, what an epoch reads, and replay.

use std::fs::{self, File};
use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use weir_engine::{Consumers, Error, Lag, Opening, Portion, Position, Reject, Request, Result, Source};

use super::records::chat_stream;
use super::{Bench, CALLS, call, codex_log, gzip, log};

/// Stands in for the engine's loop.
pub struct Run {
    pub bench: Bench,
    pub folder: tempfile::TempDir,
    path: &'static str,
    pub source: Arc<dyn Source>,
    pub position: Option<Position>,
    pub columns: &'static str,
    pub max_bytes: u64,
    pub rejects: Vec<Reject>,
}

impl Run {
    pub async fn follow(bench: Bench, path: &'static str) -> Self {
        let (source, folder) = (bench.source(path, CALLS).await.unwrap(), tempfile::tempdir().unwrap());
        let (position, columns, max_bytes, rejects) = (None, "input_tokens", u64::MAX, Vec::new());
        let mut run = Self { bench, folder, path, source, position, columns, max_bytes, rejects };
        run.restart(CALLS, true).await;
        run
    }

    pub async fn restart(&mut self, settings: &str, following: bool) {
        self.source = self.bench.source(self.path, settings).await.unwrap();
        let (folder, position) = (self.folder.path(), self.position.as_ref());
        self.source.open(Opening { owner: "test.input", folder, position, following }).await.unwrap();
    }

    pub async fn next(&self) -> Option<Portion> {
        let (position, max_bytes, scratch) = (self.position.as_ref(), self.max_bytes, self.folder.path());
        let consumers = Consumers { ledger: true, rows: false };
        self.source.next(Request { position, max_bytes, starts_run: true, consumers, scratch }).await.unwrap()
    }

    pub async fn commit(&mut self, portion: Portion) -> Result<Vec<String>> {
        let read = self.bench.select(portion.rows, self.columns).await;
        let read = read.inspect_err(|_| drop(self.bench.tally.take()))?;
        self.rejects.retain(|reject| !portion.reread.contains(&reject.stream));
        self.rejects.extend(read.totals.examples);
        self.source.committed(self.position.insert(portion.position)).await?;
        Ok(read.rows)
    }

    /// Runs epochs until nothing is new.
    pub async fn drain(&mut self) -> String {
        let mut rows = Vec::new();
        while let Some(portion) = self.next().await {
            rows.extend(self.commit(portion).await.unwrap());
        }
        rows.join(" ")
    }

    async fn replay(&mut self) -> String {
        let records: Vec<_> = self.rejects.iter().map(|reject| (reject.stream, reject.position)).collect();
        let Some(replay) = self.source.replay(self.position.as_ref().unwrap(), &records).await.unwrap()
        else {
            return String::new();
        };
        let read = self.bench.select(replay.rows, self.columns).await.unwrap();
        self.rejects.retain(|reject| !replay.records.contains(&(reject.stream, reject.position)));
        self.rejects.extend(read.totals.examples);
        read.rows.join(" ")
    }

    pub fn rename(&self, from: &str, to: &str) {
        fs::rename(self.bench.path(from), self.bench.path(to)).unwrap();
    }

    pub fn remove(&self, name: &str) {
        fs::remove_file(self.bench.path(name)).unwrap();
    }

    pub fn rejected_lines(&self) -> Vec<u64> {
        self.rejects.iter().map(|reject| reject.line).collect()
    }
}

impl Bench {
    /// Makes it an hour since the file was written.
    pub fn age(&self, name: &str) {
        let file = File::options().write(true).open(self.path(name)).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(3600)).unwrap();
    }
}

const HEADER: &str = "model,input_tokens,output_tokens\n";

#[tokio::test]
async fn a_file_written_a_byte_at_a_time_gives_each_record_once_and_no_reject() {
    let anthropic = "event: message_start\ndata: {\"type\":\"message_start\",\"message\":{\"id\":\"m\",\"model\":\"c\",\
                     \"usage\":{\"input_tokens\":12}}}\n\ndata: {\"type\":\"ping\"}\n\ndata: {\"type\":\"message_stop\"}\n\n";
    for (name, text) in [
        ("a.jsonl", log([12, 34])),
        ("a.json", format!("[\n{},\n{}\n]", call(12), call(34))),
        ("a.csv", "output_tokens,model,input_tokens\r\n0,\"m\r\nn\",12\r\n0,m,34\r\n".into()),
        ("a.sse", anthropic.to_owned() + &chat_stream(34)),
    ] {
        let mut run = Run::follow(Bench::new(), "not/yet").await;
        assert!(run.next().await.is_none());
        let (name, mut rows) = (format!("not/yet/{name}"), String::new());
        run.bench.write(&name, "");
        for byte in text.bytes() {
            run.bench.append(&name, [byte]);
            rows += &run.drain().await;
            assert_eq!(run.rejects, [], "{name}");
        }
        assert_eq!(rows, "1234", "{name}");
    }
}

#[tokio::test]
async fn an_unfinished_record_is_rejected_once_its_file_is_quiet_and_read_once_whole() {
    for (name, text) in [("a.jsonl", log([1, 2])), ("a.csv", format!("{HEADER}m,1,0\nm,2,100\n"))] {
        let (written, rest) = text.split_at(text.len() - 2);
        let mut run = Run::follow(Bench::with(name, written), "").await;
        assert_eq!((run.drain().await, run.rejects.len()), ("1".into(), 0));
        run.bench.age(name);
        assert_eq!((run.drain().await, run.rejects.len()), (String::new(), 1));
        run.bench.append(name, rest);
        assert_eq!((run.drain().await, run.rejects.len()), ("2".into(), 0));
    }
    let mut run = Run::follow(Bench::with("a.csv", format!("{HEADER}m,1,0")), "").await;
    run.bench.age("a.csv");
    assert_eq!((run.drain().await, run.rejected_lines()), (String::new(), vec![2]));
    run.restart(CALLS, false).await;
    assert_eq!((run.drain().await, run.rejects.len()), ("1".into(), 0));
}

#[tokio::test]
async fn an_unfinished_record_is_rejected_when_its_file_is_emptied() {
    let mut run = Run::follow(Bench::with("a.jsonl", log([1]) + "{\"mod"), "").await;
    assert_eq!(run.drain().await, "1");
    // A writer that does not append goes on where it was.
    run.bench.write("a.jsonl", "\0".repeat(600) + &log([2]));
    assert_eq!((run.drain().await, run.rejected_lines()), ("2".into(), vec![2]));
}

/// Spoiling the middle of the file shows that it is not read again: for its hash, lines or context.
#[tokio::test]
async fn an_epoch_reads_only_what_is_new() {
    let text = log(1..=9) + &codex_log(1..=20);
    let mut run = Run::follow(Bench::with("a.jsonl", &text), "").await;
    run.columns = "model, line";
    run.drain().await;
    let spoiled = text.replace("\"gpt-5\",\"cwd\":\"/p\"}}\n", "\"gpt-6\",\"cwd\":\"/p\"}} ");
    assert_ne!(spoiled, text);
    run.bench.write("a.jsonl", spoiled + &codex_log(20..=21));
    assert_eq!(run.drain().await, "gpt-5|53");
}

#[tokio::test]
async fn lag_is_what_is_known_and_unread() {
    let mut run = Run::follow(Bench::with("a.jsonl", log(1..=3)), "").await;
    run.max_bytes = 1;
    let portion = run.next().await.unwrap();
    assert_eq!(run.source.lag(), Some(Lag::Bytes(log(2..=3).len() as u64)));
    run.commit(portion).await.unwrap();
    assert_eq!((run.drain().await, run.source.lag()), ("2 3".into(), Some(Lag::Bytes(0))));
}

#[tokio::test]
async fn among_many_files_a_cold_one_is_still_noticed() {
    let bench = Bench::new();
    (1..=100).for_each(|number| bench.write(&format!("{number}.jsonl"), log([number])));
    bench.age("1.jsonl");
    let mut run = Run::follow(bench, "").await;
    assert_eq!(run.drain().await.split(' ').count(), 100);
    run.bench.append("1.jsonl", log([101]));
    let (began, mut rows) = (Instant::now(), String::new());
    while rows.is_empty() && began.elapsed() < Duration::from_secs(30) {
        tokio::time::sleep(Duration::from_millis(10)).await;
        rows = run.drain().await;
    }
    assert_eq!(rows, "101");
}

#[tokio::test]
async fn a_file_refilled_before_its_scan_makes_the_epoch_start_again() {
    let mut run = Run::follow(Bench::with("a.jsonl", log((10..20).chain([1]))), "").await;
    let portion = run.next().await.unwrap();
    run.bench.write("a.jsonl", log((10..20).chain([2, 3])));
    assert!(matches!(run.commit(portion).await, Err(Error::Unavailable(_))));
    assert_eq!(run.drain().await, "10 11 12 13 14 15 16 17 18 19 2 3");
}

#[tokio::test]
async fn a_file_deleted_before_its_scan_is_still_read() {
    let mut run = Run::follow(Bench::with("a.jsonl", log([1])), "").await;
    let portion = run.next().await.unwrap();
    let mut writer = File::options().append(true).open(run.bench.path("a.jsonl")).unwrap();
    run.remove("a.jsonl");
    writer.write_all(log([2]).as_bytes()).unwrap();
    assert_eq!(run.commit(portion).await.unwrap(), ["1"]);
    assert_eq!((run.drain().await, run.rejects.len()), ("2".into(), 0));
}

#[tokio::test]
async fn a_file_replaced_by_its_edited_version_doubles_nothing() {
    let mut run = Run::follow(Bench::with("a.jsonl", log(1..=4)), "").await;
    run.drain().await;
    run.bench.write(".new", log([0, 2, 3, 4]));
    run.rename(".new", "a.jsonl");
    assert_eq!((run.drain().await, run.rejects.len()), (String::new(), 4));
    run.bench.append("a.jsonl", log([5]));
    assert_eq!(run.drain().await, "5");
}

#[tokio::test]
async fn a_shorter_copy_is_known_though_it_was_never_beside_its_original() {
    let mut run = Run::follow(Bench::with("a.jsonl", log(1..=9)), "").await;
    run.restart(CALLS, false).await;
    run.drain().await;
    run.remove("a.jsonl");
    for length in [1, 2, 8] {
        run.bench.write("old.jsonl.gz", gzip(log(1..=length) + "{\"obj"));
        assert_eq!((run.drain().await, run.rejects.len()), (String::new(), 0));
    }
    run.bench.write("other.jsonl", log([1, 2, 4]));
    assert_eq!(run.drain().await, "1 2 4");
}

#[tokio::test]
async fn a_shorter_copy_gives_what_its_original_left_unread() {
    let mut run = Run::follow(Bench::with("a.jsonl", log(1..=9)), "").await;
    run.max_bytes = 1;
    assert_eq!(run.commit(run.next().await.unwrap()).await.unwrap(), ["1"]);
    run.bench.write("a.jsonl.1", log(1..=3));
    run.bench.write("a.jsonl", "");
    assert_eq!((run.drain().await, run.rejected_lines()), ("2 3".into(), vec![4]));
}

#[tokio::test]
async fn rejects_are_replayed_from_wherever_their_file_is() {
    let text = format!("{}garbage\n{}{}\n{}", log([1, 3]), call(2), call(3), log([4]));
    let mut run = Run::follow(Bench::with("a.jsonl", &text), "a.jsonl").await;
    run.columns = "input_tokens, line";
    run.restart("events: model_calls\naccount: 1 / (input_tokens - 3)", true).await;
    assert_eq!((run.drain().await, run.rejected_lines()), ("1|1 2|4 4|5".into(), vec![2, 3, 4]));
    run.bench.write("a.jsonl.1.gz", gzip(text));
    run.remove("a.jsonl");
    run.restart(CALLS, false).await;
    assert_eq!((run.replay().await, run.rejected_lines()), ("3|2 3|4".into(), vec![3]));
    run.remove("a.jsonl.1.gz");
    assert_eq!((run.replay().await, run.rejected_lines()), (String::new(), vec![3]));
}

#[tokio::test]
async fn a_table_rejected_whole_is_replayed_whole_and_no_further() {
    let mut run = Run::follow(Bench::with("a.csv", "input_tokens,output_tokens\n1,0\n2,0\n"), "a.csv").await;
    assert_eq!(run.drain().await, "");
    run.bench.append("a.csv", "3,0\n");
    assert_eq!((run.drain().await, run.rejected_lines()), (String::new(), vec![1, 4]));
    run.restart("events: model_calls\nmodel: \"'m'\"", true).await;
    run.bench.append("a.csv", "4,0\n");
    assert_eq!(run.drain().await, "4");
    assert_eq!((run.replay().await, run.rejects.len()), ("1 2 3".into(), 0));
}

#[tokio::test]
async fn complaint_7_a_malformed_record_does_not_jam_the_decoder() {
    let mut run = Run::follow(Bench::with("a.jsonl", ""), "").await;
    for (number, bad) in (1..).zip(["{\"a\":\"open", "{\"a\":[1,", "{\"a\":tru}", "nonsense"]) {
        run.bench.append("a.jsonl", format!("{bad}\n"));
        assert_eq!(run.drain().await, "");
        run.bench.append("a.jsonl", log([number, number + 10]));
        assert_eq!(run.drain().await.split(' ').count(), 2, "{bad}");
    }
    assert_eq!(run.rejected_lines(), [1, 4, 7, 10]);
}
