//! FLUX.1: schnell, and dev with its fine-tunes.

use super::schedule::{Schedule, Shift};
use super::tokenizer::Template;
use super::{EncoderNetwork, EncoderSpec, Guidance, ModelSpec, Part, Profile};
use crate::flux::nn::transformer::{BlockSpec, Mlp, TransformerSpec, names};
use crate::flux::nn::vae::{Normalisation, VaeSpec};

pub const DEV: ModelSpec = ModelSpec {
    profile: Profile {
        title: "FLUX.1 dev",
        family: "flux",
        guidance: Guidance::Embedded,
        text_tokens: 512,
        max_references: 0,
        max_reference_pixels: [0; 2],
        source_image: true,
        max_pixels: 1_800_000,
        recommended_sizes: &[[1024, 1024], [1024, 768], [768, 1024], [1024, 576], [576, 1024], [768, 768]],
    },
    transformer: TransformerSpec {
        blocks: &[BlockSpec::DOUBLE, BlockSpec::SINGLE],
        mlp: Mlp::Gelu,
        mlp_ratio: 4,
        has_biases: true,
        shares_modulation: false,
        has_guidance: true,
        has_pooled_text: true,
        rope_axes: &[16, 56, 56],
        rope_theta: 10_000.0,
        namings: &[&names::BFL, &names::DIFFUSERS_1, &names::DIFFSYNTH, &names::NUNCHAKU],
    },
    encoder: EncoderSpec { network: EncoderNetwork::T5, template: &T5, sizes: None },
    pooled_encoder: Some(EncoderSpec { network: EncoderNetwork::Clip, template: &CLIP, sizes: None }),
    vae: &VAE,
    schedule: Schedule::shifted(Shift::ByTokens { tokens: [256.0, 4096.0], mu: [0.5, 1.15] }),
    patch: 2,
    text_position: |_| [0.0; 4],
    image_position: |_, row, column| [0.0, row as f32, column as f32, 0.0],
};

pub const SCHNELL: ModelSpec = ModelSpec {
    profile: Profile { title: "FLUX.1 schnell", guidance: Guidance::Ignored, text_tokens: 256, ..DEV.profile },
    transformer: TransformerSpec { has_guidance: false, ..DEV.transformer },
    schedule: Schedule::shifted(Shift::Fixed(1.0)),
    ..DEV
};

pub const VAE: VaeSpec = VaeSpec {
    family: "FLUX.1",
    channels: 16,
    normalisation: Normalisation::Fixed { scale: 0.3611, shift: 0.1159 },
    has_quant_convs: false,
};

const T5: Template = Template {
    encoder: "T5",
    part: Part::T5Tokenizer,
    // SentencePiece drops white space at the end. Older `tokenizer.json` files make a token of it.
    fill: |prompt| prompt.trim_end().into(),
    markers: &[],
    end: Some("</s>"),
    padding: "<pad>",
    pads_left: false,
};

const CLIP: Template = Template {
    encoder: "CLIP",
    part: Part::ClipTokenizer,
    fill: |prompt| format!("<|startoftext|>{prompt}"),
    markers: &["<|startoftext|>"],
    end: Some("<|endoftext|>"),
    padding: "<|endoftext|>",
    pads_left: false,
};
