//! What a caller asks for, and the limits on it.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use super::Lora;
use super::edit::Roles;
use super::recipe::Recipe;
use super::source::Source;
use super::store::Variants;
use crate::flux::catalogue::{Guidance, Part};
use crate::flux::prompt::Padding;
use crate::flux::{Grid, TOKEN_PIXELS, demo};
use crate::{Error, Picture, Precision, Result};

/// JPEG's limit, less the part that is not a whole token.
pub(crate) const MAX_SIDE: u32 = 65_520;
pub(crate) const STEPS: RangeInclusive<u32> = 1..=100;
pub(crate) const GUIDANCE: RangeInclusive<f32> = 0.0..=100.0;
const BATCH: RangeInclusive<u32> = 1..=1000;
/// With fewer, each step differs too much from the last to stand in for it.
const STEPS_WORTH_CACHING: usize = 12;

/// One prompt to render. What is left as `None` takes the model's default.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// A tag such as `flux2-klein:q8`, the built-in `demo`, a diffusers folder, or a transformer file.
    pub model: String,
    /// At most [`Self::MAX_PROMPT_BYTES`]. The model reads the first 512 tokens, or 256 if it is FLUX.1 schnell.
    pub prompt: String,
    /// What to steer away from. Only Klein Base follows one, and only with a guidance above 1.
    pub negative_prompt: Option<String>,
    /// In pixels, a multiple of 16. With a picture, the default follows that.
    pub width: Option<u32>,
    /// In pixels, a multiple of 16. The area is at most 1.8 megapixels.
    pub height: Option<u32>,
    /// From 1 to 100.
    pub steps: Option<u32>,
    /// From 0 to 100. FLUX.1 schnell and distilled Klein ignore it.
    pub guidance: Option<f32>,
    /// As in torch's CPU generator, in float32. `None` picks one at random.
    pub seed: Option<u64>,
    /// How many images, from 1 to 1000. Image `i` is the one that `seed + i` gives alone.
    pub batch: u32,
    /// The one picture to start from. FLUX.2 Dev reads these as its references.
    pub images: Vec<Picture>,
    /// How much of that picture is redrawn, from 0 to 1. The default is 0.75.
    pub strength: Option<f64>,
    /// Where it is redrawn: the white parts, or the holes.
    pub mask: Option<Picture>,
    /// Up to four pictures, in order, for FLUX.2 to edit or draw from.
    pub references: Vec<Picture>,
    /// At most [`Lora::MAX_COUNT`].
    pub loras: Vec<Lora>,
    /// The arithmetic of the transformer's blocks.
    pub precision: Precision,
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
}

impl Request {
    /// The longest prompt.
    pub const MAX_PROMPT_BYTES: usize = 77_000;

    /// A request for one image with the model's defaults.
    pub fn new(model: impl Into<String>, prompt: impl Into<String>) -> Self {
        Self {
            model: model.into(),
            prompt: prompt.into(),
            negative_prompt: None,
            width: None,
            height: None,
            steps: None,
            guidance: None,
            seed: None,
            batch: 1,
            images: vec![],
            strength: None,
            mask: None,
            references: vec![],
            loras: vec![],
            precision: Precision::Exact,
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
        }
    }

    /// The parts that are not the model's own.
    pub(super) fn replacements(&self) -> impl Iterator<Item = (Part, &PathBuf)> {
        let paths = [
            (Part::Transformer, &self.transformer),
            (Part::TextEncoder, &self.text_encoder),
            (Part::T5, &self.t5),
            (Part::Clip, &self.clip),
            (Part::Vae, &self.vae),
            (Part::Tokenizer, &self.tokenizer),
            (Part::T5Tokenizer, &self.t5_tokenizer),
            (Part::ClipTokenizer, &self.clip_tokenizer),
        ];
        paths.into_iter().filter_map(|(part, path)| Some((part, path.as_ref()?)))
    }

    pub(crate) fn variants(&self) -> Variants {
        Variants { t5: self.t5_variant.clone(), qwen3: self.qwen3_variant.clone() }
    }
}

/// A request's numbers, within their limits and with the defaults filled in.
#[derive(Clone, Copy)]
pub(super) struct Settings {
    pub width: u32,
    pub height: u32,
    pub steps: u32,
    pub guidance: f32,
    pub seed: u64,
    pub batch: u32,
    /// Whether steps follow a negative prompt too.
    pub is_guided: bool,
    follows_picture: bool,
}

