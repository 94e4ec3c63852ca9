//! The `prometheus` sink: appended rows as samples, and a table that is revised as its current values.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use arrow::array::{Array, AsArray, Float64Array, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Schema};
use async_trait::async_trait;
use futures::TryStreamExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weir_engine::config::{Duration, OneOrMany};
use weir_engine::output::cell_texts;
use weir_engine::{Delivery, Edge, Error, Outflow, Problem, Result, Sink, SinkConfig, Takes};

use super::remote_write::{self, REQUEST_SAMPLES, Receiver, STALE, Sample, bits};
use crate::repeats::{read_notes, write_notes};
use crate::series::outgoing::{self, Labeller, Labels, Refusals, column, field};
use crate::series::syntax::legal;
use crate::series::{MILLISECOND, NAME_LABEL, now};

/// Past either, VictoriaMetrics cuts labels or drops the series, and still reports success.
const MOST_LABELS: usize = 30;
const LONGEST_LABEL: usize = 4096;
const MOST_CURRENT_SERIES: usize = 1_000_000;
/// A query sees a sample for five minutes, which leaves room for one delivery to fail.
const LONGEST_PAUSE: std::time::Duration = std::time::Duration::from_secs(120);

/// Sends metrics by remote write. Appended rows become samples at their own times. Of a table that is updated or replaced, the current values are sent again and again.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PrometheusSink {
    /// A `prometheus` connection of `weir.yaml`.
    connection: String,
    /// Each metric's name, and the column of its values. Without it, the columns `name` and `value` say both.
    #[serde(default)]
    metrics: BTreeMap<String, String>,
    /// The columns that become labels. A map gives all its entries. The default is the map `labels`.
    labels: Option<OneOrMany<String>>,
    /// Labels that every series gets.
    #[serde(default)]
    constant_labels: BTreeMap<String, String>,
    /// For appended rows: the column of their times. The default is `event_time`.
    time: Option<String>,
    /// For current values: how often a followed pipeline sends them. The default is 15s, and the most is 2m.
    every: Option<Duration>,
    /// Where the server takes writes. The default is `/api/v1/write`.
    path: Option<String>,
    /// Whether to go on, with a warning, when samples are refused. Otherwise the sink keeps them and stops.
    #[serde(default)]
    skip_refused: bool,
}

impl SinkConfig for PrometheusSink {
    const TYPE: &'static str = "prometheus";

    fn build(self, input: Outflow<'_>) -> Result<Arc<dyn Sink>> {
        let mistake = |key, message: &str, help| Err(Problem::new(message).under(key).help(help).into());
        let mode = match (input.edge, self.time, self.every) {
            (Edge::Ledger, ..) => {
                return mistake(
                    "input",
                    "a ledger's entries and reversals are not samples",
                    "add them up in a `window`",
                );
            }
            (Edge::Append, _, Some(_)) => {
                return mistake(
                    "every",
                    "appended rows are sent once",
                    "`every` is for a table that is revised",
                );
            }
            (Edge::Append, time, None) => match outgoing::time_column(&input.schema, time)? {
                Some(time) => Mode::Samples { time },
                None => {
                    return mistake(
                        "time",
                        "the table has no `event_time`",
                        "name its column of times with `time`",
                    );
                }
            },
            (_, Some(_), _) => {
                let message = "this table is revised, and a sample cannot be, so its values are sent with the clock's time";
                return mistake(
                    "time",
                    message,
                    "for samples at their own times, give a window `emit: final`",
                );
            }
            (_, None, Some(every)) if every.0.is_zero() || every.0 > LONGEST_PAUSE => {
                return mistake(
                    "every",
                    "it must be above zero and at most 2m",
                    "a query sees a sample for only 5m",
                );
            }
            (_, None, every) => Mode::Current {
                every: every.map_or(std::time::Duration::from_secs(15), |every| every.0),
                last_stamp: AtomicI64::new(0),
            },
        };
        check_metrics(&input.schema, &self.metrics)?;
        Ok(Arc::new(Exporter {
            receiver: Receiver {
                endpoint: super::connect(input.engine, &self.connection)?,
                path: self.path.unwrap_or_else(|| "/api/v1/write".to_owned()),
            },
            labeller: Labeller::new(&input.schema, "labels", self.labels, self.constant_labels)?,
            metrics: self.metrics,
            skips: self.skip_refused,
            mode,
        }))
    }
}

