//! Requests to one server: the client, its settings, and which failures may pass.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::DataType;
use clickhouse::error::Error as Failure;
use clickhouse::{Client, Compression};
use clickhouse_ext_arrow::ArrowClientExt;
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt, stream};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use reqwest::Method;
use tokio::sync::OnceCell;
use weir_engine::{Engine, Error, Result};

use super::reply::Reply;
use super::{ClickHouseConnection, syntax};
use crate::lossless::strict_cast;
use crate::net::{self, Endpoint, Fault};

/// So much of a reply is held back, so that a failure within it can be retried unseen.
const HELD_BYTES: usize = 8 << 20;
/// Older servers close an idle connection after three seconds.
const IDLE: Duration = Duration::from_secs(2);
const LONGEST_MESSAGE: usize = 600;

/// Quotas and overload, the network, Keeper and replicas, and too many parts.
const PASSING_CODES: [u32; 13] = [201, 202, 203, 209, 210, 242, 252, 279, 285, 319, 439, 745, 999];
const SIGN_IN_CODES: [u32; 4] = [192, 193, 194, 516];

/// Settings without which a result could be wrong. One that a server does not know is left out.
const READING: [(&str, &str); 2] = [("readonly", "1"), ("skip_unavailable_shards", "0")];
const WRITING: [(&str, &str); 5] = [
    ("async_insert", "0"),
    ("insert_deduplicate", "1"),
    ("deduplicate_insert", "enable"),
    ("deduplicate_blocks_in_dependent_materialized_views", "1"),
    ("input_format_null_as_default", "0"),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Reading,
    Writing,
}

pub struct Server {
    connection: ClickHouseConnection,
    endpoint: Arc<Endpoint>,
    purpose: Purpose,
    client: OnceCell<Client>,
}

impl Server {
    pub fn named(engine: &Engine, name: &str, purpose: Purpose) -> Result<Arc<Self>> {
        let (connection, endpoint) = net::connect(engine, name)?;
        Ok(Arc::new(Self { connection, endpoint, purpose, client: OnceCell::new() }))
    }

