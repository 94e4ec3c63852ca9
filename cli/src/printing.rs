//! Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::fs::Permissions;
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use indicatif::HumanCount;
use miette::{GraphicalReportHandler, GraphicalTheme, LabeledSpan, MietteDiagnostic, NamedSource};
use tempfile::TempPath;
use weir_engine::output::{Format, Writer};
use weir_engine::store::Count;
use weir_engine::{Counts, Diagnostic, Error, Finding, Problem, Result, Totals};

use crate::arguments::Rows;

const REJECTS_SHOWN: usize = 10;

pub fn line(text: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{text}").map_err(Error::at("standard output"))
}

/// Names from logs can hold escape sequences, which must not reach a terminal.
pub fn tame(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() && c != '\n' { c.escape_default().to_string() } else { c.into() })
        .collect()
}

pub fn note(text: impl Display) {
    // With standard error closed there is nobody to tell.
    writeln!(io::stderr(), "{}", tame(&text.to_string())).ok();
}

pub fn error(error: &Error) {
    match error {
        Error::Located(found) => {
            found.iter().for_each(diagnostic);
            if found.len() > 1 {
                note(format!("{} errors", found.len()));
            }
        }
        other => note(format!("error: {other}")),
    }
}

fn diagnostic(found: &Diagnostic) {
    if found.text.is_empty() {
        return note(found);
    }
    let message = format!("{}:{}:{}: {}", found.file, found.line, found.column, found.message);
    let word = found.text[found.offset..].find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(0);
    let mut report =
        MietteDiagnostic::new(tame(&message)).with_label(LabeledSpan::underline((found.offset, word)));
    report.help = found.help.as_deref().map(tame);
    let report =
        miette::Report::new(report).with_source_code(NamedSource::new(&found.file, found.text.to_string()));
    let mut text = String::new();
    let handler = GraphicalReportHandler::new_themed(GraphicalTheme::default())
        .with_wrap_lines(false)
        .with_context_lines(1);
    match handler.render_report(&mut text, report.as_ref()) {
        Ok(()) => drop(writeln!(io::stderr(), "{text}")),
        Err(_) => note(found),
    }
}

/// "1 call", "1,200 calls".
pub fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(number), if number == 1 { "" } else { "s" })
}

pub fn input(counts: &Counts) -> String {
    let reasons = counts.skipped.iter().filter(|(_, records)| **records > 0);
    let reasons: Vec<String> =
        reasons.map(|(reason, records)| format!("{} {reason}", HumanCount(*records))).collect();
    format!(
        "{} in, {} out, {} skipped{}, {} rejected",
        count(counts.records, "record"),
        count(counts.rows, "row"),
        HumanCount(counts.skipped.values().sum()),
        if reasons.is_empty() { String::new() } else { format!(" ({})", reasons.join("; ")) },
        HumanCount(counts.rejected),
    )
}

pub fn finding(found: &Count) -> String {
    let noun = if [Finding::LATE, Finding::REPEATED].contains(&&*found.label) { "row" } else { "call" };
    format!("{} {}", count(found.rows.unsigned_abs(), noun), found.label)
}

pub fn troubles(totals: &Totals) {
    totals.warnings.iter().for_each(|warning| note(format!("warning: {warning}")));
    for reject in totals.examples.iter().take(REJECTS_SHOWN) {
        note(format!("rejected {}:{}: {}", reject.origin, reject.line, reject.cause));
    }
    if let Some(more @ 1..) = totals.overall().rejected.checked_sub(REJECTS_SHOWN as u64) {
        note(format!("rejected {} more", HumanCount(more)));
    }
}

/// A file that takes its name only when it is whole, so a failure leaves the old one alone.
pub struct Draft {
    temporary: TempPath,
    path: PathBuf,
}

impl Draft {
    /// Standard output without a path.
    pub fn open(path: Option<&Path>) -> Result<(Box<dyn Write + Send>, Option<Self>)> {
        let Some(path) = path else { return Ok((Box::new(io::stdout()), None)) };
        if path.symlink_metadata().is_ok_and(|existing| !existing.is_file()) {
            return Ok((Box::new(std::fs::File::create(path).map_err(Error::at(path))?), None));
        }
        let mut builder = tempfile::Builder::new();
        let draft = builder.permissions(Permissions::from_mode(0o666)).tempfile_in(path.with_file_name("."));
        let (file, temporary) = draft.map_err(|error| Error::at(path)(error.kind().into()))?.into_parts();
        Ok((Box::new(file), Some(Self { temporary, path: path.to_owned() })))
    }

    pub fn publish(self) -> Result<()> {
        self.temporary.persist(&self.path).map_err(|failure| Error::at(&self.path)(failure.error))
    }
}

pub struct RowPrinter {
    writer: Writer,
    draft: Option<Draft>,
}

impl RowPrinter {
    pub fn new(rows: &Rows, schema: SchemaRef) -> Result<Self> {
        if rows.format()? == Format::Parquet && rows.output.is_none() && io::stdout().is_terminal() {
            return Err(Problem::new("Parquet is not for a terminal").help("add --output FILE").into());
        }
        let (destination, draft) = Draft::open(rows.output.as_deref())?;
        Ok(Self { writer: Writer::new(rows.format()?, schema, destination)?, draft })
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        crate::progress::hide();
        self.writer.write(batch)
    }

    pub fn finish(self) -> Result<()> {
        crate::progress::hide();
        self.writer.finish()?;
        self.draft.map_or(Ok(()), Draft::publish)
    }
}
