use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::metrics::v1::metrics_service_client::MetricsServiceClient;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_client::TraceServiceClient;
use prost::Message;
use tonic::codec::CompressionEncoding;
use tonic::{Code, Request, Status};

use super::{Listener, TOKEN, gzip, sandbox};
use crate::support::{Sandbox, repository};

const JSON: [&str; 2] = [TOKEN, "Content-Type: application/json"];
const PROTOBUF: [&str; 2] = [TOKEN, "Content-Type: application/x-protobuf"];

/// Each query, and its rows for the three sample exports.
const EXPECTED: &[(&str, &[&str])] = &[
    (
        "SELECT span_id, parent_span_id, name, kind, status, duration_ns, service, account, scope_name, \
         attributes['gen_ai.usage.input_tokens'], resource['tenant.id'], json_length(events) FROM spans ORDER BY 1",
        &[
            "00000000000000a1,,handle,server,error,2000000001,shop,acme,demo,,acme,1",
            "00000000000000a2,00000000000000a1,chat,client,,1000000000,shop,acme,demo,1000,acme,",
        ],
    ),
    ("SELECT account, model, total_tokens FROM calls WHERE kind = 'span'", &["acme,gpt-4o-mini,1020"]),
    (
        "SELECT to_unixtime(event_time), severity, severity_number, body, span_id, attributes['ok'] FROM logs ORDER BY 1",
        &[
            r#"1788264000,WARN,13,disk is low,00000000000000a1,false"#,
            r#"1788264005,notice,,"{""n"":7,""list"":[""a"",1.5]}",,"#,
        ],
    ),
    (
        "SELECT name, kind, temporality, is_monotonic, value < 1, integer_value, count, sum, \
         json_length(distribution, 'bucketCounts'), attributes['route'] FROM metrics ORDER BY 1, 10",
        &[
            "latency,histogram,delta,,,,3,4.5,2,",
            "load,gauge,,,true,,,,,",
            "requests,sum,cumulative,true,false,9007199254740993,,,,/a",
            "requests,sum,cumulative,true,,,,,,/gone",
        ],
    ),
];

fn sample(signal: &str) -> String {
    std::fs::read_to_string(repository().join(format!("cli/tests/otlp/{signal}.json"))).unwrap()
}

fn traces() -> ExportTraceServiceRequest {
    serde_json::from_str(&sample("traces")).unwrap()
}

fn pipeline(keys: &str, tables: &[(&str, &str)]) -> Sandbox {
    let (mut sources, mut sinks) = (String::new(), String::new());
    for (index, (table, events)) in tables.iter().enumerate() {
        let source = if index == 0 { "input".to_owned() } else { format!("input{index}") };
        sources += &format!("  {source}: {{{keys}, events: {events}}}\n");
        sinks += &format!("  {table}: {{type: table, input: {source}}}\n");
    }
    sandbox(&format!("name: p\nepoch_interval: 50ms\nsources:\n{sources}sinks:\n{sinks}"))
}

const OTLP: &str = "type: otlp, listen: 0, token: {file: token}";
const TABLES: &[(&str, &str)] =
    &[("spans", "spans"), ("calls", "model_calls"), ("logs", "logs"), ("metrics", "metrics")];

fn await_expected(sandbox: &Sandbox) {
    sandbox.await_rows(
        "SELECT (SELECT count(*) FROM spans) + (SELECT count(*) FROM logs) + (SELECT count(*) FROM metrics)",
        &["8"],
    );
    EXPECTED.iter().for_each(|(query, rows)| assert_eq!(sandbox.sql(query), *rows));
    assert_eq!(sandbox.sql("SELECT cause FROM rejects"), [""; 0]);
}

fn signed<T>(message: T, token: &str) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    request
}

async fn export(weir: &Listener, message: ExportTraceServiceRequest, token: &str) -> Result<(), Status> {
    let client = TraceServiceClient::connect(format!("http://{}", weir.address)).await.unwrap();
    client.send_compressed(CompressionEncoding::Gzip).export(signed(message, token)).await.map(drop)
}

#[test]
fn files_of_otlp_json_give_the_telemetry_tables() {
    let sandbox = pipeline("type: file, path: exports", TABLES);
    ["traces", "logs", "metrics"]
        .iter()
        .for_each(|name| sandbox.write(&format!("exports/{name}.json"), sample(name)));
    sandbox.run().exits(0);
    await_expected(&sandbox);
}

