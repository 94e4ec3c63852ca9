//! Accounts for every input record: delivered, skipped for a reason, or rejected.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use datafusion::execution::TaskContext;
use serde::{Deserialize, Serialize};

use crate::Result;

/// How many rejects a tally keeps at hand for a summary.
const EXAMPLES: usize = 20;

/// A record that could not be used. It never quotes the record.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reject {
    pub source: String,
    pub origin: String,
    pub line: u64,
    pub stream: i64,
    pub position: u64,
    pub cause: String,
    /// The spans or results that are missing from a record whose others were delivered.
    pub items: Option<Items>,
}

/// Places, from 1, among the spans or results of one record.
pub type Items = BTreeSet<u32>;

/// What is still missing of the records that were delivered in part, by stream and position.
pub type Remainders = HashMap<(i64, u64), Items>;

/// What became of one source's input.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// Progress through the input, in the unit of [`crate::Portion::bytes`].
    pub bytes: u64,
    /// Records read: those that gave rows, plus `skipped`, plus `rejected`.
    pub records: u64,
    pub rows: u64,
    /// By reason.
    pub skipped: BTreeMap<String, u64>,
    pub rejected: u64,
}

impl Counts {
    /// What was added after `earlier`.
    pub(crate) fn since(mut self, earlier: Option<&Self>) -> Self {
        let Some(earlier) = earlier else { return self };
        self.bytes -= earlier.bytes;
        self.records -= earlier.records;
        self.rows -= earlier.rows;
        self.rejected -= earlier.rejected;
        self.skipped
            .iter_mut()
            .for_each(|(reason, count)| *count -= earlier.skipped.get(reason).unwrap_or(&0));
        self
    }

    pub fn add(&mut self, other: &Self) {
        self.bytes += other.bytes;
        self.records += other.records;
        self.rows += other.rows;
        self.rejected += other.rejected;
        for (reason, count) in &other.skipped {
            *self.skipped.entry(reason.clone()).or_default() += count;
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Totals {
    pub expected_bytes: u64,
    pub sources: BTreeMap<String, Counts>,
    /// The first few rejects, in file order.
    pub examples: Vec<Reject>,
    pub warnings: Vec<String>,
}

impl Totals {
    pub fn overall(&self) -> Counts {
        let mut sum = Counts::default();
        self.sources.values().for_each(|counts| sum.add(counts));
        sum
    }
}

pub(crate) type Keeper = Arc<dyn Fn(&[Reject]) -> Result<()> + Send + Sync>;

/// One per session. Operators find it in their task's context and report a batch at a time.
#[derive(Default)]
pub struct Tally {
    totals: Mutex<Totals>,
    keeper: Mutex<Option<Keeper>>,
    watchers: Mutex<BTreeMap<String, Keeper>>,
    remainders: Mutex<BTreeMap<String, Arc<Remainders>>>,
}

impl Tally {
    pub fn of(context: &TaskContext) -> Arc<Self> {
        context.session_config().get_extension().unwrap_or_default()
    }

    /// Announces input that is about to be read, for the progress bar.
    pub fn expect(&self, bytes: u64) {
        lock(&self.totals).expected_bytes += bytes;
    }

    /// Adds `counts`, whose `rejected` is the number of `rejects`.
    pub fn report(&self, source: &str, counts: &Counts, rejects: Vec<Reject>) -> Result<()> {
        let keeper = lock(&self.keeper).clone();
        let watcher = lock(&self.watchers).get(source).cloned();
        for keep in watcher.into_iter().chain(keeper).filter(|_| !rejects.is_empty()) {
            keep(&rejects)?;
        }
        let mut totals = lock(&self.totals);
        totals.sources.entry(source.to_owned()).or_default().add(counts);
        totals.examples.extend(rejects);
        totals.examples.sort();
        totals.examples.truncate(EXAMPLES);
        Ok(())
    }

    /// Says something once in the summary.
    pub fn warn(&self, warning: String) {
        let mut totals = lock(&self.totals);
        if !totals.warnings.contains(&warning) {
            totals.warnings.push(warning);
        }
    }

    pub fn totals(&self) -> Totals {
        lock(&self.totals).clone()
    }

    /// Returns the totals so far and starts again.
    pub fn take(&self) -> Totals {
        std::mem::take(&mut lock(&self.totals))
    }

    /// Shows `source`'s rejects to `watcher` before they are kept, in place of any earlier watcher.
    pub fn watch_rejects(&self, source: &str, watcher: Keeper) {
        lock(&self.watchers).insert(source.to_owned(), watcher);
    }

    /// In a replay: all that a scan of `source` may give of the records that it names.
    pub fn remainders(&self, source: &str) -> Option<Arc<Remainders>> {
        lock(&self.remainders).get(source).cloned()
    }

    pub fn set_remainders(&self, source: &str, remainders: Remainders) {
        lock(&self.remainders).insert(source.to_owned(), Arc::new(remainders));
    }

    /// Sends every reject to `keeper` from now on.
    pub fn keep_rejects(&self, keeper: Option<Keeper>) {
        *lock(&self.keeper) = keeper;
    }
}

/// A panic elsewhere already fails the run, so poisoning adds nothing.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
