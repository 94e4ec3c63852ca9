//! What clients browse: one catalogue, one schema, and the tables of the caller's own session.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema};
use arrow_flight::sql::Command;
use tonic::Status;

use super::{Flight, facts, unsupported};
use crate::serve::Caller;

/// DataFusion's defaults, by which SQL can name a table in full.
const CATALOGUE: &str = "datafusion";
pub const SCHEMA: &str = "public";
const TABLE: &str = "TABLE";

impl Flight {
    pub(super) async fn catalogue(&self, caller: &Caller, command: Command) -> Result<RecordBatch, Status> {
        Ok(match command {
            Command::CommandGetCatalogs(request) => {
                let mut catalogues = request.into_builder();
                catalogues.append(CATALOGUE);
                catalogues.build()?
            }
            Command::CommandGetDbSchemas(request) => {
                let mut schemas = request.into_builder();
                schemas.append(CATALOGUE, SCHEMA);
                schemas.build()?
            }
            Command::CommandGetTables(request) => {
                let mut tables = request.into_builder();
                for (name, schema) in self.server.queries.tables(&caller.token).await? {
                    tables.append(CATALOGUE, SCHEMA, name, TABLE, &schema)?;
                }
                tables.build()?
            }
            Command::CommandGetTableTypes(request) => {
                let mut types = request.into_builder();
                types.append(TABLE);
                types.build()?
            }
            Command::CommandGetSqlInfo(request) => {
                request.into_builder(&facts::dialect(&self.server.queries.limits).build()?).build()?
            }
            Command::CommandGetXdbcTypeInfo(request) => {
                request.into_builder(&facts::types().build()?).build()?
            }
            Command::CommandGetPrimaryKeys(_) => no_keys(&[""], &[text("key_name", true), sequence()]),
            Command::CommandGetImportedKeys(_)
            | Command::CommandGetExportedKeys(_)
            | Command::CommandGetCrossReference(_) => {
                let [update, delete] =
                    ["update_rule", "delete_rule"].map(|name| Field::new(name, DataType::UInt8, false));
                no_keys(
                    &["pk_", "fk_"],
                    &[sequence(), text("fk_key_name", true), text("pk_key_name", true), update, delete],
                )
            }
            other => return Err(unsupported(other.type_url())),
        })
    }
}

fn text(name: &str, nullable: bool) -> Field {
    Field::new(name, DataType::Utf8, nullable)
}

fn sequence() -> Field {
    Field::new("key_sequence", DataType::Int32, false)
}

/// Tables have no keys. The columns are those of `FlightSql.proto`: a column's place for each of `sides`, then `rest`.
fn no_keys(sides: &[&str], rest: &[Field]) -> RecordBatch {
    let place =
        [("catalog_name", true), ("db_schema_name", true), ("table_name", false), ("column_name", false)];
    let places =
        sides.iter().flat_map(|side| place.map(|(name, nullable)| text(&format!("{side}{name}"), nullable)));
    RecordBatch::new_empty(Arc::new(Schema::new(Vec::from_iter(places.chain(rest.iter().cloned())))))
}
