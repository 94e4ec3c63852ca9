//! One file as it was when listed, and its content: decompressed, and in UTF-8 if it was UTF-16.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use encoding_rs_io::DecodeReaderBytes;
use serde::{Deserialize, Serialize};
use weir_engine::{Error, Result, lock};
use xxhash_rust::xxh3::xxh3_64;

use super::Format;

pub const STANDARD_INPUT: &str = "-";
pub const HEAD_BYTES: usize = 512;

pub type Content = Box<dyn Read + Send>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Compression {
    None,
    Gzip,
    Zstd,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Input {
    pub path: PathBuf,
    /// Bytes written after the listing are left for the next one.
    pub size: u64,
    /// Changes whenever the file may have.
    pub stamp: u64,
    pub format: Format,
    /// Whether the user named it, rather than a folder that holds it.
    pub named: bool,
    /// Whether it is a pipe, whose path says nothing of its content.
    pub piped: bool,
    compression: Compression,
    utf16: bool,
    /// A hash of the first stored bytes, to notice another file under this path.
    check: u64,
    /// The first bytes of the content.
    #[serde(skip)]
    pub head: Vec<u8>,
}

impl Input {
    pub fn inspect(path: &Path, named: bool, format: Option<Format>) -> Result<Self> {
        let inspect = || {
            let piped = named && (path == Path::new(STANDARD_INPUT) || !path.metadata()?.is_file());
            let file = open(path, piped)?;
            let status = file.metadata()?;
            let times = [status.mtime(), status.mtime_nsec(), status.ctime(), status.ctime_nsec()];
            let facts = [times.map(i64::cast_unsigned).as_slice(), &[status.ino(), status.len()]].concat();
            let head = first_bytes(&file, status.len())?;
            let mut input = Self {
                path: path.to_owned(),
                size: status.len(),
                stamp: xxh3_64(&facts.iter().flat_map(|fact| fact.to_le_bytes()).collect::<Vec<u8>>()),
                format: Format::Json,
                named,
                piped,
                compression: match head.as_slice() {
                    [0x1f, 0x8b, ..] => Compression::Gzip,
                    // A frame, or one of the skippable frames that parallel compressors put first.
                    [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Compression::Zstd,
                    _ => Compression::None,
                },
                utf16: false,
                check: xxh3_64(&head),
                head,
            };
            if !input.is_seekable() {
                input.head = input.start(HEAD_BYTES)?;
            }
            if matches!(input.head.as_slice(), [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
                input.utf16 = true;
                input.head = input.start(HEAD_BYTES)?;
            }
            input.format = format.map_or_else(|| Format::detect(path, &input.head), Format::canonical);
            Ok(input)
        };
        inspect().map_err(Error::at(path))
    }

    pub fn origin(&self) -> String {
        self.path.display().to_string()
    }

    /// Whether offsets in the content are offsets in the file.
    pub fn is_seekable(&self) -> bool {
        self.compression == Compression::None && !self.utf16
    }

    /// For `map_err`. Unlike [`Error::at`], it costs nothing until there is an error.
    pub fn failed(&self) -> impl FnOnce(io::Error) -> Error {
        |error| Error::at(&self.path)(error)
    }

    pub fn file(&self) -> io::Result<File> {
        let file = open(&self.path, self.piped)?;
        match first_bytes(&file, self.size) {
            Ok(head) if xxh3_64(&head) == self.check => Ok(file),
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
            _ => Err(changed()),
        }
    }

    /// The content from `offset` on.
    pub fn content(&self, offset: u64) -> io::Result<Content> {
        let stored = Stored { file: self.file()?, offset: 0, size: self.size };
        if self.is_seekable() {
            return Ok(Box::new(Stored { offset, ..stored }));
        }
        let mut content: Content = match self.compression {
            Compression::None => Box::new(stored),
            Compression::Gzip => Box::new(flate2::read::MultiGzDecoder::new(stored)),
            Compression::Zstd => Box::new(zstd::Decoder::new(stored)?),
        };
        if self.utf16 {
            content = Box::new(DecodeReaderBytes::new(content));
        }
        io::copy(&mut content.by_ref().take(offset), &mut io::sink())?;
        Ok(content)
    }

    /// Up to `length` bytes from the start of the content. Damage ends them early.
    pub fn start(&self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        match self.content(0)?.take(length as u64).read_to_end(&mut bytes) {
            Err(error) if !is_damage(&error) => Err(error),
            _ => Ok(bytes),
        }
    }
}

/// Whether a decompressor raised `error`, rather than the disk beneath it.
pub fn is_damage(error: &io::Error) -> bool {
    !error.get_ref().is_some_and(|inner| inner.is::<io::Error>())
}

fn changed() -> io::Error {
    io::Error::other("the file was replaced or shortened while it was being read; run again")
}

fn first_bytes(file: &File, size: u64) -> io::Result<Vec<u8>> {
    let mut head = vec![0; size.min(HEAD_BYTES as u64) as usize];
    file.read_exact_at(&mut head, 0)?;
    Ok(head)
}

/// A pipe can be read once, so its bytes are kept in a file that has no name and ends with the process.
fn open(path: &Path, piped: bool) -> io::Result<File> {
    static SPOOLS: Mutex<BTreeMap<PathBuf, File>> = Mutex::new(BTreeMap::new());
    if !piped {
        return File::open(path);
    }
    let mut spools = lock(&SPOOLS);
    if let Some(spool) = spools.get(path) {
        return spool.try_clone();
    }
    let mut spool = tempfile::tempfile()?;
    match path == Path::new(STANDARD_INPUT) {
        true => io::copy(&mut io::stdin().lock(), &mut spool)?,
        false => io::copy(&mut File::open(path)?, &mut spool)?,
    };
    spools.insert(path.to_owned(), spool.try_clone()?);
    Ok(spool)
}

struct Stored {
    file: File,
    offset: u64,
    size: u64,
}

impl Read for Stored {
    /// Errors are wrapped once more, which is how [`is_damage`] knows them.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.size.saturating_sub(self.offset).min(buffer.len() as u64) as usize;
        match self.file.read_exact_at(&mut buffer[..wanted], self.offset) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(io::Error::other(changed())),
            Err(error) => Err(io::Error::other(error)),
            Ok(()) => {
                self.offset += wanted as u64;
                Ok(wanted)
            }
        }
    }
}
