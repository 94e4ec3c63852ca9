//! The `file` sink: a table as one file, or as a folder of part files.

mod compression;
mod partition;
mod staging;
#[cfg(test)]
mod tests;
mod upload;

use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::prelude::ident;
use futures::TryStreamExt;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio::task::{JoinError, spawn_blocking};
use weir_engine::config::{ConfigPath, OneOrMany};
use weir_engine::output::Format;
use weir_engine::{Delivery, Error, Outflow, Problem, Result, Sink, SinkConfig, Takes};

use compression::Compression;
use staging::Staging;

use crate::s3::Place;

/// Writes a table to one file, or to a folder of part files.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FileSink {
    /// A file if it ends in a format's extension, as in `daily.csv` or `calls.jsonl.gz`; otherwise a folder. It may be `s3://BUCKET/…`.
    pub path: ConfigPath,
    /// The `s3` connection for a path in a bucket. By default the one that lists the bucket, or else the `AWS_*` variables.
    pub connection: Option<String>,
    /// `csv`, `jsonl`, `json` or `parquet`. By default a file's extension decides, and a folder holds Parquet.
    pub format: Option<Format>,
    /// `gzip` or `zstd`, for the text formats. By default a file's extension decides, and a folder has none.
    pub compression: Option<Compression>,
    /// Columns whose values name subfolders, as in `account=acme/day=2026-09-01`.
    #[serde(default)]
    pub partition_by: OneOrMany<String>,
}

/// How a file's bytes hold its rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Encoding {
    format: Format,
    compression: Option<Compression>,
}

#[derive(Debug, Clone)]
struct Destination {
    path: PathBuf,
    /// Set if the path is in a bucket.
    place: Option<Place>,
    is_folder: bool,
    encoding: Encoding,
    partition_by: Vec<String>,
}

impl SinkConfig for FileSink {
    const TYPE: &'static str = "file";

    fn build(self, input: Outflow<'_>) -> Result<Arc<dyn Sink>> {
        let place = || Place::new(input.engine, self.connection.as_deref(), &self.path.text);
        let place = self.path.is_in_bucket().then(place).transpose()?;
        self.for_rows(input.schema, place)
    }
}

impl FileSink {
    fn for_rows(self, schema: SchemaRef, place: Option<Place>) -> Result<Arc<dyn Sink>> {
        let resolved = self.path.resolve();
        let path = path::absolute(&resolved).ok().filter(|_| place.is_none()).unwrap_or(resolved);
        let (named_format, named_compression) =
            extensions(place.as_ref().map_or(&self.path.text, |place| &place.key));
        let format = self.format.or(named_format).unwrap_or(Format::Parquet);
        let compression = self.compression.or(named_compression);
        let is_folder = named_format.is_none();

        let mut problems = partition::check(&self.partition_by.0, &schema);
        let mut report = |key: &str, message: String| problems.push(Problem::new(message).under(key));
        if self.path.text.trim().is_empty() {
            report("path", "the path is empty".into());
        } else if is_folder && named_compression.is_some() {
            report("path", "name the format before the compression, as in `usage.csv.gz`".into());
        } else if is_folder && path.is_file() {
            report("path", "this is a file, but a path without a format's extension means a folder".into());
        } else if !is_folder && path.is_dir() {
            report("path", "this is a folder; end the path with `/` to write part files into it".into());
        }
        if format == Format::Table {
            report("format", "`table` is for the terminal; choose from: csv, jsonl, json, parquet".into());
        } else if let Some(named) = named_format
            && named != format
            && (named, format) != (Format::Json, Format::Jsonl)
        {
            report("format", format!("the path's extension says {named}, not {format}"));
        }
        if format == Format::Parquet && compression.is_some() {
            let key = if self.compression.is_some() { "compression" } else { "path" };
            report(key, "Parquet is always compressed inside, with zstd; leave the compression out".into());
        } else if let Some(given) = self.compression
            && !is_folder
            && named_compression != Some(given)
        {
            report("compression", format!("the path must then end in `.{}`", given.extension()));
        }
        if !is_folder && !self.partition_by.0.is_empty() {
            report("partition_by", "one file cannot be partitioned; give a folder as the path".into());
        }
        if !problems.is_empty() {
            return Err(Error::Config(problems));
        }
        let encoding = Encoding { format, compression };
        Ok(Arc::new(Destination { path, place, is_folder, encoding, partition_by: self.partition_by.0 }))
    }
}

