//! Completes and checks the event columns that a flat table gave.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, StringViewArray};
use arrow::datatypes::Int64Type;
use foldhash::HashMap;
use weir_engine::events::id_scope::GLOBAL;
use weir_engine::events::{BUCKETS, Column, SUBSETS};

use super::cells::Spelling;
use crate::dialects::{NOT_ONE_CALL, id_scope};
use crate::file::rows::Faults;

pub type Columns = HashMap<String, ArrayRef>;

/// Columns that hold the call's id if their value has a provider's shape, the likeliest first.
pub const ID_COLUMNS: [&str; 3] = ["response_id", "id", "request_id"];
/// Columns that say how many calls a row stands for.
pub const CALL_COUNTS: [&str; 6] =
    ["calls", "call_count", "requests", "request_count", "num_requests", "num_model_requests"];

/// Subsets, by the start of their names, and the bucket that holds them.
const PARTS: &[(&str, &str)] = &[
    ("reasoning_", "output_tokens"),
    ("output_", "output_tokens"),
    ("input_", "input_tokens"),
    ("cache_read_", "cache_read_tokens"),
    ("cache_write_", "cache_write_tokens"),
];

pub fn unknown_count(name: &str) -> String {
    format!(
        "`{name}` is empty beside other counts; if a blank cell means 0, write `coalesce(COLUMN, 0)` under `columns`"
    )
}

pub struct Events {
    pub columns: Columns,
    pub rows: usize,
}

impl Events {
    fn texts(&self, name: &str) -> StringViewArray {
        self.columns
            .get(name)
            .map_or_else(|| StringViewArray::new_null(self.rows), |c| c.as_string_view().clone())
    }

    fn counts(&self, name: &str) -> Int64Array {
        let given = self.columns.get(name).map(|column| column.as_primitive::<Int64Type>().clone());
        given.unwrap_or_else(|| Int64Array::new_null(self.rows))
    }

    fn set(&mut self, name: &str, column: impl Array + 'static) {
        self.columns.insert(name.to_owned(), Arc::new(column));
    }

    pub fn fill_text(&mut self, name: &str, default: Option<&str>) {
        self.set(name, self.texts(name).iter().map(|text| text.or(default)).collect::<StringViewArray>());
    }

    pub fn fill_count(&mut self, name: &str, default: i64) {
        self.set(name, Int64Array::from_iter_values(self.counts(name).iter().map(|n| n.unwrap_or(default))));
    }

    pub fn require(&self, names: &[&str], faults: &mut Faults) {
        for name in names {
            let is_missing = |row: &usize| self.columns.get(*name).is_none_or(|column| column.is_null(*row));
            (0..self.rows).filter(is_missing).for_each(|row| faults.add(row, format!("`{name}` is empty")));
        }
    }

    fn ids(&self) -> StringViewArray {
        let given = self.texts("call_id");
        let others = ID_COLUMNS.into_iter().filter(|name| self.columns.contains_key(*name));
        let others: Vec<_> = others.map(|name| (name, self.texts(name))).collect();
        if others.is_empty() {
            return given;
        }
        let is_uuid = |id: &str| id.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit());
        let found = |row: usize| {
            let filled = others.iter().filter(|(_, ids)| ids.is_valid(row));
            let global = filled.map(|(name, ids)| (*name, ids.value(row)));
            let mut global = global.filter(|(_, id)| id_scope(id) == Some(GLOBAL));
            // An application gives one request id to all the calls that it makes for that request.
            let prefixed = global.clone().find(|(_, id)| !is_uuid(id));
            prefixed.or_else(|| global.find(|(name, _)| *name != "request_id")).map(|(_, id)| id)
        };
        given.iter().enumerate().map(|(row, id)| id.or_else(|| found(row))).collect()
    }

    pub fn require_single_calls(&self, spelling: &Spelling, faults: &mut Faults) {
        for name in CALL_COUNTS.into_iter().filter(|name| self.columns.contains_key(*name)) {
            for (row, cell) in self.texts(name).iter().enumerate() {
                let number = cell.and_then(|cell| spelling.number(cell, true).ok()?.parse::<f64>().ok());
                if number.is_some_and(|calls| calls != 1.0) {
                    faults.add(row, format!("`{name}` {NOT_ONE_CALL}"));
                }
            }
        }
    }

    pub fn identify(&mut self) {
        let (ids, stated) = (self.ids(), self.texts("id_scope"));
        let scopes: StringViewArray = ids
            .iter()
            .zip(&stated)
            .map(|(id, stated)| id.and_then(|id| stated.or_else(|| id_scope(id))))
            .collect();
        self.set(
            "call_id",
            ids.iter().zip(&scopes).map(|(id, scope)| scope.and(id)).collect::<StringViewArray>(),
        );
        self.set("id_scope", scopes);
    }

    pub fn respell(&mut self, name: &str, ours: fn(&str) -> Option<Cow<'_, str>>) {
        self.set(name, self.texts(name).iter().map(|text| text.and_then(ours)).collect::<StringViewArray>());
    }

    pub fn add_up(&mut self, faults: &mut Faults) {
        let names = BUCKETS.iter().map(|bucket| bucket.name).filter(|name| *name != "total_tokens");
        let buckets: Vec<(&str, Int64Array)> = names.map(|name| (name, self.counts(name))).collect();
        let needed = ["input_tokens", "output_tokens"].map(|name| (name, self.counts(name)));
        let sum = |row| {
            let total: i64 = buckets.iter().filter(|(_, n)| n.is_valid(row)).map(|(_, n)| n.value(row)).sum();
            let has_usage = total > 0 || needed.iter().any(|(_, counts)| counts.is_valid(row));
            if let Some((name, _)) = needed.iter().find(|(_, counts)| has_usage && counts.is_null(row)) {
                faults.add(row, unknown_count(name));
            }
            has_usage.then_some(total)
        };
        let totals: Int64Array = (0..self.rows).map(sum).collect();
        for (row, (stated, total)) in self.counts("total_tokens").iter().zip(&totals).enumerate() {
            if stated.is_some_and(|stated| stated != total.unwrap_or(0)) {
                let cause = "`total_tokens` is not the sum of the buckets; `input_tokens` must leave out cached tokens";
                faults.add(row, cause.into());
            }
        }
        for (name, counts) in &buckets {
            let filled = counts.iter().zip(&totals).map(|(count, total)| total.map(|_| count.unwrap_or(0)));
            self.set(name, filled.collect::<Int64Array>());
        }
        self.set("total_tokens", totals);
        for Column { name, .. } in SUBSETS {
            self.fill_count(name, 0);
            let Some((_, bucket)) = PARTS.iter().find(|(start, _)| name.starts_with(start)) else { continue };
            for (row, (part, whole)) in self.counts(name).iter().zip(&self.counts(bucket)).enumerate() {
                if part > whole.or(Some(0)) {
                    faults.add(row, format!("`{name}` is more than `{bucket}`, of which it is a part"));
                }
            }
        }
    }
}
