//! A batch's output folder, which any number of processes may share, and any of them may die at any moment.
//!
//! ```text
//! a-red-fox-3f2a….png               appears whole, by a rename
//! manifest.jsonl                    made afresh from the rest
//! .fluxcore/receipts/FILE.json      how FILE was made, or why it was not; written before it
//! .fluxcore/partial/FILE.RANDOM     being written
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
use crate::{Error, ErrorKind, Image, Result};

/// Of receipts. docs/batch.md describes them.
const FORMAT: u32 = 1;
const MANIFEST: &str = "manifest.jsonl";
/// How a whole PNG and a whole JPEG end.
const ENDINGS: [&[u8]; 2] = [b"IEND\xae\x42\x60\x82", b"\xff\xd9"];

#[derive(Default, Serialize, Deserialize)]
struct Receipt {
    format: u32,
    digest: String,
    #[serde(flatten)]
    outcome: Outcome,
}

impl Receipt {
    fn new(unit: &Unit, outcome: Outcome) -> Self {
        Self { format: FORMAT, digest: unit.digest.clone(), outcome }
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Outcome {
    #[serde(skip_serializing_if = "Option::is_none")]
    sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parameters: Option<serde_json::Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Serialize)]
struct Row<'a> {
    line: usize,
    file: &'a str,
    status: &'static str,
    model: &'a str,
    prompt: &'a str,
    seed: u64,
    #[serde(flatten)]
    outcome: Outcome,
}

pub struct Folder(PathBuf);

impl Folder {
    /// It touches nothing yet.
    pub fn new(path: &Path) -> Self {
        Self(path.into())
    }

    pub fn manifest(&self) -> PathBuf {
        self.0.join(MANIFEST)
    }

    /// Fails if it could not be written, or if our manifest would replace another file. It changes nothing.
    pub fn check(&self, jobs: &Path) -> Result<()> {
        let refuse = |cause: &str| Err(Error::request(format_args!("--out-dir {}: {cause}", self.0.display())));
        let nearest = self.0.ancestors().find(|path| path.exists()).unwrap_or(".".as_ref());
        if !nearest.is_dir() || rustix::fs::access(nearest, rustix::fs::Access::WRITE_OK).is_err() {
            return refuse(&format!("{} is not a folder that can be written. Choose another", nearest.display()));
        }
        match self.manifest().canonicalize() {
            Ok(manifest) if !self.receipts().is_dir() || jobs.canonicalize().is_ok_and(|jobs| jobs == manifest) => {
                refuse(
                    "its manifest.jsonl is not a batch's, and would be replaced. Rename that, or choose another folder",
                )
            }
            _ => Ok(()),
        }
    }

    pub fn create(&self) -> Result<()> {
        let made = [self.receipts(), self.partials()].iter().try_for_each(fs::create_dir_all);
        made.map_err(|error| Error::request(format_args!("--out-dir {}: cannot be written: {error}", self.0.display())))
    }

    /// Whether the very image that it asks for is there, and whole.
    pub fn has(&self, unit: &Unit) -> bool {
        let is_receipted = |length| self.receipt(unit).is_some_and(|receipt| receipt.outcome.bytes == Some(length));
        whole_length(&self.0.join(&unit.file)).is_some_and(|length| !unit.is_named || is_receipted(length))
    }

    /// Fails if its name is that of one of the `inputs`, or of a file that this job did not make.
    pub fn check_name(&self, unit: &Unit, inputs: &BTreeSet<PathBuf>, may_overwrite: bool) -> Result<()> {
        let path = self.0.join(&unit.file);
        if !unit.is_named || !path.metadata().is_ok_and(|found| found.len() > 0) {
            return Ok(());
        }
        if path.canonicalize().is_ok_and(|path| inputs.contains(&path)) {
            return Err(Error::file(&path, "is a picture that the batch reads. Give the job another `name`"));
        }
        let is_own_but_cut =
            || whole_length(&path).is_none() && self.receipt(unit).is_some_and(|own| own.outcome.bytes.is_some());
        if may_overwrite || self.has(unit) || is_own_but_cut() {
            return Ok(());
        }
        Err(Error::file(&path, "exists, and is not from this job. Change its `name`, or pass --overwrite"))
    }

    pub fn store(&self, unit: &Unit, image: &Image, bytes: &[u8]) -> Result<()> {
        // By way of its text, so that each number is spelt as in the image.
        let parameters = serde_json::to_string(image.parameters()).and_then(|text| serde_json::from_str(&text)).ok();
        let (sha256, length) = (Some(format!("{:x}", Sha256::digest(bytes))), Some(bytes.len() as u64));
        let receipt = Receipt::new(unit, Outcome { sha256, bytes: length, parameters, error: None });
        let (target, _writing) = (self.0.join(&unit.file), crate::files::writing());
        let attempt = || {
            let (image, receipt) =
                (self.partial(&unit.file, |file| file.write_all(bytes))?, self.partial_of(unit, &receipt)?);
            // Only now that nothing is left to write. A receipt must never vouch for an older file.
            if unit.is_named && !self.has(unit) {
                fs::remove_file(&target).ok();
            }
            receipt.persist(self.receipt_path(unit))?;
            Ok(image.persist(&target).map(drop)?)
        };
        // Another process may have finished the same image, and swept this one's away.
        attempt().or_else(|error| if self.has(unit) { Ok(()) } else { Err(unwritable(&target, error)) })
    }

