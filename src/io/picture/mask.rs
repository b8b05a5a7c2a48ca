//! Reads which parts of a picture a mask marks.

use std::ops::Range;

use serde::Serialize;

use super::{Picture, Window, blend, headers};
use crate::Result;
use crate::base::message::{Setting, message};

/// The least level that marks a pixel. A fainter one is only blended, since an editor's black is often not quite 0.
pub const MARKED: u8 = 16;
/// In a JPEG, what is this near to black or white is ringing.
const LOSSY_NOISE: u8 = 40;
/// A pixel whose channels differ by more has a colour.
const MAX_GREY_SPREAD: u8 = 96;

/// What in a mask marks the area to repaint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum MaskMarks {
    /// Its holes if it has any, and else its white. A mask that could mean either is refused.
    #[default]
    Auto,
    /// What is transparent.
    Holes,
    /// What is white and opaque.
    White,
}

/// A level for each pixel, from 0 where the picture is kept to 255 where it is repainted.
#[derive(Clone)]
pub struct Mask {
    size: [u32; 2],
    levels: Vec<u8>,
}

impl Mask {
    pub fn new(size: [u32; 2], levels: Vec<u8>) -> Self {
        Self { size, levels }
    }

    pub fn read(picture: &Picture, marks: MaskMarks) -> Result<Self> {
        let pixels = picture.decode()?.pixels;
        let noise = if headers::is_lossy(picture.bytes()) { LOSSY_NOISE } else { 0 };
        let is_holes = if marks == MaskMarks::Auto { has_holes(picture, &pixels)? } else { marks == MaskMarks::Holes };
        let level = |pixel: &[u8; 4]| match blend(0, brightest(pixel), pixel[3]) {
            _ if is_holes => 255 - pixel[3],
            level if level < noise => 0,
            level if level > 255 - noise => 255,
            level => level,
        };
        let mask = Self { size: picture.size(), levels: pixels.iter().map(level).collect() };
        match mask.bounds() {
            Some(_) => Ok(mask),
            None if is_holes => Err(picture.error(message!(
                "marks nothing to repaint, since no part of it is transparent. Erase the area, or paint it white and \
                 give {} white",
                Setting::MASK_MARKS
            ))),
            None => Err(picture.error("marks nothing to repaint. Paint the area white")),
        }
    }

    pub fn levels(&self) -> &[u8] {
        &self.levels
    }

    /// Returns the columns and the rows that hold all that is marked.
    pub fn bounds(&self) -> Option<[Range<u32>; 2]> {
        let is_marked = |level: &u8| *level >= MARKED;
        let rows = (0..).zip(self.levels.chunks(self.size[0] as usize));
        let spans = rows.filter_map(|(y, row)| {
            Some([row.iter().position(is_marked)? as u32..row.iter().rposition(is_marked)? as u32 + 1, y..y + 1])
        });
        spans.reduce(|a, b| [0, 1].map(|axis| a[axis].start.min(b[axis].start)..a[axis].end.max(b[axis].end)))
    }

    /// Resizes the whole mask. See [`Self::pooled`].
    pub fn resized(self, size: [u32; 2]) -> Self {
        if size == self.size { self } else { self.pooled(Window::whole(self.size), size) }
    }

    /// Places the mask at `start` in a larger one, all the rest of which is marked.
    pub fn extended(self, start: [u32; 2], size: [u32; 2]) -> Self {
        if size == self.size {
            return self;
        }
        let mut levels = vec![255; size[0] as usize * size[1] as usize];
        let rows = levels.chunks_mut(size[0] as usize).skip(start[1] as usize);
        for (row, own) in rows.zip(self.levels.chunks(self.size[0] as usize)) {
            row[start[0] as usize..][..own.len()].copy_from_slice(own);
        }
        Self { size, levels }
    }

    /// Resizes a window. Each new pixel takes the highest level that it overlaps, so no stroke is too thin to survive.
    pub fn pooled(&self, window: Window, size: [u32; 2]) -> Self {
        // An edge that falls on a pixel's must not reach into the next by rounding.
        const SLACK: f64 = 1e-6;
        let [columns, rows] = [0, 1].map(|axis| {
            let edge = |index: u32| window.start[axis] + f64::from(index) * window.size[axis] / f64::from(size[axis]);
            let span = |index| (edge(index) + SLACK) as usize..(edge(index + 1) - SLACK) as usize + 1;
            Vec::from_iter((0..size[axis]).map(span))
        });
        let (width, mut levels) = (self.size[0] as usize, Vec::with_capacity(columns.len() * rows.len()));
        for rows in rows {
            let mut highest = vec![0; width];
            for row in self.levels[rows.start * width..rows.end * width].chunks(width) {
                highest.iter_mut().zip(row).for_each(|(highest, &level)| *highest = level.max(*highest));
            }
            levels.extend(columns.iter().map(|columns| highest[columns.clone()].iter().fold(0, |a, &b| b.max(a))));
        }
        Self { size, levels }
    }
}

fn brightest(&[r, g, b, _]: &[u8; 4]) -> u8 {
    r.max(g).max(b)
}

fn dimmest(&[r, g, b, _]: &[u8; 4]) -> u8 {
    r.min(g).min(b)
}

/// Returns whether transparency is what marks the area. It fails where that is not clear.
fn has_holes(picture: &Picture, pixels: &[[u8; 4]]) -> Result<bool> {
    let count = |matches: fn(&[u8; 4]) -> bool| pixels.iter().filter(|pixel| matches(pixel)).count();
    let least_alpha = pixels.iter().map(|pixel| pixel[3]).min().unwrap_or(255);
    // To scale a black-and-white mask can leave its border a little transparent.
    let is_black_and_white = || {
        let [black, white] = [count(|pixel| brightest(pixel) < 32), count(|pixel| dimmest(pixel) >= 224)];
        black.min(white) > 0 && 10 * (black + white) >= 9 * pixels.len()
    };
    if least_alpha > 255 - MARKED || least_alpha >= 128 && is_black_and_white() {
        let coloured = count(|pixel| brightest(pixel) - dimmest(pixel) > MAX_GREY_SPREAD);
        return match 10 * coloured > count(|pixel| brightest(pixel) >= 128).max(coloured) {
            false => Ok(false),
            true => Err(picture.error(message!(
                "is in colour and has no transparency, so what it marks is not clear. Paint it white on black, or give \
                 {} white to repaint all that is bright",
                Setting::MASK_MARKS
            ))),
        };
    }
    // The soft edge of a white stroke may be as grey as it is transparent.
    let mut visible = pixels.iter().filter(|pixel| pixel[3] >= MARKED).peekable();
    if visible.peek().is_some() && visible.all(|pixel| dimmest(pixel) > pixel[3] - MARKED) {
        return Err(picture.error(message!(
            "is white and transparent, and either could be the area to repaint. Give {0} holes to repaint what is \
             transparent, or {0} white to repaint what is white",
            Setting::MASK_MARKS
        )));
    }
    Ok(true)
}
