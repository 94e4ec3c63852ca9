//! JSON read in place: a validating [`Cursor`], and [`Json`] values that borrow from the text.

mod cursor;
mod strings;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

pub use cursor::{Cursor, Step};

/// How deep arrays and objects may nest.
pub const MAX_DEPTH: usize = 128;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Kind {
    #[default]
    Null,
    Text,
    /// A string with escapes still in it.
    Escaped,
    Number,
    Boolean,
    Array,
    Object,
}

/// A valid value, not yet interpreted. A missing one is null.
#[derive(Debug, Clone, Copy, Default)]
pub struct Json<'a> {
    /// The value's text; for a string, what stands between the quotes.
    body: &'a str,
    kind: Kind,
}

impl<'a> From<&'a str> for Json<'a> {
    fn from(body: &'a str) -> Self {
        Self { body, kind: Kind::Text }
    }
}

impl<'a> From<Option<&'a str>> for Json<'a> {
    fn from(text: Option<&'a str>) -> Self {
        text.map_or(Self::NULL, Self::from)
    }
}

impl<'a> Json<'a> {
    pub const NULL: Self = Self { body: "", kind: Kind::Null };

    pub fn parse(text: &'a str) -> Step<Self> {
        let mut cursor = Cursor::new(text);
        let value = cursor.value()?;
        cursor.finish().map(|()| value)
    }

    pub fn kind(self) -> Kind {
        self.kind
    }

    pub fn is_null(self) -> bool {
        self.kind == Kind::Null
    }

    pub fn is_string(self) -> bool {
        matches!(self.kind, Kind::Text | Kind::Escaped)
    }

    /// Null or the empty string, which logs use alike.
    pub fn is_blank(self) -> bool {
        self.body.is_empty()
    }

    pub fn or(self, other: Self) -> Self {
        if self.is_blank() { other } else { self }
    }

    /// The text as written, without a string's quotes: enough to compare with a keyword.
    pub fn written(self) -> &'a str {
        self.body
    }

    pub fn boolean(self) -> Option<bool> {
        ["false", "true"].iter().position(|word| self.body.eq_ignore_ascii_case(word)).map(|at| at == 1)
    }

    /// A string's content, or any other value as written.
    #[inline]
    pub fn text(self) -> Cow<'a, str> {
        if self.kind == Kind::Escaped { strings::unescape(self.body).into() } else { self.body.into() }
    }

    #[inline]
    pub fn filled(self) -> Option<Cow<'a, str>> {
        (!self.is_blank()).then(|| self.text())
    }

    /// The value as JSON text.
    pub fn source(self) -> Option<Cow<'a, str>> {
        match self.kind {
            Kind::Null => None,
            Kind::Text | Kind::Escaped => Some(serde_json::Value::from(self.text()).to_string().into()),
            _ => Some(self.body.into()),
        }
    }

    /// Visits an object's members. Any other value has none.
    pub fn each_member(self, mut visit: impl FnMut(Self, Self)) {
        if self.kind == Kind::Object {
            let read =
                Cursor::new(self.body).members(|cursor, key| cursor.value().map(|value| visit(key, value)));
            debug_assert!(read.is_ok());
        }
    }

    /// An array's elements. Any other value has none.
    pub fn items(self) -> Vec<Self> {
        let mut items = Vec::new();
        if self.kind == Kind::Array {
            let read = Cursor::new(self.body).array(|cursor| cursor.value().map(|item| items.push(item)));
            debug_assert!(read.is_ok());
        }
        items
    }

    /// Several members of an object, in one pass.
    pub fn fields<const N: usize>(self, names: [&str; N]) -> [Self; N] {
        let mut found = [Self::NULL; N];
        self.each_member(|key, value| {
            let key = key.text();
            if let Some(index) = names.iter().position(|name| *name == key) {
                found[index] = value;
            }
        });
        found
    }

    pub fn get(self, name: &str) -> Self {
        let [value] = self.fields([name]);
        value
    }
}
