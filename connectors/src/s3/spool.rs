//! The latest blocks that were fetched, in one temporary file of a fixed size that is written round and round.
//!
//! An object is read for its first bytes, for its digest and for its rows. The spool makes that one download.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use bytes::Bytes;
use foldhash::HashMap;
use tokio::sync::Semaphore;
use weir_engine::{Error, Result, lock};

use super::jobs;
use super::transport::again;

pub const CAPACITY: u64 = 2 << 30;
const MOST_BLOCKS: usize = 1 << 20;

/// A request takes one, and one more for each MiB.
static ROOM: Semaphore = Semaphore::const_new(128);
static SPOOL: LazyLock<Spool> = LazyLock::new(Spool::default);

/// An object's version, and a range of it.
pub type Key = (u64, u64, u64);

/// How many bytes had been written before it, or `None` if the object is no longer as it was listed.
#[derive(Default)]
pub struct Block(OnceLock<Result<Option<u64>>>);

#[derive(Default)]
struct Spool {
    file: OnceLock<File>,
    /// Counts bytes before they are written, so that a reader can tell afterwards whether it was overtaken.
    written: AtomicU64,
    writing: Mutex<()>,
    blocks: Mutex<Blocks>,
}

#[derive(Default)]
struct Blocks {
    by_key: HashMap<Key, Arc<Block>>,
    /// Those that have arrived, oldest first, with their places.
    stored: VecDeque<(Key, u64)>,
}

fn failed(source: io::Error) -> Error {
    Error::at(format!("a temporary file in {}", std::env::temp_dir().display()))(source)
}

/// The block, which `fetch` gets unless it is here or on its way.
pub fn block<F>(key: Key, fetch: impl FnOnce() -> F) -> Result<Arc<Block>>
where
    F: Future<Output = Result<Option<Bytes>>> + Send + 'static,
{
    let mut blocks = lock(&SPOOL.blocks);
    if let Some(known) = blocks.by_key.get(&key).filter(|known| !known.is_overwritten()) {
        return Ok(Arc::clone(known));
    }
    let block = Arc::<Block>::default();
    let (arriving, fetch) = (Arrival(key, Arc::clone(&block)), fetch());
    blocks.by_key.insert(key, Arc::clone(&block));
    drop(blocks);
    jobs::spawn(async move {
        let _room = ROOM.acquire_many(1 + (key.2 - key.1).div_ceil(1 << 20) as u32).await;
        let fetched = fetch.await;
        arriving.end(
            fetched.and_then(|bytes| bytes.map(|bytes| SPOOL.write(&bytes).map_err(failed)).transpose()),
        );
    })?;
    Ok(block)
}

/// Wakes the block's readers, whatever becomes of its request.
struct Arrival(Key, Arc<Block>);

impl Arrival {
    fn end(&self, outcome: Result<Option<u64>>) {
        let blocks = &mut *lock(&SPOOL.blocks);
        match outcome {
            Ok(Some(place)) => blocks.stored.push_back((self.0, place)),
            // Whoever asks next tries afresh.
            _ => drop(blocks.by_key.remove(&self.0)),
        }
        self.1.0.get_or_init(|| outcome);
        while let Some(&(key, place)) = blocks.stored.front()
            && (blocks.stored.len() > MOST_BLOCKS || !SPOOL.holds(place))
        {
            blocks.stored.pop_front();
            if blocks.by_key.get(&key).is_some_and(|block| block.place() == Some(place)) {
                blocks.by_key.remove(&key);
            }
        }
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        if self.1.0.get().is_none() {
            self.end(Err(Error::Internal("a request to S3 was abandoned".into())));
        }
    }
}

impl Spool {
    fn holds(&self, place: u64) -> bool {
        self.written.load(SeqCst) - place <= CAPACITY
    }

    fn write(&self, bytes: &[u8]) -> io::Result<u64> {
        let _turn = lock(&self.writing);
        let file = match self.file.get() {
            Some(file) => file,
            None => {
                let file = tempfile::tempfile()?;
                self.file.get_or_init(|| file)
            }
        };
        let (next, length) = (self.written.load(SeqCst), bytes.len() as u64);
        let place = if next % CAPACITY + length > CAPACITY { next.next_multiple_of(CAPACITY) } else { next };
        self.written.store(place + length, SeqCst);
        file.write_all_at(bytes, place % CAPACITY).map(|()| place)
    }
}

impl Block {
    fn place(&self) -> Option<u64> {
        *self.0.get()?.as_ref().ok()?
    }

    fn is_overwritten(&self) -> bool {
        self.place().is_some_and(|place| !SPOOL.holds(place))
    }

    /// Waits. Returns whether the object is still as it was listed.
    pub fn arrives(&self) -> Result<bool> {
        let outcome = self.0.get().unwrap_or_else(|| jobs::idle(|| self.0.wait()));
        outcome.as_ref().map(Option::is_some).map_err(again)
    }

    /// Of one that has arrived. Returns whether it was still in the spool.
    pub fn read(&self, buffer: &mut [u8], offset: u64) -> Result<bool> {
        let Some((place, file)) = self.place().zip(SPOOL.file.get()) else { return Ok(false) };
        file.read_exact_at(buffer, place % CAPACITY + offset).map_err(failed)?;
        Ok(SPOOL.holds(place))
    }
}
