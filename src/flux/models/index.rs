//! What a diffusers folder says of its pipeline as a whole: `model_index.json`, and the scheduler's settings.

use std::path::{Path, PathBuf};

use super::schedule::{Schedule, Shift};
use crate::Result;
use crate::flux::nn::Config;

/// The longest that a folder may make its prompts.
const MAX_TEXT_TOKENS: usize = 512;
const EULER: &str = "FlowMatchEulerDiscreteScheduler";

/// The default is that of a folder that says nothing.
#[derive(Default)]
pub struct PipelineIndex {
    /// The length that prompts are cut and padded to. The key, `_text_tokens`, is ours, and diffusers ignores it.
    pub text_tokens: Option<usize>,
    /// For a Klein pipeline, whether it is Base. No tensor tells.
    pub is_base: Option<bool>,
    /// The pipeline's class, such as `FluxKontextPipeline`.
    pub class: Option<String>,
    scheduler: Config,
    /// The files that these settings were read from.
    pub files: Vec<PathBuf>,
}

impl PipelineIndex {
    pub const FILE: &str = "model_index.json";

    pub fn of(folder: &Path) -> Result<Self> {
        let files = [Self::FILE, "scheduler/scheduler_config.json"].map(|name| folder.join(name));
        let [index, scheduler] = files.clone().map(Config::open);
        Ok(Self { scheduler: scheduler?, files: files.into(), ..Self::new(&index?)? })
    }

    pub fn new(index: &Config) -> Result<Self> {
        index.require("scheduler/1", &[EULER], "Name that class there, to sample as the published models do")?;
        let class: Option<String> = index.get("_class_name")?;
        let is_distilled = index.get("is_distilled")? == Some(true);
        let is_base = class.as_ref().filter(|class| *class == "Flux2KleinPipeline").map(|_| !is_distilled);
        let text_tokens @ (None | Some(1..=MAX_TEXT_TOKENS)) = index.get("_text_tokens")? else {
            return Err(index.error("_text_tokens", format_args!("it must be from 1 to {MAX_TEXT_TOKENS}")));
        };
        Ok(Self { text_tokens, is_base, class, ..Self::default() })
    }

    /// Returns the schedule as diffusers reads it, with diffusers' default for each key that is absent.
    pub fn schedule(&self, published: Shift) -> Result<Option<Schedule>> {
        const FIX: &str = "Remove that key, to sample as the published models do";
        let config = &self.scheduler;
        if config.is_empty() {
            return Ok(None);
        }
        config.require("_class_name", &[EULER], FIX)?;
        config.require("num_train_timesteps", &[1000], FIX)?;
        config.require("time_shift_type", &["exponential", "linear"], FIX)?;
        for spacing in ["karras", "exponential", "beta", "flow"] {
            config.require(&format!("use_{spacing}_sigmas"), &[false], FIX)?;
        }
        ["invert_sigmas", "stochastic_sampling"].iter().try_for_each(|key| config.require(key, &[false], FIX))?;

        let number = |key, default| config.get::<f64>(key).map(|stated| stated.unwrap_or(default));
        let shift = match published {
            _ if config.get("use_dynamic_shifting")? != Some(true) => Shift::Fixed(number("shift", 1.0)?),
            Shift::Flux2 => Shift::Flux2,
            _ => Shift::ByTokens {
                tokens: [number("base_image_seq_len", 256.0)?, number("max_image_seq_len", 4096.0)?],
                mu: [number("base_shift", 0.5)?, number("max_shift", 1.15)?],
            },
        };
        let is_linear = config.get::<String>("time_shift_type")?.is_some_and(|kind| kind == "linear");
        let terminal = Some(number("shift_terminal", 0.0)?).filter(|&level| level != 0.0);
        Ok(Some(Schedule { shift, is_linear, terminal }))
    }

    /// Returns the error for a schedule whose levels do not fall from 1 to 0.
    pub fn unusable_schedule(&self) -> crate::Error {
        self.scheduler.error("its shifts", "the noise would not fall from 1 to 0 at this size. Correct them")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The levels are those of diffusers' scheduler, for four steps at 1024x1024.
    #[test]
    fn a_schedulers_shifts_are_followed_as_in_diffusers() {
        let line = r#""base_shift": 0.3, "max_shift": 2, "base_image_seq_len": 100, "max_image_seq_len": 8000"#;
        for (settings, expected) in [
            (r#""shift": 6"#, [0.947368, 0.857143, 0.666667]),
            (r#""shift": 3, "shift_terminal": 0.1"#, [0.82, 0.55, 0.1]),
            (&format!(r#""use_dynamic_shifting": true, {line}"#), [0.905382, 0.761314, 0.515317]),
            (r#""use_dynamic_shifting": true, "time_shift_type": "linear""#, [0.775281, 0.534884, 0.277108]),
        ] {
            let scheduler = Config::parse("scheduler".into(), &format!("{{{settings}}}")).unwrap();
            let schedule = PipelineIndex { scheduler, ..Default::default() }.schedule(Shift::Fixed(1.0)).unwrap();
            let sigmas = schedule.unwrap().sigmas(4, 4096);
            assert!(sigmas[1..].iter().zip(expected).all(|(ours, theirs)| (ours - theirs).abs() < 1e-6), "{sigmas:?}");
        }
    }
}
