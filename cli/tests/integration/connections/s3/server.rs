//! A MinIO with one bucket, `weir`, that lasts as long as its test.

use std::process::Command;

use futures::{StreamExt, TryStreamExt, stream};
use object_store_s3::aws::{AmazonS3, AmazonS3Builder};
use object_store_s3::path::Path;
use object_store_s3::{Attribute, ClientOptions, ObjectStore, ObjectStoreExt, PutOptions};

use crate::connections::Service;
use crate::support::{Sandbox, finish, repository};

pub struct S3Server {
    service: Service,
    store: AmazonS3,
    runtime: tokio::runtime::Runtime,
    _folder: tempfile::TempDir,
}

impl S3Server {
    pub const KEY_ID: &str = "weir-tests";
    pub const SECRET: &str = "correct-horse-battery";

    pub fn start() -> Self {
        let (script, folder) = (repository().join("scripts/s3-server"), tempfile::tempdir().unwrap());
        finish(Command::new(&script).arg("install"), "").exits(0);
        let run = |port: u16| {
            let mut command = Command::new(&script);
            command.arg("run").arg(folder.path()).arg(port.to_string());
            command
        };
        let service = Service::on_free_port(run, "/minio/health/cluster");
        #[allow(deprecated, reason = "ring is the provider that is built")]
        let provider = rustls::crypto::ring::default_provider();
        provider.install_default().ok();
        let store = AmazonS3Builder::new()
            .with_client_options(ClientOptions::new().with_allow_http(true).with_no_system_certificates(true))
            .with_endpoint(service.url())
            .with_bucket_name("weir")
            .with_access_key_id(Self::KEY_ID)
            .with_secret_access_key(Self::SECRET);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        Self { service, store: store.build().unwrap(), runtime, _folder: folder }
    }

    pub fn url(&self) -> String {
        self.service.url()
    }

    /// Has `pipeline` as `p.yaml`, and the connection `lake` to this server.
    pub fn sandbox(&self, pipeline: &str) -> Sandbox {
        Self::sandbox_at(&self.url(), pipeline)
    }

    /// The same, through a relay.
    pub fn sandbox_at(url: &str, pipeline: &str) -> Sandbox {
        let sandbox = Sandbox::with(pipeline);
        let keys = "key_id: {file: key-id}, secret: {file: secret}";
        sandbox.write(
            "weir.yaml",
            format!("connections:\n  lake: {{type: s3, bucket: weir, url: '{url}', {keys}}}\n"),
        );
        sandbox.write("key-id", Self::KEY_ID);
        sandbox.write("secret", Self::SECRET);
        sandbox
    }

    pub fn put(&self, key: &str, bytes: impl Into<Vec<u8>>) {
        self.put_all([(key.to_owned(), bytes.into())]);
    }

    pub fn put_all(&self, objects: impl IntoIterator<Item = (String, Vec<u8>)>) {
        let put = |(key, bytes): (String, Vec<u8>)| async move {
            // As many uploaders do. A client that acted on it would lose the object's ranges.
            let encoding = key.ends_with(".gz").then_some((Attribute::ContentEncoding, "gzip"));
            let options = PutOptions { attributes: encoding.into_iter().collect(), ..PutOptions::default() };
            self.store.put_opts(&Path::parse(key).unwrap(), bytes.into(), options).await.unwrap();
        };
        self.runtime.block_on(stream::iter(objects).for_each_concurrent(16, put));
    }

    pub fn get(&self, key: &str) -> Vec<u8> {
        let get = async { self.store.get(&Path::parse(key).unwrap()).await?.bytes().await };
        self.runtime.block_on(get).unwrap().into()
    }

    pub fn delete(&self, key: &str) {
        self.runtime.block_on(self.store.delete(&Path::parse(key).unwrap())).unwrap();
    }

    /// Those below `folder`, in order.
    pub fn keys(&self, folder: &str) -> Vec<String> {
        let keys =
            self.store.list(Some(&Path::parse(folder).unwrap())).map_ok(|object| object.location.to_string());
        let mut keys: Vec<String> = self.runtime.block_on(keys.try_collect()).unwrap();
        keys.sort();
        keys
    }
}
