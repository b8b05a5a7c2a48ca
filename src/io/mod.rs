//! What comes in and goes out: checkpoints and their fast reader, downloads, pictures, and how much RAM the host has.

mod bus_errors;
mod checkpoint;
mod description;
mod file;
pub(crate) mod file_names;
mod gguf;
mod header;
pub mod hub;
pub mod image;
mod low_bit;
#[cfg(feature = "cli")]
pub(crate) mod metadata;
pub mod picture;
mod ram;
pub mod reader;
mod safetensors;
mod scales;
mod shards;
mod sources;
pub(crate) mod thumbnail;
pub(crate) mod web;

pub use checkpoint::{Checkpoint, OTHER_FILE};
pub use file::{MappedFile, Stamp};
pub use gguf::gguf_metadata;
pub use header::is_companion;
pub use picture::{Margins, MaskMarks, Picture};
pub use ram::Ram;
pub use sources::{Inputs, Sources};
