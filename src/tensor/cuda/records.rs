//! What has been learnt about one card, with one driver and one build of the kernels: a JSON file for each subject.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::driver::Card;
use crate::{Error, ErrorKind, Result, files};

/// docs/performance.md describes the files.
const FORMAT: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
struct Subject {
    card: String,
    multiprocessors: usize,
    driver: String,
    kernels: String,
}

#[derive(Serialize, Deserialize)]
struct File<T> {
    format: u32,
    #[serde(flatten)]
    subject: Subject,
    entries: T,
}

pub struct Records {
    subject: Subject,
    folder: Option<PathBuf>,
}

impl Records {
    /// `cubins` are the digests of all that was loaded.
    pub(super) fn new(cache: Option<&Path>, card: &Card, cubins: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        let short = |hash: Sha256| format!("{:x}", hash.finalize())[..16].to_owned();
        let build = cubins.into_iter().fold(Sha256::new_with_prefix(env!("CARGO_PKG_VERSION")), Sha256::chain_update);
        let Card { name, multiprocessors, driver, .. } = card.clone();
        let subject = Subject { card: name, multiprocessors, driver, kernels: short(build) };
        let key = Sha256::new_with_prefix(serde_json::to_string(&subject).expect("strings and numbers"));
        Self { folder: cache.map(|cache| cache.join("cards").join(short(key))), subject }
    }

    /// Names this version and its kernels.
    pub fn build(&self) -> &str {
        &self.subject.kernels
    }

    /// Nothing depends on a record but speed, so one that cannot be read counts as empty.
    pub fn read<T: DeserializeOwned + Default>(&self, name: &str) -> T {
        let Some(path) = self.path(name).filter(|path| path.exists()) else { return T::default() };
        let parsed = files::read_text(&path).and_then(|text| match serde_json::from_str::<File<T>>(&text) {
            Ok(File { format: FORMAT, entries, .. }) => Ok(entries),
            Ok(File { format, .. }) => Err(Error::file(&path, format_args!("it has format {format}, not {FORMAT}"))),
            Err(error) => Err(Error::file(&path, error)),
        });
        parsed.inspect_err(|error| log::warn!("{error}. It is ignored, and may be deleted")).unwrap_or_default()
    }

    /// Returns the file, unless there is no cache folder.
    pub fn write(&self, name: &str, entries: impl Serialize) -> Result<Option<PathBuf>> {
        let Some(path) = self.path(name) else { return Ok(None) };
        let file = File { format: FORMAT, subject: self.subject.clone(), entries };
        let text = serde_json::to_string_pretty(&file).expect("strings and numbers") + "\n";
        match files::replace(&path, &[text.as_bytes()]) {
            Ok(()) => Ok(Some(path)),
            Err(error) => Err(Error::new(ErrorKind::Io, format_args!("cannot write {}: {error}", path.display()))
                .and("Choose another folder with --cache-dir")),
        }
    }

    fn path(&self, name: &str) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(format!("{name}.json")))
    }
}
