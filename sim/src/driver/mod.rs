//! A device's primary context: its memory, modules, streams, events and graphs.
//!
//! Nothing that is put on a stream runs until the host waits for it, or for something that depends on it. The first
//! fault in such work is sticky: every later call on the context returns it.

mod capture;
mod cluster;
mod memory;
mod module;
mod queue;
mod report;
mod stream;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use capture::CaptureMode;
pub use module::LaunchShape;

use crate::arch::Device;
use crate::error::{Code, Error, Result};
use crate::exec::{Defect, GlobalMemory, MAP_BYTES, Rules, TiledTensor};

/// Names a module, function, stream, event or graph. Never reused, so a stale one is always caught.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct Handle(pub u64);

impl Handle {
    /// The legacy default stream, which is ordered with every blocking stream.
    pub const NULL_STREAM: Self = Self(0);

    fn fresh() -> Self {
        // Small numbers have meanings of their own as streams, and stand for contexts.
        static NEXT: AtomicU64 = AtomicU64::new(0x1000);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

pub struct Context {
    device: Device,
    memory: GlobalMemory,
    /// What each allocation is charged, by address.
    charges: HashMap<u64, u64>,
    /// The most that they have added up to.
    peak_charge: u64,
    /// Page-locked host memory, by address.
    pinned: BTreeMap<usize, memory::Pinned>,
    modules: HashMap<Handle, Arc<module::Module>>,
    functions: HashMap<Handle, module::Function>,
    streams: BTreeMap<Handle, stream::Stream>,
    events: HashMap<Handle, stream::Event>,
    /// Captures in progress, by the stream that began them.
    captures: HashMap<Handle, capture::Capture>,
    graphs: HashMap<Handle, capture::Graph>,
    executables: HashMap<Handle, capture::Graph>,
    queue: queue::Queue,
    report: Option<report::Report>,
    /// A defect, and the text in the names of the kernels that have it.
    broken: Option<(String, Defect)>,
    rules: Rules,
    /// The launches that have been sampled since memory was last freed.
    sampled: HashSet<module::Signature>,
    fault: Option<Error>,
}

impl Context {
    pub fn new(device: Device) -> Result<Self> {
        let context = Self {
            device,
            memory: GlobalMemory::default(),
            charges: HashMap::new(),
            peak_charge: 0,
            pinned: BTreeMap::new(),
            modules: HashMap::new(),
            functions: HashMap::new(),
            streams: BTreeMap::from([(Handle::NULL_STREAM, stream::Stream::new(true))]),
            events: HashMap::new(),
            captures: HashMap::new(),
            graphs: HashMap::new(),
            executables: HashMap::new(),
            queue: queue::Queue::default(),
            report: None,
            broken: None,
            rules: Rules::default(),
            sampled: HashSet::new(),
            fault: None,
        };
        context.check_room_for_context().map(|()| context)
    }

    /// Sets what kernels may rely on.
    pub fn hold_kernels_to(&mut self, rules: Rules) {
        self.rules = rules;
    }

    /// `cuTensorMapEncodeTiled`. Like a real driver, it does not look at the memory that the map describes.
    pub fn encode_tensor_map(&self, tensor: &TiledTensor) -> Result<[u8; MAP_BYTES]> {
        tensor.encode(&self.device)
    }

    /// Whether a handle names something in this context.
    pub(crate) fn owns(&self, handle: Handle) -> bool {
        self.modules.contains_key(&handle)
            || self.functions.contains_key(&handle)
            || self.streams.contains_key(&handle)
            || self.events.contains_key(&handle)
            || self.graphs.contains_key(&handle)
            || self.executables.contains_key(&handle)
    }

    /// Fails with the sticky fault, if there has been one.
    pub(crate) fn healthy(&self) -> Result {
        self.fault.clone().map_or(Ok(()), Err)
    }
}

fn unknown(kind: &str, handle: Handle) -> Error {
    Code::InvalidHandle.because(format!("{:#x} is not a live {kind} of this context", handle.0))
}
