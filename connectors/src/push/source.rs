//! The source over a push log.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, RwLock};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use secrecy::ExposeSecret;
use weir_engine::grants::ACCOUNT;
use weir_engine::push_log::{Appended, Batch, Cursor, PushLog, Quarantine, Records, write_durably};
use weir_engine::{
    Backlog, Error, Lag, Opening, Portion, Position, Problem, Replay, Request, Result, Source, lock,
};

use super::server::{Inlet, Server};
use super::table::Pushed;
use super::{AnyProtocol, Listening, Logging, ingest};
use crate::blocking;
use crate::messages::Format;

/// An epoch's records are held in memory.
const MAX_PORTION_BYTES: u64 = 64 << 20;
/// How long an ingest waits for room in a full log.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct PushSource {
    name: String,
    format: Format,
    logging: Logging,
    listener: Option<(AnyProtocol, Listening)>,
    opened: Mutex<Option<Arc<Opened>>>,
    uncommitted: Mutex<Arc<Vec<Records>>>,
    unread: AtomicU64,
}

struct Opened {
    log: Arc<PushLog>,
    quarantine: Arc<Mutex<Quarantine>>,
    servers: Vec<Arc<Server>>,
    /// Held while an ingest appends, since the pipeline may start again and open the log anew.
    is_closed: RwLock<bool>,
}

impl Opened {
    fn append(&self, batch: Batch) -> Result<()> {
        let (batch, started) = (Arc::new(batch), Instant::now());
        let refuse = |cause: &str| Err(Error::Unavailable(cause.into()));
        loop {
            let open = self.is_closed.read().ok().filter(|is_closed| !**is_closed);
            match open.map(|_held| self.log.append(&batch)) {
                Some(Appended::Stored | Appended::Repeated) => return Ok(()),
                Some(Appended::Full) if started.elapsed() < PATIENCE => std::thread::sleep(PATIENCE / 600),
                Some(Appended::Full) => return refuse("the log is full until the pipeline catches up"),
                Some(Appended::Failed) => return refuse("the log cannot be written"),
                None => return refuse("the pipeline has stopped"),
            }
        }
    }
}

impl PushSource {
    pub fn new(name: &str, format: Format, protocol: AnyProtocol, listening: Listening) -> Self {
        let source = Self::unlistening(name, format, listening.logging);
        Self { listener: Some((protocol, listening)), ..source }
    }

    pub fn unlistening(name: &str, format: Format, logging: Logging) -> Self {
        let (listener, opened, uncommitted, unread) = Default::default();
        Self { name: name.to_owned(), format, logging, listener, opened, uncommitted, unread }
    }

    fn opened(&self) -> Result<Arc<Opened>> {
        lock(&self.opened).clone().ok_or_else(|| Error::Internal(format!("`{}` was not opened", self.name)))
    }

    fn decode(&self, pieces: impl IntoIterator<Item = Records>) -> Arc<dyn TableProvider> {
        self.format.table(pieces.into_iter().flat_map(|piece| ingest::chunks(&self.name, piece)).collect())
    }

    async fn listen(&self, opening: &Opening<'_>, log: &Arc<PushLog>) -> Result<Vec<Arc<Server>>> {
        let Some((protocol, listening)) = &self.listener else { return Ok(Vec::new()) };
        let Listening { ref addresses, ref token, ref tls, max_body, timeout, .. } = *listening;
        let token = token.reveal()?;
        let token = token.expose_secret().trim_ascii();
        if token.is_empty() {
            return Err(Problem::new(format!("the token of `{}` is blank", self.name)).into());
        }
        let (protocol, log) = (Arc::clone(protocol), Arc::clone(log));
        let inlet =
            Arc::new(Inlet { protocol, token: token.into(), max_body, timeout, tls: tls.clone(), log });
        let pipeline = opening.owner.rsplit_once('.').map_or(opening.owner, |(pipeline, _)| pipeline);
        let (mut servers, mut lines) = (Vec::new(), String::new());
        for address in addresses {
            let server = Server::join(pipeline, *address, Arc::clone(&inlet)).await?;
            tracing::info!("`{}` listens on {}", self.name, server.address);
            crate::listen::warn_if_exposed(*address, tls.is_some());
            lines += &format!("{}\n", server.address);
            servers.push(server);
        }
        write_durably(&opening.folder.join("address"), lines.as_bytes())?;
        Ok(servers)
    }
}

#[async_trait]
impl Source for PushSource {
    fn schema(&self) -> SchemaRef {
        self.format.schema()
    }

    fn fingerprint(&self) -> String {
        self.format.fingerprint()
    }

