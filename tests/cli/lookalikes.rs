//! Files that people take for a model that fluxcore runs. `run` and `info` both say what each really is.

use serde_json::Value;

use crate::support::Run;
use crate::tiny::containers::safetensors;
use crate::tiny::flux1::DEV;
use crate::tiny::tensor::{Checkpoint, Format, Tensor};

const FILE: &str = "download.safetensors";
const LAYER: &str = "double_blocks.0.img_attn.qkv";

/// The tiny FLUX.1 dev with some tensors added or replaced.
fn dev_with<const N: usize>(changes: [(String, Tensor); N]) -> Checkpoint {
    DEV.bfl().into_iter().chain(changes).collect()
}

fn in_layer(suffix: &str, tensor: Tensor) -> (String, Tensor) {
    (format!("{LAYER}.{suffix}"), tensor)
}

fn only(names: &[&str]) -> Checkpoint {
    names.iter().map(|&name| (name.into(), Tensor::filled(&[32, 32], 1.0))).collect()
}

fn bytes(format: Format, shape: [usize; 2]) -> Tensor {
    Tensor { format, shape: shape.into(), bytes: vec![0x11; shape[0] * shape[1]] }
}

/// As the model, and as the transformer of a tag.
#[track_caller]
fn assert_run_refuses(bytes: &[u8], words: &[&str]) {
    let run = Run::long().tag("flux-dev:q8");
    let (path, words) = (run.input(FILE, bytes), [&[FILE], words].concat());
    let run = run.set("--transformer", &path);
    run.assert_refused(&words);
    run.unset("--transformer").model(path).assert_refused(&words);
}

#[track_caller]
fn assert_is(checkpoint: &Checkpoint, what: &str) {
    let bytes = safetensors(checkpoint);
    assert_run_refuses(&bytes, &[what, "cannot run"]);

    let info = Run::of(&["info"]);
    let path = info.input(FILE, bytes);
    let report = info.model(path).json();
    assert!(report["identity"].as_str().unwrap().contains(what), "{report}");
    assert!(report["problem"].as_str().unwrap().contains(what), "{report}");
    assert_eq!((&report["part"], &report["loads"]), (&Value::Null, &Value::Bool(false)));
}

#[test]
fn eight_bit_bitsandbytes_is_named() {
    let changes = [in_layer("weight", bytes(Format::I8, [384, 128])), in_layer("SCB", Tensor::filled(&[384], 1.0))];
    assert_is(&dev_with(changes), "8-bit bitsandbytes");
}

#[test]
fn int8_that_nothing_describes_is_not_taken_for_fp8_although_it_has_its_scales() {
    let changes =
        [in_layer("weight", bytes(Format::I8, [384, 128])), in_layer("weight_scale", Tensor::filled(&[], 1.0))];
    assert_run_refuses(&safetensors(&dev_with(changes)), &[LAYER, "I8", "comfy_quant"]);
}

#[test]
fn fill_canny_and_depth_are_told_by_the_width_of_their_input() {
    for (channels, what) in [(384, "a FLUX.1 Fill transformer"), (128, "a FLUX.1 Canny transformer")] {
        let checkpoint = dev_with([("img_in.weight".into(), Tensor::filled(&[128, channels], 0.1))]);
        let info = Run::of(&["info"]);
        let path = info.input(FILE, safetensors(&checkpoint));
        let report = info.model(path).json();
        assert!(report["identity"] == what && report["loads"] == true, "{report}");
    }
}

#[test]
fn sdxl_is_named_although_it_includes_a_vae_and_clip() {
    let names = [
        "model.diffusion_model.input_blocks.4.1.transformer_blocks.0.attn1.to_q.weight",
        "model.diffusion_model.label_emb.0.0.weight",
        "first_stage_model.decoder.conv_in.weight",
        "conditioner.embedders.0.transformer.text_model.embeddings.token_embedding.weight",
    ];
    assert_is(&only(&names), "SDXL");
}

#[test]
fn a_lora_given_as_the_model_is_named_and_pointed_to_its_flag() {
    for names in [
        [
            "diffusion_model.single_blocks.0.linear2.lora_A.weight",
            "diffusion_model.single_blocks.0.linear2.lora_B.weight",
        ],
        ["lora_unet_single_blocks_0_linear2.lora_down.weight", "lora_unet_single_blocks_0_linear2.lora_up.weight"],
        ["diffusion_model.single_blocks.0.linear2.diff", "diffusion_model.single_blocks.1.linear2.diff"],
    ] {
        assert_run_refuses(&safetensors(&only(&names)), &["is a LoRA adapter", "--lora"]);
    }
}

#[test]
fn a_controlnet_of_another_layout_and_chroma_are_named_although_they_have_flux_blocks() {
    for (name, what) in [("controlnet_blocks.0", "ControlNet"), ("distilled_guidance_layer.in_proj", "Chroma")] {
        assert_is(&dev_with([(format!("{name}.weight"), Tensor::filled(&[128, 64], 0.1))]), what);
    }
}

#[test]
fn a_pickle_a_web_page_and_a_git_lfs_pointer_are_named() {
    let contents: [(&[u8], &str); 4] = [
        (b"PK\x03\x04\x00\x00\x08\x08\x00\x00archive/data.pkl", "pickle"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "pickle"),
        (b"\n<!doctype html>\n<html><title>Sign in</title></html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 23802932552\n", "Git LFS pointer"),
    ];
    for (bytes, what) in contents {
        assert_run_refuses(bytes, &[what]);
        let info = Run::of(&["info"]);
        let path = info.input(FILE, bytes);
        info.model(path).assert_refused(&[FILE, what]);
    }
}
