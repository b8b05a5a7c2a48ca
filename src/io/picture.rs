//! Pictures as people bring them, made upright sRGB.

use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fast_image_resize::images::{Image, ImageRef};
use fast_image_resize::{PixelType, ResizeOptions, Resizer};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits};
use moxcms::{ColorProfile, DataColorSpace, Layout};

use crate::{Error, Result};

/// The bytes of a PNG, JPEG or WebP file. The format is told by content.
#[derive(Clone)]
pub struct Picture {
    name: PathBuf,
    bytes: Arc<[u8]>,
    size: [u32; 2],
}

impl Picture {
    /// Above the largest phone photo, 16320x12240.
    pub const MAX_PIXELS: u64 = 210_000_000;
    /// The largest file.
    pub const MAX_BYTES: u64 = 512_000_000;

    /// Reads a file, and checks its header.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::read(path.as_ref(), crate::files::open(path.as_ref())?)
    }

    /// The same from any source. `name` stands for it in messages and in metadata.
    pub fn read(name: impl Into<PathBuf>, source: impl Read) -> Result<Self> {
        let (name, mut bytes) = (name.into(), Vec::new());
        let read = source.take(Self::MAX_BYTES + 1).read_to_end(&mut bytes);
        if read.map_err(|error| Error::file(&name, format_args!("cannot be read: {error}")))? as u64 > Self::MAX_BYTES {
            return Err(Error::file(&name, "is over the limit of 512 MB for a picture. Save it smaller"));
        }
        let mut picture = Self { name, bytes: bytes.into(), size: [0; 2] };
        if let Some(fault) = jpeg_fault(&picture.bytes) {
            return Err(picture.damaged(fault));
        }
        picture.size = picture.upright_size()?;
        Ok(picture)
    }

    /// Its width and height, once it is turned as its EXIF data says.
    pub fn size(&self) -> [u32; 2] {
        self.size
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn name(&self) -> &Path {
        &self.name
    }

    pub(crate) fn error(&self, message: impl std::fmt::Display) -> Error {
        Error::file(&self.name, message)
    }

    fn damaged(&self, cause: impl std::fmt::Display) -> Error {
        self.error(format_args!("is damaged: {}. Save it again", cause.to_string().trim().trim_end_matches('.')))
    }

    fn decoder(&self) -> Result<impl ImageDecoder> {
        let format = match image::guess_format(&self.bytes) {
            Ok(format @ (ImageFormat::Png | ImageFormat::Jpeg | ImageFormat::WebP)) => format,
            other => {
                let what = match other {
                    Ok(format) => format!("{format:?}").to_uppercase(),
                    _ if self.bytes.is_empty() => "empty".into(),
                    _ if self.bytes.get(4..8) == Some(b"ftyp") => "HEIC or a video".into(),
                    _ => "not a picture".into(),
                };
                return Err(self.error(format_args!("is {what}. Save it as PNG, JPEG or WebP")));
            }
        };
        let (mut reader, mut limits) = (ImageReader::with_format(Cursor::new(&*self.bytes), format), Limits::default());
        limits.max_alloc = Some(8 * Self::MAX_PIXELS);
        reader.limits(limits);
        reader.into_decoder().map_err(|error| self.damaged(error))
    }

    fn upright_size(&self) -> Result<[u32; 2]> {
        use Orientation::*;
        let mut decoder = self.decoder()?;
        let (width, height) = decoder.dimensions();
        if !(1..=Self::MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
            return Err(self.error(format_args!("is {width}x{height}, and the limit is 210 megapixels. Scale it down")));
        }
        let is_turned = matches!(self.orientation(&mut decoder), Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        Ok(if is_turned { [height, width] } else { [width, height] })
    }

    /// Converters often copy a JPEG's EXIF data with the marker that only JPEG should have.
    fn orientation(&self, decoder: &mut impl ImageDecoder) -> Orientation {
        let exif = decoder.exif_metadata().ok().flatten();
        let exif = exif.as_deref().or_else(|| png_exif(&self.bytes)).unwrap_or_default();
        Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(exif))
            .unwrap_or(Orientation::NoTransforms)
    }

    /// Upright RGBA, and any colour profile.
    fn decode(&self) -> Result<(Vec<u8>, Option<Vec<u8>>)> {
        let mut decoder = self.decoder()?;
        let (orientation, profile) = (self.orientation(&mut decoder), decoder.icc_profile().ok().flatten());
        let mut image = DynamicImage::from_decoder(decoder).map_err(|error| self.damaged(error))?;
        image.apply_orientation(orientation);
        Ok((image.into_rgba8().into_raw(), profile))
    }

    /// Three bytes for each pixel, over white where it is transparent. See [`Self::fit`].
    pub(crate) fn rgb(&self, scaled: [u32; 2], size: [u32; 2]) -> Result<Vec<u8>> {
        let (mut rgba, profile) = self.decode()?;
        for [r, g, b, alpha] in rgba.as_chunks_mut().0.iter_mut().filter(|pixel| pixel[3] < 255) {
            [*r, *g, *b] = [*r, *g, *b].map(|colour| 255 - scale(255 - colour, *alpha));
        }
        let rgb =
            Vec::from_iter(self.fit(&rgba, scaled, size)?.as_chunks().0.iter().flat_map(|&[r, g, b, _]| [r, g, b]));
        Ok(profile.and_then(|profile| to_srgb(&profile, &rgb)).unwrap_or(rgb))
    }

    /// A byte for each pixel, 255 where it is to be repainted.
    ///
    /// That is where it is white. But in a picture with holes and no white brushwork, as inpainting editors save, it is
    /// the holes.
    pub(crate) fn mask(&self, scaled: [u32; 2], size: [u32; 2]) -> Result<Vec<u8>> {
        let mut rgba = self.decode()?.0;
        let pixels = rgba.as_chunks_mut::<4>().0;
        let lightness = |&[r, g, b, _]: &[u8; 4]| {
            ((299 * u32::from(r) + 587 * u32::from(g) + 114 * u32::from(b) + 500) / 1000) as u8
        };
        let solid = || pixels.iter().filter(|pixel| pixel[3] >= 128);
        let is_brushwork = solid().any(|pixel| lightness(pixel) >= 224)
            && 20 * solid().filter(|pixel| (32..224).contains(&lightness(pixel))).count() <= solid().count();
        let is_holes = solid().count() < pixels.len() && !is_brushwork;
        for pixel in pixels {
            *pixel = [if is_holes { 255 - pixel[3] } else { scale(lightness(pixel), pixel[3]) }; 4];
        }
        Ok(self.fit(&rgba, scaled, size)?.into_iter().step_by(4).collect())
    }

    /// Resizes it to `scaled` with a Lanczos filter, and keeps `size` from the centre of that.
    fn fit(&self, rgba: &[u8], scaled: [u32; 2], size: [u32; 2]) -> Result<Vec<u8>> {
        let [(left, width), (top, height)] = [0, 1].map(|axis| {
            let (whole, ratio) = (f64::from(self.size[axis]), f64::from(self.size[axis]) / f64::from(scaled[axis]));
            let start = f64::from((scaled[axis] - size[axis]) / 2) * ratio;
            (start, (f64::from(size[axis]) * ratio).min(whole - start))
        });
        let source =
            ImageRef::new(self.size[0], self.size[1], rgba, PixelType::U8x4).map_err(|error| self.damaged(error))?;
        let mut fitted = Image::new(size[0], size[1], PixelType::U8x4);
        let options = ResizeOptions::new().use_alpha(false).crop(left, top, width, height);
        Resizer::new().resize(&source, &mut fitted, &options).map_err(|error| self.damaged(error))?;
        Ok(fitted.into_vec())
    }
}

