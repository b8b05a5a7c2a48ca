//! The description of a kind of model: all that the rest of the engine knows of it.

use serde::Serialize;

use super::Part;
use super::schedule::Schedule;
use super::tokenizer::Template;
use crate::flux::nn::TOKEN_PIXELS;
use crate::flux::nn::encoder::LanguageSpec;
use crate::flux::nn::transformer::{Position, TransformerSpec};
use crate::flux::nn::vae::VaeSpec;

/// The longest side of any image: JPEG's limit, less the part that is not a whole token.
pub const MAX_SIDE: u32 = 65_520;

#[derive(Clone, Copy)]
pub struct ModelSpec {
    pub profile: Profile,
    pub transformer: TransformerSpec,
    /// The encoder whose tokens the transformer attends to.
    pub encoder: EncoderSpec,
    /// The encoder that gives one vector for the whole prompt.
    pub pooled_encoder: Option<EncoderSpec>,
    pub vae: &'static VaeSpec,
    pub schedule: Schedule,
    /// Noise is drawn, and masks are read, on an image in which a token is a square of this many cells on a side.
    pub patch: usize,
    /// Whether references are tiled over one plane. Otherwise each starts at row 0 and column 0 of its own.
    pub tiles_references: bool,
    /// The position of the text token with this index.
    pub text_position: fn(usize) -> Position,
    /// The position of the token at this row and column of a picture. Picture 0 is the image, and references follow.
    pub image_position: fn(picture: usize, row: usize, column: usize) -> Position,
}

impl ModelSpec {
    /// Returns the columns of the transformer's input, for a latent of so many.
    pub fn input_channels(&self, latent: usize) -> usize {
        match self.profile.input_channels {
            None => latent,
            Some(InputChannels::Control) => 2 * latent,
            Some(InputChannels::Fill) => 2 * latent + TOKEN_PIXELS.pow(2),
        }
    }

    pub fn encoders(&self) -> impl Iterator<Item = EncoderSpec> {
        [self.encoder].into_iter().chain(self.pooled_encoder)
    }
}

/// What a kind of model accepts.
#[derive(Clone, Copy, Serialize)]
pub struct Profile {
    pub title: &'static str,
    /// The family, under mold's name for it.
    pub family: &'static str,
    pub guidance: Guidance,
    /// The length that every prompt is cut at. Most models pad it to that too.
    pub text_tokens: usize,
    /// Whether it was trained on long captions, which may end with a table of boxes, and is weaker with a short prompt.
    pub long_captions: bool,
    pub max_references: usize,
    /// The area that a reference is shrunk to: when it is alone, and when it is one of several.
    pub max_reference_pixels: [u64; 2],
    pub reference_fit: ReferenceFit,
    /// Whether it can start from a picture, with a strength and a mask.
    pub source_image: bool,
    /// The picture that it reads in extra channels of each token, and cannot run without.
    pub input_channels: Option<InputChannels>,
    /// Whether it takes ControlNets and Redux.
    pub add_ons: bool,
    pub max_pixels: u64,
    pub max_side: u32,
    /// The largest area that it was trained on.
    pub trained_pixels: u64,
    /// The widths and heights that it draws best. The first is the default.
    pub recommended_sizes: &'static [[u32; 2]],
}

/// How a reference is brought to whole tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ReferenceFit {
    /// It is shrunk if it is too large, and cropped.
    Crop,
    /// It is stretched to the nearest of the recommended sizes.
    Stretch,
    /// If it is alone it is kept whole, and mirrored outwards. Several are cropped.
    Pad,
}

/// What follows the latent's channels in each token of a model's input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum InputChannels {
    /// The latent of a picture with holes, and then each pixel of their mask.
    Fill,
    /// The latent of a control picture.
    Control,
}

/// What a model does with the guidance scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Guidance {
    Ignored,
    /// The scale is an input of the transformer.
    Embedded,
    /// The scale extrapolates from a second forward pass, on the negative prompt.
    ClassifierFree,
}

#[derive(Clone, Copy)]
pub struct EncoderSpec {
    pub network: EncoderNetwork,
    pub template: &'static Template,
    /// What to tell someone who gives one of another size.
    pub sizes: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EncoderNetwork {
    T5,
    Clip,
    Language(&'static LanguageSpec),
}

impl EncoderNetwork {
    pub fn part(self) -> Part {
        match self {
            Self::T5 => Part::T5,
            Self::Clip => Part::Clip,
            Self::Language(_) => Part::TextEncoder,
        }
    }
}
