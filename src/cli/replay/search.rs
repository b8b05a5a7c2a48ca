//! Finds the files that an image names. A name is only ever compared with those in the user's own folders.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::io::file_names::is_anonymous;
use crate::{Error, Picture, Result};

const MAX_NAME_BYTES: usize = 255;
const MAX_DEPTH: usize = 8;
const MAX_ENTRIES: usize = 200_000;
/// Every pipeline has files and folders of these names. One that lies deep in a library is likely another's.
const COMMON_STEMS: [&str; 7] =
    ["vocab", "transformer", "vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"];

pub struct Search<'a> {
    pub image: &'a Picture,
    /// The files that variables or mold's config name.
    pub configured: Vec<PathBuf>,
    /// The folders of models and adapters, which are searched with their subfolders. Their links are the user's own.
    pub libraries: Vec<PathBuf>,
}

impl Search<'_> {
    /// Returns the picture of this name in the image's folder or in the working folder, which `flag` would give.
    pub fn picture(&self, name: &str, flag: &str) -> Result<PathBuf> {
        let found = self.nearby(name, flag)?;
        found.ok_or_else(|| self.unusable(name, flag, "is not beside it or in the working folder"))
    }

    /// Returns the file or folder of weights that has this name, if there is one.
    pub fn weights(&self, name: &str, flag: &str) -> Result<Option<PathBuf>> {
        if let Some(found) = self.nearby(name, flag)? {
            return Ok(Some(found));
        }
        let stem = name.split('.').next().unwrap_or_default();
        let is_common = is_anonymous(name) || COMMON_STEMS.contains(&stem);
        let mut found = Vec::new();
        for library in &self.libraries {
            let walk = WalkDir::new(library).min_depth(1).max_depth(if is_common { 1 } else { MAX_DEPTH });
            let is_shown = |entry: &walkdir::DirEntry| !entry.file_name().as_encoded_bytes().starts_with(b".");
            let mut entries = walk.follow_links(true).into_iter().filter_entry(is_shown);
            let named = entries.by_ref().take(MAX_ENTRIES).flatten().filter(|entry| entry.file_name() == name);
            found.extend(named.map(walkdir::DirEntry::into_path));
            if entries.next().is_some() {
                let cause = format!("is not looked for in {}, which has over {MAX_ENTRIES} files", library.display());
                return Err(self.unusable(name, flag, &cause));
            }
        }
        self.only(found, name, flag)
    }

    pub fn missing_weights(&self, name: &str, flag: &str) -> Error {
        let libraries = String::from_iter(self.libraries.iter().map(|folder| format!(" or in {}", folder.display())));
        self.unusable(name, flag, &format!("is not beside it, in the working folder{libraries}"))
    }

    pub fn unusable(&self, name: &str, flag: &str, cause: &str) -> Error {
        let others = match ["--reference", "--control", "--control-model", "--redux", "--lora"].contains(&flag) {
            true => ", and any others of that flag too, in order",
            false => "",
        };
        self.image.error(format_args!("was made with {name:?}, which {cause}. Give it with {flag}{others}"))
    }

    /// Refuses all but a plain file name, since fluxcore records no other.
    pub fn check_name(&self, name: &str, flag: &str) -> Result<()> {
        if name.len() > MAX_NAME_BYTES || name.contains(['/', '\0']) || ["", ".", ".."].contains(&name) {
            let start = String::from_iter(name.chars().take(MAX_NAME_BYTES));
            return Err(self.unusable(&start, flag, "is not a plain file name, and is not followed"));
        }
        Ok(())
    }

    fn nearby(&self, name: &str, flag: &str) -> Result<Option<PathBuf>> {
        self.check_name(name, flag)?;
        let own_folder = self.image.name().parent().filter(|folder| !folder.as_os_str().is_empty());
        let folders = Vec::from_iter(own_folder.into_iter().chain([Path::new(".")]));
        let itself = self.image.name().canonicalize().ok();
        for path in folders.iter().map(|folder| folder.join(name)) {
            // An edit often has the name of its source, in another folder.
            let Some(target) = path.canonicalize().ok().filter(|target| Some(target) != itself.as_ref()) else {
                continue;
            };
            // A link may have come in one archive with the image.
            let is_beside = folders.iter().any(|folder| folder.canonicalize().ok().as_deref() == target.parent());
            let holds = |folder: &PathBuf| folder.canonicalize().is_ok_and(|folder| target.starts_with(folder));
            if is_beside || self.libraries.iter().chain(&self.configured).any(holds) {
                return Ok(Some(path));
            }
            let cause = format!("is at {}, a link to another folder that is not followed", path.display());
            return Err(self.unusable(name, flag, &cause));
        }
        let configured = self.configured.iter().filter(|path| path.file_name().is_some_and(|own| own == name));
        self.only(configured.cloned().collect(), name, flag)
    }

    /// Returns the one file that `paths` lead to, if any do. To guess between two would risk a wrong picture.
    fn only(&self, paths: Vec<PathBuf>, name: &str, flag: &str) -> Result<Option<PathBuf>> {
        let distinct =
            BTreeMap::from_iter(paths.into_iter().filter_map(|path| Some((path.canonicalize().ok()?, path))));
        let mut paths = distinct.into_values();
        match (paths.next(), paths.next()) {
            (Some(one), Some(other)) => {
                Err(self.unusable(name, flag, &format!("may be {} or {}", one.display(), other.display())))
            }
            (found, _) => Ok(found),
        }
    }
}