impl std::fmt::Debug for Picture {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Picture").field("name", &self.name).field("size", &self.size).finish_non_exhaustive()
    }
}

fn scale(value: u8, alpha: u8) -> u8 {
    ((u32::from(value) * u32::from(alpha) + 127) / 255) as u8
}

/// What is wrong with the markers, if these are the bytes of a JPEG. The decoder would fill in the rest with grey.
///
/// Segments are skipped, since a thumbnail has an end of its own. In coded pixels a zero follows each 0xff, so most runs
/// of foreign bytes show as a marker that T.81 reserves.
fn jpeg_fault(bytes: &[u8]) -> Option<&'static str> {
    // Samsung's panoramas have no end marker before their trailer, which a file that is cut short would lack.
    let mut rest = bytes.strip_prefix(b"\xff\xd8").filter(|_| !bytes.ends_with(b"SEFT"))?;
    loop {
        let skipped = match *rest {
            [0xff, 0xd9, ..] => return None,
            [0xff, 0x02..=0xbf | 0xd8, ..] => return Some("it holds bytes that are no part of a JPEG"),
            [0xff, 0xc0..=0xcf | 0xda..=0xfe, high, low, ..] => 2 + usize::from(u16::from_be_bytes([high, low])),
            [] => return Some("it is cut short"),
            _ => 1,
        };
        rest = rest.get(skipped..).unwrap_or_default();
    }
}

/// The decoder sees only the chunks before the pixels, and this one may follow them.
fn png_exif(bytes: &[u8]) -> Option<&[u8]> {
    let mut rest = bytes.strip_prefix(b"\x89PNG\r\n\x1a\n")?;
    loop {
        // A length, a name, the data and a checksum.
        let (length, chunk) = rest.split_first_chunk()?;
        let (name, chunk) = chunk.split_first_chunk()?;
        let (data, after) = chunk.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        if name == b"eXIf" {
            return Some(data);
        }
        rest = after.get(4..)?;
    }
}

/// `None` if the profile cannot be used, or is as good as sRGB. Phones save in Display P3, and renderers in linear light.
fn to_srgb(profile: &[u8], rgb: &[u8]) -> Option<Vec<u8>> {
    let (from, to) = (ColorProfile::new_from_slice(profile).ok()?, ColorProfile::new_srgb());
    let is_grey = match from.color_space {
        DataColorSpace::Rgb => false,
        DataColorSpace::Gray if rgb.as_chunks().0.iter().all(|[r, g, b]| r == g && g == b) => true,
        _ => return None,
    };
    let (layout, stride) = if is_grey { (Layout::Gray, 3) } else { (Layout::Rgb, 1) };
    let transform = from.create_transform_8bit(layout, &to, Layout::Rgb, Default::default()).ok()?;
    let convert = |rgb: &[u8]| {
        let (samples, mut converted) = (Vec::from_iter(rgb.iter().copied().step_by(stride)), vec![0; rgb.len()]);
        transform.transform(&samples, &mut converted).ok().map(|()| converted)
    };

    // There are many profiles of sRGB, each rounded in its own way.
    let primaries =
        |of: &ColorProfile| [of.red_colorant, of.green_colorant, of.blue_colorant].map(|c| [c.x, c.y, c.z]).concat();
    let same_primaries = is_grey || primaries(&from).iter().zip(primaries(&to)).all(|(a, b)| (a - b).abs() <= 0.01);
    let greys = Vec::from_iter((0..=255).flat_map(|level| [level; 3]));
    let same_curve = convert(&greys)?.iter().zip(&greys).all(|(a, b)| a.abs_diff(*b) <= 2);
    if same_primaries && same_curve { None } else { convert(rgb) }
}
