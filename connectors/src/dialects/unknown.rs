//! Records of no known dialect. One that counts tokens must not pass for one that cost nothing.

use weir_engine::events::EventTable;

use super::rows::Rows;
use super::{Fault, Outcome};
use crate::json::{Cursor, Json, Kind, Step};

pub const UNPLACED: &str =
    "the record counts tokens in a form that no dialect knows; describe it with a column mapping (`columns`)";

pub fn decode(record: Json, rows: &Rows) -> Result<Outcome, Fault> {
    match rows.wants(EventTable::ModelCalls) && counts_tokens(record)? {
        true => Err(UNPLACED.into()),
        false => Ok(Outcome::Skipped("not a known dialect")),
    }
}

pub fn counts_tokens(record: Json) -> Result<bool, Fault> {
    let mut found = false;
    if record.is_string() {
        found = mentions_usage(record.written());
    } else if !record.is_null() {
        search(&mut Cursor::new(record.written()), &mut found).map_err(|stop| Fault(stop.describe("")))?;
    }
    Ok(found)
}

fn search(cursor: &mut Cursor, found: &mut bool) -> Step {
    if cursor.peek() == b'[' {
        return cursor.array(|cursor| search(cursor, found));
    }
    cursor.object(|cursor, key| {
        if matches!(cursor.peek(), b'{' | b'[') {
            *found |= key.eq_ignore_ascii_case("tokens") && cursor.peek() == b'{';
            return search(cursor, found);
        }
        let value = cursor.value()?;
        let is_number = value.kind() == Kind::Number || value.written().parse::<u64>().is_ok();
        // Lists of attributes name the count in a value.
        *found |= (is_number && names_a_count(key))
            || (key == "key" && names_a_count(value.written()))
            || (value.kind() == Kind::Escaped && mentions_usage(value.written()));
        Ok(())
    })
}

fn names_a_count(key: &str) -> bool {
    let key = key.to_ascii_lowercase();
    let has = |words: &[&str]| words.iter().any(|word| key.contains(word));
    let counts =
        has(&["input", "output", "prompt", "completion", "total", "tokens_in", "tokens_out", "used"]);
    matches!(&*key, "tokens" | "eval_count")
        || (key.contains("token") && counts && !has(&["max", "limit", "cost", "price"]))
}

/// JSON or a saved stream inside a string.
fn mentions_usage(text: &str) -> bool {
    ["prompt_tokens\\\"", "input_tokens\\\"", "inputTokens\\\"", "promptTokenCount\\\""]
        .iter()
        .any(|key| text.contains(key))
}
