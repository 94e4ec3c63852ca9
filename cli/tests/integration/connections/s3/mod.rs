//! S3, against MinIO: the connection here, and then the source, the sink and the data folder.

mod data;
mod server;
mod sink;
mod source;

use std::ops::Range;
use std::process::Command;

pub use self::server::S3Server;
use super::Service;
use crate::support::{Sandbox, call, finish};

/// Rows without ids, so that nothing downstream would hide one that is read twice.
fn numbers(range: Range<usize>) -> String {
    range.map(|number| format!("{{\"n\":{number},\"part\":\"p {}\"}}\n", number % 3)).collect()
}

/// What [`totals`] gives for a table that holds each of those once.
fn once(range: Range<usize>) -> String {
    format!("{0},{0},{1}", range.len(), range.sum::<usize>())
}

fn totals(table: &str) -> String {
    format!("SELECT count(*), count(DISTINCT n), sum(n) FROM {table}")
}

/// Keeps what `path` holds in the table `rows`. More sinks can be added to its end.
fn keeping(path: &str) -> String {
    format!(
        "name: p\nsources:\n  input: {{type: file, path: '{path}', schema: {{n: integer, part: text}}}}\n\
         sinks:\n  rows: {{type: table, input: input}}\n"
    )
}

#[test]
fn a_connection_is_found_by_its_bucket_or_made_from_variables() {
    let server = S3Server::start();
    server.put("logs/a.jsonl", call(1, "acme", 5));
    server.put("top.csv", "a\n1\n");
    let sandbox = server.sandbox(&keeping("s3://weir/logs"));
    sandbox.weir(&["check", "--connect"]).exits(0).says("can list s3://weir/");
    assert_eq!(
        sandbox.sql("SELECT kind, name FROM contents('lake') ORDER BY name"),
        ["bucket,s3://weir/", "folder,s3://weir/logs/", "object,s3://weir/top.csv"]
    );
    let usage = ["usage", "s3://weir/logs", "--by", "account", "--format", "csv"];
    sandbox.weir(&usage).exits(0).says("acme,1,1000");

    let settings = sandbox.read("weir.yaml");
    sandbox.write("weir.yaml", format!("{settings}{}", settings.replace("connections:\n  lake", "  twin")));
    sandbox.weir(&usage).says("both `lake` and `twin` list the bucket `weir`");
    sandbox.write("p.yaml", keeping("s3://weir/logs").replace("type: file", "type: file, connection: twin"));
    sandbox.weir(&["check", "p.yaml"]).exits(0);
    sandbox.write("p.yaml", sandbox.read("p.yaml").replace("s3://weir", "s3://other"));
    sandbox.weir(&["check", "p.yaml"]).exits(2).says("does not list the bucket `other`");

    let bare = Sandbox::new();
    let with = |variables: &[(&str, &str)]| {
        finish(bare.command(&usage).env("AWS_ENDPOINT_URL", server.url()).envs(variables.iter().copied()), "")
    };
    with(&[("AWS_ACCESS_KEY_ID", S3Server::KEY_ID), ("AWS_SECRET_ACCESS_KEY", S3Server::SECRET)])
        .exits(0)
        .says("acme,1,1000");
    with(&[]).says("there are no credentials for the bucket `weir`");
}

#[test]
fn tls_trusts_the_given_authority_and_no_stranger() {
    let server = S3Server::start();
    server.put("logs/a.jsonl", numbers(0..3));
    let keys = Sandbox::new();
    for name in ["server", "stranger"] {
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN={name} -keyout {name}.key \
             -out {name}.pem -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
        );
        finish(Command::new("openssl").args(arguments.split(' ')).current_dir(keys.path("")), "").exits(0);
    }
    let (at, url) = (|name: &str| keys.path(name).display().to_string(), server.url());
    let port = url.rsplit(':').next().unwrap();
    let front = Service::script("s3_stand_ins.py", &["tls", &at("server.pem"), &at("server.key"), port]);
    let sandbox = S3Server::sandbox_at(&front.url().replace("http", "https"), "");
    sandbox.write("weir.yaml", sandbox.read("weir.yaml").replace("type: s3", "type: s3, ca: ca.pem"));
    let query = totals("file('s3://weir/logs')");
    sandbox.write("ca.pem", keys.read("server.pem"));
    assert_eq!(sandbox.sql(&query), [once(0..3)]);
    sandbox.write("ca.pem", keys.read("stranger.pem"));
    assert_ne!(sandbox.weir(&["sql", &query]).says("certificate").code, Some(0));
}

#[test]
fn mistakes_get_one_line_that_holds_no_secret() {
    let server = S3Server::start();
    server.put("logs/a.jsonl", numbers(0..1));
    let sandbox = server.sandbox(&keeping("s3://weir/logs"));
    let (settings, query) = (sandbox.read("weir.yaml"), "SELECT * FROM file('s3://weir/logs')");
    sandbox.write("secret", "wrong-horse-staple");
    for arguments in [&["run", "p.yaml"][..], &["sql", query], &["status", "--data", "s3://weir/data"]] {
        let outcome = sandbox.weir(arguments).says("SignatureDoesNotMatch").says("`secret`");
        assert!(outcome.code != Some(0) && !outcome.err.contains("horse"), "{outcome:?}");
    }
    assert_eq!(sandbox.run().exits(1).err.lines().count(), 1);
    sandbox.write("secret", S3Server::SECRET);

    let cases = [
        ("s3://weir/nothing", "matches no object"),
        ("s3://weir/log", "matches no object"),
        ("s3://weir/a//b", "cannot be used as a key"),
        ("s3://weir/logs/[", "neither an object nor a glob"),
        ("s3://id:horse@weir/logs", "without a host or credentials"),
        ("s3://absent/logs", "NoSuchBucket"),
    ];
    sandbox.write("weir.yaml", settings.replace("bucket: weir", "bucket: [weir, absent]"));
    for (path, message) in cases {
        let outcome = sandbox.weir(&["usage", path]).says(message);
        assert!(outcome.code != Some(0) && !outcome.err.contains("horse"), "{outcome:?}");
    }
    let keyless = format!("connections:\n  lake: {{type: s3, bucket: weir, url: '{}'", server.url());
    sandbox.write("weir.yaml", format!("{keyless}}}\n"));
    sandbox.run().exits(2).says("needs exactly one of");
    sandbox.write("weir.yaml", format!("{keyless}, anonymous: true}}\n"));
    sandbox.run().exits(1).says("AccessDenied");
}
