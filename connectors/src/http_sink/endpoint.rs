//! The `http` connection, and one request to it with its retries.
//!
//! A URL can hold a secret and an answer can echo one, so errors quote neither.

use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use chrono::{DateTime, Utc};
use indexmap::IndexMap;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};
use reqwest::{Certificate, Client, RequestBuilder, Response, StatusCode, Url, redirect};
use schemars::JsonSchema;
use secrecy::ExposeSecret;
use serde::Deserialize;
use weir_engine::config::ConfigPath;
use weir_engine::{Connection, Error, Problem, Result, Secret, lock};

const PAUSES: [Duration; 3] =
    [Duration::from_millis(100), Duration::from_millis(400), Duration::from_millis(1600)];
/// A longer wait is left to the engine, which can show it and be stopped during it.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_RETRY_AFTER: Duration = Duration::from_hours(1);

/// A receiver of HTTP requests.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HttpConnection {
    /// Where requests go: `https://…` or `http://…`.
    url: String,
    /// Sent as `Authorization: Bearer TOKEN`.
    token: Option<Secret>,
    /// More headers, such as `X-Api-Key: {env: KEY}`.
    #[serde(default)]
    headers: IndexMap<String, Secret>,
    /// A PEM file of the certificates to trust, in place of the system's.
    ca: Option<ConfigPath>,
}

impl HttpConnection {
    pub fn with_token(url: String, token: Secret) -> Self {
        Self { url, token: Some(token), headers: IndexMap::new(), ca: None }
    }
}

impl Connection for HttpConnection {
    const TYPE: &'static str = "http";
}

pub struct Endpoint {
    name: String,
    connection: HttpConnection,
    url: Url,
    timeout: Duration,
    client: OnceLock<Client>,
    /// What the latest `Retry-After` asked for.
    not_before: Mutex<Instant>,
}

fn mistake(connection: &str, message: &str) -> Error {
    Problem::new(format!("the connection `{connection}` {message}")).under("connection").into()
}

impl Endpoint {
    pub fn new(
        name: String,
        connection: HttpConnection,
        path: Option<&str>,
        timeout: Duration,
    ) -> Result<Self> {
        let url = Url::parse(&connection.url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url =
            url.ok_or_else(|| mistake(&name, "needs a `url` that starts with https:// or http://"))?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(mistake(&name, "has credentials in its `url`; give them as `token` or in `headers`"));
        }
        if let Some(header) = connection.headers.keys().find(|name| HeaderName::try_from(*name).is_err()) {
            return Err(mistake(
                &name,
                &format!("has `{header}` in `headers`, which is not a header's name"),
            ));
        }
        if let Some(path) = path {
            if path.contains(['?', '#']) {
                return Err(Problem::new("a query belongs in the connection's `url`").under("path").into());
            }
            url.set_path(&format!("{}/{}", url.path().trim_end_matches('/'), path.trim_start_matches('/')));
        }
        Ok(Self {
            name,
            connection,
            url,
            timeout,
            client: OnceLock::new(),
            not_before: Instant::now().into(),
        })
    }

    /// Leaves out the query, where a key may be rotated without the receiver changing.
    pub fn fingerprint(&self) -> String {
        weir_engine::store::fingerprint([&self.url.origin().ascii_serialization(), self.url.path()])
    }

