//! A prefix of a bucket as the data folder.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use object_store_s3::path::Path;
use object_store_s3::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, UpdateVersion};
use weir_engine::store::{Bucket, Condition, Listed, Store};
use weir_engine::{Engine, Error, Result};

use super::{Client, Place, found, path, wait};

/// For `--data s3://BUCKET/PREFIX`.
pub fn data_folder(engine: &Engine, url: &str) -> Result<Store> {
    let place = Place::new(engine, None, url).map_err(|error| match error {
        Error::Config(problems) => {
            let placed = |problem| weir_engine::Problem { key: vec!["--data".into()], ..problem };
            Error::Config(problems.into_iter().map(placed).collect())
        }
        other => other,
    })?;
    Store::in_bucket(Arc::new(Folder { url: url.trim_end_matches('/').to_owned(), place }))
}

#[derive(Debug)]
struct Folder {
    url: String,
    place: Place,
}

impl Folder {
    fn key(&self, name: &str) -> String {
        self.place.folder() + name
    }

    fn object(&self, name: &str) -> Result<(Arc<Client>, Path)> {
        Ok((Arc::clone(&self.place.client), path(&self.key(name))?))
    }

    fn keys(&self, files: Vec<(String, PathBuf)>) -> Vec<(String, PathBuf)> {
        files.into_iter().map(|(name, file)| (self.key(&name), file)).collect()
    }

    fn listed(&self, object: ObjectMeta) -> Listed {
        let key: &str = object.location.as_ref();
        Listed {
            name: key.strip_prefix(&self.place.folder()).unwrap_or(key).to_owned(),
            bytes: object.size,
            tag: object.e_tag.unwrap_or_default(),
            modified: object.last_modified,
        }
    }
}

impl Bucket for Folder {
    fn url(&self) -> &str {
        &self.url
    }

    fn fingerprint(&self) -> String {
        self.place.fingerprint()
    }

    fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        let (client, key) = self.object(folder)?;
        let pages = wait(async move { client.list(&format!("{key}/"), None).await })?;
        // Some tools mark a folder with an empty object.
        Ok(pages
            .objects
            .into_iter()
            .filter(|object| object.size > 0)
            .map(|object| self.listed(object))
            .collect())
    }

    fn folders(&self, folder: &str) -> Result<Vec<String>> {
        let (client, key) = self.object(folder)?;
        wait(async move {
            let listed =
                client.store.list_with_delimiter(Some(&key)).await.map_err(client.at(key.as_ref()))?;
            Ok(listed.common_prefixes.iter().filter_map(Path::filename).map(str::to_owned).collect())
        })
    }

    fn read(&self, name: &str) -> Result<Option<(Listed, Bytes)>> {
        let (client, key) = self.object(name)?;
        let object = wait(async move {
            let Some(reply) = found(client.store.get(&key).await).map_err(client.at(key.as_ref()))? else {
                return Ok(None);
            };
            Ok(Some((reply.meta.clone(), reply.bytes().await.map_err(client.at(key.as_ref()))?)))
        })?;
        Ok(object.map(|(listed, bytes)| (self.listed(listed), bytes)))
    }

    fn read_ranges(&self, name: &str, ranges: Vec<Range<u64>>) -> Result<Option<Vec<Bytes>>> {
        let (client, key) = self.object(name)?;
        wait(
            async move { found(client.store.get_ranges(&key, &ranges).await).map_err(client.at(key.as_ref())) },
        )
    }

    fn write(&self, name: &str, bytes: Bytes, condition: Condition) -> Result<Option<String>> {
        let (client, key) = self.object(name)?;
        let mode = match condition {
            Condition::None => PutMode::Overwrite,
            Condition::Absent => PutMode::Create,
            Condition::Tagged(tag) => PutMode::Update(UpdateVersion { e_tag: Some(tag), version: None }),
        };
        wait(async move {
            use object_store_s3::Error::{AlreadyExists, Precondition};
            match client.store.put_opts(&key, bytes.into(), mode.into()).await {
                Err(AlreadyExists { .. } | Precondition { .. }) => Ok(None),
                written => Ok(Some(written.map_err(client.at(key.as_ref()))?.e_tag.unwrap_or_default())),
            }
        })
    }

    fn upload(&self, files: Vec<(String, PathBuf)>) -> Result<()> {
        self.place.client.upload(self.keys(files))
    }

    fn download(&self, files: Vec<(String, PathBuf)>) -> Result<()> {
        self.place.client.download(self.keys(files))
    }

    fn remove(&self, names: Vec<String>) -> Result<()> {
        self.place.client.remove(names.iter().map(|name| self.key(name)).collect())
    }
}
