//! The CUDA back end: each list of operations becomes one CUDA graph of our own kernels.

mod compiler;
pub mod cubins;
mod dispatcher;
mod driver;
mod gpu_spec;
mod launch;
mod native;
mod nvrtc;
mod records;
mod stream_order;
mod target;
mod tiling;
mod tuning;

use std::collections::BTreeMap;
use std::sync::Arc;

use rayon::prelude::*;
use sha2::{Digest, Sha256};

use self::compiler::Platform;
use self::cubins::{CubinLoader, Cubins};
use self::driver::{Allocation, Card, Context, Module};
use self::stream_order::Step;
use super::op::{Op, Precision};
use super::{Bindings, ByteSize, Device, Executable, Memory};
use crate::{Error, Result};
pub use compiler::CompilerOptions;
pub use dispatcher::{AttentionPath, ConvPath, Dispatcher, Paths};
pub use driver::{Event, MemoryKind, Pinned, Stream};
pub use gpu_spec::GpuSpec;
pub use launch::Launch;
pub use native::{Instruction, KernelGroup, Native};
pub use records::{Effort, Records};
pub use target::{Release, Target};
pub use tiling::Tiling;
pub use tuning::{Choice, Tuning};

/// Whether a device of this name is the simulated GPU, whose times mean nothing. Use it only to label output.
pub fn is_simulator(name: &str) -> bool {
    name.starts_with("Simulated")
}

/// A card that is present and supported.
pub struct Gpu {
    card: Card,
    /// The card's own compute capability. `target` is the one of [`Target::all`] whose kernels it runs.
    capability: Target,
    target: Target,
}

impl Gpu {
    pub fn find(ordinal: usize) -> Result<Self> {
        match driver::device_count()? {
            0 => Err(Error::device("the NVIDIA driver sees no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES")),
            count if ordinal >= count => Err(Error::request(format_args!(
                "--device cuda:{ordinal}: there is no such GPU; the last is cuda:{}",
                count - 1
            ))),
            _ => Self::supported(Card::get(ordinal)?),
        }
    }

    /// Returns the first supported card, or why the first card is unsupported.
    pub fn first() -> Result<Self> {
        let others = 1..driver::device_count()?;
        Self::find(0).or_else(|error| others.into_iter().find_map(|ordinal| Self::find(ordinal).ok()).ok_or(error))
    }

    /// Whether the host has no NVIDIA card for this process, as opposed to one that cannot be used.
    pub fn is_absent() -> bool {
        driver::is_absent()
    }

    /// Returns the ordinal of each supported card.
    pub fn all() -> Result<Vec<usize>> {
        let first = Self::first()?.ordinal();
        let is_usable = |&ordinal: &usize| {
            Self::find(ordinal).inspect_err(|why| log::warn!("GPU {ordinal} is left out: {why}")).is_ok()
        };
        Ok((first..driver::device_count()?).filter(is_usable).collect())
    }

    fn supported(card: Card) -> Result<Self> {
        let capability = Target(10 * card.capability.0 + card.capability.1);
        let Some(target) = capability.served_by() else {
            let targets = Vec::from_iter(Target::all().map(|target| target.to_string())).join(", ");
            let cause = format!("{} is {capability}, which is not supported. Use a card of {targets}", card.name);
            return Err(Error::device(cause));
        };
        Ok(Self { card, capability, target })
    }

    pub fn ordinal(&self) -> usize {
        self.card.ordinal
    }

    pub fn name(&self) -> &str {
        &self.card.name
    }

    pub fn spec(&self) -> GpuSpec {
        let Card { multiprocessors, ref name, .. } = self.card;
        GpuSpec { capability: self.capability, multiprocessors, full_rate: !name.contains("GeForce") }
    }

    /// Creates a context and loads the kernels, compiling any that are missing. No native kernel is selected yet.
    pub fn open(&self, options: &CompilerOptions, effort: Effort) -> Result<Cuda> {
        let context = Context::new(&self.card)?;
        let platform = Platform { target: self.target, driver: self.card.cuda_version / 1000 };
        let Cubins { release, modules } = CubinLoader { capability: self.capability, platform, options }.find()?;
        let load = |(name, cubin): &(&'static str, Vec<u8>)| {
            let refusal = || {
                Error::device(format_args!("the driver refuses the kernels that NVRTC {release} compiled"))
                    .and("Pass --jit, and an NVRTC no newer than the driver with --nvrtc")
            };
            Ok(((*name, Module::load(&context, cubin)?.ok_or_else(refusal)?), Sha256::digest(cubin)))
        };
        let (modules, digests): (_, Vec<_>) =
            modules.par_iter().map(load).collect::<Result<Vec<_>>>()?.into_iter().unzip();
        let records = Records::new(options.cache_dir.as_deref(), &self.card, digests, effort);
        let (native, tuning) = (Native::default(), Arc::new(records.read(Tuning::RECORD)));
        Ok(Cuda {
            name: self.card.name.clone(),
            memory_kind: self.card.memory_kind,
            compiler_warning: platform.warning(release, options),
            modules: Arc::new(modules),
            stream: Stream::new(&context)?,
            dispatcher: Dispatcher { native, tuning, ..Dispatcher::new(self.spec()) },
            records: Arc::new(records),
        })
    }
}

