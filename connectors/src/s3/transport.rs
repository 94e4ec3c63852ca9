//! Sends signed requests with the retries of every other connection, and sorts what goes wrong.
//!
//! A refusal's text can echo the request, session token included, so only its code is kept.

use std::error::Error as StdError;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use object_store_s3::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store_s3::{ClientOptions, RetryError};
use reqwest::StatusCode;
use weir_engine::{Error, Result};

use crate::net::{Endpoint, Fault, Reply};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Transport {
    endpoint: Arc<Endpoint>,
    /// What to check after a 403.
    advice: &'static str,
    client: Arc<OnceLock<reqwest::Client>>,
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.endpoint.name())
    }
}

fn causes<'a>(error: &'a (dyn StdError + 'static)) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |cause| (*cause).source())
}

/// The same error, for a second owner.
pub(super) fn again(error: &Error) -> Error {
    match error {
        Error::Unavailable(cause) => Error::Unavailable(cause.clone()),
        Error::Config(problems) => Error::Config(problems.clone()),
        other => Error::Refused(other.to_string()),
    }
}

/// An error of a store that [`super::open`] gave, as one line that holds no secret.
pub fn explain(error: &object_store_s3::Error) -> Error {
    if let Some(own) = causes(error).find_map(|cause| cause.downcast_ref::<Error>()) {
        return again(own);
    }
    match (error, causes(error).find_map(|cause| cause.downcast_ref::<RetryError>())) {
        (object_store_s3::Error::NotFound { .. }, _) => Error::Refused("there is no such object".into()),
        (object_store_s3::Error::InvalidPath { source }, _) => Error::Refused(format!(
            "a key cannot be read, so rename that object: {}",
            source.to_string().escape_debug()
        )),
        // An error inside a 200, or one from the service that gives a role's credentials.
        (_, Some(failed)) => Error::Unavailable(match (failed.status(), failed.body().and_then(code)) {
            (Some(status), Some(code)) => format!("S3 answered {status} ({code})"),
            (Some(status), None) => format!("a request was answered with {status}"),
            (None, _) => format!("a request failed: {}", causes(failed).last().unwrap_or(failed)),
        }),
        _ => Error::Refused(format!("the server's answer is not S3's: {error}")),
    }
}

fn code(body: &str) -> Option<&str> {
    let code = body.split_once("<Code>")?.1.split_once("</Code>")?.0;
    (code.len() <= 64 && code.chars().all(|c| c.is_ascii_alphanumeric())).then_some(code)
}

impl Transport {
    pub fn new(endpoint: Endpoint, advice: &'static str) -> Self {
        Self { endpoint: Arc::new(endpoint), advice, client: Arc::default() }
    }

    fn client(&self) -> Result<&reqwest::Client> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let mut builder = reqwest::Client::builder()
            .tls_backend_preconfigured(self.endpoint.tls()?)
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(self.endpoint.timeout())
            // An object that was stored with `Content-Encoding` must come as it is, or its ranges mean nothing.
            .no_gzip()
            .no_brotli()
            .no_zstd()
            .no_deflate()
            .user_agent(concat!("weir/", env!("CARGO_PKG_VERSION")));
        if crate::net::is_loopback(self.endpoint.url()) {
            builder = builder.no_proxy();
        }
        let client = builder.build().map_err(|error| Error::Internal(error.without_url().to_string()))?;
        Ok(self.client.get_or_init(|| client))
    }

    /// Reads the whole reply, so that one that is cut short is asked for again.
    async fn attempt(&self, request: HttpRequest) -> Result<HttpResponse, Fault> {
        let lost = |what: &str, error: HttpError| {
            let cause = causes(&error).last().unwrap_or(&error);
            Fault::passing(format!("`{}` {what}: {cause}", self.endpoint.name()))
        };
        let is_conditional = request.headers().contains_key(reqwest::header::IF_MATCH);
        let response = HttpService::call(self.client()?, request).await;
        let (mut head, body) = response.map_err(|error| lost("cannot be reached", error))?.into_parts();
        let body = body.bytes().await.map_err(|error| lost("broke off its reply", error))?;
        if head.status.is_success() {
            return Ok(HttpResponse::from_parts(head, body.into()));
        }
        // The object has become shorter, and the server looked at the range first.
        if is_conditional && head.status == StatusCode::RANGE_NOT_SATISFIABLE {
            head.status = StatusCode::PRECONDITION_FAILED;
        }
        self.judge(&Reply { status: head.status, headers: head.headers.clone(), body })?;
        Ok(HttpResponse::from_parts(head, Bytes::new().into()))
    }

    /// Lets through the statuses that answer a question: no such object, or a condition that did not hold.
    fn judge(&self, reply: &Reply) -> Result<(), Fault> {
        let text = String::from_utf8_lossy(&reply.body);
        let (code, answered) = (code(&text), self.endpoint.answered(reply.status));
        let answered = code.map_or(answered.clone(), |code| format!("{answered} ({code})"));
        let region = reply.headers.get("x-amz-bucket-region").and_then(|region| region.to_str().ok());
        let advice: String = match (reply.status.as_u16(), code) {
            // A repeated request may find its multipart upload finished. The file is then sent again.
            (_, Some("RequestTimeout" | "NoSuchUpload")) | (409, _) => return Err(reply.passing(answered)),
            _ if reply.may_pass() => return Err(reply.passing(answered)),
            (404, Some("NoSuchBucket")) => "check the bucket's name".into(),
            (304 | 404 | 412, _) => return Ok(()),
            (_, Some("RequestTimeTooSkewed")) => "check this machine's clock".into(),
            (_, Some("InvalidObjectState")) => "restore the object from its archive".into(),
            (_, Some("ExpiredToken" | "InvalidToken" | "InvalidTokenId")) => "renew the session token".into(),
            (401 | 403, _) => self.advice.to_owned(),
            (301 | 307 | 400, _) if let Some(region) = region => {
                format!("the bucket's `region` is {region:.40}")
            }
            _ => "check its `url` and `region`".into(),
        };
        Err(Error::Refused(format!("{answered}; {advice}")).into())
    }
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let response = self.endpoint.retry(|| self.attempt(request.clone())).await;
        response.map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store_s3::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}
