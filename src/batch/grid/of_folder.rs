//! The contact sheets of a job file. They are in a folder of their own, so no job can have one's name.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use super::file::{Place, content_of};
use super::sheet::{MAX_TILES, Sheet, Tile, thumbnail_side};
use crate::batch::naming::short_digest;
use crate::batch::{Folder, Unit};
use crate::io::thumbnail::Thumbnail;
use crate::{Picture, Result};

const SUBFOLDER: &str = "grid";
/// This many letters of a job file's name leave room for the rest of a sheet's.
const MAX_NAME_LETTERS: usize = 56;

/// Brings the sheets of the file `jobs` up to date, once none of its units is left for another shard to render, and until
/// `is_stopped`. `failures` has this process's errors, by file.
pub fn write_for_folder(
    folder: &Folder,
    jobs: &Path,
    units: &[Unit],
    failures: &HashMap<String, String>,
    is_stopped: impl Fn() -> bool,
) -> Result<()> {
    // Shards that end together take turns, and the second finds nothing to do. Renders do not wait for this lock.
    let _lock = folder.lock_named("grid.lock");
    let (mut done, undone): (Vec<_>, Vec<_>) = units.iter().partition(|unit| folder.has(unit));
    let is_pending = |unit: &&Unit| !failures.contains_key(&unit.file) && folder.outcome(unit).error.is_none();
    if let pending @ 1.. = undone.into_iter().filter(is_pending).count() {
        log::info!("{pending} images are still to come, so the shard that ends last will write the contact sheets");
        return Ok(());
    }
    done.sort_by_key(|unit| unit.line);

    let name = if jobs == "-" { "stdin".into() } else { jobs.file_name().unwrap_or_default().to_string_lossy() };
    let name = String::from_iter(name.trim_start_matches('.').chars().take(MAX_NAME_LETTERS));
    let place = |number| Place { stem: folder.join(&format!("{SUBFOLDER}/{name}.{number:03}")), replaces_sheet: true };
    let (side, sheets) = (thumbnail_side(done.len()), done.len().div_ceil(MAX_TILES));
    for (number, units) in (1..).zip(done.chunks(MAX_TILES)).take_while(|_| !is_stopped()) {
        let (place, content) = (place(number), format!("{side}{}", describe(folder, units)));
        let path = match place.find() {
            (path, Some(found)) if found == short_digest(&content) => path,
            _ => {
                let tiles = Vec::from_iter(units.iter().map(|unit| tile(folder, unit, side)));
                place.write(&Sheet::new(&tiles), &content)?
            }
        };
        log::info!("contact sheet {number} of {sheets} is {}", path.display());
    }
    // A job file that has become shorter leaves sheets of images that it no longer asks for.
    let stale = (sheets + 1..).map(|number| place(number).find().0).take_while(|path| content_of(path).is_some());
    stale.for_each(|path| drop(fs::remove_file(path)));
    Ok(())
}

/// Returns a unit's heading and caption. A name that fluxcore chose holds words of the prompt, so it is never shown.
fn label(unit: &Unit) -> (String, String) {
    let caption = match unit {
        Unit { is_named: true, file, .. } => file,
        Unit { has_metadata: true, prompt, .. } => &**prompt,
        _ => "",
    };
    (format!("line {}  seed {}", unit.line, unit.seed), caption.into())
}

/// Returns a text that changes whenever the sheet of these units would.
fn describe(folder: &Folder, units: &[&Unit]) -> String {
    let stamp = |unit: &Unit| folder.join(&unit.file).metadata().ok().map(|found| (found.len(), found.modified().ok()));
    units.iter().map(|unit| format!("{:?}", (&unit.file, stamp(unit), label(unit)))).collect()
}

fn tile(folder: &Folder, unit: &Unit, side: u32) -> Tile {
    let (heading, caption) = label(unit);
    let thumbnail = Picture::open(folder.join(&unit.file)).and_then(|picture| Thumbnail::of(&picture, side));
    let thumbnail = thumbnail.inspect_err(|error| log::warn!("{error}. Its place on the contact sheet is blank")).ok();
    Tile { thumbnail, heading, caption }
}
