//! A finished image, and its file.

use std::sync::{Arc, OnceLock};

use crate::flux::models::inpaint::MaskedEdit;
use crate::io::image::{JPEG_QUALITY, jpeg, png};
use crate::{Parameters, Result};

/// A file format for images.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ImageFormat {
    /// PNG, which is lossless.
    Png,
    /// JPEG, at quality 95.
    Jpeg,
}

impl ImageFormat {
    pub(crate) fn name(self) -> &'static str {
        if self == Self::Jpeg { "jpeg" } else { "png" }
    }

    pub(crate) fn extension(self) -> &'static str {
        if self == Self::Jpeg { "jpg" } else { "png" }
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
}

/// An 8-bit RGB image.
#[derive(Clone)]
pub struct Image {
    canvas: Vec<u8>,
    /// The edit that the canvas is pasted into. The first reader pastes, so a large photo does not hold up a device.
    paste_back: Option<(Arc<MaskedEdit>, OnceLock<Vec<u8>>)>,
    parameters: Parameters,
}

impl Image {
    pub(crate) fn new(canvas: Vec<u8>, paste_back: Option<Arc<MaskedEdit>>, parameters: Parameters) -> Self {
        Self { canvas, paste_back: paste_back.map(|edit| (edit, OnceLock::new())), parameters }
    }

    /// Returns three bytes for each pixel, row by row from the top.
    pub fn rgb(&self) -> &[u8] {
        let Some((edit, pasted)) = &self.paste_back else { return &self.canvas };
        pasted.get_or_init(|| edit.paste_back(&self.canvas))
    }

    /// Returns the image's size, seed and other settings.
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// Returns the bytes of a file, with the parameters inside.
    pub fn encode(&self, format: ImageFormat) -> Result<Vec<u8>> {
        self.encode_with(Encoding::new(format, true))
    }

    /// Returns the bytes of a file that holds only pixels.
    pub fn encode_without_metadata(&self, format: ImageFormat) -> Result<Vec<u8>> {
        self.encode_with(Encoding::new(format, false))
    }

    pub(crate) fn encode_with(&self, Encoding { format, jpeg_quality, has_metadata }: Encoding) -> Result<Vec<u8>> {
        let Parameters { width, height, .. } = self.parameters;
        let metadata = has_metadata.then_some(&self.parameters);
        match format {
            ImageFormat::Png => png(width, height, self.rgb(), &metadata.map_or(vec![], Parameters::png_text)),
            ImageFormat::Jpeg => {
                jpeg(width, height, self.rgb(), jpeg_quality, &metadata.map_or(String::new(), Parameters::json))
            }
        }
    }
}

impl std::fmt::Debug for Image {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Image").field("parameters", &self.parameters).finish_non_exhaustive()
    }
}
