//! The HTTP routes: SQL, metrics, health and readiness.

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router, middleware};
use datafusion::common::ScalarValue;
use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tonic::{Code, Status};
use weir_engine::money;
use weir_engine::output::{Format, Writer};

use crate::access::Grant;
use crate::serve::failure::status;
use crate::serve::queries::{Query, Results};
use crate::serve::{Caller, MAX_SQL_BYTES, Parameters, Phase, Server, authenticate};

pub(crate) fn router(server: &Arc<Server>) -> Router {
    Router::new()
        .route("/sql", get(sql).post(sql))
        .route("/metrics", get(metrics))
        .route_layer(middleware::from_fn_with_state(Arc::clone(server), authenticate))
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .route("/ready", get(ready))
        .fallback(async || refuse(&Status::not_found("the paths are /sql, /metrics, /health and /ready")))
        .with_state(Arc::clone(server))
}

pub(crate) fn refuse(failure: &Status) -> Response {
    let code = match failure.code() {
        Code::InvalidArgument => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::OutOfRange => StatusCode::PAYLOAD_TOO_LARGE,
        Code::ResourceExhausted => StatusCode::UNPROCESSABLE_ENTITY,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    let mut response = (code, Json(json!({"error": failure.message()}))).into_response();
    if code == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

/// A failed pipeline leaves the server ready, since its last commit and the others can be read.
async fn ready(State(server): State<Arc<Server>>) -> Response {
    let phases = server.pipelines.phases();
    let (code, status) = if *server.stop.borrow() {
        (StatusCode::SERVICE_UNAVAILABLE, "stopping")
    } else if phases.iter().any(|(_, phase)| matches!(phase, Phase::Starting)) {
        (StatusCode::SERVICE_UNAVAILABLE, "starting")
    } else if phases.iter().any(|(_, phase)| matches!(phase, Phase::Failed { .. })) {
        (StatusCode::OK, "degraded")
    } else {
        (StatusCode::OK, "ready")
    };
    (code, Json(json!({"status": status}))).into_response()
}

async fn metrics(State(server): State<Arc<Server>>, Extension(caller): Extension<Caller>) -> Response {
    const MEDIA: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    if !caller.token.grants.contains(&Grant::Metrics) {
        return refuse(&Status::permission_denied("this needs a token made with `--allow metrics`"));
    }
    match server.metrics.render(&server) {
        Ok(text) => ([(header::CONTENT_TYPE, MEDIA)], text).into_response(),
        Err(error) => refuse(&status(error)),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Asked {
    #[serde(alias = "sql")]
    query: String,
    #[serde(default, alias = "params")]
    parameters: Value,
}

async fn sql(
    State(server): State<Arc<Server>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Response {
    let answer = async {
        let (query, format) = read(request).await.or_else(|failure| {
            server.queries.record(server.queries.audit.begin(&caller, "query", "")?, Some(&failure));
            Err(failure)
        })?;
        write(server.queries.run(&caller, query, std::future::pending()).await?, format).await
    };
    answer.await.unwrap_or_else(|failure| refuse(&failure))
}

async fn read(request: Request) -> Result<(Query, Format), Status> {
    let (head, body) = request.into_parts();
    let options = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let mut options: HashMap<_, _> = options.into_owned().collect();
    let format = options.remove("format").map_or(Ok(Format::Json), |name| name.parse());
    let (format, in_address) = (format.map_err(Status::invalid_argument)?, options.remove("query"));
    if let Some(unknown) = options.keys().next() {
        return Err(Status::invalid_argument(format!("`{unknown}` is neither `query` nor `format`")));
    }
    if in_address.is_some() || head.method != Method::POST {
        return Ok((Query::new(&in_address.unwrap_or_default()), format));
    }
    let body = axum::body::to_bytes(body, 2 * MAX_SQL_BYTES).await;
    let body = body.map_err(|_| Status::out_of_range("the query is too large, or was cut short"))?;
    let text = str::from_utf8(&body).map_err(|_| Status::invalid_argument("the query is not UTF-8"))?;
    let text = text.trim_start_matches('\u{feff}');
    // No statement starts so, and curl labels any body as a form unless told otherwise.
    if !text.trim_start().starts_with('{') {
        return Ok((Query::new(text), format));
    }
    let asked: Asked =
        serde_json::from_str(text).map_err(|error| Status::invalid_argument(error.to_string()))?;
    Ok((Query { sql: asked.query, parameters: parameters(asked.parameters)? }, format))
}

fn parameters(given: Value) -> Result<Parameters, Status> {
    let refusal = || Status::invalid_argument("`parameters` holds text, numbers, booleans and nulls");
    let scalar = |value: Value| match value {
        Value::Null => Ok(ScalarValue::Null),
        Value::Bool(value) => Ok(value.into()),
        Value::String(text) => Ok(text.into()),
        Value::Number(number) => Ok(match (number.as_i64(), money::parse(&number.to_string())) {
            (Some(whole), _) => whole.into(),
            // As in the query's own text, a fraction is a decimal.
            (_, Some(units)) => ScalarValue::Decimal128(Some(units), money::PRECISION, money::SCALE),
            _ => number.as_f64().into(),
        }),
        Value::Array(_) | Value::Object(_) => Err(refusal()),
    };
    match given {
        Value::Null => Ok(Vec::new()),
        Value::Array(values) => values.into_iter().map(|value| Ok((String::new(), scalar(value)?))).collect(),
        Value::Object(values) => values.into_iter().map(|(name, value)| Ok((name, scalar(value)?))).collect(),
        _ => Err(refusal()),
    }
}

/// The status waits for the first rows. A later failure breaks the body off, so it cannot pass for whole.
async fn write(Results { schema, batches }: Results, format: Format) -> Result<Response, Status> {
    let mut batches = batches.try_filter(|batch| std::future::ready(batch.num_rows() > 0)).fuse();
    let first = batches.try_next().await?;
    let batches = stream::iter(first.map(Ok)).chain(batches).boxed();
    let writer = Writer::new(format, schema, Vec::new()).map_err(status)?;
    let pieces = stream::try_unfold(Some((writer, batches)), |state| async move {
        let Some((mut writer, mut batches)) = state else { return Ok::<_, Status>(None) };
        let Some(batch) = batches.try_next().await? else {
            return Ok(Some((writer.into_inner().map_err(status)?, None)));
        };
        writer.write(&batch).map_err(status)?;
        Ok(Some((std::mem::take(writer.destination()), Some((writer, batches)))))
    });
    let media = match format {
        Format::Table => "text/plain; charset=utf-8",
        Format::Csv => "text/csv; charset=utf-8",
        Format::Jsonl => "application/x-ndjson",
        Format::Json => "application/json",
        Format::Parquet => "application/vnd.apache.parquet",
    };
    let headers = [
        (header::CONTENT_TYPE, media),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    Ok((headers, Body::from_stream(pieces)).into_response())
}
