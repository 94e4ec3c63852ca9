//! The batch in the making: finishes its rows, and accounts for every record that went into it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, BooleanArray, Int64Array, RecordBatch, RecordBatchOptions, StringBuilder,
    StringViewArray,
};
use arrow::compute::filter_record_batch;
use arrow::datatypes::SchemaRef;
use datafusion::error::DataFusionError;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use weir_engine::operator::Task;
use weir_engine::{Counts, Error, Items, Reject, Remainders, Result, Tally};

use super::attribution::Attributor;
use super::flat::mapping::Mapper;
use super::flat::parquet::ParquetRows;
use super::flat::sheet::{Layout, Sheet};
use super::scan::{Notice, Shape};
use crate::dialects::{Context, Decoder, Fault, Outcome, Place};

pub const BATCH_ROWS: usize = 8192;
/// Bounds the text that a batch can hold, and the time between two reports of progress.
pub const BATCH_BYTES: u64 = 16 << 20;

const EDITED: &str = "the file was edited after it was read, and this record has no id to tell it from those \
                      counted before; `--fresh` recounts the file";

/// Where a record is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Spot {
    pub extent: usize,
    /// The offset from which `line` is counted.
    pub start: u64,
    pub line: u64,
    pub position: u64,
}

/// The files or chunks of messages that a scan reads, by [`Spot::extent`].
pub trait Origins: Send + Sync {
    fn origin(&self, extent: usize) -> Cow<'_, str>;

    fn stream(&self, extent: usize) -> i64;

    /// Counted from the start of the stream.
    fn line(&self, spot: Spot) -> io::Result<u64>;

    /// The account whose token sent the records, and which their rows are confined to.
    fn account(&self, _extent: usize) -> Option<&str> {
        None
    }

    /// Whether any has an [`Self::account`].
    fn has_accounts(&self) -> bool {
        false
    }

    /// Whether [`Self::may_repeat`] can be true.
    fn has_edits(&self) -> bool {
        false
    }

    /// Whether the record may have been delivered before, from another position.
    fn may_repeat(&self, _spot: Spot) -> bool {
        false
    }

    fn failed(&self, extent: usize, error: io::Error) -> Error {
        Error::at(&*self.origin(extent))(error)
    }
}

/// Why rows of a batch cannot be used. The first cause given for a row stands.
#[derive(Default)]
pub struct Faults(BTreeMap<usize, String>);

impl Faults {
    pub fn add(&mut self, row: usize, cause: String) {
        self.0.entry(row).or_insert(cause);
    }
}

/// The raw record of each row, when an expression reads it.
#[derive(Default)]
pub struct RawRecords {
    kept: Option<StringBuilder>,
    latest: String,
}

impl RawRecords {
    pub fn offer<T: AsRef<str>>(&mut self, record: impl FnOnce() -> T) {
        if self.kept.is_some() {
            record().as_ref().clone_into(&mut self.latest);
        }
    }
}

