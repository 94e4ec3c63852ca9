//! Followed sources with very many files, edited ones, unreadable ones, and a pipe that outruns its reader.

use std::fs;
use std::io::Write;
use std::time::Duration;

use super::following::Run;
use super::{Bench, CALLS, call, log};

#[tokio::test]
async fn a_position_holds_the_files_that_changed_and_its_base_is_checked() {
    let bench = Bench::new();
    (1..=300).for_each(|number| bench.write(&format!("{number}.jsonl"), log([number])));
    let mut run = Run::follow(bench, "").await;
    assert_eq!(run.drain().await.split(' ').count(), 300);
    let bases = run.folder.path().join("positions");
    for number in 1000..1012 {
        run.bench.append(&format!("{}.jsonl", 299 + number % 2), log([number]));
        if number % 5 == 0 {
            run.restart(CALLS, true).await;
        }
        assert_eq!(run.drain().await, number.to_string());
        assert!(run.position.as_ref().unwrap().to_string().len() < 2000);
    }
    (1..=300).for_each(|number| run.bench.append(&format!("{number}.jsonl"), log([number + 2000])));
    run.restart(CALLS, false).await;
    assert_eq!(run.drain().await.split(' ').count(), 300);
    let [base] = &fs::read_dir(bases).unwrap().map(|entry| entry.unwrap().path()).collect::<Vec<_>>()[..]
    else {
        panic!("old bases are kept")
    };
    fs::write(base, fs::read_to_string(base).unwrap().replacen("\"lines\":1", "\"lines\":2", 1)).unwrap();
    let error = run.source.vanished(run.position.as_ref().unwrap(), run.folder.path()).await.unwrap_err();
    assert!(error.to_string().contains(&format!("{} is damaged", base.display())), "{error}");
}

#[tokio::test]
async fn a_position_of_the_first_version_is_continued() {
    let mut run = Run::follow(Bench::with("a.jsonl", log([1])), "").await;
    run.drain().await;
    let streams = run.position.take().unwrap()["streams"].take();
    run.position = Some(serde_json::json!({"version": 1, "token": 7, "streams": streams, "copies": []}));
    run.bench.append("a.jsonl", log([2]));
    assert_eq!(run.drain().await, "2");
}

#[tokio::test]
async fn a_heavily_edited_file_doubles_nothing() {
    let line = |account: &str, n: u64| {
        format!(r#"{{"account":"{account}","event_time":"2026-09-01T12:00:{n:02}Z","response":{}}}"#, call(n))
            + "\n"
    };
    let old: String = (1..=7).map(|n| line("acme", n)).collect();
    let reworded: String = (1..=7).map(|n| line("globex", n)).collect();
    for (edited, in_place) in [(&reworded, true), (&reworded, false), (&line("acme", 5), false)] {
        let mut run = Run::follow(Bench::with("a.jsonl", &old), "").await;
        run.drain().await;
        run.bench.write(if in_place { "a.jsonl" } else { ".new" }, edited);
        if !in_place {
            run.rename(".new", "a.jsonl");
        }
        assert_eq!((run.drain().await, run.rejects.len()), (String::new(), edited.lines().count()));
        run.bench.append("a.jsonl", line("acme", 8));
        assert_eq!(run.drain().await, "8");
    }
    let mut run = Run::follow(Bench::with("a.jsonl", &old), "").await;
    run.drain().await;
    for (records, rows) in [(2, ""), (8, "8")] {
        run.bench.write("a.jsonl", (1..=records).map(|n| line("acme", n)).collect::<String>());
        assert_eq!(
            (run.drain().await.as_str(), run.rejects.len()),
            (rows, 0),
            "copied over, a piece at a time"
        );
    }
}

#[tokio::test]
async fn a_file_that_cannot_be_read_is_named_and_holds_up_no_other() {
    let mut run = Run::follow(Bench::with("a.jsonl", log([1])), "*.jsonl").await;
    // Unlike a permission, a loop of links stops root too.
    std::os::unix::fs::symlink("b.jsonl", run.bench.path("b.jsonl")).unwrap();
    assert_eq!(run.drain().await, "1");
    assert!(run.source.trouble().unwrap().contains("b.jsonl"));
    run.remove("b.jsonl");
    run.bench.write("b.jsonl", b"PK\x03\x04\n{}\n");
    assert_eq!((run.drain().await, run.rejects.len()), (String::new(), 0));
    assert!(run.source.trouble().unwrap().contains("unpack it first"));
    run.bench.write("b.jsonl", log([2]));
    assert_eq!((run.drain().await, run.source.trouble()), ("2".into(), None));
}

#[tokio::test]
async fn a_pipe_waits_for_its_reader() {
    let bench = Bench::new();
    let path = bench.path("pipe.jsonl");
    assert!(std::process::Command::new("mkfifo").arg(&path).status().unwrap().success());
    let mut run = Run::follow(bench, "pipe.jsonl").await;
    let writer =
        std::thread::spawn(|| fs::File::create(path).unwrap().write_all(log(1..=1000).as_bytes()).unwrap());
    let mut rows = 0;
    while rows < 1000 {
        tokio::time::sleep(Duration::from_millis(1)).await;
        let Some(portion) = run.next().await else { continue };
        assert!(portion.bytes <= 4096 + 100, "{} bytes were taken ahead", portion.bytes);
        rows += run.commit(portion).await.unwrap().len();
    }
    writer.join().unwrap();
    assert_eq!((rows, run.rejects.len()), (1000, 0));
}
