//! LiteLLM's standard logging payloads and spend-log rows.

use weir_engine::events::EventTable;

use super::body::{self, Api};
use super::record::Record;
use super::rows::{Call, Labels, Rows, Tags, precedence};
use super::usage::{Count, Usage};
use super::{Fault, Outcome, names, tools};
use crate::json::Json;

const DIALECT: &str = "litellm";

pub fn recognises(log: &Record) -> bool {
    !log.whole.get("startTime").is_null()
}

pub fn decode(log: &Record, rows: &mut Rows) -> Result<Outcome, Fault> {
    #[rustfmt::skip]
    let [
        request_id, status, cache_hit, provider, address, started, ended, prompt, completion, total,
        end_user, team, user, group, metadata, tags, response,
    ] = log.whole.fields([
        "request_id", "status", "cache_hit", "custom_llm_provider", "api_base", "startTime", "endTime",
        "prompt_tokens", "completion_tokens", "total_tokens", "end_user", "team_id", "user", "model_group",
        "metadata", "request_tags", "response",
    ]);
    // Spend logs keep these as JSON inside a string.
    let texts = [metadata, tags, response].map(Json::text);
    let [metadata, tags, response] = texts.each_ref().map(|text| Json::parse(text).unwrap_or_default());
    let [detail, key_team, key_user, organisation, key_alias] = metadata.fields([
        "usage_object",
        "user_api_key_team_id",
        "user_api_key_user_id",
        "user_api_key_org_id",
        "user_api_key_alias",
    ]);
    let (team, user) = (key_team.or(team), key_user.or(user));
    let pairs =
        [("team", team), ("user", user), ("org", organisation), ("key", key_alias), ("model_group", group)];
    let labels = Labels {
        time: rows.time(started)?,
        account: log.account.or(end_user).or(team).or(user).or(organisation),
        project: log.project,
        session: log.session,
        tags: Tags { written: tags, pairs: &pairs },
    };
    match rows.settings.table {
        EventTable::ModelCalls => {}
        EventTable::ToolOutputs => return Ok(tools::from_request(log.whole, labels, DIALECT, rows)),
        _ => return Ok(rows.outcome()),
    }
    if cache_hit.boolean() == Some(true) {
        return Ok(Outcome::Skipped("answered from the gateway's cache"));
    }

    let mut body = Record::of(response)?;
    let counts = |usage: &Usage| {
        [Count::Prompt, Count::Completion, Count::Input, Count::Output]
            .iter()
            .any(|name| usage.get(*name) > 0)
    };
    let detail = Usage::of(detail);
    detail.check()?;
    if counts(&detail) {
        body.usage = detail;
    } else if !counts(&body.usage) {
        body.usage.check()?;
        body.usage = Usage::default();
        body.usage.set(Count::Prompt, prompt);
        body.usage.set(Count::Completion, completion);
        body.usage.set(Count::Total, total);
        body.usage.check()?;
    }
    if !counts(&body.usage) && body.usage.get(Count::Total) == 0 {
        if status.written() == "failure" {
            return Ok(Outcome::Skipped("a failed call without tokens"));
        }
        // LiteLLM writes zeros for what is not billed by the token.
        body.usage = Usage::default();
    }

    // The response's model may have been replaced by the alias that the client asked for.
    let answered = if body.model.written() == group.written() { Json::NULL } else { body.model };
    let model = answered
        .or(log.model)
        .filled()
        .map(|name| names::without_prefix(name, &format!("{}/", provider.text())));
    body.model = model.as_deref().into();
    let id = log.id.or(request_id);
    let host = names::provider_of_address(&address.text()).map(Into::into);
    let mut call = Call {
        id,
        id_scope: names::id_scope(&id.text()),
        labels,
        // `openai` is also LiteLLM's name for any compatible server.
        provider: host.or(names::provider(provider).filter(|name| name != "openai")),
        latency_ms: rows.time(ended).ok().flatten().zip(labels.time).map(|(end, start)| (end - start) / 1000),
        precedence: precedence::GATEWAY,
        request: log.whole,
        ..Call::new(DIALECT)
    };
    let api = Api::of(&body).filter(|api| *api != Api::Failure).unwrap_or(Api::Chat);
    body::decode(api, &body, &mut call, rows)
}
