//! Where a service is, and how to sign in to it.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use indexmap::IndexMap;
use reqwest::Url;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};
use secrecy::{ExposeSecret, SecretString};
use weir_engine::config::{ConfigPath, Duration};
use weir_engine::{Error, Problem, Result, Secret};

/// A connection with the keys that [`service!`] adds. Its default serves a proxy's datasource.
pub trait Service: Default {
    fn access(&self) -> Access;
}

/// Declares a connection with the common keys before its own.
///
/// It is a macro because serde's `flatten` loses the place of a mistake in the YAML.
macro_rules! service {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident {
        $($(#[$field_meta:meta])* $field_visibility:vis $field:ident: $holds:ty),* $(,)?
    }) => {
        #[derive(Debug, Clone, Default, serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        $(#[$meta])*
        $visibility struct $name {
            /// Its address: `https://…` or `http://…`.
            url: String,
            /// Sent as `Authorization: Bearer TOKEN`.
            token: Option<weir_engine::Secret>,
            /// Who signs in, with HTTP basic authentication.
            #[serde(alias = "user")]
            username: Option<String>,
            /// Their password.
            password: Option<weir_engine::Secret>,
            /// More headers, such as `X-Api-Key: {env: KEY}`.
            #[serde(default)]
            headers: indexmap::IndexMap<String, weir_engine::Secret>,
            /// A PEM file or a folder of the authorities to trust, in place of the system's.
            ca: Option<weir_engine::config::ConfigPath>,
            /// A PEM file with this client's certificate, for a server that asks for one.
            certificate: Option<weir_engine::config::ConfigPath>,
            /// The certificate's private key, as PEM. By default it is in the certificate's file.
            key: Option<weir_engine::Secret>,
            /// How long one request may take. The default is 2m.
            timeout: Option<weir_engine::config::Duration>,
            /// Whether to send credentials without TLS to another machine.
            #[serde(default)]
            allow_plaintext_password: bool,
            $($(#[$field_meta])* $field_visibility $field: $holds,)*
        }

        impl $crate::net::Service for $name {
            fn access(&self) -> $crate::net::Access {
                $crate::net::Access {
                    url: self.url.clone(),
                    token: self.token.clone(),
                    username: self.username.clone(),
                    password: self.password.clone(),
                    headers: self.headers.clone(),
                    ca: self.ca.clone(),
                    certificate: self.certificate.clone(),
                    key: self.key.clone(),
                    timeout: self.timeout,
                    allow_plaintext_password: self.allow_plaintext_password,
                    ..Default::default()
                }
            }
        }
    };
}
pub(crate) use service;

/// The values of the keys that [`service!`] adds and documents.
#[derive(Debug, Clone, Default)]
pub struct Access {
    pub url: String,
    pub token: Option<Secret>,
    pub username: Option<String>,
    pub password: Option<Secret>,
    pub headers: IndexMap<String, Secret>,
    pub ca: Option<ConfigPath>,
    pub certificate: Option<ConfigPath>,
    pub key: Option<Secret>,
    pub timeout: Option<Duration>,
    pub allow_plaintext_password: bool,
    /// Headers that are no secret. They are part of what names the service.
    pub fixed_headers: Vec<(&'static str, String)>,
    /// Takes any certificate from the server.
    pub trusts_anyone: bool,
}

pub(super) fn mistake(connection: &str, message: &str) -> Error {
    Problem::new(format!("the connection `{connection}` {message}")).under("connection").into()
}

pub(crate) fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

impl Access {
    /// Gives the address.
    pub(super) fn check(&self, name: &str) -> Result<Url> {
        let url = Url::parse(&self.url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| mistake(name, "needs a `url` that starts with https:// or http://"))?;
        let is_exposed = url.scheme() == "http" && !is_loopback(&url) && !self.allow_plaintext_password;
        let message = if !url.username().is_empty() || url.password().is_some() {
            "has credentials in its `url`; give them as `token`, or as `username` and `password`"
        } else if let Some(header) = self.headers.keys().find(|name| HeaderName::try_from(*name).is_err()) {
            &format!("has `{header}` in `headers`, which is not a header's name")
        } else if self.token.is_some() && self.username.is_some() {
            "has both a `token` and a `username`; give one"
        } else if self.password.is_some() && self.username.is_none() {
            "has a `password` but no `username`"
        } else if self.key.is_some() && self.certificate.is_none() {
            "has a `key` but no `certificate`"
        } else if self.timeout.is_some_and(|timeout| timeout.0.is_zero()) {
            "has a `timeout` of zero"
        } else if is_exposed && self.secrets().next().is_some() {
            "would send credentials to another machine without TLS; use https://, or add \
             `allow_plaintext_password: true` on a network that you trust"
        } else {
            return Ok(url);
        };
        Err(mistake(name, message))
    }

    fn secrets(&self) -> impl Iterator<Item = &Secret> {
        self.token.iter().chain(&self.password).chain(self.headers.values())
    }

    fn basic(&self) -> Result<Option<SecretString>> {
        let Some(username) = &self.username else { return Ok(None) };
        let password = self.password.as_ref().map(Secret::reveal).transpose()?.unwrap_or_default();
        Ok(Some(BASE64_STANDARD.encode(format!("{username}:{}", password.expose_secret())).into()))
    }

    /// Secrets are read each time, so that a file's can be rotated during a run.
    pub(super) fn headers(&self, name: &str) -> Result<HeaderMap> {
        let mut values: Vec<(&str, &str, SecretString)> = Vec::new();
        values.extend(self.basic()?.map(|pair| (AUTHORIZATION.as_str(), "Basic ", pair)));
        if let Some(token) = &self.token {
            values.push((AUTHORIZATION.as_str(), "Bearer ", token.reveal()?));
        }
        for (header, secret) in &self.headers {
            values.push((header, "", secret.reveal()?));
        }
        values.extend(self.fixed_headers.iter().map(|(header, value)| (*header, "", value.as_str().into())));
        let mut headers = HeaderMap::new();
        for (header, prefix, secret) in values {
            let value = HeaderValue::try_from(format!("{prefix}{}", secret.expose_secret()));
            let (Ok(header), Ok(mut value)) = (HeaderName::try_from(header), value) else {
                return Err(mistake(name, &format!("has a value for `{header}` that a header cannot hold")));
            };
            value.set_sensitive(true);
            headers.insert(header, value);
        }
        Ok(headers)
    }

    /// Every form in which a server could echo a secret.
    pub(super) fn revealed(&self) -> impl Iterator<Item = SecretString> {
        let plain = self.secrets().filter_map(|secret| secret.reveal().ok());
        self.basic().ok().flatten().into_iter().chain(plain)
    }

    /// What to check after a 401 or a 403.
    pub(super) fn advice(&self) -> &'static str {
        match self {
            Self { username: Some(_), .. } => "check its `username` and `password`",
            Self { token: Some(_), .. } => "check its `token`",
            Self { certificate: Some(_), .. } => "check its `certificate`",
            _ if !self.headers.is_empty() => "check its `headers`",
            _ => "give it a `token`, or a `username` and `password`",
        }
    }
}