    pub fn name(&self) -> &str {
        self.endpoint.name()
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    fn compresses(&self) -> bool {
        self.connection.compress.unwrap_or_else(|| !self.endpoint.is_on_this_machine())
    }

    fn plain_client(&self) -> Result<Client> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let tls = hyper_rustls::HttpsConnectorBuilder::new().with_tls_config(self.endpoint.tls()?);
        let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE)
            .build(tls.https_or_http().enable_http1().wrap_connector(tcp));
        // Replies need none of the crate's compression, since Arrow's own is on by default.
        let mut client = Client::with_http_client(http)
            .with_url(self.endpoint.url().as_str())
            .with_compression(Compression::None)
            .with_product_info("weir", env!("CARGO_PKG_VERSION"));
        if let Some(database) = &self.connection.database {
            client = client.with_database(database);
        }
        Ok(self
            .connection
            .settings
            .iter()
            .fold(client, |client, (name, value)| client.with_setting(name, value)))
    }

    /// Asks the user's profile what can be set, because a read-only user is refused any change.
    async fn tuned_client(&self) -> Result<Client> {
        let mut client = self.plain_client()?;
        let (needed, mut helpful) = match self.purpose {
            Purpose::Reading => (&READING[..], vec![("cancel_http_readonly_queries_on_client_close", "1")]),
            Purpose::Writing => (&WRITING[..], vec![("max_partitions_per_insert_block", "0")]),
        };
        helpful.extend((!self.compresses()).then_some(("output_format_arrow_compression_method", "none")));
        let names =
            Vec::from_iter(needed.iter().chain(&helpful).map(|(name, _)| syntax::text(name))).join(", ");
        let sql = format!(
            "SELECT name, value, readonly FROM system.settings \
             WHERE name IN ({names}) OR name LIKE '%overflow_mode%'"
        );
        let profile = self.endpoint.retry(|| self.try_rows(&client, &sql)).await?;
        for [name, value, is_locked] in profile {
            let among =
                |all: &[(&str, &'static str)]| all.iter().find(|(known, _)| *known == name).map(|s| s.1);
            // Any other overflow mode ends a result early, as if it were whole.
            let wanted = among(needed).or(among(&helpful)).unwrap_or("throw");
            if value == wanted || name == "readonly" && value != "0" {
                continue;
            } else if is_locked == "0" {
                client.set_setting(name, wanted);
            } else if among(&helpful).is_none() {
                return Err(Error::Refused(format!(
                    "{}: exact results need {name}={wanted}, but the user's profile fixes it at {value}",
                    self.title()
                )));
            }
        }
        Ok(client)
    }

    pub async fn client(&self) -> Result<&Client> {
        self.client.get_or_try_init(|| self.tuned_client()).await
    }

    /// Secrets are read for each request, since a token may have been renewed.
    fn signed_in(&self, client: &Client) -> Result<Client> {
        let headers = self.endpoint.headers()?;
        let signed = headers.iter().fold(client.clone(), |client, (name, value)| {
            client.with_header(name.as_str(), String::from_utf8_lossy(value.as_bytes()))
        });
        Ok(signed)
    }

    /// The first `N` columns of a short result, as text. NULL is empty.
    pub async fn rows<const N: usize>(&self, sql: &str) -> Result<Vec<[String; N]>> {
        let client = self.client().await?;
        self.endpoint.retry(|| self.try_rows(client, sql)).await
    }

    pub async fn row<const N: usize>(&self, sql: &str) -> Result<[String; N]> {
        let row = self.rows(sql).await?.pop();
        row.ok_or_else(|| Error::Refused(format!("{} gave no answer", self.title())))
    }

    pub async fn numbers<const N: usize>(&self, sql: &str) -> Result<[Option<i64>; N]> {
        let row: [String; N] = self.row(sql).await?;
        if row.iter().any(|cell| !cell.is_empty() && cell.parse::<i64>().is_err()) {
            return Err(Error::Refused(format!("{} gave a number beyond 63 bits", self.title())));
        }
        Ok(row.map(|cell| cell.parse().ok()))
    }

    async fn try_rows<const N: usize>(&self, client: &Client, sql: &str) -> Result<Vec<[String; N]>, Fault> {
        let (batches, _) = self.try_read(client, sql, usize::MAX).await?;
        let mut rows = Vec::new();
        for batch in batches {
            let columns = batch.columns().iter().take(N).map(|column| strict_cast(column, &DataType::Utf8));
            let columns: Vec<_> =
                columns.collect::<Result<_, _>>().map_err(|error| Fault::Final(error.into()))?;
            let cell = |column: usize, row: usize| {
                let texts = columns.get(column).filter(|texts| texts.is_valid(row));
                texts.map_or("", |texts| texts.as_string::<i32>().value(row)).to_owned()
            };
            rows.extend((0..batch.num_rows()).map(|row| std::array::from_fn(|column| cell(column, row))));
        }
        Ok(rows)
    }

    /// About `bytes` of a result, and the reply if there is more to come.
    async fn try_read(
        &self,
        client: &Client,
        sql: &str,
        bytes: usize,
    ) -> Result<(Vec<RecordBatch>, Option<Reply>), Fault> {
        let client = self.signed_in(client)?;
        let read = async {
            let (mut reply, mut batches) = (Reply::to(&client, sql, self.endpoint.timeout())?, Vec::new());
            while reply.decoded_bytes() < bytes {
                let Some(batch) = reply.next().await? else { return Ok((batches, None)) };
                batches.push(batch);
            }
            Ok((batches, Some(reply)))
        };
        self.judged(read.await).await
    }

    /// Rows come in no fixed order, so a failure after some have been passed on cannot be retried here.
    pub fn stream(self: Arc<Self>, sql: String) -> BoxStream<'static, Result<RecordBatch>> {
        let begun = async move {
            let client = self.client().await?;
            let (held, reply) = self.endpoint.retry(|| self.try_read(client, &sql, HELD_BYTES)).await?;
            let rest = stream::try_unfold((self, reply), |(server, reply)| async move {
                let Some(mut reply) = reply else { return Ok(None) };
                match reply.next().await {
                    Ok(batch) => Ok(batch.map(|batch| (batch, (server, Some(reply))))),
                    Err(failure) => Err(match server.fault(&failure) {
                        Fault::Final(error) => error,
                        Fault::Passing { cause, .. } => Error::Unavailable(cause),
                    }),
                }
            });
            Ok::<_, Error>(stream::iter(held).map(Ok).chain(rest))
        };
        begun.try_flatten_stream().boxed()
    }

    pub async fn execute(&self, sql: &str) -> Result<()> {
        let client = self.client().await?;
        let attempt = || async { self.in_time(self.signed_in(client)?.query_raw(sql).execute()).await };
        self.endpoint.retry(attempt).await
    }

    /// One attempt. The rows are one Arrow batch, so a request that is cut short inserts none of them.
    pub async fn try_insert(&self, table: &str, rows: &RecordBatch, token: &str) -> Result<(), Fault> {
        let client = self
            .signed_in(self.client().await?)?
            .with_compression(if self.compresses() { Compression::Lz4 } else { Compression::None })
            .with_setting("insert_deduplication_token", token);
        let columns = syntax::names(rows.schema_ref().fields().iter().map(|field| field.name()));
        let mut insert =
            client.insert_arrow_with(&format!("INSERT INTO {table} ({columns}) FORMAT ArrowStream"));
        self.in_time(async move {
            insert.write(rows).await?;
            insert.end().await
        })
        .await
    }

    async fn in_time(&self, request: impl Future<Output = Result<(), Failure>>) -> Result<(), Fault> {
        let outcome = tokio::time::timeout(self.endpoint.timeout(), request).await;
        self.judged(outcome.unwrap_or(Err(Failure::TimedOut))).await
    }

    /// The crate hides the status and headers. So when a proxy has refused, a cheap request of
    /// our own finds out whether for good, and waits as long as `Retry-After` says.
    async fn judged<T>(&self, outcome: Result<T, Failure>) -> Result<T, Fault> {
        let failure = match outcome {
            Ok(value) => return Ok(value),
            Err(failure) => failure,
        };
        if matches!(&failure, Failure::BadResponse(message) if code(message).is_none()) {
            let ask = || self.endpoint.request(Method::GET, "/", &[("query", "SELECT 1")]);
            let reply = self.endpoint.exchange(ask).await?;
            if !reply.status.is_success() {
                return Err(Fault::Final(self.endpoint.refusal(&reply)));
            }
        }
        Err(self.fault(&failure))
    }

    fn fault(&self, failure: &Failure) -> Fault {
        let refused = |cause: &str| Fault::Final(Error::Refused(format!("{}: {cause}", self.title())));
        let passing = |cause: String| Fault::passing(format!("{}: {cause}", self.title()));
        match failure {
            Failure::BadResponse(message) => match code(message) {
                Some(code) if SIGN_IN_CODES.contains(&code) => {
                    refused("ClickHouse refused the sign-in; check its `username` and `password`")
                }
                Some(code) if !PASSING_CODES.contains(&code) => refused(&self.one_line(message)),
                _ => passing(self.one_line(message)),
            },
            Failure::Network(cause) => {
                let causes =
                    std::iter::successors(Some(&**cause as &dyn std::error::Error), |error| error.source());
                passing(causes.last().map(ToString::to_string).unwrap_or_default())
            }
            Failure::TimedOut => passing("no answer within `timeout`".to_owned()),
            Failure::Unsupported(advice) => refused(advice),
            other => refused(&self.one_line(&other.to_string())),
        }
    }

    fn one_line(&self, message: &str) -> String {
        let message = message.rsplit_once(" (version ").map_or(message, |(said, _)| said);
        self.endpoint.scrub(message).replace("DB::Exception: ", "").chars().take(LONGEST_MESSAGE).collect()
    }

    fn title(&self) -> String {
        format!("`{}`", self.name())
    }
}

/// The number of an error that is ClickHouse's own.
fn code(message: &str) -> Option<u32> {
    message.strip_prefix("Code: ")?.split('.').next()?.trim().parse().ok()
}
