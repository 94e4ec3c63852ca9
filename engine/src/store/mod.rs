//! The data folder: immutable Parquet files, listed by one manifest per pipeline and epoch.

mod bucket;
mod commits;
mod constant;
mod encoder;
mod file;
mod folder;
mod index;
mod journal;
mod keys;
mod lookup;
mod manifest;
mod pin;
mod reader;
mod rejects;
mod root;
mod sealed;
mod snapshot;
mod standing;
mod table;
#[cfg(test)]
mod tests;
pub(crate) mod upkeep;
mod writer;

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, IntervalUnit, Schema, SchemaRef};

pub use bucket::{Bucket, Condition, Listed};
pub(crate) use commits::ShownTable;
pub(crate) use folder::{Folder, Owner, Progress, fail_point, sync_folder, write_durably};
pub use journal::Journal;
pub use keys::Keys;
pub use lookup::{Find, Lookup};
pub use manifest::{Count, Manifest};
pub(crate) use manifest::{DataFile, History, NamedTable, SourceState, decode_schema, encode_schema};
pub use pin::{Pin, StoredTable};
pub use rejects::COLUMNS as REJECT_COLUMNS;
pub(crate) use rejects::{REJECTS, RejectLog};
pub use root::Store;
pub use snapshot::Snapshot;
pub use standing::Standing;
pub(crate) use standing::standing_schema;
pub(crate) use table::{Rows, open};
pub(crate) use writer::{FileWriter, Staging};

use crate::Problem;

/// A short digest of `parts`, the same in every release.
pub fn fingerprint<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let mut hasher = xxhash_rust::xxh3::Xxh3::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes());
        hasher.update(part.as_bytes());
    }
    format!("{:016x}", hasher.digest())
}

/// Stored columns are all nullable, since a file may leave out those that nothing reads.
pub(crate) fn storable(schema: &Schema) -> SchemaRef {
    let fields =
        schema.fields().iter().map(|field| Field::new(field.name(), field.data_type().clone(), true));
    Arc::new(Schema::new(fields.collect::<Fields>()))
}

pub(crate) fn why_not_storable(schema: &Schema) -> Option<Problem> {
    fn fits(kind: &DataType) -> bool {
        match kind {
            DataType::Union(..) | DataType::Interval(IntervalUnit::MonthDayNano) => false,
            DataType::Struct(fields) => !fields.is_empty() && fields.iter().all(|f| fits(f.data_type())),
            DataType::List(item) | DataType::LargeList(item) | DataType::Map(item, _) => {
                fits(item.data_type())
            }
            _ => true,
        }
    }
    let fields = schema.fields();
    fields.iter().enumerate().find_map(|(index, field)| {
        let name = field.name();
        if fields[..index].iter().any(|earlier| earlier.name() == name) {
            return Some(Problem::new(format!("two columns are named `{name}`")).help("rename one with AS"));
        }
        let problem =
            || Problem::new(format!("Parquet cannot hold the type of `{name}`, {}", field.data_type()));
        (!fits(field.data_type())).then(|| problem().help("cast it to text or to a number"))
    })
}
