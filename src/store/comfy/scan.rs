//! The files of a place with their headers. To read a header takes milliseconds, so each is remembered in the cache folder.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use sha2::{Digest, Sha256};

use super::header::{Content, Header, Transformer};
use super::names;
use super::recent::Recent;
use super::walk::{Place, Walk, WeightsFile};
use crate::base::files;
use crate::{Error, Result};

/// This must change whenever a file would get another [`Header`] than before.
const FORMAT: u32 = 1;
/// Reading a header is mostly waiting for the disk.
const READERS: usize = 8;
const WORTH_A_NOTICE: usize = 100;

type Headers = BTreeMap<String, Header>;

pub struct Found {
    pub file: WeightsFile,
    /// The shortest name that tells it from the others of its role.
    pub name: String,
    pub header: Result<Header>,
}

impl Found {
    pub fn content(&self) -> &Content {
        self.header.as_ref().map_or(&Content::Other, |header| &header.content)
    }

    pub fn transformer(&self) -> Option<&Transformer> {
        if let Content::Transformer(transformer) = self.content() { Some(transformer) } else { None }
    }
}

pub struct Scan {
    found: Vec<Found>,
    walk: Arc<Walk>,
}

static SCANS: Recent<Place, Scan> = Recent::new();

impl Scan {
    pub(super) fn of(place: &Place, cache_dir: Option<&Path>) -> Result<Arc<Self>> {
        SCANS.get(place, |stale| {
            let walk = Walk::of(place)?;
            let cache = cache_dir.filter(|_| !walk.files.is_empty()).map(|folder| cache_file(folder, place));
            let stored = || serde_json::from_str(&files::read_text(cache.as_ref()?).ok()?).ok();
            let known = stale.map(Self::headers).or_else(stored).unwrap_or_default();
            let scan = Self::new(walk, &known, place);
            let headers = scan.headers();
            if let Some(path) = cache.filter(|_| !headers.keys().eq(known.keys())) {
                // Without the cache, the next scan is only slower.
                files::replace(&path, &[&serde_json::to_vec(&headers).expect("it is plain data")]).ok();
            }
            Ok(scan)
        })
    }

    fn new(walk: Arc<Walk>, known: &Headers, place: &Place) -> Self {
        let remembered = Vec::from_iter(walk.files.iter().map(|file| known.get(&file.version())));
        let unread = Vec::from_iter(walk.files.iter().zip(&remembered).filter(|it| it.1.is_none()).map(|it| it.0));
        if unread.len() >= WORTH_A_NOTICE {
            log::info!("reading the headers of {} new files in {}", unread.len(), place.folder().display());
        }
        let reader = if matches!(place, Place::Models(_)) { Header::read } else { Header::read_adapter };
        let mut read = read_headers(&unread, reader).into_iter();
        let mut found = Vec::from_iter(walk.files.iter().zip(remembered).filter_map(|(file, known)| {
            let header = known.cloned().map(Ok).or_else(|| read.next())?;
            Some(Found { file: file.clone(), name: String::new(), header })
        }));
        // A model is looked for among the models first, so no other file makes its name longer.
        let is_model = Vec::from_iter(found.iter().map(|it| it.transformer().is_some()));
        for role in [true, false] {
            let indices = Vec::from_iter((0..found.len()).filter(|&index| is_model[index] == role));
            let names = names::shortest(&Vec::from_iter(indices.iter().map(|&index| &walk.files[index])));
            indices.into_iter().zip(names).for_each(|(index, name)| found[index].name = name.into());
        }
        Self { found, walk }
    }

    /// Returns the headers that could be read. A failure may pass, so it is not remembered.
    fn headers(&self) -> Headers {
        self.found.iter().filter_map(|found| Some((found.file.version(), found.header.clone().ok()?))).collect()
    }

    /// Returns each file that FLUX has a use for, once however many links lead to it.
    pub fn usable(&self) -> impl Iterator<Item = &Found> {
        let mut seen = HashSet::new();
        let usable = self.found.iter().filter(|found| !matches!(found.content(), Content::Other));
        usable.filter(move |found| seen.insert(found.file.identity()))
    }

    /// Returns why each file or folder that cannot be read was passed over.
    pub fn problems(&self) -> impl Iterator<Item = &Error> {
        self.walk.problems.iter().chain(self.found.iter().filter_map(|found| found.header.as_ref().err()))
    }

    /// Finds a FLUX model by name. Failing that, it finds any other checkpoint, whose loader will say what is wrong.
    pub fn model(&self, name: &str) -> Result<Option<&Found>> {
        let among = |is_one: fn(&Found) -> bool| {
            names::find(self.found.iter().filter(move |found| is_one(found)).map(|found| &found.file), name)
        };
        let file = match among(|found| found.transformer().is_some())? {
            None => among(|found| found.file.is_among_models())?,
            flux => flux,
        };
        Ok(file.and_then(|file| self.at(&file.path)))
    }

    pub fn at(&self, path: &Path) -> Option<&Found> {
        self.found.iter().find(|found| found.file.path.as_os_str() == path.as_os_str())
    }
}

fn cache_file(cache_dir: &Path, place: &Place) -> PathBuf {
    let key =
        format!("{FORMAT} {} {place:?} {:?}", env!("CARGO_PKG_VERSION"), std::path::absolute(place.folder()).ok());
    cache_dir.join(format!("headers/{:.16x}.json", Sha256::digest(key)))
}

/// Reads on threads of its own, since a loader may wait for rayon's while others wait for that loader.
fn read_headers(files: &[&WeightsFile], reader: fn(&Path) -> Result<Header>) -> Vec<Result<Header>> {
    thread::scope(|scope| {
        let shares = files.chunks(files.len().div_ceil(READERS).max(1));
        let read = move |share: &[&WeightsFile]| Vec::from_iter(share.iter().map(|file| reader(&file.path)));
        let readers = Vec::from_iter(shares.map(|share| scope.spawn(move || read(share))));
        readers
            .into_iter()
            .flat_map(|reader| reader.join().unwrap_or_else(|it| std::panic::resume_unwind(it)))
            .collect()
    })
}
