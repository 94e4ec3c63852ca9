//! Arrow Flight SQL. Each call is dispatched here on its command, for a caller that is already known.

mod catalogue;
mod facts;
mod handles;
mod statements;
mod uploads;

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use arrow_flight::encode::FlightDataEncoderBuilder;
use arrow_flight::error::FlightError;
use arrow_flight::flight_service_server::{FlightService, FlightServiceServer};
use arrow_flight::sql::{Any, Command, DoPutUpdateResult};
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightEndpoint, FlightInfo,
    HandshakeRequest, HandshakeResponse, PollInfo, PutResult, SchemaResult, Ticket,
};
use axum::{Router, middleware};
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use prost::Message;
use tokio::sync::Semaphore;
use tonic::server::NamedService;
use tonic::{Request, Response, Status, Streaming};

use self::handles::Handles;
use crate::serve::failure::status;
use crate::serve::{Caller, Server, authenticate};

/// An ingest's batch is the largest message that a client has reason to send.
const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// How many batches are turned into records at once.
const INGEST_TURNS: usize = 4;

type Answer<T> = Result<Response<T>, Status>;
type Many<T> = BoxStream<'static, Result<T, Status>>;

struct Flight {
    server: Arc<Server>,
    prepared: Arc<Handles>,
    tickets: Arc<Handles>,
    ingest_turns: Semaphore,
}

pub(crate) fn router(server: &Arc<Server>) -> Router {
    let (prepared, tickets, ingest_turns) = (Arc::default(), Arc::default(), Semaphore::new(INGEST_TURNS));
    let flight = Flight { server: Arc::clone(server), prepared, tickets, ingest_turns };
    let service = FlightServiceServer::new(flight).max_decoding_message_size(MAX_MESSAGE_BYTES);
    Router::new()
        .route_service(&format!("/{}/{{call}}", FlightServiceServer::<Flight>::NAME), service)
        .route_layer(middleware::from_fn_with_state(Arc::clone(server), authenticate))
}

fn open<T>(request: Request<T>) -> Result<(Caller, T), Status> {
    let caller = request.extensions().get().cloned();
    Ok((caller.ok_or_else(|| Status::unauthenticated("no token was checked"))?, request.into_inner()))
}

fn malformed(error: impl std::fmt::Display) -> Status {
    Status::invalid_argument(format!("this is not a Flight SQL message: {error}"))
}

fn command(bytes: &[u8]) -> Result<Command, Status> {
    Command::try_from(Any::decode(bytes).map_err(malformed)?).map_err(malformed)
}

fn unsupported(what: &str) -> Status {
    Status::unimplemented(format!("Weir does not support `{what}`"))
}

fn listed<T: Send + 'static>(items: impl IntoIterator<Item = T>) -> Response<Many<T>> {
    Response::new(stream::iter(Vec::from_iter(items)).map(Ok).boxed())
}

/// Grafana needs exactly one endpoint.
fn info(schema: &Schema, ticket: impl Into<Bytes>) -> Result<FlightInfo, Status> {
    let endpoint = FlightEndpoint::new().with_ticket(Ticket::new(ticket));
    Ok(FlightInfo::new().try_with_schema(schema).map_err(status)?.with_endpoint(endpoint).with_ordered(true))
}

fn encode(
    schema: SchemaRef,
    batches: impl Stream<Item = Result<RecordBatch, Status>> + Send + 'static,
) -> Many<FlightData> {
    let encoder = FlightDataEncoderBuilder::new().with_schema(schema);
    encoder.build(batches.map_err(FlightError::from)).map_err(Status::from).boxed()
}

#[tonic::async_trait]
impl FlightService for Flight {
    type HandshakeStream = Many<HandshakeResponse>;
    type ListFlightsStream = Many<FlightInfo>;
    type DoGetStream = Many<FlightData>;
    type DoPutStream = Many<PutResult>;
    type DoActionStream = Many<arrow_flight::Result>;
    type ListActionsStream = Many<ActionType>;
    type DoExchangeStream = Many<FlightData>;

