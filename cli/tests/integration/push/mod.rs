//! Push sources and the HTTP sink, over loopback sockets.

mod conformance;
mod http;
mod otlp;
mod replay;
mod sink;

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use crate::support::{Following, Sandbox, eventually};

const TOKEN: &str = "Authorization: Bearer open-sesame";
/// Stops a run before its first commit, so that requests stay in the log.
const STALL: (&str, &str) = ("FAILPOINTS", "before-commit=pause");

/// A followed pipeline named `p`, whose source `input` listens on a free port.
struct Listener {
    run: Following,
    address: String,
}

fn sandbox(pipeline: &str) -> Sandbox {
    let sandbox = Sandbox::with(pipeline);
    sandbox.write("token", "open-sesame\n");
    sandbox
}

fn source_path(sandbox: &Sandbox, name: &str) -> PathBuf {
    sandbox.path(".weir/pipelines/p/sources/input").join(name)
}

fn source_files(sandbox: &Sandbox, folder: &str) -> Vec<PathBuf> {
    fs::read_dir(source_path(sandbox, folder)).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

impl Listener {
    fn start(sandbox: &Sandbox) -> Self {
        Self::of(sandbox, sandbox.command(&["run", "p.yaml", "--follow"]))
    }

    fn stalled(sandbox: &Sandbox) -> Self {
        let mut command = sandbox.command(&["run", "p.yaml", "--follow"]);
        command.envs([STALL]);
        Self::of(sandbox, command)
    }

    fn of(sandbox: &Sandbox, mut command: Command) -> Self {
        let file = source_path(sandbox, "address");
        fs::remove_file(&file).ok();
        let log = fs::File::create(sandbox.path("follow.log")).unwrap();
        let mut run = Following(command.stderr(log).spawn().unwrap());
        eventually("the address", || {
            assert!(run.0.try_wait().unwrap().is_none(), "{}", sandbox.read("follow.log"));
            file.exists()
        });
        Self { run, address: fs::read_to_string(file).unwrap().trim().to_owned() }
    }

    fn post(&self, path: &str, headers: &[&str], body: impl AsRef<[u8]>) -> Answer {
        post(&self.address, path, headers, body.as_ref()).unwrap()
    }

    #[track_caller]
    fn send(&self, body: impl AsRef<[u8]>) {
        self.post("/", &[TOKEN], body).is(200);
    }
}

struct Answer(String);

impl Answer {
    fn status(&self) -> u16 {
        self.0.get(9..12).and_then(|status| status.parse().ok()).unwrap_or(0)
    }

    #[track_caller]
    fn is(self, status: u16) -> Self {
        assert_eq!(self.status(), status, "{}", self.0);
        self
    }

    #[track_caller]
    fn says(self, text: &str) -> Self {
        assert!(self.0.contains(text), "no `{text}` in {}", self.0);
        self
    }
}

fn post(address: &str, path: &str, headers: &[&str], body: &[u8]) -> std::io::Result<Answer> {
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    let head = format!("POST {path} HTTP/1.1\r\nHost: weir\r\nConnection: close\r\n{headers}");
    exchange(address, &[format!("{head}Content-Length: {}\r\n\r\n", body.len()).as_bytes(), body].concat())
}

/// Sends `bytes`, and reads until the server hangs up.
fn exchange(address: &str, bytes: &[u8]) -> std::io::Result<Answer> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(Duration::from_secs(120)))?;
    stream.write_all(bytes)?;
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer)?;
    Ok(Answer(String::from_utf8_lossy(&answer).into_owned()))
}
