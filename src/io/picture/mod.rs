//! Decodes the pictures that users give, and turns them upright and into sRGB.

mod colour;
mod edges;
mod headers;
mod margins;
mod mask;
mod raster;

use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, RgbaImage};
use moxcms::{ColorProfile, DataColorSpace};

use self::colour::Conversion;
pub(crate) use self::edges::canny;
pub(crate) use self::headers::is_lossy;
pub use self::margins::Margins;
pub use self::mask::MaskMarks;
pub(crate) use self::mask::{MARKED, Mask};
pub(crate) use self::raster::{Raster, Window, blend};
use crate::base::files;
use crate::base::message::Message;
use crate::{Error, Result};

const SAVE_AS: &str = "Save it as PNG, JPEG or WebP";

/// The bytes of a PNG, JPEG, WebP, TIFF, GIF or BMP file. The format is told by content.
#[derive(Clone)]
pub struct Picture {
    name: PathBuf,
    bytes: Arc<[u8]>,
    size: [u32; 2],
}

impl Picture {
    /// The most pixels in a picture. It is above the largest phone photo, 16320x12240.
    pub const MAX_PIXELS: u64 = 210_000_000;
    /// The most bytes in a picture's file.
    pub const MAX_BYTES: u64 = 512_000_000;

    /// Reads a file, and checks its header.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::read(path.as_ref(), files::open(path.as_ref()).map_err(Error::by_caller)?)
    }

    /// Reads a picture from any source. `name` stands for it in messages and in metadata.
    pub fn read(name: impl Into<PathBuf>, source: impl Read) -> Result<Self> {
        let (name, mut bytes) = (name.into(), Vec::new());
        let read = source.take(Self::MAX_BYTES + 1).read_to_end(&mut bytes);
        if read.map_err(|error| Error::unreadable(&name, error))? as u64 > Self::MAX_BYTES {
            return Err(Error::file(&name, "is over the limit of 512 MB for a picture. Save it smaller"));
        }
        let mut picture = Self { name, bytes: bytes.into(), size: [0; 2] };
        if let Some(fault) = headers::jpeg_fault(&picture.bytes) {
            return Err(picture.damaged(fault));
        }
        picture.size = picture.upright_size()?;
        Ok(picture)
    }

    /// Returns the width and the height, once the picture is turned as its EXIF data says.
    pub fn size(&self) -> [u32; 2] {
        self.size
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn name(&self) -> &Path {
        &self.name
    }

    pub(crate) fn pixel_count(&self) -> u64 {
        u64::from(self.size[0]) * u64::from(self.size[1])
    }

    pub(crate) fn error(&self, message: impl Into<Message>) -> Error {
        Error::file(&self.name, message).by_caller()
    }

    fn damaged(&self, cause: impl std::fmt::Display) -> Error {
        self.error(format_args!("is damaged: {}. Save it again", cause.to_string().trim().trim_end_matches('.')))
    }

    fn undecodable(&self, error: ImageError) -> Error {
        match error {
            ImageError::Unsupported(cause) => self.error(format_args!("cannot be read: {cause}. {SAVE_AS}")),
            error => self.damaged(error),
        }
    }

    fn decoder(&self) -> Result<impl ImageDecoder> {
        use ImageFormat::*;
        let format = match image::guess_format(&self.bytes) {
            Ok(Tiff) if headers::is_raw_photo(&self.bytes) => {
                return Err(self.error(format_args!("is a camera's raw file. {SAVE_AS}")));
            }
            Ok(format @ (Png | Jpeg | WebP | Tiff | Gif | Bmp)) => format,
            other => {
                let what = match other {
                    Ok(format) => format!("{format:?}").to_uppercase(),
                    _ if self.bytes.is_empty() => "empty".into(),
                    _ if self.bytes.get(4..8) == Some(b"ftyp") => "HEIC or a video".into(),
                    _ => "not a picture".into(),
                };
                return Err(self.error(format_args!("is {what}. {SAVE_AS}")));
            }
        };
        let (mut reader, mut limits) = (ImageReader::with_format(Cursor::new(&*self.bytes), format), Limits::default());
        limits.max_alloc = Some(8 * Self::MAX_PIXELS);
        reader.limits(limits);
        reader.into_decoder().map_err(|error| self.undecodable(error))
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
        let exif = exif.as_deref().or_else(|| headers::png_exif(&self.bytes)).unwrap_or_default();
        Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(exif))
            .or_else(|| decoder.orientation().ok())
            .unwrap_or(Orientation::NoTransforms)
    }

    pub(crate) fn decode(&self) -> Result<Raster> {
        let unusable =
            |cause| self.error(format_args!("has colours that cannot be converted: {cause}. Save it as sRGB"));
        let mut decoder = self.decoder()?;
        let (orientation, (width, height)) = (self.orientation(&mut decoder), decoder.dimensions());
        // Bytes that are no profile at all say nothing of the colours.
        let embedded = headers::tiff_profile(&self.bytes).or_else(|| decoder.icc_profile().ok().flatten());
        let embedded = embedded.and_then(|icc| ColorProfile::new_from_slice(&icc).ok());
        let profile = colour::png_profile(&self.bytes).map_err(unusable)?.or(embedded);

        let cmyk_profile = profile.as_ref().filter(|profile| profile.color_space == DataColorSpace::Cmyk);
        let inks = cmyk_profile.and_then(|_| RgbaImage::from_raw(width, height, colour::decode_cmyk(&self.bytes)?));
        let mut image = match cmyk_profile.zip(inks) {
            Some((profile, mut inks)) => {
                colour::cmyk_to_srgb(profile, inks.as_chunks_mut().0).map_err(unusable)?;
                inks.into()
            }
            None => DynamicImage::from_decoder(decoder).map_err(|error| self.undecodable(error))?,
        };
        image.apply_orientation(orientation);
        let mut pixels: Vec<[u8; 4]> = bytemuck::try_cast_vec(image.into_rgba8().into_raw())
            .unwrap_or_else(|(_, bytes)| bytemuck::pod_collect_to_vec(&bytes));
        if headers::is_premultiplied(&self.bytes) {
            for [colours @ .., alpha] in pixels.iter_mut().filter(|pixel| (1..255).contains(&pixel[3])) {
                *colours = colours.map(|colour| (f32::from(colour) * 255.0 / f32::from(*alpha)).round() as u8);
            }
        }
        let conversion = profile.map_or(Ok(None), |profile| Conversion::new(&profile, &pixels)).map_err(unusable)?;
        Ok(Raster { size: self.size, pixels, conversion })
    }
}

impl std::fmt::Debug for Picture {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Picture").field("name", &self.name).field("size", &self.size).finish_non_exhaustive()
    }
}
