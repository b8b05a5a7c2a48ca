//! A contact sheet's file: a JPEG whose comment tells an untouched sheet from anything that a user would miss.
//!
//! ```text
//! fluxcore contact sheet CONTENT SEAL
//! ```
//!
//! `CONTENT` is a digest of what the sheet shows. `SEAL` is one of the whole file, with zeros in its own place.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::sheet::Sheet;
use crate::base::files;
use crate::batch::naming::short_digest;
use crate::io::image::jpeg;
use crate::{Error, Result};

const MARK: &str = "fluxcore contact sheet ";
const BLANK: &str = "0000000000000000";
/// The comment lies within this many bytes of the start.
const HEAD_BYTES: usize = 256;
const MAX_BYTES: u64 = 64 << 20;
/// From this quality on, colour keeps its full resolution.
const QUALITY: u8 = 90;

/// Returns where a sheet's two digests are.
fn digests_in(file: &[u8]) -> Option<[Range<usize>; 2]> {
    let content = file.windows(MARK.len()).take(HEAD_BYTES).position(|it| it == MARK.as_bytes())? + MARK.len();
    let seal = content + BLANK.len() + 1;
    (seal + BLANK.len() <= file.len()).then(|| [content, seal].map(|start| start..start + BLANK.len()))
}

/// Returns the digest of what a file shows, if it is a sheet that nobody has changed.
pub fn content_of(path: &Path) -> Option<String> {
    path.symlink_metadata().ok().filter(|found| found.is_file() && found.len() <= MAX_BYTES)?;
    let mut file = Vec::new();
    File::open(path).ok()?.take(MAX_BYTES).read_to_end(&mut file).ok()?;
    let [content, seal] = digests_in(&file)?;
    let stated = Vec::from_iter(file.splice(seal, BLANK.bytes()));
    (stated == short_digest(&file).as_bytes()).then(|| String::from_utf8_lossy(&file[content]).into())
}

/// The names that a sheet may have: `STEM.jpg`, and where that is taken `STEM-1.jpg` and so on.
pub struct Place {
    pub stem: PathBuf,
    /// Whether an earlier sheet there may be replaced. No other file ever is.
    pub replaces_sheet: bool,
}

impl Place {
    fn name(&self, number: usize) -> PathBuf {
        let mut name = self.stem.clone().into_os_string();
        name.push(if number == 0 { ".jpg".into() } else { format!("-{number}.jpg") });
        name.into()
    }

    /// Returns the first name that may be written, and the digest of what the sheet that is there now shows.
    pub fn find(&self) -> (PathBuf, Option<String>) {
        let free = (0..).map(|number| self.name(number)).find_map(|name| match name.symlink_metadata() {
            Ok(_) => self.replaces_sheet.then(|| content_of(&name)).flatten().map(|content| (name, Some(content))),
            Err(_) => Some((name, None)),
        });
        free.expect("a folder holds only so many files")
    }

    /// Writes a sheet, whole or not at all, and returns its path. `content` describes what it shows.
    pub fn write(&self, sheet: &Sheet, content: &str) -> Result<PathBuf> {
        let comment = format!("{MARK}{} {BLANK}", short_digest(content));
        let mut bytes = jpeg(sheet.width as u32, sheet.height as u32, &sheet.rgb, QUALITY, &comment)?;
        let ([_, seal], digest) = (digests_in(&bytes).expect("the comment is near the start"), short_digest(&bytes));
        bytes[seal].copy_from_slice(digest.as_bytes());
        self.store(&bytes).map_err(|error| {
            let fix = "The images are safe. Free some space there, or leave out --grid";
            Error::io(format_args!("cannot write {}: {error}", self.name(0).display())).and(fix)
        })
    }

    fn store(&self, bytes: &[u8]) -> io::Result<PathBuf> {
        let folder = self.stem.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
        fs::create_dir_all(folder)?;
        let _writing = files::writing();
        let mut file = files::temporary(folder, ".fluxcore-")?;
        file.write_all(bytes).and_then(|()| file.as_file().sync_data())?;
        loop {
            let (name, earlier) = self.find();
            match if earlier.is_some() { file.persist(&name) } else { file.persist_noclobber(&name) } {
                Ok(_) => return Ok(name),
                Err(taken) if taken.error.kind() == io::ErrorKind::AlreadyExists => file = taken.file,
                // Some file systems can only replace.
                Err(failed) if name.symlink_metadata().is_err() => {
                    return Ok(failed.file.persist(&name).map(|_| name)?);
                }
                Err(failed) => return Err(failed.error),
            }
        }
    }
}
