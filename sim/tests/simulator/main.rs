//! The simulator's own tests. Kernels are hand-written PTX or compiled cases, so nothing needs a CUDA compiler.

#[path = "../../examples/ptx-case/card.rs"]
mod card;
#[path = "../../examples/ptx-case/case.rs"]
mod case;

mod capture;
mod clusters;
mod corpus;
mod counters;
mod fault_injection;
mod four_bit;
mod fp8;
mod instructions;
mod kernel_faults;
mod limits;
mod mbarriers;
mod pipeline;
mod rig;
mod sampling;
mod streams;
mod tcgen05;
mod tcgen05_fp4;
mod tma;
mod truncation;
mod warps;
mod wgmma;
