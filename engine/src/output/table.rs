//! Aligned columns for people, laid out a page at a time so that memory stays bounded.

use std::iter::repeat_n;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use unicode_width::UnicodeWidthStr;

use super::text::for_each_text;
use crate::Result;

const PAGE_ROWS: usize = 10_000;
const PAGE_BYTES: usize = 8 << 20;
/// A longer value is written whole and pushes its own row out of line, rather than widening all.
const MAX_WIDTH: usize = 80;
const GAP: usize = 2;
const NULL: &str = "NULL";

pub(super) struct Table {
    columns: Vec<Column>,
    rows: usize,
    bytes: usize,
    /// The widths under the last header. They only grow, and a change brings a new header.
    headed: Option<Vec<usize>>,
}

struct Column {
    name: String,
    numeric: bool,
    cells: Vec<String>,
    /// The widest text, or the most digits before a number's point.
    before_point: usize,
    /// The most characters from a number's point on.
    from_point: usize,
}

impl Table {
    pub(super) fn new(schema: &Schema) -> Self {
        let columns = schema.fields().iter().map(|field| Column {
            name: visible(field.name()),
            numeric: field.data_type().is_numeric(),
            cells: Vec::new(),
            before_point: 0,
            from_point: 0,
        });
        Self { columns: columns.collect(), rows: 0, bytes: 0, headed: None }
    }

    /// Takes rows, and returns a page when one is full.
    pub(super) fn push(&mut self, batch: &RecordBatch) -> Result<String> {
        for (column, values) in self.columns.iter_mut().zip(batch.columns()) {
            for_each_text(values, |text| {
                let cell = visible(text.unwrap_or(NULL));
                self.bytes += cell.len();
                column.push(cell);
            })?;
        }
        self.rows += batch.num_rows();
        Ok(if self.rows >= PAGE_ROWS || self.bytes >= PAGE_BYTES { self.page() } else { String::new() })
    }

    /// Lays out the rows held so far.
    pub(super) fn page(&mut self) -> String {
        let mut page = String::new();
        if self.columns.is_empty() {
            return page;
        }
        let widths: Vec<usize> = self.columns.iter().map(Column::width).collect();
        let columns = || self.columns.iter().zip(widths.iter().copied());
        if self.headed.as_ref() != Some(&widths) {
            page.extend(self.headed.as_ref().map(|_| '\n'));
            let rules: Vec<String> = widths.iter().map(|width| "-".repeat(*width)).collect();
            line(&mut page, columns().map(|(column, width)| column.place(&column.name, width, 0)));
            line(&mut page, rules.iter().map(|rule| (0, rule.as_str(), 0)));
        }
        for row in 0..self.rows {
            line(&mut page, columns().map(|(column, width)| column.place_cell(row, width)));
        }
        self.headed = Some(widths);
        self.columns.iter_mut().for_each(|column| column.cells.clear());
        (self.rows, self.bytes) = (0, 0);
        page
    }
}

impl Column {
    fn push(&mut self, cell: String) {
        let from_point = self.fraction_width(&cell);
        self.from_point = self.from_point.max(from_point);
        self.before_point = self.before_point.max((cell.width() - from_point).min(MAX_WIDTH));
        self.cells.push(cell);
    }

    fn fraction_width(&self, cell: &str) -> usize {
        if self.numeric { cell.find('.').map_or(0, |point| cell.len() - point) } else { 0 }
    }

    fn width(&self) -> usize {
        (self.before_point + self.from_point).max(self.name.width())
    }

    fn place_cell(&self, row: usize, width: usize) -> Placed<'_> {
        let cell = &self.cells[row];
        self.place(cell, width, self.from_point - self.fraction_width(cell))
    }

    fn place<'a>(&self, text: &'a str, width: usize, short_of_edge: usize) -> Placed<'a> {
        let spare = width.saturating_sub(text.width());
        let after = if self.numeric { short_of_edge.min(spare) } else { spare };
        (spare - after, text, after)
    }
}

/// A text with the number of spaces before and after it.
type Placed<'a> = (usize, &'a str, usize);

fn line<'a>(page: &mut String, cells: impl Iterator<Item = Placed<'a>>) {
    let mut owed = 0;
    for (before, text, after) in cells {
        page.extend(repeat_n(' ', owed + before));
        page.push_str(text);
        owed = after + GAP;
    }
    page.push('\n');
}

/// Escapes whatever would break a line, command the terminal, or reorder the text around it.
fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}