fn check_metrics(schema: &Schema, metrics: &BTreeMap<String, String>) -> Result<()> {
    let mistake = |message: String| Problem::new(message).under("metrics");
    if metrics.is_empty() && ["name", "value"].iter().any(|name| schema.column_with_name(name).is_none()) {
        let problem = mistake("the table lacks the columns `name` and `value`".into());
        return Err(problem
            .help("name each metric and its column, as in `metrics: {llm_spend: cost}`")
            .into());
    }
    if let Some(name) = metrics.keys().find(|name| legal(name, "_:") != **name) {
        let problem = mistake(format!("`{name}` cannot be a metric's name"));
        return Err(problem.help(format!("try `{}`", legal(name, "_:"))).into());
    }
    for name in metrics.values().map(String::as_str).chain(metrics.is_empty().then_some("value")) {
        let holds = field(schema, "metrics", name)?.data_type();
        if !holds.is_numeric() && *holds != DataType::Boolean {
            return Err(mistake(format!("`{name}` does not hold numbers")).into());
        }
    }
    Ok(())
}

enum Mode {
    Samples { time: String },
    Current { every: std::time::Duration, last_stamp: AtomicI64 },
}

struct Exporter {
    receiver: Receiver,
    metrics: BTreeMap<String, String>,
    labeller: Labeller,
    skips: bool,
    mode: Mode,
}

/// A row's number in its batch, with a series and its value or why there can be none.
type Reading = (usize, Result<(Labels, f64), String>);

/// How many of a delivery's readings, in order of time, are dealt with.
#[derive(Default, Serialize, Deserialize)]
struct Progress {
    delivery: String,
    done: u64,
}

/// The series that may not have been ended.
#[derive(Default, Serialize, Deserialize)]
struct Standing {
    series: BTreeSet<Arc<Labels>>,
}

fn floats(array: &dyn Array) -> Result<Float64Array> {
    // Through text, since Arrow's own division can miss the float that is nearest to a decimal.
    let floats = match array.data_type().is_decimal() {
        true => cast(&cast(array, &DataType::Utf8)?, &DataType::Float64)?,
        false => cast(array, &DataType::Float64)?,
    };
    Ok(floats.as_primitive().clone())
}

fn series(name: Option<&str>, mut labels: Labels) -> Result<Labels, String> {
    let name = legal(name.filter(|name| !name.is_empty()).ok_or("a row has no metric's name")?, "_:");
    labels.push((NAME_LABEL.to_owned(), name.clone()));
    let labels = outgoing::settled(labels)?;
    if labels.len() > MOST_LABELS {
        return Err(format!("a series of `{name}` has more than {MOST_LABELS} labels, its name included"));
    }
    match labels.iter().find(|(_, value)| value.len() > LONGEST_LABEL) {
        Some((label, _)) => {
            Err(format!("the label `{label}` of `{name}` is longer than {LONGEST_LABEL} bytes"))
        }
        None => Ok(labels),
    }
}

impl Exporter {
    /// A null is no value, so it gives no reading.
    fn readings(&self, batch: &RecordBatch) -> Result<Vec<Reading>> {
        let mut metrics = Vec::new();
        for (name, values) in &self.metrics {
            metrics.push((Some(name.as_str()), floats(column(batch, values)?)?));
        }
        let (mut names, mut histograms) = (Vec::new(), None);
        if self.metrics.is_empty() {
            metrics.push((None, floats(column(batch, "value")?)?));
            names = cell_texts(column(batch, "name")?)?;
            histograms = batch.column_by_name("histogram");
        }
        let mut readings = Vec::new();
        for (row, labels) in self.labeller.of(batch)?.into_iter().enumerate() {
            for (name, values) in &metrics {
                if values.is_valid(row) {
                    let series = series(name.or_else(|| names[row].as_deref()), labels.clone());
                    readings
                        .push((row, series.map(|series| (series, f64::from_bits(bits(values.value(row)))))));
                } else if histograms.is_some_and(|histograms| histograms.is_valid(row)) {
                    readings.push((
                        row,
                        Err("a row holds a native histogram, which this sink does not write".into()),
                    ));
                }
            }
        }
        Ok(readings)
    }

    async fn send_samples(&self, delivery: Delivery, time: &str, refusals: &mut Refusals) -> Result<()> {
        let (identity, saved) =
            (outgoing::identity(&delivery), read_notes::<Progress>(&delivery.notes)?.unwrap_or_default());
        let done_before = if saved.delivery == identity { saved.done } else { 0 };
        let mut progress = Progress { delivery: identity, done: 0 };
        let mut batches = outgoing::in_time_order(delivery.rows, Some(time)).await?;
        let (mut samples, mut instant) = (Vec::new(), Instant::default());
        while let Some(batch) = batches.try_next().await? {
            let times = outgoing::times(&batch, time)?;
            for (row, reading) in self.readings(&batch)? {
                let millis = times.is_valid(row).then(|| times.value(row).div_euclid(MILLISECOND));
                progress.done += 1;
                match reading.and_then(|(series, value)| instant.admit(series, millis, value)) {
                    _ if progress.done <= done_before => {}
                    Ok(sample) => samples.extend(sample),
                    Err(cause) => refusals.add(1, cause)?,
                }
                if samples.len() == REQUEST_SAMPLES {
                    self.receiver.store(std::mem::take(&mut samples), refusals).await?;
                    write_notes(&delivery.notes, &progress).await?;
                }
            }
        }
        self.receiver.store(samples, refusals).await?;
        write_notes(&delivery.notes, &progress).await
    }

