//! What a request's model name stands for.

use std::path::{Path, PathBuf};

use crate::Result;
use crate::flux::models::catalogue::Tag;
use crate::flux::models::index::PipelineIndex;
use crate::flux::models::{demo, package};
use crate::io::file_names::has_weights_extension;
use crate::store::Store;

pub enum Source {
    Tag(Tag),
    /// A diffusers pipeline, or a package of Black Forest Labs'.
    Folder(PathBuf),
    /// A transformer, or an all-in-one checkpoint. The rest comes from the tag that it most resembles.
    Transformer(PathBuf),
    /// Such a file in ComfyUI's or Forge's folders, with the name that `list` shows.
    Listed {
        path: PathBuf,
        name: String,
    },
    /// The model inside this binary.
    Demo,
    /// A tag with generated weights.
    Synthetic(Tag),
}

impl Source {
    /// Also knows the names of the files in the models folder. A tag, and a path that exists, come before those.
    pub fn find(model: &str, store: &Store) -> Result<Self> {
        let source = Self::new(model);
        if !matches!(source, Ok(Self::Transformer(_)) | Err(_)) {
            return source;
        }
        let (scan, path) = (store.scan()?, Path::new(model));
        let found = if path.exists() { scan.at(path) } else { scan.model(model)? };
        found.map_or(source, |found| Ok(Self::Listed { path: found.file.path.clone(), name: found.name.clone() }))
    }

    pub fn new(model: &str) -> Result<Self> {
        let (path, is_weights) = (PathBuf::from(model), has_weights_extension(model));
        match Tag::parse(model) {
            Ok(tag) => Ok(Self::Tag(tag)),
            Err(_) if model == demo::NAME => Ok(Self::Demo),
            Err(_) if is_pipeline(&path) => Ok(Self::Folder(path)),
            Err(_) if path.exists() || model.contains('/') || is_weights => Ok(Self::Transformer(path)),
            Err(unknown) => Err(unknown),
        }
    }

    /// Returns the tag, or the last part of the path.
    pub fn name(&self) -> String {
        match self {
            Self::Tag(tag) => tag.to_string(),
            Self::Listed { name, .. } => name.clone(),
            Self::Demo => demo::NAME.to_owned(),
            Self::Synthetic(tag) => format!("{tag} (synthetic)"),
            Self::Folder(path) | Self::Transformer(path) => {
                let whole = path.file_name().is_none().then(|| path.canonicalize().ok()).flatten();
                whole.as_ref().unwrap_or(path).file_name().unwrap_or_default().to_string_lossy().into_owned()
            }
        }
    }
}

pub fn is_pipeline(folder: &Path) -> bool {
    folder.join(PipelineIndex::FILE).exists() || folder.join("transformer").is_dir() || package::is_package(folder)
}

/// Returns whether two names are spellings of one tag, or paths to one file.
pub fn is_same_model(a: &str, b: &str) -> bool {
    match [a, b].map(Tag::parse) {
        [Ok(a), Ok(b)] => a == b,
        _ => a == b || Path::new(a).canonicalize().is_ok_and(|a| Path::new(b).canonicalize().is_ok_and(|b| a == b)),
    }
}
