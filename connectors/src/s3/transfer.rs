//! Whole files to and from a bucket, several at a time and in bounded memory. Each appears whole or not at all.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store_s3::{ObjectStore, ObjectStoreExt};
use tokio::sync::Semaphore;
use weir_engine::{Error, Result};

use super::{Client, found, path, wait};
use crate::blocking;

const PART_BYTES: u64 = 16 << 20;
const MOST_PARTS: u64 = 10_000;
const FILES_AT_ONCE: usize = 16;
const PARTS_AT_ONCE: usize = 4;
const MIB_IN_FLIGHT: u64 = 128;

static ROOM: Semaphore = Semaphore::const_new(MIB_IN_FLIGHT as usize);

fn parts(size: u64) -> impl Iterator<Item = Range<u64>> + Send {
    let part = PART_BYTES.max(size.div_ceil(MOST_PARTS));
    (0..size).step_by(part as usize).map(move |start| start..size.min(start + part))
}

/// Held for as long as that many bytes are in memory.
async fn room(bytes: u64) -> impl Send {
    ROOM.acquire_many(bytes.div_ceil(1 << 20).min(MIB_IN_FLIGHT) as u32).await
}

async fn read(file: PathBuf, range: Range<u64>) -> Result<Bytes> {
    blocking(move || {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        File::open(&file)
            .and_then(|open| open.read_exact_at(&mut bytes, range.start))
            .map_err(Error::at(&file))?;
        Ok(bytes.into())
    })
    .await
}

impl Client {
    pub fn upload(self: &Arc<Self>, files: Vec<(String, PathBuf)>) -> Result<()> {
        self.each(files, Self::upload_one)
    }

    /// An object that is missing is passed over.
    pub fn download(self: &Arc<Self>, files: Vec<(String, PathBuf)>) -> Result<()> {
        self.each(files, Self::download_one)
    }

    fn each<F: Future<Output = Result<()>> + Send + 'static>(
        self: &Arc<Self>,
        files: Vec<(String, PathBuf)>,
        one: fn(Arc<Self>, String, PathBuf) -> F,
    ) -> Result<()> {
        let jobs = Vec::from_iter(files.into_iter().map(|(key, file)| one(Arc::clone(self), key, file)));
        wait(stream::iter(jobs).buffer_unordered(FILES_AT_ONCE).try_collect())
    }

    async fn upload_one(self: Arc<Self>, key: String, file: PathBuf) -> Result<()> {
        let (path, size) = (path(&key)?, file.metadata().map_err(Error::at(&file))?.len());
        if size <= PART_BYTES {
            let _room = room(size).await;
            let bytes = read(file, 0..size).await?;
            return self.store.put(&path, bytes.into()).await.map(drop).map_err(self.at(&key));
        }
        let mut upload = self.store.put_multipart(&path).await.map_err(self.at(&key))?;
        let sent: Result<()> = async {
            let mut sending = tokio::task::JoinSet::new();
            for range in parts(size) {
                let room = room(range.end - range.start).await;
                let part = upload.put_part(read(file.clone(), range).await?.into());
                sending.spawn(async move {
                    let _room = room;
                    part.await
                });
                while let Some(ended) = sending.try_join_next() {
                    ended.map_err(|error| Error::Internal(error.to_string()))?.map_err(self.at(&key))?;
                }
            }
            sending.join_all().await.into_iter().collect::<Result<(), _>>().map_err(self.at(&key))?;
            upload.complete().await.map(drop).map_err(self.at(&key))
        }
        .await;
        if sent.is_err() {
            upload.abort().await.ok();
        }
        sent
    }

    async fn download_one(self: Arc<Self>, key: String, file: PathBuf) -> Result<()> {
        let Some(listed) = self.head(&key).await? else { return Ok(()) };
        let draft =
            tempfile::NamedTempFile::new_in(file.parent().unwrap_or(&file)).map_err(Error::at(&file))?;
        let part = |range: Range<u64>| {
            let (client, key, draft, file) = (&self, &key, draft.as_file(), &file);
            async move {
                let _room = room(range.end - range.start).await;
                let bytes =
                    client.store.get_range(&path(key)?, range.clone()).await.map_err(client.at(key))?;
                draft.write_all_at(&bytes, range.start).map_err(Error::at(file))
            }
        };
        let parts = Vec::from_iter(parts(listed.size).map(part));
        stream::iter(parts).buffer_unordered(PARTS_AT_ONCE).try_collect::<()>().await?;
        blocking(move || {
            draft.as_file().sync_data().map_err(Error::at(&file))?;
            draft.persist(&file).map(drop).map_err(|failed| Error::at(&file)(failed.error))
        })
        .await
    }

    pub fn remove(self: &Arc<Self>, keys: Vec<String>) -> Result<()> {
        let Some(first) = keys.first().cloned() else { return Ok(()) };
        let paths = keys.iter().map(|key| path(key).map(Ok)).collect::<Result<Vec<_>>>()?;
        let client = Arc::clone(self);
        wait(async move {
            let mut removed = client.store.delete_stream(stream::iter(paths).boxed());
            while let Some(outcome) = removed.next().await {
                found(outcome).map_err(client.at(&first))?;
            }
            Ok(())
        })
    }
}
