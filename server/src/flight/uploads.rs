//! What clients send with `DoPut`, and bulk ingest.

use arrow::array::RecordBatch;
use arrow::ipc::root_as_message;
use arrow_flight::FlightData;
use arrow_flight::decode::FlightRecordBatchStream;
use arrow_flight::error::FlightError;
use arrow_flight::sql::{CommandStatementIngest, TableExistsOption};
use futures::{Stream, StreamExt, TryStreamExt};
use tokio::time::timeout;
use tonic::Status;

use super::catalogue::SCHEMA;
use super::{Flight, MAX_MESSAGE_BYTES, Many, malformed};
use crate::serve::failure::status;
use crate::serve::{Caller, Inlet, Phase, Progress};

/// The size of a message must bound what it unfolds to.
fn check(data: FlightData) -> Result<Option<FlightData>, Status> {
    // The first may hold only the command.
    if data.data_header.is_empty() {
        return Ok(None);
    }
    let message = root_as_message(&data.data_header).map_err(malformed)?;
    let batch = message.header_as_record_batch().or_else(|| message.header_as_dictionary_batch()?.data());
    if batch.is_some_and(|batch| batch.compression().is_some()) {
        return Err(Status::invalid_argument("send batches without IPC compression"));
    }
    let mut arrays = batch.and_then(|batch| batch.nodes()).into_iter().flatten();
    if arrays.any(|array| !(0..=MAX_MESSAGE_BYTES as i64).contains(&array.length())) {
        return Err(Status::out_of_range("the batch has too many values; send smaller ones"));
    }
    Ok(Some(data))
}

pub fn decode(
    messages: impl Stream<Item = Result<FlightData, Status>> + Send + 'static,
) -> Many<RecordBatch> {
    let checked = messages.try_filter_map(|data| std::future::ready(check(data))).map_err(FlightError::from);
    let explain = |error| match error {
        FlightError::Tonic(status) => *status,
        other => malformed(other),
    };
    FlightRecordBatchStream::new_from_flight_data(checked).map_err(explain).boxed()
}

impl Flight {
    /// Returns the number of rows, once all are durable.
    pub(super) async fn ingest(
        &self,
        caller: &Caller,
        target: CommandStatementIngest,
        batches: Many<RecordBatch>,
    ) -> Result<i64, Status> {
        let queries = &self.server.queries;
        let entry = queries.audit.begin(caller, "ingest", &target.table)?;
        let outcome = self.take(caller, &target, batches, &entry.progress).await;
        let rows = entry.progress.rows();
        queries.record(entry, outcome.as_ref().err());
        outcome.map(|()| rows as i64).map_err(|failure| match rows {
            0 => failure,
            _ => {
                Status::new(failure.code(), format!("{}; {rows} earlier rows were stored", failure.message()))
            }
        })
    }

    async fn take(
        &self,
        caller: &Caller,
        target: &CommandStatementIngest,
        mut batches: Many<RecordBatch>,
        progress: &Progress,
    ) -> Result<(), Status> {
        let Inlet { source, .. } = self.inlet(caller, target)?;
        let exists = target.table_definition_options.map(|options| options.if_exists());
        if matches!(exists, Some(TableExistsOption::Fail | TableExistsOption::Replace)) || target.temporary {
            return Err(Status::invalid_argument("a source can only be added to; use the mode `append`"));
        }
        let patience = self.server.queries.limits.time;
        let late = |_| Status::deadline_exceeded(format!("no batch came for {patience:?}"));
        while let Some(batch) = timeout(patience, batches.try_next()).await.map_err(late)?? {
            if !self.server.tokens.still_holds(&caller.token) {
                return Err(Status::unauthenticated("the token has expired, or was revoked"));
            }
            caller.lease.renew(patience);
            let (rows, _turn) = (batch.num_rows(), self.ingest_turns.acquire().await);
            source.ingest(batch, caller.token.account.clone()).await.map_err(status)?;
            progress.add(rows);
        }
        Ok(())
    }

    /// A source is named `SOURCE` or `PIPELINE.SOURCE`, or has its pipeline as the schema.
    fn inlet(&self, caller: &Caller, target: &CommandStatementIngest) -> Result<Inlet, Status> {
        let schema = target.schema.as_deref().filter(|schema| !["", SCHEMA].contains(schema));
        let (pipeline, name) =
            target.table.split_once('.').map_or((schema, &*target.table), |(p, n)| (Some(p), n));
        if !caller.token.grants.iter().any(|grant| matches!(grant, crate::access::Grant::Ingest(_))) {
            return Err(Status::permission_denied("this needs a token made with `--allow ingest`"));
        }
        let mut inlets = self.server.pipelines.inlets();
        inlets.retain(|inlet| caller.token.may_ingest(&inlet.pipeline, &inlet.name));
        let names: Vec<String> =
            inlets.iter().map(|inlet| format!("{}.{}", inlet.pipeline, inlet.name)).collect();
        inlets
            .retain(|inlet| inlet.name == name && pipeline.is_none_or(|pipeline| pipeline == inlet.pipeline));
        let is_down = |(own, phase): &(String, Phase)| {
            !matches!(phase, Phase::Following(_)) && pipeline.is_none_or(|pipeline| pipeline == own)
        };
        let choices = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        match (inlets.pop(), inlets.is_empty()) {
            (Some(inlet), true) => Ok(inlet),
            (Some(_), false) => {
                Err(Status::invalid_argument(format!("`{name}` could be several of: {choices}")))
            }
            (None, _) => {
                let message =
                    format!("`{name}` is not a running push source of this token's, which are: {choices}");
                let may_come = self.server.pipelines.phases().iter().any(is_down);
                Err(if may_come { Status::unavailable(message) } else { Status::not_found(message) })
            }
        }
    }
}
