//! Confines the rows that an account's token sent to that account, whatever they say of themselves.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, StringViewArray};
use arrow::compute::{cast, nullif};
use arrow::datatypes::DataType;
use weir_engine::Result;
use weir_engine::events::{EventTable, id_scope};
use weir_engine::grants::ACCOUNT;

use super::rows::assemble;

/// `accounts` has each row's stamp, if it has one.
pub fn apply(
    batch: &RecordBatch,
    events: Option<EventTable>,
    accounts: &[Option<&str>],
) -> Result<RecordBatch> {
    let rewrite = |column: &ArrayRef, stamp: fn(&str, Option<&str>) -> Option<String>| -> Result<ArrayRef> {
        let texts = cast(column, &DataType::Utf8View)?;
        let texts = texts.as_string_view().iter().zip(accounts).map(|(text, account)| match account {
            Some(account) => stamp(account, text),
            None => text.map(str::to_owned),
        });
        Ok(cast(&(Arc::new(texts.collect::<StringViewArray>()) as ArrayRef), column.data_type())?)
    };
    let mut changed = Vec::new();
    for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        let stamped = match (field.name().as_str(), events) {
            (ACCOUNT, _) => rewrite(column, |account, _| Some(account.to_owned()))?,
            // The meter merges such an id only with the same account's.
            ("id_scope", Some(_)) => rewrite(column, |_, scope| scope.map(|_| id_scope::SOURCE.to_owned()))?,
            // A span supersedes others of its trace, and an event is known by its source and id.
            ("trace_id", Some(EventTable::ModelCalls)) => {
                rewrite(column, |account, id| Some(scoped(account, id?)))?
            }
            ("event_source", Some(_)) => {
                rewrite(column, |account, name| Some(scoped(account, name.unwrap_or_default())))?
            }
            // Nobody sets their own cost.
            ("stated_cost", Some(_)) => {
                nullif(column, &BooleanArray::from_iter(accounts.iter().map(Option::is_some)))?
            }
            _ => continue,
        };
        changed.push((field.name(), stamped));
    }
    assemble(batch.schema_ref(), batch.num_rows(), |name| {
        let stamped = changed.iter().find(|(known, _)| *known == name).map(|(_, column)| column);
        stamped.or(batch.column_by_name(name)).cloned()
    })
}

/// The length keeps `a/b` with `c` apart from `a` with `b/c`.
fn scoped(account: &str, name: &str) -> String {
    format!("{}:{account}/{name}", account.len())
}
