//! A Flight SQL client, for `weir sql --server`.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use arrow_flight::error::FlightError;
use arrow_flight::flight_service_client::FlightServiceClient;
use arrow_flight::sql::client::FlightSqlServiceClient;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::TryStreamExt;
use tonic::Code;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use weir_engine::{Error, Problem, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Client(FlightSqlServiceClient<Channel>);

impl Client {
    /// `authority` is a certificate to trust instead of the system's.
    pub async fn connect(url: &str, token: Option<&str>, authority: Option<&Path>) -> Result<Self> {
        let mistaken = || {
            Problem::new("--server is not an address such as grpc://127.0.0.1:4390 or grpc+tls://HOST:PORT")
        };
        let (tls, place) = match url.split_once("://").unwrap_or(("grpc", url)) {
            (_, place) if place.contains('@') => {
                return Err(mistaken().help("give the token in WEIR_TOKEN").into());
            }
            ("grpc" | "grpc+tcp" | "http", place) if authority.is_none() => (false, place),
            ("grpc" | "grpc+tcp" | "http", _) => {
                return Err(mistaken().help("--tls-ca needs grpc+tls://").into());
            }
            ("grpc+tls" | "grpcs" | "https", place) => (true, place),
            _ => return Err(mistaken().into()),
        };
        let unreachable = |error: tonic::transport::Error| {
            Error::Unavailable(format!("cannot reach {url}: {}", root_cause(&error)))
        };
        let address = format!("{}://{}", if tls { "https" } else { "http" }, place.trim_end_matches('/'));
        let mut endpoint =
            Endpoint::from_shared(address).map_err(|_| mistaken())?.connect_timeout(CONNECT_TIMEOUT);
        if tls {
            let trust = match authority {
                Some(path) => ClientTlsConfig::new()
                    .ca_certificate(Certificate::from_pem(std::fs::read(path).map_err(Error::at(path))?)),
                None => ClientTlsConfig::new().with_native_roots(),
            };
            endpoint = endpoint.tls_config(trust).map_err(unreachable)?;
        }
        let token = token.map(str::trim).filter(|token| !token.is_empty()).ok_or_else(|| {
            Problem::new("--server needs a token")
                .help("set WEIR_TOKEN to what `weir token create NAME` printed")
        })?;
        let channel = endpoint.connect().await.map_err(unreachable)?;
        let service = FlightServiceClient::new(channel).max_decoding_message_size(usize::MAX);
        let mut client = FlightSqlServiceClient::new_from_inner(service);
        client.set_token(token.to_owned());
        Ok(Self(client))
    }

    pub async fn query(&self, sql: &str) -> Result<SendableRecordBatchStream> {
        let mut client = self.0.clone();
        let mut info = client.execute(sql.to_owned(), None).await.map_err(explain)?;
        let ticket =
            info.endpoint.pop().and_then(|endpoint| endpoint.ticket).filter(|_| info.endpoint.is_empty());
        let ticket =
            ticket.ok_or_else(|| Error::Refused("the server did not give exactly one ticket".into()))?;
        let batches = client.do_get(ticket).await.map_err(explain)?.map_err(|error| explain(error).into());
        Ok(Box::pin(RecordBatchStreamAdapter::new(Arc::new(info.try_decode_schema()?), batches)))
    }
}

fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

fn explain(error: FlightError) -> Error {
    match error {
        FlightError::Tonic(status) if status.code() == Code::InvalidArgument => {
            Problem::new(status.message()).into()
        }
        FlightError::Tonic(status) if std::error::Error::source(&*status).is_some() => {
            Error::Unavailable(format!("the connection failed: {}", root_cause(&*status)))
        }
        FlightError::Tonic(status) => Error::Refused(status.message().to_owned()),
        other => Error::Refused(other.to_string()),
    }
}
