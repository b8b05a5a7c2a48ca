//! Data types, views, the operations on them, and the two back ends that run those operations.
//!
//! Every tensor is a matrix. An image is `[pixels][channels]`, and attention heads lie side by side in a row.

mod blocks;
mod byte_size;
pub mod cpu;
pub mod cuda;
mod device;
mod dtype;
mod host;
pub mod op;
mod pages;
pub mod random;
mod view;

pub use byte_size::ByteSize;
pub use device::{Address, Backend, Bindings, Device, Executable, Memory, Rows};
pub use dtype::DType;
pub use host::{Bytes, HostTensor};
pub use pages::Pages;
pub use view::{BufferId, View};