pub struct Rows {
    shape: Arc<Shape>,
    origins: Arc<dyn Origins>,
    schema: SchemaRef,
    pub tally: Arc<Tally>,
    remainders: Option<Arc<Remainders>>,
    /// The event columns to build: those asked for, and those that finishing them takes.
    needed: SchemaRef,
    pub decoder: Option<Decoder>,
    /// Takes the records instead of the decoder while a flat table is being read.
    pub sheet: Option<Sheet>,
    mapper: Mapper,
    attributor: Attributor,
    pub records: RawRecords,
    /// One for each row.
    spots: Vec<Spot>,
    faults: Faults,
    pub counts: Counts,
    skipped: Vec<(&'static str, u64)>,
    rejects: Vec<Reject>,
}

impl Rows {
    /// `columns` are those of the task's schema, as indexes into the source's.
    pub fn new(
        shape: Arc<Shape>,
        columns: &[usize],
        origins: Arc<dyn Origins>,
        task: &Task<'_>,
    ) -> Result<Self> {
        let (mut needed, mut decoder) = (Arc::clone(&task.schema), None);
        if let Some(table) = shape.events {
            let schema = table.schema();
            let edited = origins.has_edits();
            let is_needed = |index: &usize| {
                let name = schema.field(*index).name();
                let identifies = *index == 0 || name == "trace_id";
                columns.contains(index) || shape.attribution.touches(name) || (edited && identifies)
            };
            let columns: Vec<usize> = (0..schema.fields().len()).filter(is_needed).collect();
            needed = Arc::new(schema.project(&columns)?);
            decoder = Some(Decoder::new(table, &columns, &shape.options));
        }
        let kept = shape.attribution.touches("record").then(StringBuilder::new);
        Ok(Self {
            schema: Arc::clone(&task.schema),
            tally: Tally::of(&task.context),
            remainders: Tally::of(&task.context).remainders(&shape.source),
            mapper: Mapper::new(&shape, &task.context)?,
            attributor: Attributor::new(&shape, &needed, &task.context)?,
            records: RawRecords { kept, latest: String::new() },
            sheet: None,
            spots: Vec::new(),
            faults: Faults::default(),
            counts: Counts::default(),
            skipped: Vec::new(),
            rejects: Vec::new(),
            needed,
            decoder,
            shape,
            origins,
        })
    }

    /// Rejects count too, so that a file of nothing else is still reported in bounded batches.
    pub fn len(&self) -> usize {
        self.spots.len().max(self.rejects.len())
    }

    pub fn wants_lines(&self) -> bool {
        self.decoder.is_some() && self.needed.index_of("line").is_ok()
    }

    /// Sends later records to a sheet, or with `None` to the decoder. Returns any rows that had to go first.
    pub fn use_layout(&mut self, layout: Option<Layout>, alone: bool) -> Result<Option<RecordBatch>> {
        if !alone && layout.as_ref() == self.sheet.as_ref().map(|sheet| &sheet.layout) {
            return Ok(None);
        }
        let earlier = (!self.spots.is_empty()).then(|| self.flush()).transpose()?;
        self.sheet = layout.map(|layout| Sheet::new(layout, &self.shape));
        Ok(earlier)
    }

    /// The decoder, if it reads `record` and needs the records before it to do so.
    pub fn lacking_context(&mut self, record: &str) -> Option<&mut Decoder> {
        self.decoder.as_mut().filter(|decoder| self.sheet.is_none() && decoder.needs_context(record))
    }

    /// Decodes a JSON record, whose outcome must then be accounted for.
    pub fn json(&mut self, record: &str, place: &Place, context: &mut Context) -> Result<Outcome, Fault> {
        self.records.offer(|| record);
        match (&mut self.sheet, &mut self.decoder) {
            (Some(sheet), _) => sheet.json(record),
            (None, Some(decoder)) => match remainder(&self.remainders, place.stream, place.position) {
                Some(items) => decoder.remainder(record, place, context, items),
                None => decoder.json(record, place, context),
            },
            (None, None) => Err("the record has no reader".into()),
        }
    }

    pub fn account(&mut self, spot: Spot, outcome: Result<Outcome, Fault>) -> io::Result<()> {
        match outcome {
            Ok(Outcome::Rows(rows)) => self.push(spot, rows),
            Ok(Outcome::Skipped(reason)) => match self.skipped.iter_mut().find(|known| known.0 == reason) {
                Some((_, count)) => *count += 1,
                None => self.skipped.push((reason, 1)),
            },
            Ok(Outcome::Partial(rows, Fault(cause), items)) => {
                self.push(spot, rows);
                self.withdraw(spot, cause)?;
                self.rejects.last_mut().into_iter().for_each(|reject| reject.items = Some(items.clone()));
            }
            Err(Fault(cause)) => self.withdraw(spot, cause)?,
        }
        self.counts.records += 1;
        Ok(())
    }

    /// The end of a file is no record, but it can complete a saved stream.
    pub fn account_end(&mut self, spot: Spot, outcome: Result<Outcome, Fault>) -> io::Result<()> {
        match outcome {
            Ok(Outcome::Rows(rows)) => self.push(spot, rows),
            other => self.account(spot, other)?,
        }
        Ok(())
    }

