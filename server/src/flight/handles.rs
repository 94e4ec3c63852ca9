//! Queries that a client refers to by a handle. Each token has its own, so it can reach no other's.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use indexmap::IndexMap;
use tokio::sync::watch;
use tonic::Status;
use weir_engine::lock;

use crate::access::Token;
use crate::serve::queries::Query;

/// Past either, a token's least recently used handles are forgotten.
const MAX_HANDLES: usize = 4096;
const MAX_BYTES: usize = 32 << 20;
const IDLE: Duration = Duration::from_hours(24);

pub struct Handle {
    pub query: Query,
    pub cancelled: watch::Sender<bool>,
}

impl Handle {
    fn bytes(&self) -> usize {
        let values = self.query.parameters.iter().map(|(name, value)| name.len() + value.size());
        self.query.sql.len() + values.sum::<usize>()
    }
}

struct Shelf {
    handles: IndexMap<Bytes, Arc<Handle>>,
    bytes: usize,
    used: Instant,
}

impl Shelf {
    fn remove(&mut self, id: &[u8]) {
        self.bytes -= self.handles.shift_remove(id).map_or(0, |handle| handle.bytes());
    }
}

#[derive(Default)]
pub struct Handles(Mutex<HashMap<String, Shelf>>);

impl Handles {
    pub fn add(&self, token: &Token, query: Query) -> Bytes {
        let id = Bytes::from(format!("{:032x}", fastrand::u128(..)));
        self.set(token, id.clone(), query);
        id
    }

    pub fn set(&self, token: &Token, id: Bytes, query: Query) {
        let mut shelves = lock(&self.0);
        shelves.retain(|_, shelf| !shelf.handles.is_empty() && shelf.used.elapsed() < IDLE);
        let empty = || Shelf { handles: IndexMap::new(), bytes: 0, used: Instant::now() };
        let shelf = shelves.entry(token.digest.clone()).or_insert_with(empty);
        shelf.remove(&id);
        while (shelf.handles.len() >= MAX_HANDLES || shelf.bytes > MAX_BYTES)
            && let Some(oldest) = shelf.handles.keys().next().cloned()
        {
            shelf.remove(&oldest);
        }
        let handle = Handle { query, cancelled: watch::Sender::new(false) };
        (shelf.bytes, shelf.used) = (shelf.bytes + handle.bytes(), Instant::now());
        shelf.handles.insert(id, Arc::new(handle));
    }

    pub fn get(&self, token: &Token, id: &[u8]) -> Result<Arc<Handle>, Status> {
        let mut shelves = lock(&self.0);
        let found = shelves.get_mut(&token.digest).and_then(|shelf| {
            let (index, _, handle) = shelf.handles.get_full(id)?;
            let handle = Arc::clone(handle);
            shelf.handles.move_index(index, shelf.handles.len() - 1);
            shelf.used = Instant::now();
            Some(handle)
        });
        found.ok_or_else(|| Status::not_found("the statement is closed, used or unknown; send it again"))
    }

    pub fn remove(&self, token: &Token, id: &[u8]) {
        lock(&self.0).get_mut(&token.digest).into_iter().for_each(|shelf| shelf.remove(id));
    }
}
