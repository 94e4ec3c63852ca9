//! Serde over the YAML tree, keeping positions. A scalar is read as whatever its field wants,
//! so a decimal's digits arrive untouched and a parameter can fill a number.

use std::fmt;
use std::path::Path;

use serde::de::value::MapDeserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};

use super::tree::{Document, Node, Value};
use crate::{Diagnostic, Problem};

const MAX_MISTAKES: usize = 50;
pub(super) const SECRET_IN_PLACE: &str = "a secret cannot be written in this file";

/// Serde stops at its first error, so each faulty key is dropped and the rest is tried again.
pub(super) fn parse<T: DeserializeOwned>(
    document: &Document,
    node: &Node,
    found: &mut Vec<Diagnostic>,
) -> Option<T> {
    let mut node = node.clone();
    for attempt in 0..MAX_MISTAKES {
        let mistake = match T::deserialize(Reader { node: &node, folder: &document.folder }) {
            Ok(value) => return Some(value),
            Err(mistake) => mistake,
        };
        // After a drop, a missing key is most likely the one that was misspelt or dropped.
        if !(mistake.missing && attempt > 0) {
            found.push(document.at(mistake.offset.unwrap_or(node.offset), *mistake.problem));
        }
        if !mistake.key_offset.is_some_and(|key| drop_key(&mut node, key)) {
            break;
        }
    }
    None
}

fn drop_key(node: &mut Node, offset: usize) -> bool {
    match &mut node.value {
        Value::Scalar(_) => false,
        Value::List(items) => items.iter_mut().any(|item| drop_key(item, offset)),
        Value::Map(entries) => match entries.iter().position(|(key, _)| key.offset == offset) {
            Some(index) => {
                entries.remove(index);
                true
            }
            None => entries.iter_mut().any(|(_, value)| drop_key(value, offset)),
        },
    }
}

#[derive(Debug)]
struct Mistake {
    problem: Box<Problem>,
    offset: Option<usize>,
    /// The innermost key above the mistake.
    key_offset: Option<usize>,
    missing: bool,
}

impl Mistake {
    fn new(problem: Problem) -> Self {
        Self { problem: Box::new(problem), offset: None, key_offset: None, missing: false }
    }

    fn near(mut self, node: &Node, key: Option<&Node>) -> Self {
        self.offset = self.offset.or(Some(node.offset));
        self.key_offset = self.key_offset.or(key.map(|key| key.offset));
        self
    }
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.problem.fmt(f)
    }
}

impl std::error::Error for Mistake {}

impl de::Error for Mistake {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::new(Problem::new(message.to_string()))
    }

    fn unknown_field(key: &str, known: &'static [&'static str]) -> Self {
        Self::new(Problem::new(format!("unknown key `{key}`")).help("remove it").suggest(key, known))
    }

    fn unknown_variant(value: &str, known: &'static [&'static str]) -> Self {
        Self::new(Problem::new(format!("unknown value `{value}`")).suggest(value, known))
    }

    fn missing_field(key: &'static str) -> Self {
        let problem = Problem::new(format!("`{key}` is missing")).help(format!("add `{key}: …`"));
        Self { missing: true, ..Self::new(problem) }
    }
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    node: &'a Node,
    folder: &'a Path,
}

impl<'a> Reader<'a> {
    fn wanted(self, what: &str) -> Mistake {
        let found = match &self.node.value {
            _ if self.node.is_null() => "nothing".to_owned(),
            Value::Scalar(scalar) => format!("`{}`", scalar.text),
            Value::List(_) => "a list".to_owned(),
            Value::Map(_) => "a mapping".to_owned(),
        };
        Mistake::new(
            Problem::new(format!("expected {what}, found {found}")).help(format!("write {what} here")),
        )
    }

    fn text(self, what: &str) -> Result<&'a str, Mistake> {
        self.node.text().filter(|_| !self.node.is_null()).ok_or_else(|| self.wanted(what))
    }

    fn parsed<T: std::str::FromStr>(self, what: &str) -> Result<T, Mistake> {
        self.text(what)?.to_ascii_lowercase().parse().map_err(|_| self.wanted(what))
    }

    fn items(self, items: &'a [Node]) -> Items<'a> {
        Items { items: items.iter(), folder: self.folder }
    }
}

