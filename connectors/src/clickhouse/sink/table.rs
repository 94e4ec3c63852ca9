//! The table that a sink fills: creating it, and refusing one that would lose or double rows.

use std::collections::BTreeSet;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use weir_engine::{Edge, Error, Problem, Result};

use super::window::Window;
use crate::clickhouse::kind::{Kind, declare};
use crate::clickhouse::server::Server;
use crate::clickhouse::syntax::{self, TableName};
use crate::clickhouse::values::{self, Misfit};

pub const VERSION: &str = "_version";
pub const DELETED: &str = "_deleted";
/// The deduplication window of a new table, and ClickHouse's own default for a replicated one.
const WINDOW_BLOCKS: u32 = 10_000;

/// What the table has to hold.
pub struct Design<'a> {
    pub schema: SchemaRef,
    /// For updates, their key.
    pub order_by: &'a [String],
    pub edge: Edge,
}

impl Design<'_> {
    fn create(&self, name: &TableName) -> String {
        let column = |field: &arrow::datatypes::FieldRef| {
            let kind = declare(field.data_type(), field.is_nullable()).unwrap_or_default();
            format!("{} {kind}", syntax::name(field.name()))
        };
        let columns = Vec::from_iter(self.schema.fields().iter().map(column)).join(", ");
        let (own, engine) = match self.edge {
            Edge::Update => (format!(", {VERSION} UInt64, {DELETED} UInt8"), replacing()),
            _ => (String::new(), "MergeTree".to_owned()),
        };
        let key = match self.order_by {
            [] => "tuple()".to_owned(),
            names => format!("({})", syntax::names(names)),
        };
        format!(
            "CREATE TABLE IF NOT EXISTS {} ({columns}{own}) ENGINE = {engine} ORDER BY {key} \
             SETTINGS allow_nullable_key = 1, non_replicated_deduplication_window = {WINDOW_BLOCKS}",
            name.sql()
        )
    }
}

fn replacing() -> String {
    format!("ReplacingMergeTree({VERSION}, {DELETED})")
}

struct Column {
    name: String,
    written: String,
    kind: Kind,
    is_computed: bool,
    partitions: bool,
}

pub struct Table {
    name: TableName,
    /// The same however its name is written.
    pub identity: String,
    pub is_empty: bool,
    columns: Vec<Column>,
    /// `None` for updates, which do no harm when they come twice.
    pub window: Option<Window>,
}

impl Table {
    /// Looks at the table before each delivery, since it may have been altered.
    pub async fn prepare(
        server: &Server,
        name: &TableName,
        design: &Design<'_>,
        is_first: bool,
    ) -> Result<Self> {
        let found = name.in_system();
        let about = format!(
            "SELECT engine, engine_full, sorting_key, concat(toString(uuid), ' ', database, '.', name), total_rows FROM system.tables WHERE {found}"
        );
        let [engine, definition, sorting_key, identity, rows] = match server.rows(&about).await?.pop() {
            Some(table) => table,
            None if is_first => {
                server.execute(&design.create(name)).await?;
                server.row(&about).await?
            }
            None => {
                return Err(Error::Refused(format!(
                    "the table `{name}` is gone, with the rows that it was given; restore it, create it again to \
                     go on without them, or name another `table` to send them all"
                )));
            }
        };
        let sql =
            format!("SELECT name, type, default_kind, is_in_partition_key FROM system.columns WHERE {found}");
        let columns =
            server.rows(&sql).await?.into_iter().map(|[name, written, default, partitions]| Column {
                name,
                kind: Kind::parse(&written),
                written,
                is_computed: matches!(default.as_str(), "MATERIALIZED" | "ALIAS"),
                partitions: partitions == "1",
            });
        let mut table = Self {
            name: name.clone(),
            identity,
            is_empty: rows == "0",
            columns: columns.collect(),
            window: None,
        };
        if design.edge == Edge::Update {
            table.check_replaces(&engine, &definition, &sorting_key, design.order_by)?;
        } else {
            table.check_appends(&engine, design.edge)?;
            let window = Window::of(server, &engine, &definition).await?;
            if window.blocks == 0 {
                return Err(table.refusal(&format!(
                    "ignores deduplication tokens, so a retry would double rows; run ALTER TABLE {name} \
                     MODIFY SETTING {} = {WINDOW_BLOCKS}",
                    Window::setting(&engine)
                )));
            }
            table.window = Some(window);
        }
        table.fit(&RecordBatch::new_empty(SchemaRef::clone(&design.schema)))?;
        Ok(table)
    }

    pub fn refusal(&self, why: &str) -> Error {
        Error::Refused(format!("the table `{}` {why}", self.name))
    }

    fn check_appends(&self, engine: &str, edge: Edge) -> Result<()> {
        match engine.trim_start_matches("Replicated").trim_start_matches("Shared").strip_suffix("MergeTree") {
            None => Err(self.refusal(&format!(
                "has the engine {engine}, which ignores deduplication tokens; name a MergeTree table"
            ))),
            Some(variant) if edge == Edge::Ledger && !matches!(variant, "" | "Summing") => Err(self.refusal(
                &format!("has the engine {engine}, which would drop entries or reversals; a ledger needs a MergeTree"),
            )),
            Some(_) => Ok(()),
        }
    }

    fn check_replaces(
        &self,
        engine: &str,
        definition: &str,
        sorting_key: &str,
        key: &[String],
    ) -> Result<()> {
        let items = syntax::items(sorting_key).into_iter().map(|item| item.trim_matches(['(', ')']));
        let sorted_by = items.map(|item| match syntax::leading_name(item) {
            (name, "") => name,
            _ => item.to_owned(),
        });
        let is_keyed = sorted_by.collect::<BTreeSet<_>>() == key.iter().cloned().collect()
            && self.columns.iter().all(|column| !column.partitions || key.contains(&column.name));
        if is_keyed
            && engine.ends_with("ReplacingMergeTree")
            && definition.contains(&format!("{VERSION}, {DELETED})"))
        {
            return Ok(());
        }
        Err(self.refusal(&format!(
            "cannot take updates; it needs ENGINE = {} ORDER BY ({}), and partitions by those columns only",
            replacing(),
            key.join(", ")
        )))
    }

    /// The same rows, in the types of the table's columns.
    pub fn fit(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let mut fitted = Vec::new();
        for (field, array) in rows.schema_ref().fields().iter().zip(rows.columns()) {
            let name = field.name();
            let Some(column) = self.columns.iter().find(|column| column.name == *name) else {
                let unused = self.columns.iter().map(|column| &column.name);
                let unused = unused.filter(|known| rows.column_by_name(known).is_none());
                let problem = Problem::new(format!("has no column `{name}`"))
                    .help("add it, or leave it out of the input");
                return Err(self.refusal(&problem.suggest(name, unused).to_string()));
            };
            if column.is_computed {
                return Err(self.refusal(&format!("computes `{name}` itself; leave it out of the input")));
            }
            let array = values::for_insert(array, &column.kind).map_err(|Misfit(why)| {
                self.refusal(&format!(
                    "has `{name}` as {}, but the input's {why}; change the column's type, or the input",
                    Vec::from_iter(column.written.split_whitespace()).join(" ")
                ))
            })?;
            fitted.push((name, array, true));
        }
        Ok(RecordBatch::try_from_iter_with_nullable(fitted)?)
    }
}
