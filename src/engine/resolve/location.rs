//! Where one part of a model comes from.

use std::path::{Path, PathBuf};

use crate::flux::models::catalogue::{Component, Tag};
use crate::{Error, Result};

#[derive(Clone)]
pub enum Location {
    /// A file or folder that the user named, or that is part of what they named.
    Path(PathBuf),
    /// Files of the catalogue, and a tag that `pull` fetches them for.
    Published(&'static Component, Tag),
    Demo,
    Synthetic(Tag),
    /// Only the tag's shapes, for a plan.
    ShapesOnly(Tag),
}

/// Returns the path that `flag` gave, if there is anything there.
pub fn existing(path: &Path, flag: &str) -> Result<PathBuf> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            Err(Error::file(path, "no such file").and(format_args!("Check {flag}, or its variable")))
        }
        _ => Ok(path.to_owned()),
    }
}
