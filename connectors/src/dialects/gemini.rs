//! What is particular to Gemini and Vertex: grounding with Google Search.

use super::record::{Record, mark};
use crate::json::{Cursor, Step};

#[inline(never)]
pub fn read_candidates<'a>(record: &mut Record<'a>, cursor: &mut Cursor<'a>) -> Step {
    record.marks |= mark::CANDIDATES;
    cursor.array(|cursor| {
        cursor.object(|cursor, key| {
            let value = cursor.value()?;
            if matches!(key, "groundingMetadata" | "grounding_metadata") {
                let [camel, snake] = value.fields(["webSearchQueries", "web_search_queries"]);
                record.web_searches +=
                    camel.or(snake).items().iter().filter(|query| !query.is_blank()).count() as i64;
            }
            Ok(())
        })
    })
}

/// Before Gemini 3, a grounded prompt is billed once however many queries it made.
pub fn billed_searches(queries: i64, model: Option<&str>) -> i64 {
    let per_prompt =
        model.is_some_and(|model| model.starts_with("gemini-1.") || model.starts_with("gemini-2."));
    if per_prompt { queries.min(1) } else { queries }
}