    pub fn note_failure(&self, unit: &Unit, error: &Error) -> Result<()> {
        let (receipt, path) = (
            Receipt::new(unit, Outcome { error: Some(error.to_string()), ..Outcome::default() }),
            self.receipt_path(unit),
        );
        let _writing = crate::files::writing();
        let written = self.partial_of(unit, &receipt).and_then(|file| Ok(file.persist(&path).map(drop)?));
        written.map_err(|error| unwritable(&path, error))
    }

    /// Lists every unit as it stands, and removes what dead processes left. Returns how many are done.
    pub fn take_stock(&self, units: &[Unit]) -> Result<usize> {
        // Shards take turns, so the last to write has seen all that the others made. Some file systems have no locks.
        let lock = File::create(self.0.join(".fluxcore/lock"));
        let is_alone = lock.as_ref().is_ok_and(|lock| lock.lock().is_ok());

        let _writing = crate::files::writing();
        let (mut in_order, mut done) = (Vec::from_iter(units), HashSet::new());
        in_order.sort_by_key(|unit| unit.line);
        let manifest = self.partial(MANIFEST, |file| {
            in_order.iter().try_for_each(|unit| {
                let (has, found) = (self.has(unit), self.receipt(unit).unwrap_or_default().outcome);
                let (status, outcome) = match (has, found.error) {
                    (true, _) => ("done", Outcome { error: None, ..found }),
                    (false, error @ Some(_)) => ("failed", Outcome { error, ..Outcome::default() }),
                    (false, None) => ("pending", Outcome::default()),
                };
                done.extend(has.then_some(&*unit.file));
                let Unit { line, seed, file: name, model, prompt, .. } = unit;
                let row = Row { line: *line, file: name, status, model, prompt, seed: *seed, outcome };
                serde_json::to_writer(&mut *file, &row).map_err(io::Error::from).and_then(|()| file.write_all(b"\n"))
            })
        });
        let written = manifest.and_then(|file| Ok(file.persist(self.manifest())?));
        written.map_err(|error| unwritable(&self.manifest(), error))?;
        for entry in fs::read_dir(self.partials()).into_iter().flatten().flatten() {
            let is_spent = |name: &str| done.contains(name) || name == MANIFEST && is_alone;
            if entry.path().file_stem().and_then(|stem| stem.to_str()).is_some_and(is_spent) {
                fs::remove_file(entry.path()).ok();
            }
        }
        Ok(done.len())
    }

    fn receipts(&self) -> PathBuf {
        self.0.join(".fluxcore/receipts")
    }

    fn partials(&self) -> PathBuf {
        self.0.join(".fluxcore/partial")
    }

    fn receipt_path(&self, unit: &Unit) -> PathBuf {
        self.receipts().join(format!("{}.json", unit.file))
    }

    /// Unless it is of another job.
    fn receipt(&self, unit: &Unit) -> Option<Receipt> {
        let receipt: Receipt = serde_json::from_slice(&fs::read(self.receipt_path(unit)).ok()?).ok()?;
        (receipt.format == FORMAT && receipt.digest == unit.digest).then_some(receipt)
    }

    fn partial_of(&self, unit: &Unit, receipt: &Receipt) -> io::Result<NamedTempFile> {
        self.partial(&unit.file, |file| Ok(serde_json::to_writer(file, receipt)?))
    }

    /// On the disk, and ready to be renamed.
    fn partial(&self, name: &str, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<NamedTempFile> {
        let partial = crate::files::temporary(&self.partials(), &format!("{name}."))?;
        let mut writer = BufWriter::new(partial.as_file());
        fill(&mut writer)?;
        writer.into_inner()?.sync_data()?;
        Ok(partial)
    }
}

fn unwritable(path: &Path, error: io::Error) -> Error {
    let fix = "Run the batch again once that is mended; it keeps what is done";
    Error::new(ErrorKind::Io, format_args!("cannot write {}: {error}. {fix}", path.display()))
}

/// That of an image that ends as one should. Ours always do, but a copy of the folder may have been cut short.
fn whole_length(path: &Path) -> Option<u64> {
    let (length, mut tail) = (path.metadata().ok().filter(|found| found.is_file())?.len(), [0; 8]);
    File::open(path).ok()?.read_exact_at(&mut tail, length.checked_sub(8)?).ok()?;
    ENDINGS.iter().any(|ending| tail.ends_with(ending)).then_some(length)
}
