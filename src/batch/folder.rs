//! A batch's output folder, which any number of processes may share, and any of them may die at any moment.
//!
//! ```text
//! a-red-fox-3f2a….png               appears whole, by a rename
//! manifest.jsonl                    written afresh, with the rows of other job files
//! grid/JOBS.001.jpg                 a contact sheet
//! .fluxcore/receipts/FILE.json      how FILE was made, or why it was not; written before it
//! .fluxcore/partial/FILE.RANDOM     being written
//! .fluxcore/unfinished/DIGEST.json  the files that one job file's last run left undone
//! ```
//!
//! Nothing is appended to, since on NFS that is not atomic.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use super::Unit;
use super::naming::short_digest;
use crate::base::files;
use crate::{Error, Image, Result};

/// The version of receipts. docs/reference/files.md describes them.
const FORMAT: u32 = 1;
pub(super) const MANIFEST: &str = "manifest.jsonl";
/// How a whole PNG and a whole JPEG start and end.
const STARTS: [&[u8]; 2] = [b"\x89PNG", b"\xff\xd8"];
const ENDINGS: [&[u8]; 2] = [b"IEND\xae\x42\x60\x82", b"\xff\xd9"];

#[derive(Serialize, Deserialize)]
struct Receipt {
    format: u32,
    digest: String,
    /// A receipt that lacks this digest is taken to describe the files that are there now.
    #[serde(skip_serializing_if = "Option::is_none")]
    files_digest: Option<String>,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Outcome {
    #[serde(skip_serializing_if = "Option::is_none")]
    sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parameters: Option<serde_json::Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Outcome {
    pub fn failed(error: Option<String>) -> Self {
        Self { error, ..Self::default() }
    }
}

/// What is in the folder under a unit's name.
#[derive(Clone, Copy, PartialEq)]
enum FileState {
    Nothing,
    /// A file with nothing in it to lose.
    Empty,
    /// The unit's image. If fluxcore chose the name, the file may have been edited since.
    Done,
    /// Perhaps the start of the unit's image, as an interrupted copy leaves.
    Cut,
    /// The unit's image, from before a model or an adapter changed.
    Stale,
    Foreign,
}

pub struct Folder {
    path: PathBuf,
    may_overwrite: bool,
}

impl Folder {
    pub fn new(path: &Path, may_overwrite: bool) -> Self {
        Self { path: path.into(), may_overwrite }
    }

    pub fn manifest(&self) -> PathBuf {
        self.join(MANIFEST)
    }

    pub(super) fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Fails if the folder cannot be written, or if our manifest would replace another file. It changes nothing.
    pub fn check(&self, jobs: &Path) -> Result<()> {
        let refuse = |cause: &str| Err(Error::request(format_args!("--out-dir {}: {cause}", self.path.display())));
        let nearest = self.path.ancestors().find(|path| path.exists()).unwrap_or(".".as_ref());
        if !nearest.is_dir() || rustix::fs::access(nearest, rustix::fs::Access::WRITE_OK).is_err() {
            return refuse(&format!("{} is not a folder that can be written. Choose another", nearest.display()));
        }
        let is_foreign =
            |manifest: PathBuf| !self.receipts().is_dir() || jobs.canonicalize().is_ok_and(|jobs| jobs == manifest);
        if self.manifest().canonicalize().is_ok_and(is_foreign) {
            let fix = "Rename that, or choose another folder";
            return refuse(&format!("its manifest.jsonl is not a batch's, and would be replaced. {fix}"));
        }
        Ok(())
    }

    pub fn create(&self) -> Result<()> {
        let made = [self.receipts(), self.partials()].iter().try_for_each(fs::create_dir_all);
        made.map_err(|error| Error::request(format!("--out-dir {}: cannot be written: {error}", self.path.display())))
    }

    /// Returns whether a unit's image is there.
    pub fn has(&self, unit: &Unit) -> bool {
        self.file_state(unit) == FileState::Done
    }

    fn file_state(&self, unit: &Unit) -> FileState {
        let path = self.join(&unit.file);
        let length = match path.metadata() {
            Ok(found) if found.is_file() && (found.len() > 0 || path.is_symlink()) => found.len(),
            Ok(found) if found.is_file() => return FileState::Empty,
            _ => return if path.symlink_metadata().is_ok() { FileState::Foreign } else { FileState::Nothing },
        };
        let receipt = self.receipt(unit).filter(|receipt| receipt.outcome.bytes.is_some());
        let files_digest = receipt.as_ref().and_then(|receipt| receipt.files_digest.as_deref());
        if files_digest.is_some_and(|digest| digest != &*unit.files_digest) {
            return FileState::Stale;
        }
        let [starts, ends] = starts_and_ends_as_image(&path, length);
        match receipt.and_then(|receipt| receipt.outcome.bytes) {
            Some(bytes) if ends && bytes == length => FileState::Done,
            bytes if !unit.is_named && (ends || starts && bytes.is_some_and(|bytes| bytes < length)) => FileState::Done,
            bytes if starts && !ends && bytes.map_or(!unit.is_named, |bytes| bytes > length) => FileState::Cut,
            _ => FileState::Foreign,
        }
    }

    /// If a unit's model or adapters have changed since its image was made, gives it a name beside that one.
    pub fn rename_if_stale(&self, unit: &mut Unit) {
        if unit.is_named {
            return;
        }
        let beside = unit.file.replace(&unit.digest, &short_digest(format!("{}{}", unit.digest, unit.files_digest)));
        if self.receipt_path(&beside).exists() || self.file_state(unit) == FileState::Stale {
            unit.file = beside;
        }
    }

    /// Fails if a unit's name is that of one of the `inputs`, or of a file that may not be replaced.
    pub fn check_name(&self, unit: &Unit, inputs: &BTreeSet<PathBuf>) -> Result<()> {
        let path = self.join(&unit.file);
        if unit.is_named && path.canonicalize().is_ok_and(|path| inputs.contains(&path)) {
            return Err(Error::file(&path, "is a picture that the batch reads. Give the job another `name`"));
        }
        self.check_replaceable(unit, self.file_state(unit))
    }

    fn check_replaceable(&self, unit: &Unit, file_state: FileState) -> Result<()> {
        let path = self.join(&unit.file);
        let cause = match file_state {
            FileState::Foreign if path.is_dir() => return Err(Error::file(&path, "is a folder. Move it away")),
            _ if self.may_overwrite => return Ok(()),
            FileState::Foreign => "exists, and is not as this job made it",
            FileState::Stale => "was made before the job's model or LoRA changed",
            _ => return Ok(()),
        };
        Err(Error::file(&path, format_args!("{cause}. Move it away, or pass --overwrite to replace it")))
    }

    /// Stores a unit's image. The inner error means that its name was taken meanwhile, which fails only this unit.
    pub fn store(&self, unit: &Unit, image: &Image, bytes: &[u8]) -> Result<Result<()>> {
        // The parameters go through text, so that each number is spelt as in the image.
        let parameters = serde_json::to_string(image.parameters()).and_then(|text| serde_json::from_str(&text)).ok();
        let (sha256, length) = (Some(format!("{:x}", Sha256::digest(bytes))), Some(bytes.len() as u64));
        let (target, _writing) = (self.join(&unit.file), files::writing());
        let attempt = || {
            let image = self.partial(&unit.file, |file| file.write_all(bytes))?;
            let receipt = self.partial_receipt(unit, Outcome { sha256, bytes: length, parameters, error: None })?;
            let _lock = self.lock();
            let file_state = match self.file_state(unit) {
                FileState::Done => return Ok(Ok(())),
                FileState::Cut if !bytes.starts_with(&fs::read(&target)?) => FileState::Foreign,
                file_state => file_state,
            };
            if let Err(refusal) = self.check_replaceable(unit, file_state) {
                return Ok(Err(refusal));
            }
            // The old file goes once nothing is left to write, and before the new receipt, which must not describe it.
            if file_state != FileState::Nothing {
                fs::remove_file(&target)?;
            }
            receipt.persist(self.receipt_path(&unit.file))?;
            match image.persist_noclobber(&target) {
                Ok(_) => Ok(Ok(())),
                // Either a program ignores the lock, or the file system can only replace.
                Err(failed) if self.may_overwrite || target.symlink_metadata().is_err() => {
                    Ok(Ok(failed.file.persist(&target).map(drop)?))
                }
                Err(_) if self.has(unit) => Ok(Ok(())),
                Err(_) => fs::remove_file(self.receipt_path(&unit.file))
                    .map(|()| self.check_replaceable(unit, FileState::Foreign)),
            }
        };
        // Another process may have finished the same image, and removed this one's partial file.
        attempt().or_else(|error| if self.has(unit) { Ok(Ok(())) } else { Err(unwritable(&target, error)) })
    }

    /// Records a failure in the unit's receipt, unless a file already has the unit's name.
    pub fn note_failure(&self, unit: &Unit, error: String) -> Result<()> {
        let (_writing, _lock) = (files::writing(), self.lock());
        match self.file_state(unit) {
            FileState::Nothing | FileState::Empty => self.write_receipt(unit, Outcome::failed(Some(error))),
            _ => Ok(()),
        }
    }

    /// Records the files of a unit that is done in a receipt that has none, so that a later change to them shows.
    pub fn complete_receipt(&self, unit: &Unit) -> Result<()> {
        let _writing = files::writing();
        let lacking = self.receipt(unit).filter(|receipt| receipt.files_digest.is_none() && self.has(unit));
        lacking.map_or(Ok(()), |receipt| self.write_receipt(unit, receipt.outcome))
    }

    /// Returns the outcome in a unit's receipt, unless that receipt is another job's.
    pub(super) fn outcome(&self, unit: &Unit) -> Outcome {
        self.receipt(unit).map(|receipt| receipt.outcome).unwrap_or_default()
    }

    /// Takes the lock under which processes change names in the folder. Returns `None` if there are no locks.
    pub(super) fn lock(&self) -> Option<File> {
        self.lock_named("lock")
    }

    pub(super) fn lock_named(&self, name: &str) -> Option<File> {
        File::create(self.join(".fluxcore").join(name)).ok().filter(|file| file.lock().is_ok())
    }

    /// Removes what dead processes left of these files.
    pub(super) fn remove_partials(&self, finished: &HashSet<&str>) {
        for entry in fs::read_dir(self.partials()).into_iter().flatten().flatten() {
            if entry.path().file_stem().and_then(|stem| stem.to_str()).is_some_and(|name| finished.contains(name)) {
                fs::remove_file(entry.path()).ok();
            }
        }
    }

    fn receipts(&self) -> PathBuf {
        self.join(".fluxcore/receipts")
    }

    fn partials(&self) -> PathBuf {
        self.join(".fluxcore/partial")
    }

    fn receipt_path(&self, file: &str) -> PathBuf {
        self.receipts().join(format!("{file}.json"))
    }

    /// Returns a unit's receipt, unless it is another job's.
    fn receipt(&self, unit: &Unit) -> Option<Receipt> {
        self.receipt_of(&unit.file).filter(|receipt| receipt.digest == unit.digest)
    }

    fn receipt_of(&self, file: &str) -> Option<Receipt> {
        let receipt: Receipt = serde_json::from_slice(&fs::read(self.receipt_path(file)).ok()?).ok()?;
        (receipt.format == FORMAT).then_some(receipt)
    }

    /// Returns the digest of the job that made a file.
    pub(super) fn digest_of(&self, file: &str) -> Option<String> {
        self.receipt_of(file).map(|receipt| receipt.digest)
    }

    fn write_receipt(&self, unit: &Unit, outcome: Outcome) -> Result<()> {
        let path = self.receipt_path(&unit.file);
        let written = self.partial_receipt(unit, outcome).and_then(|file| Ok(file.persist(&path).map(drop)?));
        written.map_err(|error| unwritable(&path, error))
    }

    fn partial_receipt(&self, unit: &Unit, outcome: Outcome) -> io::Result<NamedTempFile> {
        let files_digest = Some(unit.files_digest.to_string());
        let receipt = Receipt { format: FORMAT, digest: unit.digest.clone(), files_digest, outcome };
        self.partial(&unit.file, |file| Ok(serde_json::to_writer(file, &receipt)?))
    }

    /// Writes and syncs a temporary file, which is then ready to be renamed.
    pub(super) fn partial(
        &self,
        name: &str,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<NamedTempFile> {
        let partial = files::temporary(&self.partials(), &format!("{name}."))?;
        let mut writer = BufWriter::new(partial.as_file());
        fill(&mut writer)?;
        writer.into_inner()?.sync_data()?;
        Ok(partial)
    }
}

pub(super) fn unwritable(path: &Path, error: io::Error) -> Error {
    let fix = "Run the batch again once that is fixed; it keeps what is done";
    Error::io(format_args!("cannot write {}: {error}. {fix}", path.display()))
}

/// Returns whether a file starts, and whether it ends, as an image does. An interrupted copy may only start so.
fn starts_and_ends_as_image(path: &Path, length: u64) -> [bool; 2] {
    let (mut head, mut tail) = ([0; 8], [0; 8]);
    if let Ok(file) = File::open(path) {
        file.read_exact_at(&mut head, 0).and_then(|()| file.read_exact_at(&mut tail, length.saturating_sub(8))).ok();
    }
    if path.extension().is_some_and(|extension| extension == "webp") {
        // A WebP has no end marker, and states the length of what follows its first eight bytes.
        let [r, i, f, g, size @ ..] = head;
        let starts = [r, i, f, g] == *b"RIFF";
        return [starts, starts && u64::from(u32::from_le_bytes(size)) + 8 == length];
    }
    [STARTS.iter().any(|start| head.starts_with(start)), ENDINGS.iter().any(|ending| tail.ends_with(ending))]
}
