//! How the models take pictures: their sizes, and the region that a mask calls for.

use std::ops::Range;

use super::Canvas;
use crate::flux::nn::{Grid, TOKEN_PIXELS};

pub const SMALLEST_REFERENCE_SIDE: u32 = 64;
pub const LARGEST_REFERENCE_ASPECT: u32 = 8;

/// Returns the size, shrunk if need be to an area of at most `pixels`.
pub fn within_area(size: [u32; 2], pixels: u64) -> [u32; 2] {
    let scale = (pixels as f64 / (f64::from(size[0]) * f64::from(size[1]))).sqrt().min(1.0);
    size.map(|side| (f64::from(side) * scale) as u32)
}

/// Returns the one of `sizes` whose width over its height is nearest to a picture's. Of two, it is the narrower.
pub fn nearest_shape(picture: [u32; 2], sizes: &[[u32; 2]]) -> [u32; 2] {
    let aspect = |[width, height]: [u32; 2]| f64::from(width) / f64::from(height);
    let distance = |size: [u32; 2]| (aspect(size) - aspect(picture)).abs();
    sizes.iter().copied().min_by(|a, b| distance(*a).total_cmp(&distance(*b)).then(a.cmp(b))).unwrap_or(picture)
}

/// Returns the canvas that holds a reference whole. The picture is shrunk until that has at most `pixels` and `side`.
pub fn whole_reference(size: [u32; 2], pixels: u64, side: u32) -> Canvas {
    let [width, height] = size.map(f64::from);
    let most = (pixels as f64 / (width * height)).sqrt().min(f64::from(side) / width.max(height)).min(1.0);
    let canvas = |scale: f64| {
        let size = [width, height].map(|length| ((length * scale).round_ties_even() as u32).max(1));
        Canvas { size, ..Canvas::around(size.map(|length| length.max(SMALLEST_REFERENCE_SIDE))) }
    };
    let mut canvases = std::iter::successors(Some(most), |scale| Some(scale * 0.995)).map(canvas);
    canvases
        .find(|canvas| (canvas.grid.tokens() * TOKEN_PIXELS.pow(2)) as u64 <= pixels)
        .expect("they shrink without end")
}

/// Returns the whole tokens in a size.
pub fn grid_within(size: [u32; 2]) -> Grid {
    Grid { width: size[0] as usize / TOKEN_PIXELS, height: size[1] as usize / TOKEN_PIXELS }
}

/// The part of a picture that is rendered for a mask, and the canvas that it is rendered on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Region {
    pub start: [u32; 2],
    pub size: [u32; 2],
    pub canvas: Canvas,
}

impl Region {
    pub fn whole(canvas: Canvas) -> Self {
        Self { start: [0; 2], size: canvas.size, canvas }
    }

    /// Returns a region half as large again as `marked`, so that the model sees its surroundings, and no smaller than
    /// the `side` of the model's usual square. The canvas has about that square's area.
    pub fn around(marked: [Range<u32>; 2], picture: [u32; 2], side: u32) -> Self {
        const UNIT: u32 = TOKEN_PIXELS as u32;
        let size = [0, 1].map(|axis| {
            let extent = marked[axis].len() as u32;
            (extent + extent / 2).max(side).next_multiple_of(UNIT).min(picture[axis])
        });
        let centre = marked.map(|range| range.start.midpoint(range.end));
        let start = [0, 1].map(|axis| centre[axis].saturating_sub(size[axis] / 2).min(picture[axis] - size[axis]));

        let [width, height] = size.map(f64::from);
        let scale = (f64::from(side) / (width * height).sqrt()).min(2.0 * f64::from(side) / width.max(height));
        // So small a gain is not worth the blur of resampling twice.
        let scale = if (0.85..1.18).contains(&scale) { 1.0 } else { scale };
        let [width, height] =
            [width, height].map(|pixels| ((pixels * scale / f64::from(UNIT)).round() as usize).max(1));
        Self { start, size, canvas: Canvas::of(Grid { width, height }) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_holds_the_mask_lies_in_the_picture_and_has_a_canvas_that_the_model_takes() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let picture = [(); 2].map(|()| rng.u32(1..=[20, 1500, 20_000][rng.clone().usize(..3)]));
            let marked =
                picture.map(|side| Some(rng.u32(..side)).map(|start| start..rng.u32(start + 1..=side)).unwrap());
            let region @ Region { start, size, canvas } = Region::around(marked.clone(), picture, 1024);
            let holds = |axis: usize| {
                start[axis] <= marked[axis].start
                    && (marked[axis].end..=picture[axis]).contains(&(start[axis] + size[axis]))
            };
            assert!(
                holds(0) && holds(1) && canvas.grid.tokens() * 256 <= 1_800_000,
                "{marked:?} in {picture:?}: {region:?}"
            );
        }
    }

    #[test]
    fn a_region_is_rendered_at_the_models_resolution() {
        let around = |marked, picture| {
            Some(Region::around(marked, picture, 1024)).map(|r| (r.start, r.size, r.canvas.size)).unwrap()
        };
        assert_eq!(around([1500..1600, 4000..4032], [3024, 4032]), ([1038, 3008], [1024; 2], [1024; 2]));
        assert_eq!(around([0..3024, 0..4032], [3024, 4032]), ([0; 2], [3024, 4032], [880, 1184]));
        assert_eq!(around([10..20, 10..20], [143, 143]), ([0; 2], [143; 2], [1024; 2]));
        assert_eq!(around([10..20, 10..20], [1024, 768]), ([0; 2], [1024, 768], [1024, 768]));
    }

    /// The sizes are those of diffusers' processor.
    #[test]
    fn a_whole_reference_shrinks_until_its_canvas_fits() {
        for (picture, size, canvas) in [
            ([69, 83], [69, 83], [80, 96]),
            ([40, 30], [40, 30], [64, 64]),
            ([4032, 3024], [2341, 1756], [2352, 1760]),
            ([2047, 2049], [2037, 2039], [2048, 2048]),
            ([9000, 300], [4096, 137], [4096, 144]),
        ] {
            let found = whole_reference(picture, 2048 * 2048, 4096);
            assert_eq!((found.size, found.grid.pixels()), (size, canvas));
        }
    }

    #[test]
    fn an_area_is_capped_and_never_enlarged() {
        assert_eq!(within_area([4032, 3024], 1 << 20), [1182, 886]);
        assert_eq!(within_area([300, 200], 1 << 20), [300, 200]);
    }
}
