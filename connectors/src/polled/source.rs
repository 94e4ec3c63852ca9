//! Turns a [`Feed`] into a source: it asks at intervals, and fills each epoch up to a cursor.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use futures::{StreamExt, TryStreamExt};
use tokio::task::JoinSet;
use weir_engine::{Backlog, Error, Opening, Portion, Position, Request, Result, Source, config, lock};

use super::spool::Spool;
use super::{Feed, Piece};

const DEFAULT_INTERVAL: Duration = Duration::from_secs(10);
/// How soon to ask again after a failure.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// How long an epoch waits for a routine look. A slower one joins a later epoch.
const BRIEF_WAIT: Duration = Duration::from_millis(50);
/// How often a cursor that moves without rows is worth a commit.
const IDLE_COMMIT: Duration = Duration::from_mins(10);
const MOST_REPEATS: u32 = 2;
/// Messages are held in memory.
const MOST_MESSAGE_BYTES: u64 = 64 << 20;

pub fn source(name: &str, feed: impl Feed, every: Option<config::Duration>) -> Arc<dyn Source> {
    Arc::new(Polled {
        name: name.to_owned(),
        feed: Arc::new(feed),
        interval: every.map_or(DEFAULT_INTERVAL, |every| every.0),
        is_followed: AtomicBool::new(false),
        state: tokio::sync::Mutex::default(),
        outlook: Mutex::new((Backlog::Unknown, None)),
    })
}

struct Polled<F> {
    name: String,
    feed: Arc<F>,
    interval: Duration,
    is_followed: AtomicBool,
    state: tokio::sync::Mutex<State>,
    /// What the latest look left unread, and why it failed if it did.
    outlook: Mutex<(Backlog, Option<String>)>,
}

#[derive(Default)]
struct State {
    /// The position that the next request should have. Any other means that an epoch failed.
    expected: Option<Position>,
    /// Further on than that, with no rows between.
    ahead: Option<Position>,
    moved_at: Option<Instant>,
    due: Option<Instant>,
    look: JoinSet<Result<Haul>>,
}

struct Haul {
    portion: Option<Portion>,
    is_empty: bool,
    is_caught_up: bool,
}

fn cursor<F: Feed>(name: &str, position: &Position) -> Result<F::Cursor> {
    serde_json::from_value(position.clone()).map_err(|_| {
        Error::Refused(format!(
            "the source `{name}` cannot continue from its stored position; run with --fresh"
        ))
    })
}

/// A feed cannot retry a reply that broke off after it gave rows, so the whole look is repeated.
async fn haul<F: Feed>(
    name: String,
    feed: Arc<F>,
    from: Option<Position>,
    most: u64,
    scratch: PathBuf,
) -> Result<Haul> {
    let mut repeats = 0;
    loop {
        let mut is_open = false;
        match haul_once(name.clone(), Arc::clone(&feed), from.clone(), most, scratch.clone(), &mut is_open)
            .await
        {
            Err(Error::Unavailable(_)) if is_open && repeats < MOST_REPEATS => repeats += 1,
            outcome => return outcome,
        }
    }
}

/// `is_open` while there are rows that no cursor has followed.
async fn haul_once<F: Feed>(
    name: String,
    feed: Arc<F>,
    from: Option<Position>,
    most: u64,
    scratch: PathBuf,
    is_open: &mut bool,
) -> Result<Haul> {
    let mut pieces = Arc::clone(&feed).after(from.map(|from| cursor::<F>(&name, &from)).transpose()?);
    let (mut spool, mut chunks, mut message_bytes) = (Spool::new(feed.schema(), scratch), Vec::new(), 0);
    let (mut reached, mut restarted, mut is_empty, mut is_caught_up) = (None, false, true, true);
    while let Some(piece) = pieces.try_next().await? {
        match piece {
            Piece::Rows(batch) if batch.num_rows() == 0 => continue,
            Piece::Messages(chunk) if chunk.messages.is_empty() => continue,
            Piece::Rows(batch) => spool = spool.add(batch).await?,
            Piece::Messages(chunk) => {
                message_bytes += chunk.bytes.len() as u64;
                chunks.push(chunk);
            }
            Piece::Restart => restarted = true,
            Piece::Cursor(cursor) => {
                reached =
                    Some(serde_json::to_value(cursor).map_err(|error| Error::Internal(error.to_string()))?);
                *is_open = false;
                is_caught_up =
                    feed.is_snapshot() || spool.bytes < most && message_bytes < most.min(MOST_MESSAGE_BYTES);
                if is_caught_up { continue } else { break }
            }
        }
        (is_empty, *is_open) = (false, true);
    }
    if *is_open {
        return Err(Error::Internal(format!("the source `{name}` gave rows without a cursor")));
    }
    let bytes = spool.bytes + message_bytes;
    let rows = match feed.format() {
        Some(format) => format.table(chunks),
        None => spool.into_table(&name)?,
    };
    let portion = reached.map(|position| Portion { rows, position, bytes, restarted, reread: Vec::new() });
    Ok(Haul { portion, is_empty, is_caught_up })
}

