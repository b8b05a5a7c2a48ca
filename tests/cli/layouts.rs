//! The same weights give the same picture, however they are named, typed and split into files.

use crate::support::Golden;
use crate::tiny::tensor::{Checkpoint, renamed};
use crate::tiny::{self, KLEIN_4B, containers, vae};

fn check(golden: &'static str, flag: &'static str, file: &str) {
    Golden(golden).check(|run| run.set(flag, tiny::path(file)));
}

#[test]
fn a_transformer_may_have_bfl_names() {
    check("4b", "--transformer", "files/transformer-bf16.safetensors");
}

#[test]
fn a_transformer_may_be_f16_under_the_diffusion_model_prefix() {
    check("4b", "--transformer", "files/transformer-f16-prefixed.safetensors");
}

#[test]
fn a_transformer_may_be_f32_with_the_prefix_and_the_norm_names_of_comfyui() {
    check("4b", "--transformer", "files/transformer-f32-comfy.safetensors");
}

#[test]
fn one_shard_of_a_transformer_brings_the_others() {
    check(
        "9b",
        "--transformer",
        "models/flux2-klein-9b-bf16/transformer/diffusion_pytorch_model-00002-of-00002.safetensors",
    );
}

#[test]
fn a_vae_may_be_f32_in_either_naming() {
    check("4b", "--vae", "files/vae-f32-bfl.safetensors");
    check("4b", "--vae", "files/vae-f32-diffusers.safetensors");
}

#[test]
fn klein_may_be_all_in_one_with_its_vae_named_as_comfyui_saves_it() {
    let vae = renamed(&vae::FLUX2.bfl(), |name| {
        name.replace("encoder.quant_conv", "quant_conv").replace("decoder.post_quant_conv", "post_quant_conv")
    });
    let parts = [
        ("model.diffusion_model.", KLEIN_4B.transformer.bfl()),
        ("text_encoders.qwen3_4b.transformer.", KLEIN_4B.encoder.transformers()),
        ("vae.", vae),
    ];
    let all: Checkpoint =
        parts.iter().flat_map(|(prefix, part)| renamed(part, |name| format!("{prefix}{name}"))).collect();
    // References take the VAE's encoder too.
    Golden("4b-references").check(|run| {
        let file = run.input("all-in-one.safetensors", containers::safetensors(&all));
        run.model(file).set("--tokenizer", tiny::path("klein-4b/tokenizer"))
    });
}

#[test]
fn an_encoder_may_be_a_file_an_index_or_a_folder() {
    check("4b", "--text-encoder", "files/qwen3-4b.safetensors");
    check("4b", "--text-encoder", "klein-4b/text_encoder/model.safetensors.index.json");
    check("4b", "--text-encoder", "klein-4b/text_encoder");
}

#[test]
fn one_shard_of_an_encoder_brings_only_its_own_set_from_a_shared_folder() {
    check("4b", "--text-encoder", "models/shared/flux2/text_encoder/model-00002-of-00002.safetensors");
    check("9b", "--text-encoder", "models/shared/flux2/text_encoder/model-00003-of-00004.safetensors");
}

#[test]
fn an_encoder_needs_nothing_after_its_27th_layer() {
    let mut encoder = KLEIN_4B.encoder.transformers();
    encoder.retain(|name, _| !name.starts_with("model.layers.27.") && name != "model.norm.weight");
    Golden("4b").check(|run| run.file("--text-encoder", "pruned.safetensors", containers::safetensors(&encoder)));
}

#[test]
fn weights_need_not_be_aligned_in_their_file() {
    // Writers other than the reference one leave the header unpadded.
    let mut bytes = std::fs::read(tiny::path("files/transformer-f32-comfy.safetensors")).unwrap();
    let header = u64::from_le_bytes(*bytes.first_chunk().unwrap());
    bytes.insert(8 + header as usize, b' ');
    bytes[..8].copy_from_slice(&(header + 1).to_le_bytes());
    Golden("4b").check(|run| run.file("--transformer", "odd.safetensors", bytes));
}
