//! CloudEvents' binary mode, in which attributes are headers and the body is the event's data.

use std::collections::BTreeMap;

use axum::http::HeaderMap;
use base64::Engine;
use serde_json::value::RawValue;

/// The event in the JSON format.
pub fn from_binary_mode(headers: &HeaderMap, media: &str, body: &[u8]) -> Vec<u8> {
    let quoted = |text: &str| serde_json::Value::from(text).to_string();
    let mut members = BTreeMap::new();
    for (name, value) in headers {
        if let Some(name) =
            name.as_str().strip_prefix("ce-").filter(|name| !matches!(*name, "data" | "data_base64"))
        {
            let Ok(text) = String::from_utf8(decode(value.as_bytes())) else {
                // Kept as it came, which makes the record a reject.
                return [value.as_bytes(), b"\n", body].concat();
            };
            members.insert(name, quoted(&text));
        }
    }
    members.extend((!media.is_empty()).then(|| ("datacontenttype", quoted(media))));
    members.extend(match (serde_json::from_slice::<&RawValue>(body), str::from_utf8(body)) {
        _ if body.is_empty() => None,
        (Ok(json), _) => Some(("data", json.get().to_owned())),
        (_, Ok(text)) if media.starts_with("text/") => Some(("data", quoted(text))),
        _ => Some(("data_base64", quoted(&base64::engine::general_purpose::STANDARD.encode(body)))),
    });
    let members: Vec<String> =
        members.iter().map(|(name, json)| format!("{}:{json}", quoted(name))).collect();
    format!("{{{}}}", members.join(",")).into_bytes()
}

/// Undoes HTTP's quoting, and then one round of percent-encoding.
fn decode(value: &[u8]) -> Vec<u8> {
    let mut plain = value.to_vec();
    if let [b'"', inner @ .., b'"'] = value {
        let mut inner = inner.iter().copied();
        plain = std::iter::from_fn(|| {
            inner.next().and_then(|byte| if byte == b'\\' { inner.next() } else { Some(byte) })
        })
        .collect();
    }
    let (mut rest, mut decoded) = (&plain[..], Vec::new());
    while let Some(&byte) = rest.split_off_first() {
        let digit = |index: usize| char::from(*rest.get(index)?).to_digit(16);
        match digit(0).zip(digit(1)).filter(|_| byte == b'%') {
            Some((high, low)) => {
                decoded.push((high << 4 | low) as u8);
                rest = &rest[2..];
            }
            None => decoded.push(byte),
        }
    }
    decoded
}
