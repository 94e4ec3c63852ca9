//! One query's memory: a floor that no other query can take, and above it a share of a common stock.

use std::fmt;
use std::sync::{Arc, Mutex};

use datafusion::common::{Result, resources_err};
use datafusion::execution::memory_pool::{MemoryLimit, MemoryPool, MemoryReservation};
use weir_engine::lock;

const FLOOR: usize = 32 << 20;
/// How many queries can be at their limit together.
const FULL_QUERIES: usize = 2;

#[derive(Debug)]
pub struct QueryMemory {
    limit: usize,
    used: Mutex<usize>,
    /// What all queries hold above their floors.
    common: Arc<Mutex<usize>>,
}

impl QueryMemory {
    pub fn new(limit: usize, common: Arc<Mutex<usize>>) -> Self {
        Self { limit, used: Mutex::default(), common }
    }

    fn resize(&self, size: impl FnOnce(usize) -> usize, may_refuse: bool) -> Result<()> {
        let mut used = lock(&self.used);
        let wanted = size(*used);
        if may_refuse && wanted > self.limit {
            return resources_err!("the query needs more than its {} MiB of memory", self.limit >> 20);
        }
        if wanted.max(*used) > FLOOR {
            let mut common = lock(&self.common);
            let all = *common - used.saturating_sub(FLOOR) + wanted.saturating_sub(FLOOR);
            if may_refuse && all > *common && all > self.limit.saturating_mul(FULL_QUERIES) {
                return resources_err!("other large queries hold the server's memory; try again later");
            }
            *common = all;
        }
        *used = wanted;
        Ok(())
    }
}

impl fmt::Display for QueryMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl MemoryPool for QueryMemory {
    fn name(&self) -> &str {
        "query"
    }

    fn grow(&self, _: &MemoryReservation, more: usize) {
        self.resize(|used| used + more, false).ok();
    }

    fn shrink(&self, _: &MemoryReservation, less: usize) {
        self.resize(|used| used.saturating_sub(less), false).ok();
    }

    fn try_grow(&self, _: &MemoryReservation, more: usize) -> Result<()> {
        self.resize(|used| used.saturating_add(more), true)
    }

    fn reserved(&self) -> usize {
        *lock(&self.used)
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.limit)
    }
}

#[cfg(test)]
mod tests {
    use datafusion::execution::memory_pool::MemoryConsumer;

    use super::*;

    #[test]
    fn large_queries_leave_each_small_one_its_floor() {
        let (limit, common) = (10 * FLOOR, Arc::default());
        let query = || {
            let pool: Arc<dyn MemoryPool> = Arc::new(QueryMemory::new(limit, Arc::clone(&common)));
            MemoryConsumer::new("test").register(&pool)
        };
        let [first, second, third, small] = [query(), query(), query(), query()];
        first.try_grow(limit).unwrap();
        assert!(first.try_grow(1).unwrap_err().to_string().contains("320 MiB"));
        second.try_grow(limit).unwrap();
        third.try_grow(3 * FLOOR).unwrap();
        small.try_grow(FLOOR).unwrap();
        assert!(small.try_grow(1).unwrap_err().to_string().contains("other large queries"));
        drop(first);
        small.try_grow(FLOOR).unwrap();
    }
}
