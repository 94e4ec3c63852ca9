//! The `clickhouse` sink: a delivery is a fixed series of inserts, each under a token of its own.

mod blocks;
mod table;
mod window;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::RecordBatch;
use async_trait::async_trait;
use datafusion::prelude::lit;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weir_engine::config::OneOrMany;
use weir_engine::{Delivery, Edge, Error, Outflow, Problem, Result, Sink, SinkConfig, Takes, ledger};

use self::blocks::Blocks;
use self::table::{DELETED, Design, Table, VERSION};
use self::window::Moment;
use super::kind::declare;
use super::server::{Purpose, Server};
use super::syntax::TableName;
use crate::repeats::{FOREIGN_ROWS, WhenUnsure, input_mark, read_notes, write_notes};

/// Inserts rows into a ClickHouse table, exactly once. It creates the table, or checks the one that is there.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClickHouseSink {
    /// A `clickhouse` connection of `weir.yaml`.
    connection: String,
    /// `table` or `database.table`.
    table: String,
    /// The sorting key of a table that Weir creates. The default is `event_time`, if there is one.
    #[serde(default)]
    order_by: OneOrMany<String>,
    /// Whether to keep a `window`'s latest rows in a ReplacingMergeTree, which readers must query with `FINAL`.
    #[serde(default)]
    updates: bool,
    /// Whether the first delivery may add to rows that are there already. Otherwise it stops, since they may be a copy from another data folder.
    #[serde(default)]
    shared: bool,
    /// For an insert that a failure left in doubt, once the table has forgotten its token. The default is `stop`.
    #[serde(default)]
    when_unsure: WhenUnsure,
}

impl SinkConfig for ClickHouseSink {
    const TYPE: &'static str = "clickhouse";

    fn build(self, input: Outflow<'_>) -> Result<Arc<dyn Sink>> {
        let fields = input.schema.fields();
        let mut names = Vec::from_iter(fields.iter().map(|field| field.name().as_str()));
        names.extend((input.edge == Edge::Ledger).then_some(ledger::ENTRY));
        let mut problems = Vec::new();
        for field in fields.iter().filter(|field| declare(field.data_type(), true).is_none()) {
            let message =
                format!("ClickHouse has no type for `{}`, which is {}", field.name(), field.data_type());
            problems.push(Problem::new(message).help("cast it in a `sql` step").under("input"));
        }
        for name in self.order_by.0.iter().filter(|name| !names.contains(&name.as_str())) {
            problems.push(
                Problem::new(format!("there is no column `{name}`")).suggest(name, &names).under("order_by"),
            );
        }
        let conflict = match () {
            () if !self.updates => None,
            () if input.edge != Edge::Update => Some("this input has no keyed rows to update".to_owned()),
            () if !self.order_by.0.is_empty() => {
                Some("updates are sorted by their key; remove `order_by`".to_owned())
            }
            () => [VERSION, DELETED]
                .iter()
                .find(|own| names.contains(own))
                .map(|own| format!("`{own}` is reserved")),
        };
        problems.extend(conflict.map(|message| Problem::new(message).under("updates")));
        if !problems.is_empty() {
            return Err(Error::Config(problems));
        }
        let mut order_by = self.order_by.0;
        if order_by.is_empty() {
            order_by.extend(names.iter().filter(|name| **name == "event_time").map(|name| name.to_string()));
        }
        Ok(Arc::new(Inserter {
            server: Server::named(input.engine, &self.connection, Purpose::Writing)?,
            name: TableName::parse(&self.table),
            order_by,
            edge: input.edge,
            updates: self.updates,
            shared: self.shared,
            when_unsure: self.when_unsure,
        }))
    }
}

struct Inserter {
    server: Arc<Server>,
    name: TableName,
    order_by: Vec<String>,
    edge: Edge,
    updates: bool,
    shared: bool,
    when_unsure: WhenUnsure,
}

/// With these, a repeat leaves out the inserts that are known to have arrived, however long ago.
#[derive(Default, Serialize, Deserialize)]
struct Notes {
    delivery: String,
    /// How many of its inserts were confirmed.
    done: u64,
    /// Where the table stood before the next one, if that has begun.
    begun: Option<Moment>,
    /// The `_version` of its updates: a time, since another data folder's epochs start again.
    version: i64,
    /// See [`Table::identity`].
    table: String,
}

impl Notes {
    fn of(delivery: String, path: &Path) -> Result<Self> {
        let last: Self = read_notes(path)?.unwrap_or_default();
        let version = chrono::Utc::now().timestamp_micros().max(last.version + 1);
        Ok(if last.delivery == delivery { last } else { Self { delivery, version, ..Self::default() } })
    }
}

