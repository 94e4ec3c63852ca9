//! CSV rows. Split here, not by a library, so that an unclosed quote spoils one line and no more.

use std::borrow::Cow;
use std::io;
use std::ops::Range;

use memchr::{memchr, memchr2, memchr3};

use super::{BOM, Body, Frame, Start, TOO_LARGE, UNFINISHED, broken_line, pass_empty_lines};
use crate::dialects::MAX_RECORD_BYTES;
use crate::file::flat::numbers::Style;
use crate::file::input::{Input, Writing};
use crate::file::window::Window;

const SAMPLE_BYTES: usize = 256 << 10;
const SAMPLE_ROWS: usize = 200;
const NO_LINE_END: &str =
    "the last row has no line end, so it may be unfinished; a run without `--follow` reads it";
/// A quote that is still open after this much is taken for a mistake, so that later rows do not wait for it.
const LONGEST_AWAITED: usize = 1 << 20;
const BAD_QUOTES: &str = "a quoted cell is not closed, or text follows its closing quote";
const WRONG_WIDTH: &str = "the row has more or fewer cells than the header; is a separator unquoted?";

pub struct Csv {
    separator: u8,
    /// As written. A column without a name has an empty one.
    header: Vec<String>,
    header_position: u64,
    pub style: Style,
    cells: Vec<Cell>,
}

#[derive(Clone)]
struct Cell {
    range: Range<usize>,
    quoted: bool,
}

impl Cell {
    fn text<'a>(&self, row: &'a str) -> Cow<'a, str> {
        match &row[self.range.clone()] {
            text if !self.quoted => text.trim().into(),
            text if text.contains('"') => text.replace("\"\"", "\"").into(),
            text => text.into(),
        }
    }
}

enum Split {
    Row(usize),
    /// The bytes ran out outside quotes.
    Unterminated,
    InQuotes,
    Malformed,
}

fn split(bytes: &[u8], separator: u8, cells: &mut Vec<Cell>) -> Split {
    let past_spaces =
        |at: usize| at + bytes[at..].iter().take_while(|&&b| b == b' ' && b != separator).count();
    cells.clear();
    let mut at = 0;
    loop {
        at = past_spaces(at);
        if bytes.get(at) == Some(&b'"') {
            let mut close = at + 1;
            loop {
                let Some(found) = memchr(b'"', &bytes[close..]) else { return Split::InQuotes };
                close += found;
                if bytes.get(close + 1) != Some(&b'"') {
                    break;
                }
                close += 2;
            }
            cells.push(Cell { range: at + 1..close, quoted: true });
            at = past_spaces(close + 1);
        } else {
            let end = memchr3(separator, b'\n', b'\r', &bytes[at..]).map_or(bytes.len(), |found| at + found);
            cells.push(Cell { range: at..end, quoted: false });
            at = end;
        }
        match bytes.get(at) {
            None => return Split::Unterminated,
            Some(b'\n' | b'\r') => return Split::Row(at),
            Some(&byte) if byte == separator => at += 1,
            Some(_) => return Split::Malformed,
        }
    }
}

struct SampleRow {
    position: usize,
    /// Without the empty ones at the end.
    cells: Vec<String>,
}

fn sample(bytes: &[u8], separator: u8) -> Vec<SampleRow> {
    let (mut rows, mut cells) = (Vec::new(), Vec::new());
    let mut position = if bytes.starts_with(BOM) { BOM.len() } else { 0 };
    while position < bytes.len() && rows.len() < SAMPLE_ROWS {
        let rest = &bytes[position..];
        let length = match split(rest, separator, &mut cells) {
            Split::Row(length) => length,
            Split::Unterminated => rest.len(),
            Split::InQuotes | Split::Malformed => {
                cells.clear();
                memchr2(b'\n', b'\r', rest).unwrap_or(rest.len())
            }
        };
        let text = |cell: &Cell| {
            let text = String::from_utf8_lossy(&rest[cell.range.clone()]);
            Cell { range: 0..text.len(), quoted: cell.quoted }.text(&text).trim().to_owned()
        };
        let mut cells: Vec<String> = cells.iter().map(text).collect();
        while cells.pop_if(|cell| cell.is_empty()).is_some() {}
        let is_hint = rows.is_empty() && rest.starts_with(b"sep=");
        if !cells.is_empty() && !is_hint {
            rows.push(SampleRow { position, cells });
        }
        position += length + 1;
    }
    rows
}

/// The commonest number of cells, and how many rows have it.
fn usual_width(rows: &[SampleRow]) -> (usize, usize) {
    let mut widths: Vec<usize> = rows.iter().map(|row| row.cells.len()).collect();
    widths.sort_unstable();
    widths.chunk_by(|a, b| a == b).max_by_key(|run| run.len()).map_or((0, 0), |run| (run[0], run.len()))
}

/// Titles and notes above the header are narrower than the table.
fn header(rows: &[SampleRow]) -> Option<&SampleRow> {
    let (width, _) = usual_width(rows);
    let first = rows.iter().position(|row| row.cells.len() >= width)?;
    let numbers = rows[first].cells.iter().filter(|cell| cell.parse::<f64>().is_ok()).count();
    match first.checked_sub(1).map(|above| &rows[above]) {
        // That row is data, so the header is the one above it, and is short of names.
        Some(above) if numbers > 0 && (above.cells.len() > 1 || numbers == width) => Some(above),
        _ => Some(&rows[first]),
    }
}

