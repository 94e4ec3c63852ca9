//! An Arrow stream from the server, which counts only once its end marker has come.
//!
//! The crate's `fetch_arrow` takes a stream without one for whole, and changes a setting, which a
//! read-only user may not.

use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamDecoder;
use clickhouse::Client;
use clickhouse::error::Error;
use clickhouse::query::BytesCursor;
use datafusion::physical_plan::spill::get_record_batch_memory_size;

/// The server's report of a failure is no longer than this.
const REPORT_BYTES: usize = 16 << 10;

pub struct Reply {
    body: BytesCursor,
    patience: Duration,
    decoder: StreamDecoder,
    unread: Buffer,
    /// The last bytes so far. The crate misses a report that is split between chunks.
    tail: Vec<u8>,
    decoded_bytes: usize,
}

impl Reply {
    pub fn to(client: &Client, sql: &str, patience: Duration) -> Result<Self, Error> {
        let body = client.query_raw(sql).fetch_bytes("ArrowStream")?;
        Ok(Self {
            body,
            patience,
            decoder: StreamDecoder::new(),
            unread: Buffer::default(),
            tail: Vec::new(),
            decoded_bytes: 0,
        })
    }

    pub async fn next(&mut self) -> Result<Option<RecordBatch>, Error> {
        loop {
            match self.decoder.decode(&mut self.unread) {
                Ok(Some(batch)) => {
                    self.decoded_bytes += get_record_batch_memory_size(&batch);
                    return Ok(Some(batch));
                }
                Ok(None) => {}
                Err(error) => return Err(self.report().unwrap_or_else(|| undecodable(&error))),
            }
            match tokio::time::timeout(self.patience, self.body.next()).await.map_err(|_| Error::TimedOut)? {
                Ok(Some(chunk)) => {
                    self.tail.extend_from_slice(&chunk[chunk.len().saturating_sub(REPORT_BYTES)..]);
                    self.tail.drain(..self.tail.len().saturating_sub(REPORT_BYTES));
                    self.unread = chunk.into();
                }
                Ok(None) if self.has_ended() => return Ok(None),
                Ok(None) => return Err(self.report().unwrap_or_else(cut_short)),
                Err(error @ Error::Network(_)) => return Err(self.report().unwrap_or(error)),
                Err(error) => return Err(error),
            }
        }
    }

    /// The size of the batches so far, once uncompressed.
    pub fn decoded_bytes(&self) -> usize {
        self.decoded_bytes
    }

    /// `finish` also accepts a stream that stops between batches. Only one that has ended refuses more.
    fn has_ended(&mut self) -> bool {
        self.decoder.finish().is_ok() && self.decoder.decode(&mut Buffer::from_vec(vec![0u8])).is_err()
    }

    /// A report ends the reply, which tells it from one that a row quotes.
    fn report(&self) -> Option<Error> {
        let tail = String::from_utf8_lossy(&self.tail);
        let before = match tail.strip_suffix("\r\n__exception__\r\n") {
            Some(framed) => framed.rsplit_once('\n')?.0,
            None => tail.strip_suffix('\n').filter(|plain| plain.ends_with("))"))?,
        };
        Some(Error::BadResponse(before[before.rfind("Code: ")?..].to_owned()))
    }
}

fn cut_short() -> Error {
    Error::Network("the reply was cut short".into())
}

fn undecodable(error: &ArrowError) -> Error {
    let cause = error.to_string();
    if cause.contains("UTF8") || cause.contains("UTF-8") {
        let advice = "a String or FixedString column is not UTF-8; select it with hex() or toValidUTF8()";
        return Error::Unsupported(advice.to_owned());
    }
    Error::Network(format!("the reply is not an Arrow stream: {cause}").into())
}
