//! The flags that bring control and Redux pictures.

use std::path::PathBuf;

use clap::Args;

use super::picture_arg::read;
use crate::json::{Steering, control_mode};
use crate::{Preprocess, Result};

#[derive(Args)]
pub struct SteeringArgs {
    /// An edge or depth map for FLUX.1 to follow
    ///
    /// It needs flux-canny, flux-depth, the LoRA of either, or a ControlNet. With a ControlNet it may be repeated, and each
    /// of the other --control flags is then given once for all, or once for each.
    #[arg(long, value_name = "FILE", alias = "control-image")]
    control: Vec<PathBuf>,

    /// What is done to --control first [default: none]
    #[arg(long, value_name = "HOW", ignore_case = true)]
    control_preprocess: Vec<Preprocess>,

    /// The ControlNet that reads --control: a file, a folder, or a tag such as flux-controlnet
    #[arg(long, value_name = "MODEL", alias = "controlnet")]
    control_model: Vec<String>,

    /// How strongly the ControlNet steers, 0 to 10 [default: 1]
    #[arg(long, value_name = "X")]
    control_scale: Vec<f32>,

    /// The share of the steps that pass before the ControlNet steers [default: 0]
    #[arg(long, value_name = "X")]
    control_start: Vec<f64>,

    /// The share of the steps after which the ControlNet stops [default: 1]
    #[arg(long, value_name = "X")]
    control_end: Vec<f64>,

    /// What --control is, for a Union ControlNet: canny, tile, depth, blur, pose, grey or low-quality, or 0 to 6
    #[arg(long, value_name = "MODE", value_parser = control_mode)]
    control_mode: Vec<usize>,

    /// A picture that FLUX.1 reads as part of the prompt, with Redux; may be repeated
    #[arg(long, value_name = "FILE")]
    redux: Vec<PathBuf>,

    /// How much --redux counts beside the prompt, for all or for each [default: 1]
    #[arg(long, value_name = "X")]
    redux_scale: Vec<f32>,
}

impl SteeringArgs {
    pub fn pictures(&self) -> impl Iterator<Item = &PathBuf> {
        self.control.iter().chain(&self.redux)
    }

    pub fn has_redux(&self) -> bool {
        !self.redux.is_empty()
    }

    pub fn read(self) -> Result<Steering> {
        Ok(Steering {
            controls: self.control.iter().map(|path| read(path, "--control")).collect::<Result<_>>()?,
            models: self.control_model,
            preprocess: self.control_preprocess,
            scales: self.control_scale,
            starts: self.control_start,
            ends: self.control_end,
            modes: self.control_mode,
            redux: self.redux.iter().map(|path| read(path, "--redux")).collect::<Result<_>>()?,
            redux_scales: self.redux_scale,
        })
    }
}
