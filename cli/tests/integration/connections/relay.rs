//! Passes HTTP requests on to a server, and spoils those that a test asks it to.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trouble {
    Pass,
    /// The connection closes, and the server sees nothing.
    Outage,
    /// 429 with `Retry-After: 1`, and the server sees nothing.
    TooMany,
    /// The server does all the work, and half of its reply's body arrives; without a body, nothing does.
    Cut,
}

#[derive(Default)]
struct Script {
    next: VecDeque<Trouble>,
    is_down: bool,
    seen: Vec<String>,
}

pub struct Relay {
    port: u16,
    script: Arc<Mutex<Script>>,
}

impl Relay {
    /// `url` is `http://HOST:PORT`.
    pub fn to(url: &str) -> Self {
        let (listener, script) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Script>>::default());
        let relay = Self { port: listener.local_addr().unwrap().port(), script: Arc::clone(&script) };
        let server = url.trim_start_matches("http://").to_owned();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (server, script) = (server.clone(), Arc::clone(&script));
                std::thread::spawn(move || relay_one(&client, &server, &script));
            }
        });
        relay
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// What becomes of the next requests. Later ones pass.
    pub fn plan(&self, troubles: &[Trouble]) {
        self.script.lock().unwrap().next = troubles.iter().copied().collect();
    }

    /// The planned troubles that no request has met.
    pub fn unmet(&self) -> usize {
        self.script.lock().unwrap().next.len()
    }

    /// An outage that lasts until it is ended.
    pub fn set_down(&self, is_down: bool) {
        self.script.lock().unwrap().is_down = is_down;
    }

    /// Each request's first line.
    pub fn requests(&self) -> Vec<String> {
        self.script.lock().unwrap().seen.clone()
    }
}

/// A message's head without `Connection`, and its body as it was sent.
fn read_message(input: &mut impl BufRead, is_request: bool) -> io::Result<(String, Vec<u8>)> {
    let line = |input: &mut dyn BufRead| {
        let mut line = String::new();
        if input.read_line(&mut line)? == 0 {
            Err(io::Error::from(io::ErrorKind::UnexpectedEof))
        } else {
            Ok(line)
        }
    };
    let (mut head, mut body, mut length, mut is_chunked) = (String::new(), Vec::new(), 0, false);
    loop {
        let next = line(input)?;
        match next.trim().to_lowercase().split_once(':').map(|(name, value)| (name, value.trim())) {
            _ if next == "\r\n" => break,
            Some(("connection", _)) => continue,
            Some(("content-length", value)) => length = value.parse().unwrap(),
            Some(("transfer-encoding", _)) => is_chunked = true,
            _ => {}
        }
        head += &next;
    }
    if !is_request {
        input.read_to_end(&mut body)?;
    }
    while is_request && is_chunked {
        let size = line(input)?;
        body.extend(size.as_bytes());
        let size = u64::from_str_radix(size.trim(), 16).unwrap();
        input.by_ref().take(size + 2).read_to_end(&mut body)?;
        is_chunked = size > 0;
    }
    input.take(length).read_to_end(&mut body)?;
    Ok((head + "Connection: close\r\n\r\n", body))
}

fn relay_one(mut client: &TcpStream, server: &str, script: &Mutex<Script>) -> io::Result<()> {
    let (head, body) = read_message(&mut BufReader::new(client), true)?;
    let trouble = {
        let mut script = script.lock().unwrap();
        script.seen.extend(head.lines().next().map(str::to_owned));
        if script.is_down { Trouble::Outage } else { script.next.pop_front().unwrap_or(Trouble::Pass) }
    };
    let refusal =
        b"HTTP/1.1 429 Too Many Requests\r\nRetry-After: 1\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";
    match trouble {
        Trouble::Outage => return Ok(()),
        Trouble::TooMany => return client.write_all(refusal),
        Trouble::Pass | Trouble::Cut => {}
    }
    let mut server = TcpStream::connect(server)?;
    server.write_all(&[head.as_bytes(), &body].concat())?;
    let (head, body) = read_message(&mut BufReader::new(server), false)?;
    match trouble {
        Trouble::Cut if body.is_empty() => Ok(()),
        Trouble::Cut => client.write_all(&[head.as_bytes(), &body[..body.len() / 2]].concat()),
        _ => client.write_all(&[head.as_bytes(), &body].concat()),
    }
}
