//! The encoders of prompts: T5, CLIP and the decoder-style language models for text, and SigLIP with Redux for pictures.

mod clip;
mod clip_layer;
mod language;
mod layer;
mod redux;
mod siglip;
mod t5;
mod text;

pub use clip::{CLIP_TOKENS, Clip};
pub use language::{LanguageModel, LanguageSpec};
pub use redux::{ReduxInput, ReduxProjector};
pub use siglip::Siglip;
pub use t5::T5;
pub use text::{EncoderInput, Text, TextEmbeddings, TextEncoder, Tokens};
