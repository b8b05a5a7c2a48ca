//! Says whether a repeated request gave the same pixels. A record has only the names of files, so nothing else can tell.

use super::record::Record;
use crate::io::picture::is_lossy;
use crate::{Picture, Result};

/// The image that `--from` names.
#[derive(Clone)]
pub struct Original {
    pub image: Picture,
    pub record: Record,
}

impl Original {
    /// Compares a new image's file with it, if both are lossless and record the same request.
    pub fn compare(&self, file: &[u8]) -> Result<()> {
        let (new, name) = (Picture::read("the new image", file)?, self.image.name().display());
        let (record, _) = Record::read(&new)?;
        if is_lossy(file) || is_lossy(self.image.bytes()) || !self.record.is_same_request(&record) {
            return Ok(());
        }
        let rgb = |picture: &Picture| picture.decode().map(|raster| raster.flattened(None).rgb());
        if new.size() == self.image.size() && rgb(&new)? == rgb(&self.image)? {
            log::info!("the pixels are those of {name}");
            return Ok(());
        }
        let [then, now] = [&self.record, &record].map(Record::hardware);
        let mut causes = Vec::from_iter((then != now).then(|| format!("Rounding differs between {then} and {now}")));
        causes.extend(self.record.revision.is_none().then(|| "It is from an earlier version: see Upgrading".into()));
        causes.push("It may have been edited, or a file may not be the one that had its name".into());
        log::warn!("the settings are those of {name}, but not all the pixels are. {}", causes.join(". "));
        Ok(())
    }
}
