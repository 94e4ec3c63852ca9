//! Where a delivery is cut into requests. A repeat must be cut as before, whatever `max_body` has
//! become, or the same rows would go out under new keys.

use std::io::ErrorKind;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use weir_engine::push_log::write_durably;
use weir_engine::{Error, Result};

use crate::blocking;

#[derive(Serialize, Deserialize)]
pub struct Cuts {
    pub delivery: String,
    /// Each size holds from the request with that number on.
    sizes: Vec<(usize, usize)>,
    #[serde(skip)]
    path: PathBuf,
}

impl Cuts {
    /// Those saved at `path`, if they are this delivery's.
    pub async fn of(delivery: String, max_body: usize, path: PathBuf) -> Result<Self> {
        let saved: Option<Self> = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            read => serde_json::from_slice(&read.map_err(Error::at(&path))?)
                .map_err(|error| Error::Refused(format!("{} is damaged: {error}", path.display())))?,
        };
        if let Some(saved) = saved.filter(|saved| saved.delivery == delivery) {
            return Ok(Self { path, ..saved });
        }
        Self { delivery, sizes: Vec::new(), path }.resized(0, max_body).await
    }

    pub fn size(&self, request: usize) -> usize {
        self.sizes.iter().rfind(|(from, _)| *from <= request).map_or(0, |(_, size)| *size)
    }

    /// Neither `request` nor a later one may have been accepted.
    pub async fn resized(mut self, request: usize, size: usize) -> Result<Self> {
        self.sizes.push((request, size));
        blocking(move || {
            let bytes = serde_json::to_vec(&self).map_err(|error| Error::Internal(error.to_string()))?;
            write_durably(&self.path, &bytes).map(|()| self)
        })
        .await
    }
}
