//! Names and text in ClickHouse's SQL.

use std::fmt::{self, Write};

pub fn text(value: &str) -> String {
    quote(value, '\'')
}

pub fn name(value: &str) -> String {
    quote(value, '`')
}

pub fn names<'a>(values: impl IntoIterator<Item = &'a String>) -> String {
    Vec::from_iter(values.into_iter().map(|value| name(value))).join(", ")
}

fn quote(value: &str, mark: char) -> String {
    let mut quoted = String::from(mark);
    for character in value.chars() {
        match character {
            '\0'..' ' => drop(write!(quoted, "\\x{:02x}", u32::from(character))),
            _ if character == '\\' || character == mark => quoted.extend(['\\', character]),
            _ => quoted.push(character),
        }
    }
    quoted.push(mark);
    quoted
}

/// The name that `written` starts with, quoted or not, and what follows it.
pub fn leading_name(written: &str) -> (String, &str) {
    let Some(quoted) = written.strip_prefix('`') else {
        let end = written.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(written.len());
        return (written[..end].to_owned(), &written[end..]);
    };
    let (mut name, mut characters) = (String::new(), quoted.chars());
    while let Some(character) = characters.next() {
        match character {
            '`' => break,
            '\\' => name.extend(characters.next().map(|escaped| match escaped {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                other => other,
            })),
            other => name.push(other),
        }
    }
    (name, characters.as_str())
}

/// Splits at the commas that are outside quotes and brackets.
pub fn items(list: &str) -> Vec<&str> {
    let (mut items, mut start, mut depth, mut mark, mut is_escaped) = (Vec::new(), 0, 0, None, false);
    for (at, byte) in list.bytes().enumerate() {
        match (byte, mark) {
            _ if is_escaped => is_escaped = false,
            (b'\\', _) => is_escaped = true,
            (_, Some(open)) => mark = (byte != open).then_some(open),
            (b'\'' | b'`', None) => mark = Some(byte),
            (b'(', None) => depth += 1,
            (b')', None) => depth -= 1,
            (b',', None) if depth == 0 => {
                items.push(list[start..at].trim());
                start = at + 1;
            }
            _ => {}
        }
    }
    items.extend(Some(list[start..].trim()).filter(|last| !last.is_empty()));
    items
}

#[derive(Debug, Clone)]
pub struct TableName {
    pub database: Option<String>,
    pub table: String,
}

impl TableName {
    /// Reads `table` or `database.table`.
    pub fn parse(written: &str) -> Self {
        match written.split_once('.') {
            Some((database, table)) => Self { database: Some(database.to_owned()), table: table.to_owned() },
            None => Self { database: None, table: written.to_owned() },
        }
    }

    pub fn sql(&self) -> String {
        Vec::from_iter(self.database.iter().chain([&self.table]).map(|part| name(part))).join(".")
    }

    /// The condition that finds it in `system.tables`, `system.columns` or `system.parts`.
    pub fn in_system(&self) -> String {
        let database = self.database.as_deref().map_or_else(|| "currentDatabase()".to_owned(), text);
        format!("database = {database} AND table = {}", text(&self.table))
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.database.iter().try_for_each(|database| write!(f, "{database}."))?;
        f.write_str(&self.table)
    }
}
