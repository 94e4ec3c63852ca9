//! One partition of a scan: goes through its pieces, a record at a time.

use std::io;
use std::sync::Arc;

use arrow::array::RecordBatch;
use weir_engine::operator::Task;
use weir_engine::{Engine, Error, Problem, Result};

use super::Format;
use super::flat::parquet::{self, ParquetRows};
use super::flat::sheet::Layout;
use super::frames::{Body, Frame, Frames, Grammar, json, sse};
use super::objects::prefetch;
use super::replay::all_before;
use super::rows::{BATCH_BYTES, BATCH_ROWS, Rows, Spot};
use super::scan::{Extent, Piece, Scan};
use super::window::Window;
use crate::dialects::{Context, Fault, Outcome, Place};

pub struct Reader {
    scan: Arc<Scan>,
    pieces: std::vec::IntoIter<Piece>,
    open: Option<Open>,
    rows: Rows,
    /// Passed from one file's window to the next.
    buffer: Vec<u8>,
    /// Content read since the last batch.
    unflushed: u64,
    finished: bool,
}

struct Open {
    piece: Piece,
    /// Stored bytes not yet reported as progress.
    unreported: u64,
    records: Records,
}

enum Records {
    Text(Box<Text>),
    Parquet(ParquetRows),
    None,
}

struct Text {
    frames: Frames,
    origin: String,
    start: u64,
    stop: u64,
    /// Line ends before `start`, if the `line` column is wanted.
    lines_before: Option<u64>,
    context: Context,
    /// Whether `context` has seen every earlier record.
    context_is_whole: bool,
    /// For saved streams: the latest event.
    latest: Option<Spot>,
    /// Why none of the records can be used.
    refusal: Option<String>,
}

impl Reader {
    pub fn new(scan: Arc<Scan>, task: &Task<'_>) -> Result<Self> {
        let pieces = scan.partitions.get(task.partition).cloned().unwrap_or_default().into_iter();
        if let Some(engine) = task.context.session_config().get_extension::<Engine>() {
            let mut objects =
                pieces.as_slice().iter().filter_map(|piece| scan.wanted(piece).0.object.as_ref());
            objects.try_for_each(|object| object.connect(&engine))?;
        }
        let mut rows = Rows::new(Arc::clone(&scan.shape), &scan.columns, Arc::clone(&scan) as _, task)?;
        if task.partition == 0 {
            rows.tally.expect(scan.work.bytes());
            scan.work.warnings.iter().for_each(|warning| rows.tally.warn(warning.clone()));
            rows.counts.skipped = scan.work.skipped.clone();
            rows.counts.records = scan.work.skipped.values().sum::<u64>() + scan.work.notices.len() as u64;
            scan.work.notices.iter().cloned().for_each(|notice| rows.note(notice));
        }
        Ok(Self { scan, pieces, open: None, rows, buffer: Vec::new(), unflushed: 0, finished: false })
    }