    fn push(&mut self, spot: Spot, rows: usize) {
        self.spots.extend(std::iter::repeat_n(spot, rows));
        if let Some(kept) = &mut self.records.kept {
            kept.append_value_n(&self.records.latest, rows);
        }
    }

    pub fn reject(&mut self, spot: Spot, cause: String) -> io::Result<()> {
        self.counts.records += 1;
        self.withdraw(spot, cause)
    }

    /// Rejects a record that has already been counted.
    fn withdraw(&mut self, spot: Spot, cause: String) -> io::Result<()> {
        let (origin, line) = (self.origins.origin(spot.extent).into_owned(), self.origins.line(spot)?);
        let stream = self.origins.stream(spot.extent);
        self.note(Notice { origin, line, stream, position: spot.position, cause });
        Ok(())
    }

    /// Lists a reject without counting its record.
    pub fn note(&mut self, Notice { origin, line, stream, position, cause }: Notice) {
        let (source, items) =
            (self.shape.source.clone(), remainder(&self.remainders, stream, position).cloned());
        self.rejects.push(Reject { source, origin, line, stream, position, cause, items });
    }

    /// The next batch of a Parquet file, finished.
    pub fn parquet(&mut self, file: &mut ParquetRows, extent: usize) -> Result<Option<RecordBatch>> {
        let Some(sheet) = &self.sheet else { return Ok(None) };
        let first = file.next_row();
        let spot = |row: u64| Spot { extent, start: 0, line: row + 1, position: row };
        let (mut faults, plain) = (Faults::default(), self.decoder.is_none());
        match file.next(sheet, (&self.needed, plain), self.records.kept.as_mut(), &mut faults) {
            None => Ok(None),
            Some(Err(cause)) => {
                self.reject(spot(first), cause).map_err(|error| self.origins.failed(extent, error))?;
                Ok(None)
            }
            Some(Ok(batch)) => {
                self.counts.records += batch.num_rows() as u64;
                self.spots.extend((first..file.next_row()).map(spot));
                self.finish(batch, faults).map(Some)
            }
        }
    }

    pub fn flush(&mut self) -> Result<RecordBatch> {
        let mut faults = std::mem::take(&mut self.faults);
        let batch = match (&mut self.sheet, &mut self.decoder) {
            _ if self.spots.is_empty() => None,
            (Some(sheet), _) => Some(sheet.flush(&mut faults)?),
            (None, decoder) => decoder.as_mut().map(Decoder::flush).transpose()?,
        };
        match batch {
            Some(batch) => self.finish(batch, faults),
            None => self.report(RecordBatch::new_empty(Arc::clone(&self.schema))),
        }
    }

    fn finish(&mut self, mut batch: RecordBatch, mut faults: Faults) -> Result<RecordBatch> {
        if batch.num_rows() != self.spots.len() {
            return Err(Error::Internal("a batch has rows that no record gave".into()));
        }
        if let (Some(sheet), Some(_)) = (&self.sheet, &self.decoder) {
            let mut columns = self.mapper.events(&batch, &sheet.spelling, &mut faults)?;
            for name in ["origin", "line", "stream", "position"] {
                if self.needed.index_of(name).is_ok() {
                    columns.insert(name.into(), self.origin_column(name)?);
                }
            }
            batch = assemble(&self.needed, batch.num_rows(), |name| columns.get(name).cloned())?;
        }
        if !self.attributor.is_empty() {
            let record = self.records.kept.as_mut().map(|kept| Arc::new(kept.finish()) as ArrayRef);
            let path = self.shape.attribution.touches("path").then(|| self.origin_column("origin"));
            batch = self.attributor.apply(&batch, record, path.transpose()?, &mut faults)?;
        }
        if self.origins.has_accounts() {
            let accounts: Vec<_> = self.spots.iter().map(|spot| self.origins.account(spot.extent)).collect();
            batch = super::stamp::apply(&batch, self.shape.events, &accounts)?;
        }
        let kept = self.sift(&batch, faults)?;
        let batch = assemble(&self.schema, batch.num_rows(), |name| batch.column_by_name(name).cloned())?;
        self.spots.clear();
        self.report(match kept {
            Some(kept) => filter_record_batch(&batch, &kept)?,
            None => batch,
        })
    }

