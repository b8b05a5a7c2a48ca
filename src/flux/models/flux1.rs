//! FLUX.1: schnell, dev with its fine-tunes, and the editing models that are made from dev.

use super::schedule::{Schedule, Shift};
use super::tokenizer::Template;
use super::{EncoderNetwork, EncoderSpec, Guidance, InputChannels, MAX_SIDE, ModelSpec, Part, Profile, ReferenceFit};
use crate::flux::nn::transformer::{BlockSpec, Mlp, TransformerSpec, names};
use crate::flux::nn::vae::{Normalisation, VaeSpec};

pub const DEV: ModelSpec = ModelSpec {
    profile: Profile {
        title: "FLUX.1 dev",
        family: "flux",
        guidance: Guidance::Embedded,
        text_tokens: 512,
        long_captions: false,
        max_references: 0,
        max_reference_pixels: [0; 2],
        reference_fit: ReferenceFit::Crop,
        source_image: true,
        input_channels: None,
        add_ons: true,
        max_pixels: 2048 * 2048,
        max_side: MAX_SIDE,
        trained_pixels: 2048 * 1024,
        recommended_sizes: &[[1024, 1024], [1024, 768], [768, 1024], [1024, 576], [576, 1024], [768, 768]],
    },
    transformer: TransformerSpec {
        blocks: &[BlockSpec::DOUBLE, BlockSpec::SINGLE],
        mlp: Mlp::Gelu,
        mlp_ratio: 4,
        has_biases: true,
        shares_modulation: false,
        clean_streams: &[],
        isolates_references: false,
        has_next_time: false,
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
    tiles_references: true,
    text_position: |_| [0.0; 4],
    image_position: |picture, row, column| [picture.min(1) as f32, row as f32, column as f32, 0.0],
};

pub const SCHNELL: ModelSpec = ModelSpec {
    profile: Profile { title: "FLUX.1 schnell", guidance: Guidance::Ignored, text_tokens: 256, ..DEV.profile },
    transformer: TransformerSpec { has_guidance: false, ..DEV.transformer },
    schedule: Schedule::shifted(Shift::Fixed(1.0)),
    ..DEV
};

pub const KONTEXT: ModelSpec = ModelSpec {
    profile: Profile {
        title: "FLUX.1 Kontext",
        max_references: 4,
        max_reference_pixels: [1024 * 1024; 2],
        reference_fit: ReferenceFit::Stretch,
        source_image: false,
        recommended_sizes: &KONTEXT_SIZES,
        ..DEV.profile
    },
    ..DEV
};

#[rustfmt::skip]
const KONTEXT_SIZES: [[u32; 2]; 17] = [
    [1024, 1024],
    [944, 1104], [880, 1184], [832, 1248], [800, 1328], [752, 1392], [720, 1456], [688, 1504], [672, 1568],
    [1104, 944], [1184, 880], [1248, 832], [1328, 800], [1392, 752], [1456, 720], [1504, 688], [1568, 672],
];

pub const FILL: ModelSpec = ModelSpec {
    profile: Profile { title: "FLUX.1 Fill", input_channels: Some(InputChannels::Fill), ..DEV.profile },
    ..DEV
};

pub const CANNY: ModelSpec = ModelSpec {
    profile: Profile { title: "FLUX.1 Canny", input_channels: Some(InputChannels::Control), ..DEV.profile },
    ..DEV
};

pub const DEPTH: ModelSpec = ModelSpec { profile: Profile { title: "FLUX.1 Depth", ..CANNY.profile }, ..CANNY };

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
    pad_multiple: None,
    pads_left: false,
};

const CLIP: Template = Template {
    encoder: "CLIP",
    part: Part::ClipTokenizer,
    fill: |prompt| format!("<|startoftext|>{prompt}"),
    markers: &["<|startoftext|>"],
    end: Some("<|endoftext|>"),
    padding: "<|endoftext|>",
    pad_multiple: None,
    pads_left: false,
};
