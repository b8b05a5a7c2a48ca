//! Files from a Hugging Face hub: downloading them, and finding them in the hub client's cache.
//!
//! A file's address is `ENDPOINT/REPO/resolve/main/NAME`. The hub answers a large file with a redirect to a signed
//! address on another host, and says on that redirect what the file's size and hash are. Every try starts from the hub
//! again, so a signature that has expired does no harm.

pub mod cache;
mod client;
mod content;
mod download;
mod failure;
mod partial;

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::Result;
pub(crate) use client::Client;
pub(crate) use content::Content;
pub(crate) use partial::{Partial, unwritable};

/// How to reach the Hugging Face hub. Start from the default and change what you need.
///
/// The standard proxy variables, `SSL_CERT_FILE` and `SSL_CERT_DIR` apply as well.
#[derive(Clone)]
#[non_exhaustive]
pub struct HubOptions {
    /// The hub or a mirror of it. The default is `https://huggingface.co`.
    pub endpoint: String,
    /// An access token, which gated repositories need. It is sent to the endpoint's own origin and nowhere else.
    pub token: Option<String>,
    /// The cache of Hugging Face's own client, which is only read. The default is `~/.cache/huggingface/hub`.
    pub cache_dir: Option<PathBuf>,
    /// Refuse to download anything. Off by default.
    pub offline: bool,
    /// How long a connection may be silent before it is tried again. The default is 30 seconds.
    pub timeout: Duration,
}

impl Default for HubOptions {
    fn default() -> Self {
        Self {
            endpoint: "https://huggingface.co".into(),
            token: None,
            cache_dir: std::env::home_dir().map(|home| home.join(".cache/huggingface/hub")),
            offline: false,
            timeout: Duration::from_secs(30),
        }
    }
}

/// Leaves out the token, and any password in the endpoint.
impl fmt::Debug for HubOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HubOptions")
            .field("endpoint", &self.endpoint.rsplit('@').next().unwrap_or_default())
            .field("token", &self.token.as_ref().map(|_| "(hidden)"))
            .field("cache_dir", &self.cache_dir)
            .field("offline", &self.offline)
            .field("timeout", &self.timeout)
            .finish()
    }
}

/// An event for the callback of [`Engine::pull`](crate::Engine::pull). A path is where the file will be.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Download<'a> {
    /// The hub has every missing file, and they fit on the disk.
    #[non_exhaustive]
    Planned {
        /// How many files are missing.
        files: usize,
        /// Bytes to fetch for all of them whose size is known.
        bytes: u64,
        /// Whether the hub or the catalogue gives the size of each.
        has_all_sizes: bool,
    },
    /// Another process is downloading a file. This repeats until it stops.
    #[non_exhaustive]
    Waiting {
        /// The file.
        path: &'a Path,
    },
    /// The part of a file that an earlier download left is being hashed.
    #[non_exhaustive]
    Checking {
        /// The file.
        path: &'a Path,
        /// Bytes so far.
        done: u64,
        /// Bytes in that part.
        total: u64,
    },
    /// A file is arriving.
    #[non_exhaustive]
    Running {
        /// The file.
        path: &'a Path,
        /// Bytes so far. It falls if the file has to be started again.
        done: u64,
        /// Bytes in the file, or `done` if its size is unknown.
        total: u64,
        /// Whether the hub or the catalogue gives the file's size.
        has_size: bool,
    },
    /// A file is whole, verified and in place.
    #[non_exhaustive]
    Finished {
        /// The file.
        path: &'a Path,
        /// The file's size.
        bytes: u64,
        /// The wall time since its download began.
        elapsed: Duration,
    },
    /// Nothing is happening until the hub is asked again. This repeats, so that the wait can be cancelled.
    Paused,
}

/// A callback for each event. An error stops the download, and leaves it ready to resume.
pub(crate) type Report<'a> = &'a mut dyn FnMut(Download) -> Result<()>;

/// A file on the hub.
#[derive(Clone, Copy)]
pub(crate) struct RemoteFile<'a> {
    /// The repository, as `owner/name`.
    pub repo: &'a str,
    /// The path within the repository.
    pub name: &'a str,
    /// The size and the hash in the catalogue. Both count only if the hub does not say.
    pub bytes: Option<u64>,
    pub sha256: Option<&'a str>,
}

impl fmt::Display for RemoteFile<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} from {}", self.name, self.repo)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_output_holds_no_secret() {
        let (endpoint, token) = ("https://me:password@mirror.example".into(), Some("hf_secret".into()));
        let shown = format!("{:?}", HubOptions { endpoint, token, ..Default::default() });
        assert!(shown.contains("mirror.example") && !shown.contains("password") && !shown.contains("hf_secret"));
    }
}