    /// The batch may be empty.
    pub fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let scan = Arc::clone(&self.scan);
        self.unflushed = 0;
        while self.rows.len() < BATCH_ROWS && self.unflushed < BATCH_BYTES {
            let Some(mut open) = self.open.take() else {
                prefetch(self.pieces.as_slice().iter().map(|piece| scan.wanted(piece)));
                let Some(piece) = self.pieces.next() else {
                    let finished = std::mem::replace(&mut self.finished, true);
                    return if finished { Ok(None) } else { self.rows.flush().map(Some) };
                };
                match self.begin(piece, &scan.work.extents[piece.extent])? {
                    Some(earlier) => return Ok(Some(earlier)),
                    None => continue,
                }
            };
            let extent = &scan.work.extents[open.piece.extent];
            let before = self.unflushed;
            let more = match &mut open.records {
                Records::Text(text) => {
                    self.read(text, open.piece.extent, extent).map_err(extent.input.failed())?
                }
                Records::Parquet(parquet) => {
                    let batch = self.rows.parquet(parquet, open.piece.extent)?;
                    extent.input.confirm_fetched().map_err(extent.input.failed())?;
                    if let Some(batch) = batch {
                        self.open = Some(open);
                        return Ok(Some(batch));
                    }
                    false
                }
                Records::None => false,
            };
            let read = if extent.input.is_seekable() { self.unflushed - before } else { 0 };
            let progress = if more { read.min(open.unreported) } else { open.unreported };
            self.rows.counts.bytes += progress;
            open.unreported -= progress;
            if more {
                self.open = Some(open);
            } else if let Records::Text(text) = open.records {
                extent.input.confirm().map_err(extent.input.failed())?;
                if let Some(kept) = &scan.work.contexts
                    && text.context_is_whole
                    && extent.input.held.is_some()
                {
                    kept.save(extent.stream, text.stop, text.context);
                }
                self.buffer = text.frames.window.into_buffer();
            }
        }
        self.rows.flush().map(Some)
    }

    /// Opens a piece. Returns the rows so far if they cannot share a batch with its rows.
    fn begin(&mut self, piece: Piece, extent: &Extent) -> Result<Option<RecordBatch>> {
        let (input, shape) = (&extent.input, Arc::clone(&self.scan.shape));
        let position = extent.stop.map_or(0, all_before);
        let first_spot = Spot { extent: piece.extent, start: extent.start.offset, line: 1, position };
        let mut records = match input.format {
            Format::Parquet => match parquet::open(input).map_err(input.failed())? {
                Ok(file) => Records::Parquet(ParquetRows::new(file, &piece, input.size)),
                Err(cause) => {
                    if piece.first {
                        self.rows.reject(first_spot, cause).map_err(input.failed())?;
                    }
                    Records::None
                }
            },
            _ => self.text(&piece, extent).map_err(input.failed())?,
        };
        let layout = match &records {
            Records::Parquet(parquet) => Layout::of_header(&shape, &parquet.names(), None).map(Some),
            Records::Text(text) => match &text.frames.grammar {
                Grammar::Csv(csv) => Layout::of_header(&shape, &csv.names(), Some(csv.style)).map(Some),
                Grammar::Json(_) => Layout::of_json(&shape),
                _ if shape.events.is_some() => Ok(None),
                _ => Err("a saved stream has no columns of its own; read it as `model_calls`".into()),
            },
            Records::None => Ok(None),
        };
        let layout = match layout {
            Ok(layout) => layout,
            Err(cause) if input.named && !input.is_followed() => {
                return Err(Error::from(Problem::new(format!("{}: {cause}", input.origin()))));
            }
            // One reject can stand only for the start of a file, so later records each get their own.
            Err(cause) if extent.start.offset > 0 || extent.only.is_some() => {
                if let Records::Text(text) = &mut records {
                    text.refusal = Some(cause);
                }
                None
            }
            // A stray table in a folder of logs does not stop the rest.
            Err(cause) => {
                if piece.first {
                    self.rows.reject(first_spot, cause).map_err(input.failed())?;
                }
                records = Records::None;
                None
            }
        };
        let resumes_stream =
            input.format.is_saved_stream() && extent.start.offset > 0 && !extent.start.between_calls;
        let earlier = self.rows.use_layout(layout, resumes_stream || input.format == Format::Parquet)?;
        if resumes_stream && let Records::Text(text) = &mut records {
            self.replay(text, piece.extent, extent)?;
        }
        self.open = Some(Open { piece, unreported: piece.to - piece.from, records });
        Ok(earlier)
    }

    fn text(&mut self, piece: &Piece, extent: &Extent) -> io::Result<Records> {
        let (input, end) = (&extent.input, extent.stop.unwrap_or(u64::MAX));
        let start = match piece.first {
            true => Some(extent.start.offset),
            false => json::boundary(input, piece.from, piece.to)?,
        };
        let Some(start) = start else { return Ok(Records::None) };
        let stop = if piece.last { end } else { json::boundary(input, piece.to, end)?.unwrap_or(end) };
        let window = Window::open(input, start, std::mem::take(&mut self.buffer))?;
        Ok(Records::Text(Box::new(Text {
            frames: Frames::new(input, window, self.scan.shape.separator)?,
            origin: input.origin(),
            lines_before: self
                .rows
                .wants_lines()
                .then(|| self.scan.earlier.lines(extent, start))
                .transpose()?,
            context: Context::default(),
            context_is_whole: start == 0,
            latest: None,
            refusal: None,
            start,
            stop,
        })))
    }

    /// Shows the decoder a saved stream's earlier events again, and drops the rows that they gave before.
    fn replay(&mut self, text: &mut Text, index: usize, extent: &Extent) -> Result<()> {
        let Some(decoder) = &mut self.rows.decoder else { return Ok(()) };
        let failed = || extent.input.failed();
        let mut frames = Frames::open(&extent.input, 0, None).map_err(failed())?;
        while let Some(frame) = frames.next().map_err(failed())?.filter(|frame| frame.position < text.start) {
            let Some(event) = (frame.body == Body::Record).then(|| frames.event(&frame).ok()).flatten()
            else {
                continue;
            };
            let (line, position) = (Some(frame.line), frame.position);
            let place = Place { origin: &text.origin, line, stream: extent.stream, position };
            // Faults were reported when these events were first read.
            let _ = match &*event.data {
                sse::DONE => decoder.stream_end(),
                data => decoder.stream_event(event.name, data, &place),
            };
            // Gemini has no end marker, so only the end of the file had closed this stream.
            if frame.end >= text.start && event.data.contains("\"finishReason\"") {
                let _ = decoder.stream_end();
            }
            if decoder.rows() > 0 {
                decoder.flush()?;
            }
        }
        text.latest = Some(Spot { extent: index, start: text.start, line: 1, position: text.start });
        Ok(())
    }

    /// Reads until the batch is full or the piece ends. Returns whether it goes on.
    fn read(&mut self, text: &mut Text, index: usize, extent: &Extent) -> io::Result<bool> {
        let began = text.frames.window.offset();
        let allowed = began + (BATCH_BYTES - self.unflushed);
        let more = loop {
            let offset = text.frames.window.offset();
            if self.rows.len() >= BATCH_ROWS || offset >= allowed {
                break true;
            }
            let frame = if offset < text.stop { text.frames.next()? } else { None };
            let Some(frame) = frame.filter(|frame| frame.position < text.stop) else { break false };
            if let Some(only) = &extent.only
                && self.passes(text, &frame, only)
            {
                continue;
            }
            let spot = Spot { extent: index, start: text.start, line: frame.line, position: frame.position };
            let outcome = match frame.body {
                Body::Record if let Some(cause) = &text.refusal => Err(Fault(cause.clone())),
                Body::Record => self.record(text, &frame, spot, extent)?,
                Body::Skipped(reason) => Ok(Outcome::Skipped(reason)),
                Body::Broken(cause) | Body::Unfinished(cause) => Err(Fault(cause.into())),
            };
            if outcome.is_ok() || frame.body != Body::Record || !text.frames.split(&frame) {
                self.rows.account(spot, outcome)?;
            }
        };
        if !more && let (Some(spot), Some(decoder)) = (text.latest, &mut self.rows.decoder) {
            let outcome = decoder.stream_end();
            self.rows.account_end(spot, outcome)?;
        }
        self.unflushed += text.frames.window.offset() - began;
        Ok(more)
    }

    /// In a replay: whether to go past this frame, which only adds to the context.
    fn passes(&mut self, text: &mut Text, frame: &Frame, only: &[u64]) -> bool {
        let Err(next) = only.binary_search(&frame.position) else { return false };
        let holds_one = only.get(next).is_some_and(|position| *position < frame.end);
        if frame.body == Body::Record
            && !(holds_one && text.frames.split(frame))
            && text.context_is_whole
            && let (Ok(record), None, Some(decoder)) =
                (text.frames.text(frame), &self.rows.sheet, &mut self.rows.decoder)
        {
            decoder.observe(record, &mut text.context);
        }
        true
    }

    fn record(
        &mut self,
        text: &mut Text,
        frame: &Frame,
        spot: Spot,
        extent: &Extent,
    ) -> io::Result<Result<Outcome, Fault>> {
        let line = text.lines_before.map(|before| before + frame.line);
        let place = Place { origin: &text.origin, line, stream: extent.stream, position: frame.position };
        let Rows { decoder, sheet, records, .. } = &mut self.rows;
        if let (true, Some(decoder)) = (extent.input.format.is_saved_stream(), decoder.as_mut()) {
            text.latest = Some(spot);
            return Ok(text.frames.event(frame).map_err(|cause| Fault(cause.into())).and_then(|event| {
                if event.data == sse::DONE {
                    return decoder.stream_end();
                }
                records.offer(|| &event.data);
                decoder.stream_event(event.name, &event.data, &place)
            }));
        }
        let record = match text.frames.text(frame) {
            Ok(record) => record,
            Err(cause) => return Ok(Err(Fault(cause.into()))),
        };
        if let (Grammar::Csv(csv), Some(sheet)) = (&text.frames.grammar, sheet) {
            records.offer(|| sheet.row_as_json(csv, record));
            return Ok(sheet.csv(csv, record));
        }
        if !text.context_is_whole
            && let Some(decoder) = self.rows.lacking_context(record)
        {
            text.context = self.scan.earlier.context(extent, frame.position, decoder)?;
            text.context_is_whole = true;
        }
        Ok(self.rows.json(record, &place, &mut text.context))
    }
}
