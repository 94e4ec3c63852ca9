//! The source: everything at once, or an epoch at a time.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::logical_expr::{Expr, TableType};
use weir_engine::operator::{self, Plan};
use weir_engine::{Backlog, Error, Lag, Opening, Portion, Position, Replay, Request, Result, Source, lock};

use super::book::{Book, remove_old_bases};
use super::copies::{COPY, Ids, originals};
use super::listing::{Listing, Paths, Tolerate};
use super::progress::{Ask, EVERYTHING, Follower, Outlook, Progress};
use super::scan::{Extent, Scan, Shape, Work};
use super::trail::Trails;
use crate::blocking;
use crate::s3::Place;

#[derive(Clone)]
pub struct Files {
    pub paths: Paths,
    pub shape: Arc<Shape>,
    schema: SchemaRef,
    fingerprint: String,
    progress: Arc<Mutex<Progress>>,
    /// Apart from `progress`, which a long look keeps locked.
    outlook: Arc<Mutex<Outlook>>,
}

impl fmt::Debug for Files {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.paths.paths).entries(self.paths.places.iter().map(Place::url)).finish()
    }
}

impl Files {
    pub fn new(paths: Paths, shape: Arc<Shape>, schema: SchemaRef, fingerprint: String) -> Self {
        Self { paths, shape, schema, fingerprint, progress: Arc::default(), outlook: Arc::default() }
    }

    pub fn table(&self, work: Option<Work>) -> Arc<dyn TableProvider> {
        Arc::new(Table { files: self.clone(), work: work.map(Arc::new) })
    }

    fn all_work(&self) -> Result<Work> {
        let Listing { inputs, mut skipped } = self.paths.list(Tolerate::Nothing)?;
        // It had rows when its columns were inferred, so it is being written again.
        if inputs.is_empty() && self.shape.inferred {
            let files = self.paths.paths.iter().map(|path| path.resolve().display().to_string());
            let path = files.chain(self.paths.places.iter().map(Place::url)).next().unwrap_or_default();
            return Err(Error::Unavailable(format!("`{path}` has become empty")));
        }
        let mut ids = Ids::default();
        let mut extents = Vec::with_capacity(inputs.len());
        for file in originals(inputs)? {
            if !file.copies.is_empty() {
                *skipped.entry(COPY.into()).or_default() += file.copies.len() as u64;
            }
            let (stream, input) = (ids.assign(&file.input), Arc::new(file.input));
            extents.push(Extent::whole(input, stream));
        }
        extents.sort_unstable_by(|a, b| a.input.path.as_os_str().cmp(b.input.path.as_os_str()));
        Ok(Work { extents, skipped, ..Work::default() })
    }
}

#[async_trait]
impl Source for Files {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn fingerprint(&self) -> String {
        self.fingerprint.clone()
    }

    fn everything(&self) -> Result<Arc<dyn TableProvider>> {
        Ok(self.table(None))
    }

    async fn open(&self, opening: Opening<'_>) -> Result<()> {
        let mut progress = lock(&self.progress);
        *progress = Progress::default();
        progress.memory.trails = Some(Trails::within(opening.folder));
        progress.folder = Some(opening.folder.to_owned());
        progress.follower = opening.following.then(Follower::new);
        Ok(())
    }

    async fn next(&self, request: Request<'_>) -> Result<Option<Portion>> {
        let is_offered = lock(&self.progress).has_offered(request.position);
        let (files, unfamiliar) = (self.clone(), (!is_offered).then(|| request.position.cloned()));
        let ask =
            Ask { max_bytes: request.max_bytes, consumers: request.consumers, looks: request.starts_run };
        blocking(move || {
            let mut progress = lock(&files.progress);
            let unfamiliar = unfamiliar.map(|position| progress.load(position.as_ref())).transpose()?;
            let portion = progress.next(&files, unfamiliar, ask)?;
            *lock(&files.outlook) = progress.outlook();
            Ok(portion)
        })
        .await
    }

    async fn committed(&self, position: &Position) -> Result<()> {
        lock(&self.progress).folder.as_deref().map_or(Ok(()), |folder| remove_old_bases(folder, position))
    }

    fn can_peek(&self) -> bool {
        let is_pipe = |path: &weir_engine::config::ConfigPath| {
            path.text == super::input::STANDARD_INPUT
                || path.resolve().metadata().is_ok_and(|found| !found.is_file() && !found.is_dir())
        };
        !self.paths.paths.iter().any(is_pipe)
    }

    async fn peek(
        &self,
        position: Option<&Position>,
        folder: &Path,
    ) -> Result<Option<Arc<dyn TableProvider>>> {
        let (files, book) = (self.clone(), Book::load(position, Some(folder))?);
        let ask = Ask { max_bytes: EVERYTHING, consumers: Default::default(), looks: true };
        blocking(move || Ok(Progress::default().next(&files, Some(book), ask)?.map(|portion| portion.rows)))
            .await
    }

    fn lag(&self) -> Option<Lag> {
        lock(&self.outlook).lag.map(Lag::Bytes)
    }

    fn backlog(&self) -> Backlog {
        lock(&self.outlook).backlog.clone()
    }

    fn trouble(&self) -> Option<String> {
        lock(&self.outlook).trouble.clone()
    }

    async fn replay(&self, position: &Position, records: &[(i64, u64)]) -> Result<Option<Replay>> {
        let state = lock(&self.progress).load(Some(position))?.state;
        let (files, records) = (self.clone(), records.to_vec());
        blocking(move || files.read_again(state, &records)).await
    }

    async fn vanished(&self, position: &Position, folder: &Path) -> Result<Vec<String>> {
        let (files, state) = (self.clone(), Book::load(Some(position), Some(folder))?.state);
        blocking(move || files.gone(state)).await
    }
}

#[derive(Debug)]
struct Table {
    files: Files,
    /// `None` for whatever the paths hold when they are scanned.
    work: Option<Arc<Work>>,
}

#[async_trait]
impl TableProvider for Table {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.files.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> datafusion::common::Result<Plan> {
        let work = match &self.work {
            Some(work) => Arc::clone(work),
            None => Arc::new(self.files.all_work()?),
        };
        let columns = projection.cloned().unwrap_or_else(|| (0..self.files.schema.fields().len()).collect());
        let schema = Arc::new(self.files.schema.project(&columns)?);
        let scan =
            Scan::new(Arc::clone(&self.files.shape), columns, work, session.config().target_partitions());
        Ok(operator::plan(scan, schema, Vec::new()))
    }
}
