//! Follows a table by a column that grows.
//!
//! Rows are read by ranges of its values, never by position, so rows that share a value cannot
//! fall between two reads. The last value stays open: its rows are remembered by their digests,
//! and read again when more come. Rows behind it are counted, so a late one does not go unnoticed.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{DataType, Int64Type, SchemaRef};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use datafusion::catalog::TableProvider;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use weir_engine::{Error, Result};

use super::filter::{from_ticks, to_ticks};
use super::relation::Relation;
use super::syntax;
use crate::lossless::strict_cast;
use crate::polled::{Feed, Piece};

/// A range holds about so many rows, so that a backfill commits as it goes.
const RANGE_ROWS: i64 = 1_000_000;
/// The digests go into every manifest. A value with more rows than this is closed.
const MOST_REMEMBERED: usize = 65_536;

pub struct Follower {
    pub relation: Relation,
    pub fingerprint: String,
    /// The cursor's place among the columns, and its type.
    pub index: usize,
    pub arrow: DataType,
    /// In the cursor's own ticks.
    pub lag: i64,
    pub skips_late: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    /// The greatest value that was read.
    value: i64,
    /// How many rows are known to lie before it, and to have it.
    before: i64,
    at: i64,
    /// The digests of those that have it, unless they were too many.
    seen: Option<String>,
    given: i64,
}

impl Follower {
    fn column(&self) -> String {
        syntax::name(&self.relation.columns[self.index].name)
    }

    fn is(&self, op: &str, ticks: i64) -> String {
        format!("{} {op} {}", self.column(), from_ticks(ticks, &self.arrow))
    }

    fn count(&self, condition: String) -> String {
        format!("({})", self.relation.select("count()", &[condition]))
    }

    fn refusal(&self, what: &str) -> Error {
        Error::Refused(format!("the cursor {} of `{}` {what}", self.column(), self.relation.server.name()))
    }

    /// Checks that no row lies out of reach. Returns the greatest value that is old enough to
    /// read, and whether more rows have the mark's own.
    async fn survey(&self, mark: Option<&mut Mark>) -> Result<(Option<i64>, bool)> {
        let front = match self.arrow {
            DataType::Date32 => to_ticks("toDate32(now('UTC')) - 1", &self.arrow),
            DataType::Timestamp(..) => to_ticks("now64(6)", &self.arrow),
            _ => format!("({})", self.relation.select(&format!("maxOrNull({})", self.column()), &[])),
        };
        let [before, at] = ["<", "="].map(|op| {
            mark.as_ref().map_or_else(|| "0".to_owned(), |mark| self.count(self.is(op, mark.value)))
        });
        let nulls = self.count(format!("isNull({})", self.column()));
        let sql =
            format!("SELECT toString({front}) AS front, {nulls} AS nulls, {before} AS before, {at} AS at");
        let [front, nulls, before, at] = self.relation.server.numbers(&sql).await?;
        let [nulls, before, at] = [nulls, before, at].map(Option::unwrap_or_default);
        if nulls > 0 {
            return Err(self.refusal(&format!("is NULL in {nulls} rows; leave them out with a `query`")));
        }
        let end = front.map(|front| front.saturating_sub(self.lag));
        let Some(mark) = mark else { return Ok((end, false)) };
        let is_open = mark.seen.is_some();
        let late = (before - mark.before).max(0) + if is_open { 0 } else { (at - mark.at).max(0) };
        if late > 0 {
            let refusal = self.refusal(&format!("had already passed {late} rows when they were inserted"));
            if !self.skips_late {
                return Err(Error::Refused(format!(
                    "{refusal}. Raise `lag` and read all again with --fresh, or go on without them with \
                     `skip_late: true`"
                )));
            }
            tracing::warn!("{refusal}; they are skipped");
        }
        let has_more = is_open && at > mark.at;
        (mark.before, mark.at) = (before, at);
        Ok((end, has_more))
    }

    /// The value that the next range ends with, and whether any may follow it.
    async fn next_end(&self, mark: Option<&Mark>, end: i64) -> Result<(Option<i64>, bool)> {
        let unread = mark.map(|mark| self.is(">", mark.value));
        let conditions = Vec::from_iter(unread.into_iter().chain([self.is("<=", end)]));
        let (column, values) = (self.column(), self.relation.select(&self.column(), &conditions));
        let last = to_ticks(&format!("maxOrNull({column})"), &self.arrow);
        let sql =
            format!("SELECT toString({last}), count() FROM ({values} ORDER BY {column} LIMIT {RANGE_ROWS})");
        let [last, count] = self.relation.server.numbers(&sql).await?;
        Ok((last, count == Some(RANGE_ROWS)))
    }
}

/// The rows after a mark, up to and including those with the value `next.value`.
struct Range {
    rows: BoxStream<'static, Result<RecordBatch>>,
    /// The open value that it starts with, and how often each digest was given for it before.
    reopened: Option<i64>,
    unmatched: HashMap<u64, u32>,
    has_added: bool,
    next: Mark,
    digests: Vec<u8>,
}

