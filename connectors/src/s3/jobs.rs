//! Files are read and committed without `async`, so requests run on threads of their own.

use std::sync::{LazyLock, mpsc};

use tokio::runtime::{Builder, Handle, Runtime, RuntimeFlavor};
use weir_engine::{Error, Result};

const MOST_THREADS: usize = 8;

static THREADS: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    Builder::new_multi_thread().worker_threads(threads).thread_name("s3").enable_all().build()
});

pub(super) fn spawn(job: impl Future<Output = ()> + Send + 'static) -> Result<()> {
    let threads = THREADS.as_ref().map_err(|error| Error::Internal(format!("starting threads: {error}")))?;
    threads.spawn(job);
    Ok(())
}

/// If this thread runs tasks, another takes them while it waits.
pub(super) fn idle<T>(wait: impl FnOnce() -> T) -> T {
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(wait),
        _ => wait(),
    }
}

pub struct Job<T>(mpsc::Receiver<Result<T>>);

fn abandoned() -> Error {
    Error::Internal("a request to S3 was abandoned".into())
}

impl<T: Send + 'static> Job<T> {
    pub fn start(job: impl Future<Output = Result<T>> + Send + 'static) -> Result<Self> {
        let (sender, receiver) = mpsc::sync_channel(1);
        spawn(async move { drop(sender.send(job.await)) })?;
        Ok(Self(receiver))
    }

    pub fn wait(self) -> Result<T> {
        idle(|| self.0.recv()).map_err(|_| abandoned())?
    }

    pub fn outcome(&self) -> Option<Result<T>> {
        match self.0.try_recv() {
            Err(mpsc::TryRecvError::Empty) => None,
            received => Some(received.unwrap_or_else(|_| Err(abandoned()))),
        }
    }
}

pub fn wait<T: Send + 'static>(job: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    Job::start(job)?.wait()
}
