//! Requests to one service, which can reach nothing outside its address.
//!
//! A URL can hold a secret, so errors never quote it. An answer can echo one, so it is scrubbed.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use reqwest::header::HeaderMap;
use reqwest::{Client, Method, RequestBuilder, StatusCode, Url, redirect};
use secrecy::ExposeSecret;
use weir_engine::{Error, Problem, Result, lock};

use super::access::{Access, is_loopback};
use super::retry::{Fault, Pace, retry_after};

const DEFAULT_TIMEOUT: Duration = Duration::from_mins(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Enough for a limit that is counted by the minute.
const PATIENCE: Duration = Duration::from_secs(65);
/// The engine repeats a delivery itself, and can show the wait and be stopped during it.
const DELIVERY_PATIENCE: Duration = Duration::from_secs(5);
const LARGEST_REPLY: usize = 256 << 20;
const LONGEST_QUOTE: usize = 300;

pub struct Endpoint {
    name: String,
    access: Access,
    url: Url,
    /// With the time of the certificate's file, since grid proxies are renewed daily.
    client: Mutex<Option<(Client, Option<SystemTime>)>>,
    pace: Pace,
}

#[derive(Debug, Clone)]
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    /// Whether the same request may fare better later.
    pub fn may_pass(&self) -> bool {
        matches!(self.status.as_u16(), 408 | 425 | 429 | 500 | 502..=504 | 506..)
    }

    pub fn passing(&self, cause: String) -> Fault {
        Fault::Passing { cause, retry_after: retry_after(&self.headers) }
    }
}

impl Endpoint {
    pub fn new(name: &str, access: Access) -> Result<Self> {
        let url = access.check(name)?;
        Ok(Self { name: name.to_owned(), access, url, client: Mutex::default(), pace: Pace::new() })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn url(&self) -> &Url {
        &self.url
    }

    pub fn is_on_this_machine(&self) -> bool {
        is_loopback(&self.url)
    }

    pub fn timeout(&self) -> Duration {
        self.access.timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0)
    }

    /// Leaves out the query, where a key may be rotated without the service changing.
    pub fn fingerprint(&self) -> String {
        let (origin, fixed) = (self.url.origin().ascii_serialization(), self.access.fixed_headers.iter());
        let parts = [origin.as_str(), self.url.path()].into_iter();
        weir_engine::store::fingerprint(parts.chain(fixed.map(|(_, value)| value.as_str())))
    }

    /// The credentials, read afresh.
    pub fn headers(&self) -> Result<HeaderMap> {
        self.access.headers(&self.name)
    }

    pub fn tls(&self) -> Result<rustls::ClientConfig> {
        super::tls::config(&self.name, &self.access, self.url.scheme() == "https")
    }

    fn client(&self) -> Result<Client> {
        let certificate = self.access.certificate.as_ref();
        let renewed = certificate.and_then(|path| path.resolve().metadata().ok()?.modified().ok());
        if let Some((client, _)) = lock(&self.client).as_ref().filter(|(_, then)| *then == renewed) {
            return Ok(client.clone());
        }
        let mut builder = Client::builder()
            .tls_backend_preconfigured(self.tls()?)
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(self.timeout())
            .user_agent(concat!("weir/", env!("CARGO_PKG_VERSION")));
        if is_loopback(&self.url) {
            // Compressing for the same machine only costs time.
            builder = builder.no_proxy().no_gzip();
        }
        let client =
            builder.build().map_err(|error| Error::Refused(self.describe("cannot be used", error)))?;
        *lock(&self.client) = Some((client.clone(), renewed));
        Ok(client)
    }

    /// The service's address with `path` added. No path leads out of it.
    pub fn locate(&self, path: &str) -> Result<Url> {
        // Servers differ in what they decode before they resolve `..`.
        let decoded = path.to_lowercase().replace("%25", "%").replace("%2e", ".").replace("%3b", ";");
        let decoded = decoded.replace("%2f", "/").replace("%5c", "/");
        let climbs = decoded.split(['/', '\\']).any(|part| part.split(';').next() == Some(".."));
        if climbs || path.contains("://") || path.contains(char::is_control) {
            let problem = Problem::new(format!("the path must lie under the address of `{}`", self.name));
            return Err(problem.help("write it as /api/items, without a host or `..`").under("path").into());
        }
        let mut url = self.url.clone();
        if !path.is_empty() {
            url.set_path(&format!("{}/{}", url.path().trim_end_matches('/'), path.trim_start_matches('/')));
        }
        Ok(url)
    }

    /// A request with the credentials.
    pub fn request(&self, method: Method, path: &str, query: &[(&str, &str)]) -> Result<RequestBuilder> {
        let mut url = self.locate(path)?;
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        Ok(self.client()?.request(method, url).headers(self.headers()?))
    }

    pub async fn retry<T, F: Future<Output = Result<T, Fault>>>(
        &self,
        attempt: impl FnMut() -> F,
    ) -> Result<T> {
        self.pace.retry(&self.name, PATIENCE, attempt).await
    }

    /// Tries until a whole reply is final, whatever its status.
    pub async fn exchange(&self, build: impl Fn() -> Result<RequestBuilder>) -> Result<Reply> {
        let judge = |reply: &Reply| match reply.may_pass() {
            true => Err(reply.passing(self.quote(reply))),
            false => Ok(reply.clone()),
        };
        self.exchange_judged(build, judge).await
    }

