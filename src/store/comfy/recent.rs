//! Keeps what was read from a folder for a moment, since each job of a batch and each row of a list asks again.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::Result;
use crate::base::lock;

/// A file that is added to a running server's folder is seen after at most this long.
const LIFETIME: Duration = Duration::from_secs(1);

type Slot<T> = Arc<Mutex<Option<(Instant, Arc<T>)>>>;

pub struct Recent<K, T>(Mutex<BTreeMap<K, Slot<T>>>);

impl<K: Ord + Clone, T> Recent<K, T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    /// Returns a fresh value. `read` is given the stale one, and holds up only those who ask for the same key.
    pub fn get(&self, key: &K, read: impl FnOnce(Option<&T>) -> Result<T>) -> Result<Arc<T>> {
        let slot = lock(&self.0).entry(key.clone()).or_default().clone();
        let mut slot = lock(&slot);
        if let Some((_, value)) = slot.as_ref().filter(|(read_at, _)| read_at.elapsed() < LIFETIME) {
            return Ok(value.clone());
        }
        let value = Arc::new(read(slot.as_ref().map(|(_, stale)| &**stale))?);
        *slot = Some((Instant::now(), value.clone()));
        Ok(value)
    }
}