impl Range {
    fn new(follower: &Follower, mark: Option<&Mark>, last: i64) -> Result<Self> {
        let mut conditions = vec![follower.is("<=", last)];
        let mut next = Mark { value: last, before: 0, at: 0, seen: None, given: 0 };
        let (mut reopened, mut unmatched) = (None, HashMap::new());
        if let Some(mark) = mark {
            reopened = mark.seen.as_ref().map(|_| mark.value);
            conditions.push(follower.is(if reopened.is_some() { ">=" } else { ">" }, mark.value));
            next.before = mark.before + if reopened.is_some() { 0 } else { mark.at };
            next.given = mark.given;
            let seen = BASE64_STANDARD.decode(mark.seen.as_deref().unwrap_or_default());
            for digest in seen.map_err(|_| follower.refusal("is damaged"))?.as_chunks().0 {
                *unmatched.entry(u64::from_le_bytes(*digest)).or_default() += 1;
            }
        }
        let rows = follower.relation.read(&conditions, None);
        Ok(Self { rows, reopened, unmatched, has_added: false, next, digests: Vec::new() })
    }

    /// Counts the rows, and drops those that were given before.
    fn sift(&mut self, batch: &RecordBatch, cursor: usize) -> Result<RecordBatch> {
        let values = strict_cast(batch.column(cursor), &DataType::Int64)?;
        let options = FormatOptions::new().with_null("\0");
        let cells = batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options));
        let cells = cells.collect::<Result<Vec<_>, _>>()?;
        let (mut is_new, mut text) = (vec![true; batch.num_rows()], String::new());
        for (row, value) in values.as_primitive::<Int64Type>().values().iter().copied().enumerate() {
            let is_last = value == self.next.value;
            *(if is_last { &mut self.next.at } else { &mut self.next.before }) += 1;
            let is_remembered = is_last && self.next.at <= MOST_REMEMBERED as i64;
            if !is_remembered && Some(value) != self.reopened {
                continue;
            }
            text.clear();
            let printed = cells.iter().try_for_each(|cell| write!(text, "{}\x1f", cell.value(row)));
            printed.map_err(|error| Error::Internal(error.to_string()))?;
            let digest = xxhash_rust::xxh3::xxh3_64(text.as_bytes());
            if is_remembered {
                self.digests.extend(digest.to_le_bytes());
            }
            match self.unmatched.get_mut(&digest) {
                Some(left) if *left > 0 => (*left, is_new[row]) = (*left - 1, false),
                _ => self.has_added |= Some(value) == self.reopened,
            }
        }
        let new = filter_record_batch(batch, &BooleanArray::from(is_new))?;
        self.next.given += new.num_rows() as i64;
        Ok(new)
    }

    fn finish(self, follower: &Follower) -> Result<Mark> {
        if self.has_added && !follower.relation.is_revised && self.unmatched.values().any(|left| *left > 0) {
            return Err(follower.refusal(
                "has rows that changed after they were read, and would come twice; leave out the columns \
                 that change, and read all again with --fresh",
            ));
        }
        let seen = (self.next.at <= MOST_REMEMBERED as i64).then(|| BASE64_STANDARD.encode(&self.digests));
        Ok(Mark { seen, ..self.next })
    }
}

/// One look at the table, from a mark to where it is old enough.
struct Walk {
    follower: Arc<Follower>,
    mark: Option<Mark>,
    /// `None` before the survey, and `Some(None)` when nothing is left.
    end: Option<Option<i64>>,
    range: Option<Range>,
}

impl Walk {
    async fn next(&mut self) -> Result<Option<Piece<Mark>>> {
        let follower = Arc::clone(&self.follower);
        let mut range = match self.range.take() {
            Some(range) => range,
            None => {
                let earlier = self.mark.clone();
                let (end, has_more) = match self.end {
                    Some(end) => (end, false),
                    None => follower.survey(self.mark.as_mut()).await?,
                };
                let (last, goes_on) = match end {
                    Some(end) => follower.next_end(self.mark.as_ref(), end).await?,
                    None => (None, false),
                };
                self.end = Some(end.filter(|_| goes_on));
                match last.or(self.mark.as_ref().filter(|_| has_more).map(|mark| mark.value)) {
                    Some(last) => Range::new(&follower, self.mark.as_ref(), last)?,
                    None => return Ok(self.mark.clone().filter(|_| self.mark != earlier).map(Piece::Cursor)),
                }
            }
        };
        let Some(batch) = range.rows.try_next().await? else {
            self.mark = Some(range.finish(&follower)?);
            return Ok(self.mark.clone().map(Piece::Cursor));
        };
        let new = range.sift(&batch, follower.index)?;
        self.range = Some(range);
        Ok(Some(Piece::Rows(new)))
    }
}

#[async_trait]
impl Feed for Follower {
    type Cursor = Mark;

    fn schema(&self) -> SchemaRef {
        self.relation.schema()
    }

    fn fingerprint(&self) -> String {
        self.fingerprint.clone()
    }

    fn after(self: Arc<Self>, mark: Option<Mark>) -> BoxStream<'static, Result<Piece<Mark>>> {
        let walk = Walk { follower: self, mark, end: None, range: None };
        stream::try_unfold(walk, |mut walk| async move { Ok(walk.next().await?.map(|piece| (piece, walk))) })
            .boxed()
    }

    async fn vanished(&self, mark: &Mark) -> Result<Vec<String>> {
        let sql = format!("SELECT {}", self.count(self.is("<=", mark.value)));
        let [left] = self.relation.server.numbers(&sql).await?;
        let gone = mark.given - left.unwrap_or(0);
        Ok(Vec::from_iter((gone > 0).then(|| format!("{gone} rows of `{}`", self.relation.server.name()))))
    }
}
