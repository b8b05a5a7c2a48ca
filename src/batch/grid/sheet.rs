//! Draws one contact sheet.

use noto_sans_mono_bitmap::{FontWeight, RasterHeight, get_raster, get_raster_width};

use crate::io::picture::blend;
use crate::io::thumbnail::Thumbnail;

/// The most images on a sheet. Only one sheet's thumbnails are held at a time.
pub const MAX_TILES: usize = 100;

const WEIGHT: FontWeight = FontWeight::Regular;
const HEIGHT: RasterHeight = RasterHeight::Size16;
const LETTER: usize = get_raster_width(WEIGHT, HEIGHT);
const LINE: usize = HEIGHT.val();
/// A cell has room for a caption, however small its image.
const MIN_CELL_WIDTH: usize = 256;
const CAPTION_LINES: usize = 2;
const GAP: usize = 8;

const PAPER: u8 = 32;
const HEADING_INK: u8 = 255;
const CAPTION_INK: u8 = 190;

/// Returns the longest side of a thumbnail in a batch of `count` images.
pub fn thumbnail_side(count: usize) -> u32 {
    if count <= 16 { 512 } else { 256 }
}

pub struct Tile {
    /// The image, unless its file could not be read.
    pub thumbnail: Option<Thumbnail>,
    /// A short line, which is always shown whole.
    pub heading: String,
    /// The text below the heading, which is cut short if it does not fit.
    pub caption: String,
}

pub struct Sheet {
    pub width: usize,
    pub height: usize,
    pub rgb: Vec<u8>,
}

impl Sheet {
    /// Lays out the tiles row by row, in cells of one size, in a grid that is as near to square as can be.
    pub fn new(tiles: &[Tile]) -> Self {
        let sizes = || tiles.iter().flat_map(|tile| &tile.thumbnail).map(|it| it.size.map(|side| side as usize));
        let headings = tiles.iter().map(|tile| LETTER * tile.heading.len());
        let cell_width = sizes().map(|[width, _]| width).chain(headings).fold(MIN_CELL_WIDTH, usize::max);
        let image_height = sizes().fold(0, |most, [_, height]| most.max(height));
        let captions = Vec::from_iter(tiles.iter().map(|tile| wrapped(&tile.caption, cell_width / LETTER)));
        let lines = 1 + captions.iter().map(Vec::len).max().unwrap_or(0);
        let pitch = [cell_width + GAP, image_height + GAP / 2 + lines * LINE + GAP];

        let columns = tiles.len().saturating_sub(1).isqrt() + 1;
        let (width, height) = (GAP + columns * pitch[0], GAP + tiles.len().div_ceil(columns) * pitch[1]);
        let mut sheet = Self { width, height, rgb: vec![PAPER; 3 * width * height] };
        for (index, (tile, caption)) in tiles.iter().zip(captions).enumerate() {
            let (left, bottom) = (GAP + index % columns * pitch[0], GAP + index / columns * pitch[1] + image_height);
            tile.thumbnail.iter().for_each(|it| sheet.paste(it, left, bottom - it.size[1] as usize));
            let top = bottom + GAP / 2;
            sheet.write(tile.heading.chars(), left, top, HEADING_INK);
            for (line, letters) in (1..).zip(caption) {
                sheet.write(letters.into_iter(), left, top + line * LINE, CAPTION_INK);
            }
        }
        sheet
    }

    fn pixels_from(&mut self, x: usize, y: usize) -> &mut [u8] {
        &mut self.rgb[3 * (y * self.width + x)..]
    }

    fn paste(&mut self, thumbnail: &Thumbnail, left: usize, top: usize) {
        for (y, row) in (top..).zip(thumbnail.rgb.chunks(3 * thumbnail.size[0] as usize)) {
            self.pixels_from(left, y)[..row.len()].copy_from_slice(row);
        }
    }

    fn write(&mut self, letters: impl Iterator<Item = char>, left: usize, top: usize, ink: u8) {
        let glyph = |letter| [plain(letter), '?'].into_iter().find_map(|it| get_raster(it, WEIGHT, HEIGHT));
        for (x, glyph) in (left..).step_by(LETTER).zip(letters.filter_map(glyph)) {
            for (y, row) in (top..).zip(glyph.rows()) {
                let pixels = self.pixels_from(x, y).chunks_mut(3);
                pixels.zip(row).for_each(|(pixel, &cover)| pixel.fill(blend(PAPER, ink, cover)));
            }
        }
    }
}

/// Replaces the punctuation of a word processor, which the font lacks.
fn plain(letter: char) -> char {
    match letter {
        '‘' | '’' => '\'',
        '“' | '”' => '"',
        '–' | '—' => '-',
        other => other,
    }
}

/// Returns the lines of a caption, broken between words where it can be. One that is cut short ends in dots.
fn wrapped(text: &str, width: usize) -> Vec<Vec<char>> {
    let letters = text.split_whitespace().flat_map(|word| [' '].into_iter().chain(word.chars())).skip(1);
    let letters = Vec::from_iter(letters.take(CAPTION_LINES * (width + 1) + 1));
    let (mut lines, mut rest) = (Vec::new(), &letters[..]);
    while rest.len() > width {
        if lines.len() + 1 == CAPTION_LINES {
            lines.push([&rest[..width - 3], &['.'; 3]].concat());
            return lines;
        }
        let space = rest[..=width].iter().rposition(|&letter| letter == ' ');
        lines.push(rest[..space.unwrap_or(width)].into());
        rest = &rest[space.map_or(width, |space| space + 1)..];
    }
    lines.extend((!rest.is_empty()).then(|| rest.into()));
    lines
}
