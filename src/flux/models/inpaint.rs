//! A masked edit: what of its picture the model sees, and how the model's canvas is pasted back.

use super::Canvas;
use super::edit::Region;
use crate::flux::nn::{Grid, TOKEN_PIXELS};
use crate::io::picture::{MARKED, Mask, Raster, Window, blend};
use crate::{Margins, MaskMarks, Picture, Result};

/// An edit under a mask. It holds the files and not their pixels, since a queue may have many, of large photos.
pub struct MaskedEdit {
    pub source: Picture,
    pub mask: Option<Picture>,
    pub marks: MaskMarks,
    /// What is added around the source. All of it is painted, as if the mask marked it.
    pub margins: Margins,
    pub framing: Framing,
}

#[derive(Clone, Copy)]
pub enum Framing {
    /// The result is this part of the picture, at the size of the canvas.
    Canvas(Window, Canvas),
    /// The result has the picture's own size. The model's usual square has this side.
    Picture(u32),
}

/// The picture and the mask at the size of the result, and the part of them that is rendered.
pub struct Layers {
    picture: Raster,
    mask: Mask,
    pub region: Region,
}

impl MaskedEdit {
    /// Returns the size of the result.
    pub fn size(&self) -> [u32; 2] {
        match self.framing {
            Framing::Canvas(_, canvas) => canvas.size,
            Framing::Picture(_) => self.margins.around(self.source.size()),
        }
    }

    pub fn layers(&self) -> Result<Layers> {
        let (size, start) = (self.margins.around(self.source.size()), [self.margins.left, self.margins.top]);
        let mask = self.mask.as_ref().map(|mask| Mask::read(mask, self.marks)).transpose()?;
        let mask = mask.unwrap_or_else(|| Mask::new([1; 2], vec![0])).resized(self.source.size());
        let picture = self.source.decode()?.flattened(Some(mask.levels()));
        let (picture, mask) = (picture.extended(start, size), mask.extended(start, size));
        let (picture, mask) = match self.framing {
            Framing::Canvas(window, _) => (picture.resampled(window, self.size()), mask.pooled(window, self.size())),
            Framing::Picture(_) => (picture, mask),
        };
        let cropped = || match &self.mask {
            Some(mask) => mask.error("marks only a part of the picture that this size crops off"),
            None => self.source.error("is extended only where this size crops it off"),
        };
        let marked = mask.bounds().ok_or_else(|| cropped().and("Give no size, to keep the picture's own"))?;
        let region = match self.framing {
            Framing::Canvas(_, canvas) => Region::whole(canvas),
            Framing::Picture(side) => Region::around(marked, self.size(), side),
        };
        Ok(Layers { picture, mask, region })
    }

    /// Returns the result, from the RGB pixels of the canvas. [`Self::layers`] must have succeeded before.
    pub fn paste_back(&self, canvas: &[u8]) -> Vec<u8> {
        let layers = self.layers().expect("the same bytes were decoded before");
        let Region { start: [left, top], size, canvas: Canvas { size: canvas_size, .. } } = layers.region;
        let painted = Raster::from_rgb(canvas_size, canvas).resampled(Window::whole(canvas_size), size).rgb();
        let mut rgb = layers.picture.rgb();
        for (y, painted) in (top as usize..).zip(painted.as_chunks::<3>().0.chunks(size[0] as usize)) {
            let first = y * self.size()[0] as usize + left as usize;
            let row = rgb.as_chunks_mut::<3>().0[first..].iter_mut().zip(&layers.mask.levels()[first..]);
            for ((pixel, &level), painted) in row.zip(painted) {
                *pixel = [0, 1, 2].map(|c| blend(pixel[c], painted[c], level));
            }
        }
        rgb
    }
}

impl Layers {
    fn window(&self) -> Window {
        Window::new(self.region.start, self.region.size)
    }

    /// Returns the RGB pixels that the canvas starts from.
    pub fn canvas(&self) -> Vec<u8> {
        let canvas = self.region.canvas;
        canvas.pad(self.picture.resampled(self.window(), canvas.size).rgb(), 3)
    }

    fn canvas_mask(&self) -> Mask {
        let canvas = self.region.canvas;
        let levels = canvas.pad(self.mask.pooled(self.window(), canvas.size).levels().into(), 1);
        Mask::new(Canvas::of(canvas.grid).size, levels)
    }

    /// Returns 1 for each latent value that is repainted, and 0 for the rest. Every cell that the mask touches is.
    pub fn latent_mask(&self, patch: usize, channels: usize) -> Vec<f32> {
        let grid = self.region.canvas.grid;
        let cells = self.canvas_mask().resized([grid.width, grid.height].map(|tokens| (tokens * patch) as u32));
        let level = |index: usize| cells.levels()[grid.latent_pixel(patch, index / channels, index % channels)];
        (0..grid.tokens() * channels).map(|index| (level(index) >= MARKED).into()).collect()
    }

    /// Returns whether each pixel of the canvas is a hole for Fill, which it is if it is at least half marked.
    pub fn holes(&self) -> Vec<bool> {
        self.canvas_mask().levels().iter().map(|&level| level >= 128).collect()
    }
}

/// Returns Fill's channels for a mask. They are packed as a latent with a channel for each pixel of an 8x8 cell is.
pub fn packed_holes(holes: &[bool], grid: Grid) -> Vec<f32> {
    const CELL: usize = TOKEN_PIXELS / 2;
    let pixel = |token: usize, column: usize| {
        let y = token / grid.width * TOKEN_PIXELS + column / 2 % 2 * CELL + column / 4 / CELL;
        let x = token % grid.width * TOKEN_PIXELS + column % 2 * CELL + column / 4 % CELL;
        holes[y * grid.pixels()[0] + x]
    };
    (0..holes.len()).map(|index| pixel(index / TOKEN_PIXELS.pow(2), index % TOKEN_PIXELS.pow(2)).into()).collect()
}
