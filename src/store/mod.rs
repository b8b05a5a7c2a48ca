//! The catalogue's files on this host: finding, downloading and removing them.
//!
//! The models folder is by default mold's own, so being in it does not make a file ours. Only a file that has a receipt
//! is ever removed, and none is ever replaced.

mod comfy;
mod damage;
mod listing;
mod mold;
mod pull;
mod receipt;
mod remove;
mod tags;
mod variants;

use std::path::{Path, PathBuf};

use self::tags::transformer;
use crate::flux::models::Part;
use crate::flux::models::catalogue::{Component, File, Model, Tag};
use crate::io::hub::{Partial, cache};
use crate::{Error, Options};
pub(crate) use comfy::{Content, Found, LoraFolder, StandIns};
pub(crate) use listing::{Capabilities, Entry};
pub(crate) use remove::{Reason, Removal};
pub(crate) use variants::Variants;

/// The models whose embedders are lent to one that lacks them.
pub(crate) const EMBEDDER_SOURCES: [&str; 2] = ["flux-dev", "flux-krea"];

#[derive(Clone, Copy)]
pub struct Store<'a> {
    options: &'a Options,
}

impl<'a> Store<'a> {
    pub fn new(options: &'a Options) -> Self {
        Self { options }
    }

    /// Looks in the models folder, in mold's, and then in the Hugging Face caches. The catalogue's size may be
    /// stale, so a file of another size counts, and `pull` warns of it. A file of unknown size counts only if it is whole.
    pub fn find(&self, file: &File) -> Option<PathBuf> {
        let mut whole =
            self.folders().filter(|folder| folder.join(&file.path).is_file() && !is_unfinished(folder, file));
        whole.next().map(|folder| folder.join(&file.path)).or_else(|| {
            let molds = self.folders().map(|folder| folder.join(mold::CACHE));
            let mut caches = self.options.hub.cache_dir.clone().into_iter().chain(molds);
            caches.find_map(|folder| cache::find(&folder, &file.repo, &file.name))
        })
    }

    /// Finds all of a component's files, in order. Its shards need not be in one folder.
    pub fn locate(&self, component: &Component) -> Option<Vec<PathBuf>> {
        component.files.iter().map(|file| self.find(file)).collect()
    }

    /// Finds the transformer from which a model that lacks its embedders takes them.
    pub fn embedder_source(&self) -> Option<PathBuf> {
        let mut sources = Tag::all().filter(|tag| EMBEDDER_SOURCES.contains(&tag.model.name.as_str()));
        let installed = sources.clone().find_map(|tag| self.locate(transformer(tag))?.into_iter().next());
        installed.or_else(|| sources.find_map(|tag| self.copy_of(tag, Part::Transformer, transformer(tag))))
    }

    /// Returns the tier of `model` whose shared parts need the least download, and then the fewest tokens.
    pub fn cheapest_tag(&self, model: &'static Model) -> Tag {
        let cost = |tag: &Tag| {
            let files = tag.components().skip(1).flat_map(|(_, component)| &component.files);
            let absent = Vec::from_iter(files.filter(|file| self.find(file).is_none()));
            let bytes = absent.iter().map(|file| file.bytes).sum::<Option<u64>>();
            (absent.iter().any(|file| file.gated), bytes.unwrap_or(u64::MAX))
        };
        model.tags().min_by_key(cost).expect("every model has a tier")
    }

    /// Returns a file's size by the catalogue, or else by the copy that is here, or by its unfinished download.
    pub fn size(&self, file: &File) -> Option<u64> {
        let found = || Some(self.find(file)?.metadata().ok()?.len());
        file.bytes.or_else(found).or_else(|| Partial::total_for(&self.target(file)))
    }

    /// Returns the bytes left to download of a file that is not found, if its size is known.
    pub fn remaining_bytes(&self, file: &File) -> Option<u64> {
        Some(self.size(file)?.saturating_sub(Partial::size_for(&self.target(file)).unwrap_or(0)))
    }

    /// Returns why the file in the models folder does not count, if that is for its content.
    pub fn damage(&self, file: &File) -> Option<Error> {
        damage::of(&self.options.models_dir, file)
    }

    /// Returns the path that a file is downloaded to.
    pub fn target(&self, file: &File) -> PathBuf {
        self.options.models_dir.join(&file.path)
    }

    fn folders(&self) -> impl Iterator<Item = &'a Path> + use<'a> {
        let Options { models_dir, mold_models_dir, .. } = self.options;
        [models_dir.as_path()].into_iter().chain(mold_models_dir.as_deref().filter(|molds| molds != models_dir))
    }
}

fn is_unfinished(folder: &Path, file: &File) -> bool {
    mold::marker(folder, file).is_some() && !receipt::is_ours(folder, file) || damage::of(folder, file).is_some()
}
