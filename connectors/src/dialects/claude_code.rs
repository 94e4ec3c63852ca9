//! Claude Code's transcripts: a line per content block, each with the response's usage so far.

use weir_engine::events::EventTable;

use super::body::{self, Api};
use super::record::{Record, mark};
use super::rows::{Call, Labels, Rows, precedence};
use super::{Context, Fault, Outcome};

const DIALECT: &str = "claude_code";

pub fn recognises(line: &Record) -> bool {
    let has_session = !line.session.is_null();
    match line.kind.written() {
        "" => false,
        "assistant" | "user" if line.has(mark::MESSAGE) => true,
        "summary" | "file-history-snapshot" => !line.usage.is_reported(),
        "queue-operation" | "progress" => has_session,
        // The closing line of a headless run repeats the usage of all its calls.
        "result" => has_session && !line.whole.get("num_turns").is_null(),
        _ => {
            has_session
                && line.has(mark::TRANSCRIPT)
                && !line.has(mark::RESPONSE)
                && !line.usage.is_reported()
        }
    }
}

pub fn decode(
    line: &Record,
    message: &Record,
    context: &mut Context,
    rows: &mut Rows,
) -> Result<Outcome, Fault> {
    let labels = |rows: &Rows| {
        let time = rows.time(line.created.or(line.timestamp))?;
        Ok::<_, Fault>(Labels {
            time,
            account: line.account,
            project: line.project,
            session: line.session,
            ..Labels::default()
        })
    };
    if rows.wants(EventTable::ToolOutputs) {
        let labels = labels(rows)?;
        for block in message.content.items() {
            context.tools.follow(block, labels, DIALECT, rows);
        }
    }
    let is_response = line.kind.written() == "assistant" || message.usage.is_reported();
    if !is_response || !rows.wants(EventTable::ModelCalls) {
        return Ok(rows.outcome());
    }
    if message.model.written() == "<synthetic>" {
        return Ok(Outcome::Skipped("a synthetic message"));
    }
    let mut call = Call::new(DIALECT);
    call.labels = labels(rows)?;
    if line.has(mark::SIDECHAIN | mark::PROGRESS) {
        call.precedence = precedence::COPY;
    }
    body::decode(Api::Anthropic, message, &mut call, rows)
}
