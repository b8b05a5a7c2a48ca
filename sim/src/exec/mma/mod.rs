//! The arithmetic of the tensor cores, as pure functions of their operands.

pub mod block_scales;
pub mod columns;
pub mod fragments;
pub mod nibbles;
pub mod regroup;
mod tile;
mod truncation;
mod types;

pub use tile::{ATile, Accumulation, BTile, RawTile};
pub use truncation::Adder;
pub use types::{Accumulators, Column, ElementType, K_BYTES, MAX_B_TILES, OperandFormat, TILE_BYTES, TILE_M, TILE_N};
