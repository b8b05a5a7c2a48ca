//! An unfinished download, kept in two hidden files beside its target, and so on the same disk.
//!
//! `.NAME.fluxcore-part` holds the bytes so far. `.NAME.fluxcore-lock` says what they are the start of, and whoever
//! holds its lock owns both files. The kernel frees that lock however its holder ends.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use serde::{Deserialize, Serialize};

use super::content::Hash;
use super::failure::TICK;
use super::{Download, Report};
use crate::base::files;
use crate::{Error, Result};

/// The remote file that some bytes are the start of.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Source {
    /// A hash, an ETag or a date.
    pub id: String,
    pub bytes: Option<u64>,
}

pub struct Partial {
    target: PathBuf,
    lock: File,
    data: File,
    /// The source of the bytes. Without one, another request cannot add to them.
    source: Option<Source>,
    /// The bytes that `sha256` has seen.
    len: u64,
    sha256: Context,
}

impl Partial {
    /// Returns the size of the unfinished download of `target`, if there is one.
    pub fn size_for(target: &Path) -> Option<u64> {
        fs::metadata(beside(target, "part")).ok().map(|metadata| metadata.len())
    }

    /// Returns the size that the hub reported for the whole of an unfinished download.
    pub fn total_for(target: &Path) -> Option<u64> {
        serde_json::from_str::<Source>(&files::read_text(&beside(target, "lock")).ok()?).ok()?.bytes
    }

    /// Locks `target`, waiting until no other process has it.
    pub fn claim(target: &Path, report: Report) -> Result<Self> {
        loop {
            if let Some(partial) = Self::try_claim(target)? {
                return Ok(partial);
            }
            report(Download::Waiting { path: target })?;
            std::thread::sleep(TICK);
        }
    }

    /// Locks `target`, or returns `None` if another process has it.
    pub fn try_claim(target: &Path) -> Result<Option<Self>> {
        let claim = || {
            let Some(lock) = lock(&beside(target, "lock"))? else { return Ok(None) };
            let data = open(&beside(target, "part"))?;
            let (source, sha256) = (serde_json::from_reader(&lock).ok(), Context::new(&SHA256));
            Ok(Some(Self { target: target.to_owned(), lock, data, source, len: 0, sha256 }))
        };
        claim().map_err(|error| unwritable(target, error))
    }

    pub(super) fn target(&self) -> &Path {
        &self.target
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    pub(super) fn source(&self) -> Option<&Source> {
        self.source.as_ref()
    }

    /// Hashes the bytes that an earlier process left.
    pub(super) fn resume(&mut self, report: Report) -> Result<()> {
        let Some(source) = &self.source else { return self.restart(None) };
        // A range that starts at the end is refused, so a file that is whole asks for its last byte again.
        let most = source.bytes.map_or(u64::MAX, |bytes| bytes.saturating_sub(1));
        let total = self.data.metadata().map_err(|error| self.failed(error))?.len().min(most);
        self.data.set_len(total).map_err(|error| self.failed(error))?;
        let mut buffer = vec![0; 1 << 20];
        while self.len < total {
            report(Download::Checking { path: &self.target, done: self.len, total })?;
            let chunk = &mut buffer[..(total - self.len).min(1 << 20) as usize];
            self.data.read_exact_at(chunk, self.len).map_err(|error| self.failed(error))?;
            self.sha256.update(chunk);
            self.len += chunk.len() as u64;
        }
        Ok(())
    }

    /// Drops the bytes so far.
    pub(super) fn restart(&mut self, source: Option<Source>) -> Result<()> {
        let note = serde_json::to_vec(&source).expect("a source is plain data");
        (self.source, self.len, self.sha256) = (source, 0, Context::new(&SHA256));
        // In this order, old bytes are never under a new note.
        let emptied = self.data.set_len(0).and_then(|()| self.lock.set_len(0));
        emptied.and_then(|()| self.lock.write_all_at(&note, 0)).map_err(|error| self.failed(error))
    }

    pub(super) fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.data.write_all_at(bytes, self.len).map_err(|error| self.failed(error))?;
        self.sha256.update(bytes);
        self.len += bytes.len() as u64;
        Ok(())
    }

    /// Returns the first 512 bytes, or all if there are fewer.
    pub(super) fn head(&self) -> Result<Vec<u8>> {
        let mut head = vec![0; self.len.min(512) as usize];
        self.data.read_exact_at(&mut head, 0).map_err(|error| self.failed(error))?;
        Ok(head)
    }