    fn origin_column(&self, name: &str) -> Result<ArrayRef> {
        let origins = &self.origins;
        if name == "origin" {
            let paths = self.spots.iter().map(|spot| origins.origin(spot.extent));
            return Ok(Arc::new(StringViewArray::from_iter_values(paths)));
        }
        let values = self.spots.iter().map(|spot| match name {
            "line" => {
                origins.line(*spot).map(u64::cast_signed).map_err(|error| origins.failed(spot.extent, error))
            }
            "stream" => Ok(origins.stream(spot.extent)),
            _ => Ok(spot.position.cast_signed()),
        });
        Ok(Arc::new(Int64Array::from(values.collect::<Result<Vec<i64>>>()?)))
    }

    /// Rejects the records of faulty rows. Returns the rows to keep, unless that is all of them.
    fn sift(&mut self, batch: &RecordBatch, mut faults: Faults) -> Result<Option<BooleanArray>> {
        let edited = self.decoder.is_some() && self.origins.has_edits();
        if faults.0.is_empty() && !edited {
            return Ok(None);
        }
        let has_id = |row| {
            let ids = [batch.columns().first(), batch.column_by_name("trace_id")];
            ids.into_iter().flatten().any(|ids| ids.is_valid(row))
        };
        let spots = std::mem::take(&mut self.spots);
        let mut kept = Vec::with_capacity(spots.len());
        for record in spots.chunk_by(|a, b| a == b) {
            let (spot, rows) = (record[0], kept.len()..kept.len() + record.len());
            let mut cause = rows.clone().find_map(|row| faults.0.remove(&row));
            let repeated = edited && self.origins.may_repeat(spot);
            kept.extend(rows.clone().map(|row| cause.is_none() && (!repeated || has_id(row))));
            if kept[rows].contains(&false) {
                let cause = cause.take().unwrap_or_else(|| EDITED.into());
                self.withdraw(spot, cause).map_err(|error| self.origins.failed(spot.extent, error))?;
            }
        }
        Ok(Some(kept.into()))
    }

    fn report(&mut self, batch: RecordBatch) -> Result<RecordBatch> {
        let mut counts = std::mem::take(&mut self.counts);
        (counts.rows, counts.rejected) = (batch.num_rows() as u64, self.rejects.len() as u64);
        for (reason, count) in self.skipped.drain(..) {
            *counts.skipped.entry(reason.into()).or_default() += count;
        }
        self.tally.report(&self.shape.source, &counts, std::mem::take(&mut self.rejects))?;
        Ok(batch)
    }
}

fn remainder(remainders: &Option<Arc<Remainders>>, stream: i64, position: u64) -> Option<&Items> {
    remainders.as_ref()?.get(&(stream, position))
}

/// The batches that `next` gives, less the empty ones.
pub fn stream_of(
    schema: SchemaRef,
    next: impl FnMut() -> Result<Option<RecordBatch>> + Send + 'static,
) -> SendableRecordBatchStream {
    let batches = futures::stream::try_unfold(next, |mut next| async move {
        loop {
            // Reading never waits, so other tasks get their turn here.
            tokio::task::yield_now().await;
            match next()? {
                Some(batch) if batch.num_rows() == 0 => {}
                batch => return Ok::<_, DataFusionError>(batch.map(|batch| (batch, next))),
            }
        }
    });
    Box::pin(RecordBatchStreamAdapter::new(schema, batches))
}

/// A batch of `schema`, with nulls for the columns that `column` lacks.
pub fn assemble(
    schema: &SchemaRef,
    rows: usize,
    column: impl Fn(&str) -> Option<ArrayRef>,
) -> Result<RecordBatch> {
    let columns = schema.fields().iter().map(|field| {
        column(field.name()).unwrap_or_else(|| arrow::array::new_null_array(field.data_type(), rows))
    });
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(Arc::clone(schema), columns.collect(), &options)?)
}
