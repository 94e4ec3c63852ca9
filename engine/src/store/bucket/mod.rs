//! A data folder in a bucket, under the names that it would have on a disk.
//!
//! A run takes a `lease` and works in a local `mirror` of its pipeline. A query reads the bucket itself.

mod lease;
mod mirror;
mod sweep;

use std::fmt::Debug;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use chrono::{DateTime, Utc};

pub(super) use self::lease::{Lease, Notice};
pub(super) use self::mirror::Mirror;
use super::Manifest;
use crate::Result;

/// Objects under one prefix, which names leave out. Every call waits for its answer, and sees all earlier writes.
pub trait Bucket: Debug + Send + Sync {
    /// As the user wrote it.
    fn url(&self) -> &str;

    /// Tells it from a bucket of the same name on another server.
    fn fingerprint(&self) -> String;

    /// Every object below `folder`, by name.
    fn list(&self, folder: &str) -> Result<Vec<Listed>>;

    /// The last parts of the names of the folders in `folder`.
    fn folders(&self, folder: &str) -> Result<Vec<String>>;

    fn read(&self, name: &str) -> Result<Option<(Listed, Bytes)>>;

    fn read_ranges(&self, name: &str, ranges: Vec<Range<u64>>) -> Result<Option<Vec<Bytes>>>;

    /// The new tag, or `None` if the condition did not hold. It may be this write, repeated, that broke it.
    fn write(&self, name: &str, bytes: Bytes, condition: Condition) -> Result<Option<String>>;

    fn upload(&self, files: Vec<(String, PathBuf)>) -> Result<()>;

    /// Each file appears whole. An object that is missing is passed over.
    fn download(&self, files: Vec<(String, PathBuf)>) -> Result<()>;

    fn remove(&self, names: Vec<String>) -> Result<()>;
}

#[derive(Debug, Clone)]
pub struct Listed {
    pub name: String,
    pub bytes: u64,
    /// Changes with the content.
    pub tag: String,
    pub modified: DateTime<Utc>,
}

#[derive(Debug, Clone)]
pub enum Condition {
    None,
    Absent,
    Tagged(String),
}

impl Condition {
    fn unchanged(tag: Option<String>) -> Self {
        tag.map_or(Self::Absent, Self::Tagged)
    }
}

/// An object or a folder.
#[derive(Debug, Clone)]
pub(super) struct Remote {
    pub bucket: Arc<dyn Bucket>,
    pub name: String,
}

impl Remote {
    pub fn join(&self, name: &str) -> Self {
        Self { bucket: Arc::clone(&self.bucket), name: format!("{}/{name}", self.name) }
    }

    pub fn url(&self) -> PathBuf {
        format!("{}/{}", self.bucket.url(), self.name).into()
    }

    pub fn list(&self) -> Result<Vec<Listed>> {
        self.bucket.list(&self.name)
    }

    pub fn read(&self) -> Result<Option<(Listed, Bytes)>> {
        self.bucket.read(&self.name)
    }

    fn write(&self, bytes: Bytes, condition: Condition) -> Result<Option<String>> {
        self.bucket.write(&self.name, bytes, condition)
    }

    /// Of a pipeline's folder, oldest first.
    pub fn manifests(&self) -> Result<Vec<Listed>> {
        let mut manifests = self.join("manifests").list()?;
        manifests.retain(|listed| listed.name.ends_with(".json"));
        Ok(manifests)
    }

    /// `None` if it has been superseded and removed since it was listed.
    pub fn manifest(&self, listed: &Listed) -> Result<Option<Manifest>> {
        let object = Self { name: listed.name.clone(), ..self.clone() };
        object.read()?.map(|(_, bytes)| Manifest::from_bytes(&bytes, &object.url())).transpose()
    }
}
