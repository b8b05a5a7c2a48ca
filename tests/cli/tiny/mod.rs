//! A tiny model of each kind, made from a seed and saved in the layouts of the published files.
//!
//! ```text
//! klein-4b/  klein-9b/  dev2/  dev1/  schnell/    diffusers folders
//! files/                                          single files
//! models/                                         a models directory as mold lays it out: no configs, no shard indexes
//! family/                                         another, with FLUX.1's editing models and add-ons
//! ```
//!
//! A file that is not quantised holds the very weights of a diffusers folder, and shares its golden.
//! After any change here, run `scripts/make_goldens.py`.

pub mod adapter;
pub mod containers;
pub mod dialect;
pub mod encoder;
pub mod family;
mod files;
pub mod flux1;
mod flux2;
pub mod flux3;
pub mod fp8;
pub mod low_bit;
pub mod tensor;
pub mod tokenizer;
pub mod transformer;
pub mod vae;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use self::files::Files;
pub use self::flux2::{DEV as DEV2, KLEIN_4B};

const HEAD_SIZE: usize = 128;

static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut files = Files::default();
    flux1::write(&mut files);
    flux2::write(&mut files);
    family::write(&mut files);
    files.install(Path::new(env!("CARGO_TARGET_TMPDIR")))
});

/// The folder that holds everything. Its name is a digest of its contents. Tests must not write to it.
pub fn root() -> &'static Path {
    &ROOT
}

pub fn path(relative: &str) -> PathBuf {
    ROOT.join(relative)
}
