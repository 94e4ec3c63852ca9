//! Codex CLI's rollouts: snapshots of a session's running totals, often repeated.

use std::sync::Arc;

use weir_engine::events::{EventTable, id_scope, kind};

use super::record::Record;
use super::rows::{Call, Labels, Rows};
use super::tokens::{Tokens, Writer};
use super::usage::{Count, Usage};
use super::{Context, Fault, NO_CONTEXT, Outcome, names};
use crate::json::Json;

const DIALECT: &str = "codex";

type Counters = [i64; 5];

#[derive(Clone, Default)]
pub struct Session {
    id: Option<Arc<str>>,
    parent: Option<Arc<str>>,
    provider: Option<Arc<str>>,
    directory: Option<Arc<str>>,
    model: Option<Arc<str>>,
    tier: Option<Arc<str>>,
    total: Option<Counters>,
}

pub fn recognises(line: &Record) -> bool {
    !line.payload.is_null()
        && matches!(
            line.kind.written(),
            "session_meta" | "turn_context" | "event_msg" | "response_item" | "compacted"
        )
}

pub fn decode(line: &Record, context: &mut Context, rows: &mut Rows) -> Result<Outcome, Fault> {
    let owned = |value: Json| value.filled().map(Arc::<str>::from);
    let session = &mut context.codex;
    match line.kind.written() {
        "session_meta" => {
            let [id, parent, provider, directory] =
                line.payload.fields(["id", "forked_from_id", "model_provider", "cwd"]);
            let (id, parent, directory) = (owned(id), owned(parent), owned(directory));
            // A fork replays its ancestors' headers before any count; an old one names its parent in no
            // other way. Any other header starts the next of several rollouts joined into one stream.
            let is_replayed = session.id.is_some()
                && session.total.is_none()
                && (session.parent.is_some() || parent.is_none());
            if session.id == id {
                session.parent = session.parent.take().or(parent);
            } else if is_replayed {
                session.parent = session.parent.take().or(id);
            } else {
                let provider = names::provider(provider).map(Arc::from);
                *session = Session { id, parent, provider, directory, ..Session::default() };
            }
        }
        "turn_context" => {
            let [model, directory, tier] = line.payload.fields(["model", "cwd", "service_tier"]);
            session.model = owned(model).or(session.model.take());
            session.directory = owned(directory).or(session.directory.take());
            session.tier = names::tier(tier).map(Arc::from);
        }
        "event_msg" if rows.wants(EventTable::ModelCalls) => {
            let [event, info] = line.payload.fields(["type", "info"]);
            if event.written() == "token_count" && !info.is_null() {
                if context.is_partial && session.id.is_none() {
                    return Err(NO_CONTEXT.into());
                }
                return snapshot(line, info, session, rows);
            }
        }
        "response_item" if rows.wants(EventTable::ToolOutputs) => {
            let labels = labels(line, session, rows)?;
            context.tools.follow(line.payload, labels, DIALECT, rows);
        }
        _ => {}
    }
    Ok(rows.outcome())
}

fn labels<'a>(line: &Record, session: &'a Session, rows: &Rows) -> Result<Labels<'a>, Fault> {
    Ok(Labels {
        time: rows.time(line.timestamp)?,
        project: session.directory.as_deref().into(),
        session: session.id.as_deref().into(),
        ..Labels::default()
    })
}

fn counters(usage: &Usage) -> Result<Counters, Fault> {
    usage.check()?;
    if !usage.is_reported() {
        return Err("a token count lacks its total or its last usage".into());
    }
    Ok([Count::Input, Count::Cached, Count::Output, Count::Reasoning, Count::Total]
        .map(|name| usage.get(name)))
}

fn snapshot(line: &Record, info: Json, session: &mut Session, rows: &mut Rows) -> Result<Outcome, Fault> {
    let [total, last] = info.fields(["total_token_usage", "last_token_usage"]).map(Usage::of);
    let total = counters(&total)?;
    if session.total.replace(total) == Some(total) {
        return Ok(Outcome::Skipped("a repeated snapshot"));
    }
    let step = counters(&last)?;
    // When the context window overflows, Codex moves `total_tokens` alone.
    if step[..4] == [0; 4] {
        return Ok(Outcome::Skipped("a snapshot without a call"));
    }
    let model = session.model.as_deref();
    let provider =
        session.provider.as_deref().filter(|name| *name != "openai").or(rows.settings.provider.as_deref());
    let provider = provider.or(session.provider.as_deref()).or_else(|| names::provider_of_model(model?));
    let spelled = |counters: Counters| counters.map(|count| count.to_string()).join("-");
    let id = session.id.as_ref().map(|id| format!("codex:{id}:{}", spelled(total)));
    let digest = xxhash_rust::xxh3::xxh3_128(format!("{}:{}", spelled(total), spelled(step)).as_bytes());
    rows.call(&Call {
        id: id.as_deref().into(),
        id_scope: id.as_ref().map(|_| id_scope::GLOBAL),
        labels: labels(line, session, rows)?,
        provider: provider.map(Into::into),
        model: model.map(Into::into),
        tier: session.tier.as_deref().map(Into::into),
        tokens: Tokens::reconcile(&last, Writer { provider, model, is_span: false })?,
        kind: kind::SNAPSHOT,
        trace: Some(&format!("{digest:032x}")),
        span: session.id.as_deref(),
        parent: session.parent.as_deref(),
        ..Call::new(DIALECT)
    });
    Ok(rows.outcome())
}
