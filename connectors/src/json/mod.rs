//! JSON read in place: a validating [`Cursor`], and [`Json`] values that borrow from the text.

mod cursor;
mod strings;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::marker::PhantomData;
use std::ptr::NonNull;

pub(crate) use cursor::object_in_order;
pub use cursor::{Cursor, Step, Stop, as_member};

/// How deep arrays and objects may nest.
pub const MAX_DEPTH: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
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
///
/// It is a `&str` with its [`Kind`] in the low bits of the length. Two words travel in registers and
/// null is all zeros, which matters because every record starts as dozens of nulls.
#[derive(Clone, Copy, Default)]
pub struct Json<'a> {
    start: Option<NonNull<u8>>,
    length_and_kind: u64,
    text: PhantomData<&'a str>,
}

impl<'a> From<&'a str> for Json<'a> {
    fn from(body: &'a str) -> Self {
        Self::new(body, Kind::Text)
    }
}

impl<'a> From<Option<&'a str>> for Json<'a> {
    fn from(text: Option<&'a str>) -> Self {
        text.map_or(Self::NULL, Self::from)
    }
}

impl<'a> Json<'a> {
    pub const NULL: Self = Self { start: None, length_and_kind: 0, text: PhantomData };

    /// For a string, `body` is what stands between the quotes.
    #[inline(always)]
    fn new(body: &'a str, kind: Kind) -> Self {
        let length_and_kind = (body.len() as u64) << 8 | kind as u64;
        Self { start: Some(NonNull::from(body).cast()), length_and_kind, text: PhantomData }
    }

    pub fn parse(text: &'a str) -> Step<Self> {
        let mut cursor = Cursor::new(text);
        let value = cursor.value()?;
        cursor.finish().map(|()| value)
    }

    #[inline(always)]
    pub fn kind(self) -> Kind {
        match self.length_and_kind as u8 {
            1 => Kind::Text,
            2 => Kind::Escaped,
            3 => Kind::Number,
            4 => Kind::Boolean,
            5 => Kind::Array,
            6 => Kind::Object,
            _ => Kind::Null,
        }
    }

    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.length_and_kind == 0
    }

    #[inline(always)]
    pub fn is_string(self) -> bool {
        matches!(self.kind(), Kind::Text | Kind::Escaped)
    }

    /// Null or the empty string, which logs use alike.
    #[inline(always)]
    pub fn is_blank(self) -> bool {
        self.written().is_empty()
    }

    #[inline(always)]
    pub fn or(self, other: Self) -> Self {
        if self.is_blank() { other } else { self }
    }

    /// The text as written, without a string's quotes: enough to compare with a keyword.
    #[inline(always)]
    pub fn written(self) -> &'a str {
        let start = self.start.unwrap_or(NonNull::dangling()).as_ptr();
        // SAFETY: these are the parts of the `&'a str` given to `new`, or no bytes at all.
        unsafe {
            str::from_utf8_unchecked(std::slice::from_raw_parts(start, (self.length_and_kind >> 8) as usize))
        }
    }

    pub fn boolean(self) -> Option<bool> {
        ["false", "true"].iter().position(|word| self.written().eq_ignore_ascii_case(word)).map(|at| at == 1)
    }

    /// A string's content, or any other value as written.
    #[inline]
    pub fn text(self) -> Cow<'a, str> {
        if self.kind() == Kind::Escaped {
            strings::unescape(self.written()).into()
        } else {
            self.written().into()
        }
    }

    /// [`Self::text`] for many values in turn, which share one buffer.
    #[inline]
    pub fn text_in<'b>(self, buffer: &'b mut String) -> &'b str
    where
        'a: 'b,
    {
        if self.kind() != Kind::Escaped {
            return self.written();
        }
        buffer.clear();
        strings::unescape_into(self.written(), buffer);
        buffer
    }

    #[inline]
    pub fn filled(self) -> Option<Cow<'a, str>> {
        (!self.is_blank()).then(|| self.text())
    }

    /// The value as JSON text.
    pub fn source(self) -> Option<Cow<'a, str>> {
        match self.kind() {
            Kind::Null => None,
            Kind::Text | Kind::Escaped => Some(serde_json::Value::from(self.text()).to_string().into()),
            _ => Some(self.written().into()),
        }
    }

    /// Visits an object's members. Any other value has none.
    pub fn each_member(self, mut visit: impl FnMut(Self, Self)) {
        if self.kind() == Kind::Object {
            let read = Cursor::new(self.written())
                .members(|cursor, key| cursor.value().map(|value| visit(key, value)));
            debug_assert!(read.is_ok());
        }
    }

    /// An array's elements. Any other value has none.
    pub fn items(self) -> Vec<Self> {
        let mut items = Vec::new();
        if self.kind() == Kind::Array {
            let read =
                Cursor::new(self.written()).array(|cursor| cursor.value().map(|item| items.push(item)));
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
