//! `--precision fp4`, `int4` and `int8` on files that were made for them, and `--attn int8`.

use std::fs;

use serde_json::json;

use super::adapters::adapted;
use super::{FILE, KLEIN, Model, assert_far, assert_near, on_gpu};
use crate::support::client::{Served, server, small, with};
use crate::support::{PASS_MARK, Picture, Render, Run, drawing};
use crate::tiny;
use crate::tiny::adapter::Kind::{Dora, Lora};
use crate::tiny::adapter::Norms;
use crate::tiny::low_bit::Codes::{Fp4, Int4};
use crate::tiny::low_bit::Scheme::{self, ConvRot, DynamicNvfp4, Fp8, Int8, Lite, Nvfp4, SmoothedNvfp4, W4a4};
use crate::tiny::low_bit::{Packed, is_in_block, json_tensor};
use crate::tiny::tensor::{Checkpoint, Tensor};

/// In dB, for 4-bit activations against exact ones.
pub const NEAR_EXACT: f64 = 29.0;
/// The same with an adapter or guidance, which make the errors larger. To lose the LoRA would give under 24 dB.
const AMPLIFIED: f64 = 26.0;
/// In dB, for a GPU against the CPU when their layers' inputs differ by a rounding, which flips codes.
const FLIPPED: f64 = 30.0;
/// In dB, for 8-bit activations or attention against exact ones.
const EIGHT_BITS: f64 = 35.0;

fn launches(render: &Render, prefix: &str) -> usize {
    render.launches.iter().filter(|launch| launch.kernel.starts_with(prefix)).count()
}

/// Renders in 4 bits on the CPU and on a card, and holds both to the exact picture and to each other.
#[track_caller]
fn check(run: Run, precision: &str, exact: &Picture, what: &str) -> Render {
    check_within(run, precision, exact, [NEAR_EXACT, PASS_MARK], what)
}

#[track_caller]
fn check_within(run: Run, precision: &str, exact: &Picture, [least, to_cpu]: [f64; 2], what: &str) -> Render {
    let run = run.set("--precision", precision);
    let cpu = run.render();
    let gpu = Render::new(on_gpu(run, if precision == "fp4" { "sm_120" } else { "sm_89" }));
    assert_near(&cpu, exact, least, &format!("{what}, CPU against exact"));
    assert_near(&gpu.picture, exact, least, &format!("{what}, GPU against exact"));
    assert_near(&gpu.picture, &cpu, to_cpu, &format!("{what}, GPU against CPU"));
    assert!(gpu.ran(&format!("linear_{precision}_")) && gpu.picture.parameters()["precision"] == precision, "{what}");
    gpu
}

/// Klein Base, with guidance, a reference and a step cache that skips its second step.
fn with_everything(run: Run) -> Run {
    let run = run.tag("flux2-klein-base:bf16").set("--guidance", "1.5").set("--negative-prompt", "snow");
    run.picture("--reference", "reference.png", drawing::quarters(64, 64)).set("--steps", "2").set("--step-cache", "1")
}

