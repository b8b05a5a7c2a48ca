//! The record of how an image was made, which its file carries.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::{AttentionPath, ConvPath, Kind, Margins, MaskMarks, Padding, Precision, Preprocess, ReferenceSize};

/// The version of the JSON that images carry. docs/reference/files.md describes it.
pub const METADATA_FORMAT: u32 = 1;
/// The version of the rules by which settings become pixels. It rises when the same settings give another picture.
pub const METADATA_REVISION: u32 = 2;

/// The names under which a file holds our JSON, mold's, and A1111's text.
pub const METADATA_KEY: &str = "fluxcore:parameters";
pub const MOLD_KEY: &str = "mold:parameters";
pub const A1111_KEY: &str = "parameters";

/// All that is needed to render an image again.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Parameters {
    pub(crate) format: u32,
    pub(crate) revision: u32,
    /// The version of fluxcore.
    pub version: &'static str,
    /// The prompt, whole even if the model read only part.
    pub prompt: String,
    /// The prompt that was given, if `prompt` is its expansion.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub original_prompt: Option<String>,
    /// The negative prompt, if one was followed. It may be empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub negative_prompt: Option<String>,
    /// The model's tag, or the name of its file or folder.
    pub model: String,
    /// What the model was run as, if the request said, or if it reads pictures in a way of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<Kind>,
    /// The file or folder name of each part that was replaced, borrowed or a quantised variant.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub replaced: BTreeMap<&'static str, String>,
    /// This image's own seed.
    pub seed: u64,
    /// The width in pixels.
    pub width: u32,
    /// The height in pixels.
    pub height: u32,
    /// Whether no size was given, and a picture decided it. A masked edit then renders only the region around its mask.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub size_from_picture: bool,
    /// The number of denoising steps.
    pub steps: u32,
    /// The times of the steps, before the shift, if they were given.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sigmas: Vec<f64>,
    /// The shift, if it was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shift: Option<f64>,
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
    /// What was painted around the source image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outpaint: Option<Margins>,
    /// The file name of each reference.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub references: Vec<String>,
    /// The size at which the references were read, unless it was the default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reference_size: Option<ReferenceSize>,
    /// The control pictures.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub controls: Vec<AppliedControl>,
    /// The pictures that Redux read.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub redux: Vec<AppliedRedux>,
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

/// A [`Control`](crate::Control), as an image records it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct AppliedControl {
    /// The name of the picture's file.
    pub name: String,
    /// What was done to the picture first.
    pub preprocess: Preprocess,
    /// The ControlNet's tag, or the name of its file or folder, if one read the picture.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// How strongly it steered.
    pub scale: f32,
    /// The share of the steps that passed before it steered.
    pub start: f64,
    /// The share of the steps after which it stopped.
    pub end: f64,
    /// The mode of a Union ControlNet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<usize>,
}

/// A [`Redux`](crate::Redux) picture, as an image records it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct AppliedRedux {
    /// The name of the picture's file.
    pub name: String,
    /// The factor on its tokens.
    pub scale: f32,
}

impl Parameters {
    pub(crate) fn summary(&self) -> String {
        let Self { model, width, height, seed, device, .. } = self;
        format!("{model}, {width}x{height}, seed {seed}, on {device}")
    }

    pub(super) fn json(&self) -> String {
        serde_json::to_string(self).expect("strings and numbers always serialise")
    }
}
