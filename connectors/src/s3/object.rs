//! One version of an object, read at any offset like a file.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use object_store_s3::{GetOptions, ObjectMeta, ObjectStore};
use serde::{Deserialize, Serialize};
use weir_engine::{Engine, Error, Result};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::spool::{self, Block};
use super::{Address, Client, path, wait};

const BLOCK: u64 = 4 << 20;
/// Enough to decompress the start of any zstd file.
const SMALL_FIRST_BLOCK: u64 = 256 << 10;
const AHEAD_BYTES: u64 = 32 << 20;
const AHEAD_OBJECTS: usize = 96;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Object {
    address: Arc<Address>,
    /// Unset in a plan from another process, until [`Self::connect`].
    #[serde(skip)]
    client: OnceLock<Arc<Client>>,
    key: String,
    tag: Option<String>,
    pub size: u64,
    pub modified: SystemTime,
    /// Of its bucket, key, ETag and size.
    pub stamp: u64,
    first_block: u64,
}

/// Starts to fetch what will soon be read.
pub struct Prefetch;

impl Prefetch {
    /// How many bytes can be fetched and still be there when they are read.
    pub const ROOM: u64 = spool::CAPACITY / 4 * 3;

    /// Takes as many of `upcoming` as keep the network busy.
    pub fn start<'a>(upcoming: impl Iterator<Item = (&'a Object, Range<u64>)>) {
        let mut room = AHEAD_BYTES;
        for (object, range) in upcoming.take(AHEAD_OBJECTS) {
            let mut offset = range.start;
            while offset < range.end.min(object.size) {
                let block = object.block_at(offset);
                // The reader meets the same error.
                if room == 0 || object.fetch(&block).is_err() {
                    return;
                }
                (room, offset) = (room.saturating_sub(block.end - block.start), block.end);
            }
        }
    }
}

impl Object {
    pub(crate) fn new(client: &Arc<Client>, listed: ObjectMeta) -> Self {
        let ObjectMeta { location: key, size, e_tag: tag, last_modified, .. } = listed;
        // Servers differ in whether a listing's ETags have their quotes.
        let tag = tag.filter(|tag| !tag.is_empty()).map(|tag| format!("\"{}\"", tag.trim_matches('"')));
        let version = tag.clone().unwrap_or_else(|| last_modified.timestamp().to_string());
        // 0 is the stamp of a file that has gone.
        let stamp = xxh3_64(format!("{}/{key}\0{version}\0{size}", client.address.bucket).as_bytes()).max(1);
        let modified = SystemTime::from(last_modified).max(SystemTime::UNIX_EPOCH);
        let (address, client) = (Arc::clone(&client.address), Arc::clone(client).into());
        Self { address, client, key: key.into(), tag, size, modified, stamp, first_block: BLOCK }
    }

    pub fn connect(&self, engine: &Engine) -> Result<()> {
        if self.client.get().is_none() {
            let client = Client::shared(engine, self.address.connection.as_deref(), &self.address.bucket)?;
            self.client.get_or_init(|| client);
        }
        Ok(())
    }

    fn client(&self) -> Result<&Arc<Client>> {
        self.client.get().ok_or_else(|| Error::Internal(format!("{} has no connection", self.url())))
    }

    pub fn url(&self) -> String {
        self.address.url(&self.key)
    }

    /// What looking at its first bytes fetches.
    pub fn first_bytes(&self) -> u64 {
        self.size.min(self.first_block)
    }

    /// For one among so many that most of its first block would have left the spool by the time it is read.
    pub fn sparingly(self) -> Self {
        Self { first_block: SMALL_FIRST_BLOCK, ..self }
    }

    /// Itself with its first bytes fetched, or what has replaced it since the listing, if anything has.
    pub fn latest(mut self) -> Result<Option<Self>> {
        const TRIES: usize = 4;
        for _ in 0..TRIES {
            if self.size == 0 || self.fetch(&self.block_at(0))?.arrives()? {
                return Ok(Some(self).filter(|object| object.size > 0));
            }
            let (client, key) = (Arc::clone(self.client()?), self.key.clone());
            let Some(listed) = wait(async move { client.head(&key).await })? else { return Ok(None) };
            self = Self { first_block: self.first_block, ..Self::new(self.client()?, listed) };
        }
        Err(self.changed())
    }

    fn changed(&self) -> Error {
        if let Some(client) = self.client.get() {
            client.surprises.fetch_add(1, Relaxed);
        }
        Error::Unavailable(format!("{} was replaced or removed while it was being read", self.url()))
    }

    fn block_at(&self, offset: u64) -> Range<u64> {
        let Some(past) = offset.checked_sub(self.first_block) else { return 0..self.first_bytes() };
        let start = offset - past % BLOCK;
        start..self.size.min(start + BLOCK)
    }

    fn fetch(&self, range: &Range<u64>) -> Result<Arc<Block>> {
        let version = xxh3_64_with_seed(self.client()?.fingerprint.as_bytes(), self.stamp);
        spool::block((version, range.start, range.end), || self.clone().get(range.clone()))
    }

    async fn get(self, range: Range<u64>) -> Result<Option<bytes::Bytes>> {
        let client = self.client()?;
        let part = (range != (0..self.size)).then(|| range.into());
        let options = GetOptions { if_match: self.tag.clone(), range: part, ..GetOptions::default() };
        let reply = match client.store.get_opts(&path(&self.key)?, options).await {
            Err(object_store_s3::Error::NotFound { .. } | object_store_s3::Error::Precondition { .. }) => {
                return Ok(None);
            }
            other => other.map_err(client.at(&self.key))?,
        };
        // For a server that ignores the condition.
        if Self::new(client, reply.meta.clone()).stamp != self.stamp {
            return Ok(None);
        }
        reply.bytes().await.map(Some).map_err(client.at(&self.key))
    }

    /// `in_order` says that what follows will be read next.
    pub fn read_exact_at(&self, mut buffer: &mut [u8], mut offset: u64, in_order: bool) -> Result<()> {
        if offset.saturating_add(buffer.len() as u64) > self.size {
            return Err(Error::Internal(format!("a read past the end of {}", self.url())));
        }
        while !buffer.is_empty() {
            let range = self.block_at(offset);
            let (block, length) = (self.fetch(&range)?, (range.end - offset).min(buffer.len() as u64));
            // A look at the first bytes goes no further.
            if in_order && offset + length >= SMALL_FIRST_BLOCK {
                Prefetch::start([(self, range.end..self.size)].into_iter());
            }
            if !block.arrives()? {
                return Err(self.changed());
            }
            if block.read(&mut buffer[..length as usize], offset - range.start)? {
                (buffer, offset) = (&mut buffer[length as usize..], offset + length);
            }
        }
        Ok(())
    }
}
