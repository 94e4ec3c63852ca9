//! Stripe's meter events: one request, and what its answer proves.

use std::sync::atomic::AtomicBool;
use std::time::Duration;

use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, StatusCode};
use secrecy::ExposeSecret;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};
use weir_engine::{Error, Result, Secret};

use crate::net::{Access, Endpoint};

const URL: &str = "https://api.stripe.com";
const API_VERSION: &str = "2026-12-16.endive";
const TIMEOUT: Duration = Duration::from_secs(30);
/// Stripe takes 1,000 events a second in live mode, and 25 requests in a sandbox.
const LIVE_GAP: Duration = Duration::from_millis(2);
const SANDBOX_GAP: Duration = Duration::from_millis(50);

pub struct MeterEvent<'a> {
    pub event_name: &'a str,
    pub identifier: &'a str,
    pub customer: &'a str,
    pub value: String,
    pub unix_time: i64,
}

#[derive(Debug)]
pub struct Failure {
    pub error: Error,
    /// Whether Stripe may have the event all the same.
    pub in_doubt: bool,
    /// Whether the fault is in this event, so that others may still pass.
    pub is_own: bool,
}

pub struct Stripe {
    endpoint: Endpoint,
    pub is_live: bool,
    next_request: Mutex<Instant>,
}

impl Stripe {
    /// Reads the secret.
    pub fn new(connection: &str, url: Option<&str>, token: &Secret) -> Result<Self> {
        let (url, timeout) = (url.unwrap_or(URL).to_owned(), Some(weir_engine::config::Duration(TIMEOUT)));
        let access = Access { url, token: Some(token.clone()), timeout, ..Access::default() };
        Ok(Self {
            endpoint: Endpoint::new(connection, access)?,
            is_live: token.reveal()?.expose_secret().split('_').nth(1) != Some("test"),
            next_request: Instant::now().into(),
        })
    }

    /// Asks for one meter. A restricted key may not list them, and then gets 403 where a wrong one gets 401.
    pub async fn probe(&self) -> Result<String> {
        let build = || self.endpoint.request(Method::GET, "/v1/billing/meters", &[("limit", "1")]);
        match self.endpoint.exchange(build).await?.status {
            StatusCode::OK | StatusCode::FORBIDDEN => {
                Ok(if self.is_live { "live mode" } else { "test mode" }.into())
            }
            status => {
                let advice = self.endpoint.advice(status).unwrap_or("check its `url`");
                Err(Error::Refused(format!("{}; {advice}", self.endpoint.answered(status))))
            }
        }
    }

    async fn wait_for_turn(&self) {
        let mut next = self.next_request.lock().await;
        sleep_until(*next).await;
        *next = Instant::now() + if self.is_live { LIVE_GAP } else { SANDBOX_GAP };
    }

    /// Succeeds if Stripe has the event, from this request or an earlier one.
    pub async fn send(&self, event: MeterEvent<'_>) -> Result<(), Failure> {
        let body = form_urlencoded::Serializer::new(String::new())
            .append_pair("event_name", event.event_name)
            .append_pair("identifier", event.identifier)
            .append_pair("payload[stripe_customer_id]", event.customer)
            .append_pair("payload[value]", &event.value)
            .append_pair("timestamp", &event.unix_time.to_string())
            .finish();
        // The identifier is what prevents doubles. A lasting key would have Stripe repeat a 500 for a day.
        let key = format!("{:032x}", fastrand::u128(..));
        let build = || {
            Ok(self
                .endpoint
                .request(Method::POST, "/v1/billing/meter_events", &[])?
                .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
                .header("stripe-version", API_VERSION)
                .header("idempotency-key", &key)
                .body(body.clone()))
        };
        self.wait_for_turn().await;
        let in_doubt = AtomicBool::default();
        let response = self.endpoint.deliver(build, &in_doubt).await;
        let in_doubt = in_doubt.into_inner();
        let response = response.map_err(|error| Failure { error, in_doubt, is_own: false })?;
        let status = response.status;
        let answer: serde_json::Value = serde_json::from_slice(&response.body).unwrap_or_default();
        let message = answer["error"]["message"].as_str().unwrap_or_default();
        // Version 1 gives this refusal no code.
        let is_repeat =
            message.contains("already exists with identifier") && message.contains(event.identifier);
        let detail = match status {
            StatusCode::OK if answer["identifier"] == event.identifier => return Ok(()),
            StatusCode::BAD_REQUEST if is_repeat => return Ok(()),
            StatusCode::BAD_REQUEST => format!(": {message:.300}"),
            // These messages quote a part of the key.
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => "; check its `token`".into(),
            _ if status.is_success() => ", but not with the event".into(),
            _ => "; check its `url`".into(),
        };
        Err(Failure {
            error: Error::Refused(self.endpoint.answered(status) + &detail),
            in_doubt: in_doubt || status.is_success(),
            is_own: status == StatusCode::BAD_REQUEST,
        })
    }
}
