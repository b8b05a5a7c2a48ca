//! Runs decoded programs.
//!
//! An instruction is a closure over a [`WarpContext`], the state that one warp can see. The scheduler itself knows only
//! the few operations that decide who runs next; see [`Op`]. Each folder uses only those after it in this order:
//! `scheduler`, `instructions`, `state`, `memory`, `mma`.

mod action;
mod counters;
mod fault;
mod injection;
mod instructions;
mod launch;
mod memory;
pub mod mma;
mod program;
mod read_only_registers;
mod registers;
mod scheduler;
mod simd;
mod state;
mod vector_clock;
mod warp_context;

pub use action::{Action, specialise};
pub use counters::{Counters, Direction, Footprints};
pub use fault::{Fault, Outcome};
pub use injection::{InjectedFault, corrupt, corrupt_chunk};
pub use instructions::{
    BulkLoad, GlobalOperand, MmaKind, Phase, Tcgen05Mma, Tcgen05OperandA, TmemShape, TmemTransfer, Wgmma, WgmmaOperandA,
};
pub use launch::{Launch, Semantics, coordinates};
pub use memory::{
    Address, GlobalMemory, MAP_ALIGNMENT, MAP_BYTES, MAX_RANK, SHARED_BASE, TensorMapParams, space_of, window,
};
pub use program::{Guard, Instruction, Members, Op, Program};
pub use read_only_registers::{BlockPosition, ReadOnlyReg};
pub use registers::{ALL_LANES, LANES, Lane, Mask, POISON, Reg, RegisterFile, WARPGROUP, Words, each_lane, mask_of};
pub use state::Slot;
pub use vector_clock::{
    AsyncQueue, AsyncToken, Clock, HappensBefore, MAX_MBARRIERS, MAX_WARPS, Timestamp, VectorClock, WHOLE_WARP,
};
pub use warp_context::{WarpContext, WarpStatus};
