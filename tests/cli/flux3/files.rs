//! The layouts, formats and adapters that FLUX 3 comes in.

use super::quick;
use crate::support::{PASS_MARK, Picture, Run};
use crate::tiny::adapter::{Adapter, Kind};
use crate::tiny::containers::safetensors;
use crate::tiny::dialect::{AI_TOOLKIT, DIFFUSERS};
use crate::tiny::flux3::{ENCODER, bfl, diffusers, fused, path};
use crate::tiny::low_bit::{Packed, Scheme};
use crate::tiny::tensor::Format::Q8_0;
use crate::tiny::tensor::{Checkpoint, Tensor};
use crate::tiny::{self, transformer};

fn with_transformer(checkpoint: &Checkpoint) -> Run {
    quick().file("--transformer", "transformer.safetensors", safetensors(checkpoint))
}

#[track_caller]
fn assert_near(picture: &Picture, expected: &Picture) {
    assert!(picture.psnr(expected) >= PASS_MARK, "{:.1} dB", picture.psnr(expected));
}

#[test]
fn every_layout_of_the_same_weights_draws_the_same() {
    let expected = quick().render();
    quick().model(path("package")).render().assert_same_pixels(&expected);
    with_transformer(&fused()).render().assert_same_pixels(&expected);
    let parts = [
        ("--transformer", "package/model.safetensors"),
        ("--vae", "package/ae.safetensors"),
        ("--text-encoder", "package/text_encoder"),
        ("--tokenizer", "package/text_encoder"),
    ];
    let tagged = parts.into_iter().fold(quick().tag("flux3-klein"), |run, (flag, part)| run.set(flag, path(part)));
    tagged.render().assert_same_pixels(&expected);
}

#[test]
fn a_quantised_file_draws_what_its_decoded_weights_do() {
    let is_in_block = |layer: &str| layer.contains("_blocks.");
    for (network, scheme) in [
        (fused(), Scheme::ConvRot(64)),
        (fused(), Scheme::Nvfp4),
        (bfl(true), Scheme::ModelOpt),
        (bfl(true), Scheme::Fp8),
    ] {
        let packed = Packed::new(&network, |layer| is_in_block(layer).then_some(scheme));
        assert_near(&with_transformer(&packed.stored).render(), &with_transformer(&packed.decoded).render());
    }
}

#[test]
fn gguf_files_of_the_transformer_and_the_encoder_load() {
    let network = transformer::quantised(bfl(true), &[Q8_0]);
    let run = quick().file("--transformer", "flux3.gguf", transformer::gguf(&network));
    let picture = run.file("--text-encoder", "qwen3vl.gguf", ENCODER.gguf([Q8_0; 4])).render();
    assert_eq!(picture.parameters()["replaced"]["text_encoder"], "qwen3vl.gguf");
}

#[test]
fn an_adapter_under_either_naming_draws_what_its_merged_weights_do() {
    let plain = quick().render();
    for (mut network, dialect) in [(diffusers(true), DIFFUSERS), (fused(), AI_TOOLKIT)] {
        let adapter = Adapter::new(&network, Kind::Lora, dialect);
        adapter.merge_into(&mut network, 1.0);
        let adapted = quick().file("--lora", "style.safetensors", adapter.file()).render();
        assert_near(&adapted, &with_transformer(&network).render());
        assert!(adapted.psnr(&plain) < PASS_MARK - 5.0);
    }
}

#[test]
fn the_weights_of_the_references_are_not_read_without_one() {
    let mut network = bfl(true);
    for (_, tensor) in network.iter_mut().filter(|(name, _)| name.contains("image_cond")) {
        *tensor = Tensor::filled(&tensor.shape, f32::NAN);
    }
    with_transformer(&network).render().assert_same_pixels(&quick().render());
}

#[test]
fn qwen3_and_qwen3_vl_are_refused_in_each_others_place_although_their_shapes_agree() {
    let words = ["a Qwen3-VL text encoder", "a Qwen3 text encoder", "--text-encoder"];
    quick().set("--text-encoder", tiny::path("files/qwen3-4b.safetensors")).assert_refused(&words);
    Run::quick().set("--text-encoder", path("klein/text_encoder")).assert_refused(&words);
    Run::quick().file("--text-encoder", "vl.gguf", ENCODER.gguf([Q8_0; 4])).assert_refused(&words);
}

#[test]
fn a_packages_config_is_followed_or_refused() {
    let with = |config: &str| {
        let run = quick();
        let file = run.input("package/model.safetensors", safetensors(&bfl(true)));
        run.input("package/config.json", config);
        run.set("--transformer", file)
    };
    with(r#"{"dit": {"image_rope_scale": 1.0}}"#).assert_refused(&["config.json", "image_rope_scale"]);
    with(r#"{"dit": {"flow_map": false}}"#).assert_refused(&["config.json", "flow_map"]);
    with(r#"{"dit": {"depth_single": 3}}"#).assert_refused(&["config.json", "need 2"]);
    assert!(with(r#"{"dit": {"theta": 10}}"#).render().psnr(&quick().render()) < PASS_MARK);
}
