//! What mold's markers say about the files in a models folder.

use std::path::{Path, PathBuf};

use super::damage;
use super::tags::{transformer, users};
use crate::flux::models::catalogue::File;

/// The folder of mold's downloads, in the layout of the Hugging Face cache.
pub const CACHE: &str = ".hf-cache";

/// Returns the `.pulling` marker which shows that mold may still be writing a file that exists.
pub fn marker(models_dir: &Path, file: &File) -> Option<PathBuf> {
    let path = models_dir.join(&file.path);
    let mut verified = path.clone().into_os_string();
    verified.push(".sha256-verified");
    if Path::new(&verified).exists() {
        return None;
    }
    let beside = |file: &File| {
        let marker = models_dir.join(file.path.iter().next()?).join(".pulling");
        marker.exists().then_some(marker)
    };
    // A shared file has no marker of its own, and an unfinished pull of one tag must not hide it from the others.
    let is_short = || match file.bytes {
        Some(bytes) => path.metadata().is_ok_and(|metadata| metadata.len() < bytes),
        None => damage::of(models_dir, file).is_some(),
    };
    beside(file).or_else(|| is_short().then(|| users(file).find_map(|tag| beside(transformer(tag).files.first()?)))?)
}
