//! The `s3` connection, or the `AWS_*` variables in its place.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use object_store_s3::aws::{AmazonS3Builder, AwsCredential, AwsCredentialProvider};
use object_store_s3::list::{PaginatedListOptions, PaginatedListStore};
use object_store_s3::{CredentialProvider, ListResult, RetryConfig};
use schemars::JsonSchema;
use secrecy::ExposeSecret;
use serde::Deserialize;
use weir_engine::config::{ConfigPath, Duration, OneOrMany};
use weir_engine::{Connection, Content, Engine, Error, Problem, Result, Secret};

use super::transport::{Transport, explain};
use super::{Address, Client, SCHEME, split};
use crate::net::{Access, Endpoint};

/// What messages call the connection that the variables make.
const FROM_VARIABLES: &str = "S3";

/// Amazon S3, or a store that speaks its protocol.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct S3Connection {
    /// The buckets that it reaches. A path `s3://BUCKET/…` uses the connection that lists its bucket.
    bucket: OneOrMany<String>,
    /// The server, without a bucket: `https://…` or `http://…`. The default is Amazon's for the region.
    url: Option<String>,
    /// The default is `us-east-1`.
    region: Option<String>,
    /// The access key's id.
    key_id: Option<Secret>,
    /// The access key's secret.
    secret: Option<Secret>,
    /// For a temporary key.
    session_token: Option<Secret>,
    /// Instead of a key, sign in as this EC2 instance, ECS task or EKS pod.
    #[serde(default)]
    instance_role: bool,
    /// Instead of a key, send no credentials, as for a public bucket.
    #[serde(default)]
    anonymous: bool,
    /// A PEM file or a folder of the authorities to trust, in place of the system's.
    ca: Option<ConfigPath>,
    /// How long a request may go without an answer. The default is 2m.
    timeout: Option<Duration>,
}

pub(super) fn client(engine: &Engine, name: Option<&str>, bucket: &str) -> Result<Client> {
    let mut fitting = Vec::new();
    let all = engine.connections().filter(|(_, kind)| *kind == S3Connection::TYPE).map(|(name, _)| name);
    for name in name.map_or_else(|| all.collect(), |name| vec![name]) {
        let connection: S3Connection = engine.connection(name)?;
        if connection.bucket.0.iter().any(|listed| listed == bucket) {
            fitting.push((name, connection));
        }
    }
    let problem = match (&fitting[..], name) {
        ([(name, connection)], _) => return connection.client(name, bucket),
        ([], None) => return S3Connection::of_variables(bucket)?.client(FROM_VARIABLES, bucket),
        ([], Some(name)) => {
            Problem::new(format!("the connection `{name}` does not list the bucket `{bucket}`"))
                .help("add it to its `bucket`")
        }
        ([(first, _), (second, _), ..], _) => {
            Problem::new(format!("both `{first}` and `{second}` list the bucket `{bucket}`"))
                .help("choose one with `connection`, or list it only once")
        }
    };
    Err(problem.under("connection").into())
}

