//! Lists the files of weights under a folder, without opening any.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use walkdir::{DirEntry, WalkDir};

use super::recent::Recent;
use crate::io::file_names::has_weights_extension;
use crate::{Error, Result};

/// The subfolders' names in both programs, in lower case.
const MODEL_FOLDERS: [&str; 4] = ["checkpoints", "diffusion_models", "unet", "stable-diffusion"];
const PART_FOLDERS: [&str; 7] =
    ["text_encoders", "text_encoder", "clip", "vae", "controlnet", "style_models", "clip_vision"];
const LORA_FOLDERS: [&str; 3] = ["loras", "lora", "lycoris"];

/// A large collection has some ten thousand LoRAs, each with a few pictures and notes beside it.
const MAX_ENTRIES: usize = 500_000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// The subfolders of this models folder that hold models and their parts.
    Models(PathBuf),
    /// The subfolders of this models folder that hold LoRAs.
    Loras(PathBuf),
    /// All of this folder.
    Whole(PathBuf),
}

impl Place {
    pub fn folder(&self) -> &Path {
        let (Self::Models(folder) | Self::Loras(folder) | Self::Whole(folder)) = self;
        folder
    }

    /// Returns the folders to walk.
    pub fn roots(&self) -> Vec<PathBuf> {
        let names = match self {
            Self::Models(_) => [&MODEL_FOLDERS[..], &PART_FOLDERS].concat(),
            Self::Loras(_) => LORA_FOLDERS.into(),
            Self::Whole(folder) => return vec![folder.clone()],
        };
        let entries = self.folder().read_dir().into_iter().flatten().flatten();
        let named = entries.filter(|entry| names.iter().any(|name| entry.file_name().eq_ignore_ascii_case(name)));
        let mut roots = Vec::from_iter(named.map(|entry| entry.path()).filter(|path| path.is_dir()));
        roots.sort();
        roots
    }
}

#[derive(Clone)]
pub struct WeightsFile {
    pub path: PathBuf,
    /// The path within the place's folder.
    pub relative: String,
    pub bytes: u64,
    /// The time of modification, in seconds.
    pub modified: i64,
    inode: [u64; 2],
    /// The ctime, which any change to the file moves.
    changed: [i64; 2],
}

impl WeightsFile {
    pub fn file_name(&self) -> &str {
        self.relative.rsplit('/').next().unwrap_or_default()
    }

    /// Returns a key that is equal where links lead to one file under one name.
    pub fn identity(&self) -> ([u64; 2], &str) {
        (self.inode, self.file_name())
    }

    /// Returns a key that is equal only while the file stays as it is.
    pub fn version(&self) -> String {
        format!("{} {} {} {:?}", self.relative, self.bytes, self.modified, self.changed)
    }

    pub fn is_among_models(&self) -> bool {
        let top = self.relative.split('/').next().unwrap_or_default();
        MODEL_FOLDERS.iter().any(|name| top.eq_ignore_ascii_case(name))
    }
}

#[derive(Default)]
pub struct Walk {
    /// The files, in the order of their paths.
    pub files: Vec<WeightsFile>,
    /// Why a folder or a link could not be followed.
    pub problems: Vec<Error>,
}

static WALKS: Recent<Place, Walk> = Recent::new();

impl Walk {
    pub fn of(place: &Place) -> Result<Arc<Self>> {
        WALKS.get(place, |_| Self::new(place))
    }

    fn new(place: &Place) -> Result<Self> {
        let (mut walk, mut count) = (Self::default(), 0);
        for root in place.roots() {
            // The walker sees only the loops that stay below its root.
            let starts = [&root, place.folder()].map(|start| start.canonicalize().unwrap_or_default());
            let leads_up = |entry: &DirEntry| {
                entry.path_is_symlink()
                    && entry.path().canonicalize().is_ok_and(|to| starts.iter().any(|start| start.starts_with(&to)))
            };
            let is_hidden = |entry: &DirEntry| entry.file_name().as_encoded_bytes().starts_with(b".");
            let entries = WalkDir::new(&root).follow_links(true).sort_by_file_name().into_iter();
            for entry in entries.filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry) && !leads_up(entry)) {
                count += 1;
                if count > MAX_ENTRIES {
                    let cause = format!("holds more than the limit of {MAX_ENTRIES} files and folders");
                    return Err(Error::file(&root, cause).and("Move out, or unlink, what is not a model"));
                }
                match entry.and_then(|entry| weights_file(&entry, place.folder())) {
                    Ok(file) => walk.files.extend(file),
                    Err(error) => {
                        let path = error.path().unwrap_or(&root).to_owned();
                        // A loop has no such cause, and hides no file.
                        walk.problems.extend(error.into_io_error().map(|cause| Error::unreadable(&path, cause)));
                    }
                }
            }
        }
        Ok(walk)
    }
}

fn weights_file(entry: &DirEntry, folder: &Path) -> walkdir::Result<Option<WeightsFile>> {
    let relative = entry.path().strip_prefix(folder).ok().and_then(Path::to_str);
    let Some(relative) = relative.filter(|name| entry.file_type().is_file() && has_weights_extension(name)) else {
        return Ok(None);
    };
    let of = entry.metadata()?;
    Ok(Some(WeightsFile {
        path: entry.path().into(),
        relative: relative.into(),
        bytes: of.len(),
        modified: of.mtime(),
        inode: [of.dev(), of.ino()],
        changed: [of.ctime(), of.ctime_nsec()],
    }))
}