    /// A repeat is only a later sample of the same values, so it needs no care.
    async fn send_current(
        &self,
        delivery: Delivery,
        last_stamp: &AtomicI64,
        refusals: &mut Refusals,
    ) -> Result<()> {
        let mut current = BTreeMap::new();
        let mut batches = delivery.rows.execute_stream().await?;
        while let Some(batch) = batches.try_next().await? {
            for (_, reading) in self.readings(&batch)? {
                match reading {
                    Ok((series, _)) if current.contains_key(&series) => {
                        return Err(Error::Refused(format!(
                            "two rows give `{}` the same labels; add the columns that tell them apart to `labels`, \
                             such as a window's `window_start`",
                            remote_write::name(&series)
                        )));
                    }
                    Ok((series, value)) => drop(current.insert(Arc::new(series), value)),
                    Err(cause) => refusals.add(1, cause)?,
                }
            }
            if current.len() > MOST_CURRENT_SERIES {
                return Err(Error::Refused(format!(
                    "the table gives more than {MOST_CURRENT_SERIES} series"
                )));
            }
        }
        let mut standing: Standing = read_notes(&delivery.notes)?.unwrap_or_default();
        let known = standing.series.len();
        standing.series.extend(current.keys().cloned());
        if standing.series.len() > known {
            write_notes(&delivery.notes, &standing).await?;
        }
        let millis = (now() / MILLISECOND).max(last_stamp.load(Ordering::Relaxed) + 1);
        last_stamp.store(millis, Ordering::Relaxed);
        let sample = |series: &Arc<Labels>| Sample {
            series: Arc::clone(series),
            millis,
            value: current.get(series).copied().unwrap_or(STALE),
        };
        for samples in standing.series.iter().map(sample).collect::<Vec<_>>().chunks(REQUEST_SAMPLES) {
            self.receiver.store(samples.to_vec(), refusals).await?;
        }
        if standing.series.len() > current.len() {
            write_notes(&delivery.notes, &Standing { series: current.into_keys().collect() }).await?;
        }
        Ok(())
    }
}

/// The samples of the newest millisecond. Of two for one series in a request, Prometheus drops the
/// second and reports success.
#[derive(Default)]
struct Instant {
    millis: i64,
    values: HashMap<Arc<Labels>, f64>,
}

impl Instant {
    /// `None` for a sample that repeats another.
    fn admit(&mut self, series: Labels, millis: Option<i64>, value: f64) -> Result<Option<Sample>, String> {
        let millis =
            millis.ok_or_else(|| format!("a row of `{}` has no time", remote_write::name(&series)))?;
        if millis != self.millis {
            *self = Self { millis, values: HashMap::new() };
        }
        let sample = Sample { series: Arc::new(series), millis, value };
        match self.values.get(&sample.series) {
            Some(earlier) if bits(*earlier) == bits(value) => Ok(None),
            Some(_) => {
                Err(format!("two rows with the same labels give different values to {}", sample.describe()))
            }
            None => {
                self.values.insert(Arc::clone(&sample.series), value);
                Ok(Some(sample))
            }
        }
    }
}

#[async_trait]
impl Sink for Exporter {
    /// With other labels it is the same destination: earlier samples are not sent again, and the old
    /// series of current values are ended.
    fn fingerprint(&self) -> String {
        let Receiver { endpoint, path } = &self.receiver;
        let current = self.repeats().then(|| Vec::from_iter(self.metrics.keys()));
        format!("{}{path} {current:?}", endpoint.fingerprint())
    }

    fn takes(&self) -> Takes {
        if self.repeats() { Takes::WholeTable } else { Takes::Appends }
    }

    fn pause(&self) -> Option<std::time::Duration> {
        match self.mode {
            Mode::Samples { .. } => None,
            Mode::Current { every, .. } => Some(every),
        }
    }

    fn repeats(&self) -> bool {
        self.pause().is_some()
    }

    async fn publish(&self, delivery: Delivery) -> Result<()> {
        let mut refusals = Refusals::new(&delivery, "samples", self.skips);
        match &self.mode {
            Mode::Samples { time } => self.send_samples(delivery, time, &mut refusals).await,
            Mode::Current { last_stamp, .. } => self.send_current(delivery, last_stamp, &mut refusals).await,
        }
    }
}