/// A GPU with the kernels loaded. Clones share its stream.
#[derive(Clone)]
pub struct Cuda {
    name: String,
    memory_kind: MemoryKind,
    compiler_warning: Option<String>,
    stream: Arc<Stream>,
    modules: Arc<BTreeMap<&'static str, Arc<Module>>>,
    dispatcher: Dispatcher,
    records: Arc<Records>,
}

impl Cuda {
    pub fn capability(&self) -> Target {
        self.dispatcher.spec.capability
    }

    pub fn memory_kind(&self) -> MemoryKind {
        self.memory_kind
    }

    /// Returns a warning if the kernels are from a compiler with a known fault.
    pub fn compiler_warning(&self) -> Option<&str> {
        self.compiler_warning.as_deref()
    }

    /// Returns the free and the total memory.
    pub fn memory(&self) -> Result<[ByteSize; 2]> {
        self.stream.context.memory()
    }

    /// Whether a kernel has faulted, after which the context fails every call.
    pub fn has_faulted(&self) -> bool {
        self.stream.has_faulted()
    }

    pub fn effort(&self) -> Effort {
        self.records.effort()
    }

    pub fn is_simulated(&self) -> bool {
        is_simulator(&self.name)
    }

    pub fn dispatcher(&self) -> &Dispatcher {
        &self.dispatcher
    }

    pub fn stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    pub fn records(&self) -> &Records {
        &self.records
    }

    /// Returns the same device with another dispatcher.
    pub fn with(&self, dispatcher: Dispatcher) -> Self {
        Self { dispatcher, ..self.clone() }
    }

    /// Compiles a single launch that belongs to no operation.
    ///
    /// # Safety
    ///
    /// The memory that it was given must outlive the executable.
    pub unsafe fn compile_launch(&self, launch: Launch) -> Result<Box<dyn Executable>> {
        // SAFETY: by this function's contract.
        unsafe { self.capture(&[vec![launch]], &[Step::Main(0)]) }
    }

    /// # Safety
    ///
    /// The memory that the launches were given must outlive the executable.
    unsafe fn capture(&self, launches: &[Vec<Launch>], steps: &[Step]) -> Result<Box<dyn Executable>> {
        // Message a kernel may load it, which is not allowed during capture.
        let find = |launch: &Launch| self.modules[launch.module].function(&launch.kernel, launch.shape.shared_bytes);
        let functions = launches.iter().map(|own| own.iter().map(find).collect()).collect::<Result<_>>()?;
        let encode = |launch: &Launch| self.stream.context.encode(&launch.maps);
        let maps: Vec<Vec<_>> = launches.iter().map(|own| own.iter().map(encode).collect()).collect::<Result<_>>()?;
        let (side, event) = (self.stream.sibling()?, Event::new(&self.stream)?);
        let graph = self.stream.capture(functions, |main, functions| {
            let run = |stream: &Stream, index: usize| {
                let mut kernels = launches[index].iter().zip(&functions[index]).zip(&maps[index]);
                kernels.try_for_each(|((launch, function), maps)| {
                    // SAFETY: `launch` mirrors the kernel's parameters, and our caller vouches for its memory.
                    unsafe { stream.launch(function, launch.shape, launch.arguments.as_ref(), maps) }
                })
            };
            let order = |first: &Stream, then: &Stream| first.record(&event).and_then(|()| then.wait_for(&event));
            steps.iter().try_for_each(|step| match *step {
                Step::Main(index) => run(main, index),
                Step::Side(index) => run(&side, index),
                Step::Fork => order(main, &side),
                Step::Join => order(&side, main),
            })
        })?;
        Ok(Box::new(graph))
    }
}

impl Device for Cuda {
    fn name(&self) -> &str {
        &self.name
    }

    fn check_precision(&self, precision: Precision) -> Result<()> {
        self.dispatcher.check_precision(precision, &self.name)
    }

    fn free_memory(&self) -> Result<Option<ByteSize>> {
        self.memory().map(|[free, _]| Some(free))
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Allocation::new(&self.stream, bytes)?))
    }

    unsafe fn compile(&self, ops: &[Op], bindings: &Bindings) -> Result<Box<dyn Executable>> {
        let launches = Vec::from_iter(ops.iter().map(|op| self.dispatcher.launches(op, bindings)));
        // SAFETY: each operation and its views have been checked against the bindings, for which our caller vouches.
        unsafe { self.capture(&launches, &stream_order::order(ops, bindings)) }
    }

    fn synchronize(&self) -> Result<()> {
        self.stream.synchronize()
    }
}