impl S3Connection {
    fn of_variables(bucket: &str) -> Result<Self> {
        let value = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let secret = |name: &str| value(name).map(|_| Secret::Env(name.to_owned()));
        let (key_id, key) = (secret("AWS_ACCESS_KEY_ID"), secret("AWS_SECRET_ACCESS_KEY"));
        if key_id.is_none() || key.is_none() {
            let problem = Problem::new(format!(
                "there are no credentials for the bucket `{bucket}`: add an `s3` connection that lists it to \
                 weir.yaml, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            ));
            return Err(problem.under("path").into());
        }
        Ok(Self {
            url: value("AWS_ENDPOINT_URL_S3").or_else(|| value("AWS_ENDPOINT_URL")),
            region: value("AWS_REGION").or_else(|| value("AWS_DEFAULT_REGION")),
            key_id,
            secret: key,
            session_token: secret("AWS_SESSION_TOKEN"),
            ca: value("AWS_CA_BUNDLE").map(ConfigPath::new),
            ..Self::default()
        })
    }

    fn client(&self, name: &str, bucket: &str) -> Result<Client> {
        let mistake = |message: &str| {
            Error::from(Problem::new(format!("the connection `{name}` {message}")).under("connection"))
        };
        let region = self.region.as_deref().unwrap_or("us-east-1");
        if !region.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
            return Err(mistake("has a `region` that is no region's name"));
        }
        // A bucket with a dot in its name would not match Amazon's certificate as a host.
        let is_host = self.url.is_none() && !bucket.contains('.');
        let host = if is_host { format!("{bucket}.s3") } else { "s3".into() };
        let url = self.url.clone().unwrap_or_else(|| format!("https://{host}.{region}.amazonaws.com"));
        let access = Access { url, ca: self.ca.clone(), timeout: self.timeout, ..Access::default() };
        let endpoint = Endpoint::new(name, access)?;
        if endpoint.url().query().is_some() {
            return Err(mistake("has a query in its `url`"));
        }
        // The builder is always given credentials. Without them it would ask the instance metadata service.
        let credentials: AwsCredentialProvider = match (
            &self.key_id,
            &self.secret,
            self.instance_role,
            self.anonymous,
        ) {
            (Some(_), Some(_), false, false) | (None, None, false, true) => Arc::new(Key(self.clone())),
            (None, None, true, false) => role(bucket, region)?,
            _ => {
                return Err(mistake(
                    "needs exactly one of: `key_id` with `secret`, `instance_role: true`, `anonymous: true`",
                ));
            }
        };
        let fingerprint = weir_engine::store::fingerprint([endpoint.fingerprint().as_str(), bucket]);
        let advice = match self.key_id {
            _ if self.bucket.0.is_empty() => {
                "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and what they are allowed"
            }
            Some(_) => "check its `key_id` and `secret`, and what they are allowed",
            None => "check what it is allowed",
        };
        let store = AmazonS3Builder::new()
            .with_bucket_name(bucket)
            .with_region(region)
            .with_endpoint(endpoint.url().as_str().trim_end_matches('/'))
            .with_virtual_hosted_style_request(is_host)
            .with_credentials(credentials)
            .with_skip_signature(self.anonymous)
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
            .with_http_connector(Transport::new(endpoint, advice))
            .build()
            .map_err(|error| explain(&error))?;
        let connection = (!self.bucket.0.is_empty()).then(|| name.to_owned());
        let address = Arc::new(Address { connection, bucket: bucket.to_owned() });
        Ok(Client { store: Arc::new(store), address, fingerprint, surprises: 0.into() })
    }

    /// The top level of each bucket, up to `most` entries.
    async fn tops(engine: &Engine, name: &str, most: usize) -> Result<Vec<(Client, ListResult)>> {
        let (connection, mut tops) = (engine.connection::<Self>(name)?, Vec::new());
        for bucket in &connection.bucket.0 {
            let client = connection.client(name, split(&format!("{SCHEME}{bucket}"))?.0)?;
            let options = PaginatedListOptions {
                delimiter: Some("/".into()),
                max_keys: Some(most),
                ..Default::default()
            };
            let page = client.store.list_paginated(None, options).await.map_err(client.at(""))?;
            tops.push((client, page.result));
        }
        Ok(tops)
    }
}

fn role(bucket: &str, region: &str) -> Result<AwsCredentialProvider> {
    // It fails only if a provider is installed already.
    crate::tls_provider().install_default().ok();
    let store = AmazonS3Builder::from_env().with_bucket_name(bucket).with_region(region).build();
    Ok(Arc::clone(store.map_err(|error| explain(&error))?.credentials()))
}

/// Read for each request, so that a file's can be rotated during a run.
struct Key(S3Connection);

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key")
    }
}

fn reveal(secret: Option<&Secret>) -> object_store_s3::Result<Option<String>> {
    let text = |secret: &Secret| -> Result<String> {
        let text = secret.reveal()?.expose_secret().trim().to_owned();
        let misshapen = || Problem::new("an S3 key or token holds a control character or is not ASCII");
        Ok(Some(text).filter(|text| text.chars().all(|c| matches!(c, ' '..='~'))).ok_or_else(misshapen)?)
    };
    let wrapped = |error: Error| object_store_s3::Error::Generic { store: "S3", source: Box::new(error) };
    secret.map(text).transpose().map_err(wrapped)
}

#[async_trait]
impl CredentialProvider for Key {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store_s3::Result<Arc<AwsCredential>> {
        Ok(Arc::new(AwsCredential {
            key_id: reveal(self.0.key_id.as_ref())?.unwrap_or_default(),
            secret_key: reveal(self.0.secret.as_ref())?.unwrap_or_default(),
            token: reveal(self.0.session_token.as_ref())?,
        }))
    }
}

#[async_trait]
impl Connection for S3Connection {
    const TYPE: &'static str = "s3";

    async fn probe(engine: &Engine, name: &str) -> Result<String> {
        let buckets =
            Vec::from_iter(Self::tops(engine, name, 1).await?.iter().map(|(client, _)| client.url("")));
        match buckets.is_empty() {
            true => Err(Problem::new(format!("the connection `{name}` lists no `bucket`")).into()),
            false => Ok(format!("can list {}", buckets.join(", "))),
        }
    }

    async fn contents(engine: &Engine, name: &str) -> Result<Vec<Content>> {
        const MOST: usize = 1000;
        let mut found = Vec::new();
        for (client, ListResult { common_prefixes, objects, .. }) in Self::tops(engine, name, MOST).await? {
            let is_cut = common_prefixes.len() + objects.len() >= MOST;
            let detail = if is_cut { format!("only its first {MOST} entries follow") } else { String::new() };
            found.push(Content { kind: "bucket", name: client.url(""), detail });
            found.extend(common_prefixes.iter().map(|folder| Content {
                kind: "folder",
                name: client.url(&format!("{folder}/")),
                detail: String::new(),
            }));
            found.extend(objects.iter().map(|object| Content {
                kind: "object",
                name: client.url(object.location.as_ref()),
                detail: format!("{} bytes", object.size),
            }));
        }
        Ok(found)
    }
}
