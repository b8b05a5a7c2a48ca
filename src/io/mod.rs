//! Files: checkpoints in, images out.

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
mod text;
mod write;

use std::path::Path;
use std::{fs, io};

pub use checkpoint::Checkpoint;
pub use file::{MappedFile, Stamp};
pub use picture::Picture;
pub use ram::Ram;
pub use text::{decode_text, parse_json, read_json, read_text};
pub use write::{replace, stop_writing, temporary, writing};

use crate::{Error, Result};

/// Opens a regular file. Anything else, such as a pipe, could block for ever.
fn open(path: &Path) -> Result<fs::File> {
    let explain = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound if path.is_symlink() => Error::file(path, "is a link to a file that does not exist"),
        io::ErrorKind::NotFound => Error::file(path, "no such file"),
        _ => Error::file(path, format_args!("cannot be read: {error}")),
    };
    if !fs::metadata(path).map_err(explain)?.is_file() {
        return Err(Error::file(path, "is not a regular file"));
    }
    fs::File::open(path).map_err(explain)
}
