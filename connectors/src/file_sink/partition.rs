//! Hive-style folders, `column=value`, that no value can lead out of.

use std::path::PathBuf;

use arrow::array::RecordBatch;
use arrow::compute::partition;
use arrow::datatypes::Schema;
use weir_engine::output::cell_texts;
use weir_engine::{Problem, Result};
use xxhash_rust::xxh3::xxh3_128;

const NULL: &str = "__HIVE_DEFAULT_PARTITION__";
/// The longest name that common file systems take.
const MAX_NAME_BYTES: usize = 255;
/// `~` and 32 hexadecimal digits.
const DIGEST_BYTES: usize = 33;

pub(super) fn check(columns: &[String], schema: &Schema) -> Vec<Problem> {
    let problems = columns.iter().enumerate().filter_map(|(index, name)| {
        let problem = match schema.field_with_name(name) {
            Err(_) => Problem::new(format!("the input has no column `{name}`"))
                .suggest(name, schema.fields().iter().map(|field| field.name())),
            Ok(field) if field.data_type().is_nested() => {
                Problem::new(format!("`{name}` holds several values, so it cannot name a folder"))
                    .help("select one in a `sql` step, as in `tags['team'] as team`")
            }
            Ok(_) if columns[..index].contains(name) => Problem::new(format!("`{name}` is listed twice")),
            Ok(_) => return None,
        };
        Some(problem.under(index).under("partition_by"))
    });
    problems.collect()
}

/// Cuts a batch into runs of rows that share a folder.
pub(super) fn split(batch: &RecordBatch, columns: &[String]) -> Result<Vec<(PathBuf, RecordBatch)>> {
    if batch.num_rows() == 0 {
        return Ok(Vec::new());
    }
    if columns.is_empty() {
        return Ok(vec![(PathBuf::new(), batch.clone())]);
    }
    let indexes: Result<Vec<_>, _> = columns.iter().map(|name| batch.schema_ref().index_of(name)).collect();
    let keys = batch.project(&indexes?)?;
    let runs = partition(keys.columns())?.ranges().into_iter().map(|run| {
        let mut folder = PathBuf::new();
        for (column, values) in columns.iter().zip(keys.columns()) {
            let value = cell_texts(&values.slice(run.start, 1))?.pop().flatten();
            folder.push(folder_name(column, value.as_deref()));
        }
        Ok((folder, batch.slice(run.start, run.len())))
    });
    runs.collect()
}

fn folder_name(column: &str, value: Option<&str>) -> String {
    let value = match value {
        None => NULL.to_owned(),
        // Readers take these words for null unless they are spelt another way.
        Some(word) if word == NULL || word.eq_ignore_ascii_case("null") => {
            word.bytes().map(percent).collect()
        }
        Some(text) => escape(text),
    };
    let mut name = format!("{}={value}", escape(column));
    if name.len() > MAX_NAME_BYTES {
        let digest = xxh3_128(name.as_bytes());
        // Cut between whole characters, so that what is left still decodes.
        let keep = MAX_NAME_BYTES - DIGEST_BYTES;
        let splits_escape = |end: usize| name[..end].rfind('%').is_some_and(|at| at + 3 > end);
        let splits_character =
            |end: usize| ["%8", "%9", "%A", "%B"].iter().any(|s| name[end..].starts_with(s));
        name.truncate(
            (0..=keep).rev().find(|end| !splits_escape(*end) && !splits_character(*end)).unwrap_or(0),
        );
        name.push_str(&format!("~{digest:032x}"));
    }
    name
}

fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for byte in text.bytes() {
        match byte {
            b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'-' | b'_' | b'.' => escaped.push(byte.into()),
            other => escaped.push_str(&percent(other)),
        }
    }
    escaped
}

fn percent(byte: u8) -> String {
    format!("%{byte:02X}")
}
