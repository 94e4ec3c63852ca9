//! An API's records, page by page, without leaving the connection's address.

use std::collections::HashSet;
use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt};
use indexmap::IndexMap;
use reqwest::Method;
use reqwest::header::{ACCEPT, HeaderMap, LINK};
use serde_json::value::RawValue;
use weir_engine::{Error, Problem, Result};
use xxhash_rust::xxh3::xxh3_64;

use crate::net::Endpoint;

const MOST_PAGES: usize = 100_000;

/// See [`super::source::ApiSource`] for what each means.
#[derive(Debug, Clone, Default)]
pub(super) struct Paging {
    pub rows: Option<String>,
    pub next: Option<String>,
    pub next_parameter: Option<String>,
    pub page_parameter: Option<String>,
    pub offset_parameter: Option<String>,
    pub pages: Option<usize>,
}

#[derive(Clone)]
pub(super) struct Page {
    path: String,
    query: Vec<(String, String)>,
}

impl Page {
    fn parse(target: &str) -> Self {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        Self { path: path.to_owned(), query: form_urlencoded::parse(query.as_bytes()).into_owned().collect() }
    }

    pub fn with(mut self, parameter: &str, value: String) -> Self {
        self.query.retain(|(name, _)| name != parameter);
        self.query.push((parameter.to_owned(), value));
        self
    }

    fn count(&self, parameter: &str) -> Option<usize> {
        self.query.iter().find(|(name, _)| name == parameter)?.1.parse().ok()
    }
}

pub(super) struct Pager {
    pub endpoint: Arc<Endpoint>,
    pub first: Page,
    paging: Paging,
}

/// The value at a path of keys with dots between them.
pub(super) fn find<'a>(json: &'a RawValue, path: &str) -> Option<&'a RawValue> {
    let member = |json: &'a RawValue, key| {
        serde_json::from_str::<IndexMap<String, &RawValue>>(json.get()).ok()?.get(key).copied()
    };
    path.split('.').try_fold(json, member)
}

/// A string's text or a number's digits. Null, false and the empty string are nothing.
pub(super) fn scalar(json: &RawValue) -> Option<String> {
    let text = serde_json::from_str(json.get()).unwrap_or_else(|_| json.get().to_owned());
    (!text.is_empty() && !matches!(json.get(), "null" | "false")).then_some(text)
}

fn linked(headers: &HeaderMap) -> Option<String> {
    let mut links = headers
        .get_all(LINK)
        .iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split('<'));
    links.find_map(|link| {
        let (target, about) = link.split_once('>')?;
        let about = about.to_ascii_lowercase();
        let relations = about.split_once("rel=")?.1.split([';', ',']).next()?;
        relations.split(['"', ' ']).any(|relation| relation == "next").then(|| target.to_owned())
    })
}

impl Pager {
    pub fn new(endpoint: Arc<Endpoint>, target: &str, paging: Paging) -> Result<Arc<Self>> {
        let first = Page::parse(target);
        endpoint.locate(&first.path)?;
        let ways = [&paging.next, &paging.page_parameter, &paging.offset_parameter];
        if ways.into_iter().flatten().count() > 1 {
            return Err(Problem::new("give one of `next`, `page_parameter` and `offset_parameter`").into());
        }
        if paging.next_parameter.is_some() && paging.next.is_none() {
            return Err(Problem::new("`next_parameter` needs `next`, to say where its value is").into());
        }
        if paging.pages == Some(0) {
            return Err(Problem::new("`pages` must be at least 1").under("pages").into());
        }
        Ok(Arc::new(Self { endpoint, first, paging }))
    }

    fn refuse(&self, cause: &str) -> Error {
        Error::Refused(format!("`{}` at {}: {cause}", self.endpoint.name(), self.first.path))
    }

