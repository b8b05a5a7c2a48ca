//! Runs decoded programs: a grid on the host's cores, a cluster of blocks on one core, a warp until it must wait.
//!
//! An instruction is a closure over a [`Machine`], the state that one warp can see. The interpreter itself knows only
//! the few operations that decide who runs next; see [`Op`].

mod access;
mod async_copy;
mod barriers;
mod block;
mod bulk_copy;
mod cluster;
mod columns;
mod counters;
mod defect;
mod global;
mod grid;
mod history;
mod loans;
mod mbarrier;
mod operand;
mod ordering;
mod presets;
mod product;
mod readers;
mod registers;
mod sample;
mod shared;
mod shared_access;
pub mod simd;
mod tensor_access;
pub mod tensor_core;
mod tensor_map;
mod tensor_memory;
mod tensor_mma;
mod truncation;
mod warp;
mod wgmma;

pub use access::{Address, Words, space_of, window};
pub use bulk_copy::{BulkLoad, Extent};
pub use counters::Counters;
pub use defect::Defect;
pub use global::GlobalMemory;
pub use grid::{Launch, Rules};
pub use loans::Slot;
pub use mbarrier::Phase;
pub use operand::Form;
pub use ordering::MAX_WARPS;
pub use presets::Preset;
pub use product::{Accumulation, DEPTH_BYTES, Element};
pub use registers::{ALL_LANES, JUNK, LANES, Lane, Mask, Reg, Registers, each_lane, mask_of};
pub use shared::SHARED_BASE;
pub use tensor_access::{Shape, Transfer};
pub use tensor_map::{MAP_ALIGNMENT, MAP_BYTES, MAX_RANK, TiledTensor};
pub use tensor_mma::{Kind, Source, TensorMma};
pub use wgmma::{Multiplicand, Wgmma};

use crate::error::Code;

/// One kernel, decoded.
pub struct Program {
    pub instructions: Vec<Instruction>,
    /// The PTX line of each instruction.
    pub lines: Vec<u32>,
    /// Rows in a warp's register file. The first `preset_rows` hold the presets and are never written.
    pub rows: u32,
    pub preset_rows: u32,
    pub presets: Vec<(Reg, Preset)>,
    /// How many registers are ever lent to an asynchronous instruction.
    pub slots: u32,
    /// The offset and size of each kernel parameter.
    pub parameters: Vec<(u32, u32)>,
    /// Includes the padding that aligns dynamic shared memory, which follows.
    pub static_shared_bytes: u32,
    pub local_bytes: u32,
    /// The result depends on the order of global atomics, so blocks must run one after another.
    pub order_matters: bool,
}

pub struct Instruction {
    pub op: Op,
    pub guard: Option<Guard>,
    pub in_main_loop: bool,
}

#[derive(Clone, Copy)]
pub struct Guard {
    pub predicate: Reg,
    pub negated: bool,
}

pub enum Op {
    /// Lanes act alone.
    Independent(Action),
    /// Lanes wait for the others that `members` names, then act together.
    Collective {
        members: Members,
        action: Action,
    },
    /// May find that it cannot go on yet, and is then tried again when something has changed.
    Blocking {
        members: Option<Members>,
        action: Action,
    },
    /// `bar.warp.sync`, which lanes may reach at different places.
    SyncWarp {
        members: Reg,
    },
    Barrier {
        id: Reg,
        threads: Option<Reg>,
        wait: bool,
    },
    /// `barrier.cluster.wait`, or its `arrive`.
    ClusterBarrier {
        wait: bool,
    },
    Branch {
        target: usize,
    },
    /// `brx.idx`.
    Switch {
        index: Reg,
        targets: Box<[usize]>,
    },
    Exit,
}

impl Op {
    /// Where it may jump to.
    pub fn targets(&mut self) -> &mut [usize] {
        match self {
            Self::Branch { target } => std::slice::from_mut(target),
            Self::Switch { targets, .. } => targets,
            _ => &mut [],
        }
    }
}

#[derive(Clone, Copy)]
pub enum Members {
    /// `.aligned`: all 32 lanes, none of which may have exited.
    WholeWarp,
    /// A `membermask` operand.
    Named(Reg),
}

pub type Action = Box<dyn Fn(&mut Machine) -> Outcome + Send + Sync>;
pub type Outcome<T = ()> = Result<T, Box<Fault>>;

/// Everything that an instruction can touch.
pub struct Machine<'a> {
    pub registers: Registers<'a>,
    /// The lanes that execute this instruction; never empty.
    pub active: Mask,
    pub counters: &'a mut Counters,
    in_main_loop: bool,
    launch: &'a Launch<'a>,
    blocks: block::Blocks<'a>,
    /// Each lane's local memory, one after another.
    local: &'a mut [u8],
    clock: &'a mut ordering::Clock,
    copies: &'a mut async_copy::CopyQueue,
    footprints: &'a mut counters::Footprints,
    status: &'a mut warp::Status,
    /// Set by an [`Op::Blocking`] that cannot go on.
    awaited: Option<block::Awaited>,
    /// Nothing else can run, so the next `try_wait` that would block fails instead.
    time_is_up: bool,
}

impl Machine<'_> {
    /// `fence.proxy.async`, where it covers shared memory.
    pub fn fence_proxy(&mut self) {
        self.clock.fence_proxy(self.active);
    }

    /// Lets time pass for this warp, and tells it. It is no measure of anything, but it only ever grows.
    pub fn pass_time(&mut self, nanoseconds: u64) -> u64 {
        self.status.time += nanoseconds;
        self.status.time
    }

    fn warp_in_block(&self) -> usize {
        self.clock.warp() % self.launch.warps()
    }

    /// An operand that every active lane must agree on.
    fn uniform(&self, reg: Reg) -> Outcome<u64> {
        let values = self.registers.widened(reg);
        let first = values[self.active.trailing_zeros() as usize];
        match self.active & mask_of(|lane| values[lane] != first) {
            0 => Ok(first),
            others => Err(Fault::misuse(others.trailing_zeros() as usize, "the lanes must agree on this operand")),
        }
    }

    fn misuse(&self, cause: impl Into<String>) -> Box<Fault> {
        Fault::misuse(self.active.trailing_zeros() as usize, cause)
    }
}

/// Something that a lane did wrong. The layers above add where it happened.
pub struct Fault {
    code: Code,
    lane: usize,
    cause: String,
}

impl Fault {
    #[cold]
    pub fn new(code: Code, lane: usize, cause: impl Into<String>) -> Box<Self> {
        Box::new(Self { code, lane, cause: cause.into() })
    }

    /// A breach of the ISA's rules that is not a bad address.
    fn misuse(lane: usize, cause: impl Into<String>) -> Box<Self> {
        Self::new(Code::LaunchFailed, lane, cause)
    }
}
