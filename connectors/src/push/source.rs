//! The source over a push log.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use secrecy::ExposeSecret;
use weir_engine::push_log::{Cursor, PushLog, Quarantine, Records, write_durably};
use weir_engine::{
    Backlog, Error, Lag, Opening, Portion, Position, Problem, Replay, Request, Result, Source, lock,
};

use super::server::{Inlet, Server};
use super::table::Pushed;
use super::{AnyProtocol, Listening};
use crate::blocking;
use crate::messages::{Chunk, Format};

/// An epoch's records are held in memory.
const MAX_PORTION_BYTES: u64 = 64 << 20;

pub struct PushSource {
    name: String,
    format: Format,
    protocol: AnyProtocol,
    listening: Listening,
    opened: Mutex<Option<Arc<Opened>>>,
    uncommitted: Mutex<Arc<Vec<Records>>>,
    unread: AtomicU64,
}

struct Opened {
    log: Arc<PushLog>,
    quarantine: Arc<Mutex<Quarantine>>,
    servers: Vec<Arc<Server>>,
}

impl PushSource {
    pub fn new(name: &str, format: Format, protocol: AnyProtocol, listening: Listening) -> Self {
        let (opened, uncommitted, unread) = Default::default();
        Self { name: name.to_owned(), format, protocol, listening, opened, uncommitted, unread }
    }

    fn opened(&self) -> Result<Arc<Opened>> {
        lock(&self.opened).clone().ok_or_else(|| Error::Internal(format!("`{}` was not opened", self.name)))
    }

    fn decode(&self, pieces: impl IntoIterator<Item = Records>) -> Arc<dyn TableProvider> {
        let chunk = |Records { stream, bytes, ends }| Chunk {
            origin: self.name.clone(),
            stream,
            bytes,
            messages: ends,
        };
        self.format.table(pieces.into_iter().map(chunk).collect())
    }

    async fn listen(&self, opening: &Opening<'_>, log: &Arc<PushLog>) -> Result<Vec<Arc<Server>>> {
        let Listening { ref addresses, ref token, max_body, timeout, .. } = self.listening;
        let token = token.reveal()?;
        let token = token.expose_secret().trim_ascii();
        if token.is_empty() {
            return Err(Problem::new(format!("the token of `{}` is blank", self.name)).into());
        }
        let (protocol, log) = (Arc::clone(&self.protocol), Arc::clone(log));
        let inlet = Arc::new(Inlet { protocol, token: token.into(), max_body, timeout, log });
        let pipeline = opening.owner.rsplit_once('.').map_or(opening.owner, |(pipeline, _)| pipeline);
        let (mut servers, mut lines) = (Vec::new(), String::new());
        for address in addresses {
            let server = Server::join(pipeline, *address, Arc::clone(&inlet)).await?;
            tracing::info!("`{}` listens on {}", self.name, server.address);
            if !address.ip().is_loopback() {
                tracing::warn!("{address} is served without TLS; put a proxy that adds it in front");
            }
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
        let Listening { log_size, quarantine, .. } = self.listening;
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
        *lock(&self.opened) =
            Some(Arc::new(Opened { log, quarantine: Arc::new(quarantine.into()), servers }));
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
