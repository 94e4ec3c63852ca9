//! Reading rejected records again, after a source's settings were mended.

use std::collections::{BTreeMap, HashMap};

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use futures::TryStreamExt;

use super::Run;
use super::epoch::{Portions, Taken};
use crate::store::RejectLog;
use crate::{Items, Portion, Result};

/// One source's rejected records, by stream and position. One with items was delivered but for those.
type Rejected = BTreeMap<(i64, u64), Option<Items>>;

impl Run {
    async fn rejected(&self) -> Result<HashMap<String, Rejected>> {
        let mut rejected = HashMap::<String, Rejected>::new();
        let table =
            self.graph.session.read_table(RejectLog::open(&self.owner.folder, &self.state.rejects))?;
        let mut batches =
            table.select_columns(&["source", "stream", "position", "items"])?.execute_stream().await?;
        while let Some(batch) = batches.try_next().await? {
            let number = |name: &str, row| batch[name].as_primitive::<Int64Type>().value(row);
            for (row, items) in batch["items"].as_string_view().iter().enumerate() {
                let items = items.map(|list| list.split(',').filter_map(|item| item.parse().ok()).collect());
                let records = rejected.entry(batch["source"].as_string_view().value(row).into()).or_default();
                let place = (number("stream", row), number("position", row) as u64);
                // A record can be rejected twice: for some items, and then for the rows of the others.
                let missing = records.entry(place).or_insert(Some(Items::new()));
                *missing = missing.take().zip(items).map(|(earlier, items): (_, Items)| &earlier | &items);
            }
        }
        Ok(rejected)
    }

    pub(super) async fn take_rejects(&self) -> Result<Portions> {
        let (mut rejected, mut portions) = (self.rejected().await?, Portions::new());
        for (name, source) in self.sources() {
            let (Some(stored), Some(rejected)) = (self.state.sources.get(name), rejected.remove(name)) else {
                continue;
            };
            let records: Vec<_> = rejected.keys().copied().collect();
            let remainders = rejected.into_iter().filter_map(|(place, items)| Some((place, items?)));
            self.tally.set_remainders(name, remainders.collect());
            let replay = source.replay(&stored.position, &records).await?;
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
