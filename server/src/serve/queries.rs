//! Runs one query for one caller, within limits, and records it. Every protocol comes through here.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::execution::{FunctionRegistry, SessionState, TaskContext};
use datafusion::logical_expr::{LogicalPlan, ScalarUDF};
use datafusion::physical_plan::execute_stream;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tonic::Status;
use weir_engine::config::Size;
use weir_engine::sql::analyse;
use weir_engine::store::{Snapshot, Store};
use weir_engine::{Engine, Principal, lock};

use super::audit::{Audit, Entry, Progress};
use super::failure::status;
use super::memory::QueryMemory;
use super::metrics::Metrics;
use super::{Caller, Parameters, bounded, plain, statement};
use crate::access::{Token, Tokens};

/// How long a client may leave its results unread.
const STALL: Duration = Duration::from_secs(30);
/// How often a running query's token is looked at again.
const RECHECK: Duration = Duration::from_millis(500);
/// What all queries together may spill to disk, as a multiple of one's memory.
const SPILL_FACTOR: u64 = 16;

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// From a query's arrival to its last row.
    pub time: Duration,
    pub memory: Size,
    /// How many run at once. One token has at most half.
    pub concurrency: usize,
}

impl Limits {
    /// What one column of one batch may take.
    fn value_bytes(&self) -> usize {
        self.memory.0 as usize / 4
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Query {
    pub sql: String,
    pub parameters: Parameters,
}

impl Query {
    pub fn new(sql: &str) -> Self {
        Self { sql: sql.to_owned(), parameters: Vec::new() }
    }
}

pub(crate) struct Description {
    pub columns: SchemaRef,
    pub parameters: Schema,
}

/// Dropping it cancels the query.
pub(crate) struct Results {
    pub schema: SchemaRef,
    pub batches: BoxStream<'static, Result<RecordBatch, Status>>,
}

pub(crate) struct Queries {
    pub limits: Limits,
    pub audit: Audit,
    engine: Engine,
    store: Store,
    threads: Handle,
    metrics: Arc<Metrics>,
    environment: RuntimeEnv,
    bounded: Vec<Arc<ScalarUDF>>,
    common_memory: Arc<Mutex<usize>>,
    turns: Arc<Semaphore>,
    turns_by_token: Mutex<HashMap<String, Arc<Semaphore>>>,
}

impl Queries {
    pub(super) fn new(
        engine: &Engine,
        store: &Store,
        limits: Limits,
        threads: Handle,
        audit: Audit,
        metrics: Arc<Metrics>,
    ) -> weir_engine::Result<Self> {
        let engine = engine.with_memory(limits.memory)?;
        let blank = engine.session(&Principal::default(), Snapshot::default())?.state();
        let spill = limits.memory.0.saturating_mul(SPILL_FACTOR);
        Ok(Self {
            environment: RuntimeEnvBuilder::new().with_max_temp_directory_size(spill).build()?,
            bounded: bounded::functions(&blank, limits.value_bytes())?,
            turns: Arc::new(Semaphore::new(limits.concurrency)),
            turns_by_token: Mutex::default(),
            common_memory: Arc::default(),
            store: store.clone(),
            limits,
            audit,
            engine,
            threads,
            metrics,
        })
    }

    /// The tables that `token` sees, by name.
    pub async fn tables(&self, token: &Token) -> Result<Vec<(String, SchemaRef)>, Status> {
        let state = self.session(token, false).map_err(status)?;
        let (catalogue, mut tables) = (state.schema_for_ref("any").map_err(status)?, Vec::new());
        for name in catalogue.table_names() {
            let table = catalogue.table(&name).await.map_err(status)?;
            tables.extend(table.map(|table| (name, plain::schema(&table.schema()))));
        }
        tables.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(tables)
    }

    /// Plans a query and does not run it. Only a failure is recorded, since no run will follow it.
    pub async fn describe(self: &Arc<Self>, caller: &Caller, query: &Query) -> Result<Description, Status> {
        let entry = self.audit.begin(caller, "query", &query.sql)?;
        let (this, token, query) = (Arc::clone(self), Arc::clone(&caller.token), query.clone());
        let job = async move {
            let (state, plan) = this.plan(&token, &query.sql).await?;
            let parameters = statement::parameters(&plan)?;
            let plan = match query.parameters.is_empty() && !parameters.fields().is_empty() {
                // Types that depend on a missing value are settled when it comes.
                true => analyse(&state, plan.clone()).unwrap_or(plan),
                false => analyse(&state, statement::bind(plan, &query.parameters)?).map_err(status)?,
            };
            Ok(Description { columns: plain::schema(plan.schema().as_arrow()), parameters })
        };
        let outcome = self.supervise(&caller.token, job, std::future::pending()).await;
        outcome.inspect_err(|failure| self.record(entry, Some(failure)))
    }

    /// The query ends early if `cancelled` does.
    pub async fn run(
        self: &Arc<Self>,
        caller: &Caller,
        query: Query,
        cancelled: impl Future<Output = ()> + Send + 'static,
    ) -> Result<Results, Status> {
        let entry = self.audit.begin(caller, "query", &query.sql)?;
        let ((planned, schema), (sender, receiver)) = (oneshot::channel(), mpsc::channel(2));
        let (token, progress) = (Arc::clone(&caller.token), Arc::clone(&entry.progress));
        let job = Arc::clone(self).execute(Arc::clone(&token), query, planned, sender, progress);
        let (this, (mut verdict, ended)) = (Arc::clone(self), oneshot::channel());
        tokio::spawn(async move {
            let abandoned = async {
                tokio::select! {
                    () = cancelled => {}
                    () = verdict.closed() => {}
                }
            };
            let outcome = this.supervise(&token, job, abandoned).await;
            this.record(entry, outcome.as_ref().err());
            verdict.send(outcome).ok();
        });
        let ended = ended.map(|outcome| outcome.unwrap_or_else(|_| Err(interrupted()))).shared();
        let schema = tokio::select! {
            biased;
            Ok(schema) = schema => schema,
            Err(failure) = ended.clone() => return Err(failure),
            else => return Err(interrupted()),
        };
        // A failure must not wait for the job, which may be deep in a computation.
        let batches = futures::stream::try_unfold((receiver, ended), |(mut receiver, ended)| async move {
            tokio::select! {
                biased;
                Some(batch) = receiver.recv() => Ok(Some((batch, (receiver, ended)))),
                Err(failure) = ended.clone() => Err(failure),
                else => Ok(None),
            }
        });
        Ok(Results { schema, batches: batches.boxed() })
    }

    pub fn record(&self, entry: Entry, failure: Option<&Status>) {
        self.metrics.observe(&entry, failure);
        entry.finish(failure);
    }

    /// Runs `job` on the query threads when its turn comes. The clock runs here, where nothing hogs.
    async fn supervise<T: Send + 'static>(
        &self,
        token: &Token,
        job: impl Future<Output = Result<T, Status>> + Send + 'static,
        cancelled: impl Future<Output = ()>,
    ) -> Result<T, Status> {
        let (own, all) = (self.turns_of(token), Arc::clone(&self.turns));
        let mut task = JoinSet::new();
        let in_turn = async move {
            let _turns = (own.acquire().await, all.acquire().await);
            job.await
        };
        task.spawn_on(in_turn, &self.threads);
        let revoked = async {
            sleep(RECHECK).await;
            while Tokens::of(&self.store).still_holds(token) {
                sleep(RECHECK).await;
            }
        };
        tokio::select! {
            biased;
            () = cancelled => Err(Status::cancelled("the query was cancelled")),
            outcome = task.join_next() => outcome.and_then(Result::ok).unwrap_or_else(|| Err(interrupted())),
            () = revoked => Err(Status::unauthenticated("the token has expired, or was revoked")),
            () = sleep(self.limits.time) => {
                Err(Status::deadline_exceeded(format!("the query passed its time limit of {:?}", self.limits.time)))
            }
        }
    }

    fn turns_of(&self, token: &Token) -> Arc<Semaphore> {
        let mut all = lock(&self.turns_by_token);
        all.retain(|_, turns| Arc::strong_count(turns) > 1);
        let half = || Arc::new(Semaphore::new(self.limits.concurrency.div_ceil(2)));
        Arc::clone(all.entry(token.digest.clone()).or_insert_with(half))
    }

    pub fn running(&self) -> usize {
        self.limits.concurrency - self.turns.available_permits()
    }

    async fn execute(
        self: Arc<Self>,
        token: Arc<Token>,
        query: Query,
        planned: oneshot::Sender<SchemaRef>,
        sender: mpsc::Sender<RecordBatch>,
        progress: Arc<Progress>,
    ) -> Result<(), Status> {
        let (mut state, plan) = self.plan(&token, &query.sql).await?;
        let plan = state.optimize(&statement::bind(plan, &query.parameters)?).map_err(status)?;
        let schema = plain::schema(plan.schema().as_arrow());
        let batch_rows = &mut state.config_mut().options_mut().execution.batch_size;
        *batch_rows = bounded::batch_rows(&plan, self.limits.value_bytes()).map_err(status)?.min(*batch_rows);
        let physical = state.query_planner().create_physical_plan(&plan, &state).await.map_err(status)?;
        let memory = QueryMemory::new(self.limits.memory.0 as usize, Arc::clone(&self.common_memory));
        let environment = RuntimeEnv { memory_pool: Arc::new(memory), ..self.environment.clone() };
        let context = TaskContext::from(&state).with_runtime(Arc::new(environment));
        let mut batches = execute_stream(physical, Arc::new(context)).map_err(status)?;
        planned.send(Arc::clone(&schema)).ok();
        while let Some(batch) = batches.try_next().await.map_err(status)? {
            let batch = plain::rows(&batch, &schema).map_err(status)?;
            let rows = batch.num_rows();
            let stalled = |_| Status::deadline_exceeded(format!("the client read nothing for {STALL:?}"));
            let sent = timeout(STALL, sender.send(batch)).await.map_err(stalled)?;
            sent.map_err(|_| Status::cancelled("the client went away"))?;
            progress.add(rows);
        }
        Ok(())
    }

    async fn plan(&self, token: &Token, sql: &str) -> Result<(SessionState, LogicalPlan), Status> {
        let parsed = statement::parse(sql)?;
        let state = self.session(token, false).map_err(status)?;
        let plan = statement::plan(&state, sql, parsed).await?;
        if !matches!(plan, LogicalPlan::Explain(_) | LogicalPlan::Analyze(_)) {
            return Ok((state, plan));
        }
        let state = self.session(token, true).map_err(status)?;
        let plan = statement::plan(&state, sql, statement::parse(sql)?).await?;
        Ok((state, plan))
    }

    fn session(&self, token: &Token, opaque_scans: bool) -> weir_engine::Result<SessionState> {
        let snapshot = self.store.snapshot()?;
        let principal = Principal { opaque_scans, ..token.principal() };
        let mut state = self.engine.session(&principal, snapshot)?.state();
        for function in &self.bounded {
            state.register_udf(Arc::clone(function))?;
        }
        state.register_function_rewrite(Arc::new(super::joining::MeasureOperands(
            self.limits.value_bytes(),
        )))?;
        Ok(state)
    }
}

fn interrupted() -> Status {
    Status::internal("the query was interrupted")
}