#[async_trait]
impl<F: Feed> Source for Polled<F> {
    fn schema(&self) -> SchemaRef {
        self.feed.schema()
    }

    fn fingerprint(&self) -> String {
        self.feed.fingerprint()
    }

    fn everything(&self) -> Result<Arc<dyn TableProvider>> {
        if self.feed.format().is_some() {
            return Err(Error::Refused(format!("the source `{}` can only be read by a run", self.name)));
        }
        let feed = Arc::clone(&self.feed);
        Ok(super::table::counted(&self.name, self.schema(), move |_| {
            let rows = |piece| {
                std::future::ready(Ok(if let Piece::Rows(batch) = piece { Some(batch) } else { None }))
            };
            Arc::clone(&feed).after(None).try_filter_map(rows).boxed()
        }))
    }

    async fn open(&self, opening: Opening<'_>) -> Result<()> {
        self.is_followed.store(opening.following, Relaxed);
        Ok(())
    }

    async fn next(&self, request: Request<'_>) -> Result<Option<Portion>> {
        let mut state = self.state.lock().await;
        if state.expected.as_ref() != request.position {
            *state = State { expected: request.position.cloned(), ..State::default() };
            *lock(&self.outlook) = (Backlog::Unknown, None);
        }
        let (backlog, trouble) = lock(&self.outlook).clone();
        // Until it has caught up, other sources' rows must not be joined or windowed without its own.
        let is_behind = backlog != Backlog::None && trouble.is_none();
        let is_followed = self.is_followed.load(Relaxed);
        if state.look.is_empty() {
            let is_due =
                request.starts_run && (!is_followed || state.due.is_none_or(|due| due <= Instant::now()));
            if !is_due && !is_behind {
                return Ok(None);
            }
            let from = state.ahead.clone().or_else(|| request.position.cloned());
            let (name, feed) = (self.name.clone(), Arc::clone(&self.feed));
            state.look.spawn(haul(name, feed, from, request.max_bytes, request.scratch.to_owned()));
        }
        let wait = if is_followed && !is_behind { BRIEF_WAIT } else { Duration::MAX };
        let Ok(Some(outcome)) = tokio::time::timeout(wait, state.look.join_next()).await else {
            return Ok(None);
        };
        let haul = outcome.map_err(|error| Error::Internal(error.to_string()))?.inspect_err(|error| {
            state.due = Some(Instant::now() + self.interval.min(RETRY_INTERVAL));
            *lock(&self.outlook) = (Backlog::Unknown, Some(error.to_string()));
        })?;
        state.due = Some(Instant::now() + self.interval);
        *lock(&self.outlook) = (if haul.is_caught_up { Backlog::None } else { Backlog::Unknown }, None);
        let Some(portion) = haul.portion else { return Ok(None) };
        let has_moved = request.position != Some(&portion.position);
        let is_overdue = has_moved && state.moved_at.get_or_insert_with(Instant::now).elapsed() > IDLE_COMMIT;
        // The first cursor is always kept, since it fixes a start that was given relative to now.
        if haul.is_empty && request.position.is_some() && !is_overdue {
            state.ahead = Some(portion.position);
            return Ok(None);
        }
        (state.expected, state.ahead, state.moved_at) = (Some(portion.position.clone()), None, None);
        Ok(Some(portion))
    }

    async fn close(&self) {
        self.state.lock().await.look = JoinSet::new();
    }

    fn backlog(&self) -> Backlog {
        lock(&self.outlook).0.clone()
    }

    fn trouble(&self) -> Option<String> {
        lock(&self.outlook).1.clone()
    }

    async fn vanished(&self, position: &Position, _: &Path) -> Result<Vec<String>> {
        match cursor::<F>(&self.name, position) {
            Ok(cursor) => self.feed.vanished(&cursor).await,
            Err(_) => Ok(Vec::new()),
        }
    }
}
