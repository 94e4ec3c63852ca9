//! Named connections from `weir.yaml`, and the secrets in them.

use schemars::JsonSchema;
use secrecy::SecretString;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::config::ConfigPath;
use crate::{Error, Problem, Result};

/// An entry of `connections`, less its `type`. Its doc comments are its reference page.
pub trait Connection: DeserializeOwned + JsonSchema + 'static {
    const TYPE: &'static str;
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
