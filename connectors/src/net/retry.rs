//! Trying again, with pauses that grow and that honour `Retry-After`.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use reqwest::header::{HeaderMap, RETRY_AFTER};
use weir_engine::{Error, Result, lock};

const PAUSES: [Duration; 3] =
    [Duration::from_millis(100), Duration::from_millis(400), Duration::from_millis(1600)];
const LONGEST_RETRY_AFTER: Duration = Duration::from_hours(1);

/// Why one attempt failed.
#[derive(Debug)]
pub enum Fault {
    Passing { cause: String, retry_after: Option<Duration> },
    Final(Error),
}

impl Fault {
    pub fn passing(cause: impl Into<String>) -> Self {
        Self::Passing { cause: cause.into(), retry_after: None }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

/// When a service last said that it could be asked again. All its requests wait for that.
pub(super) struct Pace(Mutex<Instant>);

impl Pace {
    pub fn new() -> Self {
        Self(Instant::now().into())
    }

    /// A wait past `patience` is left to the caller.
    pub async fn retry<T, F: Future<Output = Result<T, Fault>>>(
        &self,
        name: &str,
        patience: Duration,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T> {
        let mut failure = None;
        for pause in [Duration::ZERO].into_iter().chain(PAUSES) {
            let asked = lock(&self.0).saturating_duration_since(Instant::now());
            if asked > patience {
                let wait = format!("`{name}` asked for no requests in the next {} s", asked.as_secs());
                return Err(Error::Unavailable(
                    failure.map_or(wait.clone(), |cause| format!("{cause}; {wait}")),
                ));
            }
            if !pause.max(asked).is_zero() {
                tokio::time::sleep(asked.max(pause.mul_f64(0.5 + fastrand::f64() / 2.0))).await;
            }
            match attempt().await {
                Ok(answer) => return Ok(answer),
                Err(Fault::Final(error)) => return Err(error),
                Err(Fault::Passing { cause, retry_after }) => {
                    let mut not_before = lock(&self.0);
                    *not_before = (Instant::now() + retry_after.unwrap_or_default()).max(*not_before);
                    failure = Some(cause);
                }
            }
        }
        Err(Error::Unavailable(failure.unwrap_or_default()))
    }
}

pub(super) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    let until_date = || (DateTime::parse_from_rfc2822(text).ok()?.to_utc() - Utc::now()).to_std().ok();
    Some(text.parse().ok().map(Duration::from_secs).or_else(until_date)?.min(LONGEST_RETRY_AFTER))
}
