//! Where an input's stored bytes are: in a file, or in a bucket.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use parquet::file::reader::{ChunkReader, Length};
use weir_engine::{Error, lock};

use crate::s3::Object;

pub enum Medium {
    File(File),
    Object(Arc<Object>, Outage),
}

/// Why an object could not be fetched for Parquet's reader, which takes every error for damage.
pub type Outage = Arc<Mutex<Option<Error>>>;

impl Medium {
    pub fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        match self {
            Self::File(file) => file.read_exact_at(buffer, offset),
            Self::Object(object, _) => object.read_exact_at(buffer, offset, true).map_err(io::Error::other),
        }
    }
}

/// The error that an object's read was wrapped around, however many times.
pub fn own_error(error: io::Error) -> Result<Error, io::Error> {
    error.downcast::<Error>().or_else(|error| own_error(error.downcast::<io::Error>()?))
}

impl Length for Medium {
    fn len(&self) -> u64 {
        match self {
            Self::File(file) => file.len(),
            Self::Object(object, _) => object.size,
        }
    }
}

impl ChunkReader for Medium {
    type T = Box<dyn Read + Send>;

    fn get_read(&self, offset: u64) -> parquet::errors::Result<Self::T> {
        Ok(match self {
            Self::File(file) => Box::new(file.get_read(offset)?),
            Self::Object(object, outage) => Box::new(BufReader::new(Chunk {
                object: Arc::clone(object),
                outage: Arc::clone(outage),
                offset,
            })),
        })
    }

    fn get_bytes(&self, offset: u64, length: usize) -> parquet::errors::Result<Bytes> {
        match self {
            Self::File(file) => file.get_bytes(offset, length),
            Self::Object(..) if offset.saturating_add(length as u64) > self.len() => {
                Err(io::Error::from(io::ErrorKind::UnexpectedEof).into())
            }
            Self::Object(..) => {
                let mut bytes = vec![0; length];
                self.get_read(offset)?.read_exact(&mut bytes)?;
                Ok(bytes.into())
            }
        }
    }
}

struct Chunk {
    object: Arc<Object>,
    outage: Outage,
    offset: u64,
}

impl Read for Chunk {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.object.size.saturating_sub(self.offset).min(buffer.len() as u64) as usize;
        if wanted > 0
            && let Err(error) = self.object.read_exact_at(&mut buffer[..wanted], self.offset, false)
        {
            *lock(&self.outage) = Some(error);
            return Err(io::ErrorKind::Other.into());
        }
        self.offset += wanted as u64;
        Ok(wanted)
    }
}
