//! Loki's push API.

use std::io::Write;

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use indexmap::IndexMap;
use reqwest::header::{CONTENT_ENCODING, CONTENT_TYPE};
use reqwest::{Method, StatusCode};
use weir_engine::{Error, Result};

use crate::net::{Endpoint, Reply};
use crate::series::outgoing::Refusals;

/// A 2xx, although nothing was stored: the tenant's ingestion is blocked.
const BLOCKED: u16 = 260;

/// Both parts are JSON: `{labels}` and `["time", "line", {metadata}]`.
pub struct Entry {
    pub stream: String,
    pub value: String,
}

fn by_stream(entries: Vec<Entry>) -> Vec<Vec<Entry>> {
    let mut streams: IndexMap<String, Vec<Entry>> = IndexMap::new();
    entries.into_iter().for_each(|entry| streams.entry(entry.stream.clone()).or_default().push(entry));
    streams.into_values().collect()
}

fn encode(streams: &[Vec<Entry>]) -> std::io::Result<Bytes> {
    let stream = |entries: &Vec<Entry>| {
        let values = Vec::from_iter(entries.iter().map(|entry| entry.value.as_str())).join(",");
        Some(format!(r#"{{"stream":{},"values":[{values}]}}"#, entries.first()?.stream))
    };
    let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
    write!(packed, r#"{{"streams":[{}]}}"#, Vec::from_iter(streams.iter().filter_map(stream)).join(","))?;
    Ok(packed.finish()?.into())
}

async fn send(endpoint: &Endpoint, streams: &[Vec<Entry>]) -> Result<Reply> {
    let body = encode(streams).map_err(|error| Error::Internal(error.to_string()))?;
    let request = || {
        let request = endpoint.request(Method::POST, "/loki/api/v1/push", &[])?;
        Ok(request
            .header(CONTENT_TYPE, "application/json")
            .header(CONTENT_ENCODING, "gzip")
            .body(body.clone()))
    };
    let judge =
        |reply: &Reply| match reply.status.as_u16() {
            BLOCKED => Err(reply
                .passing(format!("ingestion is blocked, and nothing was stored: {}", endpoint.quote(reply)))),
            _ if reply.may_pass() => Err(reply.passing(endpoint.quote(reply))),
            _ => Ok(reply.clone()),
        };
    endpoint.exchange_judged(request, judge).await
}

/// Stores entries that are in order of time. Loki keeps the valid ones of a request that it refuses,
/// and shows an entry once however often it is sent, so any part can go again.
pub async fn store(endpoint: &Endpoint, entries: Vec<Entry>, refusals: &mut Refusals) -> Result<()> {
    // A request without streams is a 422.
    let mut waiting = Vec::from_iter((!entries.is_empty()).then(|| by_stream(entries)));
    while let Some(mut streams) = waiting.pop() {
        let reply = send(endpoint, &streams).await?;
        let is_too_large = reply.status == StatusCode::PAYLOAD_TOO_LARGE;
        if reply.status.is_success() {
            continue;
        } else if !is_too_large && reply.status != StatusCode::BAD_REQUEST {
            return Err(endpoint.refusal(&reply));
        }
        // A reply tells of one stream only, and another may just have been over its rate.
        let later = match streams.as_mut_slice() {
            [entries] if is_too_large && entries.len() > 1 => vec![entries.split_off(entries.len() / 2)],
            [_, _, ..] if is_too_large || refusals.skips => streams.split_off(streams.len() / 2),
            _ => {
                let others = if is_too_large { "" } else { " (it stored the request's valid entries)" };
                refusals.add(
                    streams.iter().map(Vec::len).sum(),
                    format!("{}{others}", endpoint.refusal(&reply)),
                )?;
                continue;
            }
        };
        waiting.extend([later, streams]);
    }
    Ok(())
}
