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
    let (mut measured, mut pairs, mut found) = (Vec::new(), Vec::new(), Numbers::default());
    for (index, (key, value)) in members.iter().enumerate() {
        match main {
            Some(main) if main == index => measured.push((None, quantity(*value)?)),
            None if value.kind() == Kind::Number => measured.push((Some(key.to_string()), quantity(*value)?)),
            None => {
                numbers(key, *value, &mut found);
                pairs.push((&**key, *value));
            }
            Some(_) => pairs.push((&**key, *value)),
        }
    }
    for (field, value) in found.fields {
        measured.push((Some(field), quantity(value)?));
    }
    if measured.is_empty() {
        if found.in_list {
            return Err("the CloudEvent's only numbers are in a list; give its data a `quantity`".into());
        }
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

/// The numbers that are written as text or lie deeper in the data.
#[derive(Default)]
struct Numbers<'a> {
    fields: Vec<(String, Json<'a>)>,
    in_list: bool,
}

fn numbers<'a>(path: &str, value: Json<'a>, found: &mut Numbers<'a>) {
    let key = path.rsplit('.').next().unwrap_or(path);
    let is_label =
        matches!(key, "id" | "ids" | "project") || ["_id", "Id", "_ids"].iter().any(|end| key.ends_with(end));
    let is_padded = matches!(value.written().as_bytes(), [b'0', b'0'..=b'9', ..] | [b'+', ..]);
    match value.kind() {
        _ if is_label || is_padded => {}
        Kind::Object => {
            value.each_member(|key, value| numbers(&format!("{path}.{}", key.text()), value, found))
        }
        Kind::Array => {
            let before = found.fields.len();
            value.items().into_iter().for_each(|item| numbers(path, item, found));
            found.in_list |= found.fields.drain(before..).count() > 0;
        }
        Kind::Number => found.fields.push((path.to_owned(), value)),
        // A hash such as `12e4` is no number.
        Kind::Text if !value.written().contains(['e', 'E']) && money::parse(value.written()).is_some() => {
            found.fields.push((path.to_owned(), value));
        }
        _ => {}
    }
}

pub fn quantity(value: Json) -> Result<i128, Fault> {
    match money::parse(value.written()) {
        Some(..0) => Err("the quantity is negative".into()),
        Some(units) => Ok(units),
        None => Err("the quantity is too large or not a number".into()),
    }
}
