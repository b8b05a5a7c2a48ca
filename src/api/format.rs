//! The file formats of images.

use crate::Result;
use crate::io::image::{JPEG_QUALITY, check_webp_size};

/// A file format for images.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ImageFormat {
    /// PNG, which is lossless.
    Png,
    /// JPEG, at quality 95.
    Jpeg,
    /// Lossless WebP, of at most 16,383 pixels on each side.
    WebP,
}

impl ImageFormat {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Png => "png",
            Self::Jpeg => "jpeg",
            Self::WebP => "webp",
        }
    }

    pub(crate) fn extension(self) -> &'static str {
        if self == Self::Jpeg { "jpg" } else { self.name() }
    }
}

/// How an image is written to a file.
#[derive(Clone, Copy)]
pub(crate) struct Encoding {
    pub format: ImageFormat,
    pub jpeg_quality: u8,
    pub has_metadata: bool,
}

impl Encoding {
    pub fn new(format: ImageFormat, has_metadata: bool) -> Self {
        Self { format, jpeg_quality: JPEG_QUALITY, has_metadata }
    }

    /// Refuses a size that the format cannot hold, before it is rendered.
    pub fn check_size(self, width: u32, height: u32) -> Result<()> {
        if self.format == ImageFormat::WebP { check_webp_size(width, height) } else { Ok(()) }
    }
}
