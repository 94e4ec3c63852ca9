//! What a dataset has gained since it was last read.
//!
//! An append adds fragments after those that are there. A compaction changes fragments but no
//! rows. Any other change of a fragment may have changed rows that were already given.

use std::sync::Arc;

use futures::FutureExt;
use lance::Dataset;
use lance::dataset::transaction::{Operation, Transaction};
use serde::{Deserialize, Serialize};
use weir_engine::Result;
use xxhash_rust::xxh3::Xxh3;

use super::place::Place;

/// The first so many fragments of a version have been read.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    pub version: u64,
    fragments: usize,
    digest: String,
}

impl Mark {
    pub fn of(dataset: &Dataset, fragments: usize) -> Self {
        let mut hasher = Xxh3::new();
        for fragment in dataset.fragments().iter().take(fragments) {
            let files = Vec::from_iter(fragment.files.iter().map(|file| file.path.as_str())).join(" ");
            let (deletion, overlays) =
                (fragment.deletion_file.as_ref().map_or(0, |file| file.id), fragment.overlays.len());
            hasher.update(format!("{} {files} {deletion} {overlays};", fragment.id).as_bytes());
        }
        Self { version: dataset.version_id(), fragments, digest: format!("{:016x}", hasher.digest()) }
    }

    fn starts(&self, dataset: &Dataset) -> bool {
        Self::of(dataset, self.fragments).digest == self.digest
    }
}

/// A version, and the first of its fragments that is unread.
pub type Unread = (Arc<Dataset>, usize);

/// Ends with `latest`. `None` if rows that were read have changed, or nobody can tell any more.
pub async fn since(place: &Place, mark: &Mark, latest: &Arc<Dataset>) -> Result<Option<Vec<Unread>>> {
    if mark.starts(latest) {
        return Ok(Some(vec![(Arc::clone(latest), mark.fragments)]));
    }
    let Some(mut current) = place.at(mark.version).await?.filter(|dataset| mark.starts(dataset)) else {
        return Ok(None);
    };
    let (mut unread, mut first) = (Vec::new(), mark.fragments);
    for number in mark.version + 1..=latest.version_id() {
        let Some(next) = place.at(number).await? else { return Ok(None) };
        if !Mark::of(&current, current.fragments().len()).starts(&next) {
            let operation = transaction(place, &next).await?.map(|transaction| transaction.operation);
            if !matches!(operation, Some(Operation::Rewrite { .. })) {
                return Ok(None);
            }
            // Compaction mixes new rows with old, so they are read from the version before it.
            unread.extend((first < current.fragments().len()).then_some((current, first)));
            first = next.fragments().len();
        }
        current = next;
    }
    unread.push((current, first));
    Ok((mark.version < latest.version_id()).then_some(unread))
}

/// The transaction that made this version.
pub async fn transaction(place: &Place, dataset: &Dataset) -> Result<Option<Transaction>> {
    dataset.read_transaction().boxed().await.map_err(|error| place.failure(error))
}
