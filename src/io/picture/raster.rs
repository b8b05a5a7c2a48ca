//! Decoded pixels, and the resampling and compositing that a picture goes through.

use fast_image_resize::images::{Image, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};

use super::colour::Conversion;

/// A rectangle of a picture, in pixels. Each pair is across, and then down.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Window {
    pub start: [f64; 2],
    pub size: [f64; 2],
}

impl Window {
    pub fn new(start: [u32; 2], size: [u32; 2]) -> Self {
        Self { start: start.map(f64::from), size: size.map(f64::from) }
    }

    pub fn whole(size: [u32; 2]) -> Self {
        Self::new([0; 2], size)
    }

    /// Returns what is left of a picture that is resized from `whole` to `scaled`, and cropped at the centre to `kept`.
    pub fn centred(whole: [u32; 2], scaled: [u32; 2], kept: [u32; 2]) -> Self {
        let ratio = [0, 1].map(|axis| f64::from(whole[axis]) / f64::from(scaled[axis]));
        let start = [0, 1].map(|axis| f64::from((scaled[axis] - kept[axis]) / 2) * ratio[axis]);
        let size = [0, 1].map(|axis| (f64::from(kept[axis]) * ratio[axis]).min(f64::from(whole[axis]) - start[axis]));
        Self { start, size }
    }

    /// Returns the part of this window that is `part` of it once it has been resampled to `size`.
    pub fn part(self, part: Self, size: [u32; 2]) -> Self {
        let scaled = |axis: usize, length: f64| length * self.size[axis] / f64::from(size[axis]);
        let start = [0, 1].map(|axis| self.start[axis] + scaled(axis, part.start[axis]));
        let size =
            [0, 1].map(|axis| scaled(axis, part.size[axis]).min(self.start[axis] + self.size[axis] - start[axis]));
        Self { start, size }
    }
}

/// Upright RGBA, in the file's own colours.
pub struct Raster {
    pub(super) size: [u32; 2],
    pub(super) pixels: Vec<[u8; 4]>,
    /// The conversion to sRGB, unless the colours already are sRGB.
    pub(super) conversion: Option<Conversion>,
}

impl Raster {
    pub fn from_rgb(size: [u32; 2], rgb: &[u8]) -> Self {
        Self { size, pixels: rgb.as_chunks().0.iter().map(|&[r, g, b]| [r, g, b, 255]).collect(), conversion: None }
    }

    /// Returns three bytes of sRGB for each pixel. The picture must be opaque.
    pub fn rgb(&self) -> Vec<u8> {
        let plain = || Vec::from_iter(self.pixels.iter().map(|&[r, g, b, _]| [r, g, b]));
        self.conversion.as_ref().map_or_else(plain, |conversion| conversion.apply(&self.pixels)).into_flattened()
    }

    /// Composites the picture over white. Under a `mask` it uses the colours around instead, since a white hole's edge
    /// would show in the latent of its neighbours.
    pub fn flattened(mut self, mask: Option<&[u8]>) -> Self {
        for (index, pixel) in self.pixels.iter_mut().enumerate().filter(|(_, pixel)| pixel[3] < 255) {
            if mask.is_none_or(|mask| mask[index] == 0) {
                *pixel = over(*pixel, [255; 4]);
            }
        }
        self.fill_holes();
        self
    }

    /// Fills transparent pixels by push-pull, from the same picture at half the size, which is filled likewise.
    fn fill_holes(&mut self) {
        if self.pixels.iter().all(|pixel| pixel[3] == 255) {
            return;
        }
        let backdrop = if self.size == [1, 1] {
            vec![if self.pixels[0][3] == 0 { [128; 4] } else { self.pixels[0] }]
        } else {
            let mut coarse = self.halved();
            coarse.fill_holes();
            coarse.filtered(Window::whole(coarse.size), self.size, FilterType::Bilinear).pixels
        };
        self.pixels.iter_mut().zip(backdrop).for_each(|(pixel, backdrop)| *pixel = over(*pixel, backdrop));
    }

    /// Halves the size. Each pixel is the alpha-weighted mean of four, and as opaque as the most opaque of them.
    fn halved(&self) -> Self {
        let ([width, height], size) = (self.size.map(|side| side as usize), self.size.map(|side| side.div_ceil(2)));
        let mean = |(x, y): (usize, usize)| {
            let four = [(0, 0), (1, 0), (0, 1), (1, 1)]
                .map(|(dx, dy)| self.pixels[(y + dy).min(height - 1) * width + (x + dx).min(width - 1)].map(u32::from));
            let weight = four.iter().map(|pixel| pixel[3]).sum::<u32>().max(1);
            let [r, g, b] =
                [0, 1, 2].map(|c| (four.iter().map(|pixel| pixel[c] * pixel[3]).sum::<u32>() + weight / 2) / weight);
            [r, g, b, four.iter().map(|pixel| pixel[3]).max().unwrap_or(0)].map(|level| level as u8)
        };
        let corners = (0..height).step_by(2).flat_map(|y| (0..width).step_by(2).map(move |x| (x, y)));
        Self { size, pixels: corners.map(mean).collect(), conversion: None }
    }

    /// Resamples a window with a Lanczos filter. The picture must be opaque.
    pub fn resampled(&self, window: Window, size: [u32; 2]) -> Self {
        self.filtered(window, size, FilterType::Lanczos3)
    }

    /// Stretches the whole picture with the filter that Pillow calls bicubic. The picture must be opaque.
    pub fn stretched_bicubic(&self, size: [u32; 2]) -> Self {
        self.filtered(Window::whole(self.size), size, FilterType::CatmullRom)
    }

    /// Places the picture at `start` in a larger one, and repeats its edges outwards.
    pub fn extended(self, start: [u32; 2], size: [u32; 2]) -> Self {
        if size == self.size {
            return self;
        }
        let own = |axis: usize, index: u32| index.saturating_sub(start[axis]).min(self.size[axis] - 1) as usize;
        let indices =
            (0..size[1]).flat_map(|y| (0..size[0]).map(move |x| own(1, y) * self.size[0] as usize + own(0, x)));
        Self { size, pixels: indices.map(|index| self.pixels[index]).collect(), conversion: self.conversion.clone() }
    }

    fn filtered(&self, Window { start, size: part }: Window, size: [u32; 2], filter: FilterType) -> Self {
        let source = ImageRef::new(self.size[0], self.size[1], self.pixels.as_flattened(), PixelType::U8x4);
        let mut pixels = vec![[0; 4]; size[0] as usize * size[1] as usize];
        let target = Image::from_slice_u8(size[0], size[1], pixels.as_flattened_mut(), PixelType::U8x4);
        let (source, mut target) = source.ok().zip(target.ok()).expect("each has the pixels of its size");
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter)).use_alpha(false);
        let options = options.crop(start[0], start[1], part[0], part[1]);
        Resizer::new().resize(&source, &mut target, &options).expect("the window lies within the picture");
        Self { size, pixels, conversion: self.conversion.clone() }
    }
}

/// Interpolates from `back` at a share of 0 to `front` at 255.
pub fn blend(back: u8, front: u8, share: u8) -> u8 {
    ((u32::from(front) * u32::from(share) + u32::from(back) * u32::from(255 - share) + 127) / 255) as u8
}

fn over(front: [u8; 4], back: [u8; 4]) -> [u8; 4] {
    let [r, g, b] = [0, 1, 2].map(|c| blend(back[c], front[c], front[3]));
    [r, g, b, 255]
}
