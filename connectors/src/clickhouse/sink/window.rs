//! A table's deduplication window: the latest inserts, whose tokens it remembers.

use std::fmt;

use serde::{Deserialize, Serialize};
use weir_engine::Result;

use crate::clickhouse::server::Server;
use crate::clickhouse::syntax::{self, TableName};

pub struct Window {
    /// An insert takes one block for each partition that it touches.
    pub blocks: i64,
    /// How much older than the newest block one may be. Only replicated tables have such a limit.
    seconds: Option<i64>,
}

/// Where a table stands. Times are the server's.
#[derive(Serialize, Deserialize)]
pub struct Moment {
    /// Grows by at least one with each block.
    counter: i64,
    time: i64,
    last_change: i64,
}

impl Window {
    /// The table setting that gives its size.
    pub fn setting(engine: &str) -> &'static str {
        if is_replicated(engine) {
            "replicated_deduplication_window"
        } else {
            "non_replicated_deduplication_window"
        }
    }

    /// `definition` is the engine with all its clauses, which hold the settings that are not the server's.
    pub async fn of(server: &Server, engine: &str, definition: &str) -> Result<Self> {
        let value = |setting| setting_value(server, engine, definition, setting);
        let seconds = match is_replicated(engine) {
            true => Some(value("replicated_deduplication_window_seconds").await?),
            false => None,
        };
        Ok(Self { blocks: value(Self::setting(engine)).await?, seconds })
    }

    pub async fn now(&self, server: &Server, name: &TableName) -> Result<Moment> {
        // A replicated table numbers each partition's blocks by themselves, from 0.
        let counter = if self.seconds.is_some() { "sum(number + 1)" } else { "max(number)" };
        let sql = format!(
            "SELECT {counter}, toInt64(now()), toInt64(max(changed)) FROM (SELECT max(max_block_number) AS number, \
             max(modification_time) AS changed FROM system.parts WHERE {} GROUP BY partition_id)",
            name.in_system()
        );
        let [counter, time, last_change] = server.numbers(&sql).await?.map(Option::unwrap_or_default);
        Ok(Moment { counter, time, last_change })
    }

    /// Whether an insert that began at `begun` is either remembered or never arrived.
    pub fn still_covers(&self, begun: &Moment, now: &Moment) -> bool {
        let is_recent = self.seconds.is_none_or(|seconds| now.last_change - begun.time < seconds);
        let blocks = now.counter - begun.counter;
        blocks == 0 || is_recent && (0..=self.blocks).contains(&blocks)
    }
}

async fn setting_value(server: &Server, engine: &str, definition: &str, setting: &str) -> Result<i64> {
    let own = definition.rsplit_once(" SETTINGS ").map(|(_, list)| syntax::items(list)).unwrap_or_default();
    if let Some(value) = own.iter().find_map(|item| item.strip_prefix(setting)?.strip_prefix(" = ")) {
        return Ok(value.trim_matches('\'').parse().unwrap_or(0));
    }
    let prefix = if is_replicated(engine) { "replicated_" } else { "" };
    let sql = format!("SELECT value FROM system.{prefix}merge_tree_settings WHERE name = '{setting}'");
    let [value] = server.numbers(&sql).await?;
    Ok(value.unwrap_or(0))
}

fn is_replicated(engine: &str) -> bool {
    engine.starts_with("Replicated") || engine.starts_with("Shared")
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        chrono::DateTime::from_timestamp(self.time, 0).unwrap_or_default().fmt(f)
    }
}
