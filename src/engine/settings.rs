//! The limits on a request's numbers, their defaults, and the warnings about them.

use std::ops::RangeInclusive;

use super::edit::Roles;
use super::recipe::Recipe;
use super::source::Source;
use super::{Lora, Request};
use crate::flux::catalogue::Guidance;
use crate::flux::{Grid, TOKEN_PIXELS, demo};
use crate::{Error, Result};

/// JPEG's limit, less the part that is not a whole token.
pub(crate) const MAX_SIDE: u32 = 65_520;
pub(crate) const STEPS: RangeInclusive<u32> = 1..=100;
pub(crate) const GUIDANCE: RangeInclusive<f32> = 0.0..=100.0;
const BATCH: RangeInclusive<u32> = 1..=1000;
/// With fewer, each step differs too much from the last to stand in for it.
const STEPS_WORTH_CACHING: usize = 12;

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
