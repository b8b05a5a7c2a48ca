//! The contact sheets of `run --batch`, which go beside its images.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::file::Place;
use super::sheet::{MAX_TILES, Sheet, Tile, thumbnail_side};
use crate::io::thumbnail::Thumbnail;
use crate::{Picture, Result};

pub struct RunSheets {
    /// The path of the images, without their numbers or their extension.
    stem: OsString,
    may_overwrite: bool,
    count: usize,
    added: usize,
    tiles: Vec<Tile>,
}

impl RunSheets {
    pub fn new(stem: &Path, count: usize, may_overwrite: bool) -> Self {
        Self { stem: stem.into(), may_overwrite, count, added: 0, tiles: Vec::new() }
    }

    /// Adds the next image. If that fills a sheet or ends the batch, it writes the sheet and returns its path.
    pub fn add(&mut self, image: &Picture, seed: u64) -> Result<Option<PathBuf>> {
        let thumbnail = Some(Thumbnail::of(image, thumbnail_side(self.count))?);
        self.tiles.push(Tile { thumbnail, heading: format!("#{}  seed {seed}", self.added), caption: String::new() });
        self.added += 1;
        if self.tiles.len() < MAX_TILES && self.added < self.count {
            return Ok(None);
        }
        let mut stem = self.stem.clone();
        stem.push("-grid");
        if self.count > MAX_TILES {
            stem.push(format!("{:02}", self.added.div_ceil(MAX_TILES)));
        }
        let place = Place { stem: stem.into(), replaces_sheet: self.may_overwrite };
        place.write(&Sheet::new(&std::mem::take(&mut self.tiles)), "").map(Some)
    }
}
