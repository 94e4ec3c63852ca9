//! What a sink keeps between the attempts at one delivery.

use std::io::ErrorKind;
use std::path::Path;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weir_engine::push_log::write_durably;
use weir_engine::{Error, Result};

use crate::blocking;

pub const FOREIGN_ROWS: &str = "has rows that this data folder did not send, and they may be the same calls; \
    use the data folder that sent them, empty it, or set `shared: true` to add to them";

/// What to do with rows that may have arrived before a failure, when the destination can no longer tell.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WhenUnsure {
    /// Fail, and keep the rows.
    #[default]
    Stop,
    /// Send them again, which may double them.
    Resend,
    /// Count them as delivered, which may lose them.
    Skip,
}

impl WhenUnsure {
    /// Whether to send the rows again. `doubt` says which they are, and why nobody knows.
    pub fn resends(self, doubt: &str) -> Result<bool> {
        if self == Self::Stop {
            return Err(Error::Refused(format!(
                "{doubt}. Look for them, then run once with `when_unsure: skip` if they are there, \
                 or with `when_unsure: resend` if not"
            )));
        }
        tracing::warn!("{doubt}; going by `when_unsure`");
        Ok(self == Self::Resend)
    }
}

/// Reads [`weir_engine::Delivery::notes`].
pub fn read_notes<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => serde_json::from_slice(&read.map_err(Error::at(path))?)
            .map_err(|error| Error::Refused(format!("{} is damaged: {error}", path.display()))),
    }
}

pub async fn write_notes(path: &Path, notes: &(impl Serialize + Sync)) -> Result<()> {
    let bytes = serde_json::to_vec(notes).map_err(|error| Error::Internal(error.to_string()))?;
    let path = path.to_owned();
    blocking(move || write_durably(&path, &bytes)).await
}

/// Changes with the sink's input, as the notes' name does. A new input's epochs are other deliveries.
pub fn input_mark(notes: &Path) -> String {
    weir_engine::store::fingerprint([&*notes.file_name().unwrap_or_default().to_string_lossy()])
}