    /// The same, but `None` as soon as a reply's body passes `most` bytes.
    pub async fn exchange_within(
        &self,
        most: usize,
        build: impl Fn() -> Result<RequestBuilder>,
    ) -> Result<Option<Reply>> {
        self.retry(|| async {
            match self.attempt_within(most, build()?, &AtomicBool::default()).await? {
                Some(reply) if reply.may_pass() => Err(reply.passing(self.quote(&reply))),
                reply => Ok(reply),
            }
        })
        .await
    }

    /// `judge` sees every whole reply.
    pub async fn exchange_judged<T>(
        &self,
        build: impl Fn() -> Result<RequestBuilder>,
        judge: impl Fn(&Reply) -> Result<T, Fault>,
    ) -> Result<T> {
        self.retry(|| async { judge(&self.attempt(build()?, &AtomicBool::default()).await?) }).await
    }

    /// For a request with an idempotency key. Sets `in_doubt` if an attempt that failed may have taken effect.
    pub async fn deliver(
        &self,
        build: impl Fn() -> Result<RequestBuilder>,
        in_doubt: &AtomicBool,
    ) -> Result<Reply> {
        let attempt = || async {
            let reply = self.attempt(build()?, in_doubt).await?;
            // 409 means that an earlier attempt is still in progress.
            if !reply.may_pass() && reply.status != StatusCode::CONFLICT {
                return Ok(reply);
            }
            in_doubt.fetch_or(reply.status != StatusCode::TOO_MANY_REQUESTS, Relaxed);
            Err(reply.passing(self.answered(reply.status)))
        };
        self.pace.retry(&self.name, DELIVERY_PATIENCE, attempt).await
    }

    async fn attempt(&self, request: RequestBuilder, in_doubt: &AtomicBool) -> Result<Reply, Fault> {
        let reply = self.attempt_within(LARGEST_REPLY, request, in_doubt).await?;
        let too_large = || format!("`{}` sent a reply of more than 256 MiB; ask for less", self.name);
        Ok(reply.ok_or_else(|| Error::Refused(too_large()))?)
    }

    async fn attempt_within(
        &self,
        most: usize,
        request: RequestBuilder,
        in_doubt: &AtomicBool,
    ) -> Result<Option<Reply>, Fault> {
        let lost = |what, error: reqwest::Error| {
            in_doubt.fetch_or(!error.is_connect(), Relaxed);
            let is_slow = error.is_timeout() && !error.is_connect();
            Fault::passing(
                self.describe(if is_slow { "did not answer within its `timeout`" } else { what }, error),
            )
        };
        let mut response = request.send().await.map_err(|error| lost("cannot be reached", error))?;
        let announced = response.content_length().unwrap_or(0).min(most as u64);
        let mut body = Vec::with_capacity(announced as usize);
        while let Some(piece) = response.chunk().await.map_err(|error| lost("broke off its reply", error))? {
            if body.len() + piece.len() > most {
                return Ok(None);
            }
            body.extend_from_slice(&piece);
        }
        let headers = std::mem::take(response.headers_mut());
        Ok(Some(Reply { status: response.status(), headers, body: body.into() }))
    }

    pub fn answered(&self, status: StatusCode) -> String {
        format!("`{}` answered {status}", self.name)
    }

    /// What to check, for a status that says that the connection itself is wrong.
    pub fn advice(&self, status: StatusCode) -> Option<&'static str> {
        match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Some(self.access.advice()),
            _ if status.is_redirection() => Some("redirects are not followed, so give the final `url`"),
            _ => None,
        }
    }

    /// One line for a reply that is final and no success.
    pub fn refusal(&self, reply: &Reply) -> Error {
        Error::Refused(match self.advice(reply.status) {
            // Loki and its relatives answer so when the credentials are fine.
            Some(_) if reply.body.starts_with(b"no org id") => {
                format!("{}; give it a `tenant`, or the header `X-Scope-OrgID`", self.quote(reply))
            }
            Some(advice) => format!("{}; {advice}", self.answered(reply.status)),
            None => self.quote(reply),
        })
    }

    /// The status, and the start of the body unless that is a web page.
    pub fn quote(&self, reply: &Reply) -> String {
        let text = self.scrub(&String::from_utf8_lossy(&reply.body[..reply.body.len().min(64 << 10)]));
        match text.is_empty() || text.starts_with('<') {
            true => self.answered(reply.status),
            false => format!("{}: {text:.LONGEST_QUOTE$}", self.answered(reply.status)),
        }
    }

    /// A server's words as one line, without this connection's secrets.
    pub fn scrub(&self, text: &str) -> String {
        let in_url =
            self.url.query_pairs().map(|(_, value)| value.into_owned()).filter(|value| value.len() >= 8);
        let secrets = self.access.revealed().map(|secret| secret.expose_secret().to_owned()).chain(in_url);
        let text = secrets.fold(text.to_owned(), |text, secret| text.replace(&secret, "…"));
        let words = text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
        Vec::from_iter(words).join(" ")
    }

    fn describe(&self, what: &str, error: reqwest::Error) -> String {
        let error = error.without_url();
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
        format!("`{}` {what}: {}", self.name, causes.last().unwrap_or(&error))
    }
}
