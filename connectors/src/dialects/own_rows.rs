//! Rows of the event tables and of `usage`, as a sink writes them in JSON.

use weir_engine::events::id_scope::{GLOBAL, SOURCE};
use weir_engine::events::{EventTable, kind};
use weir_engine::money;

use super::record::Record;
use super::rows::{Call, Labels, Rows, Tags, ToolOutput, UsageEvent, precedence};
use super::tokens::{Media, Tokens};
use super::{Fault, Outcome, cloud_events, names, usage};
use crate::json::Json;

const DIALECT: &str = "table";
pub const LEDGER: &str = "these are a ledger's rows, which include replaced entries and their reversals; read its standing entries";
pub const NOT_ONE_CALL: &str =
    "is not 1, so the row is a sum of calls or a reversal, and cannot be priced as a call";

type Add = fn(&Row, Labels, &mut Rows) -> Result<(), Fault>;

struct Row<'a>(Vec<(&'a str, Json<'a>)>);

impl<'a> Row<'a> {
    fn has(&self, names: &[&str]) -> bool {
        names.iter().all(|name| self.0.iter().any(|(key, _)| key == name))
    }

    fn get(&self, name: &str) -> Json<'a> {
        self.0.iter().find(|(key, _)| *key == name).map_or(Json::NULL, |(_, value)| *value)
    }

    fn count(&self, name: &str) -> Result<Option<i64>, Fault> {
        let value = Some(self.get(name)).filter(|value| !value.is_null());
        value.map(usage::count).transpose().map_err(|cause| Fault(format!("`{name}`: {cause}")))
    }
}

/// The keys that make a record a row of `table`.
fn row_keys(table: EventTable) -> &'static [&'static str] {
    match table {
        EventTable::ModelCalls => &["model", "input_tokens", "output_tokens", "cache_write_1h_tokens"],
        EventTable::UsageEvents => &["event_id", "event_source", "meter", "quantity"],
        EventTable::ToolOutputs => &["tool_call_id", "tool", "output", "dialect"],
        EventTable::Spans | EventTable::Logs | EventTable::Metrics => &[],
    }
}

/// JSON members, each with its comma, that make an object a row of `table` and say nothing more.
pub fn implied_members(table: EventTable, is_given: impl Fn(&str) -> bool) -> String {
    let blank = |key: &str| match key {
        // A record is first told by these, and there a null counts as absent.
        "cache_write_1h_tokens" => "0",
        "dialect" => "\"\"",
        _ => "null",
    };
    let missing = row_keys(table).iter().filter(|key| !is_given(key));
    missing.map(|key| format!("\"{key}\":{},", blank(key))).collect()
}

/// `None` if the record only shares a key with such rows.
pub fn decode(record: &Record, rows: &mut Rows) -> Option<Result<Outcome, Fault>> {
    let mut row = Row(Vec::new());
    record.whole.each_member(|key, value| row.0.push((key.written(), value)));
    let (table, add): (_, Add) = if row.has(row_keys(EventTable::ModelCalls)) {
        (EventTable::ModelCalls, call)
    } else if row.has(row_keys(EventTable::UsageEvents)) {
        (EventTable::UsageEvents, usage_event)
    } else if row.has(row_keys(EventTable::ToolOutputs)) {
        (EventTable::ToolOutputs, tool_output)
    } else {
        return None;
    };
    if !rows.wants(table) {
        return Some(Ok(rows.outcome()));
    }
    let added = rows.time(record.event_time).and_then(|time| {
        let Record { account, project, session, tags, .. } = *record;
        add(&row, Labels { time, account, project, session, tags: Tags { written: tags, pairs: &[] } }, rows)
    });
    Some(added.map(|()| rows.outcome()))
}

