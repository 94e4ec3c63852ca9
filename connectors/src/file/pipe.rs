//! A pipe can be read once, so its bytes are kept in a file that has no name and ends with the process.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};

use weir_engine::lock;

use super::input::STANDARD_INPUT;

/// How far a followed pipe is copied ahead of what has been read. Then its writer has to wait.
const AHEAD: u64 = if cfg!(test) { 4096 } else { 128 << 20 };

pub struct Spool {
    /// Grows as the bytes arrive.
    pub file: File,
    outcome: OnceLock<io::Result<()>>,
    /// The size that the file may reach.
    allowed: Mutex<u64>,
    raised: Condvar,
}

impl Spool {
    /// The first call for a path starts to copy it.
    pub fn of(path: &Path) -> io::Result<Arc<Self>> {
        static SPOOLS: Mutex<BTreeMap<PathBuf, Arc<Spool>>> = Mutex::new(BTreeMap::new());
        let mut spools = lock(&SPOOLS);
        if let Some(spool) = spools.get(path) {
            return Ok(Arc::clone(spool));
        }
        // Appending keeps the writer's place whatever a reader seeks to.
        let file = tempfile::Builder::new().append(true).tempfile()?.into_file();
        let spool = Arc::new(Self {
            file,
            outcome: OnceLock::new(),
            allowed: Mutex::new(AHEAD),
            raised: Condvar::new(),
        });
        let (filled, pipe) = (Arc::clone(&spool), path.to_owned());
        std::thread::Builder::new().spawn(move || {
            filled.outcome.get_or_init(|| match pipe == Path::new(STANDARD_INPUT) {
                true => filled.fill(io::stdin().lock()),
                false => filled.fill(File::open(pipe)?),
            });
        })?;
        spools.insert(path.to_owned(), Arc::clone(&spool));
        Ok(spool)
    }

    fn fill(&self, mut pipe: impl Read) -> io::Result<()> {
        let mut size = 0;
        loop {
            let allowed = self.raised.wait_while(lock(&self.allowed), |allowed| *allowed <= size);
            let room = *allowed.unwrap_or_else(PoisonError::into_inner) - size;
            if io::copy(&mut pipe.by_ref().take(room), &mut &self.file)? < room {
                return Ok(());
            }
            size += room;
        }
    }

    fn allow(&self, size: u64) {
        let mut allowed = lock(&self.allowed);
        *allowed = size.max(*allowed);
        self.raised.notify_all();
    }

    /// The first `size` bytes of the pipe at `path` have been read.
    pub fn allow_past(path: &Path, size: u64) {
        Self::of(path).into_iter().for_each(|spool| spool.allow(size + AHEAD));
    }

    pub fn has_ended(&self) -> io::Result<bool> {
        match self.outcome.get() {
            Some(Err(error)) => Err(io::Error::new(error.kind(), error.to_string())),
            outcome => Ok(outcome.is_some()),
        }
    }

    /// Waits for the end.
    pub fn whole(&self) -> io::Result<File> {
        self.allow(u64::MAX);
        self.outcome.wait();
        self.has_ended()?;
        self.file.try_clone()
    }
}
