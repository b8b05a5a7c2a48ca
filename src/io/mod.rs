//! What comes in and goes out: checkpoints and their fast reader, downloads, pictures, and how much RAM the host has.

mod checkpoint;
mod file;
mod gguf;
pub mod hub;
pub mod image;
mod picture;
mod ram;
pub mod reader;
mod safetensors;
mod scales;
mod shards;

pub use checkpoint::Checkpoint;
pub use file::{MappedFile, Stamp};
pub use picture::Picture;
pub use ram::Ram;
