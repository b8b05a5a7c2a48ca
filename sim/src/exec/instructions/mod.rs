//! The instructions that touch memory or wait, as methods of [`super::WarpContext`].

mod cp_async;
mod load_store;
mod mbarrier;
mod registers;
mod shared;
mod tcgen05_descriptor;
mod tcgen05_memory;
mod tcgen05_mma;
mod tcgen05_pipeline;
mod tcgen05_scales;
mod tma;
mod wgmma;

pub use mbarrier::Phase;
pub use tcgen05_descriptor::MmaKind;
pub use tcgen05_memory::{TmemShape, TmemTransfer};
pub use tcgen05_mma::{Tcgen05Mma, Tcgen05OperandA};
pub use tma::{BulkLoad, GlobalOperand};
pub use wgmma::{Wgmma, WgmmaOperandA};
