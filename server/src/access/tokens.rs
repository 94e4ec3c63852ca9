//! One file for each token, named by the hash of its secret. Every request reads it, so nothing is cached.

use std::fs::File;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use weir_engine::store::Store;
use weir_engine::{Error, Problem, Result};

use super::Token;

const FOLDER: &str = "tokens";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    token: T,
}

#[derive(Clone)]
pub struct Tokens(Store);

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A secret is 256 random bits, so a fast hash without salt is enough.
fn digest(secret: &str) -> String {
    hex(&Sha256::digest(secret))
}

impl Tokens {
    pub fn of(store: &Store) -> Self {
        Self(store.clone())
    }

    /// Returns the secret, which is not kept.
    pub fn create(&self, token: &Token) -> Result<String> {
        let path = self.0.private_folder(FOLDER)?;
        let folder = File::open(&path).map_err(Error::at(&path))?;
        folder.lock().map_err(Error::at(&path))?;
        if self.list()?.iter().any(|known| known.name == token.name) {
            let problem = Problem::new(format!("a token `{}` exists already", token.name));
            return Err(problem.help("choose another name, or revoke that one first").into());
        }
        let mut random = [0; 32];
        getrandom::fill(&mut random).map_err(|error| Error::Internal(error.to_string()))?;
        let secret = format!("weir_{}", hex(&random));
        let stored = serde_json::to_vec(&Stored { format: FORMAT, token });
        self.0.write_file(&file(&digest(&secret)), &stored.map_err(|e| Error::Internal(e.to_string()))?)?;
        Ok(secret)
    }

    /// By name.
    pub fn list(&self) -> Result<Vec<Token>> {
        let mut tokens = Vec::new();
        for name in self.0.file_names(FOLDER)? {
            if let Some(digest) = name.strip_suffix(".json") {
                tokens.extend(self.read(digest)?);
            }
        }
        tokens.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(tokens)
    }

    pub fn revoke(&self, name: &str) -> Result<()> {
        let tokens = self.list()?;
        if !tokens.iter().any(|token| token.name == name) {
            let problem = Problem::new(format!("there is no token `{name}`"));
            return Err(problem.suggest(name, tokens.iter().map(|token| &token.name)).into());
        }
        // Two machines that share a bucket may each have made one at the same moment.
        let mut named = tokens.iter().filter(|token| token.name == name);
        named.try_for_each(|token| self.0.remove_file(&file(&token.digest)))
    }

    /// It may have expired.
    pub fn find(&self, secret: &str) -> Result<Option<Token>> {
        self.read(&digest(secret))
    }

    /// Whether a token that was found has been neither revoked nor outlived since.
    pub fn still_holds(&self, token: &Token) -> bool {
        !token.is_expired() && matches!(self.0.read_file(&file(&token.digest)), Ok(Some(_)))
    }

    fn read(&self, digest: &str) -> Result<Option<Token>> {
        let Some(bytes) = self.0.read_file(&file(digest))? else { return Ok(None) };
        let path = self.0.root().join(file(digest));
        let damaged = |error| Error::Refused(format!("{} is damaged: {error}", path.display()));
        let Stored::<serde_json::Value> { format, token } =
            serde_json::from_slice(&bytes).map_err(damaged)?;
        if format > FORMAT {
            let path = path.display();
            return Err(Error::Refused(format!(
                "{path} has format {format}, and this Weir reads up to {FORMAT}; upgrade Weir"
            )));
        }
        Ok(Some(Token { digest: digest.to_owned(), ..Token::deserialize(token).map_err(damaged)? }))
    }
}

fn file(digest: &str) -> String {
    format!("{FOLDER}/{digest}.json")
}
