//! S3 and the stores that speak its protocol.
//!
//! `connection` signs in and `transport` sends. The file source reads each `object` through the
//! `spool`, the file sink uses `transfer`, and `data` is the data folder.

mod connection;
mod data;
mod jobs;
mod object;
mod spool;
mod transfer;
mod transport;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use object_store_s3::aws::AmazonS3;
use object_store_s3::list::{PaginatedListOptions, PaginatedListStore};
use object_store_s3::path::Path;
use object_store_s3::{ObjectMeta, ObjectStore, ObjectStoreExt};
use serde::{Deserialize, Serialize};
use weir_engine::{Engine, Error, Problem, Result};

pub(crate) use self::connection::S3Connection;
pub use self::data::data_folder;
pub(crate) use self::jobs::{Job, wait};
pub(crate) use self::object::{Object, Prefetch};
pub use self::transport::explain;

pub const SCHEME: &str = "s3://";

/// The bucket of `url`, and the rest of `url` as a path in it. It reads no secret and sends nothing.
///
/// Requests are retried, so a conditional write may be refused because it has itself arrived before.
/// [`explain`] sorts the store's errors.
pub fn open(engine: &Engine, connection: Option<&str>, url: &str) -> Result<(Arc<dyn ObjectStore>, Path)> {
    let (bucket, key) = split(url)?;
    // Not shared with a `Place`, whose sockets must stay with the threads of `jobs`.
    Ok((connection::client(engine, connection, bucket)?.store, path(key)?))
}

/// All that another process needs to make the same client.
#[derive(Debug, Serialize, Deserialize)]
struct Address {
    connection: Option<String>,
    bucket: String,
}

#[derive(Debug)]
pub(crate) struct Client {
    store: Arc<AmazonS3>,
    address: Arc<Address>,
    /// Names the server and the bucket.
    fingerprint: String,
    /// How often an object was found to be other than it was listed.
    pub surprises: AtomicU64,
}

/// A key, a prefix or a glob in a bucket.
#[derive(Debug, Clone)]
pub(crate) struct Place {
    pub client: Arc<Client>,
    /// As it was written: nothing is percent-decoded.
    pub key: String,
}

/// What a listing found, and how many requests that took.
#[derive(Default)]
pub(crate) struct Pages {
    pub objects: Vec<ObjectMeta>,
    pub requests: u32,
}

fn split(url: &str) -> Result<(&str, &str)> {
    let rest = url.strip_prefix(SCHEME).unwrap_or_default();
    let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
    let is_name = bucket.starts_with(|c: char| c.is_ascii_alphanumeric())
        && bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    // It may hold credentials, so it is not quoted.
    let problem = || Problem::new("a bucket's address is s3://BUCKET/PREFIX, without a host or credentials");
    if is_name { Ok((bucket, key)) } else { Err(problem().under("path").into()) }
}

fn path(key: &str) -> Result<Path> {
    let problem = || {
        let problem = Problem::new(format!("`{}` cannot be used as a key", key.escape_debug()));
        problem.help("a key cannot have `//`, `.` or `..` as a part, or a control character").under("path")
    };
    Ok(Path::parse(key).ok().filter(|_| !key.starts_with('/')).ok_or_else(problem)?)
}

impl Place {
    pub fn new(engine: &Engine, connection: Option<&str>, url: &str) -> Result<Self> {
        let (bucket, key) = split(url)?;
        path(key)?;
        Ok(Self { client: Client::shared(engine, connection, bucket)?, key: key.to_owned() })
    }

    pub fn url(&self) -> String {
        self.client.url(&self.key)
    }

    /// What the keys below it start with.
    pub fn folder(&self) -> String {
        if self.key.is_empty() || self.key.ends_with('/') {
            self.key.clone()
        } else {
            format!("{}/", self.key)
        }
    }

    pub fn fingerprint(&self) -> String {
        weir_engine::store::fingerprint([self.client.fingerprint.as_str(), &self.folder()])
    }
}

impl Address {
    fn url(&self, key: &str) -> String {
        format!("{SCHEME}{}/{key}", self.bucket)
    }
}

impl Client {
    fn shared(engine: &Engine, connection: Option<&str>, bucket: &str) -> Result<Arc<Self>> {
        engine.client(&format!("{bucket} {connection:?}"), || connection::client(engine, connection, bucket))
    }

    pub fn url(&self, key: &str) -> String {
        self.address.url(key)
    }

    /// For `map_err`: names the object that an error is about.
    fn at<'a>(&'a self, key: &'a str) -> impl FnOnce(object_store_s3::Error) -> Error + 'a {
        move |error| match explain(&error) {
            Error::Unavailable(cause) => Error::Unavailable(format!("{}: {cause}", self.url(key))),
            Error::Refused(cause) => Error::Refused(format!("{}: {cause}", self.url(key))),
            other => other,
        }
    }

    /// The objects whose keys start with `prefix` and come after `after`, by key.
    pub async fn list(&self, prefix: &str, after: Option<String>) -> Result<Pages> {
        let mut pages = Pages::default();
        let mut options = PaginatedListOptions { offset: after, ..Default::default() };
        loop {
            let page = self.store.list_paginated(Some(prefix), options.clone()).await;
            let page = page.map_err(self.at(prefix))?;
            pages.objects.extend(page.result.objects);
            pages.requests += 1;
            options.page_token = page.page_token.filter(|token| !token.is_empty());
            if options.page_token.is_none() {
                pages.objects.sort_by(|a, b| a.location.cmp(&b.location));
                return Ok(pages);
            }
        }
    }

    pub async fn head(&self, key: &str) -> Result<Option<ObjectMeta>> {
        found(self.store.head(&path(key)?).await).map_err(self.at(key))
    }
}

fn found<T>(outcome: object_store_s3::Result<T>) -> object_store_s3::Result<Option<T>> {
    match outcome {
        Err(object_store_s3::Error::NotFound { .. }) => Ok(None),
        other => other.map(Some),
    }
}
