//! The roles that files play in a model.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Transformer,
    /// FLUX.2's Qwen3 or Mistral.
    TextEncoder,
    T5,
    Clip,
    Vae,
    Tokenizer,
    T5Tokenizer,
    ClipTokenizer,
    #[serde(rename = "controlnet")]
    ControlNet,
    /// Redux's projector.
    Redux,
    /// Redux's SigLIP.
    ReduxEncoder,
}

impl Part {
    /// Returns its name in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Transformer => "transformer",
            Self::TextEncoder => "text_encoder",
            Self::T5 => "t5",
            Self::Clip => "clip",
            Self::Vae => "vae",
            Self::Tokenizer => "tokenizer",
            Self::T5Tokenizer => "t5_tokenizer",
            Self::ClipTokenizer => "clip_tokenizer",
            Self::ControlNet => "controlnet",
            Self::Redux => "redux",
            Self::ReduxEncoder => "redux_encoder",
        }
    }

    pub fn is_network(self) -> bool {
        !matches!(self, Self::Tokenizer | Self::T5Tokenizer | Self::ClipTokenizer)
    }

    /// Returns whether a model runs without it, unless a request has a picture for it.
    pub fn is_add_on(self) -> bool {
        matches!(self, Self::ControlNet | Self::Redux | Self::ReduxEncoder)
    }

    pub fn flag(self) -> String {
        match self {
            Self::ControlNet => "--control-model".into(),
            Self::Redux => "--redux-model".into(),
            _ => format!("--{}", self.name().replace('_', "-")),
        }
    }

    /// Returns its folder in a diffusers pipeline.
    pub fn folder(self) -> &'static str {
        match self {
            Self::Clip => "text_encoder",
            Self::T5 => "text_encoder_2",
            Self::ClipTokenizer => "tokenizer",
            Self::T5Tokenizer => "tokenizer_2",
            Self::Redux => "image_embedder",
            Self::ReduxEncoder => "image_encoder",
            _ => self.name(),
        }
    }
}
