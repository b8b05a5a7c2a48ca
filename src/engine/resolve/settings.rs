//! The limits on a request's numbers, their defaults, and the warnings about them.

use std::ops::RangeInclusive;

use super::image_inputs::ImageInputs;
use super::range::within;
use super::{ModelFiles, Source, expected_parts, sigmas};
use crate::api::Preferences;
use crate::api::lora_tags::first_tag;
use crate::base::message::{Message, Setting, message};
use crate::flux::models::{Canvas, Guidance, InputChannels, Profile, Sampling, demo, edit};
use crate::{Error, Lora, Request, Result, boxes};

pub const STEPS: RangeInclusive<u32> = 1..=Sampling::MAX_STEPS as u32;
pub const GUIDANCE: RangeInclusive<f32> = 0.0..=100.0;
pub const BATCH: RangeInclusive<u32> = 1..=1000;
/// The fewest steps worth a step cache. With fewer, each differs too much from the last to stand in for it.
const STEPS_WORTH_CACHING: usize = 12;

/// A request's numbers, within their limits and with the defaults filled in.
#[derive(Clone, Copy)]
pub struct Settings {
    pub canvas: Canvas,
    pub steps: u32,
    pub guidance: f32,
    pub seed: u64,
    pub batch: u32,
    /// Whether steps follow a negative prompt too.
    pub is_guided: bool,
    /// The side of the square that the model draws best.
    pub usual_side: u32,
    follows_picture: bool,
}

impl Settings {
    pub fn new(request: &Request, model_files: &ModelFiles) -> Result<Self> {
        let is_fill = model_files.model.kind.profile().input_channels == Some(InputChannels::Fill);
        if request.prompt.trim().is_empty() && request.redux.is_empty() && !is_fill {
            return Err(Error::request("the prompt is empty. Say what to draw"));
        }
        check_prompt("the prompt".into(), &request.prompt)?;
        boxes::check(request, model_files.model.kind)?;
        // An edit's boxes take the most room.
        check_prompt("the prompt with its boxes".into(), &boxes::prompt_of(request, true))?;
        check_prompt(message!("{}", Setting::NEGATIVE_PROMPT), request.negative())?;

        let (model, default) = (model_files.model, recommended_sizes(model_files)[0]);
        let (profile, given) = (model.kind.profile(), [request.width, request.height]);
        check_loras(&request.loras)?;
        expected_parts::check(request, model_files)?;
        request.step_cache.map(check_step_cache).transpose()?;
        let usual = u64::from(default[0] * default[1]);
        let followed = ImageInputs::new(request, model_files)?.canvas(given, usual);
        let Preferences { width, height, steps, guidance, .. } = request.preferences;
        let preferred = [width.unwrap_or(default[0]), height.unwrap_or(default[1])];
        let size = [0, 1].map(|axis| given[axis].unwrap_or(followed.map_or(preferred, |canvas| canvas.size)[axis]));
        check_size(size, profile, followed.is_some())?;
        let guidance = within(Setting::GUIDANCE, request.guidance.or(guidance).unwrap_or(model.guidance), GUIDANCE)?;
        let listed = Some(sigmas::given_times(request)?.len() as u32).filter(|&count| count > 0);
        Ok(Self {
            canvas: followed.filter(|canvas| canvas.size == size).unwrap_or(Canvas::around(size)),
            steps: within(Setting::STEPS, request.steps.or(listed).or(steps).unwrap_or(model.steps), STEPS)?,
            guidance,
            // torch reads only 32 bits of a seed, so a longer one would just be harder to type.
            seed: request.seed.unwrap_or_else(|| fastrand::u32(..).into()),
            batch: within(Setting::BATCH, request.batch, BATCH)?,
            usual_side: default[0],
            follows_picture: followed.is_some(),
            is_guided: profile.guidance == Guidance::ClassifierFree && guidance > 1.0,
        })
    }

