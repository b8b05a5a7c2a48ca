//! FLUX 3 Image Klein: the distilled model, and Base.

use super::schedule::{Schedule, Shift};
use super::tokenizer::Template;
use super::{EncoderNetwork, EncoderSpec, Guidance, ModelSpec, Profile, ReferenceFit, flux2};
use crate::flux::nn::encoder::LanguageSpec;
use crate::flux::nn::transformer::{BlockSpec, Stream, TransformerSpec, names};

/// The factor on a picture's rows and columns in its positions.
pub const IMAGE_ROPE_SCALE: f32 = 0.5;
pub const PAD_MULTIPLE: usize = 80;

pub const KLEIN: ModelSpec = ModelSpec {
    profile: Profile {
        title: "FLUX 3 Klein",
        family: "flux3",
        guidance: Guidance::Ignored,
        text_tokens: QWEN3_VL.max_tokens,
        long_captions: true,
        max_references: 10,
        max_reference_pixels: [2048 * 2048, 1024 * 1024],
        reference_fit: ReferenceFit::Pad,
        source_image: false,
        input_channels: None,
        add_ons: false,
        max_pixels: 4096 * 4096,
        max_side: 4096,
        trained_pixels: 4096 * 4096,
        recommended_sizes: &[
            [1024, 1024],
            [1024, 768],
            [768, 1024],
            [1920, 1080],
            [1080, 1920],
            [2048, 2048],
            [3840, 2160],
        ],
    },
    transformer: TransformerSpec {
        blocks: &[
            own(&[&[Stream::Image]]),
            own(&[&[Stream::Text]]),
            own(&[&[Stream::Reference]]),
            BlockSpec { weight_sets: &[&[Stream::Text, Stream::Image, Stream::Reference]], ..BlockSpec::SINGLE },
        ],
        clean_streams: &[Stream::Text, Stream::Reference],
        has_next_time: true,
        rope_theta: 10_000.0,
        namings: &[&names::BFL_3, &names::DIFFUSERS_3],
        ..flux2::KLEIN.transformer
    },
    encoder: EncoderSpec {
        network: EncoderNetwork::Language(&QWEN3_VL),
        template: &QWEN3_VL_CHAT,
        sizes: Some("FLUX 3 Klein takes Qwen3-VL-4B"),
    },
    pooled_encoder: None,
    vae: &flux2::VAE,
    schedule: Schedule::shifted(Shift::Fixed(16.0)),
    patch: 1,
    tiles_references: false,
    text_position: flux2::KLEIN.text_position,
    image_position: |picture, row, column| {
        [0.0, IMAGE_ROPE_SCALE * row as f32, IMAGE_ROPE_SCALE * column as f32, -(picture as f32)]
    },
};

pub const KLEIN_BASE: ModelSpec = ModelSpec {
    profile: Profile { title: "FLUX 3 Klein Base", guidance: Guidance::ClassifierFree, ..KLEIN.profile },
    transformer: TransformerSpec { has_next_time: false, ..KLEIN.transformer },
    ..KLEIN
};

/// Returns a kind of block that one stream has to itself.
const fn own(weight_sets: &'static [&'static [Stream]]) -> BlockSpec {
    BlockSpec { weight_sets, count_key: "num_layers", ..BlockSpec::SINGLE }
}

/// The language model of Qwen3-VL. For text alone, its RoPE of three axes is the ordinary one.
pub const QWEN3_VL: LanguageSpec = LanguageSpec {
    name: "Qwen3-VL",
    taps: &[4, 8, 12, 16, 20, 24, 28, 32],
    theta: 5e6,
    model_types: &["qwen3_vl", "qwen3_vl_text"],
    architectures: &["qwen3vl"],
    padding_position: Some(1.0),
    max_tokens: 4096,
    ..flux2::QWEN3
};

const QWEN3_VL_CHAT: Template = Template {
    encoder: "Qwen3-VL",
    fill: |prompt| format!("<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"),
    markers: &["<|im_start|>", "<|im_end|>"],
    pad_multiple: Some(PAD_MULTIPLE),
    ..*flux2::KLEIN.encoder.template
};
