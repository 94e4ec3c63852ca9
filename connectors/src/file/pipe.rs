//! A pipe can be read once, so its bytes are kept in a file that has no name and ends with the process.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use weir_engine::lock;

use super::input::STANDARD_INPUT;

pub struct Spool {
    /// Grows as the bytes arrive.
    pub file: File,
    outcome: OnceLock<io::Result<u64>>,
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
        let spool = Arc::new(Self { file, outcome: OnceLock::new() });
        let (filled, pipe) = (Arc::clone(&spool), path.to_owned());
        std::thread::Builder::new().spawn(move || {
            filled.outcome.get_or_init(|| match pipe == Path::new(STANDARD_INPUT) {
                true => io::copy(&mut io::stdin().lock(), &mut &filled.file),
                false => io::copy(&mut File::open(pipe)?, &mut &filled.file),
            });
        })?;
        spools.insert(path.to_owned(), Arc::clone(&spool));
        Ok(spool)
    }

    pub fn has_ended(&self) -> io::Result<bool> {
        match self.outcome.get() {
            Some(Err(error)) => Err(io::Error::new(error.kind(), error.to_string())),
            outcome => Ok(outcome.is_some()),
        }
    }

    /// Waits for the end.
    pub fn whole(&self) -> io::Result<File> {
        self.outcome.wait();
        self.has_ended()?;
        self.file.try_clone()
    }
}