    pub fn sha256(&self) -> String {
        hex(self.sha256.clone())
    }

    pub(super) fn has_hash(&self, hash: &Hash) -> Result<bool> {
        let ours = match hash {
            Hash::Sha256(_) => self.sha256(),
            Hash::GitBlob(_) => git_blob_hash(&self.data, self.len).map_err(|error| self.failed(error))?,
        };
        Ok(ours == hash.hex())
    }

    /// Puts the bytes on the disk, and describes the file as it will be under its name.
    pub fn sync(&self) -> Result<fs::Metadata> {
        self.data.sync_all().and_then(|()| self.data.metadata()).map_err(|error| self.failed(error))
    }

    /// Gives the file its name. Call [`Self::sync`] first.
    pub fn commit(self) -> Result<()> {
        fs::rename(beside(&self.target, "part"), &self.target).map_err(|error| self.failed(error))?;
        // Not every file system can sync a folder, and a name that is lost costs only another pull.
        self.target.parent().and_then(|folder| File::open(folder).ok()?.sync_all().ok());
        Ok(())
    }

    pub fn discard(&mut self) -> Result<()> {
        self.restart(None)
    }

    fn failed(&self, error: io::Error) -> Error {
        unwritable(&self.target, error)
    }
}

/// Leaves the two files only if there is something to resume. The lock is still held.
impl Drop for Partial {
    fn drop(&mut self) {
        if self.source.is_none() || Self::size_for(&self.target).unwrap_or(0) == 0 {
            fs::remove_file(beside(&self.target, "part")).ok();
            fs::remove_file(beside(&self.target, "lock")).ok();
        }
    }
}

fn beside(target: &Path, kind: &str) -> PathBuf {
    let mut name = OsString::from(".");
    name.extend([target.file_name().unwrap_or_default(), ".fluxcore-".as_ref(), kind.as_ref()]);
    target.with_file_name(name)
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

fn lock(path: &Path) -> io::Result<Option<File>> {
    loop {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let file = open(path)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(io::Error::other(format!("it cannot be locked: {error}"))),
        }
        // Its last holder may have removed it since it was opened, and a lock on a file with no name stops nobody.
        match fs::metadata(path) {
            Ok(named) if named.ino() == file.metadata()?.ino() => return Ok(Some(file)),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
}

fn git_blob_hash(mut file: &File, len: u64) -> io::Result<String> {
    let (mut sha1, mut buffer) = (Context::new(&SHA1_FOR_LEGACY_USE_ONLY), vec![0; 1 << 16]);
    sha1.update(format!("blob {len}\0").as_bytes());
    file.rewind()?;
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hex(sha1)),
            count => sha1.update(&buffer[..count]),
        }
    }
}

fn hex(context: Context) -> String {
    context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Returns the error for a failed write under the models folder.
pub fn unwritable(path: &Path, error: io::Error) -> Error {
    let message = match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            "the disk is full. Free some space and run the command again, which resumes the download".into()
        }
        _ => format!("{error}. Check its folder, or name another with --models-dir"),
    };
    Error::io(format_args!("cannot write {}: {message}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_are_those_of_git_and_sha256sum() {
        let folder = tempfile::tempdir().unwrap();
        let mut partial = Partial::try_claim(&folder.path().join("a")).unwrap().unwrap();
        partial.append(b"hello\n").unwrap();
        assert!(partial.has_hash(&Hash::GitBlob("ce013625030ba8dba906f756967f9e9ca394464a".into())).unwrap());
        assert_eq!(partial.sha256(), "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03");
    }

    #[test]
    fn a_whole_file_that_never_got_its_name_resumes_at_its_last_byte() {
        let folder = tempfile::tempdir().unwrap();
        let claim = || Partial::try_claim(&folder.path().join("a")).unwrap().unwrap();
        let mut first = claim();
        first.restart(Some(Source { id: "v1".into(), bytes: Some(6) })).unwrap();
        first.append(b"hello\n").unwrap();
        drop(first);
        let mut second = claim();
        second.resume(&mut |_| Ok(())).unwrap();
        assert_eq!(second.head().unwrap(), b"hello");
    }

    #[test]
    fn a_full_disk_is_called_that() {
        let error = unwritable("a.gguf".as_ref(), rustix::io::Errno::NOSPC.into()).to_string();
        assert!(error.contains("a.gguf: the disk is full") && error.contains("resumes"), "{error}");
    }
}
