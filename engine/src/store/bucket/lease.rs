//! One object that says who is writing, renewed while they do.
//!
//! It keeps a second run out, and carries the first one's notes to other machines. Commits do not
//! depend on its timing: each is a conditional write of its own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use chrono::Utc;
use serde::{Deserialize, Serialize};

use super::{Condition, Listed, Remote};
use crate::{Error, Problem, Result, lock};

const TERM_VARIABLE: &str = "WEIR_LEASE";
const DEFAULT_TERM: Duration = Duration::from_secs(30);
const RENEWALS_PER_TERM: u32 = 6;
const NOTES: [&str; 2] = ["status.json", "invocation.json"];

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(in crate::store) struct Notice {
    holder: String,
    /// Names the holder's working folder.
    pub machine: String,
    /// Makes each renewal's tag differ.
    renewals: u64,
    term: Duration,
    ended: bool,
    /// The holder's files of these names.
    pub notes: BTreeMap<String, String>,
}

impl Notice {
    pub fn read(object: &Remote) -> Result<Option<(Listed, Self)>> {
        let Some((listed, bytes)) = object.read()? else { return Ok(None) };
        let damaged = |error| Error::Refused(format!("{} is damaged: {error}", object.url().display()));
        Ok(Some((listed, serde_json::from_slice(&bytes).map_err(damaged)?)))
    }

    /// By this machine's clock, with a term to spare in case the server's differs.
    pub fn may_be_held(&self, listed: &Listed) -> bool {
        !self.ended && (Utc::now() - listed.modified).to_std().unwrap_or_default() < self.term * 2
    }
}

#[derive(Debug)]
pub(in crate::store) struct Lease {
    held: Arc<Held>,
    /// Dropping the sender ends the lease.
    keeper: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

#[derive(Debug)]
struct Held {
    object: Remote,
    folder: PathBuf,
    term: Duration,
    /// With the object's tag.
    notice: Mutex<(Notice, Option<String>)>,
    /// Unlike an `Instant`, it counts the time that a machine sleeps.
    renewed: Mutex<SystemTime>,
    is_lost: AtomicBool,
}

fn term() -> Result<Duration> {
    let Ok(text) = std::env::var(TERM_VARIABLE) else { return Ok(DEFAULT_TERM) };
    let term = text.parse::<crate::config::Duration>().ok().map(|term| term.0);
    let mistake = || Problem::new(format!("{TERM_VARIABLE} must be a time of at least 1s, such as 30s"));
    Ok(term.filter(|term| *term >= Duration::from_secs(1)).ok_or_else(mistake)?)
}

/// The object's tag, if it exists, and what its last holder wrote.
type Vacancy = (Option<String>, Notice);

/// Waits until nobody holds `object`. `None` as soon as a holder shows itself to be alive.
fn vacancy(object: &Remote, machine: &str) -> Result<Option<Vacancy>> {
    let (mut first_tag, started) = (None, Instant::now());
    loop {
        let Some((listed, notice)) = Notice::read(object)? else { return Ok(Some(Vacancy::default())) };
        if notice.machine == machine || !notice.may_be_held(&listed) {
            return Ok(Some((Some(listed.tag), notice)));
        }
        if *first_tag.get_or_insert_with(|| listed.tag.clone()) != listed.tag {
            return Ok(None);
        }
        if started.elapsed() > notice.term {
            return Ok(Some((Some(listed.tag), notice)));
        }
        std::thread::sleep((notice.term / RENEWALS_PER_TERM).min(Duration::from_secs(1)));
    }
}

impl Lease {
    /// `None` if another machine holds it. The caller's local lock shows that nothing on `machine` does.
    ///
    /// The notes of the last holder are put in `folder`. Also returns whether that was another machine.
    pub fn take(object: Remote, machine: &str, folder: &Path) -> Result<Option<(Self, bool)>> {
        let term = term()?;
        let Some((tag, earlier)) = vacancy(&object, machine)? else { return Ok(None) };
        let has_moved = earlier.machine != machine;
        for name in NOTES.into_iter().filter(|_| has_moved) {
            let path = folder.join(name);
            match earlier.notes.get(name) {
                Some(text) => std::fs::write(&path, text).map_err(Error::at(&path))?,
                None => drop(std::fs::remove_file(&path)),
            }
        }
        let holder = format!("{:016x}", fastrand::u64(..));
        let held = Arc::new(Held {
            notice: Mutex::new((Notice { holder, machine: machine.into(), term, ..Notice::default() }, tag)),
            folder: folder.to_owned(),
            renewed: Mutex::new(SystemTime::now()),
            is_lost: false.into(),
            object,
            term,
        });
        if !held.renew(false)? {
            return Ok(None);
        }
        let ((stop, stopped), kept) = (mpsc::channel(), Arc::clone(&held));
        let keeper = std::thread::Builder::new().name("lease".into()).spawn(move || kept.keep(&stopped));
        let lease = Self { held, keeper: Some((stop, keeper.map_err(Error::at("starting threads"))?)) };
        lease.check_conditions()?;
        Ok(Some((lease, has_moved)))
    }