    fn everything(&self) -> Result<Arc<dyn TableProvider>> {
        Err(Error::Refused(format!("`{}` is a push source, which only `weir run` can read", self.name)))
    }

    async fn open(&self, opening: Opening<'_>) -> Result<()> {
        let Logging { log_size, quarantine } = self.logging;
        let (folder, committed) =
            (opening.folder.to_owned(), opening.position.map(Cursor::load).transpose()?);
        let (log, quarantine) = blocking(move || {
            // It names the port of an earlier run, which may be anyone's by now.
            std::fs::remove_file(folder.join("address")).ok();
            let log = PushLog::open(&folder, committed, log_size)?;
            Ok((Arc::new(log), Quarantine::open(&folder, quarantine, log_size)?))
        })
        .await?;
        let servers = if opening.following { self.listen(&opening, &log).await? } else { Vec::new() };
        *lock(&self.opened) = Some(Arc::new(Opened {
            log,
            quarantine: Arc::new(quarantine.into()),
            servers,
            is_closed: false.into(),
        }));
        Ok(())
    }

    fn ready(&self) {
        lock(&self.opened).iter().flat_map(|opened| &opened.servers).for_each(|server| server.serve());
    }

    async fn next(&self, request: Request<'_>) -> Result<Option<Portion>> {
        let opened = self.opened()?;
        lock(&opened.quarantine).expire()?;
        let start = request.position.map(Cursor::load).transpose()?;
        if opened.log.unread(start) == 0 {
            self.unread.store(0, Ordering::Relaxed);
            return Ok(None);
        }
        let (log, max_bytes) = (Arc::clone(&opened.log), request.max_bytes.min(MAX_PORTION_BYTES));
        let reading = blocking(move || log.read(start, max_bytes)).await?;
        self.unread.store(opened.log.unread(Some(reading.end)), Ordering::Relaxed);
        let records = Arc::new(reading.pieces);
        let rows = Arc::new(Pushed {
            source: self.name.clone(),
            decoded: self.decode(records.iter().cloned()),
            records: Arc::downgrade(&records),
            losses: reading.losses,
            quarantine: Arc::clone(&opened.quarantine),
        });
        let bytes = records.iter().map(|piece| piece.bytes.len() as u64).sum();
        *lock(&self.uncommitted) = records;
        Ok(Some(Portion { rows, position: reading.end.save(), bytes, restarted: false, reread: Vec::new() }))
    }

    async fn committed(&self, position: &Position) -> Result<()> {
        *lock(&self.uncommitted) = Arc::default();
        let (opened, cursor) = (self.opened()?, Cursor::load(position)?);
        blocking(move || opened.log.trim(cursor)).await
    }

    async fn close(&self) {
        let Ok(opened) = self.opened() else { return };
        futures::future::join_all(opened.servers.iter().map(|server| server.close())).await;
        opened.is_closed.write().into_iter().for_each(|mut is_closed| *is_closed = true);
    }

    fn takes_rows(&self) -> bool {
        true
    }

    async fn ingest(&self, rows: RecordBatch, account: Option<String>) -> Result<()> {
        let has_accounts =
            self.schema().field_with_name(ACCOUNT).is_ok_and(|field| field.data_type().is_string());
        if account.is_some() && !has_accounts {
            let message =
                format!("`{}` has no text column `account`, so an account cannot send to it", self.name);
            return Err(Problem::new(message).into());
        }
        let (opened, implied) = (self.opened()?, self.format.implied_members(rows.schema_ref()));
        blocking(move || ingest::encode(&rows, &implied, account.as_deref(), |batch| opened.append(batch)))
            .await
    }

    fn lag(&self) -> Option<Lag> {
        Some(Lag::Bytes(self.unread.load(Ordering::Relaxed)))
    }

    fn backlog(&self) -> Backlog {
        if self.unread.load(Ordering::Relaxed) > 0 { Backlog::InOrder } else { Backlog::None }
    }

    async fn replay(&self, _: &Position, records: &[(i64, u64)]) -> Result<Option<Replay>> {
        let (opened, wanted) = (self.opened()?, records.to_vec());
        let pieces = blocking(move || lock(&opened.quarantine).find(&wanted)).await?;
        let places =
            pieces.iter().flat_map(|piece| piece.ends.iter().map(|(number, _)| (piece.stream, *number)));
        let mut records: Vec<_> = places.collect();
        records.sort_unstable();
        Ok(Some(Replay { rows: self.decode(pieces), records }))
    }

    async fn vanished(&self, position: &Position, _: &Path) -> Result<Vec<String>> {
        let count = Cursor::load(position)?.records;
        Ok(Vec::from_iter(
            (count > 0).then(|| format!("the {count} records that were pushed to `{}`", self.name)),
        ))
    }
}