impl Settings {
    pub fn new(request: &Request, recipe: &Recipe) -> Result<Self> {
        if request.prompt.trim().is_empty() {
            return Err(Error::request("the prompt is empty. Say what to draw"));
        }
        check_prompt("the prompt", &request.prompt)?;
        check_prompt("--negative-prompt", request.negative_prompt.as_deref().unwrap_or_default())?;

        let (model, profile, default) = (recipe.model, recipe.model.kind.profile(), recommended_sizes(recipe)[0]);
        Lora::check(&request.loras)?;
        request.step_cache.map(check_step_cache).transpose()?;
        let usual = u64::from(default[0] * default[1]);
        let followed =
            Roles::new(request, model.kind)?.canvas([request.width, request.height], usual, profile.max_pixels);
        let width = side("--width", request.width.unwrap_or(followed.unwrap_or(default)[0]))?;
        let height = side("--height", request.height.unwrap_or(followed.unwrap_or(default)[1]))?;
        let pixels = u64::from(width) * u64::from(height);
        if pixels > profile.max_pixels {
            let (limit, unit) = (profile.max_pixels as f64 / 1e6, TOKEN_PIXELS as u64);
            let side = profile.max_pixels.isqrt() / unit * unit;
            if followed.is_some() {
                return Err(Error::request(format_args!(
                    "the picture's shape makes the canvas {width}x{height}, and the limit is {limit} megapixels. Give a \
                     shorter side, or give both --width and --height"
                )));
            }
            return Err(Error::request(format_args!(
                "--width {width} and --height {height} make {pixels} pixels, and the limit is {limit} megapixels \
                 ({side}x{side})"
            )));
        }
        let guidance = within("--guidance", request.guidance.unwrap_or(model.guidance), GUIDANCE)?;
        Ok(Self {
            width,
            height,
            steps: within("--steps", request.steps.unwrap_or(model.steps), STEPS)?,
            guidance,
            // torch reads only 32 bits of a seed, so a longer one would just be harder to type.
            seed: request.seed.unwrap_or_else(|| fastrand::u32(..).into()),
            batch: within("--batch", request.batch, BATCH)?,
            follows_picture: followed.is_some(),
            is_guided: profile.guidance == Guidance::ClassifierFree && guidance > 1.0,
        })
    }

    /// Of settings that have no effect, or a poor one.
    pub fn warnings(&self, request: &Request, recipe: &Recipe) -> Vec<String> {
        let Self { width, height, guidance, .. } = *self;
        let (kind, sizes, mut warnings) = (recipe.model.kind, recommended_sizes(recipe), Vec::new());
        if !sizes.contains(&[width, height]) && !self.follows_picture {
            let sizes = Vec::from_iter(sizes.iter().map(|[width, height]| format!("{width}x{height}"))).join(", ");
            let name = recipe.source.name();
            warnings
                .push(format!("{width}x{height} is not a recommended size for {name}, which draws best at {sizes}"));
        }
        if kind.profile().guidance == Guidance::Ignored && guidance > 1.0 {
            warnings.push(format!("--guidance {guidance} has no effect: {kind} is distilled"));
        }
        if request.negative_prompt.as_ref().is_some_and(|text| !text.trim().is_empty()) && !self.is_guided {
            warnings.push(match kind.profile().guidance {
                Guidance::ClassifierFree => "--negative-prompt has no effect unless --guidance is above 1".into(),
                _ => format!("--negative-prompt has no effect on {kind}. Only Klein Base follows one"),
            });
        }
        warnings
    }

    pub fn grid(&self) -> Grid {
        Grid { width: self.width as usize / TOKEN_PIXELS, height: self.height as usize / TOKEN_PIXELS }
    }
}

fn recommended_sizes(recipe: &Recipe) -> &'static [[u32; 2]] {
    if matches!(recipe.source, Source::Demo) {
        &[[demo::SIDE; 2]]
    } else {
        &recipe.model.kind.profile().recommended_sizes
    }
}

fn check_step_cache(threshold: f32) -> Result<()> {
    if threshold > 0.0 && threshold.is_finite() {
        return Ok(());
    }
    Err(Error::request(format_args!(
        "--step-cache {threshold} is not a finite number above 0. Try 0.08, or leave it out to run every step whole"
    )))
}

/// `steps` are those that will run.
pub(super) fn step_cache_warning(threshold: f32, steps: usize) -> Option<String> {
    if steps < STEPS_WORTH_CACHING {
        Some(format!(
            "--step-cache gains little or spoils the picture with fewer than {STEPS_WORTH_CACHING} steps, and this has {steps}"
        ))
    } else {
        (threshold >= 1.0)
            .then(|| format!("--step-cache {threshold} will skip nearly every step. It is a share, such as 0.08"))
    }
}

fn check_prompt(name: &str, prompt: &str) -> Result<()> {
    let fault = if prompt.len() > Request::MAX_PROMPT_BYTES {
        format!("is longer than the limit of {} bytes. Shorten it", Request::MAX_PROMPT_BYTES)
    } else if prompt.contains('\0') {
        "contains a NUL byte. Give it as plain text".into()
    } else {
        return Ok(());
    };
    Err(Error::request(format_args!("{name} {fault}")))
}

fn side(flag: &str, pixels: u32) -> Result<u32> {
    const UNIT: u32 = TOKEN_PIXELS as u32;
    if !pixels.is_multiple_of(UNIT) || pixels == 0 {
        let nearest = (pixels.saturating_add(UNIT / 2) / UNIT * UNIT).clamp(UNIT, MAX_SIDE);
        return Err(Error::request(format_args!(
            "{flag} {pixels} is not a positive multiple of {UNIT}. Try {nearest}"
        )));
    }
    within(flag, pixels, UNIT..=MAX_SIDE)
}

pub(super) fn within<T: PartialOrd + std::fmt::Display>(flag: &str, value: T, range: RangeInclusive<T>) -> Result<T> {
    if range.contains(&value) {
        return Ok(value);
    }
    Err(Error::request(format_args!("{flag} {value} is out of range. Use {} to {}", range.start(), range.end())))
}
