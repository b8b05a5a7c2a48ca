//! A finished image, and the record of how it was made.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use serde::Serialize;

use crate::flux::models::inpaint::MaskedEdit;
use crate::io::image::{JPEG_QUALITY, jpeg, png};
use crate::{AttentionPath, ConvPath, MaskMarks, Padding, Precision, Result};

/// The version of the JSON that images carry. docs/reference/files.md describes it.
pub const METADATA_FORMAT: u32 = 1;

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

/// All that is needed to render an image again.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Parameters {
    pub(crate) format: u32,
    /// The version of fluxcore.
    pub version: &'static str,
    /// The prompt, whole even if the model read only part.
    pub prompt: String,
    /// The negative prompt, if one was followed. It may be empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub negative_prompt: Option<String>,
    /// The model's tag, or the name of its file or folder.
    pub model: String,
    /// The file or folder name of each part that was replaced, borrowed or a quantised variant.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub replaced: BTreeMap<&'static str, String>,
    /// This image's own seed.
    pub seed: u64,
    /// The width in pixels.
    pub width: u32,
    /// The height in pixels.
    pub height: u32,
    /// The number of denoising steps.
    pub steps: u32,
    /// The guidance scale, as it was requested.
    pub guidance: f32,
    /// The file name of the picture that the render started from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_image: Option<String>,
    /// How much of the source image was redrawn.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strength: Option<f64>,
    /// The file name of the mask.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask: Option<String>,
    /// What marked the area in the mask, if the request said.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_marks: Option<MaskMarks>,
    /// This is `Some(false)` if the result of a masked edit is the model's whole canvas.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paste_back: Option<bool>,
    /// The file name of each reference.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub references: Vec<String>,
    /// The adapters that were applied.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub loras: Vec<AppliedLora>,
    /// Whether tensors of the adapters could be left out.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub partial_lora: bool,
    /// The arithmetic of the transformer's blocks, unless it was exact.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub precision: Option<Precision>,
    /// Whether the precision and the attention were chosen for their speed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub fast: bool,
    /// The threshold of the step cache, if there was one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step_cache: Option<f32>,
    /// For FLUX.2 Dev, where its prompt was padded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dev_padding: Option<Padding>,
    /// The width and height of the VAE's tiles, if there was too little VRAM to decode the image whole.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vae_tile: Option<[u32; 2]>,
    /// How a GPU computed attention, unless that was the default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attention: Option<AttentionPath>,
    /// How a GPU computed convolutions, unless that was the default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub conv: Option<ConvPath>,
    /// On sm_90 and sm_100, the instruction behind each kind of work: `wgmma`, `tcgen05` or `mma.sync`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub tensor_cores: BTreeMap<&'static str, &'static str>,
    /// The device that denoised and decoded. Devices differ in rounding.
    pub device: String,
    /// The device that encoded the prompt.
    pub text_encoder_device: String,
}

/// An adapter, as an image records it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct AppliedLora {
    /// The name of the adapter's file.
    pub name: String,
    /// How strongly the adapter was applied.
    pub scale: f32,
}

impl Parameters {
    fn json(&self) -> String {
        serde_json::to_string(self).expect("strings and numbers always serialise")
    }

    /// Returns mold's text chunks, so that tools which read its images read ours, and then everything as JSON.
    fn png_text(&self) -> Vec<(&'static str, String)> {
        vec![
            ("mold:prompt", self.prompt.clone()),
            ("mold:model", self.model.clone()),
            ("mold:seed", self.seed.to_string()),
            ("mold:steps", self.steps.to_string()),
            ("mold:guidance", self.guidance.to_string()),
            ("mold:width", self.width.to_string()),
            ("mold:height", self.height.to_string()),
            ("fluxcore:parameters", self.json()),
        ]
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
