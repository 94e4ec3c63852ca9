//! Followed logs that are rotated, truncated and compressed.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use weir_engine::Error;

use super::following::Run;
use super::{Bench, CALLS, gzip, log};

/// Writes `a.log` in arbitrary pieces, and rotates it in every way.
struct Writer {
    folder: PathBuf,
    file: File,
    /// The rest of the line being written.
    unwritten: Vec<u8>,
    records: u64,
    rotations: u64,
    /// Whether `file` has been renamed, and the writer is yet to reopen its log.
    renamed: bool,
    plain: Vec<PathBuf>,
    /// A plain file, and how much of its archive is written.
    compressing: Option<(PathBuf, usize)>,
}

/// Every log begins with this, which is longer than the part of a file that is compared first.
fn banner() -> String {
    format!("{{\"type\":\"summary\",\"summary\":\"{}\"}}\n", "x".repeat(600))
}

fn open(folder: &Path) -> File {
    File::options().append(true).create(true).open(folder.join("a.log")).unwrap()
}

impl Writer {
    fn new(folder: PathBuf) -> Self {
        let (file, unwritten, plain) = (open(&folder), banner().into(), Vec::new());
        Self { folder, file, unwritten, records: 0, rotations: 0, renamed: false, plain, compressing: None }
    }

    fn write(&mut self, length: usize) {
        while self.unwritten.len() < length {
            self.records += 1;
            self.unwritten.extend(log([self.records]).bytes());
        }
        self.file.write_all(self.unwritten.drain(..length).as_slice()).unwrap();
    }

    fn finish_line(&mut self) {
        self.write(self.unwritten.len());
    }

    fn rotated(&self) -> PathBuf {
        self.folder.join(format!("a.log.{}", self.rotations))
    }

    fn step(&mut self, random: &mut fastrand::Rng) {
        match random.u8(..10) {
            0 | 1 if self.renamed => {
                self.finish_line();
                self.plain.push(self.rotated());
                (self.file, self.unwritten, self.renamed) = (open(&self.folder), banner().into(), false);
            }
            0 => {
                (self.rotations, self.renamed) = (self.rotations + 1, true);
                fs::rename(self.folder.join("a.log"), self.rotated()).unwrap();
            }
            1 => {
                self.finish_line();
                self.rotations += 1;
                fs::copy(self.folder.join("a.log"), self.rotated()).unwrap();
                self.file.set_len(0).unwrap();
                self.plain.push(self.rotated());
                self.unwritten = banner().into();
            }
            2..5 => self.compress(random.usize(1..250)),
            _ => self.write(random.usize(1..700)),
        }
    }

    fn compress(&mut self, length: usize) {
        let Some((plain, done)) = self.compressing.take().or_else(|| Some((self.plain.pop()?, 0))) else {
            return;
        };
        let archive = gzip(fs::read(&plain).unwrap());
        let end = archive.len().min(done + length);
        let file = File::options().append(true).create(true).open(format!("{}.gz", plain.display()));
        file.unwrap().write_all(&archive[done..end]).unwrap();
        match end == archive.len() {
            true => fs::remove_file(plain).unwrap(),
            false => self.compressing = Some((plain, end)),
        }
    }
}

#[tokio::test]
async fn any_writer_has_each_record_delivered_once() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut run = Run::follow(Bench::new(), ["", "a.log", "*.log", "a.log*"][seed as usize % 4]).await;
        let mut writer = Writer::new(run.bench.path(""));
        writer.write(1);
        run.drain().await;
        let mut delivered = Vec::new();
        for _ in 0..50 {
            (0..random.u8(..4)).for_each(|_| writer.step(&mut random));
            run.max_bytes = random.u64(1..3000);
            let Some(portion) = run.next().await else { continue };
            (0..random.u8(..3)).for_each(|_| writer.step(&mut random));
            match random.u8(..12) {
                0 => run.restart(CALLS, true).await,
                1 => drop(portion),
                _ => match run.commit(portion).await {
                    Ok(rows) => delivered.extend(rows),
                    Err(error) => assert!(matches!(error, Error::Unavailable(_)), "seed {seed}: {error}"),
                },
            }
        }
        writer.finish_line();
        delivered.extend(run.drain().await.split_whitespace().map(str::to_owned));
        let mut delivered: Vec<u64> = delivered.iter().map(|row| row.parse().unwrap()).collect();
        delivered.sort_unstable();
        assert_eq!(run.rejects, [], "seed {seed}");
        assert_eq!(delivered, Vec::from_iter(1..=writer.records), "seed {seed}");
    }
}

#[tokio::test]
async fn complaint_1_a_reused_inode_with_the_same_first_lines_inherits_no_offset() {
    let content = |from: u64, records: u64| log([7]) + &banner() + &log(from..from + records);
    for restarts in [false, true] {
        let mut run = Run::follow(Bench::with("a.log", content(100, 20)), "").await;
        run.drain().await;
        // Writing in place keeps the inode. The new log is as long as the old, longer, then shorter.
        for (from, records) in [(200, 20), (300, 25), (400, 15)] {
            run.bench.write("a.log", content(from, records));
            if restarts {
                run.restart(CALLS, true).await;
            }
            let expected: Vec<String> = (from..from + records).chain([7]).map(|n| n.to_string()).collect();
            assert_eq!((run.drain().await, run.rejects.len()), (expected.join(" "), 0));
        }
    }
}

#[tokio::test]
async fn complaint_2_a_rotated_log_is_not_read_again_when_compressed() {
    let mut run = Run::follow(Bench::with("a.log", log(1..=40)), "").await;
    run.drain().await;
    run.remove("a.log");
    run.restart(CALLS, true).await;
    let (archive, mut rows) = (gzip(log(1..=41)), String::new());
    for end in 1..=archive.len() {
        run.bench.write("a.log.1.gz", &archive[..end]);
        rows += &run.drain().await;
    }
    assert_eq!((rows, run.rejects.len()), ("41".into(), 0));
}

#[tokio::test]
async fn a_writer_is_followed_out_of_the_paths_and_old_rotations_are_left_alone() {
    let bench = Bench::with("logs/a.log", log([1]));
    bench.write("logs/a.log.9", log([9]));
    bench.age("logs/a.log.9");
    let mut run = Run::follow(bench, "logs/a.log").await;
    assert_eq!(run.drain().await, "1");
    run.rename("logs/a.log", "elsewhere");
    run.bench.write("logs/a.log", log([3]));
    run.bench.write("logs/a.log.9.gz", &gzip(log([9]))[..90]);
    assert_eq!(run.drain().await, "3");
    run.bench.append("elsewhere", log([2]));
    assert_eq!(run.drain().await, "2");
    run.bench.age("elsewhere");
    assert_eq!(run.drain().await, "");
    // The next poll closes it.
    assert_eq!(run.drain().await, "");
    run.bench.append("elsewhere", log([4]));
    assert_eq!((run.drain().await, run.rejects.len()), (String::new(), 0));
}
