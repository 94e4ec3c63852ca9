//! Tokens, and what each is granted.

mod tokens;

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use weir_engine::{Principal, Problem, Result};

pub use self::tokens::Tokens;

/// It holds every token's SQL, so only a grant that names it opens it.
pub const AUDIT: &str = "audit";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Grant {
    Tables,
    Table(String),
    Connection(String),
    /// Into one source, or into any.
    Ingest(Option<String>),
    Metrics,
}

impl FromStr for Grant {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        match text.split_once(':').unwrap_or(("", text)) {
            (_, name) if !is_name(name) => Err(format!("`{text}` is not a table, a connection or an action")),
            ("", "tables") => Ok(Self::Tables),
            ("", "ingest") => Ok(Self::Ingest(None)),
            ("", "metrics") => Ok(Self::Metrics),
            ("" | "table", name) => Ok(Self::Table(name.to_lowercase())),
            ("connection", name) => Ok(Self::Connection(name.to_owned())),
            ("ingest", name) => Ok(Self::Ingest(Some(name.to_owned()))),
            (kind, _) => Err(format!("`{kind}:` is not one of `table:`, `connection:` and `ingest:`")),
        }
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tables => f.write_str("tables"),
            Self::Table(name) => write!(f, "table:{name}"),
            Self::Connection(name) => write!(f, "connection:{name}"),
            Self::Ingest(None) => f.write_str("ingest"),
            Self::Ingest(Some(source)) => write!(f, "ingest:{source}"),
            Self::Metrics => f.write_str("metrics"),
        }
    }
}

impl TryFrom<String> for Grant {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Grant> for String {
    fn from(grant: Grant) -> Self {
        grant.to_string()
    }
}

fn is_name(text: &str) -> bool {
    (1..=128).contains(&text.len()) && text.chars().all(|c| c.is_alphanumeric() || "_-.@".contains(c))
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Token {
    pub name: String,
    pub account: Option<String>,
    pub grants: BTreeSet<Grant>,
    pub created_at: DateTime<Utc>,
    pub expires_at: Option<DateTime<Utc>>,
    /// The SHA-256 of the secret, which names the token's file.
    #[serde(skip)]
    pub digest: String,
}

impl Token {
    /// Without grants it reads tables.
    pub fn new(
        name: &str,
        account: Option<String>,
        mut grants: BTreeSet<Grant>,
        expires_at: Option<DateTime<Utc>>,
    ) -> Result<Self> {
        let refuse = |message: String| Err(Problem::new(message).into());
        let is_operators = |grant: &&Grant| matches!(grant, Grant::Connection(_) | Grant::Metrics);
        if !is_name(name) {
            return refuse(format!("`{name}` cannot name a token; use up to 128 letters, digits and `_-.@`"));
        }
        if account.as_ref().is_some_and(|account| account.trim().is_empty()) {
            return refuse("--account is empty".into());
        }
        if let Some(grant) = grants.iter().find(is_operators).filter(|_| account.is_some()) {
            return refuse(format!("an account's token cannot have `{grant}`, which is about all accounts"));
        }
        if grants.is_empty() {
            grants.insert(Grant::Tables);
        }
        let (name, created_at) = (name.to_owned(), Utc::now());
        let token = Self { name, account, grants, created_at, expires_at, digest: String::new() };
        if token.is_expired() { refuse("the token would have expired already".into()) } else { Ok(token) }
    }

    pub fn is_expired(&self) -> bool {
        self.expires_at.is_some_and(|end| end <= Utc::now())
    }

    pub fn grants_as_text(&self) -> String {
        Vec::from_iter(self.grants.iter().map(Grant::to_string)).join(", ")
    }

    pub fn principal(&self) -> Principal {
        let named = self.grants.iter().filter_map(|grant| match grant {
            Grant::Table(name) => Some(name.clone()),
            _ => None,
        });
        let named: BTreeSet<String> = named.collect();
        let connections = self.grants.iter().filter_map(|grant| match grant {
            Grant::Connection(name) => Some(name.clone()),
            _ => None,
        });
        Principal {
            connections: connections.collect(),
            except: BTreeSet::from_iter((!named.contains(AUDIT)).then(|| AUDIT.to_owned())),
            tables: (!self.grants.contains(&Grant::Tables)).then_some(named),
            account: self.account.clone(),
            ..Principal::default()
        }
    }

    pub fn may_ingest(&self, pipeline: &str, source: &str) -> bool {
        let names = [None, Some(source.to_owned()), Some(format!("{pipeline}.{source}"))];
        names.into_iter().any(|name| self.grants.contains(&Grant::Ingest(name)))
    }
}
