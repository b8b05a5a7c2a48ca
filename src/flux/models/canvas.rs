//! A picture of any size, centred on the whole tokens that are rendered for it.

use crate::flux::nn::{Grid, TOKEN_PIXELS};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Canvas {
    /// The width and the height of the picture, in pixels.
    pub size: [u32; 2],
    pub grid: Grid,
}

impl Canvas {
    /// Returns the smallest canvas for a picture.
    pub fn around(size: [u32; 2]) -> Self {
        let [width, height] = size.map(|side| (side as usize).div_ceil(TOKEN_PIXELS));
        Self { size, grid: Grid { width, height } }
    }

    /// Returns the canvas of a picture that fills the grid.
    pub fn of(grid: Grid) -> Self {
        Self { size: grid.pixels().map(|side| side as u32), grid }
    }

    /// Returns the column and the row at which the picture starts.
    fn start(self) -> [usize; 2] {
        [0, 1].map(|axis| (self.grid.pixels()[axis] - self.size[axis] as usize) / 2)
    }

    /// Extends the picture's pixels, of `channels` bytes each, to the grid. It mirrors them without repeating the edge.
    pub fn pad(self, pixels: Vec<u8>, channels: usize) -> Vec<u8> {
        if self == Self::of(self.grid) {
            return pixels;
        }
        let [columns, rows] = [0, 1].map(|axis| {
            let period = (2 * (self.size[axis] as usize - 1)).max(1);
            let offsets = (0..self.grid.pixels()[axis]).map(|index| index.abs_diff(self.start()[axis]) % period);
            Vec::from_iter(offsets.map(|offset| offset.min(period - offset)))
        });
        let indices = rows.iter().flat_map(|y| columns.iter().map(move |x| y * self.size[0] as usize + x));
        indices.flat_map(|index| &pixels[index * channels..][..channels]).copied().collect()
    }

    /// Returns the picture's part of the grid's RGB.
    pub fn crop(self, rgb: Vec<u8>) -> Vec<u8> {
        if self == Self::of(self.grid) {
            return rgb;
        }
        let ([left, top], [width, height]) = (self.start(), self.size.map(|side| side as usize));
        let rows = rgb.chunks(3 * self.grid.pixels()[0]).skip(top).take(height);
        Vec::from_iter(rows.map(|row| &row[3 * left..][..3 * width])).concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padding_mirrors_as_numpy_does() {
        let padded = Canvas::around([5, 1]).pad(vec![1, 2, 3, 4, 5], 1);
        assert_eq!(padded, [4, 5, 4, 3, 2, 1, 2, 3, 4, 5, 4, 3, 2, 1, 2, 3].repeat(16));
    }

    #[test]
    fn cropping_undoes_padding() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..50 {
            let canvas = Canvas::around([rng.u32(1..40), rng.u32(1..40)]);
            let rgb = Vec::from_iter((0..3 * canvas.size[0] * canvas.size[1]).map(|_| rng.u8(..)));
            assert_eq!(canvas.crop(canvas.pad(rgb.clone(), 3)), rgb);
        }
    }
}
