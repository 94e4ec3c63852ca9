//! Asks a query API, and opens the envelope that both services answer in.

use std::borrow::Cow;

use bytes::Bytes;
use reqwest::Method;
use reqwest::header::CONTENT_TYPE;
use weir_engine::{Error, Result};

use crate::json::{Cursor, Json, Step};
use crate::net::{Endpoint, Reply};

/// A longer query goes in the request's body, since proxies limit URLs.
const LONGEST_URL_QUERY: usize = 2000;
/// A larger reply is abandoned wherever less can be asked for.
pub const LARGE_REPLY: usize = 32 << 20;
pub const LARGEST_REPLY: usize = 256 << 20;

pub enum Answer {
    Body(Bytes),
    TooLarge,
    Refused(Error),
}

impl Answer {
    pub fn body(self, endpoint: &Endpoint) -> Result<Bytes> {
        match self {
            Self::Body(body) => Ok(body),
            Self::TooLarge => Err(Error::Refused(format!(
                "the reply of `{}` is too large; narrow the query, or aggregate in it",
                endpoint.name()
            ))),
            Self::Refused(error) => Err(error),
        }
    }
}

pub async fn ask(
    endpoint: &Endpoint,
    path: &str,
    form: &[(&str, &str)],
    most_bytes: usize,
) -> Result<Answer> {
    let encoded = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
    let request = || {
        let request = match encoded.len() > LONGEST_URL_QUERY {
            true => endpoint
                .request(Method::POST, path, &[])?
                .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
                .body(encoded.clone()),
            false => endpoint.request(Method::GET, path, form)?,
        };
        // Loki then keeps an entry's own labels apart from its stream's. Others ignore the header.
        Ok(request.header("X-Loki-Response-Encoding-Flags", "categorize-labels"))
    };
    Ok(match endpoint.exchange_within(most_bytes, request).await? {
        None => Answer::TooLarge,
        Some(reply) if reply.status.is_success() => Answer::Body(reply.body),
        Some(reply) => Answer::Refused(refusal(endpoint, &reply)),
    })
}

/// With the end of a long `error`, since VictoriaMetrics quotes the query before the cause.
fn refusal(endpoint: &Endpoint, reply: &Reply) -> Error {
    const LONGEST_CAUSE: usize = 400;
    let text = text(&reply.body);
    let error = Json::parse(&text).ok().and_then(|envelope| envelope.get("error").filled());
    let Some(error) = error.filter(|_| endpoint.advice(reply.status).is_none()) else {
        return endpoint.refusal(reply);
    };
    let error = endpoint.scrub(&error);
    let start = error.ceil_char_boundary(error.len().saturating_sub(LONGEST_CAUSE));
    let cut = if start > 0 { "…" } else { "" };
    Error::Refused(format!("{}: {cut}{}", endpoint.answered(reply.status), &error[start..]))
}

/// Loki passes on bytes of labels that are not UTF-8.
pub fn text(body: &[u8]) -> Cow<'_, str> {
    simdutf8::basic::from_utf8(body).map_or_else(|_| String::from_utf8_lossy(body), Cow::Borrowed)
}

/// Gives `data` to its reader. Fails unless the reply is a success, and whole.
pub fn open<'a>(
    endpoint: &Endpoint,
    text: &'a str,
    mut data: impl FnMut(&mut Cursor<'a>) -> Step,
) -> Result<()> {
    let [mut status, mut error, mut warnings, mut is_partial] = [Json::NULL; 4];
    let mut cursor = Cursor::new(text);
    let read = cursor.object(|cursor, key| {
        let slot = match key {
            "data" => return data(cursor),
            "status" => &mut status,
            "error" => &mut error,
            "warnings" => &mut warnings,
            "isPartial" => &mut is_partial,
            _ => return cursor.skip(),
        };
        cursor.value().map(|value| *slot = value)
    });
    let name = endpoint.name();
    let read = read.and_then(|()| cursor.finish());
    if read.is_err_and(|stop| stop.0 == text.len()) {
        return Err(Error::Unavailable(format!("the reply of `{name}` was cut short")));
    }
    if read.is_err() || status.is_null() {
        return Err(Error::Refused(format!(
            "the reply of `{name}` is not that of a query API; check its `url`"
        )));
    }
    if status.written() != "success" {
        return Err(Error::Refused(format!("`{name}` refused: {}", endpoint.scrub(&error.text()))));
    }
    // Before `infos` existed, advice that leaves the result whole came among the warnings.
    let warning = warnings.items().into_iter().map(Json::text).find(|text| !text.starts_with("PromQL info"));
    let cause = warning.or((is_partial.boolean() == Some(true)).then_some("it is marked `isPartial`".into()));
    cause.map_or(Ok(()), |cause| {
        Err(Error::Unavailable(format!("the answer of `{name}` may be partial: {}", endpoint.scrub(&cause))))
    })
}

/// Gives each element of `data.result` to its reader, if the result is of that `kind`.
pub fn results<'a>(
    endpoint: &Endpoint,
    text: &'a str,
    kind: &str,
    mut result: impl FnMut(&mut Cursor<'a>) -> Step,
) -> Result<()> {
    let mut found = Json::NULL;
    open(endpoint, text, |cursor| {
        cursor.object(|cursor, key| match key {
            "resultType" => cursor.value().map(|value| found = value),
            "result" => cursor.array(&mut result),
            _ => cursor.skip(),
        })
    })?;
    match found.written() {
        found if found == kind => Ok(()),
        found => {
            Err(Error::Refused(format!("`{}` gave the result type `{found}`, not `{kind}`", endpoint.name())))
        }
    }
}

/// The `data` of a reply that lists something.
pub async fn listing(endpoint: &Endpoint, path: &str, form: &[(&str, &str)]) -> Result<serde_json::Value> {
    let body = ask(endpoint, path, form, LARGEST_REPLY).await?.body(endpoint)?;
    let text = text(&body);
    let mut data = Json::NULL;
    open(endpoint, &text, |cursor| cursor.value().map(|value| data = value))?;
    Ok(serde_json::from_str(data.written()).unwrap_or_default())
}

/// The names that such a reply lists.
pub async fn names(endpoint: &Endpoint, path: &str, form: &[(&str, &str)]) -> Result<Vec<String>> {
    let data = listing(endpoint, path, form).await?;
    Ok(data.as_array().into_iter().flatten().filter_map(|name| Some(name.as_str()?.to_owned())).collect())
}