    /// Each page's records, as JSON objects on one line each.
    pub fn records(self: Arc<Self>, first: Page) -> BoxStream<'static, Result<Vec<String>>> {
        let turn = move |(page, number, mut seen): (Option<Page>, usize, HashSet<u64>)| {
            let this = Arc::clone(&self);
            async move {
                let Some(page) = page.filter(|_| Some(number) != this.paging.pages) else { return Ok(None) };
                if number == MOST_PAGES {
                    return Err(this.refuse("there are more than 100,000 pages"));
                }
                let (records, next, digest) = this.read(page, number == 0).await?;
                if !seen.insert(digest) {
                    return Err(this.refuse("a page came twice; check the name of the paging parameter"));
                }
                Ok(Some((records, (next, number + 1, seen))))
            }
        };
        stream::try_unfold((Some(first), 0, HashSet::new()), turn).boxed()
    }

    /// The records, the page after them, and what tells this page from others.
    async fn read(&self, page: Page, is_first: bool) -> Result<(Vec<String>, Option<Page>, u64)> {
        let (endpoint, paging) = (&self.endpoint, &self.paging);
        let query = Vec::from_iter(page.query.iter().map(|(name, value)| (name.as_str(), value.as_str())));
        let build =
            || Ok(endpoint.request(Method::GET, &page.path, &query)?.header(ACCEPT, "application/json"));
        let reply = endpoint.exchange(build).await?;
        if !reply.status.is_success() {
            return Err(endpoint.refusal(&reply));
        }
        let body: &RawValue = serde_json::from_slice(&reply.body)
            .map_err(|error| self.refuse(&format!("the reply is not JSON: {error}")))?;
        let rows = paging.rows.as_ref().map_or(Ok(body), |path| {
            let keys: IndexMap<String, &RawValue> = serde_json::from_str(body.get()).unwrap_or_default();
            let keys = endpoint.scrub(&Vec::from_iter(keys.into_keys()).join(", "));
            find(body, path).ok_or_else(|| {
                self.refuse(&format!("the reply has no `{path}` for `rows`, only: {keys:.200}"))
            })
        })?;
        let items = match serde_json::from_str::<Option<Vec<&RawValue>>>(rows.get()) {
            Ok(items) => items.unwrap_or_default(),
            Err(_) if paging.page_parameter.is_some() || paging.offset_parameter.is_some() => {
                return Err(self.refuse("the reply is no list; say with `rows` where its list is"));
            }
            Err(_) => vec![rows],
        };
        let record = |item: &RawValue| match item.get().replace(['\n', '\r'], " ") {
            object if object.starts_with('{') => object,
            other => format!("{{\"value\":{other}}}"),
        };
        let is_missing = |path: &&String| is_first && !path.ends_with('?') && find(body, path).is_none();
        if let Some(path) = paging.next.as_ref().filter(is_missing) {
            return Err(self.refuse(&format!(
                "the reply has no `{path}` for `next`; write `{path}?` if the API leaves it out of a last page"
            )));
        }
        let mark = paging
            .next
            .as_ref()
            .map_or_else(|| linked(&reply.headers), |path| scalar(find(body, path.trim_end_matches('?'))?));
        if let Some(path) = paging.next.as_ref().filter(|_| {
            paging.next_parameter.is_none() && mark.as_ref().is_some_and(|mark| !mark.contains(['/', '?']))
        }) {
            return Err(
                self.refuse(&format!("`{path}` holds no address; name the `next_parameter` that takes it"))
            );
        }
        let digest = xxh3_64(rows.get().as_bytes())
            ^ xxh3_64(mark.as_deref().unwrap_or_default().as_bytes()).rotate_left(1);
        let advance = |parameter: &str, first: usize, by: usize| {
            let next = page.count(parameter).unwrap_or(first) + by;
            (!items.is_empty()).then(|| page.clone().with(parameter, next.to_string()))
        };
        let next = match paging {
            Paging { page_parameter: Some(parameter), .. } => advance(parameter, 1, 1),
            Paging { offset_parameter: Some(parameter), .. } => advance(parameter, 0, items.len()),
            Paging { next_parameter: Some(parameter), .. } => {
                mark.map(|token| page.clone().with(parameter, token))
            }
            _ => mark.map(|target| self.follow(&page, &target)).transpose()?,
        };
        Ok((items.into_iter().map(record).collect(), next, digest))
    }

    fn follow(&self, from: &Page, target: &str) -> Result<Page> {
        let base = self.endpoint.url();
        let url =
            self.endpoint.locate(&from.path)?.join(target).ok().filter(|url| url.origin() == base.origin());
        let within = |url: url::Url| {
            let path = url.path().strip_prefix(base.path().trim_end_matches('/'))?;
            // The connection's own parameters are added to every request.
            let query = url.query_pairs().filter(|pair| !base.query_pairs().any(|own| own.0 == pair.0));
            let query = query.map(|(name, value)| (name.into_owned(), value.into_owned())).collect();
            (path.is_empty() || path.starts_with('/')).then(|| Page { path: path.to_owned(), query })
        };
        url.and_then(within).ok_or_else(|| self.refuse("the next page lies outside the connection's `url`"))
    }
}
