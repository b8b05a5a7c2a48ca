//! Turns one kernel's syntax tree into a [`crate::exec::Program`].
//!
//! Each instruction has a method that takes the modifiers and operands it understands and emits closures that carry it
//! out. Whatever a method leaves untaken is an error, so nothing is ever ignored.
//!
//! Closures capture register rows, and rows are assigned from live ranges, so a kernel is decoded twice: the first
//! pass only surveys its registers and shared variables, and the second builds on the resulting layout.

#![allow(clippy::redundant_closure, reason = "a closure can be marked to inline into each vector level")]

mod allocate;
mod bits;
mod collective;
mod compare;
mod control;
mod convert;
mod convert_packed;
mod decoder;
mod dispatch;
mod float;
mod integer;
mod kernel;
mod lanewise;
mod loops;
mod matrix;
mod mbarrier;
mod memory;
mod movement;
mod operands;
mod resolve;
mod scaled_mma;
mod scope;
mod synchronise;
mod tcgen05;
mod tma;
mod wgmma;

pub use kernel::decode;