    /// The password is the token, and it is handed back as the bearer. So no session outlives a revocation.
    async fn handshake(
        &self,
        request: Request<Streaming<HandshakeRequest>>,
    ) -> Answer<Self::HandshakeStream> {
        let secret = Caller::secret(request.metadata().as_ref()).unwrap_or_default();
        let bearer = format!("Bearer {secret}").parse().map_err(malformed)?;
        let mut response = listed([HandshakeResponse { protocol_version: 0, payload: secret.into() }]);
        response.metadata_mut().insert("authorization", bearer);
        Ok(response)
    }

    async fn get_flight_info(&self, request: Request<FlightDescriptor>) -> Answer<FlightInfo> {
        let (caller, descriptor) = open(request)?;
        let command = command(&descriptor.cmd)?;
        let info = match self.query_of(&caller, &command)? {
            Some(query) => self.issue_ticket(&caller, query).await?,
            None => info(self.catalogue(&caller, command).await?.schema_ref(), descriptor.cmd.clone())?,
        };
        Ok(Response::new(info.with_descriptor(descriptor)))
    }

    /// A query runs when its rows are read, so there is nothing to wait for.
    async fn poll_flight_info(&self, request: Request<FlightDescriptor>) -> Answer<PollInfo> {
        Ok(self.get_flight_info(request).await?.map(|info| PollInfo::new().with_info(info)))
    }

    async fn get_schema(&self, request: Request<FlightDescriptor>) -> Answer<SchemaResult> {
        Ok(self.get_flight_info(request).await?.map(|info| SchemaResult { schema: info.schema }))
    }

    async fn do_get(&self, request: Request<Ticket>) -> Answer<Self::DoGetStream> {
        let (caller, Ticket { ticket }) = open(request)?;
        Ok(Response::new(match command(&ticket)? {
            Command::TicketStatementQuery(ticket) => self.redeem(&caller, &ticket.statement_handle).await?,
            other => {
                let batch = self.catalogue(&caller, other).await?;
                encode(batch.schema(), stream::iter([Ok(batch)]))
            }
        }))
    }

    async fn do_put(&self, request: Request<Streaming<FlightData>>) -> Answer<Self::DoPutStream> {
        let (caller, mut rest) = open(request)?;
        let first = rest.message().await?.unwrap_or_default();
        let command = command(first.flight_descriptor.as_ref().map_or(&[], |descriptor| &descriptor.cmd))?;
        let batches = uploads::decode(stream::iter([Ok(first)]).chain(rest));
        let app_metadata = match command {
            Command::CommandPreparedStatementQuery(statement) => {
                self.bind(&caller, statement.prepared_statement_handle, batches).await?.encode_to_vec()
            }
            Command::CommandStatementIngest(target) => {
                let record_count = self.ingest(&caller, target, batches).await?;
                DoPutUpdateResult { record_count }.encode_to_vec()
            }
            other => return Err(self.refuse_update(&caller, other)?),
        };
        Ok(listed([PutResult { app_metadata: app_metadata.into() }]))
    }

    async fn do_action(&self, request: Request<Action>) -> Answer<Self::DoActionStream> {
        let (caller, action) = open(request)?;
        Ok(listed(self.act(&caller, action).await?.map(arrow_flight::Result::new)))
    }

    async fn list_actions(&self, _: Request<Empty>) -> Answer<Self::ListActionsStream> {
        let describe =
            |(name, text): (&str, &str)| ActionType { r#type: name.into(), description: text.into() };
        Ok(listed(statements::ACTIONS.map(describe)))
    }

    async fn list_flights(&self, _: Request<Criteria>) -> Answer<Self::ListFlightsStream> {
        Ok(listed([]))
    }

    async fn do_exchange(&self, _: Request<Streaming<FlightData>>) -> Answer<Self::DoExchangeStream> {
        Err(unsupported("DoExchange"))
    }
}
