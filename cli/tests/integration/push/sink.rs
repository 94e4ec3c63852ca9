use std::collections::{HashMap, HashSet};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::Listener;
use crate::support::{Sandbox, eventually};

#[derive(Clone)]
struct Seen {
    /// The request line is under the empty name.
    headers: HashMap<String, String>,
    body: String,
    at: Instant,
    accepted: bool,
}

/// Gives its script's answers in turn, and then 200. An empty answer is a hang-up.
pub struct Receiver {
    address: SocketAddr,
    seen: Arc<Mutex<Vec<Seen>>>,
}

impl Receiver {
    pub fn start(script: &[&str]) -> Self {
        Self::behind(script, |stream| stream)
    }

    fn behind<S: Read + Write>(script: &[&str], wrap: impl Fn(TcpStream) -> S + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let receiver = Self { address: listener.local_addr().unwrap(), seen: Arc::default() };
        let (seen, script) =
            (Arc::downgrade(&receiver.seen), Vec::from_iter(script.iter().map(|a| a.to_string())));
        std::thread::spawn(move || {
            let mut answers = script.into_iter();
            for stream in listener.incoming() {
                let Some(seen) = seen.upgrade() else { return };
                // A client that is killed may leave any part of a request.
                let mut stream = BufReader::new(wrap(stream.unwrap()));
                let lines = stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                let header = |line: String| {
                    line.split_once(": ").map_or((String::new(), line.clone()), |(a, b)| (a.into(), b.into()))
                };
                let headers: HashMap<String, String> = lines.map(header).collect();
                let Some(length) = headers.get("content-length") else { continue };
                let (mut body, length) = (String::new(), length.parse().unwrap());
                if stream.by_ref().take(length as u64).read_to_string(&mut body).ok() != Some(length) {
                    continue;
                }
                let answer = answers.next().unwrap_or("200 OK".to_owned());
                let echo = format!("{headers:?}");
                seen.lock().unwrap().push(Seen {
                    headers,
                    body,
                    at: Instant::now(),
                    accepted: answer.starts_with('2'),
                });
                if !answer.is_empty() {
                    let length = echo.len();
                    write!(
                        stream.get_mut(),
                        "HTTP/1.1 {answer}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{echo}"
                    )
                    .ok();
                }
            }
        });
        receiver
    }

    pub fn sandbox(&self, pipeline: &str) -> Sandbox {
        let sandbox = super::sandbox(pipeline);
        sandbox.write("key", "key-sesame");
        let secrets = "token: {file: token}, headers: {X-Api-Key: {file: key}}";
        let url = format!("http://{}/base?code=url-sesame", self.address);
        sandbox.write(
            "weir.yaml",
            format!("connections:\n  billing: {{type: http, url: '{url}', {secrets}}}\n"),
        );
        sandbox.write("in.jsonl", lines(10));
        sandbox
    }

    fn seen(&self) -> Vec<Seen> {
        self.seen.lock().unwrap().clone()
    }

    fn accepted(&self) -> String {
        self.seen().into_iter().filter(|seen| seen.accepted).map(|seen| seen.body).collect()
    }

    /// What a receiver keeps that ignores the keys that it has accepted before.
    pub fn kept(&self) -> String {
        let mut keys = HashSet::new();
        let is_new = |seen: &Seen| seen.accepted && keys.insert(seen.headers["idempotency-key"].clone());
        self.seen().into_iter().filter(is_new).map(|seen| seen.body).collect()
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.seen = Arc::default();
        TcpStream::connect(self.address).ok();
    }
}

fn lines(count: usize) -> String {
    (0..count).map(|n| format!("{{\"n\":{n}}}\n")).collect()
}

/// Two rows fit in a request.
const FORWARD: &str = "
name: p
sources:
  input: {type: file, path: in.jsonl, schema: {n: integer}}
sinks:
  out: {type: http, input: input, connection: billing, path: /rows, max_body: 20}
";

#[test]
fn complaint_12_a_flaky_receiver_gets_each_row_once_and_in_order() {
    let outage = ["503 Down"; 6];
    let receiver =
        Receiver::start(&[&["200 OK", "429 Slow\r\nRetry-After: 2", "", "202 OK"][..], &outage].concat());
    let sandbox = receiver.sandbox(FORWARD);
    let _run = sandbox.following();
    eventually("the last row", || receiver.accepted().contains('9'));
    assert_eq!(receiver.accepted(), lines(10));
    let seen = receiver.seen();
    for (a, b) in seen.iter().flat_map(|a| seen.iter().map(move |b| (a, b))) {
        assert_eq!(a.body == b.body, a.headers["idempotency-key"] == b.headers["idempotency-key"]);
    }
    assert!(seen[2].at - seen[1].at >= Duration::from_secs(2));
    assert_eq!(seen.len(), 5 + 8);
    let sent = ["", "authorization", "x-api-key", "content-type"].map(|name| seen[0].headers[name].as_str());
    assert_eq!(
        sent,
        [
            "POST /base/rows?code=url-sesame HTTP/1.1",
            "Bearer open-sesame",
            "key-sesame",
            "application/x-ndjson"
        ]
    );
}

