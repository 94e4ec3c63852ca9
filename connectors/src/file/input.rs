//! One file as it was when listed, and its content: decompressed, and in UTF-8 if it was UTF-16.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use encoding_rs_io::DecodeReaderBytes;
use serde::{Deserialize, Serialize};
use weir_engine::{Error, Result, lock};
use xxhash_rust::xxh3::xxh3_64;

use super::Format;
use super::medium::{Medium, Outage, own_error};
use super::pipe::Spool;
use crate::s3::Object;

pub const STANDARD_INPUT: &str = "-";
pub const HEAD_BYTES: usize = 512;
const END_BYTES: u64 = 4096;

pub type Content = Box<dyn Read + Send>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

/// Whether more may be written to a file.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Writing {
    /// It is taken as it stands.
    #[default]
    Done,
    /// It is followed, and has not grown for a while.
    Quiet,
    /// It is followed, and whatever is unfinished waits.
    Active,
}

/// Why a file is in view.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Wanted,
    /// It has left its path, and is only held open.
    Departed,
    /// It is outside the paths. It can continue a stream, but not start one.
    History,
    /// It is an object that has only been listed. [`Input::fetched`] makes it readable.
    Resting,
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
    pub(super) compression: Compression,
    pub(super) utf16: bool,
    /// A hash of the first stored bytes, to notice another file under this path.
    pub(super) check: u64,
    /// If it is followed, a hash of the last stored bytes: a refilled log may begin as it did before.
    pub(super) end_check: Option<u64>,
    pub modified: SystemTime,
    pub writing: Writing,
    /// The first bytes of the content.
    #[serde(skip)]
    pub head: Vec<u8>,
    #[serde(skip)]
    pub role: Role,
    /// Stays the same while a followed file only grows or moves.
    #[serde(skip)]
    pub lineage: Option<u64>,
    /// Is read instead of whatever now has the path.
    #[serde(skip)]
    pub held: Option<Arc<File>>,
    pub(super) object: Option<Arc<Object>>,
    #[serde(skip)]
    pub(super) outage: Outage,
}

pub fn stamp_of(status: &Metadata) -> u64 {
    let times = [status.mtime(), status.mtime_nsec(), status.ctime(), status.ctime_nsec()];
    let facts =
        [times[0], times[1], times[2], times[3], status.ino().cast_signed(), status.len().cast_signed()];
    xxh3_64(facts.map(i64::to_le_bytes).as_flattened())
}

impl Input {
    pub fn inspect(path: &Path, named: bool, format: Option<Format>) -> Result<Self> {
        let inspect = || {
            let piped = named && (path == Path::new(STANDARD_INPUT) || !path.metadata()?.is_file());
            Self::of_file(Arc::new(open(path, piped)?), path, named, piped, format)
        };
        Ok(Self { held: None, ..inspect().map_err(Error::at(path))? })
    }

    pub fn follow(
        file: Arc<File>,
        path: &Path,
        named: bool,
        piped: bool,
        format: Option<Format>,
    ) -> io::Result<Self> {
        let input = Self::of_file(Arc::clone(&file), path, named, piped, format)?;
        Ok(Self { end_check: Some(end_hash(&file, input.size)?), writing: Writing::Active, ..input })
    }

    fn of_file(
        file: Arc<File>,
        path: &Path,
        named: bool,
        piped: bool,
        format: Option<Format>,
    ) -> io::Result<Self> {
        let status = file.metadata()?;
        let head = first_bytes(&file, status.len())?;
        let modified = status.modified()?.max(SystemTime::UNIX_EPOCH);
        let unread = Self::unread(path.to_owned(), status.len(), stamp_of(&status), modified, named);
        Self { piped, held: Some(file), ..unread }.with_head(head, format)
    }

    pub(super) fn listed(object: Object, named: bool) -> Self {
        let unread = Self::unread(object.url().into(), object.size, object.stamp, object.modified, named);
        Self { role: Role::Resting, object: Some(Arc::new(object)), ..unread }
    }

    pub(super) fn fetched(self, format: Option<Format>) -> Result<Self> {
        let Some(object) = self.object.clone().filter(|_| self.role == Role::Resting) else {
            return Ok(self);
        };
        let mut head = vec![0; self.size.min(HEAD_BYTES as u64) as usize];
        object.read_exact_at(&mut head, 0, false)?;
        let input = Self { role: Role::Wanted, ..self }.with_head(head, format);
        input.map_err(|error| own_error(error).unwrap_or_else(Error::at(object.url())))
    }

