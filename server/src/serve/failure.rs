//! What a client is told of an error. gRPC's status serves every protocol.

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use tonic::{Code, Status};
use weir_engine::Error;

/// Only errors that the query itself can cause are passed on. The others may name files.
pub fn status(error: impl Into<Error>) -> Status {
    let error = error.into();
    let is_the_querys = match &error {
        Error::Query(cause) => match cause.find_root() {
            DataFusionError::ResourcesExhausted(detail) => return Status::resource_exhausted(detail),
            DataFusionError::ArrowError(cause, _) => !matches!(
                **cause,
                ArrowError::IoError(..) | ArrowError::ParquetError(_) | ArrowError::ExternalError(_)
            ),
            DataFusionError::Execution(_) | DataFusionError::Internal(_) => true,
            DataFusionError::External(cause) => !cause.is::<std::io::Error>(),
            _ => error.is_misuse(),
        },
        _ => error.is_misuse(),
    };
    match error {
        _ if is_the_querys => Status::invalid_argument(error.to_string()),
        Error::Unavailable(cause) => Status::unavailable(cause),
        _ => {
            tracing::error!("a request failed: {}", error.to_string().escape_debug());
            Status::internal("the server failed; its log says why")
        }
    }
}

/// How a request ended, in the audit table and in metrics.
pub fn outcome(failure: Option<&Status>) -> &'static str {
    match failure.map(Status::code) {
        None => "ok",
        Some(Code::InvalidArgument | Code::NotFound | Code::AlreadyExists) => "invalid",
        Some(Code::PermissionDenied | Code::Unauthenticated) => "denied",
        Some(Code::ResourceExhausted | Code::OutOfRange) => "too_large",
        Some(Code::DeadlineExceeded) => "timeout",
        Some(Code::Cancelled) => "cancelled",
        Some(_) => "failed",
    }
}
