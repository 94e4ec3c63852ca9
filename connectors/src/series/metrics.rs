//! A metric query over a range of any length, in chunks whose replies are about the same size.

use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::Field;
use async_trait::async_trait;
use bytes::Bytes;
use weir_engine::events::Type;
use weir_engine::{Problem, Result};

use super::reply::{self, Answer, LARGE_REPLY, LARGEST_REPLY};
use super::{
    MILLISECOND, MINUTE, Matrix, Pager, Pieces, Query, Rows, Selection, Span, histogram, pages, rfc3339,
    syntax,
};
use crate::net::Endpoint;

/// For each series. How many series there are is not known before the first reply.
const FIRST_POINTS: i64 = 256;
const MOST_POINTS: i64 = 11_000;
const CHUNK_BYTES: i64 = 8 << 20;
/// A chunk has at most this many times the points of the one before.
const GROWTH: i64 = 8;

/// What servers say when a shorter range may succeed: Prometheus, then Loki and Mimir, then VictoriaMetrics.
const TOO_MUCH: [&str; 10] = [
    "too many samples",
    "exceeded maximum resolution",
    "time range exceeds the limit",
    "maximum of series",
    "maximum number of series",
    "would read too many bytes",
    "too many points",
    "cannot select more than",
    "not enough memory",
    "number of matching",
];

/// How the names of VictoriaMetrics' functions begin whose value at one step depends on the whole range.
const OVER_WHOLE_RANGE: [&str; 11] = [
    "range",
    "running_",
    "topk_",
    "bottomk_",
    "outliers",
    "keep_last_value",
    "keep_next_value",
    "interpolate",
    "smooth_exponential",
    "remove_resets",
    "drop_empty_series",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Prometheus,
    Loki,
}

pub struct Metrics {
    api: Api,
    endpoint: Arc<Endpoint>,
    query: String,
    step: i64,
    /// A function that keeps the range from being cut.
    indivisible: Option<String>,
}

impl Metrics {
    pub fn build(
        api: Api,
        endpoint: Arc<Endpoint>,
        query: String,
        step: Option<Duration>,
    ) -> Result<Arc<dyn Query>> {
        let step = step.map_or(MINUTE, |step| step.as_nanos().try_into().unwrap_or(0));
        if step == 0 || step % MILLISECOND != 0 {
            return Err(Problem::new("a step is a whole number of milliseconds, at least one")
                .under("step")
                .into());
        }
        let mut called = syntax::functions(&query).into_iter().map(|function| function.name);
        let indivisible = called.find(|name| OVER_WHOLE_RANGE.iter().any(|start| name.starts_with(start)));
        Ok(Arc::new(Self { api, endpoint, query, step, indivisible }))
    }

    /// The query with times for `start()` and `end()`, which would otherwise be each chunk's.
    fn pinned(&self, span: Span) -> String {
        let mut query = self.query.clone();
        for function in syntax::functions(&self.query).into_iter().rev() {
            let (time, place) = match (function.name.as_str(), function.bare) {
                ("start", Some(place)) => (span.start, place),
                ("end", Some(place)) => (span.end, place),
                _ => continue,
            };
            let millis = time / MILLISECOND;
            query.replace_range(place, &format!("{}.{:03} ", millis / 1000, millis % 1000));
        }
        query
    }
}

impl Query for Metrics {
    fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    fn columns(&self) -> Vec<Field> {
        let mut columns = vec![("event_time", Type::Time.arrow())];
        let is_prometheus = self.api == Api::Prometheus;
        columns.extend(is_prometheus.then(|| ("name", Type::Text.arrow())));
        columns.extend([("value", Type::Float.arrow()), ("labels", Type::Tags.arrow())]);
        columns.extend(is_prometheus.then(|| ("histogram", histogram::data_type())));
        columns.into_iter().map(|(name, holds)| Field::new(name, holds, true)).collect()
    }

    fn step(&self) -> Option<i64> {
        Some(self.step)
    }

    fn needs_whole_range(&self) -> Option<String> {
        let mut called = syntax::functions(&self.query).into_iter().map(|function| function.name);
        self.indivisible.clone().or_else(|| called.find(|name| name == "start" || name == "end"))
    }

    fn read(self: Arc<Self>, span: Span, selection: Arc<Selection>, limit: Option<usize>) -> Pieces {
        let next = match self.api {
            Api::Prometheus => span.start - span.start % MILLISECOND,
            // Loki moves both ends outwards to multiples of the step, so that chunks would overlap.
            Api::Loki => span.start.saturating_add((-span.start).rem_euclid(self.step)),
        };
        let points = match (&self.indivisible, limit) {
            (Some(_), _) => i64::MAX,
            (None, Some(limit)) => limit.clamp(1, FIRST_POINTS as usize) as i64,
            (None, None) => FIRST_POINTS,
        };
        let query = self.pinned(span);
        let chunks =
            Chunks { metrics: self, query, selection, next, end: span.end, points, most: MOST_POINTS };
        pages((next <= span.end).then_some(chunks))
    }
}

struct Chunks {
    metrics: Arc<Metrics>,
    query: String,
    selection: Arc<Selection>,
    /// The time of the first point that is left.
    next: i64,
    end: i64,
    /// How many points of each series to ask for, and the most that the server is thought to allow.
    points: i64,
    most: i64,
}

#[async_trait]
impl Pager for Chunks {
    async fn fetch(&mut self) -> Result<Bytes> {
        let Metrics { api, endpoint, step, indivisible, .. } = &*self.metrics;
        // VictoriaMetrics passes times through a float and rounds down, which can lose a millisecond.
        let (path, nudge) = match api {
            Api::Prometheus => ("/api/v1/query_range", MILLISECOND / 4),
            Api::Loki => ("/loki/api/v1/query_range", 0),
        };
        loop {
            self.points = self.points.min((self.end - self.next) / step + 1);
            let [start, end] = [self.next, self.next + (self.points - 1) * step]
                .map(|time| rfc3339(time.saturating_add(nudge)));
            let step = format!("{}ms", step / MILLISECOND);
            let mut form = vec![("query", &*self.query), ("start", &start), ("end", &end), ("step", &step)];
            // Without it, VictoriaMetrics moves 50 points or more to multiples of the step.
            form.extend((*api == Api::Prometheus).then_some(("nocache", "1")));
            let can_shrink = self.points > 1 && indivisible.is_none();
            let most_bytes = if can_shrink { LARGE_REPLY } else { LARGEST_REPLY };
            match reply::ask(endpoint, path, &form, most_bytes).await? {
                Answer::TooLarge if can_shrink => self.points = (self.points / GROWTH).max(1),
                Answer::Refused(error) if can_shrink && is_too_much(&error.to_string()) => {
                    self.points /= 2;
                    self.most = self.points;
                }
                answer => return answer.body(endpoint),
            }
        }
    }

    fn decode(mut self, text: &str, go_on: impl FnOnce(Self)) -> Result<(Rows, Option<i64>)> {
        let (metrics, selection) = (Arc::clone(&self.metrics), Arc::clone(&self.selection));
        let next = self.next.saturating_add(self.points.saturating_mul(metrics.step));
        if next <= self.end && next < i64::MAX {
            let fitting = self.points * CHUNK_BYTES / (text.len() as i64).max(1);
            self.points = fitting.min(self.points * GROWTH).clamp(1, self.most);
            go_on(Self { next, ..self });
        }
        Ok((Matrix::decode(&metrics.endpoint, text)?.rows(&selection)?, Some(next)))
    }
}

fn is_too_much(message: &str) -> bool {
    TOO_MUCH.iter().any(|words| message.contains(words))
}