fn call(row: &Row, labels: Labels, rows: &mut Rows) -> Result<(), Fault> {
    if row.has(&["entry", "calls"]) {
        return Err(LEDGER.into());
    }
    if row.count("calls").map_or(true, |calls| calls.is_some_and(|calls| calls != 1)) {
        return Err(Fault(format!("`calls` {NOT_ONE_CALL}")));
    }
    let id = row.get("call_id");
    let stated = [GLOBAL, SOURCE].into_iter().find(|scope| *scope == row.get("id_scope").written());
    let provider = names::provider(row.get("provider")).or(rows.settings.provider.as_deref().map(Into::into));
    let id_scope = stated.filter(|_| !id.is_blank()).or(names::response_scope(id, provider.as_deref()));
    let cost = row.get("stated_cost").filled().map(|cost| money::parse(&cost));
    let [trace, span, parent, messages, tools, response] =
        ["trace_id", "span_id", "parent_span_id", "messages", "tools", "response"]
            .map(|name| row.get(name).filled());
    let (messages, tools) = (messages.unwrap_or("null".into()), tools.unwrap_or("null".into()));
    let request = format!(r#"{{"messages":{messages},"tools":{tools}}}"#);
    let kinds = [kind::SPAN, kind::LINK, kind::SNAPSHOT];
    rows.call(&Call {
        id: id_scope.map_or(Json::NULL, |_| id),
        id_scope,
        labels,
        provider,
        model: names::model(row.get("model")),
        tier: names::tier(row.get("service_tier")),
        region: names::region(row.get("region")),
        latency_ms: row.count("latency_ms")?,
        tokens: tokens(row)?,
        web_searches: row.count("web_searches")?.unwrap_or(0),
        file_searches: row.count("file_searches")?.unwrap_or(0),
        stated_cost: cost.map(|cost| cost.ok_or("`stated_cost` is not a number")).transpose()?,
        dialect: DIALECT,
        precedence: row.count("precedence")?.unwrap_or(precedence::GATEWAY),
        kind: kinds.into_iter().find(|kind| *kind == row.get("kind").written()).unwrap_or(kind::CALL),
        trace: trace.as_deref(),
        span: span.as_deref(),
        parent: parent.as_deref(),
        request: Json::parse(&request).unwrap_or_default(),
        response: response.as_deref().and_then(|text| Json::parse(text).ok()).unwrap_or_default(),
    });
    Ok(())
}

fn tokens(row: &Row) -> Result<Option<Tokens>, Fault> {
    let count = |name: &str| row.count(name).map(Option::unwrap_or_default);
    let (cache_read, cache_write) = (count("cache_read_tokens")?, count("cache_write_tokens")?);
    let (input, output) = match (row.count("input_tokens")?, row.count("output_tokens")?) {
        (Some(input), Some(output)) => (input, output),
        (None, None) if cache_read + cache_write + count("total_tokens")? == 0 => return Ok(None),
        (None, _) => return Err("`input_tokens` is null beside other counts".into()),
        (_, None) => return Err("`output_tokens` is null beside other counts".into()),
    };
    let media = |[audio, image, video]: [&str; 3]| -> Result<Media, Fault> {
        Ok(Media { audio: count(audio)?, image: count(image)?, video: count(video)? })
    };
    let tokens = Tokens {
        input,
        cache_read,
        cache_write,
        output,
        reasoning: count("reasoning_tokens")?,
        cache_write_1h: count("cache_write_1h_tokens")?,
        cache_write_12h: count("cache_write_12h_tokens")?,
        input_media: media(["input_audio_tokens", "input_image_tokens", "input_video_tokens"])?,
        cached_media: media([
            "cache_read_audio_tokens",
            "cache_read_image_tokens",
            "cache_read_video_tokens",
        ])?,
        output_media: media(["output_audio_tokens", "output_image_tokens", "output_video_tokens"])?,
        context: count("context_tokens")?,
    };
    if row.count("total_tokens")?.is_some_and(|total| total != tokens.prompt() + output) {
        return Err("`total_tokens` is not the sum of the buckets".into());
    }
    tokens.check().map(|()| Some(tokens))
}

fn usage_event(row: &Row, labels: Labels, rows: &mut Rows) -> Result<(), Fault> {
    let (id, meter, source) = (row.get("event_id").text(), row.get("meter").text(), row.get("event_source"));
    let quantity = cloud_events::quantity(row.get("quantity"))?;
    rows.usage_event(&UsageEvent { id: &id, source, labels, meter: &meter, quantity });
    Ok(())
}

fn tool_output(row: &Row, labels: Labels, rows: &mut Rows) -> Result<(), Fault> {
    let [id, tool, arguments, output, is_error] =
        ["tool_call_id", "tool", "arguments", "output", "is_error"].map(|name| row.get(name));
    let is_error = is_error.boolean();
    rows.tool_output(&ToolOutput { id, labels, tool, arguments, output, is_error, dialect: DIALECT });
    Ok(())
}
