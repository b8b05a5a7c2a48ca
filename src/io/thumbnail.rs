//! Small copies of a picture, for previews and contact sheets.

use super::picture::{Picture, Raster, Window};
use crate::Result;

/// A picture that has been scaled down, in sRGB.
pub struct Thumbnail {
    pub size: [u32; 2],
    pub rgb: Vec<u8>,
}

impl Thumbnail {
    /// Fits a picture into a square of this side. A smaller picture keeps its size.
    pub fn of(picture: &Picture, side: u32) -> Result<Self> {
        Ok(Self::of_raster(&picture.decode()?.flattened(None), picture.size(), side))
    }

    /// Returns the picture, scaled down if it does not fit a square of this side.
    pub fn within(self, side: u32) -> Self {
        Self::of_raster(&Raster::from_rgb(self.size, &self.rgb), self.size, side)
    }

    /// Returns the picture at exactly this size, whatever its shape.
    pub fn stretched(&self, size: [u32; 2]) -> Self {
        Self { size, rgb: Raster::from_rgb(self.size, &self.rgb).stretched_bicubic(size).rgb() }
    }

    fn of_raster(raster: &Raster, whole: [u32; 2], side: u32) -> Self {
        let longest = whole[0].max(whole[1]);
        if longest <= side {
            return Self { size: whole, rgb: raster.rgb() };
        }
        let scale = f64::from(side) / f64::from(longest);
        let size = whole.map(|own| (f64::from(own) * scale).round().max(1.0) as u32);
        Self { size, rgb: raster.resampled(Window::whole(whole), size).rgb() }
    }
}
