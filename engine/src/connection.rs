//! Named connections from `weir.yaml`, and the secrets in them.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use futures::future::BoxFuture;
use schemars::JsonSchema;
use secrecy::SecretString;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::config::ConfigPath;
use crate::{Engine, Error, Problem, Result};

/// An entry of `connections`, less its `type`. Its doc comments are its reference page.
#[async_trait]
pub trait Connection: DeserializeOwned + JsonSchema + 'static {
    const TYPE: &'static str;

    /// Reaches the system with its credentials, changes nothing, and says in a few words what it found.
    async fn probe(engine: &Engine, name: &str) -> Result<String>;

    /// What can be queried there.
    async fn contents(_engine: &Engine, _name: &str) -> Result<Vec<Content>> {
        Ok(Vec::new())
    }

    /// The table that SQL calls `name.table` or `name.database.table`.
    async fn table(
        _engine: &Engine,
        _name: &str,
        _database: Option<&str>,
        _table: &str,
    ) -> Result<Option<Arc<dyn TableProvider>>> {
        Ok(None)
    }
}

/// A row of `contents('name')`.
#[derive(Debug, Clone)]
pub struct Content {
    /// Such as `table`, `label` or `metric`.
    pub kind: &'static str,
    pub name: String,
    pub detail: String,
}

type Answer<'a, T> = BoxFuture<'a, Result<T>>;
type FindTable =
    for<'a> fn(&'a Engine, &'a str, Option<&'a str>, &'a str) -> Answer<'a, Option<Arc<dyn TableProvider>>>;

/// A [`Connection`]'s functions, without its type.
pub struct Connector {
    pub probe: for<'a> fn(&'a Engine, &'a str) -> Answer<'a, String>,
    pub contents: for<'a> fn(&'a Engine, &'a str) -> Answer<'a, Vec<Content>>,
    pub table: FindTable,
}

impl Connector {
    pub(crate) fn of<T: Connection>() -> Self {
        Self {
            probe: |engine, name| T::probe(engine, name),
            contents: |engine, name| T::contents(engine, name),
            table: |engine, name, database, table| T::table(engine, name, database, table),
        }
    }
}

/// The entry of `connections` that a name belongs to: `proxy/datasource` is reached through `proxy`.
pub(crate) fn owner(name: &str) -> &str {
    name.split_once('/').map_or(name, |(owner, _)| owner)
}

/// Where a secret is kept: `{env: NAME}` or `{file: PATH}`.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "Place")]
#[schemars(with = "Place")]
pub enum Secret {
    Env(String),
    File(ConfigPath),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename = "Secret")]
struct Place {
    /// The environment variable that holds it.
    env: Option<String>,
    /// The file that holds it.
    file: Option<ConfigPath>,
}

impl TryFrom<Place> for Secret {
    type Error = &'static str;

    fn try_from(place: Place) -> Result<Self, Self::Error> {
        match (place.env, place.file) {
            (Some(name), None) => Ok(Self::Env(name)),
            (None, Some(path)) => Ok(Self::File(path)),
            _ => Err("a secret is either {env: NAME} or {file: PATH}"),
        }
    }
}

impl Secret {
    /// Call it only when about to connect, so that `check` needs no secrets.
    pub fn reveal(&self) -> Result<SecretString> {
        let (text, place) = match self {
            Self::Env(name) => (std::env::var(name).unwrap_or_default(), format!("the variable {name}")),
            Self::File(path) => {
                let path = path.resolve();
                (std::fs::read_to_string(&path).map_err(Error::at(&path))?, path.display().to_string())
            }
        };
        match text.trim_end_matches(['\r', '\n']) {
            "" => Err(Problem::new(format!("{place} should hold a secret, but is empty or not set")).into()),
            secret => Ok(secret.into()),
        }
    }
}