    /// Some servers ignore a condition without a word.
    fn check_conditions(&self) -> Result<()> {
        let (object, notice) = (&self.held.object, lock(&self.held.notice));
        let ended = to_bytes(&Notice { ended: true, ..notice.0.clone() })?;
        for condition in [Condition::Absent, Condition::Tagged("\"0\"".into())] {
            if object.write(ended.clone(), condition)?.is_some() {
                return Err(Error::Refused(format!(
                    "{} cannot be a data folder: its server ignores conditional writes, so two runs could both commit",
                    object.bucket.url()
                )));
            }
        }
        Ok(())
    }

    /// Makes no request.
    pub fn check(&self) -> Result<()> {
        if self.held.is_lost.load(Ordering::Relaxed) { Err(taken_over(&self.held.object)) } else { Ok(()) }
    }

    /// Before a write. It asks the server only if renewals have been missed.
    pub fn confirm(&self) -> Result<()> {
        let is_recent = lock(&self.held.renewed).elapsed().is_ok_and(|age| age < self.held.term / 2);
        if is_recent { self.check() } else { self.renew() }
    }

    pub fn renew(&self) -> Result<()> {
        self.held.renew(false)?;
        self.check()
    }
}

pub(super) fn taken_over(object: &Remote) -> Error {
    Error::Refused(format!("another run has taken over ({}), so this one stops", object.url().display()))
}

fn to_bytes(notice: &Notice) -> Result<bytes::Bytes> {
    Ok(serde_json::to_vec(notice).map_err(|error| Error::Internal(error.to_string()))?.into())
}

impl Held {
    fn keep(&self, stopped: &mpsc::Receiver<()>) {
        loop {
            let ends = stopped.recv_timeout(self.term / RENEWALS_PER_TERM) != Err(RecvTimeoutError::Timeout);
            if let Err(error) = self.renew(ends) {
                tracing::debug!("cannot renew the lease: {error}");
            }
            if ends {
                return;
            }
        }
    }

    /// Returns whether it is still held.
    fn renew(&self, ends: bool) -> Result<bool> {
        let (notice, tag) = &mut *lock(&self.notice);
        let note =
            |name: &str| Some((name.to_owned(), std::fs::read_to_string(self.folder.join(name)).ok()?));
        (notice.notes, notice.ended) = (NOTES.into_iter().filter_map(note).collect(), ends);
        while !self.is_lost.load(Ordering::Relaxed) {
            notice.renewals += 1;
            let started = SystemTime::now();
            if let Some(new) = self.object.write(to_bytes(notice)?, Condition::unchanged(tag.clone()))? {
                (*tag, *lock(&self.renewed)) = (Some(new), started);
                return Ok(true);
            }
            match Notice::read(&self.object)? {
                // An earlier write arrived, and its answer did not.
                Some((listed, found))
                    if found.holder == notice.holder && Some(&listed.tag) != tag.as_ref() =>
                {
                    *tag = Some(listed.tag);
                }
                _ => self.is_lost.store(true, Ordering::Relaxed),
            }
        }
        Ok(false)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((stop, keeper)) = self.keeper.take() {
            drop(stop);
            keeper.join().ok();
        }
    }
}
