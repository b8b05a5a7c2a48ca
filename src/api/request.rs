//! What a caller asks for.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::flux::models::Part;
use crate::{BoundingBox, Control, Kind, Margins, MaskMarks, Padding, Picture, Precision, Redux, ReferenceSize};

/// One prompt to render. What is left as `None` takes the model's default.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// A tag such as `flux2-klein:q8`, the built-in `demo`, a diffusers folder, or a transformer file. A file in
    /// ComfyUI's or Forge's subfolders of [`Options::models_dir`](crate::Options::models_dir) may go by its name alone.
    pub model: String,
    /// What the transformer's file is, where several kinds have its tensors. The default goes by its name.
    pub kind: Option<Kind>,
    /// The prompt, of at most [`Self::MAX_PROMPT_BYTES`]. FLUX 3 reads 4096 tokens, schnell 256, and others 512.
    pub prompt: String,
    /// Where things go, for FLUX 3. There are at most [`BoundingBox::MAX_COUNT`], and they are written into the prompt.
    pub boxes: Vec<BoundingBox>,
    /// Whether the endpoint in [`Options::expand`](crate::Options::expand) rewrites the prompt first. It is sent the
    /// prompt, the boxes and the references.
    pub expand: bool,
    /// The prompt that was given, once `prompt` is its expansion.
    pub(crate) original_prompt: Option<String>,
    /// What to steer away from. Only the Base models follow one, and only with a guidance above 1.
    pub negative_prompt: Option<String>,
    /// The width in pixels. With a picture, the default follows that.
    pub width: Option<u32>,
    /// The height in pixels. The area is at most that of 2048x2048, or of 4096x4096 for FLUX 3.
    pub height: Option<u32>,
    /// The number of denoising steps, from 1 to 100.
    pub steps: Option<u32>,
    /// The falling time of each step, from at most 1 to above 0, in place of even steps. They are still shifted.
    pub sigmas: Vec<f64>,
    /// Replaces the model's shift `S`, by which a time `t` becomes the noise level `S t / (1 + (S - 1) t)`.
    pub shift: Option<f64>,
    /// The guidance scale, from 0 to 100. FLUX.1 schnell and distilled Klein ignore it.
    pub guidance: Option<f32>,
    /// The seed of the noise, as in torch's CPU generator, in float32. `None` picks one at random.
    pub seed: Option<u64>,
    /// The number of images, from 1 to 1000. Image `i` is the one that `seed + i` gives alone.
    pub batch: u32,
    /// The one picture to start from. FLUX.2 Dev, FLUX 3 and Kontext read these as their references.
    pub images: Vec<Picture>,
    /// How much of that picture is redrawn, from 0 to 1. The default is 0.75, or 1 for Fill.
    pub strength: Option<f64>,
    /// A picture that marks where the source is redrawn: by its transparent parts, or else by its white parts.
    pub mask: Option<Picture>,
    /// Whether transparency or white marks the area in the mask.
    pub mask_marks: MaskMarks,
    /// Whether the picture is kept pixel for pixel outside the mask, and at its own size unless one is given. Otherwise
    /// the result is the model's whole canvas. It is on by default.
    pub paste_back: bool,
    /// What Fill paints around the picture.
    pub outpaint: Option<Margins>,
    /// The pictures, in order, to edit or draw from. FLUX 3 takes ten, FLUX.2 Dev six, and Klein and Kontext four.
    pub references: Vec<Picture>,
    /// The size at which they are read.
    pub reference_size: ReferenceSize,
    /// The pictures whose structure FLUX.1 follows, at most [`Control::MAX_COUNT`].
    pub controls: Vec<Control>,
    /// The pictures that follow FLUX.1's prompt, at most [`Redux::MAX_COUNT`]. The prompt may then be empty.
    pub redux: Vec<Redux>,
    /// Replaces the published Redux: a file, or a diffusers folder, which holds SigLIP too.
    pub redux_model: Option<PathBuf>,
    /// Replaces Redux's SigLIP.
    pub redux_encoder: Option<PathBuf>,
    /// The adapters to apply, at most [`Lora::MAX_COUNT`].
    pub loras: Vec<Lora>,
    /// Whether an adapter may be applied without the tensors that the model has no place for. Otherwise it is refused.
    pub partial_lora: bool,
    /// The arithmetic of the transformer's blocks.
    pub precision: Precision,
    /// Whether to take the fastest precision and attention that the card and the model's file allow. A `precision`
    /// other than the default is kept.
    pub fast: bool,
    /// Skips the blocks after the first in any step where the first's residual has changed by less than this share,
    /// such as 0.08, since the last whole step. It changes the picture.
    pub step_cache: Option<f32>,
    /// Replaces the model's transformer.
    pub transformer: Option<PathBuf>,
    /// Replaces the model's VAE.
    pub vae: Option<PathBuf>,
    /// Replaces FLUX.2's text encoder.
    pub text_encoder: Option<PathBuf>,
    /// Replaces FLUX.2's `tokenizer.json`.
    pub tokenizer: Option<PathBuf>,
    /// Replaces FLUX.1's T5.
    pub t5: Option<PathBuf>,
    /// Replaces FLUX.1's CLIP.
    pub clip: Option<PathBuf>,
    /// Replaces T5's `tokenizer.json`.
    pub t5_tokenizer: Option<PathBuf>,
    /// Replaces CLIP's `tokenizer.json`.
    pub clip_tokenizer: Option<PathBuf>,
    /// A published T5: `fp16`, `q8`, `q6`, `q5`, `q4` or `q3`. The default is the best that is installed.
    pub t5_variant: Option<String>,
    /// A published Qwen3: `bf16`, `q8`, `q6`, `iq4` or `q3`. The default is the best that is installed.
    pub qwen3_variant: Option<String>,
    /// A FLUX.1 dev checkpoint that lends its embedders to one that has none. The default is an installed one.
    pub embedders: Option<PathBuf>,
    /// Where FLUX.2 Dev's prompt is padded.
    pub dev_padding: Padding,
    /// The tokens that stand for the prompt where there is no tokenizer, as in a plan, if the model pads only a little.
    pub(crate) filler_tokens: usize,
    pub(crate) preferences: Preferences,
    /// The file name that each of these parts must have, or `None` if it must be the model's own.
    pub(crate) expected_parts: BTreeMap<String, Option<String>>,
}

