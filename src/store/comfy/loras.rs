//! A folder whose LoRAs go by their names.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::names;
use super::scan::Scan;
use super::walk::{Place, Walk};
use crate::io::file_names::weights_stem;
use crate::{Error, Options, Result};

/// No path is longer, and to find the nearest name takes time.
const MAX_NAME_BYTES: usize = 1024;

#[derive(Clone)]
pub struct LoraFolder {
    place: Place,
    cache_dir: Option<PathBuf>,
}

impl LoraFolder {
    /// Returns the folder that `--lora-dir` names, if it is given.
    pub fn named(options: &Options) -> Result<Option<Self>> {
        let Some(path) = &options.lora_dir else { return Ok(None) };
        if !path.is_dir() {
            return Err(Error::request(format_args!("--lora-dir {}: there is no such folder", path.display())));
        }
        Ok(Some(Self { place: Place::Whole(path.clone()), cache_dir: options.cache_dir.clone() }))
    }

    /// Returns that folder, or else the LoRA folders that ComfyUI or Forge keep in the models folder.
    pub fn named_or_usual(options: &Options) -> Result<Option<Self>> {
        let usual = Self { place: Place::Loras(options.models_dir.clone()), cache_dir: options.cache_dir.clone() };
        Ok(Self::named(options)?.or_else(|| (!usual.place.roots().is_empty()).then_some(usual)))
    }

    pub fn path(&self) -> &Path {
        self.place.folder()
    }

    /// Finds a LoRA by any ending of its path. It opens no file, and gives only paths that lie in the folder.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        if name.len() > MAX_NAME_BYTES {
            return Ok(None);
        }
        Ok(names::find(Walk::of(&self.place)?.files.iter(), name)?.map(|file| file.path.clone()))
    }

    /// Finds a LoRA for someone who may be told where the folder is.
    pub fn require(&self, name: &str) -> Result<PathBuf> {
        self.find(name)?.ok_or_else(|| {
            let name = String::from_iter(name.chars().take(200));
            let folders = Vec::from_iter(self.place.roots().iter().map(|root| root.display().to_string())).join(" or ");
            let fix = self.nearest(&name).map(|nearest| format!("Did you mean {nearest}?"));
            Error::request(format_args!("the LoRA {name:?} is not in {folders}"))
                .and(fix.unwrap_or("Give the name of its file, or name its folder with --lora-dir".into()))
        })
    }

    fn nearest(&self, name: &str) -> Option<String> {
        let walk = Walk::of(&self.place).ok()?;
        let stems = walk.files.iter().map(|file| weights_stem(file.file_name()));
        let (distance, nearest) = stems.map(|stem| (strsim::osa_distance(stem, name), stem)).min()?;
        (distance <= name.len() / 3).then(|| nearest.into())
    }

    pub fn scan(&self) -> Result<Arc<Scan>> {
        Scan::of(&self.place, self.cache_dir.as_deref())
    }
}
