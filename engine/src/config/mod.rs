//! Reading YAML into components' configuration types, with a place for every mistake.

mod de;
mod tree;
mod values;

pub use tree::{Document, Node, Scalar, Value};
pub use values::{ConfigPath, Duration, OneOrMany, Size, Zone, from_text};

/// Reads a whole YAML text as a `T`.
pub fn from_yaml<T: serde::de::DeserializeOwned>(name: &str, text: &str) -> crate::Result<T> {
    let document = Document::parse(name.as_ref(), text)?;
    document.parse_node(&document.root)
}