/// The user's own defaults. They come after the request's settings and the size of its picture, and before the model's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Preferences {
    pub width: Option<u32>,
    pub height: Option<u32>,
    pub steps: Option<u32>,
    pub guidance: Option<f32>,
    pub negative_prompt: Option<String>,
}

impl Request {
    /// The length limit of a prompt.
    pub const MAX_PROMPT_BYTES: usize = 77_000;

    /// About the length of an expanded caption.
    pub(crate) const FILLER_TOKENS: usize = 320;

    /// Returns a request for one image with the model's defaults.
    pub fn new(model: impl Into<String>, prompt: impl Into<String>) -> Self {
        Self {
            model: model.into(),
            kind: None,
            prompt: prompt.into(),
            boxes: vec![],
            expand: false,
            original_prompt: None,
            negative_prompt: None,
            width: None,
            height: None,
            steps: None,
            sigmas: vec![],
            shift: None,
            guidance: None,
            seed: None,
            batch: 1,
            images: vec![],
            strength: None,
            mask: None,
            mask_marks: MaskMarks::Auto,
            paste_back: true,
            outpaint: None,
            references: vec![],
            reference_size: ReferenceSize::Auto,
            controls: vec![],
            redux: vec![],
            redux_model: None,
            redux_encoder: None,
            loras: vec![],
            partial_lora: false,
            precision: Precision::Exact,
            fast: false,
            step_cache: None,
            transformer: None,
            vae: None,
            text_encoder: None,
            tokenizer: None,
            t5: None,
            clip: None,
            t5_tokenizer: None,
            clip_tokenizer: None,
            t5_variant: None,
            qwen3_variant: None,
            embedders: None,
            dev_padding: Padding::default(),
            filler_tokens: Self::FILLER_TOKENS,
            preferences: Preferences::default(),
            expected_parts: BTreeMap::new(),
        }
    }

    /// Returns the request with its expansion, which holds its boxes, in place of its prompt.
    pub(crate) fn with_caption(self, caption: String) -> Self {
        Self { prompt: caption, original_prompt: Some(self.prompt), boxes: vec![], expand: false, ..self }
    }

    /// Returns what a guided render steers away from.
    pub(crate) fn negative(&self) -> &str {
        self.negative_prompt.as_ref().or(self.preferences.negative_prompt.as_ref()).map_or("", String::as_str)
    }

    pub(crate) fn pictures(&self) -> impl Iterator<Item = &Picture> {
        let (controls, redux) = (self.controls.iter().map(|it| &it.picture), self.redux.iter().map(|it| &it.picture));
        self.images.iter().chain(&self.references).chain(&self.mask).chain(controls).chain(redux)
    }

    /// Returns the parts that the request replaces, each with its path.
    pub(crate) fn replacements(&self) -> impl Iterator<Item = (Part, &PathBuf)> {
        let paths = [
            (Part::Transformer, &self.transformer),
            (Part::TextEncoder, &self.text_encoder),
            (Part::T5, &self.t5),
            (Part::Clip, &self.clip),
            (Part::Vae, &self.vae),
            (Part::Tokenizer, &self.tokenizer),
            (Part::T5Tokenizer, &self.t5_tokenizer),
            (Part::ClipTokenizer, &self.clip_tokenizer),
            (Part::Redux, &self.redux_model),
            (Part::ReduxEncoder, &self.redux_encoder),
        ];
        paths.into_iter().filter_map(|(part, path)| Some((part, path.as_ref()?)))
    }
}

/// A LoRA, LoKr, LoHa, DoRA or full difference, in a safetensors file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Lora {
    /// The adapter's file, or a folder that holds only it.
    pub path: PathBuf,
    /// How strongly the adapter applies, from -10 to 10. 1 is as it was trained.
    pub scale: f32,
    /// Whether no scale was given, so that a control adapter may have the one that its makers advise.
    pub(crate) has_default_scale: bool,
}

impl Lora {
    /// The most adapters in one request.
    pub const MAX_COUNT: usize = 16;

    /// Returns the adapter at `path`, applied with `scale`.
    pub fn new(path: impl Into<PathBuf>, scale: f32) -> Self {
        Self { path: path.into(), scale, has_default_scale: false }
    }

    pub(crate) fn with_scale_if_given(path: PathBuf, scale: Option<f32>) -> Self {
        Self { path, scale: scale.unwrap_or(1.0), has_default_scale: scale.is_none() }
    }
}
