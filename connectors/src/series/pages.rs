//! Reads a range one reply after another, fetching the next while this one is decoded and used.

use arrow::array::RecordBatch;
use async_trait::async_trait;
use bytes::Bytes;
use datafusion::common::runtime::SpawnedTask;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use weir_engine::{Error, Result};

use super::{Rows, reply};
use crate::blocking;

pub enum Piece {
    Rows(RecordBatch),
    /// All rows before this time have been given, and no others.
    Reached(i64),
}

pub type Pieces = BoxStream<'static, Result<Piece>>;

/// What is left of a range.
#[async_trait]
pub trait Pager: Sized + Send + 'static {
    async fn fetch(&mut self) -> Result<Bytes>;

    /// Gives the rows, and the time that the rest begins at if that has moved. Unless this reply is
    /// the last, it calls `go_on` as soon as it knows what to ask for next.
    fn decode(self, text: &str, go_on: impl FnOnce(Self)) -> Result<(Rows, Option<i64>)>;
}

/// Dropping it abandons the request.
type Fetching<P> = SpawnedTask<Result<(P, Bytes)>>;

fn start<P: Pager>(mut pager: P) -> Fetching<P> {
    SpawnedTask::spawn(async move { pager.fetch().await.map(|body| (pager, body)) })
}

async fn turn<P: Pager>(fetching: Option<Fetching<P>>) -> Result<Option<(Pieces, Option<Fetching<P>>)>> {
    let Some(fetching) = fetching else { return Ok(None) };
    let (pager, body) = fetching.await.map_err(|error| Error::Internal(error.to_string()))??;
    // Off the async threads, where it would hold up the next request.
    blocking(move || {
        let mut next = None;
        let (rows, cursor) = pager.decode(&reply::text(&body), |rest| next = Some(start(rest)))?;
        let rows = rows.batches().map(|batch| batch.map(Piece::Rows));
        Ok(Some((stream::iter(rows.chain(cursor.map(|time| Ok(Piece::Reached(time))))).boxed(), next)))
    })
    .await
}

/// Asks for nothing until it is polled.
pub fn pages<P: Pager>(first: Option<P>) -> Pieces {
    stream::once(async move { stream::try_unfold(first.map(start), turn).try_flatten() }).flatten().boxed()
}
