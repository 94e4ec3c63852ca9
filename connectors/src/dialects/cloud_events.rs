//! CloudEvents in the JSON format, as usage of anything that is not a model call.

use weir_engine::events::EventTable;
use weir_engine::money;

use super::record::Record;
use super::rows::{Labels, Rows, Tags, UsageEvent};
use super::{Fault, Outcome};
use crate::json::{Json, Kind};

pub fn decode(event: &Record, rows: &mut Rows) -> Result<Outcome, Fault> {
    if !rows.wants(EventTable::UsageEvents) {
        return Ok(Outcome::Skipped("a usage event"));
    }
    let [source, subject, time, data, binary] =
        event.whole.fields(["source", "subject", "time", "data", "data_base64"]);
    for (name, value) in [("id", event.id), ("source", source), ("type", event.kind)] {
        if value.is_blank() {
            return Err(Fault(format!("the CloudEvent has no `{name}`")));
        }
    }
    if !binary.is_null() || data.kind() == Kind::Array {
        return Err("the CloudEvent's data is neither a JSON object nor a number".into());
    }
    let mut members = Vec::new();
    data.each_member(|key, value| members.push((key.text(), value)));
    let named = |name: &str| members.iter().position(|(key, _)| key == name);
    let main = named("quantity").or_else(|| named("value"));
    let (mut measured, mut pairs) = (Vec::new(), Vec::new());
    for (index, (key, value)) in members.iter().enumerate() {
        match main {
            Some(main) if main == index => measured.push((None, quantity(*value)?)),
            None if value.kind() == Kind::Number => measured.push((Some(key), quantity(*value)?)),
            _ => pairs.push((&**key, *value)),
        }
    }
    if measured.is_empty() {
        let is_occurrence = matches!(data.kind(), Kind::Null | Kind::Object);
        measured.push((None, if is_occurrence { money::ONE } else { quantity(data)? }));
    }
    let labels = Labels {
        time: rows.time(time)?,
        account: subject.or(event.account),
        project: event.project.or(data.get("project")),
        tags: Tags { written: event.tags, pairs: &pairs },
        ..Labels::default()
    };
    let (id, meter) = (event.id.text(), event.kind.text());
    for (field, quantity) in measured {
        let (id, meter) = match field {
            Some(field) => (format!("{id}#{field}"), format!("{meter}.{field}")),
            None => (id.to_string(), meter.to_string()),
        };
        rows.usage_event(&UsageEvent { id: &id, source, labels, meter: &meter, quantity });
    }
    Ok(rows.outcome())
}

fn quantity(value: Json) -> Result<i128, Fault> {
    match money::parse(value.written()) {
        Some(..0) => Err("the quantity is negative".into()),
        Some(units) => Ok(units),
        None => Err("the quantity is too large or not a number".into()),
    }
}
