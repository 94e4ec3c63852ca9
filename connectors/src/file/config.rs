//! The source's YAML, and the checks that need no more than a sample of the data.

use std::path::Path;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use async_trait::async_trait;
use datafusion::prelude::SessionContext;
use indexmap::IndexMap;
use weir_engine::config::{ConfigPath, OneOrMany};
use weir_engine::{Engine, Error, Problem, Result, Source, SourceConfig};

use super::Format;
use super::decoding::with_decoding;
use super::flat::infer;
use super::flat::sheet::Wanted;
use super::listing::{Paths, Tolerate};
use super::scan::Shape;
use super::source::Files;
use crate::s3::Place;

with_decoding! {
    /// Reads files, folders, globs or standard input, on this machine or in S3.
    #[derive(Default)]
    pub struct FileSource {
        /// Files, folders (with all below them), globs, or `-` for standard input. Each may be `s3://BUCKET/…`.
        pub path: OneOrMany<ConfigPath>,
        /// The `s3` connection for paths in a bucket. By default the one that lists the bucket, or else the `AWS_*` variables.
        pub connection: Option<String>,
        /// By default each file's name and first bytes decide. gzip and zstd are always recognised.
        pub format: Option<Format>,
        /// The character between CSV cells, or `tab`. By default the first rows decide.
        pub separator: Option<String>,
        /// Whether CSV numbers are written as `1.234,5`. By default the first rows decide.
        pub decimal_comma: Option<bool>,
    }
}

#[async_trait]
impl SourceConfig for FileSource {
    const TYPE: &'static str = "file";

    async fn build(self, name: &str, session: &SessionContext) -> Result<Arc<dyn Source>> {
        let mut problems = Vec::new();
        let mut shape = self.shape(name, &mut problems);
        let paths = self.paths(session.copied_config().get_extension().as_deref())?;
        let infer = |shape: &Shape| infer::columns(&paths.list(Tolerate::Nothing)?.inputs, shape);
        self.decoding().plan(&mut shape, session, infer, &mut problems)?;
        Ok(Arc::new(self.files(paths, shape, problems)?))
    }

    fn for_test(self, records: &Path) -> Self {
        let is_flat = |format| matches!(format, Some(Format::Csv | Format::Parquet));
        let flat =
            is_flat(self.format) || self.path.0.iter().any(|path| is_flat(Format::of_name(&path.resolve())));
        let columns = self.columns.or((flat && self.events.is_some()).then(IndexMap::new));
        let path = OneOrMany(vec![ConfigPath::new(records.to_string_lossy())]);
        Self { path, connection: None, format: Some(Format::Jsonl), columns, ..self }
    }
}

impl FileSource {
    /// For table functions, which have no session to plan expressions in and need none.
    pub(super) fn without_expressions(&self, name: &str, engine: Option<&Engine>) -> Result<Files> {
        let mut problems = Vec::new();
        let shape = self.shape(name, &mut problems);
        self.files(self.paths(engine)?, shape, problems)
    }

    /// Only a path in a bucket needs the engine.
    fn paths(&self, engine: Option<&Engine>) -> Result<Paths> {
        let (urls, paths): (Vec<_>, _) = self.path.0.iter().cloned().partition(ConfigPath::is_in_bucket);
        let place = |url: &ConfigPath| {
            let engine = engine.ok_or_else(|| Error::Internal("a foreign session".into()))?;
            Place::new(engine, self.connection.as_deref(), &url.text)
        };
        let places = urls.iter().map(place).collect::<Result<_>>()?;
        Ok(Paths { paths, places, format: self.format, saved_streams: self.events.is_some() })
    }

    fn shape(&self, name: &str, problems: &mut Vec<Problem>) -> Shape {
        let mut mistake = |key: &str, message: &str, help: &str| {
            problems.push(Problem::new(message).help(help).under(key));
        };
        if self.path.0.is_empty() {
            mistake("path", "no path is given", "name a file, a folder or a glob");
        }
        let separator = match self.separator.as_deref().map(str::as_bytes) {
            None => None,
            Some(b"tab" | b"\\t") => Some(b'\t'),
            Some(&[byte]) if !b"\"\r\n".contains(&byte) => Some(byte),
            Some(_) => {
                mistake("separator", "a separator is one ASCII character", "write ';', ',', '|' or tab");
                None
            }
        };
        Shape { separator, decimal_comma: self.decimal_comma, ..self.decoding().shape(name, problems) }
    }

    fn files(&self, paths: Paths, mut shape: Shape, problems: Vec<Problem>) -> Result<Files> {
        if !problems.is_empty() {
            return Err(Error::Config(problems));
        }
        let mut native: Option<Vec<Field>> = None;
        if self.events.is_none() && self.schema.is_none() {
            let inputs = paths.list(Tolerate::Nothing)?.inputs;
            shape.inferred = true;
            native = infer::parquet_fields(&inputs)?;
            shape.columns = match &native {
                Some(fields) => fields.iter().map(Wanted::like).collect(),
                None => infer::columns(&inputs, &shape)?,
            };
        }
        let schema = native.map_or_else(|| shape.schema(), |fields| Arc::new(Schema::new(fields)));
        let fingerprint = self.decoding().fingerprint(&shape);
        Ok(Files::new(paths, Arc::new(shape), schema, fingerprint))
    }
}
