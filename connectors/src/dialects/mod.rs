//! What JSON records mean. Each is recognised on its own and decoded straight into Arrow columns.

mod anthropic;
mod batch;
mod batch_results;
mod body;
mod claude_code;
mod cloud_events;
mod codex;
mod columns;
mod gemini;
mod litellm;
mod names;
mod openai;
mod otlp;
mod own_rows;
mod panday;
mod record;
mod rows;
mod stream;
mod telemetry;
#[cfg(test)]
mod tests;
mod tokens;
mod tools;
mod unknown;
mod usage;
mod wrapped;

use std::sync::LazyLock;

use arrow::array::RecordBatch;
use memchr::memmem::Finder;
use serde::{Deserialize, Serialize};
use weir_engine::Items;
use weir_engine::events::EventTable;

use self::batch::Batch;
pub use self::names::id_scope;
pub use self::own_rows::{LEDGER, NOT_ONE_CALL, implied_members};
use self::record::{Record, mark};
use self::rows::{Rows, Settings};
use self::stream::{Event, Stream};
pub use self::telemetry::Signal;
pub use crate::json::MAX_DEPTH;
use crate::time::{TimeParser, TimeRules};

pub const MAX_RECORD_BYTES: usize = 64 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Options {
    /// Who serves the records that do not say.
    pub provider: Option<String>,
    pub times: TimeRules,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Place<'a> {
    pub origin: &'a str,
    pub line: Option<u64>,
    pub stream: i64,
    pub position: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// This many rows were appended. Most events of a saved stream append none.
    Rows(usize),
    Skipped(&'static str),
    /// Of a record's many spans or results, this many rows were appended and the rest were faulty.
    /// Count the rows, and reject those items with the fault.
    Partial(usize, Fault, Items),
}

/// Why a record cannot be used. It never quotes content.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault(pub String);

impl From<&str> for Fault {
    fn from(cause: &str) -> Self {
        Self(cause.into())
    }
}

/// What the earlier records of a stream say about later ones. Bounded, and cheap to clone.
#[derive(Clone, Default)]
pub struct Context {
    codex: codex::Session,
    panday: panday::Turn,
    tools: tools::Pending,
    /// Whether the stream has earlier records that were not seen.
    is_partial: bool,
}

const NO_CONTEXT: &str =
    "the record's session and model are in earlier records, which did not arrive with it";

impl Context {
    /// For a reader that cannot go back. A call that depends on what it missed is a fault.
    pub fn mid_stream() -> Self {
        Self { is_partial: true, ..Self::default() }
    }
}

/// Our spelling of a provider's name: `Bedrock` is `aws`.
pub fn provider_name(name: &str) -> Option<std::borrow::Cow<'_, str>> {
    names::provider(name.into())
}

/// Our spelling of a service tier. `None` is the standard one.
pub fn tier_name(name: &str) -> Option<std::borrow::Cow<'_, str>> {
    names::tier(name.into())
}

pub struct Decoder {
    settings: Settings,
    batch: Batch,
    stream: Option<Stream>,
}

impl Decoder {
    /// `columns` indexes `table.schema()`. Batches have exactly these, in this order.
    pub fn new(table: EventTable, columns: &[usize], options: &Options) -> Self {
        let provider = options.provider.as_deref().and_then(provider_name).map(Into::into);
        let settings = Settings { table, provider, times: TimeParser::new(&options.times) };
        Self { settings, batch: Batch::new(table, columns), stream: None }
    }

    /// Decodes one JSON value. A fault appends nothing and leaves the decoder usable.
    pub fn json(&mut self, record: &str, place: &Place, context: &mut Context) -> Result<Outcome, Fault> {
        decode(record, context, &mut Rows::new(&self.settings, Some(&mut self.batch), place))
    }

    /// The same, for a record whose spans or results were delivered before, other than `items`.
    pub fn remainder(
        &mut self,
        record: &str,
        place: &Place,
        context: &mut Context,
        items: &Items,
    ) -> Result<Outcome, Fault> {
        decode(record, context, &mut Rows::new(&self.settings, Some(&mut self.batch), place).only(items))
    }

    /// Whether this record's meaning may depend on earlier ones. A reader that starts in mid-stream
    /// asks until it is first true, then passes all earlier records to [`Self::observe`].
    pub fn needs_context(&self, record: &str) -> bool {
        static CALLS: LazyLock<[Finder; 2]> =
            LazyLock::new(|| ["\"total_token_usage\"", "\"assistant_message\""].map(Finder::new));
        static RESULTS: LazyLock<[Finder; 2]> =
            LazyLock::new(|| ["\"tool_result\"", "_call_output\""].map(Finder::new));
        let signs = match self.settings.table {
            EventTable::ModelCalls if !stands_alone(record) => &CALLS,
            EventTable::ToolOutputs => &RESULTS,
            _ => return false,
        };
        signs.iter().any(|sign| sign.find(record.as_bytes()).is_some())
    }

    /// Updates `context` as [`Self::json`] would, and appends nothing.
    pub fn observe(&mut self, record: &str, context: &mut Context) {
        // Whoever decodes this record reports its fault.
        let _ = decode(record, context, &mut Rows::new(&self.settings, None, &Place::default()));
    }

