//! The columns of reports and of the ledger.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::Result;
use weir_engine::events::Type::{Decimal, Integer, Text};
use weir_engine::events::{BUCKETS, CALL, Column, LINEAGE, ORIGIN, REPORT, SUBSETS, column, schema_of};
use weir_engine::ledger::{CALLS, ENTRY};

/// Equal for all reports of one call. Null for a report that must not be billed.
pub const KEY: &str = "call_key";
/// The place of the report's table among the step's inputs.
pub const RANK: &str = "rank";
/// Marks a copy of a span or snapshot, added to say that its counts belong to another call.
pub const SUPERSEDED: &str = "superseded";
pub const TOTAL: &str = "total_tokens";
pub const CONFLICT: &str = "conflicting_account";

/// The four disjoint buckets.
pub const PARTS: [&str; 4] = ["input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens"];

const SOURCE: Column = column("source", Text, "The step's input that supplied the counts.");

fn pick(columns: &[&[Column]], keep: impl Fn(&str) -> bool) -> Vec<Column> {
    columns.concat().into_iter().filter(|column| keep(column.name)).collect()
}

/// The columns of `model_calls` that a report keeps. Prompts are not among them.
pub fn reported_columns() -> Vec<Column> {
    let dropped = ["id_scope", TOTAL, "stream", "position", "part"];
    pick(&[CALL, BUCKETS, SUBSETS, REPORT, LINEAGE, ORIGIN], |name| !dropped.contains(&name))
}

pub fn report_schema() -> SchemaRef {
    static SCHEMA: LazyLock<SchemaRef> = LazyLock::new(|| {
        let own = [
            (KEY, DataType::Utf8View),
            (RANK, DataType::Int8),
            (SUPERSEDED, DataType::Boolean),
            (SOURCE.name, DataType::Utf8View),
        ];
        let reported = reported_columns().into_iter().map(|column| (column.name, column.holds.arrow()));
        let fields: Vec<Field> =
            own.into_iter().chain(reported).map(|(name, kind)| Field::new(name, kind, true)).collect();
        Arc::new(Schema::new(fields))
    });
    Arc::clone(&SCHEMA)
}

/// The columns of the standing entries.
#[rustfmt::skip]
pub fn usage_columns() -> Vec<Column> {
    let priced = [
        column("cost", Decimal, "What the call cost, in US dollars. Null when that is not known."),
        column("list_cost", Decimal, "The same at list prices."),
        column("price_status", Text, "`priced`, `negotiated`, `stated`, `estimated`, `unpriced` or `no_usage`."),
        column("price_source", Text, "The rates that were used, or why there are none."),
    ];
    let own = [
        column(CONFLICT, Text, "A second account that some report gave for this call."),
        column(KEY, Text, "Identifies the call, with or without an id."),
        SOURCE,
    ];
    let calls = [column(CALLS, Integer, "1, or -1 in a reversal.")];
    let dropped = ["id_scope", "precedence", "stream", "position", "part"];
    pick(&[CALL, &calls, BUCKETS, &priced, SUBSETS, REPORT, &own, ORIGIN], |name| !dropped.contains(&name))
}

pub fn ledger_schema() -> SchemaRef {
    static SCHEMA: LazyLock<SchemaRef> =
        LazyLock::new(|| schema_of(&[&[column(ENTRY, Integer, "")], &usage_columns()[..]].concat()));
    Arc::clone(&SCHEMA)
}

/// The fields of `schema` that `keep` accepts.
pub fn subset(schema: &Schema, keep: impl Fn(&str) -> bool) -> SchemaRef {
    let fields = schema.fields().iter().filter(|field| keep(field.name()));
    Arc::new(Schema::new(fields.cloned().collect::<Vec<_>>()))
}

pub fn get<'a>(batch: &'a RecordBatch, name: &str) -> Result<&'a ArrayRef> {
    Ok(batch.column(batch.schema_ref().index_of(name)?))
}
