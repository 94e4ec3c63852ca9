//! How much of a source one epoch takes.

use super::Run;
use crate::{Edge, clock};

const FOLLOWED_BYTES: u64 = 64 << 20;
const LEAST_GROWING_BYTES: u64 = 1 << 30;
/// The meter holds this many calls in memory. More would be spilled by key, and the ledger's files
/// would then each span the whole epoch's time, so that no query could skip any.
const METERED_RECORDS: u64 = 1 << 20;
/// Enough to learn the size of a record.
const FIRST_METERED_BYTES: u64 = 32 << 20;

impl Run {
    pub(super) fn epoch_bytes(&self, source: &str) -> u64 {
        let read = self.state.sources.get(source).map(|stored| &stored.counts);
        let (bytes, records) = read.map_or((0, 0), |counts| (counts.bytes, counts.records));
        // Each epoch computes a replaced table again, and moves the watermarks by which rows are late.
        let favours_few_epochs = |name: &String| {
            name.ends_with(clock::SUFFIX)
                || (self.graph.tables[name].edge() == Edge::Replace
                    && self.layout.downstream(source, |_| false).contains(name.as_str()))
        };
        match self.graph.epoch_size {
            Some(bytes) => bytes,
            None if self.graph.following => FOLLOWED_BYTES,
            None if self.layout.0.keys().any(favours_few_epochs)
                || !self.layout.consumers(&self.graph, source).ledger =>
            {
                bytes.max(LEAST_GROWING_BYTES)
            }
            None => {
                (bytes / records.max(1) * METERED_RECORDS).clamp(FIRST_METERED_BYTES, LEAST_GROWING_BYTES)
            }
        }
    }
}
