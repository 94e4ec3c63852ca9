//! Values that several components' configurations share.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer};

/// A path as written, with the folder that a relative one starts from: that of the YAML file,
/// or the current one for a value given on the command line.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct ConfigPath {
    pub base: PathBuf,
    pub text: String,
}

impl ConfigPath {
    pub fn new(text: impl Into<String>) -> Self {
        Self { base: PathBuf::new(), text: text.into() }
    }

    /// Whether reading this file, folder or glob could take in `written`, a file or a folder of parts.
    pub fn covers(&self, written: &Path) -> bool {
        let (read, written) = (settle(&self.resolve()), settle(written));
        let pattern = glob::Pattern::new(&read.to_string_lossy()).ok();
        let options = glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() };
        let parts = ["csv", "json", "jsonl", "parquet"].map(|format| written.join(format!("part.{format}")));
        let mut candidates = written.ancestors().chain(parts.iter().map(PathBuf::as_path));
        candidates.any(|path| {
            path == read || pattern.as_ref().is_some_and(|glob| glob.matches_path_with(path, options))
        })
    }

    pub fn is_in_bucket(&self) -> bool {
        self.text.starts_with("s3://")
    }

    pub fn resolve(&self) -> PathBuf {
        match (self.text.strip_prefix("~/"), std::env::home_dir()) {
            _ if self.is_in_bucket() => self.text.clone().into(),
            (Some(rest), Some(home)) => home.join(rest),
            _ => self.base.join(Path::new(&self.text)),
        }
    }
}

/// An absolute path, with links resolved as far as it exists.
fn settle(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let real = |start: &Path| {
        Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?).components().collect())
    };
    path.ancestors().find_map(real).unwrap_or_else(|| path.clone())
}

impl JsonSchema for ConfigPath {
    fn schema_name() -> Cow<'static, str> {
        "Path".into()
    }
    fn inline_schema() -> bool {
        true
    }
    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string"})
    }
}

/// A list, in which a single item needs no brackets.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct OneOrMany<T>(pub Vec<T>);

impl<T> Default for OneOrMany<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: JsonSchema> JsonSchema for OneOrMany<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("OneOrMany{}", T::schema_name()).into()
    }
    fn inline_schema() -> bool {
        true
    }
    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let item = generator.subschema_for::<T>();
        json_schema!({"anyOf": [item, {"type": "array", "items": item}]})
    }
}

/// A number of bytes: `4096`, `64KiB`, `500MB`, `2GiB`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
        let factor: Option<i128> = match unit.trim().to_ascii_lowercase().as_str() {
            "" | "b" => Some(1),
            "kb" => Some(1_000),
            "mb" => Some(1_000_000),
            "gb" => Some(1_000_000_000),
            "k" | "kib" => Some(1 << 10),
            "m" | "mib" => Some(1 << 20),
            "g" | "gib" => Some(1 << 30),
            _ => None,
        };
        let number = crate::money::parse(&text[..text.len() - unit.len()]);
        number
            .zip(factor)
            .and_then(|(number, factor)| u64::try_from(number.checked_mul(factor)? / crate::money::ONE).ok())
            .filter(|bytes| *bytes > 0)
            .map(Self)
            .ok_or_else(|| format!("`{text}` is not a size such as 64KiB, 500MB or 2GiB"))
    }
}

/// A time zone's IANA name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Zone(pub chrono_tz::Tz);

impl FromStr for Zone {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let zones = chrono_tz::TZ_VARIANTS.iter();
        let found = zones.copied().find(|zone| zone.name().eq_ignore_ascii_case(text));
        found.map(Self).ok_or_else(|| format!("`{text}` is not a time zone such as UTC or Europe/Paris"))
    }
}

/// A length of time: `250ms`, `30s`, `15m`, `12h`, `30d`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Duration(pub std::time::Duration);

impl Duration {
    pub fn micros(self) -> i64 {
        self.0.as_micros() as i64
    }
}

impl FromStr for Duration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const MINUTE: u64 = 60_000;
        const CENTURY: u64 = 36_525 * 24 * 60 * MINUTE;
        let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
        let count: Option<u64> = text[..text.len() - unit.len()].parse().ok();
        let millis = match unit.trim() {
            "" if count == Some(0) => Some(0),
            "ms" => Some(1),
            "s" => Some(1000),
            "m" | "min" => Some(MINUTE),
            "h" => Some(60 * MINUTE),
            "d" => Some(24 * 60 * MINUTE),
            _ => None,
        };
        let total = count
            .zip(millis)
            .and_then(|(count, millis)| count.checked_mul(millis))
            .filter(|total| *total <= CENTURY);
        let total = total
            .ok_or_else(|| format!("`{text}` is not a length of time such as 250ms, 30s, 15m, 12h or 30d"))?;
        Ok(Self(std::time::Duration::from_millis(total)))
    }
}

/// Reads a `FromStr` type from a YAML scalar, and describes it as text in the JSON Schema.
#[macro_export]
macro_rules! config_from_text {
    ($type:ident) => {
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> std::result::Result<Self, D::Error> {
                $crate::config::from_text(input)
            }
        }

        impl schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }
            fn inline_schema() -> bool {
                true
            }
            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({"type": ["string", "number"]})
            }
        }
    };
}

pub fn from_text<'de, T, D>(input: D) -> Result<T, D::Error>
where
    T: FromStr<Err: std::fmt::Display>,
    D: Deserializer<'de>,
{
    String::deserialize(input)?.parse().map_err(serde::de::Error::custom)
}

config_from_text!(Duration);
config_from_text!(Size);
config_from_text!(Zone);
