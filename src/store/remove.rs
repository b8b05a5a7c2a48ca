//! Removing a tag's files, as far as they are ours and no other tag needs them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::tags::{transformer, usable_files, users};
use super::{Store, receipt};
use crate::flux::models::Part;
use crate::flux::models::catalogue::{File, Tag};
use crate::io::hub::Partial;
use crate::{Error, Result};

/// What became of one file. `Abandoned` means that its unfinished download was removed.
pub(crate) enum Removal {
    Removed { path: PathBuf, bytes: u64 },
    Abandoned { path: PathBuf, bytes: u64 },
    Kept { path: PathBuf, reason: Reason },
}

pub(crate) enum Reason {
    /// The file is mold's, the user's or the Hugging Face cache's.
    NotOurs,
    NeededBy(Tag),
    /// Another process is downloading the file.
    Busy,
}

impl Store<'_> {
    /// Removes what was downloaded for `tags`, and reports each of their files that is on this host.
    pub fn remove(&self, tags: &[Tag], mut notify: impl FnMut(Removal)) -> Result<()> {
        let staying = Vec::from_iter(Tag::all().filter(|tag| !tags.contains(tag) && self.has_begun(*tag)));
        let mut seen = BTreeSet::new();
        for file in tags.iter().flat_map(|&tag| usable_files(tag)).filter(|file| seen.insert(&file.path)) {
            let target = self.target(file);
            if Partial::size_for(&target).is_some() || receipt::is_ours(&self.options.models_dir, file) {
                if let Some(user) = users(file).find(|user| staying.contains(user)) {
                    notify(Removal::Kept { path: target, reason: Reason::NeededBy(user) });
                    continue;
                }
                if !self.delete(file, &mut notify)? {
                    notify(Removal::Kept { path: target, reason: Reason::Busy });
                    continue;
                }
            } else if fs::remove_file(receipt::path(&self.options.models_dir, file)).is_ok() {
                // Its file has been removed or replaced by someone else.
                self.prune(&receipt::path(&self.options.models_dir, file));
            }
            if let Some(path) = self.find(file).or_else(|| target.is_file().then_some(target)) {
                notify(Removal::Kept { path, reason: Reason::NotOurs });
            }
        }
        let copies = tags.iter().filter_map(|&tag| self.copy_of(tag, Part::Transformer, transformer(tag)));
        BTreeSet::from_iter(copies)
            .into_iter()
            .for_each(|path| notify(Removal::Kept { path, reason: Reason::NotOurs }));
        Ok(())
    }

    /// Returns whether any of a tag's transformer is here. An unfinished pull needs the shared files too.
    /// A ControlNet's or Redux's tag has another's transformer, so some of its add-on must be here as well.
    pub fn has_begun(&self, tag: Tag) -> bool {
        let has_begun = |file| self.find(file).is_some() || Partial::size_for(&self.target(file)).is_some();
        let mut own = tag.components().filter(|&(part, _)| part == Part::Transformer || Some(part) == tag.add_on());
        own.all(|(part, component)| {
            component.files.iter().any(has_begun) || self.copy_of(tag, part, component).is_some()
        })
    }

    /// Deletes a file and its unfinished download. Returns false if another process is downloading the file.
    fn delete(&self, file: &File, notify: &mut impl FnMut(Removal)) -> Result<bool> {
        let (models_dir, path) = (&self.options.models_dir, self.target(file));
        let unfinished = Partial::size_for(&path);
        let Some(mut partial) = Partial::try_claim(&path)? else { return Ok(false) };
        partial.discard()?;
        if let Some(bytes) = unfinished {
            notify(Removal::Abandoned { path: path.clone(), bytes });
        }
        if receipt::is_ours(models_dir, file) {
            let bytes = path.metadata().map_or(0, |metadata| metadata.len());
            let failed = |error| Error::io(format_args!("cannot remove {}: {error}. Check its folder", path.display()));
            fs::remove_file(&path).map_err(failed)?;
            notify(Removal::Removed { path: path.clone(), bytes });
        }
        // A receipt that stays matches no file, and does no harm.
        let receipt = receipt::path(models_dir, file);
        fs::remove_file(&receipt).ok();
        drop(partial);
        self.prune(&path);
        self.prune(&receipt);
        Ok(true)
    }

    /// Removes the folders above a file that it has left empty, but not the models folder.
    fn prune(&self, file: &Path) {
        let mut folders = file.ancestors().skip(1).take_while(|&folder| folder != self.options.models_dir);
        folders.try_for_each(fs::remove_dir).ok();
    }
}
