//! The buffers that a device keeps from step to step, so that a step allocates and uploads nothing.

use std::collections::HashMap;
use std::sync::Arc;

use layerdiff_core::BackendError;

/// The most bytes of scratch memory that are kept, and the most of tables.
const MAX_KEPT: usize = 64 << 20;

/// Scratch memory, and tables that the host has made.
pub(crate) struct Kept<M> {
    /// Each has its size, and is free while nothing else holds it.
    scratch: Vec<(usize, Arc<M>)>,
    tables: HashMap<Vec<u64>, Arc<M>>,
    table_bytes: usize,
}

impl<M> Kept<M> {
    pub fn new() -> Self {
        Self { scratch: Vec::new(), tables: HashMap::new(), table_bytes: 0 }
    }

    /// A free buffer of at least `bytes`. Launches run in order, so those that are still queued on it do no harm.
    pub fn scratch(
        &mut self,
        bytes: usize,
        reserve: impl FnOnce(usize) -> Result<M, BackendError>,
    ) -> Result<Arc<M>, BackendError> {
        if bytes > MAX_KEPT {
            return reserve(bytes).map(Arc::new);
        }
        let size = bytes.next_power_of_two();
        if let Some((_, free)) =
            self.scratch.iter().find(|(own, it)| *own == size && Arc::strong_count(it) == 1)
        {
            return Ok(free.clone());
        }
        if self.scratch.iter().map(|(own, _)| own).sum::<usize>() + size > MAX_KEPT {
            self.scratch.clear();
        }
        let new = Arc::new(reserve(size)?);
        self.scratch.push((size, new.clone()));
        Ok(new)
    }

    /// The table that `key` stands for. If it is not kept, `store` gives it and its size in bytes.
    pub fn table(
        &mut self,
        key: &[u64],
        store: impl FnOnce() -> Result<(M, usize), BackendError>,
    ) -> Result<Arc<M>, BackendError> {
        if let Some(known) = self.tables.get(key) {
            return Ok(known.clone());
        }
        let (memory, bytes) = store()?;
        self.table_bytes += bytes;
        if self.table_bytes > MAX_KEPT {
            self.tables.clear();
            self.table_bytes = bytes;
        }
        Ok(self.tables.entry(key.to_vec()).or_insert(Arc::new(memory)).clone())
    }
}