impl Csv {
    pub fn sniff(input: &Input, separator: Option<u8>) -> io::Result<Self> {
        let mut bytes = input.start(SAMPLE_BYTES)?;
        if input.writing == Writing::Active {
            bytes.truncate(memchr::memrchr2(b'\n', b'\r', &bytes).map_or(bytes.len(), |end| end + 1));
        }
        let stated = match bytes.strip_prefix(BOM).unwrap_or(&bytes) {
            [b's', b'e', b'p', b'=', stated, b'\r' | b'\n', ..] if stated.is_ascii() => Some(*stated),
            _ => None,
        };
        // The last of equals wins.
        let candidates = separator.or(stated).map_or(b"|\t;,".to_vec(), |known| vec![known]);
        let samples = candidates.into_iter().map(|separator| (separator, sample(&bytes, separator)));
        let best = samples.max_by_key(|(_, rows)| {
            let width = header(rows).map_or(0, |header| header.cells.len());
            let fitting = rows.iter().filter(|row| (2..=width).contains(&row.cells.len()));
            (fitting.count(), if width > 1 { width } else { 0 })
        });
        let (separator, rows) = best.unwrap_or((b',', Vec::new()));
        let (header, position) =
            header(&rows).map_or((Vec::new(), 0), |row| (row.cells.clone(), row.position));
        let body = rows.iter().filter(|row| row.position > position).flat_map(|row| &row.cells);
        let style = Style::of(separator, body.map(String::as_str));
        Ok(Self { separator, header, header_position: position as u64, style, cells: Vec::new() })
    }

    /// A distinct name for every column.
    pub fn names(&self) -> Vec<String> {
        let mut names = indexmap::IndexSet::new();
        for (index, written) in self.header.iter().enumerate() {
            let mut name = if written.is_empty() { format!("column_{}", index + 1) } else { written.clone() };
            while !names.insert(name.clone()) {
                name = format!("{name}_{}", index + 1);
            }
        }
        names.into_iter().collect()
    }

    /// A cell of the latest row, whose text is `row`. An empty one is `None`.
    pub fn cell<'a>(&self, row: &'a str, index: usize) -> Option<Cow<'a, str>> {
        self.cells.get(index).map(|cell| cell.text(row)).filter(|text| !text.is_empty())
    }

    /// Whether the latest row is a spreadsheet's sum of the others.
    ///
    /// Where the label alone could be data, the row must also leave a cell empty.
    pub fn is_total(&self, row: &str, label_suffices: bool) -> bool {
        let mut cells = (0..self.header.len()).map(|index| self.cell(row, index));
        let is_label = |cell: Cow<str>| {
            let word = cell.trim_end_matches(':');
            ["total", "totals", "grand total", "subtotal"]
                .iter()
                .any(|label| word.eq_ignore_ascii_case(label))
        };
        cells.clone().flatten().next().is_some_and(is_label)
            && (label_suffices || cells.any(|cell| cell.is_none()))
    }

    pub fn next(&mut self, window: &mut Window) -> io::Result<Option<Frame>> {
        while pass_empty_lines(window)? {
            let start = Start::here(window);
            let mut found = split(window.bytes(), self.separator, &mut self.cells);
            while matches!(found, Split::Unterminated | Split::InQuotes)
                && window.bytes().len() <= MAX_RECORD_BYTES
                && window.fill()?
            {
                found = split(window.bytes(), self.separator, &mut self.cells);
            }
            let bytes = window.bytes();
            let length = if let Split::Row(length) = found { length } else { bytes.len() };
            let waits = match (&found, window.writing) {
                (Split::InQuotes, writing) if writing == Writing::Active || window.damaged => {
                    length <= LONGEST_AWAITED
                }
                (Split::Unterminated, Writing::Active | Writing::Quiet) => length <= MAX_RECORD_BYTES,
                _ => false,
            };
            if waits {
                window.pass(length);
                return Ok(start.frame(window, Body::Unfinished(NO_LINE_END)));
            }
            let body = match found {
                _ if start.position < self.header_position => Body::Skipped("title row"),
                Split::Malformed => Body::Broken(BAD_QUOTES),
                _ if length > MAX_RECORD_BYTES => return broken_line(window, start, TOO_LARGE),
                Split::InQuotes => Body::Broken(BAD_QUOTES),
                Split::Unterminated if window.damaged => Body::Broken(UNFINISHED),
                Split::Row(_) | Split::Unterminated => self.judge(&bytes[..length]),
            };
            if start.position == self.header_position {
                window.pass(length);
                continue;
            }
            // A bad row may have swallowed good ones, so only its first line is given up.
            let (length, body) = match (body, memchr2(b'\n', b'\r', bytes)) {
                (Body::Record, _) => (length, body),
                (_, Some(line)) => (line, body),
                (Body::Broken(cause), None) => return broken_line(window, start, cause),
                (_, None) => (length, body),
            };
            window.pass(length);
            return Ok(start.frame(window, body));
        }
        Ok(None)
    }

    fn judge(&self, row: &[u8]) -> Body {
        let cells = || self.cells.iter().map(|cell| row[cell.range.clone()].trim_ascii());
        let width = self.header.len();
        if cells().all(<[u8]>::is_empty) {
            Body::Skipped("empty row")
        } else if self.cells.len() < width || cells().skip(width).any(|cell| !cell.is_empty()) {
            Body::Broken(WRONG_WIDTH)
        } else if cells().zip(&self.header).all(|(cell, name)| cell == name.as_bytes()) {
            Body::Skipped("repeated header")
        } else {
            Body::Record
        }
    }
}
