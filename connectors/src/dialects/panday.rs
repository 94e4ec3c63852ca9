//! Panday's session logs: flat events, of which only `assistant_message` is a call.

use std::sync::Arc;

use weir_engine::events::{EventTable, id_scope};

use super::record::Record;
use super::rows::{Call, Labels, Rows, ToolOutput};
use super::tokens::{Tokens, Writer};
use super::usage::{self, Count};
use super::{Context, Fault, NO_CONTEXT, Outcome, names};
use crate::json::Json;

const DIALECT: &str = "panday";

/// The session and the model of the latest `turn_started`.
pub type Turn = Option<(Arc<str>, Arc<str>)>;

pub fn recognises(line: &Record) -> bool {
    !line.session.is_null() && line.whole.fields(["v", "event"]).iter().all(|field| !field.is_null())
}

pub fn decode(line: &Record, context: &mut Context, rows: &mut Rows) -> Result<Outcome, Fault> {
    let [version, event, sequence, at, id, tool, arguments, output, is_error, reported] = line
        .whole
        .fields(["v", "event", "seq", "at", "call_id", "tool", "args", "output", "is_error", "usage"]);
    if version.written() != "1" {
        return Err("the Panday event is of a version other than 1".into());
    }
    let labels = |rows: &Rows| {
        Ok::<_, Fault>(Labels { time: rows.time(at)?, session: line.session, ..Labels::default() })
    };
    match (event.written(), rows.settings.table) {
        ("turn_started", _) => context.panday = Some((line.session.text().into(), line.model.text().into())),
        ("tool_call", EventTable::ToolOutputs) => context.tools.remember(id, tool, arguments),
        ("tool_result", EventTable::ToolOutputs) => {
            let (labels, output, is_error) = (labels(rows)?, output.get("text"), is_error.boolean());
            context.tools.answer(
                ToolOutput { id, labels, output, is_error, dialect: DIALECT, ..ToolOutput::default() },
                rows,
            );
        }
        ("assistant_message", EventTable::ModelCalls) => {
            let session = line.session.text();
            let requested = match context.panday.as_ref().filter(|turn| *turn.0 == *session) {
                Some(turn) => &turn.1,
                None if context.is_partial => return Err(NO_CONTEXT.into()),
                None => "",
            };
            let (provider, model) = requested.split_once('/').unwrap_or(("", requested));
            let id = format!("{session}:{}", usage::count(sequence)?);
            let otherwise = rows.settings.provider.as_deref().or_else(|| names::provider_of_model(model));
            rows.call(&Call {
                id: id.as_str().into(),
                id_scope: Some(id_scope::SOURCE),
                labels: labels(rows)?,
                provider: names::provider(provider.into()).or(otherwise.map(Into::into)),
                model: names::model(model.into()),
                tokens: tokens(line, reported)?,
                response: line.content,
                ..Call::new(DIALECT)
            });
        }
        _ => {}
    }
    Ok(rows.outcome())
}

/// The input includes the cache, and `cache_write_tokens` are only the five-minute writes.
fn tokens(line: &Record, reported: Json) -> Result<Option<Tokens>, Fault> {
    let mut usage = line.usage.clone();
    usage.set(Count::Written1h, reported.get("cache_write_1h_tokens"));
    if usage.is_reported() {
        usage.raise(Count::Written, usage.get(Count::Written) + usage.get(Count::Written1h));
    }
    Tokens::reconcile(&usage, Writer::default())
}
