//! Rows from the clients of `weir serve`, as records of a push log, and the `flight` source.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Schema};
use async_trait::async_trait;
use datafusion::prelude::SessionContext;
use weir_engine::config::{Duration, Size};
use weir_engine::output::{self, Writer};
use weir_engine::push_log::{Batch, Records};
use weir_engine::{Problem, Result, Source, SourceConfig};

use super::{Logging, PushSource};
use crate::dialects::MAX_RECORD_BYTES;
use crate::messages::{Chunk, with_decoding};

/// A record from an account's token is this byte, the account, this byte again, and the record. Neither
/// JSON nor any other UTF-8 holds it.
const STAMP: u8 = 0xff;
const BATCH_BYTES: u64 = 4 << 20;
const SLICE_ROWS: usize = 256;

with_decoding! {
    /// Takes the rows that clients of `weir serve` ingest over Flight SQL. It has no listener or token of its own.
    pub struct FlightSource {
        /// How much may wait on disk for a commit before clients are held up. The default is 1GiB.
        log_size: Option<Size>,
        /// How long rejected records are kept for `weir replay`. The default is 7d.
        quarantine: Option<Duration>,
        #[serde(skip)]
        test_records: Option<PathBuf>,
    }
}

#[async_trait]
impl SourceConfig for FlightSource {
    const TYPE: &'static str = "flight";

    async fn build(self, name: &str, session: &SessionContext) -> Result<Arc<dyn Source>> {
        let format = self.decoding().build(name, session)?;
        Ok(match &self.test_records {
            Some(records) => format.test_source(records),
            None => {
                Arc::new(PushSource::unlistening(name, format, Logging::new(self.log_size, self.quarantine)))
            }
        })
    }

    fn for_test(self, records: &Path) -> Self {
        Self { test_records: Some(records.to_owned()), ..self }
    }
}

/// Hands `store` the records of `rows` in batches. A lone text column `record` holds JSON records. Any
/// other row becomes an object, which starts with the members `implied`.
pub(super) fn encode(
    rows: &RecordBatch,
    implied: &str,
    account: Option<&str>,
    mut store: impl FnMut(Batch) -> Result<()>,
) -> Result<()> {
    let stamp = account.map_or(Vec::new(), |account| [&[STAMP], account.as_bytes(), &[STAMP]].concat());
    let mut batch = Batch::default();
    let mut add = |parts: [&[u8]; 2]| {
        if parts[1].len() > MAX_RECORD_BYTES {
            return Err(Problem::new("a row can be at most 64MiB").into());
        }
        batch.push(&[&stamp, parts[0], parts[1]].concat());
        if batch.bytes() >= BATCH_BYTES { store(std::mem::take(&mut batch)) } else { Ok(()) }
    };
    let opening = format!("{{{implied}");
    for start in (0..rows.num_rows()).step_by(SLICE_ROWS) {
        let rows = rows.slice(start, SLICE_ROWS.min(rows.num_rows() - start));
        if is_raw(rows.schema_ref()) {
            let records = cast(rows.column(0), &DataType::LargeUtf8)?;
            for record in records.as_string::<i64>() {
                add([&[], record.unwrap_or_default().as_bytes()])?;
            }
            continue;
        }
        let mut writer = Writer::new(output::Format::Jsonl, rows.schema(), Vec::new())?;
        writer.write(&rows)?;
        for object in
            writer.into_inner()?.split(|byte| *byte == b'\n').filter_map(|line| line.strip_prefix(b"{"))
        {
            add([opening.as_bytes(), object])?;
        }
    }
    store(batch)
}

fn is_raw(schema: &Schema) -> bool {
    matches!(&schema.fields()[..], [only] if only.name() == "record" && only.data_type().is_string())
}

/// One chunk for each run of records with the same stamp, which is taken off them.
pub(super) fn chunks(origin: &str, Records { stream, bytes, ends }: Records) -> Vec<Chunk> {
    let empty = |account| Chunk { origin: origin.to_owned(), stream, account, ..Chunk::default() };
    if memchr::memchr(STAMP, &bytes).is_none() {
        return vec![Chunk { bytes, messages: ends, ..empty(None) }];
    }
    let (mut chunks, mut start) = (Vec::<Chunk>::new(), 0);
    for (number, end) in ends {
        let whole = &bytes[std::mem::replace(&mut start, end)..end];
        let (account, record) = unstamp(whole).map_or((None, whole), |(account, rest)| (Some(account), rest));
        let chunk = chunks.pop_if(|last| last.account.as_deref() == account);
        let mut chunk = chunk.unwrap_or_else(|| empty(account.map(str::to_owned)));
        chunk.bytes.extend_from_slice(record);
        chunk.messages.push((number, chunk.bytes.len()));
        chunks.push(chunk);
    }
    chunks
}

fn unstamp(record: &[u8]) -> Option<(&str, &[u8])> {
    let rest = record.strip_prefix(&[STAMP])?;
    let end = memchr::memchr(STAMP, rest)?;
    Some((str::from_utf8(&rest[..end]).ok()?, &rest[end + 1..]))
}
