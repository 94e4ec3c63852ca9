//! The `api` source: an API's records, all of them again or only those past a cursor.

use std::cmp::Ordering;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use chrono::{DateTime, FixedOffset};
use datafusion::prelude::SessionContext;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use weir_engine::config::Duration;
use weir_engine::{Engine, Error, Problem, Result, Source, SourceConfig};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::pages::{Pager, Paging, find, scalar};
use super::{HttpConnection, MOST_BYTES};
use crate::messages::{Chunk, Format, with_decoding};
use crate::net;
use crate::polled::{self, Feed, Piece};

/// Each is remembered by its digest.
const MOST_TIES: usize = 100_000;

with_decoding! {
    /// Asks a JSON API for records.
    pub struct ApiSource {
        /// An `http` connection of `weir.yaml`.
        connection: String,
        /// Added to the connection's URL. It may have a query.
        path: String,
        /// Where the reply has its list, as keys with dots between them. By default it is the list.
        rows: Option<String>,
        /// Where the reply has the next page's address or token, with `?` after it if a last page leaves it out. By default a `Link` header is followed.
        next: Option<String>,
        /// The query parameter that takes that token.
        next_parameter: Option<String>,
        /// The query parameter that counts pages, from 1 or from its value in `path`, until one is empty.
        page_parameter: Option<String>,
        /// The query parameter that counts records, until a page is empty.
        offset_parameter: Option<String>,
        /// A field that never falls as records are added: a number or a time. Without it, each change replaces all rows.
        cursor: Option<String>,
        /// The query parameter that is given the cursor's latest value, so that the API sends less.
        cursor_parameter: Option<String>,
        /// How often to ask while followed. The default is 10s.
        every: Option<Duration>,
        #[serde(skip)]
        test_records: Option<PathBuf>,
    }
}

#[async_trait]
impl SourceConfig for ApiSource {
    const TYPE: &'static str = "api";

    async fn build(self, name: &str, session: &SessionContext) -> Result<Arc<dyn Source>> {
        let format = self.decoding().build(name, session)?;
        if self.cursor_parameter.is_some() && self.cursor.is_none() {
            return Err(Problem::new("`cursor_parameter` needs a `cursor`").under("cursor_parameter").into());
        }
        if let Some(records) = &self.test_records {
            return Ok(format.test_source(records));
        }
        let Self { rows, next, next_parameter, page_parameter, offset_parameter, every, .. } = self.clone();
        let paging = Paging { rows, next, next_parameter, page_parameter, offset_parameter, pages: None };
        let (_, endpoint) = net::connect::<HttpConnection>(&*Engine::of(session)?, &self.connection)?;
        Ok(polled::source(
            name,
            Api { pager: Pager::new(endpoint, &self.path, paging)?, format, config: self },
            every,
        ))
    }

    fn for_test(self, records: &Path) -> Self {
        Self { test_records: Some(records.to_owned()), ..self }
    }
}

struct Api {
    pager: Arc<Pager>,
    format: Format,
    config: ApiSource,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Cursor {
    records: u64,
    /// The greatest value that was given, as the API wrote it.
    value: Option<String>,
    /// Of the records with that value, or else of all records together.
    digests: Vec<u64>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Number(Decimal),
    Time(DateTime<FixedOffset>),
    Text(String),
}

impl Rank {
    fn of(value: &str) -> Self {
        let time =
            || DateTime::parse_from_rfc3339(value).map_or_else(|_| Self::Text(value.to_owned()), Self::Time);
        value.parse().map_or_else(|_| time(), Self::Number)
    }
}

struct Ranked {
    rank: Rank,
    value: String,
    record: String,
}

type Pieces = Vec<Piece<Cursor>>;

impl Api {
    fn refuse(&self, cause: String) -> Error {
        Error::Refused(format!("`{}` at {}: {cause}", self.config.connection, self.origin()))
    }

    fn origin(&self) -> &str {
        self.config.path.split('?').next().unwrap_or_default()
    }

    fn chunk(&self, records: impl IntoIterator<Item = String>, cursor: &mut Cursor) -> Piece<Cursor> {
        let mut chunk =
            Chunk { origin: format!("{}{}", self.config.connection, self.origin()), ..Chunk::default() };
        chunk.stream = xxh3_64(chunk.origin.as_bytes()) as i64;
        for record in records {
            cursor.records += 1;
            chunk.bytes.extend(record.as_bytes());
            chunk.messages.push((cursor.records, chunk.bytes.len()));
        }
        Piece::Messages(chunk)
    }

    async fn everything(&self, earlier: Cursor) -> Result<Pieces> {
        let (mut pages, mut cursor) =
            (Arc::clone(&self.pager).records(self.pager.first.clone()), Cursor::default());
        let mut pieces = Vec::from_iter((!earlier.digests.is_empty()).then_some(Piece::Restart));
        let (mut digest, mut bytes) = (Xxh3::new(), 0);
        while let Some(records) = pages.try_next().await? {
            records.iter().for_each(|record| digest.update(record.as_bytes()));
            bytes += records.iter().map(String::len).sum::<usize>();
            if bytes > MOST_BYTES {
                return Err(
                    self.refuse("there are more than 256 MiB of records; give the source a `cursor`".into())
                );
            }
            pieces.push(self.chunk(records, &mut cursor));
        }
        cursor.digests.push(digest.digest());
        let has_changed = cursor.digests != earlier.digests;
        pieces.push(Piece::Cursor(cursor));
        Ok(if has_changed { pieces } else { Vec::new() })
    }

