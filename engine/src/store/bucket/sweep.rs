//! Removes the objects that no manifest needs. A reader cannot hold them in place, so each gets an hour.

use std::collections::{BTreeMap, HashSet};

use chrono::{DateTime, TimeDelta, Utc};

use super::{Condition, Lease, Remote};
use crate::{Error, Result};

const GRACE: TimeDelta = TimeDelta::hours(1);

/// When each was first seen to be unneeded, by its name in the pipeline's folder.
type Unneeded = BTreeMap<String, DateTime<Utc>>;

/// Only straight after a commit, which leaves no earlier upload a manifest that could still list it.
pub(super) fn sweep(folder: &Remote, needed: &HashSet<String>, lease: &Lease) -> Result<()> {
    let (record, now) = (folder.join("unneeded.json"), Utc::now());
    // Without the record, every hour starts again.
    let earlier: Unneeded =
        record.read()?.and_then(|(_, bytes)| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
    let (mut waiting, mut expired, prefix) = (Unneeded::new(), Vec::new(), folder.join("").name);
    for listed in [folder.join("files").list()?, folder.join("sources").list()?].into_iter().flatten() {
        let Some(name) = listed.name.strip_prefix(&prefix).filter(|name| !needed.contains(*name)) else {
            continue;
        };
        match earlier.get(name).copied().unwrap_or(now) {
            since if now - since >= GRACE => expired.push(listed.name.clone()),
            since => drop(waiting.insert(name.to_owned(), since)),
        }
    }
    if !expired.is_empty() {
        lease.renew()?;
        folder.bucket.remove(expired)?;
    }
    if waiting != earlier {
        let bytes = serde_json::to_vec(&waiting).map_err(|error| Error::Internal(error.to_string()))?;
        record.write(bytes.into(), Condition::None)?;
    }
    Ok(())
}
