//! The `kafka` connection, and the client settings that it stands for.

use std::net::IpAddr;

use async_trait::async_trait;
use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use schemars::JsonSchema;
use secrecy::ExposeSecret;
use serde::Deserialize;
use weir_engine::config::{ConfigPath, OneOrMany};
use weir_engine::{Connection, Content, Engine, Error, Problem, Result, Secret};

use super::cluster::Cluster;

/// A Kafka cluster.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KafkaConnection {
    /// The brokers to ask first, each as `host:port`.
    brokers: OneOrMany<String>,
    /// Whether to encrypt, and check the brokers' certificates. `ca` or `certificate` turns it on too.
    tls: Option<bool>,
    /// A PEM file of the authorities to trust. By default, the system's.
    ca: Option<ConfigPath>,
    /// A PEM file with this client's certificate, for brokers that ask for one.
    certificate: Option<ConfigPath>,
    /// The certificate's private key, as PEM.
    key: Option<Secret>,
    /// The passphrase of an encrypted `key`.
    key_password: Option<Secret>,
    /// How to sign in: `plain`, `scram-sha-256` or `scram-sha-512`.
    sasl: Option<Mechanism>,
    /// Who signs in.
    username: Option<String>,
    /// Their password.
    password: Option<Secret>,
    /// Whether to sign in without TLS to brokers on other machines.
    #[serde(default)]
    allow_plaintext_password: bool,
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
enum Mechanism {
    #[serde(rename = "plain", alias = "PLAIN")]
    Plain,
    #[serde(rename = "scram-sha-256", alias = "SCRAM-SHA-256")]
    Scram256,
    #[serde(rename = "scram-sha-512", alias = "SCRAM-SHA-512")]
    Scram512,
}

#[async_trait]
impl Connection for KafkaConnection {
    const TYPE: &'static str = "kafka";

    async fn probe(engine: &Engine, name: &str) -> Result<String> {
        Ok(format!("{} topics", Self::contents(engine, name).await?.len()))
    }

    async fn contents(engine: &Engine, name: &str) -> Result<Vec<Content>> {
        let connection = Self::named(engine, name)?;
        let topics = super::blocking(move || Ok(Cluster::connect(&connection, None)?.topics()?)).await?;
        let content =
            |(name, partitions)| Content { kind: "topic", name, detail: format!("{partitions} partitions") };
        Ok(topics.into_iter().map(content).collect())
    }
}

impl KafkaConnection {
    pub fn named(engine: &Engine, name: &str) -> Result<Self> {
        let connection: Self = engine.connection(name)?;
        match connection.mistake() {
            Some((mistake, help)) => {
                let problem = Problem::new(format!("the connection `{name}` {mistake}"));
                Err(problem.help(help).under("connection").into())
            }
            None => Ok(connection),
        }
    }

    fn addresses(&self) -> impl Iterator<Item = &str> {
        self.brokers.0.iter().flat_map(|list| list.split(',')).map(str::trim)
    }

    pub fn brokers(&self) -> String {
        self.addresses().collect::<Vec<_>>().join(",")
    }

    fn is_encrypted(&self) -> bool {
        self.tls.unwrap_or(self.ca.is_some() || self.certificate.is_some())
    }

    fn mistake(&self) -> Option<(&'static str, &'static str)> {
        let sign_in = [self.sasl.is_some(), self.username.is_some(), self.password.is_some()];
        let is_exposed = !self.is_encrypted() && !self.addresses().filter_map(host).all(is_loopback);
        if self.brokers.0.is_empty() || self.addresses().any(|address| host(address).is_none()) {
            Some(("needs brokers as `host:port`", "an example is `brokers: [kafka-1:9092, kafka-2:9092]`"))
        } else if self.certificate.is_some() != self.key.is_some()
            || (self.key_password.is_some() && self.key.is_none())
        {
            Some(("has half of a client certificate", "give both `certificate` and `key`"))
        } else if !self.is_encrypted() && (self.ca.is_some() || self.certificate.is_some()) {
            Some(("has certificates, but turns TLS off", "remove `tls: false`"))
        } else if sign_in.contains(&true) && sign_in.contains(&false) {
            Some(("cannot sign in", "give all of `sasl`, `username` and `password`"))
        } else if self.password.is_some() && is_exposed && !self.allow_plaintext_password {
            Some((
                "would send a password to another machine without TLS",
                "add `tls: true`, or `allow_plaintext_password: true` on a network that you trust",
            ))
        } else {
            None
        }
    }

    /// Reads the secrets, so call it only when about to connect.
    pub fn settings(&self) -> Result<ClientConfig> {
        let mut config = ClientConfig::new();
        let protocol = match (self.sasl.is_some(), self.is_encrypted()) {
            (false, false) => "plaintext",
            (false, true) => "ssl",
            (true, false) => "sasl_plaintext",
            (true, true) => "sasl_ssl",
        };
        config
            .set("bootstrap.servers", self.brokers())
            .set("security.protocol", protocol)
            .set("client.id", "weir")
            .set("allow.auto.create.topics", "false")
            .set("enable.metrics.push", "false")
            .set("reconnect.backoff.max.ms", "1000")
            .set("socket.keepalive.enable", "true")
            .set("socket.nagle.disable", "true")
            // Failures come back as errors. The library's own log would go straight to standard error.
            .set("log_level", "0")
            .set_log_level(RDKafkaLogLevel::Emerg);
        for (key, path) in [("ssl.ca.location", &self.ca), ("ssl.certificate.location", &self.certificate)] {
            if let Some(path) = path.as_ref().map(ConfigPath::resolve) {
                path.metadata().map_err(Error::at(&path))?;
                config.set(key, path.to_string_lossy());
            }
        }
        if let Some((mechanism, username)) = self.sasl.zip(self.username.as_ref()) {
            let mechanism = match mechanism {
                Mechanism::Plain => "PLAIN",
                Mechanism::Scram256 => "SCRAM-SHA-256",
                Mechanism::Scram512 => "SCRAM-SHA-512",
            };
            config.set("sasl.mechanism", mechanism).set("sasl.username", username);
        }
        let secrets = [&self.key, &self.key_password, &self.password];
        for (key, secret) in ["ssl.key.pem", "ssl.key.password", "sasl.password"].into_iter().zip(secrets) {
            if let Some(secret) = secret {
                config.set(key, secret.reveal()?.expose_secret());
            }
        }
        Ok(config)
    }
}

fn host(address: &str) -> Option<&str> {
    let (host, port) = address.rsplit_once(':')?;
    port.parse::<u16>().ok()?;
    match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(inner) => inner.parse::<IpAddr>().is_ok().then_some(inner),
        None => {
            let is_legal = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
            (!host.is_empty() && host.chars().all(is_legal)).then_some(host)
        }
    }
}

fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}
