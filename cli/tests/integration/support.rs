use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub const METERING: &str = "
name: metering
sources:
  calls: {type: file, path: logs, events: model_calls}
steps:
  usage: {type: meter, input: calls}
sinks:
  usage: {type: table, input: usage}
";

pub fn repository() -> PathBuf {
    Path::new(&std::env::var("CARGO_MANIFEST_DIR").unwrap()).join("..")
}

pub fn files_in(folder: &str, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(repository().join(folder)).unwrap().map(|entry| entry.unwrap().path());
    let paths: Vec<_> =
        paths.filter(|path| path.extension().is_some_and(|found| found == extension)).collect();
    assert!(!paths.is_empty(), "nothing in {folder}");
    paths
}

/// One wrapped gpt-4o-mini call, with 1,000 prompt tokens, as a line.
pub fn call(id: usize, account: &str, output: u64) -> String {
    let account = if account.is_empty() { "null".to_owned() } else { format!("{account:?}") };
    format!(
        "{{\"account\":{account},\"event_time\":\"2026-09-{:02}T12:00:00Z\",\"response\":{{\"id\":\"chatcmpl-Test{id:025}\",\
         \"model\":\"gpt-4o-mini\",\"usage\":{{\"prompt_tokens\":1000,\"completion_tokens\":{output}}}}}}}\n",
        id % 28 + 1
    )
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Outcome {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}\n{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.err.contains(text) || self.out.contains(text),
            "no `{text}` in:\n{}\n{}",
            self.out,
            self.err
        );
        self
    }

    /// CSV rows, without the header.
    pub fn rows(&self) -> Vec<String> {
        self.out.lines().skip(1).map(str::to_owned).collect()
    }
}

/// A temporary folder that is both the current one and the home.
pub struct Sandbox(tempfile::TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn with(pipeline: &str) -> Self {
        let sandbox = Self::new();
        sandbox.write("p.yaml", pipeline);
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn append(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        let mut file = fs::File::options().create(true).append(true).open(self.path(name)).unwrap();
        file.write_all(text.as_bytes()).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let binary = std::env::var("CARGO_BIN_EXE_weir").unwrap();
        let mut command = Command::new(binary);
        command
            .args(arguments)
            .current_dir(self.0.path())
            .env_clear()
            .env("HOME", self.0.path())
            .env("TZ", "UTC");
        command
    }

    pub fn weir(&self, arguments: &[&str]) -> Outcome {
        finish(&mut self.command(arguments), "")
    }

    pub fn run(&self) -> Outcome {
        self.weir(&["run", "p.yaml"])
    }

    #[track_caller]
    pub fn sql(&self, query: &str) -> Vec<String> {
        self.weir(&["sql", query, "--format", "csv"]).exits(0).rows()
    }
}

pub fn finish(command: &mut Command, input: &str) -> Outcome {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Outcome { code: output.status.code(), out: text(&output.stdout), err: text(&output.stderr) }
}

/// Polls until `is_done`, with patience for a loaded machine.
#[track_caller]
pub fn eventually(what: &str, mut is_done: impl FnMut() -> bool) {
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(120);
    while !is_done() {
        assert!(std::time::Instant::now() < deadline, "never saw: {what}");
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
}

/// `weir run p.yaml --follow`, killed when dropped. Its standard error goes to `follow.log`.
pub struct Following(pub std::process::Child);

impl Sandbox {
    pub fn following(&self) -> Following {
        let log = fs::File::options().create(true).append(true).open(self.path("follow.log")).unwrap();
        Following(self.command(&["run", "p.yaml", "--follow"]).stderr(log).spawn().unwrap())
    }

    #[track_caller]
    pub fn await_rows(&self, query: &str, rows: &[&str]) {
        eventually(&format!("{rows:?} from {query}"), || {
            self.weir(&["sql", query, "--format", "csv"]).rows() == rows
        });
    }
}

impl Following {
    pub fn signal(mut self, name: &str) -> Option<i32> {
        Command::new("kill").args([format!("-{name}"), self.0.id().to_string()]).status().unwrap();
        self.0.wait().unwrap().code()
    }
}

impl Drop for Following {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

/// Python, with the packages of `cli/tests/requirements.txt`.
pub fn python() -> Command {
    static INSTALL: std::sync::Once = std::sync::Once::new();
    let script = || Command::new(repository().join("scripts/python"));
    INSTALL.call_once(|| drop(finish(script().args(["-c", ""]), "").exits(0)));
    script()
}

/// Runs a `unittest` module in a folder of `cli/tests`, with the binary's path in `WEIR`.
#[track_caller]
pub fn python_cases(folder: &str, module: &str) {
    let mut command = python();
    command.args(["-B", "-m", "unittest", module]).current_dir(repository().join("cli/tests").join(folder));
    command.env("WEIR", std::env::var("CARGO_BIN_EXE_weir").unwrap());
    finish(&mut command, "").exits(0).says("\nOK\n");
}
