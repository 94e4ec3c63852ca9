//! The log's folders, and the names of its files: a stream, then numbers.

use std::fs::{self, DirBuilder, Metadata};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

pub(super) use crate::store::sync_folder;
use crate::{Error, Result};

pub fn write_durably(path: &Path, bytes: &[u8]) -> Result<()> {
    crate::store::write_durably(path, bytes, true)
}

pub fn name(stream: i64, numbers: &[u64]) -> String {
    let numbers: String = numbers.iter().map(|number| format!("-{number:012}")).collect();
    format!("{stream:016x}{numbers}.log")
}

pub struct Found<const N: usize> {
    pub path: PathBuf,
    pub stream: i64,
    pub numbers: [u64; N],
    pub metadata: Metadata,
}

/// The files that [`name`] named, in the order of their numbers. Creates the folder if need be.
pub fn list<const N: usize>(folder: &Path) -> Result<Vec<Found<N>>> {
    if !folder.is_dir() {
        DirBuilder::new().mode(0o700).create(folder).map_err(Error::at(folder))?;
        folder.parent().map_or(Ok(()), sync_folder)?;
    }
    let parse = |name: &str| {
        let mut parts = name.strip_suffix(".log")?.split('-');
        let stream = i64::from_str_radix(parts.next()?, 16).ok()?;
        let numbers: Vec<u64> = parts.map(|part| part.parse().ok()).collect::<Option<_>>()?;
        Some((stream, <[u64; N]>::try_from(numbers).ok()?))
    };
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).map_err(Error::at(folder))? {
        let entry = entry.map_err(Error::at(folder))?;
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        if let Some((stream, numbers)) = parse(&name) {
            let metadata = entry.metadata().map_err(Error::at(&path))?;
            found.push(Found { path, stream, numbers, metadata });
        } else if name.starts_with(".tmp") {
            remove(&path)?;
        }
    }
    found.sort_by_key(|file| file.numbers);
    Ok(found)
}

pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(Error::at(path)(error)),
        _ => Ok(()),
    }
}
