//! The source: everything at once, or an epoch at a time.

use std::sync::{Arc, Mutex};

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::logical_expr::{Expr, TableType};
use weir_engine::operator::{self, Plan};
use weir_engine::{Consumers, Error, Portion, Position, Request, Result, Source, lock};

use super::copies::{COPY, Ids, originals};
use super::listing::{Listing, Paths, Tolerate};
use super::position::{Cursor, State};
use super::reconcile::{InputsByStream, Reconciled, reconcile};
use super::scan::{Extent, Scan, Shape, Work};
use super::survey;

#[derive(Debug, Clone)]
pub struct Files {
    pub paths: Paths,
    pub shape: Arc<Shape>,
    pub schema: SchemaRef,
    pub fingerprint: String,
    /// The file of each stream, as the start of this run found it.
    pub found: Arc<Mutex<Option<Arc<InputsByStream>>>>,
}

impl Files {
    pub fn new(paths: Paths, shape: Arc<Shape>, schema: SchemaRef, fingerprint: String) -> Self {
        Self { paths, shape, schema, fingerprint, found: Arc::default() }
    }

    fn table(&self, work: Option<Work>) -> Arc<dyn TableProvider> {
        Arc::new(Table { files: self.clone(), work: work.map(Arc::new) })
    }

    fn all_work(&self) -> Result<Work> {
        let Listing { inputs, mut skipped } = self.paths.list(Tolerate::Nothing)?;
        let mut ids = Ids::default();
        let mut extents = Vec::with_capacity(inputs.len());
        for file in originals(inputs)? {
            if !file.copies.is_empty() {
                *skipped.entry(COPY.into()).or_default() += file.copies.len() as u64;
            }
            let (stream, input) = (ids.assign(&file.input), Arc::new(file.input));
            extents.push(Extent { input, stream, start: Cursor::default(), stop: None, edited_until: None });
        }
        extents.sort_unstable_by(|a, b| a.input.path.as_os_str().cmp(b.input.path.as_os_str()));
        Ok(Work { extents, notices: Vec::new(), skipped })
    }

    fn portion(&self, mut state: State, max_bytes: u64, look: Option<Consumers>) -> Result<Option<Portion>> {
        let before = state.clone();
        let (mut work, mut reread, mut restarted) = (Work::default(), Vec::new(), false);
        if let Some(consumers) = look {
            let tolerate = if state.streams.is_empty() { Tolerate::Nothing } else { Tolerate::EmptyFolders };
            let Listing { inputs, skipped } = self.paths.list(tolerate)?;
            let found = reconcile(&mut state, inputs, self.shape.separator, consumers)?;
            *lock(&self.found) = Some(Arc::new(found.inputs));
            (work.notices, work.skipped, reread, restarted) =
                (found.notices, skipped, found.reread, found.restarted);
            work.skipped.extend((found.copies > 0).then(|| (COPY.into(), found.copies)));
        }
        let inputs = lock(&self.found).clone().unwrap_or_default();
        let mut taken = 0;
        for stream in state.streams.iter_mut().filter(|stream| stream.read.offset < stream.known.0) {
            let Some(input) = inputs.get(&stream.id).cloned() else { continue };
            let end = survey::cut(&input, stream, max_bytes - taken, self.shape.separator)
                .map_err(input.failed())?;
            let start = std::mem::replace(&mut stream.read, end);
            let (stop, edited_until) = (Some(end.offset), stream.edited_until);
            work.extents.push(Extent { input, stream: stream.id, start, stop, edited_until });
            taken += end.offset - start.offset;
            if taken >= max_bytes {
                break;
            }
        }
        if state == before && work.notices.is_empty() && !restarted {
            return Ok(None);
        }
        let (position, bytes) = (state.save()?, work.bytes());
        Ok(Some(Portion { rows: self.table(Some(work)), position, bytes, restarted, reread }))
    }

    fn gone(&self, mut state: State) -> Result<Vec<String>> {
        let listed = self.paths.list(Tolerate::Anything)?.inputs;
        let Reconciled { inputs, .. } =
            reconcile(&mut state, listed, self.shape.separator, Consumers::default())?;
        let gone = state.streams.into_iter().filter(|s| s.read.offset > 0 && !inputs.contains_key(&s.id));
        Ok(gone.map(|stream| stream.path).collect())
    }
}

async fn blocking<T: Send + 'static>(job: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(job).await.map_err(|error| Error::Internal(error.to_string()))?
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

    async fn next(&self, request: Request<'_>) -> Result<Option<Portion>> {
        let (files, state, max_bytes) = (self.clone(), State::load(request.position)?, request.max_bytes);
        let must_look = request.starts_run || request.position.is_none() || lock(&self.found).is_none();
        let look = must_look.then_some(request.consumers);
        blocking(move || files.portion(state, max_bytes, look)).await
    }

    async fn vanished(&self, position: &Position) -> Result<Vec<String>> {
        let (files, state) = (self.clone(), State::load(Some(position))?);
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