/// Whether the same sink has other notes, from when it was configured otherwise, that name `table`.
fn was_filled_before(table: &Table, notes: &Path) -> Result<bool> {
    let sink = |path: &Path| Some(path.file_name()?.to_str()?.rsplit_once('-')?.0.to_owned());
    let folder = notes.parent().unwrap_or(notes);
    let paths = folder.read_dir().map_err(Error::at(folder))?.flatten().map(|entry| entry.path());
    let mut others = paths.filter(|other| other != notes && sink(other) == sink(notes));
    Ok(others.any(
        |other| matches!(read_notes::<Notes>(&other), Ok(Some(earlier)) if earlier.table == table.identity),
    ))
}

struct Attempt<'a> {
    sink: &'a Inserter,
    table: &'a Table,
    notes: Notes,
    path: PathBuf,
}

impl Attempt<'_> {
    async fn insert(&mut self, number: u64, rows: &RecordBatch) -> Result<()> {
        if number < self.notes.done {
            return Ok(());
        }
        let (server, name) = (&self.sink.server, &self.sink.name);
        let is_repeat = AtomicBool::new(self.notes.begun.is_some());
        if let (None, Some(window)) = (&self.notes.begun, &self.table.window) {
            self.notes.begun = Some(window.now(server, name).await?);
            write_notes(&self.path, &self.notes).await?;
        }
        let token = format!("{}.{number}", self.notes.delivery);
        let attempt = || async {
            if is_repeat.swap(true, Ordering::Relaxed) && !self.may_repeat(&token, rows).await? {
                return Ok(());
            }
            server.try_insert(&name.sql(), rows, &token).await
        };
        server.endpoint().retry(attempt).await?;
        (self.notes.done, self.notes.begun) = (number + 1, None);
        write_notes(&self.path, &self.notes).await
    }

    async fn may_repeat(&self, token: &str, rows: &RecordBatch) -> Result<bool> {
        let (Some(window), Some(begun)) = (&self.table.window, &self.notes.begun) else { return Ok(true) };
        if window.still_covers(begun, &window.now(&self.sink.server, &self.sink.name).await?) {
            return Ok(true);
        }
        self.sink.when_unsure.resends(&format!(
            "{} rows were sent to `{}` at {begun} under the token {token}, with no answer, and the table's \
             deduplication window may have moved past them",
            rows.num_rows(),
            self.sink.name
        ))
    }
}

#[async_trait]
impl Sink for Inserter {
    /// Not the connection: a new address or user must not send the table its rows again.
    fn fingerprint(&self) -> String {
        format!("clickhouse {}", self.name)
    }

    fn takes(&self) -> Takes {
        if self.updates { Takes::Updates } else { Takes::Appends }
    }

    async fn publish(&self, delivery: Delivery) -> Result<()> {
        let Delivery { owner, instance, epoch, replaces, rows, notes: path, updates, .. } = delivery;
        let mut notes = Notes::of(format!("weir.{owner}.{instance}.{}.{epoch}", input_mark(&path)), &path)?;
        let design = Design {
            schema: Arc::clone(rows.schema().inner()),
            order_by: updates.as_ref().map_or(&self.order_by, |updates| &updates.key),
            edge: self.edge,
        };
        let table =
            Arc::new(Table::prepare(&self.server, &self.name, &design, replaces && notes.done == 0).await?);
        if replaces && !self.updates && !table.is_empty && was_filled_before(&table, &path)? {
            return Err(table.refusal(
                "has rows from this sink under another `table` or `input`, and would get them again; undo that change, or empty it",
            ));
        }
        let is_untried = notes.done == 0 && notes.begun.is_none();
        if replaces && is_untried && !self.updates && !self.shared && !table.is_empty {
            return Err(table.refusal(FOREIGN_ROWS));
        }
        notes.table.clone_from(&table.identity);
        let parts = match updates {
            None => vec![rows],
            Some(updates) => {
                let versioned = [(updates.deleted, 1u8), (rows, 0)].map(|(rows, is_deleted)| {
                    rows.with_column(VERSION, lit(notes.version))?.with_column(DELETED, lit(is_deleted))
                });
                versioned.into_iter().collect::<Result<_, _>>()?
            }
        };
        let (mut attempt, mut number) = (Attempt { sink: self, table: &table, notes, path }, 0);
        for rows in parts {
            let mut blocks = Blocks::new(rows.execute_stream().await?, Arc::clone(&table));
            while let Some((block, rest)) = blocks.next().await? {
                attempt.insert(number, &block).await?;
                (blocks, number) = (rest, number + 1);
            }
        }
        Ok(())
    }
}
