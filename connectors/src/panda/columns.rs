//! PanDA's records as rows. A column is its field's name in snake case, and `record` keeps the rest.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringViewArray, TimestampMicrosecondArray};
use arrow::datatypes::{Field, Schema, SchemaRef};
use chrono::{DateTime, NaiveDateTime, Utc};
use serde_json::Value;
use weir_engine::events::Type::{self, Integer, Text, Time};
use weir_engine::{Error, Result};

pub(super) struct Layout {
    noun: &'static str,
    /// Runs of fields of one type. The first field identifies a record.
    fields: &'static [(Type, &'static str)],
    log_url: Option<fn(&Value) -> Option<&str>>,
}

pub(super) static TASKS: Layout = Layout {
    noun: "task",
    fields: &[
        (Integer, "jediTaskID"),
        (Text, "taskName status superStatus userName"),
        (Integer, "reqID"),
        (Time, "creationDate modificationTime startTime endTime"),
        (Text, "prodSourceLabel taskType processingType site nucleus gshare"),
        (Integer, "coreCount ramCount"),
        (Text, "ramUnit"),
        (Integer, "walltime cpuTime nFiles nFilesFinished nFilesFailed pctFinished"),
        (Text, "splitRule errorDialog"),
    ],
    log_url: Some(|task| {
        let dialog = task["errorDialog"].as_str()?;
        let link = &dialog[dialog.to_ascii_lowercase().find("href=")? + "href=".len()..];
        let quote = link.chars().next().filter(|c| matches!(c, '"' | '\''))?;
        Some(link[1..].split_once(quote)?.0)
    }),
};

pub(super) static JOBS: Layout = Layout {
    noun: "job",
    fields: &[
        (Integer, "PandaID jediTaskID"),
        (Text, "jobStatus computingSite prodUserName"),
        (Time, "creationTime startTime endTime modificationTime"),
        (Integer, "attemptNr cpuConsumptionTime maxPSS nEvents"),
        (Text, "transExitCode"),
        (Integer, "pilotErrorCode exeErrorCode supErrorCode ddmErrorCode brokerageErrorCode"),
        (Integer, "jobDispatcherErrorCode taskBufferErrorCode"),
        (Text, "pilotErrorDiag exeErrorDiag supErrorDiag ddmErrorDiag brokerageErrorDiag"),
        (Text, "jobDispatcherErrorDiag taskBufferErrorDiag"),
    ],
    log_url: Some(|job| job["pilotID"].as_str().filter(|id| id.starts_with("http"))?.split('|').next()),
};

pub(super) static SITES: Layout = Layout {
    noun: "site",
    fields: &[
        (Text, "sitename status type cloud pandasite role tier"),
        (Integer, "coreCount maxrss maxtime"),
    ],
    log_url: None,
};

fn snake_case(field: &str) -> String {
    let before = [' '].into_iter().chain(field.chars());
    let spell = |(last, this): (char, char)| {
        (last.is_ascii_lowercase() && this.is_ascii_uppercase())
            .then_some('_')
            .into_iter()
            .chain([this.to_ascii_lowercase()])
    };
    before.zip(field.chars()).flat_map(spell).collect()
}

/// PanDA writes UTC without a zone.
pub(super) fn time(value: &Value) -> Option<DateTime<Utc>> {
    Some(value["__datetime__"].as_str()?.parse::<NaiveDateTime>().ok()?.and_utc())
}

fn integer(value: &Value) -> Option<i64> {
    let whole = || value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64);
    value.as_i64().or_else(whole).or_else(|| value.as_str()?.parse().ok())
}

fn text(value: &Value) -> Option<String> {
    Some(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

impl Layout {
    fn fields(&self) -> impl Iterator<Item = (&'static str, Type)> {
        self.fields.iter().flat_map(|(holds, names)| names.split(' ').map(|name| (name, *holds)))
    }

    pub fn schema(&self) -> SchemaRef {
        let extras = self.log_url.map(|_| "log_url").into_iter().chain(["scope", "record"]);
        let all = self.fields().chain(extras.map(|name| (name, Text)));
        Arc::new(Schema::new(Vec::from_iter(
            all.map(|(name, holds)| Field::new(snake_case(name), holds.arrow(), true)),
        )))
    }

    fn values<T, A>(&self, records: &[Value], field: &str, read: fn(&Value) -> Option<T>) -> Result<A>
    where
        A: FromIterator<Option<T>>,
    {
        let unfit = |record: &Value| {
            let id = &record[self.fields().next().map_or("", |(name, _)| name)];
            Error::Refused(format!(
                "{} {id}: PanDA's `{field}` is not of the type that is expected",
                self.noun
            ))
        };
        let cell = |record: &Value| match &record[field] {
            Value::Null => Ok(None),
            value => read(value).map(Some).ok_or_else(|| unfit(record)),
        };
        records.iter().map(cell).collect()
    }

    pub fn batch(&self, records: &[Value], scope: &str) -> Result<RecordBatch> {
        let mut columns: Vec<ArrayRef> = Vec::new();
        for (field, holds) in self.fields() {
            columns.push(match holds {
                Integer => Arc::new(self.values::<_, Int64Array>(records, field, integer)?),
                Time => {
                    let micros = |value: &Value| Some(time(value)?.timestamp_micros());
                    Arc::new(
                        self.values::<_, TimestampMicrosecondArray>(records, field, micros)?
                            .with_timezone("UTC"),
                    )
                }
                _ => Arc::new(self.values::<_, StringViewArray>(records, field, text)?),
            });
        }
        columns.extend(
            self.log_url.map(|find| Arc::new(StringViewArray::from_iter(records.iter().map(find))) as _),
        );
        columns.push(Arc::new(StringViewArray::from_iter_values(records.iter().map(|_| scope))));
        columns.push(Arc::new(StringViewArray::from_iter_values(records.iter().map(Value::to_string))));
        Ok(RecordBatch::try_new(self.schema(), columns)?)
    }
}
