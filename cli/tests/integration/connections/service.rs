//! A server on loopback that lasts as long as its test.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use crate::support::{eventually, python, repository};

pub struct Service {
    child: Child,
    pub port: u16,
}

impl Service {
    /// A script of `cli/tests/services`.
    pub fn script(name: &str, arguments: &[&str]) -> Self {
        Self::start(
            python().arg("-B").arg(repository().join("cli/tests/services").join(name)).args(arguments),
        )
    }

    /// The command's first line of output is `listening on PORT`.
    pub fn start(command: &mut Command) -> Self {
        let mut service = Self { child: command.stdout(Stdio::piped()).spawn().unwrap(), port: 0 };
        let mut lines = BufReader::new(service.child.stdout.take().unwrap()).lines();
        let first = lines.next().expect("the server ended before it listened").unwrap();
        service.port = first.strip_prefix("listening on ").expect(&first).trim().parse().unwrap();
        std::thread::spawn(move || lines.for_each(drop));
        service
    }

    /// Waits until `health` answers 200. Another test may take the port first, so it tries several.
    pub fn on_free_port(command: impl Fn(u16) -> Command, health: &str) -> Self {
        for _ in 0..3 {
            let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
            let child = command(port).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
            let (mut service, mut has_ended) = (Self { child, port }, false);
            eventually(&format!("{health} on port {port}"), || {
                let is_healthy = service.is_healthy(health).unwrap_or(false);
                has_ended = service.child.try_wait().unwrap().is_some();
                is_healthy || has_ended
            });
            if !has_ended {
                return service;
            }
        }
        panic!("{:?} does not start", command(0));
    }

    fn is_healthy(&self, path: &str) -> std::io::Result<bool> {
        let (mut stream, mut start) = (TcpStream::connect(("127.0.0.1", self.port))?, [0; 12]);
        stream.set_read_timeout(Some(std::time::Duration::from_secs(5)))?;
        stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n").as_bytes())?;
        stream.read_exact(&mut start)?;
        Ok(start.ends_with(b"200"))
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
