//! The one gate of every route that needs a token. It answers before a request's body is read.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::{ConnectInfo, Request, State};
use axum::http::{HeaderMap, header};
use axum::middleware::Next;
use axum::response::Response;
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use tonic::Status;
use weir_connectors::listen::Lease;

use super::Server;
use super::failure::status;
use crate::access::Token;

/// Who sent a request. Handlers find it among the request's extensions.
#[derive(Clone)]
pub(crate) struct Caller {
    pub token: Arc<Token>,
    pub address: SocketAddr,
    pub protocol: &'static str,
    pub lease: Lease,
}

impl Caller {
    /// A bearer token, or basic authentication's password, or else its user.
    pub fn secret(headers: &HeaderMap) -> Option<String> {
        let (scheme, value) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.trim().split_once(' ')?;
        match scheme.to_ascii_lowercase().as_str() {
            "bearer" => Some(value.trim().to_owned()),
            "basic" => {
                // Arrow's Go client leaves the padding out.
                let pair = BASE64_STANDARD_NO_PAD.decode(value.trim().trim_end_matches('=')).ok()?;
                let (user, password) = str::from_utf8(&pair).ok()?.split_once(':')?;
                Some(if password.is_empty() { user } else { password }.to_owned())
            }
            _ => None,
        }
    }
}

fn identify(server: &Server, headers: &HeaderMap) -> Result<Token, Status> {
    let secret = Caller::secret(headers).ok_or_else(|| {
        Status::unauthenticated("send a token as `Authorization: Bearer TOKEN`, or as the password")
    })?;
    match server.tokens.find(&secret).map_err(status)? {
        None => Err(Status::unauthenticated("the token is unknown, or was revoked")),
        Some(token) if token.is_expired() => Err(Status::unauthenticated("the token has expired")),
        Some(token) => Ok(token),
    }
}

pub(crate) async fn authenticate(
    State(server): State<Arc<Server>>,
    ConnectInfo(lease): ConnectInfo<Lease>,
    mut request: Request,
    next: Next,
) -> Response {
    let media = request.headers().get(header::CONTENT_TYPE);
    let is_grpc = media.is_some_and(|media| media.as_bytes().starts_with(b"application/grpc"));
    match identify(&server, request.headers()) {
        Ok(token) => {
            lease.renew(server.queries.limits.time);
            let (protocol, address) = (if is_grpc { "flight" } else { "http" }, lease.peer);
            request.extensions_mut().insert(Caller { token: Arc::new(token), address, protocol, lease });
            next.run(request).await
        }
        Err(refusal) => {
            server.metrics.unauthenticated.inc();
            if is_grpc { refusal.into_http() } else { crate::http::refuse(&refusal) }
        }
    }
}
