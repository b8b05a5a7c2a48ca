//! A rough picture of a render that is under way.

use crate::Result;
use crate::io::image::png;

/// What the model expects the image to be after a step, at an eighth of its size or less.
///
/// It shows the model's whole canvas, before any crop or paste-back.
#[derive(Clone)]
#[non_exhaustive]
pub struct Preview {
    /// The steps that are done, from 1.
    pub step: u32,
    /// The steps that the image takes in all.
    pub steps: u32,
    /// The width in pixels, which is at most [`Self::MAX_SIDE`].
    pub width: u32,
    /// The height in pixels, which is at most [`Self::MAX_SIDE`].
    pub height: u32,
    /// Three bytes for each pixel, row by row from the top.
    pub rgb: Vec<u8>,
}

impl Preview {
    /// The most pixels on a side.
    pub const MAX_SIDE: u32 = 256;

    /// Returns the bytes of a PNG file that holds only the pixels.
    pub fn png(&self) -> Result<Vec<u8>> {
        png(self.width, self.height, &self.rgb, &[])
    }
}

impl std::fmt::Debug for Preview {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Preview").field("step", &self.step).field("steps", &self.steps).finish_non_exhaustive()
    }
}
