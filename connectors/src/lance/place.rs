//! Where a dataset is, and how Lance reaches it.

use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use async_trait::async_trait;
use form_urlencoded::byte_serialize;
use futures::FutureExt;
use lance::Dataset;
use lance::dataset::builder::DatasetBuilder;
use lance::session::Session;
use lance_io::object_store::{
    DEFAULT_DOWNLOAD_RETRY_COUNT, DEFAULT_LOCAL_IO_PARALLELISM, ObjectStore, ObjectStoreParams,
    ObjectStoreProvider, ObjectStoreRegistry,
};
use object_store_s3::local::LocalFileSystem;
use url::Url;
use weir_engine::config::ConfigPath;
use weir_engine::{Engine, Error, Problem, Result};

use crate::s3;

/// For each of Lance's two caches, whose defaults are gigabytes.
const CACHE_BYTES: usize = 64 << 20;
/// Lance's name for local files that it leaves to an object store. Its own writer does not sync them.
const SYNCED_FILES: &str = "file-object-store";

/// A version's number, or a tag.
#[derive(Debug, Clone)]
pub struct Version(pub String);

impl FromStr for Version {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self(text.to_owned()))
    }
}

weir_engine::config_from_text!(Version);

pub struct Place {
    /// As the user wrote it.
    name: String,
    pub uri: String,
    pub session: Arc<Session>,
}

impl Place {
    pub fn for_reading(engine: &Engine, connection: Option<&str>, path: &ConfigPath) -> Result<Arc<Self>> {
        Self::new(engine, connection, path, "file")
    }

    pub fn for_writing(engine: &Engine, connection: Option<&str>, path: &ConfigPath) -> Result<Arc<Self>> {
        Self::new(engine, connection, path, SYNCED_FILES)
    }

    fn new(
        engine: &Engine,
        connection: Option<&str>,
        path: &ConfigPath,
        local_scheme: &str,
    ) -> Result<Arc<Self>> {
        let stores = ObjectStoreRegistry::default();
        let uri = if path.text.starts_with(s3::SCHEME) {
            let (store, key) = s3::open(engine, connection, &path.text)?;
            stores.insert("s3", Arc::new(Given(store)));
            let bucket = path.text[s3::SCHEME.len()..].split('/').next().unwrap_or_default();
            // Lance takes an address, in which a key's `%`, `#` and `?` must be escaped.
            let parts =
                key.as_ref().split('/').map(|part| String::from_iter(byte_serialize(part.as_bytes())));
            format!("{}{bucket}/{}", s3::SCHEME, Vec::from_iter(parts).join("/").replace('+', "%20"))
        } else if path.text.contains("://") {
            return Err(Problem::new("a dataset is a folder, or an s3:// address").under("path").into());
        } else if connection.is_some() {
            return Err(Problem::new("only an s3:// path needs a connection").under("connection").into());
        } else {
            stores.insert(SYNCED_FILES, Arc::new(Given(Arc::new(LocalFileSystem::new().with_fsync(true)))));
            let folder = std::path::absolute(path.resolve()).map_err(Error::at(&path.text))?;
            let url =
                Url::from_file_path(folder).map_err(|()| Problem::new("this is no path").under("path"))?;
            format!("{local_scheme}://{}", url.path())
        };
        let session = Arc::new(Session::new(CACHE_BYTES, CACHE_BYTES, Arc::new(stores)));
        Ok(Arc::new(Self { name: path.text.clone(), uri, session }))
    }

    fn builder(&self) -> DatasetBuilder {
        DatasetBuilder::from_uri(&self.uri).with_session(Arc::clone(&self.session))
    }

    /// `None` if the dataset, or that version of it, does not exist.
    pub async fn find(&self, version: Option<&Version>) -> Result<Option<Arc<Dataset>>> {
        use lance::Error::{DatasetNotFound, NotFound, RefNotFound, VersionNotFound};
        let builder = match version.map(|Version(text)| (text.parse(), text)) {
            None => self.builder(),
            Some((Ok(number), _)) => self.builder().with_version(number),
            Some((Err(_), tag)) => self.builder().with_tag(tag),
        };
        match builder.load().boxed().await {
            Ok(dataset) => Ok(Some(Arc::new(dataset))),
            Err(DatasetNotFound { .. } | NotFound { .. } | RefNotFound { .. } | VersionNotFound { .. }) => {
                Ok(None)
            }
            Err(error) => Err(self.failure(error)),
        }
    }

    pub async fn open(&self, version: Option<&Version>) -> Result<Arc<Dataset>> {
        if let Some(dataset) = self.find(version).await? {
            return Ok(dataset);
        }
        let problem = match (version, self.find(None).await?) {
            (Some(Version(version)), Some(latest)) => {
                Problem::new(format!("{self} has no version `{version}`"))
                    .help(format!("its latest is {}", latest.version_id()))
                    .under("version")
            }
            _ => Problem::new(format!("there is no Lance dataset at `{}`", self.name)).under("path"),
        };
        Err(problem.into())
    }

    /// `None` once that version has been cleaned up.
    pub async fn at(&self, number: u64) -> Result<Option<Arc<Dataset>>> {
        self.find(Some(&Version(number.to_string()))).await
    }

    pub fn failure(&self, error: lance::Error) -> Error {
        use lance::Error::{CommitConflict, IO, RetryableCommitConflict, Timeout, TooMuchWriteContention};
        let mut causes =
            std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
        let of_store = causes.find_map(|cause| cause.downcast_ref::<object_store_s3::Error>());
        match of_store.filter(|_| self.uri.starts_with(s3::SCHEME)).map(s3::explain) {
            Some(Error::Unavailable(cause)) => return Error::Unavailable(format!("{self}: {cause}")),
            Some(other) => return Error::Refused(format!("{self}: {other}")),
            None => {}
        }
        let message = format!("{self}: {}", without_source_lines(&error.to_string()));
        match error {
            IO { .. } | Timeout { .. } => Error::Unavailable(message),
            CommitConflict { .. } | RetryableCommitConflict { .. } | TooMuchWriteContention { .. } => {
                Error::Unavailable(message)
            }
            _ => Error::Refused(message),
        }
    }
}

/// Lance's messages end with places in its own source.
fn without_source_lines(message: &str) -> String {
    let parts = message.split(", ").filter(|part| !part.contains(".rs:"));
    Vec::from_iter(parts.flat_map(|part| [", ", part]).skip(1)).concat().replace('\n', " ")
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the Lance dataset `{}`", self.name)
    }
}

/// Hands Lance a store that is already configured.
#[derive(Debug)]
struct Given(Arc<dyn object_store_s3::ObjectStore>);

#[async_trait]
impl ObjectStoreProvider for Given {
    async fn new_store(&self, url: Url, _: &ObjectStoreParams) -> lance::Result<ObjectStore> {
        // Some S3 servers need parts of one size, and not all list in order.
        let (has_even_parts, lists_in_order) = (true, false);
        Ok(ObjectStore::new(
            Arc::clone(&self.0),
            url,
            None,
            None,
            has_even_parts,
            lists_in_order,
            DEFAULT_LOCAL_IO_PARALLELISM,
            DEFAULT_DOWNLOAD_RETRY_COUNT,
            None,
        ))
    }
}