    /// The lowest of the new records, in whatever order the API sends them, and whether any are left.
    async fn newer(&self, field: &str, cursor: &Cursor) -> Result<(Vec<Ranked>, bool)> {
        let mut first = self.pager.first.clone();
        if let Some((parameter, value)) = self.config.cursor_parameter.as_ref().zip(cursor.value.clone()) {
            first = first.with(parameter, value);
        }
        let (mut pages, floor) =
            (Arc::clone(&self.pager).records(first), cursor.value.as_deref().map(Rank::of));
        let mut given = std::collections::HashMap::new();
        cursor.digests.iter().for_each(|digest| *given.entry(*digest).or_insert(0) += 1);
        let (mut kept, mut bytes, mut ceiling) = (Vec::<Ranked>::new(), 0, None);
        let mut kind = floor.as_ref().map(std::mem::discriminant);
        while let Some(records) = pages.try_next().await? {
            for record in records {
                let value = serde_json::from_str::<&RawValue>(&record)
                    .ok()
                    .and_then(|json| scalar(find(json, field)?));
                let value = value
                    .ok_or_else(|| self.refuse(format!("a record has no `{field}` for the `cursor`")))?;
                let rank = Rank::of(&value);
                if *kind.get_or_insert(std::mem::discriminant(&rank)) != std::mem::discriminant(&rank) {
                    return Err(
                        self.refuse(format!("`{field}` mixes numbers, times and text, so it is no `cursor`"))
                    );
                }
                let is_new = match floor.as_ref().map_or(Ordering::Greater, |floor| rank.cmp(floor)) {
                    Ordering::Equal => given
                        .get_mut(&xxh3_64(record.as_bytes()))
                        .filter(|left| **left > 0)
                        .map(|left| *left -= 1)
                        .is_none(),
                    order => order.is_gt(),
                };
                if is_new && ceiling.as_ref().is_none_or(|ceiling| rank <= *ceiling) {
                    bytes += record.len();
                    kept.push(Ranked { rank, value, record });
                }
            }
            while bytes > MOST_BYTES / 2 && kept.len() > 1 {
                kept.sort_by(|a, b| a.rank.cmp(&b.rank));
                // Cutting among equals would lose the rest to an API whose parameter is exclusive.
                let middle = kept.partition_point(|other| other.rank <= kept[(kept.len() - 1) / 2].rank);
                if middle == kept.len() {
                    return Err(
                        self.refuse(format!("too many records share one `{field}`; choose a finer `cursor`"))
                    );
                }
                kept.truncate(middle);
                bytes = kept.iter().map(|ranked| ranked.record.len()).sum();
                ceiling = kept.last().map(|last| Rank::of(&last.value));
            }
        }
        kept.sort_by(|a, b| a.rank.cmp(&b.rank));
        Ok((kept, ceiling.is_some()))
    }

    /// Also gives the cursor to go on from, if records are left.
    async fn step(&self, mut cursor: Cursor) -> Result<(Pieces, Option<Cursor>)> {
        let Some(field) = &self.config.cursor else { return Ok((self.everything(cursor).await?, None)) };
        let (records, has_more) = self.newer(field, &cursor).await?;
        let Some(last) = records.last() else { return Ok((Vec::new(), None)) };
        if cursor.value.as_deref().map(Rank::of).as_ref() != Some(&last.rank) {
            (cursor.value, cursor.digests) = (Some(last.value.clone()), Vec::new());
        }
        let ties = records.iter().filter(|other| other.rank == last.rank);
        cursor.digests.extend(ties.map(|tie| xxh3_64(tie.record.as_bytes())));
        if cursor.digests.len() > MOST_TIES {
            return Err(self.refuse(format!("too many records share one `{field}`; choose a finer `cursor`")));
        }
        let chunk = self.chunk(records.into_iter().map(|ranked| ranked.record), &mut cursor);
        Ok((vec![chunk, Piece::Cursor(cursor.clone())], has_more.then_some(cursor)))
    }
}

impl Feed for Api {
    type Cursor = Cursor;

    fn schema(&self) -> SchemaRef {
        self.format.schema()
    }

    fn fingerprint(&self) -> String {
        let ApiSource { path, rows, cursor, .. } = &self.config;
        format!(
            "{} {path} {rows:?} {cursor:?} {}",
            self.pager.endpoint.fingerprint(),
            self.format.fingerprint()
        )
    }

    fn format(&self) -> Option<&Format> {
        Some(&self.format)
    }

    fn after(self: Arc<Self>, cursor: Option<Cursor>) -> BoxStream<'static, Result<Piece<Cursor>>> {
        let step = move |cursor: Option<Cursor>| {
            let this = Arc::clone(&self);
            async move {
                let Some(cursor) = cursor else { return Ok(None) };
                this.step(cursor).await.map(|(pieces, rest)| Some((stream::iter(pieces).map(Ok), rest)))
            }
        };
        stream::try_unfold(Some(cursor.unwrap_or_default()), step).try_flatten().boxed()
    }
}
