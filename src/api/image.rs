//! A finished image, and its file.

use std::sync::{Arc, OnceLock};

use super::parameters::{A1111_KEY, METADATA_KEY, MOLD_KEY};
use super::{Encoding, infotext};
use crate::flux::models::inpaint::MaskedEdit;
use crate::io::image::{self, JpegSegment};
use crate::{ImageFormat, Parameters, Result};

/// With so much of each prompt, A1111's text fits the one segment that a JPEG has for EXIF.
const SHORT_PROMPT_CHARS: usize = 6000;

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
        let (Parameters { width, height, .. }, rgb) = (&self.parameters, self.rgb());
        let (width, height, metadata) = (*width, *height, has_metadata.then_some(&self.parameters));
        match (format, metadata) {
            (ImageFormat::Png, _) => image::png(width, height, rgb, &metadata.map_or(vec![], png_text)),
            (ImageFormat::Jpeg, None) => image::jpeg(width, height, rgb, jpeg_quality, ""),
            (ImageFormat::Jpeg, Some(parameters)) => {
                // The JSON comes last, since some readers keep only the last comment.
                let mut file = image::jpeg(width, height, rgb, jpeg_quality, &parameters.json())?;
                let molds = format!("{MOLD_KEY} {}", infotext::mold(parameters, format));
                JpegSegment::Comment.prepend_if_it_fits(&mut file, molds.as_bytes());
                if !JpegSegment::Exif.prepend_if_it_fits(&mut file, &exif(parameters, usize::MAX)?) {
                    JpegSegment::Exif.prepend_if_it_fits(&mut file, &exif(parameters, SHORT_PROMPT_CHARS)?);
                }
                Ok(file)
            }
            (ImageFormat::WebP, None) => image::webp(width, height, rgb, vec![], vec![]),
            (ImageFormat::WebP, Some(parameters)) => {
                let xmp = image::xmp(&[
                    (METADATA_KEY, "urn:fluxcore:", parameters.json()),
                    (MOLD_KEY, "https://github.com/utensils/mold", infotext::mold(parameters, format)),
                ]);
                image::webp(width, height, rgb, exif(parameters, usize::MAX)?, xmp)
            }
        }
    }
}

/// Returns the chunks of mold and of A1111, so that tools which read their images read ours, and then everything as JSON.
fn png_text(parameters: &Parameters) -> Vec<(&'static str, String)> {
    vec![
        ("mold:prompt", parameters.prompt.clone()),
        ("mold:model", parameters.model.clone()),
        ("mold:seed", parameters.seed.to_string()),
        ("mold:steps", parameters.steps.to_string()),
        ("mold:guidance", parameters.guidance.to_string()),
        ("mold:width", parameters.width.to_string()),
        ("mold:height", parameters.height.to_string()),
        (MOLD_KEY, infotext::mold(parameters, ImageFormat::Png)),
        (A1111_KEY, infotext::a1111(parameters, usize::MAX)),
        (METADATA_KEY, parameters.json()),
    ]
}

fn exif(parameters: &Parameters, max_prompt_chars: usize) -> Result<Vec<u8>> {
    image::exif(&infotext::software(parameters), &infotext::a1111(parameters, max_prompt_chars))
}

impl std::fmt::Debug for Image {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Image").field("parameters", &self.parameters).finish_non_exhaustive()
    }
}
