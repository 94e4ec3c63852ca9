//! Answers as the OTLP specification words them, so that exporters retry just what they should.

use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use prost::Message;
use tonic::codec::{EncodeBody, EncodeBuf, Encoder};
use tonic::{Code, Status};

use super::Transport;
use crate::push::{RETRY_SECONDS, Refusal};

/// `google.rpc.Status`.
#[derive(Message)]
struct RpcStatus {
    #[prost(int32, tag = "1")]
    code: i32,
    #[prost(string, tag = "2")]
    message: String,
    #[prost(message, repeated, tag = "3")]
    details: Vec<RetryDetail>,
}

/// A `google.protobuf.Any` that holds a `google.rpc.RetryInfo`.
#[derive(Message)]
struct RetryDetail {
    #[prost(string, tag = "1")]
    type_url: String,
    #[prost(message, required, tag = "2")]
    value: RetryInfo,
}

#[derive(Message)]
struct RetryInfo {
    #[prost(message, required, tag = "1")]
    retry_delay: Delay,
}

#[derive(Message)]
struct Delay {
    #[prost(int64, tag = "1")]
    seconds: i64,
}

/// Every signal's response to a full success is an empty message.
struct Empty;

impl Encoder for Empty {
    type Item = ();
    type Error = Status;

    fn encode(&mut self, (): (), _: &mut EncodeBuf<'_>) -> Result<(), Status> {
        Ok(())
    }
}

pub fn answer(transport: Transport, refusal: Option<Refusal>) -> Response {
    let media = [(
        header::CONTENT_TYPE,
        match transport {
            Transport::Grpc => "application/grpc",
            Transport::Protobuf => "application/x-protobuf",
            Transport::Json => "application/json",
        },
    )];
    let Some(refusal) = refusal else {
        let body = match transport {
            Transport::Grpc => {
                let messages = futures::stream::iter([Ok(())]);
                Body::new(EncodeBody::new_server(Empty, messages, None, Default::default(), None))
            }
            Transport::Protobuf => Body::empty(),
            Transport::Json => "{}".into(),
        };
        return (media, body).into_response();
    };
    let code = match refusal.0 {
        StatusCode::UNAUTHORIZED => Code::Unauthenticated,
        StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED | StatusCode::UNSUPPORTED_MEDIA_TYPE => {
            Code::Unimplemented
        }
        StatusCode::REQUEST_TIMEOUT => Code::DeadlineExceeded,
        // Without a `RetryInfo`, exporters do not retry this one.
        StatusCode::PAYLOAD_TOO_LARGE => Code::ResourceExhausted,
        _ if refusal.may_pass() => Code::Unavailable,
        _ => Code::InvalidArgument,
    };
    let retry = refusal.may_pass().then(|| RetryDetail {
        type_url: "type.googleapis.com/google.rpc.RetryInfo".into(),
        value: RetryInfo { retry_delay: Delay { seconds: RETRY_SECONDS.into() } },
    });
    let status = RpcStatus { code: code.into(), message: refusal.1, details: Vec::from_iter(retry) };
    match transport {
        Transport::Grpc => {
            Status::with_details(code, &status.message, status.encode_to_vec().into()).into_http()
        }
        Transport::Protobuf => (refusal.0, media, status.encode_to_vec()).into_response(),
        Transport::Json => {
            let body = serde_json::json!({"code": status.code, "message": status.message});
            (refusal.0, media, body.to_string()).into_response()
        }
    }
}
