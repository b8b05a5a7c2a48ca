//! FLUX.2: Klein, Klein Base, Klein KV and Dev.

use super::schedule::{Schedule, Shift};
use super::tokenizer::Template;
use super::{EncoderNetwork, EncoderSpec, Guidance, MAX_SIDE, ModelSpec, Part, Profile, ReferenceFit};
use crate::flux::nn::encoder::LanguageSpec;
use crate::flux::nn::transformer::{BlockSpec, Mlp, Stream, TransformerSpec, names};
use crate::flux::nn::vae::{Normalisation, VaeSpec};
use crate::tensor::op::Pairing;

pub const KLEIN: ModelSpec = ModelSpec {
    profile: Profile {
        title: "FLUX.2 Klein",
        family: "flux2",
        guidance: Guidance::Ignored,
        text_tokens: 512,
        long_captions: false,
        max_references: 4,
        max_reference_pixels: [2024 * 2024, 1024 * 1024],
        reference_fit: ReferenceFit::Crop,
        source_image: true,
        input_channels: None,
        add_ons: false,
        max_pixels: 2048 * 2048,
        max_side: MAX_SIDE,
        trained_pixels: 2048 * 2048,
        recommended_sizes: &[[1024, 1024], [1024, 768], [768, 1024], [1024, 576], [576, 1024], [768, 768]],
    },
    transformer: TransformerSpec {
        blocks: &[BlockSpec::DOUBLE, BlockSpec::SINGLE],
        mlp: Mlp::SwiGlu,
        mlp_ratio: 3,
        has_biases: false,
        shares_modulation: true,
        clean_streams: &[],
        isolates_references: false,
        has_next_time: false,
        has_guidance: false,
        has_pooled_text: false,
        rope_axes: &[32; 4],
        rope_theta: 2000.0,
        namings: &[&names::BFL, &names::DIFFUSERS_2],
    },
    encoder: EncoderSpec {
        network: EncoderNetwork::Language(&QWEN3),
        template: &QWEN3_CHAT,
        sizes: Some("Klein 4B takes Qwen3-4B, and Klein 9B takes Qwen3-8B"),
    },
    pooled_encoder: None,
    vae: &VAE,
    schedule: Schedule::shifted(Shift::Flux2),
    patch: 1,
    tiles_references: false,
    text_position: |index| [0.0, 0.0, 0.0, index as f32],
    image_position: |picture, row, column| [10.0 * picture as f32, row as f32, column as f32, 0.0],
};

pub const KLEIN_BASE: ModelSpec = ModelSpec {
    profile: Profile { title: "FLUX.2 Klein Base", guidance: Guidance::ClassifierFree, ..KLEIN.profile },
    ..KLEIN
};

pub const KLEIN_KV: ModelSpec = ModelSpec {
    profile: Profile { title: "FLUX.2 Klein KV", ..KLEIN.profile },
    transformer: TransformerSpec {
        blocks: &[
            BlockSpec { weight_sets: &[&[Stream::Text], &[Stream::Image, Stream::Reference]], ..BlockSpec::DOUBLE },
            BlockSpec { weight_sets: &[&[Stream::Text, Stream::Image, Stream::Reference]], ..BlockSpec::SINGLE },
        ],
        clean_streams: &[Stream::Reference],
        isolates_references: true,
        ..KLEIN.transformer
    },
    ..KLEIN
};

pub const DEV: ModelSpec = ModelSpec {
    profile: Profile {
        title: "FLUX.2 Dev",
        guidance: Guidance::Embedded,
        max_references: 6,
        source_image: false,
        ..KLEIN.profile
    },
    transformer: TransformerSpec { has_guidance: true, ..KLEIN.transformer },
    encoder: EncoderSpec {
        network: EncoderNetwork::Language(&MISTRAL),
        template: &MISTRAL_CHAT,
        sizes: Some("Dev takes Mistral Small 3"),
    },
    ..KLEIN
};

pub const VAE: VaeSpec =
    VaeSpec { family: "FLUX.2", channels: 32, normalisation: Normalisation::BatchNorm, has_quant_convs: true };

pub const QWEN3: LanguageSpec = LanguageSpec {
    name: "Qwen3",
    taps: &[9, 18, 27],
    theta: 1e6,
    epsilon: 1e-6,
    has_qk_norms: true,
    obeys_window: false,
    model_types: &["qwen3"],
    architectures: &["qwen3"],
    padding_position: None,
    max_tokens: 512,
    llama_cpp_pairing: Pairing::Halves,
};

pub const MISTRAL: LanguageSpec = LanguageSpec {
    name: "Mistral",
    taps: &[10, 20, 30],
    theta: 1e9,
    epsilon: 1e-5,
    has_qk_norms: false,
    obeys_window: true,
    model_types: &["mistral3", "mistral", "llama"],
    architectures: &["llama", "mistral3"],
    padding_position: None,
    max_tokens: 512,
    llama_cpp_pairing: Pairing::Adjacent,
};

const QWEN3_CHAT: Template = Template {
    encoder: "Qwen3",
    part: Part::Tokenizer,
    fill: |prompt| format!("<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"),
    markers: &["<|im_start|>", "<|im_end|>", "<think>", "</think>"],
    end: None,
    padding: "<|endoftext|>",
    pad_multiple: None,
    pads_left: false,
};

const MISTRAL_CHAT: Template = Template {
    encoder: "Mistral",
    part: Part::Tokenizer,
    fill: |prompt| format!("<s>[SYSTEM_PROMPT]{SYSTEM}[/SYSTEM_PROMPT][INST]{}[/INST]", prompt.replace("[IMG]", "")),
    markers: &["<s>", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[INST]", "[/INST]"],
    end: None,
    padding: "<pad>",
    pad_multiple: None,
    pads_left: true,
};

const SYSTEM: &str = "You are an AI that reasons about image descriptions. You give structured responses focusing on \
                      object relationships, object\nattribution and actions without speculation.";
