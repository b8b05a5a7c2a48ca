//! The pictures that steer a render besides its source and its references, and the settings that go with pictures.

use serde::Serialize;

use crate::Picture;

/// A picture whose structure the image follows.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Control {
    /// An edge map, a depth map or the like. It is scaled to cover the image.
    pub picture: Picture,
    /// What is done to the picture first.
    pub preprocess: Preprocess,
    /// The ControlNet that reads it: a file, a folder, or a tag such as `flux-controlnet:pro2`. Without one, the model
    /// itself must read it. The fields below are for a ControlNet.
    pub model: Option<String>,
    /// How strongly it steers, from 0 to 10.
    pub scale: f32,
    /// The share of the steps that pass before it steers.
    pub start: f64,
    /// The share of the steps after which it stops.
    pub end: f64,
    /// For a Union ControlNet, what the picture is: its index in [`Self::MODES`].
    pub mode: Option<usize>,
}

impl Control {
    /// The most controls in one request.
    pub const MAX_COUNT: usize = 4;
    /// What each mode of a Union ControlNet reads.
    pub const MODES: [&str; 7] = ["canny", "tile", "depth", "blur", "pose", "grey", "low-quality"];

    /// Returns a control that steers every step at full strength.
    pub fn new(picture: Picture) -> Self {
        Self { picture, preprocess: Preprocess::None, model: None, scale: 1.0, start: 0.0, end: 1.0, mode: None }
    }
}

/// What is done to a control picture before a model reads it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Preprocess {
    /// Nothing: the picture is a finished map.
    #[default]
    None,
    /// The picture is a photo, and its edges are found.
    Canny,
}

/// A picture that FLUX.1 Redux adds to the prompt.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Redux {
    /// The picture, which is stretched to a small square.
    pub picture: Picture,
    /// The factor on its tokens, from 0 to 10. Below 1 the prompt counts for more.
    pub scale: f32,
}

impl Redux {
    /// The most Redux pictures in one request.
    pub const MAX_COUNT: usize = 4;

    /// Returns a picture at full strength.
    pub fn new(picture: Picture) -> Self {
        Self { picture, scale: 1.0 }
    }
}

/// The size at which a model reads a reference.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ReferenceSize {
    /// As in Black Forest Labs' code for the model.
    #[default]
    Auto,
    /// Its own, cropped to a multiple of 16.
    Native,
}
