//! What all requests share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use axum::extract::State;
use tokio::sync::Semaphore;

use super::batch_store::BatchStore;
use super::jobs::Jobs;
use super::metrics::Metrics;
use super::record::random_id;
use super::throttle::Throttle;
use super::{AccessPolicy, ModelRegistry, Pool};
use crate::remote::MAX_BODY_BYTES;

/// The most bytes held by requests that are not yet queued, and by those that keep a picture to paste an edit into.
pub const MAX_BYTES_HELD: usize = 16 * MAX_BODY_BYTES;

/// The most prompts that are at the endpoint at once, for each device.
const ASKED_PER_DEVICE: usize = 4;

/// For each flag that only the operator can set, the digests of the values that describe this server.
pub type FlagDigests = BTreeMap<String, Vec<String>>;

pub struct Server {
    pub(super) flags: FlagDigests,
    pub(super) registry: ModelRegistry,
    pub(super) pool: Pool,
    pub(super) access: AccessPolicy,
    pub(super) client_timeout: Duration,
    pub(super) started: Instant,
    /// A permit for each byte of request that may be held.
    pub(super) body_bytes: Arc<Semaphore>,
    pub(super) throttle: Throttle,
    /// A permit for each request that may wait for its prompt to be expanded, and for each that may be at the endpoint.
    pub(super) expanding: Semaphore,
    pub(super) asking: Arc<Semaphore>,
    pub(super) metrics: Arc<Metrics>,
    pub(super) jobs: Jobs,
    pub(super) batches: BatchStore,
    /// Whether the default model has yet to be loaded before the server calls itself ready.
    pub(super) is_preloading: AtomicBool,
}

pub type Shared = State<Arc<Server>>;

impl Server {
    pub fn new(registry: ModelRegistry, pool: Pool, access: AccessPolicy, client_timeout: Duration) -> Self {
        let (body_bytes, throttle) = (Arc::new(Semaphore::new(MAX_BYTES_HELD)), Throttle::default());
        let expanding = Semaphore::new(pool.capacity);
        let asking = Arc::new(Semaphore::new(ASKED_PER_DEVICE * pool.statuses().len()));
        Self {
            flags: FlagDigests::new(),
            registry,
            pool,
            access,
            client_timeout,
            started: Instant::now(),
            body_bytes,
            throttle,
            expanding,
            asking,
            metrics: Arc::new(Metrics::new()),
            jobs: Jobs::default(),
            batches: BatchStore::new(random_id()),
            is_preloading: false.into(),
        }
    }

    pub fn with_preload(self, preloads: bool) -> Self {
        Self { is_preloading: preloads.into(), ..self }
    }

    pub fn with_flags(self, flags: FlagDigests) -> Self {
        Self { flags, ..self }
    }
}
