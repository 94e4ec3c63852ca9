//! Watches a followed source's topics from a thread, so that no epoch waits for a cluster that is down.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use weir_engine::{Error, Result, lock};

use super::cluster::{Cluster, Survey};
use super::fault::Fault;

const INTERVAL: Duration = Duration::from_secs(2);

type Sight = Result<Arc<[Survey]>, Fault>;

pub struct Lookout {
    cluster: Arc<Cluster>,
    latest: Arc<Mutex<Sight>>,
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

pub fn look(cluster: &Cluster, topics: &[String]) -> Sight {
    topics.iter().map(|topic| cluster.survey(topic)).collect()
}

impl Lookout {
    /// Waits for the first look.
    pub fn start(cluster: &Arc<Cluster>, topics: &[String]) -> Result<Self> {
        let latest = Arc::new(Mutex::new(look(cluster, topics)));
        let (stop, stopped) = mpsc::channel();
        let (watched, topics, shared) = (Arc::clone(cluster), topics.to_vec(), Arc::clone(&latest));
        let watch = move || {
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let sight = look(&watched, &topics);
                *lock(&shared) = sight;
            }
        };
        let thread = thread::Builder::new().name("kafka-lookout".into()).spawn(watch);
        let thread = thread.map_err(Error::at("starting a thread"))?;
        Ok(Self { cluster: Arc::clone(cluster), latest, thread: Some((stop, thread)) })
    }

    pub fn latest(&self) -> Sight {
        lock(&self.latest).clone()
    }

    /// An outage that someone else met first. It stands until the next look.
    pub fn report(&self, fault: &Fault) {
        *lock(&self.latest) = Err(fault.clone());
    }
}

impl Drop for Lookout {
    fn drop(&mut self) {
        self.cluster.abandon();
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            drop(thread.join());
        }
    }
}