/// The format and the compression that a name ends in.
fn extensions(name: &str) -> (Option<Format>, Option<Compression>) {
    let mut last_first = name.rsplit('.').take(name.matches('.').count()).peekable();
    let compression = last_first.peek().and_then(|last| Compression::from_extension(last));
    let format = last_first.nth(compression.is_some().into()).and_then(|extension| {
        if extension.eq_ignore_ascii_case("ndjson") { Some(Format::Jsonl) } else { extension.parse().ok() }
    });
    (format.filter(|format| *format != Format::Table), compression)
}

impl Encoding {
    fn extension(self) -> String {
        match self.compression {
            Some(compression) => format!("{}.{}", self.format, compression.extension()),
            None => self.format.to_string(),
        }
    }
}

#[async_trait]
impl Sink for Destination {
    fn fingerprint(&self) -> String {
        let server =
            self.place.as_ref().map(|place| format!(" at {}", place.fingerprint())).unwrap_or_default();
        format!("file {:?}{server} as {} by {:?}", self.path, self.encoding.extension(), self.partition_by)
    }

    fn takes(&self) -> Takes {
        if !self.is_folder { Takes::WholeTable } else { Takes::Parts }
    }

    async fn publish(&self, delivery: Delivery) -> Result<()> {
        let Delivery { owner, epoch, replaces, mut rows, store, .. } = delivery;
        if !self.is_folder && !replaces {
            return Err(Error::Internal(format!("{} was sent part of a table", self.path.display())));
        }
        if !self.partition_by.is_empty() {
            // Sorted rows need one open file at a time, and the sort spills within the memory limit.
            rows = rows.sort_by(self.partition_by.iter().map(ident).collect())?;
        }
        let mut stream = rows.execute_stream().await?;
        let (sender, receiver) = mpsc::channel(1);
        let (destination, schema) = (self.clone(), stream.schema());
        let root = match &self.place {
            Some(_) => store.private_folder("uploads")?,
            None if self.is_folder => self.path.clone(),
            None => parent(&self.file()).to_owned(),
        };
        let staged = spawn_blocking(move || destination.stage(root, owner, replaces, schema, receiver));
        let fed: Result<()> = async move {
            while let Some(batch) = stream.try_next().await? {
                if sender.send(batch).await.is_err() {
                    break; // Staging has failed, and says why below.
                }
            }
            Ok(())
        }
        .await;
        let staged = staged.await.map_err(interrupted)??;
        fed?;
        let file = (!self.is_folder).then(|| self.file());
        let place = self.place.clone();
        let commit = move || match (place, file) {
            (None, Some(file)) => staged.replace_file(&file),
            (None, None) => staged.add_parts(epoch, replaces),
            (Some(place), Some(_)) => staged.upload_file(&place),
            (Some(place), None) => staged.upload_parts(&place, epoch, replaces),
        };
        spawn_blocking(commit).await.map_err(interrupted)?
    }
}

impl Destination {
    /// Writes the rows where no reader looks.
    fn stage(
        &self,
        root: PathBuf,
        owner: String,
        replaces: bool,
        schema: SchemaRef,
        mut batches: mpsc::Receiver<RecordBatch>,
    ) -> Result<Staging> {
        let mut staging = Staging::new(root, owner, self.encoding, schema)?;
        if replaces && self.partition_by.is_empty() {
            // An empty table is still a file, so that readers find its columns.
            staging.part(Path::new(""))?;
        }
        while let Some(batch) = batches.blocking_recv() {
            for (folder, rows) in partition::split(&batch, &self.partition_by)? {
                staging.write(&folder, &rows)?;
            }
        }
        staging.close_part()?;
        Ok(staging)
    }

    /// The one file, or what it links to: a rename would replace the link itself.
    fn file(&self) -> PathBuf {
        self.path.canonicalize().unwrap_or_else(|_| self.path.clone())
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn interrupted(error: JoinError) -> Error {
    Error::Internal(format!("writing files: {error}"))
}