    fn client(&self) -> Result<&Client> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        // It fails only if a provider is installed already.
        crate::tls_provider().install_default().ok();
        let mut builder = Client::builder()
            .redirect(redirect::Policy::none())
            .timeout(self.timeout)
            .user_agent(concat!("weir/", env!("CARGO_PKG_VERSION")));
        let host = self.url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        if host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback()) {
            builder = builder.no_proxy();
        }
        if let Some(path) = self.connection.ca.as_ref().map(ConfigPath::resolve) {
            let found = Certificate::from_pem_bundle(&std::fs::read(&path).map_err(Error::at(&path))?);
            let found = found.ok().filter(|certificates| !certificates.is_empty());
            builder = builder
                .tls_certs_only(found.ok_or_else(|| mistake(&self.name, "has no certificate in `ca`"))?);
        } else if self.url.scheme() == "http" {
            // A machine without certificates can still send plain HTTP.
            builder = builder.tls_certs_only([]);
        }
        let client = builder.build().map_err(|error| Error::Refused(self.describe(error)))?;
        Ok(self.client.get_or_init(|| client))
    }

    /// Secrets are read each time, so that a file's can be rotated during a run.
    fn headers(&self) -> Result<HeaderMap> {
        let mut headers = HeaderMap::new();
        let token = self.connection.token.iter().map(|token| (AUTHORIZATION.as_str(), "Bearer ", token));
        let others = self.connection.headers.iter().map(|(name, secret)| (name.as_str(), "", secret));
        for (name, prefix, secret) in token.chain(others) {
            let value = HeaderValue::try_from(format!("{prefix}{}", secret.reveal()?.expose_secret()));
            let (Ok(header), Ok(mut value)) = (HeaderName::try_from(name), value) else {
                return Err(mistake(
                    &self.name,
                    &format!("has a secret for `{name}` that a header cannot hold"),
                ));
            };
            value.set_sensitive(true);
            headers.insert(header, value);
        }
        Ok(headers)
    }

    /// Sets `too_large` if it fails because the receiver takes no body of this size.
    pub async fn post(&self, key: &str, body: Bytes, too_large: &mut bool) -> Result<()> {
        let fill = |request: RequestBuilder| {
            request
                .header(CONTENT_TYPE, "application/x-ndjson")
                .header("idempotency-key", key)
                .body(body.clone())
        };
        let response = self.send(fill, &mut false).await?;
        let status = response.status();
        if status.is_success() {
            read_answer(response).await;
            return Ok(());
        }
        *too_large = status == StatusCode::PAYLOAD_TOO_LARGE;
        let help = match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => "; check its `token` and `headers`",
            StatusCode::PAYLOAD_TOO_LARGE => "; lower the sink's `max_body`",
            _ if status.is_redirection() => "; redirects are not followed, so give the final `url`",
            _ => "",
        };
        Err(Error::Refused(format!("{}{help}", self.answered(status))))
    }

    /// Tries until an answer is final. Sets `in_doubt` if an attempt that failed may have taken effect.
    pub async fn send(
        &self,
        fill: impl Fn(RequestBuilder) -> RequestBuilder,
        in_doubt: &mut bool,
    ) -> Result<Response> {
        let (client, headers, name) = (self.client()?, self.headers()?, &self.name);
        let mut failure = None;
        for pause in [Duration::ZERO].into_iter().chain(PAUSES) {
            let asked = lock(&self.not_before).saturating_duration_since(Instant::now());
            if asked > LONGEST_PAUSE {
                let wait = format!("`{name}` asked for no requests in the next {} s", asked.as_secs());
                return Err(Error::Unavailable(
                    failure.map_or(wait.clone(), |cause| format!("{cause}; {wait}")),
                ));
            }
            if !pause.max(asked).is_zero() {
                tokio::time::sleep(asked.max(pause.mul_f64(0.5 + fastrand::f64() / 2.0))).await;
            }
            failure = Some(match fill(client.post(self.url.clone())).headers(headers.clone()).send().await {
                Ok(response) if !may_pass(response.status()) => return Ok(response),
                Ok(response) => {
                    *in_doubt |= response.status() != StatusCode::TOO_MANY_REQUESTS;
                    *lock(&self.not_before) = Instant::now() + retry_after(&response).unwrap_or_default();
                    self.answered(response.status())
                }
                Err(error) => {
                    *in_doubt |= !error.is_connect();
                    self.describe(error)
                }
            });
        }
        Err(Error::Unavailable(failure.unwrap_or_default()))
    }

    pub fn answered(&self, status: StatusCode) -> String {
        format!("`{}` answered {status}", self.name)
    }

    fn describe(&self, error: reqwest::Error) -> String {
        let error = error.without_url();
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
        format!("`{}` cannot be reached: {}", self.name, causes.last().unwrap_or(&error))
    }
}

/// A receiver of idempotency keys answers 409 while an earlier attempt is still in progress.
fn may_pass(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 409 | 425 | 429 | 500 | 502..=504 | 506..)
}

/// Reads a short answer to its end, which also lets the connection be used again.
pub async fn read_answer(mut response: Response) -> Vec<u8> {
    let mut answer = Vec::new();
    while answer.len() < 1 << 16
        && let Ok(Some(piece)) = response.chunk().await
    {
        answer.extend_from_slice(&piece);
    }
    answer
}

fn retry_after(response: &Response) -> Option<Duration> {
    let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    let until_date = || (DateTime::parse_from_rfc2822(text).ok()?.to_utc() - Utc::now()).to_std().ok();
    Some(text.parse().ok().map(Duration::from_secs).or_else(until_date)?.min(LONGEST_RETRY_AFTER))
}