macro_rules! parse_as {
    ($what:literal, $visit:ident: $($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
            visitor.$visit(self.parsed($what)?)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for Reader<'_> {
    type Error = Mistake;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        let scalar = match &self.node.value {
            _ if self.node.is_null() => return visitor.visit_unit(),
            Value::List(_) => return self.deserialize_seq(visitor),
            Value::Map(_) => return self.deserialize_map(visitor),
            Value::Scalar(scalar) => scalar,
        };
        match serde_json::from_str(&scalar.text).ok().filter(|_| scalar.plain) {
            Some(value @ (serde_json::Value::Bool(_) | serde_json::Value::Number(_))) => {
                value.deserialize_any(visitor).map_err(de::Error::custom)
            }
            _ => visitor.visit_str(&scalar.text),
        }
    }

    parse_as!("true or false", visit_bool: deserialize_bool);
    parse_as!("a whole number", visit_i64: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64);
    parse_as!("a whole number from 0 up", visit_u64: deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);
    parse_as!("a number", visit_f64: deserialize_f32 deserialize_f64);

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        visitor.visit_str(self.text("text")?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        self.deserialize_str(visitor)
    }

    fn deserialize_char<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        self.deserialize_str(visitor)
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        match self.node.is_null() {
            true => visitor.visit_none(),
            false => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Mistake> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        visitor.visit_seq(match &self.node.value {
            Value::List(items) => self.items(items),
            _ if self.node.is_null() => self.items(&[]),
            _ => self.items(std::slice::from_ref(self.node)),
        })
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        if !matches!(self.node.value, Value::Map(_)) && !self.node.is_null() {
            return Err(self.wanted("a mapping"));
        }
        visitor.visit_map(Entries { entries: self.node.entries().iter(), current: None, folder: self.folder })
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mistake> {
        if name == "Secret" && self.node.text().is_some() {
            return Err(Mistake::new(
                Problem::new(SECRET_IN_PLACE).help("write {env: NAME} or {file: PATH}"),
            ));
        }
        if name != "ConfigPath" {
            return self.deserialize_map(visitor);
        }
        let base = match &self.node.value {
            Value::Scalar(scalar) if scalar.from_command_line => "".into(),
            _ => self.folder.to_string_lossy(),
        };
        let fields = [("base", base.as_ref()), ("text", self.text("a path")?)];
        visitor.visit_map(MapDeserializer::new(fields.into_iter()))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mistake> {
        visitor.visit_enum(self.text(&format!("one of {}", names.join(", ")))?.into_deserializer())
    }

    serde::forward_to_deserialize_any!(bytes byte_buf unit unit_struct tuple tuple_struct ignored_any);
}

struct Items<'a> {
    items: std::slice::Iter<'a, Node>,
    folder: &'a Path,
}

impl<'de> de::SeqAccess<'de> for Items<'_> {
    type Error = Mistake;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Mistake> {
        let Some(node) = self.items.next() else { return Ok(None) };
        let item = seed.deserialize(Reader { node, folder: self.folder });
        item.map(Some).map_err(|mistake| mistake.near(node, None))
    }
}

struct Entries<'a> {
    entries: std::slice::Iter<'a, (Node, Node)>,
    current: Option<&'a (Node, Node)>,
    folder: &'a Path,
}

impl<'de> de::MapAccess<'de> for Entries<'_> {
    type Error = Mistake;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Mistake> {
        self.current = self.entries.next();
        let Some((key, _)) = self.current else { return Ok(None) };
        let name = seed.deserialize(Reader { node: key, folder: self.folder });
        name.map(Some).map_err(|mistake| mistake.near(key, Some(key)))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Mistake> {
        let (key, node) = self.current.ok_or_else(|| de::Error::custom("a value without a key"))?;
        let value = seed.deserialize(Reader { node, folder: self.folder });
        value.map_err(|mistake| mistake.near(node, Some(key)))
    }
}
