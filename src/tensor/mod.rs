//! Data types, views, the operations on them, and the two back ends that run those operations.
//!
//! Every tensor is a matrix. An image is `[pixels][channels]`, and attention heads lie side by side in a row.

mod backend;
mod blocks;
mod byte_size;
mod bytes;
pub mod cpu;
pub mod cuda;
mod device;
mod dtype;
mod host;
pub mod low_bit;
pub mod op;
mod pages;
pub mod random;
mod scales;
mod view;

pub use backend::Backend;
pub use byte_size::ByteSize;
pub use bytes::Bytes;
pub use device::{Address, Bindings, Device, Executable, Memory, Rows};
pub use dtype::DType;
pub use host::HostTensor;
pub use pages::Pages;
pub use view::{BufferId, View};