#[test]
fn all_signals_share_a_port_in_json() {
    let sandbox = pipeline(OTLP, TABLES);
    let weir = Listener::start(&sandbox);
    weir.post("/v1/traces", &JSON, sample("logs")).is(400).says("resourceSpans");
    weir.post("/v1/traces", &JSON, "{\"resourceSpans\":[").is(400);
    weir.post("/v1/traces", &[TOKEN], sample("traces")).is(415);
    weir.post("/v1/traces", &JSON, "{}").is(200);
    for signal in ["traces", "traces", "logs", "metrics"] {
        weir.post(&format!("/v1/{signal}"), &JSON, sample(signal)).is(200).says("\r\n\r\n{}");
    }
    await_expected(&sandbox);
}

#[tokio::test(flavor = "multi_thread")]
async fn protobuf_over_grpc_and_http_gives_the_same_rows() {
    let sandbox = pipeline(OTLP, TABLES);
    let weir = Listener::start(&sandbox);
    export(&weir, traces(), "open-sesame").await.unwrap();
    let metrics: ExportMetricsServiceRequest = serde_json::from_str(&sample("metrics")).unwrap();
    let mut client = MetricsServiceClient::connect(format!("http://{}", weir.address)).await.unwrap();
    client.export(signed(metrics, "open-sesame")).await.unwrap();
    let logs = serde_json::from_str::<ExportLogsServiceRequest>(&sample("logs")).unwrap().encode_to_vec();
    weir.post("/v1/logs", &PROTOBUF, &logs[..logs.len() - 1]).is(400);
    weir.post("/v1/logs", &[TOKEN, PROTOBUF[1], "Content-Encoding: gzip"], gzip(&logs)).is(200);
    await_expected(&sandbox);
}

#[test]
fn one_bad_span_is_a_reject_and_the_others_are_kept() {
    let sandbox = pipeline(OTLP, &TABLES[..1]);
    let weir = Listener::start(&sandbox);
    let mut bytes = traces().encode_to_vec();
    let name = bytes.windows(6).position(|bytes| bytes == b"handle").unwrap();
    bytes[name] = 0xff;
    weir.post("/v1/traces", &PROTOBUF, bytes).is(200);
    sandbox.await_rows("SELECT name FROM spans", &["chat"]);
    assert_eq!(sandbox.sql("SELECT line FROM rejects"), ["1"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn refusals_are_retryable_only_if_they_may_pass() {
    let sandbox = pipeline(&format!("{OTLP}, log_size: 1KiB, max_body: 8KiB"), &TABLES[..2]);
    let weir = Listener::stalled(&sandbox);
    let named = |name: &str| {
        let mut message = traces();
        message.resource_spans[0].scope_spans[0].spans[0].name = name.to_owned();
        message
    };
    assert_eq!(export(&weir, traces(), "wrong").await.unwrap_err().code(), Code::Unauthenticated);
    let too_large = export(&weir, named(&"x".repeat(9000)), "open-sesame").await.unwrap_err();
    let asks_to_retry =
        |status: &Status| String::from_utf8_lossy(status.details()).contains("google.rpc.RetryInfo");
    assert_eq!((too_large.code(), asks_to_retry(&too_large)), (Code::ResourceExhausted, false));

    weir.post("/v1/logs", &JSON, sample("logs")).is(404);
    let mut client = MetricsServiceClient::connect(format!("http://{}", weir.address)).await.unwrap();
    let unkept = client.export(signed(ExportMetricsServiceRequest::default(), "open-sesame")).await;
    assert_eq!(unkept.unwrap_err().code(), Code::Unimplemented);

    export(&weir, traces(), "open-sesame").await.unwrap();
    let full = export(&weir, named("more"), "open-sesame").await.unwrap_err();
    assert_eq!((full.code(), asks_to_retry(&full)), (Code::Unavailable, true));
    weir.post("/v1/traces", &PROTOBUF, named("more").encode_to_vec()).is(429).says("retry-after: 1");
    drop(weir);
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql("SELECT name FROM spans ORDER BY 1"), ["chat", "handle"]);
}

#[test]
fn a_repeated_export_of_logs_is_a_retry_unless_it_could_have_been_logged_twice() {
    let sandbox = pipeline(OTLP, &TABLES[2..3]);
    let weir = Listener::start(&sandbox);
    for (body, more) in [
        ("coarse", r#""timeUnixNano":"1788264000123000064""#),
        ("fine", r#""observedTimeUnixNano":"1788264000123456000""#),
        ("named", r#""attributes":[{"key":"log.record.uid","value":{"stringValue":"01ARZ"}}]"#),
    ] {
        let record = format!(r#"{{"body":{{"stringValue":"{body}"}},{more}}}"#);
        let export = format!(r#"{{"resourceLogs":[{{"scopeLogs":[{{"logRecords":[{record}]}}]}}]}}"#);
        (0..2).for_each(|_| drop(weir.post("/v1/logs", &JSON, &export).is(200)));
    }
    drop(weir);
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql("SELECT body FROM logs ORDER BY 1"), ["coarse", "coarse", "fine", "named"]);
}