#[test]
fn four_bits_stay_near_the_exact_picture_and_a_lost_part_of_a_layer_does_not() {
    let fill = |end: &'static str, value: f32| {
        move |stored: &mut Checkpoint| {
            let chosen = stored.iter_mut().filter(|(name, _)| name.ends_with(end));
            chosen.for_each(|(_, tensor)| *tensor = Tensor::filled(&tensor.shape, value));
        }
    };
    // These biases are mostly what makes up for the shift, so to lose them is as bad as to lose it.
    let int4 = [("fc2.bias", 0.0), ("lora_up", 0.0), ("smooth", 1.0)];
    for (model, precision, losses) in [
        (Model::nunchaku(Int4), "int4", &int4[..]),
        (Model::klein(SmoothedNvfp4), "fp4", &[("pre_quant_scale", 1.0), ("weight_scale_2", 1.0)]),
    ] {
        let exact = model.run_decoded().render();
        let render = |model: &Model| model.run().set("--precision", precision).render();
        assert_near(&render(&model), &exact, NEAR_EXACT, precision);
        for &(end, value) in losses {
            assert_far(&render(&model.edited(fill(end, value))), &exact, NEAR_EXACT, end);
        }
    }
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn every_block_of_a_calibrated_file_multiplies_in_four_bits() {
    for (model, precision, what) in [
        (Model::klein(Nvfp4), "fp4", "NVFP4"),
        (Model::klein(DynamicNvfp4), "fp4", "NVFP4 with no input scale"),
        (Model::klein(SmoothedNvfp4), "fp4", "smoothed NVFP4"),
        (Model::nunchaku(Fp4), "fp4", "Nunchaku FP4"),
        (Model::nunchaku(Int4), "int4", "Nunchaku INT4"),
    ] {
        let render = check(model.run(), precision, &model.run_decoded().render(), what);
        assert!(!render.ran("expand_nvfp4") && !render.ran("expand_int4"), "{what}");
        assert_eq!(render.ran("linear_int4_unsigned"), precision == "int4");
    }
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn lite_smooths_queries_keys_and_values_each_in_its_own_way_resident_or_streamed() {
    for (codes, precision, arch) in [(Fp4, "fp4", "sm_120"), (Int4, "int4", "sm_89")] {
        let model = Model::klein(Lite(codes));
        let resident = check(model.run(), precision, &model.run_decoded().render(), &format!("Lite {codes:?}"));
        let streamed = on_gpu(model.run(), arch).set("--precision", precision).switch("--offload").render();
        assert!(streamed.bytes == resident.picture.bytes, "{precision}");
    }
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn four_bits_take_a_lora_and_leave_a_layer_with_a_dora_in_bf16() {
    for (model, precision, kind, part) in [
        (Model::klein(Nvfp4), "fp4", Lora, "_blocks."),
        (Model::klein(DynamicNvfp4), "fp4", Lora, "_blocks."),
        (Model::nunchaku(Int4), "int4", Lora, "_blocks."),
        (Model::nunchaku(Int4), "int4", Dora(Norms::Rows), "ff.net.2"),
    ] {
        let (run, merged) = adapted(&model, kind, part);
        let render = check_within(
            run,
            precision,
            &merged,
            [AMPLIFIED, PASS_MARK],
            &format!("{precision} with an adapter of {part}"),
        );
        assert_eq!(render.ran("expand_nvfp4") || render.ran("expand_int4"), kind != Lora);
    }
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn four_bits_and_8_bit_attention_work_with_a_reference_guidance_and_the_step_cache() {
    for (model, precision, attention) in
        [(Model::klein(Lite(Int4)), "int4", "flash"), (Model::klein(Nvfp4), "fp4", "int8")]
    {
        let exact = with_everything(model.run_decoded()).render();
        let run = with_everything(model.run()).set("--attn", attention);
        let render = check_within(run, precision, &exact, [AMPLIFIED, FLIPPED], "everything");
        assert_eq!(render.ran("attention_int8"), attention == "int8");
        assert!(render.outcome.stderr.contains("skipped 1 of 2"), "{}", render.outcome);
    }
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn each_layer_of_a_mixed_file_multiplies_as_it_was_calibrated() {
    let choose = |layer: &str| match layer.rsplit_once("_blocks.0.")?.1 {
        "txt_attn.qkv" | "img_mlp.2" | "linear2" => Some(Fp8),
        "txt_mlp.0" => None,
        _ => is_in_block(layer).then_some(Nvfp4),
    };
    let model = Model { packed: Packed::new(&KLEIN.bfl(), choose), ..Model::klein(Int8) }.edited(|stored| {
        for (layer, format) in [("img_attn.proj", "nvfp4"), ("img_mlp.2", "float8_e4m3fn")] {
            let description = json_tensor(json!({"format": format, "full_precision_matrix_mult": true}));
            stored.insert(format!("double_blocks.0.{layer}.comfy_quant"), description);
        }
    });
    let render = check(model.run(), "fp4", &model.run_decoded().render(), "mixed");
    // Of the ten matrices, `linear1` is two layers.
    assert_eq!(["linear_fp4", "linear_fp8", "expand_nvfp4"].map(|kernel| launches(&render, kernel)), [6, 2, 1]);
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn int8_takes_a_files_own_values_with_the_same_bytes_at_load_and_at_each_use() {
    let own = |layer: &str| -> Option<Scheme> {
        let schemes = [("qkv", ConvRot(64)), ("proj", Int8), ("mlp", W4a4(16)), ("linear", ConvRot(16))];
        Some(schemes.into_iter().find(|(part, _)| is_in_block(layer) && layer.contains(part))?.1)
    };
    // Matrices of one GEMM that differ in their rotation must be quantised again.
    let unlike = |layer: &str| is_in_block(layer).then_some(if layer.contains("_k") { Int8 } else { ConvRot(64) });
    for (packed, is_kept) in [(Packed::new(&KLEIN.bfl(), own), true), (Packed::new(&KLEIN.diffusers(), unlike), false)]
    {
        let model = Model { packed, ..Model::klein(Int8) };
        let request = || model.run().set("--precision", "int8");
        let [at_load, each_use] =
            [request(), request().switch("--offload")].map(|run| Render::new(on_gpu(run, "sm_89")));
        assert!(at_load.outcome.stderr.contains("at load") && each_use.outcome.stderr.contains("for each use"));
        assert!(at_load.picture.bytes == each_use.picture.bytes);
        assert!([&at_load, &each_use].iter().all(|it| it.ran("repack_int") && it.ran("expand_int") != is_kept));
        let exact = model.run_decoded().render();
        assert_near(&at_load.picture, &exact, EIGHT_BITS, "INT8 on a GPU");
        assert_near(&request().render(), &exact, EIGHT_BITS, "INT8 on the CPU");
    }
}

#[test]
fn int8_quantises_a_nunchaku_file_again_with_its_shift_and_its_branches() {
    let model = Model::nunchaku(Int4);
    assert_near(&model.run().set("--precision", "int8").render(), &model.run_decoded().render(), EIGHT_BITS, "INT8");
}

#[test]
fn eight_bit_attention_stays_near_the_exact_picture_and_is_recorded() {
    let model = Model::klein(Int8);
    let exact = with_everything(model.run()).render();
    let int8 = with_everything(model.run()).set("--attn", "int8").render();
    assert_near(&int8, &exact, EIGHT_BITS, "8-bit attention");
    assert!(
        int8.rgb != exact.rgb && int8.parameters()["attention"] == "int8" && exact.parameters()["attention"].is_null()
    );
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn eight_bit_attention_works_on_a_gpu_in_bf16_int8_and_fp8() {
    let model = Model::klein(Fp8);
    let exact = model.run().render();
    for (precision, arch, least) in
        [("exact", "sm_89", EIGHT_BITS), ("int8", "sm_120", EIGHT_BITS), ("fp8", "sm_120", 26.0)]
    {
        let render = Render::new(on_gpu(model.run(), arch).set("--precision", precision).set("--attn", "int8"));
        assert_near(&render.picture, &exact, least, &format!("8-bit attention in {precision}"));
        assert!(launches(&render, "attention_int8") == 2 && render.picture.parameters()["attention"] == "int8");
    }
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_second_request_for_a_nunchaku_file_uploads_no_weight() {
    let model = Model::nunchaku(Int4);
    let run = server().on_gpu("sm_89").set("--model", model.tag).set("--models-dir", tiny::path("models"));
    let run = run.file("--transformer", FILE, model.packed.file()).set("--device-text-encoders", "cpu");
    let log = run.input("calls", "");
    let run = run.env("SIMGPU_CALLS", &log);
    let Served { client, .. } = &Served::start(&run);
    let uploads = [json!({}), json!({"width": 48})].map(|change| {
        client.generate(&with(small(5), change)).image();
        fs::read_to_string(&log).unwrap().matches("cuMemcpyHtoD").count()
    });
    // Another size needs another graph. What is left is the request's own: its text, positions, times and noise.
    assert!(uploads[0] > 100 && uploads[1] - uploads[0] <= 12, "{uploads:?}");
}