    /// Takes the next JSON payload of a saved stream. Rows appear when a stream ends or the next
    /// begins, and are placed at their stream's first event.
    pub fn stream_event(
        &mut self,
        event_type: Option<&str>,
        data: &str,
        place: &Place,
    ) -> Result<Outcome, Fault> {
        check_size(data)?;
        let (mut outer, mut inner) = (Record::default(), Record::default());
        outer.parse(data, Some(&mut inner))?;
        let Some(event) = Event::of(event_type, &outer, &inner) else {
            return match (&self.stream, event_type) {
                // Bedrock's InvokeModel wraps the model's own events in base64.
                (_, Some("chunk")) if let Some(text) = stream::unwrap_chunk(outer.whole) => {
                    self.stream_event(None, &text, place)
                }
                (Some(_), _) if !outer.usage.is_reported() => Ok(Outcome::Rows(0)),
                _ => unknown::decode(outer.whole, &Rows::new(&self.settings, None, place)),
            };
        };
        let mut ended = Ok(Outcome::Rows(0));
        if self.stream.as_ref().is_none_or(|stream| !stream.continues_with(&event)) {
            if !event.can_start() {
                return ended;
            }
            ended = self.stream_end();
        }
        let stream = self.stream.get_or_insert_with(|| Stream::new(&event, place));
        stream.absorb(&event);
        // One outcome cannot tell of two streams; the next event or the end of the file closes this one.
        if stream.is_over && ended == Ok(Outcome::Rows(0)) { self.stream_end() } else { ended }
    }

    /// Ends the saved stream in progress, if there is one, and appends its row.
    pub fn stream_end(&mut self) -> Result<Outcome, Fault> {
        self.stream
            .take()
            .map_or(Ok(Outcome::Rows(0)), |stream| stream.finish(&self.settings, &mut self.batch))
    }

    pub fn rows(&self) -> usize {
        self.batch.rows
    }

    pub fn flush(&mut self) -> weir_engine::Result<RecordBatch> {
        self.batch.flush()
    }
}

/// Whether this event of a saved stream is the last of its call.
pub fn ends_call(event_type: Option<&str>, data: &str) -> bool {
    let (mut outer, mut inner) = (Record::default(), Record::default());
    if outer.parse(data, Some(&mut inner)).is_err() {
        return false;
    }
    match (Event::of(event_type, &outer, &inner), event_type) {
        (Some(event), _) => event.ends_call(),
        (None, Some("chunk")) => stream::unwrap_chunk(outer.whole).is_some_and(|text| ends_call(None, &text)),
        (None, _) => false,
    }
}

/// Whether the first key is one that neither Codex nor Panday writes beside a call.
fn stands_alone(record: &str) -> bool {
    let keys = [
        "parentUuid\"",
        "id\"",
        "event_time\"",
        "account\"",
        "choices\"",
        "request\"",
        "response\"",
        "model\"",
    ];
    record.strip_prefix("{\"").is_some_and(|rest| keys.iter().any(|key| rest.starts_with(key)))
}

fn check_size(text: &str) -> Result<(), Fault> {
    if text.len() > MAX_RECORD_BYTES {
        return Err(Fault(format!("the record is larger than the limit of {} MiB", MAX_RECORD_BYTES >> 20)));
    }
    Ok(())
}

fn decode(text: &str, context: &mut Context, rows: &mut Rows) -> Result<Outcome, Fault> {
    check_size(text)?;
    let (mut outer, mut inner) = (Record::default(), Record::default());
    outer.parse(text, Some(&mut inner))?;
    if let Some(signal) = Signal::of(rows.settings.table) {
        telemetry::decode(signal, outer.whole, rows)
    } else if outer.has(mark::CLOUD_EVENT) {
        cloud_events::decode(&outer, rows)
    } else if outer.has(mark::OWN_ROW)
        && let Some(outcome) = own_rows::decode(&outer, rows)
    {
        outcome
    } else if claude_code::recognises(&outer) {
        claude_code::decode(&outer, &inner, context, rows)
    } else if codex::recognises(&outer) {
        codex::decode(&outer, context, rows)
    } else if outer.has(mark::SEQUENCE) && panday::recognises(&outer) {
        panday::decode(&outer, context, rows)
    } else if outer.has(mark::LITELLM) && litellm::recognises(&outer) {
        litellm::decode(&outer, rows)
    } else if outer.has(mark::SPANS)
        && let Some(outcome) = otlp::decode(outer.whole, rows)
    {
        outcome
    } else if outer.has(mark::BATCH_LINE)
        && !(outer.usage.is_reported() || inner.usage.is_reported())
        && let Some(outcome) = batch_results::line(outer.whole, rows)
    {
        outcome
    } else if (outer.has(mark::BATCH_LIST) || inner.has(mark::BATCH_LIST))
        && let Some(outcome) = batch_results::list(outer.whole, rows)
    {
        outcome
    } else {
        wrapped::decode(&outer, &inner, rows)
    }
}