    fn unread(path: PathBuf, size: u64, stamp: u64, modified: SystemTime, named: bool) -> Self {
        Self {
            path,
            size,
            stamp,
            format: Format::Json,
            named,
            piped: false,
            compression: Compression::None,
            utf16: false,
            check: 0,
            end_check: None,
            modified,
            writing: Writing::Done,
            head: Vec::new(),
            role: Role::Wanted,
            lineage: None,
            held: None,
            object: None,
            outage: Outage::default(),
        }
    }

    /// `stored` are the first bytes as they are stored.
    fn with_head(mut self, stored: Vec<u8>, format: Option<Format>) -> io::Result<Self> {
        self.compression = match stored.as_slice() {
            [0x1f, 0x8b, ..] => Compression::Gzip,
            // A frame, or one of the skippable frames that parallel compressors put first.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Compression::Zstd,
            _ => Compression::None,
        };
        (self.check, self.head) = (xxh3_64(&stored), stored);
        if !self.is_seekable() {
            self.head = self.start(HEAD_BYTES)?;
        }
        if matches!(self.head.as_slice(), [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
            self.utf16 = true;
            self.head = self.start(HEAD_BYTES)?;
        }
        self.format = format.map_or_else(|| Format::detect(&self.path, &self.head), Format::canonical);
        Ok(self)
    }

    pub fn is_followed(&self) -> bool {
        self.end_check.is_some()
    }

    /// Whether this held file is `old`, which had its inode, moved or with more at its end.
    pub fn extends(&self, old: &Self) -> bool {
        (self.size > old.size || (self.size, self.modified) == (old.size, old.modified))
            && self.format == old.format
            && self.held.as_ref().is_some_and(|file| old.verify(file).is_ok())
    }

    pub fn origin(&self) -> String {
        self.path.display().to_string()
    }

    pub fn is_compressed(&self) -> bool {
        self.compression != Compression::None
    }

    /// Whether offsets in the content are offsets in the file.
    pub fn is_seekable(&self) -> bool {
        self.compression == Compression::None && !self.utf16
    }

    /// For `map_err`. Unlike [`Error::at`], it costs nothing until there is an error.
    pub fn failed(&self) -> impl FnOnce(io::Error) -> Error {
        |error| match self.is_followed() {
            _ if self.object.is_some() => own_error(error).unwrap_or_else(Error::at(&self.path)),
            true => Error::Unavailable(format!("{}: {error}", self.path.display())),
            false => Error::at(&self.path)(error),
        }
    }

    pub(super) fn medium(&self) -> io::Result<Medium> {
        match &self.object {
            Some(object) => Ok(Medium::Object(Arc::clone(object), Arc::clone(&self.outage))),
            None => self.file().map(Medium::File),
        }
    }

    /// For after Parquet's reader, so that an outage is not taken for damage.
    pub fn confirm_fetched(&self) -> io::Result<()> {
        lock(&self.outage).take().map_or(Ok(()), |error| Err(io::Error::other(error)))
    }

    fn file(&self) -> io::Result<File> {
        let file =
            self.held.as_ref().map_or_else(|| open(&self.path, self.piped), |held| held.try_clone())?;
        self.verify(&file).map(|()| file)
    }

    /// For after reading: a followed file may have been emptied and refilled meanwhile.
    pub fn confirm(&self) -> io::Result<()> {
        if self.is_followed() { self.file().map(drop) } else { self.confirm_fetched() }
    }

    fn verify(&self, file: &File) -> io::Result<()> {
        let is_same = || -> io::Result<bool> {
            let end = self.end_check.map(|_| end_hash(file, self.size)).transpose()?;
            Ok(xxh3_64(&first_bytes(file, self.size)?) == self.check && end == self.end_check)
        };
        match is_same() {
            Ok(true) => Ok(()),
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
            _ => Err(changed()),
        }
    }

    /// The content from `offset` on.
    pub fn content(&self, offset: u64) -> io::Result<Content> {
        let stored = Stored { file: self.medium()?, offset: 0, size: self.size };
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

fn end_hash(file: &File, size: u64) -> io::Result<u64> {
    let end = &mut [0; END_BYTES as usize][..size.min(END_BYTES) as usize];
    file.read_exact_at(end, size.saturating_sub(END_BYTES))?;
    Ok(xxh3_64(end))
}

fn open(path: &Path, piped: bool) -> io::Result<File> {
    if piped { Spool::of(path)?.whole() } else { File::open(path) }
}

struct Stored {
    file: Medium,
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
