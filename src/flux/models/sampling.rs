//! The settings of one run of the sampler.

use std::iter;

use super::ModelSpec;
use crate::Precision;
use crate::flux::nn::{Grid, timestep};
use crate::tensor::HostTensor;

/// How a step follows a negative prompt as well as the prompt. Both ways give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Branches {
    /// One forward pass over both, which reads most weights once.
    Batched,
    /// Two forward passes, which need half the activations.
    Sequential,
}

impl std::fmt::Display for Branches {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Batched => "one batched forward per step",
            Self::Sequential => "two forwards per step",
        })
    }
}

/// What an image's graph is built for.
#[derive(Clone, Copy)]
pub struct Sampling {
    pub spec: &'static ModelSpec,
    pub grid: Grid,
    /// How many steps run.
    pub steps: usize,
    /// The noise level before each step, and then zeros.
    pub sigmas: [f32; Self::MAX_STEPS + 1],
    /// The most steps whose modulation is computed, and held, at a time.
    pub window: usize,
    pub guidance: f32,
    /// How the two prompts are run, if there is classifier-free guidance.
    pub branches: Option<Branches>,
    pub precision: Precision,
    pub has_int8_attention: bool,
    /// The threshold of the [`StepCache`], if there is to be one.
    pub step_cache: Option<f32>,
    /// Whether the references' keys and values are computed once and kept, and not in every step.
    pub keeps_reference_keys: bool,
    /// The part of the image that is decoded at a time, if not all.
    pub tile: Option<Grid>,
}

impl Sampling {
    pub const MAX_STEPS: usize = 100;

    /// Returns the settings for plain sampling through `sigmas`, which end with 0.
    pub fn new(spec: &'static ModelSpec, grid: Grid, sigmas: &[f32], guidance: f32) -> Self {
        Self {
            spec,
            grid,
            steps: sigmas.len() - 1,
            sigmas: std::array::from_fn(|step| sigmas.get(step).copied().unwrap_or(0.0)),
            window: sigmas.len() - 1,
            guidance,
            branches: None,
            precision: Precision::Exact,
            has_int8_attention: false,
            step_cache: None,
            keeps_reference_keys: false,
            tile: None,
        }
    }

    pub fn windows(&self) -> usize {
        self.steps.div_ceil(self.window)
    }

    /// Returns the embeddings of a window's noise levels. The last window may run on past the last step.
    pub fn times(&self, window: usize) -> HostTensor {
        let sigmas = self.sigmas.into_iter().chain(iter::repeat(0.0));
        timestep::embed(sigmas.skip(window * self.window).take(self.times_per_window()))
    }

    /// Counts a window's noise levels. A model that reads the level after each step needs one more than it has steps.
    pub fn times_per_window(&self) -> usize {
        self.window.min(self.steps) + usize::from(self.spec.transformer.has_next_time)
    }
}
