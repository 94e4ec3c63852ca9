//! Statements, prepared or not: their tickets, parameters and cancellation.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use arrow_flight::sql::{
    ActionCancelQueryResult, ActionCreatePreparedStatementResult, Command, DoPutPreparedStatementResult,
    ProstMessageExt, TicketStatementQuery,
};
use arrow_flight::{
    Action, CancelFlightInfoRequest, CancelFlightInfoResult, CancelStatus, FlightData, FlightInfo,
};
use bytes::Bytes;
use datafusion::common::ScalarValue;
use futures::{StreamExt, TryStreamExt};
use prost::Message;
use tonic::Status;

use super::handles::Handles;
use super::{Flight, Many, command, encode, info, malformed, unsupported};
use crate::access::Token;
use crate::serve::failure::status;
use crate::serve::queries::Query;
use crate::serve::{Caller, MAX_SQL_BYTES, READ_ONLY};

pub const ACTIONS: [(&str, &str); 5] = [
    ("CreatePreparedStatement", "Plans a query, and gives its columns and parameters"),
    ("ClosePreparedStatement", "Forgets a prepared statement"),
    ("CancelFlightInfo", "Stops a query"),
    ("CancelQuery", "The same, for older clients"),
    ("CloseSession", "Does nothing, since a connection has no state"),
];

/// Protobuf for a `CloseSessionResult` whose status is `CLOSED`, a message that `arrow-flight` lacks.
const SESSION_CLOSED: [u8; 2] = [0x08, 0x01];

/// Forgets a ticket when its rows have been read or abandoned.
struct Redeemed(Arc<Handles>, Arc<Token>, Bytes);

impl Drop for Redeemed {
    fn drop(&mut self) {
        self.0.remove(&self.1, &self.2);
    }
}

fn as_ipc(schema: &Schema) -> Result<Bytes, Status> {
    Ok(FlightInfo::new().try_with_schema(schema).map_err(status)?.schema)
}

impl Flight {
    /// `None` if the command is about something else.
    pub(super) fn query_of(&self, caller: &Caller, command: &Command) -> Result<Option<Query>, Status> {
        let prepared = |handle| self.prepared.get(&caller.token, handle).map(|found| found.query.clone());
        Ok(Some(match command {
            Command::CommandStatementQuery(statement) => Query::new(&statement.query),
            Command::CommandStatementUpdate(statement) => Query::new(&statement.query),
            Command::CommandPreparedStatementQuery(statement) => {
                prepared(&statement.prepared_statement_handle)?
            }
            Command::CommandPreparedStatementUpdate(statement) => {
                prepared(&statement.prepared_statement_handle)?
            }
            _ => return Ok(None),
        }))
    }

    pub(super) async fn issue_ticket(&self, caller: &Caller, query: Query) -> Result<FlightInfo, Status> {
        let description = self.server.queries.describe(caller, &query).await?;
        let ticket = TicketStatementQuery { statement_handle: self.tickets.add(&caller.token, query) };
        info(&description.columns, ticket.as_any().encode_to_vec())
    }

    pub(super) async fn redeem(&self, caller: &Caller, id: &Bytes) -> Result<Many<FlightData>, Status> {
        let handle = self.tickets.get(&caller.token, id)?;
        let redeemed = Redeemed(Arc::clone(&self.tickets), Arc::clone(&caller.token), id.clone());
        let query = handle.query.clone();
        let cancelled = async move {
            let _until_the_end = redeemed;
            handle.cancelled.subscribe().wait_for(|cancelled| *cancelled).await.ok();
        };
        let results = self.server.queries.run(caller, query, cancelled).await?;
        Ok(encode(results.schema, results.batches))
    }

    pub(super) async fn bind(
        &self,
        caller: &Caller,
        id: Bytes,
        batches: Many<RecordBatch>,
    ) -> Result<DoPutPreparedStatementResult, Status> {
        let mut query = Query::new(&self.prepared.get(&caller.token, &id)?.query.sql);
        let filled = batches.try_filter(|batch| std::future::ready(batch.num_rows() > 0));
        match &filled.take(2).try_collect::<Vec<_>>().await?[..] {
            [] => {}
            [row] if row.num_rows() == 1 => {
                for (field, column) in row.schema_ref().fields().iter().zip(row.columns()) {
                    let value = ScalarValue::try_from_array(column, 0).map_err(status)?;
                    query.parameters.push((field.name().clone(), value.compacted()));
                }
            }
            _ => return Err(Status::invalid_argument("a query takes one row of parameters")),
        }
        if query.parameters.iter().map(|(_, value)| value.size()).sum::<usize>() > 4 * MAX_SQL_BYTES {
            return Err(Status::out_of_range("the parameters are larger than 4 MiB"));
        }
        self.prepared.set(&caller.token, id.clone(), query);
        Ok(DoPutPreparedStatementResult { prepared_statement_handle: Some(id) })
    }

    pub(super) fn refuse_update(&self, caller: &Caller, command: Command) -> Result<Status, Status> {
        let Some(query) = self.query_of(caller, &command)? else {
            return Ok(unsupported(command.type_url()));
        };
        let (queries, refusal) = (&self.server.queries, Status::permission_denied(READ_ONLY));
        queries.record(queries.audit.begin(caller, "query", &query.sql)?, Some(&refusal));
        Ok(refusal)
    }

    pub(super) async fn act(&self, caller: &Caller, action: Action) -> Result<Option<Vec<u8>>, Status> {
        match action.r#type.as_str() {
            "CloseSession" => return Ok(Some(SESSION_CLOSED.into())),
            "CancelFlightInfo" => {
                let request = CancelFlightInfoRequest::decode(action.body).map_err(malformed)?;
                let status = self.cancel(caller, request.info.unwrap_or_default());
                return Ok(Some(CancelFlightInfoResult::new(status).encode_to_vec()));
            }
            name if ACTIONS.iter().any(|(known, _)| *known == name) => {}
            other => return Err(unsupported(other)),
        }
        let result = match command(&action.body)? {
            Command::ActionCreatePreparedStatementRequest(request) => {
                let query = Query::new(&request.query);
                let description = self.server.queries.describe(caller, &query).await?;
                let prepared = ActionCreatePreparedStatementResult {
                    dataset_schema: as_ipc(&description.columns)?,
                    parameter_schema: as_ipc(&description.parameters)?,
                    prepared_statement_handle: self.prepared.add(&caller.token, query),
                };
                Some(prepared.as_any())
            }
            Command::ActionClosePreparedStatementRequest(request) => {
                self.prepared.remove(&caller.token, &request.prepared_statement_handle);
                None
            }
            Command::ActionCancelQueryRequest(request) => {
                // The two enumerations have the same numbers.
                let result = self.cancel(caller, FlightInfo::decode(request.info).map_err(malformed)?).into();
                Some(ActionCancelQueryResult { result }.as_any())
            }
            other => return Err(unsupported(other.type_url())),
        };
        Ok(result.map(|message| message.encode_to_vec()))
    }

    fn cancel(&self, caller: &Caller, info: FlightInfo) -> CancelStatus {
        let mut outcome = CancelStatus::NotCancellable;
        for ticket in info.endpoint.into_iter().filter_map(|endpoint| endpoint.ticket) {
            if let Ok(Command::TicketStatementQuery(ticket)) = command(&ticket.ticket)
                && let Ok(handle) = self.tickets.get(&caller.token, &ticket.statement_handle)
            {
                handle.cancelled.send_replace(true);
                outcome = CancelStatus::Cancelled;
            }
        }
        outcome
    }
}
