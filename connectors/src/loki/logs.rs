//! A log query over a range of any length, each entry once.
//!
//! Loki's pages have no cursor. A full page may hold only some of the entries of its last nanosecond,
//! so those are left to the next page, which begins there. Nothing then has to be told from a repeat.

use std::sync::Arc;

use arrow::datatypes::Field;
use async_trait::async_trait;
use bytes::Bytes;
use weir_engine::{Error, Result};

use super::crowd;
use super::entries::{self, Page};
use crate::net::Endpoint;
use crate::series::reply::{self, Answer, LARGE_REPLY};
use crate::series::{HOUR, MINUTE, Pager, Pieces, Query, Rows, Selection, Span, pages, rfc3339, syntax};

/// Both are within Loki's default limits. A server's own are learnt from its refusals.
const PAGE_ENTRIES: usize = 5000;
const LONGEST_RANGE: i64 = 720 * HOUR;
const MOST_FILTERS: usize = 64;

/// The selector and stages of a query for log lines, without parentheses around them. `None` for a metric query.
pub fn pipeline(query: &str) -> Option<&str> {
    let code = syntax::code(query);
    let start =
        code.find(|c: char| c != '(' && !c.is_whitespace()).filter(|at| code[*at..].starts_with('{'))?;
    let closers = code.rmatch_indices(')').take(code[..start].matches('(').count());
    let end = closers
        .last()
        .map(|(at, _)| at)
        .filter(|at| code[*at..].chars().all(|c| c == ')' || c.is_whitespace()));
    Some(end.map_or(query, |end| &query[start..end]))
}

pub struct Logs {
    pub endpoint: Arc<Endpoint>,
    pub query: String,
}

impl Query for Logs {
    fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    fn columns(&self) -> Vec<Field> {
        entries::columns()
    }

    fn read(self: Arc<Self>, span: Span, selection: Arc<Selection>, limit: Option<usize>) -> Pieces {
        let rest = Rest {
            logs: self,
            selection,
            span,
            wanted: limit.unwrap_or(usize::MAX),
            longest: LONGEST_RANGE,
            most_entries: usize::MAX,
            shares: Vec::new(),
        };
        pages(rest.has_more().then_some(rest))
    }
}

struct Rest {
    logs: Arc<Logs>,
    selection: Arc<Selection>,
    span: Span,
    wanted: usize,
    /// The most that one request can ask for.
    longest: i64,
    most_entries: usize,
    /// While the first nanosecond of `span` has more entries than a page: its unread parts, the next one last.
    shares: Vec<Share>,
}

struct Share {
    filters: Vec<String>,
    entries: usize,
}

impl Rest {
    fn has_more(&self) -> bool {
        self.span.start < self.span.end && self.wanted > 0
    }

    /// The end and the limit of the next request.
    fn bounds(&self) -> (i64, usize) {
        let (length, entries) =
            self.shares.last().map_or((self.longest, PAGE_ENTRIES), |share| (1, share.entries));
        (
            self.span.start.saturating_add(length).min(self.span.end),
            entries.min(self.most_entries).min(self.wanted),
        )
    }

    /// Whether the refusal named a limit that a smaller request can keep to.
    fn learn(&mut self, refusal: &str) -> bool {
        let (end, limit) = self.bounds();
        if let Some((_, figures)) = refusal.split_once("max entries limit per query exceeded") {
            let allowed =
                figures.rsplit_once("> ").and_then(|(_, rest)| rest.split(')').next()?.parse().ok());
            self.most_entries = allowed.filter(|allowed| *allowed < limit).unwrap_or(limit / 2);
            return self.most_entries > 0;
        }
        self.longest = (end - self.span.start) / 2;
        let is_long = ["time range exceeds the limit", "would read too many bytes"]
            .iter()
            .any(|words| refusal.contains(words));
        is_long && self.longest >= MINUTE
    }

    /// Replaces the share that filled `page` with two smaller ones, or else asks for more of it at once.
    fn divide(&mut self, page: &Page<'_>, limit: usize) -> Result<()> {
        let Share { filters, .. } =
            self.shares.pop().unwrap_or(Share { filters: Vec::new(), entries: limit });
        match crowd::halves(page).filter(|_| filters.len() < MOST_FILTERS) {
            Some(halves) => self.shares.extend(
                halves.map(|half| Share { filters: [&filters[..], &[half]].concat(), entries: PAGE_ENTRIES }),
            ),
            None if limit < self.most_entries => self.shares.push(Share { filters, entries: limit * 4 }),
            None => {
                return Err(Error::Refused(format!(
                    "`{}` has {limit} or more entries at {} that no filter tells apart, and gives no more at once; \
                     keep their lines or labels distinct in the query, or raise its `max_entries_limit_per_query`",
                    self.logs.endpoint.name(),
                    rfc3339(self.span.start)
                )));
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Pager for Rest {
    async fn fetch(&mut self) -> Result<Bytes> {
        let logs = Arc::clone(&self.logs);
        let query = match self.shares.last().filter(|share| !share.filters.is_empty()) {
            // The line ends a comment, and the empty filter a stage such as `| drop a`, which `!=` would continue.
            Some(share) => format!("{}\n|= \"\" {}", logs.query, share.filters.join(" |= \"\" ")),
            None => logs.query.clone(),
        };
        loop {
            let (end, limit) = self.bounds();
            let (start, end, most) = (rfc3339(self.span.start), rfc3339(end), limit.to_string());
            let form = [
                ("query", &*query),
                ("start", &start),
                ("end", &end),
                ("limit", &most),
                ("direction", "forward"),
            ];
            match reply::ask(&logs.endpoint, "/loki/api/v1/query_range", &form, LARGE_REPLY).await? {
                Answer::TooLarge if limit > 1 => self.most_entries = limit / 2,
                Answer::Refused(error) if self.learn(&error.to_string()) => {}
                answer => return answer.body(&logs.endpoint),
            }
        }
    }

    fn decode(mut self, text: &str, go_on: impl FnOnce(Self)) -> Result<(Rows, Option<i64>)> {
        let (mut page, (end, limit)) = (Page::decode(&self.logs.endpoint, text)?, self.bounds());
        let is_full = page.entries.len() >= limit;
        page.entries.retain(|entry| (self.span.start..end).contains(&entry.time));
        if !is_full || page.entries.len() >= self.wanted {
            self.shares.pop();
            if self.shares.is_empty() {
                self.span.start = end;
            }
        } else {
            let last = page.entries.iter().map(|entry| entry.time).max().unwrap_or(self.span.start);
            self.span.start = last;
            if page.entries.iter().all(|entry| entry.time == last) {
                self.divide(&page, limit)?;
            }
            page.entries.retain(|entry| entry.time < last);
        }
        self.wanted = self.wanted.saturating_sub(page.entries.len());
        let (selection, reached) =
            (Arc::clone(&self.selection), self.shares.is_empty().then_some(self.span.start));
        if self.has_more() {
            go_on(self);
        }
        Ok((page.rows(&selection)?, reached))
    }
}