    /// Returns warnings about settings that have no effect, or a poor one.
    pub fn warnings(&self, request: &Request, model_files: &ModelFiles) -> Vec<Message> {
        let Self { canvas: Canvas { size: [width, height], .. }, guidance, .. } = *self;
        let (kind, sizes, mut warnings) = (model_files.model.kind, recommended_sizes(model_files), Vec::new());
        if u64::from(width) * u64::from(height) > kind.profile().trained_pixels {
            let limit = kind.profile().trained_pixels >> 20;
            warnings.push(message!("{width}x{height} is past the {limit} megapixels that {kind} was trained for, so it may repeat things or lose their shape"));
        } else if !sizes.contains(&[width, height]) && !self.follows_picture {
            let sizes = Vec::from_iter(sizes.iter().map(|[width, height]| format!("{width}x{height}"))).join(", ");
            let name = model_files.source.name();
            warnings
                .push(message!("{width}x{height} is not a recommended size for {name}, which draws best at {sizes}"));
        }
        if kind.profile().guidance == Guidance::Ignored && guidance > 1.0 {
            warnings.push(message!("{} {guidance} has no effect: {kind} is distilled", Setting::GUIDANCE));
        }
        if request.negative_prompt.as_ref().is_some_and(|text| !text.trim().is_empty()) && !self.is_guided {
            let (negative, scale) = (Setting::NEGATIVE_PROMPT, Setting::GUIDANCE);
            warnings.push(match kind.profile().guidance {
                Guidance::ClassifierFree => message!("{} has no effect unless {} is above 1", negative, scale),
                _ => {
                    message!("{} has no effect on {kind}. Only Klein Base, of FLUX.2 or FLUX 3, follows one", negative)
                }
            });
        }
        warnings
    }
}

fn recommended_sizes(model_files: &ModelFiles) -> &'static [[u32; 2]] {
    if matches!(model_files.source, Source::Demo) {
        &[[demo::SIDE; 2]]
    } else {
        model_files.model.kind.profile().recommended_sizes
    }
}

fn check_step_cache(threshold: f32) -> Result<()> {
    if threshold > 0.0 && threshold.is_finite() {
        return Ok(());
    }
    let cause = message!("{} {threshold} is not a finite number above 0", Setting::STEP_CACHE);
    Err(Error::request(message!("{}. Try 0.08, or leave it out to run every step whole", cause)))
}

/// Returns a warning if the step cache does not suit its threshold, or the `steps` that will run.
pub(super) fn step_cache_warning(threshold: f32, steps: usize) -> Option<Message> {
    let fault = if steps < STEPS_WORTH_CACHING {
        format!("gains little or spoils the picture with fewer than {STEPS_WORTH_CACHING} steps, and this has {steps}")
    } else {
        (threshold >= 1.0).then(|| format!("{threshold} will skip nearly every step. It is a share, such as 0.08"))?
    };
    Some(message!("{} {fault}", Setting::STEP_CACHE))
}

pub fn check_prompt(name: Message, prompt: &str) -> Result<()> {
    let fault = if prompt.len() > Request::MAX_PROMPT_BYTES {
        format!("is longer than the limit of {} bytes. Shorten it", Request::MAX_PROMPT_BYTES).into()
    } else if prompt.contains('\0') {
        "contains a NUL byte. Give it as plain text".into()
    } else if let Some(tag) = first_tag(prompt).map(|tag| &prompt[tag]) {
        let cause = "which would be read as words. A tag counts only in the prompt itself, and with --lora-dir";
        message!("holds the tag {tag:?}, {cause}. Otherwise take it out, and name the adapter with {}", Setting::LORA)
    } else {
        return Ok(());
    };
    Err(Error::request(message!("{} {}", name, fault)))
}

/// Refuses a size that the model cannot draw. The size that the error suggests passes this check.
fn check_size(size @ [width, height]: [u32; 2], profile: &Profile, follows_picture: bool) -> Result<()> {
    let Profile { max_pixels, max_side, .. } = *profile;
    let clamped = size.map(|side| side.clamp(1, max_side));
    let nearest = edit::within_area(clamped, max_pixels);
    if nearest == size {
        return Ok(());
    }
    let (settings, limit) = ([Setting::WIDTH, Setting::HEIGHT], format!("{:.1} megapixels", max_pixels as f64 / 1e6));
    let cause = match (0..2).find(|&axis| clamped[axis] != size[axis]).map(|axis| (settings[axis], size[axis])) {
        Some((setting, side)) if side == 0 || !follows_picture => {
            message!("{} {side} is out of range, which is 1 to {max_side}", setting)
        }
        _ if follows_picture => {
            message!(
                "the picture's shape makes the canvas {width}x{height}, and the limits are {limit} and {max_side} a side"
            )
        }
        _ => {
            let sides = message!("{} {width} and {} {height}", settings[0], settings[1]);
            let pixels = u64::from(width) * u64::from(height);
            message!("{} make {pixels} pixels, and the limit is {limit}", sides)
        }
    };
    let [wide, high] = nearest;
    Err(Error::request(cause).and(message!("Try {} {wide} {} {high}", settings[0], settings[1])))
}

fn check_loras(all: &[Lora]) -> Result<()> {
    if all.len() > Lora::MAX_COUNT {
        let (count, most) = (all.len(), Lora::MAX_COUNT);
        return Err(Error::request(message!("{} names {count} adapters, and the limit is {most}", Setting::LORA)));
    }
    all.iter().try_for_each(|lora| within(Setting::LORA_SCALE, lora.scale, -10.0..=10.0).map(drop))
}
