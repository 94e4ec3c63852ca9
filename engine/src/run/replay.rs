//! Reading rejected records again, after a source's settings were mended.

use std::collections::HashMap;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use futures::TryStreamExt;

use super::Run;
use super::epoch::{Portions, Taken};
use crate::store::RejectLog;
use crate::{Portion, Result};

impl Run {
    pub(super) async fn take_rejects(&self) -> Result<Portions> {
        let mut rejected: HashMap<String, Vec<(i64, u64)>> = HashMap::new();
        let table =
            self.graph.session.read_table(RejectLog::open(&self.owner.folder, &self.state.rejects))?;
        let mut batches = table.select_columns(&["source", "stream", "position"])?.execute_stream().await?;
        while let Some(batch) = batches.try_next().await? {
            let number = |name: &str| batch[name].as_primitive::<Int64Type>().values().iter();
            for (source, (stream, position)) in
                batch["source"].as_string_view().iter().zip(number("stream").zip(number("position")))
            {
                rejected
                    .entry(source.unwrap_or_default().to_owned())
                    .or_default()
                    .push((*stream, *position as u64));
            }
        }
        let mut portions = Portions::new();
        for (name, source) in self.sources() {
            let (Some(stored), Some(records)) = (self.state.sources.get(name), rejected.get_mut(name)) else {
                continue;
            };
            records.sort_unstable();
            records.dedup();
            let replay = source.replay(&stored.position, records).await?;
            let missing =
                records.len().saturating_sub(replay.as_ref().map_or(0, |replay| replay.records.len()));
            if missing > 0 {
                self.tally.warn(format!(
                    "{missing} of the rejects of `{name}` cannot be read again, and still stand"
                ));
            }
            if let Some(replay) = replay {
                let position = stored.position.clone();
                let portion =
                    Portion { rows: replay.rows, position, bytes: 0, restarted: false, reread: Vec::new() };
                portions.insert(
                    name.to_owned(),
                    Taken { portion, replayed: replay.records.into_iter().collect() },
                );
            }
        }
        Ok(portions)
    }
}
