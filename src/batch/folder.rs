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

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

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

#[derive(Default, Serialize, Deserialize)]
struct Outcome {
    #[serde(skip_serializing_if = "Option::is_none")]
    sha256: Option<String>,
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

    pub fn create(&self) -> Result<()> {
        let probe = || tempfile::tempfile_in(self.partials()).map(drop);
        let made = [self.receipts(), self.partials()].iter().try_for_each(fs::create_dir_all).and_then(|()| probe());
        made.map_err(|error| Error::request(format_args!("--out-dir {}: cannot be written: {error}", self.0.display())))
    }

    /// Whether the very image that it asks for is there, and whole.
    pub fn has(&self, unit: &Unit) -> bool {
        let is_right = !unit.is_named || self.receipt(unit).is_some_and(|receipt| receipt.outcome.error.is_none());
        is_right && is_whole(&self.0.join(&unit.file))
    }

    /// Fails if its name is taken by a file that this job did not make.
    pub fn check_free(&self, unit: &Unit) -> Result<()> {
        let path = self.0.join(&unit.file);
        let is_own = || self.receipt(unit).is_some_and(|receipt| receipt.outcome.error.is_none());
        if unit.is_named && path.metadata().is_ok_and(|found| found.len() > 0) && !is_own() {
            return Err(Error::file(&path, "exists, and is not from this job. Change its `name`, or pass --overwrite"));
        }
        Ok(())
    }

    pub fn store(&self, unit: &Unit, image: &Image, bytes: &[u8]) -> Result<()> {
        // The receipt must never vouch for an older file.
        if unit.is_named && !self.has(unit) {
            fs::remove_file(self.0.join(&unit.file)).ok();
        }
        let (sha256, parameters) = (format!("{:x}", Sha256::digest(bytes)), serde_json::to_string(image.parameters()));
        let parameters = parameters.and_then(|text| serde_json::from_str(&text)).ok();
        self.write_receipt(unit, Outcome { sha256: Some(sha256), parameters, error: None })?;
        // Another process may have finished the same image, and swept this one's away.
        let written = self.write(&unit.file, &self.0.join(&unit.file), |file| file.write_all(bytes));
        written.or_else(|error| if self.has(unit) { Ok(()) } else { Err(error) })
    }

    pub fn note_failure(&self, unit: &Unit, error: &Error) -> Result<()> {
        self.write_receipt(unit, Outcome { error: Some(error.to_string()), ..Outcome::default() })
    }

    /// Lists every unit as it stands, and removes what dead processes left. Returns how many are done.
    pub fn take_stock(&self, units: &[Unit]) -> Result<usize> {
        // Shards take turns, so the last to write has seen all that the others made. Some file systems have no locks.
        let lock = File::create(self.0.join(".fluxcore/lock"));
        let is_alone = lock.as_ref().is_ok_and(|lock| lock.lock().is_ok());

        let (mut in_order, mut done) = (Vec::from_iter(units), std::collections::HashSet::new());
        in_order.sort_by_key(|unit| unit.line);
        self.write(MANIFEST, &self.manifest(), |file| {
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
        })?;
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

    fn write_receipt(&self, unit: &Unit, outcome: Outcome) -> Result<()> {
        let receipt = Receipt { format: FORMAT, digest: unit.digest.clone(), outcome };
        let written =
            self.write(&unit.file, &self.receipt_path(unit), |file| Ok(serde_json::to_writer(file, &receipt)?));
        written.or_else(|error| if self.has(unit) { Ok(()) } else { Err(error) })
    }

    fn write(&self, name: &str, target: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let attempt = || {
            // The umask applies, as it would to any new file.
            let (prefix, mode) = (format!("{name}."), Permissions::from_mode(0o666));
            let partial = tempfile::Builder::new().prefix(&prefix).permissions(mode).tempfile_in(self.partials())?;
            let mut writer = BufWriter::new(partial.as_file());
            fill(&mut writer)?;
            writer.into_inner()?.sync_data()?;
            partial.persist(target).map(drop).map_err(|failure| failure.error)
        };
        attempt().map_err(|error| {
            let fix = "Run the batch again once that is mended; it keeps what is done";
            Error::new(ErrorKind::Io, format_args!("cannot write {}: {error}. {fix}", target.display()))
        })
    }
}

/// Ours always are, but a copy of the folder may have been cut short.
fn is_whole(path: &Path) -> bool {
    let tail = || {
        let (length, mut tail) = (path.metadata().ok().filter(|found| found.is_file())?.len(), [0; 8]);
        File::open(path).ok()?.read_exact_at(&mut tail, length.checked_sub(8)?).ok().map(|()| tail)
    };
    tail().is_some_and(|tail| ENDINGS.iter().any(|ending| tail.ends_with(ending)))
}
