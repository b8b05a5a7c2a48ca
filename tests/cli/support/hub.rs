//! A stand-in for the Hugging Face hub and its storage host. Every file exists, and holds noise seeded by its name.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ring::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};

use super::Run;
use super::server::{Answer, Request, Server};

pub const FILE_BYTES: usize = 30_000;

/// The tag that most tests pull, and its files under a models folder.
pub const KLEIN: &str = "flux2-klein:q8";
pub const TRANSFORMER: &str = "flux2-klein-q8/flux-2-klein-4b-Q8_0.gguf";
pub const VAE: &str = "shared/flux2/vae/diffusion_pytorch_model.safetensors";
pub const TOKENIZER: &str = "shared/flux2/tokenizer/tokenizer.json";
pub const KLEIN_FILES: [&str; 5] = [
    TRANSFORMER,
    "shared/flux2/text_encoder/model-00001-of-00002.safetensors",
    "shared/flux2/text_encoder/model-00002-of-00002.safetensors",
    TOKENIZER,
    VAE,
];

/// A tag whose transformer has no size and no hash in the catalogue. Its other files are [`KLEIN`]'s.
pub const UNPINNED: &str = "flux2-klein:nvfp4";
pub const UNPINNED_FILE: &str = "flux2-klein-nvfp4/flux-2-klein-4b-nvfp4.safetensors";

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap()
}

/// What the hub has under the last part of `path`.
pub fn content(path: &str) -> Vec<u8> {
    let seed = file_name(path).bytes().fold(0u64, |seed, byte| seed.wrapping_mul(31).wrapping_add(byte.into()));
    let mut bytes = vec![0; FILE_BYTES];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// An ETag, with its quotes.
fn etag(algorithm: &'static Algorithm, bytes: &[u8]) -> String {
    format!("\"{}\"", String::from_iter(digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}"))))
}

pub fn sha256_etag(bytes: &[u8]) -> String {
    etag(&SHA256, bytes)
}

/// A file from a hub that needs no redirect.
pub fn unredirected(request: &Request, bytes: &[u8]) -> Answer {
    Answer::ranged(request, bytes).header("etag", sha256_etag(bytes))
}

impl Request {
    pub fn is_for(&self, file: &str) -> bool {
        file_name(&self.path) == file_name(file)
    }

    /// Whether it is the first of a chain, which a redirect answers.
    pub fn resolves(&self, file: &str) -> bool {
        self.is_for(file) && self.path.contains("/resolve/main/")
    }

    /// Whether it is the last of a chain, which the bytes answer.
    pub fn fetches(&self, file: &str) -> bool {
        self.is_for(file) && self.method == "GET" && !self.resolves(file)
    }
}

pub struct Hub {
    pub front: Server,
    pub storage: Server,
}

impl Hub {
    pub fn new() -> Self {
        Self::with(|_, usual| usual)
    }

    /// `change` has the last word on every answer of both hosts.
    pub fn with(change: impl Fn(&Request, Answer) -> Answer + Send + Sync + 'static) -> Self {
        let change = Arc::new(change);
        let storage = Server::start(None, {
            let change = change.clone();
            // Like the real one's, its ETag has the look of a SHA-256 and is not the file's.
            move |request| {
                change(request, Answer::ranged(request, &content(&request.path)).header("etag", sha256_etag(b"")))
            }
        });
        let storage_url = storage.url.clone();
        Self { front: Server::start(None, move |request| change(request, front(request, &storage_url))), storage }
    }

    /// `fluxcore pull` from this hub, into the default models folder.
    pub fn pull(&self, tag: &str) -> Run {
        self.serving(Run::of(&["pull"]).model(tag))
    }

    pub fn serving(&self, run: Run) -> Run {
        online(run, &self.front)
    }

    /// Where each transfer of a large file started.
    pub fn starts(&self, file: &str) -> Vec<usize> {
        self.storage.requests().iter().filter(|request| request.fetches(file)).map(Request::start).collect()
    }
}

pub fn online(run: Run, endpoint: &Server) -> Run {
    run.env("HF_ENDPOINT", &endpoint.url).env("HF_HUB_OFFLINE", "0").within(Duration::from_secs(60))
}

/// JSON files stand for those kept in git, which the hub serves itself after a relative redirect.
fn front(request: &Request, storage: &str) -> Answer {
    let (path, bytes) = (request.path.replace("/resolve/main/", "/"), content(&request.path));
    let blob = etag(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", bytes.len()).as_bytes(), &bytes].concat());
    if path.starts_with("/api/resolve-cache/") {
        Answer::ranged(request, &bytes).header("etag", blob)
    } else if path.ends_with(".json") {
        Answer::new(307).header("location", format!("/api/resolve-cache{path}")).header("x-linked-etag", blob)
    } else {
        Answer::new(302)
            .header("location", format!("{storage}{path}?signature={}", request.repeat))
            .header("x-linked-etag", sha256_etag(&bytes))
            .header("x-linked-size", bytes.len())
    }
}

/// A path in a run's default models folder.
pub fn in_models(run: &Run, path: &str) -> PathBuf {
    run.home().join(".mold/models").join(path)
}

pub fn put(path: &Path, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

/// Every file and empty folder under `folder`, hidden ones too, in order.
pub fn tree(folder: &Path) -> Vec<String> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().map(Result::unwrap) {
        let (name, inside) = (entry.file_name().into_string().unwrap(), tree(&entry.path()));
        paths.extend(inside.iter().map(|path| format!("{name}/{path}")).chain(inside.is_empty().then(|| name.clone())));
    }
    paths.sort();
    paths
}

/// The default models folder must hold the hub's files for [`KLEIN`], their receipts, and nothing else.
#[track_caller]
pub fn assert_klein_is_installed(run: &Run) {
    let receipts = KLEIN_FILES.map(|file| format!(".fluxcore/receipts/{file}.json"));
    assert_eq!(tree(&in_models(run, "")), [receipts, KLEIN_FILES.map(String::from)].concat());
    for file in KLEIN_FILES {
        assert!(fs::read(in_models(run, file)).unwrap() == content(file), "{file} is not the hub's");
    }
}
