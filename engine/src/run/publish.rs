//! Brings outside sinks up to the newest commit. Safe to repeat after a crash.

use std::sync::Arc;

use datafusion::prelude::SessionContext;

use super::Run;
use crate::pipeline::Destination;
use crate::store::{Rows, fingerprint, open};
use crate::{Delivery, Edge, Error, Result, Takes};

impl Run {
    pub(super) async fn publish(&self) -> Result<()> {
        for outlet in &self.graph.sinks {
            let Destination::Outside(sink) = &outlet.destination else { continue };
            let table = &self.graph.tables[&outlet.input];
            let history = self.state.histories.get(&outlet.input);
            let Some(history) =
                history.filter(|history| history.fingerprint.as_ref() == Some(&table.fingerprint))
            else {
                continue;
            };
            let destination = fingerprint([outlet.input.as_str(), &sink.fingerprint()]);
            let published =
                self.owner.published(&outlet.name, &destination)?.filter(|epoch| *epoch >= history.since);
            let unpublished: Vec<_> =
                history.files.iter().filter(|file| Some(file.epoch) > published).cloned().collect();
            if published.is_some() && unpublished.is_empty() {
                continue;
            }
            let whole = sink.takes() == Takes::WholeTable || table.edge() == Edge::Update;
            let schema = Arc::clone(&table.schema);
            let rows = match whole {
                true => open(&self.owner.folder, schema, &history.files, Rows::Standing(table.edge())),
                false => open(&self.owner.folder, schema, &unpublished, Rows::Raw),
            };
            // One partition keeps the order that a step gave its rows.
            let mut state = self.graph.session.state();
            state.config_mut().options_mut().execution.target_partitions = 1;
            let delivery = Delivery {
                owner: format!("{}.{}", self.graph.name, outlet.name),
                instance: self.state.instance.clone(),
                updates: None,
                epoch: self.state.epoch,
                replaces: published.is_none() || whole,
                rows: SessionContext::new_with_state(state).read_table(rows)?,
            };
            sink.publish(delivery).await.map_err(|error| {
                Error::Refused(format!(
                    "the sink `{}` failed: {error}\nIts rows are stored, and the next run delivers them.",
                    outlet.name
                ))
            })?;
            self.owner.record_published(&outlet.name, &destination, self.state.epoch)?;
        }
        Ok(())
    }
}
