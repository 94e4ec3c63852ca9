//! Takes in a request's body within limits of size, and of memory across all requests.

use std::borrow::Cow;
use std::io::Read;

use axum::body::Body;
use axum::http::{HeaderValue, StatusCode};
use futures::StreamExt;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::Refusal;

/// A request at the largest `max_body` fits, compressed and not.
static BYTES: Semaphore = Semaphore::const_new(256 << 20);
/// Charged to every request, which so bounds their number at 256.
const ENTRY_BYTES: usize = 1 << 20;

/// One request's share of memory, given back when it is dropped.
pub struct Allowance {
    pub max_body: usize,
    used: usize,
    held: SemaphorePermit<'static>,
}

fn acquire(bytes: usize) -> Result<SemaphorePermit<'static>, Refusal> {
    let permit = u32::try_from(bytes).ok().and_then(|bytes| BYTES.try_acquire_many(bytes).ok());
    permit.ok_or_else(|| Refusal::new(StatusCode::TOO_MANY_REQUESTS, "too many requests are in progress"))
}

impl Allowance {
    pub fn new(max_body: usize) -> Result<Self, Refusal> {
        Ok(Self { max_body, used: 0, held: acquire(ENTRY_BYTES)? })
    }

    pub fn spend(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.used += bytes;
        if let Some(lacking) = self.used.checked_sub(self.held.num_permits()) {
            self.held.merge(acquire(lacking)?);
        }
        Ok(())
    }

    pub fn check(&self, length: usize) -> Result<(), Refusal> {
        if length <= self.max_body {
            return Ok(());
        }
        let message =
            format!("the body is larger than `max_body`, {} bytes; send smaller requests", self.max_body);
        Err(Refusal(StatusCode::PAYLOAD_TOO_LARGE, message))
    }

    pub async fn receive(&mut self, body: &mut Body) -> Result<Vec<u8>, Refusal> {
        self.check(axum::body::HttpBody::size_hint(body).lower() as usize)?;
        let (mut pieces, mut bytes) = (std::mem::take(body).into_data_stream(), Vec::new());
        while let Some(piece) = pieces.next().await {
            let piece = piece.map_err(|_| Refusal::bad("the body was cut short"))?;
            if let Err(refusal) = self.check(bytes.len() + piece.len()).and_then(|()| self.spend(piece.len()))
            {
                *body = Body::from_stream(pieces);
                return Err(refusal);
            }
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes)
    }

    pub fn decompress<'a>(
        &mut self,
        encoding: Option<&HeaderValue>,
        body: &'a [u8],
    ) -> Result<Cow<'a, [u8]>, Refusal> {
        match encoding.map(|name| name.as_bytes().to_ascii_lowercase()).as_deref() {
            None | Some(b"" | b"identity") => return Ok(body.into()),
            Some(b"gzip" | b"x-gzip") => {}
            Some(_) => {
                return Err(Refusal::new(
                    StatusCode::UNSUPPORTED_MEDIA_TYPE,
                    "compress with gzip, or not at all",
                ));
            }
        }
        let (mut decoder, mut plain) = (flate2::bufread::MultiGzDecoder::new(body), Vec::new());
        loop {
            let read = decoder.by_ref().take(ENTRY_BYTES as u64).read_to_end(&mut plain);
            match read.map_err(|_| Refusal::bad("the body is not valid gzip"))? {
                0 => return Ok(plain.into()),
                read => self.check(plain.len()).and_then(|()| self.spend(read))?,
            }
        }
    }
}

/// Reads what is left of a refused body. Many clients read no answer until they have sent it all,
/// and would see only a broken connection.
pub async fn discard(body: Body) {
    let (mut pieces, mut length) = (body.into_data_stream(), 0);
    while length <= 2 * crate::dialects::MAX_RECORD_BYTES
        && let Some(Ok(piece)) = pieces.next().await
    {
        length += piece.len();
    }
}