#[test]
fn complaint_4_a_refusal_loses_nothing_and_the_next_run_repeats_the_keys() {
    let receiver = Receiver::start(&["200 OK", "400 Bad"]);
    let sandbox = receiver.sandbox(FORWARD);
    let failed = sandbox.run().exits(1).says("`billing` answered 400");
    assert!(!failed.err.contains("sesame"), "{}", failed.err);
    assert_eq!(receiver.seen().len(), 2);
    sandbox.write("in.jsonl", lines(11));
    sandbox.run().exits(0);
    sandbox.run().exits(0);
    assert_eq!(receiver.kept(), lines(11));
    assert_eq!(receiver.seen().len(), 2 + 5 + 1);
}

#[test]
fn secrets_follow_no_redirect_and_reach_no_error() {
    let elsewhere = Receiver::start(&[]);
    let receiver =
        Receiver::start(&[&format!("307 Moved\r\nLocation: http://{}/", elsewhere.address), "", "", "", ""]);
    let sandbox = receiver.sandbox(FORWARD);
    for cause in ["redirects are not followed", "cannot be reached"] {
        let failed = sandbox.run().exits(1).says(cause);
        assert!(!(failed.err + &sandbox.weir(&["status"]).out).contains("sesame"));
    }
    assert!(elsewhere.seen().is_empty());
}

#[test]
fn a_window_needs_a_receiver_of_updates() {
    let pipeline = "
name: p
sources:
  input: {type: http, listen: 0, token: {file: token}, schema: {event_time: time, n: integer}}
steps:
  daily: {type: window, input: input, size: 1d, select: {total: sum(n)}}
sinks:
  out: {type: http, input: daily, connection: billing, updates: false}
";
    let receiver = Receiver::start(&[]);
    let sandbox = receiver.sandbox(pipeline);
    sandbox.weir(&["check", "p.yaml"]).exits(2).says("updates");
    sandbox.write("p.yaml", pipeline.replace("false", "true"));
    let weir = Listener::start(&sandbox);
    for total in ["\"total\":2}", "\"total\":4}"] {
        weir.send("{\"event_time\":\"2026-09-01T12:00:00Z\",\"n\":2}");
        eventually(total, || receiver.accepted().contains(total));
    }
    assert_eq!(receiver.accepted().lines().count(), 2);
}

#[test]
fn a_delivery_keeps_its_keys_when_max_body_changes_and_is_cut_again_only_where_refused() {
    let ok = "200 OK";
    for (script, sizes) in [
        (&[ok, "400 Bad"][..], &[2, 2, 2, 2, 2, 2, 2][..]),
        (&[ok, "413 Large", ok, "413 Large"], &[2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1]),
    ] {
        let receiver = Receiver::start(script);
        let sandbox = receiver.sandbox(FORWARD);
        sandbox.run().exits(1);
        sandbox.write("p.yaml", FORWARD.replace("20", "10"));
        sandbox.run().exits(0);
        assert_eq!(receiver.kept(), lines(10));
        assert_eq!(Vec::from_iter(receiver.seen().iter().map(|seen| seen.body.lines().count())), sizes);
    }
}

#[test]
fn https_reaches_only_a_receiver_whose_certificate_is_trusted_and_names_it() {
    let keys = Sandbox::new();
    crate::kafka_security::make_certificates(&keys);
    for (name, trusted, is_sent) in
        [("broker", "ca", true), ("broker", "stranger", false), ("client", "ca", false)]
    {
        let certificate = CertificateDer::from_pem_file(keys.path(&format!("{name}.pem"))).unwrap();
        let key = PrivateKeyDer::from_pem_file(keys.path(&format!("{name}.key"))).unwrap();
        #[allow(deprecated, reason = "it is the provider that is built")]
        let config =
            rustls::ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config = Arc::new(config.with_single_cert(vec![certificate], key).unwrap());
        let receiver = Receiver::behind(&[], move |stream| {
            rustls::StreamOwned::new(rustls::ServerConnection::new(Arc::clone(&config)).unwrap(), stream)
        });
        let sandbox = receiver.sandbox(FORWARD);
        sandbox.write("ca.pem", keys.read(&format!("{trusted}.pem")));
        sandbox
            .write("weir.yaml", sandbox.read("weir.yaml").replace("url: 'http:", "ca: ca.pem, url: 'https:"));
        sandbox.run().exits(i32::from(!is_sent)).says(if is_sent { "10 rows" } else { "certificate" });
        assert_eq!(receiver.kept(), lines(if is_sent { 10 } else { 0 }));
    }
}
