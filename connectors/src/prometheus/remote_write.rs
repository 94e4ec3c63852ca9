//! Remote write 1.0, and finding out what a refused request had to offer that is not stored yet.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use indexmap::IndexMap;
use prost::Message;
use reqwest::header::{CONTENT_ENCODING, CONTENT_TYPE};
use reqwest::{Method, StatusCode};
use weir_engine::{Error, Result};

use crate::net::Endpoint;
use crate::series::outgoing::{Labels, Refusals};
use crate::series::reply::{self, Answer, LARGEST_REPLY};
use crate::series::{MILLISECOND, Matrix, NAME_LABEL, rfc3339, syntax};

pub const REQUEST_SAMPLES: usize = 2000;
/// Ends a series. No other NaN may have these bits.
pub const STALE: f64 = f64::from_bits(0x7ff0_0000_0000_0002);

#[derive(Clone)]
pub struct Sample {
    /// Settled, with the metric's name among them.
    pub series: Arc<Labels>,
    pub millis: i64,
    pub value: f64,
}

pub fn name(series: &Labels) -> &str {
    series.iter().find(|(label, _)| label == NAME_LABEL).map_or("", |(_, name)| name)
}

impl Sample {
    pub fn describe(&self) -> String {
        format!("`{}` at {}", name(&self.series), rfc3339(self.millis.saturating_mul(MILLISECOND)))
    }
}

/// Prometheus prints every NaN alike.
pub fn bits(value: f64) -> u64 {
    if value.is_nan() { f64::NAN } else { value }.to_bits()
}

#[derive(Message)]
struct WriteRequest {
    #[prost(message, repeated, tag = "1")]
    timeseries: Vec<TimeSeries>,
}

#[derive(Message)]
struct TimeSeries {
    #[prost(message, repeated, tag = "1")]
    labels: Vec<Label>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Point>,
}

#[derive(Message)]
struct Label {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    value: String,
}

#[derive(Message)]
struct Point {
    #[prost(double, required, tag = "1")]
    value: f64,
    #[prost(int64, tag = "2")]
    timestamp: i64,
}

fn encode(samples: &[Sample]) -> Result<Bytes> {
    let mut points: IndexMap<&Labels, Vec<Point>> = IndexMap::new();
    for Sample { series, millis, value } in samples {
        points.entry(series).or_default().push(Point { value: *value, timestamp: *millis });
    }
    let series = |(labels, samples): (&Labels, _)| TimeSeries {
        labels: labels.iter().cloned().map(|(name, value)| Label { name, value }).collect(),
        samples,
    };
    let request = WriteRequest { timeseries: points.into_iter().map(series).collect() };
    let packed = snap::raw::Encoder::new().compress_vec(&request.encode_to_vec());
    packed.map(Bytes::from).map_err(|error| Error::Internal(error.to_string()))
}

pub struct Receiver {
    pub endpoint: Arc<Endpoint>,
    pub path: String,
}

impl Receiver {
    /// Stores samples that are in order of time, no two of a series at the same time.
    ///
    /// Prometheus gives the same 400 for a repeat as for a sample that it will never take, and rolls
    /// the whole request back. So a refused request goes again without the samples that are stored.
    pub async fn store(&self, samples: Vec<Sample>, refusals: &mut Refusals) -> Result<()> {
        let mut waiting = vec![samples];
        let mut was_compared = false;
        while let Some(mut samples) = waiting.pop() {
            let Some((status, refusal)) = self.send(&samples).await? else { continue };
            let is_too_large = status == StatusCode::PAYLOAD_TOO_LARGE;
            if !is_too_large && (!was_compared || !refusals.skips) {
                let count = samples.len();
                self.drop_stored(&mut samples).await?;
                was_compared = true;
                if samples.len() < count {
                    waiting.push(samples);
                    continue;
                }
            }
            if samples.len() > 1 && (is_too_large || refusals.skips) {
                let later = samples.split_off(samples.len() / 2);
                waiting.extend([later, samples]);
                was_compared &= !is_too_large;
            } else if let Some(first) = samples.first() {
                let cause = format!("{refusal}, for a request that begins with {}", first.describe());
                refusals.add(samples.len(), cause)?;
            }
        }
        Ok(())
    }

    /// Gives the refusal, if it is about the samples.
    async fn send(&self, samples: &[Sample]) -> Result<Option<(StatusCode, Error)>> {
        if samples.is_empty() {
            return Ok(None);
        }
        let body = encode(samples)?;
        let request = || {
            let request = self.endpoint.request(Method::POST, &self.path, &[])?;
            let request =
                request.header(CONTENT_ENCODING, "snappy").header(CONTENT_TYPE, "application/x-protobuf");
            Ok(request.header("X-Prometheus-Remote-Write-Version", "0.1.0").body(body.clone()))
        };
        let reply = self.endpoint.exchange(request).await?;
        match reply.status {
            status if status.is_success() => Ok(None),
            StatusCode::BAD_REQUEST | StatusCode::CONFLICT | StatusCode::PAYLOAD_TOO_LARGE => {
                Ok(Some((reply.status, self.endpoint.refusal(&reply))))
            }
            _ => Err(self.endpoint.refusal(&reply)),
        }
    }

    /// Reads the raw samples of the same metrics and times. A server that only takes writes shows none.
    async fn drop_stored(&self, samples: &mut Vec<Sample>) -> Result<()> {
        let (Some(first), Some(last)) = (samples.first(), samples.last()) else { return Ok(()) };
        let (length, time) =
            (last.millis - first.millis + 1, rfc3339(last.millis.saturating_mul(MILLISECOND)));
        let names: BTreeSet<&str> = samples.iter().map(|sample| name(&sample.series)).collect();
        let mut stored: HashMap<Labels, HashSet<(i64, u64)>> = HashMap::new();
        for name in names {
            let query = format!("{{{NAME_LABEL}={}}}[{length}ms]", syntax::quoted(name));
            let form = [("query", query.as_str()), ("time", &time)];
            if let Answer::Body(body) =
                reply::ask(&self.endpoint, "/api/v1/query", &form, LARGEST_REPLY).await?
            {
                stored.extend(by_series(Matrix::decode(&self.endpoint, &reply::text(&body))?));
            }
        }
        samples.retain(|Sample { series, millis, value }| {
            !stored.get(&**series).is_some_and(|points| points.contains(&(*millis, bits(*value))))
        });
        Ok(())
    }
}

fn by_series(matrix: Matrix<'_>) -> Vec<(Labels, HashSet<(i64, u64)>)> {
    let mut all = Vec::new();
    for series in &matrix.series {
        let mut labels = Labels::new();
        series.each_member(|name, value| labels.push((name.text().into(), value.text().into())));
        labels.sort_unstable();
        all.push((labels, HashSet::new()));
    }
    for ((owner, micros), value) in matrix.owners.iter().zip(&matrix.times).zip(&matrix.values) {
        all[*owner as usize].1.insert((micros / 1000, bits(*value)));
    }
    all
}
