//! The plan node: which messages each partition decodes.

use std::borrow::Cow;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::execution::SendableRecordBatchStream;
use serde::{Deserialize, Serialize};
use weir_engine::operator::{Operator, Plan, Task};
use weir_engine::{Error, Result};

use super::Chunk;
use crate::dialects::{Context, Outcome, Place};
use crate::file::rows::{BATCH_BYTES, BATCH_ROWS, Origins, Rows, Spot, stream_of};
use crate::file::{Layout, Shape, lone_record};

/// Less than this is not worth a partition of its own.
const LEAST_SHARE: usize = if cfg!(test) { 256 } else { 512 << 10 };

/// Neighbouring messages of one chunk.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Piece {
    chunk: usize,
    messages: Range<usize>,
}

#[derive(Serialize, Deserialize)]
pub struct MessageScan {
    shape: Arc<Shape>,
    columns: Vec<usize>,
    chunks: Arc<Vec<Chunk>>,
    partitions: Vec<Vec<Piece>>,
}

fn total_bytes(chunks: &[Chunk]) -> usize {
    chunks.iter().map(|chunk| chunk.bytes.len()).sum()
}

impl Chunk {
    fn message(&self, index: usize) -> Result<&[u8]> {
        let start = index.checked_sub(1).map_or(0, |before| self.messages[before].1);
        let message = self.bytes.get(start..self.messages[index].1);
        message.ok_or_else(|| Error::Internal("a message lies outside its chunk".into()))
    }
}

impl MessageScan {
    /// Gives the partitions equal shares of the bytes, so that one chunk can use every core.
    pub fn new(shape: Arc<Shape>, columns: Vec<usize>, chunks: Arc<Vec<Chunk>>, most: usize) -> Self {
        let total = total_bytes(&chunks);
        let count = (total / LEAST_SHARE).clamp(1, most.max(1));
        let share = total / count + 1;
        let mut partitions = vec![Vec::new(); count];
        let mut spent = 0;
        for (index, chunk) in chunks.iter().enumerate() {
            let partition_of = |message: &(u64, usize)| ((spent + message.1) / share).min(count - 1);
            let mut from = 0;
            while let Some(partition) = chunk.messages.get(from).map(partition_of) {
                let length = chunk.messages[from..].partition_point(|next| partition_of(next) <= partition);
                let to = from + length.max(1);
                partitions[partition].push(Piece { chunk: index, messages: from..to });
                from = to;
            }
            spent += chunk.bytes.len();
        }
        partitions.retain(|pieces| !pieces.is_empty());
        Self { shape, columns, chunks, partitions }
    }
}

impl Origins for MessageScan {
    fn origin(&self, extent: usize) -> Cow<'_, str> {
        self.chunks[extent].origin.as_str().into()
    }

    fn stream(&self, extent: usize) -> i64 {
        self.chunks[extent].stream
    }

    fn account(&self, extent: usize) -> Option<&str> {
        self.chunks[extent].account.as_deref()
    }

    fn has_accounts(&self) -> bool {
        self.chunks.iter().any(|chunk| chunk.account.is_some())
    }

    fn line(&self, spot: Spot) -> io::Result<u64> {
        Ok(spot.line)
    }
}

impl Operator for MessageScan {
    const NAME: &'static str = "MessageScan";

    fn partitions(&self, _: &[Plan]) -> usize {
        self.partitions.len()
    }

    fn execute(self: Arc<Self>, task: Task<'_>) -> datafusion::common::Result<SendableRecordBatchStream> {
        let mut rows = Rows::new(Arc::clone(&self.shape), &self.columns, Arc::clone(&self) as _, &task)?;
        rows.use_layout(Layout::of_json(&self.shape).map_err(Error::Refused)?, false)?;
        if task.partition == 0 {
            rows.tally.expect(total_bytes(&self.chunks) as u64);
        }
        let pieces = self.partitions.get(task.partition).cloned().unwrap_or_default().into_iter();
        let mut reader = Box::new(Reader { scan: self, pieces, open: None, rows });
        Ok(stream_of(task.schema, move || reader.next_batch()))
    }
}

struct Reader {
    scan: Arc<MessageScan>,
    pieces: std::vec::IntoIter<Piece>,
    open: Option<Open>,
    rows: Rows,
}

struct Open {
    /// What is left of it.
    piece: Piece,
    context: Context,
    /// Whether `context` has seen every earlier message of the chunk.
    context_is_whole: bool,
}

impl Reader {
    fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let is_full = |rows: &Rows| rows.len() >= BATCH_ROWS || rows.counts.bytes >= BATCH_BYTES;
        let begin = |piece: Piece| Open {
            context: Context::mid_stream(),
            context_is_whole: piece.messages.start == 0,
            piece,
        };
        while !is_full(&self.rows)
            && let Some(mut open) = self.open.take().or_else(|| self.pieces.next().map(begin))
        {
            while !is_full(&self.rows)
                && let Some(index) = open.piece.messages.next()
            {
                self.decode(&mut open, index)?;
            }
            self.open = Some(open).filter(|open| !open.piece.messages.is_empty());
        }
        (self.rows.counts.records > 0).then(|| self.rows.flush()).transpose()
    }

    fn decode(&mut self, open: &mut Open, index: usize) -> Result<()> {
        let chunk = &self.scan.chunks[open.piece.chunk];
        let (position, message) = (chunk.messages[index].0, chunk.message(index)?);
        let outcome = match lone_record(message) {
            Ok(None) => Ok(Outcome::Skipped("empty message")),
            Err(cause) => Err(cause.into()),
            Ok(Some(record)) => {
                if !open.context_is_whole
                    && let Some(decoder) = self.rows.lacking_context(record)
                {
                    (open.context, open.context_is_whole) = (Context::mid_stream(), true);
                    for earlier in 0..index {
                        if let Ok(Some(record)) = lone_record(chunk.message(earlier)?) {
                            decoder.observe(record, &mut open.context);
                        }
                    }
                }
                let place =
                    Place { origin: &chunk.origin, line: Some(position), stream: chunk.stream, position };
                self.rows.json(record, &place, &mut open.context)
            }
        };
        self.rows.counts.bytes += message.len() as u64;
        let spot = Spot { extent: open.piece.chunk, start: 0, line: position, position };
        self.rows.account(spot, outcome).map_err(|error| Error::at(&chunk.origin)(error))
    }
}
